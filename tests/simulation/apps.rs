//! The apps of a simulation: their requests, timing and retry behaviour.

use std::time::Duration;

use waspy_proxy::config::Priority;
use waspy_proxy::waspy::{CallKind, RetrySafety};

use crate::secs;
use crate::waspy::Fault;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestKind {
    Chat,
    /// This many different templates, in rotation.
    Templates(u64),
    Reads,
    Batches,
    /// Writes other than messages and batches.
    Patches,
}

#[derive(Clone, Copy, Debug)]
pub enum Timing {
    /// A Poisson stream.
    PerMinute(f64),
    Every(Duration),
    /// Keeps this many requests pending.
    Concurrent(usize),
    Once(usize),
    /// Sends this many concurrently, and retries all of them while any fails.
    List(usize),
    /// Sends `size` concurrently, and the next chunk when all of them have completed.
    Chunks {
        size: usize,
        total: usize,
    },
}

/// How an app's requests relate to those of an earlier app, whose flow it shares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relation {
    /// It sends other messages.
    SameFlow(usize),
    /// It sends the same bodies as new messages, which must be delivered.
    SameBodies(usize),
    /// It sends the same bodies as retries, which must not be delivered twice.
    RetryOf(usize),
}

/// The deduplication that the app or its settings select.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DedupMode {
    None,
    Once,
    OwnKey,
}

#[derive(Clone, Debug)]
pub struct App {
    pub request_kind: RequestKind,
    pub timing: Timing,
    pub key: u8,
    pub replica: usize,
    pub relation: Option<Relation>,
    pub dedup_mode: DedupMode,
    pub priority_override: Option<Priority>,
    pub start_time: Duration,
    pub end_time: Duration,
    pub max_wait: Duration,
    /// The client disconnects after this duration.
    pub timeout: Option<Duration>,
    /// Its requests are stored after this duration, and sent from the outbox.
    pub suspend_after: Option<Duration>,
    /// Retries a message after a disconnect or an `unknown` outcome.
    pub retries: bool,
    pub has_single_recipient: bool,
    pub has_single_body: bool,
    /// Each request has a `clientRef` of its own, a retry too.
    pub has_fresh_client_ref: bool,
    /// The number of the affected request (`None` for all), the fault, and the count of affected attempts.
    pub fault: Option<(Option<usize>, Fault, u32)>,
}

impl App {
    pub fn new(request_kind: RequestKind, timing: Timing) -> Self {
        Self {
            request_kind,
            timing,
            key: 0,
            replica: 0,
            relation: None,
            dedup_mode: DedupMode::None,
            priority_override: None,
            start_time: Duration::ZERO,
            end_time: Duration::MAX,
            max_wait: Duration::from_secs(270),
            timeout: None,
            suspend_after: None,
            retries: false,
            has_single_recipient: false,
            has_single_body: false,
            has_fresh_client_ref: false,
            fault: None,
        }
    }

    pub fn single(request_kind: RequestKind) -> Self {
        Self::new(request_kind, Timing::Once(1))
    }

    pub fn chat(per_minute: f64) -> Self {
        Self::new(RequestKind::Chat, Timing::PerMinute(per_minute))
    }

    pub fn templates(timing: Timing) -> Self {
        Self::new(RequestKind::Templates(1), timing)
    }

    pub fn campaign(concurrency: usize) -> Self {
        Self::templates(Timing::Concurrent(concurrency))
    }

    pub fn with_start(self, seconds: f64) -> Self {
        Self { start_time: secs(seconds), ..self }
    }

    pub fn with_end(self, seconds: f64) -> Self {
        Self { end_time: secs(seconds), ..self }
    }

    pub fn with_replica(self, replica: usize) -> Self {
        Self { replica, ..self }
    }

    pub fn with_relation(self, relation: Relation) -> Self {
        Self { relation: Some(relation), ..self }
    }

    pub fn with_max_wait(self, seconds: f64) -> Self {
        Self { max_wait: secs(seconds), ..self }
    }

    pub fn with_timeout(self, seconds: f64) -> Self {
        Self { timeout: Some(secs(seconds)), ..self }
    }

    pub fn with_fault(self, fault: Fault, attempts: u32) -> Self {
        Self { fault: Some((None, fault, attempts)), ..self }
    }

    /// Its request with this number has an invalid phone number.
    pub fn with_invalid_phone(self, number: usize) -> Self {
        Self { fault: Some((Some(number), Fault::Rejected, u32::MAX)), ..self }
    }

    /// The indexes of the apps from which app `own` takes its flow, its bodies and its messages.
    pub fn get_origins(&self, own: usize) -> [usize; 3] {
        match self.relation {
            None => [own, own, own],
            Some(Relation::SameFlow(other)) => [other, own, own],
            Some(Relation::SameBodies(other)) => [other, other, own],
            Some(Relation::RetryOf(other)) => [other, other, other],
        }
    }
}

impl RequestKind {
    pub fn get_classification(self) -> (CallKind, RetrySafety) {
        match self {
            Self::Chat => (CallKind::Chat, RetrySafety::IdempotentWithKey),
            Self::Templates(_) => (CallKind::Template, RetrySafety::IdempotentWithKey),
            Self::Reads => (CallKind::Read, RetrySafety::Idempotent),
            Self::Batches => (CallKind::Batch, RetrySafety::NonIdempotent),
            Self::Patches => (CallKind::Other, RetrySafety::NonIdempotent),
        }
    }
}
