//! Logs one-time advice for a caller whose traffic suggests a change of configuration.

use std::time::Duration;

use super::losses::{LossReason, LostRequest, MIN_CLIENT_TIMEOUT};
use super::request::RequestRecord;
use super::stats::Stats;

/// This many consecutive disconnects after a similar duration indicate a client timeout.
const SIMILAR_DISCONNECT_THRESHOLD: u32 = 3;
const MIN_CAMPAIGN_WINDOW_COUNT: u32 = 2;

#[derive(Default)]
pub(super) struct Advisor {
    last_disconnect_time: Duration,
    similar_disconnect_count: u32,
    has_suggested_batch: bool,
}

impl Advisor {
    pub fn record_disconnect(&mut self, record: &RequestRecord, stats: &Stats) {
        let (caller, elapsed) = (record.labels.caller, record.elapsed);
        if self.similar_disconnect_count == SIMILAR_DISCONNECT_THRESHOLD || elapsed < MIN_CLIENT_TIMEOUT {
            return;
        }
        let is_similar = elapsed.abs_diff(self.last_disconnect_time) <= elapsed / 10;
        self.similar_disconnect_count = if is_similar { self.similar_disconnect_count + 1 } else { 1 };
        self.last_disconnect_time = elapsed;
        if self.similar_disconnect_count == SIMILAR_DISCONNECT_THRESHOLD {
            let lost = LostRequest::new(record);
            let (seconds, remediation) =
                (lost.get_timeout_seconds(), lost.format_remediation(LossReason::Disconnected, caller, stats));
            tracing::warn!(caller, "this caller repeatedly disconnects after {seconds} s. {remediation}");
        }
    }

    pub fn record_campaign(&mut self, caller: &str, duration: Duration, window: Duration) {
        if duration / MIN_CAMPAIGN_WINDOW_COUNT >= window && !std::mem::replace(&mut self.has_suggested_batch, true) {
            tracing::info!(
                caller,
                "this caller has been sending a campaign one message at a time for {} s; POST /api/v2/messages/batch \
                 would be faster, as it sends 100 messages for one token",
                duration.as_secs()
            );
        }
    }
}
