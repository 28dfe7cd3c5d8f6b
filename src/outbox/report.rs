//! A stored request as its sender and the operator see it: decrypted, without its headers.

use serde_json::{Value, json};

use super::clock::format_rfc3339;
use super::format::StoredResponse;
use super::open::EncryptedStore;
use super::store::{Millis, RequestState, Row};
use crate::schedule::KeyId;
use crate::waspy::{MessageReport, Route, build_message_reports};

pub struct RequestReport {
    pub route: Route,
    /// See `StoredRequest::get_owner_ids`. `None` if the row is corrupt.
    pub owner_ids: Option<[KeyId; 2]>,
    pub response: Option<StoredResponse>,
    /// One for each item of a batch, or else one for the request.
    pub messages: Vec<MessageReport>,
}

impl EncryptedStore {
    pub fn build_report(&self, row: &Row) -> RequestReport {
        let (request, response) = (self.decrypt_request(row), self.decrypt_response(row));
        let (route, body) = request
            .as_ref()
            .map_or((Route::Other, &[][..]), |found| (Route::from_path(found.target.path()), &found.body));
        let mut messages = build_message_reports(route, body, &response.as_ref().map_or_default(StoredResponse::json));
        for message in &mut messages {
            if route != Route::Batch && !row.flow.template.is_empty() {
                message.template = Some(row.flow.template.clone());
            }
            // One that expired under an open circuit breaker may never have had a response.
            if row.state == RequestState::Rejected && message.error_code.is_null() && !row.error_code.is_empty() {
                message.error_code = row.error_code.clone().into();
            }
        }
        RequestReport { route, owner_ids: request.map(|found| found.get_owner_ids()), response, messages }
    }
}

impl RequestReport {
    /// The lookup object: the `data` of a lookup and of a callback. A batch has its messages' fields in `items`.
    pub fn build_lookup_object(&self, row: &Row, now: Millis) -> Value {
        let (state, ended) = row.get_state(now);
        let (single, items) = match &self.messages[..] {
            [single] if self.route != Route::Batch => (single, None),
            items => (&MessageReport::default(), Some(items)),
        };
        let response =
            self.response.as_ref().map(|found| json!({ "status": found.status.as_u16(), "body": found.json() }));
        json!({
            "id": row.id.to_string(),
            "status": state.name(),
            "waspyId": single.waspy_id,
            "clientRef": single.client_ref,
            "to": single.to,
            "template": single.template,
            "errorCode": single.error_code,
            "items": items,
            "attempts": row.progress.attempts,
            "createdAt": format_rfc3339(row.created),
            "expiresAt": format_rfc3339(row.expires),
            "endedAt": ended.map(format_rfc3339),
            "response": response,
        })
    }
}
