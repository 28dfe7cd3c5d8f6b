//! The syntax of each scalar type, which is the same in the file and in a variable.

use std::marker::PhantomData;
use std::net::Ipv6Addr;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use http::Uri;
use jiff::tz::TimeZone;
use redis::{ConnectionAddr, ConnectionInfo};
use serde_yaml::Value as Yaml;

use super::error::REDACTED;
use super::parse_time_zone;
use super::pattern::CallPattern;
use super::types::{OutboxAfter, Priority, RedisServer, StoreLocation};
use super::weekly_hours::WeeklyHours;

const MAX_DURATION: Duration = Duration::from_hours(30 * 24);
pub const MAX_COUNT: u32 = 1_000_000_000;
const MAX_SIZE: u64 = 1 << 40;

/// How a value is written.
pub trait Syntax {
    type Value;

    /// `text` is trimmed and not empty. The error names the cause and the fix, and may quote the input only as `{text:?}`,
    /// which is redacted if it may contain a secret.
    fn parse(text: &str) -> Result<Self::Value, String>;

    /// The inverse of `parse`, except that secrets are redacted.
    fn to_yaml(value: &Self::Value) -> Yaml;
}

/// A duration of at least `MIN_MS` milliseconds.
pub struct TimeSpan<const MIN_MS: u64>;

impl<const MIN_MS: u64> Syntax for TimeSpan<MIN_MS> {
    type Value = Duration;

    fn parse(text: &str) -> Result<Duration, String> {
        match humantime::parse_duration(text) {
            Ok(duration) if (Duration::from_millis(MIN_MS)..=MAX_DURATION).contains(&duration) => Ok(duration),
            Ok(_) => Err(format!("{text:?} is out of range; write a duration from {MIN_MS}ms to 30d")),
            Err(_) if text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') => {
                Err(format!("{text:?} has no unit; write \"{text}s\" for seconds"))
            }
            Err(_) => Err(format!("{text:?} is not a duration; write one like \"250ms\", \"60s\" or \"2h\"")),
        }
    }

    fn to_yaml(duration: &Duration) -> Yaml {
        humantime::format_duration(*duration).to_string().into()
    }
}

/// A whole number of at least `MIN`.
pub struct Count<const MIN: u32, T = u32>(PhantomData<T>);

impl<const MIN: u32, T: Copy + TryFrom<u32> + Into<Yaml>> Syntax for Count<MIN, T> {
    type Value = T;

    fn parse(text: &str) -> Result<T, String> {
        let count = text.replace('_', "").parse().ok().filter(|count| (MIN..=MAX_COUNT).contains(count));
        count
            .and_then(|count| T::try_from(count).ok())
            .ok_or_else(|| format!("{text:?} is not a count; write a whole number from {MIN} to {MAX_COUNT}"))
    }

    fn to_yaml(count: &T) -> Yaml {
        (*count).into()
    }
}

pub struct PaceSyntax;

impl Syntax for PaceSyntax {
    type Value = f64;

    fn parse(text: &str) -> Result<f64, String> {
        let pace = text.replace('_', "").parse().ok().filter(|pace| (0.001..=f64::from(MAX_COUNT)).contains(pace));
        pace.ok_or_else(|| format!("{text:?} is not a pace; write attempts a second, from 0.001 to {MAX_COUNT}"))
    }

    fn to_yaml(pace: &f64) -> Yaml {
        if pace.fract() == 0.0 { (*pace as u64).into() } else { (*pace).into() }
    }
}

/// A number of bytes.
pub struct Size<T>(PhantomData<T>);

impl<T: Copy + TryFrom<u64> + TryInto<u64>> Syntax for Size<T> {
    type Value = T;

    fn parse(text: &str) -> Result<T, String> {
        let bytes = text.parse::<ByteSize>().ok().map(|size| size.0);
        let bytes = bytes.filter(|bytes| (1..=MAX_SIZE).contains(bytes)).and_then(|bytes| bytes.try_into().ok());
        bytes.ok_or_else(|| format!("{text:?} is not a size from 1B to 1TiB; write one like \"32MiB\""))
    }

    fn to_yaml(bytes: &T) -> Yaml {
        let size = ByteSize((*bytes).try_into().unwrap_or(MAX_SIZE));
        let rounded = size.to_string().replace(".0", "").replace(' ', "");
        if rounded.parse() == Ok(size) { rounded.into() } else { format!("{}B", size.0).into() }
    }
}

/// `host:port` to listen on.
pub struct Address;

impl Syntax for Address {
    type Value = String;

    fn parse(text: &str) -> Result<String, String> {
        match text.rsplit_once(':') {
            Some((host, port)) if is_host(host) && port.parse::<u16>().is_ok() => Ok(text.to_ascii_lowercase()),
            _ => Err(format!(
                "{text:?} is not a host and a port; write \"localhost:8120\", or \"0.0.0.0:8120\" to serve other machines"
            )),
        }
    }

    fn to_yaml(text: &String) -> Yaml {
        text.as_str().into()
    }
}

fn is_host(host: &str) -> bool {
    match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c)),
    }
}

/// The upstream's scheme and authority. Callers supply the path, so Waspy's base path is accepted and dropped.
pub struct Origin;

impl Syntax for Origin {
    type Value = Uri;

    fn parse(text: &str) -> Result<Uri, String> {
        let lowercase = text.to_ascii_lowercase();
        let origin = lowercase.trim_end_matches('/');
        let origin = origin.strip_suffix("/api/v2").unwrap_or(origin);
        let url = origin.parse::<Uri>().ok().filter(|url| {
            let (Some(scheme @ ("http" | "https")), Some(host)) = (url.scheme_str(), url.host()) else { return false };
            let port = url.port_u16().map(|port| format!(":{port}")).unwrap_or_default();
            is_host(host) && origin == format!("{scheme}://{host}{port}")
        });
        url.ok_or_else(|| format!("{text:?} is not just a scheme and a host; write \"https://api.waspytech.com\""))
    }

    fn to_yaml(url: &Uri) -> Yaml {
        url.to_string().trim_end_matches('/').into()
    }
}

pub struct RedisUrl;

impl Syntax for RedisUrl {
    type Value = RedisServer;

    /// The URL contains the password, so no part of it is quoted.
    fn parse(text: &str) -> Result<RedisServer, String> {
        let parse_url = || {
            let (scheme, rest) = text.split_once("://")?;
            let tls = match scheme.to_ascii_lowercase().as_str() {
                "redis" | "valkey" => false,
                "rediss" | "valkeys" => true,
                _ => return None,
            };
            // The proxy adds TLS itself, so that Redis is verified against the same roots as Waspy.
            let info: ConnectionInfo = format!("redis://{rest}").parse().ok()?;
            let ConnectionAddr::Tcp(host, port) = info.addr().clone() else { return None };
            Some(RedisServer { host, port, tls, login: info.redis_settings().clone() })
        };
        let hint = "write \"redis://host:6379\", or \"rediss://…\" for TLS, and percent-encode any password";
        parse_url()
            .filter(|server| u16::try_from(server.login.db()).is_ok())
            .ok_or_else(|| format!("not a Redis URL; {hint}"))
    }

    fn to_yaml(_: &RedisServer) -> Yaml {
        REDACTED.into()
    }
}

pub struct Sha256;

impl Syntax for Sha256 {
    type Value = [u8; 32];

    fn parse(text: &str) -> Result<[u8; 32], String> {
        hex::FromHex::from_hex(text)
            .map_err(|_| "not 64 hex digits; write the digits that `printf %s \"$KEY\" | sha256sum` prints".into())
    }

    fn to_yaml(hash: &[u8; 32]) -> Yaml {
        format!("{}…", hex::encode(&hash[..4])).into()
    }
}

/// The name of an environment variable.
pub struct Variable;

impl Syntax for Variable {
    type Value = String;

    fn parse(text: &str) -> Result<String, String> {
        if text.starts_with("wspy_") || !text.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c)) {
            return Err("not a variable's name; put the key in a variable and write its bare name, like CRM_KEY".into());
        }
        Ok(text.into())
    }

    fn to_yaml(text: &String) -> Yaml {
        text.as_str().into()
    }
}

/// A name that pages, logs and Redis will show.
pub struct Name;

impl Syntax for Name {
    type Value = String;

    fn parse(text: &str) -> Result<String, String> {
        if text.starts_with("wspy_") {
            return Err("looks like an API key, and names are shown; choose another name".into());
        }
        if text.len() > 512 || text.contains(char::is_control) {
            return Err("not a name; write one line of at most 512 bytes".into());
        }
        Ok(text.into())
    }

    fn to_yaml(text: &String) -> Yaml {
        text.as_str().into()
    }
}

/// 32 bytes in hex.
pub fn parse_encryption_key(text: &str) -> Result<[u8; 32], String> {
    hex::FromHex::from_hex(text).map_err(|_| "not 64 hex digits; make a key with `openssl rand -hex 32`".into())
}

impl Syntax for OutboxAfter {
    type Value = Self;

    fn parse(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "never" => Ok(Self::Never),
            _ => {
                TimeSpan::<0>::parse(text).map(Self::Wait).map_err(|error| format!("{error}, or \"auto\" or \"never\""))
            }
        }
    }

    fn to_yaml(after: &Self) -> Yaml {
        match after {
            Self::Auto => "auto".into(),
            Self::Never => "never".into(),
            Self::Wait(duration) => TimeSpan::<0>::to_yaml(duration),
        }
    }
}

impl Syntax for StoreLocation {
    type Value = Self;

    /// A URL contains the password, so no part of it is quoted. Nor is it accepted as a path, which is printed.
    fn parse(text: &str) -> Result<Self, String> {
        match text.split_once("://").map(|(scheme, _)| scheme.to_ascii_lowercase()).as_deref() {
            Some("postgres" | "postgresql") => text.parse().map(Self::Postgres),
            None if !is_connection_string(text) => Ok(Self::File(text.into())),
            _ => Err("neither a file nor PostgreSQL; write a path, or a URL like \"postgres://host/database\"".into()),
        }
    }

    fn to_yaml(store: &Self) -> Yaml {
        match store {
            Self::File(path) => PathBuf::to_yaml(path),
            Self::Postgres(_) => format!("postgres://{REDACTED}").into(),
        }
    }
}

/// Such as `host=db password=…`, or a URL that lacks its scheme or a slash.
fn is_connection_string(text: &str) -> bool {
    let text = text.to_ascii_lowercase();
    let has_password = text.split_once('@').is_some_and(|(user, _)| user.contains(':') && !user.contains('\\'));
    has_password || ["host=", "password=", "postgres:", "postgresql:"].iter().any(|word| text.contains(word))
}

impl Syntax for bool {
    type Value = Self;

    fn parse(text: &str) -> Result<Self, String> {
        text.to_ascii_lowercase().parse().map_err(|_| format!("{text:?} is neither true nor false; write one of those"))
    }

    fn to_yaml(value: &Self) -> Yaml {
        (*value).into()
    }
}

impl Syntax for String {
    type Value = Self;

    fn parse(text: &str) -> Result<Self, String> {
        Ok(text.into())
    }

    fn to_yaml(text: &String) -> Yaml {
        text.as_str().into()
    }
}

impl Syntax for PathBuf {
    type Value = Self;

    fn parse(text: &str) -> Result<Self, String> {
        Ok(text.into())
    }

    fn to_yaml(path: &Self) -> Yaml {
        path.to_string_lossy().into()
    }
}

impl Syntax for Priority {
    type Value = Self;

    fn parse(text: &str) -> Result<Self, String> {
        text.parse()
    }

    fn to_yaml(priority: &Self) -> Yaml {
        match priority {
            Self::Live => "live".into(),
            Self::Bulk => "bulk".into(),
        }
    }
}

impl Syntax for TimeZone {
    type Value = Self;

    fn parse(text: &str) -> Result<Self, String> {
        parse_time_zone(text)
    }

    fn to_yaml(zone: &Self) -> Yaml {
        zone.iana_name().unwrap_or_default().into()
    }
}

impl Syntax for WeeklyHours {
    type Value = Self;

    fn parse(text: &str) -> Result<Self, String> {
        text.parse()
    }

    fn to_yaml(hours: &Self) -> Yaml {
        hours.to_string().into()
    }
}

impl Syntax for CallPattern {
    type Value = Self;

    fn parse(text: &str) -> Result<Self, String> {
        text.parse()
    }

    fn to_yaml(pattern: &Self) -> Yaml {
        pattern.to_string().into()
    }
}
