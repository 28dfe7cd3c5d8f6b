//! The task of one request, which no client can cancel. It ends when the request has been sent, stored, resolved as a
//! duplicate, or rejected.

use std::pin::{Pin, pin};
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use http::StatusCode;
use tokio::sync::watch;
use tokio::time::{Sleep, sleep};

use super::duplicate::{Resolution, resolve_duplicate};
use super::job::{build_job, enqueue_job};
use super::kept::KeptRequest;
use super::lookup::{is_behind_stored, look_up};
use super::outcome::{DispatchError, Outcome};
use super::policy::StorePolicy;
use super::request::{ClientState, Dispatch};
use super::transfer::{StoreReason, Transfer, record_sent_message, transfer_to_outbox};
use crate::account::JobUpdate;
use crate::classify::DuplicateRule;
use crate::config::Priority;
use crate::outbox::{AdmissionError, Lookup, is_pileup};
use crate::schedule::{
    GeneratedKey, JobError, JobOutcome, JobStats, KeyStatus, LostAttempts, SuspendPolicy, SuspendedJob,
};
use crate::telemetry::MIN_CLIENT_TIMEOUT;
use crate::waspy::{CallKind, RetrySafety};

/// The minimum and maximum interval between checks of whether a recipient's stored messages have been sent.
const MIN_RECIPIENT_POLL_INTERVAL: Duration = Duration::from_millis(25);
const MAX_RECIPIENT_POLL_INTERVAL: Duration = Duration::from_millis(500);

pub async fn run_dispatch(dispatch: Rc<Dispatch>) {
    let lookup = look_up(&dispatch).await;
    match resolve_duplicate(&dispatch).await {
        Resolution::Send(key, lost_attempts) => Sending::new(&dispatch, key, lost_attempts).run(&lookup).await,
        Resolution::Respond(outcome, stats) => dispatch.respond(outcome, stats).await,
        Resolution::Drop => {}
    }
    dispatch.job.borrow().cancel();
    // A message that leaves the lock early must not let the next one past those before it.
    dispatch.acquire_lock().await;
    dispatch.release_lock(false);
}

/// A request that needs an attempt of its own.
struct Sending<'a> {
    dispatch: &'a Dispatch,
    /// What it has inherited from its original.
    key: Option<GeneratedKey>,
    lost_attempts: Option<LostAttempts>,
    /// It has no client, could not be stored, and waits in memory until it expires.
    kept: Option<KeptRequest>,
    /// Whether its send window is open, while a change of that is awaited.
    window_state: Option<watch::Receiver<bool>>,
    /// Its waiting client has been recorded in the store, for the other replicas.
    is_announced: bool,
}

#[expect(clippy::large_enum_variant, reason = "it is only ever a local variable")]
enum Event {
    Job(JobUpdate),
    Store(StoreReason),
    /// No stored message to its recipient is ahead of it.
    Unblock,
    Announce,
    /// Its send window has closed, or has opened if the request was waiting for that.
    WindowChanged,
}

impl<'a> Sending<'a> {
    fn new(dispatch: &'a Dispatch, key: Option<GeneratedKey>, lost_attempts: Option<LostAttempts>) -> Self {
        let job = dispatch.job.borrow();
        if lost_attempts.is_some() || job.get_stats().is_some_and(|stats| stats.key != key) {
            job.inherit_attempts(key, lost_attempts);
        }
        let window_state = dispatch.window_guard.as_ref().and_then(|guard| guard.subscribe());
        Self { dispatch, key, lost_attempts, kept: None, window_state, is_announced: false }
    }

    fn is_awaiting_window(&self) -> bool {
        self.kept.as_ref().is_some_and(KeptRequest::is_awaiting_window)
    }

    async fn run(mut self, lookup: &Lookup) {
        let dispatch = self.dispatch;
        let mut pending_reason = self.get_reason_on_arrival(lookup);
        let (mut predecessors, mut is_blocked) = (pin!(wait_for_predecessors(dispatch, lookup, false)), true);
        let mut awaits_disconnect = dispatch.policy.may_store();
        let mut announce_timer = self.create_announce_timer();
        loop {
            let (job, is_awaiting_window) = (dispatch.get_job(), self.is_awaiting_window());
            let event = match pending_reason.take() {
                Some(reason) => Event::Store(reason),
                None => tokio::select! {
                    biased;
                    update = job.receive_update() => Event::Job(update),
                    () = dispatch.wait_for_disconnect(), if awaits_disconnect => Event::Store(StoreReason::Disconnected),
                    () = wait_for_window(&mut self.window_state, is_awaiting_window) => Event::WindowChanged,
                    event = &mut predecessors, if is_blocked && !is_awaiting_window => {
                        is_blocked = false;
                        event
                    }
                    Some(()) = OptionFuture::from(announce_timer.as_mut()) => Event::Announce,
                },
            };
            let reason = match event {
                Event::Store(reason) => reason,
                Event::Job(JobUpdate::Suspended) => StoreReason::CannotStartInTime,
                Event::Unblock => {
                    job.unblock();
                    continue;
                }
                Event::WindowChanged if is_awaiting_window => {
                    self.kept.iter_mut().for_each(|kept| kept.on_window_opened(dispatch));
                    if !is_blocked {
                        job.unblock();
                    }
                    continue;
                }
                // An attempt in flight completes, and the `WindowGuard` cancels a retry.
                Event::WindowChanged if job.get_stats().is_none_or(|stats| stats.may_be_delivered) => {
                    self.window_state = None;
                    continue;
                }
                Event::WindowChanged => StoreReason::OutsideSendWindow,
                Event::Announce => {
                    announce_timer = None;
                    self.announce();
                    continue;
                }
                Event::Job(JobUpdate::DeadlineExceeded) => {
                    // Without stats the job has ended since, and its outcome is the next update.
                    if let Some(stats) = job.get_stats() {
                        dispatch.respond(Outcome::Failed(DispatchError::Job(JobError::StillInFlight)), stats).await;
                    }
                    continue;
                }
                Event::Job(JobUpdate::Finished(outcome)) => match self.finish(outcome).await {
                    Some(reason) => reason,
                    None => return,
                },
            };
            if reason == StoreReason::OutsideSendWindow && Box::pin(self.refuse_rejected_api_key()).await {
                return;
            }
            // Boxed, as it is large and rare.
            match Box::pin(transfer_to_outbox(dispatch, reason)).await {
                Transfer::Done => return self.on_left_memory(),
                Transfer::JobEnded => awaits_disconnect &= reason != StoreReason::Disconnected,
                Transfer::NotAdmitted(error) => {
                    if Box::pin(self.on_admission_error(error, reason, lookup)).await {
                        return;
                    }
                    awaits_disconnect = self.kept.is_none();
                    if reason == StoreReason::BehindRecipient {
                        predecessors.set(wait_for_predecessors(dispatch, lookup, true));
                        is_blocked = true;
                    } else if !is_blocked && !self.is_awaiting_window() {
                        dispatch.get_job().unblock();
                    }
                }
            }
        }
    }

    fn get_reason_on_arrival(&self, lookup: &Lookup) -> Option<StoreReason> {
        match () {
            () if self.window_state.as_ref().is_some_and(|is_open| !*is_open.borrow()) => {
                Some(StoreReason::OutsideSendWindow)
            }
            () if lookup.state.is_paused => Some(StoreReason::Paused),
            () if lookup.has_backlog && !lookup.is_flow_rejecting => Some(StoreReason::BehindBacklog),
            () => None,
        }
    }

    /// A client that times out may retry through another replica before this one has stored its request.
    fn create_announce_timer(&self) -> Option<Pin<Box<Sleep>>> {
        let dispatch = self.dispatch;
        let is_needed = dispatch.context.outbox.is_shared()
            && dispatch.storable.get().is_some()
            && dispatch.policy != StorePolicy::After(Duration::ZERO);
        is_needed.then(|| Box::pin(sleep(dispatch.arrived + MIN_CLIENT_TIMEOUT / 2 - dispatch.now())))
    }

    fn announce(&mut self) {
        let dispatch = self.dispatch;
        if let Some(storable) = dispatch
            .storable
            .get()
            .filter(|_| dispatch.is_client_waiting() && dispatch.ticket.borrow().may_get_duplicates())
        {
            storable.announce(dispatch.max_wait);
            self.is_announced = true;
        }
    }

    /// A request with a rejected API key is not stored, and outside its window it cannot be forwarded. So a read gets
    /// Waspy's 401 for its client, or shows that the key works again. Returns whether the request has ended.
    async fn refuse_rejected_api_key(&self) -> bool {
        let dispatch = self.dispatch;
        let stats = dispatch.get_job().get_stats().filter(|stats| stats.attempts == 0 && dispatch.is_client_waiting());
        let Some(stats) = stats else { return false };
        match dispatch.check_api_key_if(KeyStatus::Rejected).await.map(|outcome| outcome.result) {
            Some(Ok(response)) if response.status == StatusCode::UNAUTHORIZED => {
                self.on_finished(&JobOutcome { result: Err(JobError::Cancelled), stats });
                dispatch.respond(Outcome::Response(response), stats).await;
                true
            }
            _ => false,
        }
    }

    /// Rejects a request that could not be stored, or lets it wait in memory. Returns whether it has ended.
    async fn on_admission_error(&mut self, error: AdmissionError, reason: StoreReason, lookup: &Lookup) -> bool {
        let dispatch = self.dispatch;
        // Its attempt may have completed while the store was failing, and then that outcome applies.
        let Some(stats) = dispatch.get_job().get_stats() else { return false };
        // No attempt is in flight in either case. A request that may not be stored is here only because of its window.
        let is_idle = reason == StoreReason::OutsideSendWindow || !stats.may_be_delivered;
        let closed_window = dispatch
            .window_guard
            .as_ref()
            .filter(|guard| is_idle && (!guard.is_open() || !dispatch.policy.may_store()));
        let time_until_open = closed_window.map(|guard| guard.get_time_until_open());
        let may_be_kept = dispatch.policy.may_store() && !dispatch.is_client_waiting();
        let dispatch_error = match error {
            AdmissionError::WouldExpire(lateness) => Some(DispatchError::WouldExpire(lateness)),
            AdmissionError::Unavailable
                if let Some(wait) = time_until_open
                    && (wait.is_none() || !may_be_kept) =>
            {
                tracing::debug!(request_id = &*dispatch.id, "refused, since its send window is closed");
                Some(DispatchError::OutsideSendWindow(wait))
            }
            // One that Waspy may have acted on can only continue as it began.
            AdmissionError::Unavailable if lookup.state.is_paused && !stats.may_be_delivered => {
                Some(DispatchError::PausedAndUnstored)
            }
            AdmissionError::Unavailable => None,
        };
        if let Some(dispatch_error) = dispatch_error {
            let outcome = JobOutcome { result: Err(JobError::Cancelled), stats };
            self.on_finished(&outcome);
            dispatch.respond(Outcome::Failed(dispatch_error), stats).await;
            self.log_if_disconnected(&outcome);
            return true;
        }
        if !dispatch.is_client_waiting() && self.kept.is_none() {
            tracing::debug!(request_id = &*dispatch.id, "kept in memory, since it has no client and cannot be stored");
            dispatch.context.unstored_count.update(|count| count + 1);
            self.demote_pileup();
            self.kept = Some(KeptRequest::new(dispatch));
        }
        if time_until_open.is_some() && !self.is_awaiting_window() {
            tracing::debug!(request_id = &*dispatch.id, reason = "its send window is closed", "waiting");
            self.replace_job(None, stats);
            dispatch.get_job().suspend();
            self.kept.iter_mut().for_each(|kept| kept.on_window_closed(dispatch, self.lost_attempts));
            self.window_state = dispatch.window_guard.as_ref().and_then(|guard| guard.subscribe());
        }
        // After a disconnect, a full queue or a shutdown is a reason to try the store once more.
        let tries_again =
            matches!(reason, StoreReason::Disconnected | StoreReason::OutsideSendWindow) && dispatch.may_use_store();
        dispatch.get_job().resume(if tries_again { SuspendPolicy::OnOverload } else { SuspendPolicy::Never });
        false
    }

    /// Moves a request without a client to a bulk flow if many are kept in memory, as the outbox does with stored ones.
    /// Otherwise the backlog of an outage would delay the clients that are connected after it.
    fn demote_pileup(&mut self) {
        let dispatch = self.dispatch;
        if is_pileup(dispatch.context.unstored_count.get() as u64, &dispatch.context.registry.get().config)
            && let Some(SuspendedJob { stats, is_in_flight: false }) = dispatch.get_job().suspend()
        {
            self.replace_job(Some(Priority::Bulk), stats);
            dispatch.get_job().suspend();
        }
    }

    /// Gives the request a new, blocked job that continues the attempts in `stats`.
    fn replace_job(&mut self, priority_override: Option<Priority>, stats: JobStats) {
        let now = self.dispatch.now();
        let Dispatch { id, request, classification, arrived, max_wait, window_guard, .. } = self.dispatch;
        let mut job = build_job(request, classification, stats.key, SuspendPolicy::Never, now, *max_wait);
        job.flow.priority_override = priority_override.or(job.flow.priority_override);
        let job = enqueue_job(id, request, classification, job, window_guard.clone());
        let assumed = LostAttempts { first_start: *arrived, last_start: now, is_key_locked: false };
        (self.key, self.lost_attempts) = (stats.key, stats.lost_attempts.or(stats.may_be_delivered.then_some(assumed)));
        job.inherit_attempts(self.key, self.lost_attempts);
        self.dispatch.job.replace(job.into()).cancel();
    }

    /// Sends the job's outcome to the client. If that is a failure and the client has disconnected, the request
    /// gets a new job and a reason to be stored instead.
    async fn finish(&mut self, mut outcome: JobOutcome) -> Option<StoreReason> {
        let dispatch = self.dispatch;
        if outcome.stats.attempts == 0 {
            // Its job may have been rejected before it had inherited these.
            let stats = &mut outcome.stats;
            (stats.key, stats.lost_attempts, stats.may_be_delivered) =
                (self.key, self.lost_attempts, self.lost_attempts.is_some());
        }
        let stats = outcome.stats;
        if dispatch.window_guard.as_ref().is_some_and(|guard| guard.take_refusal()) {
            self.replace_job(None, stats);
            return Some(StoreReason::OutsideSendWindow);
        }
        let is_failure = outcome.result.as_ref().map_or(true, |response| !response.is_final());
        let is_repeatable = dispatch.request.retry_safety != RetrySafety::NonIdempotent || !stats.may_be_delivered;
        if !(is_failure && is_repeatable && dispatch.policy.may_store() && self.kept.is_none()) {
            self.on_finished(&outcome);
            self.log_if_disconnected(&outcome);
            self.respond_and_record(outcome).await;
            return None;
        }
        dispatch.respond(to_outcome(outcome), stats).await;
        if dispatch.wait_for_client().await == ClientState::Responded {
            self.on_finished(&JobOutcome { result: Err(JobError::Cancelled), stats });
            return None;
        }
        self.replace_job(None, stats);
        Some(StoreReason::Disconnected)
    }

    async fn respond_and_record(&self, outcome: JobOutcome) {
        let (dispatch, stats) = (self.dispatch, outcome.stats);
        let is_sent = outcome.result.as_ref().is_ok_and(|response| response.error.is_none());
        if let Some(storable) = dispatch.storable.get().filter(|_| is_sent) {
            dispatch.context.outbox.on_direct_success(storable);
        }
        let needs_record = match dispatch.classification.duplicate_rule {
            DuplicateRule::Once => true,
            // A duplicate may wait for the window until Waspy has forgotten the key.
            DuplicateRule::OwnKey => dispatch.window_guard.as_ref().is_some_and(|guard| guard.has_window()),
            DuplicateRule::Keyless | DuplicateRule::Never => false,
        };
        if is_sent && needs_record && dispatch.may_use_store() {
            let copy = JobOutcome { result: outcome.result.clone(), stats };
            dispatch.respond(to_outcome(outcome), stats).await;
            return Box::pin(record_sent_message(dispatch, &copy)).await;
        }
        dispatch.respond(to_outcome(outcome), stats).await;
    }

    fn on_finished(&self, outcome: &JobOutcome) {
        let dispatch = self.dispatch;
        dispatch.context.index.borrow_mut().on_finished(dispatch.now(), &mut dispatch.ticket.borrow_mut(), outcome);
        if let Some(storable) = dispatch.storable.get().filter(|_| self.is_announced) {
            storable.delete_key(storable.get_id());
        }
        if !matches!(outcome.result, Err(JobError::ShuttingDown)) {
            self.on_left_memory();
        }
    }

    fn on_left_memory(&self) {
        self.dispatch.context.unstored_count.update(|count| count - usize::from(self.kept.is_some()));
    }

    /// Logs the outcome, which the access log cannot include after a client disconnect.
    fn log_if_disconnected(&self, JobOutcome { result, stats }: &JobOutcome) {
        let Dispatch { context, classification, id, policy, .. } = self.dispatch;
        if *policy != StorePolicy::Never && self.dispatch.has_disconnected() {
            let labels = classification.identity.account.get_labels(&classification.identity.caller);
            let status =
                result.as_ref().ok().filter(|response| response.is_final()).map(|response| response.status.as_u16());
            context.stats.record_kept_request(labels, id, status, stats.attempts, stats.may_be_delivered);
        }
    }
}

fn to_outcome(outcome: JobOutcome) -> Outcome {
    outcome.result.map_or_else(|error| Outcome::Failed(DispatchError::Job(error)), Outcome::Response)
}

/// Waits until the window's state is `is_open`, or forever without a window. It is cancel-safe.
async fn wait_for_window(state: &mut Option<watch::Receiver<bool>>, is_open: bool) {
    match state {
        // Boxed, as it is large and rare.
        Some(state) => _ = Box::pin(state.wait_for(|&current| current == is_open)).await,
        None => std::future::pending().await,
    }
}

/// Waits until no earlier message to the request's recipient is stored, or is yet to be. Under a duration the request
/// is stored behind that one instead, unless that `was_refused`.
async fn wait_for_predecessors(dispatch: &Dispatch, lookup: &Lookup, was_refused: bool) -> Event {
    let was_predecessor_stored = dispatch.acquire_lock().await;
    let may_be_behind = was_refused || was_predecessor_stored || lookup.is_behind_stored();
    if !may_be_behind || dispatch.classification.flow.kind == CallKind::Batch {
        return Event::Unblock;
    }
    Box::pin(async {
        let Some(storable) = dispatch.prepare_storable().await else { return Event::Unblock };
        let (mut interval, mut has_checked_key) = (MIN_RECIPIENT_POLL_INTERVAL, false);
        while is_behind_stored(dispatch, storable).await {
            if matches!(dispatch.policy, StorePolicy::After(_)) && !was_refused {
                return Event::Store(StoreReason::BehindRecipient);
            }
            if interval == MIN_RECIPIENT_POLL_INTERVAL {
                tracing::debug!(
                    request_id = &*dispatch.id,
                    reason = "an earlier message to its recipient is stored",
                    "waiting"
                );
            }
            // The stored message is sent under this request's API key once Waspy has accepted that.
            if !has_checked_key && dispatch.context.outbox.has_rejected_sibling(storable) {
                has_checked_key = true;
                dispatch.check_api_key_if(KeyStatus::Unknown).await;
            }
            // If Waspy rejects this request's own key, it is forwarded, so that its client gets the 401.
            if dispatch.get_account().get_key_status(dispatch.classification.identity.key) == KeyStatus::Rejected
                && dispatch.is_client_waiting()
            {
                break;
            }
            sleep(interval).await;
            interval = MAX_RECIPIENT_POLL_INTERVAL.min(interval * 2);
        }
        Event::Unblock
    })
    .await
}
