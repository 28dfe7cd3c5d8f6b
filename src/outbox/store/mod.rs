//! The outbox's tables, and every statement that is run on them. Each is written once, for both databases.
//!
//! `insert` adds requests, `duplicates` keeps the keys by which they are recognised, `sending` claims and finalises
//! them, `search` finds them, `maintenance` counts and purges them, and `commands` has what an operator does. Every write is idempotent,
//! because the reply to a commit can be lost. The store sees only what is already encrypted.

mod callbacks;
mod client;
mod commands;
mod commit;
mod database;
mod duplicates;
mod insert;
mod maintenance;
mod migrations;
mod postgres;
mod rates;
mod rows;
mod search;
mod send_windows;
mod sending;
mod sql;
mod sqlite;

pub(crate) use self::callbacks::{PendingCallback, ReceiverRow};
pub use self::client::Store;
pub use self::commands::{RowSelection, SequenceRange};
pub use self::database::{Database, Statement, StatementOutput, StoreError, TransactionFuture, Value};
pub use self::duplicates::{ArrivalQuery, ArrivalState, DuplicateKey, StoredKey};
pub use self::insert::{Inserted, NewRow};
pub(crate) use self::maintenance::Overview;
pub use self::migrations::{MIGRATIONS, Migration, SCHEMA_VERSION};
pub use self::postgres::PostgresDatabase;
pub(crate) use self::rates::StoredRate;
pub use self::rows::{AttemptProgress, KEY_LIFETIME, Millis, Partition, RequestFilter, RequestState, Row, StoredFlow};
pub(crate) use self::rows::{FlowCounts, FlowError, StateCounts};
pub(crate) use self::search::MigratedRowIndex;
pub(crate) use self::send_windows::ExpiryChange;
pub(crate) use self::sending::ReadyRow;
pub use self::sending::{FencingToken, LEASE, RowUpdate};
pub use self::sqlite::{SqliteDatabase, SqliteSession};
