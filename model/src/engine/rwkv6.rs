//! The time mix of RWKV-6, and of RWKV-5, which is the same with a constant decay and constant token shifts.
//! RWKV6Qwen2 makes its inputs as RWKV-6 does, and has another recurrence.

use super::parts::{Linear, Loader, Mixes, multiply};
use super::scratch::{LowRankPath, Path};
use super::{Activation, Backend, Blend, Buffer, Field, Gla, Layout, Wkv6};
use crate::{Mixer, Result, Shape};

pub(super) struct TimeMix<B: Backend> {
    buffers: Buffers,
    head_size: usize,
    state: Field,
    dynamic: Option<Dynamic<B>>,
    inward: Vec<Linear<B>>,
    w0: B::Vector,
    recurrence: Recurrence<B>,
}

enum Recurrence<B: Backend> {
    Wkv { bonus: B::Vector, ln_x: [B::Vector; 2] },
    Gla { w: Buffer, g: Buffer, biases: [B::Vector; 3] },
}

/// What RWKV-6 adds: low-rank pairs that move each input's token shift, and one that moves the decay.
struct Dynamic<B: Backend> {
    buffers: DynamicBuffers,
    shifts: (Vec<Linear<B>>, Vec<Linear<B>>),
    blended: Vec<(B::Vector, Buffer, Buffer)>,
    /// The second half. The first is among the inward matmuls.
    decay: Linear<B>,
}

impl<B: Backend> TimeMix<B> {
    pub(super) fn forward(&self, backend: &mut B, output: Buffer) -> Result<()> {
        if let Some(Dynamic { buffers, shifts, blended, .. }) = &self.dynamic {
            multiply(backend, &shifts.0)?;
            multiply(backend, &shifts.1)?;
            backend.blend(&Blend { now: buffers.now, before: buffers.before, parts: blended })?;
        }
        multiply(backend, &self.inward)?;
        if let Some(dynamic) = &self.dynamic {
            multiply(backend, [&dynamic.decay])?;
        }
        let Self { buffers: ref s, head_size, state, ref w0, .. } = *self;
        let [r, k, v] = [s.r, s.k, s.v].map(|path| path.output);
        match &self.recurrence {
            Recurrence::Wkv { bonus, ln_x: [norm_weight, norm_bias] } => {
                let w = s.dynamic.map(|dynamic| dynamic.w.output);
                let g = s.g.map(|g| g.output);
                backend.wkv6(&Wkv6 { head_size, state, r, k, v, w, g, w0, bonus, norm_weight, norm_bias, output })
            }
            &Recurrence::Gla { w, g, ref biases } => {
                backend.gla(&Gla { head_size, state, r, k, v, w, g, w0, biases, output })
            }
        }
    }

    pub(super) fn load(loader: &mut Loader<'_, B>, s: &Buffers, state: Field, mixes: &mut Mixes<B>) -> Result<Self> {
        let is_gla = loader.weights.shape().version.layer().mixer == Mixer::Gla;
        let gating = if is_gla { Activation::Sigmoid } else { Activation::Silu };
        // In the order in which RWKV-6 stacks its pairs, after the decay's.
        let plain =
            [("key", s.k), ("value", s.v), ("receptance", s.r)].map(|(name, path)| (name, path, Activation::None));
        let matrices = plain.into_iter().chain(s.g.map(|g| ("gate", g, gating)));
        let mut inputs = Mixes::<B>::new();
        let inward =
            matrices.map(|(name, path, activation)| loader.shifted("att", name, path, activation, &mut inputs));
        let mut inward = inward.collect::<Result<Vec<_>>>()?;

        let mut dynamic = None;
        if let Some(buffers @ DynamicBuffers { now, before, shifts, w }) = s.dynamic {
            let (first, decay) = loader.low_rank("att.time_decay_w", (0, 1), w, Activation::Tanh)?;
            inward.push(first);
            inputs.insert(0, (loader.mix("att", "w")?, w.input));
            let blended =
                inputs.drain(..).zip(shifts).map(|((mix, input), shift)| (mix, shift.output, input)).collect();
            let pair = |(index, path)| loader.low_rank("att.time_maa_w", (index, 5), path, Activation::Tanh);
            let pairs = shifts.into_iter().enumerate().map(pair).collect::<Result<_>>()?;
            dynamic = Some(Dynamic { buffers, shifts: pairs, blended, decay });

            // Shares of 0 and 1 give the token itself and the one before.
            inputs.push((loader.mix("att", "x")?, shifts[0].input));
            for (share, buffer) in [(0., now), (1., before)] {
                inputs.push((loader.constant(share)?, buffer));
            }
        }
        mixes.extend(inputs);

        let recurrence = match (s.dynamic, s.g) {
            (Some(dynamic), Some(g)) if is_gla => {
                let mut bias = |name: &str| loader.vector(&format!("att.{name}.bias"));
                let biases = [bias("receptance")?, bias("key")?, bias("value")?];
                Recurrence::Gla { w: dynamic.w.output, g: g.output, biases }
            }
            _ => Recurrence::Wkv { bonus: loader.vector("att.time_faaaa")?, ln_x: loader.head_norm()? },
        };
        Ok(Self {
            buffers: *s,
            head_size: loader.weights.shape().head_size,
            state,
            dynamic,
            inward,
            w0: loader.vector("att.time_decay")?,
            recurrence,
        })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Buffers {
    r: Path,
    k: Path,
    v: Path,
    g: Option<Path>,
    dynamic: Option<DynamicBuffers>,
}

#[derive(Clone, Copy)]
struct DynamicBuffers {
    now: Buffer,
    before: Buffer,
    /// They share one input.
    shifts: [LowRankPath; 5],
    w: LowRankPath,
}

impl Buffers {
    pub(super) fn plan(shape: &Shape, layout: &mut Layout) -> Self {
        let Shape { version, width, ranks, .. } = *shape;
        let [r, k, v] = [width, shape.key_width(), shape.key_width()]
            .map(|outputs| Path { input: layout.time_buffer(width), output: layout.time_buffer(outputs) });
        let g = version.has_gate_matrix().then(|| layout.time_path(width));
        let dynamic = (version.layer().mixer != Mixer::Rwkv5).then(|| {
            let [now, before, x, w] = [width; 4].map(|width| layout.time_buffer(width));
            let shifts = [ranks.mix; 5].map(|rank| layout.low_rank_path(x, rank));
            DynamicBuffers { now, before, shifts, w: layout.low_rank_path(w, ranks.w) }
        });
        Self { r, k, v, g, dynamic }
    }
}
