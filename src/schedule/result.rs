//! The result of an attempt, and what it proves about delivery.

use crate::waspy::UpstreamResponse;

/// Waspy's response, whatever its status, or why there was none.
pub type AttemptResult = Result<UpstreamResponse, AttemptError>;

/// Why an attempt got no response.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AttemptError {
    /// Nothing was written. The value describes the cause.
    ConnectFailed(String),
    /// The attempt was cancelled before anything was written.
    Cancelled,
    ConnectionClosed,
    TimedOut,
    ResponseTooLarge,
}

/// Whether the attempt failed, and a later one may succeed.
pub(super) fn is_transient(result: &AttemptResult) -> bool {
    match result {
        Ok(response) => response.is_transient(),
        Err(error) => !matches!(error, AttemptError::ResponseTooLarge | AttemptError::Cancelled),
    }
}

/// Whether the attempt failed, and yet Waspy may have acted on the request.
pub fn may_be_delivered(result: &AttemptResult) -> bool {
    match result {
        Ok(response) => response.may_be_delivered(),
        Err(error) => !matches!(error, AttemptError::ConnectFailed(_) | AttemptError::Cancelled),
    }
}

/// Whether the attempt ended because a connection to Waspy's handler did: the proxy's own, or a gateway's.
pub fn may_leave_handler_running(result: &AttemptResult) -> bool {
    match result {
        Ok(response) => matches!(response.status.as_u16(), 502 | 504 | 520 | 524) && !response.replayed,
        Err(error) => *error == AttemptError::ConnectionClosed,
    }
}
