//! The expiry of a request that waits in memory without a client. It counts only the open time of its send window.

use std::time::Duration;

use super::request::Dispatch;
use super::transfer::get_lifetime;
use crate::outbox::clock::to_duration;
use crate::outbox::store::{KEY_LIFETIME, Millis};
use crate::schedule::{LostAttempts, Time};

/// The deadline of a job that waits for its window. It only has to outlast the wait.
const MAX_WINDOW_WAIT: Duration = Duration::from_hours(366 * 24);

pub struct KeptRequest {
    expires: Time,
    /// Since when its job has been blocked by its send window.
    closed_at: Option<Time>,
    /// If it may have been delivered, the wall time at which its `Idempotency-Key` stops protecting a retry.
    key_expiry: Option<Millis>,
}

impl KeptRequest {
    /// Lets the request's job run until it expires.
    pub fn new(dispatch: &Dispatch) -> Self {
        let expires = dispatch.arrived + get_lifetime(dispatch);
        dispatch.get_job().extend(expires);
        Self { expires, closed_at: None, key_expiry: None }
    }

    pub fn is_awaiting_window(&self) -> bool {
        self.closed_at.is_some()
    }

    /// The request's job must be blocked.
    pub fn on_window_closed(&mut self, dispatch: &Dispatch, lost_attempts: Option<LostAttempts>) {
        let to_wall_time =
            |time| dispatch.context.outbox.get_clock().to_wall_time(dispatch.get_account().to_instant(time));
        self.key_expiry = self.key_expiry.or(lost_attempts.map(|lost| to_wall_time(lost.first_start) + KEY_LIFETIME));
        self.closed_at = Some(dispatch.now());
        dispatch.get_job().extend(dispatch.now() + MAX_WINDOW_WAIT);
    }

    pub fn on_window_opened(&mut self, dispatch: &Dispatch) {
        let (now, wall_time) = (dispatch.now(), dispatch.context.outbox.get_clock().get_forward_time());
        self.expires = self.expires + (now - self.closed_at.take().unwrap_or(now));
        let key_expiry = self.key_expiry.map_or(Time::NEVER, |expiry| now + to_duration(expiry - wall_time));
        dispatch.get_job().extend(self.expires.min(key_expiry));
    }
}
