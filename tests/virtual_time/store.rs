//! A store that is slow, full, corrupt, or written by another process.

use std::time::Duration;

use tokio::time::sleep;
use waspy_proxy::outbox::store::{Database, RequestFilter, RequestState, Statement, Value};

use crate::client::{Disconnect, Message, Reply};
use crate::rejections::{STORE_AT_ONCE, store_campaign};
use crate::simulation::{Setup, Simulation};
use crate::waspy::Fault;
use crate::{MILLISECOND, MINUTE, SECOND};

async fn run_sql(simulation: &Simulation, sql: &'static str, values: Vec<Value>) -> Vec<Vec<Value>> {
    simulation.database.write(vec![Statement { sql, values }]).await.unwrap().remove(0).rows
}

async fn send_message(simulation: &Simulation, message: Message) -> Reply {
    simulation.send_request(simulation.add_message(message), Disconnect::Never).await.reply
}

/// Stores a message without a receipt, as a client does that disconnects at once.
async fn send_and_disconnect(simulation: &Simulation, message: Message) {
    simulation.send_request(simulation.add_message(message), Disconnect::AfterTurns(0)).await;
}

#[test]
fn client_waits_two_seconds_for_commit_despite_shorter_max_wait() {
    for (write_delay, expected_reply) in [(1500 * MILLISECOND, Reply::Receipt), (3 * SECOND, Reply::Unknown)] {
        let (reply, history) =
            Setup::new("{outbox: {after: 0s}, queue: {max_wait: 1s}}").run_scenario(async |simulation| {
                sleep(SECOND / 2).await;
                simulation.database.write_delay.set(write_delay);
                let reply = send_message(simulation, Message::chat(0)).await;
                simulation.database.write_delay.take();
                reply
            });
        assert_eq!((reply, history.count_deliveries()), (expected_reply, 1), "write_delay is {write_delay:?}");
    }
}

#[test]
fn full_store_has_space_again_after_keep() {
    const MAX_BYTES: u64 = 20_000;
    let yaml = format!("outbox: {{after: 0s, keep: 5m, max_bytes: {MAX_BYTES}}}");
    Setup::new(&yaml).run_scenario(async |simulation| {
        let get_snapshot = || simulation.get_snapshots().remove(0);
        assert_eq!(get_snapshot().bytes, 0);
        let replies = simulation.send_all(&simulation.add_campaign("promo", 60), Disconnect::Never, 1).await;
        assert!(replies.iter().all(|reply| reply.is_success()) && replies.contains(&Reply::Accepted), "{replies:?}");
        let receipt_count = replies.iter().filter(|&&reply| reply == Reply::Receipt).count();

        sleep(4 * MINUTE).await;
        assert_eq!(simulation.list_rows().await.len(), receipt_count);
        assert!(get_snapshot().bytes > MAX_BYTES / 2, "{:?}", get_snapshot());
        sleep(2 * MINUTE).await;
        assert_eq!(simulation.list_rows().await, []);
        assert_eq!((get_snapshot().bytes, get_snapshot().problem), (0, None));
        assert_eq!(send_message(simulation, Message::chat(0)).await, Reply::Receipt);
    });
}

#[test]
fn corrupt_request_blocks_no_other_and_is_sent_once_restored() {
    let (_, history) = Setup::new(STORE_AT_ONCE).run_scenario(async |simulation| {
        let (store, filter) =
            (simulation.database.connect().store, RequestFilter { template: "promo".into(), caller: String::new() });
        store.add_pause(&filter).await.unwrap();
        store_campaign(simulation, "promo", 3).await;
        let intact = run_sql(simulation, "SELECT request FROM waspy_outbox_requests WHERE seq = 1", vec![]).await;
        let update = "UPDATE waspy_outbox_requests SET request = $1 WHERE seq = 1";
        run_sql(simulation, update, vec![Value::Blob(vec![0; 100].into())]).await;
        store.remove_pauses(&filter).await.unwrap();
        sleep(10 * SECOND).await;
        assert_eq!(simulation.waspy.count_deliveries(), 2);
        run_sql(simulation, update, intact.concat()).await;
    });
    // It is tried again after the longest attempt and the longest backoff.
    let delivery_time = history.get_last_delivery_time();
    assert!((5 * MINUTE..8 * MINUTE).contains(&delivery_time), "delivered after {delivery_time:?}");
}

#[test]
fn acknowledgement_that_fails_to_commit_is_written_later() {
    let (_, history) = Setup::new(STORE_AT_ONCE).run_scenario(async |simulation| {
        // The client acknowledges its receipt while the store is read-only, so the deletion of its key fails.
        let count_keys = async || {
            let query = Statement { sql: "SELECT id FROM waspy_outbox_resends", values: vec![] };
            simulation.database.read(vec![query]).await.unwrap()[0].rows.len()
        };
        assert_eq!(send_message(simulation, Message::chat(0)).await, Reply::Receipt);
        simulation.database.is_read_only.set(true);
        sleep(SECOND).await;
        assert_eq!(count_keys().await, 1);
        simulation.database.is_read_only.set(false);
        sleep(5 * SECOND).await;
        assert_eq!(count_keys().await, 0);
    });
    assert_eq!(history.count_deliveries(), 1);
}

#[test]
fn message_waits_behind_one_that_another_process_has_stored_in_same_file() {
    let (_, history) = Setup { replica_count: 2, ..Setup::new("{}") }.run_scenario(async |simulation| {
        for recipient in 1..=5 {
            send_and_disconnect(simulation, Message::chat(recipient)).await;
        }
        sleep(5 * SECOND).await;
        let recovery_time = simulation.timeline.now() + 10 * SECOND;
        simulation.waspy.set_fault_rule(move |now, index| {
            (index == Some(5) && now < recovery_time).then_some(Fault::ConnectFailed)
        });
        send_and_disconnect(simulation, Message { replica_index: 1, ..Message::chat(0) }).await;
        sleep(3 * SECOND).await;
        assert_eq!(send_message(simulation, Message::chat(0)).await, Reply::Accepted);
    });
    let last = history.attempts.iter().rfind(|attempt| attempt.is_delivery).unwrap();
    assert_eq!((history.count_deliveries(), last.message_index), (7, Some(6)));
}

#[test]
fn only_recipient_of_recently_stored_message_needs_lookup() {
    let (statement_counts, _) = Setup::new("{}").run_scenario(async |simulation| {
        let count_statements = async |recipient, delay: Duration| {
            sleep(delay).await;
            simulation.database.statement_count.set(0);
            assert_eq!(send_message(simulation, Message::chat(recipient)).await, Reply::Accepted);
            simulation.database.statement_count.get()
        };
        send_and_disconnect(simulation, Message::chat(1)).await;
        sleep(5 * SECOND).await;
        send_and_disconnect(simulation, Message::chat(0)).await;
        [count_statements(0, 10 * SECOND).await, count_statements(2, SECOND).await, count_statements(0, MINUTE).await]
    });
    assert_eq!(statement_counts, [1, 0, 0]);
}

#[test]
fn stored_message_is_updated_once_before_its_attempt_and_once_after() {
    let (_, history) = Setup::new(STORE_AT_ONCE).run_scenario(async |simulation| {
        run_sql(simulation, "CREATE TABLE updates (seq)", vec![]).await;
        let trigger = "CREATE TRIGGER count_updates AFTER UPDATE OF attempts, not_before ON waspy_outbox_requests
                       BEGIN INSERT INTO updates VALUES (new.seq); END";
        run_sql(simulation, trigger, vec![]).await;
        store_campaign(simulation, "promo", 10).await;
        simulation.wait_until_drained().await;
        assert_eq!(run_sql(simulation, "SELECT seq FROM updates", vec![]).await.len(), 20);
    });
    assert_eq!(history.count_rows(RequestState::Sent), 10);
}

#[test]
fn message_stored_in_flight_is_retried_under_its_key_after_crash() {
    let (_, history) = Setup::new("{}").run_scenario(async |simulation| {
        simulation.waspy.max_latency.set(8 * SECOND);
        simulation.send_request(simulation.add_message(Message::chat(0)), Disconnect::After(SECOND)).await;
        sleep(SECOND).await;
        simulation.restart_process(0, true).await;
    });
    assert_eq!(history.attempts.iter().map(|attempt| attempt.is_replay).collect::<Vec<_>>(), [false, true]);
    assert_eq!(history.rows, [(0, RequestState::Sent)]);
}

async fn is_leased(simulation: &Simulation) -> bool {
    let store = simulation.database.connect().store;
    store.get_overview(simulation.timeline.get_wall_time(), 0, 1).await.unwrap().is_leased_elsewhere
}

#[test]
fn process_holds_lease_exactly_while_it_has_work() {
    Setup::new(STORE_AT_ONCE).run_scenario(async |simulation| {
        sleep(MINUTE).await;
        assert!(!is_leased(simulation).await);
        simulation.waspy.set_fault_rule(|now, _| (now < 2 * MINUTE).then_some(Fault::ConnectFailed));
        store_campaign(simulation, "promo", 1).await;
        for _ in 0..100 {
            sleep(SECOND / 2).await;
            assert!(is_leased(simulation).await, "at {:?}", simulation.timeline.now());
        }
        simulation.wait_until_drained().await;
        sleep(MINUTE).await;
        assert!(!is_leased(simulation).await);
    });
}

#[test]
fn shutdown_releases_lease_of_drained_backlog() {
    // The lease would expire during the default grace period.
    Setup::new("{outbox: {after: 0s}, shutdown_grace: 1s}").run_scenario(async |simulation| {
        store_campaign(simulation, "promo", 1).await;
        sleep(1500 * MILLISECOND).await;
        assert!(is_leased(simulation).await);
        simulation.stop_process(0, false).await;
        assert!(!is_leased(simulation).await);
    });
}
