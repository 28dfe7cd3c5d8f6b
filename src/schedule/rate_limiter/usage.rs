//! One replica's usage of an account's quota. The sum over all replicas is the account's usage.
//!
//! Its JSON is a stored format, version 1, which replicas of different releases read.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::observation::RateLimitObservation;
use crate::schedule::sliding_window::SlidingWindowCounter;
use crate::schedule::time::Time;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct ReplicaUsage {
    /// Tokens of completed attempts, by release time.
    #[serde(rename = "spent")]
    pub completed: SlidingWindowCounter,
    pub in_flight: u32,
    /// Every attempt in flight has ended by this time, even if the replica crashes.
    #[serde(rename = "in_flight_until")]
    pub in_flight_deadline: Time,
    /// The cumulative number of tokens taken.
    #[serde(rename = "taken")]
    pub taken_count: u64,
    pub last_start: Time,
    pub last_bulk: Time,
    /// Tokens that the low-volume and the live queues took in the last window.
    #[serde(rename = "light_use")]
    pub low_volume_usage: SlidingWindowCounter,
    #[serde(rename = "live_use")]
    pub live_usage: SlidingWindowCounter,
    /// The two read queues' part of `live_usage`. 0.1.0 neither writes nor reads it.
    #[serde(default, skip_serializing_if = "SlidingWindowCounter::is_empty")]
    pub read_usage: SlidingWindowCounter,
    /// Each estimate of the requests per window that bypass the proxy.
    #[serde(rename = "outsiders")]
    pub external_usage: SlidingWindowCounter,
    #[serde(rename = "refused_at")]
    pub last_429: Time,
    pub paused_until: Time,
    #[serde(rename = "report")]
    pub observation: Option<RateLimitObservation>,
    /// Until this time, all replicas pace bulk for slow exchanges. 0.1.0 neither writes nor reads it.
    #[serde(default, skip_serializing_if = "is_unset")]
    pub slow_sync_until: Time,
}

fn is_unset(time: &Time) -> bool {
    *time == Time::DISTANT_PAST
}

impl ReplicaUsage {
    pub fn count_held(&self) -> u64 {
        self.completed.total() + u64::from(self.in_flight)
    }

    /// When the last token is released and any pause is over.
    pub fn get_expiry(&self, window: Duration) -> Time {
        let in_flight_release = if self.in_flight > 0 { self.in_flight_deadline + window } else { Time::DISTANT_PAST };
        in_flight_release.max(self.completed.last_expiry()).max(self.paused_until)
    }

    pub fn start_attempts(&mut self, now: Time, count: u32, deadline: Time) {
        self.in_flight += count;
        self.in_flight_deadline = self.in_flight_deadline.max(deadline);
        self.taken_count += u64::from(count);
        self.last_start = now;
    }

    pub fn has_expired(&self, now: Time) -> bool {
        let counters =
            [&self.completed, &self.low_volume_usage, &self.live_usage, &self.read_usage, &self.external_usage];
        counters.iter().any(|counter| counter.has_expired(now))
    }

    pub fn expire(&mut self, now: Time) {
        let counters = [
            &mut self.completed,
            &mut self.low_volume_usage,
            &mut self.live_usage,
            &mut self.read_usage,
            &mut self.external_usage,
        ];
        counters.into_iter().for_each(|counter| counter.expire(now));
    }

    /// Merges `observation` into the current one. A 429 invalidates those of attempts that started before it.
    pub fn merge_observation(&mut self, observation: Option<RateLimitObservation>) {
        let observations = [self.observation, observation].into_iter().flatten();
        self.observation =
            observations.filter(|observation| observation.started > self.last_429).reduce(RateLimitObservation::merge);
    }

    /// Adds a peer's usage. `rebase` converts its times to this replica's clock.
    pub fn merge(&mut self, other: &Self, rebase: impl Fn(Time) -> Time + Copy) {
        self.completed.merge(&other.completed, rebase);
        self.low_volume_usage.merge(&other.low_volume_usage, rebase);
        self.live_usage.merge(&other.live_usage, rebase);
        self.read_usage.merge(&other.read_usage, rebase);
        self.external_usage.merge(&other.external_usage, rebase);
        self.in_flight = self.in_flight.saturating_add(other.in_flight);
        self.last_start = self.last_start.max(rebase(other.last_start));
        self.last_bulk = self.last_bulk.max(rebase(other.last_bulk));
        self.last_429 = self.last_429.max(rebase(other.last_429));
        self.paused_until = self.paused_until.max(rebase(other.paused_until));
        self.slow_sync_until = self.slow_sync_until.max(rebase(other.slow_sync_until));
        self.merge_observation(other.observation.map(|observation| observation.rebase(rebase)));
    }
}
