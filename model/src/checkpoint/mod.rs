//! Checkpoints: files in any layout, the built-in model or random weights, each served in the canonical layout.
//!
//! A file's index is read (`file`, `pth`, `gguf`, `folder`), its tensors get the author's names (`layouts`), and they are
//! held against the shape that they imply (`detect`, `qwen`). No value is read (`span`) or converted (`lazy`) until
//! it is wanted.

mod chat_config;
mod detect;
mod file;
mod fingerprint;
mod folder;
mod gguf;
mod gguf_text;
mod layouts;
mod lazy;
pub mod listing;
mod lora;
mod pickle;
mod pth;
mod qwen;
mod random;
mod settings;
mod span;
pub(crate) mod tuned_state;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;

use crate::error::invalid;
use crate::{Adapter, DType, Result, Shape, Tensor, TensorDesc, Version, Weights};
pub use chat_config::ChatConfig;
use chat_config::Place;
pub use file::read_tensors;
pub(crate) use file::read_text;
pub(crate) use folder::{file_name, list};
pub(crate) use gguf_text::{TokenKind, Vocabulary};
use lazy::Lazy;
use listing::MODEL_CONFIG;
pub use lora::Lora;
use random::Random;
use span::Span;
use tuned_state::Layout;

/// Tensors by name.
type Stored = BTreeMap<String, Lazy>;

/// An RWKV model whose tensors have all been checked against its shape. Clones share the weights.
#[derive(Clone)]
pub struct Checkpoint {
    name: String,
    origin: Arc<Origin>,
    chat: Place,
    /// Otherwise it chats in RWKV's format unless it is told to use its own, whatever its files say.
    prefers_own_chat: bool,
    shape: Shape,
    source: Source,
    initial_state: Option<Arc<[Tensor]>>,
    fingerprint: Arc<OnceLock<Result<[u8; 32]>>>,
    /// The hash of the adapter that runs beside these weights.
    adapter: Option<[u8; 32]>,
}

/// Where a model came from, which is where to look for its tokenizer.
pub(crate) enum Origin {
    BuiltIn,
    Random,
    File(PathBuf),
    Folder(PathBuf),
    /// A GGUF that has its tokens in it.
    WithVocabulary(Vocabulary),
}

#[derive(Clone)]
enum Source {
    Stored(Arc<Stored>),
    Random(Random),
}

impl Checkpoint {
    /// The name of the built-in demonstration model.
    pub const BUILT_IN: &str = "tiny";

    /// Opens a file, a folder, `random:SIZE`, or [`Self::BUILT_IN`].
    pub fn open(spec: &str) -> Result<Self> {
        let opened = if spec == Self::BUILT_IN {
            built_in().and_then(|contents| Self::from_contents(spec, Origin::BuiltIn, contents))
        } else if let Some(options) = spec.strip_prefix("random:") {
            Random::parse(options).map(|(shape, random)| Self::new(spec, Origin::Random, shape, Source::Random(random)))
        } else {
            Self::from_path(Path::new(spec))
        };
        opened.map_err(|cause| invalid!("cannot load the model {spec:?}: {cause}"))
    }

    /// Random weights of any shape, for timing a device.
    pub fn random(shape: Shape) -> Result<Self> {
        shape.validate()?;
        Ok(Self::new("random", Origin::Random, shape, Source::Random(Random::TYPICAL)))
    }

    fn new(name: &str, origin: Origin, shape: Shape, source: Source) -> Self {
        Self {
            name: name.to_owned(),
            origin: Arc::new(origin),
            chat: Place::Nowhere,
            prefers_own_chat: false,
            shape,
            source,
            initial_state: None,
            fingerprint: Arc::default(),
            adapter: None,
        }
    }

    fn from_path(path: &Path) -> Result<Self> {
        let entry = folder::entry(path)?;
        let config = entry.with_file_name(MODEL_CONFIG);
        let mut qwen = None;
        let has_own_folder = path.is_dir() || listing::is_standard(&file_name(&entry));
        if has_own_folder && config.exists() {
            qwen = settings::read_model(&folder::read_json(&config)?)?;
        }
        let (name, origin) = if path.is_dir() {
            (file_name(&path.canonicalize().unwrap_or(path.into())), Origin::Folder(path.into()))
        } else {
            (file_name(path), Origin::File(path.into()))
        };
        let contents = Contents::read(&entry)?;
        let mut model = Self::from_contents(&name, origin, Contents { qwen: contents.qwen.or(qwen), ..contents })?;
        if has_own_folder && matches!(model.chat, Place::Nowhere) {
            model.chat = Place::Folder(entry.with_file_name("."));
        }
        Ok(model)
    }

    fn from_contents(name: &str, origin: Origin, contents: Contents) -> Result<Self> {
        let is_transformers_rwkv = layouts::is_transformers_rwkv(&contents.tensors);
        let tensors = layouts::to_authors(contents.tensors)?;
        let (state, mut tensors): (Stored, Stored) =
            tensors.into_iter().partition(|(name, _)| tuned_state::is_part(name));
        if let Some(qwen) = &contents.qwen {
            qwen.tie_head(&mut tensors);
        }
        let (shape, low_rank_transposed) = detect::shape(&mut tensors, contents.qwen.as_ref())?;

        let mut canonical = Stored::new();
        for (name, axes) in shape.tensors(0..shape.layers) {
            let tensor = if low_rank_transposed && detect::is_low_rank(&name) {
                tensors[&name].transposed()?
            } else {
                tensors[&name].clone().reshape(&axes)?
            };
            let mut tensor = tensor.named(&name);
            if let Some(qwen) = &contents.qwen {
                tensor = qwen.reorder(tensor);
            }
            canonical.insert(name, tensor);
        }
        let origin = contents.vocabulary.map_or(origin, Origin::WithVocabulary);
        let mut model = Self::new(name, origin, shape, Source::Stored(Arc::new(canonical)));
        model.chat = contents.chat.map_or(Place::Nowhere, |config| Place::Inside(Box::new(config)));
        model.prefers_own_chat = is_transformers_rwkv || shape.version.is_qwen() || shape.version == Version::V7a;
        if !state.is_empty() {
            // web-rwkv's converter turns the low-rank matrices and the state alike.
            let layout = if contents.is_pth || low_rank_transposed { Layout::Trainer } else { Layout::WebRwkv };
            model.initial_state = Some(tuned_state::assemble(state, layout, &shape)?.into());
        }
        Ok(model)
    }

    /// This model with a LoRA merged into its weights.
    pub fn merged(mut self, lora: &Lora, alpha: f32) -> Result<Self> {
        let merged = match &mut self.source {
            // The layouts order those stacks differently, and nothing tells which order the LoRA has.
            _ if self.shape.version == Version::Rwkv6Qwen2 && lora.replaces(qwen::is_stack) => {
                Err(invalid!("it replaces time_maa_w1 or time_maa_w2, which Skein cannot do in RWKV6Qwen2"))
            }
            Source::Stored(tensors) => lora.apply(Arc::make_mut(tensors), alpha),
            Source::Random(_) => Err(invalid!("random weights take none")),
        };
        merged.map_err(|cause| invalid!("cannot merge the LoRA into {:?}: {cause}", self.name))?;
        Ok(Self { fingerprint: Arc::default(), ..self })
    }

    /// The same tensors, under the fingerprint that they have together with an adapter.
    pub fn with_adapter(self, adapter: &Adapter) -> Self {
        Self { adapter: Some(adapter.hash()), ..self }
    }

    pub fn named(self, name: String) -> Self {
        if matches!(self.source, Source::Random(_)) {
            // It follows from the name that is about to go.
            let _ = self.fingerprint();
        }
        Self { name, ..self }
    }

    /// A hash of the weights' values, whatever their layout or type. The first call among all clones reads them all.
    pub fn fingerprint(&self) -> Result<[u8; 32]> {
        let compute = || match self.source {
            Source::Stored(_) => fingerprint::of(self, self.initial_state().map_or(&[], |state| state)),
            Source::Random(_) => Ok(fingerprint::of_random(&self.name, &self.shape)),
        };
        let weights = self.fingerprint.get_or_init(compute).clone()?;
        Ok(self.adapter.map_or(weights, |adapter| blake3::keyed_hash(&weights, &adapter).into()))
    }

    /// The file's name, or the name that the model was opened by.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn is_built_in(&self) -> bool {
        matches!(*self.origin, Origin::BuiltIn)
    }

    /// The tuned state that was merged into the file. Every sequence that names no other must start from it.
    pub fn initial_state(&self) -> Option<&Arc<[Tensor]>> {
        self.initial_state.as_ref()
    }

    /// Whether the file holds any of the weights in quantised blocks.
    pub fn is_quantised(&self) -> bool {
        match &self.source {
            Source::Stored(tensors) => tensors.values().any(Lazy::is_quantised),
            Source::Random(_) => false,
        }
    }

    pub(crate) fn origin(&self) -> &Origin {
        &self.origin
    }

    /// The model that has only the first few of these layers, which is cheap to check at full width.
    pub fn first_layers(&self, layers: usize) -> Self {
        let shape = Shape { layers: layers.clamp(1, self.shape.layers), ..self.shape };
        Self { shape, initial_state: None, fingerprint: Arc::default(), ..self.clone() }
    }

    /// The widest type that a large matrix is read in. GGUF keeps some low-rank ones wider.
    pub fn matrix_dtype(&self) -> DType {
        let is_large = |desc: &TensorDesc| desc.shape.len() == 2 && !detect::is_low_rank(&desc.name);
        let matrices = self.describe().into_iter().filter(is_large);
        matrices.map(|desc| desc.dtype).max_by_key(|dtype| dtype.size()).unwrap_or(DType::F32)
    }

    /// Describes every tensor, and reads none.
    pub fn describe(&self) -> Vec<TensorDesc> {
        let describe = |(name, shape)| match &self.source {
            Source::Stored(tensors) => tensors[&name].desc().clone(),
            Source::Random(_) => TensorDesc { name, dtype: DType::Bf16, shape },
        };
        self.shape.tensors(0..self.shape.layers).into_iter().map(describe).collect()
    }
}

impl Weights for Checkpoint {
    fn shape(&self) -> &Shape {
        &self.shape
    }

    fn read(&self, name: &str, rows: Range<usize>) -> Result<Tensor> {
        let shape = self.shape.tensor(name)?;
        match &self.source {
            Source::Stored(tensors) => tensors[name].rows(rows),
            Source::Random(random) => random.tensor(name, &shape, rows),
        }
    }
}

/// What a file holds, or a set of shards.
struct Contents {
    tensors: Stored,
    vocabulary: Option<Vocabulary>,
    chat: Option<ChatConfig>,
    is_pth: bool,
    qwen: Option<qwen::Settings>,
}

impl Contents {
    fn read(path: &Path) -> Result<Self> {
        if folder::is_index(path) { folder::read_shards(path) } else { file::read(path) }
    }
}

impl From<Stored> for Contents {
    fn from(tensors: Stored) -> Self {
        Self { tensors, vocabulary: None, chat: None, is_pth: false, qwen: None }
    }
}

fn built_in() -> Result<Contents> {
    file::parse(&Span::Memory(Bytes::from_static(include_bytes!("../../tiny/tiny.safetensors"))))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tiny_after(change: impl FnOnce(&mut Stored)) -> Result<Checkpoint> {
        let mut contents = built_in().unwrap();
        change(&mut contents.tensors);
        Checkpoint::from_contents("changed", Origin::BuiltIn, contents)
    }

    fn error_after(change: impl FnOnce(&mut Stored)) -> String {
        tiny_after(change).err().unwrap().to_string()
    }

    fn fingerprint_after(change: impl FnOnce(&mut Stored)) -> String {
        blake3::Hash::from(tiny_after(change).unwrap().fingerprint().unwrap()).to_string()
    }

    fn zeros(name: &str, shape: &[usize]) -> (String, Lazy) {
        (name.into(), Tensor::from_f32(name, shape, vec![0.; shape.iter().product()]).unwrap().into())
    }

    fn widen(tensor: &mut Lazy, change: impl FnOnce(&mut [f32])) {
        let mut values = tensor.whole().unwrap().to_f32();
        change(&mut values);
        *tensor = Tensor::from_f32("wide", &tensor.desc().shape, values).unwrap().into();
    }

    #[test]
    fn reads_dimensions_from_tensors() {
        let shape = *Checkpoint::open("tiny").unwrap().shape();
        assert_eq!((shape.layers, shape.width, shape.heads(), shape.vocab), (6, 192, 3, 260));
    }

    #[test]
    fn names_the_tensor_at_fault() {
        let unknown = error_after(|tensors| tensors.extend([zeros("blocks.1.ffn.s_emb.weight", &[4])]));
        assert!(unknown.contains(r#"no tensor "blocks.1.ffn.s_emb.weight""#), "{unknown}");
        let missing = error_after(|tensors| drop(tensors.remove("blocks.4.att.k_a")));
        assert!(missing.contains(r#""blocks.4.att.k_a" is missing"#), "{missing}");
        let unused = ["blocks.2.ln0.weight", "blocks.0.att.v1"].map(|name| zeros(name, &[192]));
        assert!(tiny_after(|tensors| tensors.extend(unused)).is_ok());
        let misshapen = error_after(|tensors| tensors.extend([zeros("head.weight", &[192, 260])]));
        assert!(misshapen.contains("[192, 260]") && misshapen.contains("[260, 192]"), "{misshapen}");
        let twice = error_after(|tensors| tensors.extend([zeros("lm_head.weight", &[260, 192])]));
        assert!(twice.contains(r#""head.weight" and "lm_head.weight""#), "{twice}");
    }

    /// States that users have stored hold such hashes.
    #[test]
    fn fingerprints_never_change() {
        assert_eq!(fingerprint_after(|_| {}), "fbcf93d618ac2ea50112f514b717f0937f420fea31896aef716cbbc0ae3c54d6");
        let nudge = |values: &mut [f32]| values[9] = values[9].next_up();
        let nudged = fingerprint_after(|tensors| widen(tensors.get_mut("blocks.3.att.g2").unwrap(), nudge));
        assert_eq!(nudged, "874462f913ab83c4445bec8cdad1b53b04894aa837bbf24244b62e5cf0c25b87");

        let random = "random:0.1b Shape { version: V7, layers: 12, width: 768, hidden: 3072, vocab: 65536, \
                      head_size: 64, ranks: Ranks { w: 64, a: 64, v: 32, g: 128, mix: 0 } }";
        assert_eq!(blake3::hash(random.as_bytes()), Checkpoint::open("random:0.1b").unwrap().fingerprint().unwrap());
    }

    #[test]
    fn a_fingerprint_depends_on_neither_type_nor_layout() {
        let same = fingerprint_after(|tensors| {
            for (name, tensor) in tensors {
                widen(tensor, |_| {});
                if detect::is_low_rank(name) {
                    *tensor = tensor.transposed().unwrap();
                }
            }
        });
        assert_eq!(same, fingerprint_after(|_| {}));
    }

    #[test]
    fn other_weights_do_not_inherit_a_fingerprint() {
        let specs = ["tiny", "random:13.3b", "random:13.3b,zeros=0.5"];
        let both = |model: Checkpoint| [model.fingerprint().unwrap(), model.first_layers(2).fingerprint().unwrap()];
        let all = specs.into_iter().flat_map(|spec| both(Checkpoint::open(spec).unwrap()));
        assert_eq!(all.collect::<std::collections::BTreeSet<_>>().len(), 6);
    }
}
