//! The version and dimensions of an RWKV model, and the tensors that follow from them.

use std::ops::Range;

use crate::engine::NormKind;
use crate::error::{ensure, invalid};
use crate::{FeedForward, Mixer, Result, Version};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    pub version: Version,
    pub layers: usize,
    /// Channels of the residual stream.
    pub width: usize,
    /// Channels inside the channel mix.
    pub hidden: usize,
    pub vocab: usize,
    /// 1 in RWKV-4, whose channels each have a state of their own.
    pub head_size: usize,
    pub ranks: Ranks,
    pub switches: Switches,
}

/// Inner sizes of the time mix's low-rank pairs. Those that a version lacks are 0.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Ranks {
    /// The decay, in RWKV-6 and 7.
    pub w: usize,
    /// RWKV-7's learning rate, value residual and gate. An ARWKV may have no gate.
    pub a: usize,
    pub v: usize,
    pub g: usize,
    /// Each of RWKV-6's five token shifts.
    pub mix: usize,
}

/// What differs among the conversions of Qwen. Every other model has [`Self::RWKV`].
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Switches {
    /// Of the norms over all channels.
    pub norm_epsilon: f32,
    /// How many neighbouring heads share one key and value. Only RWKV6Qwen2 has more than one.
    pub heads_per_key: usize,
    /// Whether each head's output is normed. RWKV6Qwen2's never is.
    pub has_head_norm: bool,
}

impl Switches {
    pub const RWKV: Self = Self { norm_epsilon: 1e-5, heads_per_key: 1, has_head_norm: true };
}

/// [`Shape::validate`] refuses an epsilon that is NaN.
impl Eq for Switches {}

/// A canonical tensor's name and shape. Matrices are `[outputs, inputs]`, and vectors have one axis.
type Entry = (String, Vec<usize>);

impl Shape {
    pub fn heads(&self) -> usize {
        self.width / self.head_size
    }

    /// The channels of the time mix's keys, and of its values.
    pub fn key_width(&self) -> usize {
        self.width / self.switches.heads_per_key
    }

    /// The f32 tensors of one layer's state, in order. `wkv` is `[head, value, key]` in every version.
    ///
    /// All zeros is the empty state. That holds for RWKV-4 too, whose `pp` counts as -∞ wherever `bb` is zero.
    pub fn state_tensors(&self, layer: usize) -> Vec<Entry> {
        let vector = |name| (name, vec![self.width]);
        let recurrence = match self.version {
            Version::V4 => ["aa", "bb", "pp"].map(vector).into(),
            _ => vec![("wkv", vec![self.heads(), self.head_size, self.head_size])],
        };
        let ffn_shift = (self.version.layer().feed_forward != FeedForward::SwiGlu).then(|| vector("ffn_shift"));
        let parts = [vector("att_shift")].into_iter().chain(recurrence).chain(ffn_shift);
        parts.map(|(name, shape)| (format!("state.{layer}.{name}"), shape)).collect()
    }

    /// One sequence's state in all layers, in f32.
    pub fn state_bytes(&self) -> usize {
        4 * self.layers * self.state_tensors(0).iter().map(|(_, shape)| shape.iter().product::<usize>()).sum::<usize>()
    }

    /// The tensors that cross a cut between stages, in order. Each is f32 `[tokens, width]`, so a cut loses nothing.
    pub fn crossing(&self) -> &'static [&'static str] {
        let layer = self.version.layer();
        match (layer.mixer, layer.feed_forward) {
            (Mixer::Rwkv7, FeedForward::DeepEmbed) => &["residual", "v_first", "embedding"],
            (Mixer::Rwkv7, _) => &["residual", "v_first"],
            _ => &["residual"],
        }
    }

    /// The ranks that this version has, by name.
    pub fn named_ranks(&self) -> Vec<(&'static str, usize)> {
        let Ranks { w, a, v, g, mix } = self.ranks;
        match self.version.layer().mixer {
            Mixer::Rwkv7 if self.version == Version::Arwkv && g == 0 => vec![("w", w), ("a", a), ("v", v)],
            Mixer::Rwkv7 => vec![("w", w), ("a", a), ("v", v), ("g", g)],
            Mixer::Rwkv6 | Mixer::Gla => vec![("w", w), ("mix", mix)],
            Mixer::Rwkv4 | Mixer::Rwkv5 => Vec::new(),
        }
    }

    /// Checks dimensions that came from a file or a peer. The upper bounds keep every size from overflowing.
    pub fn validate(&self) -> Result<()> {
        ensure!((1..=1024).contains(&self.layers), "the model's layers are out of range: it has {}", self.layers);
        let sizes = [
            ("width", self.width),
            ("hidden width", self.hidden),
            ("vocabulary", self.vocab),
            ("head size", self.head_size),
        ];
        for (name, size) in sizes {
            ensure!((1..=1 << 20).contains(&size), "the model's {name} is out of range: it is {size}");
        }
        for (name, rank) in self.named_ranks() {
            ensure!((1..=1 << 20).contains(&rank), "the model's rank {name} is out of range: it is {rank}");
        }
        ensure!(
            self.width.is_multiple_of(self.head_size),
            "the width {} is no multiple of the head size {}",
            self.width,
            self.head_size
        );
        self.validate_switches()
    }

    fn validate_switches(&self) -> Result<()> {
        let Switches { norm_epsilon, heads_per_key, has_head_norm } = self.switches;
        let are_its_own = match self.version {
            Version::Rwkv6Qwen2 => !has_head_norm,
            Version::Arwkv => heads_per_key == 1,
            _ => self.switches == Switches::RWKV,
        };
        ensure!(are_its_own, "the model has switches that {} lacks", self.version.family());
        ensure!((1e-20..1.).contains(&norm_epsilon), "the model's norm epsilon is out of range: it is {norm_epsilon}");
        let heads = self.heads();
        ensure!(heads.is_multiple_of(heads_per_key), "{heads} heads cannot share keys in groups of {heads_per_key}");
        Ok(())
    }

    /// The tensors of a stage. The first stage also holds the embedding, and the last one the head.
    pub fn tensors(&self, layers: Range<usize>) -> Vec<Entry> {
        let mut tensors = match self.version.layer().feed_forward {
            _ if layers.start == 0 => self.embedding_tensors(),
            // Each stage norms the embedding that it is sent.
            FeedForward::DeepEmbed => self.norm_tensors("blocks.0.ln0"),
            _ => Vec::new(),
        };
        tensors.extend(layers.clone().flat_map(|layer| self.layer_tensors(layer)));
        if layers.end == self.layers {
            tensors.extend(self.head_tensors());
        }
        tensors
    }

    /// The canonical shape of the named tensor.
    pub fn tensor(&self, name: &str) -> Result<Vec<usize>> {
        let layer = layer_of(name).filter(|&layer| layer < self.layers).unwrap_or(0);
        let mut candidates =
            self.layer_tensors(layer).into_iter().chain(self.embedding_tensors()).chain(self.head_tensors());
        let found = candidates.find(|(candidate, _)| candidate == name);
        found.map(|(_, shape)| shape).ok_or_else(|| invalid!("{} has no tensor {name:?}", self.version.family()))
    }

    pub fn parameters(&self) -> u64 {
        self.tensors(0..self.layers).iter().map(|(_, shape)| shape.iter().product::<usize>() as u64).sum()
    }

    pub(crate) fn embedding_tensors(&self) -> Vec<Entry> {
        let mut tensors = vec![("emb.weight".into(), vec![self.vocab, self.width])];
        if !self.version.is_qwen() {
            tensors.extend(self.norm_tensors("blocks.0.ln0"));
        }
        tensors
    }

    pub(crate) fn head_tensors(&self) -> Vec<Entry> {
        let mut tensors = self.norm_tensors("ln_out");
        tensors.push(("head.weight".into(), vec![self.vocab, self.width]));
        tensors
    }

    /// The names are those of RWKV's author, for the conversions of Qwen too.
    pub(crate) fn layer_tensors(&self, layer: usize) -> Vec<Entry> {
        let mut tensors = self.norm_tensors(&format!("blocks.{layer}.ln1"));
        tensors.extend(self.norm_tensors(&format!("blocks.{layer}.ln2")));
        let mut add = |block: &str, names: &str, shape: &[usize]| {
            tensors.extend(names.split(' ').map(|name| (format!("blocks.{layer}.{block}.{name}"), shape.to_vec())));
        };
        self.mixer_tensors(layer, |names, shape| add("att", names, shape));
        self.feed_forward_tensors(|names, shape| add("ffn", names, shape));
        tensors
    }

    fn norm_tensors(&self, name: &str) -> Vec<Entry> {
        let parts: &[_] = match self.version.layer().norm {
            NormKind::Layer => &["weight", "bias"],
            NormKind::Rms => &["weight"],
        };
        parts.iter().map(|part| (format!("{name}.{part}"), vec![self.width])).collect()
    }

    /// `add` takes names with spaces between them, and their shape. Every RWKV-5 has the tensors of 5.2, but for
    /// the gate.
    fn mixer_tensors(&self, layer: usize, mut add: impl FnMut(&str, &[usize])) {
        let Self { version, width, ranks, .. } = *self;
        let mixer = version.layer().mixer;
        if mixer != Mixer::Rwkv4 && self.switches.has_head_norm {
            add("ln_x.weight ln_x.bias", &[width]);
        }
        match mixer {
            Mixer::Rwkv4 => add("time_first time_mix_k time_mix_v time_mix_r time_decay", &[width]),
            Mixer::Rwkv5 => {
                add("time_mix_k time_mix_v time_mix_r time_decay time_faaaa", &[width]);
                if version.has_gate_matrix() {
                    add("time_mix_g", &[width]);
                }
            }
            Mixer::Rwkv6 | Mixer::Gla => {
                add("time_maa_x time_maa_w time_maa_k time_maa_v time_maa_r time_maa_g time_decay", &[width]);
                // Five matrices each, one below the other, in the order w, k, v, r, g.
                add("time_maa_w1", &[5 * ranks.mix, width]);
                add("time_maa_w2", &[5 * width, ranks.mix]);
                add("time_decay_w1", &[ranks.w, width]);
                add("time_decay_w2", &[width, ranks.w]);
                if mixer == Mixer::Gla {
                    add("receptance.bias", &[width]);
                    add("key.bias value.bias", &[self.key_width()]);
                } else {
                    add("time_faaaa", &[width]);
                }
            }
            Mixer::Rwkv7 => {
                add("x_r x_w x_k x_v x_a w0 a0 k_k k_a r_k", &[width]);
                let mut pairs = vec![("w", ranks.w), ("a", ranks.a)];
                if ranks.g > 0 {
                    add("x_g", &[width]);
                    pairs.push(("g", ranks.g));
                }
                // The first layer makes the value that the others mix in.
                if layer > 0 {
                    add("v0", &[width]);
                    pairs.push(("v", ranks.v));
                }
                for (name, rank) in pairs {
                    add(&format!("{name}1"), &[rank, width]);
                    add(&format!("{name}2"), &[width, rank]);
                }
            }
        }
        add("receptance.weight", &[width, width]);
        add("key.weight value.weight", &[self.key_width(), width]);
        add("output.weight", &[width, width]);
        if version.has_gate_matrix() {
            add("gate.weight", &[width, width]);
        }
    }

    fn feed_forward_tensors(&self, mut add: impl FnMut(&str, &[usize])) {
        const RANK: usize = FeedForward::DEEP_EMBED_RANK;
        let Self { version, width, hidden, vocab, .. } = *self;
        let mix = version.layer().mixer.mix_prefix();
        add("key.weight", &[hidden, width]);
        add("value.weight", &[width, hidden]);
        match version.layer().feed_forward {
            FeedForward::ReluSquared => add(&format!("{mix}_k"), &[width]),
            FeedForward::GatedReluSquared => {
                add(&format!("{mix}_k {mix}_r"), &[width]);
                add("receptance.weight", &[width, width]);
            }
            FeedForward::DeepEmbed => {
                add(&format!("{mix}_k"), &[width]);
                add("s_emb.weight", &[vocab, RANK * RANK]);
                add("s_emb_x.weight", &[RANK * RANK, width]);
                add("s1", &[RANK, width]);
                add("s2", &[hidden, RANK]);
                add("s0", &[hidden]);
            }
            FeedForward::SwiGlu => add("gate.weight", &[hidden, width]),
        }
    }
}

/// The `7` of `blocks.7.att.key.weight`.
pub(crate) fn layer_of(name: &str) -> Option<usize> {
    name.strip_prefix("blocks.")?.split_once('.')?.0.parse().ok()
}
