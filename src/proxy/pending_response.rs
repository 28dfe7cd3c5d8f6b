//! A response or an error, before it is rendered.

use http::header::LOCATION;
use http::{HeaderValue, StatusCode};
use serde_json::Value;

use super::error::ProxyError;
use super::headers;
use crate::dispatch::Outcome;
use crate::schedule::JobStats;
use crate::telemetry::RequestResult;
use crate::waspy::UpstreamResponse;

/// Where a stored request is looked up.
pub const OUTBOX_PATH: &str = "/_proxy/outbox/";

pub struct PendingResponse {
    pub result: Result<UpstreamResponse, ProxyError>,
    pub stats: JobStats,
    /// Overrides the recorded result, for a response from the outbox, which involves no attempt.
    pub result_override: Option<RequestResult>,
}

impl PendingResponse {
    pub fn from_error(error: ProxyError) -> Self {
        Self { result: Err(error), stats: JobStats::default(), result_override: None }
    }

    /// A response from the outbox, with the body `result`.
    pub fn from_lookup(result: Result<Value, ProxyError>) -> Self {
        let result_override = Some(if result.is_ok() { RequestResult::Ok } else { RequestResult::Rejected });
        let result = result.map(|body| UpstreamResponse::from_json(StatusCode::OK, body.to_string().into(), false));
        Self { result, stats: JobStats::default(), result_override }
    }

    /// `is_async` is whether the client sent `Prefer: respond-async`.
    pub fn from_outcome(outcome: Outcome, mut stats: JobStats, request_id: &str, is_async: bool) -> Self {
        let (id, is_duplicate) = match outcome {
            Outcome::Stored { id, is_duplicate } => (id, is_duplicate),
            Outcome::Response(response) => return Self { result: Ok(response), stats, result_override: None },
            Outcome::Failed(error) => {
                // A key that nothing was sent under is of no use to the client.
                stats.key.take_if(|_| stats.attempts == 0 && !stats.may_be_delivered);
                return Self { result: Err(ProxyError::Dispatch(error)), stats, result_override: None };
            }
        };
        // A receipt has the shape of Waspy's response to a message, so that an app which knows nothing of it can read it.
        let body = format!(
            r#"{{"data":{{"id":"{id}","status":"queued"}},"meta":{{"outcome":"stored","requestId":"{request_id}"}}}}"#
        );
        let mut receipt = UpstreamResponse::from_json(StatusCode::ACCEPTED, body.into(), is_duplicate);
        headers::set_header(&mut receipt.headers, LOCATION, format!("{OUTBOX_PATH}{id}"));
        if is_async {
            receipt.headers.insert(headers::PREFERENCE_APPLIED, HeaderValue::from_static(headers::RESPOND_ASYNC));
        }
        Self { result: Ok(receipt), stats, result_override: Some(RequestResult::Stored) }
    }
}
