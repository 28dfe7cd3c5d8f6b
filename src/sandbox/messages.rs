//! An account's messages: validation of single messages and batches, and lookup by id.

use std::collections::HashMap;

use http::StatusCode;
use serde_json::{Value, json};
use uuid::Uuid;

use super::phone;
use super::recorder::get_client_ref;
use super::response::{self, ApiError, ApiResponse};

/// The one recipient with no open chat, who can receive only templates.
const CLOSED_CHAT: &str = "+10000000000";
const MAX_BATCH_SIZE: usize = 100;

struct MockMessage {
    to: String,
    client_ref: Option<String>,
}

/// The accepted messages, by id.
#[derive(Default)]
pub struct Messages(HashMap<Uuid, MockMessage>);

impl Messages {
    /// Passes the message to `deliver`, if it is valid.
    pub fn send(&mut self, body: &Value, deliver: impl FnMut(&Value, Uuid)) -> Result<ApiResponse, ApiError> {
        Ok(response::build_data(StatusCode::ACCEPTED, self.accept(body, deliver)?))
    }

    /// Accepts or rejects each item independently, so a 202 does not mean that all were accepted.
    pub fn send_batch(&mut self, body: &Value, mut deliver: impl FnMut(&Value, Uuid)) -> Result<ApiResponse, ApiError> {
        let items = body["messages"].as_array().filter(|items| (1..=MAX_BATCH_SIZE).contains(&items.len()));
        let items = items.ok_or_else(|| ApiError::invalid("messages must be a list of 1 to 100 messages"))?;
        let results = items.iter().map(|item| {
            let format_error = |error: ApiError| json!({ "clientRef": get_client_ref(item), "error": error.to_json() });
            self.accept(item, &mut deliver).unwrap_or_else(format_error)
        });
        Ok(response::build_data(StatusCode::ACCEPTED, json!({ "results": results.collect::<Value>() })))
    }

    pub fn get(&self, id: &str) -> Result<ApiResponse, ApiError> {
        let (id, message) = id.parse().ok().and_then(|id| self.0.get_key_value(&id)).ok_or_else(ApiError::not_found)?;
        Ok(response::build_data(StatusCode::OK, message.to_json(*id)))
    }

    fn accept(&mut self, body: &Value, mut deliver: impl FnMut(&Value, Uuid)) -> Result<Value, ApiError> {
        let (id, message) = (response::generate_uuid(), MockMessage::parse(body)?);
        deliver(body, id);
        Ok(self.0.entry(id).or_insert(message).to_json(id))
    }
}

impl MockMessage {
    fn parse(body: &Value) -> Result<Self, ApiError> {
        let text = |field: &str| {
            let missing = || ApiError::invalid(format!("A message is a JSON object with a string in {field}"));
            body[field].as_str().ok_or_else(missing)
        };
        text("phoneNumberId")?;
        let to = text("to")?;
        if text("type")? == "template" {
            let (name, language) = (body["template"]["name"].as_str(), &body["template"]["language"]);
            let name = name.ok_or_else(|| ApiError::invalid("A template message needs template.name"))?;
            if language.as_str().or(language["code"].as_str()).is_none_or(str::is_empty) {
                return Err(ApiError::invalid(r#"A template message needs template.language, like {"code":"es_AR"}"#));
            }
            if name.contains("unapproved") {
                return Err(ApiError::new(StatusCode::NOT_FOUND, "TEMPLATE_NOT_FOUND", "No such template is approved"));
            }
        } else if to == CLOSED_CHAT {
            return Err(ApiError::new(
                StatusCode::FORBIDDEN,
                "SERVICE_WINDOW_EXPIRED",
                "No open chat: send a template",
            ));
        }
        phone::validate(to)?;
        Ok(Self { to: to.into(), client_ref: get_client_ref(body) })
    }

    fn to_json(&self, id: Uuid) -> Value {
        json!({ "id": id.to_string(), "status": "queued", "to": self.to, "clientRef": self.client_ref })
    }
}
