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
