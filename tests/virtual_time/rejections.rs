//! A stored backlog survives the failures that are not its messages' own.

use std::rc::Rc;

use tokio::time::sleep;
use waspy_proxy::outbox::store::RequestState;

use crate::client::{Disconnect, Message, Reply};
use crate::simulation::{Setup, Simulation};
use crate::waspy::{Fault, REVOKED_KEY};
use crate::{MINUTE, SECOND};

pub const STORE_AT_ONCE: &str = "outbox: {after: 0s}";
const PLAN_LAPSED: Fault = Fault::Rejected(402, "PLAN_LAPSED");
const UNKNOWN_CODE: Fault = Fault::Rejected(422, "NEW_CODE");

pub async fn store_campaign(simulation: &Rc<Simulation>, template: &'static str, count: usize) {
    // Without delays, the messages are stored in the order of their indexes.
    let max_delay = simulation.database.max_delay.take();
    let replies = simulation.send_all(&simulation.add_campaign(template, count), Disconnect::Never, 1).await;
    assert_eq!(replies, vec![Reply::Receipt; count]);
    simulation.database.max_delay.set(max_delay);
}

/// Stores 200 messages that get 402 for two minutes, and returns how many end `sent` and how many `rejected`.
fn run_lapsed_plan(yaml: &str, has_own_key: bool, replays_rejections: bool) -> (usize, usize) {
    let (_, history) = Setup::new(yaml).run_scenario(async |simulation| {
        simulation.waspy.replays_rejections.set(replays_rejections);
        simulation.waspy.set_fault_rule(|now, _| (now < 2 * MINUTE).then_some(PLAN_LAPSED));
        let add_message =
            |recipient| simulation.add_message(Message { has_own_key, ..Message::template("promo", recipient) });
        simulation.send_all(&(0..200).map(add_message).collect::<Vec<_>>(), Disconnect::Never, 1).await;
        sleep(110 * SECOND).await;
        let blocked = simulation.list_blocked_flows();
        assert_eq!(
            blocked.iter().map(|flow| (flow.error.status, &*flow.error.code)).collect::<Vec<_>>(),
            [(402, "PLAN_LAPSED")]
        );
        simulation.wait_until_drained().await;
        assert_eq!(simulation.list_blocked_flows(), []);
    });
    // A burst of 20 is in flight before the first rejection arrives.
    let rejection_count = history.attempts.iter().filter(|attempt| attempt.status == 402 && !attempt.is_replay).count();
    assert!(rejection_count <= 35, "{rejection_count} attempts were rejected");
    assert!(history.get_last_delivery_time() < 5 * MINUTE, "drained after {:?}", history.get_last_delivery_time());
    (history.count_rows(RequestState::Sent), history.count_rows(RequestState::Rejected))
}

#[test]
fn lapsed_plan_loses_no_message() {
    let once = "{outbox: {after: 0s}, templates: [{name: promo, once: true}]}";
    for replays_rejections in [false, true] {
        assert_eq!(run_lapsed_plan(STORE_AT_ONCE, false, replays_rejections), (200, 0));
        assert_eq!(run_lapsed_plan(once, false, replays_rejections), (200, 0));
    }
    assert_eq!(run_lapsed_plan(STORE_AT_ONCE, true, false), (200, 0));
}

#[test]
fn rejection_replayed_under_own_key_is_final() {
    let (sent_count, rejected_count) = run_lapsed_plan(STORE_AT_ONCE, true, true);
    assert_eq!(sent_count + rejected_count, 200);
    assert!((5..=35).contains(&rejected_count), "rejected_count is {rejected_count}");
}

fn check_messages_that_always_get_500(poison_count: usize) {
    let yaml = "outbox: {after: 0s, expires: 6m}";
    let (_, history) = Setup::new(yaml).run_scenario(async |simulation| {
        simulation
            .waspy
            .set_fault_rule(move |_, index| index.filter(|&index| index < poison_count).map(|_| Fault::InternalError));
        store_campaign(simulation, "promo", poison_count + 50).await;
    });
    let first = history.attempts.iter().find(|attempt| attempt.is_delivery).unwrap().time;
    assert!(first < 5 * SECOND, "behind {poison_count}, the first valid message waits {first:?}");
    let last = history.get_last_delivery_time();
    assert!(last < 4 * MINUTE, "behind {poison_count}, the last valid message waits {last:?}");
    // One that has had no attempt by its expiry is not `Unknown`.
    let failed_count = history.count_rows(RequestState::Unknown) + history.count_rows(RequestState::Expired);
    assert_eq!((history.count_deliveries(), failed_count), (50, poison_count));
}

#[test]
fn ten_messages_that_always_get_500_do_not_block_others() {
    check_messages_that_always_get_500(10);
}

#[test]
fn hundred_messages_that_always_get_500_do_not_block_others() {
    check_messages_that_always_get_500(100);
}

#[test]
fn consecutive_unknown_rejections_barely_slow_campaign() {
    let [valid, rejected] = [0..0, 50..150].map(|rejected_indexes| {
        let scenario = async |simulation: &Rc<Simulation>| {
            simulation.waspy.set_fault_rule(move |_, index| rejected_indexes.contains(&index?).then_some(UNKNOWN_CODE));
            store_campaign(simulation, "promo", 400).await;
        };
        Setup::new(STORE_AT_ONCE).run_scenario(scenario).1
    });
    assert_eq!((rejected.count_rows(RequestState::Sent), rejected.count_rows(RequestState::Rejected)), (300, 100));
    let (expected, actual) = (valid.get_last_delivery_time(), rejected.get_last_delivery_time());
    assert!(actual < expected.mul_f64(1.1), "it takes {actual:?}, and {expected:?} without rejections");
}

#[test]
fn rejections_at_end_of_list_become_final() {
    for (rejected_count, max_duration) in [(4, 15 * SECOND), (5, 6 * MINUTE)] {
        let (duration, history) = Setup::new("outbox: {after: 0s, expires: 5m}").run_scenario(async |simulation| {
            simulation.waspy.set_fault_rule(|_, index| (index? >= 20).then_some(UNKNOWN_CODE));
            store_campaign(simulation, "promo", 20 + rejected_count).await;
            simulation.wait_until_drained().await;
            simulation.timeline.now()
        });
        assert_eq!(
            (history.count_rows(RequestState::Sent), history.count_rows(RequestState::Rejected)),
            (20, rejected_count)
        );
        assert!(duration < max_duration, "{rejected_count} rejections are final after {duration:?}");
    }
}

#[test]
fn rejection_of_attempt_in_flight_during_transfer_is_not_final() {
    let (_, history) = Setup::new("{}").run_scenario(async |simulation| {
        simulation.waspy.max_latency.set(4 * SECOND);
        simulation.waspy.set_fault_rule(|now, _| (now < SECOND).then_some(PLAN_LAPSED));
        simulation.send_request(simulation.add_message(Message::chat(0)), Disconnect::After(SECOND)).await;
    });
    assert_eq!((history.attempts[0].status, &history.rows[..]), (402, &[(0, RequestState::Sent)][..]));
}

#[test]
fn backlog_of_revoked_key_gets_only_probes() {
    let (_, history) = Setup::new("outbox: {after: 0s, expires: 5m}").run_scenario(async |simulation| {
        let index = simulation.add_message(Message { api_key: REVOKED_KEY, ..Message::template("promo", 0) });
        assert_eq!(simulation.send_request(index, Disconnect::Never).await.reply, Reply::Receipt);
    });
    // The interval doubles from a sixteenth of the window up to the window.
    assert!((5..=10).contains(&history.attempts.len()), "{} attempts", history.attempts.len());
    assert_eq!(history.rows, [(0, RequestState::Expired)]);
}

#[test]
fn recipient_errors_are_final_at_once() {
    let (_, history) = Setup::new(STORE_AT_ONCE).run_scenario(async |simulation| {
        simulation.waspy.set_fault_rule(|_, _| Some(Fault::Rejected(400, "INVALID_PHONE")));
        store_campaign(simulation, "promo", 30).await;
    });
    assert_eq!((history.count_rows(RequestState::Rejected), history.attempts.len()), (30, 30));
}

#[test]
fn expiry_under_open_breaker_ends_rejected() {
    let (_, history) = Setup::new("outbox: {after: 0s, expires: 3m}").run_scenario(async |simulation| {
        simulation.waspy.set_fault_rule(|_, _| Some(PLAN_LAPSED));
        store_campaign(simulation, "promo", 100).await;
    });
    assert_eq!(history.count_rows(RequestState::Rejected), 100);
}

#[test]
fn connected_client_is_forwarded_while_breaker_is_open() {
    let (_, history) = Setup::new(STORE_AT_ONCE).run_scenario(async |simulation| {
        let send_message = async |recipient| {
            simulation
                .send_request(simulation.add_message(Message::template("promo", recipient)), Disconnect::Never)
                .await
                .reply
        };
        simulation.waspy.set_fault_rule(|_, _| Some(PLAN_LAPSED));
        store_campaign(simulation, "promo", 50).await;
        sleep(3 * MINUTE).await;
        assert_eq!(send_message(1000).await, Reply::Rejected(402));
        simulation.waspy.set_fault_rule(|_, _| None);
        assert_eq!(send_message(1001).await, Reply::Accepted);
        sleep(3 * SECOND).await;
        assert_eq!(simulation.list_blocked_flows(), []);
    });
    assert_eq!((history.count_rows(RequestState::Sent), history.rows.len(), history.count_deliveries()), (50, 50, 51));
}

#[test]
fn listed_callers_new_key_sends_backlog_of_revoked_key_in_order() {
    let hash_key = |key: &str| hex::encode(ring::digest::digest(&ring::digest::SHA256, key.as_bytes()));
    let callers = [REVOKED_KEY, "valid"].map(|key| format!("{{name: crm, key_sha256: \"{}\"}}", hash_key(key)));
    let yaml = format!("{{outbox: {{after: 0s}}, callers: [{}]}}", callers.join(", "));
    // With the second, every message under the new key is behind one under the revoked key.
    for recipients in [&[0, 1, 2, 3][..], &[0]] {
        let (_, history) = Setup::new(&yaml).run_scenario(async |simulation| {
            let add_messages = |api_key, recipients: &[usize]| -> Vec<_> {
                recipients
                    .iter()
                    .map(|&to| simulation.add_message(Message { api_key, ..Message::template("order", to) }))
                    .collect()
            };
            simulation.send_all(&add_messages(REVOKED_KEY, &[0, 1, 2]), Disconnect::Never, 1).await;
            sleep(MINUTE).await;
            let blocked = simulation.list_blocked_flows();
            assert_eq!(
                blocked.iter().map(|flow| (&*flow.caller, flow.error.status)).collect::<Vec<_>>(),
                [("crm", 401)]
            );
            simulation.send_all(&add_messages("valid", recipients), Disconnect::Never, 1).await;
        });
        assert_eq!(history.count_deliveries(), 3 + recipients.len());
        assert!(
            history.get_last_delivery_time() < 125 * SECOND,
            "drained after {:?}",
            history.get_last_delivery_time()
        );
    }
}
