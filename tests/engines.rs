//! Every back end against the plain reference, in the batches that choose each of its kernels.

use std::ops::Range;
use std::sync::OnceLock;

use skein_model::engine::{Capacity, Command, Engine, Logprobs, Output, OutputKind, Plan, Row, RowOutput, Step};
use skein_model::quant::Rounded;
use skein_model::reference::{self, relative_error, worse};
use skein_model::sampling::{Sampling, log_probability, mix, top_logprobs};
use skein_model::{Checkpoint, DType, Quant, Ranks, Shape, Tensor, Version, Weights};
use skein_sdk::v1::{ScoreRequest, TokenIds, score_request};
use skein_worker::{BackendChoice, Device};

use crate::support::models::{changed, changed_tiny, ids, path, tiny};
use crate::support::process::serve;
use crate::support::{assert_mentions, device, device_flags, is_software};

on_every_backend!(
    ragged_batches_match,
    a_wide_model_matches,
    long_rows_pass_their_state_on,
    older_versions_match,
    further_families_match_with_and_without_quantising + wgpu,
    the_widest_qwens_match,
    a_decay_stops_at_its_floor_and_a_norm_has_its_own_epsilon + wgpu,
    ids_beyond_16_bits_are_sampled_and_embedded + wgpu,
    quantised_matrices_match,
    quantising_barely_moves_the_predictions,
    fp8_survives_an_outlier_or_is_refused,
    every_stage_quantises,
    a_copied_slot_scores_like_its_source + wgpu,
    hidden_vectors_are_the_residual_stream + wgpu,
    a_huge_residual_stays_finite + wgpu,
    a_slot_that_was_not_finite_is_clean_after_a_reset + wgpu,
    a_large_batch_leaves_the_states_of_small_ones,
    f16_state_holds_over_a_long_context,
    quantised_paths_hold_over_a_long_context,
);

/// At a sequence's first tokens, a head's norm magnifies the rounding of its inputs, in rare cases tenfold. The checks of
/// adapters and of FP8 begin after this many, and the first tokens are checked with more exact inputs.
pub(crate) const LEAD_IN: usize = 24;

fn load(device: &Device, model: &Checkpoint, slots: usize, state: Option<DType>) -> Box<dyn Engine> {
    load_quantised(device, model, slots, state, None)
}

fn load_quantised(
    device: &Device,
    model: &Checkpoint,
    slots: usize,
    state: Option<DType>,
    quant: Option<Quant>,
) -> Box<dyn Engine> {
    let shape = *model.shape();
    let plan = Plan::new(shape, 0..shape.layers, Capacity { slots, tokens: 2048, logit_rows: 1024 }).unwrap();
    device.load(plan.with_quant(quant), state, model).unwrap()
}

pub(crate) fn step(rows: impl IntoIterator<Item = (usize, Vec<u32>, OutputKind)>) -> Step {
    let mut step = Step::default();
    for (slot, tokens, output) in rows {
        step.rows.push(Row { slot: slot as u32, len: tokens.len() as u32, output });
        step.tokens.extend(tokens);
    }
    step
}

pub(crate) fn tolerance(device: &Device) -> f64 {
    if device.backend() == "cpu" { 2e-5 } else { 5e-3 }
}

/// The reference gives quantised matrices f32 inputs. The CPU gives them 16 bits, and FP8 gives them 8.
pub(crate) fn quantised_tolerance(device: &Device, quant: Quant) -> f64 {
    if quant == Quant::Fp8 { 2e-2 } else { tolerance(device).max(2e-4) }
}

pub(crate) fn formats(device: &Device) -> Vec<Quant> {
    [Quant::Int8, Quant::Nf4].into_iter().chain(device.has_fp8().then_some(Quant::Fp8)).collect()
}

/// Each batch is the lengths of its rows. It runs as a step, and then every row decodes twice.
fn check_batches(
    device: &Device,
    model: &Checkpoint,
    state: Option<DType>,
    quant: Option<Quant>,
    batches: &[Vec<usize>],
) {
    let (vocab, slots) = (model.shape().vocab, batches.iter().map(Vec::len).max().unwrap());
    let mut engine = load_quantised(device, model, slots, state, quant);
    let lead_in = if quant == Some(Quant::Fp8) { LEAD_IN } else { 0 };
    let (mut sequences, mut results) = (Vec::new(), Vec::new());
    for (lengths, seed) in batches.iter().zip(0u32..) {
        let token = |row: usize, at: usize| mix(mix(seed << 16 | row as u32) ^ at as u32) % vocab as u32;
        let slot = |row: usize| slots - 1 - row;
        let rows = || lengths.iter().copied().enumerate();
        let commands = rows().map(|(row, _)| Command::Reset { slot: slot(row) as u32 }).collect();
        engine.run(&Step { commands, ..Step::default() }, &[]).unwrap();
        let mut run = |span: &dyn Fn(usize) -> Range<usize>, output| {
            let rows = rows().map(|(row, len)| (slot(row), span(len).map(|at| token(row, at)).collect(), output));
            engine.run(&step(rows), &[]).unwrap()
        };
        for start in (0..lead_in).step_by(8) {
            run(&|_| start..start + 8, OutputKind::Nothing);
        }
        run(&|len| lead_in..lead_in + len, OutputKind::Sample);
        run(&|len| lead_in + len..lead_in + len + 1, OutputKind::Nothing);
        let logits = run(&|len| lead_in + len + 1..lead_in + len + 2, OutputKind::Logits).rows;
        for (row, len) in rows().filter(|(row, _)| row % lengths.len().div_ceil(8) == 0 || row + 1 == lengths.len()) {
            sequences.push((0..lead_in + len + 2).map(|at| token(row, at)).collect());
            results.push((lengths.len(), row, logits[row].values().to_vec()));
        }
    }
    let expected = reference::forward(&Rounded(model, quant), &sequences, 1).unwrap().logits;
    let errors = results
        .iter()
        .zip(expected)
        .map(|((rows, row, logits), expected)| (rows, row, relative_error(logits, &expected[0])));
    let errors: Vec<_> = errors.collect();
    println!("{:?}, {quant:?}: {:.1e} at worst", model.shape().version, errors.iter().map(|it| it.2).fold(0., worse));
    let limit = quant.map_or(tolerance(device), |quant| quantised_tolerance(device, quant));
    let wrong: Vec<_> = errors.into_iter().filter(|(.., error)| error.is_nan() || *error > limit).collect();
    assert!(wrong.is_empty(), "{:?}, {quant:?}, (rows in the batch, row, error): {wrong:?}", model.shape());
}

/// Of every token but the first, with each stream reading the same text.
fn mean_loss(engine: &mut dyn Engine, text: &[u32], chunk: usize, streams: usize) -> f64 {
    let (scored, mut total) = (text.len() - 1, 0.);
    for (tokens, targets) in text[..scored].chunks(chunk).zip(text[1..].chunks(chunk)) {
        let rows = (0..streams).map(|slot| (slot, tokens.to_vec(), OutputKind::Score { top: 0 }));
        let output = engine.run(&Step { targets: targets.repeat(streams), ..step(rows) }, &[]).unwrap();
        assert!(!output.rows.contains(&RowOutput::NotFinite));
        total -= output.rows.iter().flat_map(RowOutput::logprobs).map(|entry| f64::from(entry.logprob)).sum::<f64>();
    }
    total / (scored * streams) as f64
}

async fn ragged_batches_match(device: Device) {
    let mut batches: Vec<_> = [1, 2, 3, 4, 5, 9, 17, 33, 70, 130, 300].map(|rows| vec![1; rows]).into();
    batches.extend([vec![2], vec![1, 3], vec![15, 16, 17, 1], vec![1, 200, 1, 33, 2, 1], vec![5; 100]]);
    let model = fixture("v7-3heads");
    for state in [None, Some(DType::F32)] {
        check_batches(&device, &model, state, None, &batches);
    }
}

/// Wide enough to split sums, to fill a ring of stages more than once, and to reach cuBLASLt.
async fn a_wide_model_matches(device: Device) {
    let mut batches = vec![vec![1], vec![1; 3], vec![7, 1]];
    if device.backend() != "cpu" {
        batches.extend([8, 16, 24, 50, 128, 200, 300, 1024].map(|rows| vec![1; rows]));
        batches.push(vec![1, 300, 1]);
    }
    let size = if device.backend() == "cpu" { "0.1b" } else { "2.9b" };
    check_batches(
        &device,
        &Checkpoint::open(&format!("random:{size},layers=2,zeros=0.6")).unwrap(),
        None,
        None,
        &batches,
    );
}

/// CUDA cuts a row into pieces of up to 256 tokens, which it joins in one way for f16 state and another for f32.
async fn long_rows_pass_their_state_on(device: Device) {
    for state in [None, Some(DType::F32)] {
        check_batches(&device, &fixture("v7-3heads"), state, None, &[vec![520, 1, 257, 256], vec![1300]]);
    }
}

/// A few rows of one token, more of them, and prompts.
fn small_batches() -> Vec<Vec<usize>> {
    vec![vec![1], vec![1; 3], vec![1; 7], vec![1; 12], vec![1; 20], vec![1, 37, 2, 1]]
}

pub(crate) fn fixture(name: &str) -> Checkpoint {
    Checkpoint::open(&format!("tests/fixtures/shapes/{name}.pth")).unwrap()
}

/// Random weights in the proportions of a published model, with a small vocabulary. Only a GPU has kernels that
/// a small model does not reach, and the speed for a large one.
fn random(device: &Device, version: Version, large_width: usize) -> Checkpoint {
    let shape = *Checkpoint::open(&format!("random:0.1b,layers=2,version={version}")).unwrap().shape();
    let width = if device.backend() == "cpu" { 320 } else { large_width };
    Checkpoint::random(Shape { width, hidden: width * shape.hidden / shape.width, vocab: 300, ..shape }).unwrap()
}

async fn older_versions_match(device: Device) {
    let small_heads = Checkpoint::random(Shape { version: Version::V5_0, head_size: 8, ..*fixture("v5.2").shape() });
    // The largest RWKV-4 is wider than any later model.
    let wide = [random(&device, Version::V4, 5120), random(&device, Version::V6, 2560)];
    for model in ["v4", "v5.2", "v6"].map(fixture).into_iter().chain([small_heads.unwrap()]).chain(wide) {
        check_batches(&device, &model, None, None, &small_batches());
    }
    check_batches(&device, &fixture("v6"), Some(DType::F32), None, &[vec![1; 70], vec![150, 1]]);
}

pub(crate) fn small_shape(version: Version) -> Shape {
    let shape = *Checkpoint::open(&format!("random:0.1b,layers=2,version={version}")).unwrap().shape();
    Shape { width: 256, hidden: 296, vocab: 300, ..shape }
}

async fn further_families_match_with_and_without_quantising(device: Device) {
    let batches = if is_software(&device) { vec![vec![1, 17, 2]] } else { small_batches() };
    for quant in [None].into_iter().chain(formats(&device).into_iter().map(Some)) {
        for version in [Version::V7a, Version::Rwkv6Qwen2, Version::Arwkv] {
            let model = Checkpoint::random(small_shape(version)).unwrap();
            check_batches(&device, &model, None, quant, &batches);
        }
    }
}

/// The widths of the 32B and the 72B have norms of their own on CUDA, and so does an ARWKV without a gate.
async fn the_widest_qwens_match(device: Device) {
    let widths: &[usize] = if device.backend() == "cpu" { &[512] } else { &[5120, 8192] };
    let arwkv = small_shape(Version::Arwkv);
    let gateless = Shape { ranks: Ranks { g: 0, ..arwkv.ranks }, ..arwkv };
    for shape in [small_shape(Version::Rwkv6Qwen2), arwkv, gateless] {
        for &width in widths {
            let model = Checkpoint::random(Shape { width, ..shape }).unwrap();
            check_batches(&device, &model, None, None, &[vec![1], vec![1; 20], vec![1, 37]]);
        }
    }
}

/// A model whose every decay would be far below RWKV6Qwen2's floor.
struct Forgetful(Checkpoint);

impl Weights for Forgetful {
    fn shape(&self) -> &Shape {
        self.0.shape()
    }

    fn read(&self, name: &str, rows: std::ops::Range<usize>) -> skein_model::Result<Tensor> {
        if name.ends_with(".time_decay") {
            return Tensor::from_f32(name, &[rows.len()], vec![6.; rows.len()]);
        }
        self.0.read(name, rows)
    }
}

/// No conformance model reaches the floor, and none has an epsilon that is large enough to show in f16.
async fn a_decay_stops_at_its_floor_and_a_norm_has_its_own_epsilon(device: Device) {
    let mut shape = small_shape(Version::Rwkv6Qwen2);
    shape.switches.norm_epsilon = 0.5;
    let model = Forgetful(Checkpoint::random(shape).unwrap());
    let plan = Plan::new(shape, 0..2, Capacity { slots: 2, tokens: 8, logit_rows: 8 }).unwrap();
    let mut engine = device.load(plan, Some(DType::F32), &model).unwrap();

    // The first layer's inputs are the same in both slots, so their states differ by what is left of the old one.
    let mut state = engine.read_state(1, 0).unwrap();
    state[1] = Tensor::from_f32("wkv", &state[1].desc().shape, vec![1.; 2 * 128 * 128]).unwrap();
    engine.write_state(1, 0, &state).unwrap();
    let output = engine.run(&step([0, 1].map(|slot| (slot, vec![7], OutputKind::Logits))), &[]).unwrap();
    let [fresh, old] = [0, 1].map(|slot| engine.read_state(slot, 0).unwrap()[1].to_f32());
    assert!(fresh.iter().zip(old).all(|(fresh, old)| (old - fresh - (-5f32).exp()).abs() < 1e-5));

    let expected = reference::forward(&model, &[vec![7]], 1).unwrap();
    assert!(relative_error(output.rows[0].values(), &expected.logits[0][0]) <= tolerance(&device));
}

async fn ids_beyond_16_bits_are_sampled_and_embedded(device: Device) {
    const LAST: u32 = 152_063;
    let shape = Shape { layers: 1, width: 64, vocab: LAST as usize + 1, ..small_shape(Version::Arwkv) };
    let model = Checkpoint::random(shape).unwrap();
    let plan = Plan::new(shape, 0..1, Capacity { slots: 1, tokens: 1, logit_rows: 1 }).unwrap();
    let mut engine = device.load(plan, None, &model).unwrap();
    let biases = [(LAST, 99.)].into();
    let commands =
        vec![Command::SetSampler { slot: 0, sampling: Sampling::PRESET, biases, prompt_ids: vec![], history: vec![] }];
    let first = engine.run(&Step { commands, ..step([(0, vec![70_000], OutputKind::Sample)]) }, &[]).unwrap();
    assert_eq!(first.rows[0].token(), Some(LAST));

    let second = engine.run(&step([(0, vec![Step::LAST_SAMPLED], OutputKind::Logits)]), &[]).unwrap();
    let expected = reference::forward(&model, &[vec![70_000, LAST]], 1).unwrap();
    assert!(relative_error(second.rows[0].values(), &expected.logits[0][0]) <= tolerance(&device));
}

/// No conformance file is of this version, which has a gate and one decay and bonus for each head.
#[test]
fn rwkv_5_1_is_5_2_with_equal_channels() {
    let [by_head, by_channel] = [1, 64].map(|copies| {
        let file = changed(&fixture("v5.2"), |desc, values| {
            if desc.name.ends_with("time_decay") || desc.name.ends_with("time_faaaa") {
                *values = values.chunks(64).flat_map(|head| vec![head[0]; copies]).collect();
                desc.shape = vec![2, copies];
            }
        });
        let model = Checkpoint::open(path(&file)).unwrap();
        (model.shape().version, reference::forward(&model, &[ids("Hello")], 1).unwrap().logits)
    });
    assert_eq!((by_head, by_channel.0), ((Version::V5_1, by_channel.1), Version::V5_2));
}

/// The reference gets the rounded weights, so this measures the kernels and not the format.
async fn quantised_matrices_match(device: Device) {
    for quant in formats(&device) {
        // The rows of this RWKV-6's channel mix end within a block. Its weights are too wild for FP8's inputs.
        let older = if quant == Quant::Fp8 { random(&device, Version::V6, 320) } else { fixture("v6") };
        for model in [older, random(&device, Version::V7, 2560)] {
            let mut batches = small_batches();
            if device.backend() != "cpu" {
                batches.extend([vec![1; 50], vec![1; 130], vec![1, 500, 1], vec![4; 200]]);
            }
            check_batches(&device, &model, None, Some(quant), &batches);
        }
    }
}

async fn every_stage_quantises(device: Device) {
    let (model, tokens) = (fixture("v7"), ids("It is a truth universally acknowledged"));
    let logits = reference::forward(&Rounded(&model, Some(Quant::Nf4)), std::slice::from_ref(&tokens), usize::MAX)
        .unwrap()
        .logits;
    let expected: Vec<f32> =
        logits[0].iter().zip(&tokens[1..]).map(|(logits, &id)| log_probability(logits, id)).collect();
    let mut scores = Vec::new();
    for (workers, chunk) in [("1", "64"), ("3", "5")] {
        let model = ["--model", "tests/fixtures/shapes/v7.pth", "--quant", "nf4"];
        let split = ["--workers", workers, "--prefill-chunk", chunk];
        let (_server, client) = serve(&[model, split, device_flags(&device)].concat()).await;
        let input = Some(score_request::Input::Tokens(TokenIds { ids: tokens.clone() }));
        let logprobs =
            scores.push_mut(client.score(ScoreRequest { input, ..Default::default() }).await.unwrap().logprobs);
        assert!(relative_error(logprobs, &expected) <= quantised_tolerance(&device, Quant::Nf4));
    }
    assert!(scores[0] == scores[1] || device.backend() != "cpu", "the CPU is not exact");
}

/// The built-in model's own prose, in the manner of the novels that it was trained on.
fn prose(length: usize) -> Vec<u32> {
    let (mut engine, mut text) = (load(&device(BackendChoice::Cpu), &tiny(), 1, None), Vec::new());
    let sampling = Sampling { top_p: 1., ..Sampling::PRESET.without_penalties() };
    let sampler = Command::SetSampler {
        slot: 0,
        sampling,
        biases: [(0, -100.)].into(),
        prompt_ids: Vec::new(),
        history: Vec::new(),
    };
    let mut next =
        Step { commands: vec![sampler], ..step([(0, ids("She had not been long in the room"), OutputKind::Sample)]) };
    while text.len() < length {
        text.push(engine.run(&next, &[]).unwrap().rows[0].token().unwrap());
        next = step([(0, vec![Step::LAST_SAMPLED], OutputKind::Sample)]);
    }
    text
}

/// The logprob of every id, after each token of the text.
fn predictions(engine: &mut dyn Engine, text: &[u32]) -> Vec<Vec<f64>> {
    let (vocab, mut predictions) = (tiny().shape().vocab, Vec::new());
    for tokens in text.chunks(128) {
        let output = engine.run(&step([(0, tokens.to_vec(), OutputKind::Logits)]), &[]).unwrap();
        for logits in output.rows[0].values().chunks(vocab) {
            let total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
            predictions.push(logits.iter().map(|&logit| f64::from(logit) - total).collect());
        }
    }
    predictions
}

/// This prints the figures of docs/models.md.
async fn quantising_barely_moves_the_predictions(device: Device) {
    let prose = prose(4096);
    let predict = |quant| predictions(&mut *load_quantised(&device, &tiny(), 1, None, quant), &prose);
    let best = |logprobs: &[f64]| (0..logprobs.len()).max_by(|&a, &b| logprobs[a].total_cmp(&logprobs[b]));
    let (plain, share) = (predict(None), 1. / (prose.len() - 1) as f64);
    for quant in formats(&device) {
        let (mut divergence, mut agreement, mut loss) = (0., 0., 0.);
        for ((plain, rounded), &next) in plain.iter().zip(predict(Some(quant))).zip(&prose[1..]) {
            divergence += share * plain.iter().zip(&rounded).map(|(p, q)| p.exp() * (p - q)).sum::<f64>();
            agreement += share * f64::from(best(plain) == best(&rounded));
            loss += share * (plain[next as usize] - rounded[next as usize]);
        }
        println!("{quant}: KL divergence {divergence:.5}, top-1 agreement {agreement:.4}, mean loss {loss:+.4}");
        let (most_divergence, most_loss) = match quant {
            Quant::Int8 => (0.001, 0.002),
            Quant::Fp8 => (0.012, 0.02),
            Quant::Nf4 => (0.05, 0.05),
        };
        assert!(divergence > 0. && divergence <= most_divergence && loss.abs() <= most_loss);
    }
}

async fn fp8_survives_an_outlier_or_is_refused(device: Device) {
    // One channel of every input of the time mix, and of the channel mix's key.
    let file = changed_tiny(|name, values| {
        if name.ends_with("ln1.bias") || name.ends_with("ln2.bias") {
            values[3] = 1000.;
        }
    });
    let model = Checkpoint::open(path(&file)).unwrap();
    let plan = Plan::new(*model.shape(), 0..model.shape().layers, device.max_step()).unwrap();
    let loaded = device.load(plan.with_quant(Some(Quant::Fp8)), None, &model);
    if !device.has_fp8() {
        return assert_mentions(&loaded.err().unwrap().to_string(), &["fp8", "use --quant int8"]);
    }
    let mut engine = loaded.unwrap();
    for text in ["It is a truth universally acknowledged", ","] {
        let output = engine.run(&step([(0, ids(text), OutputKind::Logits)]), &[]).unwrap();
        let logits = output.rows[0].values();
        assert!(!logits.is_empty() && logits.iter().all(|logit| logit.is_finite()));
    }
}

/// Its low-rank matrices and its vectors count too.
#[test]
fn a_quantised_layer_takes_a_half_or_a_quarter() {
    for size in ["0.1b", "0.4b", "1.5b", "2.9b", "7.2b", "13.3b"] {
        let shape = *Checkpoint::open(&format!("random:{size}")).unwrap().shape();
        let bytes = |quant| Device::card_footprint(shape, quant, None).unwrap().layer as f64;
        let [int8, nf4] = [Quant::Int8, Quant::Nf4].map(|quant| bytes(Some(quant)) / bytes(None));
        assert!(int8 <= 0.55 && nf4 <= 0.32, "{size}: {int8} and {nf4}");
    }
}

async fn a_copied_slot_scores_like_its_source(device: Device) {
    let mut engine = load(&device, &tiny(), 4, None);
    engine.run(&step([(2, ids("It was a truth that "), OutputKind::Nothing)]), &[]).unwrap();
    let mut commands: Vec<_> = [0, 1, 3].map(|slot| Command::Copy { slot, from: 2 }).into();
    commands.push(Command::SetSampler {
        slot: 1,
        sampling: Sampling::GREEDY,
        biases: [(9, 99.)].into(),
        prompt_ids: vec![],
        history: vec![],
    });
    assert_eq!(engine.run(&Step { commands, ..Step::default() }, &[]).unwrap(), Output::default());

    let kinds = [
        OutputKind::Score { top: 0 },
        OutputKind::SampleWithLogprobs { top: 20 },
        OutputKind::Logits,
        OutputKind::Score { top: 20 },
    ];
    let rows = kinds.into_iter().enumerate().map(|(slot, kind)| (slot, ids("sh"), kind));
    let rows = engine.run(&Step { targets: ids("hehe"), ..step(rows) }, &[]).unwrap().rows;
    assert_eq!(rows[1].token(), Some(9));
    let at = |position: usize, id, top| top_logprobs(&rows[2].values()[260 * position..][..260], id, top);
    let [h, e] = [ids("h")[0], ids("e")[0]];
    let expected = [at(0, h, 0), at(1, e, 0), at(1, 9, 20), at(0, h, 20), at(1, e, 20)];
    let found: Vec<_> = rows.iter().flat_map(RowOutput::logprobs).cloned().collect();
    let own = |all: &[Logprobs]| all.iter().map(|entry| entry.logprob).collect::<Vec<_>>();
    let top = |all: &[Logprobs]| all.iter().flat_map(|entry| &entry.top).map(|top| top.1).collect::<Vec<_>>();
    assert_eq!((top(&found).len(), found[2].top[0].0), (60, expected[2].top[0].0));
    assert!(relative_error(&own(&found), &own(&expected)) <= tolerance(&device));
    assert!(relative_error(&top(&found), &top(&expected)) <= tolerance(&device));
}

async fn hidden_vectors_are_the_residual_stream(device: Device) {
    let model = fixture("v7");
    let file = std::fs::read("tests/fixtures/shapes/v7.expected.safetensors").unwrap();
    let expected = safetensors::SafeTensors::deserialize(&file).unwrap();
    let tokens: Vec<u32> = bytemuck::pod_collect_to_vec(expected.tensor("tokens").unwrap().data());
    let residuals: Vec<f32> = bytemuck::pod_collect_to_vec(expected.tensor("residual").unwrap().data());
    let mut engine = load(&device, &model, 2, None);
    for (residual, hidden_layer) in residuals.chunks(model.shape().width).zip(0..) {
        let commands = vec![Command::Reset { slot: 0 }, Command::Reset { slot: 1 }];
        let rows = [(1, tokens[..95].to_vec(), OutputKind::Nothing), (0, tokens.clone(), OutputKind::Hidden)];
        let whole = engine.run(&Step { commands, hidden_layer, ..step(rows) }, &[]).unwrap();
        let last =
            engine.run(&Step { hidden_layer, ..step([(1, vec![tokens[95]], OutputKind::Hidden)]) }, &[]).unwrap();
        for hidden in [whole.rows[1].values(), last.rows[0].values()] {
            assert!(hidden.len() == residual.len() && relative_error(hidden, residual) <= tolerance(&device));
        }
    }
}

async fn a_huge_residual_stays_finite(device: Device) {
    let file = changed_tiny(|name, values| {
        let scale = if name.contains("ln0") {
            1e6
        } else if name.ends_with("ffn.value.weight") {
            2e4
        } else {
            1.
        };
        values.iter_mut().for_each(|value| *value *= scale);
    });
    let model = Checkpoint::open(path(&file)).unwrap();
    let plan = Plan::new(*model.shape(), 0..3, device.max_step()).unwrap();
    let output =
        device.load(plan, None, &model).unwrap().run(&step([(0, ids("Hi"), OutputKind::Nothing)]), &[]).unwrap();
    assert!(output.activations[0].to_f32().iter().any(|value| value.abs() > 65_504.));
    check_batches(&device, &model, None, None, &[vec![1], vec![40, 1]]);
}

async fn a_slot_that_was_not_finite_is_clean_after_a_reset(device: Device) {
    let file = changed_tiny(|name, values| {
        if name == "emb.weight" {
            values[192 * ids("~")[0] as usize] = f32::INFINITY;
        }
    });
    let mut engine = load(&device, &Checkpoint::open(path(&file)).unwrap(), 2, None);
    let mut next = |texts: [&str; 2]| {
        let commands = (0..2).map(|slot| Command::Reset { slot }).collect();
        engine
            .run(&Step { commands, ..step((0..2).map(|slot| (slot, ids(texts[slot]), OutputKind::Sample))) }, &[])
            .unwrap()
            .rows
    };
    for (good, bad) in [("User: Count to 30.\n\nAssistant: <think></think>\n", "a~b"), ("q", "~")] {
        let wanted = next([good, good]).remove(0);
        assert_eq!(next([bad, good]), [RowOutput::NotFinite, wanted.clone()]);
        assert_eq!(next([good, bad]), [wanted, RowOutput::NotFinite]);
    }
}

/// CUDA defers the state writes of a large batch. After each number of steps, some more slots are read, copied,
/// overwritten, emptied and given a prompt, which so meets every length of their logs.
async fn a_large_batch_leaves_the_states_of_small_ones(device: Device) {
    const SLOTS: usize = 120;
    const USES: usize = 9;
    let token = |slot: usize, round: usize| mix((round * SLOTS + slot) as u32) % 256;
    let layers = tiny().shape().layers;
    let read_state = |engine: &mut dyn Engine, slot: usize| -> Vec<_> {
        (0..layers).map(|layer| engine.read_state(slot as u32, layer).unwrap()).collect()
    };
    let states_with = |batch: usize| {
        let mut engine = load(&device, &tiny(), SLOTS, None);
        let mut states = Vec::new();
        for round in 0..12 {
            let [read, source, copy, moved, emptied, prompted, alone, idle, _]: [usize; USES] =
                std::array::from_fn(|index| USES * round + index);
            let rows = (0..SLOTS).filter(|&slot| slot != alone && slot != idle).map(|slot| {
                let len = if slot == prompted { 3 } else { 1 };
                (slot, vec![token(slot, round); len], OutputKind::Nothing)
            });
            for rows in rows.collect::<Vec<_>>().chunks(batch) {
                engine.run(&step(rows.to_vec()), &[]).unwrap();
            }
            let commands =
                vec![Command::Copy { slot: copy as u32, from: source as u32 }, Command::Reset { slot: emptied as u32 }];
            engine.run(&Step { commands, ..step([(alone, vec![7], OutputKind::Nothing)]) }, &[]).unwrap();
            let state = read_state(&mut *engine, read);
            for (layer, tensors) in state.iter().enumerate() {
                engine.write_state(moved as u32, layer, tensors).unwrap();
            }
            if round % 2 == 0 {
                assert_eq!(read_state(&mut *engine, moved), state);
                assert_eq!(read_state(&mut *engine, copy), read_state(&mut *engine, source));
            }
            states.push(state);
        }
        states.extend((0..SLOTS).map(|slot| read_state(&mut *engine, slot)));
        states
    };
    for (index, (large, small)) in states_with(SLOTS).iter().zip(states_with(16)).enumerate() {
        for (large, small) in large.iter().flatten().zip(small.iter().flatten()) {
            let (name, large, small) = (&large.desc().name, large.to_f32(), small.to_f32());
            let error = relative_error(&large, &small);
            assert!(large == small || error <= tolerance(&device), "{name} of state {index}: {error}");
        }
    }
}

/// Each path is a size of chunk and a number of streams. Its mean loss over 16,384 tokens must stay that close to the
/// CPU's with f32 state and the same rounded weights.
fn check_long_context(device: &Device, quant: Option<Quant>, paths: &[(usize, usize)], limit: f64) {
    let text: Vec<u32> = ids(include_str!("../model/tiny/README.md")).into_iter().cycle().take(16_385).collect();
    static EXACT: [OnceLock<f64>; 4] = [const { OnceLock::new() }; 4];
    let exact = *EXACT[quant.map_or(3, |quant| quant as usize)].get_or_init(|| {
        let (cpu, model) = (self::device(BackendChoice::Cpu), tiny());
        let plan = Plan::new(*model.shape(), 0..model.shape().layers, cpu.max_step()).unwrap();
        mean_loss(&mut *cpu.load(plan, Some(DType::F32), &Rounded(&model, quant)).unwrap(), &text, 128, 1)
    });
    let check = |&(chunk, streams): &(usize, usize)| {
        let mut engine = load_quantised(device, &tiny(), streams, Some(DType::F16), quant);
        let drift = (mean_loss(&mut *engine, &text, chunk, streams) - exact).abs();
        println!("{quant:?}, chunks of {chunk}, {streams} streams: the mean loss of {exact:.4} moved by {drift:.1e}");
        assert!(drift < limit);
    };
    std::thread::scope(|scope| {
        for path in paths {
            scope.spawn(|| check(path));
        }
    });
}

async fn f16_state_holds_over_a_long_context(device: Device) {
    let paths: &[_] = if device.backend() == "cpu" { &[(8, 1)] } else { &[(1, 1), (1, 8), (1, 32), (1024, 1)] };
    check_long_context(&device, None, paths, 0.002);
}

async fn quantised_paths_hold_over_a_long_context(device: Device) {
    if device.backend() == "cpu" {
        return check_long_context(&device, Some(Quant::Int8), &[(128, 1)], 0.002);
    }
    for quant in formats(&device) {
        // The CPU has no FP8 inputs to compare with, so theirs is the limit of the format.
        let limit = if quant == Quant::Fp8 { 0.012 } else { 0.002 };
        check_long_context(&device, Some(quant), &[(1, 1), (1, 32), (1024, 1)], limit);
    }
}
