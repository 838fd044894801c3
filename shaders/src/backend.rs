//! One stage on an adapter. A step uploads its tables, and then submits the shaders in `ops/`.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use skein_model::engine::{
    Adaptation, AdapterKey, Backend, Batch, Blend, Buffer, Capacity, DeepEmbed, Factor, Field, Finished, Gla, Matmul,
    MatrixUse, Norm, Pass, Plan, Wkv4, Wkv6, Wkv7, head_windows,
};
use skein_model::sampling::Sampler;
use skein_model::{DType, Factors, MatrixSource, Quant, Result};

use crate::adapters::Adapters;
use crate::downloads::Downloads;
use crate::recorder::Recorder;
use crate::scratch::offset;
use crate::weights::{Format, Matrix, Weights};
use crate::{Gpu, Scratch, Slots, Tables, ops, tuning};

pub(crate) struct Wgpu {
    pub(crate) gpu: Arc<Gpu>,
    pub(crate) weights: Weights,
    pub(crate) adapters: Adapters,
    pub(crate) scratch: Scratch,
    pub(crate) slots: Slots,
    pub(crate) tables: Tables,
    downloads: Downloads,
    /// When each unpolled step was submitted, and its work.
    running: VecDeque<(Instant, usize)>,
    pub(crate) capacity: Capacity,
    is_compiled: bool,
    /// Last, so that it waits for the device when the other buffers have been dropped.
    pub(crate) recorder: Recorder,
}

impl Wgpu {
    pub(crate) fn new(gpu: Arc<Gpu>, plan: &Plan, state: DType) -> Result<Self> {
        let weights = gpu.checked(|| Weights::new(&gpu, plan))?;
        Self::around(weights, gpu, plan, state)
    }

    fn around(weights: Weights, gpu: Arc<Gpu>, plan: &Plan, state: DType) -> Result<Self> {
        gpu.checked(|| {
            let (scratch, tables) = (Scratch::new(&gpu, plan.layout())?, Tables::new(&gpu, plan.layout())?);
            Ok(Self {
                gpu: gpu.clone(),
                capacity: plan.layout().capacity,
                weights,
                adapters: Adapters::default(),
                slots: Slots::new(&gpu, plan, state)?,
                downloads: Downloads::default(),
                running: VecDeque::new(),
                recorder: Recorder::new(gpu.clone(), tables.memory.clone(), scratch.memory.clone()),
                // Lavapipe compiles a shader only when it first runs.
                is_compiled: gpu.features.is_software,
                scratch,
                tables,
            })
        })
    }

    fn checked<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.gpu.clone().checked(|| work(self))
    }

    /// Records the pass for a step of each size and runs none, so that no later step waits for the compiler.
    fn compile(&mut self, pass: &Pass<'_, Self>) -> Result<()> {
        self.tables.has_single_tokens = true;
        self.tables.has_longer_rows = true;
        for size in tuning::STEP_SIZES {
            self.tables.tokens = size.min(self.capacity.tokens);
            self.tables.logit_rows = size.min(self.capacity.logit_rows);
            let passed = pass(self);
            self.recorder.discard();
            passed?;
        }
        self.is_compiled = true;
        Ok(())
    }
}

impl Backend for Wgpu {
    /// Its start among the vectors.
    type Vector = u32;
    type Matrix = Matrix;

    /// The next step is recorded while this one runs.
    const DEPTH: usize = 2;

    fn load_vector(&mut self, values: Vec<f32>) -> Result<u32> {
        self.gpu.checked(|| Ok(self.weights.load_vector(&self.gpu, &values)))
    }

    fn load_matrix(&mut self, source: &MatrixSource<'_>, usage: MatrixUse, quant: Option<Quant>) -> Result<Matrix> {
        let format = Format::new(usage, quant, source.columns);
        self.gpu.checked(|| self.weights.load_matrix(&self.gpu, source, format, || self.recorder.finish()))
    }

    fn with_slots(self, plan: &Plan) -> Result<Self> {
        // All that is not moved out of the block is freed at its end.
        let (weights, gpu, state) = {
            let old = self;
            (old.weights, old.gpu, old.slots.wkv_dtype)
        };
        Self::around(weights, gpu, plan, state)
    }

    fn load_adapter(&mut self, key: AdapterKey, factors: &[Option<&Factors>]) -> Result<()> {
        let loaded = self.gpu.checked(|| self.adapters.upload(&self.gpu, factors))?;
        // The staging memory of the upload is freed by this.
        self.gpu.checked(|| self.recorder.finish())?;
        self.adapters.insert(key, loaded);
        Ok(())
    }

    fn unload_adapter(&mut self, key: AdapterKey) -> Result<()> {
        self.recorder.forget(&self.adapters.remove(key));
        self.gpu.checked(|| self.recorder.finish())
    }

    fn reset(&mut self, slot: usize) -> Result<()> {
        self.recorder.record(|encoder| self.slots.reset(encoder, slot))
    }

    fn copy(&mut self, slot: usize, from: usize) -> Result<()> {
        self.recorder.record(|encoder| self.slots.copy(encoder, slot, from))
    }

    fn set_sampler(&mut self, slot: usize, sampler: Sampler) -> Result<()> {
        self.gpu.checked(|| {
            self.slots.set_sampler(&self.gpu, slot, &sampler);
            let (at, last) = (offset(self.scratch.last_sampled + slot as u32), sampler.last.unwrap_or(u32::MAX));
            self.gpu.queue.write_buffer(&self.scratch.memory, at, &last.to_le_bytes());
            Ok(())
        })
    }

    fn read_field(&mut self, slot: usize, field: Field) -> Result<Vec<f32>> {
        let download = self.gpu.checked(|| {
            let download = self.downloads.start(&self.gpu, self.recorder.encoder(), &[self.slots.locate(slot, field)]);
            self.recorder.finish().map(|()| download)
        })?;
        self.downloads.take(download, |bytes| self.slots.decode(field, bytes))
    }

    fn write_field(&mut self, slot: usize, field: Field, values: &[f32]) -> Result<()> {
        self.gpu.checked(|| {
            // The write would overtake a reset or a copy that is only recorded.
            self.recorder.submit();
            let (buffer, at, _) = self.slots.locate(slot, field);
            self.gpu.queue.write_buffer(buffer, at, &self.slots.encode(field, values));
            Ok(())
        })
    }

    fn start(&mut self, batch: &Batch<'_>, pass: &Pass<'_, Self>) -> Result<()> {
        self.checked(|wgpu| {
            if !wgpu.is_compiled {
                wgpu.compile(pass)?;
            }
            wgpu.tables.upload(&wgpu.gpu, batch);
            wgpu.adapters.begin(&wgpu.gpu, batch);
            for input in batch.inputs {
                let place = wgpu.scratch.rows(input.buffer);
                let bytes = input.rows.bytes_as(place.dtype());
                wgpu.gpu.queue.write_buffer(&wgpu.scratch.memory, place.row_offset(input.first_row), &bytes);
            }
            wgpu.recorder.begin_step();
            pass(wgpu)?;
            wgpu.running.push_back((Instant::now(), wgpu.recorder.step_work()));
            wgpu.downloads.push_batch(&wgpu.gpu, wgpu.recorder.encoder(), &wgpu.scratch, batch);
            wgpu.recorder.submit();
            Ok(())
        })
    }

    fn poll(&mut self) -> Result<Option<Finished>> {
        if self.downloads.is_waiting() {
            // The caller spins, on a core that a software adapter needs.
            if self.gpu.features.is_software {
                std::thread::sleep(Duration::from_micros(200));
            }
            self.gpu.poll(wgpu::PollType::Poll)?;
        }
        let finished = self.downloads.pop_batch(&self.scratch)?;
        if finished.is_some()
            && let Some((submitted, work)) = self.running.pop_front()
        {
            self.gpu.pace.observe(work, submitted.elapsed());
        }
        Ok(finished)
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

    fn multiply(&mut self, matmuls: &[Matmul<'_, Self>]) -> Result<()> {
        ops::multiply(self, matmuls)
    }

    fn is_adapted(&self, target: usize) -> bool {
        self.adapters.pairs(target).next().is_some()
    }

    fn adapt(&mut self, adaptations: &[Adaptation]) -> Result<()> {
        adaptations.iter().try_for_each(|adaptation| ops::adapt(self, adaptation))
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

    fn gla(&mut self, gla: &Gla<'_, Self>) -> Result<()> {
        ops::gla(self, gla)
    }

    fn run_head(&mut self, head: &Pass<'_, Self>) -> Result<()> {
        for window in head_windows(self.tables.logit_rows) {
            self.tables.head_window = window;
            head(self)?;
        }
        Ok(())
    }

    fn sample(&mut self, logits: Buffer) -> Result<()> {
        ops::sample(self, logits)
    }
}
