//! Starts attempts: selects the priority queue with the earliest grant time, and then that queue's next job.

use super::priority::PriorityQueueId;
use super::replica_sync::Demand;
use super::{Attempt, FlowId, JobId, PriorityClass, Scheduler, Time};
use crate::waspy::{CallKind, PROBE_PATHS, RetrySafety};

pub(super) enum GrantDecision {
    Start(Attempt),
    /// The demand for tokens, and when to poll again.
    Wait(Demand, Option<Time>),
}

impl Scheduler {
    /// Starts the next attempt if the circuit breakers, the rate limiter, the pace and the peers allow it.
    pub(super) fn grant_next(&mut self, now: Time) -> GrantDecision {
        let choice = self.half_open_and_select_queue(now);
        let half_open_at = self.get_next_half_open().map(|(at, _)| at).filter(|&at| now < at);
        let Some((at, queue_id)) = choice else { return GrantDecision::Wait(Demand::None, half_open_at) };
        let wait = |demand, until: Time| {
            GrantDecision::Wait(demand, Some(half_open_at.map_or(until, |half_open_at| half_open_at.min(until))))
        };
        if now < at {
            // Of replicas that wake together the same one would always get the token, so the last to get one wakes last.
            let stagger = match self.rate_limiter.took_last_bulk() {
                Some(took_last) => (f64::from(u8::from(took_last)) + self.jitter.f64()) / 2.0,
                None => 0.0,
            };
            return wait(Demand::Later, at + self.settings.get_time_resolution().mul_f64(stagger));
        }
        if now >= self.pace.blocked_until()
            && let Some(sync) = &self.replica_sync
            && let Err(retry_at) = sync.check_grant(now, queue_id, &self.rate_limiter, &self.settings)
        {
            return GrantDecision::Wait(
                Demand::Now { queue: queue_id, queued_count: self.queue.count_waiting() },
                retry_at,
            );
        }
        if !self.pace.try_acquire(now) {
            return wait(Demand::None, self.pace.blocked_until());
        }
        if let Some(replica_sync) = &mut self.replica_sync {
            replica_sync.on_token();
        }
        GrantDecision::Start(self.start_attempt(now, queue_id))
    }

    /// Half-opens the breakers whose backoff has ended, and selects a queue. In an outage a breaker half-opens only while
    /// no other job can start, so flows that have not failed go first, and the others one at a time.
    fn half_open_and_select_queue(&mut self, now: Time) -> Option<(Time, PriorityQueueId)> {
        loop {
            let choice = self.select_queue(now);
            let must_yield =
                self.outage_detector.get_outage_start().is_some() && choice.is_some_and(|(at, _)| at <= now);
            match self.get_next_half_open() {
                Some((at, flow)) if at <= now && !must_yield => {
                    self.flows.update_breaker(now, flow, &self.settings, |breaker| breaker.half_open());
                }
                _ => return choice,
            }
        }
    }

    /// When the next open breaker may half-open, and its flow.
    fn get_next_half_open(&self) -> Option<(Time, FlowId)> {
        let (at, flow) = self.flows.get_next_half_open()?;
        Some((
            if self.flows.has_new_job_after_500(flow) {
                at
            } else {
                at.max(self.outage_detector.get_next_probe_time())
            },
            flow,
        ))
    }

    /// The earliest grant time and its queue. Among the queues that can take a token now, the highest priority wins.
    fn select_queue(&mut self, now: Time) -> Option<(Time, PriorityQueueId)> {
        let bulk = self.flows.get_bulk_queue();
        if bulk.is_none() {
            self.campaign.on_empty();
        }
        if self.queue.count_waiting() == 0 {
            return None;
        }
        let view = self.rate_limiter.view(now, &self.settings);
        let share = self.replica_sync.as_ref().and_then(|replica_sync| replica_sync.get_partitioned_rate(now));
        let pacing = bulk.map(|bulk| self.campaign.on_waiting(now, bulk, share, &view, &self.settings));
        let campaign_start = self.campaign.start_time();
        let has_ready = |queue_id| self.flows.has_ready(queue_id);
        let candidates = [
            (
                PriorityQueueId::LowVolume,
                has_ready(PriorityQueueId::LowVolume).then(|| view.get_low_volume_grant_time()),
            ),
            (
                PriorityQueueId::Bulk,
                self.campaign.waiting_since().and_then(|since| view.get_starvation_grant_time(since)),
            ),
            (PriorityQueueId::Live, has_ready(PriorityQueueId::Live).then(|| view.get_live_grant_time())),
            (
                PriorityQueueId::MediumVolume,
                has_ready(PriorityQueueId::MediumVolume).then(|| view.get_medium_volume_grant_time()),
            ),
            (
                PriorityQueueId::LowVolumeRead,
                has_ready(PriorityQueueId::LowVolumeRead).then(|| view.get_low_volume_read_grant_time()),
            ),
            (
                PriorityQueueId::PacedRead,
                has_ready(PriorityQueueId::PacedRead).then(|| view.get_paced_read_grant_time(self.last_bulk_read)),
            ),
            (
                PriorityQueueId::Bulk,
                pacing
                    .zip(bulk)
                    .map(|(pacing, bulk)| view.get_bulk_grant_time(pacing, campaign_start, bulk.is_next_flow_read)),
            ),
        ];
        let not_before = now.max(self.outage_detector.get_next_attempt_time());
        candidates
            .into_iter()
            .filter_map(|(queue_id, at)| Some((at?.max(not_before), queue_id)))
            .min_by_key(|&(at, _)| at)
    }

    /// Takes a token for the next job of `queue_id`.
    fn start_attempt(&mut self, now: Time, queue_id: PriorityQueueId) -> Attempt {
        let Some(id) = self.flows.get_next_job(now, queue_id, &self.settings) else {
            unreachable!("a token was granted to the empty queue {queue_id:?}")
        };
        let job = self.queue[id].job;
        let in_outage = self.outage_detector.get_outage_start().is_some();
        self.outage_detector.on_attempt(now, self.flows.get_breaker(job.flow).is_unprobed(), &self.settings);
        self.flows.on_token(now, queue_id, job.flow, &self.settings);
        if job.flow.kind == CallKind::Read && queue_id.get_class() == PriorityClass::Bulk {
            self.last_bulk_read = now;
        }
        if in_outage {
            self.flows.update_breaker(now, job.flow, &self.settings, |breaker| breaker.trip());
            if job.retry_safety == RetrySafety::NonIdempotent {
                return self.start_probe(now, queue_id, id);
            }
        }

        let timeout = self.settings.get_attempt_timeout(job.retry_safety);
        let token = self.rate_limiter.take_token(now, queue_id, timeout, &self.settings);
        let attempt = self.update(now, id, |queued, _| {
            queued.start_attempt(now, queue_id.get_class());
            let (key, retry_reason, connect_timeout) =
                (queued.stats.key, queued.retries.last, queued.get_connect_timeout(now));
            Attempt { job: id, probe: None, key, timeout, connect_timeout, retry_reason, token }
        });
        self.flows.update_breaker(now, job.flow, &self.settings, |breaker| breaker.on_attempt(now, id, &self.settings));
        attempt
    }

    /// In an outage, a read under its API key is sent instead of a non-idempotent write.
    fn start_probe(&mut self, now: Time, queue_id: PriorityQueueId, id: JobId) -> Attempt {
        self.flows.update_breaker(now, self.queue[id].job.flow, &self.settings, |breaker| breaker.keep_open_until(now));
        // The path varies, because the failure may be specific to one route.
        let probe = self.jitter.choice(PROBE_PATHS);
        let timeout = self.settings.timeout;
        let token = self.rate_limiter.take_token(now, queue_id, timeout, &self.settings);
        Attempt { job: id, probe, key: None, timeout, connect_timeout: timeout, retry_reason: None, token }
    }
}
