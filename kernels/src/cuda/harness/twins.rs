//! One token of one head of each recurrence, as skein-model states it. Each advances the head's state, and returns its
//! output.

/// Where an input or a vector is absent from a recurrence, its place is not read.
pub(super) struct Head<'a> {
    pub(super) state: &'a mut [f32],
    /// `r`, `k`, `v`, `w`, `a` and `g`.
    pub(super) inputs: [&'a [f32]; 6],
    /// In the order in which the operation's struct has them.
    pub(super) vectors: [&'a [f32]; 7],
}

pub(super) fn wkv7(head: Head<'_>, has_gate: bool, has_norm: bool) -> Vec<f32> {
    let Head { state, inputs: [r, k, v, w, a, g], vectors: [w0, a0, k_k, k_a, r_k, norm_weight, norm_bias] } = head;
    let size = r.len();
    let sigmoid = |x: f32| 1. / (1. + (-x).exp());
    let decay = each(size, |c| (-(-0.5f32).exp() * sigmoid(w0[c] + w[c])).exp());
    let rate = each(size, |c| sigmoid(a0[c] + a[c]));
    let length = sum(size, |c| (k[c] * k_k[c]).powi(2)).sqrt();
    let kappa = each(size, |c| k[c] * k_k[c] / length);
    let key = each(size, |c| k[c] * (1. + (rate[c] - 1.) * k_a[c]));
    let mut y = Vec::new();
    for (state, value) in state.chunks_mut(size).zip(v) {
        let removed = sum(size, |c| state[c] * kappa[c]);
        let next = each(size, |c| state[c] * decay[c] - removed * kappa[c] * rate[c] + value * key[c]);
        state.copy_from_slice(&next);
        y.push(sum(size, |c| state[c] * r[c]));
    }
    if has_norm {
        y = norm(&y, norm_weight, norm_bias);
    }
    let bonus = sum(size, |c| r[c] * key[c] * r_k[c]);
    each(size, |c| (y[c] + bonus * v[c]) * if has_gate { g[c] } else { 1. })
}

pub(super) fn wkv6(head: Head<'_>) -> Vec<f32> {
    let Head { state, inputs: [r, k, v, w, _, g], vectors: [w0, bonus, norm_weight, norm_bias, ..] } = head;
    let size = r.len();
    let decay = each(size, |c| (-(w0[c] + w[c]).exp()).exp());
    let mut y = Vec::new();
    for (state, value) in state.chunks_mut(size).zip(v) {
        y.push(sum(size, |c| (state[c] + bonus[c] * k[c] * value) * r[c]));
        let next = each(size, |c| state[c] * decay[c] + value * k[c]);
        state.copy_from_slice(&next);
    }
    let y = norm(&y, norm_weight, norm_bias);
    each(size, |c| y[c] * g[c])
}

pub(super) fn gla(head: Head<'_>) -> Vec<f32> {
    let Head { state, inputs: [r, k, v, w, _, g], vectors: [w0, r_bias, k_bias, v_bias, ..] } = head;
    let size = r.len();
    let decay = each(size, |c| (-(w0[c] + w[c]).exp()).max(-5.).exp());
    let key = each(size, |c| (k[c] + k_bias[c]) * (1. - decay[c]));
    let mut y = Vec::new();
    for (row, state) in state.chunks_mut(size).enumerate() {
        let next = each(size, |c| state[c] * decay[c] + (v[row] + v_bias[row]) * key[c]);
        state.copy_from_slice(&next);
        y.push(sum(size, |c| state[c] * (r[c] + r_bias[c])));
    }
    each(size, |c| y[c] / (size as f32).sqrt() * g[c])
}

fn norm(y: &[f32], weight: &[f32], bias: &[f32]) -> Vec<f32> {
    let size = y.len();
    let mean = sum(size, |c| y[c]) / size as f32;
    let deviation = (sum(size, |c| (y[c] - mean).powi(2)) / size as f32 + 64e-5).sqrt();
    each(size, |c| (y[c] - mean) / deviation * weight[c] + bias[c])
}

fn each(size: usize, value: impl Fn(usize) -> f32) -> Vec<f32> {
    (0..size).map(value).collect()
}

fn sum(size: usize, term: impl Fn(usize) -> f32) -> f32 {
    (0..size).map(term).sum()
}
