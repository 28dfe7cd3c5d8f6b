//! The counts of what is stored, as last polled plus what this process has added since, and admission against them.

use std::collections::BTreeMap;
use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;

use super::clock::to_duration;
use super::drain::{DrainRate, FlowBacklog, estimate_completion_times};
use super::expiry::get_expiry_window;
use super::store::{
    FlowCounts, FlowError, Millis, NewRow, Overview, Partition, RequestFilter, RequestState, StateCounts, StoredFlow,
    StoredRate,
};
use crate::classify::CallerRegistry;
use crate::config::Config;

/// Clients can make up templates and API keys, and each flow with queued requests takes memory.
pub const MAX_QUEUED_FLOW_COUNT: usize = 4096;
/// The pauses of a poll are trusted for this long. So `outbox pause` has taken effect everywhere after this time.
pub const MAX_POLL_AGE: Duration = Duration::from_millis(1500);
/// What the store adds to a request's size for its other columns.
const ROW_OVERHEAD_BYTES: u64 = 250;

#[derive(Default)]
pub struct Backlog {
    flows: HashMap<i64, FlowCounts>,
    pauses: Vec<RequestFilter>,
    rates: BTreeMap<String, StoredRate>,
    byte_count: u64,
    /// When the last successful poll began.
    polled_at: Option<Instant>,
    /// By flow, the inserts that a poll now in progress may miss.
    unpolled: HashMap<i64, UnpolledInserts>,
    /// The size of the last request that did not fit, for as long as it would not.
    rejected_size: Option<u64>,
    /// By account, the requests that this process has finalised.
    pub finalized: BTreeMap<String, StateCounts>,
}

#[derive(Default)]
struct UnpolledInserts {
    in_progress: u64,
    committed: u64,
}

impl Backlog {
    pub fn get_flow(&self, id: i64) -> Option<&FlowCounts> {
        self.flows.get(&id)
    }

    pub fn iter_flows(&self) -> impl Iterator<Item = &FlowCounts> + Clone {
        self.flows.values()
    }

    pub fn iter_flows_mut(&mut self) -> impl Iterator<Item = &mut FlowCounts> {
        self.flows.values_mut()
    }

    pub fn get_queued_count(&self, flow: i64) -> u64 {
        self.get_flow(flow).map_or(0, |stored| stored.counts[RequestState::Queued])
    }

    pub fn get_total_queued_count(&self) -> u64 {
        self.iter_flows().map(|stored| stored.counts[RequestState::Queued]).sum()
    }

    /// By account.
    pub fn rates(&self) -> &BTreeMap<String, StoredRate> {
        &self.rates
    }

    pub fn byte_count(&self) -> u64 {
        self.byte_count
    }

    /// As of the last poll.
    pub fn is_paused(&self, flow: &StoredFlow) -> bool {
        self.pauses.iter().any(|pause| pause.matches(flow))
    }

    pub fn is_fresh(&self) -> bool {
        self.polled_at.is_some_and(|time| time.elapsed() < MAX_POLL_AGE)
    }

    /// Whether the flow's circuit breaker is open for a rejection of its requests.
    pub fn is_rejecting(&self, flow: i64) -> bool {
        self.get_flow(flow).and_then(|stored| stored.flow.error.as_ref()).is_some_and(|error| !error.is_unauthorized())
    }

    /// The flows with queued requests that differ from `flow` only in their API key, and so share its recipient queues.
    pub fn iter_siblings(&self, flow: &StoredFlow) -> impl Iterator<Item = &StoredFlow> {
        let queued =
            self.iter_flows().filter(|stored| stored.counts[RequestState::Queued] > 0).map(|stored| &stored.flow);
        queued
            .filter(move |other| other.id != flow.id && other.caller == flow.caller && other.template == flow.template)
    }

    pub fn set_flow_error(&mut self, flow: i64, error: Option<FlowError>) {
        self.flows.entry(flow).and_modify(|stored| stored.flow.error = error);
    }

    pub fn count_finalized(&mut self, account: &str, state: RequestState) {
        self.finalized.entry(account.to_owned()).or_default()[state] += 1;
    }

    pub fn on_poll_started(&mut self) {
        self.unpolled.retain(|_, inserts| {
            inserts.committed = 0;
            inserts.in_progress > 0
        });
    }

    /// Replaces the counts with those of the poll that began at `started`.
    pub fn on_poll_completed(&mut self, started: Instant, overview: Overview, config: &Config) {
        let mut flows: HashMap<_, _> = overview.flows.into_iter().map(|stored| (stored.flow.id, stored)).collect();
        for (id, inserts) in &self.unpolled {
            let Some(known) = self.flows.remove(id) else { continue };
            let known_count = known.counts[RequestState::Queued];
            let stored = flows.entry(*id).or_insert(FlowCounts { counts: StateCounts::default(), ..known });
            // The poll may have seen some of them, so the sum is capped by what was counted before.
            let count = &mut stored.counts[RequestState::Queued];
            *count = (*count + inserts.in_progress + inserts.committed).min(known_count.max(*count));
        }
        (self.flows, self.pauses, self.rates, self.byte_count, self.polled_at) =
            (flows, overview.pauses, overview.rates, overview.byte_count, Some(started));
        if self.rejected_size.is_some_and(|size| self.has_space(size, true, config)) {
            self.rejected_size = None;
            tracing::info!("the outbox has space again");
        }
    }

    /// Counts a request in ahead of the next poll. Returns `false` if it does not fit.
    pub fn reserve(&mut self, new: &NewRow, config: &Config) -> bool {
        let size = new.request.len() as u64 + ROW_OVERHEAD_BYTES;
        if !self.has_space(size, self.get_queued_count(new.flow.id) == 0, config) {
            if self.rejected_size.replace(size).is_none() {
                let cause = self.get_full_reason(config);
                tracing::error!(cause, "the outbox's store is failing, so requests wait in memory and get no receipt");
            }
            return false;
        }
        let paused = self.is_paused(&new.flow);
        let create = || FlowCounts {
            flow: new.flow.clone(),
            counts: StateCounts::default(),
            expires: 0,
            paused,
            rejections: Vec::new(),
        };
        let stored = self.flows.entry(new.flow.id).or_insert_with(create);
        stored.counts[RequestState::Queued] += 1;
        stored.flow.send_window.clone_from(&new.flow.send_window);
        stored.expires = stored.expires.max(new.expires);
        self.byte_count += size;
        self.unpolled.entry(new.flow.id).or_default().in_progress += 1;
        true
    }

    /// The insert of a request that `reserve` has counted has ended.
    pub fn on_insert_ended(&mut self, flow: i64) {
        let inserts = self.unpolled.entry(flow).or_default();
        (inserts.in_progress, inserts.committed) = (inserts.in_progress - 1, inserts.committed + 1);
    }

    fn has_space(&self, size: u64, is_new_flow: bool, config: &Config) -> bool {
        self.byte_count + size <= config.outbox.max_bytes && !(is_new_flow && self.has_too_many_flows())
    }

    fn has_too_many_flows(&self) -> bool {
        self.iter_flows().filter(|stored| stored.counts[RequestState::Queued] > 0).count() >= MAX_QUEUED_FLOW_COUNT
    }

    /// Why the last request did not fit, if it still would not.
    pub fn get_full_reason(&self, config: &Config) -> Option<String> {
        self.rejected_size.map(|_| match self.has_too_many_flows() {
            true => format!(
                "the outbox is full: {MAX_QUEUED_FLOW_COUNT} combinations of API key and template have queued requests; \
                 see `waspy-proxy outbox`"
            ),
            false => format!(
                "the outbox is full; raise outbox.max_bytes ({}), or shorten outbox.keep so that ended requests are purged",
                bytesize::ByteSize(config.outbox.max_bytes)
            ),
        })
    }

    /// By how much open time the request would miss its expiry, at its flow's share of the quota. A campaign message
    /// must not make a longer backlog miss its expiry either.
    pub fn get_lateness(&self, new: &NewRow, now: Millis, registry: &CallerRegistry) -> Option<Duration> {
        let (own_count, rate) = (self.get_queued_count(new.flow.id), DrainRate::from_quota(registry.config.quota));
        let others =
            self.iter_flows().filter(|stored| stored.flow.id != new.flow.id && stored.flow.account == new.flow.account);
        let others = others.map(|stored| (&stored.flow, stored.get_sendable_count(), stored.expires));
        let flows = others.filter(|&(_, count, _)| count > 0).chain([(&new.flow, own_count, new.expires)]);
        let is_in_time = |flow: &StoredFlow, count: u64, expires| {
            get_expiry_window(flow, registry).add_open_time(now, rate.get_send_time(count as f64)) < expires
        };
        let total = flows.clone().map(|(_, count, _)| count).sum();
        if flows.clone().all(|(flow, _, expires)| is_in_time(flow, total, expires)) {
            return None;
        }
        let backlogs = Vec::from_iter(flows.clone().map(|(flow, request_count, _)| FlowBacklog {
            caller: &flow.caller,
            request_count,
            window: get_expiry_window(flow, registry),
        }));
        let is_campaign = matches!(new.partition, Partition::Campaign | Partition::ChatCampaign);
        let completion_times = estimate_completion_times(&backlogs, rate, now);
        let own_completion_time = (*completion_times.last()?)?;
        let estimates = flows.zip(&backlogs).zip(completion_times);
        let lateness = estimates.filter_map(|(((flow, count, expires), backlog), completion_time)| {
            // Rejecting the request does not help a backlog that is closed until it is sent, or is late even alone.
            let is_affected = flow.id == new.flow.id
                || (is_campaign
                    && count > own_count
                    && backlog.window.count_open_time(now..own_completion_time + 1) > 0
                    && is_in_time(flow, count - 1, expires));
            let completion_time = completion_time.filter(|&time| is_affected && time >= expires)?;
            Some(backlog.window.count_open_time(expires..completion_time))
        });
        lateness.max().map(to_duration)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn poll_is_fresh_for_max_poll_age_from_its_start() {
        let (mut backlog, started) = (Backlog::default(), Instant::now());
        assert!(!backlog.is_fresh());
        tokio::time::advance(MAX_POLL_AGE / 2).await;
        backlog.on_poll_completed(started, Overview::default(), &Config::default());
        assert!(backlog.is_fresh());
        tokio::time::advance(MAX_POLL_AGE / 2).await;
        assert!(!backlog.is_fresh());
    }
}
