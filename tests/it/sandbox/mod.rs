//! The sandbox behaves as Waspy is documented to, and its count can be trusted.

use std::time::Duration;

use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn all_keys_of_an_account_share_one_limit() {
    let sandbox = Sandbox::start("--limit 2 --window 1h").await;
    let first = sandbox.chat(1).key("wspy_a").send().await;
    assert_eq!(
        (
            first.status,
            first.get_numeric_header("x-ratelimit-limit"),
            first.get_numeric_header("x-ratelimit-remaining")
        ),
        (202, 2, 1)
    );
    assert_eq!(sandbox.get("/channels").key("wspy_b").send().await.status, 200);

    let rate_limited = sandbox.chat(2).key("wspy_c").send().await;
    assert_eq!((rate_limited.status, rate_limited.code().as_str()), (429, "RATE_LIMITED"));
    assert_eq!(rate_limited.get_numeric_header("retry-after"), rate_limited.get_numeric_header("x-ratelimit-reset"));
    assert_eq!(sandbox.chat(3).key("wspy_c@other").send().await.status, 202);

    let report = sandbox.report().await;
    assert_eq!((report.attempts, report.rate_limited, report.busiest_window, report.delivered), (4, 1, 3, 2));
}

#[tokio::test]
async fn busiest_window_excludes_older_attempts() {
    let sandbox = Sandbox::start("--window 100ms").await;
    for n in 0..3 {
        sandbox.chat(n).send().await;
        sleep_ms(110).await;
    }
    assert_eq!(sandbox.report().await.busiest_window, 1);
}

#[tokio::test]
async fn bad_requests_are_refused_and_deliver_nothing() {
    let sandbox = Sandbox::start("").await;
    let to = |phone| sandbox.post("/messages", &json!({ "phoneNumberId": "p", "to": phone, "type": "text" }));
    for (request, status, code) in [
        (sandbox.chat(1).key("other"), 401, "UNAUTHORIZED"),
        (sandbox.chat(1).key("wspy_revoked"), 401, "UNAUTHORIZED"),
        (sandbox.chat(1).body("{"), 400, "VALIDATION_ERROR"),
        (sandbox.chat(1).header("idempotency-key", &"k".repeat(257)), 400, "VALIDATION_ERROR"),
        (sandbox.chat(1).fault("explode"), 400, "VALIDATION_ERROR"),
        (sandbox.batch("promotion", 101), 400, "VALIDATION_ERROR"),
        (to("12"), 400, "INVALID_PHONE"),
        (to("+10000000000"), 403, "SERVICE_WINDOW_EXPIRED"),
        (sandbox.template("unapproved", 1), 404, "TEMPLATE_NOT_FOUND"),
        (sandbox.post("/contacts", &json!({ "phone": phone(1) })), 400, "VALIDATION_ERROR"),
        (sandbox.post("/contacts", &json!([])), 400, "VALIDATION_ERROR"),
        (sandbox.get("/contacts?page=0"), 400, "VALIDATION_ERROR"),
        (sandbox.get("/conversations?cursor=20"), 400, "VALIDATION_ERROR"),
        (sandbox.get("/conversations/by-phone/+15550000001"), 404, "NOT_FOUND"),
        (sandbox.get("/nothing"), 404, "NOT_FOUND"),
    ] {
        let response = request.send().await;
        assert_eq!((response.status, response.code().as_str()), (status, code));
    }
    let no_length = RawClient::exchange(sandbox.address(), "POST /api/v2/messages HTTP/1.1\r\n\r\n").await;
    assert_eq!((no_length.status, sandbox.report().await.delivered), (411, 0));
}

#[tokio::test]
async fn message_is_replayed_by_key_and_batch_is_not() {
    let sandbox = Sandbox::start("").await;
    let message = sandbox.chat(1).header("idempotency-key", "a");
    let (first, second) = (message.clone().send().await, message.send().await);
    assert_eq!((first.header("idempotency-replayed"), second.header("idempotency-replayed")), (None, Some("true")));
    assert_eq!((second.status, second.body), (202, first.body));

    let batch = sandbox.batch("offer", 2).header("idempotency-key", "b");
    send_all([batch.clone(), batch]).await;
    assert_eq!(sandbox.delivered().await, ["chat-1", "offer-0", "offer-1", "offer-0", "offer-1"]);
    assert_eq!(sandbox.report().await.doubled, 2);
}

#[tokio::test]
async fn key_is_locked_while_first_request_runs() {
    let sandbox = Sandbox::start("--lock 2s --limit 10000").await;
    let message = sandbox.chat(1).header("idempotency-key", "a").fault("html-504:after");
    assert_eq!(message.clone().send().await.status, 504);
    assert_eq!(message.clone().send().await.code(), "IDEMPOTENCY_CONFLICT");
    wait_until("the lock is released", async || message.clone().send().await.status == 202).await;
    assert_eq!(sandbox.delivered().await, ["chat-1"]);
}

#[tokio::test]
async fn stored_500_is_replayed() {
    let sandbox = Sandbox::start("").await;
    let message = sandbox.chat(1).header("idempotency-key", "a").fault("stored-500");
    message.clone().send().await;
    let replay = message.send().await;
    assert_eq!((replay.status, replay.header("idempotency-replayed")), (500, Some("true")));
    assert_eq!(sandbox.report().await.delivered, 0);
}

#[tokio::test]
async fn fault_script_applies_per_attempt() {
    let sandbox = Sandbox::start("").await;
    let message = sandbox.chat(1).fault("html-503*2, text-429, cut:after, ok, stall, json-500:after*");
    for _ in 0..8 {
        tokio::time::timeout(Duration::from_secs(1), message.clone().try_send()).await.ok();
    }
    let report = sandbox.report().await;
    let statuses: Vec<_> = report.log.iter().map(|attempt| attempt.status.unwrap_or(0)).collect();
    assert_eq!(statuses, [503, 503, 429, 0, 202, 0, 500, 500]);
    assert_eq!((report.faults, report.delivered, report.doubled), (7, 4, 3));
}

#[tokio::test]
async fn faults_and_outages_can_be_changed_while_it_runs() {
    let sandbox = Sandbox::start("--fault-rate 1 --fault-kinds json-500 --fault-when after --outage 1h+1s").await;
    assert_eq!(sandbox.chat(1).send().await.code(), "INTERNAL_ERROR");
    sandbox.set_faults(json!({ "rate": 1, "kinds": ["html-504"], "when": "before" })).await;
    assert_eq!(sandbox.chat(2).send().await.status, 504);
    sandbox.set_faults(json!({})).await;
    assert_eq!(sandbox.chat(3).send().await.status, 202);
    sandbox.start_outage("1h").await;
    let outage_response = sandbox.chat(4).send().await;
    assert_eq!((outage_response.status, outage_response.header("content-type")), (503, Some("text/html")));
    assert_eq!(sandbox.delivered().await, ["chat-1", "chat-3"]);
}

#[tokio::test]
async fn retry_after_lock_expiry_is_delivered_again_while_handler_runs() {
    let sandbox = Sandbox::start("--lock 1s --limit 10000").await;
    let message = sandbox.chat(1).header("idempotency-key", "a").fault("slow");
    let first = message.clone().spawn();
    sandbox.wait_for_attempts(1).await;
    wait_until("the lock expires", async || message.clone().send().await.status == 202).await;
    assert_eq!(sandbox.delivered().await, ["chat-1", "chat-1"]);
    assert_eq!(first.await.unwrap().status, 202);
}

#[tokio::test]
async fn template_requires_language_as_object_or_string() {
    let sandbox = Sandbox::start("").await;
    for (language, expected) in
        [(json!(null), 400), (json!({}), 400), (json!("es"), 202), (json!({ "code": "es" }), 202)]
    {
        let mut message = template("offer", 1);
        message["template"]["language"] = language;
        assert_eq!(sandbox.post("/messages", &message).send().await.status, expected, "{message}");
    }
}

#[tokio::test]
async fn rejection_covers_messages_and_batches_and_is_replayed_after_it_ends() {
    let sandbox = Sandbox::start("").await;
    let set_rejection = |body| sandbox.post_control("/sandbox/rejection", body);
    set_rejection(json!({ "status": 402, "code": "PLAN_EXPIRED", "length": "2m" })).await;
    let message = sandbox.chat(1).header("idempotency-key", "a");
    for response in send_all([message.clone(), sandbox.batch("offer", 2)]).await {
        assert_eq!((response.status, response.code().as_str()), (402, "PLAN_EXPIRED"));
    }
    assert_eq!(sandbox.get("/channels").send().await.status, 200);

    set_rejection(json!({})).await;
    let replay = message.send().await;
    assert_eq!((replay.status, replay.header("idempotency-replayed")), (402, Some("true")));
    assert_eq!(sandbox.template("offer", 2).send().await.status, 202);

    set_rejection(json!({ "status": 403, "code": "PAUSED", "length": "2m", "template": "offer" })).await;
    let responses = send_all([sandbox.template("offer", 3), sandbox.batch("offer", 1), sandbox.chat(4)]).await;
    assert_eq!(responses.iter().map(|response| response.status).collect::<Vec<_>>(), [403, 403, 202]);

    set_rejection(json!({ "status": 403, "code": "PAUSED", "length": "1ms" })).await;
    sleep_ms(5).await;
    sandbox.chat(5).send().await;
    assert_eq!(sandbox.delivered().await, ["offer-2", "chat-4", "chat-5"]);

    for body in [json!({ "status": 402 }), json!({ "status": 200, "code": "OK", "length": "1s" })] {
        assert_eq!(TestRequest::new("POST", &sandbox.url, "/sandbox/rejection").json(&body).send().await.status, 400);
    }
}

#[tokio::test]
async fn reject_422_is_replayed_and_delivers_nothing() {
    let sandbox = Sandbox::start("").await;
    let message = sandbox.chat(1).header("idempotency-key", "a").fault("reject-422");
    for replayed in [None, Some("true")] {
        let response = message.clone().send().await;
        assert_eq!((response.status, response.code().as_str()), (422, "UNDELIVERABLE"));
        assert_eq!(response.header("idempotency-replayed"), replayed);
    }
    assert_eq!(sandbox.batch("offer", 2).fault("reject-422:after").send().await.status, 422);
    assert_eq!(sandbox.report().await.delivered, 0);
}

#[tokio::test]
async fn cut_slow_delivers_again_only_between_lock_expiry_and_handler_end() {
    let sandbox = Sandbox::start("--lock 2s").await;
    let message = |n: usize| sandbox.chat(n).header("idempotency-key", &n.to_string()).fault("cut-slow");
    let started = tokio::time::Instant::now();
    assert!(message(1).try_send().await.is_err() && started.elapsed() >= Duration::from_secs(2) / 15);
    assert!(message(2).try_send().await.is_err());
    assert_eq!(message(1).send().await.code(), "IDEMPOTENCY_CONFLICT");
    sleep_ms(2000).await;
    assert_eq!(message(1).send().await.header("idempotency-replayed"), None);
    sleep_ms(2000).await;
    assert_eq!(message(2).send().await.header("idempotency-replayed"), Some("true"));
    assert_eq!(sandbox.delivered().await, ["chat-1", "chat-2", "chat-1"]);
}

fn is_uuid(id: &Value) -> bool {
    id.as_str().is_some_and(|id| id.len() == 36 && id.parse::<uuid::Uuid>().is_ok())
}

/// The path of what a response holds, below `collection`.
fn build_resource_path(collection: &str, response: &TestResponse) -> String {
    format!("/{collection}/{}", response.json()["data"]["id"].as_str().unwrap())
}

/// The phone numbers on a page, and its `meta` without the request's id.
async fn get_page(sandbox: &Sandbox, path: &str) -> (Vec<String>, Value) {
    let mut page = sandbox.get(path).send().await.json();
    page["meta"].as_object_mut().unwrap().remove("requestId").unwrap();
    let phones = page["data"].as_array().unwrap().iter().map(|item| item["phoneNumber"].as_str().unwrap().into());
    (phones.collect(), page["meta"].clone())
}

#[tokio::test]
async fn message_is_sent_by_channel_id_and_fetched_by_message_id() {
    let sandbox = Sandbox::start("").await;
    let channel = sandbox.get("/channels").send().await.json()["data"][0].clone();
    assert!(is_uuid(&channel["id"]) && channel["phoneNumberId"].is_null(), "{channel}");

    let mut message = chat(1);
    message["phoneNumberId"] = channel["id"].clone();
    let sent = sandbox.post("/messages", &message).send().await;
    let found = sandbox.get(&build_resource_path("messages", &sent)).send().await.json();
    assert!(is_uuid(&found["data"]["id"]) && found["data"]["clientRef"] == "chat-1", "{found}");
    assert_eq!(sandbox.get(&build_resource_path("messages", &sent)).key("wspy_a@other").send().await.status, 404);
}

#[tokio::test]
async fn batch_validates_each_item() {
    let sandbox = Sandbox::start("").await;
    let items = [template("offer", 0), template("unapproved", 1), template("offer", 2)];
    let response = sandbox.post("/messages/batch", &json!({ "messages": items })).send().await;
    let results = &response.json()["data"]["results"];
    assert_eq!((response.status, &results[1]["error"]["code"]), (202, &json!("TEMPLATE_NOT_FOUND")));
    assert!(is_uuid(&results[2]["id"]), "{results}");
    assert_eq!(sandbox.delivered().await, ["offer-0", "offer-2"]);
}

#[tokio::test]
async fn contacts_are_paged_by_number_and_filtered() {
    let sandbox = Sandbox::start("--limit 1000").await;
    for n in 0..101 {
        let (name, tag) = if n == 7 { ("Corner Shop", "very important") } else { ("Other", "new") };
        let contact = json!({ "phoneNumber": phone(n), "name": name, "tags": [tag] });
        assert_eq!(sandbox.post("/contacts", &contact).send().await.status, 201);
    }
    for (query, numbers, [at, size, total]) in [
        ("", 0..20, [1, 20, 101]),
        ("page=2&pageSize=3", 3..6, [2, 3, 101]),
        ("page=2&pageSize=500", 100..101, [2, 100, 101]),
        ("page=9", 0..0, [9, 20, 101]),
        ("search=corner+sh", 7..8, [1, 20, 1]),
        ("tag=very%20important", 7..8, [1, 20, 1]),
    ] {
        let meta = json!({ "page": at, "pageSize": size, "total": total });
        assert_eq!(get_page(&sandbox, &format!("/contacts?{query}")).await, (numbers.map(phone).collect(), meta));
    }
}

#[tokio::test]
async fn patch_replaces_tags_and_merges_custom_fields() {
    let sandbox = Sandbox::start("").await;
    let add = sandbox.post("/contacts", &json!({ "phoneNumber": phone(1), "tags": ["a"], "customFields": { "x": 1 } }));
    let path = build_resource_path("contacts", &add.clone().send().await);
    assert_eq!(add.send().await.code(), "CONTACT_ALREADY_EXISTS");

    let patch = |body| sandbox.call("PATCH", &path).json(&body).send();
    assert_eq!(patch(json!({ "tags": ["b"], "customFields": { "y": 2 } })).await.status, 200);
    assert_eq!(patch(json!({ "tags": [], "phoneNumber": "12" })).await.code(), "INVALID_PHONE");
    let contact = &sandbox.get(&path).send().await.json()["data"];
    assert_eq!(json!([contact["tags"], contact["customFields"]]), json!([["b"], { "x": 1, "y": 2 }]));

    sandbox.call("DELETE", &path).send().await;
    assert_eq!(sandbox.get(&path).send().await.code(), "CONTACT_NOT_FOUND");
}

#[tokio::test]
async fn conversations_are_per_recipient_and_paged_by_cursor() {
    let sandbox = Sandbox::start("").await;
    for n in [0, 1, 0, 2] {
        sandbox.chat(n).send().await;
    }
    let last_page = json!({ "cursor": null, "hasMore": false });
    let (phones, meta) = get_page(&sandbox, "/conversations?limit=2").await;
    let cursor = meta["cursor"].as_str().unwrap();
    assert!(phones == [phone(0), phone(1)] && meta["hasMore"] == true && cursor.contains(':'), "{phones:?} {meta}");
    for cursor in [cursor.into(), cursor.replace(':', "%3A").replace('|', "%7C")] {
        assert_eq!(
            get_page(&sandbox, &format!("/conversations?cursor={cursor}")).await,
            (vec![phone(2)], last_page.clone())
        );
    }

    let contact =
        build_resource_path("contacts", &sandbox.post("/contacts", &json!({ "phoneNumber": phone(1) })).send().await);
    assert_eq!(get_page(&sandbox, &format!("{contact}/conversations")).await, (vec![phone(1)], last_page));
    let path = build_resource_path(
        "conversations",
        &sandbox.get(&format!("/conversations/by-phone/{}", phone(1))).send().await,
    );
    sandbox.call("PATCH", &path).json(&json!({ "status": "closed" })).send().await;
    let conversation = &sandbox.get(&path).send().await.json()["data"];
    assert_eq!(json!([conversation["status"], conversation["phoneNumber"]]), json!(["closed", phone(1)]));
}

#[tokio::test]
#[cfg(unix)]
async fn exits_on_sigterm_and_sigint_with_stalled_request() {
    for signal in ["TERM", "INT"] {
        let mut sandbox = Sandbox::start("").await;
        tokio::spawn(sandbox.chat(1).fault("stall").try_send());
        sandbox.wait_for_attempts(1).await;
        sandbox.process.send_signal(signal);
        assert!(sandbox.process.wait_for_exit().await.success());
    }
}

#[tokio::test]
async fn each_accepted_message_gets_a_status_webhook_that_is_retried() {
    let receiver =
        RawUpstream::start(|request| vec![respond_with(if request.index == 0 { 500 } else { 200 }, &[], "")]).await;
    let sandbox = Sandbox::start(&format!("--webhook-url {}/hook --webhook-delay 0s", receiver.url)).await;
    let send_message = async |n| sandbox.chat(n).header("idempotency-key", &phone(n)).send().await.json();
    let failed = send_message(13).await;
    wait_until("the webhook is retried", async || receiver.requests().len() == 2).await;
    assert_eq!(send_message(13).await["data"], failed["data"]);
    let delivered = send_message(14).await;
    wait_until("the next webhook arrives", async || receiver.requests().len() == 3).await;

    let webhooks: Vec<Value> =
        receiver.requests().iter().map(|request| serde_json::from_slice(&request.body).unwrap()).collect();
    let summarize = |webhook: &Value| json!([webhook["attempt"], webhook["data"]["id"], webhook["data"]["status"]]);
    let [failed, delivered] = [&failed, &delivered].map(|response| &response["data"]["id"]);
    assert_eq!(
        webhooks.iter().map(summarize).collect::<Value>(),
        json!([[1, failed, "failed"], [2, failed, "failed"], [1, delivered, "delivered"]])
    );
    assert!(webhooks[0]["webhookId"] == webhooks[1]["webhookId"] && webhooks[1]["data"]["errorCode"].is_string());
}
