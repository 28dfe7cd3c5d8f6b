//! Crashes and clock jumps lose no stored request and cause no duplicate delivery.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::fixture::*;
use crate::support::*;

/// An effectively unlimited quota, and a short backoff after a lost attempt.
const FAST_RETRY_SETTINGS: &str = "
quota: { limit: 100000, window: 6s }
upstream: { timeout: 300ms }
retry: { delays: [20ms, 40ms] }
outbox: { after: 0s }";

/// Deletes the lease, so that a test need not wait 10 s for it to expire.
fn expire_lease(fixture: &OutboxFixture) {
    fixture.run_sql("DELETE FROM waspy_outbox_leases");
}

/// Builds request `n`. Every tenth is a batch of one.
fn build_request(proxy: &Proxy, n: usize) -> TestRequest {
    match n % 10 {
        0 => proxy.post("/messages/batch", &json!({ "messages": [template("batch_item", n)] })),
        _ => proxy.template("item", n),
    }
}

/// Kills the proxy at random times, while the client retries each request that got no response.
async fn kill_at_random(kill_count: usize) {
    let fixture = OutboxFixture::open("--limit 100000 --latency 10ms --lock 500ms").await;
    fixture.sandbox.set_faults(json!({ "rate": 0.05, "kinds": ["cut", "html-503", "json-500"] })).await;
    let (mut receipts, mut failed_indexes, mut next) = (HashMap::new(), Vec::new(), 0);
    for run_index in 0..=kill_count {
        let proxy = fixture.proxy(FAST_RETRY_SETTINGS).await;
        let lifetime = fastrand::u64(5..200);
        let numbers: Vec<usize> = failed_indexes.drain(..).chain(next..next + 30).collect();
        next += 30;
        let send = |n| {
            let request = build_request(&proxy, n);
            tokio::spawn(async move {
                sleep_ms(fastrand::u64(0..lifetime)).await;
                (n, request.try_send().await.ok())
            })
        };
        let requests: Vec<_> = numbers.into_iter().map(send).collect();
        sleep_ms(lifetime).await;
        let final_proxy = (run_index == kill_count).then_some(proxy);
        for request in requests {
            match request.await.unwrap() {
                (n, None) => failed_indexes.push(n),
                (n, Some(response)) if response.outcome() == Some("stored") => {
                    _ = receipts.insert(get_receipt_id(&response), n)
                }
                // A duplicate of a sent request, or of a batch that may be delivered.
                (_, Some(response)) => {
                    assert!(response.status == 202 || response.outcome() == Some("unknown"), "{response:?}");
                    assert_eq!(response.attempts(), 0, "{response:?}");
                }
            }
        }
        match final_proxy {
            Some(_) => {
                fixture.sandbox.set_faults(json!({})).await;
                fixture.wait_until_drained().await;
            }
            None => expire_lease(&fixture),
        }
    }

    assert!(failed_indexes.is_empty());
    fixture.count_unique_deliveries().await;
    let delivered: HashSet<_> = fixture.sandbox.delivered().await.into_iter().collect();
    let is_delivered = |n: usize| ["item", "batch_item"].iter().any(|name| delivered.contains(&format!("{name}-{n}")));
    assert!((0..next).filter(|n| n % 10 != 0).all(is_delivered), "a single message was lost");
    let rows = fixture.list("");
    assert_eq!(rows.len(), next);
    let states: HashMap<_, _> = rows.iter().map(|row| (row["id"].as_str().unwrap(), &row["state"])).collect();
    for (id, &n) in &receipts {
        match states[&**id].as_str().unwrap() {
            "sent" => assert!(is_delivered(n)),
            state => assert_eq!((state, n % 10), ("unknown", 0)),
        }
    }
}

#[tokio::test]
async fn few_kills_cause_no_loss_or_duplicate() {
    kill_at_random(6).await;
}

#[tokio::test]
#[ignore = "takes a minute"]
async fn two_hundred_kills_cause_no_loss_or_duplicate() {
    kill_at_random(200).await;
}

#[tokio::test]
async fn crash_keeps_key_of_in_flight_message_and_marks_batch_unknown() {
    let fixture = OutboxFixture::open("--lock 500ms").await;
    let proxy = fixture.proxy("upstream: { timeout: 500ms }").await;
    let message = store_request(proxy.chat(1).fault("stall:after, ok")).await;
    let batch = store_request(proxy.batch("offer", 1).fault("stall:after, ok")).await;
    fixture.sandbox.wait_for_attempts(2).await;
    drop(proxy);
    expire_lease(&fixture);

    let proxy = fixture.proxy("").await;
    build_outbox_request(&proxy, "DELETE", &message).send().await.assert_envelope(409, None);
    assert_eq!(
        (wait_for_final_state(&proxy, &message).await, wait_for_final_state(&proxy, &batch).await),
        ("sent".into(), "unknown".into())
    );
    assert_eq!((fixture.count_unique_deliveries().await, fixture.sandbox.report().await.attempts), (2, 3));
    let log = fixture.sandbox.report().await.log;
    assert!(log[2].at_ms > log[0].at_ms + 1000, "retried while the first attempt could still be running: {log:?}");
}

#[tokio::test]
#[ignore = "waits for a lease to expire"]
async fn sending_resumes_within_fifteen_seconds_of_a_crash() {
    let fixture = OutboxFixture::open("").await;
    let proxy = fixture.proxy("").await;
    assert_eq!(wait_for_final_state(&proxy, &store_request(proxy.chat(1)).await).await, "sent");
    drop(proxy);
    let (crashed, proxy) = (Instant::now(), fixture.proxy("").await);
    assert_eq!(wait_for_final_state(&proxy, &store_request(proxy.chat(2)).await).await, "sent");
    assert!(crashed.elapsed() < Duration::from_secs(15));
}

#[cfg(unix)]
#[tokio::test]
async fn shutdown_stores_queued_requests_and_releases_lease() {
    let fixture = OutboxFixture::open("--limit 1000").await;
    let mut proxy = fixture.proxy("quota: { limit: 20, reserve: 0 }\noutbox: { after: 20s }").await;
    let requests: Vec<_> = (0..40).map(|n| proxy.template("offer", n).spawn()).collect();
    let have_all_arrived = async || {
        let status = proxy.admin("/status").send().await.json();
        let classes = status["accounts"][0]["ranks"].as_array().unwrap().iter();
        let waiting: u64 = classes.map(|class| class["waiting"].as_u64().unwrap()).sum();
        waiting + requests.iter().filter(|request| request.is_finished()).count() as u64 >= 40
    };
    wait_until("all requests have arrived", have_all_arrived).await;
    proxy.process.send_signal("TERM");
    for request in requests {
        assert_eq!(request.await.unwrap().status, 202);
    }
    assert!(proxy.process.wait_for_exit().await.success());
    assert!(fixture.list("--state queued").len() >= 10);
    assert_eq!(fixture.run_sql("DELETE FROM waspy_outbox_leases"), 0);

    let _next = fixture.proxy("quota: { limit: 1000 }").await;
    fixture.wait_until_drained().await;
    assert_eq!(fixture.count_unique_deliveries().await, 40);
}

#[tokio::test]
async fn two_processes_on_one_file_send_no_duplicate() {
    let fixture = OutboxFixture::open("--limit 100000 --latency 5ms").await;
    let proxies =
        <[Proxy; 2]>::from(tokio::join!(fixture.proxy(FAST_RETRY_SETTINGS), fixture.proxy(FAST_RETRY_SETTINGS)));
    let responses = send_all((0..200).map(|n| proxies[n % 2].template("item", n))).await;
    // The leader loses its lease without noticing, as if it were suspended.
    fixture.sandbox.wait_for_attempts(20).await;
    expire_lease(&fixture);
    fixture.wait_until_drained().await;
    assert_eq!((fixture.count_unique_deliveries().await, fixture.sandbox.report().await.attempts), (200, 200));
    assert_eq!(get_stored_request(&proxies[1], &get_receipt_id(&responses[0])).await["status"], "sent");
}

#[tokio::test]
async fn possibly_delivered_message_is_not_retried_after_key_lifetime() {
    let fixture = OutboxFixture::open("").await;
    let proxy = fixture.proxy("outbox: { after: 0s }").await;
    fixture.run_command("pause --all");
    let ids =
        [store_request(proxy.chat(1)).await, store_request(proxy.chat(2)).await, store_request(proxy.chat(3)).await];
    // First tried 22 hours ago, 24 hours ago, and by a clock that has since been set back.
    for (seq, hours) in [(1, -22), (2, -24), (3, 5)] {
        fixture.run_sql(&format!(
            "UPDATE waspy_outbox_requests SET unsure_since = created + {hours} * 3600000 WHERE seq = {seq}"
        ));
    }
    fixture.run_command("resume --all");
    for (id, state) in ids.iter().zip(["sent", "unknown", "unknown"]) {
        assert_eq!(wait_for_final_state(&proxy, id).await, state);
    }
    assert_eq!(fixture.sandbox.delivered().await, ["chat-1"]);
}

#[cfg(target_os = "linux")]
#[tokio::test]
#[ignore = "needs faketime"]
async fn clock_jumps_and_suspension_cause_no_duplicate() {
    let fixture = OutboxFixture::open("--limit 100000 --latency 50ms --lock 500ms").await;
    fixture.sandbox.set_faults(json!({ "rate": 0.1, "kinds": ["cut"], "when": "after" })).await;
    let offset = fixture.directory.path().join("offset");
    let set_clock = |hours: &str| {
        std::fs::write(offset.with_extension("new"), hours).unwrap();
        std::fs::rename(offset.with_extension("new"), &offset).unwrap();
    };
    set_clock("+0h");
    let library = format!("/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", std::env::consts::ARCH);
    let builder = fixture.builder("quota: { limit: 600 }\nupstream: { timeout: 300ms }\noutbox: { after: 0s }");
    let builder = builder.env("LD_PRELOAD", &library).env("FAKETIME_TIMESTAMP_FILE", offset.to_str().unwrap());
    let proxy = builder.env("FAKETIME_NO_CACHE", "1").env("FAKETIME_DONT_FAKE_MONOTONIC", "1").start().await;

    for (round, hours) in ["+5h", "-3h", "+2h", "+0h"].into_iter().enumerate() {
        send_all((0..200).map(|n| build_request(&proxy, round * 200 + n))).await;
        proxy.process.send_signal("STOP");
        set_clock(hours);
        sleep_ms(300).await;
        proxy.process.send_signal("CONT");
    }
    fixture.wait_until_drained().await;
    fixture.count_unique_deliveries().await;
    let rows = fixture.list("");
    let created: HashSet<_> = rows.iter().map(|row| &row["createdAt"].as_str().unwrap()[..13]).collect();
    assert!(created.len() >= 4, "the clock did not jump: {created:?}");
    let is_message = |row: &&Value| row["template"] == "item";
    assert_eq!(rows.iter().filter(is_message).filter(|row| row["state"] == "sent").count(), 720);
}

#[tokio::test]
async fn row_records_that_its_handler_may_outlast_a_gateway_error() {
    for (fault, expected_count) in [("cut:after", 1), ("html-504:after", 1), ("html-503:after", 0)] {
        let fixture = OutboxFixture::open("").await;
        let proxy = fixture.proxy("outbox: { after: 0s }\nretry: { delays: [20s] }").await;
        store_request(proxy.template("offer", 1).fault(fault)).await;
        let count_rows = |condition: &str| {
            fixture.run_sql(&format!("UPDATE waspy_outbox_requests SET doubt = 1 WHERE doubt = 1 AND {condition}"))
        };
        wait_until("the attempt is recorded", async || count_rows("attempts = 1") == 1).await;
        // The next leader waits until the attempt would have timed out, instead of for a backoff.
        assert_eq!(count_rows("not_before > unsure_since + 10000"), expected_count, "{fault}");
    }
}
