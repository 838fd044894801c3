//! RWKV6Qwen2, ARWKV and RWKV-7a, against what llama.cpp and the author's package computed.

use std::fs;

use serde::Deserialize;
use serde_json::{Value, json};
use skein_model::reference::{self, relative_error};
use skein_model::{Checkpoint, Tensor, Weights, read_tensors};
use skein_sdk::v1::generate_request::Prompt;
use skein_sdk::v1::{GenerateRequest, ScoreRequest, TokenIds, score_request};
use skein_worker::Device;

use super::files::{Folder, fixture, kept, safetensors, tensors_of};
use super::{V7, fingerprint, merged};
use crate::support::pipeline::Pipeline;
use crate::support::pool::{Pool, Reading, seeded};
use crate::support::process::{run, serve};
use crate::support::replies::uncached;
use crate::support::states::{COLD, create, named, probe};
use crate::support::{assert_mentions, device_flags, external, greedy};

on_every_backend!(logits_match_split_and_unsplit + wgpu, a_server_scores_and_generates_as_expected + wgpu);

const QRWKV: &str = "variants/rwkv6qwen2";
const ARWKV: &str = "variants/arwkv";
const V7A: &str = "variants/v7a.pth";

/// A case's name, its model, and whose expected values it has.
const CASES: [(&str, &str, &str); 7] = [
    ("rwkv6qwen2", QRWKV, "rwkv6qwen2"),
    ("rwkv6qwen2-gguf", "variants/rwkv6qwen2-f16.gguf", "rwkv6qwen2"),
    ("rwkv6qwen2-4heads", QRWKV, "rwkv6qwen2-4heads"),
    ("arwkv", ARWKV, "arwkv"),
    ("arwkv-nonorm", "variants/arwkv-nonorm-f16.gguf", "arwkv-nonorm"),
    ("v7a", V7A, "v7a"),
    ("nora", V7, "nora"),
];

struct Case {
    name: &'static str,
    /// The options that open the model.
    flags: Vec<String>,
    model: Checkpoint,
    prompts: Vec<Expected>,
    /// After each prompt.
    logits: Vec<Vec<f32>>,
    /// It holds the model, if that is no fixture as it stands.
    _copy: Option<Folder>,
}

#[derive(Deserialize)]
struct Expected {
    prompt_ids: Vec<u32>,
    /// The first token has none.
    prompt_logprobs: Vec<Option<f32>>,
    greedy_ids: Vec<u32>,
}

impl Case {
    fn open((name, model, expected): (&'static str, &str, &str)) -> Option<Self> {
        let mut path = fixture(model)?;
        let mut copy = None;
        if name == "rwkv6qwen2-4heads" {
            let folder = copy.insert(Folder::of(model));
            folder.copy(&format!("variants/{name}.config.json"), "config.json");
            path = folder.path("");
        }
        let mut flags = vec![format!("--model={path}")];
        let model = if name == "nora" {
            let lora = fixture("variants/nora")?;
            flags.push(format!("--lora={lora}"));
            merged(&path, &lora)
        } else {
            Checkpoint::open(&path).unwrap()
        };

        let read = |ending: &str| Some(fs::read(fixture(&format!("variants/{expected}.{ending}"))?).unwrap());
        let mut values: Value = serde_json::from_slice(&read("json")?).unwrap();
        let prompts: Vec<Expected> = serde_json::from_value(values["prompts"].take()).unwrap();
        let logits = read_tensors(read("logits.safetensors")?.into()).unwrap();
        let logits = (0..prompts.len()).map(|index| logits[&format!("logits.{index}")].to_f32()).collect();
        assert!(!prompts.is_empty());
        Some(Self { name, flags, model, prompts, logits, _copy: copy })
    }
}

fn cases() -> impl Iterator<Item = Case> {
    CASES.into_iter().filter_map(Case::open)
}

/// A copy of a folder, with some of its settings changed.
fn with_settings(fixture: &str, changes: Value) -> Folder {
    let folder = Folder::of(fixture);
    let mut config: Value = serde_json::from_slice(&fs::read(folder.path("config.json")).unwrap()).unwrap();
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    folder.write("config.json", config.to_string());
    folder
}

/// Rewrites a folder's weights without the tensors whose names hold any of these.
fn remove_tensors(folder: &Folder, parts: &[&str]) {
    let mut tensors = read_tensors(fs::read(folder.path("model.safetensors")).unwrap().into()).unwrap();
    tensors.retain(|name, _| !parts.iter().any(|part| name.contains(part)));
    folder.write("model.safetensors", safetensors(&tensors));
}

#[track_caller]
fn refused(path: &str, causes: &[&str]) {
    assert_mentions(&Checkpoint::open(path).err().expect("it is refused").to_string(), causes);
}

#[test]
fn the_cases_are_those_of_the_manifest() {
    let Some(manifest) = external("variants/manifest.json") else { return };
    let manifest: Value = serde_json::from_slice(&fs::read(manifest).unwrap()).unwrap();
    let listed = manifest["cases"].as_array().unwrap();
    assert_eq!(listed.len(), CASES.len());
    for (listed, case) in listed.iter().zip(cases()) {
        let shape = case.model.shape();
        assert_eq!(
            json!([case.name, shape.version.to_string(), shape.layers, shape.hidden, shape.heads(), shape.head_size]),
            Value::from_iter(["name", "version", "layers", "ffn", "heads", "head_size"].map(|key| listed[key].clone()))
        );
    }
}

#[test]
fn the_reference_matches() {
    for case in cases() {
        let prompts: Vec<_> = case.prompts.iter().map(|prompt| prompt.prompt_ids.clone()).collect();
        let outcome = reference::forward(&case.model, &prompts, 1).unwrap();
        for (logits, expected) in outcome.logits.iter().zip(&case.logits) {
            let error = relative_error(&logits[0], expected);
            assert!(error <= 1e-4, "{}: the logits are off by {error:e}", case.name);
        }
    }
}

/// Each prompt runs on one stage, on a stage for each layer, and on both with its state moved in the middle.
async fn logits_match_split_and_unsplit(device: Device) {
    let limit = if device.backend() == "cpu" { 1e-4 } else { 5e-3 };
    for case in cases() {
        let cuts: Vec<_> = (1..case.model.shape().layers).collect();
        let mut whole = Pipeline::start(&device, &case.model, &[], None).await;
        let mut split = Pipeline::start(&device, &case.model, &cuts, None).await;
        for ((prompt, expected), slot) in case.prompts.iter().zip(&case.logits).zip(0..) {
            let tokens = &prompt.prompt_ids;
            let (start, rest) = tokens.split_at(tokens.len() - 3);
            whole.logits(slot + 4, start, 41).await;
            split.write_state(slot + 4, &whole.read_state(slot + 4).await).await;
            let runs = [
                ("unsplit", whole.logits(slot, tokens, 128).await),
                ("split", split.logits(slot, tokens, 41).await),
                ("moved", split.logits(slot + 4, rest, 1).await),
            ];
            let last = |logits: &[f32]| logits[logits.len() - expected.len()..].to_vec();
            for (run, logits) in &runs {
                let error = relative_error(&last(logits), expected);
                assert!(error <= limit, "{}, {run}: the logits are off by {error:e}", case.name);
                assert!(last(logits) == last(&runs[0].1) || device.backend() != "cpu", "the CPU is not exact");
            }
        }
    }
}

async fn a_server_scores_and_generates_as_expected(device: Device) {
    let limit = if device.backend() == "cpu" { 0.005 } else { 0.03 };
    for case in cases() {
        for workers in ["1", "2"] {
            let mut args = [device_flags(&device), ["--workers", workers, "--prefill-chunk", "64"]].concat();
            args.extend(case.flags.iter().map(String::as_str));
            let (_server, client) = serve(&args).await;
            for expected in &case.prompts {
                let context = format!("{} on {workers} workers", case.name);
                let prompt = TokenIds { ids: expected.prompt_ids.clone() };
                let request = greedy(Prompt::Tokens(prompt.clone()), expected.greedy_ids.len() as u32);
                let reply = client.generate(GenerateRequest { ignore_end_of_text: true, ..request }).await.unwrap();
                assert_eq!(reply.tokens, expected.greedy_ids, "{context}");

                let input = Some(score_request::Input::Tokens(prompt));
                let logprobs = client.score(ScoreRequest { input, ..Default::default() }).await.unwrap().logprobs;
                assert_eq!(logprobs.len() + 1, expected.prompt_logprobs.len());
                for (found, wanted) in logprobs.iter().zip(expected.prompt_logprobs.iter().flatten()) {
                    assert!((found - wanted).abs() <= limit, "{context}: {found} for {wanted}");
                }
            }
        }
    }
}

#[tokio::test]
async fn states_and_the_prefix_cache_change_no_output() {
    const DOCUMENT: &str = "It is a truth universally acknowledged, that a single man in possession of a good fortune";
    for path in [QRWKV, ARWKV, V7A].map(kept) {
        let model = ["--model", &path, "--tokenizer", "bytes", "--quant", "int8"];
        let (_warm, warm) = serve(&[&model[..], &["--workers", "2"]].concat()).await;
        let (_cold, cold) = serve(&[&model[..], COLD].concat()).await;
        let longer = format!("{DOCUMENT}, must be");
        let expected = cold.generate(probe("", &longer)).await.unwrap();

        warm.generate(probe("", DOCUMENT)).await.unwrap();
        let cached = warm.generate(probe("", &longer)).await.unwrap();
        assert!(cached.usage.unwrap().cached_tokens as usize >= DOCUMENT.len() - 1, "{path}");
        assert_eq!(uncached(cached), expected, "{path}");

        let file = warm.export_state(&create(&warm, "", DOCUMENT).await).await.unwrap();
        let state = cold.import_state(file, named("moved")).await.unwrap();
        assert_eq!(uncached(cold.generate(probe(&state.id, ", must be")).await.unwrap()), expected, "{path}");
    }
}

/// These workers fetch their weights over the network.
#[tokio::test]
async fn a_stream_survives_the_death_of_a_stage() {
    for path in [QRWKV, ARWKV, V7A].map(kept) {
        let flags = ["--model", &path, "--tokenizer", "bytes", "--stages", "2", "--snapshot-interval", "50"];
        let mut pool = Pool::start(3, &flags, &[]).await;
        let witness = Reading::start(&pool.client, seeded(1, 65_536), 180).await;
        drop(pool.take_stage(1).await);
        pool.until("it has failed over", |status| status.ready && status.totals.unwrap().failovers == 1).await;
        pool.assert_unharmed(witness).await;
    }
}

#[test]
fn a_setting_that_is_not_implemented_is_refused_by_name() {
    let settings = [
        (QRWKV, "use_tokenshift", json!(false)),
        (QRWKV, "gate_rank_type", json!(2)),
        (QRWKV, "balance_state", json!(false)),
        (QRWKV, "groupnorm_att", json!(true)),
        (QRWKV, "use_rope", json!(true)),
        (QRWKV, "attention_bias", json!(false)),
        (QRWKV, "attention_output_bias", json!(true)),
        (QRWKV, "head_dim", json!(64)),
        (QRWKV, "num_attention_heads", Value::Null),
        (QRWKV, "num_key_value_heads", json!(2)),
        (QRWKV, "hidden_act", json!("gelu")),
        (QRWKV, "rms_norm_eps", json!("small")),
        (ARWKV, "wkv_version", json!(6)),
        (ARWKV, "wkv_use_vfirst", json!(false)),
        (ARWKV, "wkv_layers", json!([0, 2])),
        (ARWKV, "wkv_has_gate", json!(false)),
        (ARWKV, "wkv_has_group_norm", json!(false)),
        (ARWKV, "head_size_divisor", json!(4)),
    ];
    for (fixture, key, value) in settings {
        refused(&with_settings(fixture, json!({ key: value })).path(""), &[key]);
    }
    refused(&with_settings(ARWKV, json!({ "rms_norm_eps": 0 })).path(""), &["epsilon"]);
    refused(&with_settings(ARWKV, json!({ "tie_word_embeddings": false })).path(""), &["head.weight", "missing"]);
    refused(&with_settings(QRWKV, json!({ "model_type": "rwkv_hybrid" })).path(""), &["ARWKV", "RWKV6Qwen2"]);
    refused(&Folder::new().copy(&format!("{QRWKV}/model.safetensors"), "alone"), &["RWKV6Qwen2", "config.json"]);
}

#[test]
fn hybrids_and_later_designs_are_refused_by_name() {
    refused(&with_settings(ARWKV, json!({ "model_type": "rwkv7qwen2" })).path(""), &["rwkv7qwen2"]);
    let hybrid = Folder::of(QRWKV);
    remove_tensors(&hybrid, &["layers.1.self_attn.time_", "layers.1.self_attn.gate"]);
    refused(&hybrid.path(""), &["layer 1 has softmax attention", "hybrids"]);

    for (name, family) in [("blocks.0.qkv.k_emb.weight", "RWKV-7b"), ("blocks.0.rosa.emb", "RWKV-8")] {
        let mut tensors = tensors_of(V7A);
        tensors.insert(name.into(), Tensor::from_f32(name, &[1], vec![0.]).unwrap());
        refused(&Folder::new().write("later", safetensors(&tensors)), &[family]);
    }
}

/// No oracle has run such a model. A gate of constant 1 must give the same.
#[test]
fn an_arwkv_may_have_no_gate() {
    let without = with_settings(ARWKV, json!({ "wkv_has_gate": false }));
    remove_tensors(&without, &[".x_g", ".g1", ".g2"]);

    // The 16 sigmoids of zero add up to 8.
    let mut tensors = tensors_of(&format!("{ARWKV}/model.safetensors"));
    for (name, tensor) in tensors.iter_mut().filter(|(name, _)| name.ends_with(".g1") || name.ends_with(".g2")) {
        let value = if name.ends_with(".g1") { 0. } else { 1. / 8. };
        *tensor = Tensor::from_f32(name, &tensor.desc().shape, vec![value; 16 * 128]).unwrap();
    }
    let constant = Folder::of(ARWKV);
    constant.write("model.safetensors", safetensors(&tensors));

    let [without, constant] = [without, constant]
        .map(|folder| run(&["score", "--json", "--tokens", "5,9,200,17", "--model", &folder.path("")]).json());
    assert_eq!(without["logprobs"].as_array().unwrap().len(), 3);
    assert_eq!(without, constant);
}

#[test]
fn settings_that_change_the_maths_change_the_fingerprint() {
    let own = fingerprint(&kept(QRWKV));
    let with = |changes| fingerprint(&with_settings(QRWKV, changes).path(""));
    assert_eq!(with(json!({ "max_position_embeddings": 5 })), own);
    assert_ne!(with(json!({ "rms_norm_eps": 1e-5 })), own);
    assert_ne!(with(json!({ "num_attention_heads": 4, "num_key_value_heads": 2 })), own);
}

#[test]
fn the_largest_shapes_are_described_and_placed_with_their_wide_states() {
    let model = run(&["inspect", "--json", "random:qrwkv-32b"]).json();
    let sizes =
        ["layers", "width", "hidden", "heads", "kv_heads", "head_size", "vocab_size"].map(|key| model[key].clone());
    assert_eq!(Value::from_iter(sizes), json!([64, 5120, 27_648, 40, 8, 128, 152_064]));

    let plan = |gpus: &str, flags: &[&str]| {
        run(&[&["plan", "--json", "--model", "random:qrwkv-72b", "--cache-slots", "0", "--gpus", gpus], flags].concat())
    };
    let bytes = |slots: &str| {
        let plan = plan("4x48GiB", &["--slots", slots]).json();
        let stages = plan["pipelines"][0]["stages"].as_array().unwrap();
        assert_eq!((stages.len(), &stages[3]["layers"][1]), (4, &json!(80)));
        stages.iter().map(|stage| stage["bytes"].as_u64().unwrap()).sum::<u64>()
    };
    // In each layer, a slot has 64 heads of 128 × 128 in f16, and one token shift. Its sampler takes less than 3 MiB.
    let state = 80 * (64 * 128 * 128 * 2 + 8192 * 4);
    let slot = (bytes("33") - bytes("1")) / 32;
    assert!((state..state + (3 << 20)).contains(&slot), "{slot} bytes for a state of {state}");
    assert_mentions(plan("3x24GiB", &["--quant", "int8"]).error(), &["lack"]);
    assert!(plan("4x48GiB", &["--quant", "fp8", "--slots", "1"]).json()["pipelines"][0]["stages"].is_array());
}
