//! An account's rate limiter: its tokens, its peers' tokens, and the upstream's own count.
//!
//! A token is released one window after its attempt ended. Waspy counted the attempt before that, so no interval of one
//! window contains more than the limit, whatever Waspy's window alignment and the network's latency.

mod bucket;
#[cfg(test)]
mod format_tests;
mod observation;
mod peers;
#[cfg(test)]
mod tests;
mod upstream_quota;
mod usage;
mod view;

use std::borrow::Cow;
use std::time::Duration;

pub use self::peers::{Peer, ReplicaId, ReplicaState};
pub use self::view::{Pacing, QuotaView};
use self::{observation::RateLimitObservation, peers::Peers, usage::ReplicaUsage};
use super::job::FlowTag;
use super::priority::PriorityQueueId;
use super::settings::Settings;
use super::sliding_window::SlidingWindowCounter;
use super::time::Time;
use crate::waspy::UpstreamResponse;

/// How far a bulk token is backdated while exchanges are slow. It can wait for two exchanges, whatever the window.
const MAX_BULK_BACKDATING: Duration = Duration::from_secs(5);

/// Records tokens and responses. `QuotaView` computes grant times from them.
#[derive(Default)]
pub struct RateLimiter {
    own: ReplicaUsage,
    peers: Peers,
    /// The medium-volume queue's part of `own.live_usage`.
    medium_volume_usage: SlidingWindowCounter,
    /// The maximum of `Limit − Remaining − Token::baseline` over the responses since `take_reported_usage`.
    reported_usage: Option<i64>,
    consecutive_429_count: u32,
    /// The grant times of the bulk tokens in flight, and of the last completed one. `refund_token` recomputes
    /// `own.last_bulk` from them.
    bulk_in_flight: SlidingWindowCounter,
    last_completed_bulk: Time,
}

/// The token of an attempt in flight.
#[derive(Debug)]
pub struct Token {
    pub started: Time,
    /// Adding `RateLimiter::count_taken()` gives the tokens held at `started` plus those taken since. The upstream's
    /// count exceeds that sum only by external usage.
    baseline: i64,
    queue: PriorityQueueId,
    /// The key under which the usage counters of `queue` hold this token.
    counter_key: Time,
}

/// Tokens that a replica publishes as taken, before it takes them.
#[derive(Clone, Copy, Default)]
pub struct TokenReservation {
    pub token_count: u32,
    pub is_bulk: bool,
    /// The latest time at which their attempts can end.
    pub deadline: Time,
}

impl RateLimiter {
    /// Drops released tokens. `view` is correct without this call, but cheaper after it.
    pub fn expire(&mut self, now: Time) {
        self.own.expire(now);
        self.medium_volume_usage.expire(now);
        self.peers.total.iter_mut().for_each(|total| total.expire(now));
    }

    /// The combined usage of this replica and its peers at `now`.
    pub fn view<'a>(&'a self, now: Time, settings: &'a Settings) -> QuotaView<'a> {
        let mut usage = Cow::Borrowed(&self.own);
        if let Some(total) = &self.peers.total {
            usage.to_mut().merge(total, |time| time);
        }
        if usage.has_expired(now) {
            usage.to_mut().expire(now);
        }
        QuotaView {
            usage,
            own_completed_count: self.own.completed.total().try_into().unwrap_or(u32::MAX),
            unresponsive_peer_share: self.peers.get_unresponsive_share(settings.limit),
            own_last_bulk: self.own.last_bulk,
            bulk_sender_count: self.peers.total.as_ref().map(|_| self.peers.bulk_sender_count + 1),
            medium_volume_usage: &self.medium_volume_usage,
            settings,
            now,
        }
    }

    /// Takes a token that the `QuotaView` allows `queue` at `now`.
    pub fn take_token(&mut self, now: Time, queue: PriorityQueueId, timeout: Duration, settings: &Settings) -> Token {
        self.own.start_attempts(now, 1, now + timeout);
        let counter_key = if queue == PriorityQueueId::Bulk {
            self.own.last_bulk = self.get_bulk_grant_time(now, settings);
            self.own.last_bulk
        } else {
            settings.get_release_time(now)
        };
        self.update_counters(queue, |counter| counter.add(counter_key, 1));
        let held_count = self.own.count_held() + self.count_held_by_peers(now);
        let baseline = held_count.cast_signed().saturating_sub_unsigned(self.count_taken());
        Token { started: now, baseline, queue, counter_key }
    }

    /// Returns the token of an attempt that was granted but never written. Call it instead of `complete_attempt`.
    /// The token is free at once, counts as no usage, and does not delay the next bulk token.
    pub fn refund_token(&mut self, now: Time, token: Token, _settings: &Settings) {
        self.expire(now);
        self.own.in_flight -= 1;
        self.own.taken_count -= 1;
        self.update_counters(token.queue, |counter| counter.decrement(token.counter_key));
        self.own.last_bulk = self.last_completed_bulk.max(self.bulk_in_flight.last_expiry());
    }

    /// Records the end of an attempt, and the quota headers of its response.
    pub fn complete_attempt(
        &mut self,
        now: Time,
        token: Token,
        response: Option<&UpstreamResponse>,
        settings: &Settings,
    ) {
        self.own.in_flight -= 1;
        self.own.completed.add(settings.get_release_time(now), 1);
        if token.queue == PriorityQueueId::Bulk {
            self.bulk_in_flight.decrement(token.counter_key);
            self.last_completed_bulk = self.last_completed_bulk.max(token.counter_key);
        }

        let observation =
            response.and_then(|response| RateLimitObservation::from_response(response, token.started, now, settings));
        if let Some(count) = observation.and_then(|observation| observation.count) {
            let used = i64::from(count.limit.saturating_sub(count.remaining));
            self.reported_usage = self.reported_usage.max(Some(used.saturating_sub(token.baseline)));
        } else if let Some(count) = self.own.observation.as_mut().and_then(|observation| observation.count.as_mut()) {
            // The upstream may have counted the attempt without reporting it.
            count.remaining = count.remaining.saturating_sub(1);
        }
        if response.is_some() && token.started > self.own.last_429 {
            self.consecutive_429_count = 0;
        }
        self.own.merge_observation(observation);
    }

    /// Pauses the account after a 429. Call it before `complete_attempt`.
    pub fn pause(&mut self, now: Time, token: &Token, response: &UpstreamResponse, settings: &Settings) {
        // The 429s of concurrent attempts count as one.
        if token.started > self.own.last_429 {
            self.consecutive_429_count = self.consecutive_429_count.saturating_add(1);
            self.own.last_429 = now;
        }
        let previous_count = self.consecutive_429_count.saturating_sub(1);
        let pause = match settings.validate_wait(response.quota.retry_after) {
            Some(retry_after) => retry_after * (1 << previous_count.min(2)),
            None => settings.get_retry_delay(previous_count),
        };
        self.own.paused_until = self.own.paused_until.max(now + pause);
    }

    /// Takes the upstream's usage as reported since the last call. Pass it to `record_external_usage` only once every token
    /// taken before now is known, or the peers' attempts would count as external usage.
    pub fn take_reported_usage(&mut self) -> Option<i64> {
        self.reported_usage.take()
    }

    /// Records the part of `reported_usage` that exceeds the replicas' tokens as external usage.
    pub fn record_external_usage(&mut self, now: Time, reported_usage: Option<i64>, settings: &Settings) {
        let excess = reported_usage.map_or(0, |used| used.saturating_sub_unsigned(self.count_taken()));
        self.own.external_usage.raise(settings.get_release_time(now), excess.try_into().unwrap_or(0));
    }

    pub fn reset_external_usage(&mut self) {
        (self.own.external_usage, self.reported_usage) = Default::default();
    }

    /// Makes all replicas pace bulk for slow exchanges until `until`.
    pub fn set_slow_sync_until(&mut self, until: Time) {
        self.own.slow_sync_until = until;
    }

    /// While exchanges are slow: how many bulk tokens this replica's pacing allows at `now`.
    pub fn count_due_bulk_tokens(&self, now: Time, settings: &Settings) -> Option<u32> {
        let interval = self.get_slow_sync_interval(now, settings)?;
        let overdue = now - self.get_bulk_grant_time(now, settings);
        Some((overdue.div_duration_f64(interval) as u32).saturating_add(1))
    }

    pub fn in_flight(&self) -> u32 {
        self.own.in_flight
    }

    /// The number of tokens that peers hold at `now`.
    pub fn count_held_by_peers(&self, now: Time) -> u64 {
        self.peers
            .total
            .as_ref()
            .map_or(0, |total| total.completed.sum_expiring_after(now) + u64::from(total.in_flight))
    }

    /// Whether this replica took the latest bulk token. `None` if no peer is known.
    pub fn took_last_bulk(&self) -> Option<bool> {
        self.peers.total.as_ref().map(|total| self.own.last_bulk > total.last_bulk)
    }

    pub fn has_peer_attempts_in_flight(&self) -> bool {
        self.peers.total.as_ref().is_some_and(|total| total.in_flight > 0)
    }

    /// When this replica's state stops affecting its peers.
    pub fn get_state_expiry(&self, settings: &Settings) -> Time {
        self.own.get_expiry(settings.window)
    }

    /// This replica's state, as if the attempts of `reservation` had started.
    pub fn export_state(
        &self,
        now: Time,
        reservation: TokenReservation,
        flows: Vec<(FlowTag, u32)>,
        settings: &Settings,
    ) -> ReplicaState {
        let mut usage = self.own.clone();
        if reservation.token_count > 0 {
            usage.start_attempts(now, reservation.token_count, reservation.deadline);
            if reservation.is_bulk {
                // Otherwise each replica would send at the even rate, and their sum would be a multiple of it.
                usage.last_bulk = self.get_bulk_grant_time(now, settings);
            }
        }
        ReplicaState { written_at: now, usage, flows }
    }

    /// Replaces the peers' states. The tokens of peers that are no longer listed become external usage.
    pub fn replace_peers(&mut self, now: Time, peers: Vec<Peer>, settings: &Settings) {
        let removed = self.peers.replace(now, peers, settings);
        self.own.paused_until = self.own.paused_until.max(removed.paused_until);
        let removed_count = removed.completed.total().try_into().unwrap_or(u32::MAX);
        self.own.external_usage.raise(settings.get_release_time(now), removed_count);
    }

    /// Applies `update` to each counter that holds the tokens of `queue`.
    fn update_counters(&mut self, queue: PriorityQueueId, update: impl Fn(&mut SlidingWindowCounter)) {
        match queue {
            PriorityQueueId::LowVolume => update(&mut self.own.low_volume_usage),
            PriorityQueueId::Live => update(&mut self.own.live_usage),
            PriorityQueueId::MediumVolume => {
                update(&mut self.own.live_usage);
                update(&mut self.medium_volume_usage);
            }
            PriorityQueueId::LowVolumeRead | PriorityQueueId::PacedRead => {
                update(&mut self.own.live_usage);
                update(&mut self.own.read_usage);
            }
            PriorityQueueId::Bulk => update(&mut self.bulk_in_flight),
        }
    }

    /// The cumulative number of tokens taken by all replicas.
    fn count_taken(&self) -> u64 {
        self.own.taken_count.saturating_add(self.peers.taken_count)
    }

    /// `QuotaView::get_slow_sync_interval`, without the cost of a view when the result is `None`.
    fn get_slow_sync_interval(&self, now: Time, settings: &Settings) -> Option<Duration> {
        let is_slow = self.peers.total.iter().chain([&self.own]).any(|usage| now < usage.slow_sync_until);
        is_slow.then(|| self.view(now, settings).get_slow_sync_interval())?
    }

    /// The time to record for a bulk token taken at `now`. Timers and exchanges make it late, so it is backdated to its
    /// due time, or the delays would accumulate and lower the rate.
    fn get_bulk_grant_time(&self, now: Time, settings: &Settings) -> Time {
        if let Some(interval) = self.get_slow_sync_interval(now, settings) {
            return (self.own.last_bulk + interval).clamp(now - MAX_BULK_BACKDATING, now);
        }
        let last =
            self.peers.total.as_ref().map_or(self.own.last_bulk, |total| total.last_bulk.max(self.own.last_bulk));
        let due = last + settings.get_duration_at_rate(1, settings.limit.into());
        if (now - settings.get_time_resolution()..now).contains(&due) { due } else { now }
    }
}
