//! One request's part in deduplication, and the values that the index takes and returns for it.

use std::rc::Rc;
use std::time::Duration;

use uuid::Uuid;

use super::list_retry::{ListItem, ListPosition};
use super::record::Record;
use crate::classify::{DuplicateRule, Fingerprint};
use crate::schedule::{FlowId, GeneratedKey, LostAttempts, Time};
use crate::waspy::{CallKind, RetrySafety, UpstreamResponse};

/// What deduplication needs to know of a request. `Classification` explains the fields that it shares.
#[derive(Clone, Copy, Debug)]
pub struct DedupRequest {
    pub rule: DuplicateRule,
    pub fingerprint: Fingerprint,
    pub content_fingerprint: Fingerprint,
    pub sender: u64,
    pub flow: FlowId,
    pub recipient: Option<u64>,
    pub retry_safety: RetrySafety,
    /// The generated key that it is sent under if it is not a duplicate.
    pub key: Option<GeneratedKey>,
    /// It is still sent after its client has disconnected.
    pub is_kept: bool,
    pub arrived: Time,
    /// Its client may have waited in the listen backlog before `arrived`.
    pub may_have_waited: bool,
    pub max_wait: Duration,
}

impl DedupRequest {
    /// Whom it is for, from which sender. Any two batches may be for the same person, unless one of them is kept.
    pub(super) fn get_conversation(&self) -> Option<(u64, u64)> {
        match self.flow.kind {
            CallKind::Chat | CallKind::Template => Some((self.sender, self.recipient?)),
            CallKind::Batch if !self.is_kept => Some((self.sender, u64::MAX)),
            CallKind::Batch | CallKind::Other | CallKind::Read => None,
        }
    }
}

/// The latest request with some fingerprint.
#[derive(Clone)]
pub(super) struct Occurrence {
    pub record: Rc<Record>,
    /// Set if it takes part in list detection.
    pub position: Option<ListPosition>,
}

/// Returned by `DedupIndex::register`, and passed to it with every later event of the request.
pub struct Ticket {
    pub(super) request: DedupRequest,
    /// Its own, or the original's once it is a duplicate. Read it with `get_record`.
    pub(super) record: Rc<Record>,
    /// The identical request before it.
    pub(super) previous: Option<Occurrence>,
    pub(super) list_item: Option<ListItem>,
    pub(super) is_duplicate: bool,
    /// It has waited for the original's result.
    pub(super) has_waited: bool,
    /// Waspy has accepted its API key, so it may learn of another sender's `once` message.
    pub is_api_key_verified: bool,
}

impl Ticket {
    pub fn get_record(&self) -> Rc<Record> {
        self.record.resolve()
    }

    /// Whether the client of the original, or of another duplicate, is still connected.
    pub fn has_connected_client(&self) -> bool {
        self.get_record().client_count.get() > 0
    }

    /// When the original arrived.
    pub fn get_original_arrival(&self) -> Time {
        self.get_record().arrived
    }

    /// `None` unless the request is keyless.
    pub fn get_ack_state(&self) -> Option<AckState> {
        let record = self.get_record();
        (self.request.rule == DuplicateRule::Keyless).then(|| match record.abandoned_at.get() {
            Some(time) => AckState::Abandoned(time),
            None if record.client_count.get() > 0 => AckState::Waiting,
            None => AckState::Acknowledged,
        })
    }

    /// Whether an identical request that arrives now could be its duplicate.
    pub fn may_get_duplicates(&self) -> bool {
        self.request.rule != DuplicateRule::Never && self.get_ack_state() != Some(AckState::Acknowledged)
    }

    /// The id that the original is stored under, if it is stored.
    pub fn get_stored_id(&self) -> Option<Uuid> {
        self.get_record().get_stored_id()
    }
}

/// Whether a keyless request may be retried by its client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AckState {
    Waiting,
    Abandoned(Time),
    /// A client has had its response, or never waited for one.
    Acknowledged,
}

/// What to do with a request.
#[derive(Debug)]
pub enum Decision {
    /// Send it under `key`. With `lost_attempts`, Waspy may have acted on the original.
    Send {
        key: Option<GeneratedKey>,
        lost_attempts: Option<LostAttempts>,
    },
    /// It may turn out to be a duplicate. Decide again at this time.
    Undecided(Time),
    /// Decide again once the original's `Record::changed` is notified.
    WaitForOriginal,
    /// It repeats another sender's `once` message. Decide again with `Ticket::is_api_key_verified`, or detach it.
    VerifyApiKey,
    /// The original is stored under this id.
    Stored(Uuid),
    Replay {
        response: UpstreamResponse,
        key: Option<GeneratedKey>,
    },
    /// Waspy may have acted on the original, and would act on this one again.
    Unknown,
}

/// How a request has ended for its client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientEvent {
    /// A success or a receipt.
    Accepted,
    Rejected,
    NotSent,
    Unknown,
    Disconnected,
}

/// A request in the outbox with the same fingerprint: the durable copy of a `Record`.
#[derive(Clone, Copy, Debug)]
pub struct StoredOriginal {
    pub id: Uuid,
    pub arrived: Time,
    /// `None` if its client is connected to this process, or it has a key.
    pub abandoned_at: Option<Time>,
}
