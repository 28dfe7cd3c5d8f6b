//! Priority classes and account isolation. The simulation measures queue times; these tests check counts and order.

use ring::digest::{SHA256, digest};
use tokio::task::JoinHandle;

use crate::admin::wait_until_queued;
use crate::schedule::outages::wait_until_outage;
use crate::support::*;

/// No token is released during a test, and bulk stops while other classes still have tokens.
const ONE_LONG_WINDOW: &str = "quota: { limit: 120, window: 24h }\nqueue: { max_wait: 7d }";
const ONE_PER_MINUTE: &str = "quota: { limit: 1, window: 60s }";
const TWO_ACCOUNTS: &str = "
callers:
  - { name: crm, key_env: CRM_KEY, account: crm }
  - { name: shop, key_env: SHOP_KEY, account: shop }";
const FIRST_KEY: &str = "wspy_crm@crm";
const SECOND_KEY: &str = "wspy_shop@shop";

pub async fn assert_accepted(requests: impl IntoIterator<Item = JoinHandle<TestResponse>>) {
    for request in requests {
        let response = request.await.unwrap();
        assert_eq!(response.status, 202, "{response:?}");
    }
}

async fn start_with_two_accounts(sandbox: &Sandbox, yaml: &str) -> Proxy {
    Proxy::builder(&sandbox.url, &format!("{yaml}{TWO_ACCOUNTS}"))
        .env("CRM_KEY", FIRST_KEY)
        .env("SHOP_KEY", SECOND_KEY)
        .start()
        .await
}

#[tokio::test]
async fn priority_precedence_is_header_template_caller() {
    let sandbox = Sandbox::start("").await;
    let hash = hex::encode(digest(&SHA256, b"wspy_live"));
    let yaml = format!(
        "callers:
  - {{ name: cron, key_env: CRON_KEY, priority: bulk }}
  - {{ name: bot, key_sha256: '{hash}', priority: live }}
templates: [{{ name: code, priority: live }}, {{ name: promo, priority: bulk }}]
quota: {{ reserve: 0 }}"
    );
    let proxy = Proxy::builder(&sandbox.url, &yaml).env("CRON_KEY", "wspy_bulk").start().await;
    let cases = [
        (proxy.chat(0), "live"),
        (proxy.template("other", 1), "bulk"),
        (proxy.chat(2).key("wspy_bulk"), "bulk"),
        (proxy.template("other", 3).key("wspy_live"), "live"),
        (proxy.template("code", 4).key("wspy_bulk"), "live"),
        (proxy.template("promo", 5).key("wspy_live"), "bulk"),
        (proxy.template("code", 6).key("wspy_live").header("x-proxy-priority", "bulk"), "bulk"),
        (proxy.template("promo", 7).key("wspy_bulk").header("x-proxy-priority", "live"), "live"),
    ];
    for (n, (request, expected_class)) in cases.into_iter().enumerate() {
        assert_eq!(request.send().await.status, 202);
        assert_eq!(proxy.wait_for_request_logs(n + 1).await[n]["rank"], expected_class, "case {n}");
    }
}

#[tokio::test]
async fn template_max_wait_overrides_caller_and_prefer_only_shortens() {
    let sandbox = Sandbox::start("").await;
    let yaml = format!(
        "{ONE_PER_MINUTE}
queue: {{ max_wait: 1h }}
callers: [{{ name: short, key_env: SHORT_KEY, max_wait: 5s }}]
templates: [{{ name: code, max_wait: 5s }}, {{ name: promo, max_wait: 1h }}]"
    );
    let proxy = Proxy::builder(&sandbox.url, &yaml).env("SHORT_KEY", "wspy_short").start().await;
    proxy.chat(0).send().await;
    let short_wait_requests = [
        proxy.chat(1).key("wspy_short"),
        proxy.template("code", 2),
        proxy.template("promo", 3).header("prefer", "wait=3"),
        proxy.template("code", 4).header("prefer", "wait=3600"),
    ];
    for response in send_all(short_wait_requests).await {
        response.assert_envelope(429, Some("not-sent"));
        let queued = response.header("server-timing").unwrap().split(['=', ',']).nth(1).unwrap();
        assert!(queued.parse::<f64>().unwrap() < 2500.0, "not rejected on arrival: {response:?}");
        assert!((6..=61).contains(&response.get_numeric_header("retry-after")), "{response:?}");
    }
    let _long_wait_requests = [proxy.chat(5).spawn(), proxy.template("promo", 6).key("wspy_short").spawn()];
    wait_until_queued(&proxy, 2).await;
    assert_eq!(sandbox.report().await.attempts, 1);
}

#[tokio::test]
async fn full_queue_evicts_newest_bulk_request() {
    let sandbox = Sandbox::start("").await;
    let proxy =
        Proxy::start(&sandbox.url, &format!("{ONE_PER_MINUTE}\nqueue: {{ max_requests: 2, max_wait: 1h }}")).await;
    proxy.chat(0).send().await;
    let oldest = proxy.template("promo", 1).spawn();
    wait_until_queued(&proxy, 1).await;
    let newest = proxy.template("promo", 2).spawn();
    wait_until_queued(&proxy, 2).await;
    proxy.template("promo", 3).send().await.assert_envelope(429, Some("not-sent"));

    let chat = proxy.chat(4).spawn();
    newest.await.unwrap().assert_envelope(429, Some("not-sent"));
    wait_until_queued(&proxy, 2).await;
    assert!(!oldest.is_finished() && !chat.is_finished());
}

#[tokio::test]
async fn full_queue_is_isolated_per_account() {
    let sandbox = Sandbox::start("").await;
    let proxy =
        start_with_two_accounts(&sandbox, &format!("{ONE_PER_MINUTE}\nqueue: {{ max_requests: 1, max_wait: 1h }}"))
            .await;
    proxy.chat(0).key(FIRST_KEY).send().await;
    let _waiting = proxy.chat(1).key(FIRST_KEY).spawn();
    wait_until_queued(&proxy, 1).await;
    proxy.chat(2).key(FIRST_KEY).send().await.assert_envelope(429, Some("not-sent"));
    assert_eq!(proxy.chat(3).key(SECOND_KEY).send().await.status, 202);
    assert_eq!(sandbox.delivered().await, ["chat-0", "chat-3"]);
}

#[tokio::test]
async fn pause_is_isolated_per_account() {
    let sandbox = Sandbox::start("--limit 1").await;
    let proxy = start_with_two_accounts(&sandbox, "").await;
    sandbox.chat(0).key(FIRST_KEY).send().await;
    let (rate_limited, paused) = (proxy.chat(1).key(FIRST_KEY).send().await, proxy.chat(2).key(FIRST_KEY).send().await);
    assert_eq!(
        [(rate_limited.status, rate_limited.attempts()), (paused.status, paused.attempts())],
        [(429, 1), (429, 0)]
    );
    assert_eq!(proxy.chat(3).key(SECOND_KEY).send().await.status, 202);
}

#[tokio::test]
async fn outage_is_isolated_per_account() {
    let sandbox = Sandbox::start("").await;
    let proxy = start_with_two_accounts(&sandbox, "").await;
    sandbox.post_control("/sandbox/outage", serde_json::json!({ "length": "1h", "account": "crm" })).await;
    let blocked = wait_until_outage(&proxy, FIRST_KEY).await;
    assert_eq!(proxy.chat(9).key(SECOND_KEY).send().await.status, 202);

    // The other account's success did not end the outage, so a batch is still blocked.
    proxy
        .batch("promo", 1)
        .key(FIRST_KEY)
        .header("prefer", "wait=1")
        .send()
        .await
        .assert_envelope(503, Some("not-sent"));
    assert_eq!(sandbox.report().await.log.iter().filter(|attempt| attempt.key == SECOND_KEY).count(), 1);
    assert!(blocked.iter().all(|request| !request.is_finished()));
}

#[tokio::test]
async fn retry_blocks_only_its_recipient() {
    let sandbox = Sandbox::start("").await;
    let proxy = Proxy::start(&sandbox.url, "retry: { delays: [3s] }").await;
    let message = |n: usize| {
        let mut body = chat(0);
        body["clientRef"] = n.to_string().into();
        proxy.post("/messages", &body)
    };
    assert_accepted([message(1).spawn()]).await;
    let mut requests = vec![message(2).fault("json-500").spawn()];
    sandbox.wait_for_attempts(2).await;
    for n in 3..=5 {
        wait_until_queued(&proxy, n - 2).await;
        requests.push(message(n).spawn());
    }
    assert_accepted([proxy.chat(9).spawn()]).await;
    assert_accepted(requests).await;
    assert_eq!(sandbox.delivered().await, ["1", "chat-9", "2", "3", "4", "5"]);
}

#[tokio::test]
async fn login_code_and_chat_precede_campaign_on_same_key() {
    let burst_builders: [fn(&Proxy, usize) -> TestRequest; 3] = [
        |proxy, n| proxy.template("promo", n),
        |proxy, n| proxy.template(&format!("offer_{}", n % 40), n),
        Proxy::chat,
    ];
    join_all(burst_builders.map(async |build_request| {
        let sandbox = Sandbox::start("--window 10m").await;
        let proxy = Proxy::start(&sandbox.url, "quota: { window: 10m }\nqueue: { max_wait: 7d }").await;
        let _burst: Vec<_> = (0..200).map(|n| build_request(&proxy, n).spawn()).collect();
        // The initial allowance. On a slow machine the requests may arrive too slowly for a larger initial burst.
        sandbox.wait_for_attempts(30).await;
        sleep_ms(1500).await;
        assert_accepted([proxy.chat(900).spawn(), proxy.template("login_code", 901).spawn()]).await;
        assert!(sandbox.report().await.delivered < 100);
    }))
    .await;
}

#[tokio::test]
async fn chat_is_live_in_any_encoding_and_polls_do_not_block_reads_of_other_keys() {
    let sandbox = Sandbox::start("--window 24h").await;
    let proxy = Proxy::start(&sandbox.url, "quota: { window: 24h, reserve: 0 }\nqueue: { max_wait: 7d }").await;
    let requests = [
        proxy.chat(0).body(format!("\u{feff}{}", chat(0))),
        proxy.post("/messages/", &chat(1)),
        proxy.post("//messages", &chat(2)),
    ];
    for (n, request) in requests.into_iter().enumerate() {
        request.send().await;
        assert_eq!(proxy.wait_for_request_logs(n + 1).await[n]["rank"], "live", "spelling {n}");
    }

    let proxy = Proxy::start(&sandbox.url, ONE_LONG_WINDOW).await;
    let _polls: Vec<_> = (0..200).map(|n| proxy.get(&format!("/messages/{n}")).spawn()).collect();
    wait_until("polls are queued", async || {
        proxy.admin("/status").send().await.json()["accounts"][0]["waiting"].as_u64() > Some(100)
    })
    .await;
    assert_eq!(proxy.get("/conversations/1").key("wspy_bot").header("prefer", "wait=30").send().await.attempts(), 1);
}
