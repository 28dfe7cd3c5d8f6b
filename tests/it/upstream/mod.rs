//! The upstream client: connections, TLS and faults.

mod connections;
mod faults;
pub mod tls;
