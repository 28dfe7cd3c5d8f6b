//! Creates a request's job, and the `Idempotency-Key` that the proxy adds to a message.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use super::window_guard::WindowGuard;
use crate::account::{AttemptHook, JobHandle, Submission};
use crate::classify::{Classification, DuplicateRule, derive_once_key};
use crate::schedule::{GeneratedKey, Job, Source, SuspendPolicy, Time};
use crate::upstream::UpstreamRequest;
use crate::waspy::RetrySafety;

/// The job is blocked, so it keeps its position while the request is compared with others.
pub fn build_job(
    request: &UpstreamRequest,
    classification: &Classification,
    key: Option<GeneratedKey>,
    suspend_policy: SuspendPolicy,
    arrived: Time,
    max_wait: Duration,
) -> Job {
    let Classification { flow, recipient, duplicate_rule, .. } = classification;
    Job {
        flow: *flow,
        retry_safety: request.retry_safety,
        recipient: *recipient,
        key,
        is_key_derived: key.is_some() && *duplicate_rule == DuplicateRule::Once,
        source: Source::Direct,
        suspend_policy,
        is_blocked: true,
        arrived,
        max_wait,
    }
}

pub fn enqueue_job(
    request_id: &Rc<str>,
    request: &Rc<UpstreamRequest>,
    Classification { identity, .. }: &Classification,
    job: Job,
    window_guard: Option<Rc<WindowGuard>>,
) -> JobHandle {
    let hook = window_guard.map(|guard| guard as Rc<dyn AttemptHook>);
    let (request, caller, request_id) = (request.clone(), identity.caller.clone(), request_id.clone());
    JobHandle::enqueue(&identity.account, Submission { job, request, caller, request_id, hook })
}

pub struct KeyGenerator {
    secret: [u8; 32],
    key_count: Cell<u64>,
}

impl KeyGenerator {
    pub fn new(secret: [u8; 32]) -> Self {
        Self { secret, key_count: Cell::new(0) }
    }

    /// `None` unless the request is a message without a key of its own.
    pub fn generate_key(&self, request: &UpstreamRequest, rule: DuplicateRule) -> Option<GeneratedKey> {
        match (request.retry_safety, rule) {
            (RetrySafety::IdempotentWithKey, DuplicateRule::Once) => Some(derive_once_key(request)),
            // Unguessable, since whoever knows a key can have Waspy replay its response.
            (RetrySafety::IdempotentWithKey, DuplicateRule::Keyless) => {
                self.key_count.update(|count| count + 1);
                let mut input = [0; 40];
                input[..32].copy_from_slice(&self.secret);
                input[32..].copy_from_slice(&self.key_count.get().to_le_bytes());
                Some(GeneratedKey::derive_from(&input))
            }
            _ => None,
        }
    }
}
