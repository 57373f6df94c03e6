-- The tables of the embedded queue. This script runs whenever a database is opened.
-- Read the rules in schema.rs before changing it.

CREATE TABLE IF NOT EXISTS queues (
    id       INTEGER PRIMARY KEY AUTOINCREMENT,
    name     TEXT NOT NULL UNIQUE,
    ordering TEXT NOT NULL,             -- fifo, lifo or priority
    owner    INTEGER,                   -- for a reply queue, the consumer with which it is deleted
    sent     INTEGER NOT NULL DEFAULT 0 -- the total number of messages published
) STRICT;

-- Encoded messages. Those that were published together share a chunk. Chunks are separate from
-- `messages`, so that claims and acks never rewrite a body.
CREATE TABLE IF NOT EXISTS chunks (
    id   INTEGER PRIMARY KEY,
    data BLOB NOT NULL
) STRICT;

-- The reference count of each chunk. Updating a count in `chunks` would rewrite the chunk's data.
CREATE TABLE IF NOT EXISTS chunk_uses (
    chunk    INTEGER PRIMARY KEY,
    messages INTEGER NOT NULL
) STRICT;

-- One row per message. `start` and `length` are its byte range in the chunk.
CREATE TABLE IF NOT EXISTS messages (
    queue    INTEGER NOT NULL,
    holder   INTEGER NOT NULL, -- 0: ready; N: claimed by consumer N; -N: reserved for N, the key's owner
    position INTEGER NOT NULL, -- the delivery order, ascending; a requeue does not change it
    key      INTEGER,          -- a hash; a collision only assigns two keys to the same consumer
    chunk    INTEGER NOT NULL,
    start    INTEGER NOT NULL,
    length   INTEGER NOT NULL,
    PRIMARY KEY (queue, holder, position)
) STRICT, WITHOUT ROWID;

-- The consumer that owns each key. `messages` counts the key's claimed and reserved messages, and
-- the row is deleted when that count reaches 0.
CREATE TABLE IF NOT EXISTS keys (
    queue    INTEGER NOT NULL,
    key      INTEGER NOT NULL,
    consumer INTEGER NOT NULL,
    messages INTEGER NOT NULL,
    PRIMARY KEY (queue, key)
) STRICT, WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS consumers (
    id        INTEGER PRIMARY KEY AUTOINCREMENT,
    queue     INTEGER NOT NULL,
    bell      INTEGER NOT NULL,          -- the wakeup id, which names the consumer's pipe in bells/
    exclusive INTEGER NOT NULL,
    beat      INTEGER NOT NULL DEFAULT 0 -- a heartbeat counter, which the consumer increments
) STRICT;

CREATE INDEX IF NOT EXISTS consumers_by_queue ON consumers (queue);
