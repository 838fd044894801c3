//! Host tensors. Axes are in PyTorch's order, and bytes are row-major and little-endian.

use std::fmt;
use std::ops::Range;

use bytes::Bytes;
use half::slice::HalfFloatSliceExt;
use half::vec::HalfFloatVecExt;
use half::{bf16, f16};

use crate::Result;
use crate::error::{ensure, invalid};

/// A description and the bytes that match it. Clones and slices share the bytes, which may be unaligned.
#[derive(Clone, PartialEq)]
pub struct Tensor {
    desc: TensorDesc,
    bytes: Bytes,
}

impl Tensor {
    pub fn new(desc: TensorDesc, bytes: Bytes) -> Result<Self> {
        let expected = desc.byte_len()?;
        ensure!(bytes.len() == expected, "tensor {desc} needs {expected} bytes but has {}", bytes.len());
        Ok(Self { desc, bytes })
    }

    pub fn from_f32(name: impl Into<String>, shape: &[usize], values: Vec<f32>) -> Result<Self> {
        Self::new(TensorDesc::new(name, DType::F32, shape), bytes_of(values))
    }

    pub fn desc(&self) -> &TensorDesc {
        &self.desc
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// A BLAKE3 hash of the type, the shape and the bytes. The name is left out.
    pub fn hash(&self) -> [u8; 32] {
        let mut hasher = blake3::Hasher::new();
        hasher.update(format!("{} {:?} ", self.desc.dtype, self.desc.shape).as_bytes()).update(&self.bytes);
        hasher.finalize().into()
    }

    /// Fails, showing both, unless this tensor has the given shape.
    pub fn expect_shape(&self, shape: &[usize]) -> Result<()> {
        self.desc.expect_shape(shape)
    }

    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        Self::new(TensorDesc { shape: shape.to_vec(), ..self.desc }, self.bytes)
    }

    /// A range of the first axis.
    pub fn rows(&self, rows: Range<usize>) -> Result<Self> {
        let desc = self.desc.rows(rows.clone())?;
        let row_bytes = self.bytes.len() / self.desc.shape[0];
        Self::new(desc, self.bytes.slice(rows.start * row_bytes..rows.end * row_bytes))
    }

    pub fn transpose(&self) -> Result<Self> {
        let [rows, columns] = self.desc.shape[..] else {
            return Err(invalid!("tensor {} should have two axes", self.desc));
        };
        let size = self.desc.dtype.size();
        let mut bytes = Vec::with_capacity(self.bytes.len());
        for column in 0..columns {
            for row in 0..rows {
                bytes.extend_from_slice(&self.bytes[(row * columns + column) * size..][..size]);
            }
        }
        Self::new(TensorDesc::new(&self.desc.name, self.desc.dtype, &[columns, rows]), bytes.into())
    }

    pub(crate) fn named(self, name: &str) -> Self {
        Self { desc: TensorDesc { name: name.into(), ..self.desc }, ..self }
    }

    /// The bytes in that type, which are shared if it is the tensor's own. f16 saturates, as it does on a GPU.
    pub fn bytes_as(&self, dtype: DType) -> Bytes {
        if dtype == self.desc.dtype {
            return self.bytes.clone();
        }
        let mut values = self.to_f32();
        if dtype == DType::F16 {
            values.iter_mut().for_each(|value| *value = value.clamp(f16::MIN.into(), f16::MAX.into()));
        }
        dtype.encode(values)
    }

    pub fn to_f32(&self) -> Vec<f32> {
        match self.desc.dtype {
            DType::F32 => bytemuck::pod_collect_to_vec(&self.bytes),
            DType::F16 => bytemuck::pod_collect_to_vec::<u8, f16>(&self.bytes).to_f32_vec(),
            DType::Bf16 => bytemuck::pod_collect_to_vec::<u8, bf16>(&self.bytes).to_f32_vec(),
        }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({})", self.desc)
    }
}

/// What a tensor is, without its bytes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TensorDesc {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
}

impl TensorDesc {
    pub fn new(name: impl Into<String>, dtype: DType, shape: &[usize]) -> Self {
        Self { name: name.into(), dtype, shape: shape.to_vec() }
    }

    pub(crate) fn expect_shape(&self, shape: &[usize]) -> Result<()> {
        ensure!(self.shape == shape, "tensor {self} should have shape {shape:?}");
        Ok(())
    }

    /// Describes a range of the first axis.
    pub(crate) fn rows(&self, rows: Range<usize>) -> Result<Self> {
        let count = self.shape.first().copied().unwrap_or(0);
        ensure!(rows.start < rows.end && rows.end <= count, "tensor {self} has no rows {rows:?}");
        let mut desc = self.clone();
        desc.shape[0] = rows.len();
        Ok(desc)
    }

    pub fn byte_len(&self) -> Result<usize> {
        let product = self.shape.iter().try_fold(self.dtype.size(), |bytes, &axis| bytes.checked_mul(axis));
        product.ok_or_else(|| invalid!("tensor {self} is too large to exist"))
    }
}

impl fmt::Display for TensorDesc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} ({} {:?})", self.name, self.dtype, self.shape)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DType {
    F32,
    F16,
    Bf16,
}

impl DType {
    #[inline]
    pub fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }

    /// Rounds values to this type.
    pub(crate) fn encode(self, values: Vec<f32>) -> Bytes {
        match self {
            Self::F32 => bytes_of(values),
            Self::F16 => bytes_of(Vec::<f16>::from_f32_slice(&values)),
            Self::Bf16 => bytes_of(Vec::<bf16>::from_f32_slice(&values)),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
        })
    }
}

/// Views numbers as bytes without copying them.
pub(crate) fn bytes_of<T: bytemuck::Pod + Send>(values: Vec<T>) -> Bytes {
    struct Owner<T>(Vec<T>);
    impl<T: bytemuck::Pod> AsRef<[u8]> for Owner<T> {
        fn as_ref(&self) -> &[u8] {
            bytemuck::cast_slice(&self.0)
        }
    }
    Bytes::from_owner(Owner(values))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matrix() -> Tensor {
        Tensor::from_f32("m", &[2, 3], vec![1., 2., 3., 4., 5., 6.]).unwrap()
    }

    #[test]
    fn slices_and_transposes() {
        assert_eq!(matrix().rows(1..2).unwrap().to_f32(), [4., 5., 6.]);
        assert_eq!(matrix().transpose().unwrap().to_f32(), [1., 4., 2., 5., 3., 6.]);
        assert!(matrix().rows(1..3).is_err());
        assert!(matrix().reshape(&[7]).is_err());
    }

    #[test]
    fn shape_errors_show_both_shapes() {
        let error = matrix().expect_shape(&[3, 2]).unwrap_err().to_string();
        assert_eq!(error, r#"tensor "m" (f32 [2, 3]) should have shape [3, 2]"#);
    }

    #[test]
    fn converts_unaligned_bytes() {
        let bytes = Bytes::from(vec![0, 0x00, 0x3c, 0x00, 0xc0]).slice(1..);
        let read = |dtype| Tensor::new(TensorDesc::new("v", dtype, &[2]), bytes.clone()).unwrap().to_f32();
        assert_eq!(read(DType::F16), [1., -2.]);
        assert_eq!(read(DType::Bf16), [0.0078125, -2.]);
    }

    #[test]
    fn refuses_a_size_that_overflows() {
        assert!(Tensor::new(TensorDesc::new("v", DType::F32, &[usize::MAX, 2]), Bytes::new()).is_err());
    }
}
