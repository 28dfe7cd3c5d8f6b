//! The migration runners, with migrations that the tests add.

use std::path::Path;
use std::sync::Barrier;

use waspy_proxy::outbox::store::{MIGRATIONS, Migration, SCHEMA_VERSION, SqliteSession, Statement, StoreError, Value};

/// Opens the file as a later release would, whose one new migration is `sql`.
fn open_with_migration(path: &Path, sql: &'static str) -> Result<SqliteSession, StoreError> {
    let released = MIGRATIONS.iter().map(|migration| Migration { ..*migration });
    SqliteSession::open(path, &released.chain([Migration { sqlite: sql, postgres: "" }]).collect::<Vec<_>>())
}

fn query_text(path: &Path, sql: &str) -> String {
    rusqlite::Connection::open(path).unwrap().query_row(sql, [], |row| row.get(0)).unwrap()
}

const SELECT_VERSION: &str = "SELECT value FROM waspy_outbox_meta WHERE name = 'version'";

#[test]
fn in_memory_session_is_migrated_and_rolls_back_a_failed_transaction() {
    let session = SqliteSession::open_in_memory().unwrap();
    let statements = ["UPDATE waspy_outbox_meta SET value = 'changed'", "SELECT missing_column", SELECT_VERSION]
        .map(|sql| Statement { sql, values: Vec::new() });
    assert!(session.run_transaction(&statements[..2]).is_err());
    assert_eq!(session.run_transaction(&statements[2..]).unwrap()[0].rows, [[Value::Text(SCHEMA_VERSION.to_string())]]);
}

#[test]
fn concurrent_sqlite_sessions_apply_each_migration_once() {
    let directory = tempfile::tempdir().unwrap();
    let (path, barrier) = (directory.path().join("outbox.db"), Barrier::new(8));
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                barrier.wait();
                open_with_migration(&path, "CREATE TABLE added AS SELECT 'row' AS value").unwrap();
            });
        }
    });
    assert_eq!(query_text(&path, "SELECT group_concat(value) FROM added"), "row");
    assert_eq!(query_text(&path, SELECT_VERSION), (SCHEMA_VERSION + 1).to_string());
}

#[test]
fn failed_sqlite_migration_changes_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("outbox.db");
    SqliteSession::open(&path, MIGRATIONS).unwrap();
    assert!(open_with_migration(&path, "CREATE TABLE added (value); SELECT missing_column").is_err());
    assert_eq!(query_text(&path, "SELECT count(*) || '' FROM sqlite_schema WHERE name = 'added'"), "0");
    assert_eq!(query_text(&path, SELECT_VERSION), SCHEMA_VERSION.to_string());
}

#[test]
fn open_sqlite_session_stops_writing_after_a_newer_release_migrates() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("outbox.db");
    let session = SqliteSession::open(&path, MIGRATIONS).unwrap();
    open_with_migration(&path, "CREATE TABLE added (value)").unwrap();
    assert!(matches!(session.run_transaction(&[]), Err(StoreError::Unusable(_))));
}

/// A backup is made with the system's SQLite, which is older than the bundled one and parses every trigger.
#[test]
#[ignore = "needs python3"]
fn system_sqlite_reads_the_schema() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("outbox.db");
    SqliteSession::open(&path, MIGRATIONS).unwrap();
    let script =
        "import sqlite3, sys; print(*sqlite3.connect(sys.argv[1]).execute('PRAGMA integrity_check').fetchone())";
    let output = std::process::Command::new("python3").args(["-c", script]).arg(&path).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout).trim(), "ok", "{output:?}");
}

#[cfg(target_os = "linux")]
mod postgres {
    use std::time::Duration;

    use tokio::task::LocalSet;
    use waspy_proxy::postgres::{PostgresConnection, PostgresError, Schema};

    use super::super::postgres::build_server;
    use crate::support::*;

    const INITIAL: &str = "CREATE TABLE waspy_test_first (value text)";

    async fn connect(url: String, schema: &'static Schema) -> Result<(), PostgresError> {
        PostgresConnection::new(build_server(&url), schema, Duration::from_secs(1)).connect().await
    }

    #[tokio::test]
    #[ignore = "needs postgresql"]
    async fn concurrent_connections_apply_a_migration_once_that_outlasts_every_timeout() {
        static SCHEMA: Schema = Schema {
            part: "test",
            migrations: &[INITIAL, "SELECT pg_sleep(7); CREATE TABLE waspy_test_second AS SELECT 'row' AS value"],
        };
        let mut postgres = Postgres::down();
        postgres.run("statement_timeout = 3s").await;
        for result in join_all((0..4).map(|_| connect(postgres.url(), &SCHEMA))).await {
            result.unwrap();
        }
        assert_eq!(postgres.run_sql("SELECT value FROM waspy_test_second").await, ["row"]);
        assert_eq!(postgres.run_sql("SELECT version FROM waspy_proxy_schema").await, ["2"]);
        assert_eq!(postgres.run_sql("SELECT count(*) FROM pg_tables WHERE rowsecurity").await, ["3"]);
    }

    #[tokio::test]
    #[ignore = "needs postgresql"]
    async fn only_pending_migrations_run_and_a_failed_one_changes_nothing() {
        const SECOND: &str = "CREATE TABLE waspy_test_second (value text) -- with a trailing comment";
        static VERSION_1: Schema = Schema { part: "test", migrations: &[INITIAL] };
        static VERSION_2: Schema = Schema { part: "test", migrations: &[INITIAL, SECOND] };
        static FAILING: Schema = Schema { part: "test", migrations: &[INITIAL, SECOND, "SELECT 1 / 0"] };
        let (postgres, local_set) = (Postgres::start().await, LocalSet::new());
        let select_state = "SELECT version || ' ' || (SELECT count(*) FROM pg_tables WHERE rowsecurity)
                            FROM waspy_proxy_schema";
        local_set.run_until(connect(postgres.url(), &VERSION_1)).await.unwrap();
        local_set.run_until(connect(postgres.url(), &FAILING)).await.unwrap_err();
        assert_eq!(postgres.run_sql(select_state).await, ["1 2"]);
        local_set.run_until(connect(postgres.url(), &VERSION_2)).await.unwrap();
        assert_eq!(postgres.run_sql(select_state).await, ["2 3"]);
        let result = local_set.run_until(connect(postgres.url(), &VERSION_1)).await;
        assert!(matches!(result, Err(PostgresError::NewerSchema { found: 2, .. })), "{result:?}");
    }
}
