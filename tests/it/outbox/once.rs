//! A `once` message is delivered once for each account, whichever API key sends it.

use waspy_proxy::config::{Config, StoreLocation};
use waspy_proxy::outbox::EncryptedStore;

use super::fixture::*;
use super::scenario::*;
use crate::support::*;

test_on_both_databases!(
    stored_list_is_not_repeated_under_a_new_key,
    direct_list_is_not_repeated_under_a_new_key,
    queued_list_of_a_revoked_key_is_sent_under_the_new_key,
    cancelled_and_purged_message_can_be_sent_again,
    receipt_stays_valid_for_the_first_key_after_a_duplicate_under_another,
);

const DIRECT: &str = "templates: [{ name: offer, once: true }, { name: unapproved, once: true }]";
const STORED: &str =
    "templates: [{ name: offer, once: true }, { name: unapproved, once: true }]\noutbox: { after: 0s }";
const LIST_LENGTH: usize = 5;

async fn send_list(proxy: &Proxy, api_key: &str) -> Vec<TestResponse> {
    send_all((0..LIST_LENGTH).map(|index| proxy.template("offer", index).key(api_key))).await
}

/// Sends the list under a new key twice before a restart, and once after it.
async fn assert_list_is_not_repeated(fixture: &OutboxFixture, yaml: &str) {
    for api_keys in [&["wspy_first", "wspy_second"][..], &["wspy_third"]] {
        let mut proxy = fixture.proxy(yaml).await;
        for api_key in api_keys {
            assert!(send_list(&proxy, api_key).await.iter().all(|response| response.status == 202));
            wait_for_stored_count(&proxy, "sent", LIST_LENGTH as u64).await;
        }
        for response in send_list(&proxy, "wspy_revoked").await {
            assert_eq!((response.status, response.header("location")), (401, None), "{response:?}");
        }
        stop_proxy(&mut proxy).await;
    }
    let log = fixture.sandbox.report().await.log;
    let accepted_count = log.iter().filter(|attempt| attempt.status == Some(202)).count();
    assert_eq!((fixture.count_unique_deliveries().await, accepted_count, fixture.list("").len()), (5, 5, 5));
}

async fn stored_list_is_not_repeated_under_a_new_key(fixture: OutboxFixture) {
    assert_list_is_not_repeated(&fixture, STORED).await;
}

async fn direct_list_is_not_repeated_under_a_new_key(fixture: OutboxFixture) {
    assert_list_is_not_repeated(&fixture, DIRECT).await;
}

async fn queued_list_of_a_revoked_key_is_sent_under_the_new_key(fixture: OutboxFixture) {
    let proxy = fixture.proxy(STORED).await;
    fixture.run_command("pause --all");
    let ids: Vec<_> = send_list(&proxy, "wspy_revoked").await.iter().map(get_receipt_id).collect();
    fixture.run_command("resume --all");
    proxy.process.wait_for_line("401 UNAUTHORIZED").await;

    assert!(send_list(&proxy, KEY).await.iter().all(|response| response.status == 202));
    for id in ids {
        assert_eq!(wait_for_final_state(&proxy, &id).await, "sent");
    }
    assert_eq!((fixture.count_unique_deliveries().await, fixture.list("").len()), (LIST_LENGTH, LIST_LENGTH));
}

async fn cancelled_and_purged_message_can_be_sent_again(fixture: OutboxFixture) {
    let proxy = fixture.builder(STORED).env("WASPY_PROXY_OUTBOX_KEEP", "1s").start().await;
    fixture.run_command("pause --all");
    let id = get_receipt_id(&proxy.template("offer", 1).send().await);
    assert_eq!(build_outbox_request(&proxy, "DELETE", &id).send().await.status, 200);
    wait_until("the request is purged", async || build_outbox_request(&proxy, "GET", &id).send().await.status == 404)
        .await;

    let id = get_receipt_id(&proxy.template("offer", 1).send().await);
    assert_eq!(get_stored_request(&proxy, &id).await["status"], "queued");
    fixture.run_command("resume --all");
    wait_until("the message is delivered", async || fixture.count_unique_deliveries().await == 1).await;
}

#[tokio::test]
async fn attempts_of_a_rejected_message_grow_no_faster_than_its_requests() {
    let fixture = OutboxFixture::open("--window 2s").await;
    for (index, yaml) in [DIRECT, STORED].into_iter().enumerate() {
        let mut proxy = fixture.builder(yaml).env("WASPY_PROXY_WINDOW", "2s").start().await;
        let earlier_count = count_message_attempts(&fixture).await;
        for _ in 0..7 {
            let response = proxy.template("unapproved", index).send().await;
            match yaml {
                STORED => assert_eq!(wait_for_final_state(&proxy, &get_receipt_id(&response)).await, "rejected"),
                _ => assert_eq!(response.status, 404),
            }
        }
        let attempt_count = count_message_attempts(&fixture).await - earlier_count;
        assert!((7..=14).contains(&attempt_count), "{attempt_count} attempts with {yaml}");
        stop_proxy(&mut proxy).await;
    }
}

#[tokio::test]
async fn sent_row_holds_no_api_key_and_only_its_owner_can_look_it_up() {
    let fixture = OutboxFixture::open("").await;
    let mut proxy = fixture.proxy(DIRECT).await;
    assert_waspy_response(&proxy.template("offer", 1).send().await);
    let (sent, rejected) = (store_request(proxy.chat(2)).await, store_request(proxy.template("unapproved", 3)).await);
    assert_eq!(
        (wait_for_final_state(&proxy, &sent).await, wait_for_final_state(&proxy, &rejected).await),
        ("sent".into(), "rejected".into())
    );
    build_outbox_request(&proxy, "GET", &sent).key("wspy_other").send().await.assert_envelope(404, None);
    stop_proxy(&mut proxy).await;

    let mut config = Config::default();
    (config.upstream.url, config.outbox.store) =
        (fixture.sandbox.url.parse().unwrap(), Some(StoreLocation::File(fixture.store())));
    let list_api_keys = async {
        let (opened, mut rows) = (EncryptedStore::open_read_only(&config).await.unwrap(), Vec::new());
        for listed in fixture.list("") {
            let row = opened.store.get_row(listed["id"].as_str().unwrap().parse().unwrap()).await.unwrap().unwrap();
            rows.push((row.state.name(), opened.decrypt_request(&row).unwrap().headers.contains_key("authorization")));
        }
        rows
    };
    let mut rows = tokio::task::LocalSet::new().run_until(list_api_keys).await;
    rows.sort_unstable();
    // `outbox retry` needs the key of a rejected request.
    assert_eq!(rows, [("rejected", true), ("sent", false), ("sent", false)]);
}

async fn receipt_stays_valid_for_the_first_key_after_a_duplicate_under_another(fixture: OutboxFixture) {
    let proxy = fixture.proxy(STORED).await;
    fixture.run_command("pause --all");
    let id = get_receipt_id(&proxy.template("offer", 1).send().await);
    assert_eq!(get_receipt_id(&proxy.template("offer", 1).key("wspy_second").send().await), id);
    fixture.run_command("resume --all");
    assert_eq!(wait_for_final_state(&proxy, &id).await, "sent");
    for (api_key, expected) in [("wspy_second", 200), ("wspy_third", 404)] {
        assert_eq!(build_outbox_request(&proxy, "GET", &id).key(api_key).send().await.status, expected, "{api_key}");
    }
}
