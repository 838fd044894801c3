//! The coordinator's side of the cluster protocol: workers join, fetch weights, and are formed into a pipeline.

mod pipeline;
mod pool;
mod service;

pub(crate) use pool::{Member, News, Pool};
pub(crate) use service::Service;
