//! Records the sandbox's requests and deliveries, against which the proxy's guarantees are checked.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

/// The response to `GET /sandbox/report`. Times are milliseconds since the sandbox started.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub uptime_ms: u64,
    pub attempts: usize,
    /// Attempts that the limiter rejected with a 429.
    pub rate_limited: usize,
    /// Attempts affected by a fault or an outage.
    pub faults: usize,
    /// The maximum attempt count of one account in any interval of one window.
    pub busiest_window: usize,
    pub delivered: usize,
    /// Deliveries that repeat an earlier one's `clientRef` or, without one, its whole message.
    pub doubled: usize,
    /// Filled by `?deliveries`, in order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub deliveries: Vec<DeliveryRecord>,
    /// Filled by `?log`, in order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub log: Vec<AttemptRecord>,
}

/// One delivered message.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeliveryRecord {
    pub at_ms: u64,
    /// The `data.id` of its response.
    pub id: String,
    pub to: String,
    pub client_ref: Option<String>,
}

/// One received request.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AttemptRecord {
    pub at_ms: u64,
    pub key: String,
    pub method: String,
    pub path: String,
    pub client_ref: Option<String>,
    pub idempotency_key: Option<String>,
    /// `None` if the connection was closed or stalled without a response.
    pub status: Option<u16>,
}

/// All records since the start. None expires.
#[derive(Default)]
pub struct Recorder {
    pub totals: Report,
    pub deliveries: Vec<DeliveryRecord>,
    log: Vec<AttemptRecord>,
    delivered_keys: HashSet<String>,
}

impl Recorder {
    pub fn record_attempt(&mut self, attempt: AttemptRecord) {
        self.totals.attempts += 1;
        self.log.push(attempt);
    }

    /// Records a delivery, and whether it is a duplicate.
    pub fn record_delivery(&mut self, message: &Value, id: Uuid, at_ms: u64) {
        let client_ref = get_client_ref(message);
        self.totals.delivered += 1;
        self.totals.doubled +=
            usize::from(!self.delivered_keys.insert(client_ref.clone().unwrap_or_else(|| message.to_string())));
        self.deliveries.push(DeliveryRecord {
            at_ms,
            id: id.to_string(),
            to: message["to"].as_str().unwrap_or_default().into(),
            client_ref,
        });
    }

    pub fn has_delivered(&self, client_ref: &str) -> bool {
        self.delivered_keys.contains(client_ref)
    }

    /// The totals, with the requested lists.
    pub fn build_report(&self, uptime_ms: u64, with_deliveries: bool, with_log: bool) -> Report {
        Report {
            uptime_ms,
            deliveries: if with_deliveries { self.deliveries.clone() } else { Vec::new() },
            log: if with_log { self.log.clone() } else { Vec::new() },
            ..self.totals
        }
    }
}

/// The message's `clientRef`, if it has one.
pub fn get_client_ref(message: &Value) -> Option<String> {
    message["clientRef"].as_str().map(String::from)
}
