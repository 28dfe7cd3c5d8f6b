//! The manual's app, which verifies each callback with the `standardwebhooks` package.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use super::*;

const APP_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/receipts.py");

#[test]
fn manual_contains_the_example_app() {
    let block = format!("```python\n{}```", std::fs::read_to_string(APP_PATH).unwrap());
    assert!(include_str!("../../../../docs/receipts.md").contains(&block));
}

fn build_app_command(directory: &Path, arguments: [&str; 2]) -> Command {
    let mut command = Command::new("python3");
    command.arg(APP_PATH).args(arguments).current_dir(directory).env("no_proxy", "127.0.0.1");
    command.env("CALLBACK_SECRET", SECRET).env("WASPY_KEY", KEY);
    command
}

async fn start_app(directory: &Path, port: &ClosedPort, secret: &str) -> Process {
    let mut command = build_app_command(directory, ["serve", port.address.rsplit(':').next().unwrap()]);
    let app = Process::spawn(command.env("CALLBACK_SECRET", secret));
    wait_until("the app listens", async || tokio::net::TcpStream::connect(&port.address).await.is_ok()).await;
    app
}

async fn send_from_app(directory: &Path, proxy: &Proxy, messages: &[Value]) {
    let lines: String = messages.iter().map(|message| format!("{message}\n")).collect();
    std::fs::write(directory.join("messages.jsonl"), lines).unwrap();
    let mut command = build_app_command(directory, ["send", "messages.jsonl"]);
    assert!(Process::spawn(command.env("WASPY_URL", &proxy.base_url)).wait_for_exit().await.success());
}

/// The rows of a query with two text columns.
fn query_app(directory: &Path, sql: &str) -> BTreeMap<String, String> {
    let database = rusqlite::Connection::open(directory.join("app.db")).unwrap();
    let mut statement = database.prepare(sql).unwrap();
    statement.query_map([], |row| Ok((row.get(0)?, row.get(1)?))).unwrap().map(Result::unwrap).collect()
}

/// The app sends `message_count` messages. Then it is down for `outage_seconds`, and the proxy is killed.
async fn run_campaign(mut fixture: OutboxFixture, message_count: usize, outage_seconds: u64) {
    let (directory, port) = (fixture.directory.path().to_owned(), ClosedPort::new());
    fixture.sandbox = Sandbox::start(&format!("--limit 1000 --window 6s --webhook-url {}/webhook", port.url)).await;
    let yaml = format!(
        "quota: {{ limit: 1000, pace: {} }}\ncallers: [{{ name: app, key_env: KEY }}]
templates: [{{ name: offer, outbox_after: 0s }}, {{ name: withdrawn, outbox_after: 0s }}]",
        message_count / 15
    );
    let url = format!("{}/callback", port.url);
    let start_proxy = async || enable_callbacks(fixture.builder(&yaml), &url).env("KEY", KEY).start().await;
    let (app, proxy) = (start_app(&directory, &port, SECRET).await, start_proxy().await);

    // Chat gets Waspy's id, and templates get receipts. The sandbox fails a number that ends in 13.
    let build_case = |index| match index % 20 {
        0 if index < message_count / 5 => (chat(index), "delivered"),
        1 => (template("withdrawn", index), "cancelled"),
        2 => (replace_recipient(template("offer", index), &index.to_string()), "rejected"),
        _ => (template("offer", index), if index % 100 == 13 { "failed" } else { "delivered" }),
    };
    let (messages, statuses): (Vec<_>, Vec<_>) = (0..message_count).map(build_case).unzip();
    fixture.run_command("pause --template offer");
    fixture.run_command("pause --template withdrawn");
    for chunk in messages.chunks(200) {
        send_from_app(&directory, &proxy, chunk).await;
    }
    // Each offer ends twice, so the app gets a callback that a later one replaces.
    fixture.run_command("cancel --all");
    let count_callbacks = |state: &str| {
        query_app(&directory, &format!("SELECT id, status FROM callbacks WHERE status = '{state}'")).len()
    };
    wait_until("the app has cancellations", async || count_callbacks("cancelled") >= 20).await;
    fixture.run_command("retry --template offer --state cancelled");
    fixture.run_command("resume --all");
    wait_until("the app has callbacks", async || count_callbacks("sent") >= 10).await;

    drop(app);
    sleep_ms(1000).await;
    assert!(get_stored_count(&proxy, "queued").await > 0);
    drop(proxy);
    let proxy = start_proxy().await;
    sleep_ms((outage_seconds - 1) * 1000).await;
    let _app = start_app(&directory, &port, SECRET).await;
    wait_for_stored_count(&proxy, "queued", 0).await;

    let recipients = messages.iter().map(|message| message["to"].as_str().unwrap().to_owned());
    let expected: BTreeMap<_, _> = recipients.zip(statuses.iter().map(ToString::to_string)).collect();
    assert_eq!(expected.len(), message_count);
    let count_correct_statuses = || {
        let actual = query_app(&directory, "SELECT phone, status FROM statuses");
        expected.iter().filter(|&(phone, status)| actual.get(phone) == Some(status)).count()
    };
    for quarter_count in 1..=4 {
        wait_until(&format!("the app has {quarter_count}/4 of the statuses"), async || {
            sleep_ms(500).await;
            get_pending_count(&proxy).await as usize <= message_count * (4 - quarter_count)
                && count_correct_statuses() >= message_count * quarter_count / 4
        })
        .await;
    }
    let accepted_count = statuses.iter().filter(|status| ["delivered", "failed"].contains(status)).count();
    assert_eq!(fixture.count_unique_deliveries().await, accepted_count);
}

fn replace_recipient(mut message: Value, to: &str) -> Value {
    message["to"] = to.into();
    message
}

#[tokio::test]
#[ignore = "needs python3 with standardwebhooks"]
async fn app_gets_every_status_through_a_crash_and_a_short_outage() {
    run_campaign(OutboxFixture::open("").await, 200, 3).await;
}

#[tokio::test]
#[ignore = "needs python3 with standardwebhooks, and takes two minutes"]
async fn app_gets_1000_statuses_through_a_crash_and_a_minute_long_outage() {
    run_campaign(OutboxFixture::open("").await, 1000, 60).await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
#[ignore = "needs postgresql and python3 with standardwebhooks, and takes two minutes"]
async fn app_gets_1000_statuses_from_postgres_through_a_crash_and_a_minute_long_outage() {
    let postgres = Postgres::start().await;
    run_campaign(OutboxFixture { postgres_url: Some(postgres.url()), ..OutboxFixture::open("").await }, 1000, 60).await;
}

#[tokio::test]
#[ignore = "needs python3 with standardwebhooks"]
async fn app_with_another_secret_rejects_the_signature() {
    let (fixture, port) = (OutboxFixture::open("").await, ClosedPort::new());
    let app = start_app(fixture.directory.path(), &port, &SECRET.replace("MDEy", "MDEz")).await;
    let proxy = start_proxy(&fixture, &format!("{}/callback", port.url)).await;
    store_request(proxy.chat(1)).await;
    app.wait_for_line("No matching signature found").await;
    wait_for_pending_count(&proxy, 1).await;
}
