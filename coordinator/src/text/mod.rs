//! Between text and tokens: the chat format on the way in; grammars, stops, UTF-8, thoughts and calls on the way out.

mod calls;
mod characters;
pub(crate) mod chat;
mod grammar;
mod guide;
mod opening;
mod reply;
mod stops;

pub(crate) use calls::{Call, Calls};
pub(crate) use grammar::{Answer, Compiler};
pub(crate) use guide::{Guide, Verdict};
pub(crate) use reply::{Piece, Reply, Style};
