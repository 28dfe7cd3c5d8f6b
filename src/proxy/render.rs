//! Renders Waspy's response or the proxy's error. Every error body is JSON.

use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderValue};
use http::{Response, StatusCode, Uri};
use http_body_util::Full;

use super::context::RequestContext;
use super::error::ProxyError;
use super::headers;
use super::pending_response::PendingResponse;
use crate::config::format_authority;
use crate::schedule::{GeneratedKey, JobStats};
use crate::telemetry::RequestResult;
use crate::waspy::{self, ErrorBody, IDEMPOTENCY_KEY, UpstreamResponse};

const JSON: HeaderValue = HeaderValue::from_static("application/json");

pub fn build_response(
    context: &mut RequestContext,
    PendingResponse { result, stats, result_override }: PendingResponse,
) -> Response<Full<Bytes>> {
    let request_result = result_override.unwrap_or(match &result {
        Ok(response) if response.error.is_none() && stats.attempts == 0 => RequestResult::Replayed,
        Ok(response) if response.error.is_none() => RequestResult::Ok,
        _ if stats.may_be_delivered => RequestResult::Unknown,
        Ok(_) => RequestResult::Rejected,
        Err(_) => RequestResult::NotSent,
    });
    let outcome = match request_result {
        RequestResult::Unknown => Some("unknown"),
        RequestResult::NotSent => Some("not-sent"),
        RequestResult::Stored => Some("stored"),
        _ => None,
    };
    let (status, mut headers, mut body, cause) = match result {
        Ok(response) => convert_upstream_response(context, response),
        Err(error) => {
            let (status, cause) = (
                error.get_status(stats.may_be_delivered),
                error.format_message(context.identity.account.name(), &context.registry.config),
            );
            (status, build_error_headers(&error), Bytes::new(), Some(cause))
        }
    };
    if let Some(cause) = &cause {
        body = waspy::build_error_envelope(status, cause, &context.id, outcome);
        headers.insert(header::CONTENT_TYPE, JSON);
    }
    add_proxy_headers(&mut headers, context, &stats, outcome);
    context.record(Some((status, &body)), request_result, cause.as_deref(), stats);

    let mut response = Response::new(Full::new(body));
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    response
}

/// Waspy's status, headers and body; and, if an envelope must replace that body, the envelope's message.
fn convert_upstream_response(
    context: &RequestContext,
    response: UpstreamResponse,
) -> (StatusCode, HeaderMap, Bytes, Option<String>) {
    let UpstreamResponse { status, mut headers, body, error, .. } = response;
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    headers::remove_hop_by_hop(&mut headers);
    headers.remove(headers::OUTCOME);
    if let Some(location) = rewrite_location(context, &headers) {
        headers::set_header(&mut headers, header::LOCATION, location);
    }
    let Some(error) = error else { return (status, headers, body, None) };

    headers.remove(header::CONTENT_ENCODING);
    if error == ErrorBody::Unreadable {
        headers.remove(header::CONTENT_LENGTH);
        headers.remove(header::ETAG);
        return (status, headers, body, Some(format!("Waspy answered {} without a JSON error.", status.as_u16())));
    }
    if !headers.get(header::CONTENT_TYPE).is_some_and(|label| label.as_bytes().starts_with(JSON.as_bytes())) {
        headers.insert(header::CONTENT_TYPE, JSON);
    }
    (status, headers, body, None)
}

/// Rewrites a `Location` on the upstream to the proxy, since a client that followed it would bypass the quota.
fn rewrite_location(context: &RequestContext, headers: &HeaderMap) -> Option<String> {
    let upstream = &context.registry.config.upstream.url;
    let (scheme, rest) = headers.get(header::LOCATION)?.to_str().ok()?.split_once("//")?;
    let scheme = if scheme.is_empty() { upstream.scheme_str()? } else { scheme.strip_suffix(':')? };
    let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let location = Uri::try_from(format!("{scheme}://{authority}")).ok()?;
    if format_authority(&location) != format_authority(upstream) {
        return None;
    }
    Some(match context.host.as_ref().and_then(|host| host.to_str().ok()) {
        Some(host) => format!("http://{host}{path}"),
        None => format!("/{}", path.trim_start_matches('/')),
    })
}

fn build_error_headers(error: &ProxyError) -> HeaderMap {
    let mut headers = HeaderMap::new();
    if let Some(wait) = error.get_retry_after() {
        let seconds = wait.as_secs().saturating_add((wait.subsec_nanos() > 0).into());
        headers.insert(header::RETRY_AFTER, seconds.max(1).into());
    }
    if let ProxyError::MethodNotAllowed(allowed) = error {
        headers.insert(header::ALLOW, HeaderValue::from_static(allowed));
    }
    if matches!(error, ProxyError::InvalidTarget | ProxyError::UnknownPriority | ProxyError::Body(_)) {
        // The body may be unread.
        headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    headers
}

fn add_proxy_headers(
    headers: &mut HeaderMap,
    context: &RequestContext,
    stats: &JobStats,
    outcome: Option<&'static str>,
) {
    headers.insert(headers::ATTEMPTS, stats.attempts.into());
    let timing = format!("queue;dur={}, upstream;dur={}", stats.queued.as_millis(), stats.upstream.as_millis());
    headers.extend(HeaderValue::try_from(timing).ok().map(|timing| (headers::SERVER_TIMING, timing)));
    if let Some(outcome) = outcome {
        headers.insert(headers::OUTCOME, HeaderValue::from_static(outcome));
    }
    if let Some(key) = stats.key.map(GeneratedKey::to_header_value).or_else(|| context.client_idempotency_key.clone()) {
        headers.insert(IDEMPOTENCY_KEY, key);
    }
}
