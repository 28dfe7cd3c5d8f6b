//! Acts on the deduplication index's decision: a duplicate waits for its original, and gets that one's result.

use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};
use uuid::Uuid;

use super::dedup::Decision;
use super::outcome::{DispatchError, Outcome};
use super::policy::StorePolicy;
use super::request::Dispatch;
use crate::classify::DuplicateRule;
use crate::outbox::StoredRow;
use crate::outbox::store::{RequestState, StoreError};
use crate::schedule::{GeneratedKey, JobError, JobOutcome, JobStats, KeyStatus, LostAttempts};
use crate::waspy::{CallKind, UpstreamResponse};

/// How often the row of an original that is in flight is read.
const ROW_POLL_INTERVAL: Duration = Duration::from_millis(100);

pub enum Resolution {
    /// The request must be sent, under this key and after these attempts.
    Send(Option<GeneratedKey>, Option<LostAttempts>),
    Respond(Outcome, JobStats),
    /// Its client has disconnected, and nothing is left to do for it.
    Drop,
}

/// Decides whether the request is a duplicate, and if so waits for its outcome.
pub async fn resolve_duplicate(dispatch: &Dispatch) -> Resolution {
    loop {
        let (decision, reason) =
            dispatch.context.index.borrow_mut().decide(dispatch.now(), &mut dispatch.ticket.borrow_mut());
        if let Some(reason) = reason {
            tracing::debug!(request_id = &*dispatch.id, reason, "taken for a duplicate");
            // Its client may have disconnected before it was known whose duplicate it is.
            if !dispatch.is_client_waiting() {
                dispatch.write_ack_state();
            }
        }
        if let Decision::Send { key, lost_attempts } = decision {
            return Resolution::Send(key, lost_attempts);
        }
        // Boxed, as it is large and rare.
        if let Some(resolution) = Box::pin(follow_decision(dispatch, decision)).await {
            return resolution;
        }
    }
}

/// Returns `None` if the index must decide again.
async fn follow_decision(dispatch: &Dispatch, decision: Decision) -> Option<Resolution> {
    match decision {
        Decision::Send { key, lost_attempts } => return Some(Resolution::Send(key, lost_attempts)),
        Decision::Replay { response, key } => return Some(build_replay(response, key)),
        Decision::Unknown => return Some(build_unknown(DispatchError::OriginalUnknown)),
        Decision::Stored(id) => return follow_stored(dispatch, id).await,
        Decision::VerifyApiKey => return verify_api_key(dispatch).await,
        Decision::Undecided(until) => sleep_until(dispatch.get_account().to_instant(until)).await,
        Decision::WaitForOriginal => {
            // Without a client it matters only if the original, whose own client still waits, is about to fail.
            let is_needed = dispatch.policy != StorePolicy::Never && dispatch.ticket.borrow().has_connected_client();
            if !dispatch.is_client_waiting() && !is_needed {
                return Some(Resolution::Drop);
            }
            let record = dispatch.ticket.borrow().get_record();
            tokio::select! {
                biased;
                () = record.changed.notified() => {}
                () = dispatch.wait_for_disconnect(), if dispatch.is_client_waiting() => {}
                () = sleep_until(dispatch.get_deadline()) => return Some(build_unknown(DispatchError::OriginalPending)),
            }
        }
    }
    None
}

/// Responds from the stored original. If that has ended undelivered it is requeued, so that there is only ever one
/// request to deliver.
async fn follow_stored(dispatch: &Dispatch, id: Uuid) -> Option<Resolution> {
    let receipt = || Some(Resolution::Respond(Outcome::Stored { id, is_duplicate: true }, JobStats::default()));
    let send_anew = || {
        dispatch.context.index.borrow_mut().on_stored_undelivered(&mut dispatch.ticket.borrow_mut(), id);
        dispatch.storable.get().inspect(|storable| storable.delete_key(id));
        None
    };
    let (rule, is_auto) = (dispatch.classification.duplicate_rule, !matches!(dispatch.policy, StorePolicy::After(_)));
    let storable = dispatch.prepare_storable().await;
    // If its state cannot be read, a receipt is still true, and nothing is sent twice.
    let (Some(storable), Ok(row)) = (storable, dispatch.context.outbox.find_row(id).await) else { return receipt() };
    let Some(row) = row else { return send_anew() };
    let (state, _) = row.get_state();
    let is_foreign = !row.is_sent_for(&dispatch.classification.identity);
    if is_foreign && !dispatch.ticket.borrow().is_api_key_verified {
        return verify_api_key(dispatch).await;
    }
    let replay = || {
        row.get_response()
            .map(|stored| build_replay(UpstreamResponse::from_json(stored.status, stored.body, true), None))
    };
    let is_changed = match state {
        RequestState::Sent => return replay().or_else(receipt),
        // Waspy too replays a rejection under the client's own key.
        RequestState::Rejected if rule == DuplicateRule::OwnKey => return replay().or_else(receipt),
        // By default the client gets Waspy's own response, and a batch that may not have arrived is not suppressed.
        RequestState::Rejected if is_auto && rule == DuplicateRule::Keyless => return send_anew(),
        RequestState::Unknown
            if is_auto && rule == DuplicateRule::Keyless && dispatch.classification.flow.kind == CallKind::Batch =>
        {
            return send_anew();
        }
        RequestState::Unknown => return Some(build_unknown(DispatchError::OriginalUnknown)),
        _ if is_foreign && !row.row.progress.may_be_delivered() => row.adopt_api_key(storable).await.map(|_| false),
        // The attempt may get a 401, after which the row needs this request's API key.
        RequestState::Queued
            if is_foreign
                && row.has_undecided_attempt()
                && Instant::now() + ROW_POLL_INTERVAL < dispatch.get_deadline() =>
        {
            sleep(ROW_POLL_INTERVAL).await;
            Ok(false)
        }
        RequestState::Queued if !dispatch.is_client_waiting() => return Some(Resolution::Drop),
        RequestState::Queued if wait_for_attempt(dispatch, &row).await => Ok(false),
        RequestState::Queued => row.extend_expiry(storable).await,
        RequestState::Rejected | RequestState::Expired | RequestState::Cancelled => row.requeue(storable).await,
    };
    match is_changed {
        Ok(true) => receipt(),
        Ok(false) => None,
        Err(StoreError::Uncertain(_)) => Some(build_unknown(DispatchError::MayBeStored)),
        Err(_) if state == RequestState::Queued => Some(build_unknown(DispatchError::OriginalPending)),
        Err(_) => Some(Resolution::Respond(Outcome::Failed(DispatchError::StoreFailing), JobStats::default())),
    }
}

/// Waits a moment if the original is in flight and the client has time for that. Returns whether it did.
async fn wait_for_attempt(dispatch: &Dispatch, row: &StoredRow) -> bool {
    let max_wait = dispatch.max_wait * 9 / 10;
    let max_wait = if let StorePolicy::After(delay) = dispatch.policy { delay.min(max_wait) } else { max_wait };
    let must_wait = row.is_in_flight() && dispatch.now() + ROW_POLL_INTERVAL < dispatch.arrived + max_wait;
    if must_wait {
        // It will not be sent itself, so later messages to its recipient need not wait for it.
        dispatch.release_lock(true);
        sleep(ROW_POLL_INTERVAL).await;
    }
    must_wait
}

/// Has Waspy confirm the request's API key, before the request learns of another sender's `once` message.
async fn verify_api_key(dispatch: &Dispatch) -> Option<Resolution> {
    let (account, identity) = (dispatch.get_account(), &dispatch.classification.identity);
    if let Some(JobOutcome { result, stats }) = dispatch.check_api_key_if(KeyStatus::Unknown).await {
        let outcome = match result {
            Ok(response) if response.error.is_none() => None,
            Ok(response) if !response.may_be_delivered() => Some(Outcome::Response(response)),
            Ok(_) => Some(Outcome::Failed(DispatchError::Job(JobError::Outage(Duration::ZERO, None)))),
            Err(error) => Some(Outcome::Failed(DispatchError::Job(error))),
        };
        if let Some(outcome) = outcome {
            return Some(Resolution::Respond(outcome, JobStats { may_be_delivered: false, ..stats }));
        }
    }
    let mut ticket = dispatch.ticket.borrow_mut();
    if account.get_key_status(identity.key) == KeyStatus::Rejected {
        dispatch.context.index.borrow_mut().detach(&mut ticket, dispatch.is_client_waiting());
    } else {
        ticket.is_api_key_verified = true;
    }
    None
}

fn build_replay(response: UpstreamResponse, key: Option<GeneratedKey>) -> Resolution {
    let stats = JobStats { key, may_be_delivered: response.may_be_delivered(), ..JobStats::default() };
    Resolution::Respond(Outcome::Response(response), stats)
}

fn build_unknown(error: DispatchError) -> Resolution {
    Resolution::Respond(Outcome::Failed(error), JobStats { may_be_delivered: true, ..JobStats::default() })
}
