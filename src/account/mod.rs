//! The accounts of this process. Each has its own bucket, queue and task.

mod caller;
mod coordination;
mod inbox;
mod job_handle;
mod state_logger;
mod task;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::Instant;

pub(crate) use self::caller::Caller;
pub(crate) use self::inbox::JobUpdate;
pub(crate) use self::job_handle::JobHandle;
pub(crate) use self::task::{Account, AccountSnapshot, AttemptHook, Submission};
use self::{coordination::CoordinationBackend, task::SharedResources};
use crate::config::{Config, DEFAULT_ACCOUNT};
use crate::random::{RandomError, generate_random_bytes};
use crate::schedule::{ReplicaId, Scheduler, Settings};
use crate::telemetry::Stats;
use crate::upstream::{self, BufferBudget, HttpTransport, Transport};

#[derive(Debug, thiserror::Error)]
pub enum AccountSetupError {
    #[error(transparent)]
    Upstream(#[from] upstream::UpstreamSetupError),
    #[error(transparent)]
    Postgres(#[from] crate::postgres::RootCertificateError),
    #[error(transparent)]
    Random(#[from] RandomError),
}

/// Every account of this process.
pub struct Accounts {
    shared: Rc<SharedResources>,
    replica: ReplicaId,
    /// The default account is the first. None is ever removed, since it may have jobs, and has spent tokens.
    accounts: RefCell<Vec<Rc<Account>>>,
    /// Dropping it ends them.
    tasks: RefCell<JoinSet<()>>,
}

impl Accounts {
    pub fn start(config: &Config, budget: BufferBudget, stats: Rc<Stats>) -> Result<Self, AccountSetupError> {
        let tls = upstream::tls::build_client_config(&config.upstream)?;
        let replica = ReplicaId(u64::from_ne_bytes(generate_random_bytes()?));
        let backend = CoordinationBackend::new(config, replica, tls.clone())?;
        let transport = Box::new(HttpTransport::new(&config.upstream, tls, budget)?);
        Ok(Self::start_with(config, replica, SharedResources { epoch: Instant::now(), transport, backend, stats }))
    }

    /// Accounts without replicas, whose attempts go to `transport`. `seed` determines their jitter.
    pub fn with_transport(config: &Config, transport: Box<dyn Transport>, stats: Rc<Stats>, seed: u64) -> Self {
        Self::start_with(
            config,
            ReplicaId(seed),
            SharedResources { epoch: Instant::now(), transport, backend: None, stats },
        )
    }

    fn start_with(config: &Config, replica: ReplicaId, shared: SharedResources) -> Self {
        let shared = Rc::new(shared);
        let accounts = Self { shared, replica, accounts: RefCell::default(), tasks: RefCell::default() };
        accounts.reload(config);
        accounts
    }

    /// Applies new settings to every account, and starts those that are new.
    pub fn reload(&self, config: &Config) {
        for account in &*self.accounts.borrow() {
            account.update(|scheduler, now| scheduler.reconfigure(now, Settings::new(config)));
        }
        let mut accounts = self.accounts.borrow_mut();
        for name in [DEFAULT_ACCOUNT].into_iter().chain(Self::list_extra_names(config)) {
            if !accounts.iter().any(|account| account.name() == name) {
                let scheduler = Scheduler::new(Settings::new(config), self.shared.backend.is_some(), self.replica.0);
                let account = Rc::new(Account::new(name, scheduler, self.shared.clone()));
                self.tasks.borrow_mut().spawn_local(account.clone().run());
                accounts.push(account);
            }
        }
        accounts.iter().for_each(|account| account.cache.borrow_mut().reconfigure(account.now(), &config.cache));
    }

    /// The accounts besides the default one.
    pub fn list_extra_names(config: &Config) -> impl ExactSizeIterator<Item = &str> {
        let names = config.callers.iter().map(|caller| caller.account.as_str());
        names.filter(|&name| name != DEFAULT_ACCOUNT).collect::<BTreeSet<_>>().into_iter()
    }

    /// The account of that name, or else the default one.
    pub fn get(&self, name: &str) -> Rc<Account> {
        let accounts = self.accounts.borrow();
        let found = accounts.iter().find(|account| account.name() == name).or(accounts.first());
        found.cloned().unwrap_or_else(|| unreachable!("the default account is always started"))
    }

    pub fn get_snapshots(&self) -> Vec<AccountSnapshot> {
        self.accounts.borrow().iter().map(|account| account.get_snapshot()).collect()
    }

    /// Finishes every job within `grace`. With `None`, starts no further attempt.
    pub fn close(&self, grace: Option<Duration>) {
        self.accounts.borrow().iter().for_each(|account| account.close(grace));
    }

    pub fn are_idle(&self) -> bool {
        self.accounts.borrow().iter().all(|account| account.is_idle())
    }
}
