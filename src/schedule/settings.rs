//! The settings of the scheduler, and the thresholds and durations that it derives from them.
//! Durations that describe Waspy scale with `quota.window`, so that an accelerated run keeps its proportions.

use std::time::Duration;

use super::result::AttemptResult;
use super::time::Time;
use crate::config::Config;
use crate::waspy::RetrySafety;

/// How fast a client sends does not depend on `quota.window`, so a long window does not lengthen the gap.
const MAX_BURST_GAP: Duration = Duration::from_millis(100);

/// The part of `Config` that the scheduler needs. `docs/configuration.md` explains each.
#[derive(Clone, Debug)]
pub struct Settings {
    pub limit: u32,
    pub window: Duration,
    pub reserve: u32,
    pub pace: f64,
    pub timeout: Duration,
    pub delays: Vec<Duration>,
    pub max_requests: usize,
}

impl Settings {
    pub fn new(config: &Config) -> Self {
        Self {
            limit: config.quota.limit,
            window: config.quota.window,
            reserve: config.quota.reserve,
            pace: config.quota.pace,
            timeout: config.upstream.timeout,
            delays: config.retry.delays.clone(),
            max_requests: config.queue.max_requests,
        }
    }

    /// These settings under a limit of at most `limit`, with the reserve scaled to match.
    pub(super) fn with_limit_at_most(&self, limit: u32) -> Self {
        let limit = self.limit.min(limit);
        let reserve = u64::from(self.reserve) * u64::from(limit) / u64::from(self.limit);
        Self { limit, reserve: reserve.try_into().unwrap_or(self.reserve), ..self.clone() }
    }

    /// A flow that takes this many tokens in a window is a campaign.
    pub(super) fn get_campaign_threshold(&self) -> u64 {
        u64::from(self.limit / 4)
    }

    /// The tokens that a campaign takes before it is paced.
    pub(super) fn get_initial_allowance(&self) -> u64 {
        self.get_campaign_threshold()
    }

    /// The tokens that the low-volume queue may take in a window, and likewise the medium-volume queue. Many small
    /// flows together get no more than one flow does before it is a campaign.
    pub(super) fn get_queue_cap(&self) -> u64 {
        self.get_campaign_threshold()
    }

    /// The tokens per window that a campaign leaves for replies to it.
    pub(super) fn get_min_reply_headroom(&self) -> u64 {
        u64::from(self.limit / 3)
    }

    /// The tokens per window that reads get while bulk waits for its headroom: by default one every 3 s, which serves
    /// four polled lists within a client timeout of 15 s.
    pub(super) fn get_min_read_rate(&self) -> u64 {
        u64::from(self.limit / 6)
    }

    /// The tokens that the two read queues together may take in a window, however many API keys and replicas read.
    pub(super) fn get_read_cap(&self) -> u64 {
        u64::from(self.limit.div_ceil(2))
    }

    /// Messages that arrive closer together than this form a burst: a tenth of a second, or less where the limit
    /// is so high that people could chat at that rate.
    pub fn get_burst_gap(&self) -> Duration {
        self.get_duration_at_rate(1, 5 * u64::from(self.limit.max(120))).min(MAX_BURST_GAP)
    }

    /// Release times are rounded up to this, so that the rate limiter's memory does not grow with the limit.
    pub(super) fn get_time_resolution(&self) -> Duration {
        self.window / 240
    }

    /// One second under the default `quota.window`, and proportionally less under a shorter one.
    pub fn get_scaled_second(&self) -> Duration {
        self.window / 60
    }

    /// Waspy's lock on an idempotency key lasts half a window. This is that, less the time for a retry to get there.
    pub(super) fn get_usable_lock_duration(&self) -> Duration {
        self.window / 2 - self.get_scaled_second() * 3
    }

    /// The backoff of a request that has used up `retry.delays`: a second, doubled for each attempt, up to five minutes.
    pub fn get_long_backoff(&self, attempt_count: u32) -> Duration {
        (self.get_scaled_second() * (1 << attempt_count.min(9))).min(self.window * 5)
    }

    /// A replica that holds tokens publishes its state at least this often.
    pub(super) fn get_heartbeat_interval(&self) -> Duration {
        self.get_scaled_second() * 5
    }

    /// The release time of a token whose attempt ended at `time`.
    pub(super) fn get_release_time(&self, time: Time) -> Time {
        (time + self.window).round_up(self.get_time_resolution())
    }

    /// The duration of `count` requests at a rate of `per_window`.
    pub(super) fn get_duration_at_rate(&self, count: u64, per_window: u64) -> Duration {
        let micros = self.window.as_micros() * u128::from(count) / u128::from(per_window.max(1));
        Duration::from_micros(micros.try_into().unwrap_or(u64::MAX))
    }

    /// The entry of `retry.delays` at `index`, or the last one.
    pub(super) fn get_retry_delay(&self, index: u32) -> Duration {
        self.delays.get(index as usize).or(self.delays.last()).copied().unwrap_or_else(|| self.get_scaled_second())
    }

    /// A write has a longer timeout than a read. If it times out while Waspy still processes it, its result is unknown,
    /// and a message's retry could arrive after Waspy's lock has expired and deliver it again.
    pub fn get_attempt_timeout(&self, safety: RetrySafety) -> Duration {
        if safety == RetrySafety::Idempotent { self.timeout } else { self.timeout * 4 }
    }

    /// The `Retry-After` of an attempt's response, or zero.
    pub(super) fn get_retry_after(&self, result: &AttemptResult) -> Duration {
        self.validate_wait(result.as_ref().ok().and_then(|response| response.quota.retry_after)).unwrap_or_default()
    }

    /// A header's `wait`, unless it is zero or exceeds 60 windows.
    pub(super) fn validate_wait(&self, wait: Option<Duration>) -> Option<Duration> {
        wait.filter(|&wait| !wait.is_zero() && wait <= self.window * 60)
    }
}
