//! SIGHUP: new settings take effect without interrupting any request.

use serde_json::json;
use tempfile::NamedTempFile;

use crate::admin::{get_account_status, wait_until_queued};
use crate::support::*;

/// A proxy, and the file that it reads its settings from.
struct Reloadable {
    proxy: Proxy,
    file: NamedTempFile,
}

impl Reloadable {
    async fn start(sandbox: &Sandbox, yaml: &str) -> Self {
        let file = NamedTempFile::new().unwrap();
        std::fs::write(&file, yaml).unwrap();
        let proxy = Proxy::builder_with_exact_settings(&sandbox.url, "")
            .env("WASPY_PROXY_CONFIG", file.path().to_str().unwrap());
        Self { proxy: proxy.env("CRM_KEY", "wspy_crm").start().await, file }
    }

    /// Returns the line that the proxy logged about it.
    async fn reload(&self, yaml: &str) -> String {
        let list_reload_lines =
            || self.proxy.process.lines().into_iter().filter(|line| line.contains("reloaded")).collect::<Vec<_>>();
        let before = list_reload_lines().len();
        std::fs::write(&self.file, yaml).unwrap();
        self.proxy.process.send_signal("HUP");
        wait_until("the reload is logged", async || list_reload_lines().len() > before).await;
        list_reload_lines().remove(before)
    }
}

fn format_limit_settings(limit: u32) -> String {
    format!("quota: {{ limit: {limit}, window: 10m, reserve: 0 }}\nqueue: {{ max_wait: 2h }}\n")
}

#[tokio::test]
async fn reload_preserves_queued_requests_and_spent_tokens() {
    let sandbox = Sandbox::start("--window 10m").await;
    let running = Reloadable::start(&sandbox, &format_limit_settings(2)).await;
    let proxy = &running.proxy;
    let requests: Vec<_> = (0..6).map(|n| proxy.chat(n).spawn()).collect();
    proxy.wait_for_request_logs(2).await;
    wait_until_queued(proxy, 4).await;

    running.reload(&format_limit_settings(2)).await;
    let status = get_account_status(proxy).await;
    assert_eq!(json!([status["waiting"], status["tokens_free"], status["attempts"]]), json!([4, 0, 2]));

    running.reload(&format_limit_settings(100)).await;
    assert!(join_all(requests).await.into_iter().all(|response| response.unwrap().status == 202));
    assert_eq!(
        (get_account_status(proxy).await["tokens_free"].as_u64(), sandbox.report().await.delivered),
        (Some(94), 6)
    );

    running.reload(&format_limit_settings(3)).await;
    assert_eq!(proxy.chat(7).header("prefer", "wait=1").send().await.status, 429);
}

#[tokio::test]
async fn reload_applies_callers_templates_queue_and_retry() {
    let sandbox = Sandbox::start("").await;
    let running = Reloadable::start(&sandbox, "").await;
    let settings = "callers: [{ name: crm, key_env: CRM_KEY, account: shop }]
templates: [{ name: promo, priority: bulk }]
queue: { max_body: 1KiB }
retry: { delays: [] }";
    running.reload(settings).await;

    let proxy = &running.proxy;
    assert_eq!(proxy.template("promo", 1).key("wspy_crm").send().await.status, 202);
    let line = &proxy.wait_for_request_logs(1).await[0];
    assert_eq!(json!([line["account"], line["caller"], line["rank"]]), json!(["shop", "crm", "bulk"]));
    assert_eq!(proxy.admin("/status").send().await.json()["accounts"][1]["attempts"], 1);
    assert_eq!(proxy.call("POST", "/messages").body("x".repeat(2000)).send().await.status, 413);
    assert_eq!(proxy.chat(2).fault("html-503").send().await.attempts(), 1);
}

#[tokio::test]
async fn reloaded_outbox_after_applies_to_new_requests() {
    let (sandbox, directory) = (Sandbox::start("").await, tempfile::tempdir().unwrap());
    let store = directory.path().join("outbox.db");
    let build_settings =
        |after| json!({ "quota": { "limit": 1, "window": "10m" }, "outbox": { "store": store, "after": after } });
    let running = Reloadable::start(&sandbox, &build_settings("never").to_string()).await;
    let proxy = &running.proxy;
    assert_eq!([proxy.chat(1).send().await.status, proxy.chat(2).send().await.status], [202, 429]);
    running.reload(&build_settings("10s").to_string()).await;
    assert_eq!(proxy.chat(3).send().await.outcome(), Some("stored"));
    assert!(
        get_account_status(proxy).await["losses"][0]["cure"]
            .to_string()
            .contains("The outbox is set to take such messages")
    );
}

#[tokio::test]
async fn invalid_file_is_logged_and_ignored() {
    let sandbox = Sandbox::start("").await;
    let running = Reloadable::start(&sandbox, &format_limit_settings(7)).await;
    for (invalid_yaml, cause) in [("retry: { dealys: [] }", "dealys"), ("callers: [{ name: a, key_env: NEW }]", "NEW")]
    {
        let line = running.reload(&(format_limit_settings(50) + invalid_yaml)).await;
        assert!(line.contains("ERROR") && line.contains(cause), "{line}");
    }
    assert_eq!(get_account_status(&running.proxy).await["limit"], 7);
    assert_eq!(running.proxy.chat(1).send().await.status, 202);
}

#[tokio::test]
async fn empty_file_is_refused_and_empty_mapping_restores_defaults() {
    let sandbox = Sandbox::start("").await;
    let running = Reloadable::start(&sandbox, &format_limit_settings(7)).await;
    for yaml in ["", " \r\n", "\u{feff}", "# quota: { limit: 7 }\n", "---\n"] {
        let line = running.reload(yaml).await;
        assert!(line.contains("ERROR") && line.contains("is empty"), "{yaml:?}: {line}");
        assert_eq!(get_account_status(&running.proxy).await["limit"], 7);
    }
    running.reload("{}").await;
    assert_eq!(get_account_status(&running.proxy).await["limit"], 120);
}

#[tokio::test]
async fn reload_logs_changed_keys_without_values() {
    let sandbox = Sandbox::start("").await;
    let build_settings = |max_wait: &str, once: bool, key_byte: &str| {
        let callers = json!([{ "name": "crm", "key_sha256": key_byte.repeat(32) }]);
        let templates = json!([{ "name": "code" }, { "name": "promo", "once": once }]);
        json!({ "queue": { "max_wait": max_wait }, "callers": callers, "templates": templates }).to_string()
    };
    let running = Reloadable::start(&sandbox, &build_settings("1m", true, "ab")).await;
    for (yaml, expected) in [
        (build_settings("60s", true, "ab"), ""),
        (build_settings("2m", false, "cd"), "callers[crm].key_sha256, queue.max_wait, templates[promo].once"),
    ] {
        let line: serde_json::Value = serde_json::from_str(&running.reload(&yaml).await).unwrap();
        assert_eq!([&line["message"], &line["changed"]], ["the settings were reloaded", expected]);
    }
}

#[tokio::test]
async fn static_settings_are_logged_and_others_are_applied() {
    let sandbox = Sandbox::start("").await;
    let running = Reloadable::start(&sandbox, "").await;
    let settings =
        format_limit_settings(50) + "upstream: { timeout: 1s }\nredis: { url: 'redis://:s3cret@127.0.0.1:1' }";
    for _ in 0..2 {
        let line = running.reload(&settings).await;
        assert!(line.contains("restart: upstream.timeout, redis.url") && !line.contains("s3cret"), "{line}");
    }
    let status = get_account_status(&running.proxy).await;
    assert_eq!(json!([status["limit"], status["redis_up"]]), json!([50, null]));
}

#[tokio::test]
async fn sighup_without_regular_file_logs_error() {
    let sandbox = Sandbox::start("").await;
    for (file, cause) in [("", "without --config"), ("/dev/null", "not a regular file")] {
        let proxy = Proxy::builder_with_exact_settings(&sandbox.url, "").env("WASPY_PROXY_CONFIG", file).start().await;
        proxy.process.send_signal("HUP");
        assert!(proxy.process.wait_for_line("not reloaded").await.contains(cause));
        assert_eq!(proxy.chat(1).send().await.status, 202);
    }
}

#[tokio::test]
async fn reload_keeps_usage_history_and_applies_shutdown_grace() {
    let sandbox = Sandbox::start("").await;
    let mut running = Reloadable::start(&sandbox, "{ quota: { window: 30s }, shutdown_grace: 1h }").await;
    running.proxy.chat(1).send().await;
    running.reload("{ quota: { window: 1h }, shutdown_grace: 0s }").await;
    let status = get_account_status(&running.proxy).await;
    assert_eq!(json!([status["window_ms"], status["callers"][0]["used"]]), json!([3_600_000, 1]));
    running.proxy.process.send_signal("TERM");
    assert!(running.proxy.process.wait_for_exit().await.success());
}

#[tokio::test]
async fn reload_applies_cache_rules() {
    let sandbox = Sandbox::start("").await;
    let running = Reloadable::start(&sandbox, "{}").await;
    let format_rule = |ttl| format!("cache: [{{ route: GET /api/v2/templates, ttl: {ttl} }}]");
    for (yaml, expected_attempts) in [
        (format_rule("1h"), [1, 0]),
        (format_rule("1h"), [0, 0]),
        (format_rule("2h"), [1, 0]),
        (format_rule("never"), [0, 0]),
        ("{}".into(), [1, 1]),
    ] {
        running.reload(&yaml).await;
        for expected in expected_attempts {
            assert_eq!(running.proxy.get("/templates").send().await.attempts(), expected, "{yaml}");
        }
    }
}
