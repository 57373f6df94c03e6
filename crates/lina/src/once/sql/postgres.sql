CREATE TABLE IF NOT EXISTS lina_version (
    version bigint PRIMARY KEY
);

CREATE TABLE IF NOT EXISTS lina_consumers (
    id     bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name   text NOT NULL,
    queue  text NOT NULL,
    pruned bigint NOT NULL DEFAULT 0,
    UNIQUE (name, queue)
);

CREATE TABLE IF NOT EXISTS lina_inbox (
    consumer bigint NOT NULL,
    stamp    bigint NOT NULL,
    batch    bigint NOT NULL,
    id       bytea NOT NULL,
    reply    bytea,
    PRIMARY KEY (consumer, id)
);

CREATE TABLE IF NOT EXISTS lina_outbox (
    id      bigint GENERATED ALWAYS AS IDENTITY,
    parked  smallint NOT NULL DEFAULT 0,
    target  text COLLATE "C" NOT NULL,
    queue   text COLLATE "C" NOT NULL,
    message bytea NOT NULL,
    reason  text,
    PRIMARY KEY (target, parked, queue, id)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000);

CREATE TABLE IF NOT EXISTS lina_relays (
    target text PRIMARY KEY,
    token  bigint NOT NULL
);

INSERT INTO lina_version VALUES (1) ON CONFLICT DO NOTHING;
