//! Waspy's routes, and which requests are idempotent.

use std::borrow::Cow;

use http::{HeaderMap, Method};
use percent_encoding::percent_decode_str;

use super::headers::IDEMPOTENCY_KEY;

/// Inexpensive reads that detect the end of an outage.
pub const PROBE_PATHS: [&str; 2] = ["/api/v2/channels", "/api/v2/templates"];

const MAX_IDEMPOTENCY_KEY_LENGTH: usize = 256;

/// Waspy's known routes. The variant order feeds stored hashes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Route {
    Messages,
    Batch,
    Message,
    Channels,
    Templates,
    Contacts,
    Contact,
    ContactConversations,
    Conversations,
    Conversation,
    ConversationByPhone,
    Other,
}

impl Route {
    /// Matches `path` regardless of case, percent-encoding and extra slashes. That suffices for prioritization, but not
    /// for retries: see `is_message_call`.
    pub fn from_path(path: &str) -> Self {
        let path = normalize_path(path);
        let mut segments = path.split('/').filter(|segment| !segment.is_empty());
        let [Some("api"), Some("v2"), rest @ ..] = std::array::from_fn::<_, 6, _>(|_| segments.next()) else {
            return Self::Other;
        };
        match rest {
            [Some("messages"), None, ..] => Self::Messages,
            [Some("messages"), Some("batch"), None, _] => Self::Batch,
            [Some("messages"), Some(_), None, _] => Self::Message,
            [Some("channels"), None, ..] => Self::Channels,
            [Some("templates"), None, ..] => Self::Templates,
            [Some("contacts"), None, ..] => Self::Contacts,
            [Some("contacts"), Some(_), None, _] => Self::Contact,
            [Some("contacts"), Some(_), Some("conversations"), None] => Self::ContactConversations,
            [Some("conversations"), None, ..] => Self::Conversations,
            [Some("conversations"), Some(_), None, _] => Self::Conversation,
            [Some("conversations"), Some("by-phone"), Some(_), None] => Self::ConversationByPhone,
            _ => Self::Other,
        }
    }

    /// The path pattern, which contains no phone number or id and so may be logged.
    pub fn pattern(self) -> &'static str {
        match self {
            Self::Messages => "/api/v2/messages",
            Self::Batch => "/api/v2/messages/batch",
            Self::Message => "/api/v2/messages/:id",
            Self::Channels => "/api/v2/channels",
            Self::Templates => "/api/v2/templates",
            Self::Contacts => "/api/v2/contacts",
            Self::Contact => "/api/v2/contacts/:id",
            Self::ContactConversations => "/api/v2/contacts/:id/conversations",
            Self::Conversations => "/api/v2/conversations",
            Self::Conversation => "/api/v2/conversations/:id",
            Self::ConversationByPhone => "/api/v2/conversations/by-phone/:phone",
            Self::Other => "other",
        }
    }
}

/// `path` in lower case and without percent-encoding.
pub fn normalize_path(path: &str) -> Cow<'_, str> {
    let path = percent_decode_str(path).decode_utf8_lossy();
    if path.bytes().any(|byte| byte.is_ascii_uppercase()) { Cow::Owned(path.to_ascii_lowercase()) } else { path }
}

/// Whether this is exactly `POST /api/v2/messages`, the only route that honours `Idempotency-Key`. Waspy may route any
/// other spelling differently.
pub fn is_message_call(method: &Method, path: &str) -> bool {
    method == Method::POST && path == Route::Messages.pattern()
}

/// The method's name, or `OTHER` for a non-standard one, which is untrusted input.
pub fn get_method_name(method: &Method) -> &'static str {
    let known = ["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS"];
    known.into_iter().find(|name| method == name).unwrap_or("OTHER")
}

/// Whether `method` is read-only.
pub fn is_read(method: &Method) -> bool {
    [Method::GET, Method::HEAD, Method::OPTIONS].contains(method)
}

/// Whether a request that may have been delivered can be retried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RetrySafety {
    Idempotent,
    /// Idempotent if every attempt has the same `Idempotency-Key`.
    IdempotentWithKey,
    NonIdempotent,
}

impl RetrySafety {
    /// Follows Waspy's documentation. `retry.also` can declare more requests idempotent.
    pub fn from_request(method: &Method, path: &str, headers: &HeaderMap) -> Self {
        if is_read(method) {
            return Self::Idempotent;
        }
        if !is_message_call(method, path) {
            return Self::NonIdempotent;
        }
        let mut keys = headers.get_all(IDEMPOTENCY_KEY).iter();
        match (keys.next(), keys.next()) {
            (None, _) => Self::IdempotentWithKey,
            (Some(key), None) if (1..=MAX_IDEMPOTENCY_KEY_LENGTH).contains(&key.len()) => Self::IdempotentWithKey,
            // Waspy might ignore a key like this and send the message anyway.
            _ => Self::NonIdempotent,
        }
    }
}
