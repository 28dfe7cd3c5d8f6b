//! An account's state at one moment, for the status and the metrics. Taking one does not iterate over the queue.

use std::time::Duration;

use super::{FlowId, PriorityClass, Scheduler, Settings, Time};

/// All that the status and the metrics show of one account's scheduler.
#[derive(Clone, Debug)]
pub struct Snapshot {
    /// The limit in effect: the configured one, or Waspy's if that is lower.
    pub limit: u32,
    pub window: Duration,
    pub tokens_free: u32,
    pub in_flight: u32,
    pub held_by_replicas: u32,
    /// Requests per window that bypass the proxy.
    pub external_usage: u32,
    /// By `PriorityClass` on arrival.
    pub waiting: [usize; 3],
    /// How long the oldest of each has waited so far.
    pub oldest_wait: [Option<Duration>; 3],
    /// An estimate for all queued jobs.
    pub drain_time: Option<Duration>,
    pub paused_for: Option<Duration>,
    /// Stays set while the queue is empty, because no attempt can then end the outage.
    pub outage_for: Option<Duration>,
    pub failures_in_a_row: u32,
}

/// The part of a snapshot that is cheap enough to take after every attempt.
#[derive(Clone, Copy, Default)]
pub struct HealthSnapshot {
    pub external_usage: u32,
    pub paused_until: Time,
    pub outage_since: Option<Time>,
    pub failures_in_a_row: u32,
    /// The limit that Waspy states and the configured one, if they differ.
    pub limit_mismatch: Option<(u32, u32)>,
}

impl Scheduler {
    pub fn get_snapshot(&self, now: Time) -> Snapshot {
        let to_u32 = |count: u64| u32::try_from(count).unwrap_or(u32::MAX);
        let view = self.rate_limiter.view(now, &self.settings);
        Snapshot {
            limit: self.settings.limit,
            window: self.settings.window,
            tokens_free: to_u32(view.count_free()),
            external_usage: view.get_external_usage(),
            paused_for: Some(view.paused_until() - now).filter(|pause| !pause.is_zero()),
            drain_time: (self.queue.count_waiting() > 0).then(|| self.estimate_drain_time(now)),
            waiting: PriorityClass::ALL.map(|class| self.queue.count_waiting_in(class)),
            oldest_wait: PriorityClass::ALL
                .map(|class| self.queue.get_oldest(class).map(|queued| now - queued.job.arrived)),
            in_flight: self.rate_limiter.in_flight(),
            held_by_replicas: to_u32(self.rate_limiter.count_held_by_peers(now)),
            outage_for: self.outage_detector.get_outage_start().map(|since| now - since),
            failures_in_a_row: self.outage_detector.failures_in_a_row(),
        }
    }

    pub fn get_health(&self, now: Time) -> HealthSnapshot {
        let view = self.rate_limiter.view(now, &self.settings);
        HealthSnapshot {
            external_usage: view.get_external_usage(),
            paused_until: view.paused_until(),
            outage_since: self.outage_detector.get_outage_start(),
            failures_in_a_row: self.outage_detector.failures_in_a_row(),
            limit_mismatch: self
                .waspy_limit
                .zip(Some(self.configured.limit))
                .filter(|(stated, configured)| stated != configured),
        }
    }

    /// Whether the last exchange with the other replicas succeeded; `None` without coordination.
    pub fn is_coordinating(&self) -> Option<bool> {
        self.replica_sync.as_ref().map(|replica_sync| replica_sync.is_connected())
    }

    /// How long the flow has been sending templates at a campaign's rate.
    pub fn get_campaign_duration(&self, now: Time, flow: FlowId) -> Option<Duration> {
        self.flows.get_campaign_duration(now, flow)
    }

    /// The tokens per window that other traffic leaves to bulk.
    pub fn get_bulk_share(&self, now: Time) -> u32 {
        self.get_share(self.rate_limiter.view(now, &self.settings).count_unavailable_to_bulk())
    }

    fn get_share(&self, unavailable_count: u64) -> u32 {
        let Settings { limit, reserve, .. } = self.settings;
        limit.saturating_sub(unavailable_count.try_into().unwrap_or(u32::MAX)).max(reserve).max(1)
    }

    /// The minimum drain time, scaled by the share of the tokens that other traffic takes.
    fn estimate_drain_time(&self, now: Time) -> Duration {
        let (view, waiting) = (self.rate_limiter.view(now, &self.settings), self.queue.count_waiting());
        let (earliest_end, unavailable_count) = match self.queue.count_waiting_in(PriorityClass::Bulk) {
            0 => (view.get_earliest_grant_time(waiting, PriorityClass::Live), view.get_external_usage().into()),
            _ => (view.estimate_drain_end(waiting), view.count_unavailable_to_bulk()),
        };
        let (limit, share) = (self.settings.limit, self.get_share(unavailable_count));
        ((earliest_end - now).saturating_mul(limit) / share).max(self.pace.get_min_duration(waiting))
    }
}
