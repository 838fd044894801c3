//! Seeded damage to each format. A file may load or be refused, but nothing may panic or take much memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use serde_json::json;
use skein_model::{ChatConfig, Checkpoint, Lora, Result, StateFile, Tokenizer, Weights, read_tensors};

use super::files::{Folder, kept, safetensors};
use super::{V7, trainers};
use crate::support::external;

/// The readers' own budget of 64 MiB, with room for lists that double as they grow.
const MAX_MEMORY: isize = 160 << 20;

#[test]
fn pth() {
    for (fixture, name) in [(V7, "v7.pth"), ("shapes/v5.2.pth", "v5.2.pth")] {
        mutate(&Folder::of(fixture), name, 14_000, |folder| load(&Checkpoint::open(&folder.path(name))?));
    }
}

#[test]
fn pth_in_memory() {
    let read = |folder: &Folder| read_tensors(fs::read(folder.path("v7-lora.pth")).unwrap().into()).map(drop);
    mutate(&Folder::of("formats/v7-lora.pth"), "v7-lora.pth", 8_000, read);
}

#[test]
fn trainers_models() {
    for checkpoint in trainers::nested_checkpoints("trace") {
        mutate(&Folder::with("last.pth", checkpoint), "last.pth", 14_000, load_folder);
    }
    mutate(
        &Folder::with("merged.st", safetensors(&trainers::model_with_merged_state())),
        "merged.st",
        9_000,
        load_folder,
    );
    for (name, header) in [("model.safetensors", 9_000), ("config.json", 100)] {
        mutate(&trainers::transformers_rwkv_folder(), name, header, load_folder);
    }
}

#[test]
fn gguf() {
    for name in ["v7-q8_0.gguf", "v6-f16.gguf"] {
        let folder = Folder::of(&format!("formats/{name}"));
        mutate(&folder, name, 11_000, |folder| load(&Checkpoint::open(&folder.path(name))?));
    }
}

#[test]
fn gguf_parts() {
    for (part, header) in [(0, 8_000), (1, 2_000)] {
        let folder = Folder::new();
        let names = super::gguf::write_parts(&folder, 3);
        mutate(&folder, &names[part], header, load_folder);
    }
}

#[test]
fn tuned_states() {
    let model = Checkpoint::open(&kept(V7)).unwrap();
    let files = [
        (Folder::of("states/v7-state.pth"), "v7-state.pth", 600),
        (Folder::of("states/v7-state.st"), "v7-state.st", 300),
        (Folder::with("full.st", trainers::full_state(&model).0), "full.st", 900),
    ];
    for (folder, name, header) in files {
        let import = |folder: &Folder| StateFile::import(fs::read(folder.path(name)).unwrap().into(), &model).map(drop);
        mutate(&folder, name, header, import);
    }
}

#[test]
fn safetensors_folders() {
    let files = [
        ("formats/v4-hf", "model.safetensors", 13_000),
        ("formats/v7-fla", "model-00001-of-00003.safetensors", 4_000),
        ("formats/v7-fla", "model.safetensors.index.json", 8_000),
        ("formats/v7-fla", "config.json", 1_000),
    ];
    for (fixture, name, header) in files {
        mutate(&Folder::of(fixture), name, header, load_folder);
    }
}

#[test]
fn further_families() {
    let files = [
        ("variants/rwkv6qwen2", "model.safetensors", 5_000),
        ("variants/rwkv6qwen2", "config.json", 800),
        ("variants/arwkv", "model.safetensors", 10_000),
        ("variants/arwkv", "config.json", 800),
        ("variants/arwkv-nonorm-f16.gguf", "arwkv-nonorm-f16.gguf", 4_500),
        ("variants/v7a.pth", "v7a.pth", 9_000),
    ];
    for (fixture, name, header) in files {
        mutate(&Folder::of(fixture), name, header, load_folder);
    }
    let Some(gguf) = external("variants/rwkv6qwen2-f16.gguf") else { return };
    let folder = Folder::with("model.gguf", fs::read(gguf).unwrap());
    mutate(&folder, "model.gguf", 3_500, |folder| load(&Checkpoint::open(&folder.path("model.gguf"))?));
}

#[test]
fn loras() {
    let model = Checkpoint::open(&kept(V7)).unwrap();
    let files = [
        ("formats/v7-lora.pth", "v7-lora.pth", 8_000),
        ("formats/v7-lora-peft", "adapter_model.safetensors", 5_000),
        ("formats/v7-lora-peft", "adapter_config.json", 2_000),
        ("formats/v7-nora", "adapter_model.safetensors", 1_500),
    ];
    let merge = |folder: &Folder| {
        let lora = Lora::open(&folder.path(""))?;
        load(&model.clone().merged(&lora, lora.alpha().unwrap_or(1.))?)
    };
    for (fixture, name, header) in files {
        mutate(&Folder::of(fixture), name, header, merge);
    }
    mutate(&Folder::with("lora.st", safetensors(&trainers::web_rwkv_lora())), "lora.st", 5_000, merge);
}

#[test]
fn tokenizers() {
    let json = |kind, use_regex| {
        let added = json!({
            "id": 5, "content": "  ", "special": false,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": true,
        });
        let step =
            json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": use_regex });
        let vocab = json!({ "a": 0, "b": 1, "Ġ": 2, "ab": 3, "Ġab": 4 });
        let model = json!({ "type": kind, "vocab": vocab, "merges": ["a b", ["Ġ", "ab"]] });
        json!({ "added_tokens": [added], "pre_tokenizer": step, "decoder": step, "model": model }).to_string()
    };
    let world = "1 'a' 1\n2 \"b\" 1\n3 ' ' 1\n4 b'\\xe4\\n' 2\n500 '\\u4e16世' 6\n".into();
    let ai00 = r#"{"1": "a", "2": "b", "3": " ", "4": [228, 10], "500": "世"}"#.into();
    for text in [json("BPE", true), json("WordPiece", false), world, ai00] {
        let folder = Folder::new();
        let path = folder.write("tokenizer", &text);
        mutate(&folder, "tokenizer", text.len(), |_| Tokenizer::open(&path)?.encode(b"ab ab  ba").map(drop));
    }
}

#[test]
fn chat_configs() {
    let open = |folder: &Folder| {
        let model = Checkpoint::open(&folder.path(""))?;
        if let Some(tokenizer) = Tokenizer::for_model(&model, None)? {
            tokenizer.encode(b"It's the user.\n<tool_call>")?;
        }
        ChatConfig::for_model(&model, None).map(drop)
    };
    for (name, header) in [("tokenizer_config.json", 250), ("generation_config.json", 100), ("tokenizer.json", 5_000)] {
        mutate(&super::templates::released_folder(), name, header, open);
    }
    mutate(&super::templates::released_gguf(), "model.gguf", 6_000, open);
}

fn load_folder(folder: &Folder) -> Result<()> {
    load(&Checkpoint::open(&folder.path(""))?)
}

/// Reads every value. A model that opens must not fail later.
fn load(model: &Checkpoint) -> Result<()> {
    for desc in model.describe() {
        assert_eq!(model.read(&desc.name, 0..desc.shape[0]).unwrap().desc(), &desc);
    }
    Tokenizer::for_model(model, None).map(drop)
}

/// Opens the folder again and again, each time with new damage to one file, whose structure is in its first bytes.
fn mutate(folder: &Folder, name: &str, header: usize, open: impl Fn(&Folder) -> Result<()>) {
    let whole = fs::read(folder.path(name)).unwrap();
    open(folder).unwrap();
    let rounds = std::env::var("SKEIN_TEST_MUTATIONS").map_or(200, |rounds| rounds.parse().unwrap());
    let mut refused = 0;
    for seed in 0..rounds {
        let (mut random, mut bytes) = (Rng::with_seed(seed), whole.clone());
        (0..random.usize(1..4)).for_each(|_| damage(&mut bytes, header, &mut random));
        folder.write(name, bytes);

        MEMORY.set((0, 0));
        let outcome = catch_unwind(AssertUnwindSafe(|| open(folder)));
        let (_, peak) = MEMORY.get();
        assert!(peak < MAX_MEMORY, "{name}, seed {seed}: took {peak} bytes");
        let outcome = outcome.unwrap_or_else(|_| panic!("{name}, seed {seed}: panicked"));
        refused +=
            u64::from(outcome.inspect_err(|error| assert!(!error.to_string().contains('\n'), "{error}")).is_err());
    }
    assert!(refused > rounds / 4, "{name}: only {refused} were refused, so the damage misses the header");
}

fn damage(bytes: &mut Vec<u8>, header: usize, random: &mut Rng) {
    const EXTREMES: [u64; 8] = [0, 1, 7, 0xffff, 0x7fff_ffff, 0xffff_ffff, 1 << 40, u64::MAX];
    let Some(last) = bytes.len().checked_sub(1) else { return };
    let near = random.usize(..=last.min(header));
    // A zip archive has its directory at the end.
    let at = if bytes.starts_with(b"PK") && random.bool() { last - near / 2 } else { near };
    let extreme = EXTREMES[random.usize(..EXTREMES.len())];
    let digit = (at..=last).take(100).find(|&at| bytes[at].is_ascii_digit()).unwrap_or(at);
    match random.u8(..16) {
        0 => bytes.truncate(at),
        1 => drop(bytes.drain(at..bytes.len().min(at + random.usize(1..9)))),
        2 => drop(bytes.splice(digit..digit, extreme.to_string().bytes())),
        3..=6 => bytes[digit] = random.u8(b'0'..=b'9'),
        7..=9 => bytes[at] ^= 1 << random.u8(..8),
        10..=11 => bytes[at] = random.u8(..),
        _ => bytes[at..]
            .iter_mut()
            .zip(extreme.to_le_bytes())
            .take(1 << random.u8(..4))
            .for_each(|(old, new)| *old = new),
    }
}

thread_local! {
    /// The bytes that this thread holds, and the most that it has held.
    static MEMORY: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(change: isize) {
    let (held, peak) = MEMORY.get();
    let held = held.saturating_add(change);
    MEMORY.set((held, peak.max(held)));
}

#[allow(unsafe_code)]
// SAFETY: each call goes to the system's allocator as it came, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}
