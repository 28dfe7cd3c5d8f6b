//! The tables in PostgreSQL: those of an earlier release, their schema, their row-level security, and their loss.

use std::process::Output;

use serde_json::Value;

use super::fixture::{store_request, wait_for_final_state};
use super::search::{build_search, find_ids};
use crate::support::*;

const SELECT_SCHEMAS: &str = "SELECT DISTINCT schemaname FROM pg_tables WHERE tablename ~ '^waspy_'";
const SELECT_UNSECURED_TABLES: &str = "SELECT tablename FROM pg_tables WHERE tablename ~ '^waspy_' AND NOT rowsecurity";
const DROP_TABLES: &str = "DO $$ BEGIN
    EXECUTE (SELECT 'DROP TABLE ' || string_agg(tablename, ',') FROM pg_tables WHERE tablename ~ '^waspy_'); END $$";

struct PostgresFixture {
    sandbox: Sandbox,
    postgres: Postgres,
}

impl PostgresFixture {
    async fn start() -> Self {
        Self { sandbox: Sandbox::start("--window 6s").await, postgres: Postgres::start().await }
    }

    /// Restores the dump of version 1, and updates its upstream and its timestamps.
    async fn restore_version_1(&self) {
        self.postgres.run_sql(include_str!("../../fixtures/outbox-v1/postgres.sql")).await;
        let upstream = &self.sandbox.url;
        let sql = format!(
            "UPDATE waspy_outbox_flows SET upstream = '{upstream}';
             UPDATE waspy_outbox_pauses SET upstream = '{upstream}';
             UPDATE waspy_outbox_resends SET until = now + 3600000 FROM waspy_outbox_clock;
             UPDATE waspy_outbox_requests SET expires = now + 3600000, ended = now * sign(state) FROM waspy_outbox_clock"
        );
        self.postgres.run_sql(&sql).await;
    }

    fn build_proxy(&self, url: &str) -> ProxyBuilder {
        Proxy::builder(&self.sandbox.url, "").postgres(url)
    }

    /// Starts a proxy, and waits until it shares the quota and has sent one stored message.
    async fn start_proxy(&self, url: &str, recipient: usize) -> Proxy {
        let proxy = self.build_proxy(url).start().await;
        wait_until_sharing(&proxy).await;
        assert_eq!(wait_for_final_state(&proxy, &store_request(proxy.chat(recipient)).await).await, "sent");
        proxy
    }

    fn run_command(&self, url: &str, arguments: &[&str]) -> Output {
        let mut command = build_binary_command();
        command.env("WASPY_PROXY_UPSTREAM", &self.sandbox.url).env("WASPY_PROXY_OUTBOX_KEY", OUTBOX_KEY);
        command.env("WASPY_PROXY_OUTBOX_STORE", url).arg("outbox").args(arguments).output().unwrap()
    }

    /// One field of each row of `outbox list`.
    fn list_field(&self, url: &str, field: &str) -> Vec<String> {
        let output = self.run_command(url, &["list", "--json"]);
        assert!(output.status.success(), "{output:?}");
        let rows: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
        rows.iter().map(|row| row[field].as_str().unwrap_or("-").into()).collect()
    }
}

pub async fn wait_until_sharing(proxy: &Proxy) {
    let is_up = |line: &str| line.starts_with("waspy_proxy_redis_up") && line.ends_with(" 1");
    let is_coordinating = async || proxy.admin("/metrics").send().await.text().lines().any(is_up);
    wait_until("the quota is shared", is_coordinating).await;
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn version_1_tables_are_read_secured_and_sent() {
    let fixture = PostgresFixture::start().await;
    fixture.restore_version_1().await;
    fixture.postgres.run_sql("CREATE TABLE waspy_outbox_archive_of_the_app ()").await;
    let url = fixture.postgres.url();
    let list_field = |field| fixture.list_field(&url, field);
    assert_eq!(list_field("state"), ["sent", "rejected", "unknown", "cancelled", "queued", "queued", "queued"]);
    assert_eq!(list_field("clientRef"), ["sent-año", "rejected", "batch", "cancelled", "queued", "keyed", "paused"]);
    assert_eq!(list_field("errorCode")[1], "INVALID_PHONE");

    let (proxy, ids) = (fixture.build_proxy(&url).start().await, list_field("id"));
    assert_eq!(
        [wait_for_final_state(&proxy, &ids[4]).await, wait_for_final_state(&proxy, &ids[5]).await],
        ["sent", "sent"]
    );
    proxy.process.wait_for_line("are indexed, and can be searched").await;
    assert_eq!(find_ids(build_search(&proxy, "clientRef=rejected")).await, ids[1..2]);
    let mut keys: Vec<_> = fixture.sandbox.report().await.log.into_iter().map(|entry| entry.idempotency_key).collect();
    keys.sort();
    // The release that wrote the dump sends these two.
    assert_eq!(keys, ["a48e9209680c38736cc508a3914edadd", "order-5"].map(|key| Some(key.to_owned())));
    assert_eq!(list_field("state")[6], "queued");
    assert!(fixture.run_command(&url, &["resume", "--all"]).status.success());
    assert_eq!(wait_for_final_state(&proxy, &ids[6]).await, "sent");

    wait_until_sharing(&proxy).await;
    assert_eq!(fixture.postgres.run_sql(SELECT_UNSECURED_TABLES).await, ["waspy_outbox_archive_of_the_app"]);
}

#[tokio::test]
#[ignore = "needs postgresql and pgbouncer"]
async fn schema_parameter_selects_or_creates_the_schema_of_every_table() {
    let fixture = PostgresFixture::start().await;
    let pgbouncer = fixture.postgres.start_pgbouncer().await;
    let urls = [pgbouncer.url.clone(), format!("{}?schema=My%20%22schema%22", pgbouncer.url)];
    let _in_schema = fixture.start_proxy(&urls[1], 1).await;
    assert_eq!(fixture.postgres.run_sql(SELECT_SCHEMAS).await, ["My \"schema\""]);

    // Deployments in different schemas of one database are separate, whichever starts first.
    let _in_public = fixture.start_proxy(&urls[0], 2).await;
    fixture.postgres.run_sql("CREATE ROLE app LOGIN PASSWORD 'secret'; CREATE SCHEMA private AUTHORIZATION app").await;
    let app_url = format!("postgres://app:secret@{}/postgres?schema=private", fixture.postgres.port.address);
    let _in_existing_schema = fixture.start_proxy(&app_url, 3).await;
    let later_url = format!("{}?schema=later", pgbouncer.url);
    let _in_later_schema = fixture.start_proxy(&later_url, 4).await;
    for (url, expected) in [(&urls[1], "chat-1"), (&urls[0], "chat-2"), (&app_url, "chat-3"), (&later_url, "chat-4")] {
        assert_eq!(fixture.list_field(url, "clientRef"), [expected]);
    }
    assert_eq!(fixture.postgres.run_sql(SELECT_UNSECURED_TABLES).await, [""; 0]);
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn tables_from_a_release_that_ignored_the_schema_parameter_stay_in_use_until_moved() {
    let fixture = PostgresFixture::start().await;
    fixture.restore_version_1().await;
    let url = format!("{}?schema=private", fixture.postgres.url());
    let proxy = fixture.start_proxy(&url, 1).await;
    proxy.process.wait_for_line("SET SCHEMA").await;
    assert_eq!(wait_for_final_state(&proxy, &fixture.list_field(&url, "id")[4]).await, "sent");
    assert_eq!(fixture.postgres.run_sql(SELECT_SCHEMAS).await, ["public"]);
    drop(proxy);

    let manual = include_str!("../../../docs/replicas.md");
    fixture.postgres.run_sql(manual.split("```sql").nth(1).unwrap().split("```").next().unwrap()).await;
    let _moved = fixture.start_proxy(&url, 2).await;
    assert_eq!(fixture.list_field(&url, "id").len(), 9);
    assert_eq!(fixture.postgres.run_sql(SELECT_SCHEMAS).await, ["private"]);
}

#[tokio::test]
#[ignore = "needs postgresql and the previous release"]
async fn previous_release_shares_one_limit_under_a_url_with_a_schema() {
    let (postgres, sandbox) = (Postgres::start().await, Sandbox::start("--limit 1000").await);
    postgres.run_sql("CREATE ROLE app LOGIN PASSWORD 'secret'; GRANT CREATE ON SCHEMA public TO app").await;
    let url = format!("postgres://app:secret@{}/postgres?schema=private", postgres.port.address);
    let build_proxy = || Proxy::builder(&sandbox.url, "quota: { limit: 12, reserve: 0, window: 60s }").postgres(&url);
    let previous = build_proxy().program(&std::env::var("PREVIOUS_BINARY").unwrap()).start().await;
    wait_until_sharing(&previous).await;
    let current = build_proxy().start().await;
    wait_until_sharing(&current).await;
    for (index, proxy) in [&previous, &current].into_iter().cycle().take(12).enumerate() {
        assert_eq!(proxy.chat(index).send().await.status, 202);
    }
    for proxy in [&previous, &current] {
        proxy.chat(99).header("prefer", "wait=2").send().await.assert_envelope(429, Some("not-sent"));
    }
    assert_eq!(postgres.run_sql(SELECT_UNSECURED_TABLES).await, [""; 0]);
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn role_with_default_grants_cannot_read_or_write_rows() {
    let fixture = PostgresFixture::start().await;
    let postgres = &fixture.postgres;
    postgres
        .run_sql("CREATE ROLE anon LOGIN PASSWORD 'secret'; ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO anon")
        .await;
    let _proxy = fixture.start_proxy(&postgres.url(), 1).await;
    for table in postgres.run_sql("SELECT tablename FROM pg_tables WHERE tablename ~ '^waspy_'").await {
        assert_eq!(
            postgres.run_sql(&format!("SET ROLE anon; DELETE FROM {table} RETURNING 1")).await,
            [""; 0],
            "{table}"
        );
    }
    // A command under that role fails, instead of listing nothing.
    let output = fixture.run_command(&format!("postgres://anon:secret@{}/postgres", postgres.port.address), &["list"]);
    assert!(String::from_utf8_lossy(&output.stderr).contains("row-level security"), "{output:?}");
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn dropped_tables_are_reported_and_created_again_only_by_a_restart() {
    let fixture = PostgresFixture::start().await;
    let url = fixture.postgres.url();
    let proxy = fixture.start_proxy(&url, 1).await;
    fixture.postgres.run_sql(DROP_TABLES).await;
    assert!(proxy.process.wait_for_line("the outbox tables do not exist").await.contains("ERROR"));
    assert!(proxy.admin("/status").send().await.text().contains("the outbox tables do not exist"));
    assert_eq!(proxy.chat(2).header("prefer", "respond-async").send().await.outcome(), None);
    assert!(!fixture.run_command(&url, &["list"]).status.success());
    assert_eq!(fixture.postgres.run_sql(SELECT_SCHEMAS).await, [""; 0]);

    let _restarted = fixture.start_proxy(&url, 3).await;
    assert!(proxy.process.wait_for_line("tables in PostgreSQL were replaced").await.contains("ERROR"));
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn list_reads_a_read_only_or_write_locked_database() {
    let fixture = PostgresFixture::start().await;
    let url = fixture.postgres.url();
    drop(fixture.start_proxy(&url, 1).await);
    let (client, connection) = tokio_postgres::connect(&url, tokio_postgres::NoTls).await.unwrap();
    tokio::spawn(connection);
    client.batch_execute("BEGIN; LOCK waspy_outbox_meta, waspy_outbox_requests IN EXCLUSIVE MODE").await.unwrap();
    assert_eq!(fixture.list_field(&url, "clientRef"), ["chat-1"]);
    client.batch_execute("COMMIT").await.unwrap();
    fixture.postgres.set_read_only(true).await;
    assert_eq!(fixture.list_field(&url, "clientRef"), ["chat-1"]);
}
