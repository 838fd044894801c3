//! Checkpoints: a file, the built-in model or random weights, each served in the canonical layout.

mod detect;
mod file;
mod random;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use rayon::prelude::*;

use crate::error::invalid;
use crate::{DType, Result, Shape, Tensor, TensorDesc, Weights};
pub use file::read_tensors;
pub(crate) use file::refuse_lfs_pointer;
use random::Random;

/// A file's tensors by name, as they are stored.
type Stored = BTreeMap<String, Tensor>;

/// An RWKV model whose tensors have all been checked against its shape. Clones share the weights.
#[derive(Clone)]
pub struct Checkpoint {
    name: String,
    built_in: bool,
    shape: Shape,
    source: Source,
}

#[derive(Clone)]
enum Source {
    Stored { tensors: Arc<Stored>, low_rank_transposed: bool },
    Random(Random),
}

impl Checkpoint {
    /// The name of the built-in demonstration model.
    pub const BUILT_IN: &str = "tiny";

    /// Opens a `.pth` or safetensors file, `random:SIZE`, or [`Self::BUILT_IN`].
    pub fn open(spec: &str) -> Result<Self> {
        let opened = if spec == Self::BUILT_IN {
            let bytes = Bytes::from_static(include_bytes!("../../tiny/tiny.safetensors"));
            let model = file::parse_safetensors(bytes).and_then(|tensors| Self::from_tensors(spec, tensors));
            model.map(|model| Self { built_in: true, ..model })
        } else if let Some(options) = spec.strip_prefix("random:") {
            Random::parse(options).map(|(shape, random)| Self {
                name: spec.to_owned(),
                built_in: false,
                shape,
                source: Source::Random(random),
            })
        } else {
            let path = Path::new(spec);
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            file::read(path).and_then(|tensors| Self::from_tensors(&name, tensors))
        };
        opened.map_err(|cause| invalid!("cannot load the model {spec:?}: {cause}"))
    }

    fn from_tensors(name: &str, mut tensors: Stored) -> Result<Self> {
        let (shape, low_rank_transposed) = detect::shape(&mut tensors)?;
        let source = Source::Stored { tensors: Arc::new(tensors), low_rank_transposed };
        Ok(Self { name: name.to_owned(), built_in: false, shape, source })
    }

    /// Random weights of any shape, for timing a device.
    pub fn random(shape: Shape) -> Result<Self> {
        shape.validate()?;
        Ok(Self { name: "random".into(), built_in: false, shape, source: Source::Random(Random::TYPICAL) })
    }

    /// A hash of every weight, which reads them all.
    pub fn fingerprint(&self) -> Result<[u8; 32]> {
        let weights: &dyn Weights = self;
        let hash = |(name, shape): (String, Vec<usize>)| match shape[..] {
            [length] => Ok(vec![self.read(&name, 0..length)?.hash()]),
            _ => weights.matrix(&name)?.pieces().map(|piece| Ok(piece?.1.hash())).collect(),
        };
        let hashes: Vec<_> =
            self.shape.tensors(0..self.shape.layers).into_par_iter().map(hash).collect::<Result<_>>()?;
        Ok(blake3::hash(hashes.concat().as_flattened()).into())
    }

    /// The file's name, or the name that the model was opened by.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn is_built_in(&self) -> bool {
        self.built_in
    }

    /// The model that has only the first few of these layers, which is cheap to check at full width.
    pub fn first_layers(&self, layers: usize) -> Self {
        Self { shape: Shape { layers: layers.clamp(1, self.shape.layers), ..self.shape }, ..self.clone() }
    }

    /// The widest type that a matrix is stored in.
    pub fn matrix_dtype(&self) -> DType {
        let matrices = self.describe().into_iter().filter(|desc| desc.shape.len() == 2);
        matrices.map(|desc| desc.dtype).max_by_key(|dtype| dtype.size()).unwrap_or(DType::F32)
    }

    /// Describes every tensor, and reads none.
    pub fn describe(&self) -> Vec<TensorDesc> {
        let describe = |(name, shape)| {
            let dtype = match &self.source {
                Source::Stored { tensors, .. } => tensors[&name].desc().dtype,
                Source::Random(_) => DType::Bf16,
            };
            TensorDesc { name, dtype, shape }
        };
        self.shape.tensors(0..self.shape.layers).into_iter().map(describe).collect()
    }
}

impl Weights for Checkpoint {
    fn shape(&self) -> &Shape {
        &self.shape
    }

    fn read(&self, name: &str, rows: Range<usize>) -> Result<Tensor> {
        let shape = self.shape.tensor(name)?;
        match &self.source {
            Source::Random(random) => random.tensor(name, &shape, rows),
            Source::Stored { tensors, low_rank_transposed: true } if detect::is_low_rank(name) => {
                detect::transpose(&tensors[name])?.rows(rows)
            }
            Source::Stored { tensors, .. } => tensors[name].clone().reshape(&shape)?.rows(rows),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tiny_tensors() -> Stored {
        file::parse_safetensors(Bytes::from_static(include_bytes!("../../tiny/tiny.safetensors"))).unwrap()
    }

    fn error_after(change: impl FnOnce(&mut Stored)) -> String {
        let mut tensors = tiny_tensors();
        change(&mut tensors);
        Checkpoint::from_tensors("changed", tensors).err().unwrap().to_string()
    }

    fn zeros(name: &str, shape: &[usize]) -> (String, Tensor) {
        (name.into(), Tensor::from_f32(name, shape, vec![0.; shape.iter().product()]).unwrap())
    }

    #[test]
    fn reads_dimensions_from_tensors() {
        let shape = *Checkpoint::open("tiny").unwrap().shape();
        assert_eq!((shape.layers, shape.width, shape.heads(), shape.vocab), (6, 192, 3, 260));
    }

    #[test]
    fn names_the_tensor_at_fault() {
        let unknown = error_after(|tensors| tensors.extend([zeros("blocks.1.ffn.s_emb.weight", &[4])]));
        assert!(unknown.contains(r#"no tensor "blocks.1.ffn.s_emb.weight""#), "{unknown}");
        let missing = error_after(|tensors| drop(tensors.remove("blocks.4.att.k_a")));
        assert!(missing.contains(r#""blocks.4.att.k_a" is missing"#), "{missing}");
        let misshapen = error_after(|tensors| tensors.extend([zeros("head.weight", &[192, 260])]));
        assert!(misshapen.contains("[192, 260]") && misshapen.contains("[260, 192]"), "{misshapen}");
    }

    #[test]
    fn low_rank_matrices_may_lie_either_way() {
        let mut tensors = tiny_tensors();
        for (_, tensor) in tensors.iter_mut().filter(|(name, _)| detect::is_low_rank(name)) {
            *tensor = tensor.transpose().unwrap();
        }
        let read = |model: Checkpoint| model.read("blocks.2.att.g2", 3..9).unwrap();
        assert_eq!(read(Checkpoint::from_tensors("st", tensors).unwrap()), read(Checkpoint::open("tiny").unwrap()));
    }
}
