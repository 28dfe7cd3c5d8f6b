//! One flow: its ready jobs, its usage, and the priority queues that follow from them.

use std::collections::BTreeSet;
use std::ops::Bound::{Excluded, Unbounded};

use super::lifecycle::{JobState, QueuedJob};
use super::round_robin::{FairnessKey, Position};
use crate::config::Priority;
use crate::schedule::circuit_breaker::CircuitBreaker;
use crate::schedule::job::{FlowId, JobId, Source};
use crate::schedule::priority::{PerQueue, PriorityQueueId};
use crate::schedule::settings::Settings;
use crate::schedule::sliding_window::SlidingWindowCounter;
use crate::schedule::time::Time;
use crate::waspy::CallKind;

#[derive(Default)]
pub struct Flow {
    /// Its jobs in any state.
    pub open_count: usize,
    in_flight_count: usize,
    ordinary: ReadyJobs,
    /// Jobs that arrived in a burst. They wait in the bulk queue only.
    burst: ReadyJobs,
    /// Tokens that it took here in the last window.
    pub used: SlidingWindowCounter,
    /// Its direct arrivals in the last window.
    pub arrivals: SlidingWindowCounter,
    pub last_arrival: Time,
    /// Since when it has used over half the limit, which only a campaign does.
    pub busy_since: Option<Time>,
    pub breaker: CircuitBreaker,
    pub index_entries: IndexEntries,
}

/// The jobs that wait for a token.
#[derive(Default)]
struct ReadyJobs {
    jobs: BTreeSet<JobId>,
    /// The open jobs that come from a backlog, and the `remaining_count` of the latest of them.
    backlog_job_count: usize,
    remaining_count: usize,
}

/// The flow's entries in the indexes of `Flows`.
#[derive(Default)]
pub struct IndexEntries {
    pub positions: PerQueue<Option<Position>>,
    /// Its key in `Flows::open_breakers`.
    pub open_breaker: Option<(Time, JobId)>,
    /// What it adds to the number of jobs that wait as bulk.
    pub bulk_count: usize,
}

impl IndexEntries {
    pub fn is_empty(&self) -> bool {
        self.open_breaker.is_none()
            && self.bulk_count == 0
            && PriorityQueueId::ALL.iter().all(|&queue_id| self.positions[queue_id].is_none())
    }
}

/// The inputs to a flow's classification besides its own state.
#[derive(Clone, Copy)]
pub struct FlowContext<'a> {
    pub id: FlowId,
    pub fairness_key: FairnessKey,
    /// Tokens that it took on other replicas in the last window.
    pub peer_usage: u64,
    pub settings: &'a Settings,
}

impl Flow {
    /// Classifies the flow: the queues of its ordinary jobs, highest first, if `added_count` jobs were added.
    pub fn iter_queues(
        &self,
        context: FlowContext,
        added_count: usize,
    ) -> impl Iterator<Item = PriorityQueueId> + use<> {
        let FlowContext { id, fairness_key, peer_usage, settings } = context;
        let is_demoted = id.priority_override == Some(Priority::Bulk) || fairness_key == FairnessKey::Rejected;
        let is_live = !is_demoted && (id.priority_override == Some(Priority::Live) || id.kind == CallKind::Chat);
        let used = self.used.total() + peer_usage;
        let has_few_waiting = !is_demoted && self.count_waiting() + added_count <= settings.reserve as usize;
        let is_read = id.kind == CallKind::Read;
        let is_low_volume = has_few_waiting && !is_read && used < u64::from(settings.reserve);
        let is_below_threshold = has_few_waiting && !is_live && used < settings.get_campaign_threshold();
        PriorityQueueId::ALL.into_iter().filter(move |queue_id| match queue_id {
            PriorityQueueId::LowVolume => is_low_volume,
            PriorityQueueId::Live => is_live,
            PriorityQueueId::MediumVolume => is_below_threshold && !is_read,
            PriorityQueueId::LowVolumeRead => is_below_threshold && is_read,
            PriorityQueueId::PacedRead => is_read && !is_live && !is_demoted,
            PriorityQueueId::Bulk => !is_live,
        })
    }

    /// Its jobs that are not in flight, here and in a backlog.
    fn count_waiting(&self) -> usize {
        self.open_count - self.in_flight_count + self.count_in_backlog()
    }

    /// Its jobs that are still in a backlog.
    pub fn count_in_backlog(&self) -> usize {
        self.ordinary.remaining_count + self.burst.remaining_count
    }

    pub fn get_first_ready(&self) -> Option<JobId> {
        self.ordinary.jobs.first().into_iter().chain(self.burst.jobs.first()).min().copied()
    }

    pub fn get_newest_ready(&self) -> Option<JobId> {
        self.ordinary.jobs.last().max(self.burst.jobs.last()).copied()
    }

    /// Whether it has a ready job for `queue_id`, given whether its ordinary jobs wait there.
    pub fn is_ready_in(&self, queue_id: PriorityQueueId, includes_ordinary: bool) -> bool {
        self.iter_ready_sets(queue_id, includes_ordinary).any(|ready| !ready.jobs.is_empty())
    }

    /// How many jobs wait for `queue_id`, a backlog's included.
    pub fn count_in(&self, queue_id: PriorityQueueId, includes_ordinary: bool) -> usize {
        self.iter_ready_sets(queue_id, includes_ordinary).map(|ready| ready.jobs.len() + ready.remaining_count).sum()
    }

    /// The flow's next job in `queue_id`: the oldest, unless the circuit breaker selects a probe.
    pub fn get_next_job(&self, queue_id: PriorityQueueId, includes_ordinary: bool) -> Option<JobId> {
        let sets = || self.iter_ready_sets(queue_id, includes_ordinary).map(|ready| &ready.jobs);
        let newest_before = |bound| sets().filter_map(|jobs| jobs.range(..bound).next_back()).max().copied();
        let oldest_after =
            |bound| sets().filter_map(|jobs| jobs.range((Excluded(bound), Unbounded)).next()).min().copied();
        self.breaker
            .choose_probe(newest_before, oldest_after)
            .or_else(|| sets().filter_map(BTreeSet::first).min().copied())
    }

    /// How many ready jobs precede a new one, and how many more a backlog holds.
    pub fn count_ahead(&self, in_burst: bool) -> (usize, usize) {
        let sets = || [&self.ordinary].into_iter().chain(in_burst.then_some(&self.burst));
        (sets().map(|ready| ready.jobs.len()).sum(), sets().map(|ready| ready.remaining_count).sum())
    }

    fn iter_ready_sets(&self, queue_id: PriorityQueueId, includes_ordinary: bool) -> impl Iterator<Item = &ReadyJobs> {
        includes_ordinary
            .then_some(&self.ordinary)
            .into_iter()
            .chain((queue_id == PriorityQueueId::Bulk).then_some(&self.burst))
    }

    /// Records a state transition of one of its jobs. `None` is before its arrival, and after its end.
    pub fn on_transition(&mut self, id: JobId, queued: &QueuedJob, from: Option<JobState>, to: Option<JobState>) {
        let ready = if queued.in_burst() { &mut self.burst } else { &mut self.ordinary };
        match from {
            None => self.open_count += 1,
            Some(JobState::Ready) => _ = ready.jobs.remove(&id),
            Some(JobState::InFlight { .. }) => self.in_flight_count -= 1,
            Some(_) => {}
        }
        match to {
            None => self.open_count -= 1,
            Some(JobState::Ready) => _ = ready.jobs.insert(id),
            Some(JobState::InFlight { .. }) => self.in_flight_count += 1,
            Some(_) => {}
        }
        match (queued.job.source, from, to) {
            (Source::Backlog { remaining_count, .. }, None, _) => {
                (ready.backlog_job_count, ready.remaining_count) = (ready.backlog_job_count + 1, remaining_count);
            }
            (Source::Backlog { .. }, _, None) => {
                ready.backlog_job_count -= 1;
                ready.remaining_count = if ready.backlog_job_count == 0 { 0 } else { ready.remaining_count };
            }
            _ => {}
        }
    }
}
