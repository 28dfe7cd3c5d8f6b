//! The client's side of a request: reads it, hands it to `dispatch`, and renders the outcome. All of this is cancelled
//! when the client disconnects.

mod context;
mod error;
mod headers;
mod lookup;
mod message_route;
mod pending_response;
mod render;
mod request_reader;
mod search;

use std::cell::RefCell;
use std::rc::Rc;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use hyper::body::Incoming;

pub use self::context::ConnectionState;
use self::context::RequestContext;
use self::pending_response::PendingResponse;
use crate::classify::{SharedRegistry, classify_request};
use crate::dispatch::{Dispatcher, IncomingRequest};
use crate::outbox::Outbox;
use crate::telemetry::Stats;
use crate::upstream::BufferBudget;

/// The components that all requests share.
pub struct Proxy {
    pub registry: Rc<SharedRegistry>,
    pub dispatcher: Rc<Dispatcher>,
    pub outbox: Rc<Outbox>,
    pub budget: BufferBudget,
    pub stats: Rc<Stats>,
    pub request_ids: RefCell<fastrand::Rng>,
}

impl Proxy {
    /// Serves one request. It cannot fail: an error is a response too, so that it reaches the client as JSON.
    pub fn handle_request(
        self: Rc<Self>,
        mut request: Request<Incoming>,
        connection: Rc<ConnectionState>,
    ) -> impl Future<Output = Response<Full<Bytes>>> {
        headers::detach_values(request.headers_mut());
        let id = format!("wp_{:016x}", self.request_ids.borrow_mut().u64(..));
        // Created first, so that whatever happens next is logged, a disconnect included.
        let mut context = RequestContext::new(id, &request, self.registry.get(), self.stats.clone(), connection);
        // Boxed, so that a waiting request does not carry the state of its upload.
        let request = Box::new(request);
        async move {
            let pending_response = match Box::pin(self.read_and_dispatch(request, &mut context)).await {
                Some(pending_response) => pending_response,
                None => context.wait_for_response().await,
            };
            render::build_response(&mut context, pending_response)
        }
    }

    /// Returns the response, or `None` if the request has been dispatched.
    async fn read_and_dispatch(
        &self,
        request: Box<Request<Incoming>>,
        context: &mut RequestContext,
    ) -> Option<PendingResponse> {
        // The whole body is read before it is queued, since retries need it and a truncated one must never be sent.
        let (mut request, preferences) = match request_reader::read_request(*request, context, &self.budget).await {
            Ok(read) => read,
            Err(error) => return Some(PendingResponse::from_error(error)),
        };
        if lookup::is_proxy_path(request.target.path()) {
            return Some(Box::pin(lookup::serve_lookup(&self.outbox, context, &request)).await);
        }
        if let Some(id) = message_route::parse_receipt_id(&request)
            && let Some(response) =
                Box::pin(message_route::resolve_receipt(&self.outbox, context, &mut request, id)).await
        {
            return Some(response);
        }
        let classification =
            Rc::new(classify_request(&request, preferences, context.identity.clone(), &context.registry));
        let subscription = self.dispatcher.dispatch(IncomingRequest {
            id: context.id.clone(),
            request: request.into(),
            classification: classification.clone(),
            arrived: context.arrived,
            may_have_waited: context.may_have_waited,
        });
        context.subscribe(subscription, classification);
        None
    }
}
