//! Measures how fast each account sends its backlog, and stores that rate for the completion times.
//!
//! A sample lasts one `quota.window`, so that a campaign's initial burst does not distort it. Until there is one, the
//! rate is what other traffic leaves of the quota.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tokio::time::Instant;

use super::clock::millis;
use super::context::OutboxContext;
use super::drain::DrainRate;
use super::store::{RequestState, StoredRate};
use crate::config::QuotaConfig;

/// The rate is the mean of the latest samples.
const MAX_SAMPLE_COUNT: usize = 5;
const STALLED: StoredRate = StoredRate { requests_per_hour: 0, is_measured: false };

/// A meter for each account that has queued requests.
#[derive(Default)]
pub struct RateMeters(RefCell<BTreeMap<String, RateMeter>>);

impl RateMeters {
    /// Waspy has accepted or rejected a stored request.
    pub fn count_completion(&self, account: &str) {
        if let Some(meter) = self.0.borrow_mut().get_mut(account) {
            meter.completion_count += 1;
            meter.is_stalled = false;
        }
    }

    /// Another process sends, and so measures.
    pub fn clear(&self) {
        self.0.borrow_mut().clear();
    }

    /// Stores each rate that has changed since the last poll.
    pub fn publish_rates(&self, context: &OutboxContext) {
        let (registry, backlog, mut meters) = (context.get_registry(), context.backlog.borrow(), self.0.borrow_mut());
        let mut sendable_counts = BTreeMap::<&str, u64>::new();
        for stored in backlog.iter_flows().filter(|stored| stored.counts[RequestState::Queued] > 0) {
            let count = if context.is_window_open(&stored.flow) { stored.get_sendable_count() } else { 0 };
            *sendable_counts.entry(&stored.flow.account).or_default() += count;
        }
        meters.retain(|account, _| sendable_counts.contains_key(&**account));
        for account in backlog.rates().keys().filter(|account| !sendable_counts.contains_key(&***account)) {
            context.get_store().set_rate(account, None);
        }
        for (account, sendable_count) in sendable_counts {
            let scheduler = registry.find_account(account);
            let (spare_count, is_in_outage) = (scheduler.get_bulk_share().into(), scheduler.is_in_outage());
            let stored_rate = backlog.rates().get(account).copied();
            let state = AccountState { sendable_count, spare_count, is_in_outage, stored_rate };
            let rate = meters.entry(account.into()).or_default().update(Instant::now(), state, registry.config.quota);
            if stored_rate != Some(rate) {
                tracing::debug!(account, rate.requests_per_hour, rate.is_measured, "the backlog's rate has changed");
                context.get_store().set_rate(account, Some(rate));
            }
        }
    }
}

/// What a poll finds of an account.
struct AccountState {
    sendable_count: u64,
    /// The tokens per window that other traffic leaves.
    spare_count: u64,
    is_in_outage: bool,
    stored_rate: Option<StoredRate>,
}

#[derive(Default)]
struct RateMeter {
    /// The start of the sample in progress, and the completions since.
    sample_start: Option<Instant>,
    completion_count: u64,
    samples: VecDeque<(u64, Duration)>,
    /// The last sample had no completion, and none has followed.
    is_stalled: bool,
    /// When the rate was last derived from `spare_count`.
    derived_at: Option<Instant>,
}

impl RateMeter {
    /// Returns the rate to store.
    fn update(&mut self, now: Instant, state: AccountState, quota: QuotaConfig) -> StoredRate {
        let AccountState { sendable_count, spare_count, is_in_outage, stored_rate } = state;
        // A few requests are limited by their backoffs and their recipients, and say nothing of the quota.
        let is_measurable = sendable_count > u64::from(quota.reserve) && !is_in_outage && !self.is_stalled;
        self.advance_sample(now, is_measurable, quota.window);
        self.is_stalled &= sendable_count > 0;
        if self.is_stalled || (is_in_outage && sendable_count > 0) {
            return STALLED;
        }
        if !self.samples.is_empty() {
            let count = self.samples.iter().map(|&(count, _)| count).sum();
            return build_rate(count, self.samples.iter().map(|&(_, duration)| duration).sum(), true);
        }
        // While the backlog is being sent, its own first requests would count as other traffic.
        let is_outdated = sendable_count == 0 && self.derived_at.is_none_or(|time| now - time >= quota.window);
        match stored_rate {
            Some(rate) if rate != STALLED && (rate.is_measured || !is_outdated) => rate,
            _ => {
                self.derived_at = Some(now);
                build_rate(spare_count, quota.window, false)
            }
        }
    }

    fn advance_sample(&mut self, now: Instant, is_measurable: bool, window: Duration) {
        match self.sample_start.filter(|_| is_measurable).map(|start| now - start) {
            Some(duration) if duration < window => return,
            Some(_) if self.completion_count == 0 => self.is_stalled = true,
            Some(duration) => {
                self.samples.push_front((self.completion_count, duration));
                self.samples.truncate(MAX_SAMPLE_COUNT);
            }
            None => {}
        }
        (self.sample_start, self.completion_count) = (is_measurable.then_some(now), 0);
    }
}

fn build_rate(request_count: u64, duration: Duration, is_measured: bool) -> StoredRate {
    let rate = DrainRate::new(request_count, millis(duration));
    StoredRate { requests_per_hour: (rate.requests_per_hour.round() as i64).max(1), is_measured }
}
