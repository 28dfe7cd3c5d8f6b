//! The outcome that a client receives.

use std::time::Duration;

use uuid::Uuid;

use crate::schedule::JobError;
use crate::waspy::UpstreamResponse;

#[derive(Debug)]
pub enum Outcome {
    /// Waspy's response, to this request or to its original.
    Response(UpstreamResponse),
    /// The request, or its original, is in the outbox.
    Stored {
        id: Uuid,
        is_duplicate: bool,
    },
    Failed(DispatchError),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DispatchError {
    Job(JobError),
    /// The outbox could not send it before it expires, and would miss that by this much.
    WouldExpire(Duration),
    /// Its commit has begun, and has not been confirmed.
    MayBeStored,
    StoreFailing,
    PausedAndUnstored,
    /// It cannot be stored, and its send window opens after this time. `None` if that never opens.
    OutsideSendWindow(Option<Duration>),
    /// Waspy may have acted on its original, which cannot be repeated.
    OriginalUnknown,
    /// Its original is still queued or in flight.
    OriginalPending,
}
