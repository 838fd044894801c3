//! Maps files into memory, and tells their format from their content, never from their name.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use anamnesis::ParseLimits;
use bytes::Bytes;
use safetensors::tensor::Metadata;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::{Contents, gguf, pth};
use crate::error::{ensure, invalid};
use crate::{DType, Error, Result, Tensor, TensorDesc};

const MAX_TEXT_BYTES: usize = 64 << 20;

pub(super) fn read(path: &Path) -> Result<Contents> {
    let bytes = map(path)?;
    if bytes.starts_with(b"GGUF") { gguf::parse(bytes) } else { parse(bytes, Some(path)).map(Contents::from) }
}

/// The tensors of a `.pth` or safetensors file that is held in memory, as they are stored.
pub fn read_tensors(bytes: Bytes) -> Result<BTreeMap<String, Tensor>> {
    parse(bytes, None)
}

pub(crate) fn read_text(path: &Path) -> Result<String> {
    let bytes = map(path)?;
    refuse_impostors(&bytes)?;
    ensure!(bytes.len() <= MAX_TEXT_BYTES, "the file is larger than {MAX_TEXT_BYTES} bytes");
    let text = str::from_utf8(&bytes).map_err(|_| invalid!("the file is not UTF-8 text"))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

#[allow(unsafe_code)]
fn map(path: &Path) -> Result<Bytes> {
    let metadata = path.metadata().map_err(|error| invalid!("{error}"))?;
    ensure!(metadata.is_file(), "it is not a plain file");
    let file = File::open(path).map_err(|error| invalid!("{error}"))?;
    // SAFETY: the map is only read. The manual tells users not to rewrite a model while it is served.
    let map = unsafe { memmap2::Mmap::map(&file) }.map_err(|error| invalid!("{error}"))?;
    Ok(Bytes::from_owner(map))
}

fn parse(bytes: Bytes, path: Option<&Path>) -> Result<BTreeMap<String, Tensor>> {
    match bytes[..] {
        [b'P', b'K', 3, 4, ..] => pth::parse(bytes, path),
        [_, _, _, _, _, _, _, _, b'{', ..] => parse_safetensors(bytes),
        [_, _, _, _, _, _, _, _, _, ..] => {
            refuse_impostors(&bytes)?;
            ensure!(
                !bytes.starts_with(b"\x80\x02"),
                "the file is a bare pickle; save it again with PyTorch 1.6 or later"
            );
            ensure!(
                !bytes.starts_with(b"fmgg"),
                "the file is in rwkv.cpp's format; use the .pth that it was made from"
            );
            let others = if path.is_some() { "safetensors, nor GGUF" } else { "safetensors" };
            Err(invalid!("the file is neither a PyTorch zip archive (.pth), nor {others}"))
        }
        _ => refuse_impostors(&bytes).and(Err(cut_off(&bytes, None))),
    }
}

/// What a download leaves when it goes wrong.
fn refuse_impostors(bytes: &[u8]) -> Result<()> {
    ensure!(!bytes.is_empty(), "the file is empty, like a download that was cut off at once; download it again");
    let start = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).trim_ascii_start();
    let opens_with =
        |mark: &str| start.get(..mark.len()).is_some_and(|head| head.eq_ignore_ascii_case(mark.as_bytes()));
    ensure!(
        !opens_with("version https://git-lfs"),
        "the file is a Git LFS pointer, not the data itself; run `git lfs pull` to fetch that"
    );
    ensure!(
        !["<!doctype", "<html", "<head"].into_iter().any(opens_with),
        "the file is an HTML page, and neither weights nor a tokenizer; download the file, not the page about it"
    );
    Ok(())
}

/// `claim` is what shows that the file should be longer.
pub(super) fn cut_off(bytes: &[u8], claim: Option<String>) -> Error {
    let claim = claim.map(|claim| format!(", or its header is wrong ({claim})")).unwrap_or_default();
    invalid!("the file is cut off after {} bytes, like an unfinished download{claim}; download it again", bytes.len())
}

pub(super) fn not_float(name: &str, dtype: impl std::fmt::Debug) -> Error {
    invalid!("tensor {name:?} has type {dtype:?}; Skein reads f32, f16 and bf16")
}

/// Keeps a small file from claiming much memory, by its header or by views of one storage, which get copied.
pub(super) fn limits(bytes: &[u8]) -> ParseLimits {
    let budget = 2 * bytes.len() as u64 + (64 << 20);
    ParseLimits::unbounded().with_max_single_alloc(budget).with_max_total_bytes(budget)
}

fn parse_safetensors(bytes: Bytes) -> Result<BTreeMap<String, Tensor>> {
    // The library adds the sizes up without a check, and gives one error for a file that is too long or too short.
    match claimed_length(&bytes) {
        Some(claimed) if claimed > bytes.len() as u128 => {
            return Err(cut_off(&bytes, Some(format!("it claims at least {claimed} bytes"))));
        }
        Some(claimed) if claimed < bytes.len() as u128 => {
            return Err(invalid!("the file goes on after its last tensor; download it again"));
        }
        _ => {}
    }
    let damaged = |error: SafeTensorError| invalid!("the safetensors header is damaged: {:?}", error.to_string());
    let mut tensors = BTreeMap::new();
    for (name, view) in SafeTensors::deserialize(&bytes).map_err(damaged)?.iter() {
        let dtype = match view.dtype() {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::Bf16,
            other => return Err(not_float(name, other)),
        };
        let desc = TensorDesc::new(name, dtype, view.shape());
        tensors.insert(name.to_owned(), Tensor::new(desc, bytes.slice_ref(view.data()))?);
    }
    Ok(tensors)
}

/// The length of a safetensors file, as far as its header shows it.
fn claimed_length(bytes: &[u8]) -> Option<u128> {
    let (length, rest) = bytes.split_first_chunk()?;
    let length = u64::from_le_bytes(*length);
    let data = match usize::try_from(length).ok().and_then(|length| rest.get(..length)) {
        Some(header) if header.len() <= MAX_TEXT_BYTES => serde_json::from_slice::<Metadata>(header).ok()?.data_len(),
        Some(_) => return None,
        None => 0,
    };
    Some(8 + u128::from(length) + data as u128)
}
