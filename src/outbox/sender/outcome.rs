//! What the outcome of its job means for a stored request. A rejection is only proposed here: `breaker` decides when it
//! is final.

use std::rc::Rc;
use std::time::Duration;

use http::StatusCode;

use crate::account::Account;
use crate::outbox::cipher::Part;
use crate::outbox::clock::millis;
use crate::outbox::context::OutboxContext;
use crate::outbox::format::{self, RequestMetadata};
use crate::outbox::search::hash_terms;
use crate::outbox::store::{AttemptProgress, FencingToken, KEY_LIFETIME, Millis, RequestState, RowUpdate, StoredFlow};
use crate::schedule::{AttemptError, JobError, JobOutcome, JobStats, KeyId, Settings};
use crate::upstream::UpstreamRequest;
use crate::waspy::{RetrySafety, UpstreamResponse, build_message_reports, parse_json_lossy, read_printable_error_code};

const HOUR: Millis = 60 * 60 * 1000;

/// A stored request that this process has the right to change.
pub struct ClaimedRequest {
    pub(in crate::outbox) token: FencingToken,
    pub(in crate::outbox) flow: StoredFlow,
    pub(in crate::outbox) request: Rc<UpstreamRequest>,
    pub(in crate::outbox) account: Rc<Account>,
    pub(in crate::outbox) api_key: KeyId,
    pub(in crate::outbox) metadata: RequestMetadata,
    pub(in crate::outbox) generation: i64,
    /// As it was when the request was claimed.
    pub(in crate::outbox) progress: AttemptProgress,
}

impl ClaimedRequest {
    /// Waspy may replay a rejection under its key, so a generated key is replaced. A client's own key stays, and the
    /// scheduler advances a `once` key.
    pub(super) fn get_generation_after_rejection(&self) -> i64 {
        self.generation + i64::from(self.metadata.key.is_some() && !self.metadata.is_once)
    }

    /// The update that records `outcome`. `progress` has the job's attempts counted in.
    pub(in crate::outbox) fn build_update(
        &self,
        context: &OutboxContext,
        outcome: &JobOutcome,
        mut progress: AttemptProgress,
    ) -> RowUpdate {
        let JobOutcome { result, stats } = outcome;
        if result.as_ref().is_ok_and(UpstreamResponse::is_replayed_rejection) {
            (progress.has_lost_attempt, progress.first_lost_attempt) = (false, None);
        }
        let state = get_next_state(result, progress, self.request.retry_safety, context.clock.get_forward_time());
        let backoff = get_backoff(result, progress.attempts, &context.get_settings());
        let not_before = backoff.map(|backoff| context.clock.now() + millis(backoff)).max(get_retry_time(
            context,
            &self.account,
            stats,
        ));
        progress.not_before = not_before.filter(|_| state == RequestState::Queued);

        // A `once` message continues from the last key of its chain, and a sent request does not need its API key.
        let key = if self.metadata.is_once { stats.key } else { self.metadata.key };
        let metadata =
            RequestMetadata { key, api_key_id: (state == RequestState::Sent).then_some(self.api_key), ..self.metadata };
        let seal = |part, plaintext| {
            context.store.get_opened().cipher.seal(self.token.id, part, plaintext).unwrap_or_default()
        };
        let request =
            (metadata != self.metadata).then(|| seal(Part::Request, format::encode_request(&self.request, metadata)));
        let response = result.as_ref().ok().map(|response| seal(Part::Response, format::encode_response(response)));
        let (error_code, terms) = match result {
            Ok(response) if response.error.is_some() => (read_printable_error_code(&response.body), Vec::new()),
            Ok(response) => {
                let json = parse_json_lossy(&response.body).unwrap_or_default();
                let reports = build_message_reports(self.request.route, &self.request.body, &json);
                (String::new(), hash_terms(&context.store.get_opened().cipher, &reports))
            }
            Err(_) => Default::default(),
        };
        RowUpdate {
            state,
            progress,
            generation: self.generation,
            request: request.unwrap_or_default(),
            response: response.unwrap_or_default(),
            error_code,
            terms,
        }
    }
}

/// Whether another attempt is safe at `now`, which is `Clock::get_forward_time`.
pub fn may_repeat(progress: AttemptProgress, safety: RetrySafety, now: Millis) -> bool {
    match (progress.first_lost_attempt, safety) {
        (None, _) | (_, RetrySafety::Idempotent) => true,
        // An attempt far in the future shows that the clock was set back, and then its age cannot be known.
        (Some(since), RetrySafety::IdempotentWithKey) => (-HOUR..KEY_LIFETIME).contains(&(now - since)),
        (Some(_), RetrySafety::NonIdempotent) => false,
    }
}

/// If a retry has found the job's key locked, the time from which another one is certainly safe.
pub fn get_retry_time(context: &OutboxContext, account: &Account, stats: &JobStats) -> Option<Millis> {
    let interval = stats.lost_attempts?.get_unsafe_interval(&context.get_settings())?;
    Some(context.clock.to_wall_time(account.to_instant(interval.end)))
}

/// A 401 is not final for a stored request, which can wait for a working API key.
pub fn is_final(response: &UpstreamResponse) -> bool {
    let is_key_rejected = response.status == StatusCode::UNAUTHORIZED && !response.replayed;
    response.is_final() && !is_key_rejected
}

fn get_next_state(
    result: &Result<UpstreamResponse, JobError>,
    progress: AttemptProgress,
    safety: RetrySafety,
    now: Millis,
) -> RequestState {
    match result {
        Ok(response) if response.error.is_none() => RequestState::Sent,
        Ok(response) if response.is_replayed_rejection() && is_final(response) => RequestState::Rejected,
        Ok(response) if is_final(response) && progress.may_be_delivered() => RequestState::Unknown,
        Ok(response) if is_final(response) => RequestState::Rejected,
        Err(JobError::Attempt(AttemptError::ResponseTooLarge)) => RequestState::Unknown,
        _ if may_repeat(progress, safety, now) => RequestState::Queued,
        _ => RequestState::Unknown,
    }
}

/// Only a failed attempt causes a backoff. A request that lacked a token is sent as soon as one is available.
fn get_backoff(
    result: &Result<UpstreamResponse, JobError>,
    attempt_count: u32,
    settings: &Settings,
) -> Option<Duration> {
    let has_failed = match result {
        Err(JobError::Attempt(error)) => *error != AttemptError::Cancelled,
        Err(error) => *error == JobError::StillLocked,
        Ok(response) => response.status != StatusCode::UNAUTHORIZED,
    };
    has_failed.then(|| settings.get_long_backoff(attempt_count))
}

#[cfg(test)]
mod tests {
    use http::HeaderMap;

    use super::*;
    use crate::config::Config;
    use crate::waspy::ErrorBody;

    fn create_response(status: u16) -> UpstreamResponse {
        UpstreamResponse::new(
            StatusCode::from_u16(status).unwrap(),
            HeaderMap::new(),
            r#"{"error":{"code":"ANY"}}"#.into(),
        )
    }

    fn create_replayed_response(status: u16) -> UpstreamResponse {
        UpstreamResponse { replayed: true, ..create_response(status) }
    }

    #[test]
    fn next_state_follows_result_and_retry_safety() {
        use RequestState::{Queued, Rejected, Sent, Unknown};
        let locked = UpstreamResponse { error: Some(ErrorBody::Locked), ..create_response(409) };
        // The state of a message without a lost attempt, of a message with one, and of a batch with one.
        let expectations = [
            (Ok(create_response(202)), [Sent, Sent, Sent]),
            (Ok(create_response(400)), [Rejected, Unknown, Unknown]),
            (Ok(create_replayed_response(400)), [Rejected, Rejected, Rejected]),
            (Ok(create_response(401)), [Queued, Queued, Unknown]),
            (Ok(create_replayed_response(401)), [Rejected, Rejected, Rejected]),
            (Ok(create_response(429)), [Queued, Queued, Unknown]),
            (Ok(create_response(503)), [Queued, Queued, Unknown]),
            (Ok(locked), [Queued, Queued, Unknown]),
            (Err(JobError::NoToken(Duration::ZERO)), [Queued, Queued, Unknown]),
            (Err(JobError::Attempt(AttemptError::ResponseTooLarge)), [Unknown, Unknown, Unknown]),
        ];
        let (fresh, possibly_delivered) = (
            AttemptProgress::default(),
            AttemptProgress { first_lost_attempt: Some(1), has_lost_attempt: true, ..AttemptProgress::default() },
        );
        let cases = [
            (fresh, RetrySafety::IdempotentWithKey),
            (possibly_delivered, RetrySafety::IdempotentWithKey),
            (possibly_delivered, RetrySafety::NonIdempotent),
        ];
        for (result, expected) in expectations {
            assert_eq!(
                cases.map(|(progress, safety)| get_next_state(&result, progress, safety, 2)),
                expected,
                "{result:?}"
            );
        }
        assert_eq!(
            get_next_state(&Ok(create_replayed_response(500)), possibly_delivered, RetrySafety::IdempotentWithKey, 2),
            Unknown
        );
    }

    #[test]
    fn lost_attempt_is_retryable_for_23_hours_with_key_and_always_if_idempotent() {
        let progress = AttemptProgress { first_lost_attempt: Some(0), ..AttemptProgress::default() };
        let times = [-3_600_001, -3_600_000, 82_799_999, 82_800_000];
        assert_eq!(
            times.map(|now| may_repeat(progress, RetrySafety::IdempotentWithKey, now)),
            [false, true, true, false]
        );
        assert_eq!(times.map(|now| may_repeat(progress, RetrySafety::Idempotent, now)), [true; 4]);
    }

    #[test]
    fn only_a_failed_attempt_causes_backoff() {
        let settings = Settings::new(&Config::default());
        let get_backoff_seconds =
            |result, attempts| get_backoff(&result, attempts, &settings).map(|backoff| backoff.as_secs());
        assert_eq!(
            [1, 2, 8, 9, u32::MAX].map(|n| get_backoff_seconds(Ok(create_response(503)), n)),
            [2, 4, 256, 300, 300].map(Some)
        );
        for error in [JobError::Attempt(AttemptError::ConnectionClosed), JobError::StillLocked] {
            assert_eq!(get_backoff_seconds(Err(error), 1), Some(2));
        }
        for result in
            [Ok(create_response(401)), Err(JobError::ShuttingDown), Err(JobError::Attempt(AttemptError::Cancelled))]
        {
            assert_eq!(get_backoff_seconds(result, 1), None);
        }
    }
}
