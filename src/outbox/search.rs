//! Finds stored requests by a message's recipient, `clientRef` or Waspy's id, which the store has only as keyed hashes.

use serde_json::Value;

use super::cipher::StoreCipher;
use super::hashes::hash_search_term;
use super::open::EncryptedStore;
use super::store::{MigratedRowIndex, StoreError};
use crate::waspy::{MessageReport, parse_recipient, read_printable_error_code, to_text};

/// A value by which a message can be found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SearchTerm {
    /// See `parse_recipient`.
    Recipient(u64),
    ClientRef(String),
    WaspyId(String),
}

impl SearchTerm {
    fn iter_terms(report: &MessageReport) -> impl Iterator<Item = Self> + use<> {
        let read_text = |value: &Value| Some(to_text(value).into_owned()).filter(|text| !text.is_empty());
        let recipient = parse_recipient(&to_text(&report.to)).map(Self::Recipient);
        let (client_ref, waspy_id) = (read_text(&report.client_ref), read_text(&report.waspy_id));
        [recipient, client_ref.map(Self::ClientRef), waspy_id.map(Self::WaspyId)].into_iter().flatten()
    }

    /// The index has only hashes, so each request that it finds is verified with this.
    pub fn matches(&self, report: &MessageReport) -> bool {
        Self::iter_terms(report).any(|term| term == *self)
    }
}

/// The hashes under which the messages of `reports` are indexed.
pub(super) fn hash_terms(cipher: &StoreCipher, reports: &[MessageReport]) -> Vec<i64> {
    reports.iter().flat_map(SearchTerm::iter_terms).map(|term| hash_search_term(cipher, &term)).collect()
}

impl EncryptedStore {
    /// `Store::find_sequences` for the requests that may have `term`.
    pub async fn find_sequences(
        &self,
        term: &SearchTerm,
        callers: [&str; 2],
        before: i64,
        limit: usize,
    ) -> Result<Vec<i64>, StoreError> {
        self.store.find_sequences(hash_search_term(&self.cipher, term), callers, before, limit).await
    }

    /// Indexes the newest range of the requests that a migration left unindexed. Returns the `seq` below which they
    /// now are, or `None` if none remains. Several processes may do this at once.
    pub async fn index_migrated_range(&self) -> Result<Option<i64>, StoreError> {
        let Some(bound) = self.store.get_unindexed_bound().await? else { return Ok(None) };
        let Some(range) = self.store.get_range_before(bound).await? else {
            return self.store.index_migrated_rows(Vec::new(), None).await.map(|()| None);
        };
        let rows = self.store.list_all_rows(range).await?.into_iter().map(|row| {
            let report = self.build_report(&row);
            let error = report.response.filter(|response| response.status.as_u16() >= 400);
            MigratedRowIndex {
                id: row.id,
                terms: hash_terms(&self.cipher, &report.messages),
                error_code: error.map_or_default(|response| read_printable_error_code(&response.body)),
            }
        });
        let bound = Some(range.get_first());
        self.store.index_migrated_rows(rows.collect(), bound).await.map(|()| bound)
    }
}
