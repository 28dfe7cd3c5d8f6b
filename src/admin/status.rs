//! `/status`: the one document that the page and the `status` command both show.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::outbox::OutboxStatus;
use super::routes::RouteStatus;
use super::summary;
use crate::account::AccountSnapshot;
use crate::outbox::{Outbox, OutboxMode};
use crate::schedule;
use crate::telemetry::{AccountStats, CallerStats, RecentFailure, RequestResult, Stats, TemplateStats};

#[derive(Serialize, Deserialize)]
pub struct ProxyStatus {
    pub version: String,
    pub ready: bool,
    pub uptime_ms: u64,
    /// The time between two points of a history.
    pub history_step_ms: f64,
    pub accounts: Vec<AccountStatus>,
    /// What `outbox.after` amounts to: `auto`, `memory` (without a store), `duration` or `never`.
    pub outbox_mode: String,
    /// `None` while the outbox is unused.
    pub outbox: Option<OutboxStatus>,
}

#[derive(Serialize, Deserialize)]
pub struct AccountStatus {
    pub name: String,
    pub state: AccountState,
    /// The state in sentences, in order of urgency.
    pub summary: Vec<String>,
    /// Recent losses, in descending order of count.
    pub losses: Vec<LossStatus>,
    pub limit: u32,
    pub window_ms: u64,
    pub tokens_free: u32,
    /// A description of the tokens in use.
    pub tokens_note: Option<String>,
    pub in_flight: u32,
    pub held_by_replicas: u32,
    #[serde(rename = "outsiders")]
    pub external_usage: u32,
    /// Whether the coordination backend (Redis or PostgreSQL) is reachable. `None` without one.
    #[serde(rename = "redis_up")]
    pub is_backend_up: Option<bool>,
    pub waiting: usize,
    #[serde(rename = "through_in_ms")]
    pub drain_time_ms: Option<u64>,
    pub paused_for_ms: Option<u64>,
    pub outage_for_ms: Option<u64>,
    pub failures_in_a_row: u32,
    pub attempts: u64,
    pub retries: u64,
    pub probes: u64,
    pub rate_limited: u64,
    pub callers: Vec<CallerStatus>,
    pub templates: Vec<TemplateStatus>,
    pub routes: Vec<RouteStatus>,
    #[serde(rename = "ranks")]
    pub priority_classes: Vec<PriorityStatus>,
    pub recent_failures: Vec<FailureRow>,
    #[serde(rename = "outsiders_history")]
    pub external_usage_history: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AccountState {
    Ok,
    Queueing,
    Paused,
    Outage,
}

#[derive(Serialize, Deserialize)]
pub struct CallerStatus {
    pub name: String,
    /// Attempts in the last window.
    pub used: u32,
    pub attempts: u64,
    /// By result.
    pub requests: BTreeMap<String, u64>,
    /// Requests that received an error, or no response.
    pub failed: u64,
    /// The time until its latest disconnect from a message that is still sent, within the last five windows.
    pub client_timeout_ms: Option<u64>,
    /// The `outbox_after` with which it would have got a receipt instead.
    pub suggested_outbox_after_ms: Option<u64>,
    /// `used` over time, ending now. Empty if it was zero throughout.
    pub history: Vec<u32>,
}

/// The requests that one caller lost for one reason, over the last five windows.
#[derive(Serialize, Deserialize)]
pub struct LossStatus {
    pub caller: String,
    pub reason: String,
    pub lost: u64,
    /// All of that caller's requests that ended in the same time.
    pub requests: u64,
    /// The caller, the count and the reason, in sentences.
    pub summary: String,
    #[serde(rename = "cure")]
    pub remediation: String,
}

#[derive(Serialize, Deserialize)]
pub struct TemplateStatus {
    pub name: String,
    /// By result.
    pub requests: BTreeMap<String, u64>,
    pub failed: u64,
    /// This and `wait_ms` are of its latest queued request.
    #[serde(rename = "rank")]
    pub priority_class: Option<String>,
    pub wait_ms: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct PriorityStatus {
    pub name: String,
    pub waiting: usize,
    /// Of the requests that are currently queued.
    pub oldest_wait_ms: Option<u64>,
    /// The percentiles cover the class's latest requests, served or not, and its oldest queued request.
    pub median_wait_ms: Option<u64>,
    pub p95_wait_ms: Option<u64>,
    pub longest_wait_ms: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct FailureRow {
    pub time: String,
    pub request_id: String,
    pub caller: String,
    pub method: String,
    pub route: String,
    pub template: Option<String>,
    pub status: Option<u16>,
    pub result: String,
    pub cause: Option<String>,
    pub count: u64,
}

impl ProxyStatus {
    pub(super) fn new(ready: bool, accounts: &[AccountSnapshot], stats: &Stats, outbox: &Outbox) -> Self {
        let (mode, outbox) = (outbox.get_mode(), outbox.get_snapshot().as_ref().map(OutboxStatus::new));
        Self {
            version: env!("CARGO_PKG_VERSION").into(),
            ready,
            uptime_ms: to_millis(stats.get_uptime()),
            history_step_ms: stats.get_history_step().as_secs_f64() * 1000.0,
            accounts: accounts
                .iter()
                .map(|account| AccountStatus::new(account, stats, outbox.as_ref(), mode))
                .collect(),
            outbox_mode: mode.name().into(),
            outbox,
        }
    }
}

impl AccountStatus {
    fn new(snapshot: &AccountSnapshot, stats: &Stats, outbox: Option<&OutboxStatus>, mode: OutboxMode) -> Self {
        let (state_snapshot, counts) = (&snapshot.state, stats.get_account_mut(&snapshot.name));
        let waiting = state_snapshot.waiting.iter().sum();
        let state = match (state_snapshot.outage_for, state_snapshot.paused_for, waiting) {
            (Some(_), ..) => AccountState::Outage,
            (_, Some(_), _) => AccountState::Paused,
            (.., 1..) => AccountState::Queueing,
            _ => AccountState::Ok,
        };
        let losses = LossStatus::list_recent(&counts, stats);
        let callers: Vec<_> = counts.callers.iter().map(|caller| CallerStatus::new(caller, stats)).collect();
        let loss_sentences = losses.iter().map(|loss| format!("{} {}", loss.summary, loss.remediation));
        let mut summary = summary::summarize_account(snapshot, loss_sentences, outbox, &stats.config());
        summary.extend(
            counts
                .callers
                .iter()
                .filter_map(|caller| summary::describe_timeouts(caller, stats))
                .take(summary::MAX_SENTENCES_PER_KIND),
        );
        summary.extend(mode.get_warning().map(String::from));
        Self {
            name: snapshot.name.to_string(),
            state,
            summary,
            losses,
            limit: state_snapshot.limit,
            window_ms: to_millis(state_snapshot.window),
            tokens_free: state_snapshot.tokens_free,
            tokens_note: summary::describe_tokens(state_snapshot, callers.iter().map(|caller| caller.used).sum()),
            in_flight: state_snapshot.in_flight,
            held_by_replicas: state_snapshot.held_by_replicas,
            external_usage: state_snapshot.external_usage,
            is_backend_up: snapshot.is_backend_up,
            waiting,
            drain_time_ms: state_snapshot.drain_time.map(to_millis),
            paused_for_ms: state_snapshot.paused_for.map(to_millis),
            outage_for_ms: state_snapshot.outage_for.map(to_millis),
            failures_in_a_row: state_snapshot.failures_in_a_row,
            attempts: counts.callers.iter().map(|caller| caller.attempts).sum(),
            retries: counts.retries.values().sum(),
            probes: counts.probes,
            rate_limited: counts.rate_limited,
            callers,
            templates: counts.templates.iter().map(TemplateStatus::new).collect(),
            routes: RouteStatus::list_all(&counts, stats),
            priority_classes: schedule::PriorityClass::ALL
                .map(|priority_class| PriorityStatus::new(priority_class, state_snapshot, &counts))
                .into(),
            recent_failures: counts.failures.iter().map(FailureRow::new).collect(),
            external_usage_history: clear_if_all_zero(stats.get_external_usage_history(&counts)),
        }
    }
}

impl CallerStatus {
    fn new(caller: &CallerStats, stats: &Stats) -> Self {
        let history = stats.get_caller_history(caller);
        let totals =
            RequestResult::ALL.map(|result| caller.requests.values().map(|counts| counts[result as usize]).sum());
        let timeout = (stats.count_recent_losses(&caller.timeouts) > 0).then_some(&caller.timeouts.latest);
        Self {
            client_timeout_ms: timeout.map(|request| to_millis(request.elapsed)),
            suggested_outbox_after_ms: timeout.map(|request| to_millis(request.suggest_outbox_after())),
            name: caller.name.clone(),
            used: history.last().copied().unwrap_or_default(),
            attempts: caller.attempts,
            requests: map_by_result(totals),
            failed: count_failures(totals),
            history: clear_if_all_zero(history),
        }
    }
}

impl LossStatus {
    fn list_recent(counts: &AccountStats, stats: &Stats) -> Vec<Self> {
        let mut all = Vec::new();
        for caller in &counts.callers {
            for (&reason, losses) in &caller.losses {
                let (lost, requests) = (stats.count_recent_losses(losses), stats.count_recent_requests(caller));
                if lost > 0 {
                    let count_sentence =
                        summary::describe_loss_count(&caller.name, lost, requests, stats.get_recent_period());
                    all.push(Self {
                        caller: caller.name.clone(),
                        reason: reason.name().into(),
                        lost,
                        requests,
                        summary: format!("{count_sentence} {}", summary::describe_loss_reason(reason, losses)),
                        remediation: losses.latest.format_remediation(reason, &caller.name, stats),
                    });
                }
            }
        }
        all.sort_by_key(|loss| Reverse(loss.lost));
        all
    }
}

impl TemplateStatus {
    fn new((name, template): (&str, &TemplateStats)) -> Self {
        Self {
            name: name.into(),
            requests: map_by_result(template.requests),
            failed: count_failures(template.requests),
            priority_class: template.latest.map(|(priority_class, _)| priority_class.into()),
            wait_ms: template.latest.map(|(_, wait)| to_millis(wait)),
        }
    }
}

impl PriorityStatus {
    fn new(
        priority_class: schedule::PriorityClass,
        state_snapshot: &schedule::Snapshot,
        counts: &AccountStats,
    ) -> Self {
        let (name, waiting, oldest) = (
            priority_class.name(),
            state_snapshot.waiting[priority_class as usize],
            state_snapshot.oldest_wait[priority_class as usize],
        );
        let mut waits: Vec<_> = counts
            .priority_classes
            .get(name)
            .iter()
            .flat_map(|priority_class| &priority_class.recent_waits)
            .chain(&oldest)
            .collect();
        waits.sort_unstable();
        let percentile =
            |percent: usize| Some(to_millis(*waits[(waits.len() * percent).div_ceil(100).checked_sub(1)?]));
        Self {
            name: name.into(),
            waiting,
            oldest_wait_ms: oldest.map(to_millis),
            median_wait_ms: percentile(50),
            p95_wait_ms: percentile(95),
            longest_wait_ms: percentile(100),
        }
    }
}

impl FailureRow {
    fn new(failure: &RecentFailure) -> Self {
        Self {
            time: humantime::format_rfc3339_seconds(failure.at).to_string(),
            request_id: failure.request_id.clone(),
            caller: failure.caller.clone(),
            method: failure.method.into(),
            route: failure.route.into(),
            template: failure.template.clone(),
            status: failure.status,
            result: failure.result.name().into(),
            cause: failure.cause.clone(),
            count: failure.count,
        }
    }
}

fn map_by_result(counts: [u64; RequestResult::ALL.len()]) -> BTreeMap<String, u64> {
    RequestResult::ALL.map(|result| (result.name().into(), counts[result as usize])).into()
}

fn count_failures(counts: [u64; RequestResult::ALL.len()]) -> u64 {
    RequestResult::ALL.into_iter().zip(counts).filter(|(result, _)| result.is_failure()).map(|(_, count)| count).sum()
}

fn clear_if_all_zero(history: Vec<u32>) -> Vec<u32> {
    if history.iter().any(|&value| value > 0) { history } else { Vec::new() }
}

fn to_millis(duration: Duration) -> u64 {
    duration.as_millis() as u64
}
