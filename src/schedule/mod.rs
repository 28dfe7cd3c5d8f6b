//! The scheduler of one account: decides when each job's attempts start, and each job's outcome.
//!
//! It has no I/O, no async and no clock. Report an event to the `Scheduler` (`enqueue_job`, `cancel_job`,
//! `complete_attempt`, `complete_exchange`, `close`), then call `poll` until it returns `Sleep`. `admission.rs` enqueues
//! jobs, `grant.rs` starts attempts, and `completion.rs` retries, suspends or ends jobs.

#![deny(clippy::disallowed_methods)]

mod admission;
mod attempt;
mod campaign;
mod circuit_breaker;
mod completion;
mod explain;
mod grant;
mod hash_map;
mod job;
mod lost_attempts;
mod outage;
mod pace;
mod priority;
mod queue;
mod rate_limiter;
mod replica_sync;
mod result;
mod retry;
mod settings;
mod sliding_window;
mod snapshot;
#[cfg(test)]
mod tests;
mod time;
mod ttl_cache;

use std::collections::VecDeque;

use self::admission::Shutdown;
pub use self::attempt::Attempt;
use self::grant::GrantDecision;
pub(crate) use self::job::{EnqueuedJob, KeyStatus, compute_deadlines};
pub use self::job::{
    FlowId, GeneratedKey, Job, JobError, JobId, JobOutcome, JobStats, KeyId, Source, SuspendPolicy, SuspendedJob,
};
pub(crate) use self::lost_attempts::LostAttempts;
use self::queue::{Flows, Queue, QueuedJob};
pub(crate) use self::rate_limiter::ReplicaState;
pub use self::rate_limiter::{Peer, ReplicaId};
pub use self::result::{AttemptError, AttemptResult};
pub(crate) use self::result::{may_be_delivered, may_leave_handler_running};
pub(crate) use self::retry::RetryReason;
pub(crate) use self::snapshot::HealthSnapshot;
pub(crate) use self::ttl_cache::TtlCache;
use self::{
    campaign::Campaign, outage::OutageDetector, pace::Pace, rate_limiter::RateLimiter, replica_sync::ReplicaSync,
};
pub use self::{priority::PriorityClass, replica_sync::Publication, settings::Settings};
pub use self::{snapshot::Snapshot, time::Time};

/// An action that the caller of `Scheduler::poll` must perform.
#[derive(Debug)]
pub enum SchedulerAction {
    /// Run this attempt, and pass its result to `complete_attempt`.
    Start(Attempt),
    /// The job has ended.
    Finish(JobId, JobOutcome),
    /// The job has been suspended under its `SuspendPolicy`. Resume or cancel it.
    Suspend(JobId),
    /// The job's deadline has passed with an attempt in flight. It finishes with that attempt.
    DeadlineExceeded(JobId),
    /// Publish this, read the other replicas' states, and pass those to `complete_exchange`.
    Exchange(Publication),
    /// Poll again at this time, or after the next event.
    Sleep(Option<Time>),
}

/// One account's quota and queue.
pub struct Scheduler {
    /// The settings as configured.
    configured: Settings,
    /// The limit that Waspy's last response stated.
    waspy_limit: Option<u32>,
    /// The effective settings: `configured`, scaled down if Waspy's limit is lower.
    settings: Settings,
    rate_limiter: RateLimiter,
    queue: Queue,
    flows: Flows,
    campaign: Campaign,
    /// When a read last took a token from the bulk or the paced-read queue.
    last_bulk_read: Time,
    pace: Pace,
    outage_detector: OutageDetector,
    /// The last flow to get a 429 that the quota did not cause, and until when it waits.
    rate_limited_flow: Option<(FlowId, Time)>,
    /// `None` if there are no replicas.
    replica_sync: Option<ReplicaSync>,
    shutdown: Option<Shutdown>,
    /// Actions that `poll` has yet to return.
    pending: VecDeque<SchedulerAction>,
    /// The jobs admitted since `take_admitted_jobs` was last called.
    admitted: Vec<JobId>,
    last_job: JobId,
    sweep_at: Option<Time>,
    jitter: fastrand::Rng,
}

impl Scheduler {
    /// `has_coordination` is whether there are replicas to exchange states with.
    pub fn new(settings: Settings, has_coordination: bool, seed: u64) -> Self {
        Self {
            configured: settings.clone(),
            waspy_limit: None,
            rate_limiter: RateLimiter::default(),
            queue: Queue::new(),
            flows: Flows::new(),
            campaign: Campaign::default(),
            last_bulk_read: Time::DISTANT_PAST,
            pace: Pace::new(settings.pace),
            outage_detector: OutageDetector::default(),
            rate_limited_flow: None,
            replica_sync: has_coordination.then(ReplicaSync::new),
            shutdown: None,
            pending: VecDeque::new(),
            admitted: Vec::new(),
            last_job: JobId::default(),
            sweep_at: None,
            jitter: fastrand::Rng::with_seed(seed),
            settings,
        }
    }

    /// Applies new settings. Held tokens and the deadlines of queued jobs are unchanged.
    pub fn reconfigure(&mut self, now: Time, settings: Settings) {
        if settings.pace != self.configured.pace {
            self.pace = Pace::new(settings.pace);
        }
        self.configured = settings;
        self.apply_settings(now);
    }

    /// Returns the next action. Call it after every event, and repeat until it returns `Sleep`.
    pub fn poll(&mut self, now: Time) -> SchedulerAction {
        self.rate_limiter.expire(now);
        self.admit_heads(now);
        while let Some((_, id)) = self.queue.get_next_timer().filter(|&(at, _)| at <= now) {
            self.on_timer(now, id);
            self.admit_heads(now);
        }
        if let Some(action) = self.pending.pop_front() {
            return action;
        }
        if self.sweep_at.is_some_and(|at| at <= now) {
            self.sweep(now);
        }
        let (demand, grant_at) = match self.grant_next(now) {
            GrantDecision::Start(attempt) => return SchedulerAction::Start(attempt),
            GrantDecision::Wait(demand, until) => (demand, until),
        };
        let mut exchange_at = None;
        if let Some(replica_sync) = &mut self.replica_sync {
            replica_sync.release_reservation(demand);
            exchange_at = replica_sync.get_next_exchange_time(now, demand, &self.rate_limiter, &self.settings);
            if exchange_at.is_some_and(|at| at <= now) {
                let flows = self.flows.export_usage();
                return SchedulerAction::Exchange(replica_sync.begin_exchange(
                    now,
                    demand,
                    flows,
                    &mut self.rate_limiter,
                    &self.settings,
                ));
            }
        }
        let timer = self.queue.get_next_timer().map(|(at, _)| at);
        SchedulerAction::Sleep([grant_at, exchange_at, timer, self.sweep_at].into_iter().flatten().min())
    }

    /// Completes a `SchedulerAction::Exchange`. `peers` is `None` if it failed.
    pub fn complete_exchange(&mut self, now: Time, peers: Option<Vec<Peer>>) {
        let Some(replica_sync) = &mut self.replica_sync else {
            unreachable!("complete_exchange was called without coordination")
        };
        // After a failure the peers' last flow usage is kept, or each replica would classify a campaign as low-volume.
        if let Some(peers) = &peers {
            self.flows.set_peer_usage(peers.iter().flat_map(|peer| &peer.state.flows));
        }
        replica_sync.end_exchange(now, peers, &mut self.rate_limiter, &self.settings);
    }

    /// The statistics of a job that has not ended.
    pub fn get_job_stats(&self, now: Time, id: JobId) -> Option<JobStats> {
        Some(self.queue.get(id)?.get_stats(now))
    }

    pub fn get_key_status(&self, now: Time, key: KeyId) -> KeyStatus {
        self.flows.get_key_status(now, key)
    }

    /// Whether no job is queued or in flight, and the state is published to the peers.
    pub fn is_idle(&self) -> bool {
        self.queue.is_empty()
            && self.pending.is_empty()
            && self.rate_limiter.in_flight() == 0
            && self.replica_sync.as_ref().is_none_or(ReplicaSync::is_published)
    }

    /// Changes a job, and updates the indexes of the queue and the flows. Jobs change only through this.
    fn update<T>(&mut self, now: Time, id: JobId, change: impl FnOnce(&mut QueuedJob, &Settings) -> T) -> T {
        self.queue.update(now, id, &mut self.flows, &self.settings, |queued| change(queued, &self.settings))
    }

    fn apply_settings(&mut self, now: Time) {
        self.settings = self.configured.with_limit_at_most(self.waspy_limit.unwrap_or(u32::MAX));
        // The sweep reindexes every flow under the new thresholds.
        self.sweep_at = Some(now);
    }

    fn schedule_sweep(&mut self, now: Time) {
        let latest = now + self.settings.window / 4;
        self.sweep_at = Some(self.sweep_at.map_or(latest, |at| at.min(latest)));
    }

    /// Drops expired state. Only one sweep follows the last flow, so an idle proxy sets no timer.
    fn sweep(&mut self, now: Time) {
        self.sweep_at = self.flows.sweep(now, &self.settings);
        self.queue.shrink();
        self.admitted = Vec::new();
        self.pending.shrink_to_fit();
        if !self.flows.is_empty() {
            self.schedule_sweep(now);
        }
    }
}
