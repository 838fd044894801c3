//! The second block of a layer, with its norm: every kind of [`FeedForward`].

use super::parts::{Affine, Linear, Loader, Mixes, multiply};
use super::scratch::{Path, Scratch};
use super::{
    Activation, Backend, Buffer, DeepEmbed, Factor, Field, Layout, MatrixUse, NormOutput, Per, Phase, Precision,
};
use crate::{FeedForward, Result, Shape};

pub(super) struct ChannelMix<B: Backend> {
    ln2: Affine<B>,
    /// The state of the token shift, if the block has one.
    shift: Option<Field>,
    mixes: Mixes<B>,
    /// The key, and the matmuls that run beside it.
    inward: Vec<Linear<B>>,
    scaling: Scaling<B>,
    value: Linear<B>,
}

/// What is multiplied in, channel by channel, beside the key and the value.
enum Scaling<B: Backend> {
    None,
    /// This gate multiplies the block's output.
    Output(Buffer),
    /// The SiLU of this gate multiplies the hidden activations.
    Hidden(Buffer),
    DeepEmbed(Box<DeepEmbedding<B>>),
}

struct DeepEmbedding<B: Backend> {
    table: B::Matrix,
    middle: DeepEmbed,
    s2: Linear<B>,
    s0: B::Vector,
}

impl<B: Backend> ChannelMix<B> {
    pub(super) fn forward(&self, backend: &mut B, s: &Scratch) -> Result<()> {
        let Path { input, output: hidden } = s.ffn.key;
        let normal = match self.shift {
            Some(shift) => NormOutput::Mixed { shift, mixes: &self.mixes },
            None => NormOutput::Plain(input),
        };
        backend.norm(&self.ln2.norm(s.x_between, Some(s.delta), Some(s.x), normal))?;
        multiply(backend, &self.inward)?;
        match &self.scaling {
            Scaling::Hidden(gate) => backend.scale(hidden, *gate, Factor::Silu)?,
            Scaling::DeepEmbed(embedding) => embedding.scale(backend, hidden)?,
            Scaling::None | Scaling::Output(_) => {}
        }
        multiply(backend, [&self.value])?;
        if let Scaling::Output(gate) = self.scaling {
            backend.gate(s.delta, gate)?;
        }
        Ok(())
    }

    /// `state` is the layer's. A token shift has its last field.
    pub(super) fn load(loader: &mut Loader<'_, B>, s: &Scratch, state: &[Field]) -> Result<Self> {
        let Buffers { key, beside } = s.ffn;
        let mut mixes = Mixes::<B>::new();
        let (key_matrix, shift, value_use) = if matches!(beside, Beside::HiddenGate(_)) {
            (loader.linear("ffn.key.weight", key, Activation::None)?, None, MatrixUse::Dense)
        } else {
            let matrix = loader.shifted("ffn", "key", key, Activation::ReluSquared, &mut mixes)?;
            (matrix, state.last().copied(), MatrixUse::SparseInput)
        };

        let mut inward = vec![key_matrix];
        let scaling = match beside {
            Beside::Nothing => Scaling::None,
            Beside::OutputGate(gate) => {
                inward.push(loader.shifted("ffn", "receptance", gate, Activation::Sigmoid, &mut mixes)?);
                Scaling::Output(gate.output)
            }
            Beside::HiddenGate(gate) => {
                inward.push(loader.linear("ffn.gate.weight", gate, Activation::None)?);
                Scaling::Hidden(gate.output)
            }
            Beside::DeepEmbed { s1, projection, table, s2 } => {
                // With no share of the previous token, this input is the token itself.
                mixes.push((loader.constant(0.)?, s1.input));
                inward.push(loader.linear("ffn.s1", s1, Activation::None)?);
                inward.push(loader.linear("ffn.s_emb_x.weight", projection, Activation::None)?);
                Scaling::DeepEmbed(Box::new(DeepEmbedding {
                    table: loader.matrix("ffn.s_emb.weight", MatrixUse::Lookup)?,
                    middle: DeepEmbed { input: s1.output, table, projected: projection.output, output: s2.input },
                    s2: loader.linear("ffn.s2", s2, Activation::None)?,
                    s0: loader.vector("ffn.s0")?,
                }))
            }
        };
        let value = Linear {
            matrix: loader.matrix("ffn.value.weight", value_use)?,
            target: loader.target("ffn.value.weight"),
            path: Path { input: key.output, output: s.delta },
            activation: Activation::None,
        };
        Ok(Self { ln2: loader.affine("ln2")?, shift, mixes, inward, scaling, value })
    }
}

impl<B: Backend> DeepEmbedding<B> {
    fn scale(&self, backend: &mut B, hidden: Buffer) -> Result<()> {
        backend.embed(&self.table, self.middle.table)?;
        backend.deep_embed(&self.middle)?;
        multiply(backend, [&self.s2])?;
        backend.scale(hidden, self.s2.path.output, Factor::Plus(&self.s0))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Buffers {
    key: Path,
    beside: Beside,
}

#[derive(Clone, Copy)]
enum Beside {
    Nothing,
    OutputGate(Path),
    HiddenGate(Path),
    DeepEmbed { s1: Path, projection: Path, table: Buffer, s2: Path },
}

impl Buffers {
    pub(super) fn plan(&Shape { version, width, hidden, .. }: &Shape, layout: &mut Layout) -> Self {
        const RANK: usize = FeedForward::DEEP_EMBED_RANK;
        let mut add = |width| layout.add_buffer(width, Precision::Activation, Per::Token, Phase::ChannelMix);
        let key = Path { input: add(width), output: add(hidden) };
        let beside = match version.layer().feed_forward {
            FeedForward::ReluSquared => Beside::Nothing,
            FeedForward::GatedReluSquared => Beside::OutputGate(Path { input: add(width), output: add(width) }),
            FeedForward::SwiGlu => Beside::HiddenGate(Path { input: key.input, output: add(hidden) }),
            FeedForward::DeepEmbed => {
                let s1 = Path { input: add(width), output: add(RANK) };
                let s2 = Path { input: add(RANK), output: add(hidden) };
                let projected = add(RANK * RANK);
                let embedding = layout.add_buffer(width, Precision::Activation, Per::Token, Phase::Always);
                let table = layout.add_buffer(RANK * RANK, Precision::Full, Per::Token, Phase::ChannelMix);
                Beside::DeepEmbed { s1, projection: Path { input: embedding, output: projected }, table, s2 }
            }
        };
        Self { key, beside }
    }

    /// Where every layer's DeepEmbed reads the token's normed embedding.
    pub(super) fn normed_embedding(&self) -> Option<Buffer> {
        match self.beside {
            Beside::DeepEmbed { projection, .. } => Some(projection.input),
            _ => None,
        }
    }
}
