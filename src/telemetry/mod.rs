//! Logging, and the counters behind the admin pages.

mod advisor;
mod log;
mod log_writer;
mod losses;
mod request;
mod routes;
mod stats;
mod templates;
mod time_series;

pub(crate) use log::init_logs;
pub(crate) use losses::{LossReason, LossStats, MIN_CLIENT_TIMEOUT};
pub(crate) use request::{CallerLabels, RequestRecord, RequestResult};
pub(crate) use routes::{ReadSource, RouteLabels, RouteStats};
pub use stats::Stats;
pub(crate) use stats::{AccountStats, CallerStats, RecentFailure};
pub(crate) use templates::{MAX_TEMPLATES, OTHER_TEMPLATES, TemplateStats, sanitize_template_name};
