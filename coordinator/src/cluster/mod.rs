//! The coordinator's side of the cluster protocol: the calls that workers make, and those that are made to them.

mod adapter;
mod describe;
mod service;
mod transfer;
mod wire;

pub(crate) use service::Service;
pub(crate) use wire::{Contact, Presence, Wire};
