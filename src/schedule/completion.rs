//! What follows an attempt, a timer or a cancellation: another attempt, suspension, or the job's outcome.

use http::StatusCode;

use super::lost_attempts::LostAttempts;
use super::queue::{JobState, OnRetry, QueuedJob};
use super::result::{is_transient, may_be_delivered, may_leave_handler_running};
use super::{
    Attempt, AttemptError, AttemptResult, FlowId, JobError, JobId, JobOutcome, RetryReason, Scheduler, SchedulerAction,
    Settings, Source, SuspendPolicy, SuspendedJob, Time,
};
use crate::waspy::{CallKind, ErrorBody, RetrySafety, UpstreamResponse};

impl Scheduler {
    /// Records the result of an attempt, and retries or ends its job.
    pub fn complete_attempt(&mut self, now: Time, attempt: Attempt, result: AttemptResult) {
        self.rate_limiter.expire(now);
        let (id, started) = (attempt.job, attempt.started());
        // A probe only uses its job's API key, and that job may have ended meanwhile.
        let flow = attempt.probe.is_none().then(|| self.queue[id].job.flow);
        let failing_since = flow.map_or(started, |_| self.get_failing_since(id, &result));
        self.update_rate_limiter(now, attempt, flow, &result);
        self.outage_detector.on_result(now, id, failing_since, &result, &self.settings);
        if let Some(flow) = flow {
            self.update_flow(now, id, failing_since, flow, &result);
            self.retry_or_end(now, id, started, result);
        }
    }

    /// Since when the job has been failing. If others have succeeded since, its failures are its own and open no breaker.
    fn get_failing_since(&self, id: JobId, result: &AttemptResult) -> Time {
        let queued = &self.queue[id];
        // A probe from further back in the backlog has succeeded, so a 500 is specific to this job.
        let is_superseded = is_500(result) && id < self.flows.get_breaker(queued.job.flow).newest_accepted;
        match queued.job.source {
            Source::Backlog { was_attempted, .. }
                if (was_attempted || is_superseded) && self.outage_detector.has_had_response() =>
            {
                Time::DISTANT_PAST - self.settings.window
            }
            _ => queued.first_start.unwrap_or_default(),
        }
    }

    /// Ends a job with `JobError::Cancelled`, or with the result of its attempt in flight.
    pub fn cancel_job(&mut self, now: Time, id: JobId) {
        if self.queue.get(id).is_some() && !self.update(now, id, |queued, _| queued.cancel_retries()) {
            self.end(now, id, Err(JobError::Cancelled));
        }
    }

    /// Starts no more attempts of a job, and stops its timers, until `resume_job`. `None` if it has ended.
    pub fn suspend_job(&mut self, now: Time, id: JobId) -> Option<SuspendedJob> {
        self.queue.get(id)?;
        Some(self.update(now, id, |queued, _| {
            queued.suspend();
            SuspendedJob { stats: queued.get_stats(now), is_in_flight: queued.state() != JobState::Suspended }
        }))
    }

    /// Lets a suspended job continue under a new policy.
    pub fn resume_job(&mut self, now: Time, id: JobId, suspend_policy: SuspendPolicy) {
        // The attempt in flight may have ended it since it was suspended.
        if self.queue.get(id).is_some() {
            self.rate_limiter.expire(now);
            self.update(now, id, |queued, _| queued.resume(suspend_policy));
            self.admit(now, id);
        }
    }

    /// Handles the expiry of `QueuedJob::get_timer`.
    pub(super) fn on_timer(&mut self, now: Time, id: JobId) {
        let queued = &self.queue[id];
        match queued.state() {
            JobState::InFlight { .. } if matches!(queued.job.suspend_policy, SuspendPolicy::After(_)) => {
                self.suspend_recipient_queue(now, id);
            }
            JobState::InFlight { .. } => {
                self.pending.push_back(SchedulerAction::DeadlineExceeded(id));
                self.cancel_job(now, id);
            }
            JobState::Delayed | JobState::Ready if now < queued.start_by() => {
                self.update(now, id, |queued, _| queued.advance(now));
            }
            JobState::Pending | JobState::Delayed | JobState::Ready => {
                let start = self.get_earliest_start(now, queued, self.count_ahead(id));
                self.end_or_suspend(now, id, Err(self.build_deadline_error(now, id, start)));
            }
            JobState::Suspended => unreachable!("a suspended job has no timer"),
        }
    }

    /// Ends or suspends, according to its policy, a job that could still be attempted.
    pub(super) fn end_or_suspend(&mut self, now: Time, id: JobId, result: Result<UpstreamResponse, JobError>) {
        let is_overload =
            self.shutdown.is_some() || matches!(result, Err(JobError::NoToken(_) | JobError::QueueFull(_)));
        match self.queue[id].job.suspend_policy {
            SuspendPolicy::After(_) => self.suspend_recipient_queue(now, id),
            SuspendPolicy::OnOverload if is_overload => self.suspend_recipient_queue(now, id),
            SuspendPolicy::OnOverload | SuspendPolicy::Never => self.end(now, id, result),
        }
    }

    /// Removes a job that is not in flight, and reports its outcome.
    fn end(&mut self, now: Time, id: JobId, result: Result<UpstreamResponse, JobError>) {
        let stats = self.queue.remove(now, id, &mut self.flows, &self.settings).get_stats(now);
        self.pending.push_back(SchedulerAction::Finish(id, JobOutcome { result, stats }));
    }

    /// Suspends a job and the suspendable ones before it to the same recipient, so that they can be moved in order.
    fn suspend_recipient_queue(&mut self, now: Time, id: JobId) {
        let earlier = self.queue.iter_recipient_queue(id).take_while(|&earlier| earlier < id);
        let ids: Vec<_> = earlier.filter(|&earlier| self.queue[earlier].is_suspendable()).chain([id]).collect();
        for id in ids {
            self.update(now, id, |queued, _| queued.suspend());
            self.pending.push_back(SchedulerAction::Suspend(id));
        }
    }

    /// Records the attempt's token, and the quota headers of its response.
    fn update_rate_limiter(&mut self, now: Time, attempt: Attempt, flow: Option<FlowId>, result: &AttemptResult) {
        let response = result.as_ref().ok();
        if let Some(limit) = response.and_then(|response| response.quota.limit)
            && self.waspy_limit.replace(limit) != Some(limit)
        {
            self.apply_settings(now);
        }
        match (response.filter(|response| response.is_rate_limit()), flow) {
            (Some(response), Some(flow)) if self.is_flow_specific_limit(now, flow, response) => {
                let until = now + self.settings.get_retry_after(result).max(self.settings.get_retry_delay(0));
                self.rate_limited_flow = Some((flow, until));
                self.flows.update_breaker(now, flow, &self.settings, |breaker| breaker.on_rate_limit(until));
            }
            (Some(response), _) => self.rate_limiter.pause(now, &attempt.token, response, &self.settings),
            (None, _) => {}
        }
        match result {
            Err(AttemptError::Cancelled) => self.rate_limiter.refund_token(now, attempt.token, &self.settings),
            _ => self.rate_limiter.complete_attempt(now, attempt.token, response, &self.settings),
        }
        match &mut self.replica_sync {
            // The peers' attempts would count as external usage until the next exchange reports them.
            Some(replica_sync) if replica_sync.is_connected() => replica_sync.on_change(),
            _ => {
                let reported = self.rate_limiter.take_reported_usage();
                self.rate_limiter.record_external_usage(now, reported, &self.settings);
            }
        }
    }

    /// A 429 with quota remaining is about something else, such as one route. But if a second flow gets one meanwhile
    /// it may be Waspy's limit for an IP address, and the whole account pauses.
    fn is_flow_specific_limit(&self, now: Time, flow: FlowId, response: &UpstreamResponse) -> bool {
        response.quota.remaining > Some(0)
            && self.rate_limited_flow.is_none_or(|(limited, until)| limited == flow || until <= now)
    }

    /// Updates the key status and the circuit breaker of the job's flow.
    fn update_flow(&mut self, now: Time, id: JobId, started: Time, flow: FlowId, result: &AttemptResult) {
        let settings = &self.settings;
        if let Ok(response) = result
            && (response.error.is_none() || response.status == StatusCode::UNAUTHORIZED)
        {
            self.flows.on_key_status(now, flow.key, response.error.is_none(), settings);
        }
        if result.as_ref().is_ok_and(|response| response.error.is_none()) {
            self.flows.update_breaker(now, flow, settings, |breaker| {
                breaker.newest_accepted = breaker.newest_accepted.max(id)
            });
        }
        if is_transient(result) {
            let is_lost_batch = flow.kind == CallKind::Batch && may_be_delivered(result);
            // Only a message can be repeated safely, so other calls keep their long backoffs.
            let new_job_probe_time = (is_500(result) && flow.kind.is_message())
                .then(|| now + settings.get_retry_delay(0).max(settings.get_retry_after(result)));
            self.flows.update_breaker(now, flow, settings, |breaker| {
                breaker.on_failure(now, id, started, is_lost_batch, settings);
                breaker.set_new_job_probe_time(new_job_probe_time);
            });
        } else if !matches!(result, Err(AttemptError::Cancelled))
            && self.flows.update_breaker(now, flow, settings, |breaker| breaker.on_response(now))
        {
            // The other flows have probably recovered too.
            self.flows.end_breaker_backoffs(now, settings);
        }
    }

    fn retry_or_end(&mut self, now: Time, id: JobId, started: Time, result: AttemptResult) {
        let on_retry = self.update(now, id, |queued, settings| {
            record_result(queued, started, &result, settings);
            queued.complete_attempt(now)
        });
        match (on_retry, RetryReason::from_result(&self.queue[id].job, &result)) {
            (_, None) => self.end(now, id, result.map_err(JobError::Attempt)),
            (OnRetry::Cancel, Some(_)) => self.end(now, id, Err(JobError::Cancelled)),
            (OnRetry::Suspend, Some(reason)) => _ = self.back_off(now, id, reason, &result),
            (OnRetry::Continue, Some(reason)) => match (self.back_off(now, id, reason, &result), reason) {
                (Some(at), _) if at < self.queue[id].start_by() => {}
                (Some(at), RetryReason::RateLimited | RetryReason::KeyRejected) => {
                    self.end_or_suspend(now, id, Err(self.build_deadline_error(now, id, at)));
                }
                (_, RetryReason::Locked) => self.end_or_suspend(now, id, Err(JobError::StillLocked)),
                _ => self.end_or_suspend(now, id, result.map_err(JobError::Attempt)),
            },
        }
    }

    /// Consumes one of the job's retries. Returns the end of its backoff, or `None` if it has no retry left.
    fn back_off(&mut self, now: Time, id: JobId, reason: RetryReason, result: &AttemptResult) -> Option<Time> {
        let flow = self.queue[id].job.flow;
        let is_upstream_failing = self.is_waspy_failing(flow);
        let paused_until = self.rate_limiter.view(now, &self.settings).paused_until();
        let paused_until = paused_until.max(self.flows.get_breaker(flow).rate_limited_until());
        let jitter = self.settings.get_retry_delay(0).mul_f64(self.jitter.f64() / 4.0);
        self.update(now, id, |queued, settings| {
            let backoff = queued.retries.consume(reason, is_upstream_failing, settings)?;
            let at = match reason {
                RetryReason::RateLimited => paused_until + backoff,
                RetryReason::KeyRejected => {
                    queued.stats.key = queued.stats.key.map(|key| key.next());
                    now + backoff
                }
                _ => now + backoff.max(settings.get_retry_after(result)) + jitter,
            };
            Some(queued.set_backoff(at))
        })
    }
}

/// Unlike a gateway's error, a 500 may be caused by the request.
fn is_500(result: &AttemptResult) -> bool {
    result.as_ref().is_ok_and(|response| response.status == StatusCode::INTERNAL_SERVER_ERROR)
}

/// Updates what is known of the job's delivery with the result of the attempt that began at `started`.
fn record_result(queued: &mut QueuedJob, started: Time, result: &AttemptResult, settings: &Settings) {
    let earlier = queued.stats.lost_attempts;
    let (may_be_delivered, lost_attempts) = match result {
        // Waspy's own record under the key shows that no attempt was delivered.
        Ok(response) if response.is_replayed_rejection() => (false, None),
        Ok(response) if response.error == Some(ErrorBody::Locked) => {
            (true, earlier.map(|lost| LostAttempts { is_key_locked: true, ..lost }))
        }
        // A retry may not come in time to find the handler's lock.
        _ if may_leave_handler_running(result) && queued.job.retry_safety == RetrySafety::IdempotentWithKey => {
            (true, Some(LostAttempts { is_key_locked: true, ..LostAttempts::add(earlier, started, settings) }))
        }
        _ if may_be_delivered(result) => (true, Some(LostAttempts::add(earlier, started, settings))),
        _ => (queued.stats.may_be_delivered, earlier),
    };
    queued.stats.may_be_delivered = may_be_delivered;
    queued.set_lost_attempts(lost_attempts, settings);
}
