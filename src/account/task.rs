//! One account's task: it owns the requests, drives the scheduler and performs its actions.

use std::cell::{Cell, RefCell};
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;
use http::HeaderValue;
use http::header::AUTHORIZATION;
use tokio::sync::Notify;
use tokio::task::spawn_local;
use tokio::time::Instant;

use super::caller::Caller;
use super::coordination::CoordinationBackend;
use super::inbox::{Inbox, JobUpdate};
use super::state_logger::StateChangeLogger;
use crate::cache::ResponseCache;
use crate::schedule::{
    self, Attempt, AttemptError, AttemptResult, EnqueuedJob, Job, JobId, JobStats, KeyId, KeyStatus, Publication,
    RetryReason, Scheduler, SchedulerAction, Time,
};
use crate::telemetry::{CallerLabels, Stats};
use crate::upstream::{Transport, UpstreamRequest};
use crate::waspy::get_method_name;

/// Runs around each attempt of a job.
pub trait AttemptHook {
    /// Awaited before the attempt is written. If it returns `false`, the attempt is cancelled and its token refunded.
    fn before_attempt(self: Rc<Self>, attempt: &Attempt) -> Pin<Box<dyn Future<Output = bool>>>;

    /// Called with the result of each attempt that `before_attempt` allowed, before the scheduler gets it.
    fn after_attempt(&self, result: &AttemptResult);
}

/// A job, with what its attempts need.
pub struct Submission {
    pub job: Job,
    pub request: Rc<UpstreamRequest>,
    pub caller: Caller,
    /// Names the request in debug lines.
    pub request_id: Rc<str>,
    pub hook: Option<Rc<dyn AttemptHook>>,
}

/// An account's state, for the admin pages.
pub struct AccountSnapshot {
    pub name: Rc<str>,
    /// Whether the coordination backend is reachable; `None` without one.
    pub is_backend_up: Option<bool>,
    pub state: schedule::Snapshot,
}

/// The resources that all accounts share.
pub(super) struct SharedResources {
    pub epoch: Instant,
    pub transport: Box<dyn Transport>,
    pub backend: Option<CoordinationBackend>,
    pub stats: Rc<Stats>,
}

/// One Waspy account, with its own quota and queue.
pub struct Account {
    name: Rc<str>,
    shared: Rc<SharedResources>,
    scheduler: RefCell<Scheduler>,
    /// The jobs that have not finished.
    jobs: RefCell<HashMap<JobId, JobEntry>>,
    /// For each listed caller, the API key that Waspy last accepted, with its `Authorization` header.
    accepted_keys: RefCell<HashMap<Rc<str>, (KeyId, HeaderValue)>>,
    /// Every attempt updates it, those of stored requests too.
    pub cache: RefCell<ResponseCache>,
    is_sweeping_cache: Cell<bool>,
    wake: Notify,
    logger: RefCell<StateChangeLogger>,
}

struct JobEntry {
    submission: Submission,
    inbox: Rc<Inbox>,
    /// No more of its attempts may be written.
    is_cancelled: bool,
}

impl Account {
    pub(super) fn new(name: &str, scheduler: Scheduler, shared: Rc<SharedResources>) -> Self {
        let (jobs, accepted_keys, cache, is_sweeping_cache, wake, logger) = Default::default();
        Self {
            name: name.into(),
            shared,
            scheduler: scheduler.into(),
            jobs,
            accepted_keys,
            cache,
            is_sweeping_cache,
            wake,
            logger,
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The time on the scheduler's clock.
    pub fn now(&self) -> Time {
        Time::ZERO + self.shared.epoch.elapsed()
    }

    pub fn get_labels<'a>(&'a self, caller: &'a Caller) -> CallerLabels<'a> {
        CallerLabels { account: &self.name, caller: &caller.name, listed: caller.listed }
    }

    /// The instant of `time` on the runtime's clock.
    pub fn to_instant(&self, time: Time) -> Instant {
        self.shared.epoch + (time - Time::ZERO)
    }

    pub fn get_key_status(&self, key: KeyId) -> KeyStatus {
        self.scheduler.borrow().get_key_status(self.now(), key)
    }

    /// The tokens per window that other traffic leaves to bulk.
    pub fn get_bulk_share(&self) -> u32 {
        self.scheduler.borrow().get_bulk_share(self.now())
    }

    pub fn is_in_outage(&self) -> bool {
        self.scheduler.borrow().get_health(self.now()).outage_since.is_some()
    }

    /// The `Authorization` header of the listed caller's key that Waspy last accepted, unless it has rejected it since.
    pub fn get_accepted_authorization(&self, caller: &str) -> Option<HeaderValue> {
        let (key, authorization) = self.accepted_keys.borrow().get(caller)?.clone();
        (self.get_key_status(key) != KeyStatus::Rejected).then_some(authorization)
    }

    pub(super) fn enqueue_job(&self, submission: Submission, inbox: Rc<Inbox>) -> EnqueuedJob {
        let job = submission.job;
        let (enqueued, stats, campaign_duration) = self.update(|scheduler, now| {
            let enqueued = scheduler.enqueue_job(now, job);
            (enqueued, scheduler.get_job_stats(now, enqueued.id), scheduler.get_campaign_duration(now, job.flow))
        });
        tracing::debug!(
            request_id = &*submission.request_id,
            rank = stats.and_then(|stats| stats.class).map(|rank| rank.name()),
            reason = enqueued.reason,
            is_campaign = enqueued.is_campaign,
            "assigned a priority class"
        );
        if let Some(duration) = campaign_duration {
            self.shared.stats.record_campaign(self.get_labels(&submission.caller), duration);
        }
        self.jobs.borrow_mut().insert(enqueued.id, JobEntry { submission, inbox, is_cancelled: false });
        enqueued
    }

    pub(super) fn cancel_job(&self, job: JobId) {
        if self.jobs.borrow_mut().get_mut(&job).map(|entry| entry.is_cancelled = true).is_some() {
            self.update(|scheduler, now| scheduler.cancel_job(now, job));
        }
    }

    pub(super) fn get_job_stats(&self, job: JobId) -> Option<JobStats> {
        self.scheduler.borrow().get_job_stats(self.now(), job)
    }

    pub(super) fn close(&self, grace: Option<Duration>) {
        self.update(|scheduler, now| scheduler.close(now, grace));
    }

    pub(super) fn is_idle(&self) -> bool {
        self.scheduler.borrow().is_idle()
    }

    pub(super) fn get_snapshot(&self) -> AccountSnapshot {
        let scheduler = self.scheduler.borrow();
        AccountSnapshot {
            name: self.name.clone(),
            is_backend_up: scheduler.is_coordinating(),
            state: scheduler.get_snapshot(self.now()),
        }
    }

    /// Applies `event` to the scheduler, and wakes the task to poll it.
    pub(super) fn update<T>(&self, event: impl FnOnce(&mut Scheduler, Time) -> T) -> T {
        self.wake.notify_one();
        event(&mut self.scheduler.borrow_mut(), self.now())
    }

    pub(super) async fn run(self: Rc<Self>) {
        let mut timer = pin!(tokio::time::sleep_until(self.shared.epoch));
        let mut armed = false;
        loop {
            // Waking early does no harm, and moving the timer on every request would cost more.
            let wake_at = self.poll_scheduler().map(|at| self.to_instant(at));
            if let Some(at) = wake_at.filter(|&at| !armed || at < timer.deadline()) {
                timer.as_mut().reset(at);
                armed = true;
            }
            tokio::select! {
                biased;
                () = &mut timer, if armed => {
                    armed = false;
                    // After a suspension the timer fires first. Yielding lets pending disconnects cancel their jobs.
                    tokio::task::yield_now().await;
                    let mut jobs = self.jobs.borrow_mut();
                    let capacity = jobs.len() * 4;
                    jobs.shrink_to(capacity);
                }
                () = self.wake.notified() => {}
            }
        }
    }

    /// Performs the scheduler's pending actions, and returns the time of the next poll.
    fn poll_scheduler(self: &Rc<Self>) -> Option<Time> {
        loop {
            let action = self.scheduler.borrow_mut().poll(self.now());
            match action {
                SchedulerAction::Start(attempt) => self.start_attempt(attempt),
                SchedulerAction::Finish(job, outcome) => {
                    let entry = self.jobs.borrow_mut().remove(&job);
                    if let Some(entry) = entry {
                        entry.inbox.send(JobUpdate::Finished(outcome));
                    }
                }
                SchedulerAction::Suspend(job) => self.jobs.borrow()[&job].inbox.send(JobUpdate::Suspended),
                SchedulerAction::DeadlineExceeded(job) => {
                    self.cancel_job(job);
                    self.jobs.borrow()[&job].inbox.send(JobUpdate::DeadlineExceeded);
                }
                SchedulerAction::Exchange(publication) => _ = spawn_local(self.clone().run_exchange(publication)),
                SchedulerAction::Sleep(until) => {
                    self.log_wait_reasons();
                    return until;
                }
            }
        }
    }

    /// Logs why each job that has become ready since the last call has not started.
    fn log_wait_reasons(&self) {
        let is_enabled = tracing::enabled!(tracing::Level::DEBUG);
        let mut scheduler = self.scheduler.borrow_mut();
        let admitted = scheduler.take_admitted_jobs();
        for job in admitted.into_iter().filter(|_| is_enabled) {
            if let Some(reason) = scheduler.get_wait_reason(self.now(), job) {
                tracing::debug!(request_id = &*self.jobs.borrow()[&job].submission.request_id, reason, "waiting");
            }
        }
    }

    fn start_attempt(self: &Rc<Self>, attempt: Attempt) {
        let Submission { job, request, caller, request_id, hook } = &self.jobs.borrow()[&attempt.job].submission;
        let reason = attempt.retry_reason.map(RetryReason::name);
        tracing::debug!(
            request_id = &**request_id,
            retry_reason = reason,
            probe = attempt.probe,
            "starting an attempt"
        );
        let (request, hook) = match attempt.probe {
            Some(path) => (Rc::new(request.build_probe(path)), None),
            None => (request.clone(), hook.clone()),
        };
        spawn_local(self.clone().run_attempt(attempt, request, (caller.clone(), job.flow.key), hook));
    }

    /// The attempt belongs to the account, so it completes and is counted even if its job is cancelled.
    async fn run_attempt(
        self: Rc<Self>,
        attempt: Attempt,
        request: Rc<UpstreamRequest>,
        (caller, key): (Caller, KeyId),
        hook: Option<Rc<dyn AttemptHook>>,
    ) {
        let is_needed =
            || attempt.probe.is_some() || self.jobs.borrow().get(&attempt.job).is_some_and(|entry| !entry.is_cancelled);
        let is_allowed = match hook.clone() {
            Some(hook) => hook.before_attempt(&attempt).await,
            None => true,
        };
        if !is_allowed {
            return self
                .update(|scheduler, now| scheduler.complete_attempt(now, attempt, Err(AttemptError::Cancelled)));
        }
        let retry_reason = attempt.retry_reason.map(RetryReason::name);
        let route = (get_method_name(&request.method), request.route.pattern());
        self.shared.stats.record_attempt_start(self.get_labels(&caller), route, attempt.probe.is_some(), retry_reason);
        self.cache.borrow_mut().invalidate_collection(attempt.started(), &request);
        let result = self.shared.transport.attempt(&request, &attempt, &is_needed).await;
        self.update_cache(attempt.started(), &request, key, &result);
        if let Some(hook) = hook {
            hook.after_attempt(&result);
        }
        if caller.listed && result.as_ref().is_ok_and(|response| response.error.is_none()) {
            self.remember_accepted_key(&caller, key, &request);
        }
        let (started, status) = (attempt.started(), result.as_ref().ok().map(|response| response.status.as_u16()));
        let mut logger = self.logger.borrow_mut();
        logger.log_connect_failure(&self.name, &result);
        let (now, health) = self.update(|scheduler, now| {
            scheduler.complete_attempt(now, attempt, result);
            (now, scheduler.get_health(now))
        });
        logger.log_health_change(&self.name, now, status, health);
        self.shared.stats.record_attempt_end(&self.name, now - started, status, health.external_usage);
    }

    /// Applies the result of an attempt to the cache, which is then swept until it is empty.
    fn update_cache(self: &Rc<Self>, started: Time, request: &UpstreamRequest, key: KeyId, result: &AttemptResult) {
        let (now, mut cache) = (self.now(), self.cache.borrow_mut());
        cache.invalidate_collection(now, request);
        let is_stored =
            result.as_ref().is_ok_and(|response| cache.record_response(started, now, request, key, response));
        if is_stored && !self.is_sweeping_cache.replace(true) {
            let account = self.clone();
            spawn_local(async move {
                let sweep = || account.cache.borrow_mut().sweep(account.now());
                while let Some(delay) = sweep() {
                    tokio::time::sleep(delay).await;
                }
                account.is_sweeping_cache.set(false);
            });
        }
    }

    fn remember_accepted_key(&self, caller: &Caller, key: KeyId, request: &UpstreamRequest) {
        let mut accepted_keys = self.accepted_keys.borrow_mut();
        // A copy, since the value shares its allocation with the whole request.
        if accepted_keys.get(&caller.name).is_none_or(|(accepted, _)| *accepted != key)
            && let Some(Ok(copy)) =
                request.headers.get(AUTHORIZATION).map(|value| HeaderValue::from_bytes(value.as_bytes()))
        {
            accepted_keys.insert(caller.name.clone(), (key, copy));
        }
    }

    async fn run_exchange(self: Rc<Self>, publication: Publication) {
        let Some(backend) = &self.shared.backend else { unreachable!("an exchange begins without replicas") };
        let peers = backend.exchange(&self.name, &publication).await;
        self.update(|scheduler, now| scheduler.complete_exchange(now, peers));
    }
}
