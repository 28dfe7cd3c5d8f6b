//! Callbacks: which are recorded, what they contain, and where they go.

mod example_app;
mod receivers;

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use serde_json::{Value, json};

use super::fixture::*;
use super::scenario::*;
use crate::support::*;

const SECRET_VARIABLE: &str = "WASPY_PROXY_OUTBOX_CALLBACK_SECRET";
const SECRET: &str = "whsec_MDEyMzQ1Njc4OTAxMjM0NTY3ODkwMTIzNDU2Nzg5MDE=";
const LARGE_QUOTA: &str = "quota: { limit: 100000, pace: 100000 }";

pub fn enable_callbacks(builder: ProxyBuilder, url: &str) -> ProxyBuilder {
    builder.env("WASPY_PROXY_OUTBOX_CALLBACK_URL", url).env(SECRET_VARIABLE, SECRET)
}

async fn start_proxy(fixture: &OutboxFixture, url: &str) -> Proxy {
    enable_callbacks(fixture.builder(LARGE_QUOTA), url).start().await
}

async fn start_receiver() -> RawUpstream {
    RawUpstream::always(respond_with(204, &[], "")).await
}

/// A receiver that responds with the status in the returned variable.
async fn start_receiver_with_status(status: u16) -> (RawUpstream, Arc<AtomicU16>) {
    let status = Arc::new(AtomicU16::new(status));
    let shared = status.clone();
    (RawUpstream::start(move |_| vec![respond_with(shared.load(Ordering::Relaxed), &[], "")]).await, status)
}

fn parse_event(request: &RawRequest) -> Value {
    serde_json::from_slice(&request.body).unwrap()
}

async fn wait_for_events(receiver: &RawUpstream, count: usize) -> Vec<Value> {
    wait_until(&format!("{count} callbacks arrive"), async || receiver.requests().len() >= count).await;
    receiver.requests().iter().map(parse_event).collect()
}

async fn get_pending_count(proxy: &Proxy) -> u64 {
    let status = get_status(proxy).await;
    status["outbox"]["callbacks"].as_array().into_iter().flatten().map(|row| row["pending"].as_u64().unwrap()).sum()
}

async fn wait_for_pending_count(proxy: &Proxy, count: u64) {
    wait_until(&format!("{count} callbacks are pending"), async || {
        sleep_ms(40).await;
        get_pending_count(proxy).await == count
    })
    .await;
}

/// Pauses a template, after a request to another one has created the store. That request is sent.
async fn pause_template(fixture: &OutboxFixture, proxy: &Proxy, name: &str) {
    wait_for_final_state(proxy, &store_request(proxy.template("first", 0)).await).await;
    fixture.run_command(&format!("pause --template {name}"));
}

#[cfg(unix)]
test_on_both_databases!(
    second_final_state_is_a_new_event_and_outdated_one_is_skipped,
    callbacks_cover_only_the_time_in_which_they_are_enabled,
);
test_on_both_databases!(
    every_final_state_gets_a_callback_with_the_lookup_object,
    each_caller_has_its_own_receiver,
    callback_survives_a_crash_with_its_webhook_id,
    undelivered_callbacks_are_discarded_after_keep,
    only_one_replica_delivers,
);

async fn every_final_state_gets_a_callback_with_the_lookup_object(fixture: OutboxFixture) {
    let receiver = start_receiver().await;
    let yaml = "templates: [{ name: brief, expires: 2s }]";
    let proxy = enable_callbacks(fixture.builder(yaml), &format!("{}/hook?a=1", receiver.url)).start().await;
    pause_template(&fixture, &proxy, "offer").await;
    fixture.run_command("pause --template brief");
    let mut invalid = chat(1);
    invalid["to"] = "12".into();
    store_request(proxy.post("/messages", &invalid)).await;
    store_request(proxy.template("brief", 2)).await;
    store_request(proxy.batch("batch", 2).fault("cut:after")).await;
    let deleted = store_request(proxy.template("offer", 3)).await;
    assert_eq!(build_outbox_request(&proxy, "DELETE", &deleted).send().await.status, 200);
    store_request(proxy.template("offer", 4)).await;
    // The command's process has neither the URL nor the secret.
    fixture.run_command("cancel --template offer");

    let events = wait_for_events(&receiver, 6).await;
    let mut types: Vec<_> = events.iter().map(|event| event["type"].as_str().unwrap()).collect();
    types.sort();
    let states = ["cancelled", "cancelled", "expired", "rejected", "sent", "unknown"];
    assert_eq!(types, states.map(|state| format!("outbox.{state}")));
    for (event, request) in events.iter().zip(receiver.requests()) {
        assert_eq!(event["data"], get_stored_request(&proxy, event["data"]["id"].as_str().unwrap()).await);
        assert_eq!(request.line, "POST /hook?a=1 HTTP/1.1");
        assert!(!format!("{event} {:?}", request.headers).contains(KEY));
    }
    let sent = events.iter().find(|event| event["type"] == "outbox.sent").unwrap();
    assert_eq!(sent["data"]["waspyId"], fixture.sandbox.report().await.deliveries[0].id);
    wait_for_pending_count(&proxy, 0).await;
    assert_eq!(receiver.requests().len(), 6);
}

async fn each_caller_has_its_own_receiver(fixture: OutboxFixture) {
    let (default, crm, hanging) =
        (start_receiver().await, start_receiver().await, RawUpstream::always(Step::Hang).await);
    let yaml = json!({ "callers": [
        { "name": "crm", "key_env": "CRM", "callback_url": crm.url },
        { "name": "crm", "key_env": "NEW_CRM" },
        { "name": "shop", "key_env": "SHOP" },
        { "name": "bot", "key_env": "BOT", "callback_url": hanging.url },
    ] });
    let builder = enable_callbacks(fixture.builder(&yaml.to_string()), &default.url);
    let set_key = |builder: ProxyBuilder, name| builder.env(name, &format!("wspy_{name}"));
    let proxy = ["CRM", "NEW_CRM", "SHOP", "BOT"].into_iter().fold(builder, set_key).start().await;
    for index in 10..20 {
        store_request(proxy.chat(index).key("wspy_BOT")).await;
    }
    wait_for_events(&hanging, 8).await;
    for (index, key) in ["wspy_CRM", "wspy_NEW_CRM", "wspy_SHOP", "wspy_unlisted"].into_iter().enumerate() {
        store_request(proxy.chat(index).key(key)).await;
    }
    for (receiver, expected) in [(&crm, ["chat-0", "chat-1"]), (&default, ["chat-2", "chat-3"])] {
        let events = wait_for_events(receiver, 2).await;
        let client_refs: HashSet<_> = events.iter().map(|event| event["data"]["clientRef"].as_str().unwrap()).collect();
        assert_eq!(client_refs, expected.into());
    }
    assert_eq!(hanging.requests().len(), 8, "no attempt has timed out yet, and no ninth has started");
    let expected_sample = "waspy_proxy_outbox_callbacks_pending{caller=\"bot\"} 10\n";
    wait_until("the metrics name the caller", async || {
        proxy.admin("/metrics").send().await.text().contains(expected_sample)
    })
    .await;
}

async fn callback_survives_a_crash_with_its_webhook_id(fixture: OutboxFixture) {
    let receiver = RawUpstream::start(|request| match request.index {
        0 => vec![Step::Hang],
        _ => vec![respond_with(200, &[], "ok")],
    })
    .await;
    let proxy = start_proxy(&fixture, &receiver.url).await;
    store_request(proxy.chat(1)).await;
    wait_for_events(&receiver, 1).await;
    drop(proxy);

    let proxy = start_proxy(&fixture, &receiver.url).await;
    let (events, requests) = (wait_for_events(&receiver, 2).await, receiver.requests());
    assert_eq!((&events[0], requests[0].header("webhook-id")), (&events[1], requests[1].header("webhook-id")));
    assert!(requests[0].header("webhook-timestamp") < requests[1].header("webhook-timestamp"));
    wait_for_pending_count(&proxy, 0).await;
}

#[cfg(unix)]
async fn second_final_state_is_a_new_event_and_outdated_one_is_skipped(fixture: OutboxFixture) {
    let receiver = start_receiver().await;
    let mut proxy = start_proxy(&fixture, &receiver.url).await;
    pause_template(&fixture, &proxy, "offer").await;
    store_request(proxy.template("offer", 1)).await;
    for count in [2, 3] {
        fixture.run_command("cancel --template offer");
        wait_for_events(&receiver, count).await;
        fixture.run_command("retry --state cancelled");
    }
    stop_proxy(&mut proxy).await;
    for command in ["cancel --template offer", "retry --state cancelled", "resume --all"] {
        fixture.run_command(command);
    }

    let proxy = start_proxy(&fixture, &receiver.url).await;
    wait_for_events(&receiver, 4).await;
    wait_for_pending_count(&proxy, 0).await;
    let events = wait_for_events(&receiver, 4).await.into_iter().filter(|event| event["data"]["template"] == "offer");
    let (types, timestamps): (Vec<_>, Vec<_>) =
        events.map(|event| (event["type"].clone(), event["timestamp"].to_string())).unzip();
    assert_eq!(types, ["outbox.cancelled", "outbox.cancelled", "outbox.sent"]);
    assert!(timestamps.is_sorted_by(|earlier, later| earlier < later), "{timestamps:?}");
    let ids: HashSet<_> = receiver.requests().iter().map(|request| request.headers["webhook-id"].clone()).collect();
    assert_eq!(ids.len(), 4);
}

#[cfg(unix)]
async fn callbacks_cover_only_the_time_in_which_they_are_enabled(fixture: OutboxFixture) {
    let receiver = start_receiver().await;
    for index in 0..4 {
        let is_enabled = index % 2 == 1;
        let mut proxy = if is_enabled { start_proxy(&fixture, &receiver.url).await } else { fixture.proxy("").await };
        wait_for_final_state(&proxy, &store_request(proxy.chat(index)).await).await;
        wait_for_events(&receiver, index.div_ceil(2)).await;
        stop_proxy(&mut proxy).await;
    }
    let events = wait_for_events(&receiver, 2).await;
    assert_eq!(events.iter().map(|event| &event["data"]["clientRef"]).collect::<Vec<_>>(), ["chat-1", "chat-3"]);
}

async fn undelivered_callbacks_are_discarded_after_keep(fixture: OutboxFixture) {
    let port = ClosedPort::new();
    let proxy = enable_callbacks(fixture.builder("outbox: { keep: 5s }"), &port.url).start().await;
    store_request(proxy.chat(1)).await;
    proxy.process.wait_for_line("a callback failed").await;
    let line = wait_for_log(&proxy, "were discarded").await;
    assert_eq!((&line["severity"], &line["count"]), (&json!("WARNING"), &json!(1)));
    wait_for_pending_count(&proxy, 0).await;
}

async fn only_one_replica_delivers(fixture: OutboxFixture) {
    let slow_response = [Step::Sleep(std::time::Duration::from_millis(500)), respond_with(204, &[], "")];
    let receiver = RawUpstream::start(move |_| slow_response.to_vec()).await;
    let proxies = [start_proxy(&fixture, &receiver.url).await, start_proxy(&fixture, &receiver.url).await];
    for index in 0..40 {
        store_request(proxies[index % 2].chat(index)).await;
    }
    wait_for_events(&receiver, 40).await;
    for proxy in &proxies {
        wait_for_pending_count(proxy, 0).await;
    }
    assert_eq!(receiver.requests().len(), 40);
}

#[tokio::test]
async fn missing_secret_stops_the_start_but_not_a_command() {
    let fixture = OutboxFixture::open("").await;
    let yaml = format!("outbox: {{ callback_url: '{}' }}", ClosedPort::new().url);
    let output = fixture.builder(&yaml).expect_startup_failure().await.concat();
    assert!(output.contains(SECRET_VARIABLE) && output.contains("openssl rand"), "{output}");

    store_request(fixture.proxy("").await.chat(1)).await;
    let file = fixture.directory.path().join("proxy.yaml");
    std::fs::write(&file, yaml).unwrap();
    fixture.run_command(&format!("--config {}", file.display()));
}

#[cfg(unix)]
#[tokio::test]
async fn reload_enables_callbacks_and_changes_their_url() {
    let (fixture, (failing, _), receiver) =
        (OutboxFixture::open("").await, start_receiver_with_status(500).await, start_receiver().await);
    let file = fixture.directory.path().join("proxy.yaml");
    std::fs::write(&file, "{}").unwrap();
    let builder = fixture.builder("").env("WASPY_PROXY_CONFIG", file.to_str().unwrap());
    let proxy = builder.env(SECRET_VARIABLE, SECRET).start().await;
    let reload_with_url = |url: &str| {
        std::fs::write(&file, format!("outbox: {{ callback_url: '{url}' }}")).unwrap();
        proxy.process.send_signal("HUP");
    };
    wait_for_final_state(&proxy, &store_request(proxy.chat(1)).await).await;
    reload_with_url(&failing.url);
    proxy.process.wait_for_line("were reloaded").await;
    wait_until("the receiver is registered", async || get_status(&proxy).await["outbox"]["callbacks"] != json!([]))
        .await;
    store_request(proxy.chat(2)).await;
    wait_for_events(&failing, 1).await;
    reload_with_url(&receiver.url);
    assert_eq!(wait_for_events(&receiver, 1).await[0]["data"]["clientRef"], "chat-2");
}
