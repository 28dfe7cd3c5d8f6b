//! The commands that modify the store. Each prints the number of affected requests.

use std::io::{self, Write, stdout};
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::sleep;

use super::filter::{Filter, sanitize_text};
use super::scan::{MessageMatch, Scan};
use crate::cli::error::CommandError;
use crate::config::Config;
use crate::outbox::store::{
    AttemptProgress, RequestFilter, RequestState, Row, SequenceRange, StateCounts, Store, StoreError,
};
use crate::outbox::{EncryptedStore, MAX_POLL_AGE, clock, get_requeued_expiry, may_repeat};
use crate::waspy::RetrySafety;

/// A process that waits for SQLite's write lock tries to take it every millisecond.
const WRITE_INTERVAL: Duration = Duration::from_millis(2);

pub async fn pause(store: &Store, filter: &Filter, config: &Config) -> Result<(), CommandError> {
    require_queued_state(filter, "paused")?;
    require_whole_flows(filter)?;
    let before = count_paused(store).await?;
    store.add_pause(&filter.to_request_filter()).await?;
    let count = count_paused(store).await?.saturating_sub(before);
    if config.outbox.get_postgres_url().is_none() {
        // A running proxy does not query SQLite for each message, and learns of the pause from its next poll.
        sleep(MAX_POLL_AGE).await;
    }
    Ok(writeln!(stdout(), "Paused {}. Those that arrive are held too, until `resume`.", format_request_count(count))?)
}

pub async fn resume(store: &Store, filter: &Filter) -> Result<(), CommandError> {
    require_queued_state(filter, "resumed")?;
    require_whole_flows(filter)?;
    let (before, request_filter) = (count_paused(store).await?, filter.to_request_filter());
    store.remove_pauses(&request_filter).await?;
    writeln!(stdout(), "Resumed {}.", format_request_count(before.saturating_sub(count_paused(store).await?)))?;
    let overlaps = |ours: &str, theirs: &str| ours.is_empty() || theirs.is_empty() || ours == theirs;
    for pause in store.get_overview(clock::now(), 0, 0).await?.pauses {
        if overlaps(&request_filter.template, &pause.template) && overlaps(&request_filter.caller, &pause.caller) {
            writeln!(stdout(), "A wider pause still holds; lift it with `resume {}`.", format_flags(&pause))?;
        }
    }
    Ok(())
}

/// Returns the number of requests that it selected.
pub async fn cancel(mut scan: Scan<'_>, is_dry_run: bool) -> Result<u64, CommandError> {
    require_queued_state(scan.filter, "cancelled")?;
    let (store, mut counts, mut mixed_count) = (&scan.store.store, StateCounts::default(), 0);
    if is_dry_run || scan.filter.has_message_conditions() {
        while let Some(rows) =
            next_changeable_rows(&mut scan, &mut mixed_count, |state| state == RequestState::Queued).await?
        {
            if is_dry_run {
                let get_state = |row: &Row| {
                    if row.progress.may_be_delivered() { RequestState::Unknown } else { RequestState::Cancelled }
                };
                rows.iter().for_each(|(row, _)| counts[get_state(row)] += 1);
                continue;
            }
            let cancel = |(row, _): &(Row, _)| {
                store.cancel_rows(SequenceRange::from_sequence(row.sequence), &scan.selection, clock::now())
            };
            throttle_write(try_join_all(rows.iter().map(cancel)))
                .await?
                .into_iter()
                .for_each(|added| counts.add(added));
        }
    } else {
        while let Some(range) = scan.next_range().await? {
            counts.add(throttle_write(store.cancel_rows(range, &scan.selection, clock::now())).await?);
        }
    }
    drop(scan);
    let (verb, ended) = if is_dry_run { ("Would cancel", "would end") } else { ("Cancelled", "ended") };
    writeln!(stdout(), "{verb} {}.", format_request_count(counts[RequestState::Cancelled]))?;
    if counts[RequestState::Unknown] > 0 {
        let count = format_request_count(counts[RequestState::Unknown]);
        writeln!(
            stdout(),
            "Waspy may have acted on {count} more, which {ended} as unknown unless a response still arrives."
        )?;
    }
    print_mixed_count(mixed_count)?;
    Ok(counts.total() + mixed_count)
}

/// Returns the number of requests that it selected.
pub async fn retry(mut scan: Scan<'_>, is_dry_run: bool, config: &Config) -> Result<u64, CommandError> {
    let (encrypted_store, selected_state) = (scan.store, scan.filter.state);
    if let Some(state @ (RequestState::Queued | RequestState::Sent)) = selected_state {
        return Err(format!("a request that is {} cannot be retried", state.name()).into());
    }
    // Cancelled and unknown requests are retried only if `--state` names them.
    let is_retried =
        |state| matches!(state, RequestState::Expired | RequestState::Rejected) || selected_state == Some(state);
    let (store, mut count, mut mixed_count) = (&encrypted_store.store, 0, 0);
    while let Some(rows) = next_changeable_rows(&mut scan, &mut mixed_count, is_retried).await? {
        let now = clock::now();
        let requeue = |(row, _): &(Row, _)| store.requeue_request(row, get_requeued_expiry(&row.flow, config, now));
        let results = if is_dry_run {
            vec![true; rows.len()]
        } else {
            throttle_write(try_join_all(rows.iter().map(requeue))).await?
        };
        for ((row, state), _) in rows.iter().zip(results).filter(|&(_, is_queued)| is_queued) {
            count += 1;
            if *state == RequestState::Unknown && may_deliver_twice(encrypted_store, row) {
                let warn = || {
                    writeln!(stdout(), "{} may be delivered twice: no Idempotency-Key protects it any more.", row.id)
                };
                scan.progress.suspend(warn)?;
            }
        }
    }
    drop(scan);
    writeln!(stdout(), "{} {} again.", if is_dry_run { "Would queue" } else { "Queued" }, format_request_count(count))?;
    print_mixed_count(mixed_count)?;
    Ok(count + mixed_count)
}

/// The next requests in a changeable state whose messages are all selected. A batch is changed whole or not at all, so
/// one that has other messages too is only counted in `mixed_count`.
async fn next_changeable_rows(
    scan: &mut Scan<'_>,
    mixed_count: &mut u64,
    is_changeable: impl Fn(RequestState) -> bool,
) -> Result<Option<Vec<(Row, RequestState)>>, StoreError> {
    let Some(mut rows) = scan.next_rows().await? else { return Ok(None) };
    rows.retain(|(row, state)| {
        let matched = if is_changeable(*state) { scan.match_messages(row) } else { MessageMatch::None };
        *mixed_count += u64::from(matched == MessageMatch::Some);
        matched == MessageMatch::All
    });
    Ok(Some(rows))
}

fn print_mixed_count(count: u64) -> io::Result<()> {
    match count {
        0 => Ok(()),
        1 => writeln!(stdout(), "Skipped 1 batch, which has other messages too."),
        _ => writeln!(stdout(), "Skipped {count} batches, which have other messages too."),
    }
}

/// The command-line flags that select `pause`.
pub fn format_flags(pause: &RequestFilter) -> String {
    let named = [("--template", &pause.template), ("--caller", &pause.caller)].into_iter();
    let flags =
        named.filter(|(_, name)| !name.is_empty()).map(|(flag, name)| format!("{flag} {}", sanitize_text(name)));
    flags.reduce(|first, second| format!("{first} {second}")).unwrap_or_else(|| "--all".into())
}

/// Sleeps after `write`, so that a running proxy's writes are not starved.
async fn throttle_write<T>(write: impl Future<Output = T>) -> T {
    let result = write.await;
    sleep(WRITE_INTERVAL).await;
    result
}

fn require_queued_state(filter: &Filter, verb: &str) -> Result<(), CommandError> {
    match filter.state {
        Some(state) if state != RequestState::Queued => Err(format!("only a queued request can be {verb}").into()),
        _ => Ok(()),
    }
}

fn require_whole_flows(filter: &Filter) -> Result<(), CommandError> {
    if filter.has_row_conditions() {
        return Err("a pause applies to a --template, a --caller or --all, and takes no other filter".into());
    }
    Ok(())
}

async fn count_paused(store: &Store) -> Result<u64, CommandError> {
    let flows = store.get_overview(clock::now(), 0, u32::MAX).await?.flows;
    Ok(flows.iter().filter(|stored| stored.paused).map(|stored| stored.counts[RequestState::Queued]).sum())
}

/// Waspy deduplicates only single messages, and only for 24 hours.
fn may_deliver_twice(encrypted_store: &EncryptedStore, row: &Row) -> bool {
    let safety = encrypted_store
        .decrypt_request(row)
        .map(|request| RetrySafety::from_request(&request.method, request.target.path(), &request.headers));
    let since = Some(row.progress.first_lost_attempt.unwrap_or(row.created));
    let progress = AttemptProgress { first_lost_attempt: since, ..row.progress };
    !safety.is_some_and(|safety| may_repeat(progress, safety, clock::now()))
}

fn format_request_count(count: u64) -> String {
    format!("{count} request{}", if count == 1 { "" } else { "s" })
}
