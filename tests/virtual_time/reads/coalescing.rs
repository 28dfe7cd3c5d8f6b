//! Identical GETs that are queued share one attempt.

use std::rc::Rc;

use tokio::time::sleep;
use waspy_proxy::config::Priority;

use super::{ReadRecord, TestRequest, count_attempts, exhaust_quota, join_all};
use crate::simulation::{Setup, Simulation};
use crate::waspy::Fault;
use crate::{MILLISECOND, MINUTE, SECOND};

const LIMIT: usize = 12;
const SETTINGS: &str = "quota: { limit: 12, reserve: 0 }";

fn build_poll() -> TestRequest {
    TestRequest::get("/templates").with_timeout(5 * MINUTE)
}

/// Sends `requests` a second apart while no token is free. Returns their records, and the number of their attempts.
fn send_while_exhausted(yaml: &str, requests: Vec<TestRequest>) -> (Vec<ReadRecord>, usize) {
    let (records, history) = Setup::new(yaml).run_scenario(async |simulation: &Rc<Simulation>| {
        exhaust_quota(simulation).await;
        let mut clients = Vec::new();
        for request in requests {
            clients.push(request.spawn(simulation));
            sleep(SECOND).await;
        }
        join_all(clients).await
    });
    (records, history.attempts.len() - LIMIT)
}

#[test]
fn tracing_headers_do_not_prevent_coalescing() {
    let names = ["traceparent", "x-request-id", "user-agent", "x-datadog-trace-id", "x-b3-spanid", "sentry-trace"];
    let (records, attempt_count) =
        send_while_exhausted(SETTINGS, names.map(|name| build_poll().with_header(name, name)).into());
    assert_eq!(attempt_count, 1);
    assert!(records.iter().all(|record| record.status == Some(200) && !record.is_stale()), "{records:?}");
}

#[test]
fn api_key_target_and_other_headers_separate_requests() {
    let names = ["accept", "accept-language", "range", "if-none-match", "cookie", "prefer", "x-unknown"];
    let mut requests: Vec<_> = names.map(|name| build_poll().with_header(name, "1")).into();
    requests.extend([
        build_poll(),
        build_poll().with_header("cache-control", "no-cache"),
        TestRequest { api_key: "other", ..build_poll() },
        TestRequest { target: "/api/v2/templates?page=2".into(), ..build_poll() },
        TestRequest { method: http::Method::HEAD, ..build_poll() },
    ]);
    let request_count = requests.len();
    assert_eq!(send_while_exhausted(SETTINGS, requests).1, request_count);
}

#[test]
fn read_does_not_join_started_attempt_or_its_retry() {
    Setup::new("{}").run_scenario(async |simulation| {
        simulation.waspy.max_latency.set(2 * SECOND);
        simulation.waspy.set_fault_rule(|now, _| (now < 100 * MILLISECOND).then_some(Fault::InternalError));
        let mut clients = Vec::new();
        for _ in 0..20 {
            clients.push(build_poll().spawn(simulation));
            sleep(300 * MILLISECOND).await;
        }
        let records = join_all(clients).await;
        assert!(records.iter().all(|record| record.status == Some(200) && !record.is_stale()), "{records:?}");
    });
}

#[test]
fn job_outlives_its_first_subscriber_and_is_cancelled_with_its_last() {
    let leaving = build_poll().with_timeout(5 * SECOND);
    let (records, attempt_count) = send_while_exhausted(SETTINGS, vec![leaving.clone(), build_poll()]);
    assert_eq!((records[0].status, records[1].status, attempt_count), (None, Some(200), 1));

    let (records, attempt_count) = send_while_exhausted(SETTINGS, vec![leaving.clone(), leaving]);
    assert_eq!((records[0].status, records[1].status, attempt_count), (None, None, 0));
}

#[test]
fn each_subscriber_keeps_its_own_deadline() {
    let (records, _) = Setup::new("{}").run_scenario(async |simulation| {
        // An outage's length is unknown, so no request is rejected on arrival.
        simulation.waspy.set_fault_rule(|now, _| (now < 40 * SECOND).then_some(Fault::Unavailable));
        let failing = (0..3).map(|index| TestRequest::get(&format!("/contacts/{index}")).with_timeout(20 * SECOND));
        let failing: Vec<_> = failing.map(|request| request.spawn(simulation)).collect();
        sleep(17 * SECOND).await;
        let waits = [2 * SECOND, 2 * MINUTE, SECOND];
        let records = join_all(waits.map(|wait| build_poll().with_wait(wait).spawn(simulation))).await;
        join_all(failing).await;
        records
    });
    let results: Vec<_> = records.iter().map(|record| record.status).collect();
    assert_eq!(results, [None, Some(200), None], "{records:?}");
    assert_eq!([records[0].get_duration(), records[2].get_duration()], [1800 * MILLISECOND, 900 * MILLISECOND]);
}

#[test]
fn job_has_best_priority_of_its_subscribers() {
    let build_bulk_read = |path: &str| TestRequest::get(path).with_priority(Priority::Bulk).with_timeout(5 * MINUTE);
    let mut requests: Vec<_> = ["/contacts/a", "/contacts/b", "/templates"].map(build_bulk_read).into();
    requests.extend([build_poll().with_priority(Priority::Live), build_bulk_read("/templates")]);
    let (records, attempt_count) = send_while_exhausted(SETTINGS, requests);
    assert_eq!(attempt_count, 3);
    assert!(
        records[2..].iter().all(|poll| poll.status == Some(200) && poll.read_at < records[0].read_at),
        "{records:?}"
    );
}

#[test]
fn subscribers_are_bounded_by_queue_max_requests() {
    let yaml = format!("{SETTINGS}\nqueue: {{ max_requests: 8 }}");
    let (records, attempt_count) = send_while_exhausted(&yaml, vec![build_poll(); 15]);
    assert_eq!((records.iter().filter(|record| record.status == Some(200)).count(), attempt_count), (10, 8));
}

#[test]
fn failing_route_delays_other_reads_of_its_key_by_one_backoff() {
    Setup::new("{}").run_scenario(async |simulation| {
        simulation.waspy.set_fault_rule(|now, _| (now < 20 * SECOND).then_some(Fault::InternalError));
        let failing = (0..5).map(|index| TestRequest::get(&format!("/broken/{index}")).with_timeout(20 * SECOND));
        join_all(failing.map(|request| request.spawn(simulation))).await;
        let attempt_count = count_attempts(simulation);
        let record = build_poll().send(simulation).await;
        assert!(record.status == Some(200) && record.get_duration() < 9 * SECOND, "{record:?}");
        assert_eq!(count_attempts(simulation), attempt_count + 1);
    });
}
