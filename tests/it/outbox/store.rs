//! What the store promises on any database. `store_suite!` runs all of it on one kind.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use uuid::Uuid;
use waspy_proxy::outbox::store::*;

use crate::support::{join_all, wait_until};

/// An empty database, to which several processes can connect.
pub trait Backend {
    async fn start() -> Self;
    async fn connect(&self) -> Rc<dyn Database>;
}

/// Declares a test for each case, as in `store_suite!(File)` or `store_suite!(Server, ignore = "needs …")`.
macro_rules! store_suite {
    ($backend:ty $(, $attribute:meta)?) => {
        $crate::outbox::store::store_suite!(@each $backend, [$($attribute)?],
            store_keeps_first_key
            requests_are_listed_in_order_per_upstream
            insert_is_idempotent
            duplicate_key_is_found_until_deleted_or_superseded
            one_process_holds_the_lease
            mark_in_flight_requires_lease_and_ready_request
            request_in_backoff_blocks_only_its_recipient
            recipient_order_holds_across_partitions_and_api_keys
            attempt_result_overrides_cancel
            commands_affect_only_filtered_rows
            search_spans_segments_and_forgets_purged_rows
            overdue_requests_expire_and_are_purged);
    };
    (@each $backend:ty, $attributes:tt, $($case:ident)*) => {
        $($crate::outbox::store::store_suite!(@one $backend, $attributes, $case);)*
    };
    (@one $backend:ty, [$($attribute:meta)?], $case:ident) => {
        #[tokio::test]
        $(#[$attribute])?
        async fn $case() {
            let backend = <$backend as $crate::outbox::store::Backend>::start().await;
            tokio::task::LocalSet::new().run_until($crate::outbox::store::$case(&backend)).await;
        }
    };
}
pub(crate) use store_suite;

mod sqlite {
    use super::*;

    struct File(tempfile::TempDir);

    impl Backend for File {
        async fn start() -> Self {
            Self(tempfile::tempdir().unwrap())
        }

        async fn connect(&self) -> Rc<dyn Database> {
            Rc::new(SqliteDatabase::open(&self.0.path().join("outbox.db")).await.unwrap())
        }
    }

    store_suite!(File);
}

const NOW: Millis = 1_000_000;
const EXPIRES: Millis = 2_000_000;

async fn open_store(backend: &impl Backend) -> Store {
    Store::new(backend.connect().await, "http://upstream".into(), fastrand::i64(..))
}

fn flow(id: i64) -> StoredFlow {
    StoredFlow {
        id,
        account: "default".into(),
        caller: "shop".into(),
        listed: true,
        template: format!("it's {id}"),
        error: None,
        send_window: String::new(),
    }
}

fn new_row(flow_id: i64, recipient: i64) -> NewRow {
    NewRow {
        id: Uuid::now_v7(),
        flow: flow(flow_id),
        partition: Partition::Default,
        recipient,
        created: NOW,
        expires: EXPIRES,
        progress: AttemptProgress::default(),
        claim: 0,
        duplicate_key: None,
        terms: Vec::new(),
        request: Bytes::from_static(b"\0sealed\xff"),
    }
}

async fn insert_row_for(store: &Store, flow_id: i64, recipient: i64) -> FencingToken {
    let new = new_row(flow_id, recipient);
    assert_eq!(store.insert_row(&new).await, Ok(Inserted::Stored));
    FencingToken { id: new.id, found: 0, attempts: 0, own: fastrand::i64(..) }
}

async fn list_ready_ids(store: &Store, flow_id: i64, now: Millis) -> Vec<Uuid> {
    store.list_ready(flow_id, now, 100).await.unwrap().into_iter().map(|ready| ready.id).collect()
}

async fn read_row(store: &Store, id: Uuid) -> Row {
    store.get_row(id).await.unwrap().unwrap()
}

async fn update_row(
    store: &Store,
    token: FencingToken,
    state: RequestState,
    progress: AttemptProgress,
    response: Bytes,
) -> Result<Option<RequestState>, StoreError> {
    store.update_row(token, RowUpdate { response, ..RowUpdate::new(state, progress, 0) }, NOW).await
}

fn build_key(until: Millis, abandoned: Option<Millis>) -> DuplicateKey {
    let (hashes, is_connected) = (["hash".into(), "v1".into()], abandoned.is_some());
    DuplicateKey { hashes, until, abandoned, is_connected, recipient: is_connected.into() }
}

async fn get_arrival_state(store: &Store, flow_id: i64, recipient: i64, now: Millis) -> ArrivalState {
    let (flow, hashes, partitions) = (&flow(flow_id), build_key(0, None).hashes, &[Partition::Default]);
    store
        .get_arrival_state(ArrivalQuery { flow, recipient, hashes, partitions, max_ready_count: 10, now })
        .await
        .unwrap()
}

async fn count_states(store: &Store) -> [u64; 6] {
    let flows = store.get_overview(NOW, 0, 100).await.unwrap().flows;
    RequestState::ALL.map(|state| flows.iter().map(|flow| flow.counts[state]).sum())
}

pub async fn store_keeps_first_key(backend: &impl Backend) {
    let (first, second) = tokio::join!(open_store(backend), open_store(backend));
    assert_eq!(first.get_key_hash().await, Ok(None));
    assert_eq!((first.adopt_key("a").await, second.adopt_key("b").await), (Ok(true), Ok(false)));
    assert_eq!(second.adopt_key("a").await, Ok(true));
}

pub async fn requests_are_listed_in_order_per_upstream(backend: &impl Backend) {
    let store = Rc::new(open_store(backend).await);
    let rows: Vec<_> = (0..50).map(|n| new_row(1 + n % 2, n)).collect();
    let inserts: Vec<_> = rows.iter().map(|new| store.insert_row(new)).collect();
    for insert_row in inserts {
        assert_eq!(insert_row.await, Ok(Inserted::Stored));
    }
    assert_eq!(list_ready_ids(&store, 1, NOW).await, rows.iter().step_by(2).map(|new| new.id).collect::<Vec<_>>());
    let stored = read_row(&store, rows[1].id).await;
    assert_eq!((stored.flow, stored.state, stored.expires), (flow(2), RequestState::Queued, EXPIRES));
    assert_eq!((stored.request, stored.response.len()), (rows[1].request.clone(), 0));
    assert_eq!(count_states(&store).await, [50, 0, 0, 0, 0, 0]);

    let other = Store::new(backend.connect().await, "http://another".into(), 1);
    assert!(other.get_row(rows[0].id).await.unwrap().is_none());
    assert!(other.get_overview(NOW, 0, 100).await.unwrap().flows.is_empty());
    let span = other.get_next_range(None).await.unwrap().unwrap();
    assert_eq!(other.cancel_rows(span, &RequestFilter::default().into(), NOW).await.unwrap().total(), 0);
    assert_eq!(other.expire_requests(EXPIRES).await, Ok(vec![]));
}

pub async fn insert_is_idempotent(backend: &impl Backend) {
    let store = open_store(backend).await;
    let new = NewRow { duplicate_key: Some(build_key(NOW + 2 * KEY_LIFETIME, None)), ..new_row(1, 1) };
    assert_eq!(
        (store.insert_row(&new).await, store.insert_row(&new).await),
        (Ok(Inserted::Stored), Ok(Inserted::Stored))
    );
    assert_eq!(count_states(&store).await, [1, 0, 0, 0, 0, 0]);

    let again = NewRow { id: Uuid::now_v7(), ..new.clone() };
    assert_eq!(store.insert_row(&again).await, Ok(Inserted::Duplicate(new.id)));
    // A day later it is still a duplicate while the first is queued, and no longer once that has ended.
    let next_day_row = NewRow { created: NOW + KEY_LIFETIME, ..again };
    assert_eq!(store.insert_row(&next_day_row).await, Ok(Inserted::Duplicate(new.id)));
    assert_eq!(store.cancel_request(new.id, NOW).await, Ok(true));
    assert_eq!(store.insert_row(&next_day_row).await, Ok(Inserted::Stored));
}

pub async fn duplicate_key_is_found_until_deleted_or_superseded(backend: &impl Backend) {
    let (store, other) = (open_store(backend).await, open_store(backend).await);
    let key = build_key(NOW + 10, Some(NOW));
    let new = NewRow { duplicate_key: Some(key.clone()), ..new_row(1, 1) };
    store.insert_row(&new).await.unwrap();
    let find_keys = async |store: &Store, now| get_arrival_state(store, 1, 1, now).await.keys;
    let abandoned = StoredKey {
        id: new.id,
        created: Some(NOW),
        abandoned: Some(NOW),
        is_connected_here: false,
        is_connected_elsewhere: false,
    };
    assert_eq!(find_keys(&store, NOW).await, [StoredKey { is_connected_here: true, ..abandoned }]);
    assert_eq!(find_keys(&other, NOW).await, [StoredKey { is_connected_elsewhere: true, ..abandoned }]);
    // It outlasts its time only while its request is queued.
    store.purge_outdated(NOW + 11, 0).await.unwrap();
    assert_eq!(find_keys(&other, EXPIRES).await.len(), 1);
    assert_eq!(store.cancel_request(new.id, NOW).await, Ok(true));
    assert_eq!(find_keys(&other, EXPIRES).await, []);

    store.put_key(new.id, &DuplicateKey { is_connected: false, ..key.clone() });
    wait_until("the disconnect is recorded", async || find_keys(&other, NOW).await == [abandoned]).await;
    for (caller, recipient, arrived, is_superseded) in
        [("crm", 1, NOW + 1, false), ("shop", 2, NOW + 1, false), ("shop", 1, NOW, false), ("shop", 1, NOW + 1, true)]
    {
        other.supersede_keys(caller, recipient, arrived).await.unwrap();
        assert_eq!(get_arrival_state(&other, 1, 1, NOW).await.has_abandoned, !is_superseded);
    }

    // The key of a request that is not stored.
    let id = Uuid::now_v7();
    store.put_key(id, &key);
    wait_until("the key is written", async || find_keys(&other, NOW).await.iter().any(|key| key.created.is_none()))
        .await;
    store.delete_key(id, key.hashes);
    wait_until("the key is deleted", async || find_keys(&other, NOW).await.is_empty()).await;
}

pub async fn one_process_holds_the_lease(backend: &impl Backend) {
    let mut stores = Vec::new();
    for _ in 0..3 {
        stores.push(Rc::new(open_store(backend).await));
    }
    let attempts =
        stores.iter().cloned().map(|store| tokio::task::spawn_local(async move { store.acquire_lease(LEASE).await }));
    let acquired: Vec<_> =
        join_all(attempts.collect::<Vec<_>>()).await.into_iter().map(|acquired| acquired.unwrap().unwrap()).collect();
    assert_eq!(acquired.iter().filter(|&&acquired| acquired).count(), 1);
    let first = acquired.iter().position(|&acquired| acquired).unwrap();
    let (holder, other) = (&stores[first], &stores[(first + 1) % 3]);
    assert!(other.get_overview(NOW, 0, 100).await.unwrap().is_leased_elsewhere);
    assert!(!holder.get_overview(NOW, 0, 100).await.unwrap().is_leased_elsewhere);

    assert_eq!(holder.acquire_lease(Duration::from_millis(50)).await, Ok(true));
    wait_until("the lease expires", async || other.acquire_lease(LEASE).await.unwrap()).await;
    holder.release_lease().await.unwrap();
    assert_eq!(holder.acquire_lease(LEASE).await, Ok(false));
    other.release_lease().await.unwrap();
    // This is how a lease looks after the clock has been set back.
    assert_eq!(holder.acquire_lease(LEASE * 1000).await, Ok(true));
    assert_eq!(other.acquire_lease(LEASE).await, Ok(true));
}

pub async fn mark_in_flight_requires_lease_and_ready_request(backend: &impl Backend) {
    let store = open_store(backend).await;
    let token = insert_row_for(&store, 1, 1).await;
    assert_eq!(store.mark_in_flight(token, NOW, NOW + 10).await, Ok(false));
    store.acquire_lease(LEASE).await.unwrap();
    assert_eq!(store.mark_in_flight(token, EXPIRES, EXPIRES + 10).await, Ok(false));
    store.add_pause(&RequestFilter { caller: "shop".into(), ..RequestFilter::default() }).await.unwrap();
    assert_eq!(store.mark_in_flight(token, NOW, NOW + 10).await, Ok(false));
    assert!(get_arrival_state(&store, 9, 0, NOW).await.is_paused);
    store.remove_pauses(&RequestFilter::default()).await.unwrap();

    assert_eq!(
        (store.mark_in_flight(token, NOW, NOW + 10).await, store.mark_in_flight(token, NOW + 1, NOW + 11).await),
        (Ok(true), Ok(true))
    );
    let marked = AttemptProgress {
        attempts: 2,
        not_before: Some(NOW + 11),
        first_lost_attempt: Some(NOW),
        has_lost_attempt: false,
    };
    assert_eq!(read_row(&store, token.id).await.progress, marked);
    // One token was read before the first `mark_in_flight`, and the other between the two.
    for stale in [FencingToken { own: 7, ..token }, FencingToken { found: token.own, attempts: 1, own: 7, ..token }] {
        assert_eq!(store.mark_in_flight(stale, NOW, NOW + 10).await, Ok(false));
        assert_eq!(
            update_row(&store, stale, RequestState::Queued, AttemptProgress::default(), Bytes::new()).await,
            Ok(None)
        );
    }
    assert_eq!(store.cancel_request(token.id, NOW).await, Ok(false));
}

pub async fn request_in_backoff_blocks_only_its_recipient(backend: &impl Backend) {
    let store = open_store(backend).await;
    let (first, second, other) =
        (insert_row_for(&store, 1, 1).await, insert_row_for(&store, 1, 1).await, insert_row_for(&store, 1, 2).await);
    let in_backoff = AttemptProgress { not_before: Some(NOW + 500), ..AttemptProgress::default() };
    assert_eq!(
        update_row(&store, first, RequestState::Queued, in_backoff, Bytes::new()).await,
        Ok(Some(RequestState::Queued))
    );
    assert_eq!(list_ready_ids(&store, 1, NOW).await, [other.id]);
    assert_eq!(list_ready_ids(&store, 1, NOW + 500).await, [first.id, other.id]);

    let states = [
        get_arrival_state(&store, 1, 1, NOW).await,
        get_arrival_state(&store, 1, 3, NOW).await,
        get_arrival_state(&store, 2, 1, NOW).await,
    ];
    assert_eq!(states.map(|state| (state.is_recipient_queued, state.ready_count)), [(true, 1), (false, 1), (false, 0)]);
    store.cap_backoffs(NOW + 100).await.unwrap();
    assert_eq!(list_ready_ids(&store, 1, NOW + 100).await, [first.id, other.id]);
    assert_eq!(store.list_probes(1, NOW + 100, 1).await.unwrap()[0].id, other.id);

    store.cancel_request(first.id, NOW).await.unwrap();
    assert_eq!(list_ready_ids(&store, 1, NOW).await, [second.id, other.id]);
    store.requeue_request(&read_row(&store, first.id).await, EXPIRES).await.unwrap();
    assert_eq!(list_ready_ids(&store, 1, NOW).await, [second.id, other.id]);
    store.cancel_request(second.id, NOW).await.unwrap();
    assert_eq!(list_ready_ids(&store, 1, NOW).await, [first.id, other.id]);
}

pub async fn recipient_order_holds_across_partitions_and_api_keys(backend: &impl Backend) {
    let store = open_store(backend).await;
    let partitions =
        [(Partition::ChatCampaign, 1), (Partition::ChatCampaign, 2), (Partition::Chat, 2), (Partition::Chat, 3)];
    let rows = partitions.map(|(partition, recipient)| NewRow { partition, ..new_row(1, recipient) });
    let under_new_key = NewRow { flow: StoredFlow { id: 7, ..flow(1) }, ..new_row(1, 3) };
    for new in rows.iter().chain([&under_new_key]) {
        store.insert_row(new).await.unwrap();
    }
    let first_of_each: Vec<_> = store.list_ready(1, NOW, 1).await.unwrap().iter().map(|ready| ready.id).collect();
    assert_eq!((first_of_each, list_ready_ids(&store, 7, NOW).await), (vec![rows[3].id, rows[0].id], vec![]));
    store.cancel_request(rows[3].id, NOW).await.unwrap();
    assert_eq!(list_ready_ids(&store, 7, NOW).await, [under_new_key.id]);

    let mut recipients = std::collections::BTreeSet::new();
    store.scan_recipients(|recipient| _ = recipients.insert(recipient)).await.unwrap();
    assert_eq!(recipients, [1, 2, 3].into());
}

pub async fn attempt_result_overrides_cancel(backend: &impl Backend) {
    let store = open_store(backend).await;
    store.acquire_lease(LEASE).await.unwrap();
    let tokens =
        [insert_row_for(&store, 1, 1).await, insert_row_for(&store, 1, 2).await, insert_row_for(&store, 1, 3).await];
    for token in tokens {
        assert_eq!(store.mark_in_flight(token, NOW, NOW + 10).await, Ok(true));
    }
    let span = store.get_next_range(None).await.unwrap().unwrap();
    assert_eq!(store.cancel_rows(span, &RequestFilter::default().into(), NOW).await.unwrap()[RequestState::Unknown], 3);

    let (not_delivered, may_be_delivered) =
        (AttemptProgress::default(), AttemptProgress { has_lost_attempt: true, ..AttemptProgress::default() });
    assert_eq!(
        update_row(&store, tokens[0], RequestState::Sent, not_delivered, "answer".into()).await,
        Ok(Some(RequestState::Sent))
    );
    assert_eq!(
        update_row(&store, tokens[1], RequestState::Queued, not_delivered, Bytes::new()).await,
        Ok(Some(RequestState::Cancelled))
    );
    assert_eq!(
        update_row(&store, tokens[2], RequestState::Queued, may_be_delivered, Bytes::new()).await,
        Ok(Some(RequestState::Unknown))
    );
    assert_eq!(read_row(&store, tokens[0].id).await.response, "answer");
    assert_eq!(count_states(&store).await, [0, 1, 0, 0, 1, 1]);
}

pub async fn commands_affect_only_filtered_rows(backend: &impl Backend) {
    let store = open_store(backend).await;
    let rows: Vec<_> = (0..1200).map(|n| new_row(1 + n % 2, n)).collect();
    for insert_row in rows.iter().map(|new| store.insert_row(new)).collect::<Vec<_>>() {
        insert_row.await.unwrap();
    }
    let filter = RequestFilter { template: flow(2).template, ..RequestFilter::default() };
    let (mut span, mut listed) = (None, Vec::new());
    while let Some(next) = store.get_next_range(span).await.unwrap() {
        store.cancel_rows(next, &filter.clone().into(), NOW).await.unwrap();
        listed.extend(store.list_rows(next, &filter.clone().into()).await.unwrap());
        span = Some(next);
    }
    assert!(listed.iter().map(|row| row.id).eq(rows.iter().skip(1).step_by(2).map(|new| new.id)));
    assert_eq!(count_states(&store).await, [600, 0, 0, 0, 600, 0]);

    assert_eq!(
        (store.requeue_request(&listed[0], EXPIRES + 1).await, store.requeue_request(&listed[0], 0).await),
        (Ok(true), Ok(false))
    );
    assert_eq!(list_ready_ids(&store, 2, EXPIRES).await, [listed[0].id]);
    let token = FencingToken { id: rows[0].id, found: 0, attempts: 0, own: 1 };
    update_row(&store, token, RequestState::Rejected, AttemptProgress::default(), "no".into()).await.unwrap();
    store.requeue_request(&read_row(&store, token.id).await, EXPIRES).await.unwrap();
    assert_eq!((read_row(&store, token.id).await.generation, read_row(&store, listed[0].id).await.generation), (1, 0));

    store.add_pause(&filter).await.unwrap();
    store.remove_pauses(&RequestFilter { template: flow(1).template, ..RequestFilter::default() }).await.unwrap();
    let flows = store.get_overview(NOW, 0, 100).await.unwrap().flows;
    assert!(flows.len() == 2 && flows.iter().all(|stored| stored.paused == (stored.flow.id == 2)));
    assert_eq!(store.get_overview(NOW, 0, 0).await.unwrap().pauses.len(), 1);
}

pub async fn overdue_requests_expire_and_are_purged(backend: &impl Backend) {
    let store = open_store(backend).await;
    store.acquire_lease(LEASE).await.unwrap();
    let (_, marked) = (insert_row_for(&store, 1, 1).await, insert_row_for(&store, 2, 1).await);
    store.mark_in_flight(marked, NOW, EXPIRES + 10).await.unwrap();
    assert!(!store.get_overview(EXPIRES - 1, 0, 100).await.unwrap().has_expired);
    assert!(store.get_overview(EXPIRES, 0, 100).await.unwrap().has_expired);
    assert!(list_ready_ids(&store, 1, EXPIRES).await.is_empty());
    assert_eq!(store.expire_requests(EXPIRES).await, Ok(vec![(1, RequestState::Expired)]));
    assert_eq!(store.expire_requests(EXPIRES + 10).await, Ok(vec![(2, RequestState::Unknown)]));

    assert!(!store.get_overview(EXPIRES, EXPIRES, 100).await.unwrap().has_outdated);
    store.purge_outdated(EXPIRES, EXPIRES).await.unwrap();
    assert_eq!(count_states(&store).await, [0, 0, 0, 1, 0, 1]);
    assert!(store.get_overview(EXPIRES, EXPIRES + 1, 100).await.unwrap().has_outdated);
    store.purge_outdated(EXPIRES, EXPIRES + 1).await.unwrap();
    assert!(store.get_overview(EXPIRES, 0, 100).await.unwrap().flows.is_empty());
}

pub async fn search_spans_segments_and_forgets_purged_rows(backend: &impl Backend) {
    let store = open_store(backend).await;
    // Both databases number the rows from 1, and a segment ends at 4,095.
    let rows: Vec<_> = (1..=4200)
        .map(|n| NewRow { terms: vec![n % 1365 + 1, -n, 5000], expires: EXPIRES + n, ..new_row(1, 0) })
        .collect();
    futures_util::future::try_join_all(rows.iter().map(|new| store.insert_row(new))).await.unwrap();
    let find = async |hash, before, limit| store.find_sequences(hash, ["other", "shop"], before, limit).await.unwrap();
    assert_eq!(find(2, i64::MAX, 10).await, [4096, 2731, 1366, 1]);
    assert!(store.find_sequences(2, ["other"; 2], i64::MAX, 10).await.unwrap().is_empty());
    assert_eq!(find(-4095, i64::MAX, 10).await, [4095]);
    assert_eq!(find(5000, 4098, 4).await, [4097, 4096, 4095, 4094]);

    assert_eq!(store.expire_requests(EXPIRES + 1).await.unwrap().len(), 1);
    store.purge_outdated(EXPIRES + 2, EXPIRES + 2).await.unwrap();
    assert_eq!(find(2, i64::MAX, 10).await, [4096, 2731, 1366]);
}
