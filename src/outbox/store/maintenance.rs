//! Counts what is stored, and purges what is past its time. No statement here walks the requests.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::callbacks::ReceiverRow;
use super::client::Store;
use super::database::StoreError;
use super::rates::StoredRate;
use super::rows::{FlowCounts, Millis, RequestFilter, RequestState, StateCounts, StoredFlow};
use super::sending::LEASE;
use super::sql::sql;

/// The maximum number of rows that one statement changes, so that it does not delay receipts.
pub(super) const MAX_BATCH_ROW_COUNT: i64 = 500;

/// The store at one moment.
#[derive(Clone, Debug, Default)]
pub struct Overview {
    pub flows: Vec<FlowCounts>,
    pub pauses: Vec<RequestFilter>,
    /// By account.
    pub rates: BTreeMap<String, StoredRate>,
    pub receivers: Vec<ReceiverRow>,
    /// How much of `outbox.max_bytes` is taken.
    pub byte_count: u64,
    /// The highest `seq`, which rises by one with each insert into SQLite.
    pub last_sequence: i64,
    /// Another process holds the lease.
    pub is_leased_elsewhere: bool,
    /// There is work for `expire_requests`.
    pub has_expired: bool,
    /// There is work for `purge_outdated`.
    pub has_outdated: bool,
    /// Requests of an earlier release are not yet in the search index.
    pub has_unindexed: bool,
    /// There is work for `list_stale_expiries`.
    pub has_stale_expiries: bool,
}

impl Store {
    /// Reads the counts of up to `max_flow_count` flows, those with queued requests first, and whether any maintenance
    /// is due. Requests that ended before `kept_since` are outdated.
    pub async fn get_overview(
        &self,
        now: Millis,
        kept_since: Millis,
        max_flow_count: u32,
    ) -> Result<Overview, StoreError> {
        let flows = sql!(
            "SELECT {flow_columns}, queued, sent, rejected, expired, cancelled, unknown, expires
             FROM waspy_outbox_flows f WHERE upstream = $1 ORDER BY queued DESC, expires DESC LIMIT $2",
            self.upstream(),
            i64::from(max_flow_count),
        );
        let pauses = sql!(
            "SELECT template, caller FROM waspy_outbox_pauses WHERE upstream = $1 ORDER BY template, caller",
            self.upstream()
        );
        let totals = sql!(
            "SELECT (SELECT CAST(coalesce(sum(bytes), 0) AS BIGINT) FROM waspy_outbox_flows WHERE upstream = $1),
                    (SELECT coalesce(max(seq), 0) FROM waspy_outbox_requests),
                    EXISTS (SELECT 1 FROM waspy_outbox_leases, waspy_outbox_clock
                            WHERE upstream = $1 AND holder <> $4 AND until - now BETWEEN 0 AND $5),
                    EXISTS (SELECT 1 {from_own_requests} AND {is_expired}),
                    EXISTS (SELECT 1 {from_own_requests} AND r.state > {queued} AND r.ended < $3)
                        OR EXISTS (SELECT 1 FROM waspy_outbox_resends WHERE until < $2),
                    EXISTS (SELECT 1 FROM waspy_outbox_meta WHERE name = 'unindexed'),
                    EXISTS (SELECT 1 FROM waspy_outbox_flows WHERE upstream = $1 AND last_stale_seq > 0)",
            self.upstream(),
            now,
            kept_since,
            self.process,
            2 * LEASE.as_millis() as i64,
        );
        let rejections = sql!(
            "SELECT flow, code, total FROM waspy_outbox_rejections ORDER BY total DESC LIMIT $1",
            i64::from(max_flow_count),
        );
        let (rates, receivers) = (self.build_rates_query(), self.build_receivers_query());
        let mut found = self.read(vec![rejections, pauses, flows, totals, rates, receivers]).await?;
        let mut rejections = HashMap::<i64, Vec<_>>::default();
        for (flow, rejection) in found.rows(|row| Ok((row.int()?, (row.text()?, row.int()?))))? {
            rejections.entry(flow).or_default().push(rejection);
        }
        let pauses = found.rows(|row| Ok(RequestFilter { template: row.text()?, caller: row.text()? }))?;
        let flows = found.rows(|row| {
            let (flow, mut counts) = (StoredFlow::read(row)?, StateCounts::default());
            for state in RequestState::ALL {
                counts[state] = row.int()?;
            }
            let paused = pauses.iter().any(|pause| pause.matches(&flow));
            let error = flow.error.filter(|_| counts[RequestState::Queued] > 0);
            let rejections = rejections.get(&flow.id).cloned().unwrap_or_default();
            Ok(FlowCounts { flow: StoredFlow { error, ..flow }, counts, expires: row.int()?, paused, rejections })
        })?;
        let totals = found.row(|row| {
            Ok(Overview {
                byte_count: row.int()?,
                last_sequence: row.int()?,
                is_leased_elsewhere: row.boolean()?,
                has_expired: row.boolean()?,
                has_outdated: row.boolean()?,
                has_unindexed: row.boolean()?,
                has_stale_expiries: row.boolean()?,
                ..Overview::default()
            })
        })?;
        let rates = found.rows(StoredRate::read)?.into_iter().collect();
        Ok(Overview { flows, pauses, rates, receivers: found.rows(ReceiverRow::read)?, ..totals })
    }

    /// Finalises a batch of requests that have expired, and returns the flow and the new state of each.
    pub async fn expire_requests(&self, now: Millis) -> Result<Vec<(i64, RequestState)>, StoreError> {
        let expire = sql!(
            "UPDATE waspy_outbox_requests SET state = {state_after_expiry}, code = {code_after_expiry}, ended = expires
             WHERE seq IN (SELECT r.seq {from_own_requests} AND {is_expired} ORDER BY r.expires LIMIT $3)
             RETURNING flow, state",
            self.upstream(),
            now,
            MAX_BATCH_ROW_COUNT,
        );
        self.write(vec![expire]).await?.rows(|row| Ok((row.int()?, row.int()?)))
    }

    /// Deletes a batch of what is outdated, and frees its space.
    pub async fn purge_outdated(&self, now: Millis, kept_since: Millis) -> Result<(), StoreError> {
        self.write(vec![
            sql!(
                "DELETE FROM waspy_outbox_requests WHERE seq IN (
                     SELECT r.seq {from_own_requests} AND r.state > {queued} AND r.ended < $2 ORDER BY r.ended LIMIT $3)",
                self.upstream(),
                kept_since,
                MAX_BATCH_ROW_COUNT,
            ),
            // A key lasts as long as its request is queued, which a send window or a command can prolong.
            sql!(
                "UPDATE waspy_outbox_resends AS s SET until = r.expires FROM waspy_outbox_requests r
                 WHERE {is_outdated_key} AND r.id = s.id AND r.state + 0 = {queued} AND r.expires + 0 > $1",
                now,
                MAX_BATCH_ROW_COUNT,
            ),
            sql!(
                "DELETE FROM waspy_outbox_resends AS s WHERE {is_outdated_key} AND NOT EXISTS (
                     SELECT 1 FROM waspy_outbox_requests r
                     WHERE r.id = s.id AND r.state + 0 = {queued} AND r.expires + 0 > $1)",
                now,
                MAX_BATCH_ROW_COUNT,
            ),
            sql!("DELETE FROM waspy_outbox_flows WHERE bytes = 0"),
        ])
        .await?;
        self.database.reclaim();
        Ok(())
    }

    /// Writes and deletes several pages, to see whether a store that has failed can be written again.
    pub async fn test_write(&self) -> Result<(), StoreError> {
        let filler: String = std::iter::repeat_with(fastrand::alphanumeric).take(32 << 10).collect();
        let insert = sql!("INSERT INTO waspy_outbox_meta VALUES ('test', $1)", &*filler);
        self.write(vec![insert, sql!("DELETE FROM waspy_outbox_meta WHERE name = 'test'")]).await.map(drop)
    }

    /// Ends every backoff by `latest`. One that is longer than any could be shows that the clock was set back.
    pub async fn cap_backoffs(&self, latest: Millis) -> Result<(), StoreError> {
        let update = sql!(
            "UPDATE waspy_outbox_requests SET not_before = $1 WHERE state = {queued} AND not_before > 0 AND not_before > $1",
            latest,
        );
        self.write(vec![update]).await.map(drop)
    }
}
