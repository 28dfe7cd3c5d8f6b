//! Pending callbacks and their receivers. A trigger inserts a callback when a request reaches a final state.

use uuid::Uuid;
use xxhash_rust::xxh3::xxh3_64;

use super::client::Store;
use super::database::{Columns, Statement, StoreError};
use super::maintenance::MAX_BATCH_ROW_COUNT;
use super::rows::{Millis, RequestState};
use super::sql::sql;

/// A `callback_url` that is, or was, in the settings.
#[derive(Clone, Debug)]
pub struct ReceiverRow {
    pub id: i64,
    /// Empty for `outbox.callback_url`.
    pub caller: String,
    /// Whether callbacks are recorded for it.
    pub is_active: bool,
    pub pending_count: u64,
    /// When its oldest pending callback was recorded.
    pub oldest: Option<Millis>,
}

impl ReceiverRow {
    /// `None` for `outbox.callback_url`.
    pub fn get_caller_name(&self) -> Option<&str> {
        Some(&*self.caller).filter(|name| !name.is_empty())
    }

    pub(super) fn read(row: &mut Columns) -> Result<Self, StoreError> {
        Ok(Self {
            id: row.int()?,
            caller: row.text()?,
            is_active: row.boolean()?,
            pending_count: row.int()?,
            oldest: row.optional()?,
        })
    }
}

/// One change of a request to a final state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PendingCallback {
    /// By the database's clock, so it orders the changes of one request, whichever processes made them.
    pub created: Millis,
    pub request: Uuid,
    pub state: RequestState,
}

impl Store {
    /// The query whose rows `ReceiverRow::read` reads.
    pub(super) fn build_receivers_query(&self) -> Statement {
        sql!(
            "SELECT id, caller, active, pending,
                    coalesce((SELECT min(created) FROM waspy_outbox_callbacks WHERE receiver = c.id), 0)
             FROM waspy_outbox_receivers c WHERE upstream = $1 ORDER BY caller",
            self.upstream(),
        )
    }

    /// Starts or stops the recording of callbacks for each caller. Those that are pending remain.
    pub async fn set_receivers_active(&self, changes: &[(&str, bool)]) -> Result<(), StoreError> {
        let upserts = changes.iter().map(|&(caller, is_active)| {
            sql!(
                "INSERT INTO waspy_outbox_receivers (id, upstream, caller, active) VALUES ($1, $2, $3, $4)
                 ON CONFLICT (id) DO UPDATE SET active = $4",
                xxh3_64(format!("{}\n{caller}", self.upstream()).as_bytes()).cast_signed(),
                self.upstream(),
                caller,
                is_active,
            )
        });
        self.write(upserts.collect()).await.map(drop)
    }

    /// Up to `limit` due callbacks for `sent`, and as many for the other states. Each list starts with those that have
    /// had no attempt, newest first, so that neither a backlog nor refused callbacks delay a new one.
    pub async fn list_due_callbacks(
        &self,
        receiver: i64,
        now: Millis,
        limit: usize,
    ) -> Result<[Vec<PendingCallback>; 2], StoreError> {
        let queries = [0_i64, 1].map(|priority| {
            sql!(
                "SELECT created, request, state FROM waspy_outbox_callbacks
                 WHERE receiver = $1 AND priority = $2 AND due >= 0 AND due <= $3 ORDER BY due, created DESC LIMIT $4",
                receiver,
                priority,
                now,
                limit as i64,
            )
        });
        let read =
            |row: &mut Columns| Ok(PendingCallback { created: row.int()?, request: row.id()?, state: row.int()? });
        let mut found = self.read(queries.into()).await?;
        Ok([found.rows(read)?, found.rows(read)?])
    }

    /// Postpones each callback to the time of its retry, or deletes it if it has none.
    pub async fn update_callbacks(
        &self,
        receiver: i64,
        updates: Vec<(PendingCallback, Option<Millis>)>,
    ) -> Result<(), StoreError> {
        let statements = updates.into_iter().map(|(PendingCallback { created, request, state }, due)| match due {
            Some(due) => sql!(
                "UPDATE waspy_outbox_callbacks SET due = $5
                 WHERE receiver = $1 AND created = $2 AND request = $3 AND state = $4",
                receiver,
                created,
                request,
                state,
                due,
            ),
            None => sql!(
                "DELETE FROM waspy_outbox_callbacks WHERE receiver = $1 AND created = $2 AND request = $3 AND state = $4",
                receiver,
                created,
                request,
                state,
            ),
        });
        self.write(statements.collect()).await.map(drop)
    }

    /// Deletes a batch of the callbacks that were recorded before `kept_since`, and returns how many.
    pub async fn purge_callbacks(&self, receiver: i64, kept_since: Millis) -> Result<u64, StoreError> {
        let delete = sql!(
            "DELETE FROM waspy_outbox_callbacks WHERE (receiver, created, request, state) IN (
                 SELECT receiver, created, request, state FROM waspy_outbox_callbacks
                 WHERE receiver = $1 AND created < $2 ORDER BY created LIMIT $3)",
            receiver,
            kept_since,
            MAX_BATCH_ROW_COUNT,
        );
        Ok(self.write(vec![delete]).await?.changed())
    }
}
