//! A sequence's state as a file, which depends on neither split nor back end. `docs/api.md` describes the format.

use std::collections::HashMap;

use bytes::Bytes;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::checkpoint::tuned_state;
use crate::error::{ensure, invalid};
use crate::{Checkpoint, DType, Result, Tensor, TensorDesc, Weights, read_tensors};

const FORMAT: &str = "skein-state";
const VERSION: &str = "1";
const MAX_PENDING: usize = 64;

pub struct StateFile {
    /// The model's name, for people. Its fingerprint is what counts.
    pub model: String,
    fingerprint: String,
    pub context: Context,
    /// In f32, by layer.
    pub tensors: Vec<Tensor>,
}

/// What is known of the text that a state stands for.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Context {
    pub tokens: u64,
    /// The last of those tokens, which the tensors have not read yet.
    pub pending: Vec<u32>,
    /// A hash of the tools that a chat has told the model of.
    pub tools: Option<String>,
}

impl StateFile {
    /// Fails unless the tensors are a whole state of this model.
    pub fn new(model: &Checkpoint, tensors: Vec<Tensor>, context: Context) -> Result<Self> {
        let state = Self { model: model.name().to_owned(), fingerprint: fingerprint(model)?, context, tensors };
        state.check(model).map(|()| state)
    }

    /// Takes a state file, or a tuned state for this model.
    pub fn import(bytes: Bytes, model: &Checkpoint) -> Result<Self> {
        if metadata(&bytes).get("format").is_some_and(|format| format == FORMAT) {
            return Self::parse(bytes);
        }
        let tuned = tuned_state::read(bytes, model.shape());
        let state = tuned.and_then(|tensors| Self::new(model, tensors, Context::default()));
        state.map_err(|cause| invalid!("the file is neither a saved state nor a tuned state of this model: {cause}"))
    }

    pub fn parse(bytes: Bytes) -> Result<Self> {
        let metadata = metadata(&bytes);
        let field = |key: &str| metadata.get(key).ok_or_else(|| invalid!("the state file has no {key:?}"));
        let version = field("version")?;
        ensure!(version == VERSION, "the state file has version {version:?}, and this Skein reads only {VERSION}");
        let malformed = |_| invalid!("the state file's tokens are malformed");
        let context = Context {
            tokens: serde_json::from_str(field("tokens")?).map_err(malformed)?,
            pending: serde_json::from_str(field("pending")?).map_err(malformed)?,
            tools: metadata.get("tools").cloned(),
        };
        let mut tensors: Vec<_> = read_tensors(bytes)?.into_values().collect();
        let checksum = checksum(&context, &tensors);
        ensure!(checksum == *field("checksum")?, "the state file is damaged: its checksum does not match");
        tensors
            .sort_by_key(|tensor| tensor.desc().name.split('.').nth(1).and_then(|layer| layer.parse::<usize>().ok()));
        Ok(Self {
            model: field("model")?.chars().take(256).collect(),
            fingerprint: field("fingerprint")?.clone(),
            context,
            tensors,
        })
    }

    /// Fails unless the model can go on from this state.
    pub fn check(&self, model: &Checkpoint) -> Result<()> {
        let (shape, Context { tokens, pending, .. }) = (model.shape(), &self.context);
        ensure!(
            self.fingerprint == fingerprint(model)?,
            "it belongs to a model named {:?}, with other weights than the {:?} that is served",
            self.model,
            model.name()
        );
        let is_sound = pending.len() as u64 <= (*tokens).min(MAX_PENDING as u64) && *tokens < 1 << 53;
        ensure!(is_sound && pending.iter().all(|&id| (id as usize) < shape.vocab), "its tokens are out of range");
        let expected: Vec<_> = (0..shape.layers).flat_map(|layer| shape.state_tensors(layer)).collect();
        ensure!(self.tensors.len() == expected.len(), "it has {} tensors, not {}", self.tensors.len(), expected.len());
        for (name, axes) in expected {
            let tensor = self.tensors.iter().find(|tensor| tensor.desc().name == name);
            let tensor = tensor.ok_or_else(|| invalid!("it has no tensor {name:?}"))?;
            let wanted = TensorDesc::new(&name, DType::F32, &axes);
            ensure!(*tensor.desc() == wanted, "its tensor {} should be {wanted}", tensor.desc());
            ensure!(tensor.to_f32().iter().all(|value| value.is_finite()), "its tensor {name:?} is not finite");
        }
        Ok(())
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let Context { tokens, pending, tools } = &self.context;
        let fields = [
            ("format", FORMAT.into()),
            ("version", VERSION.into()),
            ("model", self.model.clone()),
            ("fingerprint", self.fingerprint.clone()),
            ("tokens", tokens.to_string()),
            ("pending", format!("{pending:?}")),
            ("checksum", checksum(&self.context, &self.tensors)),
        ];
        let fields = fields.into_iter().chain(tools.clone().map(|tools| ("tools", tools)));
        let views = self.tensors.iter().map(|tensor| {
            TensorView::new(Dtype::F32, tensor.desc().shape.clone(), tensor.bytes())
                .map(|view| (&tensor.desc().name, view))
        });
        let metadata = fields.map(|(key, value)| (key.to_owned(), value)).collect();
        let bytes =
            views.collect::<Result<Vec<_>, _>>().and_then(|views| safetensors::serialize(views, Some(metadata)));
        bytes.map_err(|error| invalid!("cannot write the state: {error}"))
    }

    /// No state of this model, saved or tuned, has a larger file.
    pub fn max_bytes(model: &Checkpoint) -> usize {
        model.shape().state_bytes() + 4096 * (model.shape().layers + 16)
    }
}

fn metadata(bytes: &[u8]) -> HashMap<String, String> {
    SafeTensors::read_metadata(bytes).ok().and_then(|(_, header)| header.metadata().clone()).unwrap_or_default()
}

fn fingerprint(model: &Checkpoint) -> Result<String> {
    Ok(blake3::Hash::from(model.fingerprint()?).to_string())
}

fn checksum(context: &Context, tensors: &[Tensor]) -> String {
    let (mut hasher, mut tensors) = (blake3::Hasher::new(), Vec::from_iter(tensors));
    tensors.sort_by_key(|tensor| &tensor.desc().name);
    tensors.iter().for_each(|tensor| _ = hasher.update(tensor.bytes()));
    context.pending.iter().for_each(|id| _ = hasher.update(&id.to_le_bytes()));
    hasher.finalize().to_string()
}
