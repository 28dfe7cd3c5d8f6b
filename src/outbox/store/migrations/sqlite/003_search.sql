-- Search by recipient, `clientRef` and Waspy's id, and the counts of rejections by error code. State 2 is `rejected`.

-- A keyed hash of each value by which the request `seq` can be found. A batch has those of all its items.
CREATE TABLE waspy_outbox_terms (seq BIGINT NOT NULL, hash BIGINT NOT NULL, PRIMARY KEY (seq, hash)) WITHOUT ROWID;
-- The index is partitioned into segments of 4,096 requests, so that a commit writes a few recent pages instead of one
-- random page for each hash. A search probes every segment.
CREATE INDEX waspy_outbox_search ON waspy_outbox_terms (seq / 4096, hash, seq);

-- Hashes and error codes need the key, so the proxy adds them afterwards, to the requests with a `seq` below this value.
INSERT INTO waspy_outbox_meta SELECT 'unindexed', '9223372036854775807' WHERE EXISTS (SELECT 1 FROM waspy_outbox_requests);

-- `code` is the `error.code` of Waspy's last response, or of the circuit breaker under which the request expired.
ALTER TABLE waspy_outbox_requests ADD code TEXT NOT NULL DEFAULT '';
CREATE TABLE waspy_outbox_rejections (flow BIGINT NOT NULL, code TEXT NOT NULL, total BIGINT NOT NULL, PRIMARY KEY (flow, code));
INSERT INTO waspy_outbox_rejections SELECT id, '', rejected FROM waspy_outbox_flows WHERE rejected > 0;

CREATE TRIGGER waspy_outbox_rejection_updated AFTER UPDATE OF state, code ON waspy_outbox_requests
WHEN old.state = 2 OR new.state = 2 BEGIN
    UPDATE waspy_outbox_rejections SET total = total - 1 WHERE flow = old.flow AND code = old.code AND old.state = 2;
    DELETE FROM waspy_outbox_rejections WHERE flow = old.flow AND code = old.code AND total = 0;
    INSERT INTO waspy_outbox_rejections SELECT new.flow, new.code, 1 WHERE new.state = 2
    ON CONFLICT (flow, code) DO UPDATE SET total = waspy_outbox_rejections.total + 1;
END;

CREATE TRIGGER waspy_outbox_rejection_deleted AFTER DELETE ON waspy_outbox_requests WHEN old.state = 2 BEGIN
    UPDATE waspy_outbox_rejections SET total = total - 1 WHERE flow = old.flow AND code = old.code AND old.state = 2;
    DELETE FROM waspy_outbox_rejections WHERE flow = old.flow AND code = old.code AND total = 0;
END;

CREATE TRIGGER waspy_outbox_terms_deleted AFTER DELETE ON waspy_outbox_requests BEGIN
    DELETE FROM waspy_outbox_terms WHERE seq = old.seq;
END;
