//! The outbox's one permanent task. It opens the store, and then polls it: for the counts, the lease, what commands and
//! other processes have changed, and expired rows.

use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout};

use super::backlog::MAX_QUEUED_FLOW_COUNT;
use super::callback::CallbackSender;
use super::clock::millis;
use super::context::OutboxContext;
use super::expiry::{apply_window_changes, convert_expiries};
use super::health::StoreHealth;
use super::leader::{LeaderElector, Role};
use super::open::EncryptedStore;
use super::sender::Sender;
use super::store::{FlowCounts, Millis, Overview, RequestState, StoreError};
use super::writer::Writer;
use crate::config::Config;

/// It is how soon a command or a dead leader is noticed.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Opens the store, and creates it if it does not exist.
pub type StoreOpener =
    Box<dyn for<'a> Fn(&'a Config) -> Pin<Box<dyn Future<Output = Result<EncryptedStore, StoreError>> + 'a>>>;

pub struct Maintenance {
    pub context: Rc<OutboxContext>,
    pub opener: StoreOpener,
    pub writer: Rc<Writer>,
    pub elector: Rc<LeaderElector>,
    pub sender: Rc<Sender>,
    pub callbacks: CallbackSender,
}

impl Maintenance {
    pub async fn run(self: Rc<Self>) {
        let store = &self.context.store;
        loop {
            match (self.opener)(&self.context.get_registry().config).await {
                Ok(opened) => break store.set_opened(opened),
                Err(error) => store.set_health(StoreHealth::Unreadable(error)),
            }
            sleep(POLL_INTERVAL).await;
        }
        loop {
            let started = Instant::now();
            // Purging a large backlog leaves the store to others for half of the time.
            let has_more_work = self.poll().await == Ok(true);
            let delay = if has_more_work {
                started.elapsed()
            } else {
                POLL_INTERVAL.saturating_sub(started.elapsed()).max(POLL_INTERVAL / 2)
            };
            _ = timeout(delay, store.poll_requested.notified()).await;
        }
    }

    /// Returns whether more is due at once.
    async fn poll(&self) -> Result<bool, StoreError> {
        let OutboxContext { store: monitor, backlog, clock, .. } = &*self.context;
        let (store, registry, now) = (self.context.get_store(), self.context.get_registry(), clock.now());
        // Read on every poll, so that it sees each jump of the wall clock.
        clock.get_forward_time();
        let kept_since = now - millis(registry.config.outbox.keep);
        let (started, insert_count) =
            (Instant::now(), self.writer.filter.as_ref().map(|filter| filter.get_ended_insert_count()));
        backlog.borrow_mut().on_poll_started();
        let mut overview =
            monitor.monitor_read(store.get_overview(now, kept_since, 2 * MAX_QUEUED_FLOW_COUNT as u32)).await?;
        let Overview { is_leased_elsewhere, has_expired, has_outdated, has_unindexed, has_stale_expiries, .. } =
            overview;
        if self.writer.filter.as_ref().zip(insert_count).is_some_and(|(filter, count)| filter.on_poll(&overview, count))
        {
            self.rebuild_filter();
        }
        let receivers = std::mem::take(&mut overview.receivers);
        backlog.borrow_mut().on_poll_completed(started, overview, &registry.config);
        // Before the first request is stored. A failure is in the store's health, and must not prevent the purge.
        _ = self.callbacks.register_receivers(receivers).await;
        if monitor.get_health() == StoreHealth::Opening {
            monitor.set_health(StoreHealth::Healthy);
        }

        // Before the test of the store, since deleting may be what a full one needs.
        if has_outdated {
            monitor.monitor_write(store.purge_outdated(now, kept_since)).await?;
        }
        let has_outdated_callbacks = self.callbacks.purge_outdated(kept_since).await?;
        if monitor.is_failing() {
            monitor.monitor_write(store.test_write()).await?;
            monitor.set_health(StoreHealth::Healthy);
        }
        let is_sendable =
            |stored: &FlowCounts| stored.counts[RequestState::Queued] > 0 && self.context.is_flow_enabled(stored);
        let has_work = backlog.borrow().iter_flows().any(is_sendable);
        monitor
            .monitor_write(
                self.elector
                    .update_role(has_work || !self.sender.is_idle() || self.callbacks.has_work(), is_leased_elsewhere),
            )
            .await?;
        self.sender.wake_changed_flows();
        self.callbacks.start_deliveries();
        if has_expired {
            self.expire_requests(now).await?;
        }
        if has_unindexed && monitor.monitor_write(monitor.get_opened().index_migrated_range()).await?.is_none() {
            tracing::info!("the requests that an earlier release stored are indexed, and can be searched");
        }
        match self.elector.role() {
            Role::Idle | Role::Leader => self.context.rate_meters.publish_rates(&self.context),
            Role::Follower | Role::ShuttingDown => self.context.rate_meters.clear(),
        }
        // The settings of replicas differ during a deployment, and those of the one that sends apply.
        let is_changing_window = match self.elector.role() {
            Role::Follower | Role::ShuttingDown => false,
            Role::Idle | Role::Leader if has_stale_expiries => {
                convert_expiries(&self.context, now).await.map(|()| true)?
            }
            Role::Idle | Role::Leader => apply_window_changes(&self.context, now).await?,
        };
        Ok(has_expired || has_outdated || has_outdated_callbacks || has_unindexed || is_changing_window)
    }

    /// Reads the counts once more, without acting on them.
    pub async fn refresh_counts(&self) {
        let (started, now) = (Instant::now(), self.context.clock.now());
        self.context.backlog.borrow_mut().on_poll_started();
        if let Ok(overview) = self.context.get_store().get_overview(now, 0, MAX_QUEUED_FLOW_COUNT as u32).await {
            self.context.backlog.borrow_mut().on_poll_completed(started, overview, &self.context.get_registry().config);
        }
    }

    fn rebuild_filter(&self) {
        let (context, writer) = (self.context.clone(), self.writer.clone());
        writer.filter.iter().for_each(|filter| filter.clear());
        spawn_local(async move {
            if let Some(filter) = &writer.filter {
                filter.fill(context.get_store()).await;
            }
        });
    }

    async fn expire_requests(&self, now: Millis) -> Result<(), StoreError> {
        let ended = self.context.store.monitor_write(self.context.get_store().expire_requests(now)).await?;
        let mut backlog = self.context.backlog.borrow_mut();
        for &(flow, state) in &ended {
            if let Some(account) = backlog.get_flow(flow).map(|stored| stored.flow.account.clone()) {
                backlog.count_finalized(&account, state);
            }
        }
        if !ended.is_empty() {
            tracing::warn!(count = ended.len(), "stored requests have expired; see `waspy-proxy outbox`");
        }
        Ok(())
    }
}
