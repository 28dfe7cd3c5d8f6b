//! A model of Waspy: the sandbox's limiter, idempotency keys with locks and replays, latency and faults.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;

use http::{HeaderValue, StatusCode};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use waspy_proxy::classify::get_api_key;
use waspy_proxy::config::QuotaConfig;
use waspy_proxy::sandbox::limiter::{Limiter, LimiterAlgorithm};
use waspy_proxy::schedule::{Attempt, AttemptError, AttemptResult};
use waspy_proxy::upstream::{Transport, UpstreamRequest};
use waspy_proxy::waspy::{IDEMPOTENCY_KEY, QuotaHeaders, UpstreamResponse};

use crate::client::yield_to_run_queue;
use crate::simulation::Timeline;
use crate::{MILLISECOND, SECOND};

/// The API key that gets 401.
pub const REVOKED_KEY: &str = "revoked";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    ConnectFailed,
    /// The front end's 503, before the limiter.
    Unavailable,
    /// A 500 before the handler has acted.
    InternalError,
    /// A 4xx with this status and code.
    Rejected(u16, &'static str),
    /// The message is delivered, and a 503 replaces the response.
    LostResponse,
    /// The message is delivered, the connection closes, and the key stays locked for 5 s.
    ConnectionClosed,
}

/// Chooses an attempt's fault from the time and the message's index, which is `None` for a probe.
type FaultRule = Box<dyn Fn(Duration, Option<usize>) -> Option<Fault>>;

#[derive(Clone, Debug)]
pub struct AttemptRecord {
    pub time: Duration,
    pub process_index: usize,
    pub message_index: Option<usize>,
    /// What Waspy decided, whether or not the response arrived. Zero if there was no connection.
    pub status: u16,
    pub is_replay: bool,
    pub is_delivery: bool,
}

struct KeyRecord {
    response: UpstreamResponse,
    locked_until: Duration,
}

pub struct WaspyModel {
    timeline: Rc<Timeline>,
    limit: u32,
    limiter: RefCell<Limiter>,
    keys: RefCell<HashMap<HeaderValue, KeyRecord>>,
    fault_rule: RefCell<FaultRule>,
    /// The longest delay of a response.
    pub max_latency: Cell<Duration>,
    /// How often an attempt yields to other tasks after its latency, as it does while it reads a socket.
    pub response_turn_count: Cell<usize>,
    /// Whether a 4xx is stored under its idempotency key.
    pub replays_rejections: Cell<bool>,
    pub attempts: RefCell<Vec<AttemptRecord>>,
}

impl WaspyModel {
    pub fn new(timeline: Rc<Timeline>, limit: u32, quota: QuotaConfig) -> Self {
        Self {
            timeline,
            limit,
            limiter: Limiter::new(LimiterAlgorithm::FirstHit, limit, quota.window).into(),
            keys: RefCell::default(),
            fault_rule: RefCell::new(Box::new(|_, _| None)),
            max_latency: Cell::new(200 * MILLISECOND),
            response_turn_count: Cell::new(0),
            replays_rejections: Cell::new(true),
            attempts: RefCell::default(),
        }
    }

    pub fn set_fault_rule(&self, rule: impl Fn(Duration, Option<usize>) -> Option<Fault> + 'static) {
        *self.fault_rule.borrow_mut() = Box::new(rule);
    }

    pub fn count_attempts(&self, predicate: impl Fn(&AttemptRecord) -> bool) -> usize {
        self.attempts.borrow().iter().filter(|attempt| predicate(attempt)).count()
    }

    pub fn count_deliveries(&self) -> usize {
        self.count_attempts(|attempt| attempt.is_delivery)
    }

    /// Returns the result, and whether the message was delivered.
    fn handle_request(
        &self,
        request: &UpstreamRequest,
        key: Option<HeaderValue>,
        fault: Option<Fault>,
        latency: Duration,
    ) -> (AttemptResult, bool) {
        let now = self.timeline.now();
        match fault {
            Some(Fault::ConnectFailed) => return (Err(AttemptError::ConnectFailed("refused".into())), false),
            Some(Fault::Unavailable) => return (Ok(build_html_error()), false),
            _ if get_api_key(&request.headers) == REVOKED_KEY.as_bytes() => {
                return (Ok(build_response(401, "UNAUTHORIZED")), false);
            }
            _ => {}
        }
        let decision = self.limiter.borrow_mut().hit(now);
        let reset = Some(Duration::from_secs(decision.reset));
        let (limit, remaining) = (Some(self.limit), Some(decision.remaining));
        let quota = QuotaHeaders { limit, remaining, reset, retry_after: reset.filter(|_| !decision.allowed) };
        let respond = |response| Ok(UpstreamResponse { quota, ..response });
        let mut keys = self.keys.borrow_mut();
        let response = match (key.as_ref().and_then(|key| keys.get(key)), fault) {
            _ if !decision.allowed => build_response(429, "RATE_LIMITED"),
            (_, Some(Fault::InternalError)) => build_response(500, "INTERNAL_ERROR"),
            (Some(first), _) if now < first.locked_until => build_response(409, "IDEMPOTENCY_CONFLICT"),
            (Some(first), _) => UpstreamResponse { replayed: true, ..first.response.clone() },
            (None, Some(Fault::Rejected(status, code))) => {
                let record = KeyRecord { response: build_response(status, code), locked_until: now };
                keys.extend(key.filter(|_| self.replays_rejections.get()).map(|key| (key, record)));
                build_response(status, code)
            }
            _ if request.body.is_empty() => build_read_response(request, now),
            (None, _) => {
                let (result, run_time) = match fault {
                    Some(Fault::LostResponse) => (Ok(build_html_error()), Duration::ZERO),
                    Some(Fault::ConnectionClosed) => (Err(AttemptError::ConnectionClosed), 5 * SECOND),
                    _ => (respond(build_response(202, "")), latency / 2),
                };
                let record = KeyRecord { response: build_response(202, ""), locked_until: now + run_time };
                keys.extend(key.map(|key| (key, record)));
                return (result, true);
            }
        };
        (respond(response), false)
    }
}

/// One process's connection to the model.
pub struct WaspyTransport {
    pub waspy: Rc<WaspyModel>,
    pub process_index: usize,
}

impl Transport for WaspyTransport {
    fn attempt<'a>(
        &'a self,
        request: &'a UpstreamRequest,
        attempt: &'a Attempt,
        is_needed: &'a dyn Fn() -> bool,
    ) -> Pin<Box<dyn Future<Output = AttemptResult> + 'a>> {
        let (waspy, timeline) = (&self.waspy, &self.waspy.timeline);
        let exchange = async move {
            sleep(MILLISECOND).await;
            timeline.notify_event();
            if !is_needed() {
                return Err(AttemptError::Cancelled);
            }
            let (time, message_index) = (timeline.now(), read_message_index(&request.body));
            let key = attempt.key.map(|key| key.to_header_value()).filter(|_| attempt.probe.is_none());
            let key = key.or_else(|| request.headers.get(IDEMPOTENCY_KEY).cloned());
            let fault = waspy.fault_rule.borrow()(time, message_index);
            let latency = waspy.max_latency.get() / 2 + timeline.draw_duration(waspy.max_latency.get() / 2);
            let (result, is_delivery) = waspy.handle_request(request, key, fault, latency);
            let (status, is_replay) = result.as_ref().map_or_default(|found| (found.status.as_u16(), found.replayed));
            let process_index = self.process_index;
            let record = AttemptRecord { time, process_index, message_index, status, is_replay, is_delivery };
            waspy.attempts.borrow_mut().push(record);
            sleep(latency).await;
            for turn in 0..waspy.response_turn_count.get() {
                if turn == 0 { tokio::task::yield_now().await } else { yield_to_run_queue().await }
            }
            timeline.notify_event();
            result
        };
        Box::pin(async { timeout(attempt.timeout, exchange).await.unwrap_or(Err(AttemptError::TimedOut)) })
    }
}

pub fn read_message_index(body: &[u8]) -> Option<usize> {
    serde_json::from_slice::<Value>(body).ok()?["index"].as_u64().map(|index| index as usize)
}

fn build_response(status: u16, code: &str) -> UpstreamResponse {
    let body = if status < 400 { json!({ "data": {} }) } else { json!({ "error": { "code": code } }) };
    UpstreamResponse::from_json(StatusCode::from_u16(status).unwrap(), body.to_string().into(), false)
}

/// Shows which request it answers, and when Waspy read it.
fn build_read_response(request: &UpstreamRequest, now: Duration) -> UpstreamResponse {
    let api_key = String::from_utf8_lossy(get_api_key(&request.headers));
    let body = json!({ "apiKey": api_key, "target": request.target.as_str(), "readAtMs": now.as_millis() as u64 });
    UpstreamResponse::from_json(StatusCode::OK, body.to_string().into(), false)
}

fn build_html_error() -> UpstreamResponse {
    UpstreamResponse::from_json(StatusCode::SERVICE_UNAVAILABLE, "<html>".into(), false)
}
