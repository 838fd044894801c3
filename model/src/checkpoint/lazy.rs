//! Tensors that are worked out as they are read, a range of rows at a time, so that opening a model converts nothing.

use std::ops::Range;
use std::sync::Arc;

use anamnesis::{F32Out, GgufType};
use bytes::Bytes;
use rayon::prelude::*;

use super::Span;
use crate::error::{ensure, invalid};
use crate::{DType, Result, Tensor, TensorDesc};

/// Clones share the bytes.
#[derive(Clone)]
pub(super) struct Lazy {
    /// What reading it gives.
    desc: TensorDesc,
    source: Arc<Source>,
}

enum Source {
    Plain(Span),
    /// GGUF's quantised blocks. Only f32 holds their values exactly.
    Blocks(GgufType, Span),
    /// Each value's bytes are to be reversed.
    ByteSwapped(Lazy),
    /// A stack of matrices, each to be transposed.
    Transposed(Lazy),
    Scaled(Lazy, f32),
    /// Matrices that lie one below the other, and the place that each has in the base.
    Reordered(Lazy, &'static [usize]),
    /// `base + scale · up · down`
    Merged {
        base: Lazy,
        up: Tensor,
        down: Tensor,
        scale: f32,
    },
}

impl Lazy {
    pub(super) fn desc(&self) -> &TensorDesc {
        &self.desc
    }

    pub(super) fn values(&self) -> usize {
        self.desc.shape.iter().fold(1, |values, &axis| values.saturating_mul(axis))
    }

    /// A range of the first axis.
    pub(super) fn rows(&self, rows: Range<usize>) -> Result<Tensor> {
        let desc = self.desc.rows(rows.clone())?;
        let length = self.values() / self.desc.shape[0];
        let size = desc.dtype.size();
        let values = rows.start * length..rows.end * length;
        let bytes = match &*self.source {
            Source::Plain(span) => span.read_part(values.start * size..values.end * size)?,
            Source::Blocks(kind, span) => dequantise(*kind, span, values)?,
            Source::ByteSwapped(base) => swap_bytes(&base.rows(rows)?),
            Source::Transposed(base) => columns_of(&base.whole()?, rows, length),
            Source::Scaled(base, factor) => {
                let mut values = base.rows(rows)?.to_f32();
                values.iter_mut().for_each(|value| *value *= factor);
                desc.dtype.encode(values)
            }
            Source::Reordered(base, places) => {
                let height = self.desc.shape[0] / places.len();
                let whole = base.whole()?;
                let mut bytes = Vec::with_capacity(values.len() * size);
                for row in rows {
                    let source = places[row / height] * height + row % height;
                    bytes.extend_from_slice(&whole.bytes()[source * length * size..][..length * size]);
                }
                bytes.into()
            }
            Source::Merged { base, up, down, scale } => {
                let mut values = base.rows(rows.clone())?.to_f32();
                add_product(&mut values, &up.rows(rows)?.to_f32(), &down.to_f32(), length, *scale);
                desc.dtype.encode(values)
            }
        };
        Tensor::new(desc, bytes)
    }

    pub(super) fn whole(&self) -> Result<Tensor> {
        match &*self.source {
            // This works for a tensor without rows too.
            Source::Plain(span) => Tensor::new(self.desc.clone(), span.read()?),
            Source::ByteSwapped(base) => Tensor::new(self.desc.clone(), swap_bytes(&base.whole()?)),
            _ => self.rows(0..self.desc.shape.first().copied().unwrap_or(0)),
        }
    }

    pub(super) fn is_quantised(&self) -> bool {
        match &*self.source {
            Source::Plain(_) | Source::ByteSwapped(_) => false,
            Source::Blocks(..) => true,
            Source::Transposed(base)
            | Source::Scaled(base, _)
            | Source::Reordered(base, _)
            | Source::Merged { base, .. } => base.is_quantised(),
        }
    }

    /// A tensor whose values lie in a span just as they are described.
    pub(super) fn stored(desc: TensorDesc, span: Span) -> Result<Self> {
        let expected = desc.byte_len()?;
        ensure!(span.len() == expected, "tensor {desc} needs {expected} bytes but has {}", span.len());
        Ok(Self::new(desc, Source::Plain(span)))
    }

    pub(super) fn blocks(name: &str, shape: &[usize], kind: GgufType, span: Span) -> Self {
        Self::new(TensorDesc::new(name, DType::F32, shape), Source::Blocks(kind, span))
    }

    /// Free for a tensor that is still as its file has it.
    pub(super) fn reshape(self, shape: &[usize]) -> Result<Self> {
        let desc = TensorDesc { shape: shape.to_vec(), ..self.desc.clone() };
        ensure!(desc.byte_len()? == self.desc.byte_len()?, "tensor {} should have shape {shape:?}", self.desc);
        match *self.source {
            Source::Plain(_) | Source::Blocks(..) => Ok(Self { desc, ..self }),
            Source::ByteSwapped(ref base) => Ok(base.clone().reshape(shape)?.byte_swapped().named(&desc.name)),
            _ if self.desc == desc => Ok(self),
            _ => Ok(self.whole()?.reshape(shape)?.into()),
        }
    }

    pub(super) fn named(mut self, name: &str) -> Self {
        name.clone_into(&mut self.desc.name);
        self
    }

    /// For a tensor that its file holds in big-endian order.
    pub(super) fn byte_swapped(self) -> Self {
        Self::new(self.desc.clone(), Source::ByteSwapped(self))
    }

    /// Swaps the last two axes. The matrices of a stack end up one below the other.
    pub(super) fn transposed(&self) -> Result<Self> {
        let (count, rows, columns) = match self.desc.shape[..] {
            [rows, columns] => (1, rows, columns),
            [count, rows, columns] => (count, rows, columns),
            _ => return Err(invalid!("tensor {} should have two axes", self.desc)),
        };
        let desc = TensorDesc { shape: vec![count.saturating_mul(columns), rows], ..self.desc.clone() };
        Ok(Self::new(desc, Source::Transposed(self.clone())))
    }

    /// The type stays, so the factor should be a power of two.
    pub(super) fn scaled(self, factor: f32) -> Self {
        Self::new(self.desc.clone(), Source::Scaled(self, factor))
    }

    /// Matrix `i` becomes the one at `places[i]`. The rows must be a whole number of matrices.
    pub(super) fn reordered(self, places: &'static [usize]) -> Self {
        Self::new(self.desc.clone(), Source::Reordered(self, places))
    }

    /// Adds `scale · up · down` to a matrix. The sum is f32, since 16 bits would lose much of a small change.
    pub(super) fn merged(self, up: Tensor, down: Tensor, scale: f32) -> Result<Self> {
        let fits = matches!(
            (&self.desc.shape[..], &up.desc().shape[..], &down.desc().shape[..]),
            ([rows, columns], [up_rows, rank], [down_rows, down_columns])
                if *rank > 0 && (rows, rank, columns) == (up_rows, down_rows, down_columns)
        );
        ensure!(fits, "tensors {} and {} do not fit the model's {}", up.desc(), down.desc(), self.desc);
        let desc = TensorDesc { dtype: DType::F32, ..self.desc.clone() };
        Ok(Self::new(desc, Source::Merged { base: self, up, down, scale }))
    }

    fn new(desc: TensorDesc, source: Source) -> Self {
        Self { desc, source: Arc::new(source) }
    }
}

impl From<Tensor> for Lazy {
    fn from(tensor: Tensor) -> Self {
        Self::new(tensor.desc().clone(), Source::Plain(Span::Memory(tensor.bytes().clone())))
    }
}

fn swap_bytes(tensor: &Tensor) -> Bytes {
    let mut bytes = tensor.bytes().to_vec();
    bytes.chunks_exact_mut(tensor.desc().dtype.size()).for_each(<[u8]>::reverse);
    bytes.into()
}

/// Some columns of a stack of matrices with `height` rows each. They are counted through all of the matrices.
fn columns_of(stack: &Tensor, columns: Range<usize>, height: usize) -> Bytes {
    let size = stack.desc().dtype.size();
    let width = stack.desc().shape.last().copied().unwrap_or(1);
    let mut gathered = Vec::with_capacity(columns.len() * height * size);
    for column in columns {
        let top = column / width * width * height + column % width;
        for place in (top..).step_by(width).take(height) {
            gathered.extend_from_slice(&stack.bytes()[place * size..][..size]);
        }
    }
    gathered.into()
}

/// Decodes the blocks that hold these values.
fn dequantise(kind: GgufType, span: &Span, values: Range<usize>) -> Result<Bytes> {
    let length = kind.block_size();
    let size = kind.type_size().unwrap_or(0);
    let blocks = values.start / length..values.end.div_ceil(length);
    let encoded = span.read_part(blocks.start * size..blocks.end * size)?;
    let decoded = anamnesis::dequantize_gguf::<F32Out>(&encoded, kind, blocks.len() * length);
    let decoded = Bytes::from(decoded.map_err(|error| invalid!("cannot read blocks of {kind:?}: {error}"))?);
    Ok(decoded.slice(4 * (values.start % length)..).slice(..4 * values.len()))
}

/// Each row's sum is taken in one fixed order, so the result is the same on every machine and for any range of rows.
fn add_product(values: &mut [f32], up: &[f32], down: &[f32], columns: usize, scale: f32) {
    let rank = down.len() / columns;
    values.par_chunks_mut(columns).zip(up.par_chunks(rank)).for_each_with(vec![0.; columns], |change, (row, up)| {
        change.fill(0.);
        for (weight, down) in up.iter().zip(down.chunks(columns)) {
            change.iter_mut().zip(down).for_each(|(change, down)| *change += weight * down);
        }
        row.iter_mut().zip(change).for_each(|(value, change)| *value += scale * *change);
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counting(shape: &[usize]) -> Tensor {
        Tensor::from_f32("t", shape, (0..shape.iter().product::<usize>()).map(|value| value as f32).collect()).unwrap()
    }

    #[test]
    fn transposes_any_rows_of_a_stack() {
        let lazy = Lazy::from(counting(&[2, 2, 3])).transposed().unwrap();
        assert_eq!(lazy.desc().shape, [6, 2]);
        assert_eq!(lazy.rows(1..5).unwrap().to_f32(), [1., 4., 2., 5., 6., 9., 7., 10.]);
        assert!(lazy.rows(5..7).is_err());
    }

    #[test]
    fn reorders_any_rows_of_a_stack() {
        let lazy = Lazy::from(counting(&[6, 1])).reordered(&[2, 0, 1]);
        assert_eq!(lazy.rows(1..5).unwrap().to_f32(), [5., 0., 1., 2.]);
    }

    #[test]
    fn merges_any_rows() {
        let lazy = Lazy::from(counting(&[3, 2])).merged(counting(&[3, 2]), counting(&[2, 2]), 0.5).unwrap();
        assert_eq!(lazy.rows(1..3).unwrap().to_f32(), [2. + 3., 3. + 5.5, 4. + 5., 5. + 9.5]);
        assert!(lazy.merged(counting(&[3, 0]), counting(&[0, 2]), 1.).is_err());
    }

    #[test]
    fn reads_values_that_start_inside_a_block() {
        // Two blocks of Q8_0, with scales of 0.5 and 2.
        let block = |scale: [u8; 2]| scale.into_iter().chain(0..32);
        let span = Span::Memory(block([0, 0x38]).chain(block([0, 0x40])).collect());
        let lazy = Lazy::blocks("t", &[64], GgufType::Q8_0, span);
        assert_eq!(lazy.rows(30..35).unwrap().to_f32(), [15., 15.5, 0., 2., 4.]);
    }
}
