//! Between text and tokens: the chat format on the way in; grammars, stops, UTF-8, thoughts and calls on the way out.

mod call_shapes;
mod calls;
mod characters;
pub(crate) mod chat;
mod cost;
mod grammar;
mod guide;
pub(crate) mod history;
mod opening;
mod reply;
mod schema;
mod stops;
pub(crate) mod template;

pub(crate) use calls::{Call, CallFormat, Calls, Markers};
pub(crate) use grammar::{Answer, Cancellation, Compiler};
pub(crate) use guide::{Guide, Rules, Verdict};
pub(crate) use reply::{Piece, Reply, Style};

/// The prompt with which the G1 models write what belongs between two texts.
pub(crate) fn fill_in_the_middle(prefix: &str, suffix: &str) -> String {
    format!("✿prefix✿✿suffix✿{suffix}✿middle✿{prefix}")
}
