//! Files as trainers and converters leave them.

use std::collections::BTreeMap;
use std::fs;

use serde_json::json;
use skein_model::{ChatConfig, Checkpoint, Context, Lora, StateFile, Tensor, Tokenizer};

use super::files::{Folder, View, archive, kept, pickled, pickled_dict, safetensors, tensors_of};
use super::{V7, fingerprint, merged};
use crate::support::assert_mentions;
use crate::support::process::run;

const STATE: &str = "states/v7-state.pth";

fn score(tokens: &str, flags: &[&str]) -> Vec<f32> {
    let mut reply = run(&[&["score", "--json", "--tokens", tokens], flags].concat()).json();
    serde_json::from_value(reply["logprobs"].take()).unwrap()
}

fn renamed(fixture: &str, rename: impl Fn(String) -> String) -> BTreeMap<String, Tensor> {
    tensors_of(fixture).into_iter().map(|(name, tensor)| (rename(name), tensor)).collect()
}

/// The pickle of a dict of bf16 tensors, and their storage.
fn state_dict(tensors: &BTreeMap<String, Tensor>) -> (Vec<u8>, Vec<u8>) {
    let mut storage = Vec::new();
    let mut views = Vec::new();
    for (name, tensor) in tensors {
        views.push(View::plain(name, &tensor.desc().shape, storage.len() / 2));
        storage.extend(tensor.bytes());
    }
    (pickled_dict(&views, &storage), storage)
}

fn dict(entries: &[(&str, &[u8])]) -> Vec<u8> {
    let entries = entries.iter().flat_map(|(key, value)| [&pickled(key), *value].concat());
    [&b"}("[..], &entries.collect::<Vec<_>>(), b"u"].concat()
}

/// Checkpoints with the weights among other things. One has a call that would make the folder `trace`.
pub(super) fn nested_checkpoints(trace: &str) -> [Vec<u8>; 3] {
    let (weights, storage) =
        state_dict(&renamed(V7, |name| format!("module.{name}").replace(".att.", "._orig_mod.att.")));
    let call = [&b"cos\nmkdir\n("[..], &pickled(trace), b"tR"].concat();
    let rate = [&b"G"[..], &1e-4f64.to_be_bytes()].concat();
    let settings = [&b"cargparse\nNamespace\n)\x81"[..], &dict(&[("lr", &rate)]), b"b"].concat();
    let moments = dict(&[("state", &pickled_dict(&[View::plain("exp_avg", &[4], 0)], &storage))]);

    let pickles = [
        dict(&[
            ("epoch", b"K\x03"),
            ("optimizer", &moments),
            ("state_dict", &weights),
            ("hyper_parameters", &settings),
        ]),
        dict(&[("ema", &weights), ("module", &weights), ("callback", &call), ("lr", &rate)]),
        dict(&[("run", &dict(&[("my_net", &weights)]))]),
    ];
    pickles.map(|pickle| archive(&pickle, &storage))
}

pub(super) fn transformers_rwkv_folder() -> Folder {
    let changes = [
        ("blocks.0.ln0", "model.embedding_norm"),
        ("blocks.", "model.layers."),
        ("emb.weight", "model.embed_tokens.weight"),
        ("ln_out", "model.norm"),
        ("head.", "lm_head."),
        (".ln1.", ".input_layernorm."),
        (".ln2.", ".post_attention_layernorm."),
        (".att.receptance", ".att.r_proj"),
        (".att.key", ".att.k_proj"),
        (".att.value", ".att.v_proj"),
        (".att.output", ".att.o_proj"),
        (".ln_x.", ".g_norm."),
        (".att.", ".linear_attn."),
        (".ffn.", ".mlp."),
    ];
    let folder = Folder::new();
    let tensors = renamed(V7, |name| changes.iter().fold(name, |name, (from, to)| name.replace(from, to)));
    folder.write("model.safetensors", safetensors(&tensors));
    let config = json!({ "model_type": "rwkv", "architecture_version": "rwkv7", "group_norm_epsilon": 0.00064 });
    folder.write("config.json", config.to_string());
    folder
}

pub(super) fn web_rwkv_lora() -> BTreeMap<String, Tensor> {
    let rename = |(name, tensor): (String, Tensor)| match name.split_once(".lora_") {
        Some((module, "A")) => (format!("{module}.lora.0"), tensor.transpose().unwrap()),
        Some((module, _)) => (format!("{module}.lora.1"), tensor),
        None => (name, tensor),
    };
    tensors_of("formats/v7-lora.pth").into_iter().map(rename).collect()
}

pub(super) fn model_with_merged_state() -> BTreeMap<String, Tensor> {
    tensors_of(V7).into_iter().chain(tensors_of(STATE)).collect()
}

/// The file of a state with token shifts and a trainer's prefix, and the tensors that it stands for.
pub(super) fn full_state(model: &Checkpoint) -> (Vec<u8>, Vec<Tensor>) {
    let mut expected = StateFile::import(fs::read(kept(STATE)).unwrap().into(), model).unwrap().tensors;
    let mut parts = tensors_of("states/v7-state.st");
    for (index, tensor) in expected.iter_mut().enumerate() {
        let name = tensor.desc().name.clone();
        if let Some(block) = name.strip_prefix("state.").and_then(|rest| rest.strip_suffix("_shift")) {
            *tensor = Tensor::from_f32(&name, &[128], vec![index as f32; 128]).unwrap();
            parts.insert(format!("blocks.{block}.ts_state"), tensor.clone());
        }
    }
    let parts = parts.into_iter().map(|(name, tensor)| (format!("_forward_module.{name}"), tensor)).collect();
    (safetensors(&parts), expected)
}

#[test]
fn the_weights_are_found_among_a_trainers_other_things() {
    let folder = Folder::new();
    let trace = folder.path("trace");
    for checkpoint in nested_checkpoints(&trace) {
        assert_eq!(fingerprint(&folder.write("last.ckpt", checkpoint)), fingerprint(&kept(V7)));
    }
    assert!(!fs::exists(trace).unwrap());

    let (weights, storage) = state_dict(&tensors_of(V7));
    let two = folder.write("two.pth", archive(&dict(&[("teacher", &weights), ("student", &weights)]), &storage));
    assert_mentions(run(&["inspect", &two]).error(), &["teacher", "student", "state_dict"]);
}

#[test]
fn a_folder_of_transformers_rwkv_is_the_same_model() {
    let folder = transformers_rwkv_folder();
    assert_eq!(fingerprint(&folder.path("")), fingerprint(&kept(V7)));

    folder.copy("templates/plain.jinja", "chat_template.jinja");
    let model = Checkpoint::open(&folder.path("")).unwrap();
    assert!(ChatConfig::for_model(&model, None).unwrap().template.is_some());
}

/// The values are the author's package's, on weights that were merged in PyTorch.
#[test]
fn a_nora_is_merged_with_its_columns_normalised() {
    const EXPECTED: [f32; 7] = [-9.9323, -7.9955, -7.95, -7.7741, -6.2098, -11.9936, -10.0877];
    let scores = score("73,118,54,49,76,106,98,95", &["--model", &kept(V7), "--lora", &kept("formats/v7-nora")]);
    assert_eq!(scores.len(), EXPECTED.len());
    assert!(scores.iter().zip(EXPECTED).all(|(ours, theirs)| (ours - theirs).abs() < 1e-3), "{scores:?}");
}

#[test]
fn web_rwkvs_layout_of_a_lora_gives_the_same_model() {
    let tensors = web_rwkv_lora();
    assert!(tensors.contains_key("blocks.0.att.key.lora.0"));
    let folder = Folder::new();
    let lora = folder.write("lora.st", safetensors(&tensors));
    assert_eq!(merged(&kept(V7), &lora).fingerprint(), merged(&kept(V7), &kept("formats/v7-lora.pth")).fingerprint());
    assert!(Lora::open(&lora).unwrap().alpha().is_none());
}

#[test]
fn a_model_starts_from_the_tuned_state_that_is_merged_into_it() {
    let folder = Folder::new();
    let mut tensors = model_with_merged_state();
    let model = folder.write("merged.safetensors", safetensors(&tensors));
    let tokens = "5,80,33,101,7,250";
    let with_state = score(tokens, &["--model", &kept(V7), "--state", &kept(STATE)]);
    assert_eq!(score(tokens, &["--model", &model, "--workers", "2"]), with_state);
    assert_ne!(score(tokens, &["--model", &kept(V7)]), with_state);
    assert_ne!(fingerprint(&model), fingerprint(&kept(V7)));

    tensors.remove("blocks.1.att.time_state");
    let partial = folder.write("partial.safetensors", safetensors(&tensors));
    assert_mentions(run(&["inspect", &partial]).error(), &["blocks.1.att.time_state"]);
}

#[test]
fn a_full_state_has_its_token_shifts_and_may_have_a_trainers_prefix() {
    let model = Checkpoint::open(&kept(V7)).unwrap();
    let (file, expected) = full_state(&model);
    let state = StateFile::import(file.into(), &model).unwrap();
    assert_eq!((state.tensors, state.context), (expected, Context::default()));
}

/// A shell's count of the bytes that it has read takes in those of the commands that it has waited for.
#[cfg(target_os = "linux")]
#[test]
fn inspect_reads_only_a_files_index() {
    let bytes_read = |model: &str| {
        let script = r#""$0" inspect "$1" >/dev/null && grep rchar /proc/$$/io"#;
        let mut shell = std::process::Command::new("sh");
        let printed = shell.args(["-c", script, env!("CARGO_BIN_EXE_skein"), model]).output().unwrap().stdout;
        str::from_utf8(&printed).unwrap().trim_start_matches("rchar:").trim().parse::<u64>().unwrap()
    };
    let (folder, without_a_file) = (Folder::new(), bytes_read("random:0.1b"));
    let [nested, ..] = nested_checkpoints("trace");
    let files = [
        kept("formats/v6-f16.gguf"),
        folder.write("last.ckpt", nested),
        folder.write("v7.safetensors", safetensors(&tensors_of(V7))),
    ];
    for file in files {
        let (read, size) = (bytes_read(&file) - without_a_file, fs::metadata(&file).unwrap().len());
        assert!(read > 0 && read < size / 3, "{file}: {read} of {size} bytes");
    }
}

#[test]
fn ai00s_vocabulary_is_read() {
    let folder = Folder::new();
    let path = folder.write("rwkv_vocab.json", "\u{feff}{\r\n \"1\": \"a\", \"10\": \"é\", \"2\": [228, 10] }");
    assert_eq!(Tokenizer::open(&path).unwrap().encode(b"\xc3\xa9a\xe4\n").unwrap(), [10, 1, 2]);
    assert_eq!(Tokenizer::open(&folder.path("")).unwrap().end_of_text(), Some(0));
    let bad = folder.write("bad.json", r#"{"1": [256]}"#);
    assert_mentions(run(&["tokenize", "--tokenizer", &bad, "a"]).error(), &["ai00", "list of its bytes"]);
}

#[test]
fn a_gguf_may_be_in_parts_or_joined_again() {
    let whole = fingerprint(&kept("formats/v7-q8_0.gguf"));
    let folder = Folder::new();
    let names = super::gguf::write_parts(&folder, 3);
    for path in [folder.path(""), folder.path(&names[0]), folder.path(&names[2])] {
        assert_eq!(fingerprint(&path), whole);
    }
    fs::rename(folder.path(&names[1]), folder.path("other.gguf")).unwrap();
    assert_mentions(run(&["inspect", &folder.path(&names[0])]).error(), &[&names[1], "is missing"]);
    assert_mentions(run(&["inspect", &folder.path("other.gguf")]).error(), &["one of 3 parts"]);
    fs::copy(folder.path(&names[2]), folder.path(&names[1])).unwrap();
    assert_mentions(run(&["inspect", &folder.path(&names[0])]).error(), &[&names[1], "not the part"]);

    let folder = Folder::new();
    let joined = &super::gguf::write_parts(&folder, 0)[0];
    assert_eq!(fingerprint(&folder.path(joined)), whole);
}

#[test]
fn a_quantised_gguf_is_held_in_int8_unless_told_otherwise() {
    let model = format!("--model={}", kept("formats/v7-q8_0.gguf"));
    let command = ["score", "--json", "--tokens", "5,80,33", &model];
    let [default, int8, none] =
        [&[][..], &["--quant=int8"], &["--quant=none"]].map(|quant| run(&[&command, quant].concat()));
    assert!(default.json() == int8.json() && default.json() != none.json());
    assert_mentions(&default.stderr, &["int8", "--quant none"]);
    assert!(!int8.stderr.contains("--quant") && !none.stderr.contains("--quant"));
}
