//! The admin pages: health, metrics, and the status as JSON and as a page. They only read, and cost no token.

mod callbacks;
pub mod completion;
mod metrics;
pub mod outbox;
mod routes;
pub mod status;
pub mod summary;

use std::cell::Cell;
use std::rc::Rc;

use bytes::Bytes;
use http::header::{ALLOW, CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body_util::Full;

use crate::account::Accounts;
use crate::browser::may_be_dns_rebinding;
use crate::config::Config;
use crate::outbox::Outbox;
use crate::telemetry::Stats;
use status::ProxyStatus;

const TEXT: &str = "text/plain; charset=utf-8";
/// The browser loads nothing from elsewhere, and runs no script injected through a name.
const CSP: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:";

pub struct Admin {
    admin_listen: String,
    accounts: Rc<Accounts>,
    stats: Rc<Stats>,
    outbox: Rc<Outbox>,
    ready: Cell<bool>,
}

impl Admin {
    pub fn new(config: &Config, accounts: Rc<Accounts>, stats: Rc<Stats>, outbox: Rc<Outbox>) -> Self {
        let admin_listen = config.admin_listen.clone();
        Self { admin_listen, accounts, stats, outbox, ready: Cell::new(true) }
    }

    /// Readiness does not depend on Waspy, Redis or the store, or their outage would make the app's pod unready too.
    pub fn set_ready(&self, ready: bool) {
        self.ready.set(ready);
    }

    /// False once shutdown has begun.
    pub fn is_ready(&self) -> bool {
        self.ready.get()
    }

    pub fn respond<B>(&self, request: &Request<B>) -> Response<Full<Bytes>> {
        if !matches!(*request.method(), Method::GET | Method::HEAD) {
            let mut response = build_response(StatusCode::METHOD_NOT_ALLOWED, TEXT, "the admin pages are read-only\n");
            response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
            return response;
        }
        let ok = StatusCode::OK;
        match request.uri().path() {
            "/healthz" => build_response(ok, TEXT, "ok\n"),
            "/readyz" if self.ready.get() => build_response(ok, TEXT, "ready\n"),
            "/readyz" => build_response(StatusCode::SERVICE_UNAVAILABLE, TEXT, "shutting down\n"),
            _ if may_be_dns_rebinding(request.headers(), &self.admin_listen) => build_response(
                StatusCode::FORBIDDEN,
                TEXT,
                "the Host header is a public DNS name; use localhost, an IP address, the name in admin_listen, or HTTPS\n",
            ),
            "/metrics" => build_encoded_response(
                metrics::CONTENT_TYPE,
                metrics::encode(&self.accounts.get_snapshots(), &self.stats, self.outbox.get_snapshot().as_ref()),
            ),
            "/status" => {
                let status =
                    ProxyStatus::new(self.ready.get(), &self.accounts.get_snapshots(), &self.stats, &self.outbox);
                build_encoded_response("application/json", serde_json::to_string(&status))
            }
            "/" => build_response(ok, "text/html; charset=utf-8", include_str!("page/index.html")),
            "/page.css" => build_response(ok, "text/css; charset=utf-8", include_str!("page/page.css")),
            "/page.js" => build_response(ok, "text/javascript; charset=utf-8", include_str!("page/page.js")),
            _ => build_response(
                StatusCode::NOT_FOUND,
                TEXT,
                "this is the admin port, with /, /status, /metrics, /healthz and /readyz; API calls go to `listen`\n",
            ),
        }
    }
}

fn build_encoded_response(content_type: &'static str, body: Result<String, impl ToString>) -> Response<Full<Bytes>> {
    match body {
        Ok(body) => build_response(StatusCode::OK, content_type, body),
        Err(error) => build_response(StatusCode::INTERNAL_SERVER_ERROR, TEXT, error.to_string()),
    }
}

fn build_response(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    let headers = [
        (CONTENT_TYPE, content_type),
        (CACHE_CONTROL, "no-store"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CONTENT_SECURITY_POLICY, CSP),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
