//! Whole-system tests, in one binary. Those with `gpu` in their name need a card: `cargo test gpu -- --ignored`.

#[macro_use]
mod support;

mod cli;
mod cluster;
mod conformance;
mod engines;
mod generation;
mod refusals;
mod worker;
