//! A recurrence, over several steps: `wkv7`, `arwkv`, `wkv6` or `gla`. Its settings are:
//!
//! - `heads`, the `rows` of a step, the `tokens` of each row, the number of `steps`, and the type of the `state`.
//! - For `arwkv`, `no_gate` and `no_norm`.
//! - For `gla`, `head_size` and `heads_per_key`.

use half::f16;
use half::slice::HalfFloatSliceExt;
use skein_model::engine::{
    Backend, Batch, Buffer, Capacity, Field, Gla, Layout, OutputKind, Per, Phase, Plan, Precision, Route, Row, Step,
    Wkv6, Wkv7,
};
use skein_model::reference::{relative_error, worse};
use skein_model::{Checkpoint, DType, Result, Shape, Version, Weights};

use super::twins::{self, Head};
use super::{CLASSES, Case, Outcome, check_all, median_time, open, random, to_f16};
use crate::cuda::Cuda;
use crate::cuda::driver::Memory;
use crate::cuda::scratch::{Scratch, is_f32};

/// A timing goes through this many layers, so that the L2 cache holds no state and no log until it is read again.
const TIMED_LAYERS: usize = 8;
/// The steps of one timing, which is a whole number of logs.
const TIMED_STEPS: usize = 20;

#[test]
#[ignore = "needs a GPU"]
fn gpu_recurrences_match_their_twin_in_every_class() {
    let operations = [
        "wkv7 heads=3",
        "arwkv heads=3",
        "arwkv heads=2 no_gate",
        "arwkv heads=2 no_norm",
        "wkv6 heads=3",
        "gla heads=4 heads_per_key=2 head_size=64",
        "gla heads=4 heads_per_key=2 head_size=128",
    ];
    let mut cases = Vec::new();
    for class in CLASSES.into_iter().filter(|&class| open(class).is_ok()) {
        for state in ["f16", "f32"] {
            for shape in ["rows=5 steps=3", "rows=2 tokens=37 steps=2", "rows=1 tokens=700 steps=2"] {
                cases.extend(operations.map(|operation| format!("{operation} kernels={class} state={state} {shape}")));
            }
        }
        // The state is read with each length of log.
        cases.extend((1..=9).map(|steps| format!("wkv7 kernels={class} heads=2 rows=300 steps={steps}")));
    }
    assert!(!cases.is_empty(), "there is no GPU");
    check_all(&cases, false);
}

/// The buffers and weights of a first layer, in the order of a [`Head`]'s.
struct Operands {
    shape: Shape,
    inputs: [Buffer; 6],
    output: Buffer,
    v_first: Buffer,
    vectors: [Memory; 7],
    /// One for each layer.
    states: Vec<Field>,
}

/// `version` is that of the models which have the recurrence.
pub(super) fn run(case: &Case<'_>, version: Version) -> Outcome {
    let (rows, len, shape) = (case.number("rows", 1), case.number("tokens", 1), shape(case, version));
    let Shape { layers, width, head_size, .. } = shape;
    let capacity = Capacity { slots: rows, tokens: (rows * len).next_multiple_of(64), logit_rows: 1 };
    let plan = Plan::new(shape, 0..layers, capacity).unwrap();
    let state = case.one_of("state", &[DType::F16, DType::F32]).unwrap_or(DType::F16);
    let mut cuda = Cuda::new(case.gpu(), &plan, state).unwrap();
    let vectors: [Vec<f32>; 7] = std::array::from_fn(|index| random(100 + index, width, 1.));
    let operands = Operands::new(&mut cuda, &plan, &vectors);
    let step = Step {
        rows: (0..rows as u32).map(|slot| Row { slot, len: len as u32, output: OutputKind::Nothing }).collect(),
        tokens: vec![0; rows * len],
        ..Step::default()
    };

    let mut checked = vec![0, rows / 2, rows - 1];
    checked.dedup();
    let (mut states, mut error) = (vec![vec![0.; width * head_size]; checked.len()], 0.);
    for number in 0..case.number("steps", 7) {
        let inputs = operands.fill_inputs(&cuda, number, rows * len);
        operands.run(&mut cuda, &step);
        let outputs = cuda.stream.download::<f16>(cuda.scratch.address(operands.output), rows * len * width).unwrap();
        for (&row, state) in checked.iter().zip(&mut states) {
            let mut expected = Vec::new();
            for token in row * len..(row + 1) * len {
                expected.extend(operands.twin(state, token, &inputs, &vectors));
            }
            let actual = outputs[row * len * width..][..len * width].to_f32_vec();
            error = worse(error, relative_error(&actual, &expected));
        }
    }
    for (&row, expected) in checked.iter().zip(&states) {
        error = worse(error, relative_error(&cuda.read_field(row, operands.states[0]).unwrap(), expected));
    }

    let mut time = None;
    if case.is_timed {
        let steps = |cuda: &mut Cuda| (0..TIMED_STEPS).for_each(|_| operands.run(cuda, &step));
        time = Some(median_time(&mut cuda, steps) / (TIMED_STEPS * layers) as u32);
    }
    let kernel = match (version, len) {
        (Version::Arwkv, _) => "wkv7_serial",
        (Version::V6, _) if len == 1 || head_size == 8 => "wkv6",
        (Version::V6, _) => "wkv6_prefill",
        (Version::Rwkv6Qwen2, 1) => "gla_decode",
        (Version::Rwkv6Qwen2, _) => "gla_prefill",
        (_, 1) if cuda.logs.defers(rows) => "wkv7_deferred",
        (_, 1) => "wkv7_decode",
        _ => "wkv7_prefill",
    };
    Outcome { kernel: kernel.into(), error, tolerance: 1e-3, time }
}

fn shape(case: &Case<'_>, version: Version) -> Shape {
    let mut shape = *Checkpoint::open(&format!("random:0.1b,version={version}")).unwrap().shape();
    shape.layers = if case.is_timed { TIMED_LAYERS } else { 1 };
    shape.head_size = case.number("head_size", shape.head_size);
    shape.width = shape.head_size * case.number("heads", 32);
    shape.vocab = 8;
    shape.switches.heads_per_key = case.number("heads_per_key", 1);
    if case.has("no_norm") {
        shape.switches.has_head_norm = false;
    }
    if case.has("no_gate") {
        shape.ranks.g = 0;
    }
    shape
}

impl Operands {
    /// The back end gets buffers of their own for them.
    fn new(cuda: &mut Cuda, plan: &Plan, vectors: &[Vec<f32>; 7]) -> Self {
        let shape = *plan.shape();
        let mut buffers = Vec::new();
        let mut add = |width, precision| {
            *buffers.push_mut(Buffer { id: buffers.len(), width, precision, per: Per::Token, phase: Phase::Always })
        };
        let has_f32_keys = shape.version == Version::Arwkv && shape.switches.has_head_norm;
        let of_keys = if has_f32_keys { Precision::Full } else { Precision::Activation };
        let [r, k] = [shape.width, shape.key_width()].map(|width| add(width, of_keys));
        let v = add(shape.key_width(), Precision::Activation);
        let [w, a, g, output, v_first] = [shape.width; 5].map(|width| add(width, Precision::Activation));
        cuda.stream.drain().unwrap();
        cuda.scratch = Scratch::new(&Layout { buffers, ..plan.layout().clone() }, &cuda.stream).unwrap();
        Self {
            shape,
            inputs: [r, k, v, w, a, g],
            output,
            v_first,
            vectors: vectors.clone().map(|values| cuda.load_vector(values).unwrap()),
            states: plan.layout().fields.iter().copied().filter(|field| field.is_wkv).collect(),
        }
    }

    /// Gives each step other values, and returns them.
    fn fill_inputs(&self, cuda: &Cuda, step: usize, tokens: usize) -> [Vec<f32>; 6] {
        let inputs = std::array::from_fn(|index| random(6 * step + index, tokens * self.inputs[index].width, 2.));
        for (&buffer, values) in self.inputs.iter().zip(&inputs) {
            if is_f32(buffer) {
                cuda.stream.upload(cuda.scratch.address(buffer), values).unwrap();
            } else {
                cuda.stream.upload(cuda.scratch.address(buffer), &to_f16(values)).unwrap();
            }
        }
        inputs
    }

    fn run(&self, cuda: &mut Cuda, step: &Step) {
        let pass = |cuda: &mut Cuda| self.states.iter().try_for_each(|&state| self.launch(cuda, state));
        cuda.start(
            &Batch { step, logit_rows: &[], inputs: &[], outputs: &[], route: Route::PLAIN, adapters: &[] },
            &pass,
        )
        .unwrap();
        while cuda.poll().unwrap().is_none() {}
    }

    fn launch(&self, cuda: &mut Cuda, state: Field) -> Result<()> {
        let &Self { shape, inputs: [r, k, v, w, a, g], output, v_first, .. } = self;
        let head_size = shape.head_size;
        match shape.version {
            Version::V6 => {
                let [w0, bonus, norm_weight, norm_bias, ..] = &self.vectors;
                let (w, g) = (Some(w), Some(g));
                cuda.wkv6(&Wkv6 { head_size, state, r, k, v, w, g, w0, bonus, norm_weight, norm_bias, output })
            }
            Version::Rwkv6Qwen2 => {
                let [w0, biases @ .., _, _, _] = &self.vectors;
                cuda.gla(&Gla { head_size, state, r, k, v, w, g, w0, biases, output })
            }
            _ => {
                let [w0, a0, k_k, k_a, r_k, norm @ ..] = &self.vectors;
                cuda.wkv7(&Wkv7 {
                    head_size,
                    state,
                    r,
                    k,
                    v,
                    w,
                    a,
                    g: (shape.ranks.g > 0).then_some(g),
                    v_first,
                    value_residual: None,
                    w0,
                    a0,
                    k_k,
                    k_a,
                    r_k,
                    norm: shape.switches.has_head_norm.then_some(norm),
                    output,
                })
            }
        }
    }

    /// Advances a row's state over one token, and returns that token's output.
    fn twin(&self, state: &mut [f32], token: usize, inputs: &[Vec<f32>; 6], vectors: &[Vec<f32>; 7]) -> Vec<f32> {
        let Shape { version, width, head_size, ranks, switches, .. } = self.shape;
        let mut output = Vec::new();
        for (index, state) in state.chunks_mut(head_size * head_size).enumerate() {
            // In a buffer that is narrower than the model, neighbouring heads share their channels.
            let first_channel = |own_width: usize| index / (width / own_width) * head_size;
            let inputs = std::array::from_fn(|input| {
                let own_width = self.inputs[input].width;
                &inputs[input][token * own_width + first_channel(own_width)..][..head_size]
            });
            // The biases of `k` and `v` are shared likewise.
            let vectors = std::array::from_fn(|vector| {
                let own_width = if matches!(vector, 2 | 3) { self.shape.key_width() } else { width };
                &vectors[vector][first_channel(own_width)..][..head_size]
            });
            let head = Head { state, inputs, vectors };
            output.extend(match version {
                Version::V6 => twins::wkv6(head),
                Version::Rwkv6Qwen2 => twins::gla(head),
                _ => twins::wkv7(head, ranks.g > 0, switches.has_head_norm),
            });
        }
        output
    }
}
