//! The outbox's part of `/status`: each template's request counts by state, and its completion time.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::callbacks::CallbackStatus;
use super::completion::CompletionStatus;
use crate::outbox::store::RequestState;
use crate::outbox::{BlockedFlow, Completion, OutboxSnapshot, TemplateCounts};
use crate::telemetry::{MAX_TEMPLATES, OTHER_TEMPLATES, sanitize_template_name};

/// Clients can send arbitrary API keys, so the number of blocked flows in a row is bounded.
const MAX_BLOCKED_COUNT: usize = 20;
const MAX_ERROR_CODE_COUNT: usize = 20;

/// The contents of the store, across all replicas.
#[derive(Serialize, Deserialize)]
pub struct OutboxStatus {
    /// Why the store currently accepts no requests.
    pub problem: Option<String>,
    /// The size that counts against `outbox.max_bytes`.
    pub bytes: u64,
    /// By account, then by name.
    pub templates: Vec<TemplateProgress>,
    /// One for each `callback_url`.
    #[serde(default)]
    pub callbacks: Vec<CallbackStatus>,
}

/// The stored requests of one template on one account.
#[derive(Default, Serialize, Deserialize)]
pub struct TemplateProgress {
    pub account: String,
    /// `None` for requests other than template messages.
    pub template: Option<String>,
    /// By state.
    pub requests: BTreeMap<String, u64>,
    pub paused: bool,
    #[serde(flatten)]
    pub completion: CompletionStatus,
    pub blocked: Vec<BlockedFlowStatus>,
    /// The most frequent first.
    pub rejections: Vec<RejectionCount>,
}

/// How many requests ended `rejected` with one error code. The code is empty if Waspy gave none.
#[derive(Serialize, Deserialize)]
pub struct RejectionCount {
    pub code: String,
    pub count: u64,
}

/// A caller's requests of one template that stay queued, because Waspy rejects each with the same error.
#[derive(Serialize, Deserialize)]
pub struct BlockedFlowStatus {
    pub caller: String,
    pub status: u16,
    pub code: String,
    pub queued: u64,
}

impl From<&BlockedFlow> for BlockedFlowStatus {
    fn from(BlockedFlow { caller, error, queued_count }: &BlockedFlow) -> Self {
        Self { caller: caller.clone(), status: error.status, code: error.code.clone(), queued: *queued_count }
    }
}

impl OutboxStatus {
    /// The `MAX_TEMPLATES` templates with the most queued requests get a row each. An account's others share one.
    pub(super) fn new(snapshot: &OutboxSnapshot) -> Self {
        let mut stored: Vec<_> = snapshot.templates.iter().collect();
        stored.sort_by_key(|template| Reverse((template.counts[RequestState::Queued], template.counts.total())));
        let mut rows = BTreeMap::new();
        for (index, stored) in stored.into_iter().enumerate() {
            let label =
                |name| if index < MAX_TEMPLATES { sanitize_template_name(name).into() } else { OTHER_TEMPLATES.into() };
            let (account, template) = (&stored.account, stored.template.as_deref().map(label));
            rows.entry((account, template)).or_insert_with(Vec::new).push(stored);
        }
        let rows = rows.into_iter().map(|((account, template), stored)| TemplateProgress {
            account: account.clone(),
            template,
            ..TemplateProgress::sum(&stored)
        });
        Self {
            problem: snapshot.problem.clone(),
            bytes: snapshot.bytes,
            templates: rows.collect(),
            callbacks: snapshot.callbacks.iter().map(CallbackStatus::from).collect(),
        }
    }

    pub(super) fn filter_by_account<'a>(&'a self, account: &'a str) -> impl Iterator<Item = &'a TemplateProgress> {
        self.templates.iter().filter(move |row| row.account == account)
    }
}

impl TemplateProgress {
    /// One row for all of `templates`, without an account or a name.
    pub fn sum(templates: &[&TemplateCounts]) -> Self {
        let (mut row, mut completion) = (Self::default(), Completion::default());
        for stored in templates {
            row.add(stored);
            completion.merge(&stored.completion);
        }
        Self { completion: (&completion).into(), ..row }
    }

    fn add(&mut self, stored: &TemplateCounts) {
        for state in RequestState::ALL {
            *self.requests.entry(state.name().into()).or_default() += stored.counts[state];
        }
        self.paused |= stored.paused;
        let mut counts = stored.rejections.clone();
        self.rejections.drain(..).for_each(|RejectionCount { code, count }| *counts.entry(code).or_default() += count);
        self.rejections.extend(counts.into_iter().map(|(code, count)| RejectionCount { code, count }));
        self.rejections.sort_by_key(|rejection| Reverse(rejection.count));
        self.rejections.truncate(MAX_ERROR_CODE_COUNT);
        self.blocked
            .extend(stored.blocked.iter().take(MAX_BLOCKED_COUNT - self.blocked.len()).map(BlockedFlowStatus::from));
    }

    pub fn count(&self, state: RequestState) -> u64 {
        self.requests.get(state.name()).copied().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::outbox::store::StateCounts;

    #[test]
    fn row_count_is_bounded_and_largest_backlog_keeps_its_name() {
        let stored = |queued| {
            let mut counts = StateCounts::default();
            counts[RequestState::Queued] = queued;
            let template = Some(format!("promo\n{queued}"));
            TemplateCounts { account: "default".into(), template, counts, ..TemplateCounts::default() }
        };
        let status = OutboxStatus::new(&OutboxSnapshot {
            templates: (1..=60).map(stored).collect(),
            ..OutboxSnapshot::default()
        });
        let queued = |name| status.templates.iter().find(|row| row.template.as_deref() == Some(name));
        assert_eq!(status.templates.len(), MAX_TEMPLATES + 1);
        assert_eq!(["promo?60", "other"].map(|name| queued(name).unwrap().count(RequestState::Queued)), [60, 55]);
    }
}
