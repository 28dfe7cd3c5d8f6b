-- Send windows, and the rate from which completion times are estimated.

-- The expiries of a flow's queued requests count the open time of `send_window`, which is empty if it has none. After a
-- change, those of the requests up to `last_stale_seq` still count that of `previous_send_window`.
ALTER TABLE waspy_outbox_flows ADD send_window TEXT NOT NULL DEFAULT '';
ALTER TABLE waspy_outbox_flows ADD previous_send_window TEXT NOT NULL DEFAULT '';
ALTER TABLE waspy_outbox_flows ADD last_stale_seq BIGINT NOT NULL DEFAULT 0;

-- How fast each account with a backlog sends it. Unless it is `measured`, it is what other traffic leaves of the quota.
CREATE TABLE waspy_outbox_rates (
    upstream          TEXT NOT NULL,
    account           TEXT NOT NULL,
    requests_per_hour BIGINT NOT NULL,
    measured          BIGINT NOT NULL,
    PRIMARY KEY (upstream, account)
);
