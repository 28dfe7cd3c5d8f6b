//! Sends stored requests while this process is the leader, through the same scheduler as all others.
//!
//! Each flow with a backlog has a task (`flow`), which runs a `delivery` for each of its first few requests. So memory
//! does not grow with the backlog.

mod breaker;
mod delivery;
mod flow;
mod outcome;
mod sibling_keys;
mod signals;

use std::rc::Rc;

use tokio::sync::Semaphore;
use tokio::task::spawn_local;

use self::delivery::get_flow_error;
pub use self::delivery::is_pileup;
use self::flow::FlowSender;
pub use self::outcome::{ClaimedRequest, get_retry_time, may_repeat};
use self::signals::{FlowSignals, SenderContext};
use super::context::OutboxContext;
use super::leader::{LeaderElector, Role};
use super::store::{AttemptProgress, RequestState};
use crate::schedule::JobOutcome;

/// A poll does not show the end of a backoff, so it also wakes about this many flows that have not changed, in turn.
const UNCHANGED_FLOWS_PER_POLL: usize = 32;

pub struct Sender(Rc<SenderContext>);

impl Sender {
    pub fn new(outbox: Rc<OutboxContext>, elector: Rc<LeaderElector>) -> Self {
        // Loading and recording a request each copy it, so an eighth of `queue.max_bytes` stays well within the whole.
        let permit_count = ((outbox.get_registry().config.queue.max_bytes / 8) >> 10).clamp(1, 1 << 28);
        let (memory, memory_permit_count) = (Semaphore::new(permit_count), permit_count as u32);
        let (flows, observations, poll_count) = Default::default();
        Self(Rc::new(SenderContext { outbox, elector, memory, memory_permit_count, flows, observations, poll_count }))
    }

    pub fn is_idle(&self) -> bool {
        self.0.flows.borrow().is_empty()
    }

    /// Has a flow checked for requests that can be sent.
    pub fn wake_flow(&self, id: i64) {
        let SenderContext { outbox, elector, flows, .. } = &*self.0;
        if let Some(signals) = flows.borrow().get(&id) {
            return signals.wake.notify_one();
        }
        match (elector.role(), outbox.backlog.borrow().get_flow(id)) {
            (_, Some(stored)) if !outbox.is_flow_enabled(stored) => {}
            (Role::Idle, _) => outbox.store.poll_requested.notify_one(),
            (Role::Leader, Some(stored)) => {
                let signals = Rc::<FlowSignals>::default();
                flows.borrow_mut().insert(id, signals.clone());
                spawn_local(FlowSender::new(self.0.clone(), stored.flow.clone(), signals).run());
            }
            _ => {}
        }
    }

    /// Applies what a poll has found, or a change of role, to each flow that it concerns.
    pub fn wake_changed_flows(&self) {
        let (context, backlog) = (&self.0, self.0.outbox.backlog.borrow());
        let mut ids = Vec::from_iter(context.flows.borrow().keys().copied());
        if context.elector.role() == Role::Leader {
            let queued = backlog.iter_flows().filter(|stored| stored.counts[RequestState::Queued] > 0);
            ids.extend(queued.map(|stored| stored.flow.id).filter(|id| !context.flows.borrow().contains_key(id)));
        }
        let period = ids.len().div_ceil(UNCHANGED_FLOWS_PER_POLL) as u64;
        let (previous, poll_count) = (context.observations.take(), context.poll_count.get());
        context.poll_count.set(poll_count + 1);
        for id in ids {
            let observation = context.observe_flow(id);
            context.observations.borrow_mut().insert(id, observation);
            if previous.get(&id) != Some(&observation) || id.unsigned_abs() % period == poll_count % period {
                self.wake_flow(id);
            }
        }
    }

    /// A request of the flow that was not stored has succeeded, which closes its circuit breaker.
    pub fn on_direct_success(&self, flow: i64) {
        if let Some(signals) = self.0.flows.borrow().get(&flow) {
            signals.has_direct_success.set(true);
            signals.wake.notify_one();
        }
    }

    /// Records the outcome of a job whose request was stored while an attempt was in flight. A rejection that may be
    /// the whole flow's leaves it queued, for the flow's circuit breaker to decide.
    pub async fn record_transferred_job(&self, claimed: &ClaimedRequest, outcome: &JobOutcome) {
        let (outbox, has_lost_attempt) = (&self.0.outbox, outcome.stats.may_be_delivered);
        let first_lost_attempt = claimed.progress.first_lost_attempt.filter(|_| has_lost_attempt);
        let mut update = claimed.build_update(
            outbox,
            outcome,
            AttemptProgress { has_lost_attempt, first_lost_attempt, ..claimed.progress },
        );
        let response = outcome.result.as_ref().ok();
        if update.state == RequestState::Rejected && response.and_then(get_flow_error).is_some() {
            (update.state, update.generation) = (RequestState::Queued, claimed.get_generation_after_rejection());
        }
        outbox
            .update_row(claimed.token, &claimed.flow, update, response.map(|response| response.status.as_u16()))
            .await;
    }
}
