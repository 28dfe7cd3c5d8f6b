//! The boundary values of `DedupIndex`: exact times, keys and sizes. Whole scenarios are in `tests/simulation`.

mod list_retry;
mod retention;

use std::assert_matches;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use uuid::Uuid;

use super::*;
use crate::classify::{DuplicateRule, Fingerprint};
use crate::config::Config;
use crate::schedule::{AttemptError, FlowId, GeneratedKey, JobError, JobOutcome, JobStats, KeyId, Time};
use crate::waspy::{CallKind, RetrySafety, UpstreamResponse};

type JobResult = Result<UpstreamResponse, JobError>;

const HOUR: u64 = 60 * 60 * 1000;
const FLOW: FlowId = FlowId { key: KeyId([0; 16]), call: 0, kind: CallKind::Template, priority_override: None };
const CONNECTION_CLOSED: JobResult = Err(JobError::Attempt(AttemptError::ConnectionClosed));

fn at(millis: u64) -> Time {
    Time::ZERO + Duration::from_millis(millis)
}

fn create_index() -> DedupIndex {
    DedupIndex::new(DedupSettings::new(&Config::default()))
}

/// A keyless message whose body and recipient are `body`, and whose generated key repeats the byte `key`.
fn create_request(body: u32, key: u8, arrived: Time) -> DedupRequest {
    let fingerprint = Fingerprint(u128::from(body).to_le_bytes());
    DedupRequest {
        rule: DuplicateRule::Keyless,
        fingerprint,
        content_fingerprint: fingerprint,
        sender: 0,
        flow: FLOW,
        recipient: Some(body.into()),
        retry_safety: RetrySafety::IdempotentWithKey,
        key: Some(GeneratedKey([key; 16])),
        is_kept: false,
        arrived,
        may_have_waited: false,
        max_wait: Duration::from_secs(270),
    }
}

fn create_response(status: StatusCode) -> UpstreamResponse {
    UpstreamResponse::new(status, HeaderMap::new(), Bytes::new())
}

#[expect(clippy::unnecessary_wraps, reason = "it is one of several job results")]
fn create_success() -> JobResult {
    Ok(create_response(StatusCode::ACCEPTED))
}

/// Ends the request's job with `result`, and returns what that means for a connected client.
fn finish(
    index: &mut DedupIndex,
    now: Time,
    ticket: &mut Ticket,
    key: Option<GeneratedKey>,
    result: JobResult,
) -> ClientEvent {
    let event = match &result {
        Ok(response) if response.error.is_none() => ClientEvent::Accepted,
        Ok(_) => ClientEvent::Rejected,
        Err(JobError::Attempt(_)) => ClientEvent::Unknown,
        Err(_) => ClientEvent::NotSent,
    };
    let (attempts, may_be_delivered) = ((event != ClientEvent::NotSent).into(), event == ClientEvent::Unknown);
    let stats = JobStats { attempts, may_be_delivered, key, ..JobStats::default() };
    index.on_finished(now, ticket, &JobOutcome { result, stats });
    event
}

/// Runs a request to its end, with `result` if it is sent, and returns the decision.
fn send(index: &mut DedupIndex, request: DedupRequest, result: JobResult) -> Decision {
    let now = request.arrived;
    let mut ticket = index.register(now, request);
    let (decision, _) = index.decide(now, &mut ticket);
    let event = match decision {
        Decision::Send { key, .. } => finish(index, now, &mut ticket, key, result),
        Decision::Replay { .. } => ClientEvent::Accepted,
        Decision::Unknown => ClientEvent::Unknown,
        _ => panic!("expected the request to end at once, got {decision:?}"),
    };
    index.on_client_event(now, &ticket, event);
    decision
}

/// The byte that the key repeats, or `None` if the request is not sent.
fn get_sent_key(decision: &Decision) -> Option<u8> {
    if let Decision::Send { key, .. } = decision { key.map(|key| key.0[0]) } else { None }
}

#[test]
fn retry_is_a_duplicate_if_the_disconnect_is_seen_up_to_250_ms_later() {
    for (disconnected_at, expected_key) in [(15_250, None), (15_251, Some(2))] {
        let mut index = create_index();
        let mut original = index.register(at(0), create_request(0, 1, at(0)));
        let mut retry = index.register(at(15_000), create_request(0, 2, at(15_000)));
        assert_matches!(index.decide(at(15_000), &mut retry).0, Decision::Undecided(until) if until == at(15_250));
        index.on_client_event(at(disconnected_at), &original, ClientEvent::Disconnected);
        finish(&mut index, at(20_000), &mut original, None, create_success());
        assert_eq!(get_sent_key(&index.decide(at(20_000), &mut retry).0), expected_key, "at {disconnected_at} ms");
    }
}

#[test]
fn request_is_abandoned_if_its_client_waited_900_ms() {
    for (disconnected_at, expected_key) in [(899, Some(2)), (900, None)] {
        let mut index = create_index();
        let mut original = index.register(at(0), create_request(0, 1, at(0)));
        index.on_client_event(at(disconnected_at), &original, ClientEvent::Disconnected);
        finish(&mut index, at(2000), &mut original, None, create_success());
        assert_eq!(get_sent_key(&send(&mut index, create_request(0, 2, at(3000)), create_success())), expected_key);
    }
}

#[test]
fn one_abandoned_request_matches_one_retry_also_when_that_is_stored() {
    let mut index = create_index();
    send(&mut index, create_request(0, 1, at(0)), CONNECTION_CLOSED);
    let keys = [2, 3].map(|key| {
        let now = at(2000 * u64::from(key));
        let mut ticket = index.register(now, create_request(0, key, now));
        // A repeat may first wait a second for the remaining list items.
        let now = now + Duration::from_secs(1);
        let (decision, _) = index.decide(now, &mut ticket);
        index.on_stored(now, &ticket, Uuid::from_u128(key.into()));
        index.on_client_event(now, &ticket, ClientEvent::Accepted);
        get_sent_key(&decision)
    });
    assert_eq!(keys, [Some(1), Some(3)]);
}

#[test]
fn only_an_acknowledged_message_to_the_recipient_supersedes_an_abandoned_request() {
    // The recipient and the result of the message in between; then the key of the keyless one after it.
    let rows = [(0, create_success(), 3), (0, CONNECTION_CLOSED, 1), (9, create_success(), 1)];
    for (recipient, result, expected_key) in rows {
        let mut index = create_index();
        send(&mut index, create_request(0, 1, at(1000)), CONNECTION_CLOSED);
        // As a retry under the key that the client was given is classified.
        let keyed = DedupRequest { rule: DuplicateRule::OwnKey, key: None, ..create_request(7, 0, at(2000)) };
        send(&mut index, DedupRequest { recipient: Some(recipient), ..keyed }, result);
        let mut ticket = index.register(at(3000), create_request(0, 3, at(3000)));
        assert_eq!(get_sent_key(&index.decide(at(4000), &mut ticket).0), Some(expected_key), "recipient {recipient}");
    }
}

fn is_once_message_sent(index: &mut DedupIndex, millis: u64, result: JobResult) -> bool {
    let request = DedupRequest { rule: DuplicateRule::Once, ..create_request(0, 1, at(millis)) };
    get_sent_key(&send(index, request, result)).is_some()
}

#[test]
fn once_message_is_replayed_for_23_hours_from_its_delivery() {
    let mut index = create_index();
    let is_sent = [0, HOUR, 23 * HOUR - 1, 23 * HOUR, 24 * HOUR]
        .map(|millis| is_once_message_sent(&mut index, millis, create_success()));
    assert_eq!(is_sent, [true, false, false, true, false]);
}

#[test]
fn once_message_that_waspy_replays_expires_after_retry_remember() {
    let mut index = create_index();
    let replay = UpstreamResponse { replayed: true, ..create_response(StatusCode::ACCEPTED) };
    let is_sent =
        [0, HOUR / 2 - 1, HOUR / 2].map(|millis| is_once_message_sent(&mut index, millis, Ok(replay.clone())));
    assert_eq!(is_sent, [true, false, true]);
}

#[test]
fn single_repeat_after_a_failure_waits_a_second_for_the_remaining_list_items() {
    for (max_wait, sent_at) in [(270_000, 2000), (1000, 1500)] {
        let mut index = create_index();
        send(&mut index, create_request(9, 9, at(0)), Ok(create_response(StatusCode::BAD_REQUEST)));
        send(&mut index, create_request(0, 1, at(0)), create_success());
        let request = DedupRequest { max_wait: Duration::from_millis(max_wait), ..create_request(0, 2, at(1000)) };
        let mut ticket = index.register(at(1000), request);
        assert_matches!(index.decide(at(1000), &mut ticket).0, Decision::Undecided(until) if until == at(sent_at));
        assert_eq!(get_sent_key(&index.decide(at(sent_at), &mut ticket).0), Some(2));
    }
}

/// Sends a write under its own key, whose response has `response_size` bytes.
fn send_write(index: &mut DedupIndex, body: u32, response_size: usize) -> Decision {
    let (rule, retry_safety) = (DuplicateRule::OwnKey, RetrySafety::NonIdempotent);
    let request = DedupRequest { rule, retry_safety, key: None, ..create_request(body, 0, at(body.into())) };
    send(
        index,
        request,
        Ok(UpstreamResponse { body: vec![b'x'; response_size].into(), ..create_response(StatusCode::OK) }),
    )
}

#[test]
fn duplicate_of_a_write_whose_response_exceeds_1_mib_gets_unknown() {
    let mut index = create_index();
    send_write(&mut index, 0, 1 << 20);
    assert_matches!(send_write(&mut index, 0, 0), Decision::Replay { response, .. } if response.body.len() == 1 << 20);
    send_write(&mut index, 1, (1 << 20) + 1);
    assert_matches!(send_write(&mut index, 1, 0), Decision::Unknown);
}

#[test]
fn long_responses_count_as_many_entries() {
    let mut index = create_index();
    (0..200).for_each(|body| _ = send_write(&mut index, body, 500_000));
    // Each counts as 977 requests, so a generation of the cache holds 30 of them.
    assert_matches!(index.get_entry_count(), 30..=61);
}

#[test]
fn entry_count_is_bounded_and_drops_to_zero_after_retry_remember() {
    // An abandoned request has an entry by fingerprint, by content and by conversation.
    for (result, entries_per_request) in [(create_success(), 1), (CONNECTION_CLOSED, 3)] {
        let mut index = create_index();
        for body in 0..100_000 {
            let flow = FlowId { call: body.into(), ..FLOW };
            send(&mut index, DedupRequest { flow, ..create_request(body, 0, at(0)) }, result.clone());
        }
        let (count, capacity) = (index.get_entry_count(), entries_per_request * 28_672);
        assert!((capacity..=2 * capacity + 3 * 4096).contains(&count), "{count} entries");
        assert_eq!([HOUR / 2 - 1, HOUR / 2].map(|millis| index.sweep(at(millis))), [true, false]);
        assert_eq!(index.get_entry_count(), 0);
    }
}
