//! The store of a running proxy, and whether it works.

use std::cell::{Cell, OnceCell};
use std::pin::pin;
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout};

use super::open::EncryptedStore;
use super::store::StoreError;

/// A store whose call takes longer counts as failing, so that no further clients wait for it.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(2);
/// The delay before a write that must not be lost is tried again.
pub const WRITE_RETRY_DELAY: Duration = Duration::from_millis(500);
/// A lookup before scheduling times out when the store has completed no read for this long.
const LOOKUP_TIMEOUT: Duration = Duration::from_millis(750);
/// A store that has been failing for this long is down: messages no longer wait behind its stored ones.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StoreHealth {
    /// Nothing has needed the store yet, so it has no file, thread or timer.
    Unused,
    Opening,
    Healthy,
    /// As on a full or stalled disk. Duplicates are still recognised.
    Unwritable(StoreError),
    Unreadable(StoreError),
}

pub struct MonitoredStore {
    store: OnceCell<EncryptedStore>,
    health: watch::Sender<StoreHealth>,
    last_read: Cell<Instant>,
    failing_since: Cell<Option<Instant>>,
    /// Triggers an immediate poll by the maintenance task.
    pub poll_requested: Notify,
}

impl MonitoredStore {
    pub fn new() -> Self {
        let health = watch::Sender::new(StoreHealth::Unused);
        Self {
            store: OnceCell::new(),
            health,
            last_read: Instant::now().into(),
            failing_since: Cell::new(None),
            poll_requested: Notify::new(),
        }
    }

    /// `None` until it has been opened.
    pub fn get(&self) -> Option<&EncryptedStore> {
        self.store.get()
    }

    /// For code that runs only after something was read from the store, or prepared for it.
    pub fn get_opened(&self) -> &EncryptedStore {
        self.store.get().unwrap_or_else(|| unreachable!("only an open store has requests"))
    }

    pub fn set_opened(&self, store: EncryptedStore) {
        self.store.get_or_init(|| store);
    }

    pub fn get_health(&self) -> StoreHealth {
        self.health.borrow().clone()
    }

    pub fn get_error(&self) -> Option<StoreError> {
        match self.get_health() {
            StoreHealth::Unwritable(error) | StoreHealth::Unreadable(error) => Some(error),
            StoreHealth::Unused | StoreHealth::Opening | StoreHealth::Healthy => None,
        }
    }

    pub fn is_failing(&self) -> bool {
        matches!(*self.health.borrow(), StoreHealth::Unwritable(_) | StoreHealth::Unreadable(_))
    }

    /// Whether it has been failing for `RECOVERY_TIMEOUT`.
    pub fn is_down(&self) -> bool {
        self.failing_since.get().is_some_and(|time| time.elapsed() >= RECOVERY_TIMEOUT)
    }

    pub fn is_readable(&self) -> bool {
        self.store.get().is_some() && !matches!(*self.health.borrow(), StoreHealth::Unreadable(_))
    }

    pub fn set_health(&self, health: StoreHealth) {
        let before = self.get_error();
        self.health.send_replace(health);
        self.failing_since.update(|since| self.is_failing().then(|| since.unwrap_or_else(Instant::now)));
        // A wrong key may be detected only after the server has recovered, so that error is logged too.
        let is_unusable = |error: &StoreError| matches!(error, StoreError::Unusable(_));
        match (before, self.get_error()) {
            (Some(_), None) => tracing::info!("the outbox's store works again"),
            (before, Some(error))
                if before.as_ref().is_none_or(|before| is_unusable(&error) && !is_unusable(before)) =>
            {
                tracing::error!(cause = %error, "the outbox's store is failing, so requests wait in memory and get no receipt");
                self.poll_requested.notify_one();
            }
            _ => {}
        }
    }

    /// Waits until the first attempt to open the store has ended.
    pub async fn wait_until_opened(&self) {
        _ = self.health.subscribe().wait_for(|health| *health != StoreHealth::Opening).await;
    }

    /// Awaits a write, and records it if that fails or stalls.
    pub async fn monitor_write<T>(&self, write: impl Future<Output = Result<T, StoreError>>) -> Result<T, StoreError> {
        let on_error =
            |error| if self.is_readable() { StoreHealth::Unwritable(error) } else { StoreHealth::Unreadable(error) };
        self.monitor(write, on_error).await
    }

    /// Awaits a read, and records it if that fails or stalls.
    pub async fn monitor_read<T>(&self, read: impl Future<Output = Result<T, StoreError>>) -> Result<T, StoreError> {
        let value = self.monitor(read, StoreHealth::Unreadable).await?;
        self.last_read.set(Instant::now());
        if let StoreHealth::Unreadable(error) = self.get_health() {
            self.set_health(StoreHealth::Unwritable(error));
        }
        Ok(value)
    }

    /// Awaits a read that delays a request. It times out only if no other read completes, so queueing in a burst is
    /// allowed.
    pub async fn run_lookup<T>(&self, read: impl Future<Output = Result<T, StoreError>>) -> Option<T> {
        let mut read = pin!(self.monitor_read(read));
        loop {
            match timeout(LOOKUP_TIMEOUT, &mut read).await {
                Ok(result) => return result.ok(),
                Err(_) if self.last_read.get().elapsed() < LOOKUP_TIMEOUT => {}
                Err(_) => break,
            }
        }
        self.set_health(StoreHealth::Unreadable(create_stall_error(LOOKUP_TIMEOUT)));
        None
    }

    async fn monitor<T>(
        &self,
        call: impl Future<Output = Result<T, StoreError>>,
        on_error: impl Fn(StoreError) -> StoreHealth,
    ) -> Result<T, StoreError> {
        let mut call = pin!(call);
        let result = match timeout(STALL_TIMEOUT, &mut call).await {
            Ok(result) => result,
            Err(_) => {
                self.set_health(on_error(create_stall_error(STALL_TIMEOUT)));
                call.await
            }
        };
        result.inspect_err(|error| self.set_health(on_error(error.clone())))
    }
}

/// Awaits a call that a client waits for, for at most `STALL_TIMEOUT`.
pub async fn with_stall_timeout<T>(call: impl Future<Output = Result<T, StoreError>>) -> Result<T, StoreError> {
    timeout(STALL_TIMEOUT, call).await.unwrap_or_else(|_| Err(create_stall_error(STALL_TIMEOUT)))
}

fn create_stall_error(timeout: Duration) -> StoreError {
    StoreError::Uncertain(format!("the outbox's store timed out after {}", humantime::format_duration(timeout)))
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use tokio::time::sleep;

    use super::*;

    fn create_error() -> StoreError {
        StoreError::Failed("disk full".into())
    }

    #[tokio::test(start_paused = true)]
    async fn lookup_times_out_only_if_no_other_read_completes() {
        for (other_read_count, expected) in [(3, Some(7)), (0, None)] {
            let store = MonitoredStore::new();
            let slow_read = async {
                sleep(Duration::from_millis(1900)).await;
                Ok(7)
            };
            let run_other_reads = async {
                for _ in 0..other_read_count {
                    sleep(Duration::from_millis(600)).await;
                    store.monitor_read(ready(Ok(()))).await.unwrap();
                }
            };
            assert_eq!(tokio::join!(store.run_lookup(slow_read), run_other_reads).0, expected);
            assert_eq!(store.is_failing(), expected.is_none());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn successful_read_does_not_show_that_store_is_writable() {
        let store = MonitoredStore::new();
        store.monitor_read::<()>(ready(Err(create_error()))).await.unwrap_err();
        assert_eq!(store.get_health(), StoreHealth::Unreadable(create_error()));
        store.monitor_read(ready(Ok(()))).await.unwrap();
        assert_eq!(store.get_health(), StoreHealth::Unwritable(create_error()));
    }

    #[tokio::test(start_paused = true)]
    async fn store_is_down_five_seconds_after_its_first_failure_until_it_recovers() {
        let (store, mut states) = (MonitoredStore::new(), Vec::new());
        for delay_ms in [4999, 1] {
            store.set_health(StoreHealth::Unwritable(create_error()));
            sleep(Duration::from_millis(delay_ms)).await;
            states.push(store.is_down());
        }
        assert_eq!(states, [false, true]);
        store.set_health(StoreHealth::Healthy);
        assert_eq!((store.is_down(), store.get_error()), (false, None));
    }

    #[tokio::test(start_paused = true)]
    async fn stalled_call_is_uncertain() {
        let expected = StoreError::Uncertain("the outbox's store timed out after 2s".into());
        assert_eq!(with_stall_timeout::<()>(pending()).await, Err(expected));
    }
}
