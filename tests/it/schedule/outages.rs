//! An outage blocks only the failing flows. The simulation measures queue times; these tests check counts and order.

use serde_json::json;
use tokio::task::JoinHandle;

use crate::admin::wait_until_queued;
use crate::schedule::priorities::assert_accepted;
use crate::schedule::retries::start_servers;
use crate::support::*;

/// Starts three messages that fail, and waits until the proxy detects an outage.
pub async fn wait_until_outage(proxy: &Proxy, key: &str) -> Vec<JoinHandle<TestResponse>> {
    let requests = (0..3).map(|n| proxy.chat(n).key(key).spawn()).collect();
    proxy.process.wait_for_line("Waspy looks down").await;
    requests
}

#[tokio::test]
async fn outage_blocks_queue_and_batch_is_sent_once_afterwards() {
    let (sandbox, proxy) = start_servers("", "queue: { max_wait: 2m }").await;
    sandbox.set_faults(json!({ "rate": 1.0, "kinds": ["html-503"], "when": "before" })).await;
    let mut requests = wait_until_outage(&proxy, KEY).await;
    requests.push(proxy.batch("promo", 5).spawn());
    requests.extend((3..10).map(|n| proxy.chat(n).spawn()));
    wait_until_queued(&proxy, 11).await;
    // More than a request's own retries.
    sandbox.wait_for_attempts(sandbox.report().await.attempts + 5).await;

    sandbox.set_faults(json!({})).await;
    assert_accepted(requests).await;
    let report = sandbox.report().await;
    assert_eq!((report.delivered, report.doubled), (15, 0));
    assert_eq!(report.log.iter().filter(|attempt| attempt.path.ends_with("/batch")).count(), 1);
}

#[tokio::test]
async fn failing_route_or_key_does_not_block_other_flows() {
    let build_failing_request: [fn(&Proxy, usize) -> TestRequest; 2] =
        [|proxy, n| proxy.get(&format!("/channels?n={n}")), |proxy, n| proxy.chat(n).key("wspy_b")];
    join_all(build_failing_request.map(async |build_failing_request| {
        // A blocked request would not be retried for an hour.
        let (sandbox, proxy) =
            start_servers("", "retry: { delays: [1h] }\nqueue: { max_wait: 1d }\nquota: { window: 1h }").await;
        proxy.get("/templates").send().await;
        let failing: Vec<_> = (0..3).map(|n| build_failing_request(&proxy, n).fault("json-500*").spawn()).collect();
        proxy.process.wait_for_line("Waspy looks down").await;

        assert_eq!(proxy.chat(9).send().await.status, 202);
        proxy.process.wait_for_line("Waspy is back").await;
        assert!(sandbox.report().await.attempts == 5 && failing.iter().all(|request| !request.is_finished()));
    }))
    .await;
}

#[tokio::test]
async fn status_429_with_remaining_quota_blocks_only_its_flow() {
    let upstream = RawUpstream::start(|request| match request.line.starts_with("PATCH") {
        true => {
            vec![respond_with(429, &["Retry-After: 600", "X-RateLimit-Limit: 120", "X-RateLimit-Remaining: 118"], "")]
        }
        false => vec![respond_with(202, &[], "{}")],
    })
    .await;
    let proxy = Proxy::builder_with_exact_settings(&upstream.url, "").start().await;
    for attempts in [1, 0] {
        let response = proxy.call("PATCH", "/contacts/1").send().await;
        response.assert_envelope(429, Some("not-sent"));
        assert!(response.attempts() == attempts && response.get_numeric_header("retry-after") > 500, "{response:?}");
    }
    assert_eq!(proxy.chat(1).send().await.status, 202);
}

#[tokio::test]
async fn single_failing_request_is_not_an_outage() {
    let (_sandbox, proxy) = start_servers("", "").await;
    assert_eq!(proxy.get("/channels").fault("json-500*").send().await.attempts(), 5);
    proxy.wait_for_request_logs(1).await;
    assert!(proxy.logs().iter().all(|line| line["message"] != "Waspy looks down"));
    assert!(proxy.admin("/metrics").send().await.text().contains("waspy_proxy_outage{account=\"default\"} 0"));
}
