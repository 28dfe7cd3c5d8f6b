//! Readers beside a campaign, 20 replies and 6 login codes a minute. Run with `--nocapture` to see the figures.
//! `tests/simulation/reads.rs` checks the scheduler's part under many more seeds.

use std::rc::Rc;
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::sleep;

use super::{CLIENT_TIMEOUT, ReadRecord, TestRequest, join_all};
use crate::client::{Disconnect, Message};
use crate::simulation::{Setup, Simulation};
use crate::{MINUTE, SECOND};

const LISTS: [&str; 4] = ["/templates", "/channels", "/contacts", "/conversations"];
const CACHE_SETTINGS: &str = "cache:
  - { route: GET /api/v2/templates, ttl: 30s }
  - { route: GET /api/v2/channels, ttl: 30s }
  - { route: GET /api/v2/contacts, ttl: 30s }
  - { route: GET /api/v2/conversations, ttl: 30s }";
const MINUTE_COUNT: u32 = 4;
const DEFAULT_SEED_COUNT: u64 = 1;

/// When the campaign starts, relative to the other traffic, and how many requests it keeps pending.
const CAMPAIGNS: [(Duration, usize); 2] = [(Duration::ZERO, 120), (SECOND.saturating_mul(30), 50)];

#[derive(Clone, Copy, Debug)]
enum Reader {
    /// This many polls of `LISTS` a minute.
    Polls(u32),
    /// This many different reads a minute.
    Lookups(u32),
    /// One page after another.
    Sync,
    /// A different read before each reply.
    Bot,
}

#[derive(Default)]
struct Measurements {
    reads: Vec<ReadRecord>,
    reply_times: Vec<Duration>,
    login_code_times: Vec<Duration>,
    /// Messages a minute in each run.
    campaign_rates: Vec<usize>,
}

impl Measurements {
    fn count_failed_reads(&self) -> usize {
        self.reads.iter().filter(|read| read.status != Some(200)).count()
    }

    fn get_read_percentile(&self, percent: usize) -> Duration {
        get_percentile(&self.reads.iter().map(ReadRecord::get_duration).collect::<Vec<_>>(), percent)
    }

    /// The mean number of successful reads a minute.
    fn get_read_rate(&self) -> usize {
        (self.reads.len() - self.count_failed_reads()) / self.campaign_rates.len() / MINUTE_COUNT as usize
    }

    fn get_min_campaign_rate(&self) -> usize {
        self.campaign_rates.iter().copied().min().unwrap()
    }

    fn assert_messages_not_delayed(&self) {
        assert!(get_percentile(&self.reply_times, 95) < SECOND);
        assert!(get_percentile(&self.login_code_times, 100) < 3 * SECOND);
    }
}

fn get_percentile(times: &[Duration], percent: usize) -> Duration {
    let mut times = times.to_vec();
    times.sort();
    times[(times.len() * percent).div_ceil(100) - 1]
}

/// Starts `client` with increasing indexes as a Poisson stream, from now until `end`, and returns all results.
async fn run_poisson_stream<T: 'static>(
    simulation: &Rc<Simulation>,
    per_minute: u32,
    end: Duration,
    client: impl AsyncFn(Rc<Simulation>, usize) -> T + Copy + 'static,
) -> Vec<T> {
    let mut clients = Vec::new();
    while simulation.timeline.now() < end {
        let (simulation, index) = (simulation.clone(), clients.len());
        clients.push(spawn_local(async move { client(simulation, index).await }));
        sleep((MINUTE / per_minute).mul_f64(-(1.0 - fastrand::f64()).ln())).await;
    }
    join_all(clients).await
}

/// Returns the time until its response.
async fn send_message(simulation: &Simulation, template: Option<&'static str>, api_key: &'static str) -> Duration {
    let recipient = simulation.messages.borrow().len();
    let index = simulation.add_message(Message { template, api_key, ..Message::chat(recipient) });
    let record = simulation.send_request(index, Disconnect::Never).await;
    record.ended - record.started
}

async fn run_reader(simulation: &Rc<Simulation>, reader: Reader, end: Duration) -> Vec<ReadRecord> {
    match reader {
        Reader::Polls(per_minute) => {
            let poll = async |simulation: Rc<Simulation>, index: usize| {
                let request = TestRequest::get(LISTS[fastrand::usize(..LISTS.len())]);
                request.with_header("x-request-id", &index.to_string()).send(&simulation).await
            };
            run_poisson_stream(simulation, per_minute, end, poll).await
        }
        Reader::Lookups(per_minute) => run_poisson_stream(simulation, per_minute, end, look_up_contact).await,
        Reader::Sync => {
            let mut pages = Vec::new();
            while simulation.timeline.now() < end {
                pages.push(TestRequest::get(&format!("/contacts?page={}", pages.len())).send(simulation).await);
            }
            pages
        }
        Reader::Bot => Vec::new(),
    }
}

async fn look_up_contact(simulation: Rc<Simulation>, index: usize) -> ReadRecord {
    TestRequest::get(&format!("/contacts/{index}")).send(&simulation).await
}

/// Returns its messages a minute.
async fn run_campaign(simulation: &Rc<Simulation>, concurrency: usize, end: Duration) -> usize {
    let spawn_worker = |_| {
        let simulation = simulation.clone();
        spawn_local(async move {
            let mut sent_count = 0;
            while simulation.timeline.now() < end {
                send_message(&simulation, Some("promotion"), "shop").await;
                sent_count += usize::from(simulation.timeline.now() < end);
            }
            sent_count
        })
    };
    join_all((0..concurrency).map(spawn_worker)).await.into_iter().sum::<usize>() / MINUTE_COUNT as usize
}

/// Runs each of `campaigns` under `RUN_COUNT` seeds. The reader starts after `reader_delay`.
fn measure_workload(
    yaml: &str,
    reader: Reader,
    reader_delay: Duration,
    campaigns: &[(Duration, usize)],
) -> Measurements {
    let seed_count = std::env::var("RUN_COUNT").map_or(DEFAULT_SEED_COUNT, |count| count.parse().unwrap());
    let mut all = Measurements::default();
    for (seed, &(campaign_start, concurrency)) in
        (0..).zip(campaigns.iter().cycle()).take(campaigns.len() * seed_count as usize)
    {
        let setup = Setup { seed, ..Setup::new(&format!("queue: {{ max_wait: 20m }}\n{yaml}")) };
        setup.run_scenario(async |simulation| {
            let end = campaign_start + MINUTE_COUNT * MINUTE;
            let reply = async move |simulation: Rc<Simulation>, index| {
                let read = match reader {
                    Reader::Bot => Some(look_up_contact(simulation.clone(), index).await),
                    _ => None,
                };
                (read, send_message(&simulation, None, "crm").await)
            };
            let login_code =
                async |simulation: Rc<Simulation>, _| send_message(&simulation, Some("login_code"), "crm").await;
            let (replies, login_code_times, reads, campaign_rate) = tokio::join!(
                run_poisson_stream(simulation, 20, end, reply),
                run_poisson_stream(simulation, 6, end, login_code),
                async {
                    sleep(reader_delay).await;
                    run_reader(simulation, reader, end).await
                },
                async {
                    sleep(campaign_start).await;
                    run_campaign(simulation, concurrency, end).await
                },
            );
            let (bot_reads, reply_times): (Vec<_>, Vec<_>) = replies.into_iter().unzip();
            let reads = reads.into_iter().chain(bot_reads.into_iter().flatten());
            let reads: Vec<_> = reads.filter(|read| read.ended >= campaign_start).collect();
            all.reads.extend(reads);
            all.reply_times.extend(reply_times);
            all.login_code_times.extend(login_code_times);
            all.campaign_rates.push(campaign_rate);
        });
    }
    println!(
        "{reader:?}: {} of {} reads fail, {} a minute, p95 {:.2?}, max {:.2?}; replies' p95 {:.2?}, p99 {:.2?}; \
         slowest login code {:.2?}; campaign at least {} a minute",
        all.count_failed_reads(),
        all.reads.len(),
        all.get_read_rate(),
        all.get_read_percentile(95),
        all.get_read_percentile(100),
        get_percentile(&all.reply_times, 95),
        get_percentile(&all.reply_times, 99),
        get_percentile(&all.login_code_times, 100),
        all.get_min_campaign_rate(),
    );
    all.assert_messages_not_delayed();
    all
}

fn check_polling(yaml: &str, per_minute: u32, min_campaign_rate: usize) -> Measurements {
    let measured = measure_workload(yaml, Reader::Polls(per_minute), Duration::ZERO, &CAMPAIGNS);
    assert!(measured.count_failed_reads() == 0 && measured.get_min_campaign_rate() >= min_campaign_rate);
    measured
}

#[test]
fn seventy_polls_per_minute_all_succeed() {
    assert!(!check_polling("", 70, 35).reads.iter().any(ReadRecord::is_stale));
}

#[test]
fn three_hundred_polls_per_minute_all_succeed() {
    assert!(!check_polling("", 300, 35).reads.iter().any(ReadRecord::is_stale));
}

#[test]
fn cached_polls_leave_quota_to_campaign() {
    let measured = check_polling(CACHE_SETTINGS, 300, 75);
    assert!(measured.reads.iter().all(|read| read.read_at.unwrap() + 30 * SECOND > read.started));
}

/// The burst has left 40 tokens for the first minute, of which messages need about 26.
#[test]
fn polls_that_start_after_initial_burst_mostly_succeed() {
    let measured = measure_workload("", Reader::Polls(300), 5 * SECOND, &CAMPAIGNS[..1]);
    assert!(measured.count_failed_reads() * 20 < measured.reads.len());
}

#[test]
fn read_before_each_reply_is_not_delayed_by_campaign() {
    let measured = measure_workload("", Reader::Bot, Duration::ZERO, &CAMPAIGNS);
    assert!(measured.count_failed_reads() == 0 && measured.get_read_percentile(95) < SECOND);
}

#[test]
fn distinct_reads_share_quota_equally_with_campaign() {
    for reader in [Reader::Sync, Reader::Lookups(50)] {
        let measured = measure_workload("", reader, Duration::ZERO, &CAMPAIGNS[1..]);
        assert!(measured.get_read_rate() >= 38 && measured.get_min_campaign_rate() >= 35);
        assert!(!matches!(reader, Reader::Sync) || measured.get_read_percentile(100) < CLIENT_TIMEOUT);
    }
}
