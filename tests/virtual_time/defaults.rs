//! With the default settings, the proxy's own queue loses no message.

use std::rc::Rc;
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::sleep;
use waspy_proxy::outbox::store::RequestState;

use crate::client::{Disconnect, Message, Reply};
use crate::simulation::{Setup, Simulation, StoreKind};
use crate::waspy::Fault;
use crate::{MILLISECOND, MINUTE, SECOND};

const TIMEOUT: Disconnect = Disconnect::After(Duration::from_secs(15));

/// Starts a client for a new recipient after each `interval`, and returns their messages' indexes once all have ended.
async fn send_periodically(
    simulation: &Rc<Simulation>,
    template: Option<&'static str>,
    interval: Duration,
    count: usize,
    disconnect: Disconnect,
) -> Vec<usize> {
    let (mut indexes, mut clients) = (Vec::new(), Vec::new());
    for _ in 0..count {
        let recipient = simulation.messages.borrow().len();
        let (index, simulation) =
            (simulation.add_message(Message { template, ..Message::chat(recipient) }), simulation.clone());
        indexes.push(index);
        clients.push(spawn_local(async move { simulation.send_request(index, disconnect).await }));
        sleep(interval).await;
    }
    for client in clients {
        client.await.unwrap();
    }
    indexes
}

/// Sorted. A request that Waspy has not accepted takes `Duration::MAX`.
fn list_response_times(simulation: &Simulation, indexes: &[usize]) -> Vec<Duration> {
    let requests = indexes.iter().map(|&index| simulation.messages.borrow()[index].requests[0]);
    let times =
        requests.map(|found| if found.reply == Reply::Accepted { found.ended - found.started } else { Duration::MAX });
    let mut times: Vec<_> = times.collect();
    times.sort();
    times
}

fn check_two_hour_outage(store: StoreKind) {
    let (outage_end, disconnect) = (120 * MINUTE, Disconnect::After(5 * SECOND));
    let (times, history) = Setup { store, ..Setup::new("{}") }.run_scenario(async |simulation| {
        simulation.waspy.set_fault_rule(move |now, _| (now < outage_end).then_some(Fault::Unavailable));
        let run_app = async |template| {
            send_periodically(simulation, template, 5 * MINUTE, 20, disconnect).await;
            send_periodically(simulation, template, 6 * SECOND, 200, disconnect).await;
            let indexes = send_periodically(simulation, template, 6 * SECOND, 30, disconnect).await;
            // The first two arrive before the probe that finds Waspy back.
            list_response_times(simulation, &indexes[2..])
        };
        <[_; 2]>::from(tokio::join!(run_app(None), run_app(Some("login_code"))))
    });
    assert!(times.iter().flatten().all(|&time| time < SECOND), "{store:?}: response times are {times:?}");
    let deliveries = history.attempts.iter().filter(|attempt| attempt.is_delivery);
    let get_arrival = |index: Option<usize>| history.messages[index.unwrap()].requests[0].started;
    let max_age = deliveries.map(|attempt| attempt.time - get_arrival(attempt.message_index)).max().unwrap();
    assert!((14 * MINUTE..15 * MINUTE + SECOND).contains(&max_age), "{store:?}: max_age is {max_age:?}");
}

#[test]
fn chat_and_login_codes_recover_at_once_after_two_hour_outage() {
    check_two_hour_outage(StoreKind::Unshared);
}

#[test]
fn chat_and_login_codes_recover_at_once_without_store() {
    check_two_hour_outage(StoreKind::Missing);
}

#[test]
fn confirmations_with_short_timeout_survive_outage() {
    let (_, history) = Setup::new("{}").run_scenario(async |simulation| {
        simulation.waspy.set_fault_rule(|now, _| (now < 3 * MINUTE).then_some(Fault::Unavailable));
        send_periodically(simulation, Some("order"), 3 * SECOND, 60, Disconnect::After(2 * SECOND)).await
    });
    assert_eq!(history.count_deliveries(), 60);
}

#[test]
fn chunks_get_receipts_after_first_timeouts() {
    let (error_counts, history) = Setup::new("{}").run_scenario(async |simulation| {
        let mut error_counts = Vec::new();
        for chunk in simulation.add_campaign("promo", 2000).chunks(200) {
            error_counts
                .push(simulation.send_all(chunk, TIMEOUT, 1).await.iter().filter(|reply| !reply.is_success()).count());
        }
        error_counts
    });
    assert_eq!((history.count_deliveries(), &error_counts[2..]), (2000, &[0; 8][..]));
}

#[test]
fn campaign_sent_at_once_uses_quota_and_does_not_delay_chat() {
    let ((times, attempt_count), history) = Setup::new("{}").run_scenario(async |simulation| {
        simulation.send_all(&simulation.add_campaign("promo", 2000), TIMEOUT, 1).await;
        let chat = send_periodically(simulation, None, 5 * SECOND, 150, TIMEOUT).await;
        let attempt_count =
            simulation.waspy.count_attempts(|attempt| (2 * MINUTE..12 * MINUTE).contains(&attempt.time));
        (list_response_times(simulation, &chat), attempt_count)
    });
    assert_eq!(history.count_deliveries(), 2150);
    assert!(times[142] < SECOND, "chat's p95 is {:?}", times[142]);
    assert!(attempt_count >= 1164, "{attempt_count} of 1200 tokens were used");
}

#[test]
fn list_sent_again_after_any_failure_is_delivered_once() {
    let (round_count, history) = Setup::new("{}").run_scenario(async |simulation| {
        let (campaign, mut round_count) = (simulation.add_campaign("promo", 2000), 1);
        while !simulation
            .send_all(&campaign, Disconnect::After(10 * SECOND), 1)
            .await
            .iter()
            .all(|reply| reply.is_success())
        {
            round_count += 1;
            sleep(SECOND).await;
        }
        round_count
    });
    assert_eq!((history.count_deliveries(), round_count), (2000, 2));
}

#[test]
fn retrying_clients_spend_no_token_on_replays() {
    for store in [StoreKind::Unshared, StoreKind::Missing] {
        for has_own_key in [false, true] {
            let (replies, history) = Setup { store, ..Setup::new("{}") }.run_scenario(async |simulation| {
                let add_message = |recipient| {
                    simulation.add_message(Message { has_own_key, ..Message::template("promo", recipient) })
                };
                simulation.send_all(&(0..400).map(add_message).collect::<Vec<_>>(), TIMEOUT, 30).await
            });
            assert!(replies.iter().all(|reply| reply.is_success()), "{store:?}, has_own_key {has_own_key}");
            assert_eq!(
                (history.count_deliveries(), history.attempts.len()),
                (400, 400),
                "{store:?}, has_own_key {has_own_key}"
            );
        }
    }
}

#[test]
fn retry_through_another_replica_is_delivered_once() {
    for retry_delay in [0, 10, 500, 5000] {
        let setup = Setup { store: StoreKind::Shared, replica_count: 2, ..Setup::new("{}") };
        let (reply, history) = setup.run_scenario(async |simulation| {
            simulation.waspy.max_latency.set(5 * SECOND);
            let index = simulation.add_message(Message::chat(0));
            simulation.send_request(index, Disconnect::After(2 * SECOND)).await;
            simulation.messages.borrow_mut()[index].message.replica_index = 1;
            sleep(retry_delay * MILLISECOND).await;
            simulation.send_request(index, Disconnect::Never).await.reply
        });
        assert_eq!((reply, history.attempts.len()), (Reply::Accepted, 1), "retry_delay is {retry_delay} ms");
    }
}

#[test]
fn restart_during_campaign_refuses_nothing() {
    let (replies, history) = Setup::new("{}").run_scenario(async |simulation| {
        let restart = async {
            sleep(30 * SECOND).await;
            simulation.restart_process(0, false).await;
        };
        let campaign = simulation.add_campaign("promo", 300);
        tokio::join!(simulation.send_all(&campaign, Disconnect::Never, 1), restart).0
    });
    assert!(replies.iter().all(|reply| reply.is_success()));
    assert_eq!(history.count_deliveries(), 300);
}

#[test]
fn clients_without_timeout_get_waspys_responses_and_create_no_store() {
    Setup::new("{}").run_scenario(async |simulation| {
        assert_eq!(
            simulation.send_all(&simulation.add_campaign("promo", 450), Disconnect::Never, 1).await,
            [Reply::Accepted; 450]
        );
        assert!(!simulation.database.exists());
    });
}

#[test]
fn failure_that_client_has_read_is_not_sent_later() {
    let (reply, history) = Setup::new("{}").run_scenario(async |simulation| {
        simulation.waspy.set_fault_rule(|_, _| Some(Fault::Unavailable));
        let reply = simulation.send_request(simulation.add_message(Message::chat(0)), Disconnect::Never).await.reply;
        simulation.waspy.set_fault_rule(|_, _| None);
        sleep(20 * MINUTE).await;
        reply
    });
    assert_eq!((reply, history.count_deliveries(), history.rows.len()), (Reply::Unknown, 0, 0));
}

#[test]
fn message_with_deadline_is_neither_stored_nor_sent_late() {
    let by_template = ("templates: [{name: code, max_wait: 30s}]", None);
    for (yaml, deadline) in [by_template, ("{}", Some(30 * SECOND))] {
        for (outage_end, expected_count) in [(3 * SECOND, 1), (40 * SECOND, 0)] {
            let (_, history) = Setup::new(yaml).run_scenario(async |simulation| {
                simulation.waspy.set_fault_rule(move |now, _| (now < outage_end).then_some(Fault::ConnectFailed));
                let index = simulation.add_message(Message { deadline, ..Message::template("code", 0) });
                simulation.send_request(index, Disconnect::After(2 * SECOND)).await;
                sleep(5 * MINUTE).await;
            });
            assert_eq!((history.count_deliveries(), history.rows.len()), (expected_count, 0), "{yaml}, {outage_end:?}");
        }
    }
}

#[test]
fn direct_message_runs_no_statement_on_unshared_store_and_one_on_shared_store() {
    for (store, expected_count) in [(StoreKind::Unshared, 0), (StoreKind::Shared, 20)] {
        let (statement_count, history) = Setup { store, ..Setup::new("{}") }.run_scenario(async |simulation| {
            simulation.send_request(simulation.add_message(Message::chat(0)), Disconnect::AfterTurns(0)).await;
            sleep(2 * MINUTE).await;
            simulation.database.statement_count.set(0);
            send_periodically(simulation, None, SECOND, 10, TIMEOUT).await;
            send_periodically(simulation, Some("order"), SECOND, 10, TIMEOUT).await;
            simulation.database.statement_count.get()
        });
        assert_eq!((statement_count, history.count_rows(RequestState::Sent)), (expected_count, 1), "{store:?}");
    }
}

#[test]
fn response_that_arrives_with_its_deadline_is_never_reported_as_not_sent() {
    for turn_count in 0..4 {
        let (replies, history) = Setup::new("").run_scenario(async |simulation| {
            // Until the first response, attempts start one at a time.
            simulation.send_request(simulation.add_message(Message::chat(10)), Disconnect::Never).await;
            simulation.waspy.max_latency.set(10 * SECOND);
            simulation.waspy.response_turn_count.set(turn_count);
            let add_message =
                |recipient| simulation.add_message(Message { deadline: Some(2 * SECOND), ..Message::chat(recipient) });
            let messages: Vec<_> = (0..10).map(add_message).collect();
            // As after a suspended process, the deadlines and the responses are all due at once.
            let suspend = async {
                sleep(SECOND).await;
                tokio::time::advance(20 * SECOND).await;
            };
            tokio::join!(simulation.send_all(&messages, Disconnect::Never, 1), suspend).0
        });
        assert_eq!(history.count_deliveries(), 11);
        assert!(
            replies.iter().all(|reply| matches!(reply, Reply::Accepted | Reply::Unknown)),
            "{turn_count}: {replies:?}"
        );
    }
}
