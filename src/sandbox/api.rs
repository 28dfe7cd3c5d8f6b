//! Waspy's application, for one account: its routes and its idempotency keys.

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, StatusCode};
use serde_json::{Value, json};
use uuid::Uuid;

use super::contacts::Contacts;
use super::conversations::Conversations;
use super::faults::FaultKind;
use super::messages::Messages;
use super::query::QueryString;
use super::rejection::RejectionPeriod;
use super::response::{self, ApiError, ApiResponse};

/// The one channel's `id`, which a message gives as `phoneNumberId`.
const CHANNEL_ID: &str = "00000000-0000-4000-8000-000000000001";

/// A request that reached the application.
pub struct ApiRequest<'a> {
    pub method: &'a str,
    pub path: &'a str,
    pub query: QueryString<'a>,
    pub idempotency_key: Option<&'a str>,
    /// Null unless the body is JSON.
    pub body: &'a Value,
    pub now: Duration,
    /// The duration of its handler.
    pub processing_time: Duration,
    /// The maximum time that it may hold its idempotency key's lock.
    pub lock: Duration,
    pub fault: Option<FaultKind>,
    /// The rejection that is in effect at `now`.
    pub rejection: Option<&'a RejectionPeriod>,
}

impl ApiRequest<'_> {
    /// Fails with the error that is injected for a request with these `messages`, if any.
    fn check_rejection(&self, messages: &[Value]) -> Result<(), ApiError> {
        self.check_fault()?;
        self.rejection.and_then(|rejection| rejection.find_error(messages)).map_or(Ok(()), Err)
    }

    fn check_fault(&self) -> Result<(), ApiError> {
        if self.fault == Some(FaultKind::Reject422) {
            return Err(ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, "UNDELIVERABLE", "Rejected by reject-422"));
        }
        Ok(())
    }
}

/// The record of an idempotency key.
struct IdempotencyEntry {
    locked_until: Duration,
    /// Later than `locked_until` if the request outlasts its lock. In between, a retry is delivered again.
    completed_at: Duration,
    status: StatusCode,
    body: Bytes,
}

/// One account's state.
#[derive(Default)]
pub struct Api {
    idempotency_entries: HashMap<String, IdempotencyEntry>,
    messages: Messages,
    contacts: Contacts,
    conversations: Conversations,
}

impl Api {
    /// Handles `request`, passing each accepted message and its id to `deliver`.
    pub fn handle_request(&mut self, request: &ApiRequest, mut deliver: impl FnMut(&Value, Uuid)) -> ApiResponse {
        // As lenient as a web framework's router may be, so that a non-canonical path still sends a batch.
        let path = percent_encoding::percent_decode_str(request.path).decode_utf8_lossy().to_lowercase();
        let segments: Vec<_> = path.split('/').filter(|segment| !segment.is_empty()).collect();
        let ["api", "v2", route @ ..] = segments.as_slice() else { return ApiError::not_found().into() };
        let Self { idempotency_entries, messages, contacts, conversations } = self;
        let deliver = |message: &Value, id| {
            conversations.open(message["to"].as_str().unwrap_or_default());
            deliver(message, id);
        };
        let ok = |data| Ok(response::build_data(StatusCode::OK, data));
        let response = match (if request.method == "HEAD" { "GET" } else { request.method }, route) {
            ("POST", ["messages"]) => {
                let send = || -> Result<_, ApiError> {
                    request.check_rejection(std::slice::from_ref(request.body))?;
                    messages.send(request.body, deliver)
                };
                Ok(run_idempotent(idempotency_entries, request, || send().unwrap_or_else(ApiResponse::from)))
            }
            ("POST", ["messages", "batch"]) => {
                let items = request.body["messages"].as_array().map_or_default(Vec::as_slice);
                request.check_rejection(items).and_then(|()| messages.send_batch(request.body, deliver))
            }
            _ if let Err(error) = request.check_fault() => Err(error),
            ("GET", ["messages", id]) => messages.get(id),
            ("GET", ["channels"]) => ok(json!([{ "id": CHANNEL_ID }])),
            ("GET", ["templates"]) => ok(json!([{ "name": "login_code" }, { "name": "promotion" }])),
            ("GET", ["contacts"]) => contacts.list(request.query),
            ("POST", ["contacts"]) => contacts.add(request.body),
            ("GET", ["contacts", id]) => contacts.get(id),
            ("PATCH", ["contacts", id]) => contacts.update(id, request.body),
            ("DELETE", ["contacts", id]) => contacts.remove(id),
            ("GET", ["contacts", id, "conversations"]) => {
                contacts.get_phone(id).and_then(|phone| conversations.list(request.query, Some(phone)))
            }
            ("GET", ["conversations"]) => conversations.list(request.query, None),
            ("GET", ["conversations", "by-phone", phone]) => conversations.get_by_phone(phone),
            ("GET", ["conversations", id]) => conversations.get(id),
            ("PATCH", ["conversations", id]) => conversations.update(id, request.body),
            _ => Err(ApiError::not_found()),
        };
        response.unwrap_or_else(ApiResponse::from)
    }
}

/// Calls `send`, unless the request's idempotency key is locked or has a response to replay.
fn run_idempotent(
    idempotency_entries: &mut HashMap<String, IdempotencyEntry>,
    request: &ApiRequest,
    send: impl FnOnce() -> ApiResponse,
) -> ApiResponse {
    let Some(key) = request.idempotency_key.filter(|key| !key.is_empty()) else { return send() };
    match idempotency_entries.get(key) {
        _ if key.len() > 256 => response::build_invalid("Idempotency-Key is longer than 256 characters"),
        Some(first) if request.now < first.locked_until => response::build_error(
            StatusCode::CONFLICT,
            "IDEMPOTENCY_CONFLICT",
            "A request with this key is still running",
        ),
        Some(first) if request.now >= first.completed_at => {
            let mut replay = response::build_typed(first.status, "application/json", first.body.clone());
            replay.headers_mut().insert("idempotency-replayed", HeaderValue::from_static("true"));
            replay
        }
        _ => {
            let sent = send();
            let first =
                if request.fault == Some(FaultKind::Stored500) { response::build_internal_error() } else { sent };
            let (locked_until, completed_at) =
                (request.now + request.processing_time.min(request.lock), request.now + request.processing_time);
            let (status, body) = (first.status(), first.body().clone());
            idempotency_entries.insert(key.into(), IdempotencyEntry { locked_until, completed_at, status, body });
            first
        }
    }
}
