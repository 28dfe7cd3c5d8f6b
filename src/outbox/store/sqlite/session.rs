//! One synchronous SQLite connection: its settings, its migrations and its transactions.

use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use rusqlite::types::{FromSql, ValueRef};
use rusqlite::{Connection, ErrorCode, MAIN_DB, OpenFlags, Transaction, TransactionBehavior, ffi};

use crate::outbox::files::{FileId, create_private_file, get_file_id};
use crate::outbox::store::database::{Statement, StatementOutput, StoreError, Value};
use crate::outbox::store::migrations::{MIGRATIONS, Migration};

/// Short enough not to miss the gaps between another process's commits.
const BUSY_RETRY_INTERVAL: Duration = Duration::from_millis(1);
const MAX_BUSY_RETRY_COUNT: i32 = 10_000;
/// More than the number of distinct statements that the store runs.
const STATEMENT_CACHE_CAPACITY: usize = 128;

/// `FULL` syncs each commit, and `fullfsync` extends that to the drive's cache on macOS. Deleted rows are overwritten.
/// Most commits change the same index pages, which a checkpoint after 16 MB of log copies only once.
const WRITER_SETTINGS: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
    PRAGMA secure_delete = ON; PRAGMA cache_size = -4000; PRAGMA temp_store = MEMORY;
    PRAGMA wal_autocheckpoint = 4000; PRAGMA journal_size_limit = 33554432";
const READER_SETTINGS: &str = "PRAGMA query_only = ON; PRAGMA cache_size = -500; PRAGMA temp_store = MEMORY";
/// It takes the write lock, and has an effect only before the first page is written.
const NEW_FILE_SETTINGS: &str = "PRAGMA auto_vacuum = INCREMENTAL";

const READ_ONLY_REMEDIATION: &str = "; the proxy must be able to write the file and its directory";

/// A connection to a migrated database. Every method blocks the calling thread.
pub struct SqliteSession {
    connection: Connection,
    path: PathBuf,
    is_writer: bool,
    /// The database file and its `-wal` and `-shm` files, each with the identity that it had when it was opened.
    open_files: Vec<(PathBuf, FileId)>,
}

impl SqliteSession {
    /// Creates a private in-memory database with all migrations applied.
    pub fn open_in_memory() -> Result<Self, StoreError> {
        let session = Self::connect(Path::new(":memory:"), Path::new(":memory:"))?;
        session.apply_migrations(MIGRATIONS).map(|()| session)
    }

    /// Opens or creates the file for writing. It takes the write lock only if one of `migrations` is pending.
    pub fn open(path: &Path, migrations: &[Migration]) -> Result<Self, StoreError> {
        // Closing any descriptor of a file releases the process's locks on it, so only SQLite opens an existing one.
        if !path.exists() {
            create_private_file(path, &[]).map_err(|error| {
                let path = path.display();
                StoreError::Failed(format!(
                    "could not create {path}: {error}; set outbox.store to a file that can be written"
                ))
            })?;
        }
        let session = Self::connect(path, path)?;
        if session.is_write_protected() {
            return Err(StoreError::Failed(format!("{} is read-only{READ_ONLY_REMEDIATION}", path.display())));
        }
        // Before the settings, some of which write to the file.
        if session.read_supported_version(migrations)? == 0 {
            session.apply_settings(NEW_FILE_SETTINGS)?;
        }
        session.apply_settings(WRITER_SETTINGS)?;
        session.apply_migrations(migrations)?;
        Ok(session.record_open_files())
    }

    /// Opens an existing file for reads only.
    pub(super) fn open_reader(path: &Path) -> Result<Self, StoreError> {
        let mut session = Self::connect(path, path)?;
        // A reader creates the `-wal` file, which needs write access. Without that file no process has the database
        // open and it is complete, so it can be read as immutable.
        if !session.get_sidecar_path("-wal").exists() && session.is_write_protected() {
            let encoded_path = percent_encode(path.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC);
            session = Self::connect(path, Path::new(&format!("file:{encoded_path}?immutable=1")))?;
        }
        session.is_writer = false;
        session.apply_settings(READER_SETTINGS)?;
        Ok(session.record_open_files())
    }

    /// Runs the statements in order, and commits all of them or none.
    pub fn run_transaction(&self, statements: &[Statement]) -> Result<Vec<StatementOutput>, StoreError> {
        self.verify_open_files()?;
        let transaction = self.begin_transaction().map_err(|error| self.convert_error(&error))?;
        // A newer release may have migrated the file since it was opened.
        if self.is_writer {
            self.read_supported_version(MIGRATIONS)?;
        }
        let outputs = statements.iter().map(|statement| self.run_statement(statement));
        let outputs = outputs.collect::<Result<_, _>>().map_err(|error| self.convert_error(&error))?;
        transaction.commit().map(|()| outputs).map_err(|error| {
            match error.sqlite_error().map(|error| error.extended_code.get()) {
                // The commit record is written last, so a failed write has left none. A failed sync may have.
                Some(ffi::SQLITE_FULL | ffi::SQLITE_IOERR_WRITE) => self.convert_error(&error),
                _ => StoreError::Uncertain(describe_error(&self.path, &error)),
            }
        })
    }

    /// Returns free pages to the file system. If that fails, new rows still reuse them.
    pub(super) fn reclaim_space(&self) {
        for sql in ["PRAGMA incremental_vacuum", "PRAGMA wal_checkpoint(TRUNCATE)"] {
            _ = self.run_statement(&Statement { sql, values: Vec::new() });
        }
    }

    /// Copies the write-ahead log into the database file, and closes the connection.
    pub(super) fn close(self) -> Result<(), StoreError> {
        // Closing does the same, but reports no error, and skips it while another process has the file open.
        if self.is_writer {
            self.checkpoint().map_err(|error| self.convert_error(&error))?;
        }
        self.connection.close().map_err(|(_, error)| StoreError::Failed(describe_error(&self.path, &error)))
    }

    /// `uri` is what SQLite opens, and `path` is what errors name.
    fn connect(path: &Path, uri: &Path) -> Result<Self, StoreError> {
        let convert_error = |error| StoreError::Failed(describe_error(path, &error));
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX | OpenFlags::SQLITE_OPEN_URI;
        let mut connection = Connection::open_with_flags(uri, flags).map_err(convert_error)?;
        connection.busy_handler(Some(wait_before_retry)).map_err(convert_error)?;
        connection.set_prepared_statement_cache_capacity(STATEMENT_CACHE_CAPACITY);
        Ok(Self { connection, path: path.into(), is_writer: true, open_files: Vec::new() })
    }

    /// Whether the file or its directory is read-only. SQLite detects the second only when it first reads.
    fn is_write_protected(&self) -> bool {
        let read_header = || self.connection.execute_batch("PRAGMA schema_version");
        self.connection.is_readonly(MAIN_DB).unwrap_or(false) || read_header().is_err_and(|error| is_read_only(&error))
    }

    fn record_open_files(self) -> Self {
        let files = ["", "-wal", "-shm"].map(|suffix| self.get_sidecar_path(suffix));
        let open_files = files.into_iter().filter_map(|file| get_file_id(&file).map(|id| (file, id))).collect();
        Self { open_files, ..self }
    }

    fn apply_settings(&self, settings: &str) -> Result<(), StoreError> {
        // When two processes switch a new file to WAL mode at once, SQLite fails one without calling its busy handler.
        let mut retry_count = 0;
        while let Err(error) = self.connection.execute_batch(settings) {
            retry_count += 100;
            if !is_busy(&error) || !wait_before_retry(retry_count) {
                return Err(self.convert_error(&error));
            }
        }
        Ok(())
    }

    fn apply_migrations(&self, migrations: &[Migration]) -> Result<(), StoreError> {
        let convert_error = |error| self.convert_error(&error);
        while self.read_supported_version(migrations)? < migrations.len() {
            let transaction = match self.begin_transaction() {
                // The lock's holder may be running the same migration, for however long that takes.
                Err(error) if is_busy(&error) => {
                    tracing::warn!(path = %self.path.display(), "waiting for the write lock to migrate the outbox");
                    continue;
                }
                result => result.map_err(convert_error)?,
            };
            for migration in &migrations[self.read_supported_version(migrations)?..] {
                transaction.execute_batch(migration.sqlite).map_err(convert_error)?;
            }
            let write_version = "REPLACE INTO waspy_outbox_meta VALUES ('version', ?1)";
            transaction.execute(write_version, [migrations.len().to_string()]).map_err(convert_error)?;
            transaction.commit().map_err(convert_error)?;
        }
        Ok(())
    }

    /// Reads the schema version, and rejects one that `migrations` do not include.
    pub(super) fn read_supported_version(&self, migrations: &[Migration]) -> Result<usize, StoreError> {
        // A query, because `table_exists` does not see a table that another process has just created.
        let has_table = "SELECT EXISTS (SELECT 1 FROM sqlite_schema WHERE name = 'waspy_outbox_meta')";
        let select_version = "SELECT value FROM waspy_outbox_meta WHERE name = 'version'";
        let version = self
            .query_value(has_table)
            .and_then(|has_table| if has_table { self.query_value(select_version) } else { Ok("0".into()) });
        let version: String = version.map_err(|error| self.convert_error(&error))?;
        let supported_version = version.parse().ok().filter(|&version| version <= migrations.len());
        supported_version.ok_or_else(|| StoreError::newer_schema(&version))
    }

    /// SQLite would keep writing to an unlinked file, and those commits would be lost at the next start.
    fn verify_open_files(&self) -> Result<(), StoreError> {
        let Some((path, _)) = self.open_files.iter().find(|(path, id)| get_file_id(path) != Some(*id)) else {
            return Ok(());
        };
        // The commits in a deleted log are still readable through this connection's descriptor.
        if !self.get_sidecar_path("-wal").exists() {
            _ = self.checkpoint();
        }
        Err(StoreError::Failed(format!("{} was removed or replaced; restart the proxy", path.display())))
    }

    fn get_sidecar_path(&self, suffix: &str) -> PathBuf {
        // SQLite names these files after the target of a symbolic link.
        let mut path = self.connection.path().map_or(&*self.path, Path::new).as_os_str().to_owned();
        path.push(suffix);
        path.into()
    }

    fn query_value<T: FromSql>(&self, sql: &str) -> rusqlite::Result<T> {
        self.connection.prepare_cached(sql)?.query_row([], |row| row.get(0))
    }

    fn checkpoint(&self) -> rusqlite::Result<()> {
        self.connection.execute_batch("PRAGMA wal_checkpoint(PASSIVE)")
    }

    fn begin_transaction(&self) -> rusqlite::Result<Transaction<'_>> {
        let behavior = if self.is_writer { TransactionBehavior::Immediate } else { TransactionBehavior::Deferred };
        Transaction::new_unchecked(&self.connection, behavior)
    }

    fn run_statement(&self, statement: &Statement) -> rusqlite::Result<StatementOutput> {
        // SQLite would number `$2` by the position of its first use.
        let mut prepared = self.connection.prepare_cached(&statement.sql.replace('$', "?"))?;
        for (index, value) in statement.values.iter().enumerate() {
            match value {
                Value::Int(number) => prepared.raw_bind_parameter(index + 1, number),
                Value::Text(text) => prepared.raw_bind_parameter(index + 1, text),
                Value::Blob(bytes) => prepared.raw_bind_parameter(index + 1, &bytes[..]),
            }?;
        }
        let column_count = prepared.column_count();
        let rows = prepared
            .raw_query()
            .mapped(|row| (0..column_count).map(|index| row.get_ref(index).map(convert_value)).collect())
            .collect::<rusqlite::Result<_>>()?;
        Ok(StatementOutput { rows, changed: self.connection.changes() })
    }

    fn convert_error(&self, error: &rusqlite::Error) -> StoreError {
        StoreError::Failed(describe_error(&self.path, error))
    }
}

/// The busy handler. Returns whether to retry.
fn wait_before_retry(retry_count: i32) -> bool {
    std::thread::sleep(BUSY_RETRY_INTERVAL);
    retry_count < MAX_BUSY_RETRY_COUNT
}

fn is_busy(error: &rusqlite::Error) -> bool {
    error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy)
}

fn is_read_only(error: &rusqlite::Error) -> bool {
    matches!(error.sqlite_error_code(), Some(ErrorCode::ReadOnly | ErrorCode::CannotOpen))
}

fn describe_error(path: &Path, error: &rusqlite::Error) -> String {
    let remediation = match error.sqlite_error_code() {
        Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure) => {
            "; check that its disk works and has free space, and the limit on file size (ulimit -f)"
        }
        _ if is_read_only(error) => READ_ONLY_REMEDIATION,
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => {
            "; the file is corrupt, so restore it, or move it away to start with an empty outbox"
        }
        _ => "",
    };
    format!("could not use {}: {error}{remediation}", path.display())
}

fn convert_value(value: ValueRef) -> Value {
    match value {
        ValueRef::Integer(number) => Value::Int(number),
        ValueRef::Text(text) => Value::Text(String::from_utf8_lossy(text).into_owned()),
        ValueRef::Blob(bytes) => Value::Blob(Bytes::copy_from_slice(bytes)),
        ValueRef::Null | ValueRef::Real(_) => Value::Int(0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn file_is_complete_after_close_while_another_connection_is_open() {
        let directory = tempfile::tempdir().unwrap();
        let [path, copy_path] = ["outbox.db", "copy.db"].map(|name| directory.path().join(name));
        let (writer, _reader) =
            (SqliteSession::open(&path, MIGRATIONS).unwrap(), SqliteSession::open_reader(&path).unwrap());
        writer.close().unwrap();
        std::fs::copy(&path, &copy_path).unwrap();
        let copy = SqliteSession::open_reader(&copy_path).unwrap();
        assert_eq!(copy.read_supported_version(MIGRATIONS), Ok(MIGRATIONS.len()));
    }

    #[test]
    fn migration_waits_for_write_lock_beyond_busy_timeout() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("outbox.db");
        let session = SqliteSession::open(&path, &MIGRATIONS[..1]).unwrap();
        session.connection.busy_timeout(Duration::from_millis(1)).unwrap();
        let lock_holder = Connection::open(&path).unwrap();
        lock_holder.execute_batch("BEGIN IMMEDIATE").unwrap();
        std::thread::spawn(move || {
            std::thread::sleep(Duration::from_millis(200));
            drop(lock_holder);
        });
        assert_eq!(session.apply_migrations(MIGRATIONS), Ok(()));
        assert_eq!(session.read_supported_version(MIGRATIONS), Ok(MIGRATIONS.len()));
    }

    #[test]
    fn migration_fails_at_once_on_error_other_than_busy() {
        let directory = tempfile::tempdir().unwrap();
        let session = SqliteSession::open(&directory.path().join("outbox.db"), &MIGRATIONS[..1]).unwrap();
        session.apply_settings(READER_SETTINGS).unwrap();
        let error = session.apply_migrations(MIGRATIONS).unwrap_err().to_string();
        assert!(error.ends_with(READ_ONLY_REMEDIATION), "{error}");
    }
}
