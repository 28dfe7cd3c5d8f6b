//! A mock for Waspy, to develop and test against: its settings, its sockets and its control endpoints.
//!
//! It imports nothing from the rest of the crate, so that each side checks the other.

mod api;
mod contacts;
mod conversations;
mod faults;
pub mod limiter;
mod messages;
mod phone;
mod pipeline;
mod query;
mod recorder;
mod rejection;
mod response;
mod settings;
mod webhooks;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tower::BoxError;

pub(crate) use faults::{Faults, Outage};
use pipeline::{AttemptOutcome, Waspy};
use query::QueryString;
use recorder::DeliveryRecord;
pub use recorder::Report;
use rejection::RejectionPeriod;
use response::{ApiError, ApiResponse};
pub(crate) use settings::SandboxSettings;
use settings::parse_duration;
use webhooks::WebhookSender;

/// The largest request that Cloud Run accepts.
const MAX_BODY_SIZE: usize = 32 << 20;

/// A handle on one mock. Its clock starts when it is created.
#[derive(Clone)]
pub struct Sandbox {
    waspy: Arc<Mutex<Waspy>>,
    webhooks: Option<Arc<WebhookSender>>,
    started: Instant,
}

impl Sandbox {
    /// Starts the clock. It accepts no connection until `run` is called.
    pub fn new(settings: SandboxSettings) -> Self {
        let webhooks = settings.webhook_url.clone().map(|url| WebhookSender::new(url, settings.webhook_delay).into());
        Self { waspy: Arc::new(Mutex::new(Waspy::new(settings))), webhooks, started: Instant::now() }
    }

    /// Accepts connections until the future is dropped.
    pub async fn run(self, listener: TcpListener) {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                // Probably out of file descriptors. An immediate retry would busy-loop.
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            stream.set_nodelay(true).ok();
            let sandbox = self.clone();
            let service = service_fn(move |request| sandbox.clone().serve(request));
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
        }
    }

    /// The totals so far.
    pub fn report(&self) -> Report {
        self.build_report("")
    }

    /// Whether a message with this `clientRef` has been delivered.
    pub fn has_delivered(&self, client_ref: &str) -> bool {
        self.lock_waspy().recorder.has_delivered(client_ref)
    }

    fn build_report(&self, query: &str) -> Report {
        let is_requested = |list| QueryString(query).get(list).is_some();
        self.lock_waspy().recorder.build_report(
            self.started.elapsed().as_millis() as u64,
            is_requested("deliveries"),
            is_requested("log"),
        )
    }

    /// An error makes hyper close the connection without a response.
    async fn serve(self, request: Request<Incoming>) -> Result<Response<Full<Bytes>>, BoxError> {
        let (head, body) = request.into_parts();
        let response = match Limited::new(body, MAX_BODY_SIZE).collect().await {
            Ok(body) => self.build_response(Request::from_parts(head, body.to_bytes())).await?,
            Err(error) if error.is::<LengthLimitError>() => response::build_html(StatusCode::PAYLOAD_TOO_LARGE),
            Err(error) => return Err(error),
        };
        Ok(response.map(Full::new))
    }

    async fn build_response(&self, request: Request<Bytes>) -> Result<ApiResponse, BoxError> {
        if request.uri().path().starts_with("/sandbox/") {
            return Ok(self
                .handle_control_request(&request)
                .unwrap_or_else(|error| response::build_invalid(&error.to_string())));
        }
        let (outcome, latency) = {
            let mut waspy = self.lock_waspy();
            let earlier_count = waspy.recorder.deliveries.len();
            let outcome = waspy.handle_attempt(&request, self.started.elapsed());
            self.spawn_webhooks(&waspy.recorder.deliveries[earlier_count..]);
            (outcome, waspy.settings.latency)
        };
        if !latency.is_zero() {
            tokio::time::sleep(latency).await;
        }
        match outcome {
            AttemptOutcome::Respond(response) => Ok(response),
            AttemptOutcome::RespondAfter(response, delay) => {
                tokio::time::sleep(delay).await;
                Ok(response)
            }
            AttemptOutcome::Cut(delay) => {
                if !delay.is_zero() {
                    tokio::time::sleep(delay).await;
                }
                Err("the connection was closed by an injected fault".into())
            }
            AttemptOutcome::Stall => std::future::pending().await,
        }
    }

    fn spawn_webhooks(&self, deliveries: &[DeliveryRecord]) {
        let Some(webhooks) = &self.webhooks else { return };
        for delivery in deliveries {
            let (webhooks, delivery) = (webhooks.clone(), delivery.clone());
            tokio::spawn(async move { webhooks.send_status(&delivery).await });
        }
    }

    fn handle_control_request(&self, request: &Request<Bytes>) -> Result<ApiResponse, BoxError> {
        #[derive(serde::Deserialize)]
        #[serde(deny_unknown_fields)]
        struct NewOutage {
            length: String,
            account: Option<String>,
        }

        match (request.method().as_str(), request.uri().path()) {
            ("GET", "/sandbox/report") => {}
            ("POST", "/sandbox/faults") => {
                let faults: Faults = serde_json::from_slice(request.body())?;
                if !(0.0..=1.0).contains(&faults.rate) {
                    return Err("rate must be from 0 to 1".into());
                }
                self.lock_waspy().settings.faults = faults;
            }
            ("POST", "/sandbox/outage") => {
                let NewOutage { length, account } = serde_json::from_slice(request.body())?;
                let outage = Outage { start: self.started.elapsed(), length: parse_duration(&length)?, account };
                self.lock_waspy().settings.outages.push(outage);
            }
            ("POST", "/sandbox/rejection") => {
                self.lock_waspy().rejection = RejectionPeriod::parse(request.body(), self.started.elapsed())?;
            }
            _ => return Ok(ApiError::not_found().into()),
        }
        Ok(response::build_json(StatusCode::OK, &self.build_report(request.uri().query().unwrap_or_default())))
    }

    fn lock_waspy(&self) -> MutexGuard<'_, Waspy> {
        self.waspy.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
