//! Owns each request from the last byte of its body to its outcome, whether or not its client stays.
//!
//! `Dispatcher::dispatch` starts the request's `task`, which queries the outbox (`lookup`), resolves whether it is a
//! `duplicate`, and then runs its job. By its `policy`, a disconnect or an overload makes it `transfer` to the outbox.
//! A GET takes the path in `read` instead.

mod context;
pub mod dedup;
mod duplicate;
mod job;
mod kept;
mod lookup;
mod outcome;
mod policy;
mod read;
mod recipient_lock;
mod request;
mod subscription;
mod task;
mod transfer;
mod window_guard;

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::sleep;
use tokio_util::task::TaskTracker;

use self::context::DispatchContext;
use self::dedup::{DedupIndex, DedupRequest, DedupSettings};
use self::job::{KeyGenerator, build_job, enqueue_job};
pub(crate) use self::outcome::DispatchError;
pub use self::outcome::Outcome;
use self::policy::StorePolicy;
use self::read::ReadCoalescer;
use self::recipient_lock::RecipientLock;
use self::request::{Dispatch, RequestSubscription};
pub(crate) use self::subscription::Subscription;
use self::task::run_dispatch;
use self::window_guard::WindowGuard;
use crate::account::Account;
use crate::cache::ReadKey;
use crate::classify::{Classification, SharedRegistry};
use crate::config::Config;
use crate::outbox::Outbox;
use crate::schedule::{SuspendPolicy, Time};
use crate::telemetry::Stats;
use crate::upstream::UpstreamRequest;
use crate::waspy::CallKind;

const MIN_SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// A request whose body has arrived whole.
pub struct IncomingRequest {
    /// As in its log line.
    pub id: Rc<str>,
    pub request: Rc<UpstreamRequest>,
    pub classification: Rc<Classification>,
    pub arrived: Time,
    /// Its client may have waited in the listen backlog before `arrived`.
    pub may_have_waited: bool,
}

pub struct Dispatcher {
    context: Rc<DispatchContext>,
    reads: Rc<ReadCoalescer>,
    keys: KeyGenerator,
    tasks: TaskTracker,
    is_sweeping: Rc<Cell<bool>>,
}

impl Dispatcher {
    /// `secret` makes its idempotency keys unguessable.
    pub fn new(registry: Rc<SharedRegistry>, outbox: Rc<Outbox>, stats: Rc<Stats>, secret: [u8; 32]) -> Self {
        stats.has_store.set(outbox.has_location());
        let reads = ReadCoalescer::new(stats.clone()).into();
        let index = DedupIndex::new(DedupSettings::new(&registry.get().config)).into();
        let (recipient_locks, window_states, key_verification, unstored_count) = Default::default();
        let context = DispatchContext {
            registry,
            outbox,
            stats,
            index,
            recipient_locks,
            window_states,
            key_verification,
            unstored_count,
        };
        Self {
            context: context.into(),
            reads,
            keys: KeyGenerator::new(secret),
            tasks: TaskTracker::new(),
            is_sweeping: Rc::default(),
        }
    }

    pub fn reload(&self, config: &Config) {
        self.context.index.borrow_mut().settings = DedupSettings::new(config);
    }

    /// Takes a request over. It does not wait, so a client that has sent its last byte can no longer lose it.
    pub fn dispatch(&self, incoming: IncomingRequest) -> Subscription {
        let (context, registry) = (self.context.clone(), self.context.registry.get());
        let Classification { overrides, preferences, .. } = &*incoming.classification;
        let max_wait =
            overrides.max_wait.unwrap_or(registry.config.queue.max_wait).min(preferences.wait.unwrap_or(Duration::MAX));
        if let Some(key) = ReadKey::from_request(&incoming.request) {
            return self.reads.dispatch_read(incoming, key, max_wait, &registry.config, &self.tasks);
        }
        let IncomingRequest { id, request, classification, arrived, may_have_waited } = incoming;
        let Classification { identity, flow, recipient, duplicate_rule, .. } = &*classification;
        let policy = StorePolicy::new(&request, &classification, &registry.config);
        let suspend_policy = match policy {
            StorePolicy::After(delay) => SuspendPolicy::After(delay),
            // The client of a batch needs the result for each item.
            StorePolicy::Auto if context.outbox.has_location() && flow.kind != CallKind::Batch => {
                SuspendPolicy::OnOverload
            }
            _ => SuspendPolicy::Never,
        };
        let key = self.keys.generate_key(&request, *duplicate_rule);
        let window_guard = WindowGuard::new(&context, &classification);
        let job = build_job(&request, &classification, key, suspend_policy, arrived, max_wait);
        let job = enqueue_job(&id, &request, &classification, job, window_guard.clone());
        let dedup_request = DedupRequest {
            rule: *duplicate_rule,
            fingerprint: classification.fingerprint,
            content_fingerprint: classification.content_fingerprint,
            sender: classification.sender,
            flow: *flow,
            recipient: *recipient,
            retry_safety: request.retry_safety,
            key,
            is_kept: policy != StorePolicy::Never,
            arrived,
            may_have_waited,
            max_wait,
        };
        let ticket = context.index.borrow_mut().register(identity.account.now(), dedup_request);
        self.start_sweeping(&identity.account);
        let is_ordered = policy.may_store() && flow.kind.is_message();
        let lock = recipient
            .filter(|_| is_ordered)
            .map(|recipient| RecipientLock::new(context.recipient_locks.clone(), (*flow, recipient)));
        let (enqueued, job, ticket) = (job.job, Rc::new(job).into(), ticket.into());
        let (storable, has_stored_abandoned, client) = Default::default();
        let dispatch = Rc::new(Dispatch {
            context,
            id,
            request,
            classification,
            policy,
            arrived,
            max_wait,
            enqueued,
            job,
            ticket,
            lock,
            window_guard,
            storable,
            has_stored_abandoned,
            client,
        });
        self.tasks.spawn_local(run_dispatch(dispatch.clone()));
        Subscription::Request(RequestSubscription(dispatch))
    }

    /// Sweeps the index until it is empty, so that an idle proxy runs no timer.
    fn start_sweeping(&self, account: &Rc<Account>) {
        if self.is_sweeping.replace(true) {
            return;
        }
        let (context, account, is_sweeping) = (self.context.clone(), account.clone(), self.is_sweeping.clone());
        spawn_local(async move {
            while is_sweeping.get() {
                let remember = context.index.borrow().settings.remember;
                sleep(MIN_SWEEP_INTERVAL.max(remember / 4)).await;
                is_sweeping.set(context.index.borrow_mut().sweep(account.now()));
            }
        });
    }

    /// Waits until every request has ended or is stored.
    pub async fn wait_until_idle(&self) {
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// How many messages without a client would be lost if the process ended now, or have been by its shutdown.
    pub fn get_unstored_count(&self) -> usize {
        self.context.unstored_count.get()
    }
}
