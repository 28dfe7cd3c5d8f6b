//! A template's completion time, as `/status` and the commands give it. `page/page.js` words it in the same way.

use std::time::Duration;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use super::outbox::TemplateProgress;
use super::summary::format_duration;
use crate::outbox::Completion;
use crate::outbox::clock::format_rfc3339;

/// The outlook for a template's requests that no pause or circuit breaker blocks.
#[derive(Default, Serialize, Deserialize)]
pub struct CompletionStatus {
    /// `None` if there are none, or they are stalled.
    #[serde(rename = "through_in_ms")]
    pub drain_time_ms: Option<u64>,
    /// The same time in RFC 3339.
    pub completes_at: Option<String>,
    /// Set while their send window is closed.
    pub window_opens_at: Option<String>,
    /// That of their send window.
    pub time_zone: Option<String>,
    /// No attempt of the account succeeds at present.
    pub stalled: bool,
    /// Some of them will expire before their turn.
    pub will_expire: bool,
}

impl From<&Completion> for CompletionStatus {
    fn from(completion: &Completion) -> Self {
        Self {
            drain_time_ms: completion.drain_time.map(|time| time.as_millis().try_into().unwrap_or(u64::MAX)),
            completes_at: completion.time.map(format_rfc3339),
            window_opens_at: completion.opening_time.map(format_rfc3339),
            time_zone: completion.time_zone.clone(),
            stalled: completion.is_stalled,
            will_expire: completion.will_expire,
        }
    }
}

impl CompletionStatus {
    /// Formats one of its times like `Fri 15 Jan 18:10 CET`: in `zone`, or else the send window's or the system's.
    pub fn format_time(&self, time: &str, zone: Option<&TimeZone>) -> String {
        let window_zone = || TimeZone::get(self.time_zone.as_ref()?).ok();
        let zone = zone.cloned().or_else(window_zone).or_else(|| TimeZone::try_system().ok()).unwrap_or(TimeZone::UTC);
        let format = |time: Timestamp| time.to_zoned_datetime(zone).strftime("%a %-d %b %H:%M %Z").to_string();
        time.parse().map_or_default(format)
    }
}

/// When the template will have been sent, or what prevents that. Empty if nothing is queued.
pub fn describe_completion(row: &TemplateProgress, zone: Option<&TimeZone>) -> String {
    let TemplateProgress { blocked, paused, completion, .. } = row;
    let format_time = |time: &Option<String>| Some(completion.format_time(time.as_ref()?, zone));
    let drain_time = completion.drain_time_ms.map(|time| format_duration(Duration::from_millis(time)));
    let estimate = drain_time.zip(format_time(&completion.completes_at));
    let clauses = match blocked.first() {
        Some(blocked) => return format!("blocked by {} {}", blocked.status, blocked.code),
        None if *paused => return if estimate.is_some() { "partly paused" } else { "paused" }.into(),
        None => [
            format_time(&completion.window_opens_at).map(|time| format!("send window closed until {time}")),
            completion.stalled.then(|| "stalled".into()),
            estimate.map(|(drain_time, time)| format!("done in {drain_time}, on {time}")),
            completion.will_expire.then(|| "some will expire first".into()),
        ],
    };
    Vec::from_iter(clauses.into_iter().flatten()).join("; ")
}
