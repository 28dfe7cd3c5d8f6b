//! When a receiver gets its next attempt, and when a failed callback is retried. It has no I/O and no clock.

use std::time::Duration;

use crate::outbox::store::PendingCallback;

/// At most 100 attempts a second to one receiver.
const MIN_INTERVAL: Duration = Duration::from_millis(10);
/// After this many consecutive failures, a receiver gets only probes.
const FAILURE_THRESHOLD: u32 = 5;
const MIN_BACKOFF: Duration = Duration::from_secs(1);
const MAX_PROBE_INTERVAL: Duration = Duration::from_secs(10);
const MAX_RETRY_DELAY: Duration = Duration::from_hours(1);

#[derive(Clone, Copy, Default)]
pub struct ReceiverBackoff {
    failure_count: u32,
    last_failed: Option<PendingCallback>,
}

impl ReceiverBackoff {
    /// A callback that fails again, with no other attempt in between, says nothing new about its receiver.
    pub fn on_failure(&mut self, callback: PendingCallback) {
        let is_repeated = self.last_failed.replace(callback) == Some(callback);
        self.failure_count = self.failure_count.saturating_add((!is_repeated).into());
    }

    pub fn is_probing(self) -> bool {
        self.failure_count >= FAILURE_THRESHOLD
    }

    /// The minimum time between the starts of two attempts.
    pub fn get_interval(self) -> Duration {
        let Some(exponent) = self.failure_count.checked_sub(FAILURE_THRESHOLD) else { return MIN_INTERVAL };
        MIN_BACKOFF.saturating_mul(2_u32.saturating_pow(exponent)).min(MAX_PROBE_INTERVAL)
    }
}

/// A tenth of the callback's `age`: an outage delays it by little more than its own length, and one that is always
/// refused is tried ever less often.
pub fn get_retry_delay(age: Duration) -> Duration {
    (age / 10).clamp(MIN_BACKOFF, MAX_RETRY_DELAY)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::outbox::store::RequestState;

    fn list_intervals_ms(failed: impl Iterator<Item = i64>) -> Vec<u128> {
        let mut backoff = ReceiverBackoff::default();
        let record_failure = |created| {
            backoff.on_failure(PendingCallback { created, request: uuid::Uuid::nil(), state: RequestState::Sent });
            backoff.get_interval().as_millis()
        };
        failed.map(record_failure).collect()
    }

    #[test]
    fn interval_doubles_from_the_fifth_failure_up_to_its_maximum() {
        let intervals = list_intervals_ms(0..100);
        assert_eq!(intervals[..9], [10, 10, 10, 10, 1000, 2000, 4000, 8000, 10_000]);
        assert_eq!(intervals[99], 10_000);
    }

    #[test]
    fn one_refused_callback_does_not_slow_its_receiver() {
        assert_eq!(list_intervals_ms(std::iter::repeat_n(7, 100)), [10; 100]);
    }

    #[test]
    fn retry_delay_is_a_tenth_of_the_age_within_bounds() {
        let delays = [0, 60, 3600, 604_800].map(|age| get_retry_delay(Duration::from_secs(age)).as_secs());
        assert_eq!(delays, [1, 6, 360, 3600]);
    }
}
