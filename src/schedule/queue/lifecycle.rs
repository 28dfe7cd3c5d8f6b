//! A job's states, from its arrival to its outcome. Only this file changes a `JobState`, and it asserts each transition.
//! `ARCHITECTURE.md` has the diagram.

use std::ops::Range;
use std::time::Duration;

use crate::schedule::job::{FlowId, Job, JobStats, SuspendPolicy, compute_deadlines};
use crate::schedule::lost_attempts::LostAttempts;
use crate::schedule::priority::PriorityClass;
use crate::schedule::retry::Retries;
use crate::schedule::settings::Settings;
use crate::schedule::time::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobState {
    /// It has just arrived, is blocked, or waits for an earlier job to its recipient.
    Pending,
    /// It waits for its backoff to end.
    Delayed,
    /// It waits for a token.
    Ready,
    InFlight {
        since: Time,
        on_retry: OnRetry,
    },
    /// It keeps its position in its recipient queue until it is resumed or cancelled.
    Suspended,
}

/// What happens to a job in flight if its attempt needs a retry. The attempt itself always completes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnRetry {
    Continue,
    Suspend,
    Cancel,
}

/// A job in the queue.
pub struct QueuedJob {
    pub job: Job,
    pub stats: JobStats,
    pub retries: Retries,
    /// When the first attempt started.
    pub first_start: Option<Time>,
    state: JobState,
    /// A full queue evicts the lowest class first.
    arrival_class: PriorityClass,
    in_burst: bool,
    /// The end of its last backoff.
    not_before: Time,
    /// See `LostAttempts::get_unsafe_interval`.
    unsafe_interval: Option<Range<Time>>,
    start_by: Time,
    /// When it must have an outcome.
    deadline: Time,
}

impl QueuedJob {
    pub fn new(job: Job, arrival_class: PriorityClass, in_burst: bool) -> Self {
        let [start_by, deadline] = compute_deadlines(job.arrived, job.max_wait);
        Self {
            job,
            stats: JobStats { class: Some(arrival_class), key: job.key, ..JobStats::default() },
            retries: Retries::default(),
            first_start: None,
            state: JobState::Pending,
            arrival_class,
            in_burst,
            not_before: Time::DISTANT_PAST,
            unsafe_interval: None,
            start_by,
            deadline,
        }
    }

    pub fn state(&self) -> JobState {
        self.state
    }

    pub fn arrival_class(&self) -> PriorityClass {
        self.arrival_class
    }

    pub fn in_burst(&self) -> bool {
        self.in_burst
    }

    pub fn not_before(&self) -> Time {
        self.not_before
    }

    /// No attempt starts from this time on: the job is suspended if its policy allows, and fails otherwise.
    pub fn start_by(&self) -> Time {
        self.get_suspend_time().unwrap_or(self.start_by)
    }

    fn get_suspend_time(&self) -> Option<Time> {
        match self.job.suspend_policy {
            SuspendPolicy::After(delay) => Some(self.start_by.min(self.job.arrived + delay)),
            SuspendPolicy::Never | SuspendPolicy::OnOverload => None,
        }
    }

    /// The key of its recipient queue.
    pub fn get_recipient_queue_key(&self) -> Option<(FlowId, u64)> {
        Some((self.job.flow, self.job.recipient?))
    }

    /// Whether it counts against `queue.max_requests`.
    pub fn is_waiting(&self) -> bool {
        matches!(self.state, JobState::Pending | JobState::Delayed | JobState::Ready)
    }

    /// Whether its next attempt is delayed until the end of `LostAttempts::get_unsafe_interval`.
    pub fn is_waiting_for_lost_attempt(&self) -> bool {
        self.unsafe_interval.as_ref().is_some_and(|interval| interval.end == self.not_before)
    }

    /// Whether it is neither suspended nor cancelled.
    pub fn is_active(&self) -> bool {
        self.is_waiting() || matches!(self.state, JobState::InFlight { on_retry: OnRetry::Continue, .. })
    }

    /// Whether the scheduler may suspend it without a call to `suspend_job`.
    pub fn is_suspendable(&self) -> bool {
        self.job.suspend_policy != SuspendPolicy::Never && self.is_active()
    }

    /// When its next timer fires.
    pub fn get_timer(&self) -> Option<Time> {
        match self.state {
            JobState::Pending => Some(self.start_by()),
            JobState::Ready => Some(self.unsafe_interval.iter().fold(self.start_by(), |at, range| at.min(range.start))),
            JobState::Delayed => Some(self.not_before.min(self.start_by())),
            JobState::InFlight { on_retry: OnRetry::Continue, .. } => self.get_suspend_time().or(Some(self.deadline)),
            JobState::InFlight { .. } | JobState::Suspended => None,
        }
    }

    /// Its statistics so far, with the attempt in flight counted in.
    pub fn get_stats(&self, now: Time) -> JobStats {
        let mut stats = self.stats;
        if let JobState::InFlight { since, .. } = self.state {
            stats.upstream += now - since;
            stats.may_be_delivered = true;
        }
        stats.queued = (now - self.job.arrived).saturating_sub(stats.upstream);
        stats
    }

    /// Shortens its deadlines for a shutdown. With a `deadline`, an attempt in flight may not end before the process.
    pub fn shorten_deadline(&mut self, start_by: Time, deadline: Option<Time>) {
        self.start_by = self.start_by.min(start_by);
        if let Some(deadline) = deadline {
            self.deadline = self.deadline.min(deadline);
            if self.job.suspend_policy == SuspendPolicy::OnOverload {
                self.job.suspend_policy = SuspendPolicy::After(self.start_by - self.job.arrived);
            }
        }
    }

    /// Lets attempts start until `start_by`, without a limit on retries.
    pub fn extend_deadline(&mut self, start_by: Time, attempt_timeout: Duration) {
        (self.start_by, self.deadline, self.retries.is_unlimited) = (start_by, start_by + attempt_timeout, true);
    }

    pub fn postpone_deadline(&mut self, arrived: Time, max_wait: Duration) {
        let [start_by, deadline] = compute_deadlines(arrived, max_wait);
        (self.start_by, self.deadline) = (self.start_by.max(start_by), self.deadline.max(deadline));
    }

    pub fn set_lost_attempts(&mut self, lost_attempts: Option<LostAttempts>, settings: &Settings) {
        self.stats.lost_attempts = lost_attempts;
        self.unsafe_interval = lost_attempts.and_then(|lost| lost.get_unsafe_interval(settings));
    }

    /// Makes the head of a recipient queue ready, or delays it if no attempt may start at `now`.
    pub fn advance(&mut self, now: Time) {
        self.unsafe_interval.take_if(|interval| interval.end <= now);
        let start = self.set_backoff(self.not_before.max(now));
        self.enter(if now < start { JobState::Delayed } else { JobState::Ready });
    }

    /// Sets the earliest start of the next attempt to `time`, or later if that is unsafe, and returns it.
    pub fn set_backoff(&mut self, time: Time) -> Time {
        let interval = self.unsafe_interval.as_ref().filter(|interval| interval.contains(&time));
        self.not_before = interval.map_or(time, |interval| interval.end);
        self.not_before
    }

    pub fn start_attempt(&mut self, now: Time, class: PriorityClass) {
        if self.stats.attempts == 0 {
            (self.stats.class, self.first_start) = (Some(class), Some(now));
        }
        self.stats.attempts += 1;
        self.enter(JobState::InFlight { since: now, on_retry: OnRetry::Continue });
    }

    pub fn complete_attempt(&mut self, now: Time) -> OnRetry {
        let JobState::InFlight { since, on_retry } = self.state else {
            unreachable!("{:?} has no attempt", self.state)
        };
        self.stats.upstream += now - since;
        self.not_before = now;
        self.enter(if on_retry == OnRetry::Suspend { JobState::Suspended } else { JobState::Delayed });
        on_retry
    }

    pub fn suspend(&mut self) {
        self.enter_unless_in_flight(JobState::Suspended, OnRetry::Suspend);
    }

    pub fn resume(&mut self, suspend_policy: SuspendPolicy) {
        self.job.suspend_policy = suspend_policy;
        self.enter_unless_in_flight(JobState::Pending, OnRetry::Continue);
    }

    /// Makes the attempt in flight the last one. Returns `false` if there is none.
    pub fn cancel_retries(&mut self) -> bool {
        let JobState::InFlight { since, .. } = self.state else { return false };
        self.enter(JobState::InFlight { since, on_retry: OnRetry::Cancel });
        true
    }

    /// The time left for connecting, such that a failure to connect is still reported by the deadline.
    pub fn get_connect_timeout(&self, now: Time) -> Duration {
        (self.deadline - now) * 9 / 10
    }

    fn enter_unless_in_flight(&mut self, state: JobState, on_retry: OnRetry) {
        match self.state {
            JobState::InFlight { on_retry: OnRetry::Cancel, .. } => {}
            JobState::InFlight { since, .. } => self.enter(JobState::InFlight { since, on_retry }),
            _ => self.enter(state),
        }
    }

    fn enter(&mut self, next: JobState) {
        debug_assert!(is_valid_transition(self.state, next), "{next:?} cannot follow {:?}", self.state);
        self.state = next;
    }
}

/// A job can also end in any state but `InFlight`.
fn is_valid_transition(state: JobState, next: JobState) -> bool {
    use JobState::{Delayed, InFlight, Pending, Ready, Suspended};
    match (state, next) {
        (Pending | Delayed | Ready, Delayed | Ready | Suspended) | (Suspended, Pending | Suspended) => true,
        (Ready, InFlight { on_retry, .. }) => on_retry == OnRetry::Continue,
        (InFlight { on_retry, .. }, Suspended) => on_retry == OnRetry::Suspend,
        (InFlight { on_retry, .. }, Delayed) => on_retry != OnRetry::Suspend,
        (InFlight { on_retry: from, .. }, InFlight { on_retry: to, .. }) => from != OnRetry::Cancel || to == from,
        _ => false,
    }
}
