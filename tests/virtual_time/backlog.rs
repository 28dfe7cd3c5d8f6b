//! Admission to the outbox, and the commands that stop a backlog.

use std::rc::Rc;

use tokio::time::sleep;
use waspy_proxy::outbox::store::{RequestFilter, RequestState};

use crate::client::{Disconnect, Message, Reply};
use crate::rejections::{STORE_AT_ONCE, store_campaign};
use crate::simulation::{Setup, Simulation};
use crate::waspy::Fault;
use crate::{MINUTE, SECOND};

const TEMPLATES: [&str; 10] = ["a", "b", "c", "d", "e", "f", "g", "h", "i", "j"];

/// Runs `stop_backlog` shortly before the second window, whose tokens must then all go to connected clients.
fn check_tokens_after_stop(stop_backlog: impl AsyncFnOnce(&Rc<Simulation>)) {
    let yaml =
        format!("templates: [{}]", TEMPLATES.map(|name| format!("{{name: {name}, outbox_after: 0s}}")).join(", "));
    Setup::new(&yaml).run_scenario(async |simulation| {
        for template in TEMPLATES {
            store_campaign(simulation, template, 40).await;
        }
        sleep(50 * SECOND).await;
        stop_backlog(simulation).await;
        sleep(2 * SECOND).await;
        let stopped_count = simulation.waspy.count_deliveries();
        sleep(MINUTE).await;
        assert_eq!(simulation.waspy.count_deliveries(), stopped_count);
        let indexes: Vec<_> = (0..100).map(|recipient| simulation.add_message(Message::chat(recipient))).collect();
        assert_eq!(simulation.send_all(&indexes, Disconnect::After(5 * SECOND), 1).await, [Reply::Accepted; 100]);
        cancel_all(simulation).await;
    });
}

async fn cancel_all(simulation: &Rc<Simulation>) {
    let store = simulation.database.connect().store;
    let span = store.get_next_range(None).await.unwrap().unwrap();
    store.cancel_rows(span, &RequestFilter::default().into(), simulation.timeline.get_wall_time()).await.unwrap();
}

#[test]
fn cancel_spends_no_token_on_prefetched_jobs() {
    check_tokens_after_stop(cancel_all);
}

#[test]
fn pause_spends_no_token_on_prefetched_jobs() {
    check_tokens_after_stop(async |simulation| {
        let store = simulation.database.connect().store;
        for template in TEMPLATES {
            store.add_pause(&RequestFilter { template: template.into(), ..RequestFilter::default() }).await.unwrap();
        }
    });
}

#[test]
fn shutdown_spends_no_token_on_prefetched_jobs() {
    check_tokens_after_stop(async |simulation| simulation.wait_for_process(0).await.components.outbox.stop_sending());
}

#[test]
fn admission_counts_every_flows_share() {
    let yaml = STORE_AT_ONCE.replace('}', ", expires: 60s}");
    let (receipt_count, history) = Setup::new(&yaml).run_scenario(async |simulation| {
        let campaigns: Vec<_> =
            TEMPLATES[..4].iter().flat_map(|template| simulation.add_campaign(template, 100)).collect();
        simulation
            .send_all(&campaigns, Disconnect::Never, 1)
            .await
            .iter()
            .filter(|&&reply| reply == Reply::Receipt)
            .count()
    });
    let expired_count = history.count_rows(RequestState::Expired);
    assert!(receipt_count >= 100 && expired_count <= 12, "{expired_count} of {receipt_count} receipts expired");
}

#[test]
fn message_waits_behind_stored_one_through_short_store_failure_only() {
    for (failure_duration, is_in_order) in [(SECOND, true), (MINUTE, false)] {
        for yaml in ["{}", STORE_AT_ONCE] {
            Setup::new(yaml).run_scenario(async |simulation| {
                simulation.waspy.set_fault_rule(|now, index| {
                    (index == Some(0) && now < 3 * SECOND).then_some(Fault::ConnectFailed)
                });
                let [first, second] = [(); 2].map(|()| simulation.add_message(Message::chat(0)));
                simulation.send_request(first, Disconnect::AfterTurns(0)).await;
                sleep(SECOND / 2).await;
                let fail_store = async {
                    simulation.database.failure_rate.set(1.0);
                    sleep(failure_duration).await;
                    simulation.database.failure_rate.set(0.0);
                };
                let ((), request) =
                    tokio::join!(fail_store, simulation.send_request(second, Disconnect::After(10 * SECOND)));
                assert_eq!(request.reply, Reply::Accepted, "{yaml}, {failure_duration:?}");
                let attempts = simulation.waspy.attempts.borrow();
                let delivered = attempts.iter().find(|attempt| attempt.is_delivery).unwrap().message_index;
                assert_eq!(delivered == Some(first), is_in_order, "{yaml}, {failure_duration:?}");
            });
        }
    }
}

#[test]
fn poll_queries_few_of_many_unchanged_flows() {
    const FLOW_COUNT: usize = 160;
    let yaml = "outbox: {after: 0s, expires: 30d}\nquota: {limit: 1, window: 1h}";
    Setup::new(yaml).run_scenario(async |simulation| {
        // Each flow has one message loaded, and one behind it that a query does not find.
        for index in 0..2 * FLOW_COUNT {
            let message = Message::template(format!("template_{}", index / 2).leak(), 0);
            simulation.send_request(simulation.add_message(message), Disconnect::Never).await;
        }
        sleep(5 * SECOND).await;
        let statement_count = simulation.database.statement_count.get();
        sleep(10 * SECOND).await;
        // A query has a statement for each of the four partitions.
        let queries_per_poll = (simulation.database.statement_count.get() - statement_count) / 4 / 10;
        assert!((24..=40).contains(&queries_per_poll), "{queries_per_poll}");
        cancel_all(simulation).await;
    });
}
