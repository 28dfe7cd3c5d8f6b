//! Golden tests of the hashes that are stored, shared between replicas or sent upstream. A failure means that an
//! upgrade would lose duplicate detection for the requests that an earlier release has seen.

use std::rc::Rc;

use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderValue, Method, header};
use tokio::task::LocalSet;

use super::classification::{Classification, RequestPreferences, classify_request, get_retry_safety};
use super::fingerprint::derive_once_key;
use super::registry::CallerRegistry;
use crate::account::Accounts;
use crate::config::{Config, Priority};
use crate::schedule::GeneratedKey;
use crate::telemetry::Stats;
use crate::upstream::{BufferBudget, UpstreamRequest};
use crate::waspy::{CallKind, IDEMPOTENCY_KEY, Route};

/// `key_sha256` is that of `key-2`.
const SETTINGS: &str = "
callers: [{ name: shop, priority: live, key_sha256: 7c36b0a9dedde119c75165957c6c9c187e65df1ee5db87c4c58ad503ad88cbe3 }]
templates: [{ name: invoice, priority: bulk, once: true }]
";
const TEMPLATE_BODY: &str = r#"{"to":"+52 155","type":"template","template":{"name":"sale"},"clientRef":"r1"}"#;
const ONCE_BODY: &str = r#"{"to":"+52 155","type":"template","template":{"name":"invoice"}}"#;
const TEXT_BODY: &str = r#"{"to":"+52 155","type":"text"}"#;

/// A keyless template with a `clientRef`, a `once` template, a listed caller's text with its own key, and a batch.
pub async fn classify_samples() -> [(UpstreamRequest, Classification); 4] {
    let config = Config::from_yaml(SETTINGS).unwrap();
    let (budget, stats) = (BufferBudget::new(&config.queue), Rc::new(Stats::new(&config)));
    let accounts = LocalSet::new().run_until(async { Accounts::start(&config, budget, stats).unwrap() }).await;
    let registry = CallerRegistry::new(config, &accounts);
    let batch_body = format!(r#"{{"messages":[{TEMPLATE_BODY},{ONCE_BODY}]}}"#);
    let samples = [
        ("/api/v2/messages", "Bearer key-1", None, TEMPLATE_BODY),
        ("/api/v2/messages", "Bearer key-1", None, ONCE_BODY),
        ("/api/v2/messages", "Bearer key-2", Some("order-7"), TEXT_BODY),
        ("/api/v2/messages/batch", "Bearer key-1", None, &batch_body),
    ];
    samples.map(|(path, authorization, idempotency_key, body)| {
        let mut headers = HeaderMap::from_iter([(header::AUTHORIZATION, HeaderValue::from_static(authorization))]);
        headers.extend(idempotency_key.map(|key| (IDEMPOTENCY_KEY, HeaderValue::from_static(key))));
        let (method, target) = (Method::POST, PathAndQuery::from_static(path));
        let retry_safety = get_retry_safety(&method, &target, &headers, &registry.config);
        let identity = registry.identify(&headers);
        let request = UpstreamRequest {
            method,
            target,
            headers,
            body: body.to_owned().into(),
            route: Route::from_path(path),
            retry_safety,
        };
        let classification = classify_request(&request, RequestPreferences::default(), identity, &registry);
        (request, classification)
    })
}

#[tokio::test]
async fn call_hash_recipient_and_fingerprints_are_stable() {
    let expected = [
        (7747302258939531153, 52155, "b2688f15368be1db291c754e4dc9550d", "04d3d7c98c8a45781c5c49598877dbf2"),
        (5461370994805742750, 52155, "1315a6e26ed62a9eb800dff4e9c24bac", "1315a6e26ed62a9eb800dff4e9c24bac"),
        (2669307065092890725, 52155, "bcd8088bc2b69b3d8dd94b8b6c38e783", "bcd8088bc2b69b3d8dd94b8b6c38e783"),
        (
            695529459644796227,
            2833614436521955728,
            "3abf6a12c31c74d1babb3127b11963b4",
            "3abf6a12c31c74d1babb3127b11963b4",
        ),
    ];
    for ((request, actual), expected) in classify_samples().await.into_iter().zip(expected) {
        let [fingerprint, content_fingerprint] = [actual.fingerprint.0, actual.content_fingerprint.0].map(hex::encode);
        let actual = (actual.flow.call, actual.recipient.unwrap(), &*fingerprint, &*content_fingerprint);
        assert_eq!(actual, expected, "{:?}", request.body);
    }
}

#[tokio::test]
async fn derived_idempotency_keys_are_stable() {
    let [_, (request, _), ..] = classify_samples().await;
    let key = derive_once_key(&request);
    assert_eq!(key.to_header_value(), "cc8a7367df49742b8b1e59620dbb53f5");
    assert_eq!(GeneratedKey::derive_from(&key.0).to_header_value(), "8e4c5e3b426777211f25b67f022bfa99");
}

#[test]
fn variant_order_is_stable() {
    let kinds = [CallKind::Chat, CallKind::Template, CallKind::Other, CallKind::Batch, CallKind::Read];
    assert_eq!(kinds.map(|kind| kind as u8), [0, 1, 2, 3, 4]);
    assert_eq!([Priority::Live, Priority::Bulk].map(|priority| priority as u8), [0, 1]);
}

/// A route is hashed by its pattern, so the order of the variants of `Route` is free.
#[test]
fn route_patterns_are_stable() {
    let patterns = [
        (Route::Messages, "/api/v2/messages"),
        (Route::Batch, "/api/v2/messages/batch"),
        (Route::Message, "/api/v2/messages/:id"),
        (Route::Channels, "/api/v2/channels"),
        (Route::Templates, "/api/v2/templates"),
        (Route::Contacts, "/api/v2/contacts"),
        (Route::Contact, "/api/v2/contacts/:id"),
        (Route::ContactConversations, "/api/v2/contacts/:id/conversations"),
        (Route::Conversations, "/api/v2/conversations"),
        (Route::Conversation, "/api/v2/conversations/:id"),
        (Route::ConversationByPhone, "/api/v2/conversations/by-phone/:phone"),
        (Route::Other, "other"),
    ];
    assert_eq!(patterns.map(|(route, _)| (route, route.pattern())), patterns);
}
