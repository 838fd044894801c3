//! Every layout, tokenizer and LoRA, as people download them.

mod bad_files;
mod changed_files;
mod families;
mod files;
mod gguf;
mod mutations;
mod templates;
mod trainers;

use std::fs;

use serde_json::{Value, json};
use skein_model::{Checkpoint, Lora, Tensor, Tokenizer, Weights, listing, read_tensors};
use skein_worker::Device;

use crate::conformance::{Case, check_client_api, limits};
use crate::support::models::ids;
use crate::support::pipeline::Pipeline;
use crate::support::process::{run, run_with, skein};
use crate::support::{assert_mentions, external};
use files::{Folder, View, archive_in_order, fixture, kept, pickled_dict, pth, safetensors, tensors_of};

on_every_backend!(every_layout_and_lora_matches_split_and_unsplit + wgpu, a_server_of_each_matches);

/// A model, a LoRA for it, and whose expected values it has.
const CASES: [(&str, Option<&str>, &str); 10] = [
    ("formats/v4-hf", None, "shapes/v4"),
    ("formats/v6.st", None, "shapes/v6"),
    ("formats/v6-f16.gguf", None, "shapes/v6"),
    ("formats/v7.st", None, "shapes/v7"),
    ("formats/v7-f16.gguf", None, "shapes/v7"),
    ("formats/v7-fla", None, "shapes/v7"),
    ("formats/v7-hf", None, "shapes/v7"),
    ("formats/v7-q8_0.gguf", None, "formats/v7-q8_0"),
    (V7, Some("formats/v7-lora.pth"), "formats/v7-lora"),
    (V7, Some("formats/v7-lora-peft"), "formats/v7-lora-peft"),
];

const V7: &str = "shapes/v7.pth";

fn fingerprint(path: &str) -> [u8; 32] {
    Checkpoint::open(path).unwrap().fingerprint().unwrap()
}

fn merged(model: &str, lora: &str) -> Checkpoint {
    let lora = Lora::open(lora).unwrap();
    Checkpoint::open(model).unwrap().merged(&lora, lora.alpha().unwrap_or(32.)).unwrap()
}

fn cases() -> impl Iterator<Item = Case> {
    CASES.into_iter().filter_map(|(model, lora, expected)| {
        let (path, lora) = (fixture(model)?, lora.map(kept));
        let lora_flag = lora.as_ref().map(|lora| format!("--lora={lora}"));
        Some(Case {
            flags: [format!("--model={path}"), "--quant=none".into()].into_iter().chain(lora_flag).collect(),
            model: lora.map_or_else(|| Checkpoint::open(&path).unwrap(), |lora| merged(&path, &lora)),
            expected: fs::read(kept(&format!("{expected}.expected.safetensors"))).unwrap(),
        })
    })
}

async fn every_layout_and_lora_matches_split_and_unsplit(device: Device) {
    for case in cases() {
        for cuts in [&[][..], &[1, 2]] {
            let mut pipeline = Pipeline::start(&device, &case.model, cuts, None).await;
            let logits = pipeline.logits(0, &case.get("tokens"), 41).await;
            case.check_logits(&logits, limits(&device), &format!("cuts {cuts:?}"));
        }
    }
}

async fn a_server_of_each_matches(device: Device) {
    for case in cases() {
        check_client_api(&case, &device, &[("1", "96"), ("3", "32")]).await;
    }
}

#[test]
fn the_cases_are_those_of_the_manifest() {
    let Some(manifest) = external("manifest.json") else { return };
    let manifest: Value = serde_json::from_slice(&fs::read(manifest).unwrap()).unwrap();
    let mut listed = manifest["cases"].as_array().unwrap().clone();
    listed.retain(|case| case["name"].as_str().unwrap().starts_with("formats-") && case["initial_state"].is_null());
    assert_eq!(listed.len(), CASES.len());
    for (model, lora, expected) in CASES {
        let ours = json!([model, lora, format!("{expected}.expected.safetensors")]);
        assert!(listed.iter().any(|case| json!([case["model"], case["lora"], case["expected"]]) == ours), "{ours}");
    }
}

#[test]
fn a_model_has_one_fingerprint_in_every_lossless_layout() {
    for (model, lora, expected) in CASES {
        let Some(path) = fixture(model) else { continue };
        match lora {
            Some(lora) => assert_ne!(merged(&path, &kept(lora)).fingerprint().unwrap(), fingerprint(&path)),
            None if model.contains("q8_0") => assert_ne!(fingerprint(&path), fingerprint(&kept(V7))),
            // Its converter halved some matrices in f16, which rounded three of the smallest values.
            None if model.ends_with("v6-f16.gguf") => {}
            None => assert_eq!(fingerprint(&path), fingerprint(&kept(&format!("{expected}.pth"))), "{model}"),
        }
    }
}

#[test]
fn a_training_checkpoint_may_hold_views_of_one_storage_in_either_byte_order() {
    let (mut storage, mut views) = (vec![0; 6], Vec::new());
    for (name, tensor) in tensors_of(V7) {
        let mut view = View::plain(&format!("_forward_module.{name}"), &tensor.desc().shape, storage.len() / 2);
        if let [rows, _] = view.shape[..] {
            view.strides = vec![1, rows];
            storage.extend(tensor.transpose().unwrap().bytes());
        } else {
            storage.extend(tensor.bytes());
        }
        views.push(view);
    }
    let folder = Folder::new();
    assert_eq!(fingerprint(&folder.write("views.pth", pth(&views, &storage))), fingerprint(&kept(V7)));

    storage.chunks_mut(2).for_each(<[u8]>::reverse);
    let big_endian = archive_in_order(&pickled_dict(&views, &storage), &storage, "big");
    assert_eq!(read_tensors(big_endian.clone().into()).unwrap().len(), views.len());
    assert_eq!(fingerprint(&folder.write("big.pth", big_endian)), fingerprint(&kept(V7)));
}

#[test]
fn older_and_rarer_spellings_are_the_same_model() {
    let folder = Folder::new();
    let respelt = |source, changes: &[(&str, &str)]| {
        let rename = |name| changes.iter().fold(name, |name: String, (from, to)| name.replace(from, to));
        let tensors = tensors_of(source).into_iter().map(|(name, tensor)| (rename(name), tensor)).collect();
        assert_eq!(fingerprint(&folder.write("respelt", safetensors(&tensors))), fingerprint(&kept(source)));
    };
    respelt("shapes/v5.2.pth", &[("time_faaaa", "time_first")]);
    respelt("shapes/v5.2.pth", &[("blocks", "rwkv.blocks"), (".att.", ".attention."), ("mix_g", "mix_gate")]);

    let mut tensors = tensors_of(V7);
    for layer in 0..3 {
        let mixes = "rwkvag".chars().flat_map(|letter| tensors.remove(&format!("blocks.{layer}.att.x_{letter}")));
        let stack = Tensor::from_f32("x_x", &[6, 128], mixes.flat_map(|mix| mix.to_f32()).collect()).unwrap();
        tensors.insert(format!("model.layers.{layer}.attn.x_x"), stack);
    }
    assert_eq!(fingerprint(&folder.write("stacked", safetensors(&tensors))), fingerprint(&kept(V7)));
}

#[test]
fn names_do_not_matter() {
    let folder = Folder::new();
    let renamed = [
        (V7, "my model.gguf"),
        (V7, "a folder/ONLY.PTH"),
        ("formats/v6-f16.gguf", "模型.safetensors"),
        ("formats/v4-hf/model.safetensors", "no extension"),
    ];
    for (source, name) in renamed {
        let model = run(&["inspect", "--json", &folder.copy(source, name)]).json();
        assert_eq!(model["name"], name.rsplit('/').next().unwrap());
        assert_eq!(fingerprint(&folder.path(name)), fingerprint(&kept(source)));
    }
    folder.write("a folder/._ONLY.PTH", "left by macOS");
    folder.write("a folder/training_args.bin", "left by a trainer");
    assert_eq!(run(&["inspect", "--json", &folder.path("a folder/")]).json()["name"], "a folder");
    for part in ["model.safetensors.index.json", "model-00002-of-00003.safetensors"] {
        assert_eq!(fingerprint(&kept(&format!("formats/v7-fla/{part}"))), fingerprint(&kept(V7)));
    }
}

#[test]
fn alpha_scales_a_lora() {
    let (model, folder) = (kept(V7), Folder::new());
    let score = |flags: &[&str]| {
        let finished = run(&[&["score", "--json", "--tokens", "1,2,3", "--model", &model], flags].concat());
        (finished.json(), finished.stderr.contains("does not store its alpha"))
    };
    let (peft, pth) = (kept("formats/v7-lora-peft"), kept("formats/v7-lora.pth"));
    assert_eq!(score(&["--lora", &peft, "--lora-alpha", "0"]), score(&[]));
    assert!(score(&["--lora", &pth]).1 && !score(&["--lora", &pth, "--lora-alpha", "32"]).1);

    // The rank is 4, so rsLoRA's root of it doubles the strength.
    let weights = folder.copy("formats/v7-lora-peft/adapter_model.safetensors", "adapter_model.safetensors");
    folder.write("adapter_config.json", json!({ "lora_alpha": 6, "use_rslora": true }).to_string());
    assert_eq!(merged(&model, &weights).fingerprint(), merged(&model, &peft).fingerprint());
}

#[test]
fn a_lora_may_save_one_of_flas_low_rank_pairs_whole() {
    let mut tensors = tensors_of("formats/v7-lora-peft/adapter_model.safetensors");
    for shard in 1..=3 {
        let own = tensors_of(&format!("formats/v7-fla/model-0000{shard}-of-00003.safetensors"));
        let pair = own.into_iter().filter(|(name, _)| name.starts_with("model.layers.0.attn.w_lora."));
        tensors.extend(pair.map(|(name, tensor)| (format!("base_model.model.{name}"), tensor)));
    }
    assert!(tensors.keys().any(|name| name.ends_with("w_lora.lora.0.weight")));
    let folder = Folder::of("formats/v7-lora-peft");
    let with_pair = folder.write("adapter_model.safetensors", safetensors(&tensors));
    let fla = kept("formats/v7-fla");
    assert_eq!(merged(&fla, &with_pair).fingerprint(), merged(&fla, &kept("formats/v7-lora-peft")).fingerprint());
}

#[test]
fn a_trainers_checkpoint_is_a_folders_model_only_if_it_has_no_other() {
    assert_eq!(listing::entry(&["last.ckpt", "rwkv-final.pth"]), Ok("rwkv-final.pth"));
    assert_eq!(listing::entry(&["last.ckpt", "notes.txt"]), Ok("last.ckpt"));
}

#[test]
fn many_views_that_each_span_the_whole_file_are_refused() {
    const VALUES: usize = 1 << 20;
    let mut views = Vec::from_iter((0..1000).map(|index| View::plain(&format!("t{index}"), &[2], 0)));
    for view in &mut views {
        view.strides = vec![VALUES - 1];
    }
    let file = Folder::new();
    let path = file.write("views.pth", pth(&views, &vec![0; 2 * VALUES]));
    assert_mentions(&Checkpoint::open(&path).err().unwrap().to_string(), &["is damaged"]);
}

#[test]
fn a_tokenizer_is_found_inside_or_beside_the_model() {
    let text = "Héllo\t\t\t\n";
    let expected = [ids("Héllo"), vec![257, 258]].concat();
    let models = ["formats/v7-hf", "formats/v7-hf/model.safetensors", "formats/v7-fla"].map(external);
    for model in models.into_iter().flatten().chain([kept("formats/v6-f16.gguf").into()]) {
        let model = Checkpoint::open(model.to_str().unwrap()).unwrap();
        let tokenizer = Tokenizer::for_model(&model, None).unwrap().unwrap();
        assert_eq!((tokenizer.encode(text.as_bytes()).unwrap(), tokenizer.end_of_text()), (expected.clone(), Some(0)));
        assert!((0..=255).all(|byte| tokenizer.piece(u32::from(byte) + 1) == [byte]), "{}", model.name());
        assert_eq!((tokenizer.piece(0).len(), model.shape().vocab), (0, 259));
    }
}

#[test]
fn files_beside_a_lone_model_count_only_if_they_fit() {
    let folder = Folder::new();
    let model = folder.copy(V7, "v7.pth");
    let tokenizer = || run(&["inspect", "--json", &model]).json()["tokenizer"].clone();
    folder.write("tokenizer.json", "{");
    folder.write("rwkv_vocab_small.txt", "1 'a' 1\n");
    assert_eq!(tokenizer(), Value::Null);
    folder.write("my_vocab.txt", "\u{feff}1 'a' 1\r\n\r\n258 'aa' 2\r\n");
    assert_eq!(tokenizer(), "my_vocab.txt");

    let short = folder.write("short", "1 'a' 1\n254 'aa' 2\n");
    assert_eq!(run(&["tokenize", "--model", &model, "--tokenizer", &short, "aaa"]).stdout, "254,1\n");

    let mut in_place = skein(&["tokenize", "--model", "v7.pth", "aaa"]);
    let finished = run_with(in_place.current_dir(folder.path("")), b"");
    assert_eq!(finished.stdout, "258,1\n");
}
