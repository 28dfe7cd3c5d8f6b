//! A model of the outbox: it sends each stored request as a backlog job, in its recipient's order, until it expires.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Duration;

use uuid::Uuid;
use waspy_proxy::schedule::{FlowId, Job, JobOutcome, JobStats, Source, SuspendPolicy, SuspendedJob};

use crate::MINUTE;
use crate::dispatcher::is_retryable;
use crate::event_loop::{Event, Simulation};
use crate::history::ClientOutcome;

/// How long after its arrival a request that has failed gets another job, and the `max_wait` of each job.
const LIFETIME: Duration = MINUTE.saturating_mul(30);

#[derive(Default)]
pub struct Outbox {
    /// The statistics of each stored request, over all of its jobs.
    stats: HashMap<usize, JobStats>,
    /// The requests that have completed without being accepted.
    failures: HashMap<Uuid, JobStats>,
    /// The requests that were stored with an attempt in flight, until it ends.
    in_flight: HashSet<usize>,
    /// Only the first request of each queue has a job.
    recipient_queues: HashMap<(FlowId, u64), VecDeque<usize>>,
}

impl Outbox {
    pub fn has_queued(&self, key: (FlowId, u64)) -> bool {
        self.recipient_queues.get(&key).is_some_and(|queue| !queue.is_empty())
    }

    pub fn get_failure(&self, id: Uuid) -> Option<JobStats> {
        self.failures.get(&id).copied()
    }
}

pub fn get_stored_id(request: usize) -> Uuid {
    Uuid::from_u128(request as u128)
}

impl Simulation {
    /// If an attempt is in flight, its outcome must be passed to `finish_delivery`.
    pub fn store_request(&mut self, request: usize, suspended: SuspendedJob) {
        self.outbox.stats.insert(request, if suspended.is_in_flight { JobStats::default() } else { suspended.stats });
        self.outbox.in_flight.extend(suspended.is_in_flight.then_some(request));
        let key = self.tasks[request].get_lock_key();
        let is_first = key.is_none_or(|key| !self.outbox.has_queued(key));
        if let Some(key) = key {
            self.outbox.recipient_queues.entry(key).or_default().push_back(request);
        }
        if is_first && !suspended.is_in_flight {
            self.enqueue_delivery(request);
        }
    }

    pub fn enqueue_delivery(&mut self, request: usize) {
        let (task, JobStats { key, lost_attempts, attempts, .. }) = (&self.tasks[request], self.outbox.stats[&request]);
        let (arrived, replica) = (self.get_time(task.replica), &mut self.replicas[task.replica]);
        let Some(scheduler) = &mut replica.scheduler else { return };
        let source = Source::Backlog { remaining_count: 0, in_burst: task.in_burst, was_attempted: attempts > 0 };
        let suspend_policy = SuspendPolicy::Never;
        let job = Job { recipient: None, key, source, suspend_policy, arrived, max_wait: LIFETIME, ..task.job };
        let id = scheduler.enqueue_job(arrived, job).id;
        scheduler.inherit_attempts(arrived, id, key, lost_attempts);
        scheduler.unblock_job(arrived, id);
        replica.requests.insert(id, request);
    }

    pub fn finish_delivery(&mut self, request: usize, outcome: JobOutcome) {
        self.outbox.in_flight.remove(&request);
        let earlier = self.outbox.stats[&request];
        let stats = match outcome.stats.attempts {
            0 => earlier,
            attempts => JobStats { attempts: earlier.attempts + attempts, ..outcome.stats },
        };
        self.outbox.stats.insert(request, stats);
        let (task, entry) = (&self.tasks[request], &self.history.requests[request]);
        if is_retryable(&task.job, &outcome) && self.now < entry.arrived + LIFETIME {
            self.schedule_event(
                self.history.setup.settings.get_long_backoff(stats.attempts),
                Event::Redeliver { request },
            );
            return;
        }
        let (client_outcome, key) = (ClientOutcome::from_result(&outcome.result), task.get_lock_key());
        if client_outcome != ClientOutcome::Status(202) {
            self.outbox.failures.insert(get_stored_id(request), stats);
        }
        if entry.completion.is_none() {
            self.complete_request(request, client_outcome, stats);
        }
        if let Some(queue) = key.and_then(|key| self.outbox.recipient_queues.get_mut(&key)) {
            let was_first = queue.front() == Some(&request);
            queue.retain(|&queued| queued != request);
            if let Some(&next) = queue.front().filter(|next| was_first && !self.outbox.in_flight.contains(next)) {
                self.enqueue_delivery(next);
            }
        }
    }
}
