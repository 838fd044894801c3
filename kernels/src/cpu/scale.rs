//! What scales a channel mix's hidden activations: see [`Backend::scale`] and [`DeepEmbed`].
//!
//! [`Backend::scale`]: skein_model::engine::Backend::scale

use skein_model::engine::{Buffer, DeepEmbed, Factor};

use super::math::sigmoid;
use super::{Cpu, fill_rows};

pub(super) fn run(cpu: &mut Cpu, values: Buffer, factors: Buffer, factor: Factor<'_, Cpu>) {
    let mut scaled = cpu.take(values);
    fill_rows(&mut scaled, values.width, |token, row| {
        let pairs = row.iter_mut().zip(&cpu.read(factors)[token * factors.width..]);
        match factor {
            Factor::Silu => pairs.for_each(|(value, &x)| *value *= x * sigmoid(x)),
            Factor::Plus(bias) => pairs.zip(bias).for_each(|((value, x), bias)| *value *= x + bias),
        }
    });
    cpu.buffers[values.id] = scaled;
}

pub(super) fn deep_embed(cpu: &mut Cpu, &DeepEmbed { input, table, projected, output }: &DeepEmbed) {
    let rank = output.width;
    let mut values = cpu.take(output);
    fill_rows(&mut values, rank, |token, sums| {
        let [input, table, projected] =
            [input, table, projected].map(|buffer| &cpu.read(buffer)[token * buffer.width..][..buffer.width]);
        sums.fill(0.);
        for ((x, table), projected) in input.iter().zip(table.chunks(rank)).zip(projected.chunks(rank)) {
            for column in 0..rank {
                sums[column] += x * (table[column] + projected[column]);
            }
        }
    });
    cpu.buffers[output.id] = values;
}
