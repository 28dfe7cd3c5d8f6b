//! Lost requests: their reasons, and the setting that would have prevented each.

use std::time::Duration;

use super::request::{RequestRecord, RequestResult};
use super::stats::Stats;
use super::time_series::TimeSeries;
use crate::config::OutboxAfter;
use crate::waspy::Route;

/// A client that disconnects sooner never meant to wait for a response, and does not retry. It is a little under the
/// shortest timeout that apps set, and does not scale with `quota.window`.
pub const MIN_CLIENT_TIMEOUT: Duration = Duration::from_millis(900);
/// The suggested `outbox.after`, unless the client's timeout requires a shorter one.
const DEFAULT_SUGGESTED_DELAY: Duration = Duration::from_secs(10);

/// Why a client received neither a final response nor a receipt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LossReason {
    /// The client disconnected, usually on its timeout.
    Disconnected,
    /// The quota was exhausted, or the queue was full.
    Overloaded,
    /// Waspy was failing, or the proxy was shutting down.
    Unavailable,
    /// The request may have been delivered.
    OutcomeUnknown,
}

impl LossReason {
    pub const ALL: [Self; 4] = [Self::Disconnected, Self::Overloaded, Self::Unavailable, Self::OutcomeUnknown];

    /// Returns `None` if the request was not lost, or was invalid.
    pub(super) fn from_record(record: &RequestRecord) -> Option<Self> {
        match (record.result, record.status) {
            (RequestResult::Disconnected, _) if record.is_kept => None,
            (RequestResult::Disconnected, _) if record.attempts > 0 && record.elapsed < MIN_CLIENT_TIMEOUT => None,
            (RequestResult::Disconnected, _) => Some(Self::Disconnected),
            (RequestResult::NotSent, Some(429)) => Some(Self::Overloaded),
            (RequestResult::NotSent, Some(500..)) => Some(Self::Unavailable),
            (RequestResult::Unknown, _) => Some(Self::OutcomeUnknown),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Disconnected => "hung-up",
            Self::Overloaded => "no-room",
            Self::Unavailable => "unavailable",
            Self::OutcomeUnknown => "in-doubt",
        }
    }
}

/// The requests that one caller lost for one reason.
#[derive(Default)]
pub struct LossStats {
    /// Since the process started.
    pub total: u64,
    pub(super) series: TimeSeries,
    pub latest: LostRequest,
}

impl LossStats {
    pub(super) fn add(&mut self, slot: u64) {
        self.total += 1;
        self.series.increment(slot);
    }
}

/// The fields of a lost request that determine its remediation.
#[derive(Clone, Default)]
pub struct LostRequest {
    pub template: Option<String>,
    /// The message of the proxy's own envelope.
    pub cause: Option<String>,
    pub elapsed: Duration,
    /// Whether its route is one that `outbox.after` applies to.
    pub(super) sends_messages: bool,
    /// It is still sent, although its client saw an error.
    pub(super) is_kept: bool,
}

impl LostRequest {
    pub(super) fn new(record: &RequestRecord) -> Self {
        let routes = [Route::Messages, Route::Batch].map(Route::pattern);
        Self {
            template: record.template.map(String::from),
            cause: record.cause.map(String::from),
            elapsed: record.elapsed,
            is_kept: record.is_kept,
            sends_messages: record.method == "POST" && routes.contains(&record.route),
        }
    }

    /// The client's timeout, rounded to 0.1 s. It is meaningful only after a disconnect.
    pub fn get_timeout_seconds(&self) -> f64 {
        (self.elapsed.as_secs_f64() * 10.0).round() / 10.0
    }

    /// A sentence that names the setting to change.
    pub fn format_remediation(&self, reason: LossReason, caller: &str, stats: &Stats) -> String {
        match reason {
            LossReason::OutcomeUnknown => {
                "Find each in the log by its result, `unknown`, before you send it again.".into()
            }
            LossReason::Disconnected if self.sends_messages => {
                self.format_outbox_remediation(self.suggest_outbox_after(), caller, stats)
            }
            _ if self.sends_messages => self.format_outbox_remediation(DEFAULT_SUGGESTED_DELAY, caller, stats),
            LossReason::Disconnected => {
                "Raise its timeout, or set its max_wait below that, so that it receives the outcome of its request."
                    .into()
            }
            _ => "Raise queue.max_wait if the client's timeout allows, or send smaller bursts.".into(),
        }
    }

    /// Two thirds of the timeout, in whole seconds, leave time to store the message: 15 s gives 10s, and 2 s gives 1s.
    pub fn suggest_outbox_after(&self) -> Duration {
        Duration::from_secs(self.elapsed.as_secs_f64().round() as u64 * 2 / 3).min(DEFAULT_SUGGESTED_DELAY)
    }

    /// Names the most specific setting that applies to this request, since that overrides the others.
    fn format_outbox_remediation(&self, suggested_delay: Duration, caller: &str, stats: &Stats) -> String {
        let (config, has_store) = (stats.config(), stats.has_store.get());
        if self.is_kept && !has_store {
            return "Its messages are still sent while the proxy runs.".into();
        }
        let template = config.templates.iter().find(|listed| Some(&listed.name) == self.template.as_ref());
        let template = template.filter(|listed| listed.outbox_after.is_some() || listed.max_wait.is_some());
        let caller_override =
            config.callers.iter().find(|listed| listed.name == caller).and_then(|listed| listed.outbox_after);
        let seconds = suggested_delay.as_secs();
        let (after, setting) = match (template, caller_override) {
            (Some(template), _) => (
                template.outbox_after.and_then(OutboxAfter::duration),
                format!("`outbox_after: {seconds}s` on the template {}", template.name),
            ),
            (None, Some(after)) => (after.duration(), format!("`outbox_after: {seconds}s` on this caller")),
            (None, None) => (config.outbox.after.duration(), format!("WASPY_PROXY_OUTBOX_AFTER={seconds}s")),
        };
        if after.is_some_and(|after| after <= suggested_delay) {
            return "The outbox is set to take such messages; if this continues, check its store and outbox.expires."
                .into();
        }
        if self.is_kept {
            return format!("Its messages are still sent. Set {setting}, so that it gets receipts instead of errors.");
        }
        let requirement = if has_store { "" } else { " That needs a store in WASPY_PROXY_OUTBOX_STORE." };
        format!("Set {setting}, so that such messages are stored and sent later.{requirement}")
    }
}
