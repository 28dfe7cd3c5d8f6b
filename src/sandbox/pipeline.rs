//! The stages of one attempt: the rate limiter, faults, authentication, and then the application.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, StatusCode};
use serde_json::Value;

use super::api::{Api, ApiRequest};
use super::faults::{Fault, FaultKind};
use super::limiter::{Limiter, RateLimitDecision};
use super::query::QueryString;
use super::recorder::{AttemptRecord, Recorder, get_client_ref};
use super::rejection::RejectionPeriod;
use super::response::{self, ApiResponse};
use super::settings::SandboxSettings;

/// The result of one attempt for its client.
pub enum AttemptOutcome {
    Respond(ApiResponse),
    /// A response that is delayed by this long.
    RespondAfter(ApiResponse, Duration),
    /// The connection closes after this delay.
    Cut(Duration),
    Stall,
}

struct MockAccount {
    limiter: Limiter,
    /// The last window's attempts, counted separately from the limiter so that the count is the same for every
    /// algorithm.
    attempt_times: VecDeque<Duration>,
    api: Api,
}

/// The mock's whole state. It has no I/O, and takes the time as a parameter.
pub struct Waspy {
    pub settings: SandboxSettings,
    pub recorder: Recorder,
    pub rejection: Option<RejectionPeriod>,
    accounts: HashMap<String, MockAccount>,
    random: fastrand::Rng,
    /// How many attempts each scripted request has had, by its hash.
    script_attempt_counts: HashMap<u64, u64>,
    hasher: RandomState,
}

impl Waspy {
    pub fn new(settings: SandboxSettings) -> Self {
        let (recorder, rejection, accounts, script_attempt_counts, hasher) = Default::default();
        Self {
            random: fastrand::Rng::with_seed(settings.seed),
            settings,
            recorder,
            rejection,
            accounts,
            script_attempt_counts,
            hasher,
        }
    }

    /// Processes and records a request without delay, and returns its reply.
    pub fn handle_attempt(&mut self, request: &Request<Bytes>, now: Duration) -> AttemptOutcome {
        let body = serde_json::from_slice(request.body()).unwrap_or(Value::Null);
        let outcome = self.compute_outcome(request, &body, now);
        self.recorder.record_attempt(AttemptRecord {
            at_ms: now.as_millis() as u64,
            key: get_api_key(request).into(),
            method: request.method().to_string(),
            path: request.uri().path().into(),
            client_ref: get_client_ref(&body),
            idempotency_key: get_header(request, "idempotency-key").map(String::from),
            status: match &outcome {
                AttemptOutcome::Respond(response) | AttemptOutcome::RespondAfter(response, _) => {
                    Some(response.status().as_u16())
                }
                AttemptOutcome::Cut(_) | AttemptOutcome::Stall => None,
            },
        });
        outcome
    }

    fn compute_outcome(&mut self, request: &Request<Bytes>, body: &Value, now: Duration) -> AttemptOutcome {
        let account = get_api_key(request).split_once('@').map_or("", |(_, account)| account);
        let decision = self.count_attempt(account, now);
        let fault = if self.settings.outages.iter().any(|outage| outage.is_active(account, now)) {
            Some(Fault::OUTAGE)
        } else if !decision.allowed {
            self.recorder.totals.rate_limited += 1;
            let mut error = response::build_error(StatusCode::TOO_MANY_REQUESTS, "RATE_LIMITED", "Too many requests");
            error.headers_mut().insert("retry-after", decision.reset.into());
            return AttemptOutcome::Respond(self.add_quota_headers(error, decision));
        } else {
            match self.select_fault(request) {
                Ok(fault) => fault,
                Err(message) => {
                    let error = response::build_invalid(&format!("X-Sandbox-Fault: {message}"));
                    return AttemptOutcome::Respond(self.add_quota_headers(error, decision));
                }
            }
        };
        let mut respond = |fault| {
            validate_headers(request).unwrap_or_else(|| {
                let response = self.call_application(account, request, body, now, fault);
                self.add_quota_headers(response, decision)
            })
        };
        let Some(fault) = fault else { return AttemptOutcome::Respond(respond(None)) };
        let reaches_application =
            fault.after_acceptance || matches!(fault.kind, FaultKind::Stored500 | FaultKind::Reject422);
        let application_response = reaches_application.then(|| respond(Some(fault)));

        self.recorder.totals.faults += 1;
        match fault.kind {
            FaultKind::Html503 => AttemptOutcome::Respond(response::build_html(StatusCode::SERVICE_UNAVAILABLE)),
            FaultKind::Html504 => AttemptOutcome::Respond(response::build_html(StatusCode::GATEWAY_TIMEOUT)),
            FaultKind::Text429 => AttemptOutcome::Respond(response::build_typed(
                StatusCode::TOO_MANY_REQUESTS,
                "text/plain",
                "Rate exceeded.",
            )),
            FaultKind::Json500 | FaultKind::Stored500 => {
                AttemptOutcome::Respond(self.add_quota_headers(response::build_internal_error(), decision))
            }
            FaultKind::Reject422 => application_response.map_or(AttemptOutcome::Stall, AttemptOutcome::Respond),
            FaultKind::Cut => AttemptOutcome::Cut(Duration::ZERO),
            FaultKind::CutSlow => AttemptOutcome::Cut(self.settings.lock_duration() / 15),
            FaultKind::Stall => AttemptOutcome::Stall,
            FaultKind::Slow => application_response.map_or(AttemptOutcome::Stall, |response| {
                AttemptOutcome::RespondAfter(response, self.settings.slow_duration())
            }),
        }
    }

    /// Every attempt uses quota, regardless of its outcome.
    fn count_attempt(&mut self, account: &str, now: Duration) -> RateLimitDecision {
        let SandboxSettings { reading, limit, window, .. } = self.settings;
        let account = self.accounts.entry(account.into()).or_insert_with(|| MockAccount {
            limiter: Limiter::new(reading, limit, window),
            attempt_times: VecDeque::new(),
            api: Api::default(),
        });
        while account.attempt_times.pop_front_if(|at| now - *at >= window).is_some() {}
        account.attempt_times.push_back(now);
        self.recorder.totals.busiest_window = self.recorder.totals.busiest_window.max(account.attempt_times.len());
        account.limiter.hit(now)
    }

    fn select_fault(&mut self, request: &Request<Bytes>) -> Result<Option<Fault>, String> {
        let Some(script) = get_header(request, "x-sandbox-fault") else {
            return Ok(self.settings.faults.sample_fault(&mut self.random));
        };
        let identity =
            self.hasher.hash_one((script, get_api_key(request), request.method(), request.uri(), request.body()));
        Fault::from_script(
            script,
            *self.script_attempt_counts.entry(identity).and_modify(|earlier| *earlier += 1).or_default(),
        )
    }

    fn call_application(
        &mut self,
        account: &str,
        request: &Request<Bytes>,
        body: &Value,
        now: Duration,
        fault: Option<Fault>,
    ) -> ApiResponse {
        let kind = fault.map(|fault| fault.kind);
        let lock = self.settings.lock_duration();
        let processing_time = match kind {
            Some(FaultKind::Html504 | FaultKind::Stall) => lock,
            Some(FaultKind::Slow) => self.settings.slow_duration(),
            Some(FaultKind::CutSlow) => lock * 2,
            _ => self.settings.latency.min(lock),
        };
        let api_request = ApiRequest {
            method: request.method().as_str(),
            path: request.uri().path(),
            query: QueryString(request.uri().query().unwrap_or_default()),
            idempotency_key: get_header(request, "idempotency-key"),
            body,
            now,
            processing_time,
            lock,
            fault: kind,
            rejection: self.rejection.as_ref().filter(|rejection| now < rejection.end),
        };
        let Some(account) = self.accounts.get_mut(account) else { return response::build_internal_error() };
        account.api.handle_request(&api_request, |message, id| {
            if fault.is_none_or(|fault| fault.after_acceptance) {
                self.recorder.record_delivery(message, id, now.as_millis() as u64);
            }
        })
    }

    fn add_quota_headers(&self, mut response: ApiResponse, decision: RateLimitDecision) -> ApiResponse {
        let headers = response.headers_mut();
        headers.insert("x-ratelimit-limit", self.settings.limit.into());
        headers.insert("x-ratelimit-remaining", decision.remaining.into());
        headers.insert("x-ratelimit-reset", decision.reset.into());
        response
    }
}

/// Errors that occur before the account is known, and so carry no quota headers.
fn validate_headers(request: &Request<Bytes>) -> Option<ApiResponse> {
    let has_length = get_header(request, "content-length").or(get_header(request, "transfer-encoding")).is_some();
    if request.method() == "POST" && !has_length {
        return Some(response::build_html(StatusCode::LENGTH_REQUIRED));
    }
    let key = get_api_key(request);
    (!key.starts_with("wspy_") || key.contains("revoked"))
        .then(|| response::build_error(StatusCode::UNAUTHORIZED, "UNAUTHORIZED", "Send Authorization: Bearer wspy_…"))
}

fn get_api_key(request: &Request<Bytes>) -> &str {
    get_header(request, "authorization").and_then(|value| value.strip_prefix("Bearer ")).unwrap_or_default()
}

fn get_header<'a>(request: &'a Request<Bytes>, name: &str) -> Option<&'a str> {
    request.headers().get(name)?.to_str().ok()
}
