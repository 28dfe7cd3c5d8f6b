//! The plaintext encoding of stored requests and responses. A request is a list of fields with 4-byte length prefixes.

use bytes::{Buf, BufMut, Bytes};
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};

use crate::classify::get_api_key;
use crate::config::Priority;
use crate::schedule::{GeneratedKey, KeyId};
use crate::upstream::UpstreamRequest;
use crate::waspy::{UpstreamResponse, parse_json_lossy};

const PRIORITY_LIVE: u8 = 1;
const PRIORITY_BULK: u8 = 2;
const IN_BURST: u8 = 4;
const ONCE: u8 = 8;
const DISCONNECTED: u8 = 16;
/// Pseudo-headers. They are not valid header names.
const API_KEY_ID: &[u8] = b":api-key-id";
const FIRST_API_KEY_ID: &[u8] = b":first-api-key-id";

/// What the proxy decided about a request on its arrival, and cannot recompute.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RequestMetadata {
    /// From `X-Proxy-Priority`.
    pub priority: Option<Priority>,
    /// It arrived in a burst, so it is bulk regardless of its flow's priority class.
    pub in_burst: bool,
    /// The `Idempotency-Key` that the proxy adds.
    pub key: Option<GeneratedKey>,
    /// `key` is derived from the body.
    pub is_once: bool,
    /// It was stored because its client disconnected.
    pub is_disconnected: bool,
    /// Replaces the headers, and the API key in them, once the request is sent.
    pub api_key_id: Option<KeyId>,
    /// The API key that it was stored with, if another has replaced that.
    pub first_api_key_id: Option<KeyId>,
}

/// A decoded stored request.
pub struct StoredRequest {
    pub method: Method,
    pub target: PathAndQuery,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub metadata: RequestMetadata,
}

impl StoredRequest {
    pub(super) fn encode(&self) -> Vec<u8> {
        encode_parts(&self.method, &self.target, &self.headers, &self.body, self.metadata)
    }

    pub fn get_api_key_id(&self) -> KeyId {
        self.metadata.api_key_id.unwrap_or_else(|| KeyId::from_api_key(get_api_key(&self.headers)))
    }

    /// The API key that it was stored with, and the one that it has now.
    pub(super) fn get_owner_ids(&self) -> [KeyId; 2] {
        let current = self.get_api_key_id();
        [self.metadata.first_api_key_id.unwrap_or(current), current]
    }
}

/// With `RequestMetadata::api_key_id`, the headers are left out.
pub fn encode_request(request: &UpstreamRequest, metadata: RequestMetadata) -> Vec<u8> {
    let headers = if metadata.api_key_id.is_some() { &HeaderMap::new() } else { &request.headers };
    encode_parts(&request.method, &request.target, headers, &request.body, metadata)
}

fn encode_parts(
    method: &Method,
    target: &PathAndQuery,
    headers: &HeaderMap,
    body: &[u8],
    metadata: RequestMetadata,
) -> Vec<u8> {
    let flag = |is_set: bool, bit: u8| if is_set { bit } else { 0 };
    let flags = flag(metadata.priority == Some(Priority::Live), PRIORITY_LIVE)
        | flag(metadata.priority == Some(Priority::Bulk), PRIORITY_BULK)
        | flag(metadata.in_burst, IN_BURST)
        | flag(metadata.is_once, ONCE)
        | flag(metadata.is_disconnected, DISCONNECTED);
    let key = metadata.key.as_ref().map_or(&[][..], |key| &key.0);
    let head = [&[flags][..], key, method.as_str().as_bytes(), target.as_str().as_bytes(), body];
    let headers = headers.iter().flat_map(|(name, value)| [name.as_str().as_bytes(), value.as_bytes()]);
    let mut encoded = Vec::with_capacity(body.len() + 512);
    let api_key_id = metadata.api_key_id.iter().flat_map(|id| [API_KEY_ID, &id.0]);
    let first_api_key_id = metadata.first_api_key_id.iter().flat_map(|id| [FIRST_API_KEY_ID, &id.0]);
    for field in head.into_iter().chain(headers).chain(api_key_id).chain(first_api_key_id) {
        // `queue.max_body` keeps every field far below 4 GiB.
        encoded.put_u32(field.len() as u32);
        encoded.put_slice(field);
    }
    encoded
}

pub fn decode_request(mut encoded: Bytes) -> Option<StoredRequest> {
    let mut fields = std::iter::from_fn(|| {
        let length = encoded.try_get_u32().ok()? as usize;
        (length <= encoded.len()).then(|| encoded.split_to(length))
    });
    let flags = *fields.next()?.first()?;
    let priority = [(PRIORITY_LIVE, Priority::Live), (PRIORITY_BULK, Priority::Bulk)];
    let mut metadata = RequestMetadata {
        priority: priority.into_iter().find(|(bit, _)| flags & bit != 0).map(|(_, priority)| priority),
        in_burst: flags & IN_BURST != 0,
        key: fields.next()?[..].try_into().ok().map(GeneratedKey),
        is_once: flags & ONCE != 0,
        is_disconnected: flags & DISCONNECTED != 0,
        api_key_id: None,
        first_api_key_id: None,
    };
    let method = Method::from_bytes(&fields.next()?).ok()?;
    let target = PathAndQuery::from_maybe_shared(fields.next()?).ok()?;
    let (body, mut headers) = (fields.next()?, HeaderMap::new());
    while let Some(name) = fields.next() {
        if name == API_KEY_ID || name == FIRST_API_KEY_ID {
            let id = if name == API_KEY_ID { &mut metadata.api_key_id } else { &mut metadata.first_api_key_id };
            *id = Some(KeyId(fields.next()?[..].try_into().ok()?));
            continue;
        }
        let value = HeaderValue::from_maybe_shared(fields.next()?).ok()?;
        headers.try_append(HeaderName::from_bytes(&name).ok()?, value).ok()?;
    }
    Some(StoredRequest { method, target, headers, body, metadata })
}

/// Waspy's response to a stored request. Its headers are not kept.
pub struct StoredResponse {
    pub status: StatusCode,
    pub body: Bytes,
}

impl StoredResponse {
    /// The body as JSON, or as a JSON string if it is anything else.
    pub fn json(&self) -> serde_json::Value {
        parse_json_lossy(&self.body).unwrap_or_else(|| String::from_utf8_lossy(&self.body).into())
    }
}

pub fn encode_response(response: &UpstreamResponse) -> Vec<u8> {
    [&response.status.as_u16().to_be_bytes()[..], &response.body].concat()
}

pub fn decode_response(mut encoded: Bytes) -> Option<StoredResponse> {
    Some(StoredResponse { status: StatusCode::from_u16(encoded.try_get_u16().ok()?).ok()?, body: encoded })
}
