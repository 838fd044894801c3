//! Every RWKV in plain f32, sharing no arithmetic with any back end. It reads each weight once and keeps none, so it
//! can check a model of any width.

use std::ops::Range;

use rayon::prelude::*;

use crate::engine::NormKind;
use crate::{FeedForward, Mixer, Result, Tensor, Version, Weights};

/// One row of channels for each token of each sequence.
type Rows = Vec<Vec<f32>>;

pub struct Outcome {
    /// For each sequence, the logits at its last few positions.
    pub logits: Vec<Rows>,
    /// For each sequence, its final state, in the order and layout of [`crate::engine::Engine::read_state`].
    pub states: Vec<Vec<Tensor>>,
    /// For each sequence, its last token's residual stream before the first layer, and after each.
    pub residuals: Vec<Rows>,
    /// The share of the channel mix's activations that were zero.
    pub zero_share: f64,
}

/// Runs each sequence from an empty state, and gives logits for up to `positions` of its last tokens.
pub fn forward(weights: &dyn Weights, sequences: &[Vec<u32>], positions: usize) -> Result<Outcome> {
    let mut pass = Pass { weights, sequences, states: vec![Vec::new(); sequences.len()], v_first: None, zeros: 0 };
    let shape = weights.shape();
    let mut embedded = pass.look_up("emb.weight")?;
    if !shape.version.is_qwen() {
        embedded = pass.norm("blocks.0.ln0", &embedded)?;
    }

    let mut x = embedded.clone();
    let mut residuals = vec![Rows::new(); sequences.len()];
    let mut keep_residuals = |pass: &Pass<'_>, x: &Rows| {
        for (residuals, span) in residuals.iter_mut().zip(pass.spans()) {
            residuals.extend(x[span].last().cloned());
        }
    };
    keep_residuals(&pass, &x);
    for layer in 0..shape.layers {
        x = combine(&x, &pass.time_mix(layer, &x)?, |_, x, delta| x + delta);
        x = combine(&x, &pass.channel_mix(layer, &x, &embedded)?, |_, x, delta| x + delta);
        keep_residuals(&pass, &x);
    }

    let ends: Rows = pass.spans().flat_map(|span| x[span].iter().rev().take(positions).rev()).cloned().collect();
    let mut logits = pass.linear("head.weight", &pass.norm("ln_out", &ends)?)?.into_iter();
    Ok(Outcome {
        logits: sequences.iter().map(|tokens| logits.by_ref().take(positions.min(tokens.len())).collect()).collect(),
        zero_share: pass.zeros as f64 / (x.len() * shape.hidden * shape.layers) as f64,
        states: pass.states,
        residuals,
    })
}

/// The relative L2 error, `|actual - expected| / |expected|`. It is NaN or infinite if `actual` is.
pub fn relative_error(actual: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(actual.len(), expected.len());
    let squares = |values: &mut dyn Iterator<Item = f32>| values.map(|value| f64::from(value).powi(2)).sum::<f64>();
    let error = squares(&mut actual.iter().zip(expected).map(|(actual, expected)| actual - expected));
    (error / squares(&mut expected.iter().copied()).max(f64::MIN_POSITIVE)).sqrt()
}

/// The larger of two errors. Unlike `f64::max`, this keeps a NaN.
pub fn worse(a: f64, b: f64) -> f64 {
    if a.is_nan() || a > b { a } else { b }
}

struct Pass<'a> {
    weights: &'a dyn Weights,
    sequences: &'a [Vec<u32>],
    states: Vec<Vec<Tensor>>,
    v_first: Option<Rows>,
    zeros: usize,
}

impl<'a> Pass<'a> {
    fn time_mix(&mut self, layer: usize, x: &Rows) -> Result<Rows> {
        let x = self.norm(&format!("blocks.{layer}.ln1"), x)?;
        let before = self.shift(&format!("state.{layer}.att_shift"), &x)?;
        let y = match self.weights.shape().version.layer().mixer {
            Mixer::Rwkv4 => self.rwkv4(layer, &x, &before),
            Mixer::Rwkv5 | Mixer::Rwkv6 | Mixer::Gla => self.rwkv5_and_6(layer, &x, &before),
            Mixer::Rwkv7 => self.rwkv7(layer, &x, &before),
        };
        self.linear(&format!("blocks.{layer}.att.output.weight"), &y?)
    }

    fn rwkv4(&mut self, layer: usize, x: &Rows, before: &Rows) -> Result<Rows> {
        let (block, width) = (format!("blocks.{layer}.att"), self.weights.shape().width);
        let project =
            |part: &str| self.linear(&format!("{block}.{part}.weight"), &self.mix(&block, &part[..1], x, before)?);
        let (r, k, v) = (project("receptance")?, project("key")?, project("value")?);
        let decay = self.weights.vector(&format!("{block}.time_decay"))?;
        let bonus = self.weights.vector(&format!("{block}.time_first"))?;

        let mut y = vec![vec![0.; width]; x.len()];
        for (sequence, span) in self.spans().enumerate() {
            let mut state = vec![[0., 0., -1e30f32]; width];
            for t in span {
                for (c, state) in state.iter_mut().enumerate() {
                    let add = |[aa, bb, pp]: [f32; 3], k: f32| {
                        let p = pp.max(k);
                        [(pp - p).exp() * aa + (k - p).exp() * v[t][c], (pp - p).exp() * bb + (k - p).exp(), p]
                    };
                    let [numerator, denominator, _] = add(*state, bonus[c] + k[t][c]);
                    y[t][c] = sigmoid(r[t][c]) * numerator / denominator;
                    *state = add([state[0], state[1], state[2] - decay[c].exp()], k[t][c]);
                }
            }
            for (index, name) in ["aa", "bb", "pp"].into_iter().enumerate() {
                let values = state.iter().map(|state| state[index]).collect();
                self.states[sequence].push(Tensor::from_f32(format!("state.{layer}.{name}"), &[width], values)?);
            }
        }
        Ok(y)
    }

    fn rwkv5_and_6(&mut self, layer: usize, x: &Rows, before: &Rows) -> Result<Rows> {
        let (block, shape) = (format!("blocks.{layer}.att"), *self.weights.shape());
        let name = |part: &str| format!("{block}.{part}");
        let mixer = shape.version.layer().mixer;
        let is_dynamic = mixer != Mixer::Rwkv5;
        let shares =
            is_dynamic.then(|| self.linear(&name("time_maa_w1"), &self.mix(&block, "x", x, before)?)).transpose()?;
        let input = |part: &str| -> Result<Rows> {
            let mixed = self.mix(&block, part, x, before)?;
            let (Some(shares), Some(index)) = (&shares, "wkvrg".find(part)) else { return Ok(mixed) };
            let own = shares.iter().map(|row| row[index * shape.ranks.mix..][..shape.ranks.mix].to_vec()).collect();
            let offsets = self.linear(&name("time_maa_w2"), &map(&own, |_, x| x.tanh()))?;
            let gap = combine(before, x, |_, before, x| before - x);
            let shift = combine(
                &gap,
                &offsets.iter().map(|row| row[index * shape.width..].to_vec()).collect(),
                |_, gap, offset| gap * offset,
            );
            Ok(combine(&mixed, &shift, |_, mixed, shift| mixed + shift))
        };
        let project = |part: &str| self.linear(&name(&format!("{part}.weight")), &input(&part[..1])?);
        let (r, k, v) = (project("receptance")?, project("key")?, project("value")?);
        let g = match shape.version {
            Version::V5_0 => map(x, |_, _| 1.),
            Version::Rwkv6Qwen2 => map(&project("gate")?, |_, g| sigmoid(g)),
            _ => map(&project("gate")?, |_, g| g * sigmoid(g)),
        };
        let w = if is_dynamic {
            let inner = self.linear(&name("time_decay_w1"), &input("w")?)?;
            self.linear(&name("time_decay_w2"), &map(&inner, |_, x| x.tanh()))?
        } else {
            map(x, |_, _| 0.)
        };
        let decay = self.weights.vector(&name("time_decay"))?;
        let log_w = map(&w, |c, w| -(decay[c] + w).exp());
        if mixer == Mixer::Gla {
            return Ok(combine(&self.gla(layer, [&r, &k, &v], &log_w)?, &g, |_, y, g| y * g));
        }

        let w = map(&log_w, |_, log_w| log_w.exp());
        let bonus = self.weights.vector(&name("time_faaaa"))?;
        let y = self.scan(layer, |row, t, channel, head| {
            let mut y = 0.;
            for (s, c) in row.iter_mut().zip(head) {
                y += r[t][c] * (*s + bonus[c] * k[t][c] * v[t][channel]);
                *s = *s * w[t][c] + k[t][c] * v[t][channel];
            }
            y
        })?;
        Ok(combine(&self.head_norm(&name("ln_x"), &y)?, &g, |_, y, g| y * g))
    }

    fn gla(&mut self, layer: usize, [r, k, v]: [&Rows; 3], log_w: &Rows) -> Result<Rows> {
        let (size, heads_per_key) = (self.weights.shape().head_size, self.weights.shape().switches.heads_per_key);
        let add_bias = |part: &str, x: &Rows| -> Result<Rows> {
            let bias = self.weights.vector(&format!("blocks.{layer}.att.{part}.bias"))?;
            Ok(map(x, |c, x| x + bias[c]))
        };
        let repeat_heads = |x: Rows| -> Rows {
            x.iter().map(|row| row.chunks(size).flat_map(|head| head.repeat(heads_per_key)).collect()).collect()
        };
        let r = add_bias("receptance", r)?;
        let k = repeat_heads(add_bias("key", k)?);
        let v = repeat_heads(add_bias("value", v)?);
        let w = map(log_w, |_, log_w| log_w.max(-5.).exp());

        self.scan(layer, |row, t, channel, head| {
            for (s, c) in row.iter_mut().zip(head.clone()) {
                *s = *s * w[t][c] + v[t][channel] * k[t][c] * (1. - w[t][c]);
            }
            dot(row, &r[t][head]) / (size as f32).sqrt()
        })
    }

    fn rwkv7(&mut self, layer: usize, x: &Rows, before: &Rows) -> Result<Rows> {
        let (block, size) = (format!("blocks.{layer}.att"), self.weights.shape().head_size);
        let name = |part: &str| format!("{block}.{part}");
        let vector = |part: &str| self.weights.vector(&name(part));
        let project = |mix: &str, matrix: &str| self.linear(&name(matrix), &self.mix(&block, mix, x, before)?);
        let low_rank = |pair: &str, between: fn(f32) -> f32| {
            self.linear(&name(&format!("{pair}2")), &map(&project(pair, &format!("{pair}1"))?, |_, x| between(x)))
        };
        let gate = |pair: &str, between| -> Result<Rows> {
            let bias = vector(&format!("{pair}0"))?;
            Ok(map(&low_rank(pair, between)?, |c, x| sigmoid(bias[c] + x)))
        };

        let r = project("r", "receptance.weight")?;
        let k = project("k", "key.weight")?;
        let mut v = project("v", "value.weight")?;
        let w = map(&gate("w", f32::tanh)?, |_, x| (-(-0.5f32).exp() * x).exp());
        let a = gate("a", |x| x)?;
        let g = if self.weights.shape().ranks.g > 0 { low_rank("g", sigmoid)? } else { map(x, |_, _| 1.) };
        if let Some(v_first) = &self.v_first {
            let pull = combine(&combine(v_first, &v, |_, first, v| first - v), &gate("v", |x| x)?, |_, gap, m| gap * m);
            v = combine(&v, &pull, |_, v, pull| v + pull);
        }
        let (k_k, k_a, r_k) = (vector("k_k")?, vector("k_a")?, vector("r_k")?);
        let mut kk = map(&k, |c, k| k * k_k[c]);
        for head in kk.iter_mut().flat_map(|row| row.chunks_mut(size)) {
            let length = dot(head, head).sqrt().max(1e-12);
            head.iter_mut().for_each(|value| *value /= length);
        }
        let k = combine(&k, &a, |c, k, a| k * (1. + (a - 1.) * k_a[c]));

        let y = self.scan(layer, |row, t, channel, head| {
            let removed = dot(row, &kk[t][head.clone()]);
            for (s, c) in row.iter_mut().zip(head.clone()) {
                *s = *s * w[t][c] - removed * kk[t][c] * a[t][c] + v[t][channel] * k[t][c];
            }
            dot(row, &r[t][head])
        })?;

        let mut bonus = combine(&r, &k, |c, r, k| r * k * r_k[c]);
        for head in bonus.iter_mut().flat_map(|row| row.chunks_mut(size)) {
            let sum = head.iter().sum();
            head.fill(sum);
        }
        let y = if self.weights.shape().switches.has_head_norm { self.head_norm(&name("ln_x"), &y)? } else { y };
        let y = combine(&y, &combine(&bonus, &v, |_, bonus, v| bonus * v), |_, y, bonus| y + bonus);
        self.v_first.get_or_insert(v);
        Ok(combine(&y, &g, |_, y, g| y * g))
    }

    /// Runs a matrix-valued state over each sequence. `step(row, token, channel, head)` advances the row of one value
    /// channel, whose head has that range of channels, and gives its output.
    fn scan(&mut self, layer: usize, step: impl Fn(&mut [f32], usize, usize, Range<usize>) -> f32) -> Result<Rows> {
        let (width, size) = (self.weights.shape().width, self.weights.shape().head_size);
        let mut y = Rows::new();
        for (sequence, span) in self.spans().enumerate() {
            let mut state = vec![0f32; width * size];
            for t in span {
                let rows = state.chunks_mut(size).enumerate();
                y.push(rows.map(|(c, row)| step(row, t, c, c / size * size..(c / size + 1) * size)).collect());
            }
            let shape = [width / size, size, size];
            self.states[sequence].push(Tensor::from_f32(format!("state.{layer}.wkv"), &shape, state)?);
        }
        Ok(y)
    }

    fn channel_mix(&mut self, layer: usize, x: &Rows, embedded: &Rows) -> Result<Rows> {
        let (block, kind) = (format!("blocks.{layer}.ffn"), self.weights.shape().version.layer().feed_forward);
        let matrix = |part: &str| format!("{block}.{part}.weight");
        let x = self.norm(&format!("blocks.{layer}.ln2"), x)?;
        if kind == FeedForward::SwiGlu {
            let (gate, up) = (self.linear(&matrix("gate"), &x)?, self.linear(&matrix("key"), &x)?);
            return self.linear(&matrix("value"), &combine(&gate, &up, |_, gate, up| gate * sigmoid(gate) * up));
        }

        let before = self.shift(&format!("state.{layer}.ffn_shift"), &x)?;
        let key = self.linear(&matrix("key"), &self.mix(&block, "k", &x, &before)?)?;
        self.zeros += key.iter().flatten().filter(|&&key| key <= 0.).count();
        let mut hidden = map(&key, |_, key| key.max(0.).powi(2));
        if kind == FeedForward::DeepEmbed {
            hidden = combine(&hidden, &self.deep_embed(&block, &x, embedded)?, |_, hidden, scale| hidden * scale);
        }
        let value = self.linear(&matrix("value"), &hidden)?;
        if kind != FeedForward::GatedReluSquared {
            return Ok(value);
        }
        let gate = self.linear(&matrix("receptance"), &self.mix(&block, "r", &x, &before)?)?;
        Ok(combine(&value, &gate, |_, value, gate| value * sigmoid(gate)))
    }

    /// The scale of each hidden activation: `x s1 E s2 + s0`, where the token decides the square matrix `E`.
    fn deep_embed(&self, block: &str, x: &Rows, embedded: &Rows) -> Result<Rows> {
        const RANK: usize = FeedForward::DEEP_EMBED_RANK;
        let name = |part: &str| format!("{block}.{part}");
        let projected = self.linear(&name("s_emb_x.weight"), embedded)?;
        let squares = combine(&self.look_up(&name("s_emb.weight"))?, &projected, |_, own, projected| own + projected);
        let multiply = |(row, square): (&Vec<f32>, &Vec<f32>)| {
            (0..RANK).map(|column| (0..RANK).map(|i| row[i] * square[i * RANK + column]).sum()).collect()
        };
        let middle = self.linear(&name("s1"), x)?.iter().zip(&squares).map(multiply).collect();
        let s0 = self.weights.vector(&name("s0"))?;
        Ok(map(&self.linear(&name("s2"), &middle)?, |c, scale| scale + s0[c]))
    }

    /// The token shift of one of a block's inputs.
    fn mix(&self, block: &str, input: &str, x: &Rows, before: &Rows) -> Result<Rows> {
        let mixer = self.weights.shape().version.layer().mixer;
        let (from, to) = if matches!(mixer, Mixer::Rwkv4 | Mixer::Rwkv5) { (before, x) } else { (x, before) };
        let mix = self.weights.vector(&format!("{block}.{}_{input}", mixer.mix_prefix()))?;
        Ok(combine(from, to, |c, from, to| from + (to - from) * mix[c]))
    }

    /// Each token's predecessor. The last token's row becomes the named state.
    fn shift(&mut self, name: &str, x: &Rows) -> Result<Rows> {
        let width = self.weights.shape().width;
        let mut before = Rows::new();
        for (sequence, span) in self.spans().enumerate() {
            before.push(vec![0.; width]);
            before.extend_from_slice(&x[span]);
            self.states[sequence].push(Tensor::from_f32(name, &[width], before.pop().unwrap_or_default())?);
        }
        Ok(before)
    }

    /// The model's kind of norm, over all channels.
    fn norm(&self, name: &str, x: &Rows) -> Result<Rows> {
        let shape = self.weights.shape();
        let epsilon = shape.switches.norm_epsilon;
        if shape.version.layer().norm == NormKind::Layer {
            return self.layer_norm(name, x, shape.width, epsilon);
        }
        let weight = self.weights.vector(&format!("{name}.weight"))?;
        let normalize = |row: &Vec<f32>| {
            let root_mean_square = (dot(row, row) / shape.width as f32 + epsilon).sqrt();
            row.iter().zip(&weight).map(|(x, weight)| x / root_mean_square * weight).collect()
        };
        Ok(x.iter().map(normalize).collect())
    }

    fn head_norm(&self, name: &str, x: &Rows) -> Result<Rows> {
        self.layer_norm(name, x, self.weights.shape().head_size, 64e-5)
    }

    /// Layer norm over each group of channels.
    fn layer_norm(&self, name: &str, x: &Rows, group: usize, epsilon: f32) -> Result<Rows> {
        let weight = self.weights.vector(&format!("{name}.weight"))?;
        let bias = self.weights.vector(&format!("{name}.bias"))?;
        let mut x = x.clone();
        for values in x.iter_mut().flat_map(|row| row.chunks_mut(group)) {
            let mean = values.iter().sum::<f32>() / group as f32;
            values.iter_mut().for_each(|value| *value -= mean);
            let deviation = (dot(values, values) / group as f32 + epsilon).sqrt();
            values.iter_mut().for_each(|value| *value /= deviation);
        }
        Ok(map(&x, |c, x| x * weight[c] + bias[c]))
    }

    /// Each token's row of a table.
    fn look_up(&self, name: &str) -> Result<Rows> {
        let row = |&id: &u32| Ok(self.weights.read(name, id as usize..id as usize + 1)?.to_f32());
        self.sequences.iter().flatten().map(row).collect()
    }

    fn linear(&self, name: &str, x: &Rows) -> Result<Rows> {
        let matrix = self.weights.matrix(name)?;
        let mut y = vec![Vec::with_capacity(matrix.rows); x.len()];
        for piece in matrix.pieces().take_while(|_| !x.is_empty()) {
            let (rows, piece) = piece?;
            let multiply = |row| {
                let row = piece.rows(row..row + 1)?.to_f32();
                Ok(x.iter().map(|x| dot(&row, x)).collect())
            };
            for outputs in (0..rows.len()).into_par_iter().map(multiply).collect::<Result<Rows>>()? {
                y.iter_mut().zip(outputs).for_each(|(y, output)| y.push(output));
            }
        }
        Ok(y)
    }

    /// The rows of each sequence.
    fn spans(&self) -> impl Iterator<Item = Range<usize>> + use<'a> {
        self.sequences.iter().scan(0, |end, tokens| {
            *end += tokens.len();
            Some(*end - tokens.len()..*end)
        })
    }
}

/// Applies `f(channel, value)` everywhere.
fn map(x: &Rows, f: impl Fn(usize, f32) -> f32) -> Rows {
    combine(x, x, |channel, value, _| f(channel, value))
}

/// Applies `f(channel, left, right)` everywhere.
fn combine(left: &Rows, right: &Rows, f: impl Fn(usize, f32, f32) -> f32) -> Rows {
    left.iter().zip(right).map(|(left, right)| (0..left.len()).map(|c| f(c, left[c], right[c])).collect()).collect()
}

/// Sixteen running sums round less than one, and let the compiler use vectors.
fn dot(left: &[f32], right: &[f32]) -> f32 {
    let ((left, left_rest), (right, right_rest)) = (left.as_chunks::<16>(), right.as_chunks::<16>());
    let mut sums = [0.; 16];
    for (left, right) in left.iter().zip(right) {
        sums = std::array::from_fn(|lane| sums[lane] + left[lane] * right[lane]);
    }
    sums.iter().sum::<f32>() + left_rest.iter().zip(right_rest).map(|(left, right)| left * right).sum::<f32>()
}

fn sigmoid(x: f32) -> f32 {
    1. / (1. + (-x).exp())
}
