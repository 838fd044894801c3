//! The models that a coordinator serves. Nothing else knows "the" model.
//!
//! The `catalog` says which weights each name stands for now. The `registry` changes it: on the leader as it is told to
//! (`loading`), and on a follower as the leader has (`following`). The `list` in the store lets that outlast them all.

mod catalog;
mod following;
mod list;
mod loading;
mod registry;
mod served;
mod spec;

pub use catalog::Catalog;
pub(crate) use catalog::{Held, Phase};
pub(crate) use registry::Registry;
pub(crate) use served::ServedModel;
pub use served::{Model, OpenedAdapter};
pub use spec::ModelSpec;
