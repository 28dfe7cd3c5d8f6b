//! The flags that select the requests to which a command applies.

use clap::builder::{NonEmptyStringValueParser, PossibleValuesParser, TypedValueParser};
use jiff::tz::TimeZone;

use super::time::TimeArgument;
use crate::config::parse_time_zone;
use crate::outbox::store::{Millis, RequestFilter, RequestState, RowSelection};
use crate::outbox::{SearchTerm, clock};
use crate::waspy::{MessageReport, parse_recipient, to_text};

#[derive(clap::Args)]
pub struct Filter {
    /// Only the messages of this template, and the batches that hold one
    #[arg(long, global = true, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub template: Option<String>,
    /// Only the requests of this caller, by the name that `list` shows
    #[arg(long, global = true, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub caller: Option<String>,
    /// Only the requests in this state
    #[arg(long, global = true, ignore_case = true, value_parser = build_state_parser())]
    pub state: Option<RequestState>,
    /// Only the messages to this number; only its digits count
    #[arg(long, global = true, value_name = "NUMBER", value_parser = |to: &str| parse_recipient(to).ok_or("it has no digits"))]
    to: Option<u64>,
    /// Only the messages with this clientRef
    #[arg(long, global = true, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    client_ref: Option<String>,
    /// Only the messages whose last response from Waspy had this error code
    #[arg(long, global = true, value_name = "CODE", value_parser = NonEmptyStringValueParser::new())]
    error_code: Option<String>,
    /// Only the requests that arrived at this time or later: 2027-01-08, "2027-01-08 14:30", 14:30 or, for an hour ago, 1h
    #[arg(long, global = true, value_name = "TIME")]
    since: Option<TimeArgument>,
    /// Only the requests that arrived before this time
    #[arg(long, global = true, value_name = "TIME")]
    until: Option<TimeArgument>,
    /// The zone of --since and --until, and of the times that are printed, such as America/Bogota [default: UTC]
    #[arg(long, global = true, value_name = "ZONE", value_parser = parse_time_zone)]
    pub time_zone: Option<TimeZone>,
}

impl Filter {
    pub fn is_empty(&self) -> bool {
        self.template.is_none() && self.caller.is_none() && self.state.is_none() && !self.has_row_conditions()
    }

    /// Whether it selects some of a flow's requests, apart from by state.
    pub fn has_row_conditions(&self) -> bool {
        self.has_message_conditions() || self.since.is_some() || self.until.is_some()
    }

    /// Whether requests must be decrypted for `matches_message`.
    pub fn has_message_conditions(&self) -> bool {
        self.to.is_some() || self.client_ref.is_some() || self.error_code.is_some()
    }

    /// The most selective first.
    pub fn iter_terms(&self) -> impl Iterator<Item = SearchTerm> {
        self.to.map(SearchTerm::Recipient).into_iter().chain(self.client_ref.clone().map(SearchTerm::ClientRef))
    }

    pub fn matches_message(&self, message: &MessageReport) -> bool {
        let has_code = |code: &str| code.trim().eq_ignore_ascii_case(&to_text(&message.error_code));
        (self.template.is_none() || message.template == self.template)
            && self.error_code.as_deref().is_none_or(has_code)
            && self.iter_terms().all(|term| term.matches(message))
    }

    pub fn to_request_filter(&self) -> RequestFilter {
        RequestFilter {
            template: self.template.clone().unwrap_or_default(),
            caller: self.caller.clone().unwrap_or_default(),
        }
    }

    /// Resolves `--since` and `--until` at the current time.
    pub fn to_row_selection(&self) -> Result<RowSelection, String> {
        let (now, zone) = (clock::now(), self.time_zone.clone().unwrap_or(TimeZone::UTC));
        let resolve = |time: Option<TimeArgument>, default| time.map_or(Ok(default), |time| time.resolve(now, &zone));
        let created = resolve(self.since, Millis::MIN)?..resolve(self.until, Millis::MAX)?;
        if created.is_empty() {
            let [since, until] = [created.start, created.end].map(clock::format_rfc3339);
            return Err(format!("--since ({since}) must be before --until ({until})"));
        }
        Ok(RowSelection { filter: self.to_request_filter(), created })
    }
}

fn build_state_parser() -> impl TypedValueParser<Value = RequestState> {
    PossibleValuesParser::new(RequestState::ALL.map(RequestState::name)).try_map(|name| {
        RequestState::ALL.into_iter().find(|state| name.eq_ignore_ascii_case(state.name())).ok_or("no state")
    })
}

/// Replaces the control characters in a client's text, which a terminal would interpret.
pub fn sanitize_text(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}
