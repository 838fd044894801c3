//! Between text and tokens: the chat format on the way in, and stops, UTF-8 and thoughts on the way out.

pub(crate) mod chat;
mod reply;
mod stops;

pub(crate) use reply::{Piece, Reply, Style};
