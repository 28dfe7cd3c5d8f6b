//! Adds requests.

use bytes::Bytes;
use uuid::Uuid;

use super::client::Store;
use super::database::StoreError;
use super::duplicates::DuplicateKey;
use super::rows::{AttemptProgress, Millis, Partition, StoredFlow};
use super::search::build_term_inserts;
use super::sql::sql;

/// A request to be stored.
#[derive(Clone, Debug)]
pub struct NewRow {
    pub id: Uuid,
    pub flow: StoredFlow,
    /// A keyed hash, or zero if it has no recipient.
    pub recipient: i64,
    pub partition: Partition,
    pub created: Millis,
    pub expires: Millis,
    pub progress: AttemptProgress,
    /// Lets the inserting process record the end of an attempt that is already in flight.
    pub claim: i64,
    pub duplicate_key: Option<DuplicateKey>,
    /// The keyed hashes of its search terms.
    pub terms: Vec<i64>,
    /// Encrypted.
    pub request: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Inserted {
    Stored,
    /// Another process has just stored this request, under the same unique key.
    Duplicate(Uuid),
    /// It was not stored, because of a duplicate that has been purged since. Insert it again.
    Conflict,
}

impl Store {
    /// Stores a request durably. Requests are stored in the order of these calls.
    pub fn insert_row<'a>(&'a self, new: &'a NewRow) -> impl Future<Output = Result<Inserted, StoreError>> + 'a {
        let NewRow { id, flow, progress, created, .. } = new;
        // Rounded up to the second, so that the requests of one commit share this statement.
        let flow_expires = new.expires - new.expires.rem_euclid(1000) + 1000;
        let upsert_flow = sql!(
            "INSERT INTO waspy_outbox_flows AS f
                 (id, upstream, account, caller, listed, template, expires, send_window, order_group)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, coalesce(
                 (SELECT order_group FROM waspy_outbox_flows WHERE caller = $4 AND template = $6 AND upstream = $2 LIMIT 1), $1))
             ON CONFLICT (id) DO UPDATE SET account = $3, caller = $4, listed = $5,
                 expires = CASE WHEN f.expires > $7 AND f.queued > 0 THEN f.expires ELSE $7 END,
                 send_window = CASE WHEN f.queued > 0 THEN f.send_window ELSE $8 END,
                 error_status = CASE WHEN f.queued > 0 THEN f.error_status ELSE 0 END",
            flow.id,
            self.upstream(),
            &*flow.account,
            &*flow.caller,
            flow.listed,
            &*flow.template,
            flow_expires,
            &*flow.send_window,
        );
        let unique_key = new.duplicate_key.as_ref().filter(|key| key.is_unique());
        let [hash, v1_hash] = unique_key.map_or_default(|key| key.hashes.clone());
        let mut statements = vec![sql!(
            "INSERT INTO waspy_outbox_requests
                 (id, flow, recipient, created, expires, not_before, attempts, claim, unsure_since, doubt, request, lane,
                  order_group, blocked)
             SELECT $4, $5, $6, $3, $7, $8, $9, $10, $11, $12, $13, $14, f.order_group,
                    CASE WHEN $6 <> 0 AND EXISTS (SELECT 1 FROM waspy_outbox_requests b
                         WHERE b.recipient = $6 AND b.order_group = f.order_group AND b.state = {queued}) THEN 1 ELSE 0 END
             FROM waspy_outbox_flows f
             WHERE f.id = $5 AND (length($1) = 0 OR NOT EXISTS (
                 SELECT 1 FROM waspy_outbox_resends s CROSS JOIN waspy_outbox_requests e WHERE e.id = s.id AND {is_live_key}))
             ON CONFLICT (id) DO NOTHING",
            hash.clone(),
            v1_hash.clone(),
            *created,
            *id,
            flow.id,
            new.recipient,
            new.expires,
            progress.not_before.unwrap_or(0),
            i64::from(progress.attempts),
            new.claim,
            progress.first_lost_attempt.unwrap_or(0),
            progress.has_lost_attempt,
            new.request.clone(),
            new.partition as i64,
        )];
        statements.extend(new.duplicate_key.as_ref().map(|key| self.build_key_upsert(*id, key)));
        statements.extend(build_term_inserts(*id, &new.terms));
        let written = self.write_after(Some(upsert_flow), statements);
        async move {
            if written.await?.changed() == 1 {
                return Ok(Inserted::Stored);
            }
            // Either an earlier try was committed after all, or it is a duplicate.
            let queries = vec![
                sql!("SELECT id FROM waspy_outbox_requests WHERE id = $1", *id),
                sql!(
                    "SELECT s.id FROM waspy_outbox_resends s CROSS JOIN waspy_outbox_requests e
                     WHERE e.id = s.id AND {is_live_key}",
                    hash,
                    v1_hash,
                    *created,
                ),
            ];
            let mut found = self.read(queries).await.map_err(|error| StoreError::Uncertain(error.to_string()))?;
            match (found.rows(|row| row.id())?.pop(), found.rows(|row| row.id())?.pop()) {
                (Some(_), _) => Ok(Inserted::Stored),
                (None, Some(original)) => Ok(Inserted::Duplicate(original)),
                (None, None) => Ok(Inserted::Conflict),
            }
        }
    }
}
