//! The fields that the proxy reads from the body of `POST /messages`. Waspy validates the body.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::value::RawValue;

/// The kind of request, for prioritization. The variant order feeds the flow hash that replicas share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CallKind {
    /// Only allowed inside an open chat, so a person is waiting for it.
    Chat,
    Template,
    /// Any other write, or a message that cannot be parsed.
    Other,
    Batch,
    /// `GET`, `HEAD` or `OPTIONS`, on any route.
    Read,
}

impl CallKind {
    pub fn is_message(self) -> bool {
        matches!(self, Self::Chat | Self::Template)
    }
}

#[derive(Debug, Default, Deserialize)]
pub struct Message<'a> {
    #[serde(borrow, rename = "type")]
    kind: Option<Text<'a>>,
    #[serde(borrow)]
    to: Option<&'a RawValue>,
    #[serde(borrow)]
    template: Option<&'a RawValue>,
    #[serde(borrow, rename = "clientRef")]
    client_ref: Option<&'a RawValue>,
}

#[derive(Debug, Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Deserialize)]
struct TemplateField<'a> {
    #[serde(borrow)]
    name: Text<'a>,
}

impl<'a> Message<'a> {
    /// `text` comes from `sanitize_json`. If it is not JSON, the message is empty.
    pub fn parse(text: &'a str) -> Self {
        serde_json::from_str(text).unwrap_or_default()
    }

    pub fn client_ref(&self) -> Option<&'a RawValue> {
        self.client_ref
    }

    pub fn kind(&self) -> CallKind {
        match &self.kind {
            Some(Text(kind)) if kind == "template" => CallKind::Template,
            Some(_) => CallKind::Chat,
            None => CallKind::Other,
        }
    }

    pub fn template_name(&self) -> Option<Cow<'a, str>> {
        let template = self.template.filter(|_| self.kind() == CallKind::Template)?;
        serde_json::from_str::<TemplateField>(template.get()).ok().map(|template| template.name.0)
    }

    /// See `parse_recipient`.
    pub fn recipient(&self) -> Option<u64> {
        let to = self.to?.get();
        // Some JSON encoders escape the plus sign.
        parse_recipient(to.strip_prefix("\"\\u002B").or_else(|| to.strip_prefix("\"\\u002b")).unwrap_or(to))
    }
}

/// The digits of `to`, so that `+52 155` and `52155` are one recipient. Longer ids wrap around.
pub fn parse_recipient(to: &str) -> Option<u64> {
    let digits = to.chars().filter_map(|digit| digit.to_digit(10)).map(u64::from);
    digits.reduce(|number, digit| number.wrapping_mul(10).wrapping_add(digit))
}
