//! Waspy's API: its routes, their idempotency, its messages and its responses.

mod batch;
mod headers;
mod json;
mod message;
mod message_report;
mod quota;
mod response;
mod route;
#[cfg(test)]
mod tests;

pub(crate) use batch::find_batch_items;
pub use headers::IDEMPOTENCY_KEY;
pub(crate) use json::{parse_json_lossy, sanitize_json};
pub use message::CallKind;
pub(crate) use message::{Message, parse_recipient};
pub(crate) use message_report::{MessageReport, build_message_reports, to_text};
pub use quota::QuotaHeaders;
pub(crate) use quota::is_quota_header;
pub use response::{ErrorBody, UpstreamResponse};
pub(crate) use response::{build_error_envelope, is_recipient_error, read_message_id, read_printable_error_code};
pub use route::{PROBE_PATHS, RetrySafety, Route};
pub(crate) use route::{get_method_name, is_message_call, is_read, normalize_path};
