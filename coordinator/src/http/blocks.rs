//! A reply as a list of blocks: its thought, its text, and each call. OpenAI's responses and Anthropic's messages both
//! have that form, and both stream it as blocks that start, grow and stop.

use std::ops::Range;

use futures_util::TryStreamExt;
use skein_proto::v1::{FinishReason, Usage};

use super::Result;
use crate::api::{Lease, Piece, Replies};

#[derive(Default)]
pub(super) struct Blocks {
    pub(super) all: Vec<Block>,
    /// Whether the last block may still grow.
    is_open: bool,
    /// These three are set by the last piece.
    pub(super) finish_reason: FinishReason,
    pub(super) usage: Usage,
    pub(super) stop: String,
}

pub(super) struct Block {
    pub(super) kind: Kind,
    /// For a call, its arguments.
    pub(super) text: String,
}

#[derive(PartialEq)]
pub(super) enum Kind {
    Thought,
    Text,
    Call { id: String, name: String },
}

/// Each names a block by its index.
pub(super) enum Change {
    Start(usize),
    /// With the part of its text that is new.
    Grow(usize, Range<usize>),
    Stop(usize),
}

impl Blocks {
    pub(super) async fn gather(replies: Replies, lease: &mut Lease) -> Result<Self> {
        let mut blocks = Self::default();
        let mut pieces = replies.pieces();
        let mut size = 0;
        while let Some(piece) = pieces.try_next().await? {
            for change in blocks.add(&piece) {
                if let Change::Grow(_, new) = change {
                    size += new.len();
                }
            }
            lease.resize(size)?;
        }
        Ok(blocks)
    }

    pub(super) fn add(&mut self, piece: &Piece) -> Vec<Change> {
        let mut changes = Vec::new();
        self.write(Kind::Thought, &piece.reasoning, &mut changes);
        self.write(Kind::Text, &piece.text, &mut changes);
        for call in &piece.tool_calls {
            self.write(Kind::Call { id: call.id.clone(), name: call.name.clone() }, &call.arguments, &mut changes);
            self.stop_last(&mut changes);
        }
        if let Some(usage) = piece.usage {
            self.usage = usage;
            self.finish_reason = piece.finish_reason();
            self.stop.clone_from(&piece.stop);
            // Clients look for an answer, even an empty one.
            if self.all.iter().all(|block| block.kind == Kind::Thought) && self.finish_reason == FinishReason::Stop {
                self.start(Kind::Text, &mut changes);
            }
            self.stop_last(&mut changes);
        }
        changes
    }

    /// Whether the block is text or a thought that the limit on tokens has cut off.
    pub(super) fn is_cut_off(&self, index: usize) -> bool {
        let is_call = matches!(self.all[index].kind, Kind::Call { .. });
        self.finish_reason == FinishReason::Length && index + 1 == self.all.len() && !is_call
    }

    fn write(&mut self, kind: Kind, text: &str, changes: &mut Vec<Change>) {
        if text.is_empty() {
            return;
        }
        if !self.is_open || self.all.last().is_none_or(|last| last.kind != kind) {
            self.start(kind, changes);
        }
        let index = self.all.len() - 1;
        let whole = &mut self.all[index].text;
        changes.push(Change::Grow(index, whole.len()..whole.len() + text.len()));
        *whole += text;
    }

    fn start(&mut self, kind: Kind, changes: &mut Vec<Change>) {
        self.stop_last(changes);
        changes.push(Change::Start(self.all.len()));
        self.all.push(Block { kind, text: String::new() });
        self.is_open = true;
    }

    fn stop_last(&mut self, changes: &mut Vec<Change>) {
        if self.is_open {
            changes.push(Change::Stop(self.all.len() - 1));
            self.is_open = false;
        }
    }
}
