//! One page of a client's search for its own stored requests.

use std::rc::Rc;

use serde_json::Value;
use uuid::Uuid;

use super::context::OutboxContext;
use super::health::with_stall_timeout;
use super::original::{StoredRow, is_owner};
use super::search::SearchTerm;
use super::store::StoreError;
use crate::account::Caller;
use crate::classify::Identity;

/// A page ends early once its requests add up to this, so that large batches take bounded memory.
const MAX_PAGE_BYTES: usize = 1 << 20;
/// How many matches of the index are read at a time.
const CANDIDATE_COUNT: usize = 1000;

pub struct SearchQuery {
    /// One message must have all of them. The index is searched for the first.
    pub terms: Vec<SearchTerm>,
    pub limit: usize,
    /// The id of the previous page's last request. A `seq` would reveal how much other callers have stored.
    pub cursor: Option<Uuid>,
}

#[derive(Default)]
pub struct SearchPage {
    /// Lookup objects, newest first.
    pub objects: Vec<Value>,
    /// Set if there are more.
    pub cursor: Option<Uuid>,
}

#[derive(Debug, thiserror::Error)]
pub enum SearchError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("the requests of an earlier release are still being indexed")]
    StillIndexing,
    #[error("the cursor is not the id of one of the caller's stored requests")]
    UnknownCursor,
}

/// The store must be open.
pub(super) async fn find_page(
    context: &Rc<OutboxContext>,
    identity: &Identity,
    SearchQuery { terms, limit, cursor }: &SearchQuery,
) -> Result<SearchPage, SearchError> {
    let (opened, mut page) = (context.store.get_opened(), SearchPage::default());
    let Some(indexed_term) = terms.first() else { return Ok(page) };
    if with_stall_timeout(opened.store.get_unindexed_bound()).await?.is_some() {
        return Err(SearchError::StillIndexing);
    }
    let mut before = i64::MAX;
    if let Some(id) = *cursor {
        let previous = StoredRow::read(context, id).await?.filter(|stored| stored.is_owned_by(identity));
        before = previous.ok_or(SearchError::UnknownCursor)?.row.sequence;
    }
    // A key that is listed now may not have been when it stored a request.
    let unlisted = Caller::from_key(identity.key);
    let callers = [&*identity.caller.name, &*unlisted.name];
    let (mut byte_count, mut last_id) = (0, None);
    loop {
        let candidates =
            with_stall_timeout(opened.find_sequences(indexed_term, callers, before, CANDIDATE_COUNT)).await?;
        for &sequence in &candidates {
            before = sequence;
            let Some(row) = with_stall_timeout(opened.store.get_row_by_sequence(sequence)).await? else { continue };
            let report = opened.build_report(&row);
            let is_match = report.messages.iter().any(|message| terms.iter().all(|term| term.matches(message)));
            if !is_match || !is_owner(identity, &row, || report.owner_ids) {
                continue;
            }
            if page.objects.len() >= *limit || byte_count >= MAX_PAGE_BYTES {
                return Ok(SearchPage { cursor: last_id, ..page });
            }
            (byte_count, last_id) = (byte_count + row.request.len() + row.response.len(), Some(row.id));
            page.objects.push(report.build_lookup_object(&row, context.clock.now()));
        }
        if candidates.len() < CANDIDATE_COUNT {
            return Ok(page);
        }
    }
}
