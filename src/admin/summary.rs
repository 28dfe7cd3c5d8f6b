//! Summarizes an account's state in sentences.

use std::time::Duration;

use super::callbacks::CallbackStatus;
use super::outbox::{BlockedFlowStatus, OutboxStatus, TemplateProgress};
use crate::account::AccountSnapshot;
use crate::config::Config;
use crate::outbox::store::RequestState;
use crate::schedule;
use crate::telemetry::{CallerStats, LossReason, LossStats, Stats};

/// The maximum number of sentences of one kind. `/status` lists every entry in its other fields.
pub(super) const MAX_SENTENCES_PER_KIND: usize = 3;

/// Returns at least one sentence, in order of urgency.
pub(super) fn summarize_account(
    AccountSnapshot { name, is_backend_up, state }: &AccountSnapshot,
    loss_sentences: impl Iterator<Item = String>,
    outbox: Option<&OutboxStatus>,
    config: &Config,
) -> Vec<String> {
    let waiting: usize = state.waiting.iter().sum();
    let stored: Vec<_> = outbox.into_iter().flat_map(|outbox| outbox.filter_by_account(name)).collect();
    let blocked = stored
        .iter()
        .flat_map(|row| row.blocked.iter().map(|blocked| describe_blocked(row.template.as_deref(), blocked)));
    let mut sentences: Vec<_> = blocked.take(MAX_SENTENCES_PER_KIND).collect();
    sentences.extend(loss_sentences.take(MAX_SENTENCES_PER_KIND));
    if let Some(problem) = outbox.and_then(|outbox| outbox.problem.as_ref()) {
        sentences.push(format!("The outbox gives no receipts at present: {}.", problem.trim_end_matches('.')));
    }
    match (state.outage_for.map(format_duration), state.failures_in_a_row) {
        // A probe needs a queued request's API key, so the outage may have ended unobserved.
        (Some(duration), _) if waiting == 0 => {
            sentences
                .push(format!("An outage of Waspy began {duration} ago. The next request will probe for recovery."));
        }
        (Some(duration), _) => {
            sentences.push(format!("Waspy has been down for {duration}. Requests stay queued until it recovers."))
        }
        (None, failures @ 2..) => sentences.push(format!("The last {failures} attempts failed.")),
        (None, _) => {}
    }
    if let Some(pause) = state.paused_for {
        sentences.push(format!("Waspy returned 429, so nothing is sent for another {}.", format_duration(pause)));
    }
    // While the outbox sends, the queue contains only a prefetched part of its backlog, and underestimates the drain
    // time.
    let (backlog, is_outbox_sending) = (describe_backlog(&stored, state), stored.iter().any(|row| is_sending(row)));
    if backlog.is_none() || (waiting > 0 && !is_outbox_sending) {
        sentences.push(describe_queue(waiting, state));
    }
    sentences.extend(backlog);
    sentences.extend(stored.iter().filter_map(|row| describe_closed_window(row)).take(MAX_SENTENCES_PER_KIND));
    sentences.extend(
        [RequestState::Expired, RequestState::Unknown].into_iter().filter_map(|end| describe_final_state(&stored, end)),
    );
    let callbacks = outbox.into_iter().flat_map(|outbox| &outbox.callbacks);
    sentences.extend(callbacks.filter_map(CallbackStatus::describe_problem).take(MAX_SENTENCES_PER_KIND));
    if state.external_usage > 0 {
        let (used, limit) = (state.external_usage, state.limit);
        sentences.push(format!("External usage, which bypasses this proxy, is about {used} of the limit of {limit}."));
    }
    if let (Some(false), Some(server)) = (is_backend_up, config.get_coordination_backend()) {
        sentences.push(format!("{server} is unreachable, so other replicas count as external usage."));
    }
    sentences
}

/// Names a flow whose circuit breaker is open, and Waspy's status and code.
pub fn describe_blocked(
    template: Option<&str>,
    BlockedFlowStatus { caller, status, code, queued }: &BlockedFlowStatus,
) -> String {
    let flow = template.map_or(format!("caller {caller}"), |name| format!("template {name} of caller {caller}"));
    let (subject, recovery) = match status {
        401 => ("the API key for", "it accepts that key, or another of the same listed caller"),
        _ => ("every stored request of", "it accepts one"),
    };
    let queued = format_count(*queued, "request");
    format!(
        "Waspy rejects {subject} {flow} with {status} {code}. That keeps {queued} queued, and sending resumes when {recovery}."
    )
}

/// The recently observed client timeout, and the setting that would avoid its errors.
pub(super) fn describe_timeouts(caller: &CallerStats, stats: &Stats) -> Option<String> {
    let (timeout_count @ 1.., latest) = (stats.count_recent_losses(&caller.timeouts), &caller.timeouts.latest) else {
        return None;
    };
    let remediation = latest.format_remediation(LossReason::Disconnected, &caller.name, stats);
    let (name, requests, seconds) =
        (&caller.name, format_count(timeout_count, "request"), latest.get_timeout_seconds());
    Some(format!(
        "Caller {name} timed out after {seconds} s on {requests} in the last {}. {remediation}",
        format_duration(stats.get_recent_period())
    ))
}

fn describe_queue(waiting: usize, state: &schedule::Snapshot) -> String {
    match waiting {
        0 => "Nothing is waiting.".into(),
        1 => format!("1 request is waiting{}.", format_drain_time(state.drain_time, state)),
        _ => format!("{waiting} requests are waiting{}.", format_drain_time(state.drain_time, state)),
    }
}

fn is_sending(TemplateProgress { completion, .. }: &TemplateProgress) -> bool {
    (completion.drain_time_ms.is_some() || completion.stalled) && completion.window_opens_at.is_none()
}

fn describe_closed_window(TemplateProgress { template, completion, .. }: &TemplateProgress) -> Option<String> {
    let opening = completion.format_time(completion.window_opens_at.as_ref()?, None);
    Some(format!("The send window of {} is closed until {opening}.", template.as_ref()?))
}

/// `None` if the outbox has nothing left to send.
fn describe_backlog(stored: &[&TemplateProgress], state: &schedule::Snapshot) -> Option<String> {
    let queued: u64 = stored.iter().map(|row| row.count(RequestState::Queued)).sum();
    let drain_time = stored.iter().filter_map(|row| row.completion.drain_time_ms).max().map(Duration::from_millis);
    let ending = match drain_time {
        _ if stored.iter().any(|row| !row.blocked.is_empty()) => ", some or all of which Waspy rejects".into(),
        _ if stored.iter().any(|row| row.completion.stalled) => ", but no attempt succeeds at present".into(),
        None if stored.iter().any(|row| row.paused) => ", but is paused".into(),
        None => String::new(),
        Some(_) if stored.iter().any(|row| row.paused && row.count(RequestState::Queued) > 0) => {
            ", and is partly paused".into()
        }
        Some(_) => format_drain_time(drain_time.max(state.drain_time), state),
    };
    (queued > 0).then(|| format!("The outbox has {} to send{ending}.", format_count(queued, "request")))
}

/// Empty during an outage, whose duration is unknown.
fn format_drain_time(drain_time: Option<Duration>, state: &schedule::Snapshot) -> String {
    let drain_time = drain_time.filter(|_| state.outage_for.is_none());
    drain_time.map_or_default(|time| format!(", and should be sent in about {}", format_duration(time)))
}

fn describe_final_state(stored: &[&TemplateProgress], end: RequestState) -> Option<String> {
    let (ended, end) = (stored.iter().map(|row| row.count(end)).sum(), end.name());
    let requests = format_count(ended, "stored request");
    (ended > 0).then(|| format!("{requests} ended {end}: see `waspy-proxy outbox list --state {end}`."))
}

pub(super) fn describe_loss_count(caller: &str, lost: u64, requests: u64, period: Duration) -> String {
    format!(
        "Caller {caller} lost {lost} of {} in the last {}.",
        format_count(requests, "request"),
        format_duration(period)
    )
}

/// Describes the latest loss only. Earlier ones may differ.
pub(super) fn describe_loss_reason(reason: LossReason, LossStats { latest, .. }: &LossStats) -> String {
    let template = latest.template.as_ref().map_or_default(|name| format!(", of the template {name},"));
    let outcome = match reason {
        LossReason::Disconnected => {
            format!("had no response when the client disconnected, after {} s", latest.get_timeout_seconds())
        }
        LossReason::Overloaded => "was refused".into(),
        LossReason::Unavailable => "could not be sent".into(),
        LossReason::OutcomeUnknown => "failed, though Waspy may have acted on it".into(),
    };
    let cause = latest.cause.as_ref().map_or_default(|cause| format!(" {cause}"));
    format!("The latest{template} {outcome}.{cause}")
}

/// Describes the tokens in use, which can exceed the attempts of the last window. `None` if all are free.
pub(super) fn describe_tokens(state: &schedule::Snapshot, used_in_window: u32) -> Option<String> {
    let (window, held) = (format_duration(state.window), state.limit.saturating_sub(state.tokens_free));
    let by_replicas = state.held_by_replicas.min(held);
    let recent = used_in_window.min(held - by_replicas);
    let holders = [
        (recent, format!("attempts that started in the last {window}")),
        (held - by_replicas - recent, "attempts that started a little earlier".into()),
        (by_replicas, "other replicas".into()),
    ];
    let holders: Vec<_> = holders
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, holder)| format!("{holder} hold {count}"))
        .collect();
    (held > 0)
        .then(|| format!("A token is released {window} after its attempt has ended. Now {}.", holders.join(", and ")))
}

pub(super) fn format_count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Formats `time` in one or two units, as in `90 s` or `2 h 5 min`.
pub fn format_duration(time: Duration) -> String {
    match time.as_secs() {
        0 => format!("{} ms", time.as_millis()),
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", (seconds + 30) / 60),
        seconds => format!("{} h {} min", seconds / 3600, seconds % 3600 / 60),
    }
}
