//! `GET /api/v2/messages/:id` with a receipt's id, which Waspy does not know.

use http::Method;
use http::uri::PathAndQuery;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use uuid::{Uuid, Version};

use super::context::RequestContext;
use super::lookup::{build_lookup_body, find_own_row};
use super::pending_response::PendingResponse;
use crate::outbox::store::RequestState;
use crate::outbox::{Outbox, StoredRow};
use crate::upstream::UpstreamRequest;
use crate::waspy::{Route, to_text};

const ESCAPED_IN_ID: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');

/// The id that `request` reads, if it has the form of a receipt's.
pub fn parse_receipt_id(request: &UpstreamRequest) -> Option<Uuid> {
    if request.route != Route::Message || ![Method::GET, Method::HEAD].contains(&request.method) {
        return None;
    }
    let id = request.target.path().trim_end_matches('/').rsplit('/').next()?;
    Uuid::try_parse(id).ok().filter(|id| id.get_version() == Some(Version::SortRand))
}

/// Responds from the outbox, or returns `None` if `request` is to be forwarded. Once the receipt's message is sent,
/// that is with Waspy's id in its target.
pub async fn resolve_receipt(
    outbox: &Outbox,
    context: &mut RequestContext,
    request: &mut UpstreamRequest,
    id: Uuid,
) -> Option<PendingResponse> {
    let found = find_own_row(outbox, context, id).await;
    context.has_unresolved_receipt = found.is_err();
    let stored = found.ok()??;
    match build_waspy_target(&stored, request.target.query()) {
        Some(target) => {
            tracing::debug!(
                request_id = &*context.id,
                "forwarded under Waspy's id, since the receipt's message is sent"
            );
            request.target = target;
            None
        }
        None => Some(PendingResponse::from_lookup(Ok(build_lookup_body(&stored, context)))),
    }
}

fn build_waspy_target(stored: &StoredRow, query: Option<&str>) -> Option<PathAndQuery> {
    let report = (stored.row.state == RequestState::Sent).then(|| stored.build_report())?;
    let waspy_id = to_text(&report.messages.first().filter(|_| report.route == Route::Messages)?.waspy_id);
    let (path, escaped_id) = (Route::Messages.pattern(), utf8_percent_encode(&waspy_id, ESCAPED_IN_ID));
    let query = query.map_or_default(|query| format!("?{query}"));
    format!("{path}/{escaped_id}{query}").try_into().ok().filter(|_| !waspy_id.is_empty())
}
