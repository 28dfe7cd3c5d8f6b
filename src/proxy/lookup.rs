//! The proxy's own paths, where an app looks a stored request up or cancels it. They are never forwarded.

use http::Method;
use serde_json::{Value, json};
use uuid::Uuid;

use super::context::RequestContext;
use super::error::ProxyError;
use super::pending_response::{OUTBOX_PATH, PendingResponse};
use super::search::serve_search;
use crate::outbox::store::{RequestState, StoreError};
use crate::outbox::{Outbox, StoredRow};
use crate::upstream::UpstreamRequest;

/// Clients with a base URL put it before a receipt's `Location`.
const BASE_PATH: &str = "/api/v2";

pub fn is_proxy_path(path: &str) -> bool {
    path.trim_prefix(BASE_PATH).starts_with("/_proxy/")
}

pub async fn serve_lookup(outbox: &Outbox, context: &RequestContext, request: &UpstreamRequest) -> PendingResponse {
    let path = request.target.path().trim_prefix(BASE_PATH);
    let result = if path.trim_suffix('/') == OUTBOX_PATH.trim_suffix('/') {
        serve_search(outbox, context, request).await
    } else {
        look_up_or_cancel(outbox, context, path, &request.method).await
    };
    PendingResponse::from_lookup(result)
}

async fn look_up_or_cancel(
    outbox: &Outbox,
    context: &RequestContext,
    path: &str,
    method: &Method,
) -> Result<Value, ProxyError> {
    let id = path.strip_prefix(OUTBOX_PATH).and_then(|id| Uuid::try_parse(id).ok()).ok_or(ProxyError::NotStored)?;
    if ![Method::GET, Method::HEAD, Method::DELETE].contains(method) {
        return Err(ProxyError::MethodNotAllowed("GET, HEAD, DELETE"));
    }
    let mut stored = find_own_row(outbox, context, id).await?.ok_or(ProxyError::NotStored)?;
    if method == Method::DELETE && stored.row.state != RequestState::Cancelled && !stored.cancel().await? {
        return Err(ProxyError::NotCancellable);
    }
    Ok(build_lookup_body(&stored, context))
}

/// A request is visible only to its owner.
pub async fn find_own_row(
    outbox: &Outbox,
    context: &RequestContext,
    id: Uuid,
) -> Result<Option<StoredRow>, StoreError> {
    Ok(outbox.find_row(id).await?.filter(|stored| stored.is_owned_by(&context.identity)))
}

pub fn build_lookup_body(stored: &StoredRow, context: &RequestContext) -> Value {
    json!({ "data": stored.build_lookup_object(), "meta": { "requestId": &*context.id } })
}
