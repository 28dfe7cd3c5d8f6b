//! The `cache` setting: freshness, invalidation, and concurrent misses.

use http::Method;
use tokio::time::sleep;

use super::{ReadRecord, TestRequest, count_attempts, join_all};
use crate::simulation::{Setup, Simulation};
use crate::waspy::Fault;
use crate::{MILLISECOND, SECOND};

const SETTINGS: &str = "cache:
  - { route: GET /api/v2/templates, ttl: 60s }
  - { route: GET /api/v2/contacts/:id, ttl: 10s }
  - { route: GET /api/v2/contacts/:id/conversations, ttl: 60s }";

fn get_cache_status(record: &ReadRecord) -> &str {
    record.headers.get("cache-status").map_or_default(|value| value.to_str().unwrap())
}

/// Sends `request` a moment later, and returns whether the cache served it.
async fn is_hit(simulation: &Simulation, request: TestRequest) -> bool {
    sleep(MILLISECOND).await;
    let attempt_count = count_attempts(simulation);
    let record = request.send(simulation).await;
    let is_hit = get_cache_status(&record).contains("; hit");
    assert_eq!(count_attempts(simulation), attempt_count + usize::from(!is_hit), "{record:?}");
    is_hit
}

fn build_write(path: &str) -> TestRequest {
    TestRequest { method: Method::DELETE, api_key: "other", ..TestRequest::get(path) }
}

#[test]
fn response_is_served_until_its_ttl_to_its_own_key_and_target() {
    Setup::new(SETTINGS).run_scenario(async |simulation| {
        let contact = || TestRequest::get("/contacts/1");
        sleep(SECOND).await;
        assert_eq!(get_cache_status(&contact().send(simulation).await), "waspy-proxy; fwd=miss");
        sleep(7 * SECOND).await;
        let record = contact().send(simulation).await;
        assert_eq!((get_cache_status(&record), &record.headers["age"]), ("waspy-proxy; hit; ttl=2", &7.into()));
        assert!(!is_hit(simulation, TestRequest { api_key: "other", ..contact() }).await);
        assert!(!is_hit(simulation, TestRequest::get("/contacts/1?fields=name")).await);
        assert!(!is_hit(simulation, contact().with_header("accept-language", "es")).await);
        sleep(11 * SECOND - simulation.timeline.now()).await;
        assert!(!is_hit(simulation, contact()).await);
        assert_eq!(get_cache_status(&TestRequest::get("/channels").send(simulation).await), "");
        assert!(!is_hit(simulation, TestRequest::get("/channels")).await);
    });
}

#[test]
fn request_directives_bypass_cache() {
    Setup::new(SETTINGS).run_scenario(async |simulation| {
        let templates = || TestRequest::get("/templates");
        assert!(!is_hit(simulation, templates().with_header("cache-control", "no-store")).await);
        assert!(!is_hit(simulation, templates()).await);
        for (name, value) in
            [("cache-control", "private, No-Cache"), ("cache-control", "max-age=3"), ("pragma", "no-cache")]
        {
            sleep(5 * SECOND).await;
            assert!(is_hit(simulation, templates().with_header("cache-control", "max-age=6")).await);
            assert!(!is_hit(simulation, templates().with_header(name, value)).await, "{value}");
        }
    });
}

#[test]
fn write_invalidates_its_collection_for_every_key() {
    Setup::new(SETTINGS).run_scenario(async |simulation| {
        let paths = ["/templates", "/contacts/1", "/contacts/1/conversations"];
        for (write_path, expected) in [
            ("/channels", [false; 3]),
            ("/messages/1", [true; 3]),
            ("/contacts/2", [true, false, false]),
            ("/conversations/9", [true, true, false]),
            ("//%54emplates/", [false, true, true]),
        ] {
            build_write(write_path).send(simulation).await;
            for (path, expected) in paths.into_iter().zip(expected) {
                assert_eq!(is_hit(simulation, TestRequest::get(path)).await, expected, "{path} after {write_path}");
            }
        }
    });
}

#[test]
fn read_in_flight_during_write_is_neither_stored_nor_joined() {
    for is_late_read_concurrent in [false, true] {
        Setup::new(SETTINGS).run_scenario(async |simulation| {
            assert!(!is_hit(simulation, TestRequest::get("/channels")).await);
            simulation.waspy.max_latency.set(4 * SECOND);
            let slow_read = TestRequest::get("/contacts/1").spawn(simulation);
            sleep(100 * MILLISECOND).await;
            simulation.waspy.max_latency.set(100 * MILLISECOND);
            build_write("/contacts/1").send(simulation).await;
            sleep(if is_late_read_concurrent { MILLISECOND } else { 5 * SECOND }).await;
            let late_read = TestRequest::get("/contacts/1").send(simulation).await;
            assert!(!late_read.is_stale() && slow_read.await.unwrap().read_at < late_read.read_at);
            assert_eq!(TestRequest::get("/contacts/1").send(simulation).await.read_at, late_read.read_at);
        });
    }
}

#[test]
fn concurrent_misses_share_one_attempt() {
    Setup::new(SETTINGS).run_scenario(async |simulation| {
        simulation.waspy.max_latency.set(4 * SECOND);
        let mut clients = Vec::new();
        for _ in 0..10 {
            sleep(100 * MILLISECOND).await;
            clients.push(TestRequest::get("/templates").spawn(simulation));
        }
        let records = join_all(clients).await;
        assert_eq!(count_attempts(simulation), 1);
        assert!(records[1..].iter().all(|record| get_cache_status(record) == "waspy-proxy; fwd=miss; collapsed"));
        assert!(records[1..].iter().all(|record| record.headers.contains_key("age")));
    });
}

#[test]
fn error_is_not_stored_and_401_invalidates_its_key() {
    Setup::new(SETTINGS).run_scenario(async |simulation| {
        let templates = |api_key| TestRequest { api_key, ..TestRequest::get("/templates") };
        assert!(!is_hit(simulation, templates("crm")).await && !is_hit(simulation, templates("other")).await);
        for (status, stays_cached) in [(404, true), (401, false)] {
            simulation.waspy.set_fault_rule(move |_, _| Some(Fault::Rejected(status, "ERROR")));
            for _ in 0..2 {
                assert!(!is_hit(simulation, TestRequest::get("/contacts/1")).await);
            }
            assert_eq!(is_hit(simulation, templates("crm")).await, stays_cached);
            assert!(is_hit(simulation, templates("other")).await);
        }
    });
}
