//! Send windows and callers' `expires`, on the real clock.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::fixture::*;
use super::scenario::*;
use crate::support::*;

/// The settings of a template whose window in UTC is open for an hour, from `hour_count` hours on.
pub fn format_template(name: &str, hour_count: i64) -> String {
    let [start, end] = [hour_count, hour_count + 1]
        .map(|count| (Timestamp::now() + SignedDuration::from_hours(count)).strftime("%H:%M").to_string());
    format!("{{ name: {name}, send_window: {start} – {end}, time_zone: utc, expires: 30m }}")
}

/// The minutes from now until the request expires, rounded to tens.
fn get_minutes_until_expiry(stored: &Value) -> i64 {
    let expires: Timestamp = stored["expiresAt"].as_str().unwrap().parse().unwrap();
    (expires.duration_since(Timestamp::now()).as_mins() + 5) / 10 * 10
}

fn build_batch(proxy: &Proxy, templates: &[&str]) -> TestRequest {
    let items: Vec<_> = templates.iter().map(|name| template(name, 1)).collect();
    proxy.post("/messages/batch", &json!({ "messages": items }))
}

#[cfg(unix)]
test_on_both_databases!(backlog_waits_for_window_and_follows_new_settings);

#[cfg(unix)]
async fn backlog_waits_for_window_and_follows_new_settings(fixture: OutboxFixture) {
    let build_yaml = |hour_count| format!("templates: [{}]", format_template("promo", hour_count));
    let mut proxy = fixture.proxy(&build_yaml(2)).await;
    let id = get_receipt_id(&proxy.template("promo", 1).send().await);
    get_receipt_id(&build_batch(&proxy, &["order", "promo"]).send().await);
    assert_waspy_response(&proxy.chat(1).send().await);
    assert_eq!(get_minutes_until_expiry(&get_stored_request(&proxy, &id).await), 150);
    stop_proxy(&mut proxy).await;

    let mut proxy = fixture.proxy(&build_yaml(5)).await;
    wait_until("the expiry is converted", async || {
        get_minutes_until_expiry(&get_stored_request(&proxy, &id).await) == 330
    })
    .await;
    // The command has no settings, so it gives the default 12 hours, in the stored window: until the 12th closing.
    fixture.run_command("cancel --all");
    fixture.run_command("retry --state cancelled");
    assert_eq!(get_minutes_until_expiry(&get_stored_request(&proxy, &id).await), (11 * 24 + 6) * 60);
    stop_proxy(&mut proxy).await;
    assert_eq!(count_message_attempts(&fixture).await, 1);

    let _proxy = fixture.proxy(&build_yaml(0)).await;
    fixture.wait_until_drained().await;
    assert_eq!(fixture.sandbox.report().await.delivered, 4);
}

#[cfg(unix)]
test_on_both_databases!(command_without_settings_or_proxy_gives_completion_time_of_status);

#[cfg(unix)]
async fn command_without_settings_or_proxy_gives_completion_time_of_status(fixture: OutboxFixture) {
    let yaml = format!("quota: {{ limit: 1, window: 5m }}\ntemplates: [{}]", format_template("promo", 2));
    let mut proxy = fixture.proxy(&yaml).await;
    for index in 0..4 {
        get_receipt_id(&proxy.template("promo", index).send().await);
    }
    let row = get_status(&proxy).await["outbox"]["templates"][0].take();
    let [opening, completion] =
        ["window_opens_at", "completes_at"].map(|field| row[field].as_str().unwrap().parse::<Timestamp>().unwrap());
    assert_eq!(completion.duration_since(opening), SignedDuration::from_mins(20), "{row}");
    let [opening, completion] = [opening, completion].map(|time| time.strftime("%a %-d %b %H:%M UTC").to_string());
    let has_times = |text: &str| {
        text.contains(&format!("send window closed until {opening}; done in 2 h"))
            && text.contains(&format!(" min, on {completion}\n"))
    };
    let address = proxy.admin_url.trim_start_matches("http://");
    let output = build_binary_command().env("WASPY_PROXY_ADMIN_LISTEN", address).arg("status").output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(has_times(&text) && text.contains(&format!("window of promo is closed until {opening}.")), "{text}");
    wait_until("the command has the rate", async || has_times(&fixture.run_command(""))).await;
    stop_proxy(&mut proxy).await;
    assert!(has_times(&fixture.run_command("")));
    assert!(fixture.run_command("--time-zone asia/tokyo").contains(" JST; done in"));
}

#[tokio::test]
async fn request_that_cannot_wait_gets_error_with_time_of_opening() {
    let fixture = OutboxFixture::open("").await;
    let proxy =
        fixture.proxy(&format!("templates: [{}, {}]", format_template("promo", 2), format_template("late", 5))).await;
    let response = proxy.template("promo", 1).header("prefer", "wait=5").send().await;
    assert_eq!((response.status, response.outcome()), (429, Some("not-sent")), "{response:?}");
    assert!((7000..=7200).contains(&response.get_numeric_header("retry-after")), "{response:?}");

    let response = build_batch(&proxy, &["promo", "late"]).send().await;
    assert_eq!((response.status, response.outcome()), (400, Some("not-sent")), "{response:?}");
    assert!(response.text().contains("never overlap"));
    assert_eq!(count_message_attempts(&fixture).await, 0);
}

#[tokio::test]
async fn caller_expiry_applies_unless_template_has_one() {
    let fixture = OutboxFixture::open("").await;
    let yaml = "callers: [{ name: crm, key_env: CRM_KEY, expires: 20h }]\ntemplates: [{ name: promo, expires: 1h }]";
    let proxy = fixture.builder(yaml).env("CRM_KEY", KEY).start().await;
    for (request, hour_count) in [
        (proxy.chat(1), 20),
        (proxy.template("promo", 1), 1),
        (build_batch(&proxy, &["order"]), 20),
        (build_batch(&proxy, &["order", "promo"]), 1),
    ] {
        let id = store_request(request).await;
        assert_eq!(get_minutes_until_expiry(&get_stored_request(&proxy, &id).await), hour_count * 60);
    }
}

#[tokio::test]
async fn rejected_api_key_gets_401_outside_window() {
    let fixture = OutboxFixture::open("").await;
    let proxy = fixture.proxy(&format!("templates: [{}]", format_template("promo", 2))).await;
    assert_eq!(proxy.chat(1).key("wspy_revoked").send().await.status, 401);
    let response = proxy.template("promo", 1).key("wspy_revoked").send().await;
    assert_eq!((response.status, &*response.code()), (401, "UNAUTHORIZED"));
    assert_eq!(count_message_attempts(&fixture).await, 1);
}
