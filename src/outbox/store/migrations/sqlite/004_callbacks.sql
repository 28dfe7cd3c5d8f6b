-- Pending callbacks. A trigger records them, so that no statement or process can end a request without one.

-- A `callback_url`. The URL itself is only in the settings.
CREATE TABLE waspy_outbox_receivers (
    id       INTEGER PRIMARY KEY,      -- a hash of `upstream` and `caller`
    upstream TEXT NOT NULL,
    caller   TEXT NOT NULL,            -- empty for `outbox.callback_url`
    active   BIGINT NOT NULL,          -- whether callbacks are recorded for it
    pending  BIGINT NOT NULL DEFAULT 0 -- the number of its callbacks
);
CREATE INDEX waspy_outbox_subscribed ON waspy_outbox_receivers (upstream, caller) WHERE active = 1;

-- One change of a request to a final state, until it is delivered.
CREATE TABLE waspy_outbox_callbacks (
    receiver BIGINT NOT NULL,
    created  BIGINT NOT NULL,
    request  BLOB NOT NULL,
    state    BIGINT NOT NULL,
    priority BIGINT NOT NULL,           -- 0 for `sent`; 1 for the other states, which a million rows can reach at once
    due      BIGINT NOT NULL DEFAULT 0, -- the time of its retry
    PRIMARY KEY (receiver, created, request, state)
) WITHOUT ROWID;
-- The condition is always true. It keeps the statements that do not spell it out on the primary key.
CREATE INDEX waspy_outbox_due ON waspy_outbox_callbacks (receiver, priority, due, created DESC) WHERE due >= 0;

CREATE TRIGGER waspy_outbox_record_callback AFTER UPDATE OF state ON waspy_outbox_requests
WHEN new.state NOT IN (0, old.state) AND EXISTS (SELECT 1 FROM waspy_outbox_receivers WHERE active = 1) BEGIN
    INSERT OR IGNORE INTO waspy_outbox_callbacks (receiver, created, request, state, priority)
    SELECT c.id, (SELECT now FROM waspy_outbox_clock), new.id, new.state, new.state <> 1
    FROM waspy_outbox_flows f CROSS JOIN waspy_outbox_receivers c
    WHERE f.id = new.flow AND c.upstream = f.upstream AND c.active = 1
      AND (c.caller = '' OR f.listed = 1 AND c.caller = f.caller)
    ORDER BY c.caller DESC LIMIT 1;
END;

CREATE TRIGGER waspy_outbox_callback_inserted AFTER INSERT ON waspy_outbox_callbacks BEGIN
    UPDATE waspy_outbox_receivers SET pending = pending + 1 WHERE id = new.receiver;
END;

CREATE TRIGGER waspy_outbox_callback_deleted AFTER DELETE ON waspy_outbox_callbacks BEGIN
    UPDATE waspy_outbox_receivers SET pending = pending - 1 WHERE id = old.receiver;
END;
