//! What the tasks of the sender share: all flows' context, and one flow's signals.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use foldhash::HashMap;
use tokio::sync::{Notify, Semaphore};
use uuid::Uuid;

use crate::outbox::context::OutboxContext;
use crate::outbox::leader::LeaderElector;
use crate::outbox::store::{Partition, StateCounts};
use crate::schedule::KeyId;

pub struct SenderContext {
    pub outbox: Rc<OutboxContext>,
    pub elector: Rc<LeaderElector>,
    /// One permit for each KiB of large requests that may be in memory at once.
    pub memory: Semaphore,
    pub memory_permit_count: u32,
    /// The flows that have a task.
    pub flows: RefCell<HashMap<i64, Rc<FlowSignals>>>,
    /// What the last poll found of each flow that had a task or queued requests.
    pub observations: RefCell<HashMap<i64, FlowObservation>>,
    pub poll_count: Cell<u64>,
}

/// What a poll can change for a flow's task.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FlowObservation {
    pub counts: StateCounts,
    pub may_send: bool,
}

impl SenderContext {
    pub fn observe_flow(&self, id: i64) -> FlowObservation {
        let backlog = self.outbox.backlog.borrow();
        let stored = backlog.get_flow(id);
        FlowObservation {
            counts: stored.map_or_default(|stored| stored.counts),
            may_send: self.elector.may_send() && stored.is_none_or(|stored| self.outbox.is_flow_enabled(stored)),
        }
    }
}

/// Written by a flow's deliveries and by other components, and read by its `FlowSender`.
#[derive(Default)]
pub struct FlowSignals {
    pub wake: Notify,
    /// The loaded requests that wait for their first attempt.
    pub waiting: RefCell<HashMap<Uuid, Partition>>,
    /// Transient failures since the last other response.
    pub failure_count: Cell<u32>,
    /// A request could not be marked, so the others that are loaded are probably out of date too.
    pub is_stale: Cell<bool>,
    /// A request of the flow that was not stored has succeeded.
    pub has_direct_success: Cell<bool>,
    /// The API key that Waspy last rejected with 401.
    pub rejected_key: Cell<Option<KeyId>>,
}
