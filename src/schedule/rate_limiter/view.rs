//! When each priority queue can take a token. A grant time is the latest of three constraints: the queue's headroom in
//! the `TokenBucket`, its own cap or pacing, and the `UpstreamQuota`. "Urgent" means every queue but bulk.

use std::borrow::Cow;
use std::time::Duration;

use super::bucket::{Headroom, TokenBucket};
use super::upstream_quota::UpstreamQuota;
use super::usage::ReplicaUsage;
use crate::schedule::priority::PriorityClass;
use crate::schedule::settings::Settings;
use crate::schedule::sliding_window::SlidingWindowCounter;
use crate::schedule::time::Time;

const MIN_BURST_CONCURRENCY: u32 = 20;

/// The rate at which bulk takes tokens. `Campaign` selects it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pacing {
    /// A campaign's initial burst is unpaced: entirely if it fits, or else as far as bulk's headroom allows.
    InitialBurst {
        queued_count: usize,
    },
    /// Any other campaign is unpaced for a quarter of the limit.
    InitialAllowance,
    Even,
    /// Even pacing at a partitioned replica's share, in tokens per window.
    Share {
        rate: u64,
    },
}

/// The usage of all replicas at `now`. Its grant times are valid until the next response or exchange.
pub struct QuotaView<'a> {
    pub(super) usage: Cow<'a, ReplicaUsage>,
    /// This replica's completed attempts in the last window.
    pub(super) own_completed_count: u32,
    /// Tokens per window that are left for unresponsive peers, which may be partitioned and still sending.
    pub(super) unresponsive_peer_share: u32,
    pub(super) own_last_bulk: Time,
    /// This replica and the peers that send bulk. `None` if no peer is known.
    pub(super) bulk_sender_count: Option<u64>,
    pub(super) medium_volume_usage: &'a SlidingWindowCounter,
    pub(super) settings: &'a Settings,
    pub(super) now: Time,
}

impl QuotaView<'_> {
    /// The low-volume queue's grant time. It leaves no headroom, and is capped at a quarter of the limit.
    pub fn get_low_volume_grant_time(&self) -> Time {
        self.get_grant_time(Headroom::NONE)
            .max(self.usage.low_volume_usage.find_time_below(self.settings.get_queue_cap()))
    }

    /// The live queue's grant time.
    pub fn get_live_grant_time(&self) -> Time {
        self.get_grant_time(self.get_live_headroom())
    }

    /// The medium-volume queue's grant time. It is capped at a quarter of the limit, and leaves headroom for replies
    /// as bulk does, because a campaign of many small templates is classified as medium-volume.
    pub fn get_medium_volume_grant_time(&self) -> Time {
        let below_cap = self.medium_volume_usage.find_time_below(self.settings.get_queue_cap());
        self.get_grant_time(self.build_headroom(self.settings.get_min_reply_headroom(), 0)).max(below_cap)
    }

    /// The low-volume read queue's grant time. It leaves headroom for replies, and for the paced-read queue.
    pub fn get_low_volume_read_grant_time(&self) -> Time {
        let reply_headroom = self.get_message_headroom().max(self.settings.get_min_reply_headroom());
        self.get_read_grant_time(reply_headroom + self.settings.get_min_read_rate())
    }

    /// The paced-read queue's grant time: one interval of the minimum read rate after `last_bulk_read`.
    pub fn get_paced_read_grant_time(&self, last_bulk_read: Time) -> Time {
        let interval = self.settings.get_duration_at_rate(1, self.settings.get_min_read_rate());
        self.get_read_grant_time(self.get_message_headroom()).max(last_bulk_read + interval)
    }

    /// The bulk queue's grant time. `is_read` is whether its next job is a read.
    pub fn get_bulk_grant_time(&self, pacing: Pacing, campaign_start: Time, is_read: bool) -> Time {
        // Bulk leaves headroom for urgent traffic to double, and at least a third of the limit for replies.
        let urgent_headroom = self.get_doubling_headroom(self.estimate_urgent_rate(campaign_start));
        let read_headroom = match (is_read, pacing) {
            (false, _) => self.get_read_headroom(self.settings.get_min_read_rate() * 2),
            // More still, so that the tokens are evenly spread when a campaign starts and takes the reserve.
            (true, Pacing::Even) => self.get_read_headroom(self.settings.get_read_cap()),
            // As much as the low-volume read queue leaves, so that a burst of reads does not block another key's.
            (true, _) => self.get_read_headroom(self.settings.get_min_read_rate()),
        };
        let headroom_rate = urgent_headroom.max(self.settings.get_min_reply_headroom()) + read_headroom;
        let headroom = self.build_headroom(headroom_rate, self.get_spare_count());
        let paced_time = match pacing {
            Pacing::Share { rate } => self.get_grant_time(headroom).max(self.get_even_time(rate)),
            // Slow exchanges overlap, so replicas that paced by the latest bulk token of any of them would reject each
            // other's reservations. More tokens stay free, because urgent requests then make no reservation.
            _ if let Some(interval) = self.get_slow_sync_interval() => {
                let headroom = Headroom { spare_count: self.get_slow_sync_spare_count(), ..headroom };
                self.get_grant_time(headroom).max(self.own_last_bulk + interval)
            }
            Pacing::InitialBurst { queued_count } if self.can_fit_burst(queued_count) => {
                self.get_grant_time(Headroom::NONE)
            }
            Pacing::InitialBurst { .. } | Pacing::InitialAllowance => self.get_grant_time(headroom),
            Pacing::Even => {
                let rate = self.settings.limit - self.unresponsive_peer_share;
                self.get_grant_time(headroom).max(self.get_even_time(rate.into()))
            }
        };
        paced_time
            .max(self.as_upstream_quota().get_bulk_grant_time(urgent_headroom))
            .max(self.get_burst_throttle_time())
    }

    /// Prevents the starvation of bulk. While urgent traffic takes half the limit, bulk that has been queued since
    /// `queued_since` precedes live after `window / reserve` without a token, for at most every second token.
    pub fn get_starvation_grant_time(&self, queued_since: Time) -> Option<Time> {
        let period = self.settings.get_duration_at_rate(1, self.settings.reserve.into());
        let period = period.max(self.settings.get_duration_at_rate(2, self.settings.limit.into()));
        // Reads yield to chat, so they must not make bulk precede it.
        let is_starved = self.count_urgent_tokens().saturating_sub(self.usage.read_usage.total())
            >= u64::from(self.settings.limit / 2);
        is_starved.then(|| self.get_live_grant_time().max(queued_since.max(self.usage.last_bulk) + period))
    }

    /// A lower bound on the grant time of the `nth` token from now, whatever responses arrive.
    pub fn get_earliest_grant_time(&self, nth: usize, class: PriorityClass) -> Time {
        let (limit, ahead_count) = (u64::from(self.settings.limit), nth.saturating_sub(1) as u64);
        // Bulk gets at most what live could.
        let headroom = if class == PriorityClass::LowVolume { Headroom::NONE } else { self.get_live_headroom() };
        let in_first_window = self.as_bucket().get_grant_time(ahead_count % limit + 1, headroom);
        let blocked_until = self.usage.paused_until.max(self.as_upstream_quota().get_exhaustion_end());
        let unpaced = in_first_window.max(blocked_until).max(self.now)
            + self.settings.get_duration_at_rate(ahead_count / limit, 1);
        if class == PriorityClass::Bulk && ahead_count >= limit {
            // Too many for one burst, so all but the initial allowance are paced evenly.
            unpaced.max(
                self.now
                    + self.settings.get_duration_at_rate(ahead_count - self.settings.get_initial_allowance(), limit),
            )
        } else {
            unpaced
        }
    }

    /// Estimates when `queued_count` bulk requests have drained, if there is no other traffic.
    pub fn estimate_drain_end(&self, queued_count: usize) -> Time {
        let paced = self.now + self.settings.get_duration_at_rate(queued_count as u64, self.settings.limit.into());
        self.get_earliest_grant_time(queued_count, PriorityClass::Bulk).max(if self.can_fit_burst(queued_count) {
            self.now
        } else {
            paced
        })
    }

    /// The number of free tokens.
    pub fn count_free(&self) -> u64 {
        u64::from(self.settings.limit).saturating_sub(self.usage.count_held())
    }

    /// External usage: the requests per window that bypass the proxy.
    pub fn get_external_usage(&self) -> u32 {
        self.usage.external_usage.peak()
    }

    /// When any replica last took a bulk token.
    pub fn last_bulk(&self) -> Time {
        self.usage.last_bulk
    }

    pub fn paused_until(&self) -> Time {
        self.usage.paused_until
    }

    /// Tokens that bulk holds.
    pub fn count_bulk_tokens(&self) -> u64 {
        self.usage.count_held().saturating_sub(self.count_urgent_tokens())
    }

    /// Tokens per window that are unavailable to bulk.
    pub fn count_unavailable_to_bulk(&self) -> u64 {
        self.count_urgent_tokens() + u64::from(self.get_external_usage()) + self.get_spare_count()
    }

    /// Tokens that the urgent queues took in the last window.
    pub fn count_urgent_tokens(&self) -> u64 {
        self.usage.low_volume_usage.total() + self.usage.live_usage.total()
    }

    /// While any replica's exchanges are slow: the interval between this replica's bulk tokens, which gives it an equal
    /// share of what urgent traffic leaves.
    pub(super) fn get_slow_sync_interval(&self) -> Option<Duration> {
        (self.now < self.usage.slow_sync_until).then(|| {
            let unavailable_count = self.count_urgent_tokens() + self.get_slow_sync_spare_count();
            let rate = u64::from(self.settings.limit).saturating_sub(unavailable_count);
            self.settings
                .get_duration_at_rate(self.bulk_sender_count.unwrap_or(1), rate.max(self.settings.reserve.into()))
        })
    }

    fn as_bucket(&self) -> TokenBucket<'_> {
        TokenBucket { usage: &self.usage, settings: self.settings, now: self.now }
    }

    fn as_upstream_quota(&self) -> UpstreamQuota<'_> {
        let Self { own_completed_count, settings, now, .. } = *self;
        UpstreamQuota { usage: &self.usage, own_completed_count, settings, now }
    }

    /// When one token can be taken that leaves `headroom` and gets no 429.
    fn get_grant_time(&self, headroom: Headroom) -> Time {
        let bucket_time = self.as_bucket().get_grant_time(1, headroom);
        bucket_time.max(self.as_upstream_quota().get_grant_time()).max(self.usage.paused_until)
    }

    /// Uncoordinated proxies detect each other only through responses, so their concurrency must be bounded until then.
    /// With a sixth of the limit in flight (at least `MIN_BURST_CONCURRENCY`), bulk drops to the even rate.
    fn get_burst_throttle_time(&self) -> Time {
        let max_concurrency = (self.settings.limit / 6).max(MIN_BURST_CONCURRENCY);
        if self.bulk_sender_count.is_none() && self.usage.in_flight >= max_concurrency {
            self.usage.last_bulk + self.settings.get_duration_at_rate(1, self.settings.limit.into())
        } else {
            Time::DISTANT_PAST
        }
    }

    /// Live leaves the reserve for low-volume flows, and up to half as much again while they are active.
    fn get_live_headroom(&self) -> Headroom {
        let reserve = u64::from(self.settings.reserve);
        self.build_headroom(reserve + self.usage.low_volume_usage.total().min(reserve / 2), 0)
    }

    /// When a read queue can take a token that leaves `headroom_rate`, within the cap that both share.
    fn get_read_grant_time(&self, headroom_rate: u64) -> Time {
        let below_cap = self.usage.read_usage.find_time_below(self.settings.get_read_cap());
        self.get_grant_time(self.build_headroom(headroom_rate, 0)).max(below_cap)
    }

    /// What every read leaves for messages, per window: headroom for their rate to double, up to the headroom for
    /// replies, and always for the rate itself. As in `can_fit_burst`, the rate excludes a burst's first `reserve`
    /// requests, so that a read can follow a burst that has left few tokens.
    fn get_message_headroom(&self) -> u64 {
        let reserve = u64::from(self.settings.reserve);
        let rate = self.count_urgent_messages().saturating_sub(reserve);
        let doubling_headroom = self.get_doubling_headroom(rate).min(self.settings.get_min_reply_headroom());
        doubling_headroom.max(reserve + rate).max(self.get_live_headroom().rate)
    }

    /// What bulk leaves for the read queues, per window: twice their rate, up to `max_rate`. A burst is over before a
    /// rate shows, so one read in the last sixth of the window counts as `max_rate`.
    fn get_read_headroom(&self, max_rate: u64) -> u64 {
        let reads = &self.usage.read_usage;
        let is_recent = reads.last_expiry() > self.now + self.settings.window * 5 / 6;
        if is_recent { max_rate } else { max_rate.min(2 * reads.total()) }
    }

    /// The tokens that bulk always leaves free, for simultaneous replies.
    fn get_spare_count(&self) -> u64 {
        u64::from(self.settings.limit / 60)
    }

    fn get_slow_sync_spare_count(&self) -> u64 {
        self.get_spare_count().max(u64::from(self.settings.reserve) * 2 / 3)
    }

    /// Urgent requests per window: the rate over the last window, or over its last sixth if that is higher.
    /// A campaign's first requests are classified as low-volume, and must not throttle it. So the last sixth counts only
    /// from a second after `campaign_start`.
    fn estimate_urgent_rate(&self, campaign_start: Time) -> u64 {
        let recent_start =
            (campaign_start + self.settings.get_scaled_second()).max(self.now - self.settings.window / 6);
        let [low_volume, live, medium_volume, reads] =
            [&self.usage.low_volume_usage, &self.usage.live_usage, self.medium_volume_usage, &self.usage.read_usage]
                .map(|counter| counter.sum_expiring_after(self.settings.get_release_time(recent_start)));
        self.count_urgent_messages().max(6 * (low_volume + live).saturating_sub(medium_volume + reads))
    }

    /// The urgent tokens of the last window, without reads and the medium-volume queue, which a campaign's first
    /// requests use too.
    fn count_urgent_messages(&self) -> u64 {
        self.count_urgent_tokens().saturating_sub(self.medium_volume_usage.total() + self.usage.read_usage.total())
    }

    /// Whether `queued_count` requests can start now and leave headroom for the current urgent traffic. The burst's
    /// first `reserve` requests were classified as low-volume, and are excluded from that traffic.
    fn can_fit_burst(&self, queued_count: usize) -> bool {
        let urgent_rate = self.count_urgent_tokens().saturating_sub(self.settings.reserve.into());
        let headroom = self.build_headroom(self.get_doubling_headroom(urgent_rate), 0);
        queued_count as u64 <= self.count_free()
            && self.as_bucket().get_grant_time(queued_count as u64, headroom) <= self.now
    }

    fn get_doubling_headroom(&self, urgent_rate: u64) -> u64 {
        u64::from(self.settings.reserve) + 2 * urgent_rate
    }

    /// Caps `rate` at `limit − reserve`, because a headroom of the whole limit would starve the queue that leaves it.
    fn build_headroom(&self, rate: u64, spare_count: u64) -> Headroom {
        Headroom { rate: rate.min(self.settings.limit.saturating_sub(self.settings.reserve).into()), spare_count }
    }

    /// Spreads the free tokens over the time until more are released, at no more than `max_rate` per window.
    fn get_even_time(&self, max_rate: u64) -> Time {
        let last_bulk = self.usage.last_bulk;
        let spaced_time = self.as_bucket().get_evenly_spaced_time(last_bulk, self.get_spare_count());
        spaced_time.max(last_bulk + self.settings.get_duration_at_rate(1, max_rate))
    }
}
