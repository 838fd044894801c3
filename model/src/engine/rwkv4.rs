//! RWKV-4's time mix.

use super::parts::{Linear, Loader, Mixes, multiply};
use super::scratch::Path;
use super::{Activation, Backend, Buffer, Field, Layout, Per, Phase, Precision, Wkv4};
use crate::{Result, Shape};

pub(super) struct TimeMix<B: Backend> {
    buffers: Buffers,
    state: [Field; 3],
    inward: [Linear<B>; 3],
    w0: B::Vector,
    bonus: B::Vector,
}

impl<B: Backend> TimeMix<B> {
    pub(super) fn forward(&self, backend: &mut B, output: Buffer) -> Result<()> {
        let Self { buffers: Buffers { r, k, v }, state, w0, bonus, .. } = self;
        multiply(backend, &self.inward)?;
        backend.wkv4(&Wkv4 { state: *state, r: r.output, k: k.output, v: v.output, w0, bonus, output })
    }

    pub(super) fn load(
        loader: &mut Loader<'_, B>,
        buffers: Buffers,
        state: [Field; 3],
        mixes: &mut Mixes<B>,
    ) -> Result<Self> {
        let inward = [
            loader.shifted("att", "receptance", buffers.r, Activation::Sigmoid, mixes)?,
            loader.shifted("att", "key", buffers.k, Activation::None, mixes)?,
            loader.shifted("att", "value", buffers.v, Activation::None, mixes)?,
        ];
        Ok(Self {
            buffers,
            state,
            inward,
            w0: loader.vector("att.time_decay")?,
            bonus: loader.vector("att.time_first")?,
        })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Buffers {
    r: Path,
    k: Path,
    v: Path,
}

impl Buffers {
    pub(super) fn plan(&Shape { width, .. }: &Shape, layout: &mut Layout) -> Self {
        // A key is an exponent. Near 100, f16 would round its weight by 3%.
        let key = layout.add_buffer(width, Precision::Full, Per::Token, Phase::TimeMix);
        let k = Path { input: layout.time_buffer(width), output: key };
        Self { r: layout.time_path(width), k, v: layout.time_path(width) }
    }
}
