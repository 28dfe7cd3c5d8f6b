//! Waspy in virtual time: the sandbox's limiter, idempotency keys, and injected faults.

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use waspy_proxy::sandbox::limiter::Limiter;
use waspy_proxy::schedule::{AttemptError, AttemptResult, GeneratedKey};
use waspy_proxy::waspy::{ErrorBody, QuotaHeaders, UpstreamResponse};

/// The API key to which Waspy responds with 401.
pub const REVOKED_KEY: u8 = u8::MAX;
const LOCK_DURATION: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    ConnectFailed,
    /// The front end's 503, before the application ran.
    Unavailable,
    Error500,
    /// A 429 regardless of usage, with this `Retry-After` and no other header.
    RateLimited(Option<u64>),
    /// A 429 with this `Retry-After`, and headers that show quota remaining.
    RouteLimited(u64),
    /// A 403, which is stored under the key.
    Rejected,
    /// The same, but the response is lost.
    RejectedWithLostResponse,
    /// It is delivered, and a 500 is stored under the key.
    Stored500,
    /// These three occur after acceptance. The last two leave the key locked.
    LostResponse,
    ConnectionClosed,
    Stall,
    /// The connection closes after 2 s, and the handler runs for 60 s, which is longer than its lock.
    ConnectionClosedDuringLongHandler,
    /// The same, but a gateway responds with 504.
    GatewayTimeoutDuringLongHandler,
    /// It takes this many seconds. A retry between the lock's expiry and its completion is also delivered.
    Slow(u64),
    /// A lock that is never released.
    Locked,
}

impl Fault {
    pub const TRANSIENT: [Self; 6] = [
        Self::ConnectFailed,
        Self::Unavailable,
        Self::Error500,
        Self::LostResponse,
        Self::ConnectionClosed,
        Self::Stall,
    ];
}

pub struct Waspy {
    limiter: Limiter,
    limit: u32,
    /// The offset of Waspy's clock from the simulation's.
    phase: Duration,
    keys: HashMap<GeneratedKey, KeyRecord>,
}

/// The first request under a key.
#[derive(Clone, Copy)]
struct KeyRecord {
    status: u16,
    locked_until: Duration,
    running_until: Duration,
}

pub struct HandledAttempt {
    pub result: AttemptResult,
    pub duration: Duration,
    pub is_processed: bool,
    /// The limiter rejected it, rather than an injected fault.
    pub over_limit: bool,
}

impl Waspy {
    pub fn new(limiter: Limiter, limit: u32, phase: Duration) -> Self {
        Self { limiter, limit, phase, keys: HashMap::new() }
    }

    pub fn handle_attempt(
        &mut self,
        now: Duration,
        api_key: u8,
        key: Option<GeneratedKey>,
        fault: Option<Fault>,
    ) -> HandledAttempt {
        let build_unhandled =
            |result| HandledAttempt { result, duration: Duration::ZERO, is_processed: false, over_limit: false };
        let no_quota = QuotaHeaders::default();
        let retry_after =
            |quota, seconds: Option<u64>| QuotaHeaders { retry_after: seconds.map(Duration::from_secs), ..quota };
        match fault {
            Some(Fault::ConnectFailed) => return build_unhandled(Err(AttemptError::ConnectFailed("refused".into()))),
            Some(Fault::Unavailable) => return build_unhandled(build_response(503, no_quota, false)),
            Some(Fault::RateLimited(seconds)) => {
                return build_unhandled(build_response(429, retry_after(no_quota, seconds), false));
            }
            _ if api_key == REVOKED_KEY => return build_unhandled(build_response(401, no_quota, false)),
            _ => {}
        }
        let decision = self.limiter.hit(now + self.phase);
        let reset = Some(Duration::from_secs(decision.reset));
        let quota = QuotaHeaders { limit: Some(self.limit), remaining: Some(decision.remaining), reset, ..no_quota };
        if !decision.allowed {
            return HandledAttempt {
                over_limit: true,
                ..build_unhandled(build_response(429, retry_after(quota, Some(decision.reset)), false))
            };
        }
        match (key.and_then(|key| self.keys.get(&key)), fault) {
            (_, Some(Fault::Error500)) => return build_unhandled(build_response(500, quota, false)),
            (_, Some(Fault::Locked)) => return build_unhandled(build_response(409, quota, false)),
            (_, Some(Fault::RouteLimited(wait))) => {
                return build_unhandled(build_response(429, retry_after(quota, Some(wait)), false));
            }
            (Some(first), _) if now < first.locked_until => return build_unhandled(build_response(409, quota, false)),
            (Some(first), _) if now >= first.running_until => {
                return build_unhandled(build_response(first.status, quota, true));
            }
            _ => {}
        }
        let (status, handler_duration) = match fault {
            Some(Fault::Rejected | Fault::RejectedWithLostResponse) => (403, Duration::ZERO),
            Some(Fault::Stored500) => (500, Duration::ZERO),
            Some(Fault::ConnectionClosed) => (202, LOCK_DURATION / 2),
            Some(Fault::Stall) => (202, LOCK_DURATION),
            Some(Fault::ConnectionClosedDuringLongHandler | Fault::GatewayTimeoutDuringLongHandler) => {
                (202, LOCK_DURATION * 2)
            }
            Some(Fault::Slow(seconds)) => (202, Duration::from_secs(seconds)),
            _ => (202, Duration::ZERO),
        };
        let stored = KeyRecord {
            status,
            locked_until: now + handler_duration.min(LOCK_DURATION),
            running_until: now + handler_duration,
        };
        self.keys.extend(key.map(|key| (key, stored)));
        let (result, duration) = match fault {
            Some(Fault::LostResponse | Fault::RejectedWithLostResponse) => {
                (build_response(503, no_quota, false), Duration::ZERO)
            }
            Some(Fault::ConnectionClosed) => (Err(AttemptError::ConnectionClosed), Duration::ZERO),
            Some(Fault::ConnectionClosedDuringLongHandler) => {
                (Err(AttemptError::ConnectionClosed), Duration::from_secs(2))
            }
            Some(Fault::GatewayTimeoutDuringLongHandler) => {
                (build_response(504, no_quota, false), Duration::from_secs(2))
            }
            Some(Fault::Stall) => (Err(AttemptError::TimedOut), Duration::from_hours(1)),
            _ => (build_response(status, quota, false), handler_duration),
        };
        HandledAttempt { result, duration, is_processed: status != 403, over_limit: false }
    }
}

fn build_response(status: u16, quota: QuotaHeaders, replayed: bool) -> AttemptResult {
    let error = (status >= 400).then_some(if status == 409 { ErrorBody::Locked } else { ErrorBody::Envelope });
    let status = StatusCode::from_u16(status).unwrap();
    Ok(UpstreamResponse { status, headers: HeaderMap::new(), body: Bytes::new(), quota, error, replayed })
}
