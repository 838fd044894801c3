//! A LoRA that is kept beside a model's weights, so that each sequence of a batch can have another or none.
//!
//! For each matrix `W` that it changes, `x · Wᵀ` becomes `x · Wᵀ + (x · downᵀ) · up`.

use std::collections::BTreeMap;
use std::iter::Sum;
use std::ops::Range;

use crate::error::{ensure, invalid};
use crate::sampling::mix;
use crate::shape::layer_of;
use crate::{DType, Result, Shape, Tensor};

/// How the names of the matrices that an adapter can change end.
const TARGETS: [&str; 6] =
    [".receptance.weight", ".key.weight", ".value.weight", ".gate.weight", ".output.weight", "head.weight"];

/// Its factors have been checked against one shape of model.
pub struct Adapter {
    /// By the name of the matrix that they change.
    factors: BTreeMap<String, Factors>,
}

/// Both are f32, and the adapter's strength is in `up`.
pub struct Factors {
    /// `[rank, inputs]`
    pub down: Tensor,
    /// `[rank, outputs]`
    pub up: Tensor,
}

/// The most bytes that an adapter takes on any device.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct AdapterSize {
    /// In its largest layer.
    pub layer: u64,
    pub head: u64,
}

impl Adapter {
    /// The kernels keep this many values for each token between the two factors.
    pub const MAX_RANK: usize = 256;

    /// The matrices of a stage that an adapter can change, each with its outputs and inputs.
    pub fn targets(shape: &Shape, layers: Range<usize>) -> Vec<(String, [usize; 2])> {
        let tensors = shape.tensors(layers).into_iter();
        let targets = tensors.filter(|(name, _)| TARGETS.iter().any(|ending| name.ends_with(ending)));
        targets.filter_map(|(name, axes)| Some((name, axes.try_into().ok()?))).collect()
    }

    /// Takes what [`Self::tensors`] gives for those layers, in any order.
    pub fn from_tensors(shape: &Shape, layers: Range<usize>, tensors: Vec<Tensor>) -> Result<Self> {
        let mut by_name: BTreeMap<_, _> =
            tensors.into_iter().map(|tensor| (tensor.desc().name.clone(), tensor)).collect();
        let mut factors = BTreeMap::new();
        for (name, [outputs, inputs]) in Self::targets(shape, layers) {
            let Some(down) = by_name.remove(&format!("{name}.down")) else { continue };
            let up = by_name.remove(&format!("{name}.up")).ok_or_else(|| invalid!("{name:?} has only one factor"))?;
            let rank = down.desc().shape.first().copied().unwrap_or(0);
            let most = Self::MAX_RANK;
            ensure!((1..=most).contains(&rank), "an adapter has a rank of 1 to {most}, not {rank}");
            for (factor, columns) in [(&down, inputs), (&up, outputs)] {
                factor.expect_shape(&[rank, columns])?;
                ensure!(factor.desc().dtype == DType::F32, "tensor {} should be f32", factor.desc());
                ensure!(factor.to_f32().iter().all(|x| x.is_finite()), "its change to {name:?} is not finite");
            }
            factors.insert(name, Factors { down, up });
        }
        match by_name.into_keys().next() {
            Some(name) => Err(invalid!("tensor {name:?} is no factor of a matrix in these layers")),
            None => Ok(Self { factors }),
        }
    }

    /// Small random changes to every matrix of the layers, for timing a device.
    pub fn random(shape: &Shape, rank: usize, seed: u32) -> Result<Self> {
        let mut tensors = Vec::new();
        for (name, [outputs, inputs]) in Self::targets(shape, 0..shape.layers) {
            if layer_of(&name).is_none() {
                continue;
            }
            for (part, columns, size) in [("down", inputs, (inputs as f32).sqrt().recip()), ("up", outputs, 0.02)] {
                let key = mix(mix(seed) ^ tensors.len() as u32);
                let value = |index: usize| size * (mix(key ^ index as u32) as i32 as f32 / i32::MAX as f32);
                let values = (0..rank * columns).map(value).collect();
                tensors.push(Tensor::from_f32(format!("{name}.{part}"), &[rank, columns], values)?);
            }
        }
        Self::from_tensors(shape, 0..shape.layers, tensors)
    }

    /// A stage's share, as it travels: `NAME.down` and `NAME.up` for each matrix that is changed.
    pub fn tensors(&self, shape: &Shape, layers: Range<usize>) -> Vec<Tensor> {
        let own = Self::targets(shape, layers).into_iter().filter_map(|(name, _)| self.factors.get(&name));
        own.flat_map(|factors| [factors.down.clone(), factors.up.clone()]).collect()
    }

    pub fn factors(&self, matrix: &str) -> Option<&Factors> {
        self.factors.get(matrix)
    }

    pub fn size(&self) -> AdapterSize {
        let mut by_layer = BTreeMap::<Option<usize>, u64>::new();
        for (name, factors) in &self.factors {
            *by_layer.entry(layer_of(name)).or_default() += factors.bytes();
        }
        let head = by_layer.remove(&None).unwrap_or(0);
        AdapterSize { layer: by_layer.into_values().max().unwrap_or(0), head }
    }

    /// Stored states name their adapter by this, so what goes into it can never change.
    pub(crate) fn hash(&self) -> [u8; 32] {
        let mut hasher = blake3::Hasher::new();
        for (name, Factors { down, up }) in &self.factors {
            hasher.update(format!("{name}\n").as_bytes()).update(&down.hash()).update(&up.hash());
        }
        hasher.finalize().into()
    }
}

impl Factors {
    pub fn rank(&self) -> usize {
        self.down.desc().shape[0]
    }

    /// With room for any back end's padding.
    pub(crate) fn bytes(&self) -> u64 {
        let columns = self.down.desc().shape[1] + self.up.desc().shape[1].next_multiple_of(32);
        (size_of::<f32>() * self.rank().next_multiple_of(8) * columns) as u64
    }
}

impl AdapterSize {
    /// The bytes in a stage that holds `layers` of a model that has `total`.
    pub fn stage(self, layers: &Range<usize>, total: usize) -> u64 {
        self.layer * layers.len() as u64 + if layers.end == total { self.head } else { 0 }
    }
}

impl Sum for AdapterSize {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self::default(), |sum, size| Self { layer: sum.layer + size.layer, head: sum.head + size.head })
    }
}
