//! What `auto` amounts to without a store, and with replicas that share none.

use crate::admin::wait_until_queued;
use crate::outbox::fixture::*;
use crate::outbox::scenario::*;
use crate::support::*;

/// Asserts that one warning and the status name the mode, and that both contain `text`.
async fn assert_mode(proxy: &Proxy, mode: &str, text: &str) {
    let (line, status) = (wait_for_log(proxy, text).await, get_status(proxy).await);
    assert_eq!((&line["severity"], &line["outbox_mode"]), (&"WARNING".into(), &mode.into()));
    assert_eq!(proxy.process.lines().iter().filter(|line| line.contains(text)).count(), 1);
    assert_eq!(status["outbox_mode"], mode);
    assert!(status["accounts"][0]["summary"].to_string().contains(text), "{status}");
}

#[tokio::test]
async fn without_a_store_disconnected_messages_are_delivered_from_memory() {
    let sandbox = Sandbox::start("--window 4s").await;
    let proxy = Proxy::start(&sandbox.url, SMALL_QUOTA).await;
    exhaust_quota(&proxy).await;
    send_until_timeout((0..4).map(|index| proxy.template("order", index))).await;
    assert_waspy_response(&proxy.template("order", 0).send().await);
    wait_until("4 messages are delivered", async || sandbox.report().await.delivered >= 4).await;
    wait_until_queued(&proxy, 0).await;
    let report = sandbox.report().await;
    assert_eq!((report.delivered, report.doubled), (4, 0));
    assert_mode(&proxy, "memory", "There is no durable store").await;
}

#[tokio::test]
async fn without_a_store_the_exit_logs_how_many_messages_it_drops() {
    let sandbox = Sandbox::start("--window 6s").await;
    let mut proxy = Proxy::start(&sandbox.url, BLOCKING_QUOTA).await;
    exhaust_quota(&proxy).await;
    send_until_timeout((0..5).map(|index| proxy.template("order", index))).await;
    let connected = proxy.template("order", 5).spawn();
    wait_until_queued(&proxy, 6).await;
    stop_proxy(&mut proxy).await;
    connected.await.unwrap().assert_envelope(503, Some("not-sent"));
    assert_eq!(wait_for_log(&proxy, "dropped messages").await["count"], 5);
}

#[tokio::test]
async fn redis_without_postgres_means_never() {
    let (fixture, redis) = (OutboxFixture::open("").await, ClosedPort::new());
    let builder = fixture.builder(BLOCKING_QUOTA).env("WASPY_PROXY_REDIS_URL", &format!("redis://{}", redis.address));
    let mut proxy = builder.start().await;
    assert_mode(&proxy, "never", "outbox.after: auto means never").await;
    exhaust_quota(&proxy).await;
    send_until_timeout([proxy.template("order", 1)]).await;
    wait_until_queued(&proxy, 0).await;
    stop_proxy(&mut proxy).await;
    assert_eq!((fixture.store().exists(), count_message_attempts(&fixture).await), (false, 0));
}
