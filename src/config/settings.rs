//! Every setting, as `key: Type as Field = default`. That one line gives it a key in the file, a variable, a line in
//! `waspy-proxy check`, and an entry in a reload's log. Document it in `config/waspy-proxy.yaml`.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use http::{Method, Uri};
use jiff::tz::TimeZone;

use super::callback::CallbackUrl;
use super::field::{List, Section, Setting, section};
use super::pattern::{CallPattern, ReadPattern};
use super::postgres_url::PostgresUrl;
use super::types::{OutboxAfter, Priority, RedisServer, StoreLocation};
use super::value::{Address, Count, MAX_COUNT, Name, Origin, PaceSyntax, RedisUrl, Sha256, Size, TimeSpan, Variable};
use super::weekly_hours::WeeklyHours;

/// The account of every API key that the settings do not assign to another.
pub const DEFAULT_ACCOUNT: &str = "default";

section! {
    /// The settings in effect. Serializing them redacts the secrets.
    #[derive(Clone, Debug)]
    pub struct Config from ConfigSource {
        /// `host:port`, where the host may be a name.
        listen: String as Setting<Address> = "localhost:8120".into(),
        admin_listen: String as Setting<Address> = "localhost:8121".into(),
        shutdown_grace: Duration as Setting<TimeSpan<0>> = Duration::from_secs(9),
        upstream: UpstreamConfig as Section<UpstreamSource>,
        quota: QuotaConfig as Section<QuotaSource>,
        queue: QueueConfig as Section<QueueSource>,
        retry: RetryConfig as Section<RetrySource>,
        outbox: OutboxConfig as Section<OutboxSource>,
        redis: RedisConfig as Section<RedisSource>,
        callers: Vec<CallerConfig> as List<Section<CallerSource>>,
        templates: Vec<TemplateConfig> as List<Section<TemplateSource>>,
        cache: Vec<CacheRule> as List<Section<CacheSource>>,
    }
    not_in_file {
        /// One warning for each variable that was ignored.
        warnings: Vec<String>,
    }
}

section! {
    #[derive(Clone, Debug)]
    pub struct UpstreamConfig from UpstreamSource {
        /// Scheme and authority only.
        url: Uri as Setting<Origin> = Uri::from_static("https://api.waspytech.com"),
        timeout: Duration as Setting<TimeSpan<1>> = Duration::from_secs(30),
        ca_file: Option<PathBuf> as Setting<PathBuf>,
        /// As `ca_file`, but the certificates themselves, for platforms that have only variables.
        ca_pem: Option<String> as Setting<String>,
    }
}

section! {
    #[derive(Clone, Copy, Debug)]
    pub struct QuotaConfig from QuotaSource {
        limit: u32 as Setting<Count<1>> = 120,
        window: Duration as Setting<TimeSpan<10>> = Duration::from_secs(60),
        /// Always below `limit`.
        reserve: u32 as Setting<Count<0>> = limit / 10,
        /// Attempts per second.
        pace: f64 as Setting<PaceSyntax> = compute_default_pace(limit, window),
    }
}

section! {
    #[derive(Clone, Copy, Debug)]
    pub struct QueueConfig from QueueSource {
        max_wait: Duration as Setting<TimeSpan<1>> = Duration::from_secs(270),
        max_requests: usize as Setting<Count<1, usize>> = 10_000,
        max_bytes: usize as Setting<Size<usize>> = 256 << 20,
        /// Never above `max_bytes`.
        max_body: usize as Setting<Size<usize>> = max_bytes.min(32 << 20),
    }
}

section! {
    #[derive(Clone, Debug)]
    pub struct RetryConfig from RetrySource {
        /// May be empty; none is zero.
        delays: Vec<Duration> as List<Setting<TimeSpan<1>>> = [1, 2, 4, 8].map(Duration::from_secs).into(),
        also: Vec<CallPattern> as List<Setting<CallPattern>>,
        remember: Duration as Setting<TimeSpan<0>> = Duration::from_mins(30),
    }
}

section! {
    /// When a request is stored, where, and for how long.
    #[derive(Clone)]
    pub struct OutboxConfig from OutboxSource {
        after: OutboxAfter as Setting<OutboxAfter> = OutboxAfter::Auto,
        /// `None` selects the default location.
        store: Option<StoreLocation> as Setting<StoreLocation>,
        /// No attempt starts later than this after a request's arrival.
        expires: Duration as Setting<TimeSpan<1>> = Duration::from_hours(12),
        /// Replaces `expires`, if shorter, for a message that was kept after its client disconnected without a receipt.
        disconnect_expires: Duration as Setting<TimeSpan<1>> = Duration::from_mins(15),
        /// The retention of a request that has ended.
        keep: Duration as Setting<TimeSpan<0>> = Duration::from_hours(7 * 24),
        max_bytes: u64 as Setting<Size<u64>> = 1 << 30,
        /// Gets a POST for each stored request that reaches a final state.
        callback_url: Option<CallbackUrl> as Setting<CallbackUrl>,
    }
    not_in_file {
        /// From `WASPY_PROXY_OUTBOX_KEY`. Always set if the store is PostgreSQL.
        key: Option<[u8; 32]>,
        /// From `WASPY_PROXY_OUTBOX_CALLBACK_SECRET`. Empty unless there is a `callback_url`.
        callback_secret: Vec<u8>,
    }
}

section! {
    #[derive(Clone, Debug)]
    pub struct RedisConfig from RedisSource {
        url: Option<RedisServer> as Setting<RedisUrl>,
        prefix: String as Setting<Name> = "waspy-proxy".into(),
    }
}

section! {
    #[derive(Clone, Debug)]
    pub struct CallerConfig from CallerSource {
        /// Required.
        name: String as Setting<Name>,
        /// The variable that contains the API key.
        key_env: Option<String> as Setting<Variable>,
        /// Of the API key alone, without `Bearer `. Computed from `key_env` if that is set, and required otherwise.
        key_sha256: [u8; 32] as Setting<Sha256>,
        account: String as Setting<Name> = DEFAULT_ACCOUNT.into(),
        priority: Option<Priority> as Setting<Priority>,
        max_wait: Option<Duration> as Setting<TimeSpan<1>>,
        /// Overrides `outbox.after`.
        outbox_after: Option<OutboxAfter> as Setting<OutboxAfter>,
        /// Overrides `outbox.callback_url`, for every key with this name.
        callback_url: Option<CallbackUrl> as Setting<CallbackUrl>,
        /// Overrides `outbox.expires`.
        expires: Option<Duration> as Setting<TimeSpan<1>>,
    }
}

section! {
    #[derive(Clone, Debug)]
    pub struct TemplateConfig from TemplateSource {
        /// Required.
        name: String as Setting<Name>,
        priority: Option<Priority> as Setting<Priority>,
        max_wait: Option<Duration> as Setting<TimeSpan<1>>,
        /// Overrides the caller's, and `outbox.after`.
        outbox_after: Option<OutboxAfter> as Setting<OutboxAfter>,
        /// Overrides the caller's, and `outbox.expires`.
        expires: Option<Duration> as Setting<TimeSpan<1>>,
        /// Identical bodies are delivered once in Waspy's 24 hours, whichever caller sends them.
        once: bool as Setting<bool>,
        /// No attempt starts outside it.
        send_window: Option<WeeklyHours> as Setting<WeeklyHours>,
        /// Set if and only if `send_window` is.
        time_zone: Option<TimeZone> as Setting<TimeZone>,
    }
}

section! {
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct CacheRule from CacheSource {
        /// Required.
        route: Option<CallPattern> as Setting<ReadPattern>,
        /// Required.
        ttl: Duration as Setting<TimeSpan<1>>,
    }
}

/// Fast enough to use `limit` in a twentieth of `window`, and at least 40.
/// So 120 a minute gives 40 per second, and 10,000 a minute gives 3,333.
fn compute_default_pace(limit: u32, window: Duration) -> f64 {
    (20.0 * f64::from(limit) / window.as_secs_f64()).round().clamp(40.0, f64::from(MAX_COUNT))
}

impl Config {
    /// The name of the server through which replicas share the quota, if they do.
    pub fn get_coordination_backend(&self) -> Option<&'static str> {
        self.redis.url.as_ref().map(|_| "Redis").or(self.outbox.get_postgres_url().map(|_| "PostgreSQL"))
    }

    /// The time to live of a stored request of `template`, whose caller has `caller_expires`.
    pub fn get_expiry(&self, template: &str, caller_expires: Option<Duration>) -> Duration {
        let listed = self.templates.iter().find(|listed| listed.name == template);
        listed.and_then(|listed| listed.expires).or(caller_expires).unwrap_or(self.outbox.expires)
    }

    /// Whether `outbox.after` or any `outbox_after` is a duration.
    pub fn has_outbox_delay(&self) -> bool {
        let callers = self.callers.iter().map(|caller| caller.outbox_after);
        let overrides = callers.chain(self.templates.iter().map(|template| template.outbox_after));
        overrides.flatten().chain([self.outbox.after]).any(|after| after.duration().is_some())
    }
}

impl CacheRule {
    pub fn matches(&self, method: &Method, path: &str) -> bool {
        self.route.as_ref().is_some_and(|pattern| pattern.matches(method, path))
    }
}

impl OutboxConfig {
    /// The store's URL, if the store is PostgreSQL.
    pub fn get_postgres_url(&self) -> Option<&PostgresUrl> {
        match &self.store {
            Some(StoreLocation::Postgres(url)) => Some(url),
            _ => None,
        }
    }
}

/// The serialized form, which omits `key` and `callback_secret`.
impl fmt::Debug for OutboxConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&serde_json::to_string(self).map_err(|_| fmt::Error)?)
    }
}
