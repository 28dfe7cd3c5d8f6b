//! The dispatcher: duplicates, client disconnects and transfers to the outbox lose no message, and send none twice.

mod client_retries;
#[cfg(unix)]
mod debug_log;
#[cfg(unix)]
mod disconnects;
#[cfg(unix)]
mod duplicates;
#[cfg(unix)]
mod modes;
mod reads;
#[cfg(unix)]
mod shutdown;
mod transfer;
