//! Pairs each message of a request with its result in Waspy's response.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Message, Route, find_batch_items, sanitize_json};

/// One request, or one item of a batch. A field that it lacks is null.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MessageReport {
    pub to: Value,
    pub client_ref: Value,
    /// Set only for an item of a batch.
    pub template: Option<String>,
    pub waspy_id: Value,
    pub error_code: Value,
    /// The item's own result, if the response to its batch has one.
    #[serde(skip)]
    pub item_result: Option<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct MessageFields {
    to: Value,
    client_ref: Value,
}

/// A report for each item of a batch, or else one for the request. `response` is null if there is none yet.
pub fn build_message_reports(route: Route, body: &[u8], response: &Value) -> Vec<MessageReport> {
    let body = sanitize_json(body);
    let build_report = |message: &str, template, item_result: Option<&Value>, waspy_id: &Value| {
        let MessageFields { to, client_ref } = serde_json::from_str(message).unwrap_or_default();
        let error_code = item_result.unwrap_or(response)["error"]["code"].clone();
        MessageReport {
            to,
            client_ref,
            template,
            waspy_id: waspy_id.clone(),
            error_code,
            item_result: item_result.cloned(),
        }
    };
    let items = if route == Route::Batch { find_batch_items(body.as_bytes()) } else { Vec::new() };
    if items.is_empty() {
        return vec![build_report(&body, None, None, &response["data"]["id"])];
    }
    let results = find_item_results(response, items.len());
    let reports = items.iter().enumerate().map(|(index, item)| {
        let (template, result) = (Message::parse(item.get()).template_name().map(Cow::into_owned), results.get(index));
        build_report(item.get(), template, result, result.map_or(&Value::Null, |result| &result["id"]))
    });
    reports.collect()
}

/// A string's content, nothing for null, and the JSON of any other value.
pub fn to_text(value: &Value) -> Cow<'_, str> {
    match value {
        Value::Null => "".into(),
        Value::String(text) => text.into(),
        other => other.to_string().into(),
    }
}

/// The array of `item_count` objects in a batch's `response`: the body, its `data`, or a field of either.
/// Empty if there is none, or if the whole batch failed.
fn find_item_results(response: &Value, item_count: usize) -> &[Value] {
    let fields = [response, &response["data"]].into_iter().filter_map(Value::as_object).flat_map(|map| map.values());
    let mut arrays = std::iter::once(response).chain(fields).filter_map(Value::as_array);
    let results = arrays.find(|array| array.len() == item_count && array.iter().all(Value::is_object));
    results.filter(|_| response["error"].is_null()).map_or_default(Vec::as_slice)
}
