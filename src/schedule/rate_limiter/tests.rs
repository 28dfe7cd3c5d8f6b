//! The rate limiter's arithmetic at the default settings, to the millisecond. The simulation tests the resulting rates.

use bytes::Bytes;
use http::{HeaderMap, StatusCode};

use super::*;
use crate::config::Config;
use crate::schedule::PriorityClass;
use crate::waspy::QuotaHeaders;

fn build_settings() -> Settings {
    Settings::new(&Config::default())
}

fn at(millis: u64) -> Time {
    Time::ZERO + Duration::from_millis(millis)
}

fn to_millis(time: Time) -> u128 {
    (time - Time::ZERO).as_millis()
}

fn build_response(remaining: Option<u32>, reset: u64) -> UpstreamResponse {
    let quota = QuotaHeaders { remaining, reset: Some(Duration::from_secs(reset)), ..QuotaHeaders::default() };
    UpstreamResponse { quota, ..UpstreamResponse::new(StatusCode::OK, HeaderMap::new(), Bytes::new()) }
}

fn take_token(limiter: &mut RateLimiter, queue: PriorityQueueId) -> Token {
    limiter.take_token(at(0), queue, build_settings().timeout, &build_settings())
}

/// A limiter after one attempt, so the rest of the upstream's count is external usage.
fn build_limiter_with_headers(remaining: u32, reset: u64) -> RateLimiter {
    let mut limiter = RateLimiter::default();
    let token = take_token(&mut limiter, PriorityQueueId::Bulk);
    limiter.complete_attempt(at(0), token, Some(&build_response(Some(remaining), reset)), &build_settings());
    let reported_usage = limiter.take_reported_usage();
    limiter.record_external_usage(at(0), reported_usage, &build_settings());
    limiter
}

fn get_bulk_grant_ms(limiter: &RateLimiter, pacing: Pacing) -> u128 {
    to_millis(limiter.view(at(0), &build_settings()).get_bulk_grant_time(pacing, at(0), false))
}

/// A limiter after `count` bulk attempts at 0 ms, whose responses had no quota headers.
fn build_limiter_after_attempts(count: u32) -> RateLimiter {
    let mut limiter = RateLimiter::default();
    for _ in 0..count {
        let token = take_token(&mut limiter, PriorityQueueId::Bulk);
        limiter.complete_attempt(at(0), token, Some(&build_response(None, 0)), &build_settings());
    }
    limiter
}

#[test]
fn unused_headroom_becomes_available_as_the_window_passes() {
    assert_eq!(
        to_millis(build_limiter_after_attempts(110).view(at(0), &build_settings()).get_live_grant_time()),
        10_000
    );
}

#[test]
fn even_pacing_spreads_free_tokens_at_no_more_than_the_limit() {
    assert_eq!(get_bulk_grant_ms(&build_limiter_after_attempts(30), Pacing::Even), 60_000 / 89);
    assert_eq!(get_bulk_grant_ms(&build_limiter_with_headers(119, 60), Pacing::Even), 60_000 / 118);
}

#[test]
fn initial_burst_is_unpaced_if_it_fits_and_otherwise_leaves_a_third() {
    let rows = [(80, 29, 0), (80, 30, 3000), (78, 200, 0), (79, 200, 1500)];
    for (taken, queued_count, expected) in rows {
        assert_eq!(
            get_bulk_grant_ms(&build_limiter_after_attempts(taken), Pacing::InitialBurst { queued_count }),
            expected,
            "{queued_count} after {taken}"
        );
    }
}

#[test]
fn bulk_leaves_headroom_for_external_usage() {
    // Columns: Remaining, Reset, and bulk's grant time.
    let rows = [
        (119, 50, 0),
        // 66 remain after this token and the reserve, for a headroom of 12 + 2 × 40 per minute.
        (79, 50, 50_000 - 66 * 60_000 / 92 - 1),
        // With an external usage of 76 and one own attempt, the margin is 12 + 30.
        (43, 50, 35_000),
        (40, 50, 51_500),
        // Without a Reset, evenly at 120 − 40 − 12 − 30 a minute.
        (79, 0, 60_000 / 38),
    ];
    for (remaining, reset, expected) in rows {
        assert_eq!(
            get_bulk_grant_ms(&build_limiter_with_headers(remaining, reset), Pacing::InitialAllowance),
            expected,
            "{remaining} for {reset} s"
        );
    }
}

#[test]
fn external_usage_limits_attempts_in_flight_to_completed_ones() {
    let mut limiter = build_limiter_with_headers(109, 10);
    while get_bulk_grant_ms(&limiter, Pacing::InitialAllowance) == 0 {
        take_token(&mut limiter, PriorityQueueId::Bulk);
    }
    assert_eq!((limiter.in_flight(), get_bulk_grant_ms(&limiter, Pacing::InitialAllowance)), (1, 1000));
}

#[test]
fn with_nothing_remaining_no_request_is_expected_to_start_before_reset() {
    let earliest = |remaining, reset, nth| {
        to_millis(
            build_limiter_with_headers(remaining, reset)
                .view(at(0), &build_settings())
                .get_earliest_grant_time(nth, PriorityClass::LowVolume),
        )
    };
    assert_eq!([earliest(1, 50, 1), earliest(0, 50, 1), earliest(0, 50, 121)], [0, 50_000, 110_000]);
    assert_eq!(earliest(0, 600, 1), 60_000, "a count is valid for one window");
}

#[test]
fn urgent_external_and_spare_tokens_are_unavailable_to_bulk() {
    let mut limiter = build_limiter_with_headers(79, 50);
    for queue in [PriorityQueueId::LowVolume, PriorityQueueId::Live, PriorityQueueId::Live] {
        take_token(&mut limiter, queue);
    }
    assert_eq!(limiter.view(at(0), &build_settings()).count_unavailable_to_bulk(), 3 + 40 + 2);
}

#[test]
fn concurrent_observations_merge_in_either_order() {
    // Each response: started, received, Remaining, Reset. Then the merged Remaining and reset time.
    let rows = [
        ("reordered", (0, 200, Some(50), 30), (100, 300, Some(51), 30), Some((50, 30_200))),
        ("overlapping", (0, 200, Some(50), 30), (100, 300, Some(49), 30), Some((49, 30_200))),
        ("rounded up less", (0, 900, Some(50), 30), (1100, 1200, Some(49), 29), Some((49, 30_200))),
        ("rounded up more", (0, 100, Some(50), 30), (800, 900, Some(49), 30), Some((49, 30_100))),
        ("the next window", (0, 200, Some(1), 1), (100, 1500, Some(119), 60), Some((119, 61_500))),
        ("the next window, busier", (0, 200, Some(9), 1), (100, 1500, Some(5), 60), Some((5, 61_500))),
        ("the last window", (1300, 1400, Some(119), 60), (0, 1500, Some(1), 1), Some((119, 61_400))),
        ("a window that slid", (0, 100, Some(0), 1), (1000, 1200, Some(0), 1), Some((0, 2200))),
        ("sliding, reordered", (0, 200, Some(0), 5), (100, 300, Some(1), 0), Some((0, 5200))),
        ("sliding, exhausted", (0, 200, Some(1), 0), (100, 300, Some(0), 1), Some((0, 1300))),
        ("no count, overlapping", (0, 200, Some(50), 30), (100, 300, None, 0), Some((50, 30_200))),
        ("a count, overlapping", (0, 200, None, 0), (100, 300, Some(50), 30), Some((50, 30_300))),
        ("no count any more", (0, 200, Some(50), 30), (200, 300, None, 0), None),
    ];
    for (name, one, other, expected) in rows {
        let [one, other] = [one, other].map(|(started, received, remaining, reset)| {
            RateLimitObservation::from_response(
                &build_response(remaining, reset),
                at(started),
                at(received),
                &build_settings(),
            )
            .unwrap()
        });
        for merged in [one.merge(other), other.merge(one)] {
            assert_eq!(merged.count.map(|count| (count.remaining, to_millis(count.reset_by))), expected, "{name}");
        }
    }
}

/// A limiter that reads, at 100 s on its clock, the state that `writer` published 2 s earlier, at 0 on its own.
fn build_reader(writer: &RateLimiter, reserved_count: u32, deadline: Time) -> RateLimiter {
    let state = writer.export_state(
        at(0),
        TokenReservation { token_count: reserved_count, is_bulk: false, deadline },
        Vec::new(),
        &build_settings(),
    );
    let mut reader = RateLimiter::default();
    reader.replace_peers(
        at(100_000),
        vec![Peer { id: ReplicaId(1), age: Duration::from_secs(2), state }],
        &build_settings(),
    );
    reader
}

#[test]
fn peer_reset_time_is_rebased() {
    let reader = build_reader(&build_limiter_with_headers(0, 50), 0, at(0));
    assert_eq!(to_millis(reader.view(at(100_000), &build_settings()).get_low_volume_grant_time()), 148_000);
}

#[test]
fn peer_attempts_count_as_completed_after_their_deadline() {
    for (deadline, in_flight) in [(3000, true), (1000, false)] {
        let reader = build_reader(&RateLimiter::default(), 5, at(deadline));
        assert_eq!((reader.count_held_by_peers(at(100_000)), reader.has_peer_attempts_in_flight()), (5, in_flight));
    }
    let reader = build_reader(&RateLimiter::default(), 5, at(1000));
    assert_eq!([158_999, 159_000].map(|now| reader.view(at(now), &build_settings()).count_free()), [115, 120]);
}

#[test]
fn success_concurrent_with_a_429_does_not_reset_the_backoff() {
    let (mut limiter, settings) = (RateLimiter::default(), build_settings());
    let response_429 = UpstreamResponse { status: StatusCode::TOO_MANY_REQUESTS, ..build_response(None, 0) };
    let [rejected, accepted] = [(); 2].map(|()| take_token(&mut limiter, PriorityQueueId::Live));
    limiter.pause(at(0), &rejected, &response_429, &settings);
    limiter.complete_attempt(at(0), rejected, Some(&response_429), &settings);
    limiter.complete_attempt(at(0), accepted, Some(&build_response(Some(0), 1)), &settings);
    let next = limiter.take_token(at(1000), PriorityQueueId::Live, settings.timeout, &settings);
    limiter.pause(at(1000), &next, &response_429, &settings);
    limiter.complete_attempt(at(1000), next, Some(&response_429), &settings);
    assert_eq!(to_millis(limiter.view(at(1000), &settings).paused_until()), 1000 + 2000);
}

#[test]
fn state_size_is_independent_of_the_limit() {
    let (mut limiter, settings) = (RateLimiter::default(), Settings { limit: 100_000, ..build_settings() });
    for now in (1..=60_000).map(at) {
        let token = limiter.take_token(now, PriorityQueueId::Live, settings.timeout, &settings);
        limiter.complete_attempt(now, token, Some(&build_response(None, 0)), &settings);
    }
    assert_eq!((limiter.own.completed.total(), limiter.own.completed.slots().count()), (60_000, 240));
}

#[test]
fn success_after_a_429_resets_the_backoff() {
    let (mut limiter, settings) = (RateLimiter::default(), build_settings());
    let response_429 = UpstreamResponse { status: StatusCode::TOO_MANY_REQUESTS, ..build_response(None, 0) };
    for (now, result) in [(1000, &response_429), (5000, &build_response(None, 0)), (9000, &response_429)] {
        let token = limiter.take_token(at(now), PriorityQueueId::Live, settings.timeout, &settings);
        if result.is_rate_limit() {
            limiter.pause(at(now), &token, result, &settings);
        }
        limiter.complete_attempt(at(now), token, Some(result), &settings);
    }
    assert_eq!(to_millis(limiter.view(at(9000), &settings).paused_until()), 9000 + 1000);
}

#[test]
fn attempts_in_flight_are_subtracted_from_remaining() {
    let mut limiter = build_limiter_with_headers(2, 50);
    let tokens = [(); 3].map(|()| {
        let token = limiter.view(at(0), &build_settings()).get_low_volume_grant_time();
        take_token(&mut limiter, PriorityQueueId::LowVolume);
        to_millis(token)
    });
    assert_eq!(tokens, [0, 0, 50_000]);
}

#[test]
fn attempts_are_serial_at_reset_only_under_external_usage() {
    for (has_external_usage, second_token) in [(true, 11_000), (false, 10_000)] {
        let (mut limiter, settings) = (build_limiter_with_headers(0, 10), build_settings());
        if !has_external_usage {
            limiter.reset_external_usage();
        }
        limiter.take_token(at(10_000), PriorityQueueId::LowVolume, settings.timeout, &settings);
        assert_eq!(to_millis(limiter.view(at(10_000), &settings).get_low_volume_grant_time()), second_token);
    }
}

#[test]
fn bulk_larger_than_one_burst_is_estimated_at_the_even_rate() {
    let earliest = |nth, class| {
        to_millis(RateLimiter::default().view(at(0), &build_settings()).get_earliest_grant_time(nth, class))
    };
    // All but the initial allowance of 30 start at two per second.
    assert_eq!(
        [earliest(100, PriorityClass::Bulk), earliest(231, PriorityClass::Bulk), earliest(231, PriorityClass::Live)],
        [0, 100_000, 60_000]
    );
}

#[test]
fn late_bulk_token_is_backdated_to_its_due_time() {
    for (second, expected) in [(1400, 1400), (1510, 1500), (1800, 1800)] {
        let (mut limiter, settings) = (RateLimiter::default(), build_settings());
        [1000, second]
            .into_iter()
            .for_each(|now| _ = limiter.take_token(at(now), PriorityQueueId::Bulk, settings.timeout, &settings));
        let view = limiter.view(at(second), &settings);
        assert_eq!((to_millis(view.last_bulk()), view.count_bulk_tokens()), (expected, 2));
    }
}

#[test]
fn bulk_leaves_headroom_for_twice_the_recent_chat_rate() {
    // 60 of 120 tokens are free. Columns: when chat took ten tokens, and bulk's grant time.
    for (chat_at, expected) in [(0, 0), (25_000, 60_000 - 58 * 60_000 / 108 - 1)] {
        let (mut limiter, settings) = (build_limiter_after_attempts(50), build_settings());
        for queue in [PriorityQueueId::LowVolume, PriorityQueueId::Live].repeat(5) {
            let token = limiter.take_token(at(chat_at), queue, settings.timeout, &settings);
            limiter.complete_attempt(at(chat_at), token, Some(&build_response(None, 0)), &settings);
        }
        let token = limiter.view(at(26_000), &settings).get_bulk_grant_time(Pacing::InitialAllowance, at(0), false);
        assert_eq!(to_millis(token), expected, "chat at {chat_at} ms");
    }
}

#[test]
fn bulk_leaves_a_share_to_unresponsive_peers() {
    // Columns: the ages of two peers' states, and the interval between this replica's bulk tokens.
    for (ages, gap) in [([7500, 0], 60_000 / 118), ([7501, 0], 60_000 / 80), ([9000, 9000], 60_000 / 40)] {
        let (mut limiter, settings) = (build_limiter_after_attempts(1), build_settings());
        let state = RateLimiter::default().export_state(at(0), TokenReservation::default(), Vec::new(), &settings);
        let peer = |(id, age)| Peer { id: ReplicaId(id), age: Duration::from_millis(age), state: state.clone() };
        limiter.replace_peers(at(0), (1..).zip(ages).map(peer).collect(), &settings);
        assert_eq!(get_bulk_grant_ms(&limiter, Pacing::Even), gap, "{ages:?}");
    }
}

#[test]
fn refunded_tokens_are_free_and_count_as_no_usage() {
    use PriorityQueueId::{Bulk, Live, LowVolume, MediumVolume};
    let (settings, now) = (build_settings(), at(5000));
    let measure = |limiter: &RateLimiter| {
        let view = limiter.view(now, &settings);
        let next_bulk = view.get_bulk_grant_time(Pacing::Even, at(0), false);
        (
            view.count_free(),
            view.count_urgent_tokens(),
            view.medium_volume_usage.total(),
            view.last_bulk(),
            next_bulk,
            limiter.count_taken(),
        )
    };
    for reverse in [false, true] {
        let mut limiter = build_limiter_after_attempts(30);
        let expected = measure(&limiter);
        let grants = [(1000, Bulk), (2000, LowVolume), (2000, Live), (2000, MediumVolume), (3000, Bulk), (3000, Bulk)];
        let mut tokens =
            grants.map(|(millis, queue)| limiter.take_token(at(millis), queue, settings.timeout, &settings));
        if reverse {
            tokens.reverse();
        }
        tokens.into_iter().for_each(|token| limiter.refund_token(now, token, &settings));
        assert_eq!(measure(&limiter), expected, "reverse: {reverse}");
    }
}

#[test]
fn refund_keeps_the_pacing_of_a_bulk_token_in_flight() {
    let (mut limiter, settings) = (RateLimiter::default(), build_settings());
    let [refunded, _in_flight] = [(); 2].map(|()| take_token(&mut limiter, PriorityQueueId::Bulk));
    limiter.refund_token(at(0), refunded, &settings);
    assert_eq!(limiter.view(at(0), &settings).last_bulk(), at(0));
}
