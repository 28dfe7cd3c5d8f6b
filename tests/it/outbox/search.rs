//! From a receipt to Waspy's id, and back: the message route and `GET /_proxy/outbox?…`.

use serde_json::{Value, json};

use super::fixture::*;
use super::scenario::*;
use crate::support::*;

test_on_both_databases!(
    message_route_follows_receipt_to_waspy_id,
    search_finds_messages_and_batch_items_by_each_term,
    search_pages_newest_first_and_hides_other_callers,
    status_counts_rejections_by_error_code,
);

pub fn build_search(proxy: &Proxy, query: &str) -> TestRequest {
    TestRequest::new("GET", proxy.origin(), &format!("/_proxy/outbox?{query}")).key(KEY)
}

pub async fn find_ids(search: TestRequest) -> Vec<String> {
    let response = search.send().await;
    assert_eq!(response.status, 200, "{response:?}");
    response.json()["data"].as_array().unwrap().iter().map(|found| found["id"].as_str().unwrap().into()).collect()
}

async fn message_route_follows_receipt_to_waspy_id(fixture: OutboxFixture) {
    let proxy = fixture.proxy("outbox: { after: 20s }").await;
    fixture.run_command("pause --all");
    let (id, rejected) =
        (store_request(proxy.template("offer", 1)).await, store_request(proxy.template("unapproved", 1)).await);
    let get_message = |id: &str| proxy.get(&format!("/messages/{id}"));

    let queued = get_message(&id).send().await;
    assert_eq!((queued.status, queued.attempts()), (200, 0));
    assert_eq!((&queued.json()["data"]["id"], &queued.json()["data"]["status"]), (&json!(id), &json!("queued")));
    // To another key it is an id like any other, which Waspy does not know.
    let foreign = get_message(&id).key("wspy_other").send().await;
    assert_eq!((foreign.status, foreign.attempts(), foreign.outcome()), (404, 1, None));

    fixture.run_command("resume --all");
    assert_eq!(wait_for_final_state(&proxy, &id).await, "sent");
    let stored = get_stored_request(&proxy, &id).await;
    let waspy_id = stored["waspyId"].as_str().unwrap();
    assert_eq!(stored["response"]["body"]["data"]["id"], waspy_id);
    for requested_id in [&*id, waspy_id] {
        let sent = get_message(requested_id).send().await;
        assert_eq!((sent.status, sent.attempts(), &sent.json()["data"]["id"]), (200, 1, &json!(waspy_id)));
    }
    assert_eq!(get_message(&id).key("wspy_other").send().await.status, 404);

    assert_eq!(wait_for_final_state(&proxy, &rejected).await, "rejected");
    let data = get_message(&rejected).send().await.json()["data"].take();
    assert_eq!((&data["status"], &data["errorCode"]), (&json!("rejected"), &json!("TEMPLATE_NOT_FOUND")));
}

#[cfg(target_os = "linux")]
#[tokio::test]
#[ignore = "needs postgresql"]
async fn receipt_id_is_not_reported_missing_while_store_is_down() {
    let (postgres, sandbox) = (Postgres::down(), Sandbox::start("--window 6s").await);
    let proxy = Proxy::builder(&sandbox.url, "").postgres(&postgres.url()).start().await;
    proxy.get(&format!("/messages/{}", uuid::Uuid::now_v7())).send().await.assert_envelope(503, Some("not-sent"));
    let waspy_id = sandbox.chat(1).send().await.json()["data"]["id"].take();
    assert_eq!(proxy.get(&format!("/messages/{}", waspy_id.as_str().unwrap())).send().await.status, 200);
}

async fn search_finds_messages_and_batch_items_by_each_term(fixture: OutboxFixture) {
    let proxy = fixture.proxy("").await;
    assert!(find_ids(build_search(&proxy, "to=15550000001")).await.is_empty());
    assert!(!fixture.store().exists());
    let mut message = template("offer", 1);
    message["clientRef"] = "año 1&2' --".into();
    let single = store_request(proxy.post("/messages", &message)).await;
    let batch = store_request(proxy.batch("news", 3)).await;
    fixture.wait_until_drained().await;

    let found = build_search(&proxy, "clientRef=a%C3%B1o+1%262%27+--").send().await;
    let object = &found.json()["data"][0];
    assert_eq!(*object, get_stored_request(&proxy, &single).await);
    assert_eq!(
        ["to", "clientRef", "template", "status", "items"].map(|field| object[field].clone()),
        [json!(phone(1)), message["clientRef"].clone(), json!("offer"), json!("sent"), Value::Null]
    );
    assert!(!found.text().contains(KEY));

    let item = get_stored_request(&proxy, &batch).await["items"][2].take();
    assert_eq!((&item["to"], &item["template"]), (&json!(phone(2)), &json!("news")));
    let format_query = |object: &Value| format!("waspyId={}", object["waspyId"].as_str().unwrap());
    let expectations = [
        (format_query(object), vec![&single]),
        (format_query(&item), vec![&batch]),
        ("to=+1%20(555)%20000-0001".into(), vec![&batch, &single]),
        ("clientRef=news-2".into(), vec![&batch]),
        ("clientRef=news-2&to=15550000002".into(), vec![&batch]),
        // They are of two different items.
        ("clientRef=news-2&to=15550000001".into(), vec![]),
        ("clientRef=NEWS-2".into(), vec![]),
        (format!("waspyId={single}"), vec![]),
    ];
    for (query, expected) in expectations {
        assert_eq!(find_ids(build_search(&proxy, &query)).await.iter().collect::<Vec<_>>(), expected, "{query}");
    }
}

async fn search_pages_newest_first_and_hides_other_callers(fixture: OutboxFixture) {
    let callers = "callers: [{ name: shop, key_env: OLD }, { name: shop, key_env: NEW }]";
    let proxy = fixture.builder(callers).env("OLD", KEY).env("NEW", "wspy_new").start().await;
    let (mut expected, mut foreign) = (Vec::new(), Vec::new());
    for n in 0..5 {
        expected.insert(0, store_request(proxy.template(&format!("offer{n}"), 1)).await);
        foreign.insert(0, store_request(proxy.template(&format!("offer{n}"), 1).key("wspy_other")).await);
    }
    let (mut pages, mut cursor) = (Vec::new(), Some(String::new()));
    while let Some(current) = cursor {
        let search = build_search(&proxy, &format!("to=15550000001&limit=2&cursor={current}")).key("wspy_new");
        let meta = search.clone().send().await.json()["meta"].take();
        cursor = meta["cursor"].as_str().map(Into::into);
        assert_eq!(meta["hasMore"], cursor.is_some());
        pages.push(find_ids(search).await);
    }
    assert_eq!(pages, expected.chunks(2).collect::<Vec<_>>());
    assert_eq!(find_ids(build_search(&proxy, "to=15550000001").key("wspy_other")).await, foreign);
    assert!(find_ids(build_search(&proxy, "to=15550000001").key("wspy_third")).await.is_empty());

    let get_error = async |id: &str| {
        build_search(&proxy, &format!("to=15550000001&cursor={id}")).send().await.assert_envelope(400, None)
    };
    assert_eq!(get_error(&foreign[0]).await, get_error(&uuid::Uuid::now_v7().to_string()).await);
}

#[tokio::test]
async fn invalid_search_names_its_cause_and_logs_no_value() {
    let fixture = OutboxFixture::open("").await;
    let proxy = fixture.proxy("").await;
    let expectations = [
        ("", "needs waspyId"),
        ("to=abc", "no digits"),
        ("to=15550000001&limit=101", "from 1 to 100"),
        ("to=15550000001&limit=0", "from 1 to 100"),
        ("to=15550000001&cursor=x", "meta.cursor"),
        ("to=15550000001&to=2", "once"),
        ("15550000001", "Unknown query parameter"),
    ];
    for (query, expected) in expectations {
        let message = build_search(&proxy, query).send().await.assert_envelope(400, None);
        assert!(message.contains(expected), "{query}: {message}");
    }
    let deleted = proxy.call("DELETE", "/_proxy/outbox?to=1").send().await;
    assert_eq!((deleted.status, deleted.header("allow")), (405, Some("GET, HEAD")));
    assert!(!json!(proxy.wait_for_request_logs(8).await).to_string().contains("15550000001"));
}

async fn status_counts_rejections_by_error_code(fixture: OutboxFixture) {
    let proxy = fixture.proxy("").await;
    for (n, to) in ["12", "34", "+15550000001"].into_iter().enumerate() {
        let mut message = template("offer", n);
        message["to"] = to.into();
        store_request(proxy.post("/messages", &message)).await;
    }
    store_request(proxy.post("/messages", &json!({ "type": "template", "template": { "name": "offer" } }))).await;
    wait_for_stored_count(&proxy, "rejected", 3).await;
    let get_rejections = async || get_status(&proxy).await["outbox"]["templates"][0]["rejections"].take();
    assert_eq!(
        get_rejections().await,
        json!([{ "code": "INVALID_PHONE", "count": 2 }, { "code": "VALIDATION_ERROR", "count": 1 }])
    );

    fixture.run_command("pause --all");
    assert_eq!(fixture.run_command("retry --error-code invalid_phone"), "Queued 2 requests again.\n");
    wait_for_stored_count(&proxy, "rejected", 1).await;
    assert_eq!(get_rejections().await, json!([{ "code": "VALIDATION_ERROR", "count": 1 }]));
}

#[tokio::test]
async fn log_line_of_forwarded_message_has_waspy_id() {
    let fixture = OutboxFixture::open("").await;
    let proxy = fixture.proxy("").await;
    let waspy_id = proxy.chat(1).send().await.json()["data"]["id"].take();
    store_request(proxy.chat(2)).await;
    let lines = proxy.wait_for_request_logs(2).await;
    assert_eq!((&lines[0]["waspy_id"], &lines[1]["waspy_id"]), (&waspy_id, &Value::Null));
    assert!(waspy_id.is_string());
}

#[tokio::test]
async fn command_indexes_every_range_of_a_migrated_store() {
    let fixture = OutboxFixture::open("").await;
    let proxy = fixture.proxy("outbox: { after: 0s }").await;
    fixture.run_command("pause --all");
    // A range has at most 500 requests.
    for chunk in 0..11 {
        join_all((0..50).map(|index| store_request(proxy.template("offer", chunk * 50 + index)))).await;
    }
    drop(proxy);
    assert_eq!(fixture.run_sql("DELETE FROM waspy_outbox_terms"), 1100);
    fixture.run_sql("INSERT INTO waspy_outbox_meta VALUES ('unindexed', '9223372036854775807')");
    assert_eq!(fixture.list("--client-ref offer-0").len(), 1);
    assert_eq!(fixture.run_sql("DELETE FROM waspy_outbox_terms"), 1100);
}

#[tokio::test]
async fn request_that_expires_under_an_open_breaker_has_its_error_code() {
    let fixture = OutboxFixture::open("").await;
    let proxy = fixture.proxy("outbox: { after: 0s }").await;
    fixture.run_command("pause --all");
    let id = store_request(proxy.template("offer", 1)).await;
    drop(proxy);
    fixture.run_sql("UPDATE waspy_outbox_flows SET error_status = 402, error_code = 'PLAN_LAPSED'");
    fixture.run_sql("UPDATE waspy_outbox_requests SET expires = unixepoch() * 1000 - 1000");
    let proxy = fixture.proxy("").await;
    wait_for_stored_count(&proxy, "rejected", 1).await;
    assert_eq!(get_stored_request(&proxy, &id).await["errorCode"], "PLAN_LAPSED");
    let expected = json!([{ "code": "PLAN_LAPSED", "count": 1 }]);
    assert_eq!(get_status(&proxy).await["outbox"]["templates"][0]["rejections"], expected);
}
