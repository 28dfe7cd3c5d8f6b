//! Moves a request from the scheduler to the outbox. Every reason to store takes this one path.

use std::pin::pin;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::dedup::AckState;
use super::outcome::{DispatchError, Outcome};
use super::request::Dispatch;
use crate::outbox::{AdmissionError, Committed, StoreOptions};
use crate::schedule::{JobOutcome, JobStats, KeyStatus, SuspendedJob};
use crate::waspy::CallKind;

/// However short its `max_wait`, a client whose request is being committed waits this long for the result.
const MIN_COMMIT_WAIT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreReason {
    Disconnected,
    /// The scheduler has suspended it.
    CannotStartInTime,
    Paused,
    OutsideSendWindow,
    BehindBacklog,
    BehindRecipient,
}

impl StoreReason {
    fn describe(self) -> &'static str {
        match self {
            Self::Disconnected => "its client disconnected",
            Self::CannotStartInTime => "it cannot start in time, the queue is full, or the proxy is shutting down",
            Self::Paused => "its template or caller is paused",
            Self::OutsideSendWindow => "its send window is closed",
            Self::BehindBacklog => "its flow has a stored backlog",
            Self::BehindRecipient => "an earlier message to its recipient is stored",
        }
    }
}

pub enum Transfer {
    /// The outbox has the request, and its client has its outcome.
    Done,
    /// Its job ended before it could be stored.
    JobEnded,
    /// Nothing was stored, and its job is suspended.
    NotAdmitted(AdmissionError),
}

/// For how much open time a request may still be sent. Without a receipt its client has seen an error, and after a
/// long outage customers must not get hours of stale replies and codes.
pub fn get_lifetime(dispatch: &Dispatch) -> Duration {
    let config = &dispatch.context.registry.get().config;
    let lifetime = dispatch.classification.overrides.expires.unwrap_or(config.outbox.expires);
    let is_full = dispatch.is_client_waiting()
        || dispatch.enqueued.is_campaign
        || dispatch.classification.flow.kind == CallKind::Batch;
    if is_full { lifetime } else { lifetime.min(config.outbox.disconnect_expires) }
}

pub async fn transfer_to_outbox(dispatch: &Dispatch, reason: StoreReason) -> Transfer {
    let (outbox, job, not_admitted) =
        (&dispatch.context.outbox, dispatch.get_job(), Transfer::NotAdmitted(AdmissionError::Unavailable));
    if job.suspend().is_none() {
        return Transfer::JobEnded;
    }
    // A client must receive Waspy's rejection of its API key.
    if !dispatch.may_use_store()
        || dispatch.get_account().get_key_status(dispatch.classification.identity.key) == KeyStatus::Rejected
    {
        return not_admitted;
    }
    let deadline = dispatch.get_deadline().max(Instant::now() + MIN_COMMIT_WAIT);
    if timeout_at(deadline, dispatch.acquire_lock()).await.is_err() {
        return not_admitted;
    }
    let Some(storable) = dispatch.prepare_storable().await else { return not_admitted };
    let Some(suspended) = job.suspend() else { return Transfer::JobEnded };
    let admitted = match outbox.writer.admit(storable, build_options(dispatch, suspended)) {
        Ok(admitted) => admitted,
        Err(error) => return Transfer::NotAdmitted(error),
    };
    let ack_state = dispatch.ticket.borrow().get_ack_state();

    let mut commit = pin!(outbox.writer.commit(&admitted, || dispatch.release_lock(true)));
    let committed = match timeout_at(deadline, &mut commit).await {
        Ok(committed) => committed,
        Err(_) => {
            dispatch
                .respond(
                    Outcome::Failed(DispatchError::MayBeStored),
                    JobStats { may_be_delivered: true, ..suspended.stats },
                )
                .await;
            commit.await
        }
    };
    let (id, is_duplicate) = match committed {
        Committed::Stored => (storable.get_id(), false),
        Committed::Duplicate(id) => (id, true),
        Committed::Failed => return not_admitted,
    };
    tracing::debug!(request_id = &*dispatch.id, %id, reason = reason.describe(), "stored");
    job.cancel();
    dispatch.context.index.borrow_mut().on_stored(dispatch.now(), &dispatch.ticket.borrow(), id);
    if dispatch.ticket.borrow().get_ack_state() != ack_state {
        dispatch.write_ack_state();
    }
    if reason == StoreReason::Disconnected {
        outbox.log_stored_disconnect(storable);
    }
    dispatch
        .respond(Outcome::Stored { id, is_duplicate }, JobStats { may_be_delivered: false, ..suspended.stats })
        .await;
    if suspended.is_in_flight {
        outbox.sender.record_transferred_job(&admitted.claimed, &job.wait_for_outcome().await).await;
    }
    outbox.on_stored(storable);
    Transfer::Done
}

/// Adds a message that was sent without being stored, so that its duplicate is recognised after a restart or by another
/// replica.
pub async fn record_sent_message(dispatch: &Dispatch, outcome: &JobOutcome) {
    let (outbox, suspended) = (&dispatch.context.outbox, SuspendedJob { stats: outcome.stats, is_in_flight: true });
    let options = StoreOptions { has_client: false, ..build_options(dispatch, suspended) };
    if let Some(storable) = dispatch.prepare_storable().await
        && let Ok(admitted) = outbox.writer.admit(storable, options)
        && let Committed::Stored = outbox.writer.commit(&admitted, || {}).await
    {
        outbox.sender.record_transferred_job(&admitted.claimed, outcome).await;
    }
}

fn build_options(dispatch: &Dispatch, suspended: SuspendedJob) -> StoreOptions {
    let ticket = dispatch.ticket.borrow();
    let abandoned_at = match ticket.get_ack_state() {
        Some(AckState::Abandoned(time)) => Some(dispatch.get_account().to_instant(time)),
        _ => None,
    };
    StoreOptions {
        job: dispatch.enqueued,
        suspended,
        lifetime: get_lifetime(dispatch),
        has_client: dispatch.is_client_waiting(),
        has_duplicate_key: ticket.may_get_duplicates(),
        abandoned_at,
    }
}
