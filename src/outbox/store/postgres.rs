//! The store in PostgreSQL. One connection writes and another reads, so that a read never waits for a commit.

use std::iter::once;
use std::sync::LazyLock;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_local;
use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::database::{Database, Statement, StatementOutput, StoreError, TransactionFuture, Value};
use super::migrations::{MIGRATIONS, SCHEMA_VERSION};
use crate::postgres::{PostgresConnection, PostgresEndpoint, PostgresError, Query, Rows, Schema, lock};

static MIGRATION_SQL: LazyLock<[&str; SCHEMA_VERSION]> =
    LazyLock::new(|| std::array::from_fn(|index| MIGRATIONS[index].postgres));
static SCHEMA: LazyLock<Schema> = LazyLock::new(|| Schema { part: "outbox", migrations: &*MIGRATION_SQL });

/// Added to a typical `outbox.after` of 10 s, it stays below a typical client timeout of 15 s.
const REPLY_TIMEOUT: Duration = Duration::from_secs(4);

/// The maximum number of reads in one transaction.
const MAX_READ_BATCH_SIZE: usize = 256;

/// Every statement has a dedicated index. A queue grows and drains faster than its statistics are updated, and the
/// planner would then often scan the whole table. So the values do not affect a plan, and a prepared statement needs
/// only one.
const USE_INDEXES: &str =
    "SELECT set_config(name, 'off', true), set_config('plan_cache_mode', 'force_generic_plan', true)
                           FROM unnest(ARRAY['enable_seqscan', 'enable_bitmapscan', 'enable_sort', 'enable_hashjoin',
                                             'enable_mergejoin', 'jit']) AS name";

/// A PostgreSQL database. It connects on first use, so it can be created while the server is down.
pub struct PostgresDatabase {
    writer: PostgresConnection,
    reads: mpsc::UnboundedSender<PendingRead>,
    /// Serializes the writes of all replicas.
    lock_sql: String,
}

struct PendingRead {
    statements: Vec<Statement>,
    reply: oneshot::Sender<Result<Vec<StatementOutput>, StoreError>>,
}

impl PostgresDatabase {
    /// The store on `server`. It must be created on a `LocalSet`.
    pub fn new(server: PostgresEndpoint) -> Self {
        let create_connection = || PostgresConnection::new(server.clone(), &SCHEMA, REPLY_TIMEOUT);
        let (reads, pending_reads) = mpsc::unbounded_channel();
        spawn_local(serve_reads(create_connection(), pending_reads));
        Self { writer: create_connection(), reads, lock_sql: lock::build_statement("'outbox'") }
    }
}

/// Runs all pending reads in one transaction, so that a burst does not need a round trip for each. They run in their
/// own task because cancelling a transaction closes its connection.
async fn serve_reads(reader: PostgresConnection, mut pending_reads: mpsc::UnboundedReceiver<PendingRead>) {
    let mut batch = Vec::new();
    while pending_reads.recv_many(&mut batch, MAX_READ_BATCH_SIZE).await > 0 {
        batch.retain(|read| !read.reply.is_closed());
        let mut outputs = run_read_batch(&reader, &batch).await.map(Vec::into_iter);
        for PendingRead { statements, reply } in batch.drain(..) {
            let result = outputs.as_mut().map(|outputs| outputs.take(statements.len()).collect());
            _ = reply.send(result.map_err(|error| error.clone()));
        }
    }
}

async fn run_read_batch(
    reader: &PostgresConnection,
    batch: &[PendingRead],
) -> Result<Vec<StatementOutput>, StoreError> {
    let statements = batch.iter().flat_map(|read| &read.statements);
    let queries = once(Query::new(USE_INDEXES)).chain(statements.map(build_query)).collect();
    let outputs = reader.begin().await?.run_and_commit(queries, convert_rows).await;
    // A read changes nothing, so an unconfirmed commit is an ordinary failure.
    Ok(outputs.map_err(|error| StoreError::Failed(error.to_string()))?.split_off(1))
}

impl Database for PostgresDatabase {
    fn read(&self, statements: Vec<Statement>) -> TransactionFuture<'_> {
        let (reply, outputs) = oneshot::channel();
        _ = self.reads.send(PendingRead { statements, reply });
        Box::pin(async { outputs.await.unwrap_or_else(|_| Err(StoreError::Failed("the outbox has stopped".into()))) })
    }

    fn write(&self, statements: Vec<Statement>) -> TransactionFuture<'_> {
        Box::pin(async move {
            let prelude = [Query::new(USE_INDEXES), Query::new(&self.lock_sql)];
            let transaction = self.writer.begin().await?;
            let prelude_length = prelude.len();
            let queries = prelude.into_iter().chain(statements.iter().map(build_query)).collect();
            let outputs = transaction.run(queries, convert_rows).await?.split_off(prelude_length);
            // The commit is sent only now, so a server that is frozen, full or unreachable has provably stored
            // nothing, and the requests can return to the queue.
            transaction.commit().await?;
            Ok(outputs)
        })
    }
}

fn build_query(statement: &Statement) -> Query<'_> {
    statement.values.iter().fold(Query::new(statement.sql), |query, value| match value {
        Value::Int(number) => query.bind(*number),
        // PostgreSQL rejects a NUL in text, and one caller's template name must not fail the whole batch.
        Value::Text(text) => query.bind(text.replace('\0', "\u{fffd}")),
        Value::Blob(bytes) => query.bind(&**bytes),
    })
}

fn convert_rows(reply: &Rows) -> Result<StatementOutput, PostgresError> {
    let rows = reply.rows.iter().map(|row| (0..row.len()).map(|column| convert_value(row, column)).collect());
    Ok(StatementOutput { changed: reply.changed, rows: rows.collect::<Result<_, _>>()? })
}

fn convert_value(row: &Row, column: usize) -> Result<Value, tokio_postgres::Error> {
    Ok(match *row.columns()[column].type_() {
        Type::BOOL => row.try_get::<_, bool>(column)?.into(),
        Type::VOID => Value::Int(0),
        Type::INT4 => Value::Int(row.try_get::<_, i32>(column)?.into()),
        Type::TEXT => Value::Text(row.try_get(column)?),
        Type::BYTEA => Value::Blob(Bytes::copy_from_slice(row.try_get(column)?)),
        _ => Value::Int(row.try_get(column)?),
    })
}

impl From<PostgresError> for StoreError {
    fn from(error: PostgresError) -> Self {
        match error {
            PostgresError::NewerSchema { found, .. } => Self::newer_schema(&found.to_string()),
            PostgresError::UnconfirmedCommit(_) => Self::Uncertain(error.to_string()),
            PostgresError::Timeout(_) | PostgresError::MissingTables { .. } | PostgresError::Driver(_) => {
                Self::Failed(error.to_string())
            }
        }
    }
}
