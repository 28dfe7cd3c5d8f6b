//! The scheduler's input and output: a request's `Job`, and its one `JobOutcome`.

use std::time::Duration;

use http::HeaderValue;
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::lost_attempts::LostAttempts;
use super::priority::PriorityClass;
use super::result::AttemptError;
use super::time::Time;
use crate::config::Priority;
use crate::waspy::{CallKind, RetrySafety, UpstreamResponse};

/// Identifies a job within its account. Later arrivals have greater ids.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId(pub(super) u64);

/// A hash of an API key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KeyId(pub [u8; 16]);

/// What Waspy's last response has shown of an API key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyStatus {
    Unknown,
    /// A status below 400.
    Accepted,
    /// A 401.
    Rejected,
}

/// An `Idempotency-Key` that the proxy generated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GeneratedKey(pub [u8; 16]);

impl KeyId {
    pub fn from_api_key(api_key: &[u8]) -> Self {
        Self(truncate_sha256(api_key))
    }
}

impl GeneratedKey {
    /// The key is unpredictable without `secret`.
    pub fn derive_from(secret: &[u8]) -> Self {
        Self(truncate_sha256(secret))
    }

    /// The key that follows this one. Every process derives the same, so it need not be stored.
    pub(super) fn next(self) -> Self {
        Self::derive_from(&self.0)
    }

    /// As 32 hex digits.
    pub fn to_header_value(self) -> HeaderValue {
        let mut digits = [0; 32];
        let value = hex::encode_to_slice(self.0, &mut digits).ok().and_then(|()| HeaderValue::from_bytes(&digits).ok());
        value.unwrap_or_else(|| unreachable!("16 bytes make 32 digits"))
    }
}

fn truncate_sha256(input: &[u8]) -> [u8; 16] {
    digest(&SHA256, input).as_ref().first_chunk().copied().unwrap_or_default()
}

/// Identifies a flow: one API key making one kind of call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FlowId {
    pub key: KeyId,
    /// A hash of the method, the route and the template's name. Zero for reads.
    pub call: u64,
    pub kind: CallKind,
    /// The priority that a header or the settings give it.
    pub priority_override: Option<Priority>,
}

/// A short hash that identifies a flow between replicas.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FlowTag(u32);

impl FlowId {
    pub(super) fn tag(self) -> FlowTag {
        FlowTag(xxh3_64_with_seed(&self.key.0, self.call.wrapping_add(self.kind as u64)) as u32)
    }
}

/// All that the scheduler needs to know of a request.
#[derive(Clone, Copy, Debug)]
pub struct Job {
    pub flow: FlowId,
    pub retry_safety: RetrySafety,
    /// Jobs of one flow with the same recipient form a recipient queue: they run one at a time, in order.
    pub recipient: Option<u64>,
    /// The `Idempotency-Key` that the proxy adds.
    pub key: Option<GeneratedKey>,
    /// `key` is derived from the body, so a rejection that Waspy replays under it belongs to an earlier request.
    pub is_key_derived: bool,
    pub source: Source,
    pub suspend_policy: SuspendPolicy,
    /// The job keeps its position and its timers, but starts no attempt until `Scheduler::unblock_job`.
    pub is_blocked: bool,
    pub arrived: Time,
    pub max_wait: Duration,
}

/// The time from which no attempt starts, and the time by which there must be an outcome. An attempt that starts in
/// the last tenth of `max_wait` would too often have no response by the deadline.
pub fn compute_deadlines(arrived: Time, max_wait: Duration) -> [Time; 2] {
    let deadline = arrived + max_wait;
    [deadline - max_wait / 10, deadline]
}

/// Where a job comes from.
#[derive(Clone, Copy, Debug)]
pub enum Source {
    /// A request that has just arrived.
    Direct,
    /// A backlog that is kept elsewhere and enqueued a few jobs at a time.
    Backlog {
        /// How many more jobs of the flow the backlog holds, so that a campaign does not look small.
        remaining_count: usize,
        /// `EnqueuedJob::in_burst` of the request's first job.
        in_burst: bool,
        /// An earlier job for this request has made an attempt.
        was_attempted: bool,
    },
}

/// When the scheduler suspends a job, so that its owner can move it elsewhere, instead of failing it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SuspendPolicy {
    Never,
    /// When there is no token within `max_wait`, when the queue is full, and at shutdown.
    OnOverload,
    /// This long after its arrival, and whenever it would fail although another attempt is safe.
    After(Duration),
}

/// What the scheduler decided about a job on its arrival.
#[derive(Clone, Copy, Debug)]
pub struct EnqueuedJob {
    pub id: JobId,
    /// It arrived in a burst, so it is bulk whatever its flow's priority class.
    pub in_burst: bool,
    /// It is marked bulk, arrived in a burst, or belongs to a template with a campaign's arrival rate.
    pub is_campaign: bool,
    /// Why it has its priority class, for the debug log.
    pub reason: &'static str,
}

/// A job that starts no attempt until it is resumed.
#[derive(Clone, Copy, Debug)]
pub struct SuspendedJob {
    pub stats: JobStats,
    /// An attempt was in flight when it was suspended, and continues.
    pub is_in_flight: bool,
}

/// How a job has ended. Each job has exactly one outcome.
#[derive(Debug)]
pub struct JobOutcome {
    pub result: Result<UpstreamResponse, JobError>,
    pub stats: JobStats,
}

/// Why a job ended without a response. Each duration is an estimate for `Retry-After`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum JobError {
    /// Its last attempt failed in this way.
    Attempt(AttemptError),
    StillInFlight,
    StillLocked,
    NoToken(Duration),
    QueueFull(Duration),
    /// The string is the cause, if connections fail.
    Outage(Duration, Option<String>),
    ShuttingDown,
    Cancelled,
}

/// What has happened to a job so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct JobStats {
    pub attempts: u32,
    /// The class of its first attempt, or else its class on arrival.
    pub class: Option<PriorityClass>,
    pub queued: Duration,
    pub upstream: Duration,
    /// Waspy may have acted on it. Only a response that Waspy replays under its key resets this.
    pub may_be_delivered: bool,
    /// The generated key of its last attempt, or of its next one if that key holds a rejection.
    pub key: Option<GeneratedKey>,
    pub lost_attempts: Option<LostAttempts>,
}
