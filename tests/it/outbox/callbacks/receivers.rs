//! Receivers that fail or misbehave, and backlogs of callbacks.

use std::time::{Duration, Instant};

use super::*;

/// Stores `count` messages, and waits until all are sent.
async fn send_stored_messages(proxy: &Proxy, count: usize) {
    for index in 0..count {
        store_request(proxy.chat(index)).await;
    }
    wait_for_stored_count(proxy, "sent", count as u64).await;
}

async fn wait_for_last_error(proxy: &Proxy, expected: &str) {
    wait_until(&format!("the status shows {expected:?}"), async || {
        sleep_ms(40).await;
        get_status(proxy).await["outbox"]["callbacks"][0]["last_error"]
            .as_str()
            .is_some_and(|cause| cause.contains(expected))
    })
    .await;
}

#[tokio::test]
async fn failing_receiver_gets_only_probes_is_reported_without_its_url_and_recovers() {
    let (fixture, (receiver, status)) = (OutboxFixture::open("").await, start_receiver_with_status(500).await);
    let url = format!("{}/Secret?token=Secret", receiver.url.replace("://", "://user:Secret@"));
    let proxy = enable_callbacks(fixture.builder(LARGE_QUOTA), &url).env("RUST_LOG", "debug").start().await;
    let started = Instant::now();
    send_stored_messages(&proxy, 100).await;
    wait_for_pending_count(&proxy, 100).await;
    wait_for_events(&receiver, 6).await;
    sleep_ms(1500).await;
    // The five failures that start the probing, those in flight then, and at most one probe a second.
    let attempt_count = receiver.requests().len();
    assert!(attempt_count as u64 <= 5 + 8 + started.elapsed().as_secs(), "{attempt_count} attempts");
    assert_eq!(receiver.requests()[0].header("authorization"), Some("Basic dXNlcjpTZWNyZXQ="));

    let (page, metrics) = (get_status(&proxy).await.to_string(), proxy.admin("/metrics").send().await);
    assert!(page.contains("outbox.callback_url has 100 undelivered callbacks") && page.contains("HTTP 500"), "{page}");
    assert!(metrics.text().contains("waspy_proxy_outbox_callbacks_pending{caller=\"\"} 100\n"));
    status.store(200, Ordering::Relaxed);
    wait_for_pending_count(&proxy, 0).await;
    proxy.process.wait_for_line("receiver works again").await;
    let (log, port) = (proxy.process.lines().concat(), receiver.url.trim_start_matches("http://"));
    assert_eq!(["a callback failed", "receiver works again"].map(|text| log.matches(text).count()), [1, 1]);
    for text in [&page, metrics.text(), &log] {
        assert!([port, "Secret", "dXNlcjp", &SECRET[6..], KEY].iter().all(|secret| !text.contains(secret)));
    }
}

#[tokio::test]
async fn status_omits_receiver_whose_url_was_removed() {
    let (fixture, (receiver, _)) = (OutboxFixture::open("").await, start_receiver_with_status(500).await);
    let proxy = start_proxy(&fixture, &receiver.url).await;
    send_stored_messages(&proxy, 1).await;
    wait_for_pending_count(&proxy, 1).await;
    drop(proxy);
    let proxy = fixture.proxy("").await;
    wait_for_stored_count(&proxy, "sent", 1).await;
    assert_eq!(get_pending_count(&proxy).await, 0);
}

#[tokio::test]
async fn refused_and_hanging_callbacks_block_no_other() {
    let receiver = RawUpstream::start(|request| match parse_event(request)["data"]["template"].as_str() {
        Some("refused") => vec![respond_with(500, &[], "")],
        Some("hanging") => vec![Step::Hang],
        _ => vec![respond_with(204, &[], "")],
    })
    .await;
    let fixture = OutboxFixture::open("").await;
    let proxy = start_proxy(&fixture, &receiver.url).await;
    store_request(proxy.template("hanging", 0)).await;
    // Enough to start the probing.
    for index in 0..20 {
        store_request(proxy.template("refused", index)).await;
    }
    wait_for_pending_count(&proxy, 21).await;
    wait_for_events(&receiver, 6).await;
    for index in 0..30 {
        store_request(proxy.chat(index)).await;
    }
    let is_chat = |request: &&RawRequest| parse_event(request)["data"]["template"].is_null();
    wait_until("the other callbacks arrive", async || receiver.requests().iter().filter(is_chat).count() == 30).await;
}

#[tokio::test]
async fn redirect_is_a_failure_and_is_not_followed() {
    let (fixture, target) = (OutboxFixture::open("").await, start_receiver().await);
    let receiver = RawUpstream::always(respond_with(307, &[&format!("Location: {}", target.url)], "")).await;
    let proxy = start_proxy(&fixture, &receiver.url).await;
    send_stored_messages(&proxy, 1).await;
    wait_for_events(&receiver, 2).await;
    wait_for_last_error(&proxy, "HTTP 307").await;
    assert!(target.requests().is_empty());
}

#[tokio::test]
async fn hanging_receiver_times_out_and_delays_no_message() {
    let (fixture, receiver) = (OutboxFixture::open("").await, RawUpstream::always(Step::Hang).await);
    let proxy = start_proxy(&fixture, &receiver.url).await;
    send_stored_messages(&proxy, 10).await;
    wait_for_events(&receiver, 8).await;
    assert_eq!(wait_for_final_state(&proxy, &store_request(proxy.chat(10)).await).await, "sent");
    assert_eq!(receiver.requests().len(), 8);
    wait_for_last_error(&proxy, "no response within 10s").await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn endless_response_takes_bounded_memory() {
    let receiver = RawUpstream::start(|request| {
        let (head, repeated, pause) = match parse_event(request)["data"]["clientRef"].as_str() {
            Some("chat-0") => ("HTTP/1.1 200 OK\r\nEndless: ", vec![b'x'; 1 << 16], Duration::ZERO),
            Some("chat-1") => ("HTTP/1.1 200 OK\r\n\r\n", vec![b'x'], Duration::from_millis(20)),
            _ => ("HTTP/1.1 200 OK\r\n\r\n", vec![b'x'; 1 << 20], Duration::ZERO),
        };
        vec![Step::Write(head.into()), Step::Repeat(repeated, pause)]
    })
    .await;
    let fixture = OutboxFixture::open("").await;
    let proxy = enable_callbacks(fixture.builder(LARGE_QUOTA), &receiver.url).limit_resources().start().await;
    let idle_memory = proxy.process.get_memory_mib();
    send_stored_messages(&proxy, 40).await;
    wait_for_events(&receiver, 40).await;
    // Only endless headers are a failure.
    wait_for_pending_count(&proxy, 1).await;
    wait_for_last_error(&proxy, "too large").await;
    assert!(proxy.process.get_memory_mib() <= idle_memory + 8);
}

#[cfg(unix)]
#[tokio::test]
async fn https_proxy_and_upstream_ca_do_not_apply_to_a_loopback_receiver() {
    let (fixture, https_proxy) = (OutboxFixture::open("").await, start_receiver().await);
    let authority = crate::upstream::tls::Authority::new("private");
    let (receiver, ca_file) = (authority.upstream("localhost", 2100).await, authority.file.path().to_str().unwrap());
    let build_proxy = || enable_callbacks(fixture.builder(""), &receiver.url).env("HTTPS_PROXY", &https_proxy.url);
    let mut proxy = build_proxy().env("WASPY_PROXY_UPSTREAM_CA_FILE", ca_file).start().await;
    send_stored_messages(&proxy, 1).await;
    wait_for_last_error(&proxy, "certificate").await;
    stop_proxy(&mut proxy).await;

    let _proxy = build_proxy().env("SSL_CERT_FILE", ca_file).start().await;
    wait_for_events(&receiver, 1).await;
    assert!(https_proxy.requests().is_empty());
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn mass_cancellation_is_rate_limited_and_delays_no_sent_callback() {
    const CANCELLED_COUNT: usize = 20_000;
    let (fixture, receiver) = (OutboxFixture::open("").await, start_receiver().await);
    let proxy = start_proxy(&fixture, &receiver.url).await;
    pause_template(&fixture, &proxy, "offer").await;
    store_request(proxy.template("offer", 1)).await;
    let columns = "flow, lane, created, expires, not_before, attempts, claim, unsure_since, doubt, request";
    fixture.run_sql(&format!(
        "WITH RECURSIVE series (n) AS (SELECT 2 UNION ALL SELECT n + 1 FROM series WHERE n < {CANCELLED_COUNT})
         INSERT INTO waspy_outbox_requests (id, recipient, {columns})
         SELECT randomblob(16), 0, {columns} FROM waspy_outbox_requests, series WHERE seq = 2"
    ));
    wait_for_events(&receiver, 1).await;
    let (idle_memory, started) = (proxy.process.get_memory_mib(), Instant::now());
    fixture.run_command("cancel --template offer");
    wait_for_events(&receiver, 100).await;
    let id = store_request(proxy.chat(1)).await;
    let is_sent_callback = |request: &RawRequest| parse_event(request)["data"]["id"] == id;
    wait_until("the sent callback arrives", async || receiver.requests().iter().any(is_sent_callback)).await;

    let requests = receiver.requests();
    assert!(requests.len() as u128 <= 2 + started.elapsed().as_millis() / 10, "{} callbacks", requests.len());
    assert!(requests.iter().all(|request| request.connection < 20), "connections are reused");
    assert!(get_pending_count(&proxy).await > CANCELLED_COUNT as u64 / 2);
    assert!(proxy.process.get_memory_mib() <= idle_memory + 8);
}
