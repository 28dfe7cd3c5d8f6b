//! Attempts whose response was lost, and the interval in which a retry could deliver the message again.
//!
//! Waspy locks an idempotency key while its handler runs, but only for a limited time. If no retry has had a response
//! by the end of that time, the handler may still be running, and a retry after it could start a second one.

use std::ops::Range;

use super::settings::Settings;
use super::time::Time;
use crate::waspy::RetrySafety;

/// The attempts of one message that Waspy may still be processing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LostAttempts {
    pub first_start: Time,
    pub last_start: Time,
    /// A retry has found the key locked, or a connection, the proxy's or a gateway's, has closed while
    /// the handler may have been running.
    pub is_key_locked: bool,
}

impl LostAttempts {
    /// Adds an attempt that started at `started` to `earlier`.
    pub(super) fn add(earlier: Option<Self>, started: Time, settings: &Settings) -> Self {
        match earlier.filter(|earlier| started < earlier.get_timeout_end(settings)) {
            Some(earlier) => Self { last_start: started, ..earlier },
            None => Self { first_start: started, last_start: started, is_key_locked: false },
        }
    }

    /// When no attempt may start: from just before the lock lapses until the last lost attempt would have timed out.
    pub fn get_unsafe_interval(self, settings: &Settings) -> Option<Range<Time>> {
        let start = self.first_start + settings.get_usable_lock_duration();
        self.is_key_locked.then(|| start..self.get_timeout_end(settings))
    }

    fn get_timeout_end(self, settings: &Settings) -> Time {
        self.last_start + settings.get_attempt_timeout(RetrySafety::IdempotentWithKey)
    }
}
