//! Reads a request's flow, recipient, templates and fingerprints.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::time::Duration;

use http::uri::PathAndQuery;
use http::{HeaderMap, Method};

use super::fingerprint::{DuplicateRule, Fingerprint, hash_parts};
use super::registry::{CallerRegistry, Identity, Overrides};
use crate::config::{Config, Priority};
use crate::schedule::FlowId;
use crate::upstream::UpstreamRequest;
use crate::waspy::{
    CallKind, IDEMPOTENCY_KEY, Message, RetrySafety, Route, find_batch_items, get_method_name, is_read, sanitize_json,
};

/// Separates the template names of a batch. It is part of the stored format.
pub const TEMPLATE_SEPARATOR: char = '\n';
/// A name is the client's text, and is kept for as long as its request waits.
const MAX_TEMPLATE_NAME_BYTES: usize = 512;
/// Waspy accepts no more items in a batch.
const MAX_BATCH_ITEM_COUNT: usize = 100;

/// A client's preferences, from the proxy's own headers.
#[derive(Clone, Copy, Default)]
pub struct RequestPreferences {
    pub priority: Option<Priority>,
    pub wait: Option<Duration>,
    pub respond_async: bool,
}

#[derive(Clone)]
pub struct Classification {
    pub identity: Identity,
    pub flow: FlowId,
    /// A message's recipient. Other requests that can be duplicates get a hash, so that identical ones run in order.
    pub recipient: Option<u64>,
    /// A message's template name, or those of a batch, without control characters. Empty if there is none.
    pub templates: String,
    pub overrides: Overrides,
    pub preferences: RequestPreferences,
    pub duplicate_rule: DuplicateRule,
    /// A hash of `Caller::get_sender_id`.
    pub sender: u64,
    /// Covers the whole body.
    pub fingerprint: Fingerprint,
    /// For `DuplicateRule::Keyless` it leaves out `clientRef`, which some apps generate for each try.
    pub content_fingerprint: Fingerprint,
}

/// Whether a request that Waspy may have acted on can be sent again, by Waspy's rules or by `retry.also`.
pub fn get_retry_safety(method: &Method, target: &PathAndQuery, headers: &HeaderMap, config: &Config) -> RetrySafety {
    match RetrySafety::from_request(method, target.path(), headers) {
        RetrySafety::NonIdempotent if config.retry.also.iter().any(|call| call.matches(method, target.path())) => {
            RetrySafety::Idempotent
        }
        safety => safety,
    }
}

pub fn classify_request(
    request: &UpstreamRequest,
    preferences: RequestPreferences,
    identity: Identity,
    registry: &CallerRegistry,
) -> Classification {
    let posted = (request.method == Method::POST).then_some(request.route);
    let sends_messages = matches!(posted, Some(Route::Messages | Route::Batch));
    let json = if sends_messages { sanitize_json(&request.body) } else { Cow::default() };
    let message = if posted == Some(Route::Messages) { Message::parse(&json) } else { Message::default() };
    let items = if posted == Some(Route::Batch) { find_batch_items(json.as_bytes()) } else { Vec::new() };
    let items: Vec<_> = items.iter().take(MAX_BATCH_ITEM_COUNT).map(|item| Message::parse(item.get())).collect();

    let template = message.template_name().map(|name| sanitize_name(&name).into_owned()).unwrap_or_default();
    let call = hash_parts(&[get_method_name(&request.method), request.route.pattern(), &template].map(str::as_bytes));
    let (kind, overrides, templates) = if posted == Some(Route::Batch) {
        let names: BTreeSet<_> = items.iter().map(|item| item.template_name().unwrap_or_default()).collect();
        let overrides = registry.get_batch_overrides(&identity, names.iter().map(|name| &**name));
        let names: Vec<_> = names.iter().filter(|name| !name.is_empty()).map(|name| sanitize_name(name)).collect();
        (CallKind::Batch, overrides, names.join(&TEMPLATE_SEPARATOR.to_string()))
    } else {
        (message.kind(), registry.get_overrides(&identity, Some(&template)), template)
    };
    // All reads of one API key are one flow, so that polling more routes does not increase its share.
    let (call, kind) = if is_read(&request.method) { (0, CallKind::Read) } else { (call, kind) };
    let flow = FlowId { key: identity.key, call, kind, priority_override: preferences.priority.or(overrides.priority) };

    let own_key = request.headers.get(IDEMPOTENCY_KEY).map(|key| key.as_bytes()).unwrap_or_default();
    let duplicate_rule = match () {
        () if is_read(&request.method) => DuplicateRule::Never,
        () if !own_key.is_empty() => DuplicateRule::OwnKey,
        () if overrides.once => DuplicateRule::Once,
        () if sends_messages || preferences.respond_async => DuplicateRule::Keyless,
        () => DuplicateRule::Never,
    };
    let sender = hash_parts(&[identity.caller.get_sender_id(&identity.key)]);
    let scope = if duplicate_rule == DuplicateRule::Once {
        hash_parts(&[b"account", identity.account.name().as_bytes()])
    } else {
        sender
    };
    let seed = || {
        hash_parts(&[
            &scope.to_le_bytes(),
            request.method.as_str().as_bytes(),
            request.target.as_str().as_bytes(),
            own_key,
        ])
    };
    let seed = (duplicate_rule != DuplicateRule::Never).then(seed);
    let fingerprint = seed.map_or_default(|seed| Fingerprint::new(seed, &request.body, None));
    let mut client_refs = [&message].into_iter().chain(&items).filter_map(Message::client_ref).peekable();
    let content_fingerprint =
        match seed.filter(|_| duplicate_rule == DuplicateRule::Keyless && client_refs.peek().is_some()) {
            Some(seed) => Fingerprint::new(seed, json.as_bytes(), client_refs),
            None => fingerprint,
        };
    let recipient = message.recipient().or_else(|| seed.map(|_| hash_parts(&[&content_fingerprint.0])));
    Classification {
        identity,
        flow,
        recipient,
        templates,
        overrides,
        preferences,
        duplicate_rule,
        sender,
        fingerprint,
        content_fingerprint,
    }
}

/// PostgreSQL cannot store a NUL, and a terminal would obey other control characters.
fn sanitize_name(name: &str) -> Cow<'_, str> {
    let name = &name[..name.floor_char_boundary(MAX_TEMPLATE_NAME_BYTES)];
    if name.contains(char::is_control) { name.replace(char::is_control, "?").into() } else { name.into() }
}
