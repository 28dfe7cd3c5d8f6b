//! Which GETs are identical, and the cache of their responses. It has no I/O and no clock.

mod control;
mod key;
mod store;
#[cfg(test)]
mod tests;

pub use self::control::{CacheControl, mark_forwarded, mark_reused};
pub use self::key::ReadKey;
pub use self::store::ResponseCache;
