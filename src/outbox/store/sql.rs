//! Names and shared fragments in SQL. `sql!` replaces each `{name}`, once for each statement.
//!
//! They are replaced as text, because a partial index is used only if the statement spells out its condition.
//! In statements, `+ 0` and `(SELECT …)` keep the planner from an index that would make it walk the backlog.

use super::rows::{KEY_LIFETIME, RequestState};

/// A fragment may use those after it.
const FRAGMENTS: &[(&str, &str)] = &[
    // Whether a request is in the range from `$2` to `$3`, matches upstream `$1`, template `$4` and caller `$5`, and
    // was created from `$6` until `$7`.
    (
        "{is_selected}",
        "seq > $2 AND seq <= $3 AND created >= $6 AND created < $7 AND flow + 0 IN (
             SELECT f.id FROM waspy_outbox_flows f, (SELECT $4 AS template, $5 AS caller) p
             WHERE f.upstream = $1 AND {filter_matches})",
    ),
    // The start of a query whose rows `Row::read` can read, for upstream `$1` or for all.
    ("{select_rows}", "{select_all_rows} AND f.upstream = $1"),
    (
        "{select_all_rows}",
        "SELECT r.id, r.seq, {flow_columns}, r.state, r.created, r.expires, r.ended, r.attempts, r.not_before,
                r.unsure_since, r.doubt, r.claim, r.generation, r.request, r.answer, r.code
         FROM waspy_outbox_requests r CROSS JOIN waspy_outbox_flows f WHERE f.id = r.flow",
    ),
    ("{flow_columns}", "f.id, f.account, f.caller, f.listed, f.template, f.error_status, f.error_code, f.send_window"),
    // The requests `r` of flow `$1` and partition `$3` that at time `$2` wait for nothing but a token.
    (
        "{from_ready}",
        "FROM waspy_outbox_requests r
         WHERE r.flow = $1 AND r.lane = (SELECT $3) AND r.state = {queued} AND r.blocked = 0
           AND r.not_before + 0 <= $2 AND r.expires + 0 > $2",
    ),
    // The requests `r` of upstream `$1`.
    (
        "{from_own_requests}",
        "FROM waspy_outbox_requests r
         WHERE EXISTS (SELECT 1 FROM waspy_outbox_flows f WHERE f.id = r.flow + 0 AND f.upstream = $1)",
    ),
    // Whether at time `$2` the request `r` has expired and is not in flight.
    ("{is_expired}", "r.state = {queued} AND r.expires <= $2 AND (r.unsure_since = 0 OR r.not_before <= $2)"),
    // The `code` of a queued request that has expired: that of the open circuit breaker, if it ends `rejected`.
    (
        "{code_after_expiry}",
        "CASE WHEN {state_after_expiry} = {rejected} THEN (SELECT f.error_code FROM waspy_outbox_flows f WHERE f.id = flow)
              ELSE code END",
    ),
    // The state of a queued request that has expired. `Row::get_state` has the same rule.
    (
        "{state_after_expiry}",
        "CASE WHEN doubt = 1 OR unsure_since > 0 THEN {unknown}
              WHEN (SELECT f.error_status FROM waspy_outbox_flows f WHERE f.id = flow) NOT IN (0, 401) THEN {rejected}
              ELSE {expired} END",
    ),
    ("{is_paused}", "EXISTS (SELECT 1 FROM waspy_outbox_pauses p WHERE p.upstream = f.upstream AND {filter_matches})"),
    // Whether the `RequestFilter` `p` selects the flow `f`. A batch's templates are separated by line feeds.
    (
        "{filter_matches}",
        "p.caller IN ('', f.caller) AND (p.template = ''
             OR replace('\n' || f.template || '\n', '\n' || p.template || '\n', '') <> '\n' || f.template || '\n')",
    ),
    // Whether the duplicate key `s` is among the first `$2` whose time was over at `$1`.
    ("{is_outdated_key}", "(s.hash, s.id) IN (SELECT hash, id FROM waspy_outbox_resends WHERE until < $1 LIMIT $2)"),
    // Whether the duplicate key `s`, of the request `e`, has hash `$1` or `$2` and still counts at time `$3`.
    (
        "{is_live_key}",
        "s.hash IN ($1, $2) AND (e.state + 0 = {queued}
             OR s.until + 0 > $3 AND (s.abandoned > 0 OR e.created + {key_lifetime} > $3))",
    ),
];

pub fn expand_names(sql: &str) -> String {
    let sql = FRAGMENTS.iter().fold(sql.to_owned(), |sql, (name, fragment)| sql.replace(name, fragment));
    let sql = sql.replace("{key_lifetime}", &KEY_LIFETIME.to_string());
    RequestState::ALL
        .iter()
        .fold(sql, |sql, &state| sql.replace(&format!("{{{}}}", state.name()), &(state as i64).to_string()))
}

/// Builds a `Statement` from SQL with names in it, and from anything that converts to a `Value`.
macro_rules! sql {
    ($sql:literal $(, $value:expr)* $(,)?) => {{
        static SQL: std::sync::LazyLock<String> = std::sync::LazyLock::new(|| super::sql::expand_names($sql));
        super::database::Statement { sql: SQL.as_str(), values: vec![$($value.into()),*] }
    }};
}
pub(super) use sql;
