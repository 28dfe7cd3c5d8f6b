//! Makes one attempt: sends an `UpstreamRequest` and returns an `AttemptResult`. The scheduler decides on retries.

mod body;
mod connect;
mod error;
mod pool;
pub mod tls;

use std::error::Error;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{AUTHORIZATION, HOST};
use http::uri::{Authority, PathAndQuery};
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode};
use http_body_util::Full;
use rustls::ClientConfig;

pub(crate) use self::body::{BodyError, BufferBudget};
pub(crate) use self::connect::{Connector, find_https_proxy, wrap_tcp_connector};
pub(crate) use self::error::UpstreamSetupError;
use self::pool::ConnectionPool;
use crate::config;
use crate::schedule::{Attempt, AttemptError, AttemptResult, GeneratedKey};
use crate::waspy::{IDEMPOTENCY_KEY, RetrySafety, Route, UpstreamResponse};

/// A process that resumes from suspension fires its overdue timers before it polls for input, so a timeout is extended
/// once by this much.
pub(crate) const TIMEOUT_GRACE: Duration = Duration::from_millis(100);

/// No server closes a connection that has been idle for less than this.
const MAX_IDLE_FOR_NON_IDEMPOTENT: Duration = Duration::from_secs(1);

/// A fully buffered request, which can be sent repeatedly.
pub struct UpstreamRequest {
    pub method: Method,
    pub target: PathAndQuery,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub route: Route,
    pub retry_safety: RetrySafety,
}

impl UpstreamRequest {
    /// Builds a `GET` of `path` with this request's API key.
    pub fn build_probe(&self, path: &'static str) -> Self {
        let headers = self.headers.get(AUTHORIZATION).map(|key| (AUTHORIZATION, key.clone())).into_iter().collect();
        let (target, route) = (PathAndQuery::from_static(path), Route::from_path(path));
        Self { method: Method::GET, target, headers, body: Bytes::new(), route, retry_safety: RetrySafety::Idempotent }
    }
}

/// Makes attempts. `HttpTransport` does so over HTTP.
pub trait Transport {
    /// Connecting takes time, so `is_needed` is called again just before the request is written.
    fn attempt<'a>(
        &'a self,
        request: &'a UpstreamRequest,
        attempt: &'a Attempt,
        is_needed: &'a dyn Fn() -> bool,
    ) -> Pin<Box<dyn Future<Output = AttemptResult> + 'a>>;
}

impl Transport for HttpTransport {
    fn attempt<'a>(
        &'a self,
        request: &'a UpstreamRequest,
        attempt: &'a Attempt,
        is_needed: &'a dyn Fn() -> bool,
    ) -> Pin<Box<dyn Future<Output = AttemptResult> + 'a>> {
        Box::pin(self.send_with_timeout(request, attempt, is_needed))
    }
}

/// The HTTP client for Waspy, which all accounts share.
pub struct HttpTransport {
    host: HeaderValue,
    pool: ConnectionPool,
    connect_timeout: Duration,
    budget: BufferBudget,
}

impl HttpTransport {
    /// Checks the settings and `HTTPS_PROXY`, and opens no connection yet.
    pub fn new(
        config: &config::UpstreamConfig,
        tls: Arc<ClientConfig>,
        budget: BufferBudget,
    ) -> Result<Self, UpstreamSetupError> {
        let host = HeaderValue::from_str(config.url.authority().map_or_default(Authority::as_str))?;
        let connect_timeout = config.timeout / 3;
        let connector = connect::build_connector(&config.url, tls, connect_timeout)?;
        Ok(Self {
            host,
            pool: ConnectionPool::new(config.url.clone(), connector, config.timeout),
            connect_timeout,
            budget,
        })
    }

    async fn send_with_timeout(
        &self,
        request: &UpstreamRequest,
        attempt: &Attempt,
        is_needed: impl Fn() -> bool,
    ) -> AttemptResult {
        let mut sending = pin!(self.send(request, attempt, is_needed));
        let result = match tokio::time::timeout(attempt.timeout, &mut sending).await {
            Ok(result) => result,
            Err(_) => tokio::time::timeout(TIMEOUT_GRACE, sending).await.unwrap_or(Err(AttemptError::TimedOut)),
        };
        if suggests_stale_connection(&result) {
            // Connections go stale together, and each retry would otherwise find the next one.
            self.pool.clear();
        }
        result
    }

    async fn send(&self, request: &UpstreamRequest, attempt: &Attempt, is_needed: impl Fn() -> bool) -> AttemptResult {
        // On a stale connection, the outcome of a non-idempotent request would be unknown.
        let max_idle = if request.retry_safety == RetrySafety::NonIdempotent {
            MAX_IDLE_FOR_NON_IDEMPOTENT
        } else {
            Duration::MAX
        };
        let (connection, response) = loop {
            let (mut connection, was_idle) = match self.pool.take(max_idle) {
                Some(connection) => (connection, true),
                None => {
                    // Boxed, as it is large and rare.
                    let opening = Box::pin(self.pool.open(self.connect_timeout.min(attempt.connect_timeout)));
                    (opening.await.map_err(|error| to_connect_error(&*error))?, false)
                }
            };
            if !is_needed() {
                return Err(AttemptError::Cancelled);
            }
            let http_request =
                self.build_http_request(request, attempt.key).map_err(|error| to_connect_error(&error))?;
            match connection.sender.try_send_request(http_request).await {
                Ok(response) => break (connection, response),
                // hyper returns the request only if it wrote none of it.
                Err(error) if error.message().is_none() => return Err(AttemptError::ConnectionClosed),
                Err(error) if !was_idle => return Err(to_connect_error(error.error())),
                Err(_) => {}
            }
        };
        let (head, body) = response.into_parts();
        let body = self.budget.read_response(body).await.map_err(|error| match error {
            BodyError::TooLarge | BodyError::BudgetExceeded => AttemptError::ResponseTooLarge,
            BodyError::Stalled | BodyError::Malformed => AttemptError::ConnectionClosed,
        })?;
        self.pool.release(connection);
        Ok(UpstreamResponse::new(head.status, head.headers, body))
    }

    fn build_http_request(
        &self,
        request: &UpstreamRequest,
        key: Option<GeneratedKey>,
    ) -> Result<Request<Full<Bytes>>, http::Error> {
        let mut http_request = Request::new(Full::new(request.body.clone()));
        *http_request.uri_mut() = request.target.clone().into();
        *http_request.method_mut() = request.method.clone();
        *http_request.headers_mut() = request.headers.clone();
        http_request.headers_mut().try_insert(HOST, self.host.clone())?;
        if let Some(key) = key {
            http_request.headers_mut().try_insert(IDEMPOTENCY_KEY, key.to_header_value())?;
        }
        Ok(http_request)
    }
}

/// A stale connection is reset, times out, or receives a 408.
fn suggests_stale_connection(result: &AttemptResult) -> bool {
    match result {
        Ok(response) => response.status == StatusCode::REQUEST_TIMEOUT,
        Err(error) => matches!(error, AttemptError::ConnectionClosed | AttemptError::TimedOut),
    }
}

fn to_connect_error(error: &(dyn Error + 'static)) -> AttemptError {
    AttemptError::ConnectFailed(format_error_chain(error))
}

/// Joins the messages of `error` and its sources.
pub(crate) fn format_error_chain(error: &(dyn Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |&error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
