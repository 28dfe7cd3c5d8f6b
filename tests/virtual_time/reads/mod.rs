//! Reads: their priority, coalescing and the cache. Every response is checked against its request's API key and target.

mod cache;
mod coalescing;
mod workloads;

use std::rc::Rc;
use std::time::Duration;

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use serde_json::Value;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{sleep, timeout};
use waspy_proxy::classify::{RequestPreferences, classify_request, get_retry_safety};
use waspy_proxy::config::Priority;
use waspy_proxy::dispatch::{IncomingRequest, Outcome};
use waspy_proxy::upstream::UpstreamRequest;
use waspy_proxy::waspy::Route;

use crate::SECOND;
use crate::process::Components;
use crate::simulation::Simulation;

const CLIENT_TIMEOUT: Duration = SECOND.saturating_mul(15);

/// A request without a body.
#[derive(Clone)]
struct TestRequest {
    method: Method,
    target: String,
    api_key: &'static str,
    headers: HeaderMap,
    preferences: RequestPreferences,
    timeout: Duration,
    replica_index: usize,
}

#[derive(Clone, Debug)]
struct ReadRecord {
    started: Duration,
    ended: Duration,
    /// `None` after an error of the proxy's, or a client timeout.
    status: Option<u16>,
    headers: HeaderMap,
    /// When Waspy read the data of a 200.
    read_at: Option<Duration>,
}

impl ReadRecord {
    fn get_duration(&self) -> Duration {
        self.ended - self.started
    }

    fn is_stale(&self) -> bool {
        self.read_at.is_some_and(|read_at| read_at < self.started)
    }
}

impl TestRequest {
    /// `path` is below `/api/v2`.
    fn get(path: &str) -> Self {
        Self {
            method: Method::GET,
            target: format!("/api/v2{path}"),
            api_key: "crm",
            headers: HeaderMap::new(),
            preferences: RequestPreferences::default(),
            timeout: CLIENT_TIMEOUT,
            replica_index: 0,
        }
    }

    fn with_header(mut self, name: &'static str, value: &str) -> Self {
        self.headers.append(HeaderName::from_static(name), HeaderValue::from_str(value).unwrap());
        self
    }

    fn with_priority(mut self, priority: Priority) -> Self {
        self.preferences.priority = Some(priority);
        self
    }

    fn with_wait(mut self, wait: Duration) -> Self {
        self.preferences.wait = Some(wait);
        self.with_header("prefer", &format!("wait={}", wait.as_secs()))
    }

    fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    fn spawn(self, simulation: &Rc<Simulation>) -> JoinHandle<ReadRecord> {
        let simulation = simulation.clone();
        spawn_local(async move { self.send(&simulation).await })
    }

    async fn send(self, simulation: &Simulation) -> ReadRecord {
        let process = simulation.wait_for_process(self.replica_index).await;
        let (started, request) = (simulation.timeline.now(), self.clone());
        let outcome = process.run_task(async move |components| request.dispatch(&components).await).await.unwrap();
        let mut record = ReadRecord {
            started,
            ended: simulation.timeline.now(),
            status: None,
            headers: HeaderMap::new(),
            read_at: None,
        };
        if let Some(Outcome::Response(response)) = outcome {
            if response.status == 200 {
                let body: Value = serde_json::from_slice(&response.body).unwrap();
                assert_eq!((&body["apiKey"], &body["target"]), (&self.api_key.into(), &self.target.into()));
                record.read_at = body["readAtMs"].as_u64().map(Duration::from_millis);
            }
            (record.status, record.headers) = (Some(response.status.as_u16()), response.headers);
        }
        record
    }

    /// `None` after a client timeout.
    async fn dispatch(self, components: &Components) -> Option<Outcome> {
        let (registry, Self { method, mut headers, .. }) = (components.registry.get(), self.clone());
        headers.insert(AUTHORIZATION, format!("Bearer {}", self.api_key).parse().unwrap());
        let target: http::uri::PathAndQuery = self.target.parse().unwrap();
        let (route, retry_safety) =
            (Route::from_path(target.path()), get_retry_safety(&method, &target, &headers, &registry.config));
        let request = Rc::new(UpstreamRequest { method, target, headers, body: "".into(), route, retry_safety });
        let identity = registry.identify(&request.headers);
        let arrived = identity.account.now();
        let classification = classify_request(&request, self.preferences, identity, &registry).into();
        let incoming = IncomingRequest { id: "read".into(), request, classification, arrived, may_have_waited: false };
        let subscription = components.dispatcher.dispatch(incoming);
        timeout(self.timeout, subscription.wait_for_outcome()).await.ok().map(|(outcome, _)| outcome)
    }
}

async fn join_all<T>(clients: impl IntoIterator<Item = JoinHandle<T>>) -> Vec<T> {
    let mut results = Vec::new();
    for client in clients.into_iter().collect::<Vec<_>>() {
        results.push(client.await.unwrap());
    }
    results
}

/// Takes every token with live reads, so that later requests stay queued for most of a window.
async fn exhaust_quota(simulation: &Rc<Simulation>) {
    for index in 0..simulation.config.quota.limit {
        let read = TestRequest::get(&format!("/contacts/{index}")).with_priority(Priority::Live);
        assert_eq!(read.send(simulation).await.status, Some(200));
    }
    sleep(SECOND).await;
}

fn count_attempts(simulation: &Simulation) -> usize {
    simulation.waspy.count_attempts(|_| true)
}
