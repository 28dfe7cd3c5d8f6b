//! The priority of reads, beside a campaign, 20 replies and 6 login codes a minute. Run with `--nocapture` to see the waits.
//!
//! With coalescing, a list that is polled at any high rate always has one job, so each list is a sequential app here.

use crate::apps::{App, Relation, RequestKind, Timing};
use crate::history::RunSet;
use crate::setup::Setup;
use waspy_proxy::sandbox::limiter::LimiterAlgorithm;

/// The indexes of the apps.
const REPLIES: usize = 0;
const LOGIN_CODES: usize = 1;
const CAMPAIGN: usize = 2;
const FIRST_READER: usize = 3;
const MINUTE_COUNT: u32 = 4;
const SEED_COUNT: u64 = 24;
/// When the campaign starts, in seconds, and how many requests it keeps pending.
const CAMPAIGNS: [(f64, usize); 6] = [(0.0, 120), (0.0, 1), (10.0, 120), (30.0, 50), (50.0, 120), (70.0, 120)];

fn run_beside_campaign(readers: &[App], (start, concurrency): (f64, usize)) -> RunSet {
    let campaign = App { key: 1, ..App::campaign(concurrency).with_start(start).with_max_wait(1200.0) };
    let messages = [App::chat(20.0), App::templates(Timing::PerMinute(6.0)), campaign];
    let setup = Setup::new(MINUTE_COUNT, [&messages, readers].concat());
    let algorithms = LimiterAlgorithm::ALL.into_iter().cycle();
    let runs = RunSet(
        (0..SEED_COUNT)
            .zip(algorithms)
            .map(|(seed, algorithm)| Setup { seed, algorithm, ..setup.clone() }.run())
            .collect(),
    );
    let (reply_p95, login_code_max) =
        (runs.get_wait_percentile(REPLIES, 95.0), runs.get_wait_percentile(LOGIN_CODES, 100.0));
    println!(
        "campaign of {concurrency} at {start} s: reads' p95 {:.2} s, max {:.2} s; replies' p95 {reply_p95:.2} s, p99 {:.2} s; \
         login codes' max {login_code_max:.2} s; campaign at least {:.0} a minute",
        runs.get_wait_percentile(FIRST_READER, 95.0),
        get_max_read_wait(&runs),
        runs.get_wait_percentile(REPLIES, 99.0),
        get_min_rate(&runs, CAMPAIGN),
    );
    // A campaign's first requests take the reserve, which can delay a login code if reads have used the other tokens.
    assert!(reply_p95 < 0.25 && runs.get_wait_percentile(LOGIN_CODES, 99.0) < 3.0 && login_code_max < 10.0);
    runs
}

fn get_max_read_wait(runs: &RunSet) -> f64 {
    (FIRST_READER..runs.0[0].setup.apps.len()).map(|app| runs.get_wait_percentile(app, 100.0)).fold(0.0, f64::max)
}

/// The app's attempts a minute while the campaign runs, in the run with the fewest.
fn get_min_rate(runs: &RunSet, app: usize) -> f64 {
    let setup = &runs.0[0].setup;
    let period = setup.apps[CAMPAIGN].start_time.as_secs_f64()..setup.duration.as_secs_f64();
    let counts =
        runs.0.iter().map(|run| run.list_start_times(app).iter().filter(|&start| period.contains(start)).count());
    counts.min().unwrap() as f64 * 60.0 / (period.end - period.start)
}

/// Four lists of one API key.
fn build_pollers() -> Vec<App> {
    let poller = App::new(RequestKind::Reads, Timing::Concurrent(1));
    [vec![poller.clone()], vec![poller.with_relation(Relation::SameFlow(FIRST_READER)); 3]].concat()
}

#[test]
fn polls_of_four_lists_start_within_15_s_timeout() {
    for campaign in CAMPAIGNS {
        let runs = run_beside_campaign(&build_pollers(), campaign);
        // The remainder of the timeout is for Waspy's response.
        assert!(get_max_read_wait(&runs) < 14.5 && get_min_rate(&runs, CAMPAIGN) >= 35.0);
    }
}

#[test]
fn low_volume_reads_go_ahead_of_campaign() {
    for campaign in CAMPAIGNS {
        let runs = run_beside_campaign(&[App::new(RequestKind::Reads, Timing::PerMinute(20.0))], campaign);
        assert!(runs.get_wait_percentile(FIRST_READER, 95.0) < 0.5);
    }
}

#[test]
fn unbounded_reads_share_quota_equally_with_campaign() {
    for concurrency in [1, 20] {
        let runs = run_beside_campaign(&[App::new(RequestKind::Reads, Timing::Concurrent(concurrency))], CAMPAIGNS[5]);
        assert!(get_min_rate(&runs, FIRST_READER) >= 35.0 && get_min_rate(&runs, CAMPAIGN) >= 35.0);
    }
}

#[test]
fn read_after_burst_within_quota_is_not_delayed() {
    let apps = [App::templates(Timing::Once(100)), App::single(RequestKind::Reads).with_start(4.0)];
    Setup::new(1, apps)
        .check_run_sets(&LimiterAlgorithm::ALL, 4, |runs| assert!(runs.get_wait_percentile(1, 100.0) < 0.1));
}
