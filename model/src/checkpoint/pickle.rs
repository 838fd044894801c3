//! Reads a Python pickle as plain data. Nothing is imported and nothing is called: a call is only written down, with
//! the name of its function and its arguments. So a checkpoint may hold objects of any class beside its tensors.
//!
//! The opcodes are those that Python's `pickletools` lists for protocols 2 to 5.

use std::collections::HashMap;
use std::ops::Index;

use crate::error::{ensure, invalid};
use crate::{Error, Result};

/// A checkpoint with its optimiser has about a hundred objects for each tensor of the model.
const MAX_OBJECTS: usize = 1 << 20;
const MAX_GLOBAL_BYTES: usize = 256;

/// Objects refer to each other by their place in a list, so sharing and cycles cost nothing.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Id(u32);

pub(super) enum Object {
    Integer(i64),
    Text(String),
    /// A class or a function, as `module.name`.
    Global(String),
    /// A tuple, a list or a set.
    Sequence(Vec<Id>),
    /// A `dict` or an `OrderedDict`, as keys and values in turn.
    Dict(Vec<Id>),
    Call {
        function: Id,
        arguments: Id,
    },
    /// Refers to data outside the pickle, as PyTorch does for a tensor's storage.
    Persistent(Id),
    /// A value that no tensor needs, such as a float or `None`.
    Other,
}

pub(super) struct Pickle {
    objects: Vec<Object>,
    pub(super) root: Id,
}

impl Index<Id> for Pickle {
    type Output = Object;

    fn index(&self, id: Id) -> &Object {
        &self.objects[id.0 as usize]
    }
}

impl Pickle {
    pub(super) fn parse(bytes: &[u8]) -> Result<Self> {
        let mut parser = Parser { rest: bytes, ..Parser::default() };
        loop {
            match parser.take(1)?[0] {
                b'.' => return Ok(Self { root: parser.pop()?, objects: parser.objects }),
                opcode => parser.apply(opcode)?,
            }
            let largest = parser.objects.len().max(parser.stack.len()).max(parser.marks.len()).max(parser.memo.len());
            ensure!(largest <= MAX_OBJECTS, "its pickle has more than {MAX_OBJECTS} objects");
        }
    }

    pub(super) fn text(&self, id: Id) -> Option<&str> {
        match &self[id] {
            Object::Text(text) => Some(text),
            _ => None,
        }
    }

    pub(super) fn size(&self, id: Id) -> Option<usize> {
        match self[id] {
            Object::Integer(number) => usize::try_from(number).ok(),
            _ => None,
        }
    }

    pub(super) fn global(&self, id: Id) -> Option<&str> {
        match &self[id] {
            Object::Global(name) => Some(name),
            _ => None,
        }
    }

    /// Anything but a sequence has no items.
    pub(super) fn items(&self, id: Id) -> &[Id] {
        match &self[id] {
            Object::Sequence(items) => items,
            _ => &[],
        }
    }

    /// The entries whose keys are text. Anything but a dict has none.
    pub(super) fn entries(&self, id: Id) -> impl Iterator<Item = (&str, Id)> {
        let items = match &self[id] {
            Object::Dict(items) => &items[..],
            _ => &[],
        };
        items.as_chunks().0.iter().filter_map(|&[key, value]| Some((self.text(key)?, value)))
    }

    /// The function's name and the arguments, if this is a call.
    pub(super) fn call(&self, id: Id) -> Option<(&str, &[Id])> {
        match self[id] {
            Object::Call { function, arguments } => Some((self.global(function)?, self.items(arguments))),
            _ => None,
        }
    }
}

#[derive(Default)]
struct Parser<'a> {
    rest: &'a [u8],
    objects: Vec<Object>,
    stack: Vec<Id>,
    /// The stack's height at each `MARK` that is still open.
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
}

impl<'a> Parser<'a> {
    fn apply(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            0x80 => _ = self.take(1)?,                 // PROTO
            0x95 => _ = self.take(8)?,                 // FRAME
            b'(' => self.marks.push(self.stack.len()), // MARK
            b'0' | b'b' => _ = self.pop()?,            // POP, and BUILD, whose attributes no tensor needs
            b'1' => _ = self.pop_to_mark()?,           // POP_MARK
            b'2' => self.stack.push(self.top()?),      // DUP
            b'q' => self.remember(1)?,                 // BINPUT
            b'r' => self.remember(4)?,                 // LONG_BINPUT
            b'h' => self.recall(1)?,                   // BINGET
            b'j' => self.recall(4)?,                   // LONG_BINGET
            // MEMOIZE
            0x94 => _ = self.memo.insert(self.memo.len(), self.top()?),
            // APPEND, SETITEM
            b'a' | b's' => {
                let items = self.pop_many(if opcode == b'a' { 1 } else { 2 })?;
                self.extend_top(items)?;
            }
            // APPENDS, SETITEMS, ADDITEMS
            b'e' | b'u' | 0x90 => {
                let items = self.pop_to_mark()?;
                self.extend_top(items)?;
            }
            _ => {
                let object = self.object(opcode)?;
                self.stack.push(Id(self.objects.len() as u32));
                self.objects.push(object);
            }
        }
        Ok(())
    }

    /// The object that an opcode makes.
    fn object(&mut self, opcode: u8) -> Result<Object> {
        Ok(match opcode {
            b'N' | 0x88 | 0x89 => Object::Other,                // NONE, NEWTRUE, NEWFALSE
            b'G' => other(self.take(8)?),                       // BINFLOAT
            b'C' => other(self.counted(1)?),                    // SHORT_BINBYTES
            b'B' => other(self.counted(4)?),                    // BINBYTES
            0x8e | 0x96 => other(self.counted(8)?),             // BINBYTES8, BYTEARRAY8
            b'K' => Object::Integer(self.unsigned(1)? as i64),  // BININT1
            b'M' => Object::Integer(self.unsigned(2)? as i64),  // BININT2
            b'J' => signed(self.take(4)?),                      // BININT
            0x8a => signed(self.counted(1)?),                   // LONG1
            0x8b => signed(self.counted(4)?),                   // LONG4
            0x8c | b'U' => text(self.counted(1)?),              // SHORT_BINUNICODE, SHORT_BINSTRING
            b'X' | b'T' => text(self.counted(4)?),              // BINUNICODE, BINSTRING
            0x8d => text(self.counted(8)?),                     // BINUNICODE8
            b')' | b']' | 0x8f => Object::Sequence(Vec::new()), // EMPTY_TUPLE, EMPTY_LIST, EMPTY_SET
            b't' | b'l' | 0x91 => Object::Sequence(self.pop_to_mark()?), // TUPLE, LIST, FROZENSET
            0x85 => Object::Sequence(self.pop_many(1)?),        // TUPLE1
            0x86 => Object::Sequence(self.pop_many(2)?),        // TUPLE2
            0x87 => Object::Sequence(self.pop_many(3)?),        // TUPLE3
            b'}' => Object::Dict(Vec::new()),                   // EMPTY_DICT
            b'd' => Object::Dict(self.pop_to_mark()?),          // DICT
            b'Q' => Object::Persistent(self.pop()?),            // BINPERSID
            b'c' => global(self.line()?, self.line()?)?,        // GLOBAL
            0x93 => self.global_from_stack()?,                  // STACK_GLOBAL
            b'R' | 0x81 => self.call(2)?,                       // REDUCE, NEWOBJ
            0x92 => self.call(3)?,                              // NEWOBJ_EX
            _ => return Err(invalid!("its pickle is damaged: it has the unknown opcode {opcode:#04x}")),
        })
    }

    /// The operands are a function, its arguments, and perhaps its keyword arguments.
    fn call(&mut self, operands: usize) -> Result<Object> {
        let operands = self.pop_many(operands)?;
        Ok(match &self.objects[operands[0].0 as usize] {
            Object::Global(name) if name == "collections.OrderedDict" => Object::Dict(Vec::new()),
            _ => Object::Call { function: operands[0], arguments: operands[1] },
        })
    }

    fn global_from_stack(&mut self) -> Result<Object> {
        let operands = self.pop_many(2)?;
        match (&self.objects[operands[0].0 as usize], &self.objects[operands[1].0 as usize]) {
            (Object::Text(module), Object::Text(name)) => global(module.as_bytes(), name.as_bytes()),
            _ => Err(damaged()),
        }
    }

    /// Items that are added to an object of some other class are dropped.
    fn extend_top(&mut self, new: Vec<Id>) -> Result<()> {
        let top = self.top()?;
        if let Object::Sequence(items) | Object::Dict(items) = &mut self.objects[top.0 as usize] {
            items.extend(new);
        }
        Ok(())
    }

    fn remember(&mut self, width: usize) -> Result<()> {
        let key = self.unsigned(width)?;
        self.memo.insert(key, self.top()?);
        Ok(())
    }

    fn recall(&mut self, width: usize) -> Result<()> {
        let key = self.unsigned(width)?;
        self.stack.push(*self.memo.get(&key).ok_or_else(damaged)?);
        Ok(())
    }

    fn top(&self) -> Result<Id> {
        self.stack.last().copied().ok_or_else(damaged)
    }

    fn pop(&mut self) -> Result<Id> {
        self.stack.pop().ok_or_else(damaged)
    }

    fn pop_many(&mut self, count: usize) -> Result<Vec<Id>> {
        let height = self.stack.len().checked_sub(count).ok_or_else(damaged)?;
        Ok(self.stack.drain(height..).collect())
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Id>> {
        let height = self.marks.pop().ok_or_else(damaged)?;
        self.pop_many(self.stack.len().checked_sub(height).ok_or_else(damaged)?)
    }

    fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..count).ok_or_else(damaged)
    }

    /// A little-endian number of `width` bytes.
    fn unsigned(&mut self, width: usize) -> Result<usize> {
        Ok(self.take(width)?.iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte)))
    }

    /// Bytes that follow their count, which has `width` bytes.
    fn counted(&mut self, width: usize) -> Result<&'a [u8]> {
        let count = self.unsigned(width)?;
        self.take(count)
    }

    fn line(&mut self) -> Result<&'a [u8]> {
        let length = self.rest.iter().position(|&byte| byte == b'\n').ok_or_else(damaged)?;
        Ok(&self.take(length + 1)?[..length])
    }
}

fn other(_: &[u8]) -> Object {
    Object::Other
}

fn text(bytes: &[u8]) -> Object {
    Object::Text(String::from_utf8_lossy(bytes).into_owned())
}

/// A little-endian number in two's complement.
fn signed(bytes: &[u8]) -> Object {
    if bytes.len() > 8 {
        return Object::Other;
    }
    let is_negative = bytes.last().is_some_and(|&byte| byte >= 0x80);
    let mut extended = [if is_negative { 0xff } else { 0 }; 8];
    extended[..bytes.len()].copy_from_slice(bytes);
    Object::Integer(i64::from_le_bytes(extended))
}

fn global(module: &[u8], name: &[u8]) -> Result<Object> {
    if module.len() + name.len() > MAX_GLOBAL_BYTES {
        return Err(damaged());
    }
    Ok(Object::Global(format!("{}.{}", String::from_utf8_lossy(module), String::from_utf8_lossy(name))))
}

fn damaged() -> Error {
    invalid!("its pickle is damaged")
}
