//! A stored request as seen by a client: by its duplicate, or through its receipt's `Location`.

use std::rc::Rc;

use http::header::AUTHORIZATION;
use serde_json::Value;
use uuid::Uuid;

use super::clock::millis;
use super::context::OutboxContext;
use super::format::StoredResponse;
use super::health::with_stall_timeout;
use super::report::RequestReport;
use super::storable::StorableRequest;
use super::store::{Millis, RequestState, Row, StoreError};
use crate::classify::Identity;
use crate::schedule::KeyId;

/// A row as it was read. Each change applies only if the row has not changed since, and returns whether it did.
pub struct StoredRow {
    context: Rc<OutboxContext>,
    pub row: Row,
}

impl StoredRow {
    /// The store must be open.
    pub(super) async fn read(context: &Rc<OutboxContext>, id: Uuid) -> Result<Option<Self>, StoreError> {
        let row = with_stall_timeout(context.get_store().get_row(id)).await?;
        Ok(row.map(|row| Self { context: context.clone(), row }))
    }

    /// Its state, and when it ended.
    pub fn get_state(&self) -> (RequestState, Option<Millis>) {
        self.row.get_state(self.context.clock.now())
    }

    /// Whether an attempt is in flight, as opposed to a short backoff between two.
    pub fn is_in_flight(&self) -> bool {
        let soon = self.context.clock.now() + millis(self.context.get_settings().get_scaled_second());
        self.row.is_in_flight(soon) && self.row.response.is_empty()
    }

    /// Whether an attempt is in flight, and no earlier one may have been delivered.
    pub fn has_undecided_attempt(&self) -> bool {
        self.row.is_in_flight(self.context.clock.now()) && !self.row.progress.has_lost_attempt
    }

    pub fn get_response(&self) -> Option<StoredResponse> {
        self.context.store.get_opened().decrypt_response(&self.row)
    }

    pub fn build_report(&self) -> RequestReport {
        self.context.store.get_opened().build_report(&self.row)
    }

    /// See `RequestReport::build_lookup_object`.
    pub fn build_lookup_object(&self) -> Value {
        self.build_report().build_lookup_object(&self.row, self.context.clock.now())
    }

    pub fn is_owned_by(&self, identity: &Identity) -> bool {
        let decrypt = || self.context.store.get_opened().decrypt_request(&self.row);
        is_owner(identity, &self.row, || decrypt().map(|stored| stored.get_owner_ids()))
    }

    /// Whether it is sent for the caller of `identity`. An owner whose API key has been replaced is not that.
    pub fn is_sent_for(&self, identity: &Identity) -> bool {
        let decrypt = || self.context.store.get_opened().decrypt_request(&self.row);
        is_owner(identity, &self.row, || decrypt().map(|stored| [stored.get_api_key_id(); 2]))
    }

    /// Has it sent with the API key of `duplicate`, whose own key may have been revoked.
    pub async fn adopt_api_key(&self, duplicate: &StorableRequest) -> Result<bool, StoreError> {
        let Some(authorization) = duplicate.request.headers.get(AUTHORIZATION) else { return Ok(false) };
        with_stall_timeout(self.context.store.get_opened().replace_api_key(&self.row, authorization.clone())).await
    }

    /// Gives a queued request the full lifetime that a receipt promises.
    pub async fn extend_expiry(&self, duplicate: &StorableRequest) -> Result<bool, StoreError> {
        let expires = self.row.flow.get_send_window().add_open_time(self.row.created, millis(duplicate.get_lifetime()));
        if expires <= self.row.expires {
            return Ok(true);
        }
        with_stall_timeout(self.context.get_store().extend_expiry(&self.row, expires)).await
    }

    /// Queues a request again that has ended without being delivered, with a fresh expiry.
    pub async fn requeue(&self, duplicate: &StorableRequest) -> Result<bool, StoreError> {
        let (now, lifetime) = (self.context.clock.now(), millis(duplicate.get_lifetime()));
        let expires = self.row.flow.get_send_window().add_open_time(now, lifetime);
        let requeued = with_stall_timeout(self.context.get_store().requeue_request(&self.row, expires)).await;
        self.context.store.poll_requested.notify_one();
        requeued
    }

    /// Cancels it, unless it may be delivered or has ended.
    pub async fn cancel(&mut self) -> Result<bool, StoreError> {
        let now = self.context.clock.now();
        let is_cancelled =
            self.context.store.monitor_write(self.context.get_store().cancel_request(self.row.id, now)).await?;
        if is_cancelled {
            (self.row.state, self.row.ended) = (RequestState::Cancelled, Some(now));
            self.context.backlog.borrow_mut().count_finalized(&self.row.flow.account, RequestState::Cancelled);
        }
        Ok(is_cancelled)
    }
}

/// Whether `identity` has one of the API keys of `get_owner_ids`, or another key of the same listed caller.
pub(super) fn is_owner(identity: &Identity, row: &Row, get_owner_ids: impl FnOnce() -> Option<[KeyId; 2]>) -> bool {
    (row.flow.listed && identity.caller.listed && row.flow.caller == *identity.caller.name)
        || get_owner_ids().is_some_and(|ids| ids.contains(&identity.key))
}
