//! Request outcomes after a failed attempt, a timeout or a shutdown.

use waspy_proxy::schedule::{AttemptError, JobError};

use crate::apps::{App, RequestKind, Timing};
use crate::history::{ClientOutcome, Request, list_intervals};
use crate::secs;
use crate::setup::Setup;
use crate::waspy::Fault;

#[test]
fn transient_failure_is_retried_after_each_delay_and_then_returned() {
    Setup {
        latency: 0.0..0.0,
        ..Setup::new(1, [App::single(RequestKind::Reads).with_fault(Fault::Error500, u32::MAX)])
    }
    .check_each_run(|history| {
        let start_times = history.list_start_times(0);
        let jitter = start_times.windows(2).zip([1.0, 2.0, 4.0, 8.0]).map(|(pair, delay)| pair[1] - pair[0] - delay);
        assert!(
            start_times.len() == 5 && jitter.clone().all(|jitter| (0.0..=0.25).contains(&jitter)),
            "{start_times:?}"
        );
        assert!(jitter.sum::<f64>() > 0.05);
        assert_eq!(
            (history.requests[0].get_outcome(), history.requests[0].stats.may_be_delivered),
            (&ClientOutcome::Status(500), true)
        );
    });
}

#[test]
fn retry_depends_on_request_kind_and_fault() {
    use Fault::{ConnectFailed, ConnectionClosed, Error500, LostResponse, RateLimited, Stall};
    let accepted = ClientOutcome::Status(202);
    let rows = [
        (RequestKind::Reads, ConnectionClosed, &accepted),
        (RequestKind::Reads, Error500, &accepted),
        (RequestKind::Chat, LostResponse, &accepted),
        (RequestKind::Chat, ConnectionClosed, &accepted),
        (RequestKind::Chat, Stall, &accepted),
        (RequestKind::Batches, ConnectFailed, &accepted),
        (RequestKind::Batches, RateLimited(None), &accepted),
        (RequestKind::Batches, Error500, &ClientOutcome::Status(500)),
        (RequestKind::Batches, LostResponse, &ClientOutcome::Status(503)),
        (
            RequestKind::Batches,
            ConnectionClosed,
            &ClientOutcome::Error(JobError::Attempt(AttemptError::ConnectionClosed)),
        ),
        (RequestKind::Batches, Stall, &ClientOutcome::Error(JobError::Attempt(AttemptError::TimedOut))),
        (RequestKind::Batches, Fault::Locked, &ClientOutcome::Status(409)),
        (RequestKind::Reads, Fault::Locked, &ClientOutcome::Status(409)),
    ];
    for (request_kind, fault, client_outcome) in rows {
        let history = Setup::new(1, [App::single(request_kind).with_fault(fault, 1)]).run();
        assert_eq!(history.requests[0].get_outcome(), client_outcome, "{request_kind:?} after {fault:?}");
    }
}

#[test]
fn write_timeout_is_four_times_read_timeout() {
    for (request_kind, timeout) in
        [(RequestKind::Reads, 30.0), (RequestKind::Chat, 120.0), (RequestKind::Batches, 120.0)]
    {
        let mut setup = Setup::new(1, [App::single(request_kind).with_fault(Fault::Stall, 1)]);
        setup.settings.delays.clear();
        assert_eq!(setup.run().requests[0].stats.upstream, secs(timeout));
    }
}

#[test]
fn locked_key_is_retried_past_lock_expiry_for_at_most_12_attempts() {
    for delays in [vec![secs(0.01); 4], Setup::new(0, []).settings.delays] {
        let mut setup = Setup::new(
            1,
            [
                App::single(RequestKind::Chat).with_fault(Fault::ConnectionClosed, 1),
                App::single(RequestKind::Chat).with_fault(Fault::Locked, 99),
            ],
        );
        setup.settings.delays = delays;
        let history = setup.run();
        let [connection_closed, locked] = &history.requests[..] else { panic!() };
        assert!(connection_closed.succeeded() && connection_closed.get_completion_time() < secs(41.0));
        assert_eq!(
            (locked.get_outcome(), locked.start_times.len()),
            (&ClientOutcome::Error(JobError::StillLocked), 12)
        );
    }
}

#[test]
fn locked_key_is_retried_after_retry_delays() {
    let start_times =
        Setup { latency: 0.0..0.0, ..Setup::new(1, [App::single(RequestKind::Chat).with_fault(Fault::Locked, 5)]) }
            .run()
            .list_start_times(0);
    assert_eq!(list_intervals(&start_times), [1, 2, 4, 8, 8]);
}

#[test]
fn messages_to_one_recipient_stay_ordered_and_do_not_block_others() {
    let eight = App {
        has_single_recipient: true,
        fault: Some((Some(2), Fault::Error500, 1)),
        ..App::new(RequestKind::Chat, Timing::Once(8))
    };
    Setup::new(1, [eight.clone()]).check_each_run(|history| {
        assert!(history.requests.iter().map(|request| request.delivery_times[0]).is_sorted());
    });
    Setup::new(1, [App { has_single_recipient: false, ..eight }]).check_each_run(|history| {
        assert_eq!(history.requests.iter().max_by_key(|request| request.delivery_times[0]).unwrap().number, 2);
    });
}

#[test]
fn no_attempt_starts_in_last_tenth_of_grace_period() {
    let apps = [App::single(RequestKind::Chat).with_start(8.0), App::single(RequestKind::Chat).with_start(8.2)];
    let history = Setup { close: Some((secs(0.0), Some(secs(9.0)))), ..Setup::new(1, apps) }.run();
    assert_eq!(
        [0, 1].map(|index| history.requests[index].get_outcome()),
        [&ClientOutcome::Status(202), &ClientOutcome::Error(JobError::ShuttingDown)]
    );
}

#[test]
fn unreachable_deadline_is_rejected_on_arrival_with_accurate_estimate() {
    let apps = [
        App::new(RequestKind::Chat, Timing::Once(3)),
        App::single(RequestKind::Chat).with_start(50.0).with_max_wait(3.0),
        App::single(RequestKind::Chat).with_start(50.5),
    ];
    let mut setup = Setup::new(1, apps);
    (setup.settings.limit, setup.settings.reserve) = (3, 0);
    setup.check_each_run(|history| {
        let short_deadline = history.list_requests(1).next().unwrap();
        let ClientOutcome::Error(JobError::NoToken(wait)) = short_deadline.get_outcome() else {
            panic!("{short_deadline:?}")
        };
        assert!(
            short_deadline.get_completion_time() == short_deadline.arrived && !short_deadline.stats.may_be_delivered
        );
        assert!((50.0 + wait.as_secs_f64() - history.list_start_times(2)[0]).abs() < 2.0);
    });
}

#[test]
fn most_excess_requests_of_oversized_burst_are_rejected_on_arrival() {
    Setup::new(1, [App::templates(Timing::Once(2000))]).check_each_run(|history| {
        let served = history.list_requests(0).filter(|request| request.succeeded()).count();
        let late_rejection_count =
            history.list_requests(0).filter(|request| !request.succeeded() && request.get_wait_seconds() > 0.0).count();
        assert!(
            served >= 470 && late_rejection_count <= 100,
            "{served} served, {late_rejection_count} rejected after queueing"
        );
    });
}

#[test]
fn requests_that_pacing_cannot_start_in_time_are_rejected_on_arrival() {
    let mut setup = Setup::new(1, [App::templates(Timing::Once(60)).with_max_wait(10.0)]);
    setup.settings.pace = 2.0;
    let history = setup.run();
    let rejected: Vec<_> = history.list_requests(0).filter(|request| !request.succeeded()).collect();
    assert!((21..=23).contains(&rejected.len()), "{}", rejected.len());
    assert!(rejected.iter().filter(|request| request.get_wait_seconds() > 0.0).count() <= 1);
}

#[test]
fn low_volume_caller_is_admitted_into_reserved_headroom() {
    let short_deadline = App::new(RequestKind::Patches, Timing::Once(10)).with_start(5.0).with_max_wait(2.0);
    let history = Setup::new(1, [App::new(RequestKind::Chat, Timing::Once(200)), short_deadline]).run();
    assert!(history.list_requests(1).all(Request::succeeded));
}

#[test]
fn full_queue_evicts_newest_bulk_request() {
    let mut setup = Setup::new(
        1,
        [
            App::templates(Timing::Once(40)).with_start(0.5),
            App::single(RequestKind::Chat),
            App::single(RequestKind::Chat).with_start(10.0),
        ],
    );
    (setup.settings.limit, setup.settings.reserve, setup.settings.max_requests) = (1, 0, 3);
    let history = setup.run();
    let is_queue_full =
        |request: &&Request| matches!(request.get_outcome(), ClientOutcome::Error(JobError::QueueFull(_)));
    let evicted: Vec<_> = history
        .list_requests(0)
        .filter(is_queue_full)
        .filter(|request| request.get_wait_seconds() > 0.0)
        .map(|r| r.number)
        .collect();
    assert_eq!((evicted, history.list_requests(0).filter(is_queue_full).count()), (vec![2], 38));
    assert!(history.list_requests(2).all(Request::succeeded));
}

#[test]
fn shutdown_immediately_rejects_requests_that_cannot_start_in_time() {
    let stalled = App::single(RequestKind::Batches).with_fault(Fault::Stall, 1);
    let apps = [
        stalled,
        App::new(RequestKind::Chat, Timing::Once(8)).with_start(2.0),
        App::single(RequestKind::Chat).with_start(63.0),
    ];
    let mut setup = Setup { close: Some((secs(58.0), Some(secs(9.0)))), waspy_limit: Some(120), ..Setup::new(2, apps) };
    (setup.settings.limit, setup.settings.reserve) = (4, 0);
    let history = setup.run();
    let outcomes = |app| {
        history
            .list_requests(app)
            .map(|request| (request.get_completion_time().as_secs(), request.get_outcome().clone()))
            .collect::<Vec<_>>()
    };
    assert_eq!(outcomes(0), [(67, ClientOutcome::Error(JobError::StillInFlight))]);
    assert_eq!(history.list_requests(1).filter(|request| request.succeeded()).count(), 6);
    assert_eq!(
        outcomes(1)[6..],
        [(58, ClientOutcome::Error(JobError::ShuttingDown)), (58, ClientOutcome::Error(JobError::ShuttingDown))]
    );
    assert_eq!(outcomes(2), [(63, ClientOutcome::Error(JobError::ShuttingDown))]);
}

#[test]
fn shutdown_allows_retry_due_within_grace_period() {
    for (grace, client_outcome) in
        [(9.0, ClientOutcome::Status(202)), (0.5, ClientOutcome::Error(JobError::ShuttingDown))]
    {
        let setup = Setup::new(1, [App::single(RequestKind::Chat).with_fault(Fault::Error500, 1)]);
        assert_eq!(
            Setup { close: Some((secs(0.4), Some(secs(grace)))), ..setup }.run().requests[0].get_outcome(),
            &client_outcome
        );
    }
}

#[test]
fn shutdown_without_grace_period_completes_only_in_flight_attempts() {
    let setup =
        Setup { close: Some((secs(0.01), None)), ..Setup::new(1, [App::new(RequestKind::Chat, Timing::Once(3))]) };
    let outcomes: Vec<_> = setup.run().requests.iter().map(|request| request.get_outcome().clone()).collect();
    assert_eq!(
        outcomes,
        [
            ClientOutcome::Status(202),
            ClientOutcome::Error(JobError::ShuttingDown),
            ClientOutcome::Error(JobError::ShuttingDown)
        ]
    );
}

#[test]
fn message_slower_than_upstream_lock_is_delivered_once() {
    for seconds in [35, 100] {
        let history = Setup::new(1, [App::single(RequestKind::Chat).with_fault(Fault::Slow(seconds), 1)]).run();
        assert!(history.requests[0].succeeded() && history.list_start_times(0).len() == 1);
    }
}

#[test]
fn message_whose_handler_outlasts_its_connection_and_its_lock_is_delivered_once() {
    check_long_handler(Fault::ConnectionClosedDuringLongHandler);
}

#[test]
fn message_whose_handler_outlasts_a_gateway_timeout_and_its_lock_is_delivered_once() {
    check_long_handler(Fault::GatewayTimeoutDuringLongHandler);
}

fn check_long_handler(fault: Fault) {
    let message = App::single(RequestKind::Chat).with_start(20.0).with_fault(fault, 1);
    // A read holds a token until 60 s. The limit leaves tokens for all retries, for one, or for none before then.
    for (limit, expected_attempt_counts) in [(120, 6..=8), (3, 3..=3), (2, 2..=2)] {
        let mut setup = Setup::new(1, [message.clone(), App::single(RequestKind::Reads)]);
        (setup.settings.limit, setup.settings.reserve) = (limit, 0);
        setup.check_each_run(|history| {
            let start_times = history.list_start_times(0);
            assert!(
                history.list_requests(0).all(Request::succeeded) && history.count_deliveries(0) == 1,
                "limit {limit}"
            );
            assert!(expected_attempt_counts.contains(&start_times.len()), "limit {limit}: {start_times:?}");
            assert!(!start_times.iter().any(|start| (50.0..140.0).contains(start)), "limit {limit}: {start_times:?}");
        });
    }
}
