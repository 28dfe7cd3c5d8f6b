//! The real scheduler and deduplication index in virtual time, between modelled apps, Waspy and Redis.
//! Each run is determined by its seed and checks the invariants.
//! `SIMULATED_HOURS` sets the total duration of the random runs; `SEED` replays one.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod apps;
mod campaigns;
mod coordination;
mod dispatcher;
mod duplicates;
mod event_loop;
mod history;
mod outages;
mod outbox;
mod outcomes;
mod priorities;
mod random;
mod rate_limit;
mod reads;
mod replicas;
mod setup;
mod stalls;
mod suspension;
mod waspy;

use std::time::Duration;

use waspy_proxy::sandbox::limiter::LimiterAlgorithm;

const MINUTE: Duration = Duration::from_secs(60);
/// Excludes `Extending`, under which one client without backoff can block the account.
const NON_EXTENDING_ALGORITHMS: [LimiterAlgorithm; 3] =
    [LimiterAlgorithm::FirstHit, LimiterAlgorithm::Aligned, LimiterAlgorithm::Sliding];

fn secs(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}
