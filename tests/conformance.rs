//! Skein against what the model author's own package computed, through gRPC.

use std::path::PathBuf;

use safetensors::SafeTensors;
use serde_json::Value;
use skein_model::reference::{self, relative_error};
use skein_model::{Checkpoint, DType, Tensor, Tokenizer, Version, Weights};
use skein_sdk::v1::TokenIds;
use skein_sdk::v1::generate_request::Prompt;
use skein_sdk::v1::{GenerateRequest, ScoreRequest, score_request};
use skein_worker::Device;

use crate::support::pipeline::Pipeline;
use crate::support::process::serve;
use crate::support::{device_flags, external, greedy, is_software};

on_every_backend!(every_cut_and_chunk_size_matches + wgpu, a_state_continues_on_another_split, the_client_api_matches);

pub(crate) struct Case {
    /// The options that open the model.
    pub(crate) flags: Vec<String>,
    pub(crate) model: Checkpoint,
    pub(crate) expected: Vec<u8>,
}

/// Relative errors: of all logits, and of one position's logits or one state tensor.
#[derive(Clone, Copy)]
pub(crate) struct Limits(f64, f64);

const FP32: Limits = Limits(2e-5, 1e-4);
const FP16: Limits = Limits(5e-3, 1e-2);

pub(crate) fn limits(device: &Device) -> Limits {
    if device.backend() == "cpu" { FP32 } else { FP16 }
}

fn cases() -> Vec<Case> {
    let kept = ["v4", "v5.2", "v6", "v7", "v7-3heads"].map(|name| format!("tests/fixtures/shapes/{name}.pth").into());
    let trained = ["v4", "v5.1", "v5.2", "v7"].map(|name| external(&format!("trained/{name}.pth")));
    let open = |path: PathBuf| Case {
        model: Checkpoint::open(path.to_str().unwrap()).unwrap(),
        expected: std::fs::read(path.with_extension("expected.safetensors")).unwrap(),
        flags: vec![format!("--model={}", path.display())],
    };
    kept.into_iter().chain(trained.into_iter().flatten()).map(open).collect()
}

impl Case {
    pub(crate) fn get<T: bytemuck::Pod>(&self, name: &str) -> Vec<T> {
        bytemuck::pod_collect_to_vec(SafeTensors::deserialize(&self.expected).unwrap().tensor(name).unwrap().data())
    }

    /// The author's package keeps the state of RWKV-5 and 6 as `[head, key, value]`.
    fn state(&self, name: &str) -> Vec<f32> {
        let (values, size) = (self.get::<f32>(name), self.model.shape().head_size);
        if !name.ends_with("wkv") || self.model.shape().version == Version::V7 {
            return values;
        }
        values
            .chunks(size * size)
            .flat_map(|head| (0..size * size).map(|at| head[at % size * size + at / size]))
            .collect()
    }

    /// `logits` are those of the last positions.
    pub(crate) fn check_logits(&self, logits: &[f32], Limits(all, one): Limits, context: &str) {
        let context = format!("{:?}, {context}", self.flags);
        let (expected, vocab) = (self.get::<f32>("logits"), self.model.shape().vocab);
        let expected = &expected[expected.len() - logits.len()..];
        let error = relative_error(logits, expected);
        assert!(!logits.is_empty() && error <= all, "{context}: logits are off by {error:e}");
        for (position, (logits, expected)) in logits.chunks(vocab).zip(expected.chunks(vocab)).enumerate() {
            let error = relative_error(logits, expected);
            assert!(error <= one, "{context}: position {position} is off by {error:e}");
        }
    }

    fn check(&self, logits: &[f32], state: &[Tensor], limits @ Limits(_, one): Limits, context: &str) {
        self.check_logits(logits, limits, context);
        let context = format!("{:?}, {context}", self.flags);
        assert_eq!(state.len(), self.model.shape().state_tensors(0).len() * self.model.shape().layers);
        for tensor in state {
            let expected = self.state(&tensor.desc().name);
            let length = expected.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
            let error = relative_error(&tensor.to_f32(), &expected);
            assert!(error * length <= one * length + 1e-5, "{context}: {tensor:?} is off by {error:e}");
        }
    }
}

#[test]
fn the_reference_matches() {
    for case in cases() {
        let outcome = reference::forward(&case.model, &[case.get("tokens")], usize::MAX).unwrap();
        case.check(&outcome.logits[0].concat(), &outcome.states[0], FP32, "reference");
    }
}

async fn every_cut_and_chunk_size_matches(device: Device) {
    for case in cases() {
        let (tokens, layers) = (case.get::<u32>("tokens"), case.model.shape().layers);
        let splits = [vec![], (1..layers).collect()].into_iter().chain((1..layers.min(3)).map(|cut| vec![cut]));
        let mut first = None;
        let (runs, sizes): (_, &[_]) =
            if is_software(&device) { (2, &[3]) } else { (usize::MAX, &[1, 3, 7, 16, 41, 96]) };
        for (cuts, state_dtype) in splits.map(|cuts| (cuts, None)).chain([(vec![], Some(DType::F32))]).take(runs) {
            let mut pipeline = Pipeline::start(&device, &case.model, &cuts, state_dtype).await;
            let chunks = if first.is_none() { sizes } else { &[[41, 7][cuts.len() % 2]] };
            for (&chunk, slot) in chunks.iter().zip(0..) {
                let logits = pipeline.logits(slot, &tokens, chunk).await;
                let context = format!("cuts {cuts:?}, chunks of {chunk}, state {state_dtype:?}");
                case.check(&logits, &pipeline.read_state(slot).await, limits(&device), &context);
                let is_exact = *first.get_or_insert(logits.clone()) == logits;
                assert!(is_exact || device.backend() != "cpu", "{context}: the CPU is not exact");
            }
        }
    }
}

async fn a_state_continues_on_another_split(device: Device) {
    for case in cases() {
        let tokens = case.get::<u32>("tokens");
        let mut before = Pipeline::start(&device, &case.model, &[1], None).await;
        before.logits(2, &tokens[..40], 40).await;
        let mut after = Pipeline::start(&device, &case.model, &[2], None).await;
        after.write_state(5, &before.read_state(2).await).await;
        let logits = after.logits(5, &tokens[40..], 9).await;
        case.check(&logits, &after.read_state(5).await, limits(&device), "moved state");
    }
}

async fn the_client_api_matches(device: Device) {
    for case in cases() {
        check_client_api(&case, &device, &[("1", "96"), ("2", "5"), ("3", "32")]).await;
    }
}

/// Runs a server for each number of workers, with its size of prompt chunks.
pub(crate) async fn check_client_api(case: &Case, device: &Device, splits: &[(&str, &str)]) {
    let (tokens, vocab) = (case.get::<u32>("tokens"), case.model.shape().vocab);
    let expected = case.get::<f32>("logits");
    // A greedy choice is only bound to match while its lead is more than twice the error of a logit.
    let logits = Pipeline::start(device, &case.model, &[], None).await.logits(0, &tokens, 96).await;
    let slack = 2. * logits.iter().zip(&expected).map(|(a, b)| (a - b).abs()).fold(0., f32::max);
    let sure = case.get::<f32>("greedy_margins").iter().take_while(|&&margin| margin >= slack).count();
    assert!(sure > 0, "{:?}: no greedy token is sure", case.flags);

    for &(workers, chunk) in splits {
        let mut args = [device_flags(device), ["--workers", workers, "--prefill-chunk", chunk]].concat();
        args.extend(case.flags.iter().map(String::as_str));
        let (_server, client) = serve(&args).await;
        let prompt = TokenIds { ids: tokens.clone() };
        let request = GenerateRequest { ignore_end_of_text: true, ..greedy(Prompt::Tokens(prompt.clone()), 48) };
        assert_eq!(client.generate(request).await.unwrap().tokens[..sure], case.get::<u32>("greedy_tokens")[..sure]);

        let scores = client
            .score(ScoreRequest { input: Some(score_request::Input::Tokens(prompt)), ..Default::default() })
            .await
            .unwrap();
        let log_softmax =
            |(logits, &next): (&[f32], &u32)| logits[next as usize] - logits.iter().map(|x| x.exp()).sum::<f32>().ln();
        let wanted: Vec<f32> = expected.chunks(vocab).zip(&tokens[1..]).map(log_softmax).collect();
        assert!(relative_error(&scores.logprobs, &wanted) <= limits(device).0);
    }
}

#[tokio::test]
async fn all_tokenizer_cases_pass() {
    let Some(folder) = external("tokenizer") else { return };
    let cases: Vec<Value> = serde_json::from_slice(&std::fs::read(folder.join("cases.json")).unwrap()).unwrap();
    assert_eq!(cases.len(), 64);
    let bytes = |hex: &Value| -> Vec<u8> {
        hex.as_str()
            .unwrap()
            .as_bytes()
            .chunks(2)
            .map(|pair| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap())
            .collect()
    };
    let built_in = Tokenizer::open("world").unwrap();
    let from_file = Tokenizer::open(folder.join("rwkv_vocab_v20230424.txt").to_str().unwrap()).unwrap();
    assert!((0..65_536).all(|id| built_in.piece(id) == from_file.piece(id)));

    let server = crate::support::process::Server::start(&["serve", "--model", "random:0.1b"]);
    let client = server.client().await;
    for case in cases {
        let ids: Vec<u32> = serde_json::from_value(case["ids"].clone()).unwrap();
        assert_eq!(built_in.encode(&bytes(&case["hex"])).unwrap(), ids, "{}", case["name"]);
        let pieces: Vec<_> = case["pieces_hex"].as_array().unwrap().iter().map(bytes).collect();
        assert_eq!(ids.iter().map(|&id| built_in.piece(id)).collect::<Vec<_>>(), pieces);
        if let Some(text) = case["text"].as_str() {
            assert_eq!(client.tokenize(text).await.unwrap(), ids);
        }
    }
}
