//! Matmuls, shared among threads by panels: see [`Matmul`].

use std::mem;

use rayon::prelude::*;
use skein_model::engine::{Activation, Matmul};
use skein_model::{Error, Result};

use super::math::sigmoid;
use super::matrix::{Matrix, TILE};
use super::operands::{InputMemory, Operands};
use super::{Cpu, items_per_task};

pub(super) fn run(cpu: &mut Cpu, matmuls: &[Matmul<'_, Cpu>]) -> Result<()> {
    let mut outputs: Vec<_> = matmuls.iter().map(|matmul| cpu.take(matmul.output)).collect();
    let mut memory = mem::take(&mut cpu.input_memory);
    memory.resize_with(memory.len().max(matmuls.len()), InputMemory::default);
    let result = multiply(cpu, matmuls, &mut memory, &mut outputs);
    cpu.input_memory = memory;
    for (matmul, output) in matmuls.iter().zip(outputs) {
        cpu.buffers[matmul.output.id] = output;
    }
    result
}

fn multiply(
    cpu: &Cpu,
    matmuls: &[Matmul<'_, Cpu>],
    memory: &mut [InputMemory],
    outputs: &mut [Vec<f32>],
) -> Result<()> {
    let inputs = cpu.read(matmuls[0].input).len();
    let lots = matmuls.par_iter().zip(memory).with_min_len(items_per_task(16 * inputs));
    let operands = lots.map(|(matmul, memory)| match matmul.matrix {
        Matrix::Packed(matrix) => Ok(Operands::new(cpu.simd, cpu.dots, matrix, cpu.read(matmul.input), memory)),
        Matrix::Table(_) => Err(Error::Invalid("a table for lookups cannot be multiplied".into())),
    });
    let operands: Vec<_> = operands.collect::<Result<_>>()?;

    let mut tasks = Vec::new();
    for ((matmul, operands), output) in matmuls.iter().zip(&operands).zip(outputs) {
        let mut rows: Vec<_> = output.chunks_mut(matmul.output.width).map(|row| row.chunks_mut(TILE)).collect();
        for panel in operands.matrix.panels() {
            let targets: Vec<_> = rows.iter_mut().map(|row| row.next().unwrap_or_default()).collect();
            tasks.push((operands, panel, matmul.activation, targets));
        }
    }
    // Panels differ in size, so they are left in small lots for whichever thread is free.
    let lot = items_per_task(TILE * inputs);
    tasks.into_par_iter().with_min_len(lot).with_max_len(lot).for_each(|(operands, panel, activation, targets)| {
        let mut sums = operands.multiply(panel);
        cpu.simd.vectorise(
            #[inline(always)]
            || {
                for (target, sums) in targets.into_iter().zip(&mut sums) {
                    activate(activation, &mut sums.0);
                    target.copy_from_slice(&sums.0[..target.len()]);
                }
            },
        );
    });
    Ok(())
}

#[inline(always)]
pub(super) fn activate(activation: Activation, values: &mut [f32]) {
    match activation {
        Activation::None => {}
        Activation::Tanh => values.iter_mut().for_each(|x| *x = x.tanh()),
        Activation::Sigmoid => values.iter_mut().for_each(|x| *x = sigmoid(*x)),
        Activation::ReluSquared => values.iter_mut().for_each(|x| *x = if *x < 0. { 0. } else { *x * *x }),
        Activation::Silu => values.iter_mut().for_each(|x| *x *= sigmoid(*x)),
    }
}
