//! Changes a flow's send window, and then the expiries of its queued requests, a batch at a time from the newest.

use super::client::Store;
use super::database::StoreError;
use super::rows::{Millis, StoredFlow};
use super::sql::sql;
use crate::send_window::SendWindow;

/// The maximum number of rows that one batch changes, and that it reads to find them.
const MAX_CHANGED_ROW_COUNT: usize = 500;
const MAX_SCANNED_ROW_COUNT: i64 = 10_000;

/// A batch of one flow's expiries that were computed in its previous window.
pub struct StaleExpiries {
    pub previous_window: SendWindow,
    pub window: SendWindow,
    /// The `seq` and the expiry of each request.
    pub expiries: Vec<(i64, Millis)>,
    flow: i64,
    /// The flow's `last_stale_seq` before this batch, and after it.
    cursor: i64,
    next_cursor: i64,
}

pub struct ExpiryChange {
    pub sequence: i64,
    pub old: Millis,
    pub new: Millis,
}

impl Store {
    /// Replaces the window `previous` with that of `flow`, unless an earlier change is incomplete. The write takes its
    /// position in the order at once.
    pub fn begin_window_change(
        &self,
        flow: &StoredFlow,
        previous: &str,
        expires: Millis,
    ) -> impl Future<Output = Result<(), StoreError>> + use<> {
        let written = self.write(vec![sql!(
            "UPDATE waspy_outbox_flows
             SET send_window = $2, previous_send_window = $3, expires = $4,
                 last_stale_seq = (SELECT coalesce(max(seq), 0) FROM waspy_outbox_requests)
             WHERE id = $1 AND send_window = $3 AND last_stale_seq = 0",
            flow.id,
            &*flow.send_window,
            previous,
            expires,
        )]);
        async { written.await.map(drop) }
    }

    /// The next batch, which may be empty. `None` if no change is incomplete.
    pub async fn list_stale_expiries(&self) -> Result<Option<StaleExpiries>, StoreError> {
        let query = sql!(
            "SELECT id, previous_send_window, send_window, last_stale_seq,
                    (SELECT coalesce(min(seq), 0) FROM waspy_outbox_requests)
             FROM waspy_outbox_flows WHERE upstream = $1 AND last_stale_seq > 0 LIMIT 1",
            self.upstream(),
        );
        let mut found = self.read(vec![query]).await?;
        let mut flows = found.rows(|row| Ok((row.int()?, [row.text()?, row.text()?], row.int()?, row.int()?)))?;
        let Some((flow, windows, cursor, first_sequence)): Option<(i64, _, i64, i64)> = flows.pop() else {
            return Ok(None);
        };
        let scan_start = cursor - MAX_SCANNED_ROW_COUNT;
        let query = sql!(
            "SELECT seq, expires FROM waspy_outbox_requests
             WHERE seq > $2 AND seq <= $3 AND flow + 0 = $1 AND state + 0 = {queued} ORDER BY seq DESC LIMIT $4",
            flow,
            scan_start,
            cursor,
            MAX_CHANGED_ROW_COUNT as i64,
        );
        let expiries: Vec<(i64, _)> = self.read(vec![query]).await?.rows(|row| Ok((row.int()?, row.int()?)))?;
        let next_cursor = expiries.get(MAX_CHANGED_ROW_COUNT - 1).map_or(scan_start, |(sequence, _)| sequence - 1);
        let next_cursor = if next_cursor < first_sequence { 0 } else { next_cursor.max(0) };
        let [previous_window, window] = windows.map(|text| SendWindow::decode(&text));
        Ok(Some(StaleExpiries { previous_window, window, expiries, flow, cursor, next_cursor }))
    }

    /// Completes the batch `stale`, unless another process has.
    pub async fn replace_expiries(
        &self,
        stale: &StaleExpiries,
        changes: impl Iterator<Item = ExpiryChange>,
    ) -> Result<(), StoreError> {
        let updates = changes.map(|ExpiryChange { sequence, old, new }| {
            sql!(
                "UPDATE waspy_outbox_requests SET expires = $3 WHERE seq = $1 AND expires + 0 = $2
                   AND EXISTS (SELECT 1 FROM waspy_outbox_flows WHERE id = $4 AND last_stale_seq = $5)",
                sequence,
                old,
                new,
                stale.flow,
                stale.cursor,
            )
        });
        let advance = sql!(
            "UPDATE waspy_outbox_flows SET last_stale_seq = $3 WHERE id = $1 AND last_stale_seq = $2",
            stale.flow,
            stale.cursor,
            stale.next_cursor,
        );
        self.write(updates.chain([advance]).collect()).await.map(drop)
    }
}
