//! The record of a finished request, and its log line. It contains no API key, path or body.

use std::time::Duration;

use tracing::Level;

const MAX_LOGGED_HEADER_BYTES: usize = 128;
const MIN_RECORDED_WAIT: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug)]
pub struct CallerLabels<'a> {
    pub account: &'a str,
    /// A configured name, or a short hash of the API key.
    pub caller: &'a str,
    /// Whether the settings name this caller.
    pub listed: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct RequestRecord<'a> {
    pub labels: CallerLabels<'a>,
    pub request_id: &'a str,
    pub method: &'static str,
    /// A pattern, or "other".
    pub route: &'static str,
    /// A message's template name: untrusted input of any length.
    pub template: Option<&'a str>,
    /// `None` if the client disconnected.
    pub status: Option<u16>,
    /// Waspy's id for a message that it has accepted.
    pub waspy_id: Option<&'a str>,
    pub result: RequestResult,
    /// Its client disconnected, and it is still sent.
    pub is_kept: bool,
    /// The message of the proxy's own envelope.
    pub cause: Option<&'a str>,
    /// The priority class of its first attempt, or else of its queue. `None` if it was never enqueued.
    pub priority_class: Option<&'static str>,
    pub attempts: u32,
    /// Time in the queue.
    pub wait: Duration,
    /// Time from arrival to the end.
    pub elapsed: Duration,
    /// The idempotency key that the proxy added, if the message may have been delivered.
    pub generated_key: Option<&'a str>,
    pub traceparent: Option<&'a str>,
    pub caller_request_id: Option<&'a str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestResult {
    Ok,
    /// Served from memory, without an attempt.
    Replayed,
    /// The response was the outbox's receipt.
    Stored,
    /// Waspy's own 4xx.
    Rejected,
    NotSent,
    Unknown,
    Disconnected,
}

impl RequestResult {
    pub const ALL: [Self; 7] =
        [Self::Ok, Self::Replayed, Self::Stored, Self::Rejected, Self::NotSent, Self::Unknown, Self::Disconnected];

    /// Whether the client received an error, or no response.
    pub fn is_failure(self) -> bool {
        !matches!(self, Self::Ok | Self::Replayed | Self::Stored)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Replayed => "replayed",
            Self::Stored => "stored",
            Self::Rejected => "rejected",
            Self::NotSent => "not-sent",
            Self::Unknown => "unknown",
            Self::Disconnected => "hung-up",
        }
    }
}

impl RequestRecord<'_> {
    /// Its priority class and queue time, even if it timed out. `None` after a refusal on arrival, which would skew the
    /// percentiles.
    pub(super) fn get_queue_sample(&self) -> Option<(&'static str, Duration)> {
        self.priority_class
            .filter(|_| self.attempts > 0 || self.wait >= MIN_RECORDED_WAIT)
            .map(|priority_class| (priority_class, self.wait))
    }

    pub(super) fn log(&self) {
        // `tracing` requires each event's level to be a constant.
        macro_rules! log_at {
            ($level:expr) => {
                tracing::event!(
                    $level,
                    message = "request",
                    request_id = self.request_id,
                    account = self.labels.account,
                    caller = self.labels.caller,
                    method = self.method,
                    route = self.route,
                    template = self.template,
                    status = self.status,
                    result = self.result.name(),
                    waspy_id = self.waspy_id,
                    kept = self.is_kept.then_some(true),
                    rank = self.priority_class,
                    attempts = self.attempts,
                    wait_ms = self.wait.as_millis() as u64,
                    elapsed_ms = self.elapsed.as_millis() as u64,
                    cause = self.cause,
                    idempotency_key = self.generated_key,
                    traceparent = self.traceparent.map(truncate_header),
                    caller_request_id = self.caller_request_id.map(truncate_header),
                )
            };
        }
        match self.result {
            RequestResult::Ok | RequestResult::Replayed | RequestResult::Stored | RequestResult::Rejected => {
                log_at!(Level::INFO)
            }
            RequestResult::NotSent | RequestResult::Unknown | RequestResult::Disconnected => log_at!(Level::WARN),
        }
    }
}

fn truncate_header(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_LOGGED_HEADER_BYTES)]
}
