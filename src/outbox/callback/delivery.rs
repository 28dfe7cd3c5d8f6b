//! The task that delivers one receiver's due callbacks. It loads a batch at a time, and ends when none is due.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::backoff::{ReceiverBackoff, get_retry_delay};
use super::client::CallbackClient;
use crate::config::CallbackUrl;
use crate::outbox::clock::millis;
use crate::outbox::context::OutboxContext;
use crate::outbox::leader::LeaderElector;
use crate::outbox::original::StoredRow;
use crate::outbox::store::{Millis, PendingCallback, ReceiverRow, StoreError};

const MAX_IN_FLIGHT_COUNT: usize = 8;
/// Of each priority. The results of a batch are recorded in one transaction, so a crash repeats at most one batch.
const MAX_BATCH_SIZE: usize = 16;
/// How soon a new callback is noticed while another waits for its response.
const REFETCH_INTERVAL: Duration = Duration::from_millis(500);

/// What this process knows about a receiver. It outlives each `DeliveryTask`.
pub struct Receiver {
    /// As first polled. Only its id and its caller are used.
    row: ReceiverRow,
    backoff: Cell<ReceiverBackoff>,
    last_start: Cell<Instant>,
    /// The cause of the last attempt's failure. `None` after a success.
    pub last_error: RefCell<Option<String>>,
}

impl Receiver {
    pub fn new(row: ReceiverRow) -> Self {
        Self { row, backoff: Cell::default(), last_start: Instant::now().into(), last_error: RefCell::default() }
    }

    fn record_result(&self, callback: PendingCallback, result: Result<(), String>) {
        let (before, mut backoff) = (self.backoff.get(), ReceiverBackoff::default());
        let (id, state, caller) = (callback.request.to_string(), callback.state.name(), self.row.get_caller_name());
        match &result {
            Ok(()) => tracing::debug!(id, state, caller, "callback delivered"),
            Err(cause) => {
                tracing::debug!(id, state, caller, cause, "callback failed");
                backoff = before;
                backoff.on_failure(callback);
            }
        }
        self.backoff.set(backoff);
        match (self.last_error.replace(result.clone().err()), result) {
            (None, Err(cause)) => tracing::warn!(id, caller, cause, "a callback failed, and will be retried"),
            (_, Ok(())) if before.is_probing() => tracing::info!(caller, "the callback receiver works again"),
            _ => {}
        }
    }
}

pub struct DeliveryTask {
    context: Rc<OutboxContext>,
    elector: Rc<LeaderElector>,
    receiver: Rc<Receiver>,
    client: Option<CallbackClient>,
    queue: VecDeque<PendingCallback>,
    in_flight: Vec<PendingCallback>,
    attempts: JoinSet<(PendingCallback, Result<(), String>)>,
    /// The results that are not yet in the store, each with the time of its retry if it needs one.
    unrecorded: Vec<(PendingCallback, Option<Millis>)>,
}

impl DeliveryTask {
    pub fn new(context: Rc<OutboxContext>, elector: Rc<LeaderElector>, receiver: Rc<Receiver>) -> Self {
        let (client, queue, in_flight, attempts, unrecorded) = Default::default();
        Self { context, elector, receiver, client, queue, in_flight, attempts, unrecorded }
    }

    /// After an error of the store, the callbacks whose results were not recorded are delivered again.
    pub async fn run(mut self) -> Result<(), StoreError> {
        let mut is_idle = false;
        loop {
            if self.queue.is_empty() {
                self.record_results().await?;
            }
            let next_start = match is_idle {
                true if self.in_flight.is_empty() => return Ok(()),
                true => Instant::now() + REFETCH_INTERVAL,
                false => self.receiver.last_start.get() + self.receiver.backoff.get().get_interval(),
            };
            is_idle = tokio::select! {
                biased;
                Some(Ok((callback, result))) = self.attempts.join_next() => {
                    self.complete_attempt(callback, result);
                    false
                }
                () = sleep_until(next_start), if self.in_flight.len() < MAX_IN_FLIGHT_COUNT => !self.process_next().await?,
                else => return Ok(()),
            };
        }
    }

    /// Starts an attempt for the next callback, or discards that callback. Returns whether there was one.
    async fn process_next(&mut self) -> Result<bool, StoreError> {
        let registry = self.context.get_registry();
        let Some(url) =
            registry.config.find_callback_url(&self.receiver.row.caller).filter(|_| self.elector.may_send())
        else {
            self.queue.clear();
            return Ok(false);
        };
        if self.queue.is_empty() {
            self.load_batch().await?;
        }
        let Some(callback) = self.queue.pop_front() else { return Ok(false) };
        match StoredRow::read(&self.context, callback.request).await? {
            Some(stored) if stored.row.state == callback.state => {
                let client = self.get_client(url, &registry.config.outbox.callback_secret);
                let (data, now) = (stored.build_lookup_object(), self.context.clock.now());
                self.receiver.last_start.set(Instant::now());
                self.in_flight.push(callback);
                self.attempts.spawn_local(async move { (callback, client.post_callback(callback, data, now).await) });
            }
            // A later final state has a callback of its own.
            _ => {
                let (id, state) = (callback.request.to_string(), callback.state.name());
                tracing::debug!(id, state, "callback discarded: its request has changed state or was purged");
                self.unrecorded.push((callback, None));
            }
        }
        Ok(true)
    }

    /// While probing, it loads one callback of each priority, so that the priorities alternate and each probe is recent.
    async fn load_batch(&mut self) -> Result<(), StoreError> {
        let batch_size = if self.receiver.backoff.get().is_probing() { 1 } else { MAX_BATCH_SIZE };
        let (now, limit) = (self.context.clock.now(), batch_size + self.in_flight.len());
        for due in self.context.get_store().list_due_callbacks(self.receiver.row.id, now, limit).await? {
            self.queue.extend(due.into_iter().filter(|callback| !self.in_flight.contains(callback)).take(batch_size));
        }
        Ok(())
    }

    /// A reload may have changed the URL.
    fn get_client(&mut self, url: &CallbackUrl, secret: &[u8]) -> CallbackClient {
        self.client.take_if(|client| client.url != *url);
        self.client.get_or_insert_with(|| CallbackClient::new(url.clone(), secret)).clone()
    }

    fn complete_attempt(&mut self, callback: PendingCallback, result: Result<(), String>) {
        let (clock, was_probing) = (&self.context.clock, self.receiver.backoff.get().is_probing());
        let retry_time =
            result.is_err().then(|| clock.now() + millis(get_retry_delay(clock.get_age(callback.created))));
        self.in_flight.retain(|other| *other != callback);
        self.unrecorded.push((callback, retry_time));
        self.receiver.record_result(callback, result);
        if !was_probing && self.receiver.backoff.get().is_probing() {
            self.queue.clear();
        }
    }

    async fn record_results(&mut self) -> Result<(), StoreError> {
        if self.unrecorded.is_empty() {
            return Ok(());
        }
        let write =
            self.context.get_store().update_callbacks(self.receiver.row.id, std::mem::take(&mut self.unrecorded));
        self.context.store.monitor_write(write).await
    }
}
