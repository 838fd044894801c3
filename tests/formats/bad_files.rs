//! Each kind of bad file gets one message that names the cause.

use std::fs;
use std::path::Path;

use serde_json::json;
use skein_model::Tensor;

use super::V7;
use super::files::{Folder, View, archive, kept, pickled, pth, safetensors, tensors_of};
use crate::support::assert_mentions;
use crate::support::process::run;

const GGUF: &str = "formats/v7-q8_0.gguf";
const POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n";

#[track_caller]
fn refused(flags: &[&str], causes: &[&str]) {
    assert_mentions(run(&[&["inspect"], flags].concat()).error(), causes);
}

/// A fixture with the first occurrence of a text overwritten, from its start.
fn patched(fixture: &str, text: &str, new: &[u8]) -> Vec<u8> {
    let mut bytes = fs::read(kept(fixture)).unwrap();
    let at = bytes.windows(text.len()).position(|window| window == text.as_bytes()).unwrap();
    bytes[at..at + new.len()].copy_from_slice(new);
    bytes
}

#[test]
fn a_failed_download_is_named_whatever_it_was_meant_to_be() {
    let folder = Folder::new();
    let page = "\u{feff}\r\n<!doctype html>\n<title>Sign in</title>";
    for (content, cause) in [("", "is empty"), (POINTER, "Git LFS pointer"), (page, "HTML page")] {
        let file = folder.write("download", content);
        for option in ["--model", "--lora", "--tokenizer"] {
            refused(&[option, &file], &[&file, cause]);
        }
    }
    for fixture in [V7, GGUF, "formats/v4-hf/model.safetensors"] {
        let whole = fs::read(kept(fixture)).unwrap();
        for length in [3, 20, 3000, whole.len() - 100] {
            refused(&[&folder.write("download", &whole[..length])], &[&format!("cut off after {length} bytes")]);
        }
    }
}

#[test]
fn a_header_that_claims_huge_sizes_is_not_believed() {
    let with_header = |header: String| [&header.len().to_le_bytes(), header.as_bytes()].concat();
    let tensor =
        |size: u64| json!({ "emb.weight": { "dtype": "F16", "shape": [size / 2], "data_offsets": [0, size] } });
    let huge = [0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x7f];
    let cases = [
        ([&huge[..], b"{}"].concat(), "claims at least 9223372036854775815 bytes"),
        (with_header(tensor(1 << 50).to_string()), "claims at least 1125899906842"),
        (with_header(tensor(u64::MAX - 1).to_string()), "header is damaged"),
        (patched(GGUF, "GGUF", &[&b"GGUF\x03\0\0\0"[..], &huge].concat()), "tensor count 9223372036854775807"),
        (patched(GGUF, "output.weight", b"output.weight\x02\0\0\0\0\0\0\x80"), "header is wrong"),
        (pth(&[View::plain("emb.weight", &[1 << 20, 1 << 20], 0)], &[0; 8]), "2199023255552 bytes"),
    ];
    for (bytes, cause) in cases {
        refused(&[&Folder::new().write("huge", bytes)], &[cause]);
    }
}

#[test]
fn no_pickle_code_is_run() {
    let folder = Folder::new();
    let trace = folder.path("trace");
    let call = [&b"cos\nmkdir\n("[..], &pickled(&trace), b"tR"].concat();
    refused(&[&folder.write("model.pth", archive(&call, &[]))], &["os.mkdir", "runs no code"]);
    refused(&[&folder.write("model.pth", [b"\x80\x02", &call[..], b"."].concat())], &["bare pickle"]);
    assert!(!Path::new(&trace).exists());
}

#[test]
fn an_unknown_tensor_or_architecture_is_named() {
    let folder = Folder::new();
    refused(&[&folder.write("model", patched(GGUF, "rwkv7", b"llama"))], &["architecture is \"llama\""]);
    refused(&[&folder.write("model", patched(GGUF, "blk.1.attn_norm.bias", b"blk.1.attn_sink"))], &["blk.1.attn_sink"]);
    refused(&[&folder.write("model", patched(GGUF, "blk.1.time_mix_k_k", b"blk.1.time_mix_q_q"))], &["q_q"]);
    refused(&[&kept("formats/v7-lora.pth")], &["is a LoRA", "--lora"]);

    let folder = Folder::of("formats/v4-hf");
    let configs = [
        (json!({ "model_type": "gpt2" }).to_string(), "architecture is \"gpt2\""),
        (json!({ "norm_eps": 1e-6 }).to_string(), "1e-6"),
        (json!({ "hidden_act": "gelu" }).to_string(), "gelu"),
        (json!({ "group_norm_epsilon": 1e-5 }).to_string(), "group_norm_epsilon"),
        (json!({ "head_size_divisor": 4 }).to_string(), "head_size_divisor"),
        (json!({ "norm_first": false }).to_string(), "norm_first"),
        (json!({ "embedding_layer_norm_fused": true }).to_string(), "embedding_layer_norm_fused"),
        (json!({ "attn": { "layers": [1] } }).to_string(), "attn"),
        (json!({ "quantization_config": { "bits": 4 } }).to_string(), "quantization_config"),
        ("{".into(), "config.json"),
    ];
    for (config, cause) in configs {
        folder.write("config.json", config);
        refused(&[&folder.path("")], &[cause]);
        refused(&[&folder.path("model.safetensors")], &[cause]);
    }
}

#[test]
fn a_folder_says_which_of_its_files_is_at_fault() {
    const SHARD: &str = "model-00002-of-00003.safetensors";
    const INDEX: &str = "model.safetensors.index.json";
    let outside = json!({ "weight_map": { "a": "../model.safetensors" } }).to_string();
    let cases: [(&str, Option<&str>, &[&str]); 6] = [
        (SHARD, None, &[SHARD, "is missing"]),
        (SHARD, Some(POINTER), &[SHARD, "Git LFS pointer"]),
        (INDEX, None, &["index", "is missing"]),
        (INDEX, Some(&outside), &["outside its folder"]),
        ("tokenizer.json", Some("{\"model\":"), &["tokenizer.json", "--tokenizer"]),
        ("rwkv_vocab.txt", Some("1 'a' 1"), &["rwkv_vocab.txt", "2 ids", "259"]),
    ];
    for (name, content, causes) in cases {
        let folder = Folder::of("formats/v7-fla");
        match content {
            Some(content) => drop(folder.write(name, content)),
            None => fs::remove_file(folder.path(name)).unwrap(),
        }
        refused(&[&folder.path("")], causes);
    }
    refused(&[&Folder::new().path("")], &["holds no .pth"]);
    refused(&[&kept("shapes")], &["several models", "v7.pth"]);
}

#[test]
fn a_lora_that_does_not_fit_is_refused() {
    let (lora, peft) = (kept("formats/v7-lora.pth"), kept("formats/v7-lora-peft"));
    let wider = kept("shapes/v7-3heads.pth");
    refused(&[&wider, "--lora", &peft], &["blocks.0.att.key.lora_A", "[4, 128]", "[192, 192]"]);
    refused(&[&wider, "--lora", &lora], &["ln_x.bias", "[128]", "[192]"]);

    let (model, folder) = (kept(V7), Folder::of("formats/v7-lora-peft"));
    refused(&[&model, "--lora", &model], &["no lora_A"]);
    refused(&[&model, "--lora", &peft, "--lora-alpha", "nan"], &["alpha is NaN"]);
    refused(&[&model, "--lora-alpha", "8"], &["without --lora"]);
    for (key, value) in [
        ("use_dora", json!(true)),
        ("alpha_pattern", json!({ "key": 4 })),
        ("lora_bias", json!(true)),
        ("a_variant_of_next_year", json!(0.5)),
        ("use_nora", json!(1)),
        ("peft_type", json!("IA3")),
        ("init_lora_weights", json!("pissa")),
        ("init_lora_weights", json!("lora_ga")),
    ] {
        folder.write("adapter_config.json", json!({ key: value }).to_string());
        refused(&[&model, "--lora", &folder.path("")], &[value.as_str().unwrap_or(key)]);
    }

    let with = |name: &str, causes: &[&str]| {
        let mut tensors = tensors_of("formats/v7-lora.pth");
        tensors.insert(name.into(), Tensor::from_f32(name, &[1], vec![0.]).unwrap());
        refused(&[&model, "--lora", &folder.write("changed", safetensors(&tensors))], causes);
    };
    with("head.lora_A", &["only one of", "head.weight"]);
    with("blocks.3.ln1.bias", &["blocks.3.ln1.bias", "does not have"]);

    folder.write("init_pissa.pth", "");
    refused(&[&model, "--lora", &folder.copy("formats/v7-lora.pth", "rwkv-0.pth")], &["init_pissa.pth", "PiSSA"]);
}
