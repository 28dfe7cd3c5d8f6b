//! Connects the models and the processes, and runs one scenario.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Once;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::task::LocalSet;
use tokio::time::{Instant, sleep, timeout};
use waspy_proxy::config::Config;
use waspy_proxy::outbox::store::{Millis, RequestFilter, RequestState};
use waspy_proxy::outbox::{BlockedFlow, OutboxSnapshot};

use crate::client::MessageRecord;
use crate::database::DatabaseModel;
use crate::invariants::{History, ProcessExit};
use crate::process::Process;
use crate::waspy::{WaspyModel, read_message_index};
use crate::{MILLISECOND, MINUTE, SECOND};

const START_WALL_TIME: Millis = 1_800_000_000_000;
const MAX_RUN_DURATION: Duration = Duration::from_hours(3);

thread_local! {
    static PANIC_COUNT: Cell<usize> = const { Cell::new(0) };
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum StoreKind {
    #[default]
    Unshared,
    Shared,
    Missing,
}

#[derive(Clone, Debug)]
pub struct Setup {
    pub seed: u64,
    pub yaml: String,
    pub store: StoreKind,
    /// Replicas do not coordinate here, so Waspy's limit is the sum of theirs.
    pub replica_count: usize,
}

impl Setup {
    pub fn new(yaml: &str) -> Self {
        Self { seed: 1, yaml: yaml.into(), store: StoreKind::Unshared, replica_count: 1 }
    }

    /// Runs `scenario`, waits until no request is queued, and checks the invariants.
    pub fn run_scenario<T>(&self, scenario: impl AsyncFnOnce(&Rc<Simulation>) -> T) -> (T, History) {
        let panic_count = get_panic_count();
        fastrand::seed(self.seed);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        let run = async {
            let simulation = Rc::new(Simulation::new(self.clone()));
            for replica_index in 0..self.replica_count {
                simulation.start_process(replica_index).await;
            }
            let result = timeout(MAX_RUN_DURATION, scenario(&simulation)).await;
            let result = result.unwrap_or_else(|_| panic!("the scenario does not end: {self:?}"));
            // What is still queued by then is reported as a violation.
            _ = timeout(30 * MINUTE, simulation.wait_until_drained()).await;
            (result, simulation.build_history().await)
        };
        let (result, history) = LocalSet::new().block_on(&runtime, run);
        assert_eq!(get_panic_count(), panic_count, "a task has panicked: {self:?}");
        let violations = history.list_violations();
        let reports: Vec<_> =
            violations.iter().take(3).map(|violation| history.describe_violation(violation)).collect();
        assert!(violations.is_empty(), "{} violations in {self:?}:\n{}", violations.len(), reports.join("\n"));
        (result, history)
    }
}

/// Tokio catches a task's panic, so a hook counts those of this thread.
fn get_panic_count() -> usize {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let previous_hook = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |info| {
            PANIC_COUNT.set(PANIC_COUNT.get() + 1);
            previous_hook(info);
        }));
    });
    PANIC_COUNT.get()
}

/// The virtual time and the random numbers of a run.
pub struct Timeline {
    epoch: Instant,
    /// The wall time at `epoch`.
    start_wall_time: Cell<Millis>,
    random: RefCell<fastrand::Rng>,
    event: Notify,
}

impl Timeline {
    pub fn now(&self) -> Duration {
        self.epoch.elapsed()
    }

    pub fn get_wall_time(&self) -> Millis {
        self.start_wall_time.get() + self.now().as_millis() as Millis
    }

    /// Sets the wall clock to an RFC 3339 time, as the end of a suspend does.
    pub fn set_wall_time(&self, time: &str) {
        let time = time.parse::<jiff::Timestamp>().unwrap().as_millisecond();
        self.start_wall_time.set(time - self.now().as_millis() as Millis);
    }

    pub fn draw_duration(&self, max: Duration) -> Duration {
        Duration::from_millis(self.random.borrow_mut().u64(..=max.as_millis() as u64))
    }

    pub fn draw_bool(&self, probability: f64) -> bool {
        self.random.borrow_mut().f64() < probability
    }

    pub fn draw_choice<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.random.borrow_mut().usize(..choices.len())]
    }

    /// A model is about to act or to reply.
    pub fn notify_event(&self) {
        self.event.notify_waiters();
    }

    pub async fn wait_for_event(&self) {
        self.event.notified().await;
    }
}

pub struct Simulation {
    pub setup: Setup,
    pub config: Config,
    pub timeline: Rc<Timeline>,
    pub waspy: Rc<WaspyModel>,
    pub database: Rc<DatabaseModel>,
    pub messages: RefCell<Vec<MessageRecord>>,
    replicas: RefCell<Vec<Option<Rc<Process>>>>,
    process_count: Cell<usize>,
    exits: RefCell<Vec<ProcessExit>>,
}

impl Simulation {
    fn new(setup: Setup) -> Self {
        let config = Config::from_yaml(&setup.yaml).unwrap();
        let random = fastrand::Rng::with_seed(setup.seed).into();
        let timeline = Rc::new(Timeline {
            epoch: Instant::now(),
            start_wall_time: START_WALL_TIME.into(),
            random,
            event: Notify::new(),
        });
        let limit = config.quota.limit * setup.replica_count as u32;
        let waspy = Rc::new(WaspyModel::new(timeline.clone(), limit, config.quota));
        let database = Rc::new(DatabaseModel::new(timeline.clone()));
        let replicas = vec![None; setup.replica_count].into();
        let (messages, process_count, exits) = Default::default();
        Self { setup, config, timeline, waspy, database, messages, replicas, process_count, exits }
    }

    pub async fn start_process(&self, replica_index: usize) {
        let process = Process::start(self, self.process_count.replace(self.process_count.get() + 1)).await;
        self.replicas.borrow_mut()[replica_index] = Some(process.into());
    }

    pub async fn wait_for_process(&self, replica_index: usize) -> Rc<Process> {
        loop {
            if let Some(process) = self.replicas.borrow()[replica_index].clone() {
                return process;
            }
            sleep(100 * MILLISECOND).await;
        }
    }

    pub async fn stop_process(&self, replica_index: usize, is_crash: bool) {
        let process = self.wait_for_process(replica_index).await;
        if !is_crash {
            process.shut_down().await;
        }
        self.replicas.borrow_mut()[replica_index] = None;
        process.kill();
        let unstored_count = process.components.dispatcher.get_unstored_count();
        self.exits.borrow_mut().push(ProcessExit { time: self.timeline.now(), is_crash, unstored_count });
    }

    pub async fn restart_process(&self, replica_index: usize, is_crash: bool) {
        self.stop_process(replica_index, is_crash).await;
        sleep(SECOND).await;
        self.start_process(replica_index).await;
    }

    /// Gives every running process new settings for callers and templates.
    pub fn reload(&self, yaml: &str) {
        for process in self.list_processes() {
            process.components.registry.reload(Config::from_yaml(yaml).unwrap(), &process.components.accounts);
        }
    }

    fn list_processes(&self) -> Vec<Rc<Process>> {
        self.replicas.borrow().iter().flatten().cloned().collect()
    }

    pub fn get_snapshots(&self) -> Vec<OutboxSnapshot> {
        self.list_processes().iter().filter_map(|process| process.components.outbox.get_snapshot()).collect()
    }

    /// The flows that the status shows as blocked.
    pub fn list_blocked_flows(&self) -> Vec<BlockedFlow> {
        self.get_snapshots().into_iter().flat_map(|snapshot| snapshot.templates).flat_map(|sum| sum.blocked).collect()
    }

    /// Waits until nothing has been queued, in memory or in the store, at two checks with a poll between them.
    pub async fn wait_until_drained(&self) {
        let mut idle_check_count = 0;
        while idle_check_count < 2 {
            sleep(1200 * MILLISECOND).await;
            let is_drained = |snapshot: &OutboxSnapshot| {
                snapshot.problem.is_none() && snapshot.templates.iter().all(|sum| sum.counts[RequestState::Queued] == 0)
            };
            let is_idle = self.list_processes().iter().all(|process| process.components.accounts.are_idle());
            idle_check_count =
                if is_idle && self.get_snapshots().iter().all(is_drained) { idle_check_count + 1 } else { 0 };
        }
    }

    /// The message index and the state of each stored request.
    pub async fn list_rows(&self) -> Vec<(usize, RequestState)> {
        if !self.database.exists() {
            return Vec::new();
        }
        let (opened, mut rows, mut previous) = (self.database.connect(), Vec::new(), None);
        while let Some(span) = opened.store.get_next_range(previous).await.unwrap() {
            for row in opened.store.list_rows(span, &RequestFilter::default().into()).await.unwrap() {
                rows.push((read_message_index(&opened.decrypt_request(&row).unwrap().body).unwrap(), row.state));
            }
            previous = Some(span);
        }
        rows
    }

    async fn build_history(&self) -> History {
        History {
            rows: self.list_rows().await,
            config: self.config.clone(),
            messages: self.messages.take(),
            attempts: self.waspy.attempts.take(),
            exits: self.exits.take(),
            has_store_failed: self.database.has_failed.get(),
            is_store_reliable: self.setup.store != StoreKind::Missing && !self.database.has_failed.get(),
        }
    }
}
