//! Whole-system tests, in one binary. Those with `gpu` in their name need a card: `cargo test gpu -- --ignored`.

#[macro_use]
mod support;

mod adapters;
mod admission;
mod batch;
mod chaos;
mod chat;
mod cli;
mod cluster;
mod conformance;
#[cfg(unix)]
mod conversation;
mod coordinators;
mod engines;
mod failover;
mod formats;
mod generation;
mod hub;
mod large_replies;
mod migration;
mod models;
mod monitoring;
mod owners;
mod rebuilding;
mod refusals;
mod resume;
mod sampling;
mod security;
mod sockets;
mod states;
mod store;
mod worker;
