//! What operators see of requests and of the pool: metrics, a log line for each request, and traces.

mod metrics;
mod request;
mod sequence;

pub(crate) use metrics::Metrics;
pub(crate) use request::{Request, observe};
pub(crate) use sequence::Sequence;
