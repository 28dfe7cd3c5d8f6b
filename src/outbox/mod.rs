//! Stores requests durably, and sends them later through the same scheduler as all others.
//!
//! | Component | Owns |
//! |---|---|
//! | `writer` | admission, the inserts in progress, and the lookup before scheduling |
//! | `sender` | a task and a circuit breaker for each flow, and their job handles |
//! | `callback` | a task for each `callback_url` that has callbacks to deliver |
//! | `leader` | the lease that lets one process send |
//! | `maintenance` | opening, polling, expiry and purging |
//! | `health` | whether the store works |
//! | `backlog` | the counts of what is stored |
//! | `rate_meter` | the measured rate, from which `completion` estimates |
//!
//! Until it is needed the outbox has no file, thread or timer.

mod backlog;
mod callback;
mod cipher;
pub mod clock;
mod completion;
mod context;
mod drain;
mod expiry;
mod files;
mod format;
mod hashes;
mod health;
mod leader;
mod maintenance;
mod mode;
mod open;
mod original;
mod page;
mod rate_meter;
mod recipient_filter;
mod report;
mod search;
mod sender;
mod snapshot;
mod storable;
pub mod store;
mod writer;

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use foldhash::HashSet;
use tokio::task::spawn_local;
use tokio::time::{Instant, timeout};
use tokio_util::task::{AbortOnDropHandle, TaskTracker};
use uuid::Uuid;

pub(crate) use self::backlog::MAX_POLL_AGE;
use self::backlog::MAX_QUEUED_FLOW_COUNT;
use self::callback::CallbackSender;
pub use self::callback::CallbackSnapshot;
use self::clock::Clock;
pub use self::completion::Completion;
pub(crate) use self::completion::estimate_completions;
use self::context::OutboxContext;
pub(crate) use self::expiry::get_requeued_expiry;
use self::health::{MonitoredStore, StoreHealth};
use self::leader::LeaderElector;
use self::maintenance::Maintenance;
pub use self::maintenance::StoreOpener;
pub(crate) use self::mode::OutboxMode;
pub use self::open::EncryptedStore;
pub(crate) use self::open::{check_store_durability, find_store_location, may_store_exist};
pub(crate) use self::original::StoredRow;
pub(crate) use self::page::{SearchError, SearchPage, SearchQuery};
pub(crate) use self::report::RequestReport;
pub(crate) use self::search::SearchTerm;
use self::sender::Sender;
pub(crate) use self::sender::{is_pileup, may_repeat};
pub use self::snapshot::{BlockedFlow, OutboxSnapshot};
pub(crate) use self::snapshot::{TemplateCounts, sum_by_template};
pub(crate) use self::storable::StorableRequest;
use self::store::{RequestFilter, StoreError};
use self::writer::Writer;
pub(crate) use self::writer::{AdmissionError, BacklogCheck, Committed, Lookup, StoreOptions};
use crate::classify::{Classification, Identity, SharedRegistry};
use crate::config::Config;
use crate::upstream::UpstreamRequest;

/// How long the start, or a request that needs the store, waits for it to open.
const OPEN_TIMEOUT: Duration = Duration::from_secs(2);
const CANCEL_HINT: &str = "to stop them, run `waspy-proxy outbox cancel` with --template, --caller or --all";

/// Where the outbox gets its store and its time.
pub struct OutboxEnvironment {
    pub opener: StoreOpener,
    pub clock: Clock,
    /// Whether a store location is known.
    pub has_location: bool,
    /// Whether that location may contain requests already.
    pub may_exist: Box<dyn Fn() -> bool>,
    /// Whether replicas share the store.
    pub is_shared: bool,
}

impl OutboxEnvironment {
    /// The store that the settings name, and the system's clock.
    pub fn new(config: &Config) -> Self {
        let (has_location, is_shared, config) =
            (find_store_location(config).is_ok(), config.outbox.get_postgres_url().is_some(), config.clone());
        let opener: StoreOpener = Box::new(|config| Box::pin(EncryptedStore::open(config)));
        Self {
            opener,
            clock: Clock::new(clock::now),
            has_location,
            may_exist: Box::new(move || may_store_exist(&config)),
            is_shared,
        }
    }
}

/// This process's outbox.
pub struct Outbox {
    context: Rc<OutboxContext>,
    pub writer: Rc<Writer>,
    pub sender: Rc<Sender>,
    maintenance: Rc<Maintenance>,
    /// Running from the first use on.
    maintenance_task: OnceCell<AbortOnDropHandle<()>>,
    has_location: bool,
    may_exist: Box<dyn Fn() -> bool>,
    /// The flows whose first stored disconnect has been logged.
    disconnected_flows: RefCell<HashSet<i64>>,
}

impl Outbox {
    pub fn new(registry: Rc<SharedRegistry>, environment: OutboxEnvironment) -> Self {
        let OutboxEnvironment { opener, clock, has_location, may_exist, is_shared } = environment;
        let (store, unrecorded) = (MonitoredStore::new(), TaskTracker::new());
        let (backlog, rate_meters) = Default::default();
        let context = Rc::new(OutboxContext { registry, store, backlog, rate_meters, clock, unrecorded });
        let (writer, elector) =
            (Rc::new(Writer::new(context.clone(), is_shared)), Rc::new(LeaderElector::new(context.clone())));
        let sender = Rc::new(Sender::new(context.clone(), elector.clone()));
        let maintenance = Rc::new(Maintenance {
            context: context.clone(),
            opener,
            writer: writer.clone(),
            callbacks: CallbackSender::new(context.clone(), elector.clone()),
            elector,
            sender: sender.clone(),
        });
        let (maintenance_task, disconnected_flows) = Default::default();
        Self { context, writer, sender, maintenance, maintenance_task, has_location, may_exist, disconnected_flows }
    }

    /// Opens the store if it may contain requests, or the settings give a duration. The error is one that must stop the
    /// start: a wrong key or a newer schema in a store that is configured, or a file that a duration needs and that
    /// cannot be written. A server may come up later.
    pub async fn start(&self) -> Result<(), StoreError> {
        let config = &self.context.get_registry().config;
        self.get_mode().log();
        if !self.may_have_requests() {
            return Ok(());
        }
        self.open().await;
        if !self.is_shared() {
            self.context.store.wait_until_opened().await;
        }
        self.log_backlog("stored requests from an earlier run will be sent");
        match self.context.store.get_error().filter(|_| self.context.store.get().is_none()) {
            Some(error @ StoreError::Unusable(_)) if config.outbox.store.is_some() || config.has_outbox_delay() => {
                Err(error)
            }
            Some(error) if !self.is_shared() && config.has_outbox_delay() => Err(error),
            _ => Ok(()),
        }
    }

    pub fn get_mode(&self) -> OutboxMode {
        OutboxMode::new(&self.context.get_registry().config, self.has_location)
    }

    /// Whether a store location is known, even if the store has not been opened or is failing.
    pub fn has_location(&self) -> bool {
        self.has_location
    }

    /// Whether replicas share the store.
    pub fn is_shared(&self) -> bool {
        self.writer.filter.is_none()
    }

    /// Whether anything has needed the store yet.
    pub fn is_in_use(&self) -> bool {
        self.maintenance_task.get().is_some()
    }

    fn may_have_requests(&self) -> bool {
        self.is_in_use() || self.context.get_registry().config.has_outbox_delay() || (self.may_exist)()
    }

    /// Opens the store on first use, and returns whether it is open.
    async fn open(&self) -> bool {
        let store = &self.context.store;
        self.maintenance_task.get_or_init(|| {
            store.set_health(StoreHealth::Opening);
            AbortOnDropHandle::new(spawn_local(self.maintenance.clone().run()))
        });
        if store.get_health() == StoreHealth::Opening {
            _ = Box::pin(timeout(OPEN_TIMEOUT, store.wait_until_opened())).await;
        }
        store.get().is_some()
    }

    /// Opens the store if need be, and computes the request's hashes. `None` if the store cannot be opened.
    pub async fn prepare(
        &self,
        request: &Rc<UpstreamRequest>,
        classification: &Rc<Classification>,
        arrived: Instant,
    ) -> Option<StorableRequest> {
        let create = || {
            StorableRequest::new(
                self.context.clone(),
                request.clone(),
                classification.clone(),
                self.context.clock.to_wall_time(arrived),
            )
        };
        self.open().await.then(create)
    }

    /// The stored request with this id. It creates no store.
    pub async fn find_row(&self, id: Uuid) -> Result<Option<StoredRow>, StoreError> {
        if !self.open_existing().await? {
            return Ok(None);
        }
        StoredRow::read(&self.context, id).await
    }

    /// A page of the requests that `identity` owns and that match `query`. It creates no store.
    pub async fn search(&self, identity: &Identity, query: &SearchQuery) -> Result<SearchPage, SearchError> {
        if !self.open_existing().await? {
            return Ok(SearchPage::default());
        }
        page::find_page(&self.context, identity, query).await
    }

    /// Opens the store if it may have requests, and returns whether it may.
    async fn open_existing(&self) -> Result<bool, StoreError> {
        if !self.may_have_requests() {
            return Ok(false);
        }
        if self.open().await {
            return Ok(true);
        }
        Err(self.context.store.get_error().unwrap_or(StoreError::Failed("the outbox's store is still opening".into())))
    }

    /// The source of wall time. Reading it does not open the store.
    pub fn get_clock(&self) -> &Clock {
        &self.context.clock
    }

    /// How long ago a time in the store was.
    pub fn get_age(&self, time: store::Millis) -> Duration {
        self.context.clock.get_age(time)
    }

    /// The request has been committed, and nothing of it is in flight.
    pub fn on_stored(&self, storable: &StorableRequest) {
        self.sender.wake_flow(storable.flow.id);
    }

    /// The request has succeeded without being stored.
    pub fn on_direct_success(&self, storable: &StorableRequest) {
        self.sender.on_direct_success(storable.flow.id);
    }

    /// Whether requests like this one are stored under another API key of its caller, which Waspy rejects.
    pub fn has_rejected_sibling(&self, StorableRequest { flow, .. }: &StorableRequest) -> bool {
        let is_rejected =
            |sibling: &store::StoredFlow| sibling.error.as_ref().is_some_and(store::FlowError::is_unauthorized);
        flow.listed && self.context.backlog.borrow().iter_siblings(flow).any(is_rejected)
    }

    /// Warns, once for each flow, that a disconnect does not stop a message.
    pub fn log_stored_disconnect(&self, StorableRequest { flow, .. }: &StorableRequest) {
        let mut logged = self.disconnected_flows.borrow_mut();
        if logged.len() < MAX_QUEUED_FLOW_COUNT && logged.insert(flow.id) {
            let (caller, template) = (&*flow.caller, Some(&*flow.template).filter(|name| !name.is_empty()));
            let count = self.context.backlog.borrow().get_queued_count(flow.id);
            tracing::warn!(
                caller,
                template,
                count,
                "clients disconnected, and their messages were stored and will be sent; {CANCEL_HINT}"
            );
        }
    }

    fn log_backlog(&self, message: &str) {
        if let count @ 1.. = self.context.backlog.borrow().get_total_queued_count() {
            tracing::warn!(count, "{message}; {CANCEL_HINT}");
        }
    }

    /// `None` until the outbox is used.
    pub fn get_snapshot(&self) -> Option<OutboxSnapshot> {
        let (config, backlog) = (&self.context.get_registry().config, self.context.backlog.borrow());
        self.is_in_use().then(|| OutboxSnapshot {
            problem: self
                .context
                .store
                .get_error()
                .map(|error| error.to_string())
                .or_else(|| backlog.get_full_reason(config)),
            templates: sum_by_template(
                backlog.iter_flows(),
                &RequestFilter::default(),
                &estimate_completions(backlog.iter_flows(), backlog.rates(), config.quota, self.context.clock.now()),
            ),
            ended: backlog.finalized.clone(),
            bytes: backlog.byte_count(),
            callbacks: self.maintenance.callbacks.list_snapshots(),
        })
    }

    /// Starts no more attempts, and leaves the sending to the next process. Requests are still stored.
    pub fn stop_sending(&self) {
        self.maintenance.elector.resign();
        self.sender.wake_changed_flows();
        self.context.store.poll_requested.notify_one();
    }

    /// After `stop_sending`, waits until every result is recorded and the lease is released.
    pub async fn flush(&self) {
        self.context.unrecorded.close();
        self.context.unrecorded.wait().await;
        if let Some(opened) = self.context.store.get() {
            // This write comes after all others, so it also waits for those that are not awaited.
            _ = opened.store.release_lease().await;
            self.maintenance.refresh_counts().await;
        }
    }

    /// Closes the store, whether or not `flush` has completed.
    pub async fn close(&self) {
        self.maintenance_task.get().inspect(|task| task.abort());
        self.log_backlog("stored requests remain, and will be sent by another replica or after the next start");
        if let Some(opened) = self.context.store.get()
            && let Err(error) = opened.close().await
        {
            tracing::error!("{error}");
        }
    }
}
