//! All flows of an account, indexed by the priority queues that they wait in, or by the end of their breaker's backoff.

use std::collections::BTreeMap;
use std::time::Duration;

use super::bursts::BurstDetector;
use super::flow::{Flow, FlowContext};
use super::lifecycle::{JobState, QueuedJob};
use super::round_robin::{FairnessKey, RoundRobin};
use crate::config::Priority;
use crate::schedule::circuit_breaker::CircuitBreaker;
use crate::schedule::hash_map::Map;
use crate::schedule::job::{FlowId, FlowTag, Job, JobId, KeyId, KeyStatus, Source};
use crate::schedule::priority::{PerQueue, PriorityClass, PriorityQueueId};
use crate::schedule::settings::Settings;
use crate::schedule::time::Time;
use crate::schedule::ttl_cache::TtlCache;
use crate::waspy::CallKind;

/// Beyond this many, a flow's usage is dropped as soon as it has no job.
const MAX_FLOW_COUNT: usize = 4096;
/// The most flows whose usage is published to peers.
const MAX_PUBLISHED_FLOW_COUNT: usize = 64;
const KEY_CAPACITY: usize = 2048;
const KEY_STATUS_TTL_WINDOWS: u32 = 30;

pub struct Flows {
    flows: Map<FlowId, Flow>,
    queues: PerQueue<RoundRobin>,
    /// Flows that have a ready job and an open `CircuitBreaker`, by the time when it may half-open.
    open_breakers: BTreeMap<(Time, JobId), FlowId>,
    /// How many jobs wait in the bulk queue and in no other.
    bulk_waiting: usize,
    bursts: BurstDetector,
    /// The keys whose last response was below 400, and those whose last was 401. The caches are separate, so that a
    /// flood of invalid keys cannot evict the valid ones.
    accepted: TtlCache<KeyId, ()>,
    rejected: TtlCache<KeyId, ()>,
    /// Tokens used in the last window on other replicas.
    peer_usage: Map<FlowTag, u64>,
}

/// The contents of the bulk queue.
#[derive(Clone, Copy)]
pub struct BulkQueue {
    pub queued_count: usize,
    /// The open jobs of its next flow, in flight or not.
    pub open_in_next_flow: usize,
    /// The tokens which that flow took in the last window, in any queue.
    pub used_by_next_flow: u64,
    pub is_next_flow_read: bool,
}

impl Flows {
    pub fn new() -> Self {
        let (flows, queues, open_breakers, bulk_waiting, peer_usage) = Default::default();
        let (accepted, rejected) = (TtlCache::with_capacity(KEY_CAPACITY), TtlCache::with_capacity(KEY_CAPACITY));
        Self {
            flows,
            queues,
            open_breakers,
            bulk_waiting,
            bursts: BurstDetector::new(),
            accepted,
            rejected,
            peer_usage,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.flows.is_empty()
    }

    pub fn has_ready(&self, queue_id: PriorityQueueId) -> bool {
        !self.queues[queue_id].is_empty()
    }

    /// The next job of `queue_id`.
    pub fn get_next_job(&self, now: Time, queue_id: PriorityQueueId, settings: &Settings) -> Option<JobId> {
        let id = self.queues[queue_id].first()?;
        let flow = &self.flows[&id];
        // A flow is in a queue above bulk only for its ordinary jobs.
        let includes_ordinary = queue_id != PriorityQueueId::Bulk
            || flow.iter_queues(self.build_context(now, id, settings), 0).any(|other| other == queue_id);
        flow.get_next_job(queue_id, includes_ordinary).or_else(|| flow.get_first_ready())
    }

    /// `None` if the bulk queue is empty.
    pub fn get_bulk_queue(&self) -> Option<BulkQueue> {
        let id = self.queues[PriorityQueueId::Bulk].first()?;
        let flow = &self.flows[&id];
        let used_by_next_flow = flow.used.total() + self.get_peer_usage(id);
        Some(BulkQueue {
            queued_count: self.bulk_waiting,
            open_in_next_flow: flow.open_count,
            used_by_next_flow,
            is_next_flow_read: id.kind == CallKind::Read,
        })
    }

    /// How many ready jobs of its flow precede a new one like `queued`, and how many more a backlog holds.
    pub fn count_ahead(&self, queued: &QueuedJob) -> (usize, usize) {
        self.flows[&queued.job.flow].count_ahead(queued.in_burst())
    }

    /// The circuit breaker of a flow that has a job.
    pub fn get_breaker(&self, id: FlowId) -> &CircuitBreaker {
        &self.flows[&id].breaker
    }

    /// When the first open breaker of a flow with a ready job may half-open, and that flow.
    pub fn get_next_half_open(&self) -> Option<(Time, FlowId)> {
        self.open_breakers.first_key_value().map(|(&(at, _), &id)| (at, id))
    }

    /// Whether the flow's next probe is a job without an attempt, after a 500.
    pub fn has_new_job_after_500(&self, id: FlowId) -> bool {
        let flow = &self.flows[&id];
        flow.breaker.get_new_job_probe_time(flow.get_newest_ready()).is_some()
    }

    /// How long the flow has been sending templates at a campaign's rate.
    pub fn get_campaign_duration(&self, now: Time, id: FlowId) -> Option<Duration> {
        let is_campaign = id.kind == CallKind::Template && id.priority_override != Some(Priority::Live);
        self.flows.get(&id)?.busy_since.filter(|_| is_campaign).map(|since| now - since)
    }

    /// The usage per flow that this replica publishes.
    pub fn export_usage(&self) -> Vec<(FlowTag, u32)> {
        let used = self.flows.iter().filter(|(_, flow)| flow.used.total() > 0).take(MAX_PUBLISHED_FLOW_COUNT);
        used.map(|(id, flow)| (id.tag(), flow.used.total().try_into().unwrap_or(u32::MAX))).collect()
    }

    pub fn set_peer_usage<'a>(&mut self, used: impl Iterator<Item = &'a (FlowTag, u32)>) {
        self.peer_usage.clear();
        used.for_each(|&(tag, count)| *self.peer_usage.entry(tag).or_default() += u64::from(count));
    }

    /// Classifies a job that is about to be queued. Returns its class, and whether it is part of a burst.
    pub fn on_arrival(&mut self, now: Time, job: &Job, settings: &Settings) -> (PriorityClass, bool) {
        let (id, context) = (job.flow, self.build_context(now, job.flow, settings));
        let flow = self.flows.entry(id).or_default();
        flow.used.expire(now);
        if flow.open_count == 0 {
            flow.breaker.on_first_job(id.kind);
        }
        let class = flow.iter_queues(context, 1).next().map_or(PriorityClass::Bulk, PriorityQueueId::get_class);
        let follows_closely = now < std::mem::replace(&mut flow.last_arrival, now) + settings.get_burst_gap();
        let in_burst = match job.source {
            Source::Backlog { in_burst, .. } => in_burst,
            _ if !id.kind.is_message() || id.priority_override == Some(Priority::Live) => false,
            // A flow that is bulk by itself is not counted, so that a login code during its burst stays low-volume.
            _ if class == PriorityClass::Bulk => follows_closely,
            _ => self.bursts.record_arrival(now, id, settings),
        };
        // Random keys and routes each form a low-volume flow, and must not be the last that a full queue evicts.
        let has_excess_flows = class == PriorityClass::LowVolume
            && self.queues[PriorityQueueId::LowVolume].count_flows(context.fairness_key) > settings.reserve as usize;
        (if in_burst || has_excess_flows { PriorityClass::Bulk } else { class }, in_burst)
    }

    /// Counts the arrival of a job that `on_arrival` has seen, and returns whether its template has a campaign's rate.
    pub fn count_template_arrival(&mut self, now: Time, job: &Job, settings: &Settings) -> bool {
        if job.flow.kind != CallKind::Template || !matches!(job.source, Source::Direct) {
            return false;
        }
        let peer_usage = self.get_peer_usage(job.flow);
        let arrivals = &mut self.flows.entry(job.flow).or_default().arrivals;
        arrivals.expire(now);
        arrivals.add(settings.get_release_time(now), 1);
        arrivals.total() + peer_usage >= settings.get_campaign_threshold()
    }

    /// Waspy's last response to the key, within the last `KEY_STATUS_TTL_WINDOWS`.
    pub fn get_key_status(&self, now: Time, key: KeyId) -> KeyStatus {
        match self.accepted.get(now, &key) {
            Some(()) => KeyStatus::Accepted,
            None if self.rejected.get(now, &key).is_some() => KeyStatus::Rejected,
            None => KeyStatus::Unknown,
        }
    }

    /// Records a state transition of a job. `None` is before its arrival, and after its end.
    pub(super) fn on_transition(
        &mut self,
        now: Time,
        id: JobId,
        queued: &QueuedJob,
        from: Option<JobState>,
        to: Option<JobState>,
        settings: &Settings,
    ) {
        let flow = queued.job.flow;
        self.update(now, flow, settings, |flow| flow.on_transition(id, queued, from, to));
        if self.flows.len() > MAX_FLOW_COUNT && self.flows[&flow].open_count == 0 {
            self.flows.remove(&flow);
        }
    }

    /// Removes the first flow of `queue_id`, which has taken a token. Its next update, the start of the attempt, appends it
    /// again if it still has a ready job.
    pub fn on_token(&mut self, now: Time, queue_id: PriorityQueueId, id: FlowId, settings: &Settings) {
        debug_assert_eq!(self.queues[queue_id].first(), Some(id), "the served flow is not the first of {queue_id:?}");
        let Some(flow) = self.flows.get_mut(&id) else { unreachable!("{id:?} was served after its removal") };
        let Some(position) = flow.index_entries.positions[queue_id].take() else {
            unreachable!("{id:?} is not in {queue_id:?}")
        };
        flow.used.add(settings.get_release_time(now), 1);
        self.queues[queue_id].rotate();
        self.queues[queue_id].remove(position);
    }

    /// Changes the circuit breaker of a flow that has a job.
    pub fn update_breaker<T>(
        &mut self,
        now: Time,
        id: FlowId,
        settings: &Settings,
        change: impl FnOnce(&mut CircuitBreaker) -> T,
    ) -> T {
        self.update(now, id, settings, |flow| change(&mut flow.breaker))
    }

    /// Ends the backoff of every open circuit breaker.
    pub fn end_breaker_backoffs(&mut self, now: Time, settings: &Settings) {
        for id in self.open_breakers.values().copied().collect::<Vec<_>>() {
            self.update_breaker(now, id, settings, |breaker| breaker.end_backoff(now));
        }
    }

    /// Records a response to `key` with a status below 400 (`is_accepted`), or 401.
    pub fn on_key_status(&mut self, now: Time, key: KeyId, is_accepted: bool, settings: &Settings) {
        let (target, other) = if is_accepted {
            (&mut self.accepted, &mut self.rejected)
        } else {
            (&mut self.rejected, &mut self.accepted)
        };
        target.insert(key, (), now + settings.window * KEY_STATUS_TTL_WINDOWS);
        other.remove(&key);
    }

    /// Reindexes every flow and drops the idle ones. Returns when the last key status expires.
    pub fn sweep(&mut self, now: Time, settings: &Settings) -> Option<Time> {
        for id in self.flows.keys().copied().collect::<Vec<_>>() {
            self.update(now, id, settings, |_| {});
        }
        self.flows.retain(|_, flow| {
            flow.open_count > 0
                || flow.used.total() > 0
                || now < flow.arrivals.last_expiry()
                || now < flow.breaker.rate_limited_until()
        });
        self.flows.shrink_to(self.flows.len() * 2);
        self.bursts.sweep(now);
        self.accepted.sweep(now).max(self.rejected.sweep(now))
    }

    #[cfg(test)]
    pub fn count_entries(&self) -> usize {
        self.flows.len() + self.accepted.len() + self.rejected.len()
    }

    fn get_peer_usage(&self, id: FlowId) -> u64 {
        if self.peer_usage.is_empty() { 0 } else { self.peer_usage.get(&id.tag()).copied().unwrap_or(0) }
    }

    fn build_context<'a>(&self, now: Time, id: FlowId, settings: &'a Settings) -> FlowContext<'a> {
        let fairness_key = match self.get_key_status(now, id.key) {
            KeyStatus::Accepted => FairnessKey::Accepted(id.key),
            KeyStatus::Rejected => FairnessKey::Rejected,
            KeyStatus::Unknown => FairnessKey::Unverified,
        };
        FlowContext { id, fairness_key, peer_usage: self.get_peer_usage(id), settings }
    }

    /// Changes a flow, and reindexes it.
    fn update<T>(&mut self, now: Time, id: FlowId, settings: &Settings, change: impl FnOnce(&mut Flow) -> T) -> T {
        let Some(flow) = self.flows.get_mut(&id) else { unreachable!("{id:?} was removed while it had a job") };
        let result = change(flow);
        flow.used.expire(now);
        let is_busy = flow.used.total() > u64::from(settings.limit / 2);
        flow.busy_since = is_busy.then(|| flow.busy_since.unwrap_or(now));
        // Most changes are to a flow with no ready job, which is in no index before or after.
        if flow.get_first_ready().is_some() || !flow.index_entries.is_empty() {
            self.reindex(now, id, settings);
        }
        result
    }

    fn reindex(&mut self, now: Time, id: FlowId, settings: &Settings) {
        let context = self.build_context(now, id, settings);
        let Some(flow) = self.flows.get_mut(&id) else { unreachable!("{id:?} was reindexed after its removal") };
        let open_breaker = flow.breaker.get_half_open_time(flow.get_newest_ready()).zip(flow.get_first_ready());
        if flow.index_entries.open_breaker != open_breaker {
            std::mem::replace(&mut flow.index_entries.open_breaker, open_breaker)
                .map(|entry| self.open_breakers.remove(&entry));
            self.open_breakers.extend(open_breaker.map(|entry| (entry, id)));
        }

        let mut ordinary = PerQueue::<bool>::default();
        flow.iter_queues(context, 0).for_each(|queue_id| ordinary[queue_id] = true);
        for queue_id in PriorityQueueId::ALL {
            let belongs = open_breaker.is_none() && flow.is_ready_in(queue_id, ordinary[queue_id]);
            let position = &mut flow.index_entries.positions[queue_id];
            if let Some(old) = position.take_if(|position| !belongs || position.fairness_key != context.fairness_key) {
                self.queues[queue_id].remove(old);
            }
            if belongs && position.is_none() {
                *position = Some(self.queues[queue_id].push(context.fairness_key, id));
            }
        }

        let only_bulk =
            flow.iter_queues(context, 0).next().map(PriorityQueueId::get_class) == Some(PriorityClass::Bulk);
        let bulk = if flow.index_entries.positions[PriorityQueueId::Bulk].is_some() {
            flow.count_in(PriorityQueueId::Bulk, only_bulk)
        } else {
            0
        };
        self.bulk_waiting = self.bulk_waiting + bulk - std::mem::replace(&mut flow.index_entries.bulk_count, bulk);
    }
}
