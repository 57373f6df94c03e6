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
