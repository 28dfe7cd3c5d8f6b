//! A sidecar that shares one Waspy account between apps. `ARCHITECTURE.md` is the map.

pub mod account;
mod admin;
mod browser;
mod cache;
pub mod classify;
pub mod cli;
pub mod config;
pub mod dispatch;
pub mod outbox;
pub mod postgres;
mod proxy;
mod random;
pub mod sandbox;
pub mod schedule;
mod send_window;
mod server;
pub mod telemetry;
pub mod upstream;
pub mod waspy;
