//! A group of matmuls. Its settings are:
//!
//! - `tokens`, `rows`, `columns`, and the `count` of such matrices.
//! - `quant`, and `low_rank`: the rows of one more matrix, which stays f16.
//! - `partial`: the output is f32, and may be left in parts. `by_input` is that too, with inputs that are mostly zero.
//! - `outlier`: one channel of each token is that many times as large as the others.

use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;
use skein_model::engine::{Activation, Buffer, Capacity, Layout, Matmul, Per, Phase, Plan, Precision};
use skein_model::quant::{FP8_MAX, fp8_code, fp8_value};
use skein_model::reference::{relative_error, worse};
use skein_model::{Checkpoint, DType, Quant, Tensor, Weights};

use super::{CLASSES, Case, Outcome, check_all, median_time, open, random, to_f16};
use crate::cuda::matrix::{Form, Matrix};
use crate::cuda::ops::{self, Choice, Multiplier};
use crate::cuda::scratch::{Scratch, is_f32, stride};
use crate::cuda::{Cuda, tiles};

/// A timing goes round copies of the matrices, which together are too large for the L2 cache.
const TIMED_BYTES: usize = 256 << 20;
/// The twin checks as many tokens as this many multiplications allow.
const CHECKED_WORK: usize = 1 << 28;

#[test]
#[ignore = "needs a GPU"]
fn gpu_matmuls_match_their_twin_in_every_format_and_class() {
    // No size is whole tiles. The deep ones go round every ring, and the tall one gives each block several tiles.
    let shapes = [
        "rows=264 columns=200 count=2 low_rank=40",
        "rows=300 columns=2496 partial",
        "rows=200 columns=4424 by_input",
        "rows=9000 columns=192 outlier=1000",
    ];
    let mut cases = Vec::new();
    for class in CLASSES {
        let Ok(gpu) = open(class) else {
            assert!(class != CLASSES[0], "there is no GPU");
            println!("SKIPPED: this GPU is too old for {class}");
            continue;
        };
        let formats = ["", "quant=int8", "quant=nf4", "quant=fp8"];
        for format in &formats[..3 + usize::from(gpu.abilities.has_fp8())] {
            for shape in shapes {
                for tokens in [1, 3, 8, 16, 24, 56, 120, 200, 1000] {
                    cases.push(format!("matmul kernels={class} {format} {shape} tokens={tokens}"));
                }
            }
            // Qwen's deepest matrix has more inputs than matvec.cu can stage, and DeepEmbed's last has half a block.
            for shape in ["rows=136 columns=29568 partial", "rows=296 columns=32"] {
                for tokens in [1, 3, 24] {
                    cases.push(format!("matmul kernels={class} {format} {shape} tokens={tokens}"));
                }
            }
        }
    }
    check_all(&cases, false);
}

/// One matmul of the group, with what the twin needs of it.
struct Member {
    copies: Vec<Matrix>,
    input: Buffer,
    output: Buffer,
    activation: Activation,
    /// As the format rounds them.
    weights: Vec<f32>,
    inputs: Vec<f32>,
}

pub(super) fn run(case: &Case<'_>) -> Outcome {
    let tokens = case.number("tokens", 1);
    let form = Form {
        rows: case.number("rows", 4096),
        columns: case.number("columns", 4096),
        by_input: case.has("by_input"),
        quant: case.one_of("quant", &[Quant::Int8, Quant::Nf4, Quant::Fp8]),
    };
    let mut forms = vec![form; case.number("count", 1)];
    if case.has("low_rank") {
        forms.push(Form { rows: case.number("low_rank", 0), quant: None, ..form });
    }
    let mut cuda = cuda_with_buffers(case, &forms, tokens);
    let bytes: usize = forms.iter().map(|form| form.bytes()).sum();
    let copies = if case.is_timed { TIMED_BYTES.div_ceil(bytes).min(64) } else { 1 };
    let members: Vec<_> = (0..forms.len()).map(|index| Member::new(&cuda, case, &forms, index, copies)).collect();
    let matmuls = |copy: usize| members.iter().map(|member| member.matmul(copy)).collect::<Vec<_>>();

    let choice = ops::choose(&ops::describe(&cuda, &matmuls(0)), cuda.gpu.abilities);
    ops::multiply(&cuda, &matmuls(0)).unwrap();
    // The kernels for a few tokens leave the inputs in f16.
    let has_fp8_inputs = !matches!(choice, Choice::Matvec | Choice::Sparse { .. });
    let error = members.iter().map(|member| member.error(&cuda, tokens, has_fp8_inputs)).fold(0., worse);

    let mut time = None;
    if case.is_timed {
        let launches = copies.max(32);
        cuda.stream.begin_recording().unwrap();
        for launch in 0..launches {
            ops::multiply(&cuda, &matmuls(launch % copies)).unwrap();
        }
        let graph = cuda.stream.end_recording().unwrap();
        time = Some(median_time(&mut cuda, |cuda| cuda.stream.replay(&graph).unwrap()) / launches as u32);
    }
    // Hopper's tensor cores keep fewer bits of an FP8 sum. Squaring doubles that error, which can exceed this limit in
    // a matrix of over 4,000 columns.
    let tolerance = if form.quant == Some(Quant::Fp8) && has_fp8_inputs { 2e-3 } else { 1e-3 };
    Outcome { kernel: format!("{choice:?}"), error, tolerance, time }
}

/// The input and the output of one matmul of the group.
fn buffers(case: &Case<'_>, forms: &[Form], index: usize) -> [Buffer; 2] {
    let buffer = |id, width, precision| Buffer { id, width, precision, per: Per::Token, phase: Phase::Always };
    let precision =
        if case.has("partial") || case.has("by_input") { Precision::Partial } else { Precision::Activation };
    [
        buffer(2 * index, forms[index].columns, Precision::Activation),
        buffer(2 * index + 1, forms[index].rows, precision),
    ]
}

/// A back end in a step of that many tokens, whose buffers are the group's.
fn cuda_with_buffers(case: &Case<'_>, forms: &[Form], tokens: usize) -> Cuda {
    let shape = *Checkpoint::open("random:0.1b,layers=1").unwrap().shape();
    let plan = Plan::new(shape, 0..1, Capacity { slots: 1, tokens: 1, logit_rows: 1 }).unwrap();
    let mut cuda = Cuda::new(case.gpu(), &plan, DType::F16).unwrap();
    let layout = Layout {
        capacity: Capacity { slots: 1, tokens: (8 * tokens).min(4096).max(tokens), logit_rows: 1 },
        fp8_inputs: forms.iter().map(|form| form.columns).sum(),
        buffers: (0..forms.len()).flat_map(|index| buffers(case, forms, index)).collect(),
        ..plan.layout().clone()
    };
    cuda.stream.drain().unwrap();
    cuda.scratch = Scratch::new(&layout, &cuda.stream).unwrap();
    cuda.multiplier = Multiplier::new(&layout).unwrap();
    cuda.tables.tokens.len = tokens;
    cuda
}

impl Member {
    fn new(cuda: &Cuda, case: &Case<'_>, forms: &[Form], index: usize, copies: usize) -> Self {
        let (form, [input, output]) = (forms[index], buffers(case, forms, index));
        let mut inputs = random(2 * index, cuda.tables.tokens.len * form.columns, 1.);
        if form.by_input {
            inputs.iter_mut().filter(|input| **input < 0.8).for_each(|input| *input = 0.);
        }
        for token in inputs.chunks_mut(form.columns) {
            token[3] = case.number("outlier", 1) as f32;
        }
        cuda.stream.upload(cuda.scratch.address(input), &to_f16(&inputs)).unwrap();
        // A sum that the kernel leaves out stays NaN.
        let poison = vec![u16::MAX; cuda.tables.tokens.len * stride(output) * if is_f32(output) { 2 } else { 1 }];
        cuda.stream.upload(cuda.scratch.address(output), &poison).unwrap();

        // Rows differ in size, so that a scale in the wrong place shows.
        let mut weights = random(2 * index + 1, form.rows * form.columns, 2. / (form.columns as f32).sqrt());
        for (row, weights) in weights.chunks_mut(form.columns).enumerate() {
            weights.iter_mut().for_each(|weight| *weight /= (1 << (row % 3)) as f32);
        }
        let copies: Vec<_> = (0..copies).map(|_| Matrix::new(form).unwrap()).collect();
        let weights = upload(cuda, &copies[0], weights);
        for copy in &copies[1..] {
            cuda.stream.copy(copy.address(), copies[0].address(), form.bytes()).unwrap();
        }

        let activations = [Activation::None, Activation::ReluSquared, Activation::Tanh];
        Self { copies, input, output, activation: activations[index % 3], weights, inputs }
    }

    fn matmul(&self, copy: usize) -> Matmul<'_, Cuda> {
        Matmul { matrix: &self.copies[copy], input: self.input, activation: self.activation, output: self.output }
    }

    fn error(&self, cuda: &Cuda, tokens: usize, has_fp8_inputs: bool) -> f64 {
        let (form, outputs) = (self.copies[0].form, self.outputs(cuda, tokens));
        // An odd spacing meets every place in a tile.
        let spacing = (tokens * form.rows * form.columns / CHECKED_WORK) | 1;
        let checked: Vec<usize> = (0..tokens).rev().step_by(spacing).collect();
        let error_of = |&token: &usize| {
            let mut inputs = self.inputs[token * form.columns..][..form.columns].to_vec();
            if has_fp8_inputs && form.quant == Some(Quant::Fp8) {
                let largest = inputs.iter().fold(0f32, |largest, input| largest.max(input.abs()));
                for input in &mut inputs {
                    *input = fp8_value(fp8_code(*input * (FP8_MAX / largest))) * (largest / FP8_MAX);
                }
            }
            let expected: Vec<f32> = self.weights.chunks(form.columns).map(|row| self.twin(row, &inputs)).collect();
            relative_error(&outputs[token * stride(self.output)..][..form.rows], &expected)
        };
        checked.par_iter().map(error_of).reduce(|| 0., worse)
    }

    fn twin(&self, weights: &[f32], inputs: &[f32]) -> f32 {
        let sum: f64 = weights.iter().zip(inputs).map(|(&weight, &input)| f64::from(weight * input)).sum();
        match self.activation {
            Activation::ReluSquared => sum.max(0.).powi(2) as f32,
            Activation::Tanh => sum.tanh() as f32,
            _ => sum as f32,
        }
    }

    /// With the partial sums added up.
    fn outputs(&self, cuda: &Cuda, tokens: usize) -> Vec<f32> {
        let (address, count) = (cuda.scratch.address(self.output), tokens * stride(self.output));
        if !is_f32(self.output) {
            return cuda.stream.download::<f16>(address, count).unwrap().to_f32_vec();
        }
        let parts: Vec<f32> = cuda.stream.download(address, cuda.scratch.parts(self.output).get() * count).unwrap();
        (0..count).map(|index| parts[index..].iter().step_by(count).sum()).collect()
    }
}

/// Fills the matrix, and returns the weights as it holds them.
fn upload(cuda: &Cuda, matrix: &Matrix, weights: Vec<f32>) -> Vec<f32> {
    let Form { rows, columns, by_input, quant } = matrix.form;
    if let Some(quant) = quant {
        let tensor = Tensor::from_f32("matrix", &[rows, columns], weights).unwrap();
        // The first piece ends within a band.
        let pieces = [0..rows * 2 / 3, rows * 2 / 3..rows].map(|rows| tensor.rows(rows));
        tiles::upload(&cuda.stream, matrix, quant, pieces.into_iter()).unwrap();
        return quant.encode(&tensor).unwrap().to_f32();
    }
    let rounded = to_f16(&weights);
    if by_input {
        let transposed: Vec<f16> = (0..rounded.len()).map(|at| rounded[at % rows * columns + at / rows]).collect();
        cuda.stream.upload(matrix.address(), &transposed).unwrap();
    } else {
        cuda.stream.upload(matrix.address(), &rounded).unwrap();
    }
    rounded.to_f32_vec()
}
