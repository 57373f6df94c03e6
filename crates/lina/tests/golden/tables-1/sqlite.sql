-- Version 1 with rows in it. Every later release must open this whole; it never changes.

CREATE TABLE IF NOT EXISTS lina_version (
    version INTEGER PRIMARY KEY
);

CREATE TABLE IF NOT EXISTS lina_consumers (
    id     INTEGER PRIMARY KEY AUTOINCREMENT,
    name   TEXT NOT NULL,
    queue  TEXT NOT NULL,
    pruned INTEGER NOT NULL DEFAULT 0,
    UNIQUE (name, queue)
);

CREATE TABLE IF NOT EXISTS lina_inbox (
    consumer INTEGER NOT NULL,
    stamp    INTEGER NOT NULL,
    batch    INTEGER NOT NULL,
    id       BLOB NOT NULL,
    reply    BLOB,
    PRIMARY KEY (consumer, id)
) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS lina_outbox (
    id      INTEGER PRIMARY KEY AUTOINCREMENT,
    parked  INTEGER NOT NULL DEFAULT 0,
    target  TEXT NOT NULL,
    queue   TEXT NOT NULL,
    message BLOB NOT NULL,
    reason  TEXT
);

CREATE INDEX IF NOT EXISTS lina_outbox_waiting ON lina_outbox (target, parked, queue, id);

CREATE TABLE IF NOT EXISTS lina_relays (
    target TEXT PRIMARY KEY,
    token  INTEGER NOT NULL
);

INSERT INTO lina_version VALUES (1) ON CONFLICT DO NOTHING;

INSERT INTO lina_consumers (name, queue) VALUES ('a', 'q');
INSERT INTO lina_inbox VALUES
    (1, 1700000000000, 5, X'69642d30', NULL),
    (1, 1700000000000, 5, X'ff0d4e2ca9e9cbced7a7a5380eb29e1a3783b9b6d0db72de36a1051038e1c1fbc7', NULL);
INSERT INTO lina_outbox (target, queue, message)
    VALUES ('test', 'out', X'010068e5cf8b01000002010000006d03010000006b0037');
