//! A buffered response from Waspy, its classification, and Waspy's error envelope.

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, StatusCode};
use serde::Deserialize;

use super::headers::IDEMPOTENCY_REPLAYED;
use super::json::parse_json_lossy;
use super::quota::QuotaHeaders;

/// Of an error code or an id that appears in the log or the status.
const MAX_SHOWN_LENGTH: usize = 64;

#[derive(Clone, Debug)]
pub struct UpstreamResponse {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub quota: QuotaHeaders,
    /// Set from 400 up.
    pub error: Option<ErrorBody>,
    pub replayed: bool,
}

/// What an error's body holds, whatever its `Content-Type` claims.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorBody {
    Envelope,
    /// The envelope of `IDEMPOTENCY_CONFLICT`: an earlier attempt under this key is still running.
    Locked,
    Unreadable,
}

impl UpstreamResponse {
    pub fn new(status: StatusCode, headers: HeaderMap, body: Bytes) -> Self {
        let error = (status.as_u16() >= 400).then(|| match read_error_code(&body).as_deref() {
            Some("IDEMPOTENCY_CONFLICT") if status == StatusCode::CONFLICT => ErrorBody::Locked,
            Some(_) => ErrorBody::Envelope,
            None => ErrorBody::Unreadable,
        });
        let replayed = headers.get(IDEMPOTENCY_REPLAYED).is_some_and(|is| is.as_bytes().eq_ignore_ascii_case(b"true"));
        let quota = QuotaHeaders::parse(&headers);
        Self { status, headers, body, quota, error, replayed }
    }

    /// A response that the proxy gives from its own records.
    pub fn from_json(status: StatusCode, body: Bytes, is_replay: bool) -> Self {
        let mut headers = HeaderMap::with_capacity(8);
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        if is_replay {
            headers.insert(IDEMPOTENCY_REPLAYED, HeaderValue::from_static("true"));
        }
        Self::new(status, headers, body)
    }

    /// Whether sending the same request again could not change the response.
    pub fn is_final(&self) -> bool {
        !(self.is_transient() || self.is_rate_limit() || self.error == Some(ErrorBody::Locked))
    }

    /// Whether a rate limiter refused the request, so that Waspy did not process it.
    pub fn is_rate_limit(&self) -> bool {
        self.status == StatusCode::TOO_MANY_REQUESTS && !self.replayed
    }

    /// Whether a retry may succeed. 408 indicates a stale connection, and 520 to 524 a CDN that cannot reach its
    /// origin.
    pub fn is_transient(&self) -> bool {
        matches!(self.status.as_u16(), 408 | 500 | 502..=504 | 520..=524) && !self.replayed
    }

    /// Whether it is an error after which Waspy may have acted all the same.
    pub fn may_be_delivered(&self) -> bool {
        matches!(self.status.as_u16(), 408 | 500..) || self.error == Some(ErrorBody::Locked)
    }

    /// Whether it is Waspy's stored refusal of the first request under this key, which proves that none was delivered.
    pub fn is_replayed_rejection(&self) -> bool {
        self.replayed && self.error.is_some() && !self.may_be_delivered()
    }
}

/// `error.code`, whether that is text or a number.
fn read_error_code(body: &[u8]) -> Option<String> {
    // A parsed body takes many times its size, and no real error is this long.
    const MAX_PARSED_BYTES: usize = 1 << 20;
    let body = parse_json_lossy(body.get(..MAX_PARSED_BYTES).unwrap_or(body))?;
    let code = body.get("error")?.get("code")?;
    code.as_str().map(str::to_owned).or_else(|| code.as_number().map(ToString::to_string))
}

/// `error.code` in a form that may be shown, or an empty string.
pub fn read_printable_error_code(body: &[u8]) -> String {
    let code = read_error_code(body).unwrap_or_default();
    code.chars().take(MAX_SHOWN_LENGTH).map(|letter| if letter.is_ascii_graphic() { letter } else { '?' }).collect()
}

/// `data.id` of the response to a message, if it is short enough to be logged.
pub fn read_message_id(body: &[u8]) -> Option<&str> {
    #[derive(Deserialize)]
    struct Envelope<T> {
        data: T,
    }
    #[derive(Deserialize)]
    struct Data<'a> {
        id: &'a str,
    }
    let id = serde_json::from_slice::<Envelope<Data>>(body).ok()?.data.id;
    (id.len() <= MAX_SHOWN_LENGTH).then_some(id)
}

/// Whether an `error.code` is known to be about the message's recipient.
pub fn is_recipient_error(code: &str) -> bool {
    ["INVALID_PHONE", "SERVICE_WINDOW_EXPIRED"].contains(&code)
}

/// Builds an error body in Waspy's format, so that clients parse all errors the same way.
pub fn build_error_envelope(status: StatusCode, message: &str, request_id: &str, outcome: Option<&str>) -> Bytes {
    let code = match status.as_u16() {
        413 => "PAYLOAD_TOO_LARGE".to_owned(),
        429 => "RATE_LIMITED".to_owned(),
        500 => "INTERNAL_ERROR".to_owned(),
        _ => status.canonical_reason().unwrap_or("upstream error").to_uppercase().replace([' ', '-', '\''], "_"),
    };
    let envelope = serde_json::json!({
        "error": { "code": code, "message": message, "status": status.as_u16() },
        "meta": { "requestId": request_id, "outcome": outcome },
    });
    envelope.to_string().into()
}
