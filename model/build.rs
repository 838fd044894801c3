//! Packs the World vocabulary of the `rwkv-tokenizer` crate, so that the binary needs no file beside it.
//!
//! The output holds, for each id from 1 up, one length byte and the token's bytes.

use std::fmt::{self, Write};
use std::path::PathBuf;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let tokenizer = rwkv_tokenizer::WorldTokenizer::new(None).expect("rwkv-tokenizer holds its vocabulary");

    // The crate decodes only to `String`, which loses the tokens that are not UTF-8. Its `Debug` form has them all.
    let mut dump = UntilTrie(String::new());
    write!(dump, "{tokenizer:?}").expect_err("the trie follows the tokens");
    let (_, table) = dump.0.split_once("[[").expect("the table opens");
    let (table, _) = table.rsplit_once("]]").expect("the table closes");

    let mut packed = Vec::new();
    for token in table.split("], [").skip(1) {
        let bytes: Vec<u8> = token.split(", ").map(|byte| byte.parse().expect("a byte")).collect();
        packed.push(u8::try_from(bytes.len()).expect("a token has at most 128 bytes"));
        packed.extend(bytes);
    }
    let folder = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    fs::write(folder.join("world.bin"), packed).expect("OUT_DIR is writable");
}

/// Collects a `Debug` dump up to its `trie` field, which is very large.
struct UntilTrie(String);

impl Write for UntilTrie {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if text == "trie" { Err(fmt::Error) } else { self.0.write_str(text) }
    }
}
