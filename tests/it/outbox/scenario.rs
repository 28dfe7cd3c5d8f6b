//! Steps that the scenarios of the dispatcher and the outbox share, and a macro that runs one on both databases.

use std::time::Duration;

use serde_json::Value;

use super::fixture::OutboxFixture;
use crate::support::*;

/// A quota for which `exhaust_quota` keeps requests queued for about 4 s.
pub const SMALL_QUOTA: &str = "quota: { limit: 8, window: 4s }";
/// A quota for which `exhaust_quota` keeps requests queued until the test restarts the proxy.
pub const BLOCKING_QUOTA: &str = "quota: { limit: 8, window: 60s }\nqueue: { max_wait: 30m }";
/// Long enough for a client to count as having waited, even if the proxy reads its request late.
const CLIENT_TIMEOUT: Duration = Duration::from_millis(1300);

/// Defines the tests `SCENARIO::sqlite` and `SCENARIO::postgres` for each `async fn SCENARIO(OutboxFixture)`.
macro_rules! test_on_both_databases {
    ($($scenario:ident),+ $(,)?) => {$(
        mod $scenario {
            use crate::outbox::fixture::OutboxFixture;

            #[tokio::test]
            async fn sqlite() {
                super::$scenario(OutboxFixture::open("").await).await;
            }

            #[cfg(target_os = "linux")]
            #[tokio::test]
            #[ignore = "needs postgresql"]
            async fn postgres() {
                let postgres = crate::support::Postgres::start().await;
                let postgres_url = Some(postgres.url());
                super::$scenario(OutboxFixture { postgres_url, ..OutboxFixture::open("").await }).await;
            }
        }
    )+};
}
pub(crate) use test_on_both_databases;

pub async fn get_status(proxy: &Proxy) -> Value {
    proxy.admin("/status").send().await.json()
}

/// Spends every token on reads.
pub async fn exhaust_quota(proxy: &Proxy) {
    for _ in 0..8 {
        assert_eq!(proxy.get("/channels").header("x-proxy-priority", "live").send().await.status, 200);
    }
    assert_eq!(get_status(proxy).await["accounts"][0]["tokens_free"], 0);
}

/// Sends the requests at once, and asserts that none has a response before its client's timeout.
pub async fn send_until_timeout(requests: impl IntoIterator<Item = TestRequest>) {
    let send = async |request: TestRequest| tokio::time::timeout(CLIENT_TIMEOUT, request.send()).await.ok();
    let responses: Vec<_> = join_all(requests.into_iter().map(send)).await.into_iter().flatten().collect();
    assert!(responses.is_empty(), "expected timeouts, got {responses:?}");
}

/// The number of stored requests in `state`, from `/status`.
pub async fn get_stored_count(proxy: &Proxy, state: &str) -> u64 {
    let status = get_status(proxy).await;
    let templates = status["outbox"]["templates"].as_array().into_iter().flatten();
    templates.map(|template| template["requests"][state].as_u64().unwrap()).sum()
}

pub async fn wait_for_stored_count(proxy: &Proxy, state: &str, count: u64) {
    wait_until(&format!("{count} stored requests are {state}"), async || {
        sleep_ms(40).await;
        get_stored_count(proxy, state).await == count
    })
    .await;
}

/// Waits for the first log line that contains `text`.
pub async fn wait_for_log(proxy: &Proxy, text: &str) -> Value {
    serde_json::from_str(&proxy.process.wait_for_line(text).await).unwrap()
}

/// Sends SIGTERM, and waits for a successful exit.
#[cfg(unix)]
pub async fn stop_proxy(proxy: &mut Proxy) {
    proxy.process.send_signal("TERM");
    assert!(proxy.process.wait_for_exit().await.success());
}

/// The attempts to send a message or a batch, without reads.
pub async fn count_message_attempts(fixture: &OutboxFixture) -> usize {
    fixture.sandbox.report().await.log.iter().filter(|attempt| attempt.method == "POST").count()
}

/// Asserts that the response is Waspy's acceptance, and not a receipt.
#[track_caller]
pub fn assert_waspy_response(response: &TestResponse) {
    assert_eq!((response.status, response.outcome(), response.header("location")), (202, None, None), "{response:?}");
}
