//! Enqueues jobs, and rejects at once those that cannot start before their deadline or exceed the queue's capacity.

use std::time::Duration;

use super::explain::explain_priority;
use super::hash_map::Map;
use super::lost_attempts::LostAttempts;
use super::queue::{JobState, QueuedJob};
use super::{EnqueuedJob, FlowId, GeneratedKey, Job, JobError, JobId, PriorityClass, Scheduler, SuspendPolicy, Time};
use crate::config::Priority;

/// The deadlines that apply to every job during shutdown.
#[derive(Clone, Copy)]
pub(super) struct Shutdown {
    start_by: Time,
    deadline: Option<Time>,
}

impl Scheduler {
    /// Adds a job. `poll` returns its outcome, even if it is rejected.
    pub fn enqueue_job(&mut self, now: Time, job: Job) -> EnqueuedJob {
        self.rate_limiter.expire(now);
        self.schedule_sweep(now);
        self.last_job = JobId(self.last_job.0 + 1);
        let id = self.last_job;

        let (class, in_burst) = self.flows.on_arrival(now, &job, &self.settings);
        let has_campaign_rate = self.flows.count_template_arrival(now, &job, &self.settings);
        self.queue.insert(now, id, QueuedJob::new(job, class, in_burst), &mut self.flows, &self.settings);
        self.apply_shutdown(now, id);
        if !job.is_blocked {
            self.admit(now, id);
        } else {
            self.evict_if_full(now);
        }
        let is_campaign = in_burst || has_campaign_rate || job.flow.priority_override == Some(Priority::Bulk);
        EnqueuedJob { id, in_burst, is_campaign, reason: explain_priority(&job, class, in_burst) }
    }

    /// Lets a job that was enqueued with `Job::is_blocked` start attempts.
    pub fn unblock_job(&mut self, now: Time, id: JobId) {
        if self.queue.get(id).is_some() {
            self.rate_limiter.expire(now);
            self.update(now, id, |queued, _| queued.job.is_blocked = false);
            self.admit(now, id);
        }
    }

    /// Makes a job that has had no attempt continue those of an earlier one, under the same `key`.
    pub fn inherit_attempts(&mut self, now: Time, id: JobId, key: Option<GeneratedKey>, lost: Option<LostAttempts>) {
        if self.queue.get(id).is_some() {
            self.update(now, id, |queued, settings| {
                (queued.stats.key, queued.stats.may_be_delivered) = (key, lost.is_some());
                queued.set_lost_attempts(lost, settings);
            });
        }
    }

    /// Lets a job start attempts until `start_by`, without a limit on retries. The shutdown deadlines still apply.
    pub fn extend_job(&mut self, now: Time, id: JobId, start_by: Time) {
        if self.queue.get(id).is_some() {
            self.update(now, id, |queued, settings| {
                queued.extend_deadline(start_by, settings.get_attempt_timeout(queued.job.retry_safety));
            });
            self.apply_shutdown(now, id);
        }
    }

    /// Gives a job the deadlines of one that `arrived` with `max_wait`, where those are later than its own.
    pub fn postpone_job_deadline(&mut self, now: Time, id: JobId, arrived: Time, max_wait: Duration) {
        if self.queue.get(id).is_some() {
            self.update(now, id, |queued, _| queued.postpone_deadline(arrived, max_wait));
            self.apply_shutdown(now, id);
        }
    }

    /// The error with which a job would end if its deadline were `now`. `None` if it has ended.
    pub fn get_deadline_error(&self, now: Time, id: JobId) -> Option<JobError> {
        let queued = self.queue.get(id)?;
        Some(match queued.state() {
            JobState::InFlight { .. } => JobError::StillInFlight,
            _ => self.build_deadline_error(now, id, self.get_earliest_start(now, queued, self.count_ahead(id))),
        })
    }

    fn apply_shutdown(&mut self, now: Time, id: JobId) {
        if let Some(Shutdown { start_by, deadline }) = self.shutdown {
            self.update(now, id, |queued, _| queued.shorten_deadline(start_by, deadline));
        }
    }

    /// Begins shutdown: every job ends within `grace`, and those that cannot start in time are rejected at once.
    /// If `grace` is `None`, no more attempts start.
    pub fn close(&mut self, now: Time, grace: Option<Duration>) {
        self.rate_limiter.expire(now);
        let (start_by, deadline) = (now + grace.unwrap_or_default() * 9 / 10, grace.map(|grace| now + grace));
        self.shutdown = Some(Shutdown { start_by, deadline });
        let mut ahead = Map::<FlowId, usize>::default();
        for id in self.queue.collect_ids() {
            self.apply_shutdown(now, id);
            let queued = &self.queue[id];
            let ahead = ahead.entry(queued.job.flow).or_default();
            if queued.is_waiting() && self.get_earliest_start(now, queued, *ahead) >= queued.start_by() {
                self.end_or_suspend(now, id, Err(JobError::ShuttingDown));
            } else {
                *ahead += usize::from(queued.is_waiting());
            }
        }
    }

    /// Advances a job that has just become `JobState::Pending`, and rejects it if it cannot start in time or the queue is full.
    pub(super) fn admit(&mut self, now: Time, id: JobId) {
        self.admitted.push(id);
        self.admit_heads(now);
        let queued = &self.queue[id];
        if matches!(queued.state(), JobState::Pending | JobState::Ready) {
            let start = self.get_earliest_start(now, queued, self.count_ahead(id));
            if start >= queued.start_by() {
                self.end_or_suspend(now, id, Err(self.build_deadline_error(now, id, start)));
            }
        }
        self.evict_if_full(now);
    }

    fn evict_if_full(&mut self, now: Time) {
        if self.queue.count_waiting() > self.settings.max_requests
            && let Some(last) = self.queue.find_eviction_victim()
        {
            let start = self.get_earliest_start(now, &self.queue[last], self.queue.count_waiting() - 1);
            self.end_or_suspend(now, last, Err(JobError::QueueFull(start - now)));
        }
    }

    /// Advances every job that has come to the head of its recipient queue.
    pub(super) fn admit_heads(&mut self, now: Time) {
        while let Some(id) = self.queue.pop_head() {
            self.update(now, id, |queued, _| queued.advance(now));
        }
    }

    /// A lower bound on the jobs that take a token before `id`, which must be the newest job of its flow.
    pub(super) fn count_ahead(&self, id: JobId) -> usize {
        let queued = &self.queue[id];
        let (ready, in_backlog) = self.flows.count_ahead(queued);
        let ready = ready - usize::from(queued.state() == JobState::Ready);
        // The head of its recipient queue may be in flight already, and later jobs there may be blocked.
        let in_recipient_queue = self.queue.iter_recipient_queue(id).len()
            - self.queue.iter_recipient_queue(id).rev().take_while(|&later| later >= id).count();
        // Only a job that would join the backlog rather than bypass it waits for it.
        let follows_backlog = matches!(queued.job.suspend_policy, SuspendPolicy::After(_));
        ready.max(in_recipient_queue.saturating_sub(1)) + if follows_backlog { in_backlog } else { 0 }
    }

    /// A lower bound on the start of the job, if `ahead_count` others precede it.
    pub(super) fn get_earliest_start(&self, now: Time, queued: &QueuedJob, ahead_count: usize) -> Time {
        // Excess low-volume flows are classified as bulk on arrival, but may be served as low-volume.
        let class =
            if queued.in_burst() { PriorityClass::Bulk } else { queued.arrival_class().min(PriorityClass::Live) };
        let token = self.rate_limiter.view(now, &self.settings).get_earliest_grant_time(ahead_count + 1, class);
        let paced = now + self.pace.get_min_duration(ahead_count + 1);
        token.max(paced).max(queued.not_before()).max(self.flows.get_breaker(queued.job.flow).rate_limited_until())
    }

    /// The error for a job whose earliest start, `start`, is past its deadline.
    pub(super) fn build_deadline_error(&self, now: Time, id: JobId, start: Time) -> JobError {
        if self.shutdown.is_some() {
            JobError::ShuttingDown
        } else if self.is_waspy_failing(self.queue[id].job.flow) || self.is_breaker_open(now, id) {
            JobError::Outage(
                (start - now).max(self.settings.get_retry_delay(u32::MAX)),
                self.outage_detector.connect_error(),
            )
        } else if self.queue[id].is_waiting_for_lost_attempt() {
            JobError::StillLocked
        } else {
            JobError::NoToken(start - now)
        }
    }

    /// Whether the account is in an outage, or enough jobs of `flow` have failed to trip its breaker.
    pub(super) fn is_waspy_failing(&self, flow: FlowId) -> bool {
        self.outage_detector.get_outage_start().is_some() || self.flows.get_breaker(flow).is_failing()
    }

    /// Whether the breaker of the job's flow is open for a reason other than a 429.
    fn is_breaker_open(&self, now: Time, id: JobId) -> bool {
        let breaker = self.flows.get_breaker(self.queue[id].job.flow);
        breaker.open_until().is_some_and(|until| until > now.max(breaker.rate_limited_until()))
    }
}
