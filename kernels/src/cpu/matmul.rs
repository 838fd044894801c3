//! Matrix products, shared among threads by blocks of a matrix's rows: see [`Product`].

use rayon::prelude::*;
use skein_model::engine::{Activation, Product};
use skein_model::{MatrixSource, Quant, Result, Tensor};

use super::dot::Simd;
use super::{Cpu, items_per_task};

/// Few enough rows that a block stays in a core's cache while every token passes over it.
const BLOCK_ROWS: usize = 32;

/// Blocks of rows. They share the bytes that were read, so a mapped file is never copied.
pub(crate) struct Matrix {
    blocks: Vec<Block>,
}

struct Block {
    first_row: usize,
    rows: Tensor,
}

impl Matrix {
    pub(super) fn load(source: &MatrixSource<'_>, quant: Option<Quant>) -> Result<Self> {
        let mut blocks = Vec::new();
        for piece in source.pieces() {
            let (rows, mut piece) = piece?;
            if let Some(quant) = quant {
                piece = Tensor::from_f32("", &piece.desc().shape, quant.encode(&piece)?.to_f32())?;
            }
            for first in (0..rows.len()).step_by(BLOCK_ROWS) {
                let block = piece.rows(first..rows.len().min(first + BLOCK_ROWS))?;
                blocks.push(Block { first_row: rows.start + first, rows: block });
            }
        }
        Ok(Self { blocks })
    }

    pub(super) fn row(&self, row: usize) -> Option<Vec<f32>> {
        let block = &self.blocks[self.blocks.partition_point(|block| block.first_row <= row) - 1];
        let row = row - block.first_row;
        block.rows.rows(row..row.checked_add(1)?).ok().map(|row| row.to_f32())
    }
}

pub(super) fn run(cpu: &mut Cpu, products: &[Product<'_, Cpu>]) {
    let simd = Simd::detect();
    let tasks: Vec<_> =
        products.iter().flat_map(|product| product.matrix.blocks.iter().map(move |block| (product, block))).collect();
    let work = BLOCK_ROWS * cpu.read(products[0].input).len();
    let multiply = |(product, block): &(&Product<'_, Cpu>, &Block)| {
        let mut values = simd.multiply(&block.rows, cpu.read(product.input));
        values.iter_mut().for_each(|value| *value = activate(product.activation, *value));
        values
    };
    let results: Vec<_> = tasks.par_iter().with_min_len(items_per_task(work)).map(multiply).collect();

    let mut results = results.iter();
    for product in products {
        let mut output = cpu.take(product.output);
        for (block, result) in product.matrix.blocks.iter().zip(&mut results) {
            for (output, values) in
                output.chunks_mut(product.output.width).zip(result.chunks(block.rows.desc().shape[0]))
            {
                output[block.first_row..][..values.len()].copy_from_slice(values);
            }
        }
        cpu.buffers[product.output.id] = output;
    }
}

fn activate(activation: Activation, x: f32) -> f32 {
    match activation {
        Activation::None => x,
        Activation::Tanh => x.tanh(),
        Activation::Sigmoid => sigmoid(x),
        Activation::ReluSquared if x < 0. => 0.,
        Activation::ReluSquared => x * x,
        Activation::Silu => x * sigmoid(x),
    }
}

pub(super) fn sigmoid(x: f32) -> f32 {
    1. / (1. + (-x).exp())
}
