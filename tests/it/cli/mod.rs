//! The commands of the binary.

mod check;
mod demo;
mod outbox;
mod outbox_filters;
mod outbox_list;
