//! One stored request's job in the scheduler. The row is marked before each attempt, so that a crash leaves evidence.

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::rc::Rc;

use http::StatusCode;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::breaker::UnconfirmedRejection;
use super::outcome::{ClaimedRequest, is_final, may_repeat};
use super::signals::{FlowSignals, SenderContext};
use crate::account::{AttemptHook, JobHandle, Submission};
use crate::classify::{
    CallerRegistry, Classification, Identity, RequestPreferences, classify_request, get_retry_safety,
};
use crate::config::{Config, Priority};
use crate::outbox::clock::{millis, to_duration};
use crate::outbox::context::OutboxContext;
use crate::outbox::format::StoredRequest;
use crate::outbox::hashes::derive_retry_key;
use crate::outbox::store::{
    AttemptProgress, FencingToken, FlowError, Millis, ReadyRow, RequestState, Row, RowUpdate, StoredFlow,
};
use crate::schedule::{
    Attempt, AttemptError, AttemptResult, FlowId, GeneratedKey, Job, JobOutcome, KeyStatus, LostAttempts, Source,
    SuspendPolicy, may_be_delivered, may_leave_handler_running,
};
use crate::upstream::UpstreamRequest;
use crate::waspy::{
    ErrorBody, IDEMPOTENCY_KEY, Route, UpstreamResponse, is_recipient_error, read_printable_error_code,
};

/// Smaller requests are bounded by their number, so that chat never waits for memory.
const SMALL_REQUEST_BYTES: usize = 16 << 10;

/// The result that a delivery reports to its flow.
pub enum DeliveryResult {
    /// Waspy accepted the attempt that began at this time.
    Sent(Instant),
    /// The row is still queued.
    Rejected(Box<UnconfirmedRejection<UnconfirmedRequest>>),
    /// No evidence for or against a flow-wide rejection.
    Inconclusive,
}

/// What is needed to make a rejection final.
pub struct UnconfirmedRequest {
    pub token: FencingToken,
    pub flow: StoredFlow,
    pub update: RowUpdate,
    pub status: u16,
}

/// A request that its flow has chosen to send.
pub struct DeliveryTask {
    pub context: Rc<SenderContext>,
    pub signals: Rc<FlowSignals>,
    pub row: ReadyRow,
    /// How many more requests the flow has in the store.
    pub remaining_count: usize,
    /// Ends the delivery once no attempt is in flight.
    pub cancellation: CancellationToken,
}

impl DeliveryTask {
    pub async fn run(self) -> DeliveryResult {
        let SenderContext { memory, memory_permit_count, outbox, .. } = &*self.context;
        let permit_count = if self.row.byte_count > SMALL_REQUEST_BYTES { self.row.byte_count >> 10 } else { 0 };
        let permits = memory.acquire_many(permit_count.try_into().unwrap_or(u32::MAX).min(*memory_permit_count));
        let Some(permits) = self.cancellation.run_until_cancelled(permits).await else {
            return DeliveryResult::Inconclusive;
        };
        let result = self.load_and_send().await;
        drop(permits);
        if permit_count > 0 {
            mimalloc::collect(false);
        }
        if result.is_none() {
            // It stays loaded for a moment, or its flow would load it again and again.
            self.cancellation.run_until_cancelled(sleep(outbox.get_settings().get_scaled_second())).await;
        }
        result.unwrap_or(DeliveryResult::Inconclusive)
    }

    /// Returns `None` if it made no progress.
    async fn load_and_send(&self) -> Option<DeliveryResult> {
        let outbox = &self.context.outbox;
        let row = outbox.store.monitor_read(outbox.get_store().get_row(self.row.id)).await.ok()??;
        if row.state != RequestState::Queued
            || row.progress.not_before > Some(outbox.clock.now())
            || self.cancellation.is_cancelled()
        {
            return Some(DeliveryResult::Inconclusive);
        }
        // A remaining in-flight mark belongs to an attempt whose result was never recorded.
        let progress =
            AttemptProgress { has_lost_attempt: row.progress.may_be_delivered(), not_before: None, ..row.progress };
        let token = FencingToken::for_row(&row);
        let Some(stored) = outbox.store.get_opened().decrypt_request(&row) else {
            tracing::error!(id = row.id.to_string(), "a stored request is corrupt, and cannot be sent");
            let progress =
                AttemptProgress { not_before: Some(outbox.clock.now() + millis(outbox.get_max_backoff())), ..progress };
            outbox
                .update_row(token, &row.flow, RowUpdate::new(RequestState::Queued, progress, row.generation), None)
                .await;
            return Some(DeliveryResult::Inconclusive);
        };
        let registry = outbox.get_registry();
        let identity = identify_sender(&registry, &stored, &row.flow);
        // One that may be delivered keeps its API key, since Waspy may know its idempotency key only under that.
        let substitute = find_substitute_key(&identity, &row.flow);
        if let Some(authorization) = substitute.clone().filter(|_| !progress.may_be_delivered()) {
            outbox.store.monitor_write(outbox.store.get_opened().replace_api_key(&row, authorization)).await.ok()?;
            return Some(DeliveryResult::Inconclusive);
        }
        let (claimed, classification, key) = claim_request(outbox, stored, &row, progress, identity, &registry);
        if !may_repeat(progress, claimed.request.retry_safety, outbox.clock.get_forward_time()) {
            outbox
                .update_row(
                    claimed.token,
                    &row.flow,
                    RowUpdate::new(RequestState::Unknown, progress, row.generation),
                    None,
                )
                .await;
            return Some(DeliveryResult::Inconclusive);
        }
        let previous_error = outbox
            .store
            .get_opened()
            .decrypt_response(&row)
            .map(|response| build_flow_error(response.status, &response.body));
        let job = self.build_job(&claimed, &classification, key, row.expires);
        drop(row);

        let hook = Rc::new(MarkingHook {
            context: self.context.clone(),
            signals: self.signals.clone(),
            claimed,
            progress: progress.into(),
            marked_at: Cell::new(None),
            mark_expiry: Cell::new(0),
            safe_retry_time: Cell::new(0),
            unrecorded: RefCell::new(None),
        });
        let outcome = self.run_job(job, &classification, &hook).await;
        let (started, _) = hook.marked_at.get()?;
        let (claimed, progress) = (&hook.claimed, hook.progress.get());
        let mut update = claimed.build_update(outbox, &outcome, progress);
        let (response, now) = (outcome.result.as_ref().ok(), outbox.clock.get_forward_time());
        let error = response
            .and_then(get_flow_error)
            .filter(|_| may_repeat(update.progress, claimed.request.retry_safety, now));
        let result = match error {
            Some(error) if error.is_unauthorized() && substitute.is_some() => {
                // The others of its flow can change their key, so it backs off alone.
                update.progress.not_before = Some(outbox.clock.now() + millis(registry.config.quota.window));
                Some(DeliveryResult::Inconclusive)
            }
            Some(error) => Some(self.defer_rejection(claimed, &mut update, error, previous_error)),
            None if update.state == RequestState::Sent => Some(DeliveryResult::Sent(started)),
            None => (progress.attempts > claimed.progress.attempts).then_some(DeliveryResult::Inconclusive),
        };
        if update.state != RequestState::Queued || matches!(result, Some(DeliveryResult::Rejected(_))) {
            outbox.rate_meters.count_completion(&claimed.flow.account);
        }
        outbox
            .update_row(claimed.token, &claimed.flow, update, response.map(|response| response.status.as_u16()))
            .await;
        result
    }

    fn build_job(
        &self,
        claimed: &ClaimedRequest,
        classification: &Classification,
        key: Option<GeneratedKey>,
        expires: Millis,
    ) -> Job {
        let outbox = &self.context.outbox;
        let queued_count = outbox.backlog.borrow().get_queued_count(claimed.flow.id);
        let is_demoted = claimed.metadata.is_disconnected && is_pileup(queued_count, &outbox.get_registry().config);
        let priority_override = is_demoted.then_some(Priority::Bulk).or(classification.flow.priority_override);
        Job {
            flow: FlowId { priority_override, ..classification.flow },
            retry_safety: claimed.request.retry_safety,
            // The store keeps each recipient's order.
            recipient: None,
            key,
            is_key_derived: claimed.metadata.is_once,
            source: Source::Backlog {
                remaining_count: self.remaining_count,
                in_burst: claimed.metadata.in_burst,
                was_attempted: claimed.progress.attempts > 0,
            },
            suspend_policy: SuspendPolicy::Never,
            is_blocked: true,
            arrived: claimed.account.now(),
            // The mark enforces the expiry. The job's own deadline lies beyond it, so that it cuts no attempt short.
            max_wait: to_duration(expires - outbox.clock.now()) * 2 + outbox.get_attempt_timeout(),
        }
    }

    async fn run_job(&self, job: Job, classification: &Classification, hook: &Rc<MarkingHook>) -> JobOutcome {
        let ClaimedRequest { token, request, account, progress, .. } = &hook.claimed;
        let (request, caller, request_id) =
            (request.clone(), classification.identity.caller.clone(), token.id.to_string().into());
        let handle =
            JobHandle::enqueue(account, Submission { job, request, caller, request_id, hook: Some(hook.clone()) });
        if let Some(first) = progress.first_lost_attempt {
            let first_start = job.arrived - self.context.outbox.clock.get_age(first);
            handle.inherit_attempts(
                job.key,
                Some(LostAttempts { first_start, last_start: job.arrived, is_key_locked: false }),
            );
        }
        handle.unblock();
        if let Some(outcome) = self.cancellation.run_until_cancelled(handle.wait_for_outcome()).await {
            return outcome;
        }
        handle.cancel();
        handle.wait_for_outcome().await
    }

    /// Keeps a rejected request queued, and returns the update that would make the rejection final.
    fn defer_rejection(
        &self,
        claimed: &ClaimedRequest,
        update: &mut RowUpdate,
        error: FlowError,
        previous_error: Option<FlowError>,
    ) -> DeliveryResult {
        let final_update = RowUpdate::new(update.state, update.progress, update.generation);
        if std::mem::replace(&mut update.state, RequestState::Queued) == RequestState::Rejected {
            update.generation = claimed.get_generation_after_rejection();
        }
        if error.is_unauthorized() {
            self.signals.rejected_key.set(Some(claimed.api_key));
        }
        let request = UnconfirmedRequest {
            token: claimed.token,
            flow: claimed.flow.clone(),
            update: final_update,
            status: error.status,
        };
        let is_repeated = previous_error.as_ref() == Some(&error);
        DeliveryResult::Rejected(UnconfirmedRejection { error, received: Instant::now(), is_repeated, request }.into())
    }
}

/// Whether `queued_count` requests without a client are sent as bulk, so that they do not delay connected clients.
pub fn is_pileup(queued_count: u64, config: &Config) -> bool {
    queued_count > u64::from(config.quota.reserve / 2)
}

/// A key that has been replaced in the settings still belongs to its caller's account.
fn identify_sender(registry: &CallerRegistry, stored: &StoredRequest, flow: &StoredFlow) -> Identity {
    let identity = registry.identify(&stored.headers);
    match registry.find_listed_caller(&flow.caller).filter(|_| flow.listed && !identity.caller.listed) {
        Some(listed) => Identity { key: identity.key, ..listed.clone() },
        None => identity,
    }
}

/// If Waspy rejects the identity's API key, the `Authorization` header of another key of its listed caller.
fn find_substitute_key(identity: &Identity, flow: &StoredFlow) -> Option<http::HeaderValue> {
    let is_rejected = flow.listed && identity.account.get_key_status(identity.key) == KeyStatus::Rejected;
    is_rejected.then(|| identity.account.get_accepted_authorization(&flow.caller))?
}

/// Also returns the `Idempotency-Key` that the proxy must add.
fn claim_request(
    outbox: &OutboxContext,
    stored: StoredRequest,
    row: &Row,
    progress: AttemptProgress,
    identity: Identity,
    registry: &CallerRegistry,
) -> (ClaimedRequest, Classification, Option<GeneratedKey>) {
    let StoredRequest { method, target, mut headers, body, metadata } = stored;
    let mut key = metadata.key;
    if row.generation > 0 && !metadata.is_once && (headers.remove(IDEMPOTENCY_KEY).is_some() || key.is_some()) {
        key = Some(derive_retry_key(&outbox.store.get_opened().cipher, row.id, row.generation));
    }
    let retry_safety = get_retry_safety(&method, &target, &headers, &registry.config);
    let request = Rc::new(UpstreamRequest {
        route: Route::from_path(target.path()),
        method,
        target,
        headers,
        body,
        retry_safety,
    });
    let (account, api_key) = (identity.account.clone(), identity.key);
    let preferences = RequestPreferences { priority: metadata.priority, ..RequestPreferences::default() };
    let classification = classify_request(&request, preferences, identity, registry);
    let (token, flow, generation) = (FencingToken::for_row(row), row.flow.clone(), row.generation);
    (ClaimedRequest { token, flow, request, account, api_key, metadata, generation, progress }, classification, key)
}

/// The rejection in `response`, unless it is known to belong to the request: by its code, or because Waspy replays it.
pub fn get_flow_error(response: &UpstreamResponse) -> Option<FlowError> {
    let is_rejection = response.status.is_client_error() && !response.may_be_delivered() && !response.is_rate_limit();
    let error = (is_rejection && !response.replayed).then(|| build_flow_error(response.status, &response.body))?;
    (!is_recipient_error(&error.code)).then_some(error)
}

fn build_flow_error(status: StatusCode, body: &[u8]) -> FlowError {
    FlowError { status: status.as_u16(), code: read_printable_error_code(body) }
}

/// Marks the row before each attempt, and counts the attempt after it.
struct MarkingHook {
    context: Rc<SenderContext>,
    signals: Rc<FlowSignals>,
    claimed: ClaimedRequest,
    /// With every attempt that has ended counted in.
    progress: Cell<AttemptProgress>,
    /// When the latest mark was submitted, on the runtime's clock and in forward time.
    marked_at: Cell<Option<(Instant, Millis)>>,
    /// When the latest attempt times out.
    mark_expiry: Cell<Millis>,
    /// Until this time Waspy's handler may outlast its lock, so a process that takes over after a crash must not retry.
    safe_retry_time: Cell<Millis>,
    /// Keeps the shutdown waiting from the first mark on.
    unrecorded: RefCell<Option<TaskTrackerToken>>,
}

impl AttemptHook for MarkingHook {
    fn before_attempt(self: Rc<Self>, attempt: &Attempt) -> Pin<Box<dyn Future<Output = bool>>> {
        let timeout = millis(attempt.timeout);
        Box::pin(async move {
            let (outbox, claimed) = (&self.context.outbox, &self.claimed);
            let (now, forward_now) = (outbox.clock.now(), outbox.clock.get_forward_time());
            if !self.context.elector.may_send()
                || !outbox.is_window_open(&claimed.flow)
                || !may_repeat(self.progress.get(), claimed.request.retry_safety, forward_now)
            {
                return false;
            }
            self.marked_at.set(Some((Instant::now(), forward_now)));
            self.unrecorded.replace(Some(outbox.unrecorded.token()));
            self.mark_expiry.set(now + timeout);
            let mark = outbox.get_store().mark_in_flight(claimed.token, now, now + timeout);
            let is_marked = outbox.store.monitor_write(mark).await == Ok(true);
            if is_marked {
                self.signals.waiting.borrow_mut().remove(&claimed.token.id);
            } else {
                self.signals.is_stale.set(true);
            }
            self.signals.wake.notify_one();
            // The window may have closed during the write.
            is_marked && outbox.is_window_open(&claimed.flow)
        })
    }

    fn after_attempt(&self, result: &AttemptResult) {
        let (outbox, mut progress) = (&self.context.outbox, self.progress.get());
        progress.attempts += u32::from(!matches!(result, Err(AttemptError::Cancelled)));
        if may_be_delivered(result) {
            progress.has_lost_attempt = true;
            progress.first_lost_attempt = progress.first_lost_attempt.or(self.marked_at.get().map(|(_, time)| time));
        }
        self.progress.set(progress);
        let is_locked = result.as_ref().is_ok_and(|response| response.error == Some(ErrorBody::Locked));
        if is_locked || may_leave_handler_running(result) {
            self.safe_retry_time.set(self.mark_expiry.get());
        }
        let is_transient = result.as_ref().map_or(true, UpstreamResponse::is_transient);
        self.signals.failure_count.update(|count| if is_transient { count + 1 } else { 0 });
        if is_transient {
            self.signals.wake.notify_one();
        }
        // The scheduler may now keep it waiting for long. The mark is lifted meanwhile, so that a crash or a `cancel`
        // does not make `unknown` a request that Waspy is known not to have acted on. While its key is locked, an
        // earlier attempt is still running, so the mark stays.
        if !is_locked && !result.as_ref().is_ok_and(is_final) {
            let now = outbox.clock.now();
            let not_before = self.safe_retry_time.get().max(now + millis(outbox.get_settings().get_scaled_second()));
            let progress = AttemptProgress { not_before: Some(not_before), ..progress };
            let update = RowUpdate::new(RequestState::Queued, progress, self.claimed.generation);
            drop(outbox.get_store().update_row(self.claimed.token, update, now));
        }
    }
}
