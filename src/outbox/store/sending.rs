//! What the leader does: it holds the lease, marks a request before each attempt, and records the result.

use std::time::Duration;

use bytes::Bytes;
use uuid::Uuid;

use super::client::Store;
use super::database::{Columns, Statement, StoreError};
use super::rows::{AttemptProgress, FlowError, Millis, Partition, RequestState, Row};
use super::search::build_term_inserts;
use super::sql::sql;

/// How long the other processes wait for a leader that has stopped renewing its lease.
pub const LEASE: Duration = Duration::from_secs(10);

/// A request that waits for nothing but a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReadyRow {
    pub id: Uuid,
    pub partition: Partition,
    pub recipient: i64,
    pub byte_count: usize,
}

/// The right to change a request, which is lost as soon as another task or process claims it.
#[derive(Clone, Copy, Debug)]
pub struct FencingToken {
    pub id: Uuid,
    /// The row's claim when it was read.
    pub found: i64,
    /// Its attempts when it was read. The holder of that claim may have marked it again since.
    pub attempts: u32,
    /// A random number that replaces the claim.
    pub own: i64,
}

impl FencingToken {
    pub fn for_row(row: &Row) -> Self {
        Self { id: row.id, found: row.claim, attempts: row.progress.attempts, own: fastrand::i64(..) }
    }
}

/// What `Store::update_row` writes.
#[derive(Clone, Debug)]
pub struct RowUpdate {
    pub state: RequestState,
    pub progress: AttemptProgress,
    pub generation: i64,
    /// Both are encrypted. An empty one keeps the stored value.
    pub request: Bytes,
    pub response: Bytes,
    /// Of `response`, and written only with it.
    pub error_code: String,
    /// The keyed hashes of the search terms in `response`.
    pub terms: Vec<i64>,
}

impl RowUpdate {
    /// An update that leaves the request and the response as they are.
    pub fn new(state: RequestState, progress: AttemptProgress, generation: i64) -> Self {
        let (request, response, error_code, terms) = Default::default();
        Self { state, progress, generation, request, response, error_code, terms }
    }
}

impl Store {
    /// Acquires or renews the lease for `duration`, and returns whether this process now holds it. A lease that ends
    /// later than any could has lapsed too: the clock was set back.
    pub async fn acquire_lease(&self, duration: Duration) -> Result<bool, StoreError> {
        let acquire = sql!(
            "INSERT INTO waspy_outbox_leases (upstream, holder, until)
             SELECT $1, $2, now + $3 FROM waspy_outbox_clock WHERE $3 > 0
             ON CONFLICT (upstream) DO UPDATE SET holder = excluded.holder, until = excluded.until
             WHERE waspy_outbox_leases.holder = $2
                OR waspy_outbox_leases.until - (excluded.until - $3) NOT BETWEEN 0 AND $4",
            self.upstream(),
            self.process,
            duration.as_millis() as i64,
            2 * LEASE.as_millis() as i64,
        );
        Ok(self.write(vec![acquire]).await?.changed() == 1)
    }

    /// Releases the lease, so that the next process need not wait for it.
    pub async fn release_lease(&self) -> Result<(), StoreError> {
        let delete =
            sql!("DELETE FROM waspy_outbox_leases WHERE upstream = $1 AND holder = $2", self.upstream(), self.process);
        self.write(vec![delete]).await.map(drop)
    }

    /// The oldest `limit` ready requests of each of a flow's partitions.
    pub async fn list_ready(&self, flow: i64, now: Millis, limit: usize) -> Result<Vec<ReadyRow>, StoreError> {
        self.query_partitions(|partition| {
            sql!(
                "SELECT r.id, r.recipient, length(r.request) {from_ready} ORDER BY r.seq LIMIT $4",
                flow,
                now,
                partition,
                limit as i64
            )
        })
        .await
    }

    /// The newest `limit` ready requests that have not failed, of each of a flow's partitions.
    pub async fn list_probes(&self, flow: i64, now: Millis, limit: usize) -> Result<Vec<ReadyRow>, StoreError> {
        self.query_partitions(|partition| {
            sql!(
                "SELECT r.id, r.recipient, length(r.request) {from_ready} AND length(r.answer) = 0 ORDER BY r.seq DESC LIMIT $4",
                flow,
                now,
                partition,
                limit as i64,
            )
        })
        .await
    }

    async fn query_partitions(&self, build_query: impl Fn(i64) -> Statement) -> Result<Vec<ReadyRow>, StoreError> {
        let mut found = self.read(Partition::ALL.map(|partition| build_query(partition as i64)).into()).await?;
        let mut rows = Vec::new();
        for partition in Partition::ALL {
            let read = |row: &mut Columns| {
                Ok(ReadyRow { id: row.id()?, partition, recipient: row.int()?, byte_count: row.int()? })
            };
            rows.extend(found.rows(read)?);
        }
        Ok(rows)
    }

    /// Marks a request as in flight from `now` to `until`, and returns whether the attempt may be made. This one
    /// update decides every race with a command, the expiry or another leader.
    pub async fn mark_in_flight(&self, token: FencingToken, now: Millis, until: Millis) -> Result<bool, StoreError> {
        let mark = sql!(
            "UPDATE waspy_outbox_requests
             SET claim = $3, not_before = $5, attempts = attempts + 1,
                 unsure_since = CASE WHEN unsure_since = 0 THEN $4 ELSE unsure_since END
             WHERE id = $1 AND (claim = $3 OR claim = $2 AND attempts = $7) AND state = {queued} AND expires > $4
               AND EXISTS (SELECT 1 FROM waspy_outbox_flows f, waspy_outbox_leases l
                           WHERE f.id = flow AND l.upstream = f.upstream AND l.holder = $6 AND NOT {is_paused})",
            token.id,
            token.found,
            token.own,
            now,
            until,
            self.process,
            i64::from(token.attempts),
        );
        Ok(self.write(vec![mark]).await?.changed() == 1)
    }

    /// Records a request's state after its attempts, and returns the state written unless the claim was lost. The write
    /// takes its position in the order at once, awaited or not.
    ///
    /// A request that was cancelled or expired while marked has become `unknown`. What the attempt showed replaces
    /// that, but it is not queued again.
    pub fn update_row(
        &self,
        token: FencingToken,
        update: RowUpdate,
        now: Millis,
    ) -> impl Future<Output = Result<Option<RequestState>, StoreError>> + use<> {
        let RowUpdate { state, progress, generation, request, response, error_code, terms } = update;
        let update = sql!(
            "UPDATE waspy_outbox_requests
             SET state = CASE WHEN $4 <> {queued} OR state = {queued} THEN $4 WHEN $8 = 1 THEN {unknown}
                              WHEN expires <= ended THEN {expired} ELSE {cancelled} END,
                 ended = CASE WHEN $4 <> {queued} THEN $10 ELSE ended END,
                 claim = $3, attempts = $5, not_before = $6, unsure_since = $7, doubt = $8, generation = $12,
                 answer = CASE WHEN length($9) > 0 THEN $9 ELSE answer END,
                 code = CASE WHEN length($9) > 0 THEN $14 ELSE code END,
                 request = CASE WHEN length($13) > 0 THEN $13 ELSE request END
             WHERE id = $1
               AND (claim = $3 AND state IN ({queued}, {unknown}) OR claim = $2 AND attempts = $11 AND state = {queued})
             RETURNING state",
            token.id,
            token.found,
            token.own,
            state,
            i64::from(progress.attempts),
            progress.not_before.unwrap_or(0),
            progress.first_lost_attempt.unwrap_or(0),
            progress.has_lost_attempt,
            response,
            now,
            i64::from(token.attempts),
            generation,
            request,
            &*error_code,
        );
        let written = self.write([update].into_iter().chain(build_term_inserts(token.id, &terms)).collect());
        async { Ok(written.await?.rows(|row| row.int())?.pop()) }
    }

    /// Records, in the background, why a flow's circuit breaker is open, or that it has closed.
    pub fn set_flow_error(&self, flow: i64, error: Option<&FlowError>) {
        let (status, code) = error.map_or_default(|error| (i64::from(error.status), &*error.code));
        self.write_in_background(sql!(
            "UPDATE waspy_outbox_flows SET error_status = $2, error_code = $3 WHERE id = $1",
            flow,
            status,
            code
        ));
    }
}
