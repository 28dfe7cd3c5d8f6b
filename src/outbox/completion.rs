//! When each backlog will have been sent. It depends only on the store, so that every process gives the same time.

use std::collections::BTreeMap;
use std::time::Duration;

use foldhash::HashMap;

use super::clock::to_duration;
use super::drain::{DrainRate, FlowBacklog, estimate_completion_times};
use super::store::{FlowCounts, Millis, StoredRate};
use crate::config::QuotaConfig;

/// The outlook for the requests that no pause or circuit breaker blocks. The default is for none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Completion {
    /// When they will have been sent, and the time until then.
    pub time: Option<Millis>,
    pub drain_time: Option<Duration>,
    /// Their send window is closed until then.
    pub opening_time: Option<Millis>,
    /// The name of that window's zone.
    pub time_zone: Option<String>,
    /// No attempt of their account succeeds at present.
    pub is_stalled: bool,
    /// Some of them will expire before their turn.
    pub will_expire: bool,
}

impl Completion {
    /// Makes it cover the requests of `other` too.
    pub fn merge(&mut self, other: &Self) {
        if *other == Self::default() {
            return;
        }
        // `None` is the minimum, so the result is closed only if both are.
        let opening_time = if *self == Self::default() { other.opening_time } else { self.opening_time };
        self.opening_time = opening_time.min(other.opening_time);
        self.time = self.time.max(other.time);
        self.drain_time = self.drain_time.max(other.drain_time);
        self.time_zone = self.time_zone.take().or_else(|| other.time_zone.clone());
        self.is_stalled |= other.is_stalled;
        self.will_expire |= other.will_expire;
    }
}

/// By flow id. An account without a rate gets the whole of `quota`.
pub fn estimate_completions<'a>(
    flows: impl Iterator<Item = &'a FlowCounts>,
    rates: &BTreeMap<String, StoredRate>,
    quota: QuotaConfig,
    now: Millis,
) -> HashMap<i64, Completion> {
    let (mut accounts, mut completions) = (BTreeMap::<_, Vec<_>>::new(), HashMap::default());
    for stored in flows.filter(|stored| stored.get_sendable_count() > 0) {
        accounts.entry(&stored.flow.account).or_default().push(stored);
    }
    for (account, flows) in accounts {
        let to_drain_rate = |rate: &StoredRate| DrainRate { requests_per_hour: rate.requests_per_hour as f64 };
        let rate = rates.get(account).map_or(DrainRate::from_quota(quota), to_drain_rate);
        let backlogs = Vec::from_iter(flows.iter().map(|stored| FlowBacklog {
            caller: &stored.flow.caller,
            request_count: stored.get_sendable_count(),
            window: stored.flow.get_send_window(),
        }));
        let is_stalled = rate.requests_per_hour <= 0.0;
        let times = if is_stalled { vec![None; flows.len()] } else { estimate_completion_times(&backlogs, rate, now) };
        for ((stored, FlowBacklog { window, .. }), time) in flows.iter().zip(&backlogs).zip(times) {
            let completion = Completion {
                time,
                drain_time: time.map(|time| to_duration(time - now)),
                opening_time: window.find_opening(now).filter(|&opening| opening > now),
                time_zone: window.get_time_zone().and_then(|zone| zone.iana_name()).map(String::from),
                is_stalled,
                will_expire: !is_stalled && time.is_none_or(|time| time > stored.expires),
            };
            completions.insert(stored.flow.id, completion);
        }
    }
    completions
}
