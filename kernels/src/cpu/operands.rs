//! A matmul's inputs, in the form that its matrix takes, and the choice of the kernel that multiplies them.

use rayon::prelude::*;

use super::floats::{self, Inputs, SparseLine};
use super::integers::{self, Block, Dots};
use super::items_per_task;
use super::matrix::{Aligned, Format, Line, Packed, TILE};
use super::simd::Simd;

/// Memory for inputs, which is kept from one matmul to the next. Fresh pages would cost more than filling them.
#[derive(Default)]
pub(super) struct InputMemory {
    dense: Vec<Line>,
    sparse: Vec<SparseLine>,
    integers: Vec<Block>,
}

/// A matrix, with its inputs.
pub(super) struct Operands<'a> {
    pub(super) matrix: &'a Packed,
    inputs: Prepared<'a>,
    tokens: usize,
}

enum Prepared<'a> {
    Floats(Simd, Inputs<'a>),
    Integers(Dots, &'a [Block]),
}

impl<'a> Operands<'a> {
    /// `values` is `[tokens, columns]`.
    pub(super) fn new(simd: Simd, dots: Dots, matrix: &'a Packed, values: &[f32], memory: &'a mut InputMemory) -> Self {
        let source = Source { simd, values, columns: matrix.columns };
        let inputs = if matrix.is_sparse {
            source.convert(&mut memory.sparse, SparseLine::new);
            Prepared::Floats(simd, Inputs::Sparse(&memory.sparse))
        } else if let Format::Quantised(_) = matrix.format {
            source.convert(
                &mut memory.integers,
                #[inline(always)]
                |line| dots.round(line),
            );
            Prepared::Integers(dots, &memory.integers)
        } else {
            source.convert(&mut memory.dense, |line| *line);
            Prepared::Floats(simd, Inputs::Dense(&memory.dense))
        };
        Self { matrix, inputs, tokens: values.len() / matrix.columns }
    }

    /// Each token's sums for one of [`Packed::panels`].
    pub(super) fn multiply(&self, bytes: &[u8]) -> Vec<Aligned<Line>> {
        let matrix = self.matrix;
        let mut sums = vec![Aligned([0.; TILE]); self.tokens];
        match self.inputs {
            Prepared::Floats(simd, inputs) => simd.run(floats::Panel { matrix, bytes, inputs, sums: &mut sums }),
            Prepared::Integers(dots, inputs) => {
                dots.multiply(integers::Panel { matrix, bytes, inputs, sums: &mut sums });
            }
        }
        sums
    }
}

struct Source<'a> {
    simd: Simd,
    values: &'a [f32],
    columns: usize,
}

impl Source<'_> {
    /// Fills `converted` with an item for each `[tile, token]`. The last tile's inputs are padded with zeros.
    fn convert<T: Send>(&self, converted: &mut Vec<T>, convert: impl Fn(&Line) -> T + Sync) {
        let tokens = self.values.len() / self.columns;
        let item = |index: usize| {
            let row = &self.values[index % tokens * self.columns..][..self.columns];
            let rest = &row[index / tokens * TILE..];
            let mut padded;
            let line = match rest.first_chunk() {
                Some(line) => line,
                None => {
                    padded = [0.; TILE];
                    padded[..rest.len()].copy_from_slice(rest);
                    &padded
                }
            };
            self.simd.vectorise(
                #[inline(always)]
                || convert(line),
            )
        };
        let indices = (0..self.columns.div_ceil(TILE) * tokens).into_par_iter();
        indices.with_min_len(items_per_task(4 * TILE)).map(item).collect_into_vec(converted);
    }
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};
    use skein_model::reference::relative_error;
    use skein_model::sampling::mix;
    use skein_model::{DType, Quant, Tensor, TensorDesc};

    use super::super::matrix::Arena;
    use super::super::simd::Kernel;
    use super::*;

    const ROWS: usize = 70;
    const COLUMNS: usize = 151;

    /// Multiples of 1/64, which every type holds exactly. A third are zero.
    fn numbers(count: usize, seed: u32) -> Vec<f32> {
        let number = |bits: u32| if bits.is_multiple_of(3) { 0. } else { (bits >> 24) as f32 / 64. - 2. };
        (0..count as u32).map(|index| number(mix(seed << 20 | index))).collect()
    }

    /// The matrix, packed from two pieces, and the weights that it stands for.
    fn pack(weights: &[f32], format: Format, is_sparse: bool) -> (Packed, Vec<f32>) {
        let dtype = if let Format::Plain(dtype) = format { dtype } else { DType::F32 };
        let encode = |&weight: &f32| match dtype {
            DType::F32 => weight.to_le_bytes().to_vec(),
            DType::F16 => f16::from_f32(weight).to_le_bytes().to_vec(),
            DType::Bf16 => bf16::from_f32(weight).to_le_bytes().to_vec(),
        };
        let bytes = weights.iter().flat_map(encode).collect();
        let tensor = Tensor::new(TensorDesc::new("m", dtype, &[ROWS, COLUMNS]), bytes).unwrap();
        let mut packed = Packed::new(&mut Arena::default(), format, is_sparse, ROWS, COLUMNS);
        for rows in [0..9, 9..ROWS] {
            packed.fill(rows.start, &tensor.rows(rows).unwrap()).unwrap();
        }
        match format {
            Format::Quantised(quant) => (packed, quant.encode(&tensor).unwrap().to_f32()),
            Format::Plain(_) => (packed, weights.to_vec()),
        }
    }

    /// With no `simd`, arrays stand in for AVX-512's vectors, so that every machine checks those tile sizes.
    fn multiply(simd: Option<Simd>, dots: Dots, matrix: &Packed, inputs: &[f32]) -> Vec<f32> {
        let mut memory = InputMemory::default();
        let operands = Operands::new(simd.unwrap_or_else(Simd::detect), dots, matrix, inputs, &mut memory);
        let sums = |bytes| match (simd, &operands.inputs) {
            (None, &Prepared::Floats(_, inputs)) => {
                let mut sums = vec![Aligned([0.; TILE]); operands.tokens];
                // SAFETY: arrays need no instructions.
                #[allow(unsafe_code)]
                unsafe {
                    floats::Panel { matrix, bytes, inputs, sums: &mut sums }.run::<[f32; 16], 4, 4>();
                }
                sums
            }
            _ => operands.multiply(bytes),
        };
        let panels: Vec<_> = matrix.panels().map(sums).collect();
        let row = |token: usize| panels.iter().flat_map(move |panel| panel[token].0).take(ROWS);
        (0..operands.tokens).flat_map(row).collect()
    }

    fn for_every_kernel(weights: &[f32], check: impl Fn(&dyn Fn(&[f32]) -> Vec<f32>, &[f32], String)) {
        let plain = [DType::F32, DType::F16, DType::Bf16].map(Format::Plain);
        let mut levels: Vec<_> = Simd::available().map(|simd| (Some(simd), Dots::detect())).collect();
        levels.extend(Dots::available().map(|dots| (None, dots)));
        println!("dot products: {:?}", Dots::available().map(Dots::name).collect::<Vec<_>>());
        for format in plain.into_iter().chain([Quant::Int8, Quant::Nf4].map(Format::Quantised)) {
            for is_sparse in [false, true] {
                let (matrix, weights) = pack(weights, format, is_sparse);
                for &(simd, dots) in &levels {
                    let context = format!("{format:?}, sparse {is_sparse}, {simd:?}, {}", dots.name());
                    check(&|inputs| multiply(simd, dots, &matrix, inputs), &weights, context);
                }
            }
        }
    }

    fn assert_right(sums: &[f32], weights: &[f32], inputs: &[f32], context: &str) {
        let dot = |row: &[f32], input: &[f32]| row.iter().zip(input).map(|(w, x)| f64::from(w * x)).sum::<f64>() as f32;
        let token = |input| weights.chunks(COLUMNS).map(move |row| dot(row, input));
        let expected: Vec<f32> = inputs.chunks(COLUMNS).flat_map(token).collect();
        let limit = if context.contains("Quantised") { 3e-5 } else { 1e-6 };
        assert!(relative_error(sums, &expected) < limit, "{context}");
    }

    #[test]
    fn every_level_and_format_is_right_and_ignores_the_batch() {
        let inputs: Vec<f32> = numbers(67 * COLUMNS, 2).iter().map(|x| x.sin()).collect();
        for_every_kernel(&numbers(ROWS * COLUMNS, 1), |multiply, weights, context| {
            let whole = multiply(&inputs);
            assert_right(&whole, weights, &inputs, &context);
            for tokens in [1, 3, 5, 8, 13, 16, 37] {
                assert_eq!(inputs.chunks(tokens * COLUMNS).flat_map(multiply).collect::<Vec<_>>(), whole, "{context}");
            }
        });
    }

    #[test]
    fn the_largest_codes_and_inputs_overflow_nothing() {
        // Each row is all of one sign, but for a first weight that gives its block the scale's sign.
        let is_negative = |index: usize| (index % COLUMNS).is_multiple_of(TILE) || (index / COLUMNS).is_multiple_of(2);
        let weight = |index: usize| if is_negative(index) { -2. } else { 2. };
        let weights: Vec<f32> = (0..ROWS * COLUMNS).map(weight).collect();
        let inputs: Vec<f32> = (0..17).flat_map(|token| [if token % 2 == 0 { 3. } else { -3. }; COLUMNS]).collect();
        for_every_kernel(&weights, |multiply, weights, context| {
            assert_right(&multiply(&inputs), weights, &inputs, &context);
        });
    }

    #[test]
    fn an_input_that_is_not_finite_spoils_its_own_token_alone() {
        let mut inputs = numbers(17 * COLUMNS, 3);
        inputs[7] = f32::NAN;
        inputs[COLUMNS + 150] = f32::INFINITY;
        inputs[3 * COLUMNS..4 * COLUMNS].fill(0.);
        for_every_kernel(&numbers(ROWS * COLUMNS, 1), |multiply, _, context| {
            let sums = multiply(&inputs);
            let (spoilt, sound) = sums.split_at(2 * ROWS);
            assert!(spoilt.iter().all(|sum| !sum.is_finite()) && sound.iter().all(|sum| sum.is_finite()), "{context}");
        });
    }
}
