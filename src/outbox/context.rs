//! What the outbox's components share.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::sleep;
use tokio_util::task::TaskTracker;

use super::backlog::Backlog;
use super::clock::Clock;
use super::health::{MonitoredStore, WRITE_RETRY_DELAY};
use super::rate_meter::RateMeters;
use super::store::{FencingToken, FlowCounts, RequestState, RowUpdate, Store, StoredFlow};
use crate::classify::{CallerRegistry, SharedRegistry};
use crate::schedule::Settings;
use crate::waspy::RetrySafety;

pub struct OutboxContext {
    pub registry: Rc<SharedRegistry>,
    pub store: MonitoredStore,
    pub backlog: RefCell<Backlog>,
    pub rate_meters: RateMeters,
    pub clock: Clock,
    /// Holds a token for each attempt whose result is not yet recorded.
    pub unrecorded: TaskTracker,
}

impl OutboxContext {
    /// The settings in effect.
    pub fn get_registry(&self) -> Rc<CallerRegistry> {
        self.registry.get()
    }

    pub fn get_store(&self) -> &Store {
        &self.store.get_opened().store
    }

    /// The scheduler's settings, for the durations on which the two must agree.
    pub fn get_settings(&self) -> Rc<Settings> {
        self.get_registry().settings.clone()
    }

    /// Whether the settings in effect allow an attempt of the flow now.
    pub fn is_window_open(&self, flow: &StoredFlow) -> bool {
        self.get_registry().get_send_window(&flow.template).is_open(self.clock.now())
    }

    /// Whether neither a pause nor its send window holds the flow back.
    pub fn is_flow_enabled(&self, stored: &FlowCounts) -> bool {
        !stored.paused && self.is_window_open(&stored.flow)
    }

    /// How long an attempt to write can stay in flight.
    pub fn get_attempt_timeout(&self) -> Duration {
        self.get_settings().get_attempt_timeout(RetrySafety::NonIdempotent)
    }

    /// No backoff that this process sets is as long.
    pub fn get_max_backoff(&self) -> Duration {
        self.get_attempt_timeout() + self.get_settings().get_long_backoff(u32::MAX)
    }

    /// Writes `update`, retrying until the store has it. Until then the request's mark stands, which is safe.
    /// A final state is counted, and logged with Waspy's `status`.
    pub async fn update_row(&self, token: FencingToken, flow: &StoredFlow, update: RowUpdate, status: Option<u16>) {
        let written = loop {
            match self.store.monitor_write(self.get_store().update_row(token, update.clone(), self.clock.now())).await {
                Ok(written) => break written,
                Err(_) => sleep(WRITE_RETRY_DELAY).await,
            }
        };
        let Some(written) = written.filter(|_| update.state != RequestState::Queued) else { return };
        self.backlog.borrow_mut().count_finalized(&flow.account, written);
        let (id, attempts) = (token.id.to_string(), update.progress.attempts);
        let (account, caller, state) = (&*flow.account, &*flow.caller, written.name());
        match written {
            RequestState::Unknown => tracing::warn!(id, account, caller, state, status, attempts, "stored request"),
            _ => tracing::info!(id, account, caller, state, status, attempts, "stored request"),
        }
    }
}
