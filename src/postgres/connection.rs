//! One connection, which opens on demand and runs one transaction at a time.

use std::pin::pin;
use std::time::Duration;

use futures_util::TryStreamExt;
use futures_util::stream::FuturesOrdered;
use tokio::sync::{Mutex, MutexGuard};
use tokio::task::spawn_local;
use tokio::time::timeout;
use tokio_postgres::Client;
use tokio_util::task::AbortOnDropHandle;

use super::namespace::resolve_namespace;
use super::query::{PreparedStatements, find_repeated};
use super::{PostgresEndpoint, PostgresError, Query, Rows, Schema, lock};
use crate::upstream::TIMEOUT_GRACE;

/// Covers name resolution, TLS, authentication and the version check, but not a migration.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// A connection that is replaced after any failure, since after a failover the same name resolves to another server.
pub struct PostgresConnection {
    server: PostgresEndpoint,
    schema: &'static Schema,
    reply_timeout: Duration,
    /// A transaction takes the session out, and returns it only after a successful commit.
    idle_session: Mutex<Option<Session>>,
}

struct Session {
    client: Client,
    /// The quoted name of the tables' schema, or `None` for the default search path.
    namespace: Option<String>,
    /// The `SET LOCAL` statements that start each transaction.
    settings_sql: String,
    /// Dropping it closes the socket. Otherwise the task would keep waiting for replies from a frozen server.
    _driver: AbortOnDropHandle<Result<(), tokio_postgres::Error>>,
}

/// An open transaction. Dropping it closes the connection, which rolls it back.
pub struct Transaction<'a> {
    session: Session,
    idle_session: MutexGuard<'a, Option<Session>>,
    reply_timeout: Duration,
}

impl PostgresConnection {
    /// `reply_timeout` limits each statement, in the client and on the server.
    pub fn new(server: PostgresEndpoint, schema: &'static Schema, reply_timeout: Duration) -> Self {
        Self { server, schema, reply_timeout, idle_session: Mutex::default() }
    }

    /// Connects and migrates the tables, unless it is connected. It must be called on a `LocalSet`, like `begin`.
    pub async fn connect(&self) -> Result<(), PostgresError> {
        let mut idle_session = self.lock_session().await?;
        if idle_session.is_none() {
            *idle_session = Some(self.open_session().await?);
        }
        Ok(())
    }

    /// Waits for the earlier transactions, and starts one.
    pub async fn begin(&self) -> Result<Transaction<'_>, PostgresError> {
        let mut idle_session = self.lock_session().await?;
        let begin_on = async |session: Session| {
            let begin = self.schema.begin(&session.client, &session.settings_sql);
            self.server.record_version_table(run_with_timeout(self.reply_timeout, begin).await?);
            Ok(session)
        };
        let reused = match idle_session.take() {
            Some(session) => Some(begin_on(session).await),
            None => None,
        };
        let session = match reused {
            // Managed services close idle connections, which is not a failure.
            None | Some(Err(PostgresError::Driver(_))) => begin_on(self.open_session().await?).await?,
            Some(result) => result?,
        };
        Ok(Transaction { session, idle_session, reply_timeout: self.reply_timeout })
    }

    /// Without the timeout, each call would wait for the timeouts of all earlier ones.
    async fn lock_session(&self) -> Result<MutexGuard<'_, Option<Session>>, PostgresError> {
        run_with_timeout(self.reply_timeout.max(CONNECT_TIMEOUT), async { Ok(self.idle_session.lock().await) }).await
    }

    async fn open_session(&self) -> Result<Session, PostgresError> {
        // The futures are large, and would otherwise be part of every future that may connect.
        let (session, version) = run_with_timeout(CONNECT_TIMEOUT, Box::pin(self.connect_and_read_version())).await?;
        if version == 0 && !self.server.may_create_tables() {
            return Err(PostgresError::MissingTables { part: self.schema.part });
        }
        if version < self.schema.migrations.len() {
            Box::pin(self.schema.migrate(&session.client, &session.settings_sql, session.namespace.as_deref())).await?;
        }
        Ok(session)
    }

    async fn connect_and_read_version(&self) -> Result<(Session, usize), PostgresError> {
        let (client, driver) = self.server.driver.connect(self.server.tls.clone()).await?;
        let _driver = AbortOnDropHandle::new(spawn_local(driver));
        lock::terminate_idle_holders(&client).await;
        let namespace = resolve_namespace(&client, self.server.namespace.as_deref()).await?;
        let settings_sql = build_settings_sql(self.reply_timeout, namespace.as_deref());
        let version = self.schema.read_version(&client, &settings_sql).await?;
        self.schema.secure_existing_tables(&client, &settings_sql).await;
        Ok((Session { client, namespace, settings_sql, _driver }, version.unwrap_or(0)))
    }
}

impl Transaction<'_> {
    /// Runs the statements in order, pipelined, and maps each result with `convert`.
    ///
    /// The rows are not returned, because a row keeps its prepared statement alive. Behind PgBouncer, a statement that
    /// is closed after the commit stays on the server connection, where its name collides with another process's.
    pub async fn run<T>(
        &self,
        queries: Vec<Query<'_>>,
        convert: impl Fn(&Rows) -> Result<T, PostgresError>,
    ) -> Result<Vec<T>, PostgresError> {
        let prepare = async { Ok(PreparedStatements::prepare_repeated(&queries, &self.session.client).await?) };
        let prepared = run_with_timeout(self.reply_timeout, prepare).await?;
        self.send_queries(&queries, &prepared).await?.iter().map(convert).collect()
    }

    /// `run` and then `commit`, in one round trip unless a statement is repeated often enough to be prepared.
    pub async fn run_and_commit<T>(
        self,
        queries: Vec<Query<'_>>,
        convert: impl Fn(&Rows) -> Result<T, PostgresError>,
    ) -> Result<Vec<T>, PostgresError> {
        if find_repeated(&queries).next().is_none() {
            return self.commit_after(queries).await?.iter().map(convert).collect();
        }
        let outputs = self.run(queries, convert).await?;
        self.commit().await.map(|()| outputs)
    }

    async fn send_queries(
        &self,
        queries: &[Query<'_>],
        prepared: &PreparedStatements<'_>,
    ) -> Result<Vec<Rows>, PostgresError> {
        // The driver sends statements in the order in which their futures are first polled, which is this one.
        let mut pending: FuturesOrdered<_> =
            queries.iter().map(|query| query.send(&self.session.client, prepared)).collect();
        let mut replies = Vec::with_capacity(queries.len());
        while let Some(reply) = run_with_timeout(self.reply_timeout, async { Ok(pending.try_next().await?) }).await? {
            replies.push(reply);
        }
        Ok(replies)
    }

    /// Commits durably.
    pub async fn commit(self) -> Result<(), PostgresError> {
        self.commit_after(Vec::new()).await.map(drop)
    }

    /// Sends the statements together with the commit, so the server does not wait for this process while it holds
    /// their locks. After any failure, the commit's outcome is unknown.
    pub async fn commit_after(mut self, mut queries: Vec<Query<'_>>) -> Result<Vec<Rows>, PostgresError> {
        queries.push(Query::new("COMMIT"));
        let replies = self.send_queries(&queries, &PreparedStatements::default()).await;
        let mut replies = replies.map_err(|cause| PostgresError::UnconfirmedCommit(cause.into()))?;
        replies.pop();
        *self.idle_session = Some(self.session);
        Ok(replies)
    }
}

/// A database that is shared with an app may have other defaults. With `row_security = off`, a role that row-level
/// security applies to gets an error instead of empty tables.
fn build_settings_sql(statement_timeout: Duration, namespace: Option<&str>) -> String {
    let search_path = namespace.map(|identifier| format!("SET LOCAL search_path = {identifier};")).unwrap_or_default();
    format!(
        "SET LOCAL synchronous_commit = on; SET LOCAL row_security = off; SET LOCAL statement_timeout = {};
         SET LOCAL idle_in_transaction_session_timeout = {}; {search_path}",
        statement_timeout.as_millis(),
        lock::IDLE_TRANSACTION_TIMEOUT.as_millis(),
    )
}

async fn run_with_timeout<T>(
    duration: Duration,
    future: impl Future<Output = Result<T, PostgresError>>,
) -> Result<T, PostgresError> {
    let mut future = pin!(future);
    match timeout(duration, &mut future).await {
        Ok(result) => result,
        Err(_) => timeout(TIMEOUT_GRACE, future).await.unwrap_or(Err(PostgresError::Timeout(duration))),
    }
}
