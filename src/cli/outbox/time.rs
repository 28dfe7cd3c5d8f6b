//! Times as the commands read and print them.

use std::str::FromStr;
use std::time::Duration;

use jiff::Timestamp;
use jiff::civil::{DateTime, Time};
use jiff::tz::TimeZone;

use crate::outbox::clock;
use crate::outbox::store::Millis;

/// The value of `--since` or `--until`.
#[derive(Clone, Copy, Debug)]
pub enum TimeArgument {
    Ago(Duration),
    /// It has an offset, so no zone applies.
    Exact(Timestamp),
    /// A date alone is the start of that day.
    Civil(DateTime),
    Today(Time),
}

impl FromStr for TimeArgument {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        // jiff requires two digits for the hour, and would read `2027` as 20:27.
        let time = text.contains(':').then(|| text.parse().or_else(|_| format!("0{text}").parse()).ok()).flatten();
        (humantime::parse_duration(text.to_ascii_lowercase().trim_suffix("ago")).map(Self::Ago).ok())
            .or_else(|| text.parse().map(Self::Exact).ok())
            .or_else(|| text.parse().map(Self::Civil).ok())
            .or(time.map(Self::Today))
            .ok_or(r#"expected a duration such as 1h, or a time such as 14:30, 2027-01-08 or "2027-01-08 14:30""#)
    }
}

impl TimeArgument {
    pub fn resolve(self, now: Millis, zone: &TimeZone) -> Result<Millis, String> {
        let timestamp = match self {
            Self::Ago(duration) => return Ok(now - clock::millis(duration)),
            Self::Exact(timestamp) => Ok(timestamp),
            Self::Civil(time) => zone.to_timestamp(time),
            Self::Today(time) => Timestamp::from_millisecond(now)
                .and_then(|now| zone.to_timestamp(zone.to_datetime(now).date().to_datetime(time))),
        };
        timestamp.map(Timestamp::as_millisecond).map_err(|error| error.to_string())
    }
}

/// RFC 3339 in whole seconds, with the offset of `zone`, or else in UTC.
pub fn format_time(time: Millis, zone: Option<&TimeZone>) -> String {
    match (zone, Timestamp::from_millisecond(time)) {
        (Some(zone), Ok(timestamp)) => format!("{:.0}", timestamp.display_with_offset(zone.to_offset(timestamp))),
        _ => clock::format_rfc3339(time),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resolves_durations_and_times_in_zone() {
        let zone = TimeZone::get("America/Bogota").unwrap();
        // It is still 7 January in Bogotá.
        let now = "2027-01-08T02:00:00.5Z".parse::<Timestamp>().unwrap().as_millisecond();
        let expectations = [
            ("1h", "2027-01-07T20:00:00-05:00"),
            (" 90 Min ago", "2027-01-07T19:30:00-05:00"),
            ("9:05", "2027-01-07T09:05:00-05:00"),
            ("14:30:15", "2027-01-07T14:30:15-05:00"),
            ("2027-01-05", "2027-01-05T00:00:00-05:00"),
            ("2027-01-05 14:30", "2027-01-05T14:30:00-05:00"),
            ("2027-01-05T14:30:00Z", "2027-01-05T09:30:00-05:00"),
            ("2027-01-05T14:30:00+01:00", "2027-01-05T08:30:00-05:00"),
        ];
        for (text, expected) in expectations {
            let time = text.parse::<TimeArgument>().unwrap().resolve(now, &zone).unwrap();
            assert_eq!(format_time(time, Some(&zone)), expected, "{text}");
        }
        for text in ["", "14", "2027", "05/01/2027", "25:00", "yesterday"] {
            assert!(text.parse::<TimeArgument>().is_err(), "{text}");
        }
    }
}
