//! One request between its client and its task: the state that they share, and the client's subscription.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::context::DispatchContext;
use super::dedup::{AckState, ClientEvent, Ticket};
use super::outcome::Outcome;
use super::policy::StorePolicy;
use super::recipient_lock::RecipientLock;
use super::window_guard::WindowGuard;
use crate::account::{Account, JobHandle};
use crate::classify::{Classification, check_api_key};
use crate::outbox::StorableRequest;
use crate::schedule::{EnqueuedJob, JobOutcome, JobStats, KeyStatus, Time};
use crate::upstream::UpstreamRequest;

/// The maximum delay of a response while the store records what it supersedes.
const SUPERSEDE_TIMEOUT: Duration = Duration::from_millis(750);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ClientState {
    Waiting,
    /// It has an outcome to read.
    Notified,
    Responded,
    Disconnected,
}

/// A request whose body has arrived whole.
pub struct Dispatch {
    pub context: Rc<DispatchContext>,
    pub id: Rc<str>,
    pub request: Rc<UpstreamRequest>,
    pub classification: Rc<Classification>,
    pub policy: StorePolicy,
    pub arrived: Time,
    pub max_wait: Duration,
    /// What the scheduler decided on its arrival.
    pub enqueued: EnqueuedJob,
    pub job: RefCell<Rc<JobHandle>>,
    pub ticket: RefCell<Ticket>,
    pub lock: Option<RecipientLock>,
    pub window_guard: Option<Rc<WindowGuard>>,
    pub storable: OnceCell<Box<StorableRequest>>,
    /// The store has an abandoned request to the same recipient.
    pub has_stored_abandoned: Cell<bool>,
    pub client: ClientChannel,
}

pub struct ClientChannel {
    state: Cell<ClientState>,
    outcome: Cell<Option<(Outcome, JobStats)>>,
    /// Wakes the client's handler.
    outcome_sent: Notify,
    /// Wakes the task.
    client_left: Notify,
}

impl Default for ClientChannel {
    fn default() -> Self {
        Self {
            state: Cell::new(ClientState::Waiting),
            outcome: Cell::new(None),
            outcome_sent: Notify::new(),
            client_left: Notify::new(),
        }
    }
}

impl Dispatch {
    pub fn get_account(&self) -> &Rc<Account> {
        &self.classification.identity.account
    }

    pub fn now(&self) -> Time {
        self.get_account().now()
    }

    pub fn get_job(&self) -> Rc<JobHandle> {
        self.job.borrow().clone()
    }

    /// When its client must have a response.
    pub fn get_deadline(&self) -> Instant {
        self.get_account().to_instant(self.arrived + self.max_wait)
    }

    pub fn is_client_waiting(&self) -> bool {
        self.client.state.get() == ClientState::Waiting
    }

    pub fn has_disconnected(&self) -> bool {
        self.client.state.get() == ClientState::Disconnected
    }

    /// Waits until the client has read its outcome or has disconnected, and returns which. It is cancel-safe.
    pub async fn wait_for_client(&self) -> ClientState {
        while matches!(self.client.state.get(), ClientState::Waiting | ClientState::Notified) {
            self.client.client_left.notified().await;
        }
        self.client.state.get()
    }

    /// Waits until the client has disconnected without a response. It is cancel-safe.
    pub async fn wait_for_disconnect(&self) {
        if self.wait_for_client().await == ClientState::Responded {
            std::future::pending().await
        }
    }

    /// Under `auto`, a store that has no location is not even tried, since its absence is no fault.
    pub fn may_use_store(&self) -> bool {
        self.policy.may_store() && (self.policy != StorePolicy::Auto || self.context.outbox.has_location())
    }

    /// Opens the store if need be. `None` if that fails.
    pub async fn prepare_storable(&self) -> Option<&StorableRequest> {
        if self.storable.get().is_none() {
            let arrived = self.get_account().to_instant(self.arrived);
            let storable = self.context.outbox.prepare(&self.request, &self.classification, arrived).await?;
            self.storable.get_or_init(|| storable.into());
        }
        self.storable.get().map(|storable| &**storable)
    }

    /// Asks Waspy about the request's API key, if that has `status`.
    pub async fn check_api_key_if(&self, status: KeyStatus) -> Option<JobOutcome> {
        let identity = &self.classification.identity;
        let has_status = || (identity.account.get_key_status(identity.key) == status).then_some(());
        has_status()?;
        // The check that holds the lock may be of the same key.
        let _guard = self.context.key_verification.lock().await;
        has_status()?;
        let max_wait = self.get_deadline().saturating_duration_since(Instant::now());
        Some(check_api_key(identity, &self.request, self.id.clone(), max_wait).await)
    }

    pub async fn acquire_lock(&self) -> bool {
        match &self.lock {
            Some(lock) => lock.acquire().await,
            None => false,
        }
    }

    pub fn release_lock(&self, is_stored: bool) {
        self.lock.iter().for_each(|lock| lock.release(is_stored));
    }

    /// Gives the client its outcome, unless it has had one or has disconnected.
    pub async fn respond(&self, outcome: Outcome, stats: JobStats) {
        let is_acknowledged =
            matches!(get_client_event(&outcome, &stats), ClientEvent::Accepted | ClientEvent::Rejected);
        // Committed before the response, since the app's next message may follow a crash or go to another replica.
        if let Some(storable) = self.storable.get().filter(|_| is_acknowledged && self.is_client_waiting())
            && (self.has_stored_abandoned.get() || self.context.index.borrow().would_supersede(&self.ticket.borrow()))
        {
            let arrived = self.get_account().to_instant(self.ticket.borrow().get_original_arrival());
            _ = Box::pin(timeout(SUPERSEDE_TIMEOUT, storable.supersede_abandoned(arrived))).await;
        }
        if self.is_client_waiting() {
            self.client.state.set(ClientState::Notified);
            self.client.outcome.set(Some((outcome, stats)));
            self.client.outcome_sent.notify_one();
        }
    }

    /// If the request or its original is stored, brings the store's copy of its `AckState` up to date.
    pub fn write_ack_state(&self) {
        let ticket = self.ticket.borrow();
        let (Some(storable), Some(id), Some(state)) =
            (self.storable.get(), ticket.get_stored_id(), ticket.get_ack_state())
        else {
            return;
        };
        match state {
            AckState::Waiting => {}
            AckState::Abandoned(time) => storable.mark_abandoned(id, self.get_account().to_instant(time)),
            AckState::Acknowledged => storable.delete_key(id),
        }
    }

    fn on_client_event(&self, state: ClientState, event: ClientEvent) {
        self.client.state.set(state);
        self.context.index.borrow_mut().on_client_event(self.now(), &self.ticket.borrow(), event);
        self.write_ack_state();
        self.client.client_left.notify_one();
    }
}

fn get_client_event(outcome: &Outcome, stats: &JobStats) -> ClientEvent {
    match outcome {
        Outcome::Stored { .. } => ClientEvent::Accepted,
        Outcome::Response(response) if response.error.is_none() => ClientEvent::Accepted,
        _ if stats.may_be_delivered => ClientEvent::Unknown,
        Outcome::Response(_) => ClientEvent::Rejected,
        Outcome::Failed(_) => ClientEvent::NotSent,
    }
}

/// The `Subscription` of a request that has a task of its own.
pub struct RequestSubscription(pub(super) Rc<Dispatch>);

impl RequestSubscription {
    pub async fn wait_for_outcome(&self) -> (Outcome, JobStats) {
        loop {
            if let Some((outcome, stats)) = self.0.client.outcome.take() {
                self.0.on_client_event(ClientState::Responded, get_client_event(&outcome, &stats));
                return (outcome, stats);
            }
            self.0.client.outcome_sent.notified().await;
        }
    }

    pub fn get_stats(&self) -> JobStats {
        let unread = self.0.client.outcome.take();
        let stats = unread.as_ref().map(|&(_, stats)| stats);
        self.0.client.outcome.set(unread);
        stats.or_else(|| self.0.job.borrow().get_stats()).unwrap_or_default()
    }

    pub fn is_kept(&self) -> bool {
        self.0.policy != StorePolicy::Never
    }
}

impl Drop for RequestSubscription {
    fn drop(&mut self) {
        if self.0.client.state.get() != ClientState::Responded {
            self.0.on_client_event(ClientState::Disconnected, ClientEvent::Disconnected);
            // At once, so that no attempt starts before the task has run.
            if !self.is_kept() {
                self.0.job.borrow().cancel();
            }
        }
    }
}
