//! An in-memory SQLite database on the virtual clock, with seeded delays, failures and lost commit replies.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;
use std::time::Duration;

use tokio::time::sleep;
use waspy_proxy::outbox::EncryptedStore;
use waspy_proxy::outbox::store::{
    Database, SqliteSession, Statement, StatementOutput, Store, StoreError, TransactionFuture, Value,
};

use crate::MILLISECOND;
use crate::simulation::Timeline;

pub struct DatabaseModel {
    timeline: Rc<Timeline>,
    /// Created by the first transaction.
    session: OnceCell<SqliteSession>,
    /// The time in the table `waspy_outbox_clock`.
    written_time: Cell<i64>,
    connection_count: Cell<i64>,
    /// The longest delay before a transaction, and after it.
    pub max_delay: Cell<Duration>,
    /// The share of transactions that fail.
    pub failure_rate: Cell<f64>,
    /// Every write fails, as on a full disk.
    pub is_read_only: Cell<bool>,
    /// An additional delay before each write.
    pub write_delay: Cell<Duration>,
    /// The share of commits whose reply is lost.
    pub lost_reply_rate: Cell<f64>,
    pub has_failed: Cell<bool>,
    /// Every statement except those of the periodic poll and the lease.
    pub statement_count: Cell<usize>,
}

impl DatabaseModel {
    pub fn new(timeline: Rc<Timeline>) -> Self {
        Self {
            timeline,
            session: OnceCell::new(),
            written_time: Cell::new(0),
            connection_count: Cell::new(0),
            max_delay: Cell::new(3 * MILLISECOND),
            failure_rate: Cell::new(0.0),
            is_read_only: Cell::new(false),
            write_delay: Cell::new(Duration::ZERO),
            lost_reply_rate: Cell::new(0.0),
            has_failed: Cell::new(false),
            statement_count: Cell::new(0),
        }
    }

    pub fn exists(&self) -> bool {
        self.session.get().is_some()
    }

    pub fn connect(self: &Rc<Self>) -> EncryptedStore {
        self.connection_count.update(|count| count + 1);
        EncryptedStore::new(Store::new(self.clone(), "model".into(), self.connection_count.get() * 2), &[7; 32])
    }

    async fn run_transaction(
        &self,
        statements: Vec<Statement>,
        is_write: bool,
    ) -> Result<Vec<StatementOutput>, StoreError> {
        let uses_lease = statements.iter().any(|statement| statement.sql.contains("waspy_outbox_clock"));
        self.statement_count.update(|count| if uses_lease { count } else { count + statements.len() });
        self.wait_for_delay().await;
        if is_write && !self.write_delay.get().is_zero() {
            sleep(self.write_delay.get()).await;
        }
        let failure_rate = if is_write && self.is_read_only.get() { 1.0 } else { self.failure_rate.get() };
        let result = match self.draw_failure(failure_rate) {
            true => Err(StoreError::Failed("injected failure".into())),
            false => Ok(self.get_session(uses_lease).run_transaction(&statements).expect("a statement is invalid")),
        };
        self.wait_for_delay().await;
        if is_write && self.draw_failure(self.lost_reply_rate.get()) {
            return Err(StoreError::Uncertain("injected loss of a commit's reply".into()));
        }
        result
    }

    fn draw_failure(&self, rate: f64) -> bool {
        let is_failure = self.timeline.draw_bool(rate);
        self.has_failed.update(|has_failed| has_failed || is_failure);
        is_failure
    }

    async fn wait_for_delay(&self) {
        sleep(self.timeline.draw_duration(self.max_delay.get())).await;
        self.timeline.notify_event();
    }

    fn get_session(&self, needs_clock: bool) -> &SqliteSession {
        let session = self.session.get_or_init(|| {
            let session = SqliteSession::open_in_memory().unwrap();
            let replace_view = ["DROP VIEW waspy_outbox_clock", "CREATE TABLE waspy_outbox_clock AS SELECT 0 AS now"];
            session.run_transaction(&replace_view.map(|sql| Statement { sql, values: Vec::new() })).unwrap();
            session
        });
        let now = self.timeline.get_wall_time();
        if needs_clock && self.written_time.replace(now) != now {
            let update = Statement { sql: "UPDATE waspy_outbox_clock SET now = $1", values: vec![Value::Int(now)] };
            session.run_transaction(&[update]).unwrap();
        }
        session
    }
}

impl Database for DatabaseModel {
    fn read(&self, statements: Vec<Statement>) -> TransactionFuture<'_> {
        Box::pin(self.run_transaction(statements, false))
    }

    fn write(&self, statements: Vec<Statement>) -> TransactionFuture<'_> {
        Box::pin(self.run_transaction(statements, true))
    }
}
