//! Every slot's state and sampler, on the device.
//!
//! State lies `[layer, slot, field]`. A layer of a large batch then touches few pages, which keeps the TLB warm.

use half::f16;
use half::slice::HalfFloatSliceExt;
use skein_model::engine::{Field, Plan};
use skein_model::sampling::Sampler;
use skein_model::{DType, Result};

use super::Gpu;
use super::driver::{Address, Grid, Memory, Stream};

pub(super) struct Slots {
    states: Memory,
    pub(super) layers: usize,
    slots: usize,
    /// Of one slot in one layer.
    state_bytes: usize,
    offsets: Vec<usize>,
    /// The first layer's matrix-valued state, if the model has one.
    pub(super) first_wkv: Option<Field>,
    pub(super) wkv_dtype: DType,
    samplers: Memory,
    sampler_bytes: usize,
}

/// One field of every slot: `Slots` in common.cuh.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Strided {
    base: Address,
    stride: u64,
}

/// The parameter of fill.cu.
#[repr(C)]
pub(super) struct Fill {
    to: Address,
    from: Address,
    layer_stride: u64,
    bytes: u64,
}

impl Slots {
    pub(super) fn new(plan: &Plan, wkv_dtype: DType, stream: &Stream) -> Result<Self> {
        let (layout, layers) = (plan.layout(), plan.layers().len());
        let slots = layout.capacity.slots;
        let bytes = |field: &Field| field.len * if field.is_wkv { wkv_dtype.size() } else { 4 };
        let state_bytes = layout.fields.iter().map(bytes).sum::<usize>() / layers;
        let (mut offsets, mut end) = (Vec::new(), 0);
        for field in &layout.fields {
            offsets.push(end / state_bytes * slots * state_bytes + end % state_bytes);
            end += bytes(field);
        }
        let sampler_bytes = layout.sampled_vocab.map_or(0, Sampler::packed_bytes);
        let zeroed = |bytes: usize| {
            let memory = Memory::new(bytes * slots)?;
            stream.zero(memory.address(), bytes * slots).map(|()| memory)
        };
        let (states, samplers) = (zeroed(layers * state_bytes)?, zeroed(sampler_bytes)?);
        let first_wkv = layout.fields.iter().copied().find(|field| field.is_wkv);
        Ok(Self { states, layers, slots, state_bytes, offsets, first_wkv, wkv_dtype, samplers, sampler_bytes })
    }

    pub(super) fn field(&self, field: Field) -> Strided {
        Strided { base: self.states.address() + self.offsets[field.id] as u64, stride: self.state_bytes as u64 }
    }

    pub(super) fn layer_stride(&self) -> u64 {
        (self.slots * self.state_bytes) as u64
    }

    pub(super) fn samplers(&self) -> Strided {
        Strided { base: self.samplers.address(), stride: self.sampler_bytes as u64 }
    }

    /// Copies another slot's state, or else zeros.
    pub(super) fn fill(&self, gpu: &Gpu, stream: &Stream, slot: usize, from: Option<usize>) -> Result<()> {
        let bytes = self.state_bytes as u64;
        let first_layer = |slot: usize| self.states.address() + slot as u64 * bytes;
        let parameter =
            Fill { to: first_layer(slot), from: from.map_or(0, first_layer), layer_stride: self.layer_stride(), bytes };
        let grid = Grid { blocks: [self.state_bytes.div_ceil(16 * 256), self.layers, 1], ..Grid::new(1, 256) };
        // The kernel does not await its inputs, so it must not overlap the step before.
        stream.fence();
        stream.launch(gpu.kernel("fill")?, grid, &parameter)
    }

    pub(super) fn set_sampler(&self, stream: &Stream, slot: usize, sampler: &Sampler) -> Result<()> {
        stream.upload(self.samplers().at(slot), &sampler.pack())
    }

    pub(super) fn read(&self, stream: &Stream, slot: usize, field: Field) -> Result<Vec<f32>> {
        let address = self.field(field).at(slot);
        if self.is_f16(field) {
            Ok(stream.download::<f16>(address, field.len)?.to_f32_vec())
        } else {
            stream.download(address, field.len)
        }
    }

    pub(super) fn write(&self, stream: &Stream, slot: usize, field: Field, values: &[f32]) -> Result<()> {
        let address = self.field(field).at(slot);
        if !self.is_f16(field) {
            return stream.upload(address, values);
        }
        let narrow = |value: &f32| f16::from_f32(value.clamp(f16::MIN.into(), f16::MAX.into()));
        stream.upload(address, &values.iter().map(narrow).collect::<Vec<_>>())
    }

    fn is_f16(&self, field: Field) -> bool {
        field.is_wkv && self.wkv_dtype == DType::F16
    }
}

impl Strided {
    pub(super) fn new(base: Address, stride: usize) -> Self {
        Self { base, stride: stride as u64 }
    }

    fn at(self, slot: usize) -> Address {
        self.base + slot as u64 * self.stride
    }
}
