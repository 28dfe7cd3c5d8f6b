-- `../sqlite/003_search.sql` documents this migration.

CREATE TABLE waspy_outbox_terms (seq BIGINT NOT NULL, hash BIGINT NOT NULL, PRIMARY KEY (seq, hash));
CREATE INDEX waspy_outbox_search ON waspy_outbox_terms ((seq / 4096), hash, seq);

INSERT INTO waspy_outbox_meta SELECT 'unindexed', '9223372036854775807' WHERE EXISTS (SELECT 1 FROM waspy_outbox_requests);

ALTER TABLE waspy_outbox_requests ADD code TEXT NOT NULL DEFAULT '';
CREATE TABLE waspy_outbox_rejections (flow BIGINT NOT NULL, code TEXT NOT NULL, total BIGINT NOT NULL, PRIMARY KEY (flow, code));
INSERT INTO waspy_outbox_rejections SELECT id, '', rejected FROM waspy_outbox_flows WHERE rejected > 0;

-- `new` is null for a delete.
CREATE OR REPLACE FUNCTION waspy_outbox_count_rejection() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE waspy_outbox_rejections SET total = total - 1 WHERE flow = old.flow AND code = old.code AND old.state = 2;
    DELETE FROM waspy_outbox_rejections WHERE flow = old.flow AND code = old.code AND total = 0;
    INSERT INTO waspy_outbox_rejections SELECT new.flow, new.code, 1 WHERE new.state = 2
    ON CONFLICT (flow, code) DO UPDATE SET total = waspy_outbox_rejections.total + 1;
    RETURN NULL;
END
$$;
CREATE TRIGGER waspy_outbox_rejection_updated AFTER UPDATE OF state, code ON waspy_outbox_requests FOR EACH ROW
    WHEN (old.state = 2 OR new.state = 2) EXECUTE FUNCTION waspy_outbox_count_rejection();
CREATE TRIGGER waspy_outbox_rejection_deleted AFTER DELETE ON waspy_outbox_requests FOR EACH ROW
    WHEN (old.state = 2) EXECUTE FUNCTION waspy_outbox_count_rejection();

CREATE OR REPLACE FUNCTION waspy_outbox_delete_terms() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM waspy_outbox_terms WHERE seq = old.seq;
    RETURN NULL;
END
$$;
CREATE TRIGGER waspy_outbox_terms_deleted AFTER DELETE ON waspy_outbox_requests FOR EACH ROW
    EXECUTE FUNCTION waspy_outbox_delete_terms();
