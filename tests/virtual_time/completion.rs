//! The completion time that the status gives, against the time of the last delivery.

use std::rc::Rc;
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::sleep;
use waspy_proxy::outbox::Completion;

use crate::client::{Disconnect, Message};
use crate::rejections::store_campaign;
use crate::send_windows::build_yaml;
use crate::simulation::{Setup, Simulation, StoreKind};
use crate::waspy::Fault;
use crate::{MINUTE, SECOND};

const STORE_TEMPLATES: &str = "templates: [{name: promo, outbox_after: 0s}, {name: notice, outbox_after: 0s}]";

/// Sends 45 chat messages a minute from now until `end`, and returns after the first minute.
async fn start_chat(simulation: &Rc<Simulation>, end: Duration) {
    let simulation = simulation.clone();
    spawn_local(async move {
        for recipient in (1_000_000..).take_while(|_| simulation.timeline.now() < end) {
            let (client, index) = (simulation.clone(), simulation.add_message(Message::chat(recipient)));
            spawn_local(async move { client.send_request(index, Disconnect::Never).await });
            sleep(MINUTE / 45).await;
        }
    });
    sleep(MINUTE).await;
}

/// The template's completion according to each running process.
fn list_completions(simulation: &Simulation, template: &str) -> Vec<Completion> {
    let sums = simulation.get_snapshots().into_iter().flat_map(|snapshot| snapshot.templates);
    sums.filter(|sum| sum.template.as_deref() == Some(template)).map(|sum| sum.completion).collect()
}

/// Each process's estimate of the template's drain time, with the time at which it was given.
fn list_estimates(simulation: &Simulation, template: &'static str) -> Vec<(&'static str, Duration, Duration)> {
    let to_estimate = |completion: Completion| (template, simulation.timeline.now(), completion.drain_time.unwrap());
    list_completions(simulation, template).into_iter().map(to_estimate).collect()
}

/// Waits for the last delivery, and checks each estimate of the open time that remained, to within 15%.
async fn check_estimates(simulation: &Simulation, estimates: &[(&str, Duration, Duration)]) {
    simulation.wait_until_drained().await;
    let (attempts, messages) = (simulation.waspy.attempts.borrow(), simulation.messages.borrow());
    assert!(!estimates.is_empty());
    for &(template, time, estimate) in estimates {
        let is_of_template = |index: usize| messages[index].message.template == Some(template);
        let last = attempts.iter().rfind(|attempt| attempt.message_index.is_some_and(is_of_template)).unwrap();
        let ratio = estimate.div_duration_f64(last.time - time);
        println!("{template} at {time:.0?}: {estimate:.0?} is {ratio:.3} of the actual time");
        assert!((0.85..=1.15).contains(&ratio));
    }
}

#[test]
fn estimate_holds_beside_steady_traffic() {
    Setup::new(STORE_TEMPLATES).run_scenario(async |simulation| {
        start_chat(simulation, 13 * MINUTE).await;
        store_campaign(simulation, "promo", 800).await;
        let mut estimates = Vec::new();
        for delay in [3 * SECOND, MINUTE, MINUTE, 4 * MINUTE] {
            sleep(delay).await;
            estimates.extend(list_estimates(simulation, "promo"));
        }
        check_estimates(simulation, &estimates).await;
    });
}

#[test]
fn estimate_holds_on_leader_and_follower_for_two_backlogs_that_need_retries() {
    Setup { store: StoreKind::Shared, replica_count: 2, ..Setup::new(STORE_TEMPLATES) }.run_scenario(
        async |simulation| {
            // The quota that other traffic leaves does not show these, so only a measured rate is right.
            let timeline = simulation.timeline.clone();
            simulation.waspy.set_fault_rule(move |_, _| timeline.draw_bool(0.2).then_some(Fault::InternalError));
            store_campaign(simulation, "promo", 900).await;
            store_campaign(simulation, "notice", 400).await;
            sleep(130 * SECOND).await;
            let estimates = ["promo", "notice"].map(|template| list_estimates(simulation, template)).concat();
            assert_eq!(estimates.len(), 4);
            check_estimates(simulation, &estimates).await;
        },
    );
}

#[test]
fn estimate_spans_night_and_survives_restart_without_traffic() {
    Setup::new(&build_yaml("09:00-21:00", "outbox_after: 0s")).run_scenario(async |simulation| {
        start_chat(simulation, 4 * MINUTE).await;
        simulation.timeline.set_wall_time("2027-01-15T20:57+01");
        store_campaign(simulation, "promo", 700).await;
        sleep(2 * MINUTE).await;
        let evening = list_completions(simulation, "promo").remove(0);
        sleep(2 * MINUTE).await;
        simulation.restart_process(0, false).await;
        sleep(2 * MINUTE).await;
        let night = list_completions(simulation, "promo").remove(0);
        start_chat(simulation, simulation.timeline.now() + 9 * MINUTE).await;

        simulation.timeline.set_wall_time("2027-01-16T09:00+01");
        let (now, opening_time) = (simulation.timeline.now(), simulation.timeline.get_wall_time());
        assert_eq!([evening.opening_time, night.opening_time], [None, Some(opening_time)]);
        let to_estimate = |completion: Completion| {
            ("promo", now, Duration::from_millis((completion.time.unwrap() - opening_time).try_into().unwrap()))
        };
        check_estimates(simulation, &[evening, night].map(to_estimate)).await;
    });
}

#[test]
fn outage_gives_no_estimate_and_late_backlog_is_flagged() {
    Setup::new("templates: [{name: promo, outbox_after: 0s, expires: 5m}]").run_scenario(async |simulation| {
        simulation.waspy.set_fault_rule(|now, _| (10..180).contains(&now.as_secs()).then_some(Fault::ConnectFailed));
        store_campaign(simulation, "promo", 500).await;
        let mut states = Vec::new();
        for delay in [5 * SECOND, 2 * MINUTE, 2 * MINUTE] {
            sleep(delay).await;
            let Completion { time, is_stalled, will_expire, .. } = list_completions(simulation, "promo").remove(0);
            states.push((time.is_some(), is_stalled, will_expire));
        }
        assert_eq!(states, [(true, false, false), (false, true, false), (true, false, true)]);
    });
}
