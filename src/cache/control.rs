//! The cache's headers: a request's `Cache-Control`, and a response's `Age` and `Cache-Status` (RFC 9211).

use std::time::Duration;

use http::header::{AGE, CACHE_CONTROL, CACHE_STATUS, PRAGMA};
use http::{HeaderMap, HeaderValue};

use crate::waspy::is_quota_header;

/// A request's directives for the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CacheControl {
    /// A cached response must be younger than this. Zero under `no-cache` and `no-store`.
    pub max_age: Duration,
    pub may_store: bool,
}

impl CacheControl {
    /// A malformed `max-age` counts as zero.
    pub fn parse(headers: &HeaderMap) -> Self {
        let values = headers.get_all(CACHE_CONTROL).iter().chain(headers.get_all(PRAGMA));
        let mut control = Self { max_age: Duration::MAX, may_store: true };
        for directive in values.filter_map(|value| value.to_str().ok()).flat_map(|value| value.split(',')) {
            let (name, argument) = directive.split_once('=').unwrap_or((directive, ""));
            let seconds = match name.trim().to_ascii_lowercase().as_str() {
                "max-age" => argument.trim().trim_matches('"').parse().unwrap_or(0),
                "no-cache" => 0,
                "no-store" => {
                    control.may_store = false;
                    0
                }
                _ => continue,
            };
            control.max_age = control.max_age.min(Duration::from_secs(seconds));
        }
        control
    }
}

/// Marks a response that was fetched `age` ago, and removes its quota headers, which are out of date.
pub fn mark_reused(headers: &mut HeaderMap, age: Duration) {
    for name in headers.keys().filter(|name| is_quota_header(name)).cloned().collect::<Vec<_>>() {
        headers.remove(name);
    }
    let upstream_age = headers.get(AGE).and_then(|value| value.to_str().ok()?.parse().ok()).unwrap_or(0);
    headers.insert(AGE, age.as_secs().saturating_add(upstream_age).into());
}

/// Marks a response to a cached route that Waspy has given. `is_collapsed` is whether it came from the attempt of
/// another request.
pub fn mark_forwarded(headers: &mut HeaderMap, control: CacheControl, is_collapsed: bool) {
    let status = match (control.max_age.is_zero(), is_collapsed) {
        (false, false) => "waspy-proxy; fwd=miss",
        (false, true) => "waspy-proxy; fwd=miss; collapsed",
        (true, false) => "waspy-proxy; fwd=request",
        (true, true) => "waspy-proxy; fwd=request; collapsed",
    };
    _ = headers.try_append(CACHE_STATUS, HeaderValue::from_static(status));
}

/// Marks a response from the cache, which expires after `remaining_ttl`.
pub(super) fn mark_hit(headers: &mut HeaderMap, remaining_ttl: Duration) {
    if let Ok(status) = HeaderValue::try_from(format!("waspy-proxy; hit; ttl={}", remaining_ttl.as_secs())) {
        _ = headers.try_append(CACHE_STATUS, status);
    }
}
