//! The adapters on the device, with a buffer for each pair of factors, and which of them the step's slots have.

use std::collections::HashMap;

use skein_model::engine::{AdapterKey, Batch};
use skein_model::{Factors, Result};
use wgpu::Buffer;

use crate::Gpu;

#[derive(Default)]
pub(crate) struct Adapters {
    loaded: HashMap<AdapterKey, Loaded>,
    last_number: u32,
    in_use: Vec<AdapterKey>,
    /// A unit for each slot, with its adapter's number. It is made for the first step that has an adapter.
    pub(crate) of_slots: Option<Buffer>,
}

pub(crate) struct Loaded {
    /// What the shaders know it by. It is never 0.
    number: u32,
    /// By target.
    pairs: Vec<Option<Pair>>,
}

/// `down` and then `up`, in f32. Each row of `up` has whole octets.
pub(crate) struct Pair {
    pub(crate) memory: Buffer,
    pub(crate) rank: usize,
}

impl Adapters {
    /// The upload counts only once it has been [inserted](Self::insert).
    pub(crate) fn upload(&mut self, gpu: &Gpu, factors: &[Option<&Factors>]) -> Result<Loaded> {
        let pairs = factors.iter().map(|factors| factors.map(|factors| Pair::upload(gpu, factors)).transpose());
        self.last_number = self.last_number % u32::MAX + 1;
        Ok(Loaded { number: self.last_number, pairs: pairs.collect::<Result<_>>()? })
    }

    pub(crate) fn insert(&mut self, key: AdapterKey, loaded: Loaded) {
        self.loaded.insert(key, loaded);
    }

    /// Gives its buffers.
    pub(crate) fn remove(&mut self, key: AdapterKey) -> Vec<Buffer> {
        let pairs = self.loaded.remove(&key).into_iter().flat_map(|loaded| loaded.pairs);
        pairs.flatten().map(|pair| pair.memory).collect()
    }

    pub(crate) fn begin(&mut self, gpu: &Gpu, batch: &Batch<'_>) {
        self.in_use = batch.adapters_in_use();
        if self.in_use.is_empty() {
            return;
        }
        let number = |key: &Option<AdapterKey>| key.and_then(|key| self.loaded.get(&key)).map_or(0, |own| own.number);
        let units: Vec<_> = batch.adapters.iter().map(|key| [number(key), 0, 0, 0]).collect();
        let memory = self.of_slots.get_or_insert_with(|| gpu.storage("the slots' adapters", size_of_val(&units[..])));
        gpu.queue.write_buffer(memory, 0, bytemuck::cast_slice(&units));
    }

    /// The factors for that target of each adapter in the step, with the adapter's number.
    pub(crate) fn pairs(&self, target: usize) -> impl Iterator<Item = (u32, &Pair)> {
        let in_use = self.in_use.iter().filter_map(|key| self.loaded.get(key));
        in_use.filter_map(move |loaded| Some((loaded.number, loaded.pairs[target].as_ref()?)))
    }
}

impl Pair {
    fn upload(gpu: &Gpu, factors: &Factors) -> Result<Self> {
        let outputs = factors.up.desc().shape[1];
        let mut values = factors.down.to_f32();
        for row in factors.up.to_f32().chunks(outputs) {
            values.extend(row);
            values.resize(values.len().next_multiple_of(8), 0.);
        }
        let bytes: &[u8] = bytemuck::cast_slice(&values);
        gpu.check_binding("an adapter's change to one matrix", bytes.len())?;
        let memory = gpu.storage("adapter", bytes.len());
        gpu.queue.write_buffer(&memory, 0, bytes);
        Ok(Self { memory, rank: factors.rank() })
    }
}
