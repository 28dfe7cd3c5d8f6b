//! `GET /_proxy/outbox?…`: a client's stored requests, by Waspy's id, `clientRef` or recipient.

use http::Method;
use serde_json::{Value, json};
use uuid::Uuid;

use super::context::RequestContext;
use super::error::ProxyError;
use crate::outbox::{Outbox, SearchError, SearchQuery, SearchTerm};
use crate::upstream::UpstreamRequest;
use crate::waspy::parse_recipient;

/// As in Waspy's own lists.
const DEFAULT_LIMIT: usize = 20;
const MAX_LIMIT: usize = 100;

const INVALID_CURSOR: &str = "cursor is not meta.cursor of an earlier page, or its request is past outbox.keep.";

pub async fn serve_search(
    outbox: &Outbox,
    context: &RequestContext,
    request: &UpstreamRequest,
) -> Result<Value, ProxyError> {
    if ![Method::GET, Method::HEAD].contains(&request.method) {
        return Err(ProxyError::MethodNotAllowed("GET, HEAD"));
    }
    let query = parse_query(request.target.query().unwrap_or_default()).map_err(ProxyError::InvalidSearch)?;
    let page = outbox.search(&context.identity, &query).await.map_err(|error| match error {
        SearchError::Store(error) => error.into(),
        SearchError::StillIndexing => ProxyError::StillIndexing,
        SearchError::UnknownCursor => ProxyError::InvalidSearch(INVALID_CURSOR),
    })?;
    let cursor = page.cursor.map(|id| id.to_string());
    let meta = json!({ "requestId": &*context.id, "hasMore": cursor.is_some(), "cursor": cursor });
    Ok(json!({ "data": page.objects, "meta": meta }))
}

/// An error is logged, so it repeats nothing of `query`.
fn parse_query(query: &str) -> Result<SearchQuery, &'static str> {
    let [mut waspy_id, mut client_ref, mut recipient] = [None, None, None];
    let (mut limit, mut cursor) = (DEFAULT_LIMIT, None);
    for (name, value) in form_urlencoded::parse(query.as_bytes()) {
        let previous = match &*name {
            "waspyId" => waspy_id.replace(SearchTerm::WaspyId(value.into())),
            "clientRef" => client_ref.replace(SearchTerm::ClientRef(value.into())),
            "to" => recipient.replace(SearchTerm::Recipient(parse_recipient(&value).ok_or("to has no digits.")?)),
            "limit" => {
                let parsed = value.parse().ok().filter(|limit| (1..=MAX_LIMIT).contains(limit));
                limit = parsed.ok_or("limit must be from 1 to 100.")?;
                None
            }
            "cursor" => {
                cursor =
                    (!value.is_empty()).then(|| Uuid::try_parse(&value)).transpose().map_err(|_| INVALID_CURSOR)?;
                None
            }
            _ => return Err("Unknown query parameter; expected waspyId, clientRef, to, limit or cursor."),
        };
        if previous.is_some() {
            return Err("waspyId, clientRef and to may each be given once.");
        }
    }
    // The most selective first: a whole campaign may share one `clientRef`.
    let terms: Vec<_> = [waspy_id, recipient, client_ref].into_iter().flatten().collect();
    if terms.is_empty() {
        return Err("A search needs waspyId, clientRef or to.");
    }
    Ok(SearchQuery { terms, limit, cursor })
}
