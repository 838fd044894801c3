//! RWKV-7's recurrence, over several steps. Its settings are `heads`, the `rows` of a step, the `tokens` of each row,
//! the number of `steps`, and the type of the `state`.

use half::f16;
use half::slice::HalfFloatSliceExt;
use skein_model::engine::{Backend, Batch, Buffer, Capacity, Field, OutputKind, Per, Plan, Precision, Row, Step, Wkv7};
use skein_model::reference::relative_error;
use skein_model::{Checkpoint, DType, Shape, Weights};

use super::{CLASSES, Case, Outcome, check_all, median_time, open, random, to_f16, worse};
use crate::cuda::Cuda;
use crate::cuda::driver::Memory;

const HEAD: usize = 64;
/// A timing goes through this many layers, so that the L2 cache holds no state and no log until it is read again.
const TIMED_LAYERS: usize = 8;
/// The steps of one timing, which is a whole number of logs.
const TIMED_STEPS: usize = 20;

#[test]
#[ignore = "needs a GPU"]
fn gpu_recurrences_match_their_twin_in_every_class() {
    let mut cases = Vec::new();
    for class in CLASSES.into_iter().filter(|&class| open(class).is_ok()) {
        for state in ["f16", "f32"] {
            for shape in ["rows=3 steps=3", "rows=2 tokens=37 steps=2", "rows=1 tokens=700 steps=2"] {
                cases.push(format!("wkv7 kernels={class} state={state} heads=3 {shape}"));
            }
        }
        // The state is read with each length of log.
        cases.extend((1..=9).map(|steps| format!("wkv7 kernels={class} heads=2 rows=300 steps={steps}")));
    }
    assert!(!cases.is_empty(), "there is no GPU");
    check_all(&cases, false);
}

/// The buffers and weights of a first layer, in the order of `twin`'s arguments.
struct Operands {
    inputs: [Buffer; 6],
    output: Buffer,
    v_first: Buffer,
    vectors: [Memory; 7],
    /// One for each layer.
    states: Vec<Field>,
}

pub(super) fn run(case: &Case<'_>) -> Outcome {
    let (rows, len, width) = (case.number("rows", 1), case.number("tokens", 1), HEAD * case.number("heads", 32));
    let layers = if case.is_timed { TIMED_LAYERS } else { 1 };
    let shape = Shape { layers, width, vocab: 8, ..*Checkpoint::open("random:0.1b").unwrap().shape() };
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
    let (mut states, mut error) = (vec![vec![0.; width * HEAD]; checked.len()], 0.);
    for number in 0..case.number("steps", 7) {
        let inputs: [Vec<f32>; 6] = std::array::from_fn(|index| random(6 * number + index, rows * len * width, 2.));
        for (&buffer, values) in operands.inputs.iter().zip(&inputs) {
            cuda.stream.upload(cuda.scratch.address(buffer), &to_f16(values)).unwrap();
        }
        operands.run(&mut cuda, &step);
        let outputs = cuda.stream.download::<f16>(cuda.scratch.address(operands.output), rows * len * width).unwrap();
        for (&row, state) in checked.iter().zip(&mut states) {
            let mut expected = Vec::new();
            for at in (row * len * width..(row + 1) * len * width).step_by(HEAD) {
                let state = &mut state[at % width * HEAD..][..HEAD * HEAD];
                let vectors = vectors.each_ref().map(|vector| &vector[at % width..][..HEAD]);
                expected.extend(twin(state, inputs.each_ref().map(|input| &input[at..][..HEAD]), vectors));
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
    let kernel = match len {
        1 if cuda.logs.defers(rows) => "wkv7_deferred",
        1 => "wkv7_decode",
        _ => "wkv7_prefill",
    };
    Outcome { kernel: kernel.into(), error, tolerance: 1e-3, time }
}

impl Operands {
    fn new(cuda: &mut Cuda, plan: &Plan, vectors: &[Vec<f32>; 7]) -> Self {
        let (layout, width) = (plan.layout(), plan.shape().width);
        let of = |precision| -> Vec<Buffer> {
            let suits =
                |buffer: &Buffer| (buffer.width, buffer.precision, buffer.per) == (width, precision, Per::Token);
            // The last ones are all of the time mix, and so do not lie on top of each other.
            layout.buffers.iter().rev().copied().filter(suits).collect()
        };
        let activations = of(Precision::Activation);
        Self {
            inputs: std::array::from_fn(|index| activations[index]),
            output: activations[6],
            v_first: of(Precision::Full)[0],
            vectors: vectors.clone().map(|values| cuda.load_vector(values).unwrap()),
            states: layout.fields.iter().copied().filter(|field| field.is_wkv).collect(),
        }
    }

    fn run(&self, cuda: &mut Cuda, step: &Step) {
        let &Self { inputs: [r, k, v, w, a, g], output, v_first, .. } = self;
        let [w0, a0, k_k, k_a, r_k, norm @ ..] = &self.vectors;
        let pass = |cuda: &mut Cuda| {
            self.states.iter().try_for_each(|&state| {
                cuda.wkv7(&Wkv7 {
                    head_size: HEAD,
                    state,
                    r,
                    k,
                    v,
                    w,
                    a,
                    g: Some(g),
                    v_first,
                    value_residual: None,
                    w0,
                    a0,
                    k_k,
                    k_a,
                    r_k,
                    norm: Some(norm),
                    output,
                })
            })
        };
        cuda.start(&Batch { step, logit_rows: &[], inputs: &[], outputs: &[], tap: None, adapters: &[] }, &pass)
            .unwrap();
        while cuda.poll().unwrap().is_none() {}
    }
}

/// One token of one head, as [`Wkv7`] states it.
fn twin(state: &mut [f32], inputs: [&[f32]; 6], vectors: [&[f32]; 7]) -> [f32; HEAD] {
    let ([r, k, v, w, a, g], [w0, a0, k_k, k_a, r_k, norm_weight, norm_bias]) = (inputs, vectors);
    let each = |value: &dyn Fn(usize) -> f32| -> [f32; HEAD] { std::array::from_fn(value) };
    let sum = |term: &dyn Fn(usize) -> f32| -> f32 { (0..HEAD).map(term).sum() };
    let sigmoid = |x: f32| 1. / (1. + (-x).exp());

    let decay = each(&|c| (-(-0.5f32).exp() * sigmoid(w0[c] + w[c])).exp());
    let rate = each(&|c| sigmoid(a0[c] + a[c]));
    let length = sum(&|c| (k[c] * k_k[c]).powi(2)).sqrt();
    let kappa = each(&|c| k[c] * k_k[c] / length);
    let key = each(&|c| k[c] * (1. + (rate[c] - 1.) * k_a[c]));
    let mut y = [0.; HEAD];
    for (row, state) in state.chunks_mut(HEAD).enumerate() {
        let removed = sum(&|c| state[c] * kappa[c]);
        let next = each(&|c| state[c] * decay[c] - removed * kappa[c] * rate[c] + v[row] * key[c]);
        state.copy_from_slice(&next);
        y[row] = sum(&|c| state[c] * r[c]);
    }
    let mean = sum(&|c| y[c]) / HEAD as f32;
    let deviation = (sum(&|c| (y[c] - mean).powi(2)) / HEAD as f32 + 64e-5).sqrt();
    let bonus = sum(&|c| r[c] * key[c] * r_k[c]);
    each(&|c| ((y[c] - mean) / deviation * norm_weight[c] + norm_bias[c] + bonus * v[c]) * g[c])
}
