//! The Rust types of the store's rows.

use std::ops::{Index, IndexMut};

use bytes::Bytes;
use uuid::Uuid;

use super::database::{Columns, StoreError, Value};
use crate::classify::TEMPLATE_SEPARATOR;
use crate::send_window::SendWindow;

/// A time on the wall clock, in milliseconds since 1970.
pub type Millis = i64;

/// How long an `Idempotency-Key` is relied on: a little short of Waspy's 24 hours, and of a message that is sent daily.
pub const KEY_LIFETIME: Millis = 82_800_000;

/// The state of a stored request. The numbers are part of the stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestState {
    /// Waiting, being sent, or paused.
    Queued = 0,
    /// Waspy responded with a status below 400.
    Sent = 1,
    /// Waspy responded with a 4xx status.
    Rejected = 2,
    Expired = 3,
    Cancelled = 4,
    /// Waspy may have acted, and no further attempt is safe or allowed.
    Unknown = 5,
}

impl RequestState {
    pub const ALL: [Self; 6] =
        [Self::Queued, Self::Sent, Self::Rejected, Self::Expired, Self::Cancelled, Self::Unknown];

    /// The name in the API, the commands and the metrics.
    pub fn name(self) -> &'static str {
        ["queued", "sent", "rejected", "expired", "cancelled", "unknown"][self as usize]
    }
}

impl TryFrom<i64> for RequestState {
    type Error = ();

    fn try_from(number: i64) -> Result<Self, ()> {
        Self::ALL.into_iter().find(|&state| state as i64 == number).ok_or(())
    }
}

impl From<RequestState> for Value {
    fn from(state: RequestState) -> Self {
        Self::Int(state as i64)
    }
}

/// One of a flow's queues, so that a reply does not wait behind a burst. The numbers are stored, in the column `lane`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Partition {
    /// Neither chat nor a campaign message.
    Default = 0,
    Chat = 1,
    /// Campaign messages that are not templates.
    ChatCampaign = 2,
    Campaign = 3,
}

impl Partition {
    pub const ALL: [Self; 4] = [Self::Default, Self::Chat, Self::ChatCampaign, Self::Campaign];
}

/// Selects the requests that a command or a pause applies to. An empty name stands for any.
#[derive(Clone, Debug, Default)]
pub struct RequestFilter {
    pub template: String,
    pub caller: String,
}

impl RequestFilter {
    /// A batch matches each of its templates. `{filter_matches}` is the same rule in SQL.
    pub fn matches(&self, flow: &StoredFlow) -> bool {
        (self.caller.is_empty() || self.caller == flow.caller)
            && (self.template.is_empty() || flow.template.split(TEMPLATE_SEPARATOR).any(|name| name == self.template))
    }
}

/// A number of requests for each state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StateCounts([u64; 6]);

impl StateCounts {
    /// Adds `other` to these, state by state.
    pub fn add(&mut self, other: Self) {
        RequestState::ALL.into_iter().for_each(|state| self[state] += other[state]);
    }

    /// The number in all states together.
    pub fn total(&self) -> u64 {
        self.0.iter().sum()
    }
}

impl Index<RequestState> for StateCounts {
    type Output = u64;

    fn index(&self, state: RequestState) -> &u64 {
        &self.0[state as usize]
    }
}

impl IndexMut<RequestState> for StateCounts {
    fn index_mut(&mut self, state: RequestState) -> &mut u64 {
        &mut self.0[state as usize]
    }
}

/// One API key making one kind of call, with the names that may be shown.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredFlow {
    /// A keyed hash, which is the same in every process and release.
    pub id: i64,
    pub account: String,
    pub caller: String,
    /// Whether the caller's name is from the settings.
    pub listed: bool,
    /// `Classification::templates`
    pub template: String,
    pub error: Option<FlowError>,
    /// The encoded window in which the expiries of its queued requests were computed.
    pub send_window: String,
}

/// The rejection that has a flow's circuit breaker open.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FlowError {
    pub status: u16,
    /// Waspy's `error.code`, in a form that may be shown.
    pub code: String,
}

impl FlowError {
    /// Whether it is about the API key rather than the requests.
    pub fn is_unauthorized(&self) -> bool {
        self.status == 401
    }
}

impl StoredFlow {
    /// Its template's name, or those of a mixed batch joined by " + ".
    pub(crate) fn get_template_label(&self) -> Option<String> {
        (!self.template.is_empty()).then(|| self.template.replace(TEMPLATE_SEPARATOR, " + "))
    }

    pub(super) fn read(row: &mut Columns) -> Result<Self, StoreError> {
        Ok(Self {
            id: row.int()?,
            account: row.text()?,
            caller: row.text()?,
            listed: row.boolean()?,
            template: row.text()?,
            error: Some(FlowError { status: row.int()?, code: row.text()? }).filter(|error| error.status != 0),
            send_window: row.text()?,
        })
    }

    pub(crate) fn get_send_window(&self) -> SendWindow {
        SendWindow::decode(&self.send_window)
    }
}

/// A flow and how much of it is stored.
#[derive(Clone, Debug)]
pub struct FlowCounts {
    pub flow: StoredFlow,
    pub counts: StateCounts,
    /// The latest expiry of its requests.
    pub expires: Millis,
    pub paused: bool,
    /// The number of its rejected requests for each error code.
    pub rejections: Vec<(String, u64)>,
}

impl FlowCounts {
    /// Its queued requests, unless a pause or its circuit breaker blocks them.
    pub fn get_sendable_count(&self) -> u64 {
        if self.paused || self.flow.error.is_some() { 0 } else { self.counts[RequestState::Queued] }
    }
}

/// The attempts that a request has had.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AttemptProgress {
    pub attempts: u32,
    /// It is in flight, or backing off, until then. Later messages to its recipient wait with it.
    pub not_before: Option<Millis>,
    /// When the first attempt began that is in flight or may have been acted on. `retry` clears it.
    pub first_lost_attempt: Option<Millis>,
    /// An attempt that has ended may have been acted on. Nothing clears it.
    pub has_lost_attempt: bool,
}

impl AttemptProgress {
    /// Whether Waspy may have acted on the request, or may be about to.
    pub fn may_be_delivered(self) -> bool {
        self.has_lost_attempt || self.first_lost_attempt.is_some()
    }
}

/// A stored request.
#[derive(Clone, Debug)]
pub struct Row {
    pub id: Uuid,
    /// The column `seq`: its position in the order of insertion.
    pub sequence: i64,
    pub flow: StoredFlow,
    /// As written. `get_state` also knows of an expiry that is not written yet.
    pub state: RequestState,
    pub created: Millis,
    pub expires: Millis,
    pub ended: Option<Millis>,
    pub progress: AttemptProgress,
    /// The fencing token. It changes whenever the request is claimed, so that a write based on a stale read fails.
    pub claim: i64,
    /// How often it was given a new `Idempotency-Key`.
    pub generation: i64,
    /// Encrypted.
    pub request: Bytes,
    /// The column `answer`: encrypted, or empty.
    pub response: Bytes,
    /// The column `code`: the error of `response`, or of the circuit breaker under which it expired. Otherwise empty.
    pub error_code: String,
}

impl Row {
    pub(super) fn read(row: &mut Columns) -> Result<Self, StoreError> {
        Ok(Self {
            id: row.id()?,
            sequence: row.int()?,
            flow: StoredFlow::read(row)?,
            state: row.int()?,
            created: row.int()?,
            expires: row.int()?,
            ended: row.optional()?,
            progress: AttemptProgress {
                attempts: row.int()?,
                not_before: row.optional()?,
                first_lost_attempt: row.optional()?,
                has_lost_attempt: row.boolean()?,
            },
            claim: row.int()?,
            generation: row.int()?,
            request: row.blob()?,
            response: row.blob()?,
            error_code: row.text()?,
        })
    }

    pub fn is_in_flight(&self, now: Millis) -> bool {
        self.progress.first_lost_attempt.is_some() && self.progress.not_before > Some(now)
    }

    /// Its state, and when it ended. An attempt that is in flight at the expiry may still succeed.
    pub fn get_state(&self, now: Millis) -> (RequestState, Option<Millis>) {
        let state = match &self.flow.error {
            _ if self.state != RequestState::Queued || now < self.expires || self.is_in_flight(now) => {
                return (self.state, self.ended);
            }
            _ if self.progress.may_be_delivered() => RequestState::Unknown,
            Some(error) if !error.is_unauthorized() => RequestState::Rejected,
            _ => RequestState::Expired,
        };
        (state, Some(self.expires))
    }
}
