//! The transfer of a job to the outbox, during which its client may disconnect, its attempt may be in flight, and other
//! requests may arrive meanwhile.

use std::time::Duration;

use serde_json::json;
use tokio::task::JoinHandle;

use crate::outbox::fixture::*;
use crate::outbox::scenario::*;
use crate::support::*;

fn build_text_message(proxy: &Proxy, text: &str) -> TestRequest {
    proxy.post(
        "/messages",
        &json!({ "phoneNumberId": "1", "to": phone(1), "type": "text", "text": { "body": text }, "clientRef": text }),
    )
}

/// Sends a request while the store is locked, and returns after the proxy has had time to read it.
async fn spawn_during_stall(request: TestRequest, proxy: &Proxy) -> JoinHandle<TestResponse> {
    let waiting = request.spawn();
    for _ in 0..2 {
        sleep_ms(150).await;
        proxy.admin("/healthz").send().await;
    }
    waiting
}

async fn disconnect_during_commit(request: TestRequest, proxy: &Proxy) {
    let logged_count = proxy.wait_for_request_logs(0).await.len();
    let waiting = spawn_during_stall(request, proxy).await;
    sleep_ms(CLIENT_TIMEOUT_MS).await;
    waiting.abort();
    assert_eq!(proxy.wait_for_request_logs(logged_count + 1).await[logged_count]["result"], "hung-up");
}

#[tokio::test]
async fn retry_after_client_timeout_during_commit_is_sent_once() {
    join_all([false, true].map(async |retries_after_stall| {
        let fixture = OutboxFixture::open("").await;
        let proxy = fixture.proxy("outbox: { after: 0s }").await;
        let write_lock = fixture.lock_store();
        disconnect_during_commit(build_text_message(&proxy, "open"), &proxy).await;
        let write_lock = (!retries_after_stall).then_some(write_lock);
        let duplicate = spawn_during_stall(build_text_message(&proxy, "open"), &proxy).await;
        drop(write_lock);
        assert_eq!(duplicate.await.unwrap().header("idempotency-replayed"), Some("true"));

        // The client has acknowledged the receipt, so the next identical message is not a duplicate.
        store_request(build_text_message(&proxy, "open")).await;
        fixture.wait_until_drained().await;
        assert_eq!(fixture.sandbox.delivered().await, ["open", "open"]);
    }))
    .await;
}

#[tokio::test]
async fn fire_and_forget_messages_are_all_stored() {
    let fixture = OutboxFixture::open("").await;
    let proxy = fixture.proxy("outbox: { after: 0s }").await;
    let write_lock = fixture.lock_store();
    tokio::time::timeout(Duration::from_millis(200), build_text_message(&proxy, "alert").send()).await.unwrap_err();
    proxy.wait_for_request_logs(1).await;
    drop(write_lock);
    assert_eq!(build_text_message(&proxy, "alert").send().await.header("idempotency-replayed"), None);
    wait_until("both are delivered", async || fixture.sandbox.delivered().await == ["alert", "alert"]).await;
}

#[tokio::test]
async fn only_message_to_same_recipient_supersedes_abandoned_commit() {
    join_all([true, false].map(async |is_same_recipient| {
        let fixture = OutboxFixture::open("").await;
        let proxy = fixture.proxy("outbox: { after: 0s }").await;
        let write_lock = fixture.lock_store();
        disconnect_during_commit(build_text_message(&proxy, "open"), &proxy).await;
        drop(write_lock);
        wait_until("the message is delivered", async || fixture.sandbox.delivered().await == ["open"]).await;
        for request in [
            if is_same_recipient { build_text_message(&proxy, "closed") } else { proxy.chat(2) },
            build_text_message(&proxy, "open"),
        ] {
            assert_eq!(request.send().await.status, 202);
        }
        fixture.wait_until_drained().await;
        let expected: &[&str] = if is_same_recipient { &["open", "closed", "open"] } else { &["open", "chat-2"] };
        assert_eq!(fixture.sandbox.delivered().await, expected);
    }))
    .await;
}

#[tokio::test]
async fn pending_commit_blocks_only_its_recipient() {
    let fixture = OutboxFixture::open("").await;
    let proxy = fixture.proxy("outbox: { after: 20s }").await;
    let write_lock = fixture.lock_store();
    let first = spawn_during_stall(build_text_message(&proxy, "first").header("prefer", "respond-async"), &proxy).await;
    let second = spawn_during_stall(build_text_message(&proxy, "second"), &proxy).await;
    assert_eq!(proxy.chat(2).send().await.outcome(), None);
    drop(write_lock);
    for response in [first, second] {
        get_receipt_id(&response.await.unwrap());
    }
    fixture.wait_until_drained().await;
    assert_eq!(fixture.sandbox.delivered().await, ["chat-2", "first", "second"]);

    // Once the recipient has no stored request, its messages are forwarded directly again.
    wait_until("a message is forwarded directly", async || {
        build_text_message(&proxy, "later").send().await.outcome().is_none()
    })
    .await;
}

#[tokio::test]
async fn request_stored_in_flight_keeps_key_and_attempt_result() {
    let fixture = OutboxFixture::open("--latency 1500ms").await;
    let proxy = fixture.proxy("outbox: { after: 600ms }").await;
    proxy.get("/channels").send().await;
    let rows = [
        (proxy.chat(1).fault("cut:after, ok"), "sent"),
        (proxy.batch("lost", 1).fault("cut:after, ok"), "unknown"),
        (proxy.batch("refused", 1).key("wspy_other").fault("text-429, ok"), "sent"),
    ];
    for (request, state) in rows {
        let receipt = request.send().await;
        assert_eq!((receipt.outcome(), receipt.attempts()), (Some("stored"), 1));
        fixture.wait_until_drained().await;
        assert_eq!(fixture.list("").last().unwrap()["state"], state);
    }
    assert_eq!(fixture.sandbox.delivered().await, ["chat-1", "lost-0", "refused-0"]);
}

#[tokio::test]
async fn stored_duplicate_reuses_key_of_unstored_original() {
    let fixture = OutboxFixture::open("--latency 2s").await;
    let proxy = fixture.proxy("outbox: { after: never }").await;
    let first = proxy.chat(1).fault("cut:after, ok").spawn();
    fixture.sandbox.wait_for_attempts(1).await;
    sleep_ms(CLIENT_TIMEOUT_MS).await;
    first.abort();
    wait_until("the attempt ends", async || {
        proxy.admin("/status").send().await.json()["accounts"][0]["in_flight"] == 0
    })
    .await;
    assert_eq!(wait_for_final_state(&proxy, &store_request(proxy.chat(1)).await).await, "sent");
    assert_eq!(fixture.sandbox.delivered().await, ["chat-1"]);
}

#[tokio::test]
async fn repeated_list_after_failure_gets_same_receipts() {
    let fixture = OutboxFixture::open("").await;
    let proxy = fixture.proxy("outbox: { after: 20s }\nquota: { window: 60s }").await;
    assert_eq!(
        proxy.post("/messages", &json!({ "type": "template", "template": { "name": "offer" } })).send().await.status,
        400
    );
    fixture.run_command("pause --all");
    let list = async || {
        send_all((0..5).map(|n| proxy.template("offer", n))).await.iter().map(get_receipt_id).collect::<Vec<_>>()
    };
    assert_eq!(list().await, list().await);
    assert_eq!(fixture.list("").len(), 5);
}

#[tokio::test]
async fn pause_applies_during_store_failure_and_other_templates_are_forwarded() {
    let fixture = OutboxFixture::open("").await;
    let proxy = fixture.proxy("outbox: { after: 20s }").await;
    fixture.run_command("pause --template offer");
    get_receipt_id(&proxy.template("offer", 1).send().await);
    wait_until("the pause is reported", async || {
        proxy.admin("/status").send().await.text().contains(r#""paused":true"#)
    })
    .await;

    fixture.run_sql("DROP TABLE waspy_outbox_resends");
    // The first request finds that the store fails, and the second knows it.
    for n in [2, 3] {
        proxy.template("offer", n).send().await.assert_envelope(503, Some("not-sent"));
        assert_eq!(proxy.template("order", n).send().await.attempts(), 1);
    }
    assert_eq!(fixture.sandbox.delivered().await, ["order-2", "order-3"]);
}

#[tokio::test]
async fn stored_chat_message_precedes_stored_burst() {
    let fixture = OutboxFixture::open("--window 60s").await;
    let proxy = fixture.proxy("outbox: { after: 0s }\nquota: { window: 60s }").await;
    fixture.run_command("pause --all");
    send_all((0..300).map(|n| proxy.chat(n))).await;
    sleep_ms(300).await;
    let response = store_request(proxy.chat(999)).await;
    fixture.run_command("resume --all");
    assert_eq!(wait_for_final_state(&proxy, &response).await, "sent");
    let index = fixture.sandbox.delivered().await.iter().position(|name| name == "chat-999");
    assert!(index.is_some_and(|index| index < 100), "{index:?}");
}

#[tokio::test]
async fn overload_stores_message_without_disconnect_warning_and_refuses_batch() {
    let fixture = OutboxFixture::open("").await;
    let proxy = fixture.proxy("quota: { limit: 1, window: 60s }\nqueue: { max_wait: 3s }").await;
    assert_eq!(proxy.chat(0).send().await.status, 202);
    get_receipt_id(&proxy.chat(1).send().await);
    // The client of a batch needs the result for each item, which a receipt does not have.
    proxy.batch("promo", 2).send().await.assert_envelope(429, Some("not-sent"));
    proxy.wait_for_request_logs(3).await;
    assert!(!proxy.process.lines().concat().contains("clients disconnected"), "{:#?}", proxy.process.lines());
}

#[tokio::test]
async fn retry_of_keyless_batch_whose_stored_original_is_unknown_is_queued_anew() {
    let fixture = OutboxFixture::open("").await;
    let proxy = fixture.proxy(BLOCKING_QUOTA).await;
    exhaust_quota(&proxy).await;
    send_until_timeout([proxy.batch("promo", 2)]).await;
    proxy.process.wait_for_line("clients disconnected").await;
    assert_eq!(fixture.run_sql("UPDATE waspy_outbox_requests SET state = 5, ended = created"), 1);
    wait_for_stored_count(&proxy, "unknown", 1).await;
    send_until_timeout([proxy.batch("promo", 2)]).await;
    wait_for_stored_count(&proxy, "queued", 1).await;
    assert_eq!(get_stored_count(&proxy, "unknown").await, 1);
}
