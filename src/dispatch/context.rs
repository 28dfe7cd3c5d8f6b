//! What the tasks of all requests share.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use tokio::sync::Mutex;

use super::dedup::DedupIndex;
use super::recipient_lock::RecipientLocks;
use super::window_guard::WindowStates;
use crate::classify::SharedRegistry;
use crate::outbox::Outbox;
use crate::telemetry::Stats;

pub struct DispatchContext {
    pub registry: Rc<SharedRegistry>,
    pub outbox: Rc<Outbox>,
    pub stats: Rc<Stats>,
    pub index: RefCell<DedupIndex>,
    pub recipient_locks: Rc<RecipientLocks>,
    pub window_states: WindowStates,
    /// Held while an API key is verified, so that a whole list needs one attempt for that.
    pub key_verification: Mutex<()>,
    /// How many messages have no client and exist only in memory. A shutdown does not lower it for those that it drops.
    pub unstored_count: Cell<usize>,
}
