//! The weights that layers are made of, and how they reach a back end.

use super::scratch::{LowRankPath, Path};
use super::{Activation, Adaptation, Backend, Buffer, Matmul, MatrixUse, Norm, NormKind, NormOutput};
use crate::{Mixer, Quant, Result, Weights};

/// Moves named weights onto a back end.
pub(super) struct Loader<'a, B> {
    pub(super) backend: &'a mut B,
    pub(super) weights: &'a dyn Weights,
    pub(super) quant: Option<Quant>,
    /// The names of the stage's matrices that an adapter can change.
    pub(super) targets: &'a [String],
    /// What every name begins with, such as `blocks.3.`.
    pub(super) prefix: String,
}

/// A token shift's shares of the previous token, each with the buffer that it fills.
pub(super) type Mixes<B> = Vec<(<B as Backend>::Vector, Buffer)>;

impl<B: Backend> Loader<'_, B> {
    pub(super) fn vector(&mut self, name: &str) -> Result<B::Vector> {
        self.backend.load_vector(self.weights.vector(&self.name(name))?)
    }

    /// A vector that has the same value in every channel of the residual stream.
    pub(super) fn constant(&mut self, value: f32) -> Result<B::Vector> {
        self.backend.load_vector(vec![value; self.weights.shape().width])
    }

    pub(super) fn affine(&mut self, name: &str) -> Result<Affine<B>> {
        let shape = *self.weights.shape();
        let kind = shape.version.layer().norm;
        let weight = self.vector(&format!("{name}.weight"))?;
        let bias = match kind {
            NormKind::Layer => self.vector(&format!("{name}.bias"))?,
            NormKind::Rms => self.constant(0.)?,
        };
        Ok(Affine { kind, epsilon: shape.switches.norm_epsilon, weight, bias })
    }

    /// The weight and the bias of the norm of each head's output.
    pub(super) fn head_norm(&mut self) -> Result<[B::Vector; 2]> {
        Ok([self.vector("att.ln_x.weight")?, self.vector("att.ln_x.bias")?])
    }

    /// The previous token's share in one of a block's inputs. RWKV-4 and 5 store the present token's.
    pub(super) fn mix(&mut self, block: &str, input: &str) -> Result<B::Vector> {
        let mixer = self.weights.shape().version.layer().mixer;
        let mut shares = self.weights.vector(&self.name(&format!("{block}.{}_{input}", mixer.mix_prefix())))?;
        if matches!(mixer, Mixer::Rwkv4 | Mixer::Rwkv5) {
            shares.iter_mut().for_each(|share| *share = 1. - *share);
        }
        self.backend.load_vector(shares)
    }

    pub(super) fn matrix(&mut self, name: &str, usage: MatrixUse) -> Result<B::Matrix> {
        let name = self.name(name);
        self.backend.load_matrix(&self.weights.matrix(&name)?, usage, self.quant.and_then(|quant| quant.of(&name)))
    }

    pub(super) fn linear(&mut self, name: &str, path: Path, activation: Activation) -> Result<Linear<B>> {
        Ok(Linear { matrix: self.matrix(name, MatrixUse::Dense)?, target: self.target(name), path, activation })
    }

    pub(super) fn target(&self, name: &str) -> Option<usize> {
        let name = self.name(name);
        self.targets.iter().position(|target| *target == name)
    }

    /// A block's matrix whose input comes from the token shift. The mix, named by its initial, is added to `mixes`.
    pub(super) fn shifted(
        &mut self,
        block: &str,
        name: &str,
        path: Path,
        activation: Activation,
        mixes: &mut Mixes<B>,
    ) -> Result<Linear<B>> {
        mixes.push((self.mix(block, &name[..1])?, path.input));
        self.linear(&format!("{block}.{name}.weight"), path, activation)
    }

    /// The two halves of a low-rank pair, `{name}1` and `{name}2`. They hold `count` pairs, of which this is one.
    pub(super) fn low_rank(
        &mut self,
        name: &str,
        (index, count): (usize, usize),
        LowRankPath { input, middle, output }: LowRankPath,
        between: Activation,
    ) -> Result<(Linear<B>, Linear<B>)> {
        let mut half = |number: u8, input, output, activation| -> Result<_> {
            let source = self.weights.matrix(&self.name(&format!("{name}{number}")))?.part(index, count);
            let matrix = self.backend.load_matrix(&source, MatrixUse::Dense, None)?;
            Ok(Linear { matrix, target: None, path: Path { input, output }, activation })
        };
        Ok((half(1, input, middle, between)?, half(2, middle, output, Activation::None)?))
    }

    fn name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }
}

/// A matrix, wired to its buffers.
pub(super) struct Linear<B: Backend> {
    pub(super) matrix: B::Matrix,
    /// Its index among the matrices that an adapter can change.
    pub(super) target: Option<usize>,
    pub(super) path: Path,
    pub(super) activation: Activation,
}

pub(super) fn multiply<'a, B: Backend + 'a>(
    backend: &mut B,
    linears: impl IntoIterator<Item = &'a Linear<B>>,
) -> Result<()> {
    let mut matmuls = Vec::new();
    let mut adaptations = Vec::new();
    for &Linear { ref matrix, target, path: Path { input, output }, activation } in linears {
        match target.filter(|&target| backend.is_adapted(target)) {
            // An adapter's term is added before the activation.
            Some(target) => {
                matmuls.push(Matmul { matrix, input, activation: Activation::None, output });
                adaptations.push(Adaptation { target, input, activation, output });
            }
            None => matmuls.push(Matmul { matrix, input, activation, output }),
        }
    }
    backend.multiply(&matmuls)?;
    if adaptations.is_empty() { Ok(()) } else { backend.adapt(&adaptations) }
}

/// A norm over all channels, with its weights.
pub(super) struct Affine<B: Backend> {
    kind: NormKind,
    epsilon: f32,
    weight: B::Vector,
    bias: B::Vector,
}

impl<B: Backend> Affine<B> {
    pub(super) fn norm<'a>(
        &'a self,
        x: Buffer,
        delta: Option<Buffer>,
        sum: Option<Buffer>,
        output: NormOutput<'a, B>,
    ) -> Norm<'a, B> {
        Norm { kind: self.kind, epsilon: self.epsilon, x, delta, sum, weight: &self.weight, bias: &self.bias, output }
    }
}
