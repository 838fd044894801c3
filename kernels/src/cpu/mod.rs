//! The CPU back end. Arithmetic is f32, but for the matmuls of quantised matrices, which take 16-bit inputs.
//!
//! Every value is summed in an order that depends on neither the batch nor the thread count. So with f32 state, results
//! are the same for any split, batch and chunking.

mod adapters;
mod awake;
#[allow(unsafe_code)]
mod floats;
mod gla;
mod heads;
#[allow(unsafe_code)]
mod integers;
mod math;
mod matmul;
#[allow(unsafe_code)]
mod matrix;
mod norm;
mod operands;
mod sample;
mod scale;
#[allow(unsafe_code)]
mod simd;
mod slots;
#[allow(unsafe_code)]
mod state;
mod wkv4;
mod wkv6;
mod wkv7;

use std::mem;

use rayon::prelude::*;
use skein_model::engine::{
    Adaptation, AdapterKey, Backend, Batch, Blend, Buffer, Capacity, Costs, DeepEmbed, Factor, Field, Finished, Gla,
    Input, Layout, LogitRow, Mask, Matmul, MatrixUse, Norm, Pass, Per, Plan, Row, Sampled, Step, Wkv4, Wkv6, Wkv7,
};
use skein_model::sampling::Sampler;
use skein_model::{DType, Error, Factors, MatrixSource, Quant, Result, Shape, Tensor};
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use adapters::Adapters;
use integers::Dots;
use matrix::{Arena, Matrix};
use operands::InputMemory;
use simd::Simd;
use slots::Slot;

/// Matmuls reach their full speed well below this, and a longer step would only keep other streams waiting.
pub(crate) const MAX_STEP: Capacity = Capacity { slots: 1, tokens: 128, logit_rows: 128 };

pub(crate) struct Cpu {
    simd: Simd,
    dots: Dots,
    head_size: usize,
    arena: Arena,
    adapters: Adapters,
    buffers: Vec<Vec<f32>>,
    /// One for each matmul of a group.
    input_memory: Vec<InputMemory>,
    /// What the last norm made of each token.
    normal: Vec<f32>,
    slots: Vec<Slot>,
    rows: Vec<Row>,
    tokens: Vec<u32>,
    logit_rows: Vec<LogitRow>,
    masks: Vec<(u32, Mask)>,
    sampled: Vec<Sampled>,
    finished: Option<Finished>,
}

impl Cpu {
    pub(crate) fn new(plan: &Plan, state: DType) -> Self {
        let layout = plan.layout();
        Self {
            simd: Simd::detect(),
            dots: Dots::detect(),
            head_size: plan.shape().head_size,
            arena: Arena::default(),
            adapters: Adapters::default(),
            buffers: vec![Vec::new(); layout.buffers.len()],
            input_memory: Vec::new(),
            normal: Vec::new(),
            slots: vec![Slot::new(layout.fields.len(), state); layout.capacity.slots],
            rows: Vec::new(),
            tokens: Vec::new(),
            logit_rows: Vec::new(),
            masks: Vec::new(),
            sampled: Vec::new(),
            finished: None,
        }
    }

    fn read(&self, buffer: Buffer) -> &[f32] {
        &self.buffers[buffer.id]
    }

    /// Takes a buffer out, sized for this batch, so that it can be filled while others are read.
    fn take(&mut self, buffer: Buffer) -> Vec<f32> {
        let rows = if buffer.per == Per::Token { self.tokens.len() } else { self.logit_rows.len() };
        let mut values = mem::take(&mut self.buffers[buffer.id]);
        values.resize(rows * buffer.width, 0.);
        values
    }

    fn sum(&self, x: Buffer, delta: Buffer) -> Vec<f32> {
        self.read(x).iter().zip(self.read(delta)).map(|(x, delta)| x + delta).collect()
    }
}

impl Backend for Cpu {
    type Vector = Vec<f32>;
    type Matrix = Matrix;

    const DEPTH: usize = 1;

    fn load_vector(&mut self, values: Vec<f32>) -> Result<Vec<f32>> {
        Ok(values)
    }

    fn load_matrix(&mut self, source: &MatrixSource<'_>, usage: MatrixUse, quant: Option<Quant>) -> Result<Matrix> {
        Matrix::load(&mut self.arena, source, usage, quant)
    }

    fn with_slots(self, plan: &Plan) -> Result<Self> {
        Ok(Self::new(plan, self.slots[0].wkv_dtype))
    }

    fn load_adapter(&mut self, key: AdapterKey, factors: &[Option<&Factors>]) -> Result<()> {
        self.adapters.load(key, factors);
        Ok(())
    }

    fn unload_adapter(&mut self, key: AdapterKey) -> Result<()> {
        self.adapters.unload(key);
        Ok(())
    }

    fn reset(&mut self, slot: usize) -> Result<()> {
        self.slots[slot].reset();
        Ok(())
    }

    fn copy(&mut self, slot: usize, from: usize) -> Result<()> {
        self.slots[slot] = Slot { sampler: self.slots[slot].sampler.clone(), ..self.slots[from].clone() };
        Ok(())
    }

    fn set_sampler(&mut self, slot: usize, sampler: Sampler) -> Result<()> {
        self.slots[slot].sampler = sampler;
        Ok(())
    }

    fn read_field(&mut self, slot: usize, field: Field) -> Result<Vec<f32>> {
        let mut values = self.slots[slot].take(field);
        self.slots[slot].put(field, values.clone());
        if field.is_wkv {
            state::transpose_heads(&mut values, self.head_size);
        }
        Ok(values)
    }

    fn write_field(&mut self, slot: usize, field: Field, values: &[f32]) -> Result<()> {
        let mut values = values.to_vec();
        if field.is_wkv {
            state::transpose_heads(&mut values, self.head_size);
        }
        self.slots[slot].put(field, values);
        Ok(())
    }

    fn start(&mut self, batch: &Batch<'_>, pass: &Pass<'_, Self>) -> Result<()> {
        self.rows.clone_from(&batch.step.rows);
        self.logit_rows = batch.logit_rows.to_vec();
        self.masks.clone_from(&batch.step.masks);
        self.adapters.begin(batch);
        let slots =
            self.rows.iter().flat_map(|row| std::iter::repeat_n(&self.slots[row.slot as usize], row.len as usize));
        self.tokens = (batch.step.tokens.iter().zip(slots))
            .map(|(&id, slot)| if id == Step::LAST_SAMPLED { slot.sampler.last.unwrap_or(id) } else { id })
            .collect();
        for Input { buffer, first_row, rows } in batch.inputs {
            let (values, start) = (rows.to_f32(), first_row * buffer.width);
            let held = &mut self.buffers[buffer.id];
            held.resize(held.len().max(start + values.len()), 0.);
            held[start..][..values.len()].copy_from_slice(&values);
        }
        awake::during(|| pass(self))?;
        let mut outputs = Vec::new();
        for (buffer, rows) in batch.outputs {
            let values = self.read(*buffer)[rows.start * buffer.width..rows.end * buffer.width].to_vec();
            outputs.push(Tensor::from_f32("", &[rows.len(), buffer.width], values)?);
        }
        self.finished = Some(Finished { sampled: mem::take(&mut self.sampled), outputs });
        Ok(())
    }

    fn poll(&mut self) -> Result<Option<Finished>> {
        Ok(self.finished.take())
    }

    fn embed(&mut self, table: &Matrix, output: Buffer) -> Result<()> {
        let row = |&id: &u32| table.row(id as usize).unwrap_or_else(|| vec![f32::NAN; output.width]);
        self.buffers[output.id] = self.tokens.iter().flat_map(row).collect();
        Ok(())
    }

    fn norm(&mut self, norm: &Norm<'_, Self>) -> Result<()> {
        norm::run(self, norm);
        Ok(())
    }

    fn add(&mut self, x: Buffer, delta: Buffer, sum: Buffer) -> Result<()> {
        self.buffers[sum.id] = self.sum(x, delta);
        Ok(())
    }

    fn blend(&mut self, blend: &Blend<'_, Self>) -> Result<()> {
        for (mix, offset, output) in blend.parts {
            let shares = self.read(*offset).iter().zip(mix.iter().cycle()).map(|(offset, mix)| mix + offset);
            let tokens = self.read(blend.now).iter().zip(self.read(blend.before));
            self.buffers[output.id] =
                tokens.zip(shares).map(|((now, before), share)| now + (before - now) * share).collect();
        }
        Ok(())
    }

    fn gate(&mut self, delta: Buffer, gate: Buffer) -> Result<()> {
        self.buffers[delta.id] = self.read(delta).iter().zip(self.read(gate)).map(|(x, gate)| x * gate).collect();
        Ok(())
    }

    fn scale(&mut self, values: Buffer, factors: Buffer, factor: Factor<'_, Self>) -> Result<()> {
        scale::run(self, values, factors, factor);
        Ok(())
    }

    fn deep_embed(&mut self, deep_embed: &DeepEmbed) -> Result<()> {
        scale::deep_embed(self, deep_embed);
        Ok(())
    }

    fn multiply(&mut self, matmuls: &[Matmul<'_, Self>]) -> Result<()> {
        matmul::run(self, matmuls)
    }

    fn is_adapted(&self, target: usize) -> bool {
        self.adapters.change(target)
    }

    fn adapt(&mut self, adaptations: &[Adaptation]) -> Result<()> {
        for adaptation in adaptations {
            adapters::run(self, adaptation);
        }
        Ok(())
    }

    fn wkv4(&mut self, wkv: &Wkv4<'_, Self>) -> Result<()> {
        wkv4::run(self, wkv);
        Ok(())
    }

    fn wkv6(&mut self, wkv: &Wkv6<'_, Self>) -> Result<()> {
        wkv6::run(self, wkv);
        Ok(())
    }

    fn wkv7(&mut self, wkv: &Wkv7<'_, Self>) -> Result<()> {
        wkv7::run(self, wkv);
        Ok(())
    }

    fn gla(&mut self, gla: &Gla<'_, Self>) -> Result<()> {
        gla::run(self, gla);
        Ok(())
    }

    fn run_head(&mut self, head: &Pass<'_, Self>) -> Result<()> {
        head(self)
    }

    fn sample(&mut self, logits: Buffer) -> Result<()> {
        sample::run(self, logits);
        Ok(())
    }
}

pub(crate) fn costs(shape: &Shape, stored: DType, state: DType) -> Costs {
    // Operations hold their results once more before they copy them into place.
    let scratch = |layout: &Layout| {
        layout.buffers.iter().map(|buffer| 2 * 4 * buffer.width * layout.capacity.rows(buffer.per)).sum()
    };
    // A sampler counts the distinct tokens of one reply.
    Costs {
        matrix_value: stored.size(),
        wkv_value: state.size(),
        wkv_log: 0,
        sampler: 16 * shape.vocab.min(4096),
        scratch,
    }
}

pub(crate) fn name() -> String {
    let mut names = vec![Simd::detect().name(), Dots::detect().name()];
    names.dedup();
    format!("{} threads, {}", rayon::current_num_threads(), names.join(", "))
}

/// The memory that this process could take, within its container's limit.
pub(crate) fn free_memory() -> Result<u64> {
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()))
            .map_err(|error| Error::Failed(format!("cannot tell how much memory is free ({error}); pass --memory")))?;
    let container = system.cgroup_limits().map(|limits| limits.total_memory.saturating_sub(limits.rss));
    Ok(system.available_memory().min(container.unwrap_or(u64::MAX)))
}

/// Shares the rows of a buffer among threads.
fn fill_rows(values: &mut [f32], width: usize, fill: impl Fn(usize, &mut [f32]) + Sync) {
    let rows = values.par_chunks_mut(width).enumerate().with_min_len(items_per_task(4 * width));
    rows.for_each(|(index, row)| fill(index, row));
}

/// How many items of this many multiply-adds are worth handing to another thread.
fn items_per_task(work: usize) -> usize {
    (40_000 / work.max(1)).max(1)
}
