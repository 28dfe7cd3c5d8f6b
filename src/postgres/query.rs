//! A statement with its parameters. Their types are sent with it, so that it need not be prepared.

use std::pin::pin;

use foldhash::HashMap;
use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Error, Row, Statement};

/// Preparing takes a round trip, and saves the planning of each further use.
const MIN_USE_COUNT_TO_PREPARE: usize = 5;

/// One SQL statement. Values are always sent as parameters, never inside the text.
pub struct Query<'a> {
    sql: &'a str,
    parameters: Vec<(Box<dyn ToSql + Sync + 'a>, Type)>,
}

/// What one statement returned.
pub struct Rows {
    pub rows: Vec<Row>,
    /// How many rows it inserted, updated or deleted.
    pub changed: u64,
}

impl<'a> Query<'a> {
    /// A statement whose `$1`, `$2` and so on are yet to be bound.
    pub fn new(sql: &'a str) -> Self {
        Self { sql, parameters: Vec::new() }
    }

    /// Binds the next parameter.
    pub fn bind<T: Parameter + 'a>(mut self, value: T) -> Self {
        self.parameters.push((Box::new(value), T::TYPE));
        self
    }

    pub(super) async fn send(&self, client: &Client, prepared: &PreparedStatements<'_>) -> Result<Rows, Error> {
        let values = self.parameters.iter().map(|(value, _)| &**value);
        let mut stream = pin!(match prepared.0.get(self.sql) {
            Some(statement) => client.query_raw(statement, values).await?,
            None => client.query_typed_raw(self.sql, values.zip(self.types())).await?,
        });
        let rows = stream.as_mut().try_collect().await?;
        Ok(Rows { rows, changed: stream.rows_affected().unwrap_or(0) })
    }

    fn types(&self) -> impl Iterator<Item = Type> {
        self.parameters.iter().map(|(_, sql_type)| sql_type.clone())
    }
}

/// Statements that the server has planned once for many uses, by their SQL. Dropping this removes them from the server,
/// which must happen before the transaction ends.
#[derive(Default)]
pub(super) struct PreparedStatements<'a>(HashMap<&'a str, Statement>);

impl<'a> PreparedStatements<'a> {
    /// Prepares the statements of `find_repeated`, in one round trip.
    pub async fn prepare_repeated(queries: &[Query<'a>], client: &Client) -> Result<Self, Error> {
        let prepare = async |query: &Query<'a>| {
            let types: Vec<_> = query.types().collect();
            client.prepare_typed(query.sql, &types).await.map(|statement| (query.sql, statement))
        };
        Ok(Self(try_join_all(find_repeated(queries).map(prepare)).await?.into_iter().collect()))
    }
}

/// One use of each statement that occurs in `queries` often enough to be prepared.
pub(super) fn find_repeated<'a, 'b>(queries: &'b [Query<'a>]) -> impl Iterator<Item = &'b Query<'a>> {
    let mut use_counts = HashMap::<&str, usize>::default();
    queries.iter().filter(move |query| {
        *use_counts.entry(query.sql).and_modify(|count| *count += 1).or_insert(1) == MIN_USE_COUNT_TO_PREPARE
    })
}

/// A Rust type that maps to one SQL type.
pub trait Parameter: ToSql + Sync {
    const TYPE: Type;
}

impl Parameter for i64 {
    const TYPE: Type = Type::INT8;
}

impl Parameter for &str {
    const TYPE: Type = Type::TEXT;
}

impl Parameter for String {
    const TYPE: Type = Type::TEXT;
}

impl Parameter for &[u8] {
    const TYPE: Type = Type::BYTEA;
}

impl Parameter for Vec<&str> {
    const TYPE: Type = Type::TEXT_ARRAY;
}
