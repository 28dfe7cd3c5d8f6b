-- Pending callbacks. `../sqlite/004_callbacks.sql` documents the columns.

CREATE TABLE waspy_outbox_receivers (
    id bigint PRIMARY KEY, upstream text NOT NULL, caller text NOT NULL, active bigint NOT NULL,
    pending bigint NOT NULL DEFAULT 0
) WITH (fillfactor = 30);
CREATE INDEX waspy_outbox_subscribed ON waspy_outbox_receivers (upstream, caller) WHERE active = 1;

CREATE TABLE waspy_outbox_callbacks (
    receiver bigint, created bigint, request bytea, state bigint, priority bigint NOT NULL, due bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (receiver, created, request, state)
) WITH (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 1000);
CREATE INDEX waspy_outbox_due ON waspy_outbox_callbacks (receiver, priority, due, created DESC) WHERE due >= 0;

-- Both triggers run once for each statement, and this one finds a receiver once for each flow. `EXCEPT` stands for a
-- join, whose plan would be cached for a single row.
CREATE OR REPLACE FUNCTION waspy_outbox_record_callbacks() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT 1 FROM waspy_outbox_receivers WHERE active = 1) THEN
        RETURN NULL;
    END IF;
    WITH inserted AS (
        INSERT INTO waspy_outbox_callbacks (receiver, created, request, state, priority)
        SELECT receiver, (SELECT now FROM waspy_outbox_clock), r.id, r.state, (r.state <> 1)::int
        FROM (
            SELECT array_agg(id) AS ids, array_agg(state) AS states, (
                SELECT c.id FROM waspy_outbox_flows f, waspy_outbox_receivers c
                WHERE f.id = flow AND c.upstream = f.upstream AND c.active = 1
                  AND (c.caller = '' OR f.listed = 1 AND c.caller = f.caller)
                ORDER BY c.caller DESC LIMIT 1
            ) AS receiver
            FROM (SELECT id, flow, state FROM new_rows WHERE state > 0 EXCEPT SELECT id, flow, state FROM old_rows) ended
            GROUP BY flow
        ) flows, unnest(ids, states) r (id, state)
        WHERE receiver IS NOT NULL
        ON CONFLICT DO NOTHING RETURNING receiver
    )
    UPDATE waspy_outbox_receivers SET pending = pending + added
    FROM (SELECT receiver, count(*) AS added FROM inserted GROUP BY receiver) counts WHERE id = receiver;
    RETURN NULL;
END
$$;
-- No other trigger changes a state.
CREATE TRIGGER waspy_outbox_record_callbacks AFTER UPDATE ON waspy_outbox_requests
    REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows
    FOR EACH STATEMENT WHEN (pg_trigger_depth() = 0) EXECUTE FUNCTION waspy_outbox_record_callbacks();

CREATE OR REPLACE FUNCTION waspy_outbox_count_deleted_callbacks() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE waspy_outbox_receivers SET pending = pending - deleted
    FROM (SELECT receiver, count(*) AS deleted FROM old_rows GROUP BY receiver) counts WHERE id = receiver;
    RETURN NULL;
END
$$;
CREATE TRIGGER waspy_outbox_count_deleted_callbacks AFTER DELETE ON waspy_outbox_callbacks
    REFERENCING OLD TABLE AS old_rows FOR EACH STATEMENT EXECUTE FUNCTION waspy_outbox_count_deleted_callbacks();
