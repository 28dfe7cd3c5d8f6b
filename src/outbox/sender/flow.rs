//! Sends one flow's backlog: prefetches its first few requests into the scheduler, and applies its circuit breaker.

use std::rc::Rc;
use std::time::Duration;

use foldhash::HashSet;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::breaker::{RejectionBreaker, RejectionBreakerState};
use super::delivery::{DeliveryResult, DeliveryTask, UnconfirmedRequest};
use super::sibling_keys::check_sibling_keys;
use super::signals::{FlowObservation, FlowSignals, SenderContext};
use crate::outbox::store::{FlowError, Partition, ReadyRow, RequestState, StoredFlow};
use crate::schedule::KeyStatus;

/// How many requests wait for their first attempt in the scheduler: of one partition, and of all flows together.
const MAX_WAITING_PER_PARTITION: usize = 16;
const MAX_WAITING_IN_TOTAL: usize = 512;
/// The maximum number of a flow's requests in memory, including those in flight.
const MAX_LOADED_COUNT: usize = 256;
/// After this many transient failures the scheduler's breaker is open, and gets the newest request to probe with.
const FAILURES_BEFORE_PROBE: u32 = 3;

pub struct FlowSender {
    context: Rc<SenderContext>,
    flow: StoredFlow,
    signals: Rc<FlowSignals>,
    tasks: JoinSet<(Uuid, DeliveryResult)>,
    /// The requests that have a task.
    loaded: HashSet<Uuid>,
    /// Cancels the deliveries that have been started so far.
    cancellation: CancellationToken,
    breaker: RejectionBreaker<UnconfirmedRequest>,
    probe: Option<Uuid>,
    /// `FlowSignals::failure_count` when the newest request was last loaded.
    probed_failure_count: u32,
    /// How many of its requests had been cancelled or had expired at the last poll.
    removed_count: Option<u64>,
}

impl FlowSender {
    pub fn new(context: Rc<SenderContext>, flow: StoredFlow, signals: Rc<FlowSignals>) -> Self {
        let breaker = RejectionBreaker::new(Instant::now(), flow.error.clone());
        let (tasks, loaded, cancellation, probe, probed_failure_count, removed_count) = Default::default();
        Self {
            context,
            flow,
            signals,
            tasks,
            loaded,
            cancellation,
            breaker,
            probe,
            probed_failure_count,
            removed_count,
        }
    }

    /// Ends when the flow has nothing to send. The next poll starts it again if something is still stored.
    pub async fn run(mut self) {
        loop {
            let observation @ FlowObservation { may_send, .. } = self.context.observe_flow(self.flow.id);
            self.apply_signals(observation);
            if may_send {
                self.prefetch().await;
            }
            if self.tasks.is_empty() {
                let confirmed = self.breaker.on_idle(Instant::now(), self.get_window());
                self.finalize_rejections(confirmed);
            }
            self.publish_breaker_state();
            let wake_time = self.breaker.get_wake_time(self.get_window()).filter(|_| may_send && self.tasks.is_empty());
            let has_backlog = self.context.outbox.backlog.borrow().get_queued_count(self.flow.id) > 0;
            let is_waiting = has_backlog && self.breaker.get_wake_time(self.get_window()).is_some();
            if self.tasks.is_empty() && !is_waiting {
                // A request that was stored during the query has woken this task for another iteration.
                if std::pin::pin!(self.signals.wake.notified()).enable() {
                    continue;
                }
                self.context.flows.borrow_mut().remove(&self.flow.id);
                return;
            }
            tokio::select! {
                biased;
                Some(Ok((id, result))) = self.tasks.join_next() => self.on_delivery_ended(id, result),
                () = self.signals.wake.notified() => {}
                () = sleep_until(wake_time.unwrap_or_else(Instant::now)), if wake_time.is_some() => {}
            }
            while let Some(Ok((id, result))) = self.tasks.try_join_next() {
                self.on_delivery_ended(id, result);
            }
        }
    }

    fn get_window(&self) -> Duration {
        self.context.outbox.get_registry().config.quota.window
    }

    /// Cancels the deliveries that must not start, so that they take no token.
    fn apply_signals(&mut self, FlowObservation { counts, may_send }: FlowObservation) {
        let removed_count = counts[RequestState::Cancelled] + counts[RequestState::Expired];
        let has_removals = self.removed_count.replace(removed_count).is_some_and(|before| removed_count > before);
        if self.signals.is_stale.take() {
            self.context.outbox.store.poll_requested.notify_one();
            self.cancel_deliveries();
        } else if has_removals || !may_send {
            self.cancel_deliveries();
        }
        if self.signals.has_direct_success.take() {
            self.on_success(Instant::now(), true);
        }
        if self.signals.rejected_key.get().is_some() && self.has_accepted_key() {
            self.signals.rejected_key.set(None);
            self.breaker.skip_backoff(Instant::now());
        }
    }

    /// Whether Waspy has accepted the rejected API key since, or another one of the same listed caller.
    fn has_accepted_key(&self) -> bool {
        let account = self.context.outbox.get_registry().find_account(&self.flow.account);
        self.signals.rejected_key.get().is_some_and(|key| account.get_key_status(key) == KeyStatus::Accepted)
            || (self.flow.listed && account.get_accepted_authorization(&self.flow.caller).is_some())
    }

    fn cancel_deliveries(&mut self) {
        std::mem::take(&mut self.cancellation).cancel();
    }

    async fn prefetch(&mut self) {
        if *self.breaker.state() != RejectionBreakerState::Closed {
            return self.start_probe().await;
        }
        let failure_count = self.signals.failure_count.get();
        if std::mem::replace(&mut self.probed_failure_count, failure_count) < failure_count
            && failure_count >= FAILURES_BEFORE_PROBE
            && let Some(newest) = self.find_probe().await
        {
            self.start_delivery(newest);
        }
        let max_waiting =
            (MAX_WAITING_IN_TOTAL / self.context.flows.borrow().len()).clamp(2, MAX_WAITING_PER_PARTITION);
        let mut waiting = Partition::ALL
            .map(|partition| self.signals.waiting.borrow().values().filter(|&&other| other == partition).count());
        let (outbox, known_count) =
            (self.context.outbox.clone(), self.loaded.len() + self.breaker.iter_unconfirmed().count());
        let is_low = waiting[Partition::Default as usize] + waiting[Partition::Campaign as usize] <= max_waiting / 2;
        if !is_low || known_count as u64 >= outbox.backlog.borrow().get_queued_count(self.flow.id) {
            return;
        }
        // Those in memory that are not marked are found again, so the query reaches past them.
        let query = outbox.get_store().list_ready(self.flow.id, outbox.clock.now(), known_count + max_waiting);
        for row in outbox.store.monitor_read(query).await.unwrap_or_default() {
            let waiting = &mut waiting[row.partition as usize];
            if *waiting < max_waiting && self.is_loadable(&row) {
                *waiting += 1;
                self.start_delivery(row);
            }
        }
    }

    fn is_loadable(&self, row: &ReadyRow) -> bool {
        self.loaded.len() + self.breaker.iter_unconfirmed().count() < MAX_LOADED_COUNT
            && !self.loaded.contains(&row.id)
            && self.breaker.iter_unconfirmed().all(|unconfirmed| unconfirmed.token.id != row.id)
    }

    /// The newest request that has not failed and is first for its recipient.
    async fn find_probe(&self) -> Option<ReadyRow> {
        let outbox = &self.context.outbox;
        let query = outbox.get_store().list_probes(self.flow.id, outbox.clock.now(), self.loaded.len() + 1);
        outbox.store.monitor_read(query).await.ok()?.into_iter().find(|row| self.is_loadable(row))
    }

    /// Starts a probe once the other deliveries have ended, if one is due.
    async fn start_probe(&mut self) {
        if !self.tasks.is_empty() || !self.breaker.try_start_probe(Instant::now(), self.get_window()) {
            return;
        }
        if self.flow.listed
            && self.breaker.get_error().is_some_and(FlowError::is_unauthorized)
            && !self.has_accepted_key()
        {
            check_sibling_keys(&self.context.outbox, &self.flow).await;
        }
        let (outbox, mut probe) = (&self.context.outbox, self.find_probe().await);
        if probe.is_none() && self.breaker.get_error().is_some() {
            // Every request has failed, so any may show that the fault is gone.
            let query = outbox.get_store().list_ready(self.flow.id, outbox.clock.now(), MAX_WAITING_PER_PARTITION);
            probe = fastrand::choice(outbox.store.monitor_read(query).await.unwrap_or_default());
        }
        self.probe = probe.map(|row| row.id);
        probe.into_iter().for_each(|row| self.start_delivery(row));
    }

    fn start_delivery(&mut self, row: ReadyRow) {
        self.loaded.insert(row.id);
        self.signals.waiting.borrow_mut().insert(row.id, row.partition);
        let queued_count = self.context.outbox.backlog.borrow().get_queued_count(self.flow.id) as usize;
        // The counts are not per partition, and replies must not be classified with a concurrent burst.
        let remaining_count =
            if row.partition == Partition::Chat { 0 } else { queued_count.saturating_sub(self.loaded.len()) };
        let (context, signals, cancellation) = (self.context.clone(), self.signals.clone(), self.cancellation.clone());
        let delivery = DeliveryTask { context, signals, row, remaining_count, cancellation };
        self.tasks.spawn_local(async move { (row.id, delivery.run().await) });
    }

    fn on_delivery_ended(&mut self, id: Uuid, result: DeliveryResult) {
        self.loaded.remove(&id);
        self.signals.waiting.borrow_mut().remove(&id);
        let is_probe = self.probe.take_if(|probe| *probe == id).is_some();
        match result {
            DeliveryResult::Sent(started) => self.on_success(started, is_probe),
            DeliveryResult::Rejected(rejection) => {
                let was_closed = *self.breaker.state() == RejectionBreakerState::Closed;
                self.breaker.on_rejection(*rejection, is_probe, self.get_window());
                if was_closed && *self.breaker.state() != RejectionBreakerState::Closed {
                    self.cancel_deliveries();
                }
            }
            // Such a probe has only had its API key replaced.
            DeliveryResult::Inconclusive
                if is_probe
                    && self.breaker.get_error().is_some_and(FlowError::is_unauthorized)
                    && self.has_accepted_key() =>
            {
                self.breaker.skip_backoff(Instant::now());
            }
            DeliveryResult::Inconclusive => {}
        }
    }

    fn on_success(&mut self, started: Instant, is_probe: bool) {
        let confirmed = self.breaker.on_success(started, is_probe);
        self.finalize_rejections(confirmed);
    }

    fn finalize_rejections(&mut self, requests: Vec<UnconfirmedRequest>) {
        for UnconfirmedRequest { token, flow, update, status } in requests {
            self.loaded.insert(token.id);
            let outbox = self.context.outbox.clone();
            self.tasks.spawn_local(outbox.clone().unrecorded.track_future(async move {
                outbox.update_row(token, &flow, update, Some(status)).await;
                (token.id, DeliveryResult::Inconclusive)
            }));
        }
    }

    /// Logs and stores the breaker's state if it has changed, for the status of every process.
    fn publish_breaker_state(&mut self) {
        let (outbox, error) = (&self.context.outbox, self.breaker.get_error().cloned());
        outbox.backlog.borrow_mut().set_flow_error(self.flow.id, error.clone());
        if error == self.flow.error {
            return;
        }
        outbox.get_store().set_flow_error(self.flow.id, error.as_ref());
        let StoredFlow { account, caller, template, .. } = &self.flow;
        let (account, caller, template) = (&**account, &**caller, Some(&**template).filter(|name| !name.is_empty()));
        let count = outbox.backlog.borrow().get_queued_count(self.flow.id);
        match &error {
            Some(FlowError { status, code }) => tracing::warn!(
                account,
                caller,
                template,
                status,
                code,
                count,
                "Waspy rejects every stored request of a flow with {status} {code}; they stay queued, and one is tried at least once a window"
            ),
            // A warning, so that a filter which keeps warnings does not show the fault without its end.
            None => {
                tracing::warn!(account, caller, template, count, "Waspy accepts the stored requests of a flow again")
            }
        }
        self.flow.error = error;
    }
}
