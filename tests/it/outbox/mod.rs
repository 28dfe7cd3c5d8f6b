//! The outbox: requests that are stored, answered with a receipt, and sent later.

mod batches;
pub mod callbacks;
mod crashes;
#[cfg(unix)]
mod durability;
mod files;
pub mod fixture;
mod keys;
mod migrations;
#[cfg(unix)]
mod once;
#[cfg(target_os = "linux")]
mod postgres;
#[cfg(target_os = "linux")]
mod postgres_tables;
#[cfg(target_os = "linux")]
mod postgres_url;
mod receipts;
mod rejections;
#[cfg(target_os = "linux")]
mod replicas;
#[cfg(target_os = "linux")]
mod scale;
pub mod scenario;
mod search;
pub mod send_windows;
mod store;
