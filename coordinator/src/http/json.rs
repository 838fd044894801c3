//! Writes JSON straight into a response's buffer. A reply's text and lists are encoded as their pieces come, and are
//! joined without being copied.

use axum::body::Body;
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use serde::Serialize;

use super::Result;
use crate::api::{Buffer, Lease, WholeReply};

pub(super) fn respond(lease: Lease, body: impl Encode) -> Result<Response> {
    let WholeReply { len, chunks } = lease.send(encoded(body))?;
    let headers = [(CONTENT_TYPE, "application/json".to_owned()), (CONTENT_LENGTH, len.to_string())];
    Ok((headers, Body::from_stream(chunks)).into_response())
}

pub(super) fn encoded(value: impl Encode) -> Buffer {
    let mut buffer = Buffer::default();
    value.encode(&mut buffer);
    buffer
}

/// Anything that can be written as JSON.
pub(super) trait Encode {
    fn encode(self, buffer: &mut Buffer);
}

impl<T: Serialize> Encode for T {
    fn encode(self, buffer: &mut Buffer) {
        // A buffer takes every write, and no map here has keys that JSON lacks.
        let _ = serde_json::to_writer(buffer, &self);
    }
}

/// The fields so far, without their braces.
#[derive(Default, Clone)]
pub(super) struct Object(Buffer);

impl Object {
    pub(super) fn new() -> Self {
        Self::default()
    }

    pub(super) fn set(&mut self, name: &str, value: impl Encode) {
        if !self.0.is_empty() {
            self.0.put(b",");
        }
        name.encode(&mut self.0);
        self.0.put(b":");
        value.encode(&mut self.0);
    }

    pub(super) fn with(mut self, name: &str, value: impl Encode) -> Self {
        self.set(name, value);
        self
    }
}

/// An object that begins with its `type`.
pub(super) fn typed(kind: &str) -> Object {
    Object::new().with("type", kind)
}

impl Encode for Object {
    fn encode(self, buffer: &mut Buffer) {
        enclose(b"{", self.0, b"}", buffer);
    }
}

/// The items so far, with commas between them and without their brackets.
#[derive(Default)]
pub(super) struct List(pub(super) Buffer);

impl List {
    pub(super) fn push(&mut self, item: impl Encode) {
        if !self.0.is_empty() {
            self.0.put(b",");
        }
        item.encode(&mut self.0);
    }
}

impl<T: Encode> FromIterator<T> for List {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let mut list = Self::default();
        items.into_iter().for_each(|item| list.push(item));
        list
    }
}

impl Encode for List {
    fn encode(self, buffer: &mut Buffer) {
        enclose(b"[", self.0, b"]", buffer);
    }
}

/// A string so far, escaped and without its quotes.
#[derive(Default)]
pub(super) struct Text(pub(super) Buffer);

impl Text {
    pub(super) fn push(&mut self, text: &str) {
        if !text.is_empty()
            && let Ok(quoted) = serde_json::to_vec(text)
        {
            self.0.put(&quoted[1..quoted.len() - 1]);
        }
    }
}

impl Encode for Text {
    fn encode(self, buffer: &mut Buffer) {
        enclose(b"\"", self.0, b"\"", buffer);
    }
}

/// JSON that a client sent, or else null. It loses its line breaks, which would end an event.
pub(super) struct Verbatim<'a>(pub(super) Option<&'a str>);

impl Encode for Verbatim<'_> {
    fn encode(self, buffer: &mut Buffer) {
        for line in self.0.unwrap_or("null").split(['\r', '\n']) {
            buffer.put(line.as_bytes());
        }
    }
}

pub(super) const NULL: () = ();
pub(super) const EMPTY_LIST: [(); 0] = [];

fn enclose(opening: &[u8], inside: Buffer, closing: &[u8], buffer: &mut Buffer) {
    buffer.put(opening);
    buffer.append(inside);
    buffer.put(closing);
}
