//! One account's cached responses: what is stored, for how long, and what invalidates it.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, StatusCode};

use super::control::{CacheControl, mark_hit, mark_reused};
use super::key::ReadKey;
use crate::config::CacheRule;
use crate::schedule::{KeyId, Time, TtlCache};
use crate::upstream::UpstreamRequest;
use crate::waspy::{UpstreamResponse, is_read, normalize_path};

/// `TtlCache` keeps two generations, and each can exceed this by one entry, so an account has at most 16 MiB.
const GENERATION_BYTES: usize = 7 << 20;
const MAX_ENTRY_BYTES: usize = 1 << 20;
/// Upper estimates of the memory for an entry's slot in the table, and for a header besides its text.
const ENTRY_OVERHEAD_BYTES: usize = 1024;
const HEADER_OVERHEAD_BYTES: usize = 256;

pub struct ResponseCache {
    routes: Vec<CachedRoute>,
    entries: TtlCache<ReadKey, CacheEntry>,
    /// When an attempt last got 401. The response of one that was in flight then is not stored.
    last_unauthorized: Time,
}

struct CachedRoute {
    rule: CacheRule,
    /// The responses of attempts that had started by this time are invalid.
    invalidated: Time,
}

struct CacheEntry {
    response: UpstreamResponse,
    api_key: KeyId,
    /// When its attempt started.
    fetched: Time,
}

impl Default for ResponseCache {
    fn default() -> Self {
        let entries = TtlCache::with_capacity(GENERATION_BYTES);
        Self { routes: Vec::new(), entries, last_unauthorized: Time::DISTANT_PAST }
    }
}

impl ResponseCache {
    /// Applies `rules`. If they have changed, it drops every entry, and invalidates the reads in flight.
    pub fn reconfigure(&mut self, now: Time, rules: &[CacheRule]) {
        if !self.routes.iter().map(|route| &route.rule).eq(rules) {
            let routes = rules.iter().map(|rule| CachedRoute { rule: rule.clone(), invalidated: now }).collect();
            *self = Self { routes, ..Self::default() };
        }
    }

    /// The time after which an attempt must have started for its response to serve `request`. `None` if its route is
    /// not cached.
    pub fn get_freshness_bound(&self, now: Time, request: &UpstreamRequest, control: CacheControl) -> Option<Time> {
        let route = self.find_route(request)?;
        Some(route.invalidated.max(now - route.rule.ttl.min(control.max_age)))
    }

    /// The response to `request`, with `Age` and `Cache-Status`, if a fresh one is stored.
    pub fn get_response(
        &self,
        now: Time,
        request: &UpstreamRequest,
        key: ReadKey,
        control: CacheControl,
    ) -> Option<UpstreamResponse> {
        let bound = self.get_freshness_bound(now, request, control)?;
        let entry = self.entries.get(now, &key).filter(|entry| entry.fetched > bound)?;
        let (mut response, age) = (entry.response.clone(), now - entry.fetched);
        mark_reused(&mut response.headers, age);
        mark_hit(&mut response.headers, self.find_route(request)?.rule.ttl.saturating_sub(age));
        Some(response)
    }

    /// If `request` is a write, invalidates the routes of its collection, and their reads in flight. Call it before and
    /// after each attempt, since Waspy may apply the write at any time between.
    pub fn invalidate_collection(&mut self, now: Time, request: &UpstreamRequest) {
        if self.routes.is_empty() || is_read(&request.method) {
            return;
        }
        let path = normalize_path(request.target.path());
        for route in self.routes.iter_mut().filter(|route| route.is_affected_by(&path)) {
            route.invalidated = now;
        }
    }

    /// Records the response of an attempt that began at `started`. Returns whether it was stored.
    pub fn record_response(
        &mut self,
        started: Time,
        now: Time,
        request: &UpstreamRequest,
        api_key: KeyId,
        response: &UpstreamResponse,
    ) -> bool {
        if response.status == StatusCode::UNAUTHORIZED {
            self.last_unauthorized = now;
            self.entries.retain(|entry| entry.api_key != api_key);
        }
        let Some(route) = self.find_route(request) else { return false };
        let Some(key) = ReadKey::from_request(request) else { return false };
        // Responses can arrive out of order.
        if self.entries.get(now, &key).is_some_and(|entry| entry.fetched > started) {
            return false;
        }
        let (size, expiry) = (estimate_entry_size(response), started + route.rule.ttl);
        let is_storable = response.status == StatusCode::OK
            && started > route.invalidated.max(self.last_unauthorized)
            && size <= MAX_ENTRY_BYTES
            && CacheControl::parse(&request.headers).may_store;
        if is_storable {
            let entry = CacheEntry { response: copy_response(response), api_key, fetched: started };
            self.entries.insert_with_weight(key, entry, expiry, size);
        } else if response.is_final() {
            // A client has seen a newer response, such as a 404.
            self.entries.remove(&key);
        }
        is_storable
    }

    /// Drops the expired entries, and returns the time until the last of the others expires.
    pub fn sweep(&mut self, now: Time) -> Option<Duration> {
        self.entries.sweep(now).map(|expiry| expiry - now)
    }

    /// The first rule that matches applies.
    fn find_route(&self, request: &UpstreamRequest) -> Option<&CachedRoute> {
        self.routes.iter().find(|route| route.rule.matches(&request.method, request.target.path()))
    }
}

impl CachedRoute {
    /// Whether a write to `path` names one of this route's collections, which are its literal segments after
    /// `/api/v2`. A route that starts with a parameter can be in any collection.
    fn is_affected_by(&self, path: &str) -> bool {
        let mut segments = self.rule.route.iter().flat_map(|pattern| pattern.path.split('/').skip(3)).peekable();
        segments.peek().is_none_or(|first| first.starts_with(':'))
            || segments.any(|collection| path.split('/').any(|segment| segment.eq_ignore_ascii_case(collection)))
    }
}

fn estimate_entry_size(response: &UpstreamResponse) -> usize {
    let header_sizes =
        response.headers.iter().map(|(name, value)| name.as_str().len() + value.len() + HEADER_OVERHEAD_BYTES);
    // The allocator rounds a size up by at most a quarter.
    ENTRY_OVERHEAD_BYTES + header_sizes.sum::<usize>() + response.body.len() * 5 / 4
}

/// A deep copy. The original's headers keep a connection's read buffer allocated, and its body counts against
/// `queue.max_bytes`.
fn copy_response(response: &UpstreamResponse) -> UpstreamResponse {
    let headers = response.headers.iter();
    let headers =
        headers.filter_map(|(name, value)| Some((name.clone(), HeaderValue::from_bytes(value.as_bytes()).ok()?)));
    UpstreamResponse::new(response.status, headers.collect(), Bytes::copy_from_slice(&response.body))
}
