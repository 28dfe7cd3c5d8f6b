//! The wall clock, which stored timestamps use, since a monotonic clock does not survive a restart.

use std::cell::Cell;
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::store::Millis;

/// The current time. It jumps when the machine's clock is set.
pub fn now() -> Millis {
    millis(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}

/// `duration` in milliseconds, clamped so that adding it to a time cannot overflow.
pub(crate) fn millis(duration: Duration) -> Millis {
    duration.as_millis().min(1 << 50) as Millis
}

/// Formats `time` like `2027-01-04T15:30:00Z`.
pub(crate) fn format_rfc3339(time: Millis) -> String {
    humantime::format_rfc3339_seconds(to_system_time(time)).to_string()
}

/// Formats `time` like `2027-01-04T15:30:00.250Z`.
pub(crate) fn format_rfc3339_millis(time: Millis) -> String {
    humantime::format_rfc3339_millis(to_system_time(time)).to_string()
}

/// Clamped to the years that RFC 3339 can express.
fn to_system_time(time: Millis) -> SystemTime {
    const END_OF_9999: Millis = 253_402_300_799_000;
    SystemTime::UNIX_EPOCH + Duration::from_millis(time.clamp(0, END_OF_9999) as u64)
}

/// The outbox's source of time.
pub struct Clock {
    read_wall_clock: Box<dyn Fn() -> Millis>,
    /// An instant, and the forward time then.
    forward_base: Cell<(Instant, Millis)>,
}

impl Clock {
    pub fn new(read_wall_clock: impl Fn() -> Millis + 'static) -> Self {
        Self {
            forward_base: Cell::new((Instant::now(), read_wall_clock())),
            read_wall_clock: Box::new(read_wall_clock),
        }
    }

    pub fn now(&self) -> Millis {
        (self.read_wall_clock)()
    }

    /// A time that may overstate how much has passed, but never understates it. It follows the wall clock forward, as
    /// after a suspend, and advances monotonically when the wall clock is set back.
    pub fn get_forward_time(&self) -> Millis {
        let ((base_instant, base_time), wall) = (self.forward_base.get(), self.now());
        let monotonic = base_time + millis(base_instant.elapsed());
        if wall > monotonic {
            self.forward_base.set((Instant::now(), wall));
        }
        wall.max(monotonic)
    }

    /// The wall time of an instant on the runtime's clock.
    pub fn to_wall_time(&self, instant: Instant) -> Millis {
        let now = Instant::now();
        self.now() + millis(instant - now) - millis(now - instant)
    }

    /// How long ago `time` was, or zero if it is in the future.
    pub fn get_age(&self, time: Millis) -> Duration {
        to_duration(self.now() - time)
    }
}

/// Zero for a negative `duration`.
pub(crate) fn to_duration(duration: Millis) -> Duration {
    Duration::from_millis(duration.try_into().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Millis = 3_600_000;

    /// A clock that was last read a second ago, when it was `offset` ahead of the current wall time.
    fn create_clock_with_offset(offset: Millis) -> Clock {
        Clock { forward_base: Cell::new((Instant::now() - Duration::from_secs(1), now() + offset)), ..Clock::new(now) }
    }

    #[test]
    fn forward_time_advances_when_wall_clock_is_set_back() {
        let (before, clock) = (now(), create_clock_with_offset(HOUR));
        assert!((before + HOUR + 1000..before + 2 * HOUR).contains(&clock.get_forward_time()));
    }

    #[test]
    fn forward_time_follows_wall_clock_jump_forward() {
        let (before, clock) = (now(), create_clock_with_offset(-HOUR));
        assert!(clock.get_forward_time() >= before && clock.forward_base.get().1 >= before);
    }
}
