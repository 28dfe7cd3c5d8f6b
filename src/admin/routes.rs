//! Quota use by route, and the `cache` line for a route that is polled often.

use std::cmp::Reverse;

use http::Method;
use serde::{Deserialize, Serialize};

use crate::telemetry::{AccountStats, RouteLabels, RouteStats, Stats};
use crate::waspy::Route;

/// A route is polled often if its repeated reads take this fraction of the limit, and are at least `MIN_REPEAT_COUNT`.
const POLLING_LIMIT_DIVISOR: u32 = 20;
const MIN_REPEAT_COUNT: u32 = 3;

#[derive(Serialize, Deserialize)]
pub struct RouteStatus {
    pub method: String,
    pub route: String,
    /// Attempts in the last window.
    pub used: u32,
    pub attempts: u64,
    /// Responses from the attempt of an identical request.
    pub coalesced: u64,
    pub cached: u64,
    /// An entry for the `cache` setting, if the route is polled often and has none.
    pub suggested_cache: Option<String>,
}

impl RouteStatus {
    /// In descending order of `used`.
    pub(super) fn list_all(counts: &AccountStats, stats: &Stats) -> Vec<Self> {
        let mut rows: Vec<_> = counts.routes.iter().map(|(&labels, route)| Self::new(labels, route, stats)).collect();
        rows.sort_by_key(|row| Reverse(row.used));
        rows
    }

    fn new((method, route): RouteLabels, counts: &RouteStats, stats: &Stats) -> Self {
        let (config, [used, repeat_count]) = (stats.config(), stats.count_route_usage(counts));
        let needs_cache = repeat_count.min(used) >= (config.quota.limit / POLLING_LIMIT_DIVISOR).max(MIN_REPEAT_COUNT)
            && route != Route::Other.pattern()
            && !config.cache.iter().any(|rule| rule.matches(&Method::GET, route));
        Self {
            method: method.into(),
            route: route.into(),
            used,
            attempts: counts.attempts,
            coalesced: counts.coalesced,
            cached: counts.cached,
            suggested_cache: needs_cache.then(|| format!("- {{ route: \"{method} {route}\", ttl: 30s }}")),
        }
    }
}
