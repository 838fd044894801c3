//! Random weights in the published sizes, for measuring speed without a download.
//!
//! Each value is a hash of its tensor's name and its index, so any piece can be made alone. Scales keep activations
//! like a trained model's. In particular, a chosen share of the channel mix's activations is zero, and they are
//! different ones for each token.

use std::ops::Range;

use rayon::prelude::*;

use crate::error::{ensure, invalid};
use crate::sampling::mix;
use crate::tensor::bytes_of;
use crate::{DType, Ranks, Result, Shape, Switches, Tensor, TensorDesc, Version};

/// Name, layers, width, ranks, and the share of zeros. Shares are those reported for the published 1.5b and 7.2b.
const SIZES: [(&str, usize, usize, [usize; 4], f32); 6] = [
    ("0.1b", 12, 768, [64, 64, 32, 128], 0.86),
    ("0.4b", 24, 1024, [64, 64, 32, 128], 0.86),
    ("1.5b", 24, 2048, [96, 96, 64, 256], 0.86),
    ("2.9b", 32, 2560, [96, 96, 64, 320], 0.86),
    ("7.2b", 32, 4096, [128, 128, 96, 480], 0.90),
    ("13.3b", 61, 4096, [192, 192, 128, 384], 0.90),
];

/// Name, layers, width, hidden width, and heads for each key. They are those of Qwen2.5, which RWKV6Qwen2 converts.
const QWEN_SIZES: [(&str, usize, usize, usize, usize); 2] =
    [("qrwkv-32b", 64, 5120, 27_648, 5), ("qrwkv-72b", 80, 8192, 29_568, 8)];

#[derive(Clone, Copy)]
pub(super) struct Random {
    zeros: f32,
}

enum Distribution {
    Uniform {
        max: f32,
    },
    Normal {
        mean: f32,
        deviation: f32,
    },
    /// Normal, and then shifted so that each row has exactly this mean.
    Centred {
        mean: f32,
        deviation: f32,
    },
}

impl Random {
    pub(super) const TYPICAL: Self = Self { zeros: 0.88 };

    /// Parses `SIZE[,zeros=SHARE][,layers=COUNT][,version=VERSION]`. Other versions get the layers and width of RWKV-7.
    pub(super) fn parse(spec: &str) -> Result<(Shape, Self)> {
        let mut parts = spec.split(',');
        let size = parts.next().unwrap_or_default();
        let (mut zeros, mut layers, mut version) = (None, None, None);
        for part in parts {
            let unknown = || {
                let versions = Version::ALL.map(|version| version.to_string()).join("|");
                invalid!("{part:?} is none of zeros=SHARE, layers=COUNT and version={versions}")
            };
            match part.split_once('=') {
                Some(("zeros", share)) => zeros = Some(share.parse().map_err(|_| unknown())?),
                Some(("layers", count)) => layers = Some(count.parse().map_err(|_| unknown())?),
                Some(("version", name)) => {
                    version =
                        Some(Version::ALL.into_iter().find(|known| known.to_string() == name).ok_or_else(unknown)?);
                }
                _ => return Err(unknown()),
            }
        }
        let (shape, usual_zeros) = published(size, version)?;
        let zeros = zeros.unwrap_or(usual_zeros);
        ensure!((0.01..=0.99).contains(&zeros), "zeros must be from 0.01 to 0.99");
        let shape = Shape { layers: layers.unwrap_or(shape.layers), ..shape };
        shape.validate()?;
        Ok((shape, Self { zeros }))
    }

    pub(super) fn tensor(&self, name: &str, shape: &[usize], rows: Range<usize>) -> Result<Tensor> {
        ensure!(rows.start < rows.end && rows.end <= shape[0], "tensor {name:?} has no rows {rows:?}");
        let columns = shape.get(1).copied().unwrap_or(1);
        let distribution = self.distribution(name, columns);
        let seed = name.bytes().fold(0, |seed, byte| mix(seed ^ u32::from(byte)));

        let mut values = vec![0u16; rows.len() * columns];
        values.par_chunks_mut(columns).zip(rows.clone()).with_min_len(65_536 / columns).for_each(|(values, row)| {
            distribution.fill(values, mix(seed.wrapping_add(row as u32)));
        });
        let mut desc = TensorDesc::new(name, DType::Bf16, shape);
        desc.shape[0] = rows.len();
        Tensor::new(desc, bytes_of(values))
    }

    fn distribution(&self, name: &str, columns: usize) -> Distribution {
        let normal = |mean, deviation| Distribution::Normal { mean, deviation };
        let unit_gain = (columns as f32).powf(-0.5);
        match name.splitn(3, '.').nth(2).unwrap_or(name) {
            "emb.weight" | "att.a0" | "att.v0" => normal(0., 1.),
            "head.weight" => normal(0., 2. * unit_gain),
            // The channel mix's input has mean 1, so a key row's sum shifts its unit by that many deviations.
            "ln2.bias" => normal(1., 0.02),
            "ffn.key.weight" => {
                Distribution::Centred { mean: -normal_quantile(self.zeros) / columns as f32, deviation: unit_gain }
            }
            "ffn.value.weight" => Distribution::Centred { mean: 0., deviation: 0.2 * unit_gain },
            "ffn.x_k" | "ffn.time_maa_k" => Distribution::Uniform { max: 0.05 },
            "ffn.time_mix_k" => normal(0.975, 0.01),
            "ffn.s2" => normal(0., 0.05 * unit_gain),
            "att.time_maa_w2" | "att.time_decay_w2" => normal(0., 0.2 * unit_gain),
            "att.output.weight" => normal(0., 0.2 * unit_gain),
            "att.w0" | "att.time_decay" => normal(-2., 1.),
            "att.k_k" => normal(0.8, 0.1),
            "att.k_a" => normal(1., 0.1),
            "att.r_k" => normal(0., 0.1),
            part if columns == 1 && [".x_", ".time_mix_", ".time_maa_"].iter().any(|mix| part.contains(mix)) => {
                Distribution::Uniform { max: 1. }
            }
            part if part.ends_with("bias") => normal(0., 0.02),
            _ if columns == 1 => normal(1., 0.02),
            _ => normal(0., unit_gain),
        }
    }
}

/// The published shape of that name with its share of zeros, or the same layers and width in another version.
fn published(size: &str, version: Option<Version>) -> Result<(Shape, f32)> {
    let qwen = |heads_per_key, has_head_norm| Switches { norm_epsilon: 1e-6, heads_per_key, has_head_norm };
    if let Some((_, layers, width, hidden, heads_per_key)) = QWEN_SIZES.into_iter().find(|known| known.0 == size) {
        let version = version.unwrap_or(Version::Rwkv6Qwen2);
        ensure!(version == Version::Rwkv6Qwen2, "{size} has no other version");
        // These are the ranks that the authors' code gives a model of this width.
        let ranks = Ranks { w: 128, mix: 64, ..Ranks::default() };
        let switches = qwen(heads_per_key, false);
        let shape = Shape { version, layers, width, hidden, vocab: 152_064, head_size: 128, ranks, switches };
        return Ok((shape, Random::TYPICAL.zeros));
    }
    let Some((_, layers, width, [w, a, v, g], zeros)) = SIZES.into_iter().find(|known| known.0 == size) else {
        let names = [&SIZES.map(|known| known.0)[..], &QWEN_SIZES.map(|known| known.0)].concat();
        return Err(invalid!("the sizes are {}", names.join(", ")));
    };
    let version = version.unwrap_or(Version::V7);
    let v6_ranks = Ranks { w: 64, mix: 32, ..Ranks::default() };
    let v7_ranks = Ranks { w, a, v, g, mix: 0 };
    let (hidden, head_size, ranks, switches) = match version {
        Version::V4 => (4 * width, 1, Ranks::default(), Switches::RWKV),
        Version::V5_0 | Version::V5_1 | Version::V5_2 => (7 * width / 2, 64, Ranks::default(), Switches::RWKV),
        Version::V6 => (7 * width / 2, 64, v6_ranks, Switches::RWKV),
        Version::V7 | Version::V7a => (4 * width, 64, v7_ranks, Switches::RWKV),
        Version::Rwkv6Qwen2 => (4 * width, 128, v6_ranks, qwen(2, false)),
        Version::Arwkv => (4 * width, 64, v7_ranks, qwen(1, true)),
    };
    Ok((Shape { version, layers, width, hidden, vocab: 65_536, head_size, ranks, switches }, zeros))
}

impl Distribution {
    /// Fills one row with bf16 bits.
    fn fill(&self, row: &mut [u16], seed: u32) {
        // The sum of four random bytes is close to normal.
        const MEAN: f32 = 510.;
        const DEVIATION: f32 = 147.8;
        let byte_sum = |bits: u32| {
            let pairs = (bits & 0x00ff_00ff) + ((bits >> 8) & 0x00ff_00ff);
            (pairs & 0xffff) + (pairs >> 16)
        };
        let uniform = matches!(self, Self::Uniform { .. });
        for (column, value) in row.iter_mut().enumerate() {
            let bits = mix(seed ^ (column as u32).wrapping_mul(0x9e37_79b9));
            *value = if uniform { bits >> 16 } else { byte_sum(bits) } as u16;
        }
        let (centre, scale, mean) = match *self {
            Self::Uniform { max } => (0., max / 65_536., 0.),
            Self::Normal { mean, deviation } => (MEAN, deviation / DEVIATION, mean),
            Self::Centred { mean, deviation } => {
                let sum: u32 = row.iter().map(|&value| u32::from(value)).sum();
                (sum as f32 / row.len() as f32, deviation / DEVIATION, mean)
            }
        };
        for value in row {
            *value = ((((f32::from(*value) - centre) * scale + mean).to_bits() + 0x8000) >> 16) as u16;
        }
    }
}

/// The standard normal's quantile, by Tukey's lambda approximation, which is good to about 0.01.
fn normal_quantile(share: f32) -> f32 {
    4.91 * (share.powf(0.14) - (1. - share).powf(0.14))
}

#[cfg(test)]
mod tests {
    use crate::{Checkpoint, Weights, reference};

    #[test]
    fn a_piece_does_not_depend_on_its_neighbours() {
        let model = Checkpoint::open("random:0.1b").unwrap();
        let read = |layer, rows| model.read(&format!("blocks.{layer}.ffn.key.weight"), rows).unwrap();
        assert_eq!(read(3, 0..9).rows(4..6).unwrap(), read(3, 4..6));
        assert_ne!(read(3, 4..6).bytes(), read(4, 4..6).bytes());
    }

    #[test]
    fn has_the_share_of_zeros_that_was_asked_for() {
        for share in [0.2, 0.9] {
            let model = Checkpoint::open(&format!("random:0.1b,layers=2,zeros={share}")).unwrap();
            let measured = reference::forward(&model, &[vec![5, 900, 17, 60_000]], 0).unwrap().zero_share;
            assert!((measured - share).abs() < 0.03, "{measured} for {share}");
        }
    }
}
