//! The keyed hashes that the outbox stores or sends upstream. Their inputs, labels included, are part of the stored
//! format.

use uuid::Uuid;

use super::cipher::StoreCipher;
use super::search::SearchTerm;
use crate::classify::Classification;
use crate::schedule::GeneratedKey;
use crate::upstream::UpstreamRequest;
use crate::waspy::IDEMPOTENCY_KEY;

/// The stored id of the request's flow. `upstream` is `Store::upstream`.
pub fn hash_flow(
    cipher: &StoreCipher,
    upstream: &str,
    request: &UpstreamRequest,
    classification: &Classification,
) -> i64 {
    let Classification { flow, templates, .. } = classification;
    let priority = [flow.kind as u8, flow.priority_override.map_or(0, |priority| 1 + priority as u8)];
    let [upstream, method, route, templates] =
        [upstream, request.method.as_str(), request.route.pattern(), templates].map(str::as_bytes);
    cipher.hash_to_id(&[b"flow", upstream, &flow.key.0, method, route, templates, &priority])
}

/// The stored form of `Classification::recipient`, or zero for `None`.
pub fn hash_recipient(cipher: &StoreCipher, recipient: Option<u64>) -> i64 {
    recipient.map_or(0, |recipient| cipher.hash_to_id(&[b"recipient", &recipient.to_le_bytes()]))
}

/// The values of `DuplicateKey::hashes`.
pub fn hash_request(
    cipher: &StoreCipher,
    upstream: &str,
    request: &UpstreamRequest,
    classification: &Classification,
) -> [[u8; 16]; 2] {
    let Classification { identity, content_fingerprint, .. } = classification;
    let sender = identity.caller.get_sender_id(&identity.key);
    let own_key = request.headers.get(IDEMPOTENCY_KEY).map_or_default(|key| key.as_bytes());
    let [upstream, method, target] = [upstream, request.method.as_str(), request.target.as_str()].map(str::as_bytes);
    [
        cipher.hash(&[b"duplicate", upstream, &content_fingerprint.0]),
        cipher.hash(&[b"resend", upstream, sender, method, target, own_key, &request.body]),
    ]
}

/// The value under which `term` is indexed.
pub fn hash_search_term(cipher: &StoreCipher, term: &SearchTerm) -> i64 {
    match term {
        SearchTerm::Recipient(digits) => hash_recipient(cipher, Some(*digits)),
        SearchTerm::ClientRef(text) => cipher.hash_to_id(&[b"client-ref", text.as_bytes()]),
        SearchTerm::WaspyId(text) => cipher.hash_to_id(&[b"waspy-id", text.as_bytes()]),
    }
}

/// The value by which a store verifies that it is opened with its own encryption key.
pub fn hash_encryption_key(cipher: &StoreCipher) -> String {
    hex::encode(cipher.hash::<16>(&[b"key"]))
}

/// The `Idempotency-Key` of the stored request `id` in a `generation` above zero.
pub fn derive_retry_key(cipher: &StoreCipher, id: Uuid, generation: i64) -> GeneratedKey {
    GeneratedKey(cipher.hash(&[b"retry", id.as_bytes(), &generation.to_le_bytes()]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::classify::golden_tests::classify_samples;

    const UPSTREAM: &str = "https://waspy.example:443";

    #[tokio::test]
    async fn flow_recipient_and_request_hashes_are_stable() {
        let cipher = StoreCipher::new(&[1; 32]);
        let expected = [
            (
                -3884977477256778635,
                8702156399781512873,
                ["e978c3bd632cf2fafe199560cc15bb8b", "6b15e49f546c9f751ac4344c6753f9d9"],
            ),
            (
                -7314050339266443371,
                8702156399781512873,
                ["4375ea2e6aec3d10d04329a0830da671", "927f9a7b8e3552a2f041d8ed3b131b25"],
            ),
            (
                -7038462808117941379,
                8702156399781512873,
                ["488e7f2a7e0b2dfbc3b06bd071fa5eb9", "c3cdb7b6646c2c374a84e0a54099b607"],
            ),
            (
                -4069009804674908107,
                -3464387792866046295,
                ["85a7d6db53db9be3e0398b69ef8fbfeb", "0332a2d28184d31205416c637b52fce4"],
            ),
        ];
        for ((request, classification), expected) in classify_samples().await.into_iter().zip(expected) {
            let flow = hash_flow(&cipher, UPSTREAM, &request, &classification);
            let hashes = hash_request(&cipher, UPSTREAM, &request, &classification).map(hex::encode);
            let actual =
                (flow, hash_recipient(&cipher, classification.recipient), hashes.each_ref().map(String::as_str));
            assert_eq!(actual, expected, "{:?}", request.body);
        }
        assert_eq!(hash_recipient(&cipher, None), 0);
    }

    #[test]
    fn encryption_key_hash_and_retry_key_are_stable() {
        let cipher = StoreCipher::new(&[1; 32]);
        assert_eq!(hash_encryption_key(&cipher), "7af540ff8037da1104764f00022b5d44");
        assert_eq!(
            derive_retry_key(&cipher, Uuid::from_u128(1), 2).to_header_value(),
            "b9409161dd8437d87374a75f8ccd0463"
        );
    }
}
