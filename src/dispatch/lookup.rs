//! Looks a request up in the outbox before it is scheduled, and copies the result into the deduplication index.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::dedup::StoredOriginal;
use super::policy::StorePolicy;
use super::request::Dispatch;
use crate::outbox::store::StoredKey;
use crate::outbox::{BacklogCheck, Lookup, StorableRequest};
use crate::waspy::CallKind;

/// How long another process gets to record what has become of an identical request's client.
const PEER_WRITE_TIMEOUT: Duration = Duration::from_secs(2);
const PEER_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// An outbox that is not in use has nothing, and is not opened.
pub async fn look_up(dispatch: &Dispatch) -> Lookup {
    let outbox = &dispatch.context.outbox;
    if !dispatch.policy.may_store() || !outbox.is_in_use() {
        return Lookup::default();
    }
    Box::pin(async {
        let Some(storable) = dispatch.prepare_storable().await else { return Lookup::default() };
        let (started, queried_at) = (Instant::now(), dispatch.now());
        let lookup = loop {
            let lookup = outbox.writer.look_up(storable, get_backlog_check(dispatch)).await;
            // Its client is either about to be seen to disconnect, or is another one that means the message twice.
            let is_undecided = |key: &StoredKey| {
                let written_ago = key.abandoned.filter(|_| key.created.is_some()).map(|time| outbox.get_age(time));
                key.is_connected_elsewhere && written_ago.unwrap_or(started.elapsed()) < PEER_WRITE_TIMEOUT
            };
            if !lookup.state.keys.iter().any(is_undecided)
                || started.elapsed() > PEER_WRITE_TIMEOUT.min(dispatch.max_wait / 2)
            {
                break lookup;
            }
            sleep(PEER_POLL_INTERVAL).await;
        };
        dispatch.has_stored_abandoned.set(lookup.state.has_abandoned);
        if lookup.is_from_store {
            let now = dispatch.now();
            // A stored request whose process has not recorded its receipt by now has died, so its client had none.
            let convert = |key: &StoredKey| {
                let abandoned_at =
                    key.abandoned.filter(|_| !key.is_connected_here).map(|time| now - outbox.get_age(time));
                Some(StoredOriginal { id: key.id, arrived: now - outbox.get_age(key.created?), abandoned_at })
            };
            let stored: Vec<_> = lookup.state.keys.iter().filter_map(convert).collect();
            dispatch.context.index.borrow_mut().restore(now, &mut dispatch.ticket.borrow_mut(), &stored, queried_at);
        }
        lookup
    })
    .await
}

/// Whether an earlier message to the request's recipient is still stored, and can be expected to go.
pub async fn is_behind_stored(dispatch: &Dispatch, storable: &StorableRequest) -> bool {
    dispatch.context.outbox.writer.look_up(storable, BacklogCheck::None).await.is_behind_stored()
}

fn get_backlog_check(dispatch: &Dispatch) -> BacklogCheck {
    match (dispatch.policy, dispatch.classification.flow.kind) {
        (StorePolicy::After(delay), _) if !delay.is_zero() => BacklogCheck::AnyReady,
        (StorePolicy::Auto, CallKind::Template) => BacklogCheck::Campaign,
        // A reply is no part of a campaign of texts.
        (StorePolicy::Auto, CallKind::Chat) if dispatch.enqueued.is_campaign => BacklogCheck::Campaign,
        _ => BacklogCheck::None,
    }
}
