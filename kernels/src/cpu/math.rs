//! Small functions in forms that the compiler vectorises. They give the same bits on every processor.

/// Running sums, which fill two of the narrowest vectors.
const LANES: usize = 8;

#[inline(always)]
pub(super) fn dot(left: &[f32], right: &[f32]) -> f32 {
    let ((left, left_rest), (right, right_rest)) = (left.as_chunks::<LANES>(), right.as_chunks::<LANES>());
    let mut sums = [0.; LANES];
    for (left, right) in left.iter().zip(right) {
        for lane in 0..LANES {
            sums[lane] += left[lane] * right[lane];
        }
    }
    left_rest.iter().zip(right_rest).fold(total(sums), |sum, (left, right)| sum + left * right)
}

#[inline(always)]
pub(super) fn sum(values: &[f32]) -> f32 {
    let ((values, rest), mut sums) = (values.as_chunks::<LANES>(), [0.; LANES]);
    for values in values {
        for lane in 0..LANES {
            sums[lane] += values[lane];
        }
    }
    rest.iter().fold(total(sums), |sum, value| sum + value)
}

#[inline(always)]
fn total(sums: [f32; LANES]) -> f32 {
    let [a, b, c, d]: [f32; 4] = std::array::from_fn(|lane| sums[lane] + sums[lane + 4]);
    (a + c) + (b + d)
}

#[inline(always)]
pub(super) fn sigmoid(x: f32) -> f32 {
    1. / (1. + exp(-x))
}

/// Within 2e-7 of eˣ, and 0 below e⁻⁸⁷. It stops growing at e⁸⁷, and NaN stays NaN.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    // Adding 1.5 · 2²³ leaves the nearest integer in the lowest bits.
    const ROUND: f32 = 12_582_912.;
    let bounded = x.clamp(-87., 87.);
    let rounded = bounded * std::f32::consts::LOG2_E + ROUND;
    // ln 2 in two parts, so that the first product is exact.
    let rest = bounded - (rounded - ROUND) * 0.693_359_4 + (rounded - ROUND) * 2.121_944_4e-4;
    let series =
        [720., 120., 24., 6., 2., 1., 1.].iter().fold(1. / 5040., |sum, factorial| sum * rest + 1. / factorial);
    if x < -87. { 0. } else { series * f32::from_bits(rounded.to_bits().wrapping_add(127) << 23) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_as_close_as_it_says() {
        for x in (-87_000..87_000).map(|x| x as f32 / 1000.) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.).abs() < 2e-7, "{x}");
        }
        assert!(exp(f32::NAN).is_nan() && exp(-1e30) == 0. && exp(0.) == 1. && sigmoid(-1e30) < 1e-37);
    }
}
