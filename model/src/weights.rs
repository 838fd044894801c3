//! Where a stage gets its weights: a checkpoint in this process, or a coordinator.

use std::ops::Range;

use crate::error::invalid;
use crate::{Result, Shape, Tensor};

/// Matrices are read in pieces of this many values, so that loading needs little host memory.
const PIECE_VALUES: usize = 8 << 20;

/// A model's tensors in the canonical layout of [`Shape::tensors`].
pub trait Weights: Send + Sync {
    fn shape(&self) -> &Shape;

    /// A range of the named tensor's first axis, in the type in which it is stored.
    fn read(&self, name: &str, rows: Range<usize>) -> Result<Tensor>;
}

impl dyn Weights + '_ {
    pub fn vector(&self, name: &str) -> Result<Vec<f32>> {
        let [length] = self.shape().tensor(name)?[..] else { return Err(invalid!("tensor {name:?} is no vector")) };
        let tensor = self.read(name, 0..length)?;
        tensor.expect_shape(&[length])?;
        Ok(tensor.to_f32())
    }

    pub fn matrix(&self, name: &str) -> Result<MatrixSource<'_>> {
        match self.shape().tensor(name)?[..] {
            [rows, columns] => Ok(MatrixSource { weights: self, name: name.to_owned(), first_row: 0, rows, columns }),
            _ => Err(invalid!("tensor {name:?} is no matrix")),
        }
    }
}

/// A matrix that has not been read yet. It has a row for each output, and a column for each input.
pub struct MatrixSource<'a> {
    weights: &'a dyn Weights,
    name: String,
    first_row: usize,
    pub rows: usize,
    pub columns: usize,
}

impl MatrixSource<'_> {
    /// The size of the largest piece, in bytes.
    pub const PIECE_BYTES: usize = PIECE_VALUES * 4;

    /// One of `count` matrices that lie one below the other.
    pub(crate) fn part(self, index: usize, count: usize) -> Self {
        Self { first_row: self.rows / count * index, rows: self.rows / count, ..self }
    }

    /// The rows of each piece in which a matrix of that shape is read.
    pub fn piece_rows(rows: usize, columns: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let step = PIECE_VALUES / columns;
        (0..rows).step_by(step).map(move |first| first..rows.min(first + step))
    }

    /// Reads the matrix from top to bottom, and gives each piece with its rows.
    pub fn pieces(&self) -> impl Iterator<Item = Result<(Range<usize>, Tensor)>> {
        Self::piece_rows(self.rows, self.columns).map(move |rows| {
            let piece = self.weights.read(&self.name, self.first_row + rows.start..self.first_row + rows.end)?;
            piece.expect_shape(&[rows.len(), self.columns])?;
            Ok((rows, piece))
        })
    }
}
