//! The log's content, and isolation from a blocked or closed reader.

use std::io::{BufRead, BufReader};
use std::process::{Child, ChildStderr, Stdio};

use serde_json::{Value, json};

use crate::admin::wait_until_queued;
use crate::support::*;

/// Waits until the log is flushed, and returns the lines whose message contains `text`.
async fn find_log_lines(proxy: &Proxy, text: &str) -> Vec<Value> {
    // The log is in order, and this request is refused without an attempt.
    let last = proxy.get("/channels").header("x-proxy-priority", "none").send().await;
    proxy.process.wait_for_line(last.json()["meta"]["requestId"].as_str().unwrap()).await;
    proxy.logs().into_iter().filter(|line| line["message"].as_str().unwrap().contains(text)).collect()
}

#[tokio::test]
async fn request_logs_one_json_line_and_forwards_trace_ids() {
    let upstream = RawUpstream::always(respond_with(200, &[], "{}")).await;
    let builder = Proxy::builder(&upstream.url, "callers: [{ name: crm, key_env: CRM_KEY }]");
    let proxy = builder.env("CRM_KEY", KEY).start().await;
    let (trace, id) = ("00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01", r#"","severity":"ERROR\"#);
    proxy.get("/contacts/7").header("traceparent", trace).header("x-request-id", id).send().await;
    proxy.get("/contacts/7").header("x-request-id", &"x".repeat(5000)).send().await;

    let logs = proxy.wait_for_request_logs(2).await;
    let expected = json!({ "severity": "INFO", "account": "default", "caller": "crm", "method": "GET", "status": 200,
                           "route": "/api/v2/contacts/:id", "result": "ok", "attempts": 1, "rank": "live",
                           "traceparent": trace, "caller_request_id": id });
    expected.as_object().unwrap().iter().for_each(|(name, value)| assert_eq!(logs[0][name], *value, "{name}"));
    humantime::parse_rfc3339(logs[0]["time"].as_str().unwrap()).unwrap();
    assert_eq!(logs[1]["caller_request_id"], "x".repeat(128));
    let forwarded = &upstream.requests()[0];
    assert_eq!([forwarded.header("traceparent"), forwarded.header("x-request-id")], [Some(trace), Some(id)]);
}

#[tokio::test]
async fn unknown_outcome_is_logged_with_idempotency_key() {
    let sandbox = Sandbox::start("").await;
    let proxy = Proxy::start(&sandbox.url, "").await;
    let response = proxy.chat(1).fault("cut:after*").send().await;
    let cause = response.assert_envelope(502, Some("unknown"));

    let (line, key) =
        (&proxy.wait_for_request_logs(1).await[0], sandbox.report().await.log[0].idempotency_key.clone().unwrap());
    assert_eq!(
        json!([line["severity"], line["result"], line["idempotency_key"], line["request_id"], line["cause"]]),
        json!(["WARNING", "unknown", key, response.json()["meta"]["requestId"], cause])
    );
}

#[tokio::test]
async fn consecutive_connect_failures_are_logged_once() {
    let port = ClosedPort::new();
    let sandbox = Sandbox::start_at(&port.address, "").await;
    let proxy = Proxy::start(&port.url, "retry: { delays: [9ms, 9ms] }").await;
    assert_eq!(proxy.batch("sale", 1).fault("html-503").send().await.status, 503);
    drop(sandbox);
    assert_eq!(proxy.batch("sale", 1).send().await.attempts(), 3);
    assert_eq!(find_log_lines(&proxy, "could not connect").await.len(), 1);
}

#[tokio::test]
async fn outage_start_and_end_are_logged_once() {
    let sandbox = Sandbox::start("").await;
    let proxy = Proxy::start(&sandbox.url, "retry: { delays: [9ms] }").await;
    for failures in [2, 3] {
        for n in 0..failures {
            assert_eq!(proxy.batch("sale", n + 1).fault("json-500*").send().await.status, 500);
        }
        assert_eq!(proxy.get("/channels").send().await.status, 200);
    }
    let lines = find_log_lines(&proxy, "Waspy").await;
    let messages: Vec<_> = lines.iter().map(|line| [&line["severity"], &line["message"]]).collect();
    assert_eq!(json!(messages), json!([["ERROR", "Waspy looks down"], ["WARNING", "Waspy is back"]]));
    assert_eq!(lines[0]["failures_in_a_row"], 3);
}

#[tokio::test]
async fn repeated_disconnects_log_one_hint_per_caller() {
    let sandbox = Sandbox::start("").await;
    let proxy = Proxy::start(&sandbox.url, "quota: { limit: 1, window: 1m }\nqueue: { max_wait: 1h }").await;
    proxy.chat(0).send().await;
    let requests: Vec<_> = (1..=8).map(|n| proxy.chat(n).spawn()).collect();
    wait_until_queued(&proxy, 8).await;
    sleep_ms(2000).await;
    requests.iter().for_each(|request| request.abort());

    let logs = proxy.wait_for_request_logs(9).await;
    assert!(logs[1..].iter().all(|line| line["result"] == "hung-up" && line["status"].is_null()), "{logs:?}");
    let hints = find_log_lines(&proxy, "repeatedly disconnects").await;
    // Without a store, no outbox setting would help.
    assert!(hints[0]["message"].as_str().unwrap().ends_with("still sent while the proxy runs."), "{hints:?}");
    assert_eq!(hints.iter().map(|hint| &hint["caller"]).collect::<Vec<_>>(), [&logs[0]["caller"]]);
}

#[tokio::test]
async fn long_campaign_logs_one_batch_hint_and_chat_logs_none() {
    let sandbox = Sandbox::start("--limit 1000").await;
    let settings = "quota: { limit: 10, window: 1s }
callers: [{ name: at-once, account: a, key_env: A }, { name: in-turn, account: b, key_env: B }]";
    let proxy = Proxy::builder(&sandbox.url, settings).env("A", "wspy_a@a").env("B", "wspy_b@b").start().await;
    let build_campaign = |key| (0..45).map(|n| proxy.template("promo", n).key(key)).collect::<Vec<_>>();
    let send_sequentially = async |requests: Vec<TestRequest>| {
        for request in requests {
            request.send().await;
        }
    };
    let chat = (0..45).map(|n| proxy.chat(n)).collect();
    tokio::join!(
        send_all(build_campaign("wspy_a@a")),
        send_sequentially(build_campaign("wspy_b@b")),
        send_sequentially(chat)
    );

    let hints = find_log_lines(&proxy, "/messages/batch").await;
    let mut callers: Vec<_> = hints.iter().map(|hint| hint["caller"].as_str().unwrap()).collect();
    callers.sort();
    assert_eq!(callers, ["at-once", "in-turn"]);
}

/// A proxy whose stderr is read only on demand.
struct PipedProxy {
    child: Child,
    stderr: Option<BufReader<ChildStderr>>,
    listen: ClosedPort,
}

impl PipedProxy {
    async fn start(upstream: &str, rust_log: &str, caller: &str) -> Self {
        let (listen, file) = (ClosedPort::new(), tempfile::NamedTempFile::new().unwrap());
        let settings = json!({ "listen": listen.address, "admin_listen": "127.0.0.1:0",
                               "quota": { "limit": 1_000_000, "pace": 1_000_000 },
                               "callers": [{ "name": caller, "account": caller, "key_env": "CRM_KEY" }] });
        std::fs::write(&file, settings.to_string()).unwrap();
        let mut command = build_binary_command();
        command.env("WASPY_PROXY_CONFIG", file.path()).env("WASPY_PROXY_UPSTREAM", upstream);
        let mut child = command.env("RUST_LOG", rust_log).env("CRM_KEY", KEY).stderr(Stdio::piped()).spawn().unwrap();
        let proxy = Self { stderr: child.stderr.take().map(BufReader::new), child, listen };
        wait_until("the proxy listens", async || tokio::net::TcpStream::connect(&proxy.listen.address).await.is_ok())
            .await;
        proxy
    }

    async fn send_requests(&self, count: usize) {
        let mut client = RawClient::connect(&self.listen.address).await;
        for _ in 0..count {
            client.write(format!("GET / HTTP/1.1\r\nHost: proxy\r\nAuthorization: Bearer {KEY}\r\n\r\n")).await;
            assert_eq!(client.read_response().await.status, 200);
        }
    }

    fn lines(&mut self) -> impl Iterator<Item = Value> {
        self.stderr.as_mut().unwrap().lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap())
    }

    #[cfg(unix)]
    async fn interrupt(&mut self) {
        send_signal(self.child.id(), "INT");
        wait_until("the proxy exits", async || self.child.try_wait().unwrap().is_some()).await;
        assert!(self.child.wait().unwrap().success());
    }
}

impl Drop for PipedProxy {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

#[tokio::test]
#[cfg(unix)]
async fn rust_log_applies_only_to_own_targets() {
    let upstream = RawUpstream::always(respond_with(200, &[], "{}")).await;
    for (filter, requests) in [("warn", 0), ("waspy_proxy=off", 0), ("my_app=debug", 1), ("", 1), ("a=b=c", 1)] {
        let mut proxy = PipedProxy::start(&upstream.url, filter, "crm").await;
        proxy.send_requests(1).await;
        proxy.interrupt().await;
        assert_eq!(proxy.lines().filter(|line| line["message"] == "request").count(), requests, "{filter}");
    }
}

#[tokio::test]
#[cfg(unix)]
async fn blocked_stderr_drops_and_counts_lines_without_blocking() {
    let upstream = RawUpstream::always(respond_with(200, &[], "{}")).await;
    let mut proxy = PipedProxy::start(&upstream.url, "info", "crm").await;
    proxy.send_requests(12_000).await;

    let mut written = 0;
    let lines = proxy.lines().take(12_000).inspect(|line| written += u64::from(line["message"] == "request"));
    let dropped = lines.filter_map(|line| line["dropped"].as_u64()).next().unwrap();
    assert_eq!(written + dropped, 12_000);

    proxy.send_requests(200).await;
    proxy.interrupt().await;
}

#[tokio::test]
#[cfg(unix)]
async fn closed_stderr_does_not_stop_proxy() {
    let upstream = RawUpstream::always(respond_with(200, &[], "{}")).await;
    let mut proxy = PipedProxy::start(&upstream.url, "info", "crm").await;
    proxy.stderr = None;
    proxy.send_requests(200).await;
    proxy.interrupt().await;
}
