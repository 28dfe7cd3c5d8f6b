//! A client is a future around `Subscription::wait_for_outcome`, and disconnects by dropping it.

use std::future::{pending, poll_fn};
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use http::header::AUTHORIZATION;
use http::uri::PathAndQuery;
use http::{HeaderMap, Method};
use serde_json::json;
use tokio::task::spawn_local;
use tokio::time::sleep;
use waspy_proxy::classify::{RequestPreferences, classify_request, get_retry_safety};
use waspy_proxy::config::Config;
use waspy_proxy::dispatch::{IncomingRequest, Outcome};
use waspy_proxy::upstream::UpstreamRequest;
use waspy_proxy::waspy::{IDEMPOTENCY_KEY, Route};

use crate::SECOND;
use crate::process::Components;
use crate::simulation::{Simulation, Timeline};

/// More than the longest chain of tasks that one event of a model wakes.
const TURNS_PER_EVENT: usize = 5;

#[derive(Clone, Copy, Debug)]
pub struct Message {
    /// `None` for chat.
    pub template: Option<&'static str>,
    pub recipient: usize,
    pub api_key: &'static str,
    pub has_own_key: bool,
    /// `Prefer: wait`
    pub deadline: Option<Duration>,
    pub replica_index: usize,
}

impl Message {
    pub fn chat(recipient: usize) -> Self {
        Self { template: None, recipient, api_key: "valid", has_own_key: false, deadline: None, replica_index: 0 }
    }

    pub fn template(name: &'static str, recipient: usize) -> Self {
        Self { template: Some(name), ..Self::chat(recipient) }
    }

    fn build_request(&self, index: usize, config: &Config) -> UpstreamRequest {
        let to = format!("+54911{:08}", self.recipient);
        let body = match self.template {
            Some(name) => json!({ "index": index, "to": to, "type": "template", "template": { "name": name } }),
            None => json!({ "index": index, "to": to, "type": "text", "text": { "body": "Hola" } }),
        };
        let mut headers = HeaderMap::new();
        headers.insert(AUTHORIZATION, format!("Bearer {}", self.api_key).parse().unwrap());
        if self.has_own_key {
            headers.insert(IDEMPOTENCY_KEY, index.into());
        }
        let (method, target) = (Method::POST, PathAndQuery::from_static("/api/v2/messages"));
        let (route, retry_safety) =
            (Route::from_path(target.path()), get_retry_safety(&method, &target, &headers, config));
        UpstreamRequest { method, target, headers, body: body.to_string().into(), route, retry_safety }
    }
}

/// When a client stops waiting.
#[derive(Clone, Copy, Debug)]
pub enum Disconnect {
    Never,
    After(Duration),
    /// After this many passes through the process's run queue.
    AfterTurns(usize),
}

/// How a request ended for its client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    Accepted,
    Receipt,
    Rejected(u16),
    NotSent,
    Unknown,
    Disconnected,
    ProcessExited,
}

impl Reply {
    pub fn is_success(self) -> bool {
        matches!(self, Self::Accepted | Self::Receipt)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct RequestRecord {
    pub started: Duration,
    pub ended: Duration,
    pub reply: Reply,
}

#[derive(Clone, Debug)]
pub struct MessageRecord {
    pub message: Message,
    pub requests: Vec<RequestRecord>,
}

impl Simulation {
    /// Returns the message's index.
    pub fn add_message(&self, message: Message) -> usize {
        let mut messages = self.messages.borrow_mut();
        messages.push(MessageRecord { message, requests: Vec::new() });
        messages.len() - 1
    }

    pub fn add_campaign(&self, template: &'static str, count: usize) -> Vec<usize> {
        let first_recipient = self.messages.borrow().len();
        (0..count).map(|offset| self.add_message(Message::template(template, first_recipient + offset))).collect()
    }

    /// Sends the message at `index` once.
    pub async fn send_request(&self, index: usize, disconnect: Disconnect) -> RequestRecord {
        let message = self.messages.borrow()[index].message;
        let process = self.wait_for_process(message.replica_index).await;
        let (started, timeline) = (self.timeline.now(), self.timeline.clone());
        let request = async move |components: Rc<Components>| {
            dispatch_request(&components, message, index, wait_for_disconnect(&timeline, disconnect)).await
        };
        let reply = process.run_task(request).await.unwrap_or(Reply::ProcessExited);
        let record = RequestRecord { started, ended: self.timeline.now(), reply };
        self.messages.borrow_mut()[index].requests.push(record);
        record
    }

    /// Sends the message at `index` until Waspy or the outbox has answered, at most `max_request_count` times.
    pub async fn send_with_retries(&self, index: usize, disconnect: Disconnect, max_request_count: usize) -> Reply {
        let mut reply = self.send_request(index, disconnect).await.reply;
        for _ in 1..max_request_count {
            if reply.is_success() || matches!(reply, Reply::Rejected(_)) {
                break;
            }
            sleep(SECOND).await;
            reply = self.send_request(index, disconnect).await.reply;
        }
        reply
    }

    /// Runs one client for each index at once.
    pub async fn send_all(
        self: &Rc<Self>,
        indexes: &[usize],
        disconnect: Disconnect,
        max_request_count: usize,
    ) -> Vec<Reply> {
        let spawn_client = |&index| {
            let simulation = self.clone();
            spawn_local(async move { simulation.send_with_retries(index, disconnect, max_request_count).await })
        };
        let mut replies = Vec::new();
        for client in indexes.iter().map(spawn_client).collect::<Vec<_>>() {
            replies.push(client.await.unwrap());
        }
        replies
    }
}

async fn dispatch_request(
    components: &Components,
    message: Message,
    index: usize,
    disconnect: impl Future<Output = ()>,
) -> Reply {
    let registry = components.registry.get();
    let request = Rc::new(message.build_request(index, &registry.config));
    let identity = registry.identify(&request.headers);
    let (id, arrived) = (index.to_string().into(), identity.account.now());
    let preferences = RequestPreferences { wait: message.deadline, ..RequestPreferences::default() };
    let classification = classify_request(&request, preferences, identity, &registry).into();
    let incoming = IncomingRequest { id, request, classification, arrived, may_have_waited: false };
    let subscription = components.dispatcher.dispatch(incoming);
    // The disconnect comes first, so that an outcome can be ready and still unread.
    tokio::select! {
        biased;
        () = disconnect => Reply::Disconnected,
        (outcome, stats) = subscription.wait_for_outcome() => match outcome {
            Outcome::Stored { .. } => Reply::Receipt,
            Outcome::Response(response) if response.error.is_none() => Reply::Accepted,
            _ if stats.may_be_delivered => Reply::Unknown,
            Outcome::Response(response) if response.is_final() => Reply::Rejected(response.status.as_u16()),
            _ => Reply::NotSent,
        },
    }
}

async fn wait_for_disconnect(timeline: &Timeline, disconnect: Disconnect) {
    match disconnect {
        Disconnect::Never => pending().await,
        Disconnect::After(timeout) => sleep(timeout).await,
        // The paused clock advances only while no task is ready, so the turns start again at each event of a model.
        Disconnect::AfterTurns(turn_count) => {
            for turn in 1..=turn_count {
                if turn % TURNS_PER_EVENT == 0 { timeline.wait_for_event().await } else { yield_to_run_queue().await }
            }
        }
    }
}

/// Unlike `yield_now`, it lets each task that is ready now run exactly once.
pub async fn yield_to_run_queue() {
    let mut has_yielded = false;
    poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
