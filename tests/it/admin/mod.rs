//! The admin pages and the commands that read them.

pub mod page;

use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::outbox::fixture::{OutboxFixture, store_request};
use crate::support::*;

/// The first account in `/status`.
pub async fn get_account_status(proxy: &Proxy) -> Value {
    proxy.admin("/status").send().await.json()["accounts"][0].take()
}

/// Waits until all accounts together have `count` queued requests.
pub async fn wait_until_queued(proxy: &Proxy, count: usize) {
    wait_until(&format!("{count} requests are queued"), async || {
        let status = proxy.admin("/status").send().await.json();
        let accounts = status["accounts"].as_array().unwrap().iter();
        accounts.map(|account| account["waiting"].as_u64().unwrap() as usize).sum::<usize>() == count
    })
    .await;
}

struct Metrics(String);

impl Metrics {
    async fn scrape(proxy: &Proxy) -> Self {
        Self(proxy.admin("/metrics").send().await.text().into())
    }

    /// The samples of a metric whose line contains `label`.
    fn get_samples(&self, name: &str, label: &str) -> Vec<f64> {
        let name = format!("waspy_proxy_{name}");
        let lines = self.0.lines().filter(|line| line.split(['{', ' ']).next() == Some(&name) && line.contains(label));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect()
    }

    #[track_caller]
    fn sum(&self, name: &str, label: &str) -> u64 {
        let get_samples = self.get_samples(name, label);
        assert!(!get_samples.is_empty(), "no {name} with {label} in {}", self.0);
        get_samples.iter().sum::<f64>() as u64
    }
}

/// Runs a command with `address` as the admin address. Returns its exit code and output.
pub async fn run_command(address: &str, arguments: &[&str]) -> (i32, String) {
    let address = address.trim_start_matches("http://");
    let mut process = Process::spawn(build_binary_command().env("WASPY_PROXY_ADMIN_LISTEN", address).args(arguments));
    (process.wait_for_exit().await.code().unwrap(), process.lines().join("\n"))
}

#[tokio::test]
async fn metrics_status_and_log_match_sandbox_report() {
    let sandbox = Sandbox::start("--window 6s").await;
    let proxy = Proxy::start(&sandbox.url, "").await;
    let mut requests = vec![
        proxy.batch("sale", 5).fault("html-503"),
        proxy.get("/contacts/nobody").fault("ok"),
        proxy.chat(100).fault("text-429"),
        proxy.chat(101).fault("cut:after"),
    ];
    requests.extend((0..30).map(|n| proxy.chat(n).key("wspy_bot")));
    requests.extend((0..100).map(|n| proxy.template("promo", n).key("wspy_crm")));
    requests.extend((0..10).map(|n| proxy.get(&format!("/channels?n={n}"))));
    sandbox.set_faults(json!({ "rate": 1 })).await;
    let mut blocked: Vec<_> = (200..206).map(|n| proxy.chat(n).spawn()).collect();
    wait_until("the outage is reported", async || get_account_status(&proxy).await["state"] == "outage").await;
    blocked.push(proxy.batch("held", 2).spawn());
    wait_until("the outage is probed", async || get_account_status(&proxy).await["probes"] != 0).await;
    sandbox.set_faults(json!({ "rate": 0.15 })).await;
    let blocked = join_all(blocked).await;
    let mut responses = send_all(requests).await;
    responses.extend(blocked.into_iter().map(Result::unwrap));

    let logs = proxy.wait_for_request_logs(responses.len()).await;
    let (report, metrics, status) =
        (sandbox.report().await, Metrics::scrape(&proxy).await, get_account_status(&proxy).await);
    let sum_field =
        |rows: &[Value], pointer: &str| rows.iter().map(|row| row.pointer(pointer).unwrap().as_u64().unwrap()).sum();
    let callers = status["callers"].as_array().unwrap();
    let [retries, probes] = ["retries", "probes"].map(|name| status[name].as_u64().unwrap());
    assert!(retries > 0 && probes > 0, "{status}");

    let attempts: [u64; 5] = [
        metrics.sum("attempts_total", ""),
        metrics.sum("upstream_duration_seconds_count", ""),
        status["attempts"].as_u64().unwrap(),
        sum_field(&logs, "/attempts") + probes,
        responses.iter().map(TestResponse::attempts).sum::<u64>() + probes,
    ];
    assert_eq!(attempts, [report.attempts as u64; 5]);
    let first_attempts = responses.iter().filter(|response| response.attempts() > 0).count() as u64;
    assert_eq!(first_attempts + retries + probes, report.attempts as u64);
    assert_eq!([metrics.sum("retries_total", ""), metrics.sum("probes_total", "")], [retries, probes]);
    assert_eq!(metrics.sum("wait_seconds_count", ""), first_attempts);

    let rate_limited_count = report.log.iter().filter(|attempt| attempt.status == Some(429)).count() as u64;
    assert_eq!(
        [metrics.sum("upstream_rate_limited_total", ""), status["rate_limited"].as_u64().unwrap()],
        [rate_limited_count; 2]
    );

    for result in ["ok", "rejected", "not-sent", "unknown"] {
        let has_result = |response: &&TestResponse| {
            result == response.outcome().unwrap_or(if response.status < 400 { "ok" } else { "rejected" })
        };
        let counts: [u64; 3] = [
            metrics.sum("requests_total", &format!("result=\"{result}\"")),
            sum_field(callers, &format!("/requests/{result}")),
            logs.iter().filter(|line| line["result"] == result).count() as u64,
        ];
        assert_eq!(counts, [responses.iter().filter(has_result).count() as u64; 3], "{result}");
    }
    let messages = |result| metrics.sum("requests_total", &format!("/messages\",result=\"{result}\"")) as usize;
    let single_count = sandbox.delivered().await.iter().filter(|name| !name.starts_with("held")).count();
    assert!((messages("ok")..=messages("ok") + messages("unknown")).contains(&single_count), "{}", metrics.0);

    let batch_id = &responses[0].json()["meta"]["requestId"];
    assert!(status["recent_failures"].as_array().unwrap().iter().any(|failure| failure["request_id"] == *batch_id));
    assert!(logs.iter().any(|line| line["request_id"] == *batch_id && line["result"] == "unknown"));
}

#[tokio::test]
#[cfg(unix)]
async fn pages_metrics_and_log_contain_no_secrets() {
    let sandbox = Sandbox::start("--window 6s").await;
    let settings = "callers: [{ name: crm, key_env: CRM_KEY }]\nqueue: { max_body: 1KiB }";
    let builder = Proxy::builder(&sandbox.url, settings).env("CRM_KEY", "wspy_secret_listed");
    let mut proxy = builder.env("RUST_LOG", "trace").start().await;
    let message = json!({ "phoneNumberId": "secret", "to": "+15557654321", "type": "template",
                          "template": { "name": "promo", "language": "secret", "components": ["secret"] },
                          "clientRef": "secret" });
    let requests = [
        proxy.post("/messages", &message),
        proxy.post("/messages", &message).header("idempotency-key", "secret"),
        proxy.post("/messages/batch", &json!({ "messages": [message] })),
        proxy.post("/messages", &json!({ "phoneNumberId": "1", "to": "secret", "type": "secret" })),
        proxy.call("POST", "/messages").body("{secret"),
        proxy.call("POST", "/messages").body("secret".repeat(300)),
        proxy.get("/contacts/secret/conversations?cursor=secret"),
        proxy.get("/conversations/by-phone/+15557654321"),
        proxy.call("PATCH", "/secret/+15557654321?secret").body("secret"),
        proxy.call("SECRET", "/channels").header("cookie", "secret").header("x-proxy-priority", "secret"),
    ];
    let mut request_count = 0;
    for (key, fault) in [("wspy_secret_listed", "ok"), ("wspy_secret", "cut"), ("wspy_secret_revoked", "html-503")] {
        for request in &requests {
            request.clone().key(key).fault(fault).send().await;
            request_count += 1;
        }
    }
    RawClient::exchange(proxy.address(), "GET /secret\x01 HTTP/1.1\r\nAuthorization: Bearer wspy_secret\r\n\r\n").await;
    let logs = proxy.wait_for_request_logs(request_count).await;
    assert!(logs.iter().any(|line| line["caller"] == "crm" && line["route"] == "other"));

    let mut outputs = vec![run_command(&proxy.admin_url, &["status"]).await.1];
    for page in ["/", "/status", "/metrics", "/secret"] {
        outputs.push(proxy.admin(page).send().await.text().into());
    }
    proxy.process.send_signal("INT");
    proxy.process.wait_for_exit().await;
    for text in outputs.into_iter().chain(proxy.process.lines()) {
        assert!(!["secret", "wspy_", "5557654321"].iter().any(|leak| text.to_lowercase().contains(leak)), "{text}");
    }
}

#[tokio::test]
async fn label_count_is_bounded_and_listed_caller_keeps_name() {
    let sandbox = Sandbox::start("--limit 1000").await;
    let settings = "quota: { limit: 1000 }\ncallers: [{ name: crm, key_env: CRM_KEY }]";
    let proxy = Proxy::builder(&sandbox.url, settings).env("CRM_KEY", KEY).start().await;
    send_all((0..100).map(|n| proxy.get(&format!("/made-up-{n}")).key(&format!("wspy_{n}")))).await;
    proxy.get("/channels").send().await;

    let metrics = Metrics::scrape(&proxy).await;
    assert_eq!(metrics.get_samples("attempts_total", "").len(), 20 + 2);
    assert_eq!(metrics.sum("requests_total", r#"caller="other",route="other""#), 80);
    assert_eq!(metrics.sum("requests_total", r#"caller="crm""#), 1);
    assert_eq!(get_account_status(&proxy).await["recent_failures"].as_array().unwrap().len(), 20);
}

#[tokio::test]
async fn template_names_are_truncated_sanitized_and_bounded() {
    let sandbox = Sandbox::start("--limit 1000").await;
    let proxy = Proxy::start(&sandbox.url, "quota: { limit: 1000 }").await;
    proxy.template("order_ready", 0).send().await;
    proxy.template(&format!("a\"\n\u{1b}[2J\u{202e}{}", "é".repeat(500)), 0).send().await;
    proxy.template("unapproved", 0).send().await;
    send_all((0..60).map(|n| proxy.template(&format!("promo_{n}"), n))).await;

    let sanitized = format!("a\"??[2J?{}", "é".repeat(59));
    let logs = proxy.wait_for_request_logs(63).await;
    assert_eq!(json!([logs[0]["template"], logs[1]["template"]]), json!(["order_ready", sanitized]));
    let (status, metrics) = (get_account_status(&proxy).await, Metrics::scrape(&proxy).await);
    assert_eq!(status["templates"].as_array().unwrap().len(), 50 + 1);
    assert_eq!(status["recent_failures"][0]["template"], "unapproved");
    assert_eq!(metrics.sum("template_requests_total", r#"template="other""#), 13);
    assert_eq!(metrics.sum("template_requests_total", r#"template="a\"??"#), 1);
    let text = run_command(&proxy.admin_url, &["status"]).await.1;
    assert!(text.lines().any(|line| line.split_whitespace().take(3).eq(["unapproved", "1", "1"])), "{text}");
    assert!(text.contains(&sanitized), "{text}");
}

#[tokio::test]
async fn status_reports_quota_usage_and_drain_time() {
    let sandbox = Sandbox::start("--limit 10 --window 10m").await;
    let settings = "quota: { limit: 10, window: 10m, reserve: 0 }\nqueue: { max_wait: 2h }
callers: [{ name: crm, key_env: CRM_KEY }]";
    let proxy = Proxy::builder(&sandbox.url, settings).env("CRM_KEY", KEY).start().await;
    send_all((0..10).map(|n| proxy.chat(n))).await;
    let _requests: Vec<_> =
        (0..30).map(|n| proxy.template("promo", n).header("x-proxy-priority", "live").spawn()).collect();
    wait_until_queued(&proxy, 30).await;

    let status = get_account_status(&proxy).await;
    let crm = &status["callers"][0];
    assert_eq!(
        json!([status["state"], status["tokens_free"], crm["name"], crm["used"]]),
        json!(["queueing", 0, "crm", 10])
    );
    assert_eq!(json!([crm["history"][0], crm["history"][149]]), json!([0, 10]));
    // The queue holds three windows of quota.
    assert!((25..=40).contains(&(status["through_in_ms"].as_u64().unwrap() / 60_000)), "{status}");
    assert_eq!(Metrics::scrape(&proxy).await.sum("queue_depth", r#"rank="live""#), 30);

    let (code, text) = run_command(&proxy.admin_url, &["status"]).await;
    assert!(code == 0 && text.contains("30 requests are waiting, and should be sent in about"), "{text}");
    assert!(text.lines().any(|line| line.split_whitespace().eq(["crm", "10", "10", "0"])), "{text}");
    assert!(
        text.contains("10 min after its attempt has ended. Now attempts that started in the last 10 min hold 10."),
        "{text}"
    );
    let json: Value = serde_json::from_str(&run_command(&proxy.admin_url, &["status", "--json"]).await.1).unwrap();
    assert_eq!(json["accounts"][0]["waiting"], 30);
    assert_eq!(sandbox.report().await.attempts, 10, "admin requests must spend no token");
}

/// A proxy whose only token is spent, so that all further requests wait.
async fn start_exhausted_proxy(sandbox: &Sandbox, settings: &str) -> Proxy {
    let settings = format!("quota: {{ limit: 1, window: 1m }}\n{settings}");
    let proxy = Proxy::builder(&sandbox.url, &settings).env("CRM_KEY", KEY).start().await;
    assert_eq!(proxy.chat(0).send().await.status, 202);
    proxy
}

#[tokio::test]
async fn status_summary_starts_with_losses_and_remediation() {
    let sandbox = Sandbox::start("").await;
    let proxy = start_exhausted_proxy(
        &sandbox,
        "queue: { max_wait: 1h }\noutbox: { after: never }\ncallers: [{ name: crm, key_env: CRM_KEY }]",
    )
    .await;
    let requests: Vec<_> = (1..=4).map(|n| proxy.chat(n).spawn()).collect();
    wait_until_queued(&proxy, 4).await;
    assert_eq!(get_account_status(&proxy).await["losses"], json!([]));
    let get_max_wait_ms = async || {
        let ranks = get_account_status(&proxy).await["ranks"].take();
        ranks.as_array().unwrap().iter().filter_map(|rank| rank["longest_wait_ms"].as_u64()).max()
    };
    wait_until("longest_wait_ms includes queued requests", async || get_max_wait_ms().await >= Some(1600)).await;
    assert!(Metrics::scrape(&proxy).await.sum("oldest_wait_seconds", "") >= 1);
    requests.iter().for_each(|request| request.abort());
    let logs = proxy.wait_for_request_logs(5).await;

    let status = get_account_status(&proxy).await;
    let (loss, first_sentence) = (&status["losses"][0], status["summary"][0].as_str().unwrap());
    assert_eq!(
        json!([loss["caller"], loss["reason"], loss["lost"], loss["requests"]]),
        json!(["crm", "hung-up", 4, 5])
    );
    assert!(
        first_sentence.starts_with("Caller crm lost 4 of 5 requests in the last 5 min.")
            && first_sentence.contains("client disconnected"),
        "{first_sentence}"
    );
    let after: u64 = first_sentence.split(['=', ',']).find_map(|part| part.strip_suffix('s')?.parse().ok()).unwrap();
    assert!(first_sentence.contains("Set WASPY_PROXY_OUTBOX_AFTER="), "{first_sentence}");
    assert!((1000..logs[4]["elapsed_ms"].as_u64().unwrap()).contains(&(after * 1000)), "{first_sentence}");
    assert!(run_command(&proxy.admin_url, &["status"]).await.1.lines().nth(3).unwrap().contains(first_sentence));
    assert_eq!(Metrics::scrape(&proxy).await.sum("lost_requests_total", r#"caller="crm",reason="hung-up""#), 4);
    assert!(get_max_wait_ms().await >= Some(1600), "longest_wait_ms must include cancelled requests");
    assert_eq!(Metrics::scrape(&proxy).await.sum("wait_seconds_count", ""), 5);
}

#[tokio::test]
async fn remediation_names_effective_setting() {
    let sandbox = Sandbox::start("").await;
    let settings = "callers: [{ name: crm, key_env: CRM_KEY, outbox_after: never }]
templates: [{ name: code, max_wait: 1s }]";
    let proxy = start_exhausted_proxy(&sandbox, settings).await;
    for (request, remediation) in [
        (proxy.chat(1), "Set `outbox_after: 10s` on this caller,"),
        (proxy.template("code", 1), "Set `outbox_after: 10s` on the template code,"),
        (proxy.get("/channels"), "Raise queue.max_wait"),
        (proxy.chat(2).key("wspy_unlisted"), "Set WASPY_PROXY_OUTBOX_AFTER=10s,"),
    ] {
        assert_eq!(request.send().await.status, 429);
        let summary = get_account_status(&proxy).await["summary"].to_string();
        assert!(summary.contains(remediation) && summary.contains("was refused"), "{summary}");
    }
}

#[tokio::test]
async fn losses_expire_after_five_windows_and_exclude_upstream_4xx() {
    let sandbox = Sandbox::start("").await;
    let proxy = Proxy::start(&sandbox.url, "quota: { window: 500ms }").await;
    assert_eq!(proxy.get("/contacts/nobody").send().await.status, 404);
    assert_eq!(get_account_status(&proxy).await["losses"], json!([]));
    proxy.batch("sale", 2).fault("html-503").send().await;
    assert_eq!(get_account_status(&proxy).await["losses"][0]["reason"], "in-doubt");
    wait_until("the loss expires", async || get_account_status(&proxy).await["losses"] == json!([])).await;
    assert_eq!(Metrics::scrape(&proxy).await.sum("lost_requests_total", ""), 1);
}

#[tokio::test]
async fn outage_affects_summary_and_metrics_but_not_readiness() {
    let (upstream, redis) = (ClosedPort::new(), ClosedPort::new());
    let proxy = Proxy::start(&upstream.url, &format!("redis: {{ url: 'redis://{}' }}", redis.address)).await;
    let _requests: Vec<_> = (0..4).map(|n| proxy.chat(n).spawn()).collect();
    wait_until("the outage is reported", async || get_account_status(&proxy).await["state"] == "outage").await;

    let summary = get_account_status(&proxy).await["summary"].to_string();
    assert!(summary.contains("Waspy has been down for") && summary.contains("Redis is unreachable"), "{summary}");
    let metrics = Metrics::scrape(&proxy).await;
    assert_eq!([metrics.sum("outage", ""), metrics.sum("redis_up", "")], [1, 0]);
    assert!(metrics.sum("failures_in_a_row", "") >= 3);
    for page in ["/healthz", "/readyz"] {
        assert_eq!(proxy.admin(page).send().await.status, 200);
    }
}

#[tokio::test]
async fn status_names_unreachable_postgres() {
    let (sandbox, postgres) = (Sandbox::start("").await, ClosedPort::new());
    let proxy =
        Proxy::builder(&sandbox.url, &format!("outbox: {{ store: 'postgres://user@{}/db' }}", postgres.address));
    let proxy = proxy.env("WASPY_PROXY_OUTBOX_KEY", &"5e".repeat(32)).start().await;
    assert_eq!(proxy.chat(1).send().await.status, 202);
    let summary_contains =
        async || get_account_status(&proxy).await["summary"].to_string().contains("PostgreSQL is unreachable");
    wait_until("the summary reports the failure", summary_contains).await;
}

#[tokio::test]
async fn status_reports_outbox_progress_per_template() {
    let fixture = OutboxFixture::open("").await;
    let proxy = fixture.proxy("quota: { limit: 10, window: 20s }\ntemplates: [{ name: flash, expires: 3s }]").await;
    assert!(proxy.admin("/status").send().await.json()["outbox"].is_null());
    store_request(proxy.template("unapproved", 0)).await;
    fixture.wait_until_drained().await;
    fixture.run_command("pause --all");
    store_request(proxy.template("flash", 0)).await;
    for n in 0..40 {
        store_request(proxy.template("promo", n)).await;
    }
    let summary_contains = async |text| get_account_status(&proxy).await["summary"].to_string().contains(text);
    wait_until("the expiry is reported", async || summary_contains("1 stored request ended expired").await).await;
    wait_until("the pause is reported", async || {
        summary_contains("The outbox has 40 requests to send, but is paused.").await
    })
    .await;
    let text = run_command(&proxy.admin_url, &["status"]).await.1;
    for row in ["flash default 0 0 0 1 0 0", "promo default 40 0 0 0 0 0 paused", "unapproved default 0 0 1 0 0 0"] {
        assert!(
            text.lines().any(|line| line.split_whitespace().collect::<Vec<_>>().join(" ").starts_with(row)),
            "{text}"
        );
    }

    fixture.run_command("resume --all");
    let promo = async || proxy.admin("/status").send().await.json()["outbox"]["templates"][1].take();
    wait_until("a stored request is sent", async || promo().await["requests"]["sent"] != 0).await;
    let promo = promo().await;
    assert!((40..=100).contains(&(promo["through_in_ms"].as_u64().unwrap() / 1000)), "{promo}");
    assert!(summary_contains("to send, and should be sent in about").await && !summary_contains("waiting").await);
    let metrics = Metrics::scrape(&proxy).await;
    assert_eq!([metrics.sum("outbox_requests", "promo"), metrics.sum("outbox_store_up", "")], [40, 1]);
    assert_eq!(["expired", "rejected", "unknown"].map(|end| metrics.sum("outbox_ended_total", end)), [1, 1, 0]);
    assert_eq!(get_account_status(&proxy).await["losses"], json!([]));
}

#[tokio::test]
async fn status_summary_starts_with_store_failure() {
    let (sandbox, postgres) = (Sandbox::start("").await, ClosedPort::new());
    let settings = format!("outbox: {{ after: 1s, store: 'postgres://user:s3cret@{}/db' }}", postgres.address);
    let proxy = Proxy::builder(&sandbox.url, &settings).env("WASPY_PROXY_OUTBOX_KEY", &"5e".repeat(32)).start().await;
    let is_reported_first =
        async || get_account_status(&proxy).await["summary"][0].to_string().contains("The outbox gives no receipts");
    wait_until("the summary reports the failure", is_reported_first).await;
    assert_eq!(Metrics::scrape(&proxy).await.sum("outbox_store_up", ""), 0);
    assert!(!proxy.admin("/status").send().await.text().contains("s3cret"));
}

#[tokio::test]
async fn status_reports_pause_and_external_usage() {
    let sandbox = Sandbox::start("--limit 10 --window 5m").await;
    let proxy = Proxy::start(&sandbox.url, "quota: { limit: 10, window: 5m }\nqueue: { max_wait: 1h }").await;
    send_all((0..10).map(|n| sandbox.chat(n))).await;
    let _request = proxy.chat(10).spawn();
    wait_until("the pause is reported", async || get_account_status(&proxy).await["state"] == "paused").await;

    let status = get_account_status(&proxy).await;
    assert_eq!(status["summary"][0], "Waspy returned 429, so nothing is sent for another 5 min.");
    let metrics = Metrics::scrape(&proxy).await;
    assert_eq!([metrics.sum("paused", ""), metrics.sum("upstream_rate_limited_total", "")], [1, 1]);
    assert!(
        metrics.sum("outsiders_use", "") >= 9 && status["outsiders_history"][149] == status["outsiders"],
        "{status}"
    );
}

#[tokio::test]
async fn admin_port_is_read_only_and_does_not_forward() {
    let sandbox = Sandbox::start("").await;
    let proxy = Proxy::start(&sandbox.url, "").await;
    assert_eq!(TestRequest::new("POST", &proxy.admin_url, "/status").send().await.status, 405);
    assert_eq!(TestRequest::new("HEAD", &proxy.admin_url, "/readyz?probe").send().await.status, 200);
    assert_eq!(proxy.admin("/api/v2/channels").key(KEY).send().await.status, 404);
    assert_eq!(sandbox.report().await.attempts, 0);
}

#[tokio::test]
async fn status_and_health_commands_need_no_api_keys() {
    let proxy = Proxy::start(&ClosedPort::new().url, "").await;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "callers: [{ name: crm, key_env: UNSET }]").unwrap();
    for name in ["status", "health"] {
        let (code, output) = run_command(&proxy.admin_url, &[name, "--config", file.path().to_str().unwrap()]).await;
        assert_eq!(code, 0, "{output}");
    }
}

#[tokio::test]
#[cfg(unix)]
async fn health_exit_code_follows_readiness_on_wildcard_address() {
    let upstream = ClosedPort::new();
    let builder = Proxy::builder(&upstream.url, "shutdown_grace: 5m").env("WASPY_PROXY_ADMIN_LISTEN", "0.0.0.0:0");
    let mut proxy = builder.start().await;
    let port = proxy.admin_url.rsplit(':').next().unwrap();
    let address = format!("0.0.0.0:{port}");
    for address in [&address, &format!("[::]:{port}"), &format!("localhost:{port}")] {
        assert_eq!(run_command(address, &["health"]).await, (0, String::new()));
    }

    proxy.process.send_signal("TERM");
    wait_until("health fails", async || run_command(&address, &["health"]).await.0 == 1).await;
    assert!(run_command(&address, &["status"]).await.1.contains("shutting down"));
    proxy.process.send_signal("TERM");
    proxy.process.wait_for_exit().await;

    for name in ["health", "status"] {
        let (code, text) = run_command(&upstream.address, &[name]).await;
        assert!(code == 1 && text.contains("no proxy responds on"), "{text}");
    }
}

#[tokio::test]
#[ignore = "needs 10,000 open files"]
async fn pages_respond_quickly_with_ten_thousand_queued() {
    let sandbox = Sandbox::start("").await;
    let proxy =
        Proxy::builder_with_exact_settings(&sandbox.url, "queue: { max_wait: 2h, max_requests: 20000 }").start().await;
    let mut clients = Vec::new();
    for n in 0..10_200 {
        let body = template("promo", n).to_string();
        let head = format!("POST /api/v2/messages HTTP/1.1\r\nHost: proxy\r\nAuthorization: Bearer {KEY}\r\n");
        let client = clients.push_mut(RawClient::connect(proxy.address()).await);
        client.write(format!("{head}Content-Length: {}\r\n\r\n{body}", body.len())).await;
    }
    wait_until("10,000 requests are queued", async || {
        get_account_status(&proxy).await["waiting"].as_u64() >= Some(10_000)
    })
    .await;

    for page in ["/", "/status", "/metrics", "/readyz"] {
        let mut times = Vec::new();
        for _ in 0..101 {
            let started = Instant::now();
            assert_eq!(proxy.admin(page).send().await.status, 200);
            times.push(started.elapsed());
        }
        times.sort();
        println!("{page}: median {:?}, longest {:?}", times[50], times[100]);
        assert!(times[50] < Duration::from_millis(50));
    }
}

#[tokio::test]
#[ignore = "needs promtool"]
async fn promtool_accepts_metrics_and_alert_rules() {
    let (fixture, redis) = (OutboxFixture::open("").await, ClosedPort::new());
    let settings = json!({ "redis": { "url": format!("redis://{}", redis.address) },
                           "callers": [{ "name": "a\"} 1 \\ é", "account": "\\\"", "key_env": "CRM_KEY" }] });
    let (builder, receiver) = (fixture.builder(&settings.to_string()).env("CRM_KEY", KEY), ClosedPort::new());
    let proxy = crate::outbox::callbacks::enable_callbacks(builder, &receiver.url).start().await;
    send_all([proxy.chat(1).fault("cut"), proxy.template("b\"} 1\n\\", 2).key("wspy_unlisted")]).await;
    store_request(proxy.template("c\"} 1\n\\", 3)).await;
    store_request(proxy.template("blocked", 4).key("wspy_revoked")).await;
    wait_until("the flow of the revoked key is blocked", async || {
        !Metrics::scrape(&proxy).await.get_samples("outbox_blocked_requests", "").is_empty()
    })
    .await;
    let Metrics(metrics) = Metrics::scrape(&proxy).await;
    let scrape = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&scrape, &metrics).unwrap();

    for arguments in ["check metrics", "check rules alerts.yml", "test rules alerts.test.yml"] {
        let mut promtool = Command::new("promtool");
        promtool.current_dir("deploy/prometheus").args(arguments.split(' ')).stdin(scrape.reopen().unwrap());
        let output = promtool.output().expect("cannot run promtool");
        assert!(output.status.success(), "{arguments}: {output:?}");
    }
    let rules = std::fs::read_to_string("deploy/prometheus/alerts.yml").unwrap();
    for name in rules.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| word.starts_with("waspy_proxy_"))
    {
        assert!(metrics.lines().any(|line| line.split(['{', ' ']).next() == Some(name)), "no metric is named {name}");
    }
}
