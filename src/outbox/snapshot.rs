//! The outbox at one moment, for the admin pages and the commands. It contains only counts and names that may be shown.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::callback::CallbackSnapshot;
use super::completion::Completion;
use super::store::{FlowCounts, FlowError, RequestFilter, RequestState, StateCounts};

/// What `Outbox::get_snapshot` returns. It is at most a few seconds old.
#[derive(Clone, Debug, Default)]
pub struct OutboxSnapshot {
    /// Why there are no receipts at present: the store is missing, full or failing.
    pub problem: Option<String>,
    /// By account, then by template.
    pub templates: Vec<TemplateCounts>,
    /// By account: the requests that this process has finalised since it started. Unlike the store's, these never fall.
    pub ended: BTreeMap<String, StateCounts>,
    /// How much of `outbox.max_bytes` is taken.
    pub bytes: u64,
    /// One for each `callback_url`.
    pub callbacks: Vec<CallbackSnapshot>,
}

/// The stored requests of one template on one account.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TemplateCounts {
    pub account: String,
    /// `None` for all that has no template, such as chat. A mixed batch has its names joined by " + ".
    pub template: Option<String>,
    pub counts: StateCounts,
    /// A pause applies to all of it or to some of its callers.
    pub paused: bool,
    pub completion: Completion,
    pub blocked: Vec<BlockedFlow>,
    /// The number of its rejected requests by error code, which is empty where Waspy gave none.
    pub rejections: BTreeMap<String, u64>,
}

/// A flow whose circuit breaker is open.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BlockedFlow {
    pub caller: String,
    pub error: FlowError,
    pub queued_count: u64,
}

/// Sums the flows that match `filter` by account and template.
pub fn sum_by_template<'a>(
    flows: impl Iterator<Item = &'a FlowCounts>,
    filter: &RequestFilter,
    completions: &HashMap<i64, Completion>,
) -> Vec<TemplateCounts> {
    let mut templates = BTreeMap::<_, TemplateCounts>::new();
    for stored @ FlowCounts { flow, counts, .. } in flows.filter(|stored| filter.matches(&stored.flow)) {
        let sum = templates.entry((&flow.account, &flow.template)).or_insert_with(|| TemplateCounts {
            account: flow.account.clone(),
            template: flow.get_template_label(),
            ..TemplateCounts::default()
        });
        sum.counts.add(*counts);
        sum.paused |= stored.paused;
        stored.rejections.iter().for_each(|(code, count)| *sum.rejections.entry(code.clone()).or_default() += count);
        completions.get(&flow.id).inspect(|completion| sum.completion.merge(completion));
        let queued_count = counts[RequestState::Queued];
        sum.blocked.extend(flow.error.clone().map(|error| BlockedFlow {
            caller: flow.caller.clone(),
            error,
            queued_count,
        }));
    }
    templates.into_values().collect()
}
