//! RWKV-7, written once for every back end. A layer is eight operations.
//!
//! A block's output waits in `delta`, and the next norm adds it to the residual stream. So between blocks the stream is
//! `x + delta`, except where a stage begins.

use super::{
    Activation, Backend, Buffer, Field, Layout, MatrixUse, Norm, NormKind, NormOutput, Per, Phase, Precision, Product,
    Wkv7,
};
use crate::{Result, Shape, Weights};

pub(super) struct Layer<B: Backend> {
    state: LayerState,
    head_size: usize,
    ln1: Affine<B>,
    time_mixes: Vec<(B::Vector, Buffer)>,
    /// The products of the mixed inputs, and then the second halves of the low-rank pairs.
    inward: Vec<Linear<B>>,
    outward: Vec<Linear<B>>,
    w0: B::Vector,
    a0: B::Vector,
    v0: Option<B::Vector>,
    k_k: B::Vector,
    k_a: B::Vector,
    r_k: B::Vector,
    ln_x: Affine<B>,
    output: Linear<B>,
    ln2: Affine<B>,
    channel_mix: [(B::Vector, Buffer); 1],
    key: Linear<B>,
    value: Linear<B>,
}

impl<B: Backend> Layer<B> {
    /// `pending` says whether `delta` holds the output of a layer before.
    pub(super) fn forward(&self, backend: &mut B, s: &Scratch, pending: bool) -> Result<()> {
        let mixed = NormOutput::Mixed { shift: self.state.att_shift, mixes: &self.time_mixes };
        backend.norm(&self.ln1.norm(s.x, pending.then_some(s.delta), Some(s.x_between), mixed))?;
        multiply(backend, &self.inward)?;
        multiply(backend, &self.outward)?;
        backend.wkv7(&Wkv7 {
            head_size: self.head_size,
            state: self.state.wkv,
            r: s.r.output,
            k: s.k.output,
            v: s.v.output,
            w: s.w.output,
            a: s.a.output,
            g: s.g.output,
            v_first: s.v_first,
            value_residual: self.v0.as_ref().map(|v0| (v0, s.v_gate.output)),
            w0: &self.w0,
            a0: &self.a0,
            k_k: &self.k_k,
            k_a: &self.k_a,
            r_k: &self.r_k,
            norm_weight: &self.ln_x.weight,
            norm_bias: &self.ln_x.bias,
            output: s.wkv,
        })?;
        multiply(backend, [&self.output])?;

        let mixed = NormOutput::Mixed { shift: self.state.ffn_shift, mixes: &self.channel_mix };
        backend.norm(&self.ln2.norm(s.x_between, Some(s.delta), Some(s.x), mixed))?;
        multiply(backend, [&self.key])?;
        multiply(backend, [&self.value])
    }

    pub(super) fn load(loader: &mut Loader<'_, B>, index: usize, s: &Scratch, state: LayerState) -> Result<Self> {
        let name = |part: &str| format!("blocks.{index}.{part}");
        let mut time_mixes = Vec::new();
        for (part, input) in ["r", "k", "v", "w", "a", "g"].into_iter().zip(s.time_inputs()) {
            time_mixes.push((loader.vector(&name(&format!("att.x_{part}")))?, input));
        }

        let (mut inward, mut outward) = (Vec::new(), Vec::new());
        for (part, path) in [("receptance", s.r), ("key", s.k), ("value", s.v)] {
            inward.push(loader.linear(
                &name(&format!("att.{part}.weight")),
                path.input,
                Activation::None,
                path.output,
            )?);
        }
        let pairs = [
            ("w", s.w, Activation::Tanh),
            ("a", s.a, Activation::None),
            ("g", s.g, Activation::Sigmoid),
            ("v", s.v_gate, Activation::None),
        ];
        for (part, path, between) in pairs.into_iter().take(if index == 0 { 3 } else { 4 }) {
            inward.push(loader.linear(&name(&format!("att.{part}1")), path.input, between, path.middle)?);
            outward.push(loader.linear(&name(&format!("att.{part}2")), path.middle, Activation::None, path.output)?);
        }

        Ok(Self {
            state,
            head_size: loader.weights.shape().head_size,
            ln1: loader.affine(&name("ln1"))?,
            time_mixes,
            inward,
            outward,
            w0: loader.vector(&name("att.w0"))?,
            a0: loader.vector(&name("att.a0"))?,
            v0: (index > 0).then(|| loader.vector(&name("att.v0"))).transpose()?,
            k_k: loader.vector(&name("att.k_k"))?,
            k_a: loader.vector(&name("att.k_a"))?,
            r_k: loader.vector(&name("att.r_k"))?,
            ln_x: loader.affine(&name("att.ln_x"))?,
            output: loader.linear(&name("att.output.weight"), s.wkv, Activation::None, s.delta)?,
            ln2: loader.affine(&name("ln2"))?,
            channel_mix: [(loader.vector(&name("ffn.x_k"))?, s.ffn.input)],
            key: loader.linear(&name("ffn.key.weight"), s.ffn.input, Activation::ReluSquared, s.ffn.output)?,
            value: Linear {
                matrix: loader.matrix(&name("ffn.value.weight"), MatrixUse::SparseInput)?,
                input: s.ffn.output,
                activation: Activation::None,
                output: s.delta,
            },
        })
    }
}

pub(super) struct Embedding<B: Backend> {
    table: B::Matrix,
    ln0: Affine<B>,
}

impl<B: Backend> Embedding<B> {
    pub(super) fn forward(&self, backend: &mut B, s: &Scratch) -> Result<()> {
        backend.embed(&self.table, s.x_between)?;
        backend.norm(&self.ln0.norm(s.x_between, None, None, NormOutput::Plain(s.x)))
    }

    pub(super) fn load(loader: &mut Loader<'_, B>) -> Result<Self> {
        Ok(Self { table: loader.matrix("emb.weight", MatrixUse::Lookup)?, ln0: loader.affine("blocks.0.ln0")? })
    }
}

pub(super) struct Head<B: Backend> {
    ln_out: Affine<B>,
    linear: Linear<B>,
}

impl<B: Backend> Head<B> {
    pub(super) fn forward(&self, backend: &mut B, s: &Scratch) -> Result<()> {
        backend.norm(&self.ln_out.norm(s.x, Some(s.delta), None, NormOutput::Plain(self.linear.input)))?;
        multiply(backend, [&self.linear])?;
        backend.emit(self.linear.output)
    }

    pub(super) fn load(loader: &mut Loader<'_, B>, path: Path) -> Result<Self> {
        let linear = loader.linear("head.weight", path.input, Activation::None, path.output)?;
        Ok(Self { ln_out: loader.affine("ln_out")?, linear })
    }
}

/// The buffers of a pass, which all of a stage's layers share.
pub(super) struct Scratch {
    /// The residual stream before a layer, and between its two blocks.
    pub(super) x: Buffer,
    pub(super) x_between: Buffer,
    pub(super) delta: Buffer,
    pub(super) v_first: Buffer,
    /// The residual stream after the layer whose hidden vectors are wanted.
    pub(super) tap: Buffer,
    r: Path,
    k: Path,
    v: Path,
    w: LowRankPath,
    a: LowRankPath,
    g: LowRankPath,
    v_gate: LowRankPath,
    wkv: Buffer,
    ffn: Path,
    pub(super) head: Option<Path>,
}

#[derive(Clone, Copy)]
pub(super) struct Path {
    input: Buffer,
    pub(super) output: Buffer,
}

#[derive(Clone, Copy)]
struct LowRankPath {
    input: Buffer,
    middle: Buffer,
    output: Buffer,
}

impl Scratch {
    pub(super) fn plan(shape: &Shape, layout: &mut Layout) -> Self {
        let Shape { width, hidden, ranks, .. } = *shape;
        let head = layout.sampled_vocab.map(|vocab| Path {
            input: layout.add_buffer(width, Precision::Activation, Per::Pick, Phase::Head),
            output: layout.add_buffer(vocab, Precision::Full, Per::Pick, Phase::Head),
        });
        let mut add = |precision| layout.add_buffer(width, precision, Per::Token, Phase::Always);
        let ([x, x_between, v_first, tap], delta) = ([Precision::Full; 4].map(&mut add), add(Precision::Partial));

        let mut add = |width, phase| layout.add_buffer(width, Precision::Activation, Per::Token, phase);
        let ffn = Path { input: add(width, Phase::ChannelMix), output: add(hidden, Phase::ChannelMix) };
        let mut add = |width| add(width, Phase::TimeMix);
        let [r, k, v] = [(); 3].map(|()| Path { input: add(width), output: add(width) });
        let [w, a, g] = [ranks.w, ranks.a, ranks.g].map(|rank| LowRankPath {
            input: add(width),
            middle: add(rank),
            output: add(width),
        });
        let v_gate = LowRankPath { input: v.input, middle: add(ranks.v), output: add(width) };
        Self { x, x_between, delta, v_first, tap, r, k, v, w, a, g, v_gate, wkv: add(width), ffn, head }
    }

    fn time_inputs(&self) -> [Buffer; 6] {
        [self.r.input, self.k.input, self.v.input, self.w.input, self.a.input, self.g.input]
    }
}

#[derive(Clone, Copy)]
pub(super) struct LayerState {
    att_shift: Field,
    wkv: Field,
    ffn_shift: Field,
}

impl LayerState {
    pub(super) fn plan(shape: &Shape, layout: &mut Layout) -> Self {
        Self {
            att_shift: layout.add_field(shape.width, false),
            wkv: layout.add_field(shape.width * shape.head_size, true),
            ffn_shift: layout.add_field(shape.width, false),
        }
    }

    /// Each field, with the name and shape that it has outside the engine.
    pub(super) fn tensors(&self, shape: &Shape, layer: usize) -> [(Field, String, Vec<usize>); 3] {
        [
            (self.att_shift, format!("state.{layer}.att_shift"), vec![shape.width]),
            (self.wkv, format!("state.{layer}.wkv"), vec![shape.heads(), shape.head_size, shape.head_size]),
            (self.ffn_shift, format!("state.{layer}.ffn_shift"), vec![shape.width]),
        ]
    }
}

/// A matrix, wired to its buffers.
struct Linear<B: Backend> {
    matrix: B::Matrix,
    input: Buffer,
    activation: Activation,
    output: Buffer,
}

fn multiply<'a, B: Backend + 'a>(backend: &mut B, linears: impl IntoIterator<Item = &'a Linear<B>>) -> Result<()> {
    let product = |linear: &'a Linear<B>| {
        let &Linear { ref matrix, input, activation, output } = linear;
        Product { matrix, input, activation, output }
    };
    backend.multiply(&linears.into_iter().map(product).collect::<Vec<_>>())
}

/// A layer norm's weights.
struct Affine<B: Backend> {
    weight: B::Vector,
    bias: B::Vector,
}

impl<B: Backend> Affine<B> {
    fn norm<'a>(
        &'a self,
        x: Buffer,
        delta: Option<Buffer>,
        sum: Option<Buffer>,
        output: NormOutput<'a, B>,
    ) -> Norm<'a, B> {
        Norm { kind: NormKind::Layer, x, delta, sum, weight: &self.weight, bias: &self.bias, output }
    }
}

/// Moves named weights onto a back end.
pub(super) struct Loader<'a, B> {
    pub(super) backend: &'a mut B,
    pub(super) weights: &'a dyn Weights,
}

impl<B: Backend> Loader<'_, B> {
    fn vector(&mut self, name: &str) -> Result<B::Vector> {
        self.backend.load_vector(self.weights.vector(name)?)
    }

    fn matrix(&mut self, name: &str, usage: MatrixUse) -> Result<B::Matrix> {
        self.backend.load_matrix(&self.weights.matrix(name)?, usage)
    }

    fn linear(&mut self, name: &str, input: Buffer, activation: Activation, output: Buffer) -> Result<Linear<B>> {
        Ok(Linear { matrix: self.matrix(name, MatrixUse::Dense)?, input, activation, output })
    }

    fn affine(&mut self, name: &str) -> Result<Affine<B>> {
        Ok(Affine { weight: self.vector(&format!("{name}.weight"))?, bias: self.vector(&format!("{name}.bias"))? })
    }
}
