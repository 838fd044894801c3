//! What a device offers: a few coarse, fused operations over buffers that were planned at load.

use std::ops::Range;

use super::{AdapterKey, Buffer, Capacity, Field, LogitRow, Per, Plan, Sampled, Step};
use crate::sampling::Sampler;
use crate::{Factors, MatrixSource, Quant, Result, Tensor};

/// Slots, ids and sizes are checked before they reach a back end.
pub trait Backend: Sized + 'static {
    type Vector: Sync;
    type Matrix: Sync;

    /// How many batches may be unpolled at once.
    const DEPTH: usize;

    fn load_vector(&mut self, values: Vec<f32>) -> Result<Self::Vector>;
    /// With a `quant`, the matrix is kept as [`Quant::encode`] makes it. A table for lookups never has one.
    fn load_matrix(
        &mut self,
        source: &MatrixSource<'_>,
        usage: MatrixUse,
        quant: Option<Quant>,
    ) -> Result<Self::Matrix>;

    /// Keeps the weights that were loaded, and makes all else anew for a plan that differs in its slots. The old slots'
    /// memory is freed first.
    fn with_slots(self, plan: &Plan) -> Result<Self>;

    /// Has the factors for each of the stage's [`crate::Adapter::targets`], by its index there. After a failure, the
    /// back end is as it was.
    fn load_adapter(&mut self, key: AdapterKey, factors: &[Option<&Factors>]) -> Result<()>;
    /// It is loaded, and no later batch uses it.
    fn unload_adapter(&mut self, key: AdapterKey) -> Result<()>;

    // These act on a slot after every batch that was started, and before the next.
    fn reset(&mut self, slot: usize) -> Result<()>;
    /// Copies the state, and not the sampler. The two slots differ.
    fn copy(&mut self, slot: usize, from: usize) -> Result<()>;
    fn set_sampler(&mut self, slot: usize, sampler: Sampler) -> Result<()>;
    fn read_field(&mut self, slot: usize, field: Field) -> Result<Vec<f32>>;
    fn write_field(&mut self, slot: usize, field: Field, values: &[f32]) -> Result<()>;

    /// Starts a batch. `pass` calls the operations below: the same ones for every batch of the same [`Route`],
    /// but for the head, which a batch without logit rows skips, and for what [`Self::is_adapted`] says. So a back end
    /// may record them once and replay them.
    fn start(&mut self, batch: &Batch<'_>, pass: &Pass<'_, Self>) -> Result<()>;

    /// The oldest batch's results, if it has finished.
    fn poll(&mut self) -> Result<Option<Finished>>;

    /// Looks up each token's row. An id outside the table gives NaN, and so fails its own sequence alone.
    fn embed(&mut self, table: &Self::Matrix, output: Buffer) -> Result<()>;

    fn norm(&mut self, norm: &Norm<'_, Self>) -> Result<()>;

    /// `sum = x + delta`.
    fn add(&mut self, x: Buffer, delta: Buffer, sum: Buffer) -> Result<()>;

    fn blend(&mut self, blend: &Blend<'_, Self>) -> Result<()>;

    /// `delta = delta · gate`, for each channel.
    fn gate(&mut self, delta: Buffer, gate: Buffer) -> Result<()>;

    /// Multiplies each channel of `values` by what `factor` makes of `factors`. Both buffers hold activations.
    fn scale(&mut self, values: Buffer, factors: Buffer, factor: Factor<'_, Self>) -> Result<()>;

    fn deep_embed(&mut self, deep_embed: &DeepEmbed) -> Result<()>;

    /// Up to seven matmuls that do not depend on each other, and that have the same number of rows. Some may be
    /// quantised and others not.
    fn multiply(&mut self, matmuls: &[Matmul<'_, Self>]) -> Result<()>;

    /// Whether a row of this batch may have an adapter that changes that target. It is false if no row has any.
    fn is_adapted(&self, target: usize) -> bool;

    /// Finishes up to four matmuls of one group, which were run without their activations.
    fn adapt(&mut self, adaptations: &[Adaptation]) -> Result<()>;

    fn wkv4(&mut self, wkv: &Wkv4<'_, Self>) -> Result<()>;
    fn wkv6(&mut self, wkv: &Wkv6<'_, Self>) -> Result<()>;
    fn wkv7(&mut self, wkv: &Wkv7<'_, Self>) -> Result<()>;
    fn gla(&mut self, gla: &Gla<'_, Self>) -> Result<()>;

    /// Calls `head` for each of the [`head_windows`] of the batch's logit rows. During a call, the operations see only
    /// that window's logit rows. A back end whose buffers grow as needed may take them all at once.
    fn run_head(&mut self, head: &Pass<'_, Self>) -> Result<()>;

    /// Makes a [`Sampled`] of each logit row, as its [`LogitRow::output`] says. The logits that the host reads stay
    /// unchanged.
    fn sample(&mut self, logits: Buffer) -> Result<()>;
}

/// Cuts that many logit rows into windows that fit the head's buffers. The first rows come last, so that their logits
/// are left for the host to read.
pub fn head_windows(logit_rows: usize) -> impl Iterator<Item = Range<usize>> {
    let starts = (0..logit_rows).step_by(Capacity::HEAD_ROWS).rev();
    starts.map(move |start| start..logit_rows.min(start + Capacity::HEAD_ROWS))
}

pub type Pass<'a, B> = dyn Fn(&mut B) -> Result<()> + Sync + 'a;

/// A step that has rows, as one stage runs it.
pub struct Batch<'a> {
    pub step: &'a Step,
    /// Empty unless the stage has the head.
    pub logit_rows: &'a [LogitRow],
    pub inputs: &'a [Input],
    /// Buffers to read after the pass, and which of their rows. None holds partial sums.
    pub outputs: &'a [(Buffer, Range<usize>)],
    pub route: Route,
    /// Each slot's adapter. It is empty if no row has one, and the adapter of a slot that has a row is loaded.
    pub adapters: &'a [Option<AdapterKey>],
}

/// Rows of any type to put into a buffer before the pass. Its other rows stay as the last batch left them.
pub struct Input {
    pub buffer: Buffer,
    pub first_row: usize,
    pub rows: Tensor,
}

/// Which operations a pass calls.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Route {
    Layers {
        /// The layer after which the residual stream is copied aside.
        tap: Option<usize>,
        /// Whether the last layer's output is added to the residual stream, for the host or a later batch to read.
        ends_in_sum: bool,
    },
    /// Only the head runs, on rows of that sum. The step's tokens are placeholders, and no state changes.
    Head,
}

impl Route {
    pub const PLAIN: Self = Self::Layers { tap: None, ends_in_sum: false };
}

impl Batch<'_> {
    /// The adapter of each token, or of each logit row. It is empty if no row has one.
    pub fn row_adapters(&self, per: Per) -> Vec<Option<AdapterKey>> {
        let of = |slot: u32| self.adapters[slot as usize];
        match per {
            _ if self.adapters.is_empty() => Vec::new(),
            Per::Token => {
                self.step.rows.iter().flat_map(|row| std::iter::repeat_n(of(row.slot), row.len as usize)).collect()
            }
            Per::LogitRow => self.logit_rows.iter().map(|row| of(row.slot)).collect(),
        }
    }

    /// The adapters that its rows have, each once.
    pub fn adapters_in_use(&self) -> Vec<AdapterKey> {
        let mut keys: Vec<_> = self.step.rows.iter().filter_map(|row| *self.adapters.get(row.slot as usize)?).collect();
        keys.sort_unstable();
        keys.dedup();
        keys
    }
}

pub struct Finished {
    /// One for each logit row. Those of [`super::OutputKind::Logits`] mean nothing.
    pub sampled: Vec<Sampled>,
    /// The rows of each of [`Batch::outputs`], in the type that the back end holds them in.
    pub outputs: Vec<Tensor>,
}

/// How a matrix will be read, so that a back end can choose its layout.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MatrixUse {
    Lookup,
    Dense,
    /// Multiplied by inputs that are mostly zero.
    SparseInput,
}

/// `normal = norm(x + delta) · weight + bias`, over all channels.
pub struct Norm<'a, B: Backend> {
    pub kind: NormKind,
    pub epsilon: f32,
    pub x: Buffer,
    pub delta: Option<Buffer>,
    /// Where `x + delta` goes. It is never `x`, whose rows neighbouring tokens still read.
    pub sum: Option<Buffer>,
    pub weight: &'a B::Vector,
    pub bias: &'a B::Vector,
    pub output: NormOutput<'a, B>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NormKind {
    /// Subtracts the mean, and divides by the deviation.
    Layer,
    /// Divides by the root mean square.
    Rms,
}

pub enum NormOutput<'a, B: Backend> {
    /// `normal` itself. A buffer with a row for each logit row gets only those tokens.
    Plain(Buffer),
    /// For each of up to six mixes, `normal + (before - normal) · mix`, where `before` is the previous token's
    /// `normal`. The `shift` field carries that from one step to the next.
    Mixed { shift: Field, mixes: &'a [(B::Vector, Buffer)] },
}

/// RWKV-6's token shift, whose shares differ from token to token. For each of the five parts `(mix, offset, output)`:
/// `output = now + (before - now) · (mix + offset)`.
pub struct Blend<'a, B: Backend> {
    pub now: Buffer,
    pub before: Buffer,
    pub parts: &'a [(B::Vector, Buffer, Buffer)],
}

pub enum Factor<'a, B: Backend> {
    /// `x · σ(x)`.
    Silu,
    /// `x + bias`.
    Plus(&'a B::Vector),
}

/// Each token's `input`, as a row, times a square matrix of that token's own: `output = input · (table + projected)`.
pub struct DeepEmbed {
    pub input: Buffer,
    /// The matrix's two terms, with one row after the other. The first is f32.
    pub table: Buffer,
    pub projected: Buffer,
    pub output: Buffer,
}

/// `output = activation(input · matrixᵀ)`, with f32 sums.
pub struct Matmul<'a, B: Backend> {
    pub matrix: &'a B::Matrix,
    pub input: Buffer,
    pub activation: Activation,
    pub output: Buffer,
}

/// `output = activation(output + (input · downᵀ) · up)`, with the factors of each row's own adapter. A row without any
/// for this target gets only the activation. An output that is kept as partial sums has no activation.
#[derive(Clone, Copy)]
pub struct Adaptation {
    pub target: usize,
    pub input: Buffer,
    pub activation: Activation,
    pub output: Buffer,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activation {
    None,
    Tanh,
    Sigmoid,
    /// `max(x, 0)²`. NaN stays NaN.
    ReluSquared,
    /// `x · σ(x)`.
    Silu,
}

/// RWKV-4's recurrence: for each channel, a decaying average of `v` weighted by `exp(k)`. Its numerator is
/// `aa · exp(pp)` and its denominator `bb · exp(pp)`, so that nothing overflows. All three fields and `k` are f32.
///
/// ```text
/// if bb = 0: pp = -1e30                    (the state is empty)
/// p = max(pp, bonus + k)                   old = exp(pp - p)        new = exp(bonus + k - p)
/// output = r · (old · aa + new · v) / (old · bb + new)              (the matmul has made r a sigmoid)
/// p = max(pp - exp(w0), k)                 old = exp(pp - exp(w0) - p)        new = exp(k - p)
/// aa = old · aa + new · v                  bb = old · bb + new      pp = p
/// ```
pub struct Wkv4<'a, B: Backend> {
    /// `aa`, `bb` and `pp`.
    pub state: [Field; 3],
    pub r: Buffer,
    pub k: Buffer,
    pub v: Buffer,
    pub w0: &'a B::Vector,
    pub bonus: &'a B::Vector,
    pub output: Buffer,
}

/// The recurrence of RWKV-5 and 6, with its norm and gate. For each head, with its state `S[value, key]`:
///
/// ```text
/// y = S r + Σ(r · k · bonus) · v
/// S = S · diag(exp(-exp(w0 + w))) + v kᵀ
/// output = (norm(y) · norm_weight + norm_bias) · g      with ε = 64e-5
/// ```
pub struct Wkv6<'a, B: Backend> {
    /// 64 in published models, and 8 in some small ones.
    pub head_size: usize,
    pub state: Field,
    pub r: Buffer,
    pub k: Buffer,
    pub v: Buffer,
    /// Zero if absent, as in RWKV-5.
    pub w: Option<Buffer>,
    /// One if absent, as in RWKV-5.0.
    pub g: Option<Buffer>,
    pub w0: &'a B::Vector,
    pub bonus: &'a B::Vector,
    pub norm_weight: &'a B::Vector,
    pub norm_bias: &'a B::Vector,
    pub output: Buffer,
}

/// RWKV-7's recurrence with all the element-wise work around it. For each head, with its state `S[value, key]`:
///
/// ```text
/// decay = exp(-exp(-0.5) · σ(w0 + w))      rate = σ(a0 + a)
/// κ = normalize(k · k_k)                    k' = k · (1 + (rate - 1) · k_a)
/// v' = v + (v_first - v) · σ(v0 + v_gate)   or, in the first layer, v_first = v' = v
/// S = S · diag(decay) - (S κ)(κ · rate)ᵀ + v' k'ᵀ
/// output = (norm(S r) · norm_weight + norm_bias + Σ(r · k' · r_k) · v') · g      with ε = 64e-5
/// ```
pub struct Wkv7<'a, B: Backend> {
    pub head_size: usize,
    pub state: Field,
    /// In an ARWKV, `r` and `k` may both be f32.
    pub r: Buffer,
    pub k: Buffer,
    pub v: Buffer,
    pub w: Buffer,
    pub a: Buffer,
    /// One if absent, as in some ARWKVs.
    pub g: Option<Buffer>,
    pub v_first: Buffer,
    /// `v0` and `v_gate`, in every layer but the first.
    pub value_residual: Option<(&'a B::Vector, Buffer)>,
    pub w0: &'a B::Vector,
    pub a0: &'a B::Vector,
    pub k_k: &'a B::Vector,
    pub k_a: &'a B::Vector,
    pub r_k: &'a B::Vector,
    /// `norm_weight` and `norm_bias`. Without them, `S r` stays as it is.
    pub norm: Option<&'a [B::Vector; 2]>,
    pub output: Buffer,
}

/// RWKV6Qwen2's recurrence, a gated linear attention. `k` and `v` may have fewer heads than `r`, and then neighbouring
/// heads share one. Each of the three has its bias added first. For each head, with its state `S[value, key]`:
///
/// ```text
/// decay = exp(max(-5, -exp(w0 + w)))
/// S = S · diag(decay) + v (k · (1 - decay))ᵀ
/// output = S r / √head_size · g
/// ```
pub struct Gla<'a, B: Backend> {
    pub head_size: usize,
    pub state: Field,
    pub r: Buffer,
    pub k: Buffer,
    pub v: Buffer,
    pub w: Buffer,
    pub g: Buffer,
    pub w0: &'a B::Vector,
    /// Of `r`, `k` and `v`.
    pub biases: &'a [B::Vector; 3],
    pub output: Buffer,
}
