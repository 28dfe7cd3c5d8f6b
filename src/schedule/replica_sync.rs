//! Decides when a replica exchanges state with its peers, and when it may take a token.
//!
//! An exchange atomically publishes this replica's state and reads the peers'. To take tokens, a replica first publishes
//! its state as if it had taken them: a reservation. Of any two reservations the later observes the earlier, so the rate
//! limiter, applied to the result, never grants a token twice. A reservation that it does not allow is released.
//!
//! While exchanges are slow, bulk still needs reservations, and leaves extra tokens free. Urgent requests take a bounded
//! number of those without a reservation.

use std::time::Duration;

use super::job::FlowTag;
use super::priority::PriorityQueueId;
use super::rate_limiter::{Peer, RateLimiter, ReplicaState, TokenReservation};
use super::settings::Settings;
use super::time::Time;
use crate::waspy::RetrySafety;

/// Reserved tokens are unavailable to peers until they are used or released.
const MAX_RESERVATION_SIZE: u32 = 32;
/// An exchange that takes longer is slow. An urgent request can wait for one exchange to end and then for its own, so
/// this bounds its wait at under a second.
const SLOW_EXCHANGE_THRESHOLD: Duration = Duration::from_millis(450);

/// A state for the coordination server to store for `lifetime`.
#[derive(Debug)]
pub struct Publication {
    pub state: ReplicaState,
    pub lifetime: Duration,
}

impl Publication {
    /// The timeout of the exchange that stores a publication.
    pub const EXCHANGE_TIMEOUT: Duration = Duration::from_millis(2500);
}

/// The queue's demand for tokens.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Demand {
    None,
    /// Jobs are queued, but the last known state allows no token.
    Later,
    /// The last known state allows `queue` a token, and `queued_count` jobs are queued.
    Now {
        queue: PriorityQueueId,
        queued_count: usize,
    },
}

pub(super) struct ReplicaSync {
    connectivity: Connectivity,
    phase: Phase,
    last_exchange: Time,
    /// After a slow exchange, urgent requests skip the reservation until this time.
    unreserved_until: Time,
    /// Tokens taken without a reservation since the start of the last finished exchange.
    unpublished_count: u32,
    /// Whether the state has changed since it was published.
    is_dirty: bool,
    /// Doubles while reservations are fully used. After a partly used one it is 0, so the next exchange only reads.
    next_reservation_size: u32,
    /// As of the last successful exchange, including this replica.
    replica_count: usize,
    /// The tokens per window that urgent traffic left for bulk when exchanges last began to fail.
    partitioned_bulk_rate: u64,
    /// After a partition, all peers have reconnected by this time. Until then their states may be missing.
    reconnect_deadline: Time,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Connectivity {
    /// The last exchange succeeded, or there has been none.
    Connected,
    /// Exchanges have failed since `since`, for less than a heartbeat interval. Peers may still use the whole limit, so
    /// bulk waits. Their last states remain in effect.
    Failing { since: Time },
    /// Exchanges have failed for longer, or no peer is known. Tokens need no reservation, and the peers' attempts count
    /// as external usage.
    Partitioned,
}

#[derive(Clone, Copy)]
enum Phase {
    Idle,
    Exchanging {
        started: Time,
        reserved_count: u32,
        /// The part of `unpublished_count` that this exchange publishes.
        publishing_count: u32,
        /// The upstream's usage as reported before `started`.
        reported_usage: Option<i64>,
    },
    /// An exchange has just ended, and this many tokens of its reservation remain.
    Reserved(u32),
}

impl ReplicaSync {
    pub fn new() -> Self {
        Self {
            connectivity: Connectivity::Connected,
            phase: Phase::Idle,
            last_exchange: Time::DISTANT_PAST,
            unreserved_until: Time::DISTANT_PAST,
            unpublished_count: 0,
            is_dirty: true,
            next_reservation_size: 1,
            replica_count: 1,
            partitioned_bulk_rate: 0,
            reconnect_deadline: Time::DISTANT_PAST,
        }
    }

    pub fn is_connected(&self) -> bool {
        self.connectivity == Connectivity::Connected
    }

    /// This replica's bulk rate, in tokens per window, while it is partitioned from known peers.
    pub fn get_partitioned_rate(&self, now: Time) -> Option<u64> {
        (self.replica_count > 1 && (self.connectivity == Connectivity::Partitioned || now < self.reconnect_deadline))
            .then(|| self.partitioned_bulk_rate / self.replica_count as u64)
    }

    /// Whether the current state is published, or cannot be.
    pub fn is_published(&self) -> bool {
        !self.is_connected() || !(self.is_dirty || matches!(self.phase, Phase::Exchanging { .. }))
    }

    /// Whether `queue` may take a token that the rate limiter allows. If not, it must wait for a reservation, or until
    /// the time in the error.
    pub fn check_grant(
        &self,
        now: Time,
        queue: PriorityQueueId,
        limiter: &RateLimiter,
        settings: &Settings,
    ) -> Result<(), Option<Time>> {
        let unreserved_from = match (self.connectivity, self.phase) {
            (Connectivity::Partitioned, _) | (_, Phase::Reserved(1..)) => return Ok(()),
            _ if queue == PriorityQueueId::Bulk => return Err(None),
            (Connectivity::Failing { .. }, _) => return Ok(()),
            _ if !matches!(queue, PriorityQueueId::LowVolume | PriorityQueueId::Live) => return Err(None),
            _ if self.unpublished_count >= self.get_max_unpublished_count(settings) => return Err(None),
            _ if now < self.unreserved_until => now,
            (_, Phase::Exchanging { started, .. }) => started + SLOW_EXCHANGE_THRESHOLD,
            _ => return Err(None),
        };
        if now < unreserved_from {
            return Err(Some(unreserved_from));
        }
        // The peers' states are out of date, so the last free tokens need a reservation.
        if limiter.view(now, settings).count_free() > u64::from(settings.limit / 60) { Ok(()) } else { Err(None) }
    }

    /// How many tokens this replica may take without a reservation before an exchange has published them. A campaign's
    /// first requests are classified as urgent on every replica, so all replicas together get a third of the limit.
    fn get_max_unpublished_count(&self, settings: &Settings) -> u32 {
        (settings.limit / 3 / self.replica_count as u32).min(settings.reserve / 4).max(1)
    }

    /// Records a token that `check_grant` allowed.
    pub fn on_token(&mut self) {
        match &mut self.phase {
            Phase::Reserved(remaining @ 1..) => *remaining -= 1,
            _ => {
                self.unpublished_count = self.unpublished_count.saturating_add(1);
                self.is_dirty = true;
            }
        }
    }

    /// Records a change of the rate limiter that must be published.
    pub fn on_change(&mut self) {
        self.is_dirty = true;
    }

    /// Releases the rest of the reservation, and sizes the next one. Call it when no more attempts can start.
    pub fn release_reservation(&mut self, demand: Demand) {
        if let Phase::Reserved(remaining) = self.phase {
            self.phase = Phase::Idle;
            self.is_dirty |= remaining > 0;
            self.next_reservation_size = match (remaining, demand) {
                (0, Demand::Now { .. }) => (self.next_reservation_size * 2).clamp(1, MAX_RESERVATION_SIZE),
                (0, _) => self.next_reservation_size.min(1),
                _ => 0,
            };
        }
    }

    /// When the next exchange is due, if one is.
    pub fn get_next_exchange_time(
        &self,
        now: Time,
        demand: Demand,
        limiter: &RateLimiter,
        settings: &Settings,
    ) -> Option<Time> {
        let delay = match demand {
            _ if matches!(self.phase, Phase::Exchanging { .. }) => return None,
            _ if !self.is_connected() => settings.get_scaled_second(),
            Demand::Now { .. } => Duration::ZERO,
            _ if self.is_dirty => Duration::ZERO,
            // Only a peer's response can make a token available earlier.
            Demand::Later if limiter.has_peer_attempts_in_flight() => settings.get_time_resolution(),
            // The server may have lost the state, and peers treat a missed heartbeat as a partition.
            _ if now < limiter.get_state_expiry(settings) => settings.get_heartbeat_interval(),
            _ => return None,
        };
        Some(self.last_exchange + delay)
    }

    /// Builds the state to publish, with a reservation for `demand`.
    pub fn begin_exchange(
        &mut self,
        now: Time,
        demand: Demand,
        flows: Vec<(FlowTag, u32)>,
        limiter: &mut RateLimiter,
        settings: &Settings,
    ) -> Publication {
        let reservation = match demand {
            Demand::Now { queue, queued_count } => {
                let is_bulk = queue == PriorityQueueId::Bulk;
                let size = match limiter.count_due_bulk_tokens(now, settings) {
                    Some(due_count) if is_bulk && self.next_reservation_size > 0 => due_count.min(MAX_RESERVATION_SIZE),
                    _ => self.next_reservation_size,
                };
                // A reservation is valid for one timeout, and the longest attempt may start at the end of that.
                let deadline = now + settings.timeout + settings.get_attempt_timeout(RetrySafety::NonIdempotent);
                TokenReservation {
                    token_count: size.min(queued_count.try_into().unwrap_or(u32::MAX)),
                    is_bulk,
                    deadline,
                }
            }
            Demand::None | Demand::Later => TokenReservation::default(),
        };
        let state = limiter.export_state(now, reservation, flows, settings);
        self.phase = Phase::Exchanging {
            started: now,
            reserved_count: reservation.token_count,
            publishing_count: self.unpublished_count,
            reported_usage: limiter.take_reported_usage(),
        };
        self.is_dirty = false;
        Publication { lifetime: state.get_lifetime(settings.window), state }
    }

    /// Applies the result of an exchange. `peers` is `None` if it failed.
    pub fn end_exchange(
        &mut self,
        now: Time,
        peers: Option<Vec<Peer>>,
        limiter: &mut RateLimiter,
        settings: &Settings,
    ) {
        let Phase::Exchanging { started, reserved_count, publishing_count, reported_usage } = self.phase else {
            unreachable!("end_exchange was called without begin_exchange")
        };
        self.unpublished_count -= publishing_count;
        self.last_exchange = now;
        let is_slow = now > started + SLOW_EXCHANGE_THRESHOLD;
        self.unreserved_until =
            if is_slow { started + settings.get_heartbeat_interval() * 2 } else { Time::DISTANT_PAST };
        let was_connected = self.is_connected();
        self.connectivity = match self.connectivity {
            _ if peers.is_some() => Connectivity::Connected,
            Connectivity::Connected if self.replica_count > 1 => Connectivity::Failing { since: started },
            Connectivity::Failing { since } if now < since + settings.get_heartbeat_interval() => self.connectivity,
            _ => Connectivity::Partitioned,
        };
        if self.connectivity == Connectivity::Partitioned {
            limiter.set_slow_sync_until(Time::DISTANT_PAST);
        } else if is_slow {
            limiter.set_slow_sync_until(now + settings.get_heartbeat_interval() * 2);
        }
        if was_connected && !self.is_connected() {
            let rate = u64::from(settings.limit).saturating_sub(limiter.view(now, settings).count_urgent_tokens());
            self.partitioned_bulk_rate = rate.max(settings.reserve.into());
        }
        let has_reconnected = !was_connected && self.is_connected();
        if let Some(count) = peers.as_ref().map(|peers| peers.len() + 1) {
            if has_reconnected && count < self.replica_count {
                self.reconnect_deadline = now + settings.get_scaled_second() * 2;
            }
            self.replica_count = if now < self.reconnect_deadline { self.replica_count.max(count) } else { count };
        }
        if !matches!(self.connectivity, Connectivity::Failing { .. }) {
            limiter.replace_peers(now, peers.unwrap_or_default(), settings);
            limiter.record_external_usage(now, reported_usage, settings);
        }
        if has_reconnected {
            // The external usage was the peers'. If there is more, the next response shows it.
            limiter.reset_external_usage();
            self.is_dirty = true;
        }
        // After a process suspension, an attempt could outlast the reservation's deadline.
        let is_valid = self.is_connected() && now <= started + settings.timeout;
        self.phase = if is_valid { Phase::Reserved(reserved_count) } else { Phase::Idle };
        self.is_dirty |= !is_valid;
    }
}
