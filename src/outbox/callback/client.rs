//! One attempt to deliver a callback: a POST that is signed as Standard Webhooks specifies.

use std::cell::LazyCell;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE, USER_AGENT};
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use ring::hmac;
use rustls::ClientConfig;
use serde_json::{Value, json};
use tokio::time::timeout;
use tower::BoxError;

use crate::config::{CallbackUrl, UpstreamConfig};
use crate::outbox::clock::format_rfc3339_millis;
use crate::outbox::store::{Millis, PendingCallback};
use crate::upstream::{Connector, find_https_proxy, format_error_chain, tls, wrap_tcp_connector};

/// From the start of connecting to the response's status.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEADER_BYTES: usize = 64 << 10;
/// A response's body is read only so that its connection can be reused.
const MAX_BODY_BYTES: usize = 4 << 10;
const BODY_TIMEOUT: Duration = Duration::from_millis(100);
/// Below any server's own, so that a connection is not closed just as it is reused.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);

thread_local! {
    /// The built-in roots and the system's. `upstream.ca_file` and `upstream.ca_pem` do not apply to a receiver.
    static TLS_CONFIG: LazyCell<Result<Arc<ClientConfig>, String>> =
        LazyCell::new(|| tls::build_client_config(&UpstreamConfig::default()).map_err(|error| error.to_string()));
}

/// The connections to one URL. It follows no redirect.
#[derive(Clone)]
pub struct CallbackClient {
    pub url: CallbackUrl,
    key: hmac::Key,
    /// An error fails every attempt, so that the status shows it.
    client: Result<Client<Connector, Full<Bytes>>, String>,
}

impl CallbackClient {
    pub fn new(url: CallbackUrl, secret: &[u8]) -> Self {
        let client = build_http_client(&url).map_err(|error| error.to_string());
        Self { url, key: hmac::Key::new(hmac::HMAC_SHA256, secret), client }
    }

    /// Succeeds on a 2xx. The error is a cause that contains no part of the URL.
    pub async fn post_callback(&self, callback: PendingCallback, data: Value, now: Millis) -> Result<(), String> {
        match timeout(RESPONSE_TIMEOUT, self.send_request(callback, data, now)).await {
            Ok(Ok(status)) if status.is_success() => Ok(()),
            Ok(Ok(status)) => Err(format!("HTTP {}", status.as_u16())),
            Ok(Err(error)) => {
                let quoted_host = format!("{:?}", self.url.url.host().unwrap_or_default());
                Err(format_error_chain(&*error).replace(&quoted_host, "(hidden)"))
            }
            Err(_) => Err(format!("no response within {RESPONSE_TIMEOUT:?}")),
        }
    }

    async fn send_request(&self, callback: PendingCallback, data: Value, now: Millis) -> Result<StatusCode, BoxError> {
        let PendingCallback { created, request, state } = callback;
        let (id, timestamp) = (format!("msg_{}_{created}_{}", request.simple(), state.name()), now / 1000);
        let event_type = format!("outbox.{}", state.name());
        let body = json!({ "type": event_type, "timestamp": format_rfc3339_millis(created), "data": data }).to_string();
        let signature = hmac::sign(&self.key, format!("{id}.{timestamp}.{body}").as_bytes());
        let mut request = Request::post(&self.url.url)
            .header(CONTENT_TYPE, "application/json")
            .header(USER_AGENT, concat!("waspy-proxy/", env!("CARGO_PKG_VERSION")))
            .header("webhook-id", id)
            .header("webhook-timestamp", timestamp)
            .header("webhook-signature", format!("v1,{}", STANDARD.encode(signature)));
        if let Some(authorization) = &self.url.authorization {
            request = request.header(AUTHORIZATION, authorization);
        }
        let (head, body) = self.client.clone()?.request(request.body(body.into())?).await?.into_parts();
        _ = timeout(BODY_TIMEOUT, Limited::new(body, MAX_BODY_BYTES).collect()).await;
        Ok(head.status)
    }
}

fn build_http_client(CallbackUrl { url, .. }: &CallbackUrl) -> Result<Client<Connector, Full<Bytes>>, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let proxy = if is_loopback(url.host().unwrap_or_default()) { None } else { find_https_proxy(url)? };
    Ok(Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(IDLE_TIMEOUT)
        .http1_max_buf_size(MAX_HEADER_BYTES)
        .build(wrap_tcp_connector(tcp, proxy, TLS_CONFIG.with(|config| (**config).clone())?)))
}

fn is_loopback(host: &str) -> bool {
    let last_label = host.trim_end_matches('.').rsplit('.').next().unwrap_or_default();
    last_label.eq_ignore_ascii_case("localhost")
        || host.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.to_canonical().is_loopback())
}
