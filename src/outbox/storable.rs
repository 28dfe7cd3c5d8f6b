//! A request that may be stored, with the keyed hashes that identify it in the store.

use std::cell::OnceCell;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use serde_json::Value;
use uuid::Uuid;

use super::clock::millis;
use super::context::OutboxContext;
use super::hashes::{hash_flow, hash_recipient, hash_request};
use super::open::EncryptedStore;
use super::search::hash_terms;
use super::store::{DuplicateKey, KEY_LIFETIME, Millis, Partition, StoredFlow};
use crate::classify::{Classification, DuplicateRule};
use crate::upstream::UpstreamRequest;
use crate::waspy::{CallKind, build_message_reports};

pub struct StorableRequest {
    pub(super) context: Rc<OutboxContext>,
    pub(super) request: Rc<UpstreamRequest>,
    pub(super) classification: Rc<Classification>,
    pub(super) flow: StoredFlow,
    pub(super) recipient: i64,
    pub(super) created: Millis,
    id: OnceCell<Uuid>,
    hashes: OnceCell<[Bytes; 2]>,
}

impl StorableRequest {
    /// The store must be open.
    pub(super) fn new(
        context: Rc<OutboxContext>,
        request: Rc<UpstreamRequest>,
        classification: Rc<Classification>,
        created: Millis,
    ) -> Self {
        let EncryptedStore { store, cipher } = context.store.get_opened();
        let Classification { identity, templates, recipient, .. } = &*classification;
        let flow = StoredFlow {
            id: hash_flow(cipher, store.upstream(), &request, &classification),
            account: identity.account.name().into(),
            caller: identity.caller.name.to_string(),
            listed: identity.caller.listed,
            template: templates.clone(),
            error: None,
            send_window: String::new(),
        };
        let recipient = hash_recipient(cipher, *recipient);
        Self {
            context,
            request,
            classification,
            flow,
            recipient,
            created,
            id: OnceCell::new(),
            hashes: OnceCell::new(),
        }
    }

    /// The id that it is stored under, if it is.
    pub fn get_id(&self) -> Uuid {
        *self.id.get_or_init(Uuid::now_v7)
    }

    /// `expires`, for a request that has a receipt.
    pub fn get_lifetime(&self) -> Duration {
        self.classification.overrides.expires.unwrap_or(self.context.get_registry().config.outbox.expires)
    }

    pub(super) fn get_partition(&self, is_campaign: bool) -> Partition {
        match (self.classification.flow.kind == CallKind::Chat, is_campaign) {
            (false, false) => Partition::Default,
            (false, true) => Partition::Campaign,
            (true, false) => Partition::Chat,
            (true, true) => Partition::ChatCampaign,
        }
    }

    /// See `DuplicateKey::hashes`.
    pub(super) fn get_hashes(&self) -> [Bytes; 2] {
        let compute = || {
            let EncryptedStore { store, cipher } = self.context.store.get_opened();
            hash_request(cipher, store.upstream(), &self.request, &self.classification)
                .map(|hash| Bytes::copy_from_slice(&hash))
        };
        self.hashes.get_or_init(compute).clone()
    }

    /// See `NewRow::terms`.
    pub(super) fn hash_terms(&self) -> Vec<i64> {
        let reports = build_message_reports(self.request.route, &self.request.body, &Value::Null);
        hash_terms(&self.context.store.get_opened().cipher, &reports)
    }

    /// Its key while its client is connected, or after it was abandoned at `abandoned`.
    pub(super) fn build_duplicate_key(&self, abandoned: Option<Millis>) -> DuplicateKey {
        let config = &self.context.get_registry().config;
        let is_keyless = self.classification.duplicate_rule == DuplicateRule::Keyless;
        let lifetime = millis(self.get_lifetime());
        let until = if is_keyless { millis(config.outbox.expires).max(lifetime) } else { lifetime.max(KEY_LIFETIME) };
        DuplicateKey {
            hashes: self.get_hashes(),
            // Once the request itself has been purged, its key would only take space.
            until: self.created + until.min(lifetime + millis(config.outbox.keep)),
            abandoned: is_keyless.then(|| abandoned.unwrap_or_else(|| self.context.clock.now())),
            is_connected: is_keyless && abandoned.is_none(),
            recipient: if is_keyless && self.classification.flow.kind.is_message() { self.recipient } else { 0 },
        }
    }

    /// Records for the other replicas that its client is waiting, so that a retry there waits to see whether it is
    /// stored.
    pub fn announce(&self, max_wait: Duration) {
        let (now, key) = (self.context.clock.now(), self.build_duplicate_key(None));
        let key = DuplicateKey {
            until: now + millis(max_wait),
            abandoned: Some(now),
            is_connected: true,
            recipient: 0,
            ..key
        };
        self.context.get_store().put_key(self.get_id(), &key);
    }

    /// Records that the stored request `id`, which is this one or its original, has been abandoned.
    pub fn mark_abandoned(&self, id: Uuid, at: tokio::time::Instant) {
        self.context.get_store().put_key(id, &self.build_duplicate_key(Some(self.context.clock.to_wall_time(at))));
    }

    /// Records that the next identical request is no duplicate of the request `id`.
    pub fn delete_key(&self, id: Uuid) {
        self.context.get_store().delete_key(id, self.get_hashes());
    }

    /// Ends the abandonment of the stored messages to its recipient that were abandoned before `arrived`.
    pub async fn supersede_abandoned(&self, arrived: tokio::time::Instant) {
        let arrived = self.context.clock.to_wall_time(arrived);
        _ = self.context.get_store().supersede_keys(&self.flow.caller, self.recipient, arrived + 1).await;
    }
}
