//! Replicas that keep one outbox in PostgreSQL, while they or the server fail.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::fixture::{build_outbox_request, get_receipt_id, get_stored_request, store_request, wait_for_final_state};
use crate::support::*;

const FAILING: &str = "the outbox's store is failing";
const RECOVERED: &str = "the outbox's store works again";
const STORE_IMMEDIATELY: &str = "outbox: { after: 0s }";
const OTHER_KEY: &str = "ff112233445566778899aabbccddeeff00112233445566778899aabbccddeeff";

struct Cluster {
    sandbox: Sandbox,
    postgres: Postgres,
}

impl Cluster {
    async fn start(flags: &str) -> Self {
        Self { sandbox: Sandbox::start(flags).await, postgres: Postgres::start().await }
    }

    fn builder(&self, yaml: &str) -> ProxyBuilder {
        Proxy::builder(&self.sandbox.url, yaml).postgres(&self.postgres.url())
    }

    /// Starts a replica, and waits until its store is open.
    async fn start_replica(&self, yaml: &str) -> Proxy {
        let proxy = self.builder(yaml).start().await;
        wait_until_store_open(&proxy).await;
        proxy
    }

    fn run_command(&self, arguments: &str) -> String {
        let mut command = build_binary_command();
        command.env("WASPY_PROXY_UPSTREAM", &self.sandbox.url).env("WASPY_PROXY_OUTBOX_KEY", OUTBOX_KEY);
        command.env("WASPY_PROXY_OUTBOX_STORE", self.postgres.url()).arg("outbox").args(arguments.split_whitespace());
        let output = command.output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// Waits until nothing is queued, and checks that exactly `count` messages were delivered, each once.
    async fn assert_drained(&self, count: usize) {
        let queued = "SELECT count(*) FROM waspy_outbox_requests WHERE state = 0";
        wait_until("nothing is queued", async || self.postgres.run_sql(queued).await == ["0"]).await;
        let report = self.sandbox.report().await;
        assert_eq!((report.delivered, report.doubled), (count, 0));
    }
}

async fn wait_until_store_open(proxy: &Proxy) {
    let unknown_id = uuid::Uuid::nil().to_string();
    wait_until("the store is open", async || {
        build_outbox_request(proxy, "GET", &unknown_id).send().await.status == 404
    })
    .await;
}

fn count_lines(proxy: &Proxy, text: &str) -> usize {
    proxy.process.lines().iter().filter(|line| line.contains(text)).count()
}

/// Waits until one of the replicas has sent some more stored requests, and returns its index.
async fn wait_for_leader(replicas: &[Proxy]) -> usize {
    let sent = || replicas.iter().map(|proxy| count_lines(proxy, "\"stored request\""));
    let before: Vec<_> = sent().collect();
    let find = || sent().zip(&before).position(|(now, before)| now > before + 20);
    wait_until("a replica sends", async || find().is_some()).await;
    find().unwrap()
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn stored_requests_are_delivered_once_in_order_across_leader_failures() {
    const RECIPIENT_COUNT: usize = 40;
    const ROUND_COUNT: usize = 15;
    let cluster = Cluster::start("--window 2s --latency 20ms --fault-rate 0.03").await;
    let yaml = format!("{STORE_IMMEDIATELY}\nquota: {{ window: 2s }}\nupstream: {{ timeout: 1s }}");
    let mut replicas = vec![
        cluster.start_replica(&yaml).await,
        cluster.start_replica(&yaml).await,
        cluster.start_replica(&yaml).await,
    ];
    cluster.run_command("pause --all");
    for round in 0..ROUND_COUNT {
        let requests = (0..RECIPIENT_COUNT).map(|recipient| {
            let mut message = template("offer", recipient);
            message["clientRef"] = format!("{recipient} {round}").into();
            replicas[(recipient + round) % 3].post("/messages", &message)
        });
        send_all(requests).await.iter().for_each(|response| drop(get_receipt_id(response)));
    }
    cluster.run_command("resume --all");

    for signal in ["STOP", "KILL"] {
        let leader = replicas.swap_remove(wait_for_leader(&replicas).await);
        leader.process.send_signal(signal);
        let stopped = Instant::now();
        wait_for_leader(&replicas).await;
        assert!(stopped.elapsed() < Duration::from_secs(15), "{signal}: {:?}", stopped.elapsed());
        if signal == "STOP" {
            leader.process.send_signal("CONT");
            replicas.push(leader);
        }
    }

    cluster.assert_drained(RECIPIENT_COUNT * ROUND_COUNT).await;
    let mut rounds = BTreeMap::<String, Vec<usize>>::new();
    for delivery in cluster.sandbox.delivered().await {
        let (recipient, round) = delivery.split_once(' ').unwrap();
        rounds.entry(recipient.into()).or_default().push(round.parse().unwrap());
    }
    assert!(rounds.values().all(|rounds| rounds.iter().copied().eq(0..ROUND_COUNT)), "{rounds:?}");
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn lookup_cancel_and_pause_work_on_any_replica_with_three_connections() {
    let cluster = Cluster::start("--window 6s").await;
    let (a, b) =
        (cluster.start_replica("outbox: { after: 20s }").await, cluster.start_replica("outbox: { after: 20s }").await);
    cluster.run_command("pause --template offer");
    let ids =
        [get_receipt_id(&a.template("offer", 1).send().await), get_receipt_id(&b.template("offer", 2).send().await)];
    assert_eq!(get_stored_request(&b, &ids[0]).await["status"], "queued");
    assert_eq!(build_outbox_request(&b, "DELETE", &ids[0]).send().await.status, 200);
    assert_eq!(build_outbox_request(&a, "GET", &ids[1]).key("wspy_other").send().await.status, 404);
    let connections = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'waspy-proxy'";
    assert_eq!(cluster.postgres.run_sql(connections).await, ["6"]);

    cluster.run_command("resume --all");
    assert_eq!(
        [wait_for_final_state(&a, &ids[0]).await, wait_for_final_state(&a, &ids[1]).await],
        ["cancelled", "sent"]
    );
    assert_eq!(cluster.sandbox.delivered().await, ["offer-2"]);
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    Stopped,
    Suspended,
    Partitioned,
    Full,
    ReadOnly,
}

impl Fault {
    async fn set(self, postgres: &mut Postgres, relay: &Relay, is_on: bool) {
        match (self, is_on) {
            (Self::Stopped, true) => postgres.crash(),
            (Self::Stopped, false) => postgres.run("").await,
            (Self::Suspended, _) => postgres.signal_all(if is_on { "STOP" } else { "CONT" }),
            (Self::Partitioned, _) => relay.set_partitioned(is_on),
            (Self::Full, true) => postgres.inject_disk_full("waspy_outbox_requests").await,
            (Self::Full, false) => postgres.clear_disk_full().await,
            (Self::ReadOnly, _) => postgres.set_read_only(is_on).await,
        }
    }
}

/// Each fault has a thread of its own, because starting a server or running a command blocks the others' relays.
#[test]
#[ignore = "needs postgresql"]
fn store_failure_forwards_requests_and_resumes_backlog_afterwards() {
    std::thread::scope(|scope| {
        for fault in [Fault::Stopped, Fault::Suspended, Fault::Partitioned, Fault::Full, Fault::ReadOnly] {
            scope.spawn(move || check_store_failure(fault));
        }
    });
}

#[tokio::main(flavor = "current_thread")]
async fn check_store_failure(fault: Fault) {
    let mut cluster = Cluster::start("--window 6s").await;
    let relay = Relay::to(&cluster.postgres).await;
    let proxy = cluster.builder(STORE_IMMEDIATELY).postgres(&relay.url).start().await;
    wait_until_store_open(&proxy).await;
    cluster.run_command("pause --template held");
    let paused_id = store_request(proxy.template("held", 1)).await;

    fault.set(&mut cluster.postgres, &relay, true).await;
    for n in 0..3 {
        let response = proxy.template("during", n).send().await;
        assert_eq!((response.status, response.outcome()), (202, None), "{fault:?}: {response:?}");
    }
    proxy.process.wait_for_line(FAILING).await;
    fault.set(&mut cluster.postgres, &relay, false).await;

    let mut extra_count = 0;
    wait_until("requests are stored again", async || {
        extra_count += 1;
        sleep_ms(200).await;
        proxy.template("after", extra_count).send().await.outcome() == Some("stored")
    })
    .await;
    proxy.process.wait_for_line(RECOVERED).await;
    cluster.run_command("resume --all");
    assert_eq!(wait_for_final_state(&proxy, &paused_id).await, "sent", "{fault:?}");
    cluster.assert_drained(4 + extra_count).await;
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn slow_store_delays_only_possible_duplicates_and_ordered_requests() {
    let cluster = Cluster::start("").await;
    let yaml = "outbox: { after: 20s }\nquota: { window: 60s }";
    let (first, second) = (cluster.start_replica(yaml).await, cluster.start_replica(yaml).await);
    let batch = |proxy: &Proxy| proxy.batch("list", 2).header("idempotency-key", "k1");
    assert_eq!(wait_for_final_state(&first, &store_request(batch(&first)).await).await, "sent");
    store_request(second.template("offer", 1).fault("stall*")).await;

    // The store lookup on arrival also reads the pauses.
    let add_delay_sql = "ALTER TABLE waspy_outbox_pauses RENAME TO pauses;
        CREATE VIEW waspy_outbox_pauses AS SELECT * FROM pauses WHERE (SELECT pg_sleep(0.3)) IS NOT NULL";
    cluster.postgres.run_sql(add_delay_sql).await;
    assert_eq!(batch(&second).send().await.header("idempotency-replayed"), Some("true"));
    get_receipt_id(&second.template("offer", 2).send().await);
    let keyed_message = second.template("order", 1).header("idempotency-key", "k2");
    for request in [second.chat(1), keyed_message, second.batch("new", 1).key("wspy_other")] {
        let response = request.send().await;
        assert_eq!((response.outcome(), response.attempts()), (None, 1));
    }
    assert_eq!(cluster.sandbox.report().await.doubled, 0);
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn lost_commit_response_gives_correct_outcome_and_one_delivery() {
    let cluster = Cluster::start("--window 6s").await;
    let relay = Relay::to(&cluster.postgres).await;
    let proxy = cluster.builder(STORE_IMMEDIATELY).postgres(&relay.url).start().await;
    wait_until_store_open(&proxy).await;
    relay.drop_commit_responses(2);
    let id = store_request(proxy.template("offer", 1)).await;
    assert_eq!(relay.get_remaining_drop_count(), 0);
    assert_eq!(wait_for_final_state(&proxy, &id).await, "sent");

    // If no commit is confirmed in time, the client must get neither a receipt nor `not-sent`.
    relay.drop_commit_responses(usize::MAX);
    let response = proxy.template("offer", 2).header("prefer", "wait=3").send().await;
    assert_eq!(response.outcome(), Some("unknown"), "{response:?}");
    relay.drop_commit_responses(0);
    cluster.assert_drained(2).await;
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn proxy_starts_without_postgres_and_reports_wrong_key_later() {
    let mut cluster = Cluster::start("--window 6s").await;
    drop(cluster.start_replica(STORE_IMMEDIATELY).await);
    cluster.postgres.crash();
    let valid_key_proxy = cluster.builder(STORE_IMMEDIATELY).start().await;
    let wrong_key_proxy = cluster.builder(STORE_IMMEDIATELY).env("WASPY_PROXY_OUTBOX_KEY", OTHER_KEY).start().await;
    assert_eq!(valid_key_proxy.admin("/readyz").send().await.status, 200);
    assert_eq!(valid_key_proxy.template("before", 1).send().await.outcome(), None);

    cluster.postgres.run("").await;
    valid_key_proxy.process.wait_for_line(RECOVERED).await;
    store_request(valid_key_proxy.template("after", 1)).await;
    wrong_key_proxy.process.wait_for_line("is not the one that the outbox's store was made with").await;
    assert_eq!(wrong_key_proxy.template("wrong", 1).send().await.outcome(), None);
    cluster.assert_drained(3).await;
}

#[tokio::test]
#[ignore = "needs postgresql"]
async fn wrong_key_or_newer_schema_fails_startup_without_changes() {
    let cluster = Cluster::start("--window 6s").await;
    let running = cluster.start_replica(STORE_IMMEDIATELY).await;
    cluster.run_command("pause --template held");
    let id = store_request(running.template("held", 1)).await;
    let contents = "SELECT r::text FROM waspy_outbox_requests r UNION ALL SELECT m::text FROM waspy_outbox_meta m";
    let before = cluster.postgres.run_sql(contents).await;

    let output = cluster
        .builder(STORE_IMMEDIATELY)
        .env("WASPY_PROXY_OUTBOX_KEY", OTHER_KEY)
        .expect_startup_failure()
        .await
        .concat();
    assert!(output.contains("WASPY_PROXY_OUTBOX_KEY is not the one"), "{output}");
    let set_version = |version| format!("UPDATE waspy_proxy_schema SET version = {version} WHERE part = 'outbox'");
    cluster.postgres.run_sql(&set_version(999)).await;
    let output = cluster.builder(STORE_IMMEDIATELY).expect_startup_failure().await.concat();
    assert!(output.contains("schema version 999"), "{output}");
    assert_eq!(running.template("other", 1).send().await.outcome(), None);
    running.process.wait_for_line("schema version 999").await;
    assert_eq!(cluster.postgres.run_sql(contents).await, before);

    cluster.postgres.run_sql(&set_version(waspy_proxy::outbox::store::SCHEMA_VERSION)).await;
    cluster.run_command("resume --all");
    assert_eq!(wait_for_final_state(&running, &id).await, "sent");
}
