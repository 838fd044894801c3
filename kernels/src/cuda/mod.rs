//! The CUDA back end: f16 matrices and activations, f32 sums and residual stream.
//!
//! A step uploads its tables, and then launches the operations of `ops/` in order on one stream. A step of single
//! tokens is padded to a bucket, whose launches are recorded once as a graph and then replayed.
#![allow(unsafe_code)]

mod compile;
mod driver;
mod gpu;
mod libraries;
mod ops;
mod scratch;
mod slots;
mod tables;
mod transfers;

use std::collections::HashMap;
use std::sync::Arc;

use skein_model::engine::{
    Backend, Blend, Buffer, Capacity, Costs, Field, Finished, Job, Layout, MatrixUse, Norm, Pass, Plan, Product, Wkv4,
    Wkv6, Wkv7,
};
use skein_model::sampling::Sampler;
use skein_model::{DType, Error, MatrixSource, Quant, Ranks, Result, Shape, Version};

use driver::{Graph, Memory, Stream};
pub(crate) use gpu::Gpu;
use ops::{Matrix, Multiplier, Recurrence, Uploader};
use scratch::Scratch;
use slots::Slots;
use tables::Tables;
use transfers::Transfers;

/// Large enough for the products to reach their full speed, and small enough to keep scratch under 1 GiB at 7.2b.
pub(crate) const MAX_STEP: Capacity = Capacity { slots: 1, tokens: 4096, picks: 1024 };

/// For staging, cuBLASLt, graphs, and the rounding of allocations.
const OVERHEAD_BYTES: usize = 384 << 20;

pub(crate) struct Cuda {
    /// First, so that it is drained before the memory that it uses is freed.
    stream: Stream,
    /// By the tokens, the picks and the tap.
    graphs: HashMap<(usize, usize, Option<usize>), Graph>,
    scratch: Scratch,
    slots: Slots,
    tables: Tables,
    transfers: Transfers,
    multiplier: Multiplier,
    recurrence: Recurrence,
    /// Present from the first matrix to the first step.
    uploader: Option<Uploader>,
    gpu: Arc<Gpu>,
}

impl Cuda {
    pub(crate) fn new(gpu: Arc<Gpu>, plan: &Plan, state: DType) -> Result<Self> {
        check_shape(plan.shape())?;
        gpu.bind()?;
        let (layout, stream) = (plan.layout(), Stream::new(gpu.is_hopper)?);
        Ok(Self {
            graphs: HashMap::new(),
            scratch: Scratch::new(layout, &stream)?,
            slots: Slots::new(plan, state, &stream)?,
            tables: Tables::new(layout, Recurrence::piece_tokens(&gpu))?,
            transfers: Transfers::new(Self::DEPTH, layout)?,
            multiplier: Multiplier::new()?,
            recurrence: Recurrence::new(plan, &stream)?,
            uploader: None,
            stream,
            gpu,
        })
    }

    fn replay(&mut self, tap: Option<usize>, pass: &Pass<'_, Self>) -> Result<()> {
        let bucket = (self.tables.tokens.len, self.tables.picks.len, tap);
        if !self.graphs.contains_key(&bucket) {
            self.stream.begin_recording()?;
            let passed = pass(self);
            let graph = self.stream.end_recording();
            self.graphs.insert(bucket, passed.and(graph)?);
        }
        self.stream.replay(&self.graphs[&bucket])
    }
}

impl Backend for Cuda {
    type Vector = Memory;
    type Matrix = Matrix;

    /// The next step is queued while this one runs.
    const DEPTH: usize = 2;

    fn load_vector(&mut self, values: Vec<f32>) -> Result<Memory> {
        let memory = Memory::new(4 * values.len())?;
        self.stream.upload(memory.address(), &values).map(|()| memory)
    }

    fn load_matrix(&mut self, source: &MatrixSource<'_>, usage: MatrixUse, quant: Option<Quant>) -> Result<Matrix> {
        quant.map_or(Ok(()), |_| unsupported())?;
        let uploader = self.uploader.take().map_or_else(Uploader::new, Ok)?;
        let matrix = self.uploader.insert(uploader).load(&self.gpu, &self.stream, source, usage)?;
        self.multiplier.note_loaded(&matrix);
        Ok(matrix)
    }

    fn reset(&mut self, slot: usize) -> Result<()> {
        self.slots.fill(&self.gpu, &self.stream, slot, None)
    }

    fn copy(&mut self, slot: usize, from: usize) -> Result<()> {
        self.slots.fill(&self.gpu, &self.stream, slot, Some(from))
    }

    fn set_sampler(&mut self, slot: usize, sampler: Sampler) -> Result<()> {
        self.slots.set_sampler(&self.stream, slot, &sampler)
    }

    fn read_field(&mut self, slot: usize, field: Field) -> Result<Vec<f32>> {
        self.slots.read(&self.stream, slot, field)
    }

    fn write_field(&mut self, slot: usize, field: Field, values: &[f32]) -> Result<()> {
        self.slots.write(&self.stream, slot, field, values)
    }

    fn start(&mut self, job: &Job<'_>, pass: &Pass<'_, Self>) -> Result<()> {
        if self.uploader.is_some() {
            self.stream.drain()?;
            self.uploader = None;
        }
        self.transfers.begin(job, &self.stream, &mut self.tables, &self.scratch)?;
        if self.tables.runs.len == 0 { self.replay(job.tap, pass) } else { pass(self) }?;
        self.transfers.end(&self.stream, &self.scratch)
    }

    fn poll(&mut self) -> Result<Option<Finished>> {
        self.transfers.poll()
    }

    fn embed(&mut self, table: &Matrix, output: Buffer) -> Result<()> {
        ops::embed(self, table, output)
    }

    fn norm(&mut self, norm: &Norm<'_, Self>) -> Result<()> {
        ops::norm(self, norm)
    }

    fn add(&mut self, x: Buffer, delta: Buffer, sum: Buffer) -> Result<()> {
        ops::add(self, x, delta, sum)
    }

    fn multiply(&mut self, products: &[Product<'_, Self>]) -> Result<()> {
        ops::multiply(self, products)
    }

    fn blend(&mut self, _: &Blend<'_, Self>) -> Result<()> {
        unsupported()
    }

    fn gate(&mut self, _: Buffer, _: Buffer) -> Result<()> {
        unsupported()
    }

    fn wkv4(&mut self, _: &Wkv4<'_, Self>) -> Result<()> {
        unsupported()
    }

    fn wkv6(&mut self, _: &Wkv6<'_, Self>) -> Result<()> {
        unsupported()
    }

    fn wkv7(&mut self, wkv: &Wkv7<'_, Self>) -> Result<()> {
        ops::wkv7(self, wkv)
    }

    fn emit(&mut self, logits: Buffer) -> Result<()> {
        ops::emit(self, logits)
    }
}

pub(crate) fn costs(shape: &Shape, state: DType) -> Result<Costs> {
    check_shape(shape)?;
    let scratch = |layout: &Layout| Scratch::bytes(layout) + OVERHEAD_BYTES;
    Ok(Costs { matrix_value: 2, wkv_value: state.size(), sampler: Slots::sampler_bytes(shape.vocab), scratch })
}

fn unsupported() -> Result<()> {
    Err(Error::Invalid("the CUDA kernels run only RWKV-7 in f16; use --backend cpu".into()))
}

/// Every published RWKV-7 passes.
fn check_shape(shape: &Shape) -> Result<()> {
    let Shape { version, width, hidden, head_size, ranks: Ranks { w, a, v, g, .. }, .. } = *shape;
    if version != Version::V7 {
        return unsupported();
    }
    if head_size == 64 && width <= 4096 && [hidden, w, a, v, g].iter().all(|size| size.is_multiple_of(8)) {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "the CUDA kernels need heads of 64, a width of at most 4096, and other sizes that are multiples of 8, but the \
         model is {shape:?}; use --backend cpu"
    )))
}
