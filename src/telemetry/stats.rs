//! The counters behind the admin pages. Their memory is bounded for any input, and a successful request allocates
//! nothing once its caller and route are known.

use std::cell::{Cell, Ref, RefCell, RefMut};
use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant, SystemTime};

use prometheus_client::metrics::histogram::Histogram;

use super::advisor::Advisor;
use super::losses::{LossReason, LossStats, LostRequest, MIN_CLIENT_TIMEOUT};
use super::request::{CallerLabels, RequestRecord, RequestResult};
use super::routes::{ReadSource, RouteLabels, RouteStats};
use super::templates::{TemplateTable, sanitize_template_name};
use super::time_series::{HISTORY_SLOT_COUNT, SLOTS_PER_WINDOW, TimeSeries};
use crate::config::Config;
use crate::waspy::Route;

/// Unlisted keys past this many, on one account, are counted together as `OTHER_CALLERS`.
const MAX_UNLISTED_CALLERS: usize = 20;
const OTHER_CALLERS: &str = "other";
const MAX_RECENT_FAILURE_COUNT: usize = 20;
const MAX_RECENT_WAIT_COUNT: usize = 100;
const WAIT_BUCKETS: [f64; 12] = [0.01, 0.1, 0.5, 1.0, 2.0, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 1800.0];
const UPSTREAM_BUCKETS: [f64; 10] = [0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0];

/// The counters of this process since it started.
pub struct Stats {
    config: RefCell<Config>,
    /// Whether the outbox has a store location. Without one, no setting gives receipts.
    pub(crate) has_store: Cell<bool>,
    started: Instant,
    /// An instant and its slot, from which later slots are computed.
    slot_origin: Cell<(Instant, u64)>,
    accounts: RefCell<Vec<AccountStats>>,
}

pub struct AccountStats {
    name: String,
    /// Sorted by name.
    pub callers: Vec<CallerStats>,
    unlisted_caller_count: usize,
    pub probes: u64,
    /// By cause.
    pub retries: BTreeMap<&'static str, u64>,
    /// Attempts that received a 429.
    pub rate_limited: u64,
    pub upstream_time: Histogram,
    pub priority_classes: BTreeMap<&'static str, PriorityStats>,
    pub templates: TemplateTable,
    pub routes: BTreeMap<RouteLabels, RouteStats>,
    /// Newest first.
    pub failures: VecDeque<RecentFailure>,
    external_usage: TimeSeries,
}

#[derive(Default)]
pub struct CallerStats {
    pub name: String,
    /// By route, then in the order of `RequestResult::ALL`.
    pub requests: BTreeMap<&'static str, [u64; RequestResult::ALL.len()]>,
    pub attempts: u64,
    pub losses: BTreeMap<LossReason, LossStats>,
    /// The requests on which it timed out, and which are still sent.
    pub timeouts: LossStats,
    recent_attempts: TimeSeries,
    recent_requests: TimeSeries,
    advisor: Advisor,
}

pub struct PriorityStats {
    pub waits: Histogram,
    pub recent_waits: VecDeque<Duration>,
}

/// The newest of `count` equivalent failures.
pub struct RecentFailure {
    pub at: SystemTime,
    pub request_id: String,
    pub caller: String,
    pub method: &'static str,
    pub route: &'static str,
    pub template: Option<String>,
    pub status: Option<u16>,
    pub result: RequestResult,
    pub cause: Option<String>,
    pub count: u64,
}

impl Stats {
    pub fn new(config: &Config) -> Self {
        let now = Instant::now();
        Self {
            config: config.clone().into(),
            has_store: true.into(),
            started: now,
            slot_origin: (now, 0).into(),
            accounts: RefCell::default(),
        }
    }

    /// Keeps all counters. The time series continue from the current slot, with the new window's slot duration.
    pub fn reload(&self, config: &Config) {
        if config.quota.window != self.get_window() {
            self.slot_origin.set((Instant::now(), self.get_slot()));
        }
        self.config.replace(config.clone());
    }

    /// Logs and counts a request that has ended.
    pub fn record_request(&self, record: &RequestRecord) {
        let template = record.template.map(sanitize_template_name);
        let (record, slot) = (&RequestRecord { template: template.as_deref(), ..*record }, self.get_slot());
        record.log();
        let mut account = self.get_account_mut(record.labels.account);
        let caller = account.get_caller_mut(record.labels);
        caller.record_request(record, slot);
        if record.result == RequestResult::Disconnected {
            caller.advisor.record_disconnect(record, self);
        }
        if let Some(name) = record.template {
            account.templates.record_request(name, record, slot);
        }
        if let Some((priority_class, wait)) = record.get_queue_sample() {
            account.record_wait(priority_class, wait);
        }
        if record.result.is_failure() {
            account.record_failure(record);
        }
    }

    /// Logs how a message has ended that was kept in memory after its client disconnected. Without Waspy's final
    /// `status`, it counts as lost.
    pub fn record_kept_request(
        &self,
        labels: CallerLabels,
        request_id: &str,
        status: Option<u16>,
        attempts: u32,
        may_be_delivered: bool,
    ) {
        let CallerLabels { account, caller, .. } = labels;
        let (result, loss) = match status {
            Some(..400) => (RequestResult::Ok, None),
            _ if may_be_delivered => (RequestResult::Unknown, Some(LossReason::OutcomeUnknown)),
            Some(_) => (RequestResult::Rejected, None),
            None => (RequestResult::NotSent, Some(LossReason::Disconnected)),
        };
        let result = result.name();
        let Some(reason) = loss else {
            return tracing::info!(request_id, account, caller, result, status, attempts, "kept request");
        };
        tracing::warn!(request_id, account, caller, result, status, attempts, "kept request");
        let mut account = self.get_account_mut(account);
        let caller = account.get_caller_mut(labels);
        let losses = caller.losses.entry(reason).or_default();
        losses.add(self.get_slot());
        losses.latest = LostRequest { is_kept: false, ..caller.timeouts.latest.clone() };
    }

    pub fn record_attempt_start(
        &self,
        labels: CallerLabels,
        route: RouteLabels,
        probe: bool,
        retry_cause: Option<&'static str>,
    ) {
        let (mut account, slot) = (self.get_account_mut(labels.account), self.get_slot());
        account.routes.entry(route).or_default().record_attempt(slot);
        account.probes += u64::from(probe);
        if let Some(cause) = retry_cause {
            *account.retries.entry(cause).or_default() += 1;
        }
        let caller = account.get_caller_mut(labels);
        caller.attempts += 1;
        caller.recent_attempts.increment(slot);
    }

    pub fn record_read(&self, account: &str, route: Route, source: ReadSource) {
        let mut account = self.get_account_mut(account);
        account.routes.entry(("GET", route.pattern())).or_default().record_read(source, self.get_slot());
    }

    /// The route's attempts in the last window, and how many of its reads in that window were repeats.
    pub fn count_route_usage(&self, route: &RouteStats) -> [u32; 2] {
        route.count_in_window(self.get_slot())
    }

    /// `external_usage` is the current estimate for one window.
    pub fn record_attempt_end(&self, account: &str, duration: Duration, status: Option<u16>, external_usage: u32) {
        let mut stats = self.get_account_mut(account);
        stats.upstream_time.observe(duration.as_secs_f64());
        stats.rate_limited += u64::from(status == Some(429));
        stats.external_usage.update(self.get_slot(), |_| external_usage);
    }

    /// Records a message of a campaign that has been running for `duration`.
    pub fn record_campaign(&self, labels: CallerLabels, duration: Duration) {
        self.get_account_mut(labels.account).get_caller_mut(labels).advisor.record_campaign(
            labels.caller,
            duration,
            self.get_window(),
        );
    }

    pub fn get_account_mut(&self, name: &str) -> RefMut<'_, AccountStats> {
        RefMut::map(self.accounts.borrow_mut(), |accounts| {
            let index = accounts.iter().position(|account| account.name == name).unwrap_or_else(|| {
                accounts.push(AccountStats::new(name));
                accounts.len() - 1
            });
            &mut accounts[index]
        })
    }

    pub fn get_uptime(&self) -> Duration {
        self.started.elapsed()
    }

    /// The time between two points of a history.
    pub fn get_history_step(&self) -> Duration {
        self.get_window() / SLOTS_PER_WINDOW as u32
    }

    /// The caller's attempts in the window that ends at each point. The last point is now.
    pub fn get_caller_history(&self, caller: &CallerStats) -> Vec<u32> {
        caller.recent_attempts.get_window_sums(self.get_slot())
    }

    /// External usage in the window that ends at each point. The last point is now.
    pub fn get_external_usage_history(&self, account: &AccountStats) -> Vec<u32> {
        account.external_usage.get_latest_values(self.get_slot())
    }

    /// The period that the `recent` counts and the chart cover.
    pub fn get_recent_period(&self) -> Duration {
        self.get_window() * (HISTORY_SLOT_COUNT / SLOTS_PER_WINDOW) as u32
    }

    /// The number of the caller's requests that ended within `get_recent_period`.
    pub fn count_recent_requests(&self, caller: &CallerStats) -> u64 {
        caller.recent_requests.get_total(self.get_slot())
    }

    pub fn count_recent_losses(&self, losses: &LossStats) -> u64 {
        losses.series.get_total(self.get_slot())
    }

    /// The settings now in effect.
    pub fn config(&self) -> Ref<'_, Config> {
        self.config.borrow()
    }

    fn get_window(&self) -> Duration {
        self.config.borrow().quota.window
    }

    fn get_slot(&self) -> u64 {
        let (origin, slot) = self.slot_origin.get();
        slot + (origin.elapsed().div_duration_f64(self.get_window()) * SLOTS_PER_WINDOW as f64) as u64
    }
}

impl CallerStats {
    fn record_request(&mut self, record: &RequestRecord, slot: u64) {
        self.requests.entry(record.route).or_default()[record.result as usize] += 1;
        self.recent_requests.increment(slot);
        let losses = match LossReason::from_record(record) {
            Some(reason) => self.losses.entry(reason).or_default(),
            None if record.is_kept && record.elapsed >= MIN_CLIENT_TIMEOUT => &mut self.timeouts,
            None => return,
        };
        losses.add(slot);
        losses.latest = LostRequest::new(record);
    }
}

impl AccountStats {
    fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            callers: Vec::new(),
            unlisted_caller_count: 0,
            probes: 0,
            retries: BTreeMap::new(),
            rate_limited: 0,
            upstream_time: Histogram::new(UPSTREAM_BUCKETS),
            priority_classes: BTreeMap::new(),
            templates: TemplateTable::default(),
            routes: BTreeMap::new(),
            failures: VecDeque::new(),
            external_usage: TimeSeries::default(),
        }
    }

    fn get_caller_mut(&mut self, labels: CallerLabels) -> &mut CallerStats {
        match self.callers.binary_search_by(|caller| caller.name.as_str().cmp(labels.caller)) {
            Ok(index) => &mut self.callers[index],
            Err(_) if !labels.listed && self.unlisted_caller_count == MAX_UNLISTED_CALLERS => {
                self.get_caller_mut(CallerLabels { caller: OTHER_CALLERS, listed: true, ..labels })
            }
            Err(index) => {
                self.unlisted_caller_count += usize::from(!labels.listed);
                self.callers.insert_mut(index, CallerStats { name: labels.caller.into(), ..CallerStats::default() })
            }
        }
    }

    fn record_wait(&mut self, priority_class: &'static str, wait: Duration) {
        let new = || PriorityStats { waits: Histogram::new(WAIT_BUCKETS), recent_waits: VecDeque::new() };
        let priority_class = self.priority_classes.entry(priority_class).or_insert_with(new);
        priority_class.waits.observe(wait.as_secs_f64());
        priority_class.recent_waits.truncate(MAX_RECENT_WAIT_COUNT - 1);
        priority_class.recent_waits.push_front(wait);
    }

    /// Equivalent failures share an entry, so that many refusals evict nothing else. Each `unknown` has its own entry.
    fn record_failure(&mut self, record: &RequestRecord) {
        let &RequestRecord { labels, method, route, template, status, result, .. } = record;
        let equivalent_index = self.failures.iter().position(|old| {
            result != RequestResult::Unknown
                && (old.result, old.status, old.method, old.route, &*old.caller, old.template.as_deref())
                    == (result, status, method, route, labels.caller, template)
        });
        let count = 1 + equivalent_index.and_then(|index| self.failures.remove(index)).map_or_default(|old| old.count);
        self.failures.truncate(MAX_RECENT_FAILURE_COUNT - 1);
        self.failures.push_front(RecentFailure {
            at: SystemTime::now(),
            request_id: record.request_id.into(),
            caller: labels.caller.into(),
            method,
            route,
            template: template.map(String::from),
            status,
            result,
            cause: record.cause.map(String::from),
            count,
        });
    }
}
