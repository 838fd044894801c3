//! Every shader on every path against the reference, on whatever adapter there is. The system tests take the best path
//! through gRPC, and every path at real widths on a GPU.

use std::io::Write;

use skein_model::engine::{
    Backend, Batch, Command, Input, MatrixUse, Norm, NormKind, NormOutput, OutputKind, Per, Precision, Route, Row, Step,
};
use skein_model::quant::Rounded;
use skein_model::reference::{self, relative_error};
use skein_model::sampling::{Sampler, Sampling, log_probability, mix};
use skein_model::{Checkpoint, Quant, Tensor};
use wgpu::naga;

use super::*;
use crate::features::{Features, Matrices};
use crate::weights::Format;

/// Less than the matrices of any model here, or than the states or the samplers of its slots.
const SMALL_BINDING: usize = 400 << 10;
const SLOTS: usize = 64;

/// Without an adapter that has the path, the test says that it is skipped.
fn open(path: Path, binding_limit: Option<usize>) -> Option<Arc<Gpu>> {
    let opened = Gpu::open(0, Options { allow_software: true, path: Some(path), binding_limit });
    if let Err(why) = &opened {
        let needs_a_gpu = path == Path::Matrices && Gpu::count() > 0;
        assert!(needs_a_gpu || std::env::var_os("SKEIN_TEST_NO_SKIPS").is_none(), "{why}");
        // The test runner would swallow `eprintln!`.
        let _ = writeln!(std::io::stderr(), "SKIPPED: {why} (see CONTRIBUTING.md)");
    }
    opened.ok().map(Arc::new)
}

fn fixture(name: &str) -> Checkpoint {
    Checkpoint::open(&format!("../tests/fixtures/shapes/{name}.pth")).unwrap()
}

fn load(gpu: &Arc<Gpu>, model: &Checkpoint, quant: Option<Quant>, state: DType, tokens: usize) -> Box<dyn Engine> {
    let plan =
        Plan::new(*model.shape(), 0..model.shape().layers, Capacity { slots: SLOTS, tokens, logit_rows: tokens });
    gpu.clone().load(plan.unwrap().with_quant(quant), state, model).unwrap()
}

/// Each step is the lengths of its rows, which go on from the steps before. Every logit is checked.
fn check(gpu: &Arc<Gpu>, model: &Checkpoint, quant: Option<Quant>, state: DType, steps: &[&[u32]]) {
    let most = steps.iter().map(|lengths| lengths.iter().sum::<u32>()).max().unwrap();
    let (mut engine, vocab) = (load(gpu, model, quant, state, most as usize), model.shape().vocab);
    let rows = steps.iter().map(|lengths| lengths.len()).max().unwrap();
    let (mut sequences, mut logits) = (vec![Vec::new(); rows], vec![Vec::<f32>::new(); rows]);
    for lengths in steps {
        let mut step = Step::default();
        for ((&len, sequence), row) in lengths.iter().zip(&mut sequences).zip(0..) {
            step.rows.push(Row { slot: row * 21 % SLOTS as u32, len, output: OutputKind::Logits });
            for _ in 0..len {
                sequence.push(mix(row << 16 | sequence.len() as u32) % vocab as u32);
                step.tokens.extend(sequence.last());
            }
        }
        let mut output =
            engine.run(&step, &[]).unwrap().rows.iter().flat_map(|row| row.values().to_vec()).collect::<Vec<_>>();
        lengths.iter().zip(&mut logits).for_each(|(&len, own)| own.extend(output.drain(..len as usize * vocab)));
    }

    let expected = reference::forward(&Rounded(model, quant), &sequences, usize::MAX).unwrap().logits;
    let is_all_f32 = !gpu.features.f16 && state == DType::F32;
    let (all, one) = if is_all_f32 { (2e-5, 1e-4) } else { (5e-3, 1e-2) };
    let context = format!("{}, {quant:?}, {state} state on {gpu}", model.shape().version.family());
    for (row, (logits, expected)) in logits.iter().zip(expected).enumerate() {
        for (position, (logits, expected)) in logits.chunks(vocab).zip(&expected).enumerate() {
            let error = relative_error(logits, expected);
            assert!(error <= one, "{context}: position {position} of row {row} is off by {error:e}");
        }
        let error = relative_error(logits, &expected.concat());
        assert!(error <= all, "{context}: row {row} is off by {error:e}");
    }
}

/// For each size of matvec.wgsl, and then for tiles.
const STEPS: &[&[u32]] = &[&[1], &[2, 1], &[1, 9, 1], &[17, 1, 3, 1], &[1]];

#[test]
fn the_portable_path_matches_in_f32_within_small_bindings() {
    let Some(gpu) = open(Path::Portable, Some(SMALL_BINDING)) else { return };
    for name in ["v4", "v6", "v7-3heads"] {
        check(&gpu, &fixture(name), None, DType::F32, STEPS);
    }
    check(&gpu, &fixture("v7"), Some(Quant::Nf4), DType::F32, &[&[1], &[20]]);
}

/// Heads of 128 must fit the smallest groups. The ARWKV has neither a gate nor a norm of its heads.
#[test]
fn the_portable_path_matches_for_deep_embed_and_the_conversions_of_qwen() {
    let Some(gpu) = open(Path::Portable, None) else { return };
    let small = |version: &str| {
        let shape = *Checkpoint::open(&format!("random:0.1b,layers=2,version={version}")).unwrap().shape();
        Shape { width: 256, hidden: 296, vocab: 300, ..shape }
    };
    let mut bare = Shape { head_size: 128, ..small("arwkv") };
    bare.ranks.g = 0;
    bare.switches.has_head_norm = false;
    for shape in [small("7a"), small("rwkv6qwen2"), bare] {
        check(&gpu, &Checkpoint::random(shape).unwrap(), None, DType::F32, &[&[1], &[18, 1]]);
    }
}

#[test]
fn the_f16_path_matches() {
    let Some(gpu) = open(Path::F16, None) else { return };
    check(&gpu, &fixture("v7"), None, DType::F16, &[&[1], &[70, 1]]);
    check(&gpu, &fixture("v7"), Some(Quant::Int8), DType::F16, &[&[1], &[20]]);
}

/// The model is wide enough for the wide teams of matvec.wgsl, and for several rounds of each loop.
#[test]
fn the_subgroup_path_matches_as_it_is_tuned_for_a_card() {
    let Some(mut gpu) = open(Path::Subgroups, None) else { return };
    Arc::get_mut(&mut gpu).unwrap().features.is_software = false;
    let model = Checkpoint::random(Shape { layers: 1, width: 576, hidden: 4168, ..*fixture("v7").shape() }).unwrap();
    check(&gpu, &model, None, DType::F16, &[&[1], &[2, 1]]);
    check(&gpu, &model, Some(Quant::Nf4), DType::F16, &[&[1]]);
}

/// The channel mix is wide enough for large tiles, and for partial sums of the matmul after it.
#[test]
fn every_tile_of_cooperative_matrices_matches() {
    let Some(gpu) = open(Path::Matrices, None) else { return };
    let model = Checkpoint::random(Shape { layers: 1, hidden: 6408, ..*fixture("v7").shape() }).unwrap();
    check(&gpu, &model, None, DType::F16, &[&[9], &[17, 20], &[3, 130], &[34; 8]]);
    check(&gpu, &fixture("v7").first_layers(1), Some(Quant::Int8), DType::F16, &[&[3, 70]]);
}

/// RWKV-6 gates the partial sums of its channel mix. The longer step only makes room for them.
#[test]
fn partial_sums_are_added_up_by_each_of_their_readers() {
    let Some(gpu) = open(Path::Portable, Some(4 * SMALL_BINDING)) else { return };
    check(&gpu, &fixture("v6"), None, DType::F32, &[&[17], &[120]]);
}

/// The limit is a fraction of one large matmul of the longer step. With no time to aim for, it never grows.
#[test]
fn a_step_is_cut_into_submissions_of_bounded_work() {
    const LIMIT: usize = 200_000;
    let Some(mut gpu) = open(Path::Portable, None) else { return };
    Arc::get_mut(&mut gpu).unwrap().pace = pace::Pace::new(LIMIT, std::time::Duration::ZERO);
    for quant in [None, Some(Quant::Nf4)] {
        check(&gpu, &fixture("v7"), quant, DType::F32, &[&[1], &[20], &[1]]);
    }
    let largest = gpu.pace.largest.load(std::sync::atomic::Ordering::Relaxed);
    assert!((LIMIT / 2..=LIMIT).contains(&largest), "{largest}");
}

/// Lavapipe has other groups than a card, and its matrices are 8 × 8, so it cannot run all that cards do.
#[test]
fn the_matmuls_of_a_card_are_valid_and_fit_its_groups() {
    let portable = Features {
        is_software: false,
        f16: false,
        subgroup: 1,
        matrices: None,
        max_threads: 256,
        group_bytes: 16 << 10,
        binding_limit: 1 << 30,
    };
    let large = |team| {
        let matrices = Some(Matrices { size: 16, team });
        (Features { f16: true, subgroup: 32, matrices, max_threads: 1024, ..portable }, tuning::MATRIX_TILE_BYTES)
    };
    for (features, limit) in [(portable, 16 << 10), large(32), large(64)] {
        for (tokens, inputs) in tuning::STEP_SIZES.into_iter().flat_map(|tokens| [(tokens, 64), (tokens, 4096)]) {
            let work = tuning::Work { tokens, rows: 4 * inputs, inputs, can_split: false };
            for format in [Format::Plain, Format::Transposed, Format::Quantised(Quant::Nf4)] {
                let shader = ops::choose(&features, format, work).0.with(features.constants());
                let module = naga::front::wgsl::parse_str(&shader.source()).unwrap();
                let (flags, capabilities) = (naga::valid::ValidationFlags::all(), naga::valid::Capabilities::all());
                naga::valid::Validator::new(flags, capabilities).validate(&module).unwrap();

                let shared = module.global_variables.iter().filter(|(_, it)| it.space == naga::AddressSpace::WorkGroup);
                let bytes: u32 = shared.map(|(_, it)| module.types[it.ty].inner.size(module.to_ctx())).sum();
                assert!(bytes as usize <= limit, "{shader:?} takes {bytes} bytes");
            }
        }
    }
}

/// The slots lie in different banks, and one goes on from a copy of the other's state, taken through the host.
#[test]
fn the_portable_path_samples_scores_and_moves_state() {
    let Some(gpu) = open(Path::Portable, Some(SMALL_BINDING)) else { return };
    let mut engine = load(&gpu, &fixture("v7-3heads"), None, DType::F32, 4);
    let row = |slot, output| Row { slot, len: 1, output };
    engine.run(&Step { rows: vec![row(30, OutputKind::Nothing)], tokens: vec![5], ..Step::default() }, &[]).unwrap();
    let (sampling, history) = (Sampling { top_p: 0.8, seed: 3, ..Sampling::PRESET }, vec![7, 9]);
    let mut plain = Sampler::new(sampling, &history);
    let set_sampler = Command::SetSampler { slot: 63, sampling, biases: [].into(), prompt_ids: vec![], history };
    let commands = vec![Command::Copy { slot: 63, from: 30 }, Command::Reset { slot: 0 }, set_sampler];
    engine.run(&Step { commands, ..Step::default() }, &[]).unwrap();
    for layer in 0..fixture("v7-3heads").shape().layers {
        let state = engine.read_state(30, layer).unwrap();
        engine.write_state(0, layer, &state).unwrap();
    }

    for _ in 0..8 {
        let (rows, last) = (
            vec![row(63, OutputKind::Sample), row(30, OutputKind::Logits), row(0, OutputKind::Score { top: 0 })],
            plain.last.unwrap(),
        );
        let step = Step { rows, tokens: vec![Step::LAST_SAMPLED, last, last], targets: vec![258], ..Step::default() };
        let output = engine.run(&step, &[]).unwrap();
        let logits = output.rows[1].values().to_vec();
        assert_eq!(output.rows[0].token(), plain.sample(&logits, None));
        assert!(relative_error(&[output.rows[2].logprobs()[0].logprob], &[log_probability(&logits, 258)]) < 2e-5);
    }
}

#[test]
fn has_an_rms_norm_for_any_width_and_a_checked_lookup() {
    // A thread of the norm takes two octets.
    const WIDTH: usize = 2112;
    let Some(gpu) = open(Path::Portable, None) else { return };
    let model: &dyn Weights = &Checkpoint::random(Shape { width: WIDTH, ..*fixture("v7").shape() }).unwrap();
    let plan = Plan::new(*model.shape(), 0..1, Capacity { slots: 1, tokens: 2, logit_rows: 1 }).unwrap();
    let mut wgpu = Wgpu::new(gpu, &plan, DType::F16).unwrap();
    let full = plan.layout().buffers.iter().filter(|it| (it.precision, it.per) == (Precision::Full, Per::Token));
    let [x, embedded, normal] = *full.copied().collect::<Vec<_>>().first_chunk().unwrap();
    let table = wgpu.load_matrix(&model.matrix("emb.weight").unwrap(), MatrixUse::Lookup, None).unwrap();
    let [weight, bias] = &[2., 0.5].map(|value| wgpu.load_vector(vec![value; WIDTH]).unwrap());

    let input = Tensor::from_f32("x", &[2, WIDTH], [1., 7.].repeat(WIDTH)).unwrap();
    let rows = vec![Row { slot: 0, len: 2, output: OutputKind::Nothing }];
    let (step, outputs) =
        (&Step { rows, tokens: vec![258, 259], ..Step::default() }, &[(embedded, 0..2), (normal, 0..2)]);
    let pass = |wgpu: &mut Wgpu| {
        wgpu.embed(&table, embedded)?;
        let output = NormOutput::Plain(normal);
        wgpu.norm(&Norm { kind: NormKind::Rms, epsilon: 1e-5, x, delta: None, sum: None, weight, bias, output })
    };
    let inputs = &[Input { buffer: x, first_row: 0, rows: input }];
    wgpu.start(&Batch { step, logit_rows: &[], inputs, outputs, route: Route::PLAIN, adapters: &[] }, &pass).unwrap();
    let outputs = std::iter::repeat_with(|| wgpu.poll().unwrap()).flatten().next().unwrap().outputs;
    let outputs: Vec<_> = outputs.iter().map(Tensor::to_f32).collect();

    let (last_row, beyond) = outputs[0].split_at(WIDTH);
    assert!(relative_error(last_row, &model.read("emb.weight", 258..259).unwrap().to_f32()) < 1e-6);
    assert!(beyond.iter().all(|value| value.is_nan()));
    assert!(relative_error(&outputs[1], &[0.9, 3.3].repeat(WIDTH)) < 1e-6);
}

#[test]
fn names_what_it_cannot_hold() {
    let Some(gpu) = open(Path::Portable, Some(SMALL_BINDING)) else { return };
    let model = fixture("v7");
    let refusal = |shape: Shape, tokens| {
        let plan = Plan::new(shape, 0..1, Capacity { slots: 1, tokens, logit_rows: 1 }).unwrap();
        gpu.clone().load(plan, DType::F16, &model).err().unwrap().to_string()
    };
    assert!(refusal(*model.shape(), 4096).contains("a step of 4096 tokens would take"));
    assert_eq!(
        refusal(Shape { hidden: 100, ..*model.shape() }, 1),
        "the WGPU shaders need a hidden width that is a multiple of 8, and this RWKV-7 has 100; use --backend cpu"
    );
}

/// Vulkan promises no larger binding than this one.
#[test]
fn a_step_shrinks_until_its_buffers_fit_a_binding() {
    let Some(gpu) = open(Path::F16, Some(128 << 20)) else { return };
    let tokens = |size| gpu.max_step_for(Checkpoint::open(&format!("random:{size}")).unwrap().shape()).tokens;
    assert_eq!(["13.3b", "qrwkv-32b", "qrwkv-72b"].map(tokens), [256, 128, 128]);
}

#[test]
fn knows_how_much_memory_is_free() {
    let Some(gpu) = open(Path::Portable, None) else { return };
    // Older drivers do not say, which only matters for a card.
    match budget::of(&gpu.adapter) {
        Some((free, total)) => assert!(0 < free && free <= total),
        None => assert_eq!(gpu.free_memory().is_err(), gpu.is_card()),
    }
}
