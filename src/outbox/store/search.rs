//! The index that finds requests by the keyed hashes of their search terms, in the table `waspy_outbox_terms`.

use uuid::Uuid;

use super::client::Store;
use super::commands::SequenceRange;
use super::database::{Statement, StoreError};
use super::rows::Row;
use super::sql::sql;

/// What the index needs to know of a request that was stored before the index existed.
pub struct MigratedRowIndex {
    pub id: Uuid,
    pub terms: Vec<i64>,
    pub error_code: String,
}

impl Store {
    /// The `seq` of up to `limit` requests below `before` that have the term `hash`, newest first. They are of this
    /// upstream, and of one of `callers` unless those are empty.
    pub async fn find_sequences(
        &self,
        hash: i64,
        callers: [&str; 2],
        before: i64,
        limit: usize,
    ) -> Result<Vec<i64>, StoreError> {
        let query = sql!(
            "WITH RECURSIVE segments (number) AS (
                 SELECT max(seq) / 4096 FROM waspy_outbox_terms WHERE seq < $2
                 UNION ALL SELECT number - 1 FROM segments WHERE number > (SELECT min(seq) / 4096 FROM waspy_outbox_terms))
             SELECT t.seq FROM segments CROSS JOIN waspy_outbox_terms t
             WHERE t.seq / 4096 = segments.number AND t.hash = $1 AND t.seq + 0 < $2 AND (
                 SELECT f.upstream = $4 AND ($5 = '' OR f.caller IN ($5, $6))
                 FROM waspy_outbox_requests r CROSS JOIN waspy_outbox_flows f WHERE r.seq = t.seq AND f.id = r.flow)
             ORDER BY t.seq + 0 DESC LIMIT $3",
            hash,
            before,
            i64::try_from(limit).unwrap_or(i64::MAX),
            self.upstream(),
            callers[0],
            callers[1],
        );
        self.read(vec![query]).await?.rows(|row| row.int())
    }

    /// The request with this `seq`, if it is stored for this upstream.
    pub async fn get_row_by_sequence(&self, sequence: i64) -> Result<Option<Row>, StoreError> {
        let query = sql!("{select_rows} AND r.seq = $2", self.upstream(), sequence);
        Ok(self.read(vec![query]).await?.rows(Row::read)?.pop())
    }

    /// The `seq` below which the requests of an earlier release are not yet indexed. `None` if all are.
    pub async fn get_unindexed_bound(&self) -> Result<Option<i64>, StoreError> {
        let query = sql!("SELECT CAST(value AS BIGINT) FROM waspy_outbox_meta WHERE name = 'unindexed'");
        Ok(self.read(vec![query]).await?.rows(|row| row.int())?.pop())
    }

    /// The requests of a range, for all upstreams.
    pub async fn list_all_rows(&self, range: SequenceRange) -> Result<Vec<Row>, StoreError> {
        let query = sql!("{select_all_rows} AND r.seq > $1 AND r.seq <= $2", range.after, range.last);
        self.read(vec![query]).await?.rows(Row::read)
    }

    /// Indexes `rows`, and lowers the unindexed bound to `bound`. `None` means that no request remains.
    pub async fn index_migrated_rows(&self, rows: Vec<MigratedRowIndex>, bound: Option<i64>) -> Result<(), StoreError> {
        let mut statements = Vec::new();
        for MigratedRowIndex { id, terms, error_code } in rows {
            statements.extend(build_term_inserts(id, &terms));
            // A row that has changed since it was read has its own code, or no response.
            statements.extend((!error_code.is_empty()).then(|| {
                sql!(
                    "UPDATE waspy_outbox_requests SET code = $2
                     WHERE id = $1 AND code = '' AND length(answer) > 0 AND state <> {sent}",
                    id,
                    &*error_code,
                )
            }));
        }
        statements.push(match bound {
            Some(bound) => sql!(
                "UPDATE waspy_outbox_meta SET value = $2
                 WHERE CASE WHEN name = 'unindexed' THEN CAST(value AS BIGINT) ELSE 0 END > $1",
                bound,
                &*bound.to_string(),
            ),
            None => sql!("DELETE FROM waspy_outbox_meta WHERE name = 'unindexed'"),
        });
        self.write(statements).await.map(drop)
    }
}

/// Adds `terms` to the request `id`, if it is stored. A statement takes two, which is all that a new message has.
pub(super) fn build_term_inserts(id: Uuid, terms: &[i64]) -> impl Iterator<Item = Statement> {
    terms.chunks(2).map(move |pair| {
        sql!(
            "INSERT INTO waspy_outbox_terms (seq, hash)
             SELECT r.seq, t.hash FROM waspy_outbox_requests r CROSS JOIN (SELECT $2 AS hash UNION ALL SELECT $3) t
             WHERE r.id = $1 AND t.hash <> 0 ON CONFLICT DO NOTHING",
            id,
            pair[0],
            pair.get(1).copied().unwrap_or(0),
        )
    })
}
