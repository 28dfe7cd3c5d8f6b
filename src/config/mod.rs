//! The settings: defaults, then a YAML file, then the environment. `settings.rs` declares each of them.
//!
//! Every value is validated and bounded here, so arithmetic on it elsewhere cannot overflow.

mod callback;
mod error;
mod field;
mod load;
mod pattern;
mod postgres_url;
mod reload;
mod settings;
#[cfg(test)]
mod tests;
mod time_zone;
mod types;
mod validate;
mod value;
mod variables;
mod weekly_hours;
mod yaml;

pub(crate) use callback::CallbackUrl;
pub(crate) use postgres_url::{PostgresUrl, TlsVerification};
pub(crate) use settings::{CacheRule, DEFAULT_ACCOUNT, QueueConfig, TemplateConfig, UpstreamConfig};
pub use settings::{Config, QuotaConfig};
pub(crate) use time_zone::parse_time_zone;
pub use types::{OutboxAfter, Priority, StoreLocation};
pub(crate) use types::{RedisServer, format_authority};
pub(crate) use weekly_hours::{MINUTES_PER_WEEK, WeeklyHours};
