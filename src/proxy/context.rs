//! The state of one request, and its log line, which is written after a disconnect too.

use std::cell::Cell;
use std::rc::Rc;

use http::header::HOST;
use http::{HeaderValue, Request, StatusCode};
use hyper::body::Incoming;

use super::headers;
use super::pending_response::PendingResponse;
use crate::classify::{CallerRegistry, Classification, Identity};
use crate::dispatch::{DispatchError, Outcome, Subscription};
use crate::schedule::{JobStats, PriorityClass, Time};
use crate::telemetry::{RequestRecord, RequestResult, Stats};
use crate::waspy::{CallKind, IDEMPOTENCY_KEY, Route, get_method_name, is_message_call, read_message_id};

/// The state that a connection shares with its request handlers.
#[derive(Default)]
pub struct ConnectionState {
    /// It may have waited in the listen backlog, where the proxy cannot see for how long.
    pub may_have_waited: Cell<bool>,
    /// A whole request has been dispatched, so nothing is lost by closing the connection.
    pub is_awaiting_response: Cell<bool>,
}

pub struct RequestContext {
    /// The settings as they were when the request arrived.
    pub registry: Rc<CallerRegistry>,
    pub id: Rc<str>,
    pub identity: Identity,
    pub arrived: Time,
    pub may_have_waited: bool,
    pub host: Option<HeaderValue>,
    /// The `Idempotency-Key` that a message came with.
    pub client_idempotency_key: Option<HeaderValue>,
    pub route: Route,
    /// It reads an id that may be a receipt's, and the store could not be asked. So Waspy's 404 proves nothing.
    pub has_unresolved_receipt: bool,
    method: &'static str,
    traceparent: Option<HeaderValue>,
    caller_request_id: Option<HeaderValue>,
    stats: Rc<Stats>,
    connection: Rc<ConnectionState>,
    dispatched: Option<(Subscription, Rc<Classification>)>,
    is_recorded: bool,
}

impl RequestContext {
    pub fn new(
        id: String,
        request: &Request<Incoming>,
        registry: Rc<CallerRegistry>,
        stats: Rc<Stats>,
        connection: Rc<ConnectionState>,
    ) -> Self {
        let get_header = |name| request.headers().get(name).cloned();
        let identity = registry.identify(request.headers());
        Self {
            registry,
            id: id.into(),
            arrived: identity.account.now(),
            identity,
            may_have_waited: connection.may_have_waited.take(),
            host: get_header(HOST),
            client_idempotency_key: get_header(IDEMPOTENCY_KEY)
                .filter(|_| is_message_call(request.method(), request.uri().path())),
            route: Route::from_path(request.uri().path()),
            has_unresolved_receipt: false,
            method: get_method_name(request.method()),
            traceparent: get_header(headers::TRACEPARENT),
            caller_request_id: get_header(headers::REQUEST_ID),
            stats,
            connection,
            dispatched: None,
            is_recorded: false,
        }
    }

    pub fn subscribe(&mut self, subscription: Subscription, classification: Rc<Classification>) {
        self.connection.is_awaiting_response.set(true);
        self.dispatched = Some((subscription, classification));
    }

    /// Call it after `subscribe`.
    pub async fn wait_for_response(&self) -> PendingResponse {
        let Some((subscription, classification)) = &self.dispatched else {
            unreachable!("a request without a subscription is awaited")
        };
        let (outcome, stats) = subscription.wait_for_outcome().await;
        self.connection.is_awaiting_response.set(false);
        let outcome = match outcome {
            Outcome::Response(response) if self.has_unresolved_receipt && response.status == StatusCode::NOT_FOUND => {
                Outcome::Failed(DispatchError::StoreFailing)
            }
            outcome => outcome,
        };
        PendingResponse::from_outcome(outcome, stats, &self.id, classification.preferences.respond_async)
    }

    /// Logs and counts the request, with the status and body of its response if it has one.
    pub fn record(
        &mut self,
        response: Option<(StatusCode, &[u8])>,
        result: RequestResult,
        cause: Option<&str>,
        stats: JobStats,
    ) {
        self.is_recorded = true;
        let labels = self.identity.account.get_labels(&self.identity.caller);
        // For a campaign that arrived in one burst, the queue time is the only measure of its duration.
        if self.route == Route::Messages && stats.class == Some(PriorityClass::Bulk) && stats.attempts > 0 {
            self.stats.record_campaign(labels, stats.queued);
        }
        let classification = self.dispatched.as_ref().map(|(_, classification)| classification);
        let template =
            classification.filter(|found| found.flow.kind == CallKind::Template).map(|found| &*found.templates);
        let may_be_delivered =
            result == RequestResult::Unknown || (result == RequestResult::Disconnected && stats.attempts > 0);
        let is_sent_message =
            self.route == Route::Messages && matches!(result, RequestResult::Ok | RequestResult::Replayed);
        self.stats.record_request(&RequestRecord {
            labels,
            request_id: &self.id,
            method: self.method,
            route: self.route.pattern(),
            template: template.filter(|name| !name.is_empty()),
            status: response.map(|(status, _)| status.as_u16()),
            waspy_id: response.filter(|_| is_sent_message).and_then(|(_, body)| read_message_id(body)),
            result,
            is_kept: result == RequestResult::Disconnected
                && self.dispatched.as_ref().is_some_and(|(subscription, _)| subscription.is_kept()),
            cause,
            priority_class: stats.class.map(PriorityClass::name),
            attempts: stats.attempts,
            wait: stats.queued,
            elapsed: self.identity.account.now() - self.arrived,
            generated_key: stats.key.filter(|_| may_be_delivered).map(|key| hex::encode(key.0)).as_deref(),
            traceparent: self.traceparent.as_ref().and_then(|value| value.to_str().ok()),
            caller_request_id: self.caller_request_id.as_ref().and_then(|value| value.to_str().ok()),
        });
    }
}

/// Logs a request that ends without a response.
impl Drop for RequestContext {
    fn drop(&mut self) {
        if !self.is_recorded {
            let stats = self.dispatched.as_ref().map_or_default(|(subscription, _)| subscription.get_stats());
            self.record(None, RequestResult::Disconnected, None, stats);
        }
    }
}
