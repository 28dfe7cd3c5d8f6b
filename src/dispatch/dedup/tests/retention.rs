//! How long the index keeps a request, and what it takes over from the store.

use super::*;

const STORED_ID: Uuid = Uuid::from_u128(1);

/// Returns an index with one request, which was stored and abandoned after two seconds.
fn create_index_with_stored_original() -> DedupIndex {
    let mut index = create_index();
    let ticket = index.register(at(0), create_request(0, 1, at(0)));
    index.on_client_event(at(2000), &ticket, ClientEvent::Disconnected);
    index.on_stored(at(2000), &ticket, STORED_ID);
    index
}

/// Whether a request that arrives at `millis`, and whose lookup finds `stored`, is a duplicate of `STORED_ID`.
fn is_duplicate(index: &mut DedupIndex, millis: u64, stored: &[StoredOriginal]) -> bool {
    let mut ticket = index.register(at(millis), create_request(0, 2, at(millis)));
    index.restore(at(millis), &mut ticket, stored, at(millis));
    matches!(index.decide(at(millis), &mut ticket).0, Decision::Stored(STORED_ID))
}

#[test]
fn missing_key_ends_abandonment_once_its_write_is_500_ms_old() {
    let is_found = [2500, 2501].map(|millis| is_duplicate(&mut create_index_with_stored_original(), millis, &[]));
    assert_eq!(is_found, [true, false]);
}

#[test]
fn missing_key_is_inconclusive_if_lookup_has_reached_its_limit() {
    let create_other = |id: u128| StoredOriginal { id: Uuid::from_u128(100 + id), arrived: at(0), abandoned_at: None };
    let is_found = [63, 64].map(|count| {
        let others: Vec<_> = (0..count).map(create_other).collect();
        is_duplicate(&mut create_index_with_stored_original(), 5000, &others)
    });
    assert_eq!(is_found, [false, true]);
}

#[test]
fn key_in_store_keeps_original_beyond_retry_remember() {
    let stored = StoredOriginal { id: STORED_ID, arrived: at(0), abandoned_at: Some(at(2000)) };
    assert!(is_duplicate(&mut create_index_with_stored_original(), HOUR, &[stored]));
}

#[test]
fn sweep_keeps_abandoned_request_until_it_expires() {
    for (millis, expected_key) in [(HOUR / 2 - 1, 1), (HOUR / 2, 2)] {
        let mut index = create_index();
        send(&mut index, create_request(0, 1, at(0)), CONNECTION_CLOSED);
        index.sweep(at(millis));
        let mut ticket = index.register(at(millis), create_request(0, 2, at(millis)));
        assert_eq!(get_sent_key(&index.decide(at(millis), &mut ticket).0), Some(expected_key), "at {millis} ms");
    }
}

#[test]
fn acknowledged_message_keeps_only_its_entry_by_fingerprint() {
    let mut index = create_index();
    send(&mut index, create_request(0, 1, at(0)), create_success());
    let first_count = index.get_entry_count();
    (1..=10).for_each(|body| _ = send(&mut index, create_request(body, 1, at(0)), create_success()));
    assert_eq!(index.get_entry_count() - first_count, 10);
}

#[test]
fn message_whose_response_was_too_long_to_keep_is_repeated_under_its_key() {
    let mut index = create_index();
    let create_once_request = |key| DedupRequest { rule: DuplicateRule::Once, ..create_request(0, key, at(0)) };
    let response = UpstreamResponse { body: vec![b'x'; (1 << 20) + 1].into(), ..create_response(StatusCode::ACCEPTED) };
    send(&mut index, create_once_request(1), Ok(response));
    assert_eq!(get_sent_key(&send(&mut index, create_once_request(2), create_success())), Some(1));
}

#[test]
fn acknowledged_original_is_not_restored_from_key_whose_deletion_is_uncommitted() {
    let mut index = create_index_with_stored_original();
    let stored = [StoredOriginal { id: STORED_ID, arrived: at(0), abandoned_at: Some(at(2000)) }];
    let mut retry = index.register(at(3000), create_request(0, 2, at(3000)));
    assert_matches!(index.decide(at(3000), &mut retry).0, Decision::Stored(STORED_ID));
    index.on_client_event(at(3000), &retry, ClientEvent::Accepted);
    assert!(!is_duplicate(&mut index, 3010, &stored));
}
