//! Undelivered callbacks in `/status`.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::summary::{format_count, format_duration};
use crate::outbox::CallbackSnapshot;

/// A callback that is younger, and has not failed, is not worth a sentence.
const MAX_NORMAL_AGE: Duration = Duration::from_secs(15);

/// The undelivered callbacks of one `callback_url`, across all replicas.
#[derive(Serialize, Deserialize)]
pub struct CallbackStatus {
    /// `None` for `outbox.callback_url`.
    pub caller: Option<String>,
    pub pending: u64,
    pub oldest_age_ms: u64,
    /// Why this replica's last attempt failed, if it did.
    pub last_error: Option<String>,
}

impl From<&CallbackSnapshot> for CallbackStatus {
    fn from(snapshot: &CallbackSnapshot) -> Self {
        Self {
            caller: snapshot.caller.clone(),
            pending: snapshot.pending_count,
            oldest_age_ms: snapshot.oldest_age.as_millis().try_into().unwrap_or(u64::MAX),
            last_error: snapshot.last_error.clone().filter(|_| snapshot.pending_count > 0),
        }
    }
}

impl CallbackStatus {
    /// `None` unless callbacks fail or are late.
    pub(super) fn describe_problem(&self) -> Option<String> {
        let age = Duration::from_millis(self.oldest_age_ms);
        (self.last_error.is_some() || age > MAX_NORMAL_AGE).then(|| {
            let setting = match &self.caller {
                Some(caller) => format!("The callback_url of caller {caller}"),
                None => "outbox.callback_url".into(),
            };
            let callbacks = format_count(self.pending, "undelivered callback");
            let cause = self.last_error.as_ref().map_or_default(|cause| format!(" The last attempt failed: {cause}."));
            format!("{setting} has {callbacks}, the oldest from {} ago.{cause}", format_duration(age))
        })
    }
}
