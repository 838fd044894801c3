//! Every slot's state and sampler, on the device.
//!
//! A layer's state lies `[slot, field]`. Where one binding cannot hold all the slots, they are divided among banks, and
//! a shader is dispatched for each bank.

use bytemuck::{Pod, Zeroable};
use half::f16;
use half::slice::HalfFloatSliceExt;
use skein_model::engine::{Field, Plan};
use skein_model::sampling::Sampler;
use skein_model::{DType, Result};
use wgpu::{Buffer, CommandEncoder};

use crate::Gpu;

pub(crate) struct Slots {
    layers: Vec<Banks>,
    /// Each field's layer, and its first byte within a slot.
    places: Vec<(usize, usize)>,
    samplers: Option<Banks>,
    /// A copy passes through this, since WGPU copies only from one buffer to another.
    between: Buffer,
    head_size: usize,
    pub(crate) wkv_dtype: DType,
}

/// `Bank` of common.wgsl.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Bank {
    start: u32,
    stride: u32,
    first_slot: u32,
    slots: u32,
}

impl Slots {
    pub(crate) fn new(gpu: &Gpu, plan: &Plan, wkv_dtype: DType) -> Result<Self> {
        let (layout, layers) = (plan.layout(), plan.layers().len());
        let (mut places, mut bytes) = (Vec::new(), 0);
        for (layer, fields) in layout.fields.chunks(layout.fields.len() / layers).enumerate() {
            bytes = 0;
            for &field in fields {
                places.push((layer, bytes));
                bytes += field_bytes(field, wkv_dtype);
            }
        }
        let banks = |what, bytes| Banks::new(gpu, what, bytes, layout.capacity.slots);
        Ok(Self {
            layers: (0..layers).map(|_| banks("a layer's state", bytes)).collect::<Result<_>>()?,
            places,
            samplers: layout.sampled_vocab.map(|vocab| banks("a sampler", Sampler::packed_bytes(vocab))).transpose()?,
            between: gpu.storage("a state on its way", bytes),
            head_size: plan.shape().head_size,
            wkv_dtype,
        })
    }

    pub(crate) fn field(&self, field: Field) -> impl Iterator<Item = (&Buffer, Bank)> {
        let (layer, start) = self.places[field.id];
        self.layers[layer].each(start)
    }

    pub(crate) fn samplers(&self) -> impl Iterator<Item = (&Buffer, Bank)> {
        self.samplers.iter().flat_map(|samplers| samplers.each(0))
    }

    pub(crate) fn reset(&self, encoder: &mut CommandEncoder, slot: usize) {
        for layer in &self.layers {
            let (buffer, at) = layer.locate(slot);
            encoder.clear_buffer(buffer, at, Some(layer.slot_bytes as u64));
        }
    }

    pub(crate) fn copy(&self, encoder: &mut CommandEncoder, slot: usize, from: usize) {
        for layer in &self.layers {
            let ((source, from), (target, to)) = (layer.locate(from), layer.locate(slot));
            encoder.copy_buffer_to_buffer(source, from, &self.between, 0, layer.slot_bytes as u64);
            encoder.copy_buffer_to_buffer(&self.between, 0, target, to, layer.slot_bytes as u64);
        }
    }

    pub(crate) fn set_sampler(&self, gpu: &Gpu, slot: usize, sampler: &Sampler) {
        let Some((buffer, at)) = self.samplers.as_ref().map(|samplers| samplers.locate(slot)) else { return };
        gpu.queue.write_buffer(buffer, at, bytemuck::cast_slice(&sampler.pack()));
    }

    /// Where one slot's field is, and its bytes.
    pub(crate) fn locate(&self, slot: usize, field: Field) -> (&Buffer, u64, usize) {
        let (layer, start) = self.places[field.id];
        let (buffer, at) = self.layers[layer].locate(slot);
        (buffer, at + start as u64, field_bytes(field, self.wkv_dtype))
    }

    /// A field's values as the device holds them.
    pub(crate) fn encode(&self, field: Field, values: &[f32]) -> Vec<u8> {
        if !field.is_wkv {
            return bytemuck::cast_slice(values).to_vec();
        }
        let values = transpose_heads(values, self.head_size, self.head_size / 8);
        if self.wkv_dtype != DType::F16 {
            return bytemuck::cast_slice(&values).to_vec();
        }
        let narrow = |value: &f32| f16::from_f32(value.clamp(f16::MIN.into(), f16::MAX.into())).to_le_bytes();
        values.iter().flat_map(narrow).collect()
    }

    pub(crate) fn decode(&self, field: Field, bytes: &[u8]) -> Vec<f32> {
        let values = if field.is_wkv && self.wkv_dtype == DType::F16 {
            bytemuck::pod_collect_to_vec::<u8, f16>(bytes).to_f32_vec()
        } else {
            bytemuck::pod_collect_to_vec(bytes)
        };
        if field.is_wkv { transpose_heads(&values, self.head_size / 8, self.head_size) } else { values }
    }
}

fn field_bytes(field: Field, wkv_dtype: DType) -> usize {
    field.len * if field.is_wkv { wkv_dtype.size() } else { 4 }
}

/// Transposes each head's `rows × columns` octets: see heads.wgsl.
fn transpose_heads(values: &[f32], rows: usize, columns: usize) -> Vec<f32> {
    let heads = values.as_chunks::<8>().0.chunks(rows * columns);
    let octets = heads.flat_map(|head| (0..head.len()).map(move |at| head[at % rows * columns + at / rows]));
    octets.collect::<Vec<_>>().into_flattened()
}

/// The same number of bytes for each slot.
struct Banks {
    buffers: Vec<Buffer>,
    slots_each: usize,
    slot_bytes: usize,
}

impl Banks {
    fn new(gpu: &Gpu, what: &str, slot_bytes: usize, slots: usize) -> Result<Self> {
        gpu.check_binding(what, slot_bytes)?;
        let slots_each = gpu.features.binding_limit / slot_bytes;
        let bank = |first: usize| gpu.storage(what, slot_bytes * slots_each.min(slots - first));
        Ok(Self { buffers: (0..slots).step_by(slots_each).map(bank).collect(), slots_each, slot_bytes })
    }

    fn locate(&self, slot: usize) -> (&Buffer, u64) {
        (&self.buffers[slot / self.slots_each], (slot % self.slots_each * self.slot_bytes) as u64)
    }

    fn each(&self, start: usize) -> impl Iterator<Item = (&Buffer, Bank)> {
        let [start, stride, slots] = [start / 16, self.slot_bytes / 16, self.slots_each].map(|number| number as u32);
        let bank = move |index| Bank { start, stride, first_slot: index * slots, slots };
        self.buffers.iter().zip((0..).map(bank))
    }
}
