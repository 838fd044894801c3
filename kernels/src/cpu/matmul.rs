//! Matmuls, shared among threads by panels: see [`Matmul`].

use rayon::prelude::*;
use skein_model::engine::{Activation, Matmul};
use skein_model::{Error, Result};

use super::math::sigmoid;
use super::matrix::{Matrix, TILE};
use super::panel::Operands;
use super::{Cpu, items_per_task};

pub(super) fn run(cpu: &mut Cpu, matmuls: &[Matmul<'_, Cpu>]) -> Result<()> {
    let mut outputs: Vec<_> = matmuls.iter().map(|matmul| cpu.take(matmul.output)).collect();
    let (simd, inputs) = (cpu.simd, cpu.read(matmuls[0].input).len());
    let operands = matmuls.par_iter().with_min_len(items_per_task(16 * inputs)).map(|matmul| match matmul.matrix {
        Matrix::Packed(matrix) => Ok((matrix, Operands::new(simd, matrix, cpu.read(matmul.input)))),
        Matrix::Table(_) => Err(Error::Invalid("a table for lookups cannot be multiplied".into())),
    });
    let operands: Vec<_> = operands.collect::<Result<_>>()?;

    let mut tasks = Vec::new();
    for ((matmul, (matrix, operands)), output) in matmuls.iter().zip(&operands).zip(&mut outputs) {
        let mut rows: Vec<_> = output.chunks_mut(matmul.output.width).map(|row| row.chunks_mut(TILE)).collect();
        for panel in matrix.panels() {
            let targets: Vec<_> = rows.iter_mut().flat_map(Iterator::next).collect();
            tasks.push((operands, panel, matmul.activation, targets));
        }
    }
    // Panels differ in size, so they are left in small lots for whichever thread is free.
    let lot = items_per_task(TILE * inputs);
    tasks.into_par_iter().with_min_len(lot).with_max_len(lot).for_each(|(operands, panel, activation, targets)| {
        let mut sums = operands.multiply(simd, panel);
        simd.vectorise(
            #[inline(always)]
            || activate(activation, sums.as_flattened_mut()),
        );
        for (target, sums) in targets.into_iter().zip(&sums) {
            target.copy_from_slice(&sums[..target.len()]);
        }
    });
    matmuls.iter().zip(outputs).for_each(|(matmul, output)| cpu.buffers[matmul.output.id] = output);
    Ok(())
}

#[inline(always)]
fn activate(activation: Activation, values: &mut [f32]) {
    match activation {
        Activation::None => {}
        Activation::Tanh => values.iter_mut().for_each(|x| *x = x.tanh()),
        Activation::Sigmoid => values.iter_mut().for_each(|x| *x = sigmoid(*x)),
        Activation::ReluSquared => values.iter_mut().for_each(|x| *x = if *x < 0. { 0. } else { *x * *x }),
        Activation::Silu => values.iter_mut().for_each(|x| *x *= sigmoid(*x)),
    }
}
