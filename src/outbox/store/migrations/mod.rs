//! The numbered migrations that create and change the outbox's tables.
//!
//! To add one, write `sqlite/NNN_name.sql` and `postgres/NNN_name.sql`, and append it to [`MIGRATIONS`]. A released
//! migration never changes. The runner applies all pending ones in one transaction, writes the version, and enables
//! row-level security, so a migration does none of these. Table names start with `waspy_outbox_`.
//!
//! A process of the previous release may still commit a write after the migration, so a new column needs a default.

/// One schema change, in the SQL of each database.
pub struct Migration {
    pub sqlite: &'static str,
    pub postgres: &'static str,
}

macro_rules! migration {
    ($name:literal) => {
        Migration {
            sqlite: include_str!(concat!("sqlite/", $name, ".sql")),
            postgres: include_str!(concat!("postgres/", $name, ".sql")),
        }
    };
}

/// The migration at index `n` upgrades schema version `n` to `n + 1`. An empty database has version 0.
#[rustfmt::skip]
pub const MIGRATIONS: &[Migration] = &[
    migration!("001_initial"),
    migration!("002_recipient_order"),
    migration!("003_search"),
    migration!("004_callbacks"),
    migration!("005_send_windows"),
];

/// The schema version that this release uses. A store with a later one is rejected.
pub const SCHEMA_VERSION: usize = MIGRATIONS.len();
