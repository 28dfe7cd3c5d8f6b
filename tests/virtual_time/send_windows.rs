//! Send windows. A night passes by setting the wall clock, which is also what a suspended machine sees.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::sleep;
use waspy_proxy::outbox::store::RequestState;

use crate::client::{Disconnect, Message, Reply};
use crate::rejections::store_campaign;
use crate::simulation::{Setup, Simulation, StoreKind};
use crate::waspy::Fault;
use crate::{MILLISECOND, MINUTE, SECOND};

/// The settings of a template `promo`, in Madrid. 15 January 2027 is a Friday.
pub fn build_yaml(window: &str, more: &str) -> String {
    format!("templates: [{{name: promo, send_window: '{window}', time_zone: Europe/Madrid, {more}}}]")
}

fn count_attempts(simulation: &Simulation) -> usize {
    simulation.waspy.count_attempts(|attempt| attempt.message_index.is_some())
}

/// Sets the wall clock to each of `times` for two minutes, in which no attempt may start.
async fn assert_no_attempts(simulation: &Simulation, times: &[&str]) {
    for time in times {
        let attempt_count = count_attempts(simulation);
        simulation.timeline.set_wall_time(time);
        sleep(2 * MINUTE).await;
        assert_eq!(count_attempts(simulation), attempt_count, "at {time}");
    }
}

/// Runs `send` at 20:59:30, and returns at 21:05 after checking that no attempt has started since 21:00.
async fn run_until_closed<T>(simulation: &Simulation, send: impl Future<Output = T>) -> T {
    simulation.timeline.set_wall_time("2027-01-15T20:59:30+01");
    // The model takes a millisecond to connect.
    let closing_time = simulation.timeline.now() + 30 * SECOND + MILLISECOND;
    let (result, ()) = tokio::join!(send, sleep(330 * SECOND));
    assert!(count_attempts(simulation) > 0);
    assert_eq!(simulation.waspy.count_attempts(|attempt| attempt.time > closing_time), 0);
    result
}

fn count_replies(replies: &[Reply], expected: Reply) -> usize {
    replies.iter().filter(|&&reply| reply == expected).count()
}

#[test]
fn backlog_stops_at_closing_and_loses_nothing_across_restart() {
    let yaml = build_yaml("09:00-21:00", "outbox_after: 0s, expires: 10m");
    for (store, replica_count) in [(StoreKind::Unshared, 1), (StoreKind::Shared, 2)] {
        let (_, history) = Setup { store, replica_count, ..Setup::new(&yaml) }.run_scenario(async |simulation| {
            run_until_closed(simulation, store_campaign(simulation, "promo", 300)).await;
            simulation.stop_process(0, true).await;
            simulation.timeline.set_wall_time("2027-01-16T08:57+01");
            simulation.start_process(0).await;
            assert_no_attempts(simulation, &["2027-01-16T08:57:59+01"]).await;
            let attempt_count = count_attempts(simulation);
            sleep(3 * SECOND).await;
            assert!(count_attempts(simulation) > attempt_count);
        });
        assert_eq!(history.count_rows(RequestState::Sent), 300);
    }
}

#[test]
fn weekend_with_daylight_saving_change_and_midnight_do_not_count_toward_expiry() {
    for (window, closed_times, opening) in [
        (
            "Mon-Fri 09:00-18:00",
            ["2027-03-26T18:00+01", "2027-03-27T12:00+01", "2027-03-29T08:57+02"],
            "2027-03-29T09:00+02",
        ),
        (
            "Fri 23:59-02:00",
            ["2027-01-15T01:00+01", "2027-01-15T12:00+01", "2027-01-15T23:56+01"],
            "2027-01-15T23:59+01",
        ),
    ] {
        let (_, history) = Setup::new(&build_yaml(window, "expires: 5m")).run_scenario(async |simulation| {
            simulation.timeline.set_wall_time(closed_times[0]);
            store_campaign(simulation, "promo", 300).await;
            assert_no_attempts(simulation, &closed_times).await;
            simulation.timeline.set_wall_time(opening);
        });
        assert_eq!(history.count_rows(RequestState::Sent), 300, "{window}");
    }
}

#[test]
fn connected_clients_get_receipts_at_closing_and_retries_wait() {
    let (_, history) = Setup::new(&build_yaml("09:00-21:00", "")).run_scenario(async |simulation| {
        simulation.waspy.set_fault_rule(|now, index| {
            let fault = [Fault::InternalError, Fault::LostResponse][index? % 2];
            (now > 27 * SECOND && now < MINUTE).then_some(fault)
        });
        let campaign = simulation.add_campaign("promo", 200);
        let replies = run_until_closed(simulation, simulation.send_all(&campaign, Disconnect::Never, 1)).await;
        let receipt_count = count_replies(&replies, Reply::Receipt);
        assert!(receipt_count > 50 && receipt_count + count_replies(&replies, Reply::Accepted) == 200, "{replies:?}");
        simulation.timeline.set_wall_time("2027-01-16T09:00+01");
    });
    assert_eq!(history.count_deliveries(), 200);
    assert!(history.messages.iter().all(|message| message.requests[0].ended < 40 * SECOND));
}

#[test]
fn message_that_cannot_be_stored_is_refused_outside_window() {
    let yaml = build_yaml("09:00-21:00", "");
    for setup in [
        Setup::new(&format!("{yaml}\noutbox: {{after: never}}")),
        Setup::new(&build_yaml("09:00-21:00", "max_wait: 4m")),
        Setup { store: StoreKind::Missing, ..Setup::new(&yaml) },
    ] {
        let (accepted_count, history) = setup.run_scenario(async |simulation| {
            let campaign = simulation.add_campaign("promo", 200);
            let replies = run_until_closed(simulation, simulation.send_all(&campaign, Disconnect::Never, 1)).await;
            let accepted_count = count_replies(&replies, Reply::Accepted);
            assert_eq!(count_replies(&replies, Reply::NotSent), 200 - accepted_count);
            let late = simulation.send_request(simulation.add_campaign("promo", 1)[0], Disconnect::Never).await;
            assert_eq!((late.reply, late.ended), (Reply::NotSent, late.started));
            simulation.timeline.set_wall_time("2027-01-16T09:00+01");
            accepted_count
        });
        assert!(accepted_count < 200 && history.count_deliveries() == accepted_count && history.rows.is_empty());
        assert!(history.messages[..200].iter().all(|message| message.requests[0].ended < 32 * SECOND));
    }
}

#[test]
fn disconnected_message_waits_for_window_beyond_its_expiry() {
    let yaml = build_yaml("09:00-21:00", "expires: 4m") + "\noutbox: {disconnect_expires: 1m}";
    for store in [StoreKind::Missing, StoreKind::Unshared] {
        let (_, history) = Setup { store, ..Setup::new(&yaml) }.run_scenario(async |simulation| {
            let campaign = simulation.add_campaign("promo", 200);
            run_until_closed(simulation, simulation.send_all(&campaign, Disconnect::After(SECOND), 1)).await;
            simulation.timeline.set_wall_time("2027-01-16T09:00+01");
            simulation.wait_until_drained().await;

            // No campaign message, so `disconnect_expires` applies.
            sleep(2 * MINUTE).await;
            simulation.timeline.set_wall_time("2027-01-16T23:00+01");
            simulation.send_request(simulation.add_campaign("promo", 1)[0], Disconnect::AfterTurns(0)).await;
            assert_no_attempts(simulation, &["2027-01-16T23:01+01", "2027-01-17T08:00+01"]).await;
            simulation.timeline.set_wall_time("2027-01-17T09:00+01");
        });
        assert_eq!(history.count_deliveries(), 201, "{store:?}");
    }
}

#[test]
fn lost_attempt_is_retried_only_while_its_key_lasts() {
    let yaml = build_yaml("Fri-Sat 09:00-21:00", "");
    for store in [StoreKind::Missing, StoreKind::Unshared] {
        for (opening, is_retried) in [("2027-01-16T09:00+01", true), ("2027-01-16T20:30+01", false)] {
            let (_, history) = Setup { store, ..Setup::new(&yaml) }.run_scenario(async |simulation| {
                simulation.waspy.set_fault_rule(|now, _| (now < MINUTE).then_some(Fault::LostResponse));
                let send = async {
                    sleep(29_500 * MILLISECOND).await;
                    simulation.send_request(simulation.add_campaign("promo", 1)[0], Disconnect::AfterTurns(0)).await
                };
                run_until_closed(simulation, send).await;
                // The clock must jump while the window is closed, as in a real night.
                simulation.timeline.set_wall_time("2027-01-16T08:00+01");
                sleep(2 * SECOND).await;
                simulation.timeline.set_wall_time(opening);
                sleep(MINUTE).await;
            });
            assert_eq!(history.attempts.len(), 1 + usize::from(is_retried), "{store:?} at {opening}");
            if is_retried {
                assert_eq!(history.count_rows(RequestState::Sent), history.rows.len());
            }
        }
    }
}

#[test]
fn lost_attempt_before_weekend_ends_unknown() {
    let (_, history) = Setup::new(&build_yaml("Mon-Fri 09:00-21:00", "")).run_scenario(async |simulation| {
        simulation.waspy.set_fault_rule(|_, _| Some(Fault::LostResponse));
        let send = async {
            sleep(29_500 * MILLISECOND).await;
            simulation.send_request(simulation.add_campaign("promo", 1)[0], Disconnect::Never).await
        };
        assert_eq!(run_until_closed(simulation, send).await.reply, Reply::Receipt);
        simulation.timeline.set_wall_time("2027-01-18T09:00+01");
    });
    assert_eq!((history.attempts.len(), history.rows), (1, vec![(0, RequestState::Unknown)]));
}

#[test]
fn duplicate_is_recognised_while_original_waits_over_weekend() {
    let (_, history) = Setup::new(&build_yaml("Mon-Fri 09:00-21:00", "")).run_scenario(async |simulation| {
        let keyless = simulation.add_message(Message::template("promo", 0));
        let keyed = simulation.add_message(Message { has_own_key: true, ..Message::template("promo", 1) });
        simulation.timeline.set_wall_time("2027-01-15T20:59:50+01");
        simulation.waspy.set_fault_rule(|now, _| (now < 10 * SECOND).then_some(Fault::ConnectFailed));
        let replies = simulation.send_all(&[keyless, keyed], Disconnect::After(2 * SECOND), 1).await;
        assert_eq!(replies, [Reply::Disconnected; 2]);
        sleep(10 * SECOND).await;
        assert_no_attempts(simulation, &["2027-01-17T12:00+01"]).await;
        simulation.restart_process(0, true).await;
        assert_eq!(simulation.send_all(&[keyless, keyed], Disconnect::Never, 1).await, [Reply::Receipt; 2]);
        simulation.timeline.set_wall_time("2027-01-18T09:00+01");
    });
    assert_eq!((history.rows.len(), history.count_deliveries()), (2, 2));
}

/// Stores 600 messages that have 20 minutes of open time, and fail until `recovery_time`. It applies `new_yaml` after
/// ten of those minutes, at 21:10, and returns how many are sent.
fn run_reload(old_yaml: &str, new_yaml: &str, load_time: &str, recovery_time: &str) -> usize {
    let (_, history) = Setup::new(old_yaml).run_scenario(async |simulation| {
        simulation.waspy.set_fault_rule(|_, _| Some(Fault::ConnectFailed));
        simulation.timeline.set_wall_time(load_time);
        store_campaign(simulation, "promo", 600).await;
        simulation.timeline.set_wall_time("2027-01-15T21:10+01");
        simulation.reload(new_yaml);
        sleep(5 * SECOND).await;
        simulation.timeline.set_wall_time(recovery_time);
        simulation.waspy.set_fault_rule(|_, _| None);
    });
    history.count_rows(RequestState::Sent)
}

#[test]
fn reload_keeps_remaining_open_time() {
    const MORE: &str = "outbox_after: 0s, expires: 20m";
    let (none, day, late) = (
        format!("templates: [{{name: promo, {MORE}}}]"),
        build_yaml("09:00-21:00", MORE),
        build_yaml("11:00-21:00", MORE),
    );
    for (old_yaml, new_yaml, load_time, [in_time, too_late]) in [
        (&none, &day, "2027-01-15T21:00+01", ["2027-01-16T09:03+01", "2027-01-16T09:11+01"]),
        (&day, &late, "2027-01-15T20:50+01", ["2027-01-16T11:03+01", "2027-01-16T11:11+01"]),
        (&day, &none, "2027-01-15T20:50+01", ["2027-01-15T21:13+01", "2027-01-15T21:21+01"]),
    ] {
        let sent_counts = [in_time, too_late].map(|time| run_reload(old_yaml, new_yaml, load_time, time));
        assert_eq!(sent_counts, [600, 0], "from {old_yaml} to {new_yaml}");
    }
}

#[test]
fn message_that_arrives_right_after_reload_of_window_is_admitted_with_its_full_open_time() {
    const MORE: &str = "outbox_after: 0s, expires: 20m";
    for (time, expected_sent_count) in [("2027-01-16T11:19+01", 4), ("2027-01-16T11:21+01", 0)] {
        let (_, history) = Setup::new(&build_yaml("09:00-21:00", MORE)).run_scenario(async |simulation| {
            simulation.timeline.set_wall_time("2027-01-15T22:00+01");
            store_campaign(simulation, "promo", 3).await;
            // Between two polls, so that the backlog still has the previous window.
            sleep(5500 * MILLISECOND).await;
            simulation.reload(&build_yaml("11:00-21:00", MORE));
            store_campaign(simulation, "promo", 1).await;
            sleep(5 * SECOND).await;
            simulation.timeline.set_wall_time(time);
        });
        assert_eq!(history.count_rows(RequestState::Sent), expected_sent_count, "at {time}");
    }
}

#[test]
fn message_in_memory_is_sent_within_a_second_of_opening() {
    let setup = Setup { store: StoreKind::Missing, ..Setup::new(&build_yaml("09:00-21:00", "")) };
    let (opening_time, history) = setup.run_scenario(async |simulation| {
        simulation.timeline.set_wall_time("2027-01-15T23:00+01");
        simulation.send_request(simulation.add_campaign("promo", 1)[0], Disconnect::AfterTurns(0)).await;
        sleep(10_500 * MILLISECOND).await;
        simulation.timeline.set_wall_time("2027-01-16T09:00+01");
        simulation.timeline.now()
    });
    assert!((opening_time..opening_time + SECOND).contains(&history.get_last_delivery_time()));
}

#[test]
fn window_added_by_reload_stops_messages_in_memory() {
    let (_, history) = Setup::new("{}").run_scenario(async |simulation| {
        let campaign = simulation.add_campaign("promo", 150);
        let reload = async {
            sleep(10 * SECOND).await;
            simulation.reload(&build_yaml("09:00-21:00", ""));
        };
        let send = async { tokio::join!(simulation.send_all(&campaign, Disconnect::Never, 1), reload).0 };
        assert!(run_until_closed(simulation, send).await.iter().all(|reply| reply.is_success()));
        simulation.timeline.set_wall_time("2027-01-16T09:00+01");
    });
    assert_eq!(history.count_deliveries(), 150);
}

#[test]
fn admission_counts_only_open_time() {
    let yaml = build_yaml("09:00-21:00", "expires: 2m") + "\noutbox: {after: 0s, expires: 2m}";
    Setup::new(&yaml).run_scenario(async |simulation| {
        simulation.timeline.set_wall_time("2027-01-15T22:00+01");
        let replies = simulation.send_all(&simulation.add_campaign("promo", 400), Disconnect::Never, 1).await;
        assert_eq!(count_replies(&replies, Reply::Receipt), 240);
        // The closed backlog takes none of another flow's share.
        store_campaign(simulation, "notice", 200).await;
        sleep(2 * MINUTE).await;
        simulation.timeline.set_wall_time("2027-01-16T09:00+01");
    });
}

/// Sends a chat message every three seconds to the first recipients, and returns the longest wait.
async fn measure_chat_wait(simulation: &Rc<Simulation>, message_count: usize) -> Duration {
    let mut max_wait = Duration::ZERO;
    for recipient in 0..message_count {
        let chat = simulation.add_message(Message::chat(recipient));
        let (request, ()) = tokio::join!(simulation.send_request(chat, Disconnect::Never), sleep(3 * SECOND));
        assert_eq!(request.reply, Reply::Accepted);
        max_wait = max_wait.max(request.ended - request.started);
    }
    max_wait
}

#[test]
fn closed_backlog_runs_no_statement_and_neither_it_nor_its_opening_delays_chat() {
    Setup::new(&build_yaml("09:00-21:00", "")).run_scenario(async |simulation| {
        simulation.timeline.set_wall_time("2027-01-16T08:50+01");
        // One at a time, so that none is a campaign message on arrival.
        for index in simulation.add_campaign("promo", 25) {
            simulation.send_request(index, Disconnect::Never).await;
            sleep(SECOND).await;
        }
        store_campaign(simulation, "promo", 400).await;
        sleep(2 * MINUTE).await;
        let statement_count = simulation.database.statement_count.get();
        sleep(2 * MINUTE).await;
        assert_eq!(simulation.database.statement_count.get(), statement_count);

        simulation.timeline.set_wall_time("2027-01-16T08:59+01");
        let max_wait = measure_chat_wait(simulation, 60).await;
        assert!(max_wait < 500 * MILLISECOND && simulation.waspy.count_deliveries() > 200, "{max_wait:?}");
    });
}

#[test]
fn last_rejection_before_closing_becomes_final_in_the_night() {
    Setup::new(&build_yaml("09:00-21:00", "outbox_after: 0s")).run_scenario(async |simulation| {
        simulation.waspy.set_fault_rule(|_, _| Some(Fault::Rejected(404, "TEMPLATE_NOT_FOUND")));
        simulation.timeline.set_wall_time("2027-01-15T20:59:57+01");
        store_campaign(simulation, "promo", 1).await;
        sleep(20 * SECOND).await;
        assert_eq!(simulation.list_rows().await, [(0, RequestState::Rejected)]);
    });
}

#[test]
fn duplicate_of_a_message_with_its_own_key_is_not_stored_for_the_next_opening() {
    let (_, history) = Setup::new(&build_yaml("Mon-Fri 09:00-21:00", "")).run_scenario(async |simulation| {
        let keyed = simulation.add_message(Message { has_own_key: true, ..Message::template("promo", 1) });
        simulation.timeline.set_wall_time("2027-01-15T20:00+01");
        assert_eq!(simulation.send_request(keyed, Disconnect::Never).await.reply, Reply::Accepted);
        sleep(SECOND).await;
        simulation.restart_process(0, false).await;
        simulation.timeline.set_wall_time("2027-01-15T22:00+01");
        assert_eq!(simulation.send_request(keyed, Disconnect::Never).await.reply, Reply::Accepted);
        simulation.timeline.set_wall_time("2027-01-18T09:00+01");
    });
    assert_eq!(history.attempts.len(), 1);
}
