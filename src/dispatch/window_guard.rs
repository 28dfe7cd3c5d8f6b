//! Keeps the attempts of a request in memory within its send window, and tells its task when that opens or closes.

use std::cell::{Cell, RefCell};
use std::future::ready;
use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::context::DispatchContext;
use crate::account::AttemptHook;
use crate::classify::Classification;
use crate::outbox::clock::to_duration;
use crate::schedule::{Attempt, AttemptResult};
use crate::send_window::SendWindow;

/// A timer for the opening itself would be wrong after a suspend, a corrected clock or a reload.
const CLOCK_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// By `Classification::templates`: whether their window is open. Each entry has one task, however many requests wait.
pub type WindowStates = RefCell<HashMap<String, watch::Sender<bool>>>;

/// Applies the window of the settings now in effect to a request with a template.
pub struct WindowGuard {
    context: Rc<DispatchContext>,
    classification: Rc<Classification>,
    has_refused: Cell<bool>,
}

impl WindowGuard {
    /// `None` for a request without a template.
    pub fn new(context: &Rc<DispatchContext>, classification: &Rc<Classification>) -> Option<Rc<Self>> {
        let create =
            || Self { context: context.clone(), classification: classification.clone(), has_refused: false.into() };
        (!classification.templates.is_empty()).then(|| create().into())
    }

    fn get_window(&self) -> SendWindow {
        self.context.registry.get().get_send_window(&self.classification.templates)
    }

    pub fn has_window(&self) -> bool {
        !self.get_window().is_always_open()
    }

    pub fn is_open(&self) -> bool {
        is_window_open(&self.context, &self.classification.templates)
    }

    /// `None` if the window never opens.
    pub fn get_time_until_open(&self) -> Option<Duration> {
        let now = self.context.outbox.get_clock().now();
        self.get_window().find_opening(now).map(|opening| to_duration(opening - now))
    }

    /// Whether it has cancelled an attempt since the last call.
    pub fn take_refusal(&self) -> bool {
        self.has_refused.take()
    }

    /// A channel that has whether the window is open. `None` without a window.
    pub fn subscribe(&self) -> Option<watch::Receiver<bool>> {
        if !self.has_window() {
            return None;
        }
        let (templates, mut states) = (&self.classification.templates, self.context.window_states.borrow_mut());
        let state = states.entry(templates.clone()).or_insert_with(|| {
            let state = watch::Sender::new(true);
            spawn_local(poll_window(self.context.clone(), templates.clone(), state.clone()));
            state
        });
        publish_state(state, self.is_open());
        Some(state.subscribe())
    }
}

impl AttemptHook for WindowGuard {
    fn before_attempt(self: Rc<Self>, _: &Attempt) -> Pin<Box<dyn Future<Output = bool>>> {
        self.has_refused.set(!self.is_open());
        Box::pin(ready(!self.has_refused.get()))
    }

    fn after_attempt(&self, _: &AttemptResult) {}
}

fn is_window_open(context: &DispatchContext, templates: &str) -> bool {
    let window = context.registry.get().get_send_window(templates);
    window.is_always_open() || window.is_open(context.outbox.get_clock().now())
}

/// Ends with the last subscriber, so that an idle proxy runs no timer.
async fn poll_window(context: Rc<DispatchContext>, templates: String, state: watch::Sender<bool>) {
    while !state.is_closed() {
        publish_state(&state, is_window_open(&context, &templates));
        sleep(CLOCK_POLL_INTERVAL).await;
    }
    context.window_states.borrow_mut().remove(&templates);
}

fn publish_state(state: &watch::Sender<bool>, is_open: bool) {
    state.send_if_modified(|was_open| std::mem::replace(was_open, is_open) != is_open);
}
