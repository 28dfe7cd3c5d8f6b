//! The one job of identical GETs. It has the best priority and the latest deadline of its subscribers, and is
//! cancelled when the last of them disconnects.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::SetOnce;

use crate::account::{Account, JobHandle, JobUpdate};
use crate::config::Priority;
use crate::dispatch::IncomingRequest;
use crate::dispatch::job::{build_job, enqueue_job};
use crate::schedule::{Job, JobError, JobOutcome, JobStats, SuspendPolicy, Time};

pub struct SharedJob {
    pub account: Rc<Account>,
    /// The id of the first request.
    request_id: Rc<str>,
    /// When the first request arrived, which is before any attempt started.
    pub created: Time,
    /// It is replaced when a request with a higher priority joins.
    handle: RefCell<Rc<JobHandle>>,
    priority: Cell<Option<Priority>>,
    /// The arrival and the `max_wait` of the request with the latest deadline.
    latest_wait: Cell<(Time, Duration)>,
    subscriber_count: Cell<usize>,
    pub outcome: SetOnce<JobOutcome>,
}

impl SharedJob {
    pub fn enqueue(incoming: &IncomingRequest, max_wait: Duration) -> Self {
        Self {
            account: incoming.classification.identity.account.clone(),
            request_id: incoming.id.clone(),
            created: incoming.arrived,
            handle: enqueue_read(incoming, (incoming.arrived, max_wait)).into(),
            priority: Cell::new(incoming.classification.flow.priority_override),
            latest_wait: Cell::new((incoming.arrived, max_wait)),
            subscriber_count: Cell::new(1),
            outcome: SetOnce::new(),
        }
    }

    pub fn get_request_id(&self) -> &str {
        &self.request_id
    }

    /// Whether its response can serve `incoming`: it has had no attempt, or it was created after `freshness_bound`.
    pub fn is_joinable(&self, incoming: &IncomingRequest, freshness_bound: Option<Time>) -> bool {
        let is_fresh =
            |stats: JobStats| stats.attempts == 0 || freshness_bound.is_some_and(|bound| self.created > bound);
        // A reload may have moved the API key to another account.
        Rc::ptr_eq(&self.account, &incoming.classification.identity.account)
            && self.subscriber_count.get() > 0
            && !self.outcome.initialized()
            && self.get_stats().is_some_and(is_fresh)
    }

    /// Adds a subscriber, with its priority and its deadline.
    pub fn add_request(&self, incoming: &IncomingRequest, max_wait: Duration) {
        self.subscriber_count.update(|count| count + 1);
        let (arrived, latest_max_wait) = self.latest_wait.get();
        if incoming.arrived + max_wait > arrived + latest_max_wait {
            self.latest_wait.set((incoming.arrived, max_wait));
        }
        let priority = incoming.classification.flow.priority_override;
        let is_unattempted = self.get_stats().is_some_and(|stats| stats.attempts == 0);
        if is_unattempted && get_priority_order(priority) < get_priority_order(self.priority.get()) {
            self.priority.set(priority);
            // First, so that a full queue evicts no job for the replacement.
            self.handle.borrow().cancel();
            self.handle.replace(enqueue_read(incoming, self.latest_wait.get()));
        }
        self.handle.borrow().postpone_deadline(incoming.arrived, max_wait);
    }

    pub fn remove_subscriber(&self) {
        self.subscriber_count.update(|count| count - 1);
        if self.subscriber_count.get() == 0 {
            self.handle.borrow().cancel();
        }
    }

    /// `None` once the scheduler has ended it.
    pub fn get_stats(&self) -> Option<JobStats> {
        self.handle.borrow().get_stats()
    }

    /// The outcome for a subscriber whose own deadline is now. `None` once the scheduler has ended it.
    pub fn get_deadline_outcome(&self) -> Option<JobOutcome> {
        Some(JobOutcome { result: Err(self.handle.borrow().get_deadline_error()?), stats: self.get_stats()? })
    }

    /// Waits for the job's outcome, and sets `outcome`.
    pub async fn publish_outcome(&self) {
        loop {
            let handle = self.handle.borrow().clone();
            match handle.receive_update().await {
                _ if !Rc::ptr_eq(&handle, &self.handle.borrow()) => {}
                JobUpdate::Finished(outcome) => {
                    _ = self.outcome.set(outcome);
                    return;
                }
                JobUpdate::DeadlineExceeded => {
                    if let Some(stats) = handle.get_stats() {
                        _ = self.outcome.set(JobOutcome { result: Err(JobError::StillInFlight), stats });
                    }
                }
                JobUpdate::Suspended => unreachable!("a read has SuspendPolicy::Never"),
            }
        }
    }
}

fn enqueue_read(incoming: &IncomingRequest, (arrived, max_wait): (Time, Duration)) -> Rc<JobHandle> {
    let IncomingRequest { id, request, classification, .. } = incoming;
    let job = build_job(request, classification, None, SuspendPolicy::Never, arrived, max_wait);
    enqueue_job(id, request, classification, Job { is_blocked: false, ..job }, None).into()
}

/// Higher priorities sort first.
fn get_priority_order(priority: Option<Priority>) -> u8 {
    match priority {
        Some(Priority::Live) => 0,
        None => 1,
        Some(Priority::Bulk) => 2,
    }
}
