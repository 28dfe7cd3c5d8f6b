//! HTTPS to the upstream: verified, directly and through `HTTPS_PROXY`.

use std::io::Write;
use std::sync::{Arc, Mutex};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::NamedTempFile;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::support::*;

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    pub file: NamedTempFile,
}

impl Authority {
    pub fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let mut file = NamedTempFile::new().unwrap();
        file.write_all(issuer.pem().as_bytes()).unwrap();
        Self { issuer, file }
    }

    /// An upstream on localhost, whose certificate is for `name` and expires in `year`.
    pub async fn upstream(&self, name: &str, year: i32) -> RawUpstream {
        let key = KeyPair::generate().unwrap();
        let mut params = CertificateParams::new([name.to_owned()]).unwrap();
        params.not_after = rcgen::date_time_ymd(year, 1, 1);
        let chain = vec![params.signed_by(&key, &self.issuer).unwrap().der().clone()];
        let key = key.serialize_der().try_into().unwrap();
        #[allow(deprecated, reason = "ring is the one provider built in")]
        let config = rustls::ServerConfig::builder().with_no_client_auth().with_single_cert(chain, key).unwrap();
        RawUpstream::start_tls(Arc::new(config).into(), |_| vec![respond_with(202, &[], "{}")]).await
    }

    /// A proxy that trusts this authority.
    fn proxy(&self, upstream: &RawUpstream) -> ProxyBuilder {
        let yaml = format!("{{ upstream: {{ ca_file: {:?} }}, retry: {{ delays: [50ms] }} }}", self.file.path());
        Proxy::builder(&upstream.url, &yaml)
    }
}

/// A corporate proxy that tunnels to one upstream. Returns its address and the header lines it is sent.
async fn start_tunnel(upstream: &RawUpstream) -> (String, Arc<Mutex<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, header_lines) = (listener.local_addr().unwrap().to_string(), Arc::new(Mutex::new(Vec::new())));
    let (target, record) = (upstream.url.replace("https://localhost", "127.0.0.1"), header_lines.clone());
    tokio::spawn(async move {
        loop {
            let mut client = BufReader::new(listener.accept().await.unwrap().0);
            while let Some(line) = (&mut client).lines().next_line().await.unwrap().filter(|line| !line.is_empty()) {
                record.lock().unwrap().push(line);
            }
            let mut upstream = TcpStream::connect(&target).await.unwrap();
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut client, &mut upstream).await });
        }
    });
    (address, header_lines)
}

async fn assert_forwards(proxy: &Proxy, upstream: &RawUpstream) {
    for (request, path) in [(proxy.chat(1), "messages"), (proxy.batch("offer", 1), "messages/batch")] {
        assert_eq!(request.send().await.status, 202);
        assert_eq!(upstream.requests().pop().unwrap().line, format!("POST /api/v2/{path} HTTP/1.1"));
    }
}

#[tokio::test]
async fn ca_file_is_trusted() {
    let authority = Authority::new("ours");
    let upstream = authority.upstream("localhost", 3000).await;
    assert_forwards(&authority.proxy(&upstream).start().await, &upstream).await;
}

#[tokio::test]
async fn ca_pem_variable_is_trusted() {
    let authority = Authority::new("ours");
    let upstream = authority.upstream("localhost", 3000).await;
    let build_proxy = |text: &str| Proxy::builder(&upstream.url, "").env("WASPY_PROXY_UPSTREAM_CA_PEM", text);
    let pem = authority.issuer.pem();
    for text in [pem.clone(), pem.replace('\n', "\r\n")] {
        assert_forwards(&build_proxy(&text).start().await, &upstream).await;
    }
    let output = build_proxy(&pem.replace(['\r', '\n'], "\\n")).expect_startup_failure().await;
    assert!(matches!(&output[..], [line] if line.contains("ca_pem") && line.contains("line breaks")), "{output:?}");
}

#[tokio::test]
async fn https_proxy_tunnel_uses_credentials() {
    let authority = Authority::new("ours");
    let upstream = authority.upstream("localhost", 3000).await;
    let (address, header_lines) = start_tunnel(&upstream).await;
    let proxy = authority.proxy(&upstream).env("HTTPS_PROXY", &format!("http://user:pass@{address}")).start().await;
    assert_forwards(&proxy, &upstream).await;

    let connect = format!("CONNECT {} HTTP/1.1", upstream.url.strip_prefix("https://").unwrap());
    let count = |text: &str| header_lines.lock().unwrap().iter().filter(|line| line.contains(text)).count();
    let tunnels = upstream.requests().pop().unwrap().connection + 1;
    assert_eq!((count(&connect), count("Basic dXNlcjpwYXNz"), count(KEY)), (tunnels, tunnels, 0));
    assert!(upstream.requests().iter().all(|request| request.header("proxy-authorization").is_none()));
}

#[tokio::test]
async fn no_proxy_bypasses_https_proxy() {
    let authority = Authority::new("ours");
    let (upstream, port) = (authority.upstream("localhost", 3000).await, ClosedPort::new());
    let build_with_closed_tunnel = || authority.proxy(&upstream).env("HTTPS_PROXY", &port.url);

    build_with_closed_tunnel().start().await.batch("offer", 1).send().await.assert_envelope(502, Some("not-sent"));
    assert_forwards(&build_with_closed_tunnel().env("NO_PROXY", "localhost").start().await, &upstream).await;
}

#[tokio::test]
async fn invalid_certificate_is_rejected_with_cause() {
    let (trusted, untrusted) = (Authority::new("ours"), Authority::new("theirs"));
    for (issuer, name, year) in
        [(&untrusted, "localhost", 3000), (&trusted, "other.example", 3000), (&trusted, "localhost", 2001)]
    {
        let upstream = issuer.upstream(name, year).await;
        let (tunnel, _) = start_tunnel(&upstream).await;
        for proxy in
            [trusted.proxy(&upstream), trusted.proxy(&upstream).env("HTTPS_PROXY", &format!("http://{tunnel}"))]
        {
            let proxy = proxy.start().await;
            let message = proxy.chat(1).send().await.assert_envelope(502, Some("not-sent"));
            assert!(message.contains("certificate"), "{message}");
        }
        assert!(upstream.requests().is_empty());
    }
}

#[tokio::test]
async fn system_roots_are_trusted_and_verified_with_ca_file() {
    let (trusted, system, untrusted) = (Authority::new("ours"), Authority::new("system"), Authority::new("theirs"));
    let start = |upstream| trusted.proxy(upstream).env("SSL_CERT_FILE", system.file.path().to_str().unwrap()).start();
    let good = system.upstream("localhost", 3000).await;
    assert_forwards(&start(&good).await, &good).await;

    let bad = [
        (system.upstream("localhost", 2001).await, "expired"),
        (trusted.upstream("localhost", 2001).await, "expired"),
        (system.upstream("other.example", 3000).await, "not valid for name"),
        (untrusted.upstream("localhost", 3000).await, "UnknownIssuer"),
    ];
    for (upstream, cause) in &bad {
        let message = start(upstream).await.chat(1).send().await.assert_envelope(502, Some("not-sent"));
        assert!(message.contains(cause), "{message}");
    }
}

#[tokio::test]
async fn invalid_https_proxy_fails_startup_and_all_proxy_is_ignored() {
    let authority = Authority::new("ours");
    let upstream = authority.upstream("localhost", 3000).await;
    for (name, value) in [("HTTPS_PROXY", "htp://127.0.0.1:1"), ("https_proxy", "socks5://127.0.0.1:1")] {
        let output = authority.proxy(&upstream).env(name, value).expect_startup_failure().await;
        assert!(matches!(&output[..], [line] if line.contains("HTTPS_PROXY")), "{output:?}");
    }
    let proxy = authority.proxy(&upstream).env("ALL_PROXY", "socks5://127.0.0.1:1").env("HTTPS_PROXY", " ");
    assert_forwards(&proxy.start().await, &upstream).await;
}

#[tokio::test]
async fn https_proxy_is_not_read_for_an_http_upstream() {
    let upstream = RawUpstream::always(respond_with(202, &[], "{}")).await;
    let proxy = Proxy::builder(&upstream.url, "").env("HTTPS_PROXY", "htp://127.0.0.1:1").start().await;
    assert_forwards(&proxy, &upstream).await;
}

/// Starts a proxy whose TLS handshakes stall until the test accepts them.
async fn start_with_stalled_handshake(authority: &Authority) -> (Proxy, TcpListener) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://localhost:{}", listener.local_addr().unwrap().port());
    let yaml = format!("upstream: {{ ca_file: {:?}, timeout: 5m }}", authority.file.path());
    (Proxy::start(&url, &yaml).await, listener)
}

#[tokio::test]
async fn deadline_during_connect_is_not_sent() {
    let (proxy, _listener) = start_with_stalled_handshake(&Authority::new("ours")).await;
    proxy.batch("offer", 1).header("prefer", "wait=3").send().await.assert_envelope(502, Some("not-sent"));
}

#[tokio::test]
async fn client_disconnect_during_connect_sends_nothing() {
    let authority = Authority::new("ours");
    let upstream = authority.upstream("localhost", 3000).await;
    let (proxy, listener) = start_with_stalled_handshake(&authority).await;
    let client = proxy.post("/contacts", &serde_json::json!({})).spawn();
    let (mut stalled, _) = listener.accept().await.unwrap();
    client.abort();
    assert_eq!(proxy.wait_for_request_logs(1).await[0]["result"], "hung-up");

    let mut upstream_stream = TcpStream::connect(upstream.url.replace("https://localhost", "127.0.0.1")).await.unwrap();
    // The proxy ends this with a reset.
    _ = tokio::io::copy_bidirectional(&mut stalled, &mut upstream_stream).await;
    assert!(upstream.requests().is_empty());
    assert_eq!(proxy.admin("/status").send().await.json()["accounts"][0]["failures_in_a_row"], 0);
}
