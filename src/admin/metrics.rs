//! `/metrics`: the counters and the accounts' snapshots, collected on each scrape.

use std::collections::BTreeMap;
use std::fmt;

pub use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use prometheus_client::encoding::{EncodeMetric, MetricEncoder, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::{Metric, Registry};

use super::outbox::OutboxStatus;
use crate::account::AccountSnapshot;
use crate::outbox::{self, store::RequestState};
use crate::schedule::PriorityClass;
use crate::telemetry::{AccountStats, LossReason, RequestResult, Stats};

pub fn encode(
    accounts: &[AccountSnapshot],
    stats: &Stats,
    outbox: Option<&outbox::OutboxSnapshot>,
) -> Result<String, fmt::Error> {
    let mut scrape = Scrape::default();
    scrape.add("build_info", "The running version", &[("version", env!("CARGO_PKG_VERSION"))], ConstGauge::new(1));
    for account in accounts {
        add_state(&mut scrape, account);
        add_counts(&mut scrape, &account.name, &stats.get_account_mut(&account.name));
    }
    if let Some(outbox) = outbox {
        add_outbox(&mut scrape, outbox, accounts.iter().map(|account| &*account.name));
    }

    let mut registry = Registry::with_prefix("waspy_proxy");
    scrape.0.into_iter().for_each(|((name, help), samples)| registry.register(name, help, samples));
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry).map(|()| text)
}

fn add_state(scrape: &mut Scrape, AccountSnapshot { name, is_backend_up, state }: &AccountSnapshot) {
    let account = ("account", &**name);
    let mut gauge = |name, help, value: u32| scrape.add(name, help, &[account], ConstGauge::new(value));
    gauge("quota_limit", "Attempts allowed in a window", state.limit);
    gauge("tokens_free", "Available tokens", state.tokens_free);
    gauge("tokens_held_by_replicas", "Tokens that other replicas hold", state.held_by_replicas);
    gauge("attempts_in_flight", "Attempts that await a response", state.in_flight);
    gauge("outsiders_use", "Estimated requests in a window that bypass the proxy", state.external_usage);
    gauge("failures_in_a_row", "Consecutive transient failures", state.failures_in_a_row);
    gauge("outage", "1 while dispatch is suspended because of an outage", state.outage_for.is_some().into());
    gauge("paused", "1 during the pause after a 429 from Waspy", state.paused_for.is_some().into());
    if let Some(is_backend_up) = *is_backend_up {
        gauge("redis_up", "1 while the quota is shared, through Redis or PostgreSQL", is_backend_up.into());
    }
    let drain_time = ConstGauge::new(state.drain_time.unwrap_or_default().as_secs_f64());
    scrape.add("queue_drain_seconds", "Estimated time until the queue is empty", &[account], drain_time);
    for priority_class in PriorityClass::ALL {
        let labels = [account, ("rank", priority_class.name())];
        scrape.add("queue_depth", "Requests waiting", &labels, ConstGauge::new(state.waiting[priority_class as usize]));
        let oldest = ConstGauge::new(state.oldest_wait[priority_class as usize].unwrap_or_default().as_secs_f64());
        scrape.add("oldest_wait_seconds", "Age of the oldest queued request", &labels, oldest);
    }
}

fn add_counts(scrape: &mut Scrape, name: &str, stats: &AccountStats) {
    let account = ("account", name);
    let mut counter =
        |name, help, labels: &[Label], value: u64| scrape.add(name, help, labels, ConstCounter::new(value));
    for caller in &stats.callers {
        let name = ("caller", &*caller.name);
        counter(
            "attempts",
            "Tokens spent on requests to Waspy, retries and probes included",
            &[account, name],
            caller.attempts,
        );
        for reason in LossReason::ALL {
            let (help, lost) = ("Requests that got neither a final response nor a receipt", caller.losses.get(&reason));
            counter(
                "lost_requests",
                help,
                &[account, name, ("reason", reason.name())],
                lost.map_or_default(|lost| lost.total),
            );
        }
        for (&route, counts) in &caller.requests {
            // Zeros too, or `increase()` would miss the first failure.
            for (result, &count) in RequestResult::ALL.into_iter().zip(counts) {
                let labels = [account, name, ("route", route), ("result", result.name())];
                counter("requests", "Callers' requests that have ended", &labels, count);
            }
        }
    }
    for (name, template) in stats.templates.iter() {
        for (result, count) in RequestResult::ALL.into_iter().zip(template.requests) {
            let labels = [account, ("template", name), ("result", result.name())];
            counter("template_requests", "Template messages that have ended", &labels, count);
        }
    }
    for (&(method, route), counts) in &stats.routes {
        let labels = [account, ("method", method), ("route", route)];
        counter("route_attempts", "Tokens spent, by route", &labels, counts.attempts);
        if method == "GET" {
            let labels = [account, ("route", route)];
            counter("coalesced_responses", "GETs that shared another's attempt", &labels, counts.coalesced);
            counter("cached_responses", "GETs that the cache served", &labels, counts.cached);
        }
    }
    for (&cause, &count) in &stats.retries {
        counter("retries", "Retries, by the cause of the preceding failure", &[account, ("cause", cause)], count);
    }
    counter("probes", "Attempts that probe for the end of an outage", &[account], stats.probes);
    counter("upstream_rate_limited", "Attempts that received a 429", &[account], stats.rate_limited);
    scrape.add("upstream_duration_seconds", "Duration of attempts", &[account], stats.upstream_time.clone());
    for (&priority_class, stats) in &stats.priority_classes {
        scrape.add(
            "wait_seconds",
            "Queue time, including requests that timed out or were cancelled",
            &[account, ("rank", priority_class)],
            stats.waits.clone(),
        );
    }
}

fn add_outbox<'a>(scrape: &mut Scrape, outbox: &outbox::OutboxSnapshot, accounts: impl Iterator<Item = &'a str>) {
    let is_up = ConstGauge::new(u32::from(outbox.problem.is_none()));
    scrape.add("outbox_store_up", "1 while the store takes requests; 0 if it is missing, full or failing", &[], is_up);
    scrape.add("outbox_bytes", "Size that counts against outbox.max_bytes", &[], ConstGauge::new(outbox.bytes));
    for row in OutboxStatus::new(outbox).templates {
        let [account, template] =
            [("account", &*row.account), ("template", row.template.as_deref().unwrap_or_default())];
        for state in RequestState::ALL {
            let (labels, count) = ([account, template, ("state", state.name())], ConstGauge::new(row.count(state)));
            scrape.add("outbox_requests", "Requests in the store, which replicas share", &labels, count);
        }
        let mut blocked_counts = BTreeMap::<_, u64>::new();
        for blocked in &row.blocked {
            *blocked_counts.entry((&*blocked.caller, blocked.status.to_string(), &*blocked.code)).or_default() +=
                blocked.queued;
        }
        for ((caller, status, code), count) in blocked_counts {
            let labels = [account, template, ("caller", caller), ("status", &status), ("code", code)];
            let help = "Stored requests that stay queued because Waspy rejects every request of their flow";
            scrape.add("outbox_blocked_requests", help, &labels, ConstGauge::new(count));
        }
        let paused = ConstGauge::new(u32::from(row.paused));
        scrape.add("outbox_paused", "1 while some or all of a template is paused", &[account, template], paused);
        let drain_time = ConstGauge::new(row.completion.drain_time_ms.unwrap_or_default() as f64 / 1000.0);
        scrape.add(
            "outbox_drain_seconds",
            "Estimated time until a template's backlog is sent",
            &[account, template],
            drain_time,
        );
    }
    for callbacks in &outbox.callbacks {
        let labels = [("caller", callbacks.caller.as_deref().unwrap_or_default())];
        let help = "Undelivered callbacks in the store; caller is empty for outbox.callback_url";
        scrape.add("outbox_callbacks_pending", help, &labels, ConstGauge::new(callbacks.pending_count));
        let age = ConstGauge::new(callbacks.oldest_age.as_secs_f64());
        scrape.add("outbox_oldest_callback_seconds", "Age of the oldest undelivered callback", &labels, age);
    }
    // Every account gets its zeros, or `increase()` would miss the first.
    let mut ended = outbox.ended.clone();
    accounts.for_each(|account| _ = ended.entry(account.into()).or_default());
    for (account, counts) in &ended {
        for state in RequestState::ALL.into_iter().filter(|&state| state != RequestState::Queued) {
            let (labels, count) =
                ([("account", &**account), ("state", state.name())], ConstCounter::new(counts[state]));
            scrape.add("outbox_ended", "Stored requests that this process has ended", &labels, count);
        }
    }
}

type Label<'a> = (&'static str, &'a str);

/// Samples by name and help text, because the format wants each metric's samples together.
#[derive(Default)]
struct Scrape(BTreeMap<(&'static str, &'static str), Samples>);

impl Scrape {
    fn add(&mut self, name: &'static str, help: &'static str, labels: &[Label], value: impl Metric) {
        let labels = labels.iter().map(|&(name, value)| (name, value.to_owned())).collect();
        self.0.entry((name, help)).or_default().0.push(Sample { labels, value: Box::new(value) });
    }
}

#[derive(Debug, Default)]
struct Samples(Vec<Sample>);

#[derive(Debug)]
struct Sample {
    labels: Vec<(&'static str, String)>,
    value: Box<dyn Metric>,
}

impl EncodeMetric for Samples {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        self.0.iter().try_for_each(|sample| sample.value.encode(encoder.encode_family(&sample.labels)?))
    }

    fn metric_type(&self) -> MetricType {
        self.0.first().map_or(MetricType::Unknown, |sample| sample.value.metric_type())
    }
}
