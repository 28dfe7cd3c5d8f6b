//! The real dispatcher, outbox and accounts under tokio's paused clock, between models of the clients, Waspy and the
//! database. Every run checks the invariants. `RUN_COUNT` sets the number of random runs, and `SEED` replays one.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod backlog;
mod client;
mod completion;
mod database;
mod defaults;
mod disconnects;
mod duplicates;
mod invariants;
mod process;
mod reads;
mod rejections;
mod send_windows;
mod simulation;
mod store;
mod waspy;

use std::time::Duration;

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const MILLISECOND: Duration = Duration::from_millis(1);
