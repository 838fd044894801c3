//! Vocabularies in the World format: one line for each token, `id literal length`, where the literal is a Python
//! string or bytes literal and the length counts bytes.

use std::collections::BTreeMap;
use std::str::Chars;

use serde::Deserialize;

use super::MAX_IDS;
use crate::Result;
use crate::error::{ensure, invalid};

/// The built-in World vocabulary, as `build.rs` packed it.
pub(super) fn world() -> Vec<Vec<u8>> {
    let mut packed: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/world.bin"));
    let mut pieces = vec![Vec::new()];
    while let Some((&length, rest)) = packed.split_first() {
        let (piece, rest) = rest.split_at(length.into());
        pieces.push(piece.to_vec());
        packed = rest;
    }
    pieces
}

pub(super) fn parse(text: &str) -> Result<Vec<Vec<u8>>> {
    let mut pieces: Vec<Vec<u8>> = Vec::new();
    let lines = text.lines().map(str::trim).zip(1..);
    for (line, number) in lines.filter(|(line, _)| !line.is_empty()) {
        let (id, piece) = parse_line(line).ok_or_else(|| invalid!("line {number} is not `id 'text' length`"))?;
        ensure!(id < MAX_IDS, "line {number} has an id of {MAX_IDS} or more");
        pieces.resize(pieces.len().max(id + 1), Vec::new());
        ensure!(pieces[id].is_empty(), "line {number} repeats id {id}");
        pieces[id] = piece;
    }
    ensure!(!pieces.is_empty(), "the file has no tokens");
    Ok(pieces)
}

/// ai00 and web-rwkv keep a JSON object that gives each id its text, or its bytes if they are not UTF-8.
pub(super) fn from_ai00(text: &str) -> Result<Vec<Vec<u8>>> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "a token's text, or a list of its bytes")]
    enum Piece {
        Text(String),
        Bytes(Vec<u8>),
    }
    let by_id: BTreeMap<usize, Piece> = serde_json::from_str(text)
        .map_err(|error| invalid!("it is not a whole vocabulary of ai00: {:?}", error.to_string()))?;
    let mut pieces = Vec::new();
    for (id, piece) in by_id {
        ensure!(id < MAX_IDS, "it has an id of {MAX_IDS} or more");
        pieces.resize(id, Vec::new());
        pieces.push(match piece {
            Piece::Text(text) => text.into(),
            Piece::Bytes(bytes) => bytes,
        });
    }
    Ok(pieces)
}

fn parse_line(line: &str) -> Option<(usize, Vec<u8>)> {
    let (id, rest) = line.split_once(' ')?;
    let (literal, length) = rest.rsplit_once(' ')?;
    let piece = parse_literal(literal)?;
    (length.parse() == Ok(piece.len())).then_some((id.parse().ok()?, piece))
}

/// `'\x80'` is a character and so two bytes, while `b'\x80'` is one.
pub(super) fn parse_literal(literal: &str) -> Option<Vec<u8>> {
    let quoted = literal.strip_prefix('b').unwrap_or(literal);
    let quote = quoted.chars().next().filter(|quote| ['\'', '"'].contains(quote))?;
    let mut rest = quoted[1..].strip_suffix(quote)?.chars();
    let mut text = String::new();
    while let Some(next) = rest.next() {
        text.push(if next == '\\' { parse_escape(&mut rest)? } else { next });
    }
    if literal.starts_with('b') {
        text.chars().map(|byte| u8::try_from(byte).ok()).collect()
    } else {
        Some(text.into())
    }
}

fn parse_escape(rest: &mut Chars<'_>) -> Option<char> {
    let digits = match rest.next()? {
        'n' => return Some('\n'),
        'r' => return Some('\r'),
        't' => return Some('\t'),
        plain @ ('\\' | '\'' | '"') => return Some(plain),
        'x' => 2,
        'u' => 4,
        'U' => 8,
        _ => return None,
    };
    char::from_u32((0..digits).try_fold(0, |code, _| Some(code << 4 | rest.next()?.to_digit(16)?))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_files_as_editors_save_them() {
        let pieces = parse("1 ' a ' 3\r\n\r\n2 \"'\\n\" 2\r\n3 '\\x80' 2\n5 b'\\x80' 1").unwrap();
        assert_eq!(pieces, [&b""[..], b" a ", b"'\n", b"\xc2\x80", b"", b"\x80"]);
    }

    #[test]
    fn names_the_bad_line() {
        for bad in ["2 'ab' 3", "2 ab 2", "2 ' 0", "2 '\\q' 1", "1 'b' 1", "99999999 'b' 1", "2 b'世' 3"] {
            let error = parse(&format!("1 'a' 1\n{bad}")).unwrap_err().to_string();
            assert!(error.starts_with("line 2 "), "{bad}: {error}");
        }
    }
}
