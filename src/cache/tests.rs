//! The cache's memory bound. `tests/virtual_time/reads/` tests its behaviour.

use std::time::Duration;

use http::{HeaderMap, Method, StatusCode};

use super::{CacheControl, ReadKey, ResponseCache};
use crate::config::Config;
use crate::schedule::{KeyId, Time};
use crate::upstream::UpstreamRequest;
use crate::waspy::{RetrySafety, Route, UpstreamResponse};

fn build_request(index: usize) -> UpstreamRequest {
    UpstreamRequest {
        method: Method::GET,
        target: format!("/api/v2/contacts/{index}").parse().unwrap(),
        headers: HeaderMap::new(),
        body: "".into(),
        route: Route::Contact,
        retry_safety: RetrySafety::Idempotent,
    }
}

/// Offers `count` responses of `body_size` bytes to a cache, and returns the indexes of those that it then serves.
fn list_retained(count: usize, body_size: usize) -> Vec<usize> {
    let config = Config::from_yaml("cache: [{ route: 'GET /api/v2/contacts/:id', ttl: 1h }]").unwrap();
    let (mut cache, now) = (ResponseCache::default(), Time::ZERO + Duration::from_secs(1));
    cache.reconfigure(Time::ZERO, &config.cache);
    let response = UpstreamResponse::from_json(StatusCode::OK, vec![b' '; body_size].into(), false);
    for index in 0..count {
        cache.record_response(now, now, &build_request(index), KeyId([0; 16]), &response);
    }
    let is_served = |index: &usize| {
        let request = build_request(*index);
        let key = ReadKey::from_request(&request).unwrap();
        cache.get_response(now, &request, key, CacheControl::parse(&request.headers)).is_some()
    };
    (0..count).filter(is_served).collect()
}

#[test]
fn oldest_entries_are_evicted_at_16_mib() {
    for body_size in [10_000, 800_000] {
        let count = 10 * (16 << 20) / body_size;
        let retained = list_retained(count, body_size);
        assert!((4 << 20..16 << 20).contains(&(retained.len() * body_size)), "{} entries", retained.len());
        assert_eq!(retained, Vec::from_iter(count - retained.len()..count));
    }
}

#[test]
fn response_over_entry_limit_is_not_stored() {
    assert!(list_retained(1, 1 << 20).is_empty());
}
