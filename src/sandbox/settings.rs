//! The sandbox's flags.

use std::time::Duration;

use super::faults::{Faults, Outage};
use super::limiter::LimiterAlgorithm;
use super::webhooks::parse_webhook_url;

#[derive(Clone, Debug, clap::Parser)]
pub struct SandboxSettings {
    /// Requests allowed in a window
    #[arg(long, default_value_t = 120)]
    pub limit: u32,
    /// The limiter's window
    #[arg(long, default_value = "60s", value_parser = parse_duration)]
    pub window: Duration,
    /// How the limiter counts
    #[arg(long, value_enum, default_value_t = LimiterAlgorithm::FirstHit)]
    pub reading: LimiterAlgorithm,
    /// How long each response takes
    #[arg(long, default_value = "0s", value_parser = parse_duration)]
    pub latency: Duration,
    /// The maximum time that an idempotency key stays locked [default: half the window]
    #[arg(long, value_parser = parse_duration)]
    pub lock: Option<Duration>,
    #[command(flatten)]
    pub faults: Faults,
    /// The same seed gives the same faults to the same order of requests
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// Respond to everything with an HTML 503 for a time, such as 10s+1m; may be repeated
    #[arg(long = "outage", value_name = "START+LENGTH")]
    pub outages: Vec<Outage>,
    /// POST each accepted message's status to this http:// URL
    #[arg(long, value_name = "URL", value_parser = parse_webhook_url)]
    pub webhook_url: Option<http::Uri>,
    /// Each webhook waits for a random time up to this
    #[arg(long, default_value = "2s", value_parser = parse_duration)]
    pub webhook_delay: Duration,
}

impl SandboxSettings {
    pub(super) fn lock_duration(&self) -> Duration {
        self.lock.unwrap_or(self.window / 2)
    }

    /// How long an attempt takes under the fault `slow`.
    pub(super) fn slow_duration(&self) -> Duration {
        self.lock_duration() * 3
    }
}

impl Default for SandboxSettings {
    fn default() -> Self {
        clap::Parser::parse_from(["sandbox"])
    }
}

pub fn parse_duration(text: &str) -> Result<Duration, Box<dyn std::error::Error + Send + Sync>> {
    let duration = humantime::parse_duration(text)?;
    if duration > Duration::from_hours(24 * 365) { Err("write a year or less".into()) } else { Ok(duration) }
}
