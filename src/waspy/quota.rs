//! Reads `X-RateLimit-*` and `Retry-After`. A malformed value is ignored; of repeated ones, the strictest counts.

use std::time::Duration;

use http::header::{DATE, RETRY_AFTER};
use http::{HeaderMap, HeaderName};

const LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QuotaHeaders {
    pub limit: Option<u32>,
    pub remaining: Option<u32>,
    pub reset: Option<Duration>,
    pub retry_after: Option<Duration>,
}

impl QuotaHeaders {
    pub fn parse(headers: &HeaderMap) -> Self {
        let limit = list_values(headers, &LIMIT).filter_map(|text| text.parse().ok()).min();
        let remaining = list_values(headers, &REMAINING).filter_map(|text| text.parse().ok()).min();
        let parse_date = |text| {
            let sent = httpdate::parse_http_date(list_values(headers, &DATE).next()?).ok()?;
            httpdate::parse_http_date(text).ok()?.duration_since(sent).ok()
        };
        Self {
            limit: limit.filter(|&limit| limit > 0),
            remaining: remaining.filter(|&remaining| limit.is_none_or(|limit| limit > 0 && remaining <= limit)),
            reset: list_values(headers, &RESET).filter_map(parse_seconds).max(),
            retry_after: list_values(headers, &RETRY_AFTER)
                .filter_map(|text| parse_seconds(text).or_else(|| parse_date(text)))
                .max(),
        }
    }
}

/// Whether a header describes the quota at the time of its response.
pub fn is_quota_header(name: &HeaderName) -> bool {
    name.as_str().starts_with("x-ratelimit-")
}

fn list_values<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a str> + use<'a> {
    headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok())
}

fn parse_seconds(text: &str) -> Option<Duration> {
    Duration::try_from_secs_f64(text.parse::<f64>().ok()?.ceil()).ok()
}
