//! Admits requests to the outbox and commits them, and looks up the stored state that is relevant to a new request.

use std::cell::RefCell;
use std::collections::hash_map::Entry;
use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use super::cipher::Part;
use super::clock::millis;
use super::context::OutboxContext;
use super::expiry::get_expiry_window;
use super::format::{self, RequestMetadata};
use super::health::WRITE_RETRY_DELAY;
use super::recipient_filter::RecipientFilter;
use super::sender::{ClaimedRequest, get_retry_time};
use super::storable::StorableRequest;
use super::store::{
    ArrivalQuery, ArrivalState, AttemptProgress, FencingToken, Inserted, NewRow, Partition, RequestState, StoreError,
    StoredFlow,
};
use crate::classify::DuplicateRule;
use crate::schedule::{EnqueuedJob, SuspendedJob};

/// Why a request is not stored.
#[derive(Clone, Copy, Debug)]
pub enum AdmissionError {
    /// The store is missing, failing or full, Waspy rejects the API key or the flow, or its window never opens.
    Unavailable,
    /// The backlog would take this much longer than `expires` allows.
    WouldExpire(Duration),
}

/// What `dispatch` knows of a request at the moment when it is stored.
pub struct StoreOptions {
    pub job: EnqueuedJob,
    pub suspended: SuspendedJob,
    /// For how much open time after its arrival an attempt may still start.
    pub lifetime: Duration,
    /// Its client is connected, and can get an error instead.
    pub has_client: bool,
    /// Whether a `DuplicateKey` is written, and if it is abandoned, since when.
    pub has_duplicate_key: bool,
    pub abandoned_at: Option<Instant>,
}

/// A request that has been admitted. Its insert must be started at once, with `Writer::commit`.
pub struct AdmittedRequest {
    row: NewRow,
    /// Lets its owner record the result of an attempt that is in flight.
    pub claimed: ClaimedRequest,
}

pub enum Committed {
    Stored,
    /// Another process has stored the same request under this id.
    Duplicate(Uuid),
    /// Provably nothing was stored.
    Failed,
}

/// Which stored requests of its flow a request would be queued behind.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BacklogCheck {
    None,
    /// Any that is ready, except a burst of texts.
    AnyReady,
    /// More than `quota.reserve` campaign messages that are ready.
    Campaign,
}

/// The result of the store lookup for a request that has just arrived.
#[derive(Default)]
pub struct Lookup {
    pub state: ArrivalState,
    /// Whether the store was queried. If not, a missing key is inconclusive.
    pub is_from_store: bool,
    pub has_backlog: bool,
    /// Its flow's circuit breaker is open, so a connected client must see Waspy's rejection.
    pub is_flow_rejecting: bool,
}

impl Lookup {
    /// Whether an earlier message to the request's recipient is stored, and can be expected to go.
    pub fn is_behind_stored(&self) -> bool {
        self.state.is_recipient_queued && !self.is_flow_rejecting
    }
}

pub struct Writer {
    context: Rc<OutboxContext>,
    /// `None` for a store that replicas share.
    pub(super) filter: Option<RecipientFilter>,
    /// The inserts in progress, by flow and then by partition or recipient.
    inserts: RefCell<HashMap<(i64, InsertKey), u64>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum InsertKey {
    Partition(i64),
    Recipient(i64),
}

impl Writer {
    pub fn new(context: Rc<OutboxContext>, is_shared: bool) -> Self {
        Self { context, filter: (!is_shared).then(RecipientFilter::default), inserts: RefCell::default() }
    }

    /// Queries the store, unless what this process knows shows that it has nothing for the request.
    pub async fn look_up(&self, storable: &StorableRequest, check: BacklogCheck) -> Lookup {
        let StorableRequest { flow, recipient, .. } = storable;
        let reserve = self.context.get_registry().config.quota.reserve;
        let (partitions, threshold): (&[_], _) = match (check, storable.get_partition(false)) {
            (BacklogCheck::None, _) => (&[], u32::MAX),
            (BacklogCheck::AnyReady, Partition::Chat) => (&[Partition::Chat], 0),
            (BacklogCheck::AnyReady, _) => (&[Partition::Default, Partition::Campaign], 0),
            (BacklogCheck::Campaign, Partition::Chat) => (&[Partition::ChatCampaign], reserve),
            (BacklogCheck::Campaign, _) => (&[Partition::Campaign], reserve),
        };
        let (is_paused, may_have_backlog, is_flow_rejecting, is_fresh) = {
            let backlog = self.context.backlog.borrow();
            let may_have_backlog = backlog.get_queued_count(flow.id) > u64::from(threshold);
            (backlog.is_paused(flow), may_have_backlog, backlog.is_rejecting(flow.id), backlog.is_fresh())
        };
        let is_filtered_out = storable.classification.flow.kind.is_message()
            && self.filter.as_ref().is_some_and(|filter| !filter.may_contain(*recipient));
        // An insert may commit at any moment during the query, so those in progress are counted before and after it.
        let count_inserts = || {
            let get_count = |key| self.inserts.borrow().get(&(flow.id, key)).copied().unwrap_or(0);
            // A reply does not wait for the commit of a reply to another recipient.
            let counted = partitions.iter().filter(|&&partition| partition != Partition::Chat);
            let in_partitions = counted.map(|&partition| get_count(InsertKey::Partition(partition as i64)));
            (in_partitions.sum::<u64>(), *recipient != 0 && get_count(InsertKey::Recipient(*recipient)) > 0)
        };
        let before = count_inserts();
        let mut state = None;
        if self.context.store.is_readable() && (is_paused || may_have_backlog || !is_fresh || !is_filtered_out) {
            let query = ArrivalQuery {
                flow,
                recipient: *recipient,
                hashes: storable.get_hashes(),
                partitions: if may_have_backlog { partitions } else { &[] },
                max_ready_count: threshold.saturating_add(1),
                now: self.context.clock.now(),
            };
            state = Box::pin(self.context.store.run_lookup(self.context.get_store().get_arrival_state(query))).await;
        }
        let (after, is_from_store) = (count_inserts(), state.is_some());
        // If the store cannot be read, any of the flow's queued requests may be to this recipient.
        let is_recipient_queued = !self.context.store.is_readable()
            && !is_filtered_out
            && self.context.backlog.borrow().get_queued_count(flow.id) > 0;
        let mut state = state.unwrap_or(ArrivalState { is_paused, is_recipient_queued, ..ArrivalState::default() });
        state.is_recipient_queued = (state.is_recipient_queued || before.1 || after.1) && !self.context.store.is_down();
        let has_backlog = state.ready_count + before.0.max(after.0) > u64::from(threshold);
        Lookup { state, is_from_store, has_backlog, is_flow_rejecting }
    }

    /// Decides whether a request is stored, and if so reserves its space.
    pub fn admit(&self, storable: &StorableRequest, options: StoreOptions) -> Result<AdmittedRequest, AdmissionError> {
        let StoreOptions { job, suspended: SuspendedJob { stats, is_in_flight }, lifetime, has_client, .. } = options;
        let (context, classification) = (&self.context, &storable.classification);
        if context.store.is_failing() {
            return Err(AdmissionError::Unavailable);
        }
        let (id, now, account) = (storable.get_id(), context.clock.now(), &classification.identity.account);
        let metadata = RequestMetadata {
            priority: classification.preferences.priority,
            in_burst: job.in_burst,
            key: stats.key,
            is_once: classification.duplicate_rule == DuplicateRule::Once,
            is_disconnected: !has_client,
            api_key_id: None,
            first_api_key_id: None,
        };
        let first_lost_attempt =
            stats.lost_attempts.map(|lost| context.clock.to_wall_time(account.to_instant(lost.first_start)));
        let progress = AttemptProgress {
            attempts: stats.attempts,
            not_before: is_in_flight
                .then(|| now + millis(context.get_attempt_timeout()))
                .or_else(|| get_retry_time(context, account, &stats)),
            first_lost_attempt: stats.may_be_delivered.then(|| first_lost_attempt.unwrap_or(storable.created)),
            has_lost_attempt: stats.lost_attempts.is_some() || (stats.may_be_delivered && !is_in_flight),
        };
        let abandoned = options.abandoned_at.map(|time| context.clock.to_wall_time(time));
        let sealed = context.store.get_opened().cipher.seal(
            id,
            Part::Request,
            format::encode_request(&storable.request, metadata),
        );
        let (registry, mut backlog) = (context.get_registry(), context.backlog.borrow_mut());
        let configured_window = registry.get_send_window(&storable.flow.template);
        let queued = backlog.get_flow(storable.flow.id).filter(|stored| stored.counts[RequestState::Queued] > 0);
        let window =
            queued.map_or_else(|| configured_window.clone(), |stored| get_expiry_window(&stored.flow, &registry));
        let row = NewRow {
            id,
            flow: StoredFlow { send_window: window.encode(), ..storable.flow.clone() },
            recipient: storable.recipient,
            partition: storable.get_partition(job.is_campaign),
            created: storable.created,
            expires: window.add_open_time(storable.created, millis(lifetime)),
            progress,
            claim: fastrand::i64(..),
            duplicate_key: options.has_duplicate_key.then(|| storable.build_duplicate_key(abandoned)),
            terms: storable.hash_terms(),
            request: sealed.map_err(|_| AdmissionError::Unavailable)?,
        };
        let is_deferred = backlog.is_paused(&row.flow) || !configured_window.is_open(now);
        if (has_client && backlog.is_rejecting(row.flow.id) && !is_deferred)
            || configured_window.find_opening(now).is_none()
        {
            return Err(AdmissionError::Unavailable);
        }
        // One that Waspy may have acted on cannot be reported as not sent.
        if has_client
            && !stats.may_be_delivered
            && let Some(lateness) = backlog.get_lateness(&row, now, &registry)
        {
            return Err(AdmissionError::WouldExpire(lateness));
        }
        if !backlog.reserve(&row, &registry.config) {
            return Err(AdmissionError::Unavailable);
        }
        let token = FencingToken { id, found: row.claim, attempts: progress.attempts, own: row.claim };
        let (flow, request, api_key) = (row.flow.clone(), storable.request.clone(), classification.identity.key);
        let claimed = ClaimedRequest {
            token,
            flow,
            request,
            account: account.clone(),
            api_key,
            metadata,
            generation: 0,
            progress,
        };
        Ok(AdmittedRequest { row, claimed })
    }

    /// Inserts the row. `on_submitted` is called once it has its position in the order of writes.
    pub async fn commit(
        &self,
        AdmittedRequest { row, .. }: &AdmittedRequest,
        on_submitted: impl FnOnce(),
    ) -> Committed {
        let keys = [InsertKey::Partition(row.partition as i64), InsertKey::Recipient(row.recipient)]
            .map(|key| (row.flow.id, key));
        keys.into_iter().for_each(|key| *self.inserts.borrow_mut().entry(key).or_default() += 1);
        self.filter.iter().for_each(|filter| filter.on_insert_started(row.recipient));

        let (store, mut is_uncertain) = (self.context.get_store(), false);
        let mut insert = store.insert_row(row);
        on_submitted();
        // After a commit whose result is unknown, only a success resolves it.
        let committed = loop {
            match self.context.store.monitor_write(insert).await {
                Ok(Inserted::Stored) => break Committed::Stored,
                Ok(Inserted::Duplicate(id)) => break Committed::Duplicate(id),
                Ok(Inserted::Conflict) => {}
                Err(error) if is_uncertain || matches!(error, StoreError::Uncertain(_)) => {
                    is_uncertain = true;
                    sleep(WRITE_RETRY_DELAY).await;
                }
                Err(_) => break Committed::Failed,
            }
            insert = store.insert_row(row);
        };

        self.filter.iter().for_each(|filter| filter.on_insert_ended(row.recipient));
        self.context.backlog.borrow_mut().on_insert_ended(row.flow.id);
        for key in keys {
            if let Entry::Occupied(mut count) = self.inserts.borrow_mut().entry(key) {
                *count.get_mut() -= 1;
                if *count.get() == 0 {
                    count.remove();
                }
            }
        }
        committed
    }
}
