//! The one rule for which GETs are identical: the same target, and the same headers apart from those listed here.

use http::{HeaderName, HeaderValue, Method};
use ring::digest::{Context, SHA256};

use crate::upstream::UpstreamRequest;

/// Headers that identify a request or its client and cannot change the response, and those that `CacheControl` reads.
const IGNORED_HEADERS: [&str; 17] = [
    "b3",
    "baggage",
    "cache-control",
    "newrelic",
    "pragma",
    "request-context",
    "request-id",
    "sentry-trace",
    "traceparent",
    "tracestate",
    "uber-trace-id",
    "user-agent",
    "x-amzn-trace-id",
    "x-cloud-trace-context",
    "x-correlation-id",
    "x-request-id",
    "x-request-start",
];
const IGNORED_HEADER_PREFIXES: [&str; 2] = ["x-b3-", "x-datadog-"];

/// A SHA-256 hash, so that no client can construct a collision with the request of another API key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ReadKey([u8; 32]);

impl ReadKey {
    /// `None` unless `request` is a GET without a body.
    pub fn from_request(request: &UpstreamRequest) -> Option<Self> {
        if request.method != Method::GET || !request.body.is_empty() {
            return None;
        }
        let mut headers: Vec<_> = request.headers.iter().filter(|(name, value)| !is_ignored(name, value)).collect();
        // A stable sort, since the order of one header's values is significant.
        headers.sort_by_key(|(name, _)| name.as_str());
        let parts = headers.into_iter().flat_map(|(name, value)| [name.as_str().as_bytes(), value.as_bytes()]);
        let mut context = Context::new(&SHA256);
        context.update(request.target.as_str().as_bytes());
        for part in parts {
            // No target, name or value can contain a line feed.
            context.update(b"\n");
            context.update(part);
        }
        context.finish().as_ref().try_into().ok().map(Self)
    }

    /// A hash that is short enough for statistics.
    pub fn get_short_hash(self) -> u32 {
        u32::from_le_bytes(std::array::from_fn(|index| self.0[index]))
    }
}

fn is_ignored(name: &HeaderName, value: &HeaderValue) -> bool {
    match name.as_str() {
        // The proxy applies `wait` to each request separately.
        "prefer" => value.as_bytes().strip_prefix(b"wait=").is_some_and(|wait| wait.iter().all(u8::is_ascii_digit)),
        name => {
            IGNORED_HEADERS.contains(&name) || IGNORED_HEADER_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        }
    }
}
