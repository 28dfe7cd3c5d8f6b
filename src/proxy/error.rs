//! The proxy's own errors, with the status and message of each.

use std::time::Duration;

use bytesize::ByteSize;
use http::StatusCode;
use humantime::format_duration;

use crate::config::Config;
use crate::dispatch::DispatchError;
use crate::outbox::store::StoreError;
use crate::schedule::{AttemptError, JobError};
use crate::upstream::BodyError;

#[derive(Debug)]
pub enum ProxyError {
    InvalidTarget,
    FromBrowser,
    UnknownPriority,
    Body(BodyError),
    Dispatch(DispatchError),
    NotStored,
    /// With the value of `Allow`.
    MethodNotAllowed(&'static str),
    NotCancellable,
    /// With its message.
    InvalidSearch(&'static str),
    StillIndexing,
}

impl From<StoreError> for ProxyError {
    fn from(_: StoreError) -> Self {
        Self::Dispatch(DispatchError::StoreFailing)
    }
}

impl ProxyError {
    /// With `may_be_delivered` it is never a 429, which clients take for proof that nothing was done.
    pub fn get_status(&self, may_be_delivered: bool) -> StatusCode {
        use DispatchError::{Job, OriginalPending, OriginalUnknown, OutsideSendWindow, WouldExpire};
        match self {
            Self::InvalidTarget | Self::UnknownPriority | Self::InvalidSearch(_) | Self::Body(BodyError::Malformed) => {
                StatusCode::BAD_REQUEST
            }
            Self::FromBrowser => StatusCode::FORBIDDEN,
            Self::Body(BodyError::TooLarge) => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Body(BodyError::Stalled) => StatusCode::REQUEST_TIMEOUT,
            Self::Body(BodyError::BudgetExceeded) | Self::Dispatch(WouldExpire(_)) => StatusCode::TOO_MANY_REQUESTS,
            Self::Dispatch(OutsideSendWindow(None)) if !may_be_delivered => StatusCode::BAD_REQUEST,
            Self::Dispatch(Job(JobError::NoToken(_) | JobError::QueueFull(_)) | OutsideSendWindow(_))
                if !may_be_delivered =>
            {
                StatusCode::TOO_MANY_REQUESTS
            }
            Self::Dispatch(
                Job(JobError::Attempt(AttemptError::TimedOut) | JobError::StillInFlight) | OriginalPending,
            ) => StatusCode::GATEWAY_TIMEOUT,
            Self::Dispatch(Job(JobError::Attempt(_)) | OriginalUnknown) => StatusCode::BAD_GATEWAY,
            Self::Dispatch(_) | Self::StillIndexing => StatusCode::SERVICE_UNAVAILABLE,
            Self::NotStored => StatusCode::NOT_FOUND,
            Self::MethodNotAllowed(_) => StatusCode::METHOD_NOT_ALLOWED,
            Self::NotCancellable => StatusCode::CONFLICT,
        }
    }

    pub fn get_retry_after(&self) -> Option<Duration> {
        use DispatchError::{Job, OutsideSendWindow, WouldExpire};
        match self {
            Self::Dispatch(
                Job(JobError::NoToken(wait) | JobError::QueueFull(wait) | JobError::Outage(wait, _))
                | OutsideSendWindow(Some(wait))
                | WouldExpire(wait),
            ) => Some(*wait),
            Self::Dispatch(Job(JobError::ShuttingDown | JobError::StillLocked))
            | Self::StillIndexing
            | Self::Body(BodyError::BudgetExceeded) => Some(Duration::ZERO),
            _ => None,
        }
    }

    pub fn format_message(&self, account: &str, config: &Config) -> String {
        let (max_body, max_bytes) = (ByteSize(config.queue.max_body as u64), ByteSize(config.queue.max_bytes as u64));
        match self {
            Self::InvalidTarget => {
                "The proxy only forwards paths to Waspy. Use it as the base URL, not as HTTPS_PROXY.".into()
            }
            Self::FromBrowser => {
                "Requests from a browser are refused. Remove Origin, Sec-Fetch-Site and a Gecko User-Agent.".into()
            }
            Self::UnknownPriority => "X-Proxy-Priority must be \"live\" or \"bulk\".".into(),
            Self::Body(BodyError::TooLarge) => format!("The body is larger than queue.max_body, {max_body}."),
            Self::Body(BodyError::BudgetExceeded) => {
                format!("The proxy's buffers are full (queue.max_bytes, {max_bytes}). Send it again later.")
            }
            Self::Body(BodyError::Stalled) => {
                format!(
                    "The body stalled for upstream.timeout ({}), or outlasted max_wait.",
                    format_duration(config.upstream.timeout)
                )
            }
            Self::Body(BodyError::Malformed) => "The body is truncated or malformed.".into(),
            Self::Dispatch(error) => format_dispatch_error(error, account, config),
            Self::NotStored => {
                format!(
                    "No request with this id is stored for this API key, or it is past outbox.keep ({}).",
                    format_duration(config.outbox.keep)
                )
            }
            Self::MethodNotAllowed(_) => {
                "A stored request can be looked up with GET, and cancelled by its id with DELETE.".into()
            }
            Self::InvalidSearch(message) => (*message).into(),
            Self::StillIndexing => "The outbox is still indexing the requests that an earlier release stored.".into(),
            Self::NotCancellable => "The request is being sent, may have been sent, or has ended.".into(),
        }
    }
}

fn format_dispatch_error(error: &DispatchError, account: &str, config: &Config) -> String {
    match error {
        DispatchError::Job(error) => format_job_error(error, account, config),
        DispatchError::WouldExpire(lateness) => format!(
            "The outbox's backlog would take {}s longer than its requests may wait before they expire (outbox.expires).",
            lateness.as_secs()
        ),
        DispatchError::MayBeStored => {
            "The outbox's store has not confirmed this request. It may yet be stored and sent.".into()
        }
        DispatchError::StoreFailing => "The outbox's store is failing or full. The proxy's log says why.".into(),
        DispatchError::PausedAndUnstored => "Such requests are paused, and the outbox is full or failing.".into(),
        DispatchError::OutsideSendWindow(Some(wait)) => format!(
            "The template's send_window opens in {}, and this request cannot be stored until then.",
            format_duration(Duration::from_secs(wait.as_secs().max(1)))
        ),
        DispatchError::OutsideSendWindow(None) => {
            "The send_window settings of this batch's templates never overlap. Send a batch for each template.".into()
        }
        DispatchError::OriginalUnknown => {
            "Waspy may have acted on an earlier request that this one repeats, so this one was not sent.".into()
        }
        DispatchError::OriginalPending => {
            "An earlier request that this one repeats is still queued or in flight.".into()
        }
    }
}

fn format_job_error(error: &JobError, account: &str, config: &Config) -> String {
    match error {
        JobError::Attempt(AttemptError::ConnectFailed(cause)) | JobError::Outage(_, Some(cause)) => {
            format!("Could not connect to Waspy: {cause}.")
        }
        JobError::Attempt(AttemptError::ResponseTooLarge) => format!(
            "Waspy's response is larger than queue.max_body, {}, or than the free part of queue.max_bytes.",
            ByteSize(config.queue.max_body as u64)
        ),
        JobError::Attempt(AttemptError::Cancelled) | JobError::Cancelled => "The request was cancelled.".into(),
        JobError::Attempt(AttemptError::ConnectionClosed) => {
            "The connection to Waspy closed before a whole response arrived.".into()
        }
        JobError::Attempt(AttemptError::TimedOut) => format!(
            "Waspy did not respond within upstream.timeout ({}, or four times that for a write).",
            format_duration(config.upstream.timeout)
        ),
        JobError::StillInFlight => "Waspy had not responded when max_wait ended.".into(),
        JobError::StillLocked => "Waspy is still processing an earlier attempt under this Idempotency-Key.".into(),
        JobError::NoToken(wait) => format!(
            "Rate limit of account {account:?} ({} per {}): the quota has no token for another {}s or more, which exceeds max_wait.",
            config.quota.limit,
            format_duration(config.quota.window),
            wait.as_secs()
        ),
        JobError::QueueFull(_) => {
            format!("The queue of account {account:?} is full (queue.max_requests, {}).", config.queue.max_requests)
        }
        JobError::Outage(_, None) => "Waspy is failing, and did not recover within max_wait.".into(),
        JobError::ShuttingDown => "The proxy is shutting down.".into(),
    }
}
