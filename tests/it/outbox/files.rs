//! The store's files: what they disclose, and the behaviour when they are full, corrupt or from a newer release.

use std::fs;

use super::fixture::*;
use super::search::{build_search, find_ids};
use crate::support::*;

/// A store with one paused request, and no proxy.
async fn create_fixture_with_request() -> (OutboxFixture, String) {
    let fixture = OutboxFixture::open("").await;
    let proxy = fixture.proxy("outbox: { after: 0s }").await;
    fixture.run_command("pause --all");
    let id = store_request(proxy.chat(1)).await;
    drop(proxy);
    fixture.run_command("resume --all");
    (fixture, id)
}

async fn get_startup_error(builder: ProxyBuilder) -> String {
    builder.expect_startup_failure().await.pop().unwrap()
}

fn sum_file_sizes(fixture: &OutboxFixture) -> u64 {
    fixture.directory.path().read_dir().unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum()
}

fn build_large_request(proxy: &Proxy, n: usize) -> TestRequest {
    let mut message = template("large", n);
    message["filler"] = "x".repeat(50_000).into();
    proxy.post("/messages", &message)
}

#[tokio::test]
async fn files_and_log_contain_no_api_key_phone_number_or_body() {
    let fixture = OutboxFixture::open("").await;
    let proxy = fixture.proxy("").await;
    let id = store_request(proxy.chat(7_654_321).header("idempotency-key", "own-key")).await;
    let patch = store_request(proxy.call("PATCH", "/conversations/by-phone/+15557654321").body("{}")).await;
    assert_eq!(
        (wait_for_final_state(&proxy, &id).await, wait_for_final_state(&proxy, &patch).await),
        ("sent".into(), "rejected".into())
    );
    let waspy_id = get_stored_request(&proxy, &id).await["response"]["body"]["data"]["id"].as_str().unwrap().to_owned();

    let files: Vec<_> = fixture.directory.path().read_dir().unwrap().map(|file| file.unwrap().path()).collect();
    let mut contents = proxy.process.lines().concat().into_bytes();
    drop(proxy);
    files.iter().for_each(|file| contents.extend(fs::read(file).unwrap()));
    let contains = |part: &[u8]| contents.windows(part.len()).any(|window| window == part);
    assert!(contains(uuid::Uuid::parse_str(&id).unwrap().as_bytes()));
    for secret in [KEY, "7654321", "hello", "own-key", "by-phone/+", &waspy_id] {
        assert!(!contains(secret.as_bytes()), "{secret}");
    }
    assert!(!contains(&15_557_654_321_u64.to_be_bytes()[3..]));
    #[cfg(unix)]
    for file in files {
        assert_eq!(std::os::unix::fs::MetadataExt::mode(&file.metadata().unwrap()) & 0o777, 0o600, "{file:?}");
    }
}

#[tokio::test]
async fn wrong_or_missing_key_fails_startup_and_changes_nothing() {
    let (fixture, id) = create_fixture_with_request().await;
    let key_file = fixture.store().with_added_extension("key");
    let key = fs::read_to_string(&key_file).unwrap();
    let wrong = get_startup_error(fixture.builder("").env("WASPY_PROXY_OUTBOX_KEY", &"ab".repeat(32))).await;
    assert!(wrong.contains("the key in WASPY_PROXY_OUTBOX_KEY is not the one"), "{wrong}");
    fs::write(&key_file, "nonsense").unwrap();
    assert!(get_startup_error(fixture.builder("")).await.contains("must contain 64 hex digits"));
    fs::remove_file(&key_file).unwrap();
    assert!(get_startup_error(fixture.builder("")).await.contains("outbox.db.key is missing") && !key_file.exists());

    fs::write(&key_file, format!("\u{feff}{}\r\n", key.trim().to_uppercase())).unwrap();
    assert_eq!(wait_for_final_state(&fixture.proxy("").await, &id).await, "sent");
}

#[tokio::test]
async fn newer_schema_and_corrupt_file_are_refused_unmodified() {
    let (fixture, _) = create_fixture_with_request().await;
    fixture.run_sql("UPDATE waspy_outbox_meta SET value = '999' WHERE name = 'version'");
    let newer = fs::read(fixture.store()).unwrap();
    assert!(get_startup_error(fixture.builder("")).await.contains("schema version 999"));
    assert!(fs::read(fixture.store()).unwrap() == newer);

    let corrupt = [b"not a database at all", &newer[21..]].concat();
    fs::write(fixture.store(), &corrupt).unwrap();
    assert!(get_startup_error(fixture.builder("outbox: { after: 1s }")).await.contains("the file is corrupt"));
    // A proxy that does not ask for the outbox starts anyway.
    let proxy = fixture.proxy("").await;
    let response = proxy.chat(2).header("prefer", "respond-async").send().await;
    assert_eq!((response.status, response.outcome()), (202, None));
    assert!(proxy.admin("/status").send().await.text().contains("the file is corrupt"));
    assert!(fs::read(fixture.store()).unwrap() == corrupt);
}

#[tokio::test]
async fn corrupt_request_is_not_sent_and_blocks_no_other() {
    let (fixture, corrupt) = create_fixture_with_request().await;
    fixture.run_sql("UPDATE waspy_outbox_requests SET request = zeroblob(length(request))");
    let proxy = fixture.proxy("").await;
    assert!(proxy.process.wait_for_line("is corrupt").await.contains(&corrupt));
    assert_eq!(wait_for_final_state(&proxy, &store_request(proxy.chat(2)).await).await, "sent");
    assert_eq!(fixture.sandbox.delivered().await, ["chat-2"]);
}

#[tokio::test]
async fn required_store_that_cannot_be_created_fails_startup() {
    let fixture = OutboxFixture::open("").await;
    fs::write(fixture.store(), "").unwrap();
    let build_proxy = || Proxy::builder(&fixture.sandbox.url, "outbox: { after: 1s }");
    let under_a_file =
        build_proxy().env("WASPY_PROXY_OUTBOX_STORE", fixture.store().join("outbox.db").to_str().unwrap());
    assert!(get_startup_error(under_a_file).await.contains("set outbox.store to a file that can be written"));
    assert!(get_startup_error(build_proxy().env("HOME", "/")).await.contains("no default store here"));
}

#[tokio::test]
async fn full_store_forwards_requests_and_shrinks_after_keep() {
    let fixture = OutboxFixture::open("").await;
    let proxy = fixture.proxy("outbox: { after: 0s, max_bytes: 1MiB, keep: 1s }").await;
    // Nothing is sent, so no space is freed, while another process appears to hold the lease.
    fixture.hold_lease();
    let mut receipt_count = 0;
    for n in 0..25 {
        let response = build_large_request(&proxy, n).send().await;
        assert_eq!(response.status, 202, "{response:?}");
        receipt_count += usize::from(response.outcome().is_some());
    }
    // Twenty fit. A poll of the counts can miss the one that is being committed.
    assert!(matches!(receipt_count, 20 | 21), "{receipt_count}");
    assert!(proxy.admin("/status").send().await.text().contains("raise outbox.max_bytes"));
    assert!(sum_file_sizes(&fixture) > 1_000_000);

    fixture.run_command("pause --all");
    build_large_request(&proxy, 26).send().await.assert_envelope(503, Some("not-sent"));

    fixture.run_command("resume --all");
    fixture.run_sql("DELETE FROM waspy_outbox_leases");
    proxy.process.wait_for_line("has space again").await;
    wait_until("the files shrink", async || sum_file_sizes(&fixture) < 200_000).await;
    assert_eq!(fixture.count_unique_deliveries().await, 25);
    get_receipt_id(&build_large_request(&proxy, 25).send().await);
}

#[tokio::test]
async fn keyed_request_is_fully_purged_after_expiry_and_keep() {
    let fixture = OutboxFixture::open("").await;
    let proxy = fixture.proxy("outbox: { expires: 2s, keep: 1s }").await;
    store_request(proxy.chat(1).header("idempotency-key", "k1")).await;
    let count_hashes = || fixture.run_sql("UPDATE waspy_outbox_resends SET until = until");
    wait_until("its hash is deleted", async || count_hashes() == 0).await;
    assert!(fixture.list("").is_empty());
}

#[cfg(unix)]
#[tokio::test]
async fn file_size_limit_causes_no_false_receipt_and_no_loss() {
    let fixture = OutboxFixture::open("").await;
    // No file may grow past half a megabyte. The proxy itself must handle SIGXFSZ.
    let proxy = fixture.builder("outbox: { after: 0s }").ulimit("-f 1000").start().await;
    fixture.hold_lease();
    let mut receipt_count = 0;
    for n in 0..30 {
        let response = build_large_request(&proxy, n).send().await;
        assert_eq!(response.status, 202, "{response:?}");
        receipt_count += usize::from(response.outcome().is_some());
    }
    assert!((1..30).contains(&receipt_count) && fixture.count_unique_deliveries().await == 30 - receipt_count);
    assert!(proxy.process.wait_for_line("store is failing").await.contains("has free space"));
    drop(proxy);

    fixture.run_sql("DELETE FROM waspy_outbox_leases");
    let _without_limit = fixture.proxy("").await;
    fixture.wait_until_drained().await;
    assert_eq!((fixture.list("").len(), fixture.count_unique_deliveries().await), (receipt_count, 30));
}

#[tokio::test]
async fn stalled_store_blocks_only_started_commits() {
    let fixture = OutboxFixture::open("").await;
    let proxy = fixture.proxy("outbox: { after: 0s }").await;
    let write_lock = fixture.lock_store();
    let (long_wait, short_wait) = (proxy.chat(1).spawn(), proxy.chat(2).header("prefer", "wait=1").spawn());
    assert_eq!(proxy.get("/channels").send().await.status, 200);
    short_wait.await.unwrap().assert_envelope(503, Some("unknown"));
    proxy.process.wait_for_line("store timed out").await;
    assert_eq!(proxy.chat(3).send().await.outcome(), None);

    // The client that got `unknown` retries, during the stall and after it.
    proxy.chat(2).header("prefer", "wait=1").send().await.assert_envelope(504, Some("unknown"));
    drop(write_lock);
    get_receipt_id(&long_wait.await.unwrap());
    assert_eq!(proxy.chat(2).send().await.header("idempotency-replayed"), Some("true"));
    fixture.wait_until_drained().await;
    assert_eq!(fixture.count_unique_deliveries().await, 3);
}

#[tokio::test]
async fn write_locked_store_detects_a_duplicate_after_a_crash() {
    let fixture = OutboxFixture::open("").await;
    let proxy = fixture.proxy("outbox: { after: 0s }").await;
    fixture.hold_lease();
    // The acknowledgement of the receipt is lost, as in a crash.
    fixture.run_sql("CREATE TRIGGER crash BEFORE DELETE ON waspy_outbox_resends BEGIN SELECT raise(IGNORE); END");
    let id = store_request(proxy.chat(1)).await;
    drop(proxy);

    let proxy = fixture.proxy("outbox: { after: 0s }").await;
    let _write_lock = fixture.lock_store();
    let _blocked = proxy.chat(2).spawn();
    proxy.process.wait_for_line("store timed out").await;
    assert_eq!(store_request(proxy.chat(1)).await, id);
}

#[cfg(unix)]
#[tokio::test]
async fn removed_store_gives_no_more_receipts() {
    let fixture = OutboxFixture::open("").await;
    let proxy = fixture.proxy("outbox: { after: 0s }").await;
    fs::remove_file(fixture.store()).unwrap();
    let response = proxy.chat(1).send().await;
    assert_eq!((response.status, response.outcome()), (202, None));
    proxy.process.wait_for_line("was removed or replaced").await;
}

/// The fixture was written by the first release with an outbox, and must never be regenerated.
#[tokio::test]
async fn version_1_store_is_read_and_sent() {
    // Its messages have no `template.language`, so the sandbox would reject them.
    let upstream = RawUpstream::always(respond_with(202, &[], "{}")).await;
    let mut fixture = OutboxFixture::open("").await;
    fixture.sandbox.url = upstream.url.clone();
    for name in ["outbox.db", "outbox.db.key"] {
        let source = format!("{}/tests/fixtures/outbox-v1/{name}", env!("CARGO_MANIFEST_DIR"));
        fs::copy(source, fixture.directory.path().join(name)).unwrap();
    }
    // Its upstream and its timestamps are updated.
    for table in ["flows", "pauses"] {
        fixture.run_sql(&format!("UPDATE waspy_outbox_{table} SET upstream = '{}'", fixture.sandbox.url));
    }
    fixture.run_sql("UPDATE waspy_outbox_requests SET expires = (unixepoch() + 3600) * 1000, ended = unixepoch() * 1000 * (state > 0)");

    let rows = fixture.list("");
    let column = |name: &str| rows.iter().map(|row| row[name].as_str().unwrap_or("-")).collect::<Vec<_>>();
    assert_eq!(column("state"), ["sent", "rejected", "unknown", "cancelled", "queued", "queued"]);
    assert_eq!(column("clientRef"), ["sent-año", "rejected", "batch", "cancelled", "queued", "paused"]);
    assert_eq!(column("errorCode")[1], "TEMPLATE_NOT_FOUND");
    assert_eq!(fixture.list("--client-ref sent-año"), rows[..1]);
    assert_eq!(fixture.list(&format!("--to {} --state unknown", column("to")[2])), rows[2..3]);
    let proxy = fixture.proxy("").await;
    assert_eq!(find_ids(build_search(&proxy, &format!("waspyId={}", column("waspyId")[0]))).await, column("id")[..1]);
    assert!(proxy.admin("/status").send().await.text().contains(r#"[{"code":"TEMPLATE_NOT_FOUND","count":1}]"#));
    assert_eq!(wait_for_final_state(&proxy, column("id")[4]).await, "sent");
    let [request] = &upstream.requests()[..] else { panic!("expected one request") };
    assert_eq!(request.header("authorization"), Some(&*format!("Bearer {KEY}")));
    assert_eq!(request.header("idempotency-key"), Some("b470e1aeda47c1c71f46ee4d717be624"));
    assert_eq!(serde_json::from_slice::<serde_json::Value>(&request.body).unwrap()["clientRef"], "queued");
}
