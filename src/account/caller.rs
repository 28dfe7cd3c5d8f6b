//! The identity behind an API key.

use std::rc::Rc;

use crate::schedule::KeyId;

/// A caller's name, which contains no secret.
#[derive(Clone)]
pub struct Caller {
    /// From the settings, or else a short hash of the API key.
    pub name: Rc<str>,
    pub listed: bool,
}

impl Caller {
    /// The caller of an API key that the settings do not list.
    pub(crate) fn from_key(key: KeyId) -> Self {
        Self { name: hex::encode(&key.0[..4]).into(), listed: false }
    }

    /// Identifies the sender for deduplication: a listed caller under any of its keys, or else the key itself.
    /// The outbox stores a hash of these bytes.
    pub fn get_sender_id<'a>(&'a self, key: &'a KeyId) -> &'a [u8] {
        if self.listed { self.name.as_bytes() } else { &key.0 }
    }
}
