//! Opens connections to the upstream: directly or through `HTTPS_PROXY`, with TLS.

use std::sync::Arc;
use std::time::Duration;

use http::Uri;
use http::uri::Scheme;
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceExt};

use super::error::UpstreamSetupError;

/// The idle time before TCP keep-alive probes start, at one per second.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(5);
/// A connection fails after this long without an acknowledgement. That leaves time for a second attempt within a
/// typical client timeout of 15 s.
const ACK_TIMEOUT: Duration = Duration::from_secs(10);

/// Turns the upstream's URL into a stream that is ready for HTTP.
pub type Connector = HttpsConnector<BoxCloneSyncService<Uri, TokioIo<TcpStream>, BoxError>>;

/// `timeout` limits the TCP connect, and covers neither a tunnel nor the TLS handshake.
pub fn build_connector(
    upstream: &Uri,
    tls: Arc<ClientConfig>,
    timeout: Duration,
) -> Result<Connector, UpstreamSetupError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    // Otherwise the kernel would send the rest of a timed-out attempt after the close.
    tcp.set_linger(Some(Duration::ZERO));
    // hyper divides this among a name's addresses, so that an unreachable one does not consume it all.
    tcp.set_connect_timeout(Some(timeout));
    // A write's response timeout is minutes long, so keep-alive is what detects a broken connection.
    tcp.set_keepalive(Some(KEEPALIVE_IDLE));
    tcp.set_keepalive_interval(Some(Duration::from_secs(1)));
    tcp.set_keepalive_retries(Some((ACK_TIMEOUT - KEEPALIVE_IDLE).as_secs() as u32));
    // Keep-alive is suspended while data is unacknowledged, and hyper can limit that only on Linux.
    #[cfg(target_os = "linux")]
    tcp.set_tcp_user_timeout(Some(ACK_TIMEOUT));

    Ok(wrap_tcp_connector(tcp, find_https_proxy(upstream)?, tls))
}

/// Adds a tunnel through `proxy`, if there is one, and TLS for `https` URLs.
pub fn wrap_tcp_connector(tcp: HttpConnector, proxy: Option<Intercept>, tls: Arc<ClientConfig>) -> Connector {
    let transport = match proxy {
        None => BoxCloneSyncService::new(tcp.map_err(BoxError::from)),
        Some(proxy) => {
            let mut tunnel = Tunnel::new(proxy.uri().clone(), tcp);
            if let Some(credentials) = proxy.basic_auth() {
                tunnel = tunnel.with_auth(credentials.clone());
            }
            BoxCloneSyncService::new(tunnel.map_err(BoxError::from))
        }
    };
    HttpsConnector::from((transport, tls))
}

/// Not `Matcher::from_env`, which obeys `ALL_PROXY` too, and goes direct when it cannot read a value.
pub fn find_https_proxy(upstream: &Uri) -> Result<Option<Intercept>, UpstreamSetupError> {
    if upstream.scheme() != Some(&Scheme::HTTPS) {
        return Ok(None);
    }
    let variable = |name: &str| {
        let values = [name, &name.to_lowercase()].map(|name| std::env::var(name).unwrap_or_default().trim().to_owned());
        values.into_iter().find(|value| !value.is_empty()).unwrap_or_default()
    };
    let matcher = Matcher::builder().https(variable("HTTPS_PROXY")).no(variable("NO_PROXY")).build_strict();
    match matcher.map_err(|_| UpstreamSetupError::HttpsProxy)?.intercept(upstream) {
        Some(proxy) if proxy.uri().scheme() != Some(&Scheme::HTTP) => Err(UpstreamSetupError::HttpsProxy),
        proxy => Ok(proxy),
    }
}
