//! The path of a GET: a response from the cache, or from a job that it shares with identical requests.
//!
//! A GET joins only a job that has had no attempt, so no response is older than its request. On a cached route it also
//! joins a job in flight whose response the cache would serve to it.

mod shared_job;
mod subscription;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;
use tokio_util::task::TaskTracker;

use self::shared_job::SharedJob;
pub use self::subscription::ReadSubscription;
use super::{IncomingRequest, Subscription};
use crate::cache::{CacheControl, ReadKey};
use crate::config::Config;
use crate::schedule::Time;
use crate::telemetry::{ReadSource, Stats};

type CoalescingKey = (ReadKey, CacheControl);

pub struct ReadCoalescer {
    /// The newest job of each key, until it ends.
    jobs: RefCell<HashMap<CoalescingKey, Rc<SharedJob>>>,
    /// The connected clients that have joined another's job, which `queue.max_requests` does not count.
    joined_count: Cell<usize>,
    stats: Rc<Stats>,
}

impl ReadCoalescer {
    pub fn new(stats: Rc<Stats>) -> Self {
        Self { jobs: RefCell::default(), joined_count: Cell::new(0), stats }
    }

    /// Serves the GET whose `ReadKey` is `read_key`. The task of a new job runs on `tasks`.
    pub fn dispatch_read(
        self: &Rc<Self>,
        incoming: IncomingRequest,
        read_key: ReadKey,
        max_wait: Duration,
        config: &Config,
        tasks: &TaskTracker,
    ) -> Subscription {
        let IncomingRequest { id, request, classification, .. } = &incoming;
        let (account, control) = (&classification.identity.account, CacheControl::parse(&request.headers));
        let (now, cache, key) = (account.now(), account.cache.borrow(), (read_key, control));
        if let Some(response) = cache.get_response(now, request, read_key, control) {
            tracing::debug!(request_id = &**id, "served from the cache");
            self.stats.record_read(account.name(), request.route, ReadSource::Cache);
            return Subscription::Cached(response.into());
        }
        let freshness_bound = cache.get_freshness_bound(now, request, control);
        let joinable_job = self.find_joinable_job(&key, &incoming, freshness_bound, config);
        let has_joined = joinable_job.is_some();
        let job = match joinable_job {
            Some(job) => {
                tracing::debug!(request_id = &**id, original = job.get_request_id(), "joined an identical read");
                job.add_request(&incoming, max_wait);
                job
            }
            None => {
                self.stats.record_read(account.name(), request.route, ReadSource::NewJob(read_key.get_short_hash()));
                let job = Rc::new(SharedJob::enqueue(&incoming, max_wait));
                self.jobs.borrow_mut().insert(key, job.clone());
                tasks.spawn_local(self.clone().run_job(key, job.clone()));
                job
            }
        };
        let cache_control = freshness_bound.map(|_| control);
        Subscription::Read(ReadSubscription::new(self.clone(), job, &incoming, max_wait, has_joined, cache_control))
    }

    /// `freshness_bound` is `ResponseCache::get_freshness_bound`.
    fn find_joinable_job(
        &self,
        key: &CoalescingKey,
        incoming: &IncomingRequest,
        freshness_bound: Option<Time>,
        config: &Config,
    ) -> Option<Rc<SharedJob>> {
        // The connection limit leaves this many beyond a full queue. Further GETs get jobs, which a full queue evicts.
        let has_capacity = self.joined_count.get() < config.queue.max_requests / 4;
        self.jobs.borrow().get(key).filter(|job| has_capacity && job.is_joinable(incoming, freshness_bound)).cloned()
    }

    async fn run_job(self: Rc<Self>, key: CoalescingKey, job: Rc<SharedJob>) {
        job.publish_outcome().await;
        let mut jobs = self.jobs.borrow_mut();
        if jobs.get(&key).is_some_and(|newest| Rc::ptr_eq(newest, &job)) {
            jobs.remove(&key);
            let capacity = (jobs.len() * 4).max(64);
            jobs.shrink_to(capacity);
        }
    }
}
