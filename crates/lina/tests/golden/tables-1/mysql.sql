-- Version 1 with rows in it. Every later release must open this whole; it never changes.

CREATE TABLE IF NOT EXISTS lina_version (
    version BIGINT PRIMARY KEY
) ENGINE = InnoDB;

CREATE TABLE IF NOT EXISTS lina_consumers (
    id     BIGINT AUTO_INCREMENT PRIMARY KEY,
    name   VARBINARY(255) NOT NULL,
    queue  VARBINARY(255) NOT NULL,
    pruned BIGINT NOT NULL DEFAULT 0,
    UNIQUE (name, queue)
) ENGINE = InnoDB;

CREATE TABLE IF NOT EXISTS lina_inbox (
    consumer BIGINT NOT NULL,
    stamp    BIGINT NOT NULL,
    batch    BIGINT NOT NULL,
    id       VARBINARY(255) NOT NULL,
    reply    LONGBLOB,
    PRIMARY KEY (consumer, id)
) ENGINE = InnoDB;

CREATE TABLE IF NOT EXISTS lina_outbox (
    id      BIGINT AUTO_INCREMENT PRIMARY KEY,
    parked  SMALLINT NOT NULL DEFAULT 0,
    target  VARBINARY(255) NOT NULL,
    queue   VARBINARY(255) NOT NULL,
    message LONGBLOB NOT NULL,
    reason  TEXT CHARACTER SET utf8mb4,
    KEY waiting (target, parked, queue, id)
) ENGINE = InnoDB;

CREATE TABLE IF NOT EXISTS lina_relays (
    target VARBINARY(255) PRIMARY KEY,
    token  BIGINT NOT NULL
) ENGINE = InnoDB;

INSERT IGNORE INTO lina_version VALUES (1);

INSERT INTO lina_consumers (name, queue) VALUES ('a', 'q');
INSERT INTO lina_inbox VALUES
    (1, 1700000000000, 5, X'69642d30', NULL),
    (1, 1700000000000, 5, X'ff0d4e2ca9e9cbced7a7a5380eb29e1a3783b9b6d0db72de36a1051038e1c1fbc7', NULL);
INSERT INTO lina_outbox (target, queue, message)
    VALUES ('test', 'out', X'010068e5cf8b01000002010000006d03010000006b0037');
