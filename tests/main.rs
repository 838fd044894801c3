//! Whole-system tests, in one binary. Those with `gpu` in their name need a card: `cargo test gpu -- --ignored`.

#[macro_use]
mod support;

mod admission;
mod batch;
mod chaos;
mod chat;
mod cli;
mod cluster;
mod conformance;
mod conversation;
mod engines;
mod failover;
mod formats;
mod generation;
mod hub;
mod large_replies;
mod migration;
mod monitoring;
mod refusals;
mod sampling;
mod security;
mod sockets;
mod states;
mod store;
mod worker;
