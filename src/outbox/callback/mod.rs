//! Tells an app, by a POST to its `callback_url`, of each stored request that reaches a final state.
//!
//! The store lists the receivers, and a trigger records a callback for one in the transaction that ends a request. Each
//! poll of the store reads their counts. The leader then runs a `delivery` task for each receiver that has callbacks.

mod backoff;
mod client;
mod delivery;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;
use tokio::task::spawn_local;
use tokio_util::task::AbortOnDropHandle;

use self::delivery::{DeliveryTask, Receiver};
use super::context::OutboxContext;
use super::leader::LeaderElector;
use super::store::{Millis, ReceiverRow, StoreError};

/// One receiver's undelivered callbacks, as of the last poll.
#[derive(Clone, Debug)]
pub struct CallbackSnapshot {
    /// `None` for `outbox.callback_url`.
    pub caller: Option<String>,
    pub pending_count: u64,
    pub oldest_age: Duration,
    /// The cause of the last attempt's failure. Only the leader knows it.
    pub last_error: Option<String>,
}

pub struct CallbackSender {
    context: Rc<OutboxContext>,
    elector: Rc<LeaderElector>,
    /// As of the last poll.
    rows: RefCell<Vec<ReceiverRow>>,
    /// The callers with a URL, when this process last applied its settings to the store.
    registered_callers: RefCell<Option<BTreeSet<String>>>,
    /// By id, each receiver that has had pending callbacks.
    receivers: RefCell<HashMap<i64, Rc<Receiver>>>,
    tasks: RefCell<HashMap<i64, AbortOnDropHandle<Result<(), StoreError>>>>,
}

impl CallbackSender {
    pub fn new(context: Rc<OutboxContext>, elector: Rc<LeaderElector>) -> Self {
        let (rows, registered_callers, receivers, tasks) = Default::default();
        Self { context, elector, rows, registered_callers, receivers, tasks }
    }

    /// Takes the result of a poll, and has the store record callbacks for the receivers in the settings. It deactivates
    /// the others only after a start or a reload, so that replicas with different settings do not alternate.
    pub async fn register_receivers(&self, rows: Vec<ReceiverRow>) -> Result<(), StoreError> {
        let registry = self.context.get_registry();
        let configured: BTreeSet<_> = registry.config.iter_callback_urls().map(|(name, _)| name.to_owned()).collect();
        let active: BTreeSet<_> = rows.iter().filter(|row| row.is_active).map(|row| row.caller.clone()).collect();
        self.rows.replace(rows);
        let mut changes: Vec<_> = configured.difference(&active).map(|caller| (&**caller, true)).collect();
        if self.registered_callers.borrow().as_ref() != Some(&configured) {
            changes.extend(active.difference(&configured).map(|caller| (&**caller, false)));
        }
        if !changes.is_empty() {
            self.context.store.monitor_write(self.context.get_store().set_receivers_active(&changes)).await?;
            tracing::debug!(?changes, "callback receivers activated or deactivated");
        }
        self.registered_callers.replace(Some(configured));
        Ok(())
    }

    /// Deletes a batch of the callbacks that were recorded before `kept_since`, and returns whether there were any.
    pub async fn purge_outdated(&self, kept_since: Millis) -> Result<bool, StoreError> {
        let is_outdated = |row: &&ReceiverRow| row.oldest.is_some_and(|oldest| oldest < kept_since);
        let Some(row) = self.rows.borrow().iter().find(is_outdated).cloned() else { return Ok(false) };
        let count =
            self.context.store.monitor_write(self.context.get_store().purge_callbacks(row.id, kept_since)).await?;
        let caller = row.get_caller_name();
        tracing::warn!(count, caller, "callbacks were not delivered within outbox.keep, and were discarded");
        Ok(true)
    }

    /// Whether this process has callbacks to deliver, and so needs the lease.
    pub fn has_work(&self) -> bool {
        self.list_configured_rows().iter().any(|row| row.pending_count > 0)
    }

    /// On the leader, starts a task for each receiver that has pending callbacks and no task.
    pub fn start_deliveries(&self) {
        let (mut receivers, mut tasks) = (self.receivers.borrow_mut(), self.tasks.borrow_mut());
        tasks.retain(|_, task| !task.is_finished());
        for row in self.list_configured_rows().iter().filter(|row| row.pending_count > 0 && self.elector.may_send()) {
            let receiver = receivers.entry(row.id).or_insert_with(|| Receiver::new(row.clone()).into());
            tasks.entry(row.id).or_insert_with(|| {
                let task = DeliveryTask::new(self.context.clone(), self.elector.clone(), receiver.clone());
                AbortOnDropHandle::new(spawn_local(task.run()))
            });
        }
    }

    pub fn list_snapshots(&self) -> Vec<CallbackSnapshot> {
        let receivers = self.receivers.borrow();
        let build_snapshot = |row: &ReceiverRow| CallbackSnapshot {
            caller: row.get_caller_name().map(String::from),
            pending_count: row.pending_count,
            oldest_age: row.oldest.map_or_default(|oldest| self.context.clock.get_age(oldest)),
            last_error: receivers.get(&row.id).and_then(|receiver| receiver.last_error.borrow().clone()),
        };
        self.list_configured_rows().iter().map(build_snapshot).collect()
    }

    /// The receivers for which the settings have a URL. What a deactivated one has left goes to `outbox.callback_url`.
    fn list_configured_rows(&self) -> Vec<ReceiverRow> {
        let config = &self.context.get_registry().config;
        let is_configured = |row: &&ReceiverRow| {
            (row.is_active || row.pending_count > 0) && config.find_callback_url(&row.caller).is_some()
        };
        self.rows.borrow().iter().filter(is_configured).cloned().collect()
    }
}
