//! What a stage will hold, worked out from the model's shape alone.

use std::ops::Range;

use super::scratch::Scratch;
use super::{Capacity, Field, Layout};
use crate::error::{ensure, invalid};
use crate::{AdapterSize, Quant, Result, Shape, Tensor};

#[derive(Clone)]
pub struct Plan {
    pub(super) shape: Shape,
    pub(super) layers: Range<usize>,
    pub(super) layout: Layout,
    pub(super) scratch: Scratch,
    /// For each layer, a field for each of its state tensors.
    pub(super) states: Vec<Vec<Field>>,
    pub(super) quant: Option<Quant>,
}

impl Plan {
    pub fn new(shape: Shape, layers: Range<usize>, capacity: Capacity) -> Result<Self> {
        shape.validate()?;
        ensure!(
            !layers.is_empty() && layers.end <= shape.layers,
            "a model of {} layers has no layers {layers:?}",
            shape.layers
        );
        ensure!(
            [capacity.slots, capacity.tokens, capacity.logit_rows].iter().all(|count| (1..=65_535).contains(count)),
            "a stage has 1 to 65,535 slots, tokens and logit rows, not {capacity:?}"
        );
        let sampled_vocab = (layers.end == shape.layers).then_some(shape.vocab);
        let mut layout = Layout { capacity, sampled_vocab, fp8_inputs: 0, buffers: Vec::new(), fields: Vec::new() };
        let scratch = Scratch::plan(&shape, &mut layout);
        let mut field = |(_, axes): (String, Vec<usize>)| layout.add_field(axes.iter().product(), axes.len() > 1);
        let states = layers.clone().map(|layer| shape.state_tensors(layer).into_iter().map(&mut field).collect());
        Ok(Self { states: states.collect(), shape, layers, layout, scratch, quant: None })
    }

    /// The same stage, with its large matrices quantised as they load.
    pub fn with_quant(self, quant: Option<Quant>) -> Self {
        let Shape { width, hidden, .. } = self.shape;
        // A time mix has up to four square matrices on its way in.
        let fp8_inputs = if quant == Some(Quant::Fp8) { hidden.max(4 * width) } else { 0 };
        Self { quant, layout: Layout { fp8_inputs, ..self.layout }, ..self }
    }

    /// The same stage, with another number of slots.
    pub fn with_slots(&self, slots: usize) -> Result<Self> {
        let plan = Self::new(self.shape, self.layers(), Capacity { slots, ..self.layout.capacity })?;
        Ok(plan.with_quant(self.quant))
    }

    /// Checks a state for this stage, whose tensors may come in any order, and gives those of each layer in theirs.
    pub fn state_by_layer(&self, state: &[Tensor]) -> Result<Vec<Vec<Tensor>>> {
        let find = |(name, shape): (String, Vec<usize>)| {
            let tensor = state.iter().find(|tensor| tensor.desc().name == name);
            let tensor = tensor.ok_or_else(|| invalid!("the state has no tensor {name:?}"))?;
            tensor.expect_shape(&shape)?;
            Ok(tensor.clone())
        };
        let by_layer = self.layers().map(|layer| self.shape.state_tensors(layer).into_iter().map(find).collect());
        let by_layer: Vec<Vec<Tensor>> = by_layer.collect::<Result<_>>()?;
        let expected: usize = by_layer.iter().map(Vec::len).sum();
        ensure!(state.len() == expected, "layers {:?} have {expected} state tensors, not {}", self.layers, state.len());
        Ok(by_layer)
    }

    pub fn quant(&self) -> Option<Quant> {
        self.quant
    }

    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn layers(&self) -> Range<usize> {
        self.layers.clone()
    }

    pub fn is_first(&self) -> bool {
        self.layers.start == 0
    }

    pub fn is_last(&self) -> bool {
        self.layers.end == self.shape.layers
    }
}

/// How one back end spends bytes.
pub struct Costs {
    /// Of a matrix that is not quantised.
    pub matrix_value: usize,
    pub wkv_value: usize,
    /// What one slot needs in one layer beside its state, so that writes of the state can be deferred.
    pub wkv_log: usize,
    /// One slot's sampler.
    pub sampler: usize,
    /// The buffers of a layout, and all else that grows with neither layers nor slots.
    pub scratch: fn(&Layout) -> usize,
}

/// The bytes that each part of a model takes on one worker.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Footprint {
    pub embedding: u64,
    pub layer: u64,
    pub head: u64,
    /// One slot's state in one layer.
    pub layer_state: u64,
    pub sampler: u64,
    pub scratch: u64,
}

impl Footprint {
    pub fn new(shape: Shape, quant: Option<Quant>, capacity: Capacity, costs: &Costs) -> Result<Self> {
        let last = shape.layers.saturating_sub(1);
        let Plan { layout, .. } = Plan::new(shape, last..last + 1, capacity)?.with_quant(quant);
        let size = |(name, axes): (String, Vec<usize>)| match (&axes[..], quant.and_then(|quant| quant.of(&name))) {
            (&[rows, columns], Some(quant)) => quant.bytes(rows, columns),
            (&[rows, columns], None) => rows * columns * costs.matrix_value,
            _ => 4 * axes[0],
        };
        let bytes = |tensors: Vec<_>| tensors.into_iter().map(size).sum::<usize>() as u64;
        let state = layout.fields.iter().map(|field| field.len * if field.is_wkv { costs.wkv_value } else { 4 });
        Ok(Self {
            embedding: bytes(shape.embedding_tensors()),
            layer: bytes(shape.layer_tensors(last)),
            head: bytes(shape.head_tensors()),
            layer_state: (state.sum::<usize>() + costs.wkv_log) as u64,
            sampler: costs.sampler as u64,
            scratch: (costs.scratch)(&layout) as u64,
        })
    }

    /// The model together with adapters of that size in all.
    pub fn with_adapters(self, size: AdapterSize) -> Self {
        Self { layer: self.layer.saturating_add(size.layer), head: self.head.saturating_add(size.head), ..self }
    }

    /// The bytes of a stage that holds `layers` of a model that has `total`.
    pub fn stage(&self, layers: Range<usize>, total: usize, slots: usize) -> u64 {
        let (count, slots) = (layers.len() as u64, slots as u64);
        let (first, last) = (u64::from(layers.start == 0), u64::from(layers.end == total));
        let parts = [
            (self.scratch, 1),
            (self.embedding, first),
            (self.layer, count),
            (self.layer_state, count * slots),
            (self.head, last),
            (self.sampler, last * slots),
        ];
        parts.iter().fold(0, |sum: u64, (bytes, times)| sum.saturating_add(bytes.saturating_mul(*times)))
    }
}
