//! Tells a file's format from its content, never from its name, and reads safetensors.

use std::collections::BTreeMap;
use std::path::Path;

use bytes::Bytes;
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::{Contents, Lazy, Span, Stored, gguf, pth};
use crate::error::{ensure, invalid};
use crate::{DType, Error, Result, Tensor, TensorDesc};

const MAX_TEXT_BYTES: usize = 64 << 20;
/// This much of a file's start shows what it is.
const SIGNATURE_BYTES: usize = 1024;

pub(super) fn read(path: &Path) -> Result<Contents> {
    let file = Span::open(path)?;
    if file.read_part(0..4)? == "GGUF" {
        return gguf::read(path, &file);
    }
    parse(&file)
}

/// The tensors of a `.pth` or safetensors file that is held in memory, as they are stored.
pub fn read_tensors(bytes: Bytes) -> Result<BTreeMap<String, Tensor>> {
    let tensors = parse(&Span::Memory(bytes))?.tensors;
    tensors.into_iter().map(|(name, tensor)| Ok((name, tensor.whole()?))).collect()
}

pub(crate) fn read_text(path: &Path) -> Result<String> {
    let bytes = Span::open(path)?.read_part(0..MAX_TEXT_BYTES + 1)?;
    refuse_impostors(&bytes)?;
    ensure!(bytes.len() <= MAX_TEXT_BYTES, "the file is larger than {MAX_TEXT_BYTES} bytes");
    let text = str::from_utf8(&bytes).map_err(|_| invalid!("the file is not UTF-8 text"))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Reads the index of a `.pth` or safetensors file.
pub(super) fn parse(file: &Span) -> Result<Contents> {
    let start = file.read_part(0..SIGNATURE_BYTES)?;
    if start.starts_with(b"PK\x03\x04") {
        return Ok(Contents { is_pth: true, ..pth::parse(file)?.into() });
    }
    if let Some((header_length, [b'{', ..])) = start.split_first_chunk() {
        return Ok(parse_safetensors(file, u64::from_le_bytes(*header_length))?.into());
    }

    refuse_impostors(&start)?;
    if start.len() <= 8 {
        return Err(cut_off(file, None));
    }
    ensure!(!start.starts_with(b"\x80\x02"), "the file is a bare pickle; save it again with PyTorch 1.6 or later");
    ensure!(!start.starts_with(b"fmgg"), "the file is in rwkv.cpp's format; use the .pth that it was made from");
    let others = match file {
        Span::File(..) => "safetensors, nor GGUF",
        Span::Memory(_) => "safetensors",
    };
    Err(invalid!("the file is neither a PyTorch zip archive (.pth), nor {others}"))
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
pub(super) fn cut_off(file: &Span, claim: Option<String>) -> Error {
    let claim = claim.map(|claim| format!(", or its header is wrong ({claim})")).unwrap_or_default();
    invalid!("the file is cut off after {} bytes, like an unfinished download{claim}; download it again", file.len())
}

pub(super) fn not_float(name: &str, dtype: impl std::fmt::Debug) -> Error {
    invalid!("tensor {name:?} has type {dtype:?}; Skein reads f32, f16 and bf16")
}

/// Keeps a small file from claiming much memory, by its header or by views of one storage, which get copied.
pub(super) fn memory_budget(file: &Span) -> usize {
    2 * file.len() + (64 << 20)
}

/// The file has eight bytes that give the header's length, then the header in JSON, and then the values.
fn parse_safetensors(file: &Span, header_length: u64) -> Result<Stored> {
    let too_short = |claimed: u128| cut_off(file, Some(format!("it claims at least {claimed} bytes")));
    let header = file.slice(8, header_length as usize).ok_or_else(|| too_short(8 + u128::from(header_length)))?;
    ensure!(header.len() <= MAX_TEXT_BYTES, "the safetensors header is damaged: it has {} bytes", header.len());
    let metadata: Metadata = serde_json::from_slice(&header.read()?)
        .map_err(|error| invalid!("the safetensors header is damaged: {:?}", error.to_string()))?;

    let data_start = 8 + header.len();
    let claimed = data_start as u128 + metadata.data_len() as u128;
    let data = file.slice(data_start, metadata.data_len()).ok_or_else(|| too_short(claimed))?;
    ensure!(claimed == file.len() as u128, "the file goes on after its last tensor; download it again");

    let mut tensors = Stored::new();
    for (name, info) in metadata.tensors() {
        let dtype = match info.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::Bf16,
            other => return Err(not_float(&name, other)),
        };
        let (start, end) = info.data_offsets;
        let values = data.slice(start, end.saturating_sub(start)).ok_or_else(|| too_short(claimed))?;
        let tensor = Lazy::stored(TensorDesc::new(&name, dtype, &info.shape), values)?;
        tensors.insert(name, tensor);
    }
    Ok(tensors)
}
