//! Splits a GGUF as `llama-gguf-split` does, and changes its metadata.

use std::fs;

use serde_json::Value;

use super::files::{Folder, kept};

const ALIGNMENT: usize = 32;

/// Writes the quantised fixture in that many parts, and gives their names. A count of 0 is what joining leaves.
pub(super) fn write_parts(folder: &Folder, count: usize) -> Vec<String> {
    let file = fs::read(kept("formats/v7-q8_0.gguf")).unwrap();
    let mut rest = &file[8..];
    let tensor_count = number(&mut rest, 8);
    let key_count = number(&mut rest, 8);
    let keys = consumed(&mut rest, |rest| {
        for _ in 0..key_count {
            skip_value(rest, 8);
            let kind = number(rest, 4);
            skip_value(rest, kind);
        }
    });
    // A tensor is described by its name, its axes and its type, and then by the offset of its data.
    let mut tensors = Vec::new();
    for _ in 0..tensor_count {
        let description = consumed(&mut rest, |rest| {
            skip_value(rest, 8);
            let axes = number(rest, 4);
            *rest = &rest[8 * axes + 4..];
        });
        tensors.push((description, number(&mut rest, 8)));
    }
    let data = &file[(file.len() - rest.len()).next_multiple_of(ALIGNMENT)..];
    let ends = tensors.iter().skip(1).map(|&(_, start)| start).chain([data.len()]);
    let tensors: Vec<_> =
        tensors.iter().zip(ends).map(|(&(description, start), end)| (description, &data[start..end])).collect();

    let mut names = Vec::new();
    for (index, tensors) in tensors.chunks(tensor_count.div_ceil(count.max(1))).enumerate() {
        let (own_key_count, own_keys) = if index == 0 { (key_count, keys) } else { (0, &[][..]) };
        let mut part =
            [&file[..8], &tensors.len().to_le_bytes(), &(own_key_count + 2).to_le_bytes(), own_keys].concat();
        for (key, value) in [("split.no", index as u16), ("split.count", count as u16)] {
            part.extend([&key.len().to_le_bytes(), key.as_bytes(), &2u32.to_le_bytes(), &value.to_le_bytes()].concat());
        }
        let mut values = Vec::new();
        for (description, data) in tensors {
            part.extend([description, &values.len().to_le_bytes()[..]].concat());
            values.extend_from_slice(data);
        }
        part.resize(part.len().next_multiple_of(ALIGNMENT), 0);
        let name = if count == 0 { "joined.gguf".into() } else { format!("model-{:05}-of-{count:05}.gguf", index + 1) };
        folder.write(&name, [part, values].concat());
        names.push(name);
    }
    names
}

/// A fixture with these keys in the place of those of its tokenizer.
pub(super) fn with_text_keys(fixture: &str, added: &Value) -> Vec<u8> {
    let file = fs::read(kept(fixture)).unwrap();
    let mut rest = &file[8..];
    let tensor_count = number(&mut rest, 8);
    let mut keys = Vec::new();
    for (key, value) in added.as_object().unwrap() {
        let (kind, bytes) = encoded(value);
        keys.push([&key.len().to_le_bytes(), key.as_bytes(), &kind.to_le_bytes(), &bytes].concat());
    }
    for _ in 0..number(&mut rest, 8) {
        let key = consumed(&mut rest, |rest| {
            skip_value(rest, 8);
            let kind = number(rest, 4);
            skip_value(rest, kind);
        });
        if !key[8..].starts_with(b"tokenizer.") {
            keys.push(key.to_vec());
        }
    }
    let tensors = consumed(&mut rest, |rest| {
        for _ in 0..tensor_count {
            skip_value(rest, 8);
            let axes = number(rest, 4);
            *rest = &rest[8 * axes + 12..];
        }
    });
    let mut changed = [&file[..16], &keys.len().to_le_bytes(), &keys.concat(), tensors].concat();
    changed.resize(changed.len().next_multiple_of(ALIGNMENT), 0);
    [&changed, &file[(file.len() - rest.len()).next_multiple_of(ALIGNMENT)..]].concat()
}

/// A value's kind and bytes. A whole number is a u32, or in a list an i32.
fn encoded(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::String(text) => (8, [&text.len().to_le_bytes(), text.as_bytes()].concat()),
        Value::Array(items) => {
            let kind: u32 = if items[0].is_string() { 8 } else { 5 };
            let bytes = Vec::from_iter(items.iter().flat_map(|item| encoded(item).1));
            (9, [&kind.to_le_bytes()[..], &items.len().to_le_bytes(), &bytes].concat())
        }
        _ => match value.as_u64() {
            Some(whole) => (4, (whole as u32).to_le_bytes().into()),
            None => (6, (value.as_f64().unwrap() as f32).to_le_bytes().into()),
        },
    }
}

fn consumed<'a>(rest: &mut &'a [u8], read: impl FnOnce(&mut &'a [u8])) -> &'a [u8] {
    let before = *rest;
    read(rest);
    &before[..before.len() - rest.len()]
}

fn number(rest: &mut &[u8], width: usize) -> usize {
    rest.split_off(..width).unwrap().iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte))
}

/// Kind 8 is text, and 9 is a list.
fn skip_value(rest: &mut &[u8], kind: usize) {
    let length = match kind {
        0 | 1 | 7 => 1,
        2 | 3 => 2,
        4..=6 => 4,
        8 => number(rest, 8),
        9 => {
            let kind = number(rest, 4);
            (0..number(rest, 8)).for_each(|_| skip_value(rest, kind));
            0
        }
        _ => 8,
    };
    *rest = &rest[length..];
}
