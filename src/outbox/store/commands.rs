//! What an operator or an app does to stored requests. Work on many goes a `SequenceRange` at a time, between other
//! writes.

use std::ops::Range;

use bytes::Bytes;
use uuid::Uuid;

use super::client::Store;
use super::database::{Statement, StoreError};
use super::rows::{Millis, RequestFilter, RequestState, Row, StateCounts};
use super::sql::sql;

const MAX_RANGE_ROW_COUNT: i64 = 500;
/// A range ends where its requests add up to this, so that reading it takes little memory.
const MAX_RANGE_BYTES: i64 = 4 << 20;

/// Some hundred requests that were stored one after another.
#[derive(Clone, Copy, Debug)]
pub struct SequenceRange {
    pub(super) after: i64,
    pub(super) last: i64,
    /// The newest request when the first range was read. A command ignores later ones, and so terminates.
    newest: i64,
}

impl SequenceRange {
    /// The range that has only this `seq`.
    pub(crate) fn from_sequence(sequence: i64) -> Self {
        Self { after: sequence - 1, last: sequence, newest: sequence }
    }

    pub(crate) fn get_first(self) -> i64 {
        self.after + 1
    }

    /// At most how many requests the later ranges have.
    pub(crate) fn get_remaining_count(self) -> u64 {
        self.newest.abs_diff(self.last)
    }
}

/// The conditions of a command that the store can test without decrypting.
#[derive(Clone, Debug)]
pub struct RowSelection {
    pub filter: RequestFilter,
    pub created: Range<Millis>,
}

impl From<RequestFilter> for RowSelection {
    fn from(filter: RequestFilter) -> Self {
        Self { filter, created: Millis::MIN..Millis::MAX }
    }
}

impl Store {
    /// The first range, or the one after `previous`.
    pub async fn get_next_range(&self, previous: Option<SequenceRange>) -> Result<Option<SequenceRange>, StoreError> {
        let (after, newest) = match previous {
            Some(range) => (range.last, range.newest),
            None => {
                let query = sql!("SELECT coalesce(max(seq), 0) FROM waspy_outbox_requests");
                (0, self.read(vec![query]).await?.row(|row| row.int())?)
            }
        };
        let sizes = sql!(
            "SELECT seq, length(request) + length(answer) FROM waspy_outbox_requests
             WHERE seq > $1 AND seq <= $2 ORDER BY seq LIMIT $3",
            after,
            newest,
            MAX_RANGE_ROW_COUNT,
        );
        Ok(self.find_range_end(sizes).await?.map(|last| SequenceRange { after, last, newest }))
    }

    /// The newest range of the requests whose `seq` is below `before`.
    pub async fn get_range_before(&self, before: i64) -> Result<Option<SequenceRange>, StoreError> {
        let sizes = sql!(
            "SELECT seq, length(request) + length(answer) FROM waspy_outbox_requests
             WHERE seq < $1 ORDER BY seq DESC LIMIT $2",
            before,
            MAX_RANGE_ROW_COUNT,
        );
        let (first, last) = (self.find_range_end(sizes).await?, before - 1);
        Ok(first.map(|first| SequenceRange { after: first - 1, last, newest: last }))
    }

    /// The `seq` of the last row of `sizes` that starts within `MAX_RANGE_BYTES`.
    async fn find_range_end(&self, sizes: Statement) -> Result<Option<i64>, StoreError> {
        let sizes = self.read(vec![sizes]).await?.rows(|row| Ok((row.int::<i64>()?, row.int::<i64>()?)))?;
        let mut remaining_bytes = MAX_RANGE_BYTES;
        let fits = |&(_, bytes): &(i64, i64)| {
            remaining_bytes -= bytes;
            remaining_bytes + bytes > 0
        };
        Ok(sizes.into_iter().take_while(fits).last().map(|(sequence, _)| sequence))
    }

    /// The selected requests of a range, oldest first.
    pub async fn list_rows(&self, range: SequenceRange, selection: &RowSelection) -> Result<Vec<Row>, StoreError> {
        let query = self.bind_selection(sql!("{select_rows} AND {is_selected} ORDER BY r.seq"), range, selection);
        self.read(vec![query]).await?.rows(Row::read)
    }

    /// Finalises the selected requests of a range that are queued, and counts them by their new state.
    pub fn cancel_rows(
        &self,
        range: SequenceRange,
        selection: &RowSelection,
        now: Millis,
    ) -> impl Future<Output = Result<StateCounts, StoreError>> + use<> {
        let cancel = sql!(
            "UPDATE waspy_outbox_requests
             SET state = CASE WHEN doubt = 1 OR unsure_since > 0 OR expires <= $8 THEN {state_after_expiry} ELSE {cancelled} END,
                 code = CASE WHEN expires <= $8 THEN {code_after_expiry} ELSE code END, ended = $8
             WHERE state + 0 = {queued} AND {is_selected} RETURNING state",
            now,
        );
        let written = self.write(vec![self.bind_selection(cancel, range, selection)]);
        async {
            let mut counts = StateCounts::default();
            written.await?.rows(|row| row.int())?.into_iter().for_each(|state: RequestState| counts[state] += 1);
            Ok(counts)
        }
    }

    /// Cancels one request, unless it may be delivered or has ended. Returns whether it did.
    pub async fn cancel_request(&self, id: Uuid, now: Millis) -> Result<bool, StoreError> {
        let cancel = sql!(
            "UPDATE waspy_outbox_requests SET state = {cancelled}, ended = $2
             WHERE id = $1 AND state = {queued} AND doubt = 0 AND unsure_since = 0 AND expires > $2",
            id,
            now,
        );
        Ok(self.write(vec![cancel]).await?.changed() == 1)
    }

    /// Queues an ended request again, unless it has changed since it was read. Returns whether it did.
    /// A rejected one gets a new `Idempotency-Key`, under which Waspy will not replay the rejection.
    pub fn requeue_request(
        &self,
        row: &Row,
        expires: Millis,
    ) -> impl Future<Output = Result<bool, StoreError>> + use<> {
        let requeue = sql!(
            "UPDATE waspy_outbox_requests AS r
             SET state = {queued}, ended = 0, expires = $4, not_before = 0, unsure_since = 0, doubt = $6, answer = $7, code = '',
                 claim = $5, generation = generation + CASE WHEN state = {rejected} THEN 1 ELSE 0 END,
                 order_group = (SELECT f.order_group FROM waspy_outbox_flows f WHERE f.id = r.flow),
                 blocked = CASE WHEN state = {queued} THEN blocked WHEN recipient <> 0 AND EXISTS (
                     SELECT 1 FROM waspy_outbox_requests b WHERE b.recipient = r.recipient AND b.state = {queued}
                        AND b.order_group = (SELECT f.order_group FROM waspy_outbox_flows f WHERE f.id = r.flow)
                 ) THEN 1 ELSE 0 END
             WHERE id = $1 AND claim = $2 AND state = $3",
            row.id,
            row.claim,
            row.state,
            expires,
            fastrand::i64(..),
            row.progress.may_be_delivered(),
            Bytes::new(),
        );
        let written = self.write_after(Some(build_flow_extension(row, expires)), vec![requeue]);
        async { Ok(written.await?.changed() == 1) }
    }

    /// Postpones the expiry of a queued request to `expires`, and returns whether it was still queued.
    pub async fn extend_expiry(&self, row: &Row, expires: Millis) -> Result<bool, StoreError> {
        let extend =
            sql!("UPDATE waspy_outbox_requests SET expires = $2 WHERE id = $1 AND state = {queued}", row.id, expires);
        Ok(self.write_after(Some(build_flow_extension(row, expires)), vec![extend]).await?.changed() == 1)
    }

    /// Replaces the encrypted request of a row that has not been claimed since it was read, and returns whether it did.
    pub async fn replace_request(&self, row: &Row, request: Bytes) -> Result<bool, StoreError> {
        let replace = sql!(
            "UPDATE waspy_outbox_requests SET claim = $3, request = $4 WHERE id = $1 AND claim = $2 AND attempts = $5",
            row.id,
            row.claim,
            fastrand::i64(..),
            request,
            i64::from(row.progress.attempts),
        );
        Ok(self.write(vec![replace]).await?.changed() == 1)
    }

    /// Pauses the matching requests, and those that arrive later too.
    pub async fn add_pause(&self, filter: &RequestFilter) -> Result<(), StoreError> {
        let (template, caller) = (&*filter.template, &*filter.caller);
        let insert = sql!(
            "INSERT INTO waspy_outbox_pauses VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
            self.upstream(),
            template,
            caller
        );
        self.write(vec![insert]).await.map(drop)
    }

    /// Removes the pauses that lie within `filter`.
    pub async fn remove_pauses(&self, filter: &RequestFilter) -> Result<(), StoreError> {
        let delete = sql!(
            "DELETE FROM waspy_outbox_pauses WHERE upstream = $1 AND $2 IN ('', template) AND $3 IN ('', caller)",
            self.upstream(),
            &*filter.template,
            &*filter.caller,
        );
        self.write(vec![delete]).await.map(drop)
    }

    /// Puts the seven values of `{is_selected}` before those of `statement`.
    fn bind_selection(&self, mut statement: Statement, range: SequenceRange, selection: &RowSelection) -> Statement {
        let RowSelection { filter, created } = selection;
        let values = [
            self.upstream().into(),
            range.after.into(),
            range.last.into(),
            filter.template.as_str().into(),
            filter.caller.as_str().into(),
            created.start.into(),
            created.end.into(),
        ];
        statement.values.splice(..0, values);
        statement
    }
}

fn build_flow_extension(row: &Row, expires: Millis) -> Statement {
    sql!("UPDATE waspy_outbox_flows SET expires = $2 WHERE id = $1 AND expires < $2", row.flow.id, expires)
}
