//! Coalescing and the cache over sockets. `tests/virtual_time/reads/` has their rules.

use std::time::Duration;

use serde_json::json;

use crate::admin::{get_account_status, run_command, wait_until_queued};
use crate::outbox::fixture::OutboxFixture;
use crate::support::*;

const CACHE_SETTINGS: &str = "cache: [{ route: ' get  /api/v2/contacts/:id ', ttl: 1h }]";

#[tokio::test]
async fn hit_has_age_and_no_quota_headers_until_stored_write_is_sent() {
    let fixture = OutboxFixture::open("").await;
    let (sandbox, proxy) = (&fixture.sandbox, fixture.proxy(CACHE_SETTINGS).await);
    let created = proxy.post("/contacts", &json!({ "phoneNumber": phone(1), "name": "old" })).send().await.json();
    let path = format!("/contacts/{}", created["data"]["id"].as_str().unwrap());
    let (miss, hit) = (proxy.get(&path).send().await, proxy.get(&path).send().await);
    assert_eq!((miss.header("cache-status"), miss.header("age")), (Some("waspy-proxy; fwd=miss"), None));
    assert!(hit.header("cache-status").unwrap().starts_with("waspy-proxy; hit; ttl=3") && hit.header("age").is_some());
    let count_quota_headers = |response: &TestResponse| {
        response.headers.keys().filter(|name| name.as_str().starts_with("x-ratelimit")).count()
    };
    assert_eq!((count_quota_headers(&miss), count_quota_headers(&hit)), (3, 0));
    assert_eq!((&hit.body, hit.attempts(), sandbox.report().await.attempts), (&miss.body, 0, 2));
    let metrics = proxy.admin("/metrics").send().await;
    assert!(metrics.text().contains(r#"cached_responses_total{account="default",route="/api/v2/contacts/:id"} 1"#));

    let write = proxy.call("PATCH", &path).json(&json!({ "name": "new" })).header("prefer", "respond-async");
    assert_eq!(write.send().await.outcome(), Some("stored"));
    wait_until("the write is visible", async || proxy.get(&path).send().await.json()["data"]["name"] == "new").await;
}

#[tokio::test]
async fn subscribers_share_one_large_body_and_slow_one_delays_no_other() {
    const BODY_SIZE: usize = 12 << 20;
    let upstream = RawUpstream::start(|request| match request.index {
        // Until the first response, the proxy starts no other attempt.
        0 => vec![Step::Sleep(Duration::from_secs(3)), respond_with(200, &[], "{}")],
        _ => vec![respond_with(200, &[], vec![b' '; BODY_SIZE])],
    })
    .await;
    let yaml = "{ queue: { max_bytes: 16MiB }, retry: { delays: [1m] }, upstream: { timeout: 1m } }";
    let proxy = Proxy::start(&upstream.url, yaml).await;
    let first = proxy.get("/channels").spawn();
    wait_until("the first attempt has started", async || upstream.requests().len() == 1).await;
    let mut slow_client = RawClient::connect(proxy.address()).await;
    slow_client.write(format!("GET /api/v2/export HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\n\r\n")).await;
    wait_until_queued(&proxy, 1).await;

    let responses = send_all((0..5).map(|index| proxy.get("/export").header("x-request-id", &index.to_string()))).await;
    assert!(responses.iter().all(|response| (response.status, response.body.len()) == (200, BODY_SIZE)));
    assert_eq!((first.await.unwrap().status, slow_client.read_response().await.body.len()), (200, BODY_SIZE));
    assert_eq!(upstream.requests().len(), 2);
    let metrics = proxy.admin("/metrics").send().await;
    assert!(metrics.text().contains(r#"coalesced_responses_total{account="default",route="other"} 5"#));
}

#[tokio::test]
async fn status_suggests_cache_only_for_repeated_reads() {
    let sandbox = Sandbox::start("").await;
    let proxy = Proxy::start(&sandbox.url, "quota: { window: 10m }").await;
    for index in 0..8 {
        proxy.get("/templates").send().await;
        proxy.get(&format!("/contacts?page={}", index + 1)).send().await;
    }
    proxy.chat(1).send().await;
    let suggestion = r#"- { route: "GET /api/v2/templates", ttl: 30s }"#;
    let routes = get_account_status(&proxy).await["routes"].take();
    let rows = routes.as_array().unwrap().iter().map(|row| json!([row["route"], row["used"], row["suggested_cache"]]));
    let expected =
        json!([["/api/v2/contacts", 8, null], ["/api/v2/templates", 8, suggestion], ["/api/v2/messages", 1, null]]);
    assert_eq!(json!(rows.collect::<Vec<_>>()), expected);

    let (_, output) = run_command(&proxy.admin_url, &["status"]).await;
    assert!(output.contains("POST /api/v2/messages  1"), "{output}");
    let yaml: Vec<_> = output.lines().skip_while(|line| !line.contains("cache:")).take(2).collect();
    let cached_proxy = Proxy::start(&sandbox.url, &yaml.join("\n")).await;
    cached_proxy.get("/templates").send().await;
    assert_eq!(cached_proxy.get("/templates").send().await.attempts(), 0);
}

#[tokio::test]
async fn invalid_cache_entry_stops_start() {
    let upstream = ClosedPort::new();
    for (entry, expected) in [
        ("route: POST /api/v2/messages, ttl: 5s", r#"cache[1].route: "POST /api/v2/messages" is not GET"#),
        ("route: 'GET /api/v2/contacts?tag', ttl: 5s", r#"cache[1].route: "GET /api/v2/contacts?tag" is not GET"#),
        ("route: GET /api/v2/templates", r#"cache[1]: "GET /api/v2/templates" has no ttl"#),
        ("route: GET /api/v2/templates, ttl: 0s", r#"cache[1].ttl: "0s" is out of range"#),
        ("route: GET /api/v2/channels/, ttl: 5s", r#"cache[1]: "GET /api/v2/channels" is listed twice"#),
        ("ttl: 5s", "cache[1]: has no route"),
    ] {
        let yaml = format!("cache: [{{ route: GET /api/v2/channels, ttl: 1s }}, {{ {entry} }}]");
        let lines = Proxy::builder_with_exact_settings(&upstream.url, &yaml).expect_startup_failure().await;
        assert!(lines.len() == 1 && lines[0].contains(expected), "{expected} in {lines:?}");
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn cache_memory_is_bounded_at_ten_times_its_capacity() {
    const BODY_SIZE: usize = 500 << 10;
    let upstream = RawUpstream::always(respond_with(200, &[], vec![b' '; BODY_SIZE])).await;
    let proxy =
        Proxy::start(&upstream.url, &format!("quota: {{ limit: 1000000, pace: 100000 }}\n{CACHE_SETTINGS}")).await;
    proxy.get("/channels").send().await;
    let (initial_mib, count) = (proxy.process.get_memory_mib(), 10 * (16 << 20) / BODY_SIZE);
    for index in 0..count {
        assert_eq!(proxy.get(&format!("/contacts/{index}")).send().await.attempts(), 1);
    }
    assert_eq!(proxy.get(&format!("/contacts/{}", count - 1)).send().await.attempts(), 0);
    let growth = proxy.process.get_memory_mib() - initial_mib;
    println!("{growth} MiB");
    assert!(growth <= 20, "{growth} MiB");
}
