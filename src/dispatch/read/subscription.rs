//! One client's subscription to a `SharedJob`, with that client's own deadline and statistics.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::timeout_at;

use super::ReadCoalescer;
use super::shared_job::SharedJob;
use crate::cache::{CacheControl, mark_forwarded, mark_reused};
use crate::dispatch::{DispatchError, IncomingRequest, Outcome};
use crate::schedule::{JobError, JobOutcome, JobStats, Time, compute_deadlines};
use crate::telemetry::ReadSource;
use crate::waspy::Route;

/// Dropping it unsubscribes.
pub struct ReadSubscription {
    coalescer: Rc<ReadCoalescer>,
    job: Rc<SharedJob>,
    route: Route,
    arrived: Time,
    max_wait: Duration,
    /// Another request created the job.
    has_joined: bool,
    /// The job had had an attempt when this request arrived.
    has_joined_attempt: bool,
    /// `None` if the route is not cached.
    cache_control: Option<CacheControl>,
}

impl ReadSubscription {
    pub(super) fn new(
        coalescer: Rc<ReadCoalescer>,
        job: Rc<SharedJob>,
        incoming: &IncomingRequest,
        max_wait: Duration,
        has_joined: bool,
        cache_control: Option<CacheControl>,
    ) -> Self {
        coalescer.joined_count.update(|count| count + usize::from(has_joined));
        let has_joined_attempt = has_joined && job.get_stats().is_some_and(|stats| stats.attempts > 0);
        let (route, arrived) = (incoming.request.route, incoming.arrived);
        Self { coalescer, job, route, arrived, max_wait, has_joined, has_joined_attempt, cache_control }
    }

    pub async fn wait_for_outcome(&self) -> (Outcome, JobStats) {
        let JobOutcome { result, stats } = self.wait_until_deadline().await;
        let stats = self.adjust_stats(stats);
        let mut response = match result {
            Ok(response) => response,
            Err(error) => return (Outcome::Failed(DispatchError::Job(error)), stats),
        };
        if self.has_joined {
            self.coalescer.stats.record_read(self.job.account.name(), self.route, ReadSource::Coalesced);
        }
        if self.has_joined_attempt {
            mark_reused(&mut response.headers, self.job.account.now() - self.job.created);
        }
        if let Some(control) = self.cache_control {
            mark_forwarded(&mut response.headers, control, self.has_joined);
        }
        (Outcome::Response(response), stats)
    }

    pub fn get_stats(&self) -> JobStats {
        let stats = self.job.outcome.get().map(|outcome| outcome.stats).or_else(|| self.job.get_stats());
        self.adjust_stats(stats.unwrap_or_default())
    }

    /// The job's outcome, or the error that a job with only this request would have had. Copies share one body.
    async fn wait_until_deadline(&self) -> JobOutcome {
        let [start_by, deadline] = compute_deadlines(self.arrived, self.max_wait);
        for time in [start_by, deadline] {
            if timeout_at(self.job.account.to_instant(time), self.job.outcome.wait()).await.is_ok() {
                break;
            }
            if let Some(outcome) = self.job.get_deadline_outcome()
                && (time == deadline || !matches!(outcome.result, Err(JobError::StillInFlight)))
            {
                return outcome;
            }
        }
        let JobOutcome { result, stats } = self.job.outcome.wait().await;
        JobOutcome { result: result.clone(), stats: *stats }
    }

    /// Limits the job's durations to the time since this request arrived.
    fn adjust_stats(&self, stats: JobStats) -> JobStats {
        let elapsed = self.job.account.now() - self.arrived;
        let upstream = stats.upstream.min(elapsed);
        JobStats { upstream, queued: elapsed - upstream, ..stats }
    }
}

impl Drop for ReadSubscription {
    fn drop(&mut self) {
        self.coalescer.joined_count.update(|count| count - usize::from(self.has_joined));
        self.job.remove_subscriber();
    }
}
