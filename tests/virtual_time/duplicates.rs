//! What a retry gets, by what has become of its original.

use std::time::Duration;

use tokio::time::sleep;
use waspy_proxy::outbox::store::RequestState;

use crate::client::{Disconnect, Message, Reply};
use crate::simulation::{Setup, Simulation, StoreKind};
use crate::waspy::{Fault, REVOKED_KEY};
use crate::{MILLISECOND, SECOND};

const CLIENT_TIMEOUT: Disconnect = Disconnect::After(Duration::from_secs(2));
const SHORT_EXPIRY: &str = "outbox: {disconnect_expires: 30s}";

/// Stores a keyless message whose client times out, and whose attempts get `fault`. Returns its index once its row is
/// in `state`.
async fn store_original(simulation: &Simulation, fault: Fault, state: RequestState) -> usize {
    simulation.waspy.set_fault_rule(move |_, _| Some(fault));
    let index = simulation.add_message(Message::chat(0));
    assert_eq!(simulation.send_request(index, CLIENT_TIMEOUT).await.reply, Reply::Disconnected);
    if state != RequestState::Queued {
        simulation.wait_until_drained().await;
    }
    sleep(SECOND).await;
    assert_eq!(simulation.list_rows().await, [(index, state)]);
    index
}

#[test]
fn retry_of_stored_message_is_sent_only_if_original_is_known_undelivered() {
    for (fault, state, expected_delivery_count) in
        [(Fault::ConnectFailed, RequestState::Expired, 1), (Fault::InternalError, RequestState::Unknown, 0)]
    {
        let (reply, history) = Setup::new(SHORT_EXPIRY).run_scenario(async |simulation| {
            let index = store_original(simulation, fault, state).await;
            simulation.waspy.set_fault_rule(|_, _| None);
            simulation.send_request(index, Disconnect::Never).await.reply
        });
        assert_eq!(reply, if state == RequestState::Unknown { Reply::Unknown } else { Reply::Receipt });
        assert_eq!((history.rows.len(), history.count_deliveries()), (1, expected_delivery_count), "{state:?}");
    }
}

#[test]
fn retry_gets_no_receipt_if_its_originals_expiry_cannot_be_written() {
    // A queued original may still be sent, so its retry must not get `not-sent`.
    for (state, expected_reply) in [(RequestState::Queued, Reply::Unknown), (RequestState::Expired, Reply::NotSent)] {
        let (reply, _) = Setup::new(SHORT_EXPIRY).run_scenario(async |simulation| {
            let index = store_original(simulation, Fault::ConnectFailed, state).await;
            simulation.database.is_read_only.set(true);
            let reply = simulation.send_request(index, Disconnect::Never).await.reply;
            simulation.database.is_read_only.set(false);
            reply
        });
        assert_eq!(reply, expected_reply, "{state:?}");
    }
}

#[test]
fn disconnected_duplicate_is_sent_if_its_original_fails() {
    let ([original, duplicate], history) = Setup::new("queue: {max_wait: 10s}").run_scenario(async |simulation| {
        simulation.waspy.set_fault_rule(|now, _| (now < 30 * SECOND).then_some(Fault::ConnectFailed));
        let index = simulation.add_message(Message { has_own_key: true, ..Message::chat(0) });
        let send_duplicate = async {
            sleep(SECOND).await;
            simulation.send_request(index, Disconnect::After(SECOND)).await
        };
        <[_; 2]>::from(tokio::join!(simulation.send_request(index, Disconnect::Never), send_duplicate))
    });
    assert_eq!((original.reply, duplicate.reply), (Reply::NotSent, Reply::Disconnected));
    assert_eq!(history.count_deliveries(), 1);
}

#[test]
fn retry_under_own_key_through_another_replica_spends_no_attempt() {
    let setup = Setup { store: StoreKind::Shared, replica_count: 2, ..Setup::new("{}") };
    let (reply, history) = setup.run_scenario(async |simulation| {
        simulation.waspy.max_latency.set(8 * SECOND);
        let index = simulation.add_message(Message { has_own_key: true, ..Message::chat(0) });
        // The retry arrives before the first replica sees the disconnect.
        let send_retry = async {
            sleep(1900 * MILLISECOND).await;
            simulation.messages.borrow_mut()[index].message.replica_index = 1;
            simulation.send_request(index, Disconnect::Never).await.reply
        };
        tokio::join!(simulation.send_request(index, CLIENT_TIMEOUT), send_retry).1
    });
    assert_eq!((reply, history.attempts.len()), (Reply::Accepted, 1));
}

#[test]
fn once_message_takes_its_duplicates_api_key_after_attempt_in_flight() {
    let yaml = "{outbox: {after: 0s}, templates: [{name: promo, once: true}]}";
    let (_, history) = Setup::new(yaml).run_scenario(async |simulation| {
        // Waspy accepts the valid key first, so that the duplicate need not verify it.
        simulation.send_request(simulation.add_message(Message::chat(1)), Disconnect::Never).await;
        simulation.wait_until_drained().await;
        simulation.waspy.max_latency.set(4 * SECOND);
        let index = simulation.add_message(Message { api_key: REVOKED_KEY, ..Message::template("promo", 0) });
        assert_eq!(simulation.send_request(index, Disconnect::Never).await.reply, Reply::Receipt);
        sleep(SECOND).await;
        assert_eq!(simulation.waspy.count_attempts(|attempt| attempt.status == 401), 1);
        simulation.messages.borrow_mut()[index].message.api_key = "valid";
        assert!(simulation.send_request(index, Disconnect::Never).await.reply.is_success());
    });
    assert_eq!((history.rows.len(), history.count_rows(RequestState::Sent)), (2, 2));
}

#[test]
fn retry_gets_receipt_before_max_wait_if_original_stays_in_flight() {
    let (retry, history) = Setup::new("queue: {max_wait: 10s}").run_scenario(async |simulation| {
        simulation.waspy.max_latency.set(50 * SECOND);
        let index = simulation.add_message(Message::chat(0));
        simulation.send_request(index, CLIENT_TIMEOUT).await;
        simulation.send_request(index, Disconnect::Never).await
    });
    assert_eq!((retry.reply, history.count_deliveries()), (Reply::Receipt, 1));
    assert!((8 * SECOND..10 * SECOND).contains(&(retry.ended - retry.started)), "{retry:?}");
}

#[test]
fn retry_under_own_key_is_replayed_from_store_after_restart() {
    let (reply, history) = Setup::new("{}").run_scenario(async |simulation| {
        let index = simulation.add_message(Message { has_own_key: true, ..Message::chat(0) });
        simulation.send_request(index, Disconnect::AfterTurns(0)).await;
        simulation.wait_until_drained().await;
        simulation.restart_process(0, true).await;
        simulation.send_request(index, Disconnect::Never).await.reply
    });
    assert_eq!((reply, history.attempts.len()), (Reply::Accepted, 1));
}
