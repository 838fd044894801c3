//! The CUDA back end: f16 or quantised matrices, f16 activations, f32 sums and residual stream.
//!
//! A step uploads its tables, and then launches the operations of `ops/` in order on one stream. It is padded to a
//! bucket. If its rows are single tokens, the bucket's launches are recorded once as a graph and then replayed.
#![allow(unsafe_code)]

mod adapters;
mod class;
mod compile;
mod cublas;
mod driver;
mod gpu;
#[cfg(test)]
mod harness;
mod libraries;
mod logs;
mod matrix;
mod nvrtc;
mod ops;
mod scratch;
mod slots;
mod tables;
mod tiles;
mod transfers;

use std::collections::HashMap;
use std::sync::Arc;

use skein_model::engine::{
    Adaptation, AdapterKey, Backend, Batch, Blend, Buffer, Capacity, Costs, DeepEmbed, Factor, Field, Finished, Gla,
    Layout, Matmul, MatrixUse, Norm, Pass, Plan, Route, ShapeLimits, Wkv4, Wkv6, Wkv7,
};
use skein_model::sampling::Sampler;
use skein_model::{DType, Factors, MatrixSource, Quant, Result, Shape, Version};

use adapters::Adapters;
pub use class::CudaKernels;
use driver::{Graph, Memory, Stream};
pub(crate) use gpu::Gpu;
use logs::Logs;
use matrix::{Form, Matrix};
use ops::{Multiplier, Recurrence, Uploader};
use scratch::Scratch;
use slots::Slots;
use tables::Tables;
use transfers::Transfers;

/// Large enough for the matmuls to reach their full speed, and small enough to keep scratch under 1 GiB at 7.2b.
pub(crate) const MAX_STEP: Capacity = Capacity { slots: 1, tokens: 4096, logit_rows: 4096 };

/// For staging, cuBLASLt, graphs, the adapters' workspace, and the rounding of allocations.
const OVERHEAD_BYTES: usize = 384 << 20;

pub(crate) struct Cuda {
    /// First, so that it is drained before the memory that it uses is freed.
    stream: Stream,
    /// By the tokens, the logit rows, the route and the tiles of adapters.
    graphs: HashMap<(usize, usize, Route, usize), Graph>,
    adapters: Adapters,
    scratch: Scratch,
    slots: Slots,
    logs: Logs,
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
        let (layout, stream) = (plan.layout(), Stream::new(gpu.abilities.overlaps_launches())?);
        Ok(Self {
            graphs: HashMap::new(),
            adapters: Adapters::new(layout.capacity),
            scratch: Scratch::new(layout, &stream)?,
            slots: Slots::new(plan, state, &stream)?,
            logs: Logs::new(plan, state)?,
            tables: Tables::new(layout, Recurrence::piece_tokens(&gpu))?,
            transfers: Transfers::new(gpu.clone(), Self::DEPTH, layout)?,
            multiplier: Multiplier::new(layout)?,
            recurrence: Recurrence::new(plan, &stream)?,
            uploader: None,
            stream,
            gpu,
        })
    }

    fn replay(&mut self, route: Route, pass: &Pass<'_, Self>) -> Result<()> {
        let bucket = (self.tables.tokens.len, self.tables.logit_rows.len, route, self.adapters.tile_count());
        if !self.graphs.contains_key(&bucket) {
            self.stream.begin_recording()?;
            let passed = pass(self);
            let graph = self.stream.end_recording();
            self.graphs.insert(bucket, passed.and(graph)?);
        }
        self.stream.replay(&self.graphs[&bucket])
    }

    /// The graphs of steps with adapters hold the matrices that are adapted, so they go when those change.
    fn drop_stale_graphs(&mut self, targets_before: usize) {
        if self.adapters.target_count() != targets_before {
            self.graphs.retain(|&(.., tiles), _| tiles == 0);
        }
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
        let by_input = usage == MatrixUse::SparseInput;
        let matrix = Matrix::new(Form { rows: source.rows, columns: source.columns, by_input, quant })?;
        if let Some(quant) = quant {
            tiles::upload(&self.stream, &matrix, quant, source.pieces().map(|piece| Ok(piece?.1)))?;
        } else {
            let uploader = self.uploader.take().map_or_else(Uploader::new, Ok)?;
            self.uploader.insert(uploader).fill(&self.gpu, &self.stream, source, &matrix)?;
        }
        Ok(matrix)
    }

    fn with_slots(self, plan: &Plan) -> Result<Self> {
        let gpu = self.gpu.clone();
        let state = self.slots.wkv_dtype;
        drop(self);
        Self::new(gpu, plan, state)
    }

    fn load_adapter(&mut self, key: AdapterKey, factors: &[Option<&Factors>]) -> Result<()> {
        self.stream.drain()?;
        let targets = self.adapters.target_count();
        self.adapters.load(&self.stream, key, factors)?;
        self.drop_stale_graphs(targets);
        Ok(())
    }

    fn unload_adapter(&mut self, key: AdapterKey) -> Result<()> {
        self.stream.drain()?;
        let targets = self.adapters.target_count();
        self.adapters.unload(key);
        self.drop_stale_graphs(targets);
        Ok(())
    }

    fn reset(&mut self, slot: usize) -> Result<()> {
        self.logs.take(slot);
        self.slots.fill(&self.gpu, &self.stream, slot, None)
    }

    fn copy(&mut self, slot: usize, from: usize) -> Result<()> {
        ops::merge_logs(self, &[from])?;
        self.logs.take(slot);
        self.slots.fill(&self.gpu, &self.stream, slot, Some(from))
    }

    fn set_sampler(&mut self, slot: usize, sampler: Sampler) -> Result<()> {
        self.slots.set_sampler(&self.stream, slot, &sampler)
    }

    fn read_field(&mut self, slot: usize, field: Field) -> Result<Vec<f32>> {
        ops::merge_logs(self, &[slot])?;
        self.slots.read(&self.stream, slot, field)
    }

    fn write_field(&mut self, slot: usize, field: Field, values: &[f32]) -> Result<()> {
        ops::merge_logs(self, &[slot])?;
        self.slots.write(&self.stream, slot, field, values)
    }

    fn start(&mut self, batch: &Batch<'_>, pass: &Pass<'_, Self>) -> Result<()> {
        if self.uploader.is_some() {
            self.stream.drain()?;
            self.uploader = None;
        }
        let advancing_rows = if batch.route == Route::Head { &[][..] } else { &batch.step.rows };
        let (deferred, direct) = self.logs.split(advancing_rows);
        ops::merge_logs(self, &direct)?;
        self.transfers.begin(batch, &self.stream, &mut self.tables, &self.scratch, self.logs.lengths())?;
        self.logs.advance(&deferred);
        self.adapters.begin(&self.stream, batch)?;
        if self.tables.runs.len == 0 { self.replay(batch.route, pass) } else { pass(self) }?;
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

    fn multiply(&mut self, matmuls: &[Matmul<'_, Self>]) -> Result<()> {
        ops::multiply(self, matmuls)
    }

    fn is_adapted(&self, target: usize) -> bool {
        self.adapters.change(target)
    }

    fn adapt(&mut self, adaptations: &[Adaptation]) -> Result<()> {
        ops::adapt(self, adaptations)
    }

    fn blend(&mut self, blend: &Blend<'_, Self>) -> Result<()> {
        ops::blend(self, blend)
    }

    fn gate(&mut self, delta: Buffer, gate: Buffer) -> Result<()> {
        ops::gate(self, delta, gate)
    }

    fn scale(&mut self, values: Buffer, factors: Buffer, factor: Factor<'_, Self>) -> Result<()> {
        ops::scale(self, values, factors, factor)
    }

    fn deep_embed(&mut self, deep_embed: &DeepEmbed) -> Result<()> {
        ops::deep_embed(self, deep_embed)
    }

    fn gla(&mut self, gla: &Gla<'_, Self>) -> Result<()> {
        ops::gla(self, gla)
    }

    fn wkv4(&mut self, wkv: &Wkv4<'_, Self>) -> Result<()> {
        ops::wkv4(self, wkv)
    }

    fn wkv6(&mut self, wkv: &Wkv6<'_, Self>) -> Result<()> {
        ops::wkv6(self, wkv)
    }

    fn wkv7(&mut self, wkv: &Wkv7<'_, Self>) -> Result<()> {
        ops::wkv7(self, wkv)
    }

    fn run_head(&mut self, head: &Pass<'_, Self>) -> Result<()> {
        ops::run_head(self, head)
    }

    fn sample(&mut self, logits: Buffer) -> Result<()> {
        ops::sample(self, logits)
    }
}

pub(crate) fn costs(shape: &Shape, state: DType) -> Result<Costs> {
    check_shape(shape)?;
    let scratch = |layout: &Layout| Scratch::bytes(layout) + Multiplier::bytes(layout) + OVERHEAD_BYTES;
    Ok(Costs {
        matrix_value: 2,
        wkv_value: state.size(),
        wkv_log: Logs::slot_bytes(shape, state),
        sampler: Sampler::packed_bytes(shape.vocab),
        scratch,
    })
}

/// Every published size of every family passes.
fn check_shape(shape: &Shape) -> Result<()> {
    let (head_sizes, max_width): (&[_], _) = match shape.version {
        Version::V4 => (&[1], 5120),
        Version::V5_0 | Version::V5_1 | Version::V5_2 | Version::V6 => (&[8, 64], 4096),
        Version::V7 | Version::V7a => (&[64], 4096),
        Version::Rwkv6Qwen2 => (&[64, 128], 8192),
        Version::Arwkv => (&[64], 8192),
    };
    ShapeLimits { kernels: "the CUDA kernels", head_sizes, width_multiple: 64, max_width }.check(shape)
}
