//! The client's end of a dispatched request, whichever path it has taken.

use super::outcome::Outcome;
use super::read::ReadSubscription;
use super::request::RequestSubscription;
use crate::schedule::JobStats;
use crate::waspy::UpstreamResponse;

/// Dropping it before `wait_for_outcome` has returned is the one way to disconnect.
pub enum Subscription {
    Request(RequestSubscription),
    Read(ReadSubscription),
    Cached(Box<UpstreamResponse>),
}

impl Subscription {
    /// Returning the outcome acknowledges it, so the response must be written without another `await`.
    pub async fn wait_for_outcome(&self) -> (Outcome, JobStats) {
        match self {
            Self::Request(request) => request.wait_for_outcome().await,
            // Boxed, so that a waiting message does not carry the timer of a read.
            Self::Read(read) => Box::pin(read.wait_for_outcome()).await,
            Self::Cached(response) => (Outcome::Response((**response).clone()), JobStats::default()),
        }
    }

    /// How far the request has got.
    pub fn get_stats(&self) -> JobStats {
        match self {
            Self::Request(request) => request.get_stats(),
            Self::Read(read) => read.get_stats(),
            Self::Cached(_) => JobStats::default(),
        }
    }

    /// Whether the request is still sent after a disconnect.
    pub fn is_kept(&self) -> bool {
        matches!(self, Self::Request(request) if request.is_kept())
    }
}
