//! All the tokens that a state stands for. With them it can be made again for other weights.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tonic::Status;

const VERSION: u32 = 1;
const MAX_TOKENS: usize = 1 << 20;
/// What the tokens add to an exported file at most.
pub(crate) const MAX_EXPORTED_BYTES: usize = 6 * MAX_TOKENS;
/// A safetensors file begins with the length of its JSON header, in this many bytes.
const LENGTH_BYTES: usize = 8;
const METADATA: &str = "__metadata__";

/// The error says why a state has none, in words that follow "it".
pub(crate) type MaybeHistory = Result<History, String>;

#[derive(Clone)]
pub(crate) struct History {
    pub(crate) tokens: Arc<[u32]>,
    /// A hash of what the ids stand for.
    pub(crate) vocabulary: String,
}

/// The part that is in a state's record. The tokens are in a file of their own, as little-endian u32.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct StoredHistory {
    version: u32,
    hash: String,
    vocabulary: String,
}

impl History {
    pub(crate) fn new(tokens: Vec<u32>, vocabulary: &str) -> MaybeHistory {
        if tokens.len() > MAX_TOKENS {
            return Err(format!("has more than the {MAX_TOKENS} tokens that a state keeps"));
        }
        Ok(Self { tokens: tokens.into(), vocabulary: vocabulary.to_owned() })
    }

    pub(super) fn encode(&self) -> (StoredHistory, Bytes) {
        let file = self.bytes();
        (
            StoredHistory {
                version: VERSION,
                hash: blake3::hash(&file).to_string(),
                vocabulary: self.vocabulary.clone(),
            },
            file.into(),
        )
    }

    pub(super) fn decode(stored: &StoredHistory, file: &[u8]) -> Option<Self> {
        let is_sound = stored.version == VERSION && blake3::hash(file).to_hex().as_str() == stored.hash;
        is_sound.then(|| Self { tokens: tokens_of(file).into(), vocabulary: stored.vocabulary.clone() })
    }

    /// A state's file with the tokens among its metadata, where a reader that does not know them passes them over.
    pub(super) fn add_to_file(&self, file: &[u8]) -> Result<Bytes, Status> {
        let (mut header, tensors) = split(file).ok_or_else(|| Status::data_loss("the state's file is damaged"))?;
        if let Some(Value::Object(metadata)) = header.get_mut(METADATA) {
            let (stored, tokens) = self.encode();
            metadata.insert("history".into(), serde_json::json!(stored).to_string().into());
            metadata.insert("history_tokens".into(), BASE64_STANDARD.encode(tokens).into());
        }
        let mut header = Value::Object(header).to_string().into_bytes();
        // The tensors stay aligned.
        header.resize(header.len().next_multiple_of(LENGTH_BYTES), b' ');
        Ok([&(header.len() as u64).to_le_bytes()[..], &header, tensors].concat().into())
    }

    /// The tokens in an exported file, if it has any.
    pub(crate) fn from_file(file: &[u8]) -> Result<Option<Self>, Status> {
        let Some((header, _)) = split(file) else { return Ok(None) };
        let field = |name: &str| header.get(METADATA)?.get(name)?.as_str();
        let Some(stored) = field("history") else { return Ok(None) };
        let decode = || {
            Self::decode(&serde_json::from_str(stored).ok()?, &BASE64_STANDARD.decode(field("history_tokens")?).ok()?)
        };
        let history = decode().filter(|history| history.tokens.len() <= MAX_TOKENS);
        history.map(Some).ok_or_else(|| Status::invalid_argument("the state file's tokens are damaged"))
    }

    fn bytes(&self) -> Vec<u8> {
        self.tokens.iter().flat_map(|id| id.to_le_bytes()).collect()
    }
}

fn tokens_of(bytes: &[u8]) -> Vec<u32> {
    bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect()
}

/// A safetensors file's header, and the bytes after it.
fn split(file: &[u8]) -> Option<(Map<String, Value>, &[u8])> {
    let (length, rest) = file.split_first_chunk::<LENGTH_BYTES>()?;
    let (header, tensors) = rest.split_at_checked(u64::from_le_bytes(*length).try_into().ok()?)?;
    Some((serde_json::from_slice(header).ok()?, tensors))
}
