//! The rate at which each account sends its backlog, so that every process gives the same completion times.

use super::client::Store;
use super::database::{Columns, Statement, StoreError};
use super::sql::sql;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoredRate {
    /// Zero while no attempt succeeds.
    pub requests_per_hour: i64,
    /// Otherwise it is what other traffic leaves of the quota.
    pub is_measured: bool,
}

impl StoredRate {
    /// Also returns its account.
    pub(super) fn read(row: &mut Columns) -> Result<(String, Self), StoreError> {
        Ok((row.text()?, Self { requests_per_hour: row.int()?, is_measured: row.boolean()? }))
    }
}

impl Store {
    pub(super) fn build_rates_query(&self) -> Statement {
        sql!("SELECT account, requests_per_hour, measured FROM waspy_outbox_rates WHERE upstream = $1", self.upstream())
    }

    /// Writes or deletes the account's rate in the background.
    pub fn set_rate(&self, account: &str, rate: Option<StoredRate>) {
        self.write_in_background(match rate {
            Some(StoredRate { requests_per_hour, is_measured }) => sql!(
                "INSERT INTO waspy_outbox_rates VALUES ($1, $2, $3, $4)
                 ON CONFLICT (upstream, account) DO UPDATE SET requests_per_hour = $3, measured = $4",
                self.upstream(),
                account,
                requests_per_hour,
                is_measured,
            ),
            None => {
                sql!("DELETE FROM waspy_outbox_rates WHERE upstream = $1 AND account = $2", self.upstream(), account)
            }
        });
    }
}
