//! A stored request's expiry, which counts only the time during which its send window is open.
//!
//! The expiry is stored as a wall time, and its flow records the window that it was computed in. So it needs no update
//! while a window is closed or the proxy is down. When the settings change that window, each queued request keeps the
//! open time that it has left.

use super::clock::millis;
use super::context::OutboxContext;
use super::store::{ExpiryChange, Millis, RequestState, StoreError, StoredFlow};
use crate::classify::{CallerRegistry, TEMPLATE_SEPARATOR};
use crate::config::Config;
use crate::send_window::SendWindow;

/// The window in which the expiries of `flow` are computed. Until a change of the settings has been applied to its
/// backlog, that is the previous window. The configured one is preferred, since it needs no decoding.
pub fn get_expiry_window(flow: &StoredFlow, registry: &CallerRegistry) -> SendWindow {
    let configured = registry.get_send_window(&flow.template);
    if configured.encode() == flow.send_window { configured } else { flow.get_send_window() }
}

/// The expiry of a request of `flow` that is queued again at `now`. A batch has the shortest `expires` of its templates.
pub fn get_requeued_expiry(flow: &StoredFlow, config: &Config, now: Millis) -> Millis {
    let caller = config.callers.iter().find(|caller| flow.listed && caller.name == flow.caller);
    let caller_expires = caller.and_then(|caller| caller.expires);
    let lifetimes = flow.template.split(TEMPLATE_SEPARATOR).map(|name| config.get_expiry(name, caller_expires));
    flow.get_send_window().add_open_time(now, millis(lifetimes.min().unwrap_or(config.outbox.expires)))
}

/// Records the configured window of each backlog that has another one. Returns whether there was any.
pub async fn apply_window_changes(context: &OutboxContext, now: Millis) -> Result<bool, StoreError> {
    let (registry, mut writes) = (context.get_registry(), Vec::new());
    for stored in context.backlog.borrow_mut().iter_flows_mut().filter(|stored| stored.counts[RequestState::Queued] > 0)
    {
        let window = registry.get_send_window(&stored.flow.template);
        if window.encode() == stored.flow.send_window {
            continue;
        }
        tracing::debug!(template = &*stored.flow.template, "the send window of a backlog has changed");
        stored.expires = window.add_open_time(now, stored.flow.get_send_window().count_open_time(now..stored.expires));
        // The write takes its position at once, so exactly the requests that are admitted from here on follow it.
        let previous = std::mem::replace(&mut stored.flow.send_window, window.encode());
        writes.push(context.get_store().begin_window_change(&stored.flow, &previous, stored.expires));
    }
    let has_changes = !writes.is_empty();
    for write in writes {
        context.store.monitor_write(write).await?;
    }
    Ok(has_changes)
}

/// Converts a batch of expiries from their flow's previous window to its current one.
pub async fn convert_expiries(context: &OutboxContext, now: Millis) -> Result<(), StoreError> {
    let Some(stale) = context.store.monitor_read(context.get_store().list_stale_expiries()).await? else {
        return Ok(());
    };
    let convert = |&(sequence, old): &(i64, Millis)| {
        let remaining = stale.previous_window.count_open_time(now..old);
        (remaining > 0).then(|| ExpiryChange { sequence, old, new: stale.window.add_open_time(now, remaining) })
    };
    let changes = stale.expiries.iter().filter_map(convert);
    context.store.monitor_write(context.get_store().replace_expiries(&stale, changes)).await
}
