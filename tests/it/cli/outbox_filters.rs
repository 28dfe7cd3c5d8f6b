//! The filters of `waspy-proxy outbox` that select single messages, and `--dry-run`.

use serde_json::Value;

use crate::outbox::fixture::*;
use crate::outbox::scenario::test_on_both_databases;
use crate::support::*;

test_on_both_databases!(filters_select_messages_and_never_change_a_mixed_batch, times_separate_two_mailings);

fn list_references(fixture: &OutboxFixture, flags: &str) -> Vec<Value> {
    fixture.list(flags).iter_mut().map(|row| row["clientRef"].take()).collect()
}

fn get_stderr(fixture: &OutboxFixture, arguments: &str) -> String {
    String::from_utf8(fixture.try_run_command(arguments).stderr).unwrap()
}

async fn start_paused(fixture: &OutboxFixture) -> Proxy {
    let proxy = fixture.proxy("outbox: { after: 0s }").await;
    fixture.run_command("pause --all");
    proxy
}

async fn filters_select_messages_and_never_change_a_mixed_batch(fixture: OutboxFixture) {
    let proxy = start_paused(&fixture).await;
    for request in [proxy.template("offer", 1), proxy.template("offer", 2), proxy.batch("news", 3), proxy.chat(1)] {
        store_request(request).await;
    }
    assert_eq!(list_references(&fixture, "--to +1-555-000-0001"), ["offer-1", "news-1", "chat-1"]);
    assert_eq!(list_references(&fixture, "--to 15550000001 --template news"), ["news-1"]);
    assert_eq!(list_references(&fixture, "--client-ref news-2"), ["news-2"]);
    let summary = fixture.run_command("--client-ref offer-2");
    assert_eq!(summary.lines().nth(1).unwrap().split_whitespace().take(3).collect::<Vec<_>>(), ["offer", "1", "0"]);
    assert!(!summary.contains("news"), "{summary}");

    let skipped = "Skipped 1 batch, which has other messages too.\n";
    assert_eq!(fixture.run_command("cancel --all --dry-run"), "Would cancel 4 requests.\n");
    assert_eq!(
        fixture.run_command("cancel --to 15550000001 --dry-run"),
        format!("Would cancel 2 requests.\n{skipped}")
    );
    assert!(fixture.list("--state cancelled").is_empty());
    assert_eq!(fixture.run_command("cancel --to 15550000001"), format!("Cancelled 2 requests.\n{skipped}"));
    assert_eq!(fixture.run_command("retry --state cancelled --dry-run"), "Would queue 2 requests again.\n");
    assert_eq!(list_references(&fixture, "--state cancelled"), ["offer-1", "chat-1"]);
    assert_eq!(fixture.run_command("retry --state cancelled --client-ref chat-1"), "Queued 1 request again.\n");
    assert!(get_stderr(&fixture, "pause --to 15550000001").contains("takes no other filter"));

    fixture.run_command("resume --all");
    fixture.wait_until_drained().await;
    let mut delivered = fixture.sandbox.delivered().await;
    delivered.sort();
    assert_eq!(delivered, ["chat-1", "news-0", "news-1", "news-2", "offer-2"]);
}

async fn times_separate_two_mailings(fixture: OutboxFixture) {
    let proxy = start_paused(&fixture).await;
    store_request(proxy.template("offer", 1)).await;
    sleep_ms(1100).await;
    store_request(proxy.template("offer", 2)).await;
    let second = fixture.list("--time-zone asia/kolkata")[1]["createdAt"].as_str().unwrap().to_owned();
    let local_time = second.strip_suffix("+05:30").unwrap();

    assert_eq!(list_references(&fixture, &format!("--since {second}")), ["offer-2"]);
    assert_eq!(list_references(&fixture, &format!("--until {local_time} --time-zone Asia/Kolkata")), ["offer-1"]);
    assert_eq!(list_references(&fixture, "--since 1h"), ["offer-1", "offer-2"]);
    assert!(fixture.list("--until 1h").is_empty());
    assert!(get_stderr(&fixture, "list --since 1h --until 2h").contains("must be before --until"));
    assert_eq!(fixture.run_command(&format!("cancel --since {second}")), "Cancelled 1 request.\n");
    assert_eq!(fixture.run_command(&format!("retry --state cancelled --until {second}")), "Queued 0 requests again.\n");
    assert_eq!(list_references(&fixture, "--state cancelled"), ["offer-2"]);
}

#[tokio::test]
async fn filter_without_match_names_nearest_template() {
    let fixture = OutboxFixture::open("").await;
    let proxy = start_paused(&fixture).await;
    for name in ["spring_sale", "reminder"] {
        store_request(proxy.template(name, 1)).await;
    }
    for action in ["", "list --csv", "cancel", "retry", "resume"] {
        let stderr = get_stderr(&fixture, &format!("{action} --template Sprng_sale"));
        assert!(stderr.contains(r#""Sprng_sale"; the nearest is "spring_sale"."#), "{action}: {stderr}");
    }
    assert_eq!(get_stderr(&fixture, "list --to 2"), "The filter matches no request that this command applies to.\n");
    // Without a terminal there is no progress bar either.
    assert_eq!(get_stderr(&fixture, "list --template reminder"), "");
}
