//! Maps `.pth` and safetensors files into memory. The format is read from the content, never from the name.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use anamnesis::{ParseLimits, ParsedPth, PthDtype, PthTensor};
use bytes::Bytes;
use safetensors::tensor::Metadata;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::Stored;
use crate::error::{ensure, invalid};
use crate::{DType, Error, Result, Tensor, TensorDesc};

pub(super) fn read(path: &Path) -> Result<Stored> {
    parse(map(path)?, Some(path))
}

/// The tensors of a `.pth` or safetensors file that is held in memory, as they are stored.
pub fn read_tensors(bytes: Bytes) -> Result<BTreeMap<String, Tensor>> {
    parse(bytes, None)
}

fn parse(bytes: Bytes, path: Option<&Path>) -> Result<Stored> {
    refuse_lfs_pointer(&bytes)?;
    if bytes.starts_with(b"PK\x03\x04") {
        read_pth(path, bytes)
    } else if bytes.get(8) == Some(&b'{') {
        parse_safetensors(bytes)
    } else if bytes.len() <= 8 {
        Err(cut_off(&bytes))
    } else {
        Err(invalid!("the file is neither a PyTorch zip archive (.pth) nor safetensors"))
    }
}

pub(crate) fn refuse_lfs_pointer(bytes: &[u8]) -> Result<()> {
    let is_pointer = bytes.starts_with(b"version https://git-lfs");
    ensure!(!is_pointer, "the file is a Git LFS pointer, not the data itself; run `git lfs pull` to fetch that");
    Ok(())
}

#[allow(unsafe_code)]
fn map(path: &Path) -> Result<Bytes> {
    let metadata = path.metadata().map_err(|error| invalid!("{error}"))?;
    ensure!(metadata.is_file(), "it is not a file; name a .pth or .safetensors file");
    let file = File::open(path).map_err(|error| invalid!("{error}"))?;
    // SAFETY: the map is only read. The manual tells users not to rewrite a model while it is served.
    let map = unsafe { memmap2::Mmap::map(&file) }.map_err(|error| invalid!("{error}"))?;
    Ok(Bytes::from_owner(map))
}

fn cut_off(bytes: &[u8]) -> Error {
    invalid!("the file is cut off after {} bytes, like an unfinished download; download it again", bytes.len())
}

fn not_float(name: &str, dtype: impl std::fmt::Debug) -> Error {
    invalid!("tensor {name:?} has type {dtype:?}; Skein reads f32, f16 and bf16")
}

pub(super) fn parse_safetensors(bytes: Bytes) -> Result<Stored> {
    let file = SafeTensors::deserialize(&bytes).map_err(|error| match error {
        SafeTensorError::MetadataIncompleteBuffer if is_too_long(&bytes) => {
            invalid!("the file goes on after its last tensor; download it again")
        }
        SafeTensorError::MetadataIncompleteBuffer | SafeTensorError::InvalidHeaderLength => cut_off(&bytes),
        error => invalid!("the safetensors header is damaged: {error}"),
    })?;
    let mut tensors = Stored::new();
    for (name, view) in file.iter() {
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

/// The library gives one error for a file that is longer than its header says, and for one that is shorter.
fn is_too_long(bytes: &[u8]) -> bool {
    let expected = bytes.split_first_chunk().and_then(|(length, rest)| {
        let header = rest.get(..usize::try_from(u64::from_le_bytes(*length)).ok()?)?;
        (8 + header.len()).checked_add(serde_json::from_slice::<Metadata>(header).ok()?.data_len())
    });
    expected.is_some_and(|expected| expected < bytes.len())
}

fn read_pth(path: Option<&Path>, bytes: Bytes) -> Result<Stored> {
    // A zip archive ends with a 22-byte record, and a comment of less than 64 KiB.
    let tail = &bytes[bytes.len().saturating_sub(22 + 0xffff)..];
    if !tail.windows(22).any(|record| record.starts_with(b"PK\x05\x06")) {
        return Err(cut_off(&bytes));
    }
    // Tensors that are views of one storage get copied, so a small file could claim any amount of memory.
    let budget = 2 * bytes.len() as u64 + (64 << 20);
    let limits = ParseLimits::unbounded().with_max_single_alloc(budget).with_max_total_bytes(budget);
    let parsed = match path {
        Some(path) => anamnesis::parse_pth_with_limits(path, &limits),
        None => anamnesis::parse_pth_bytes_with_limits(bytes.into(), &limits),
    };
    let archive = parsed
        .and_then(|parsed| Archive::try_new(parsed, ParsedPth::tensors))
        .map_err(|error| invalid!("the .pth archive is damaged or holds more than tensors: {error}"))?;

    let archive = Arc::new(archive);
    let mut tensors = Stored::new();
    for (index, tensor) in archive.borrow_dependent().iter().enumerate() {
        let dtype = match tensor.dtype {
            PthDtype::F32 => DType::F32,
            PthDtype::F16 => DType::F16,
            PthDtype::BF16 => DType::Bf16,
            other => return Err(not_float(&tensor.name, other)),
        };
        let bytes = Bytes::from_owner(Member { archive: archive.clone(), index });
        tensors.insert(tensor.name.clone(), Tensor::new(TensorDesc::new(&tensor.name, dtype, &tensor.shape), bytes)?);
    }
    Ok(tensors)
}

type PthTensors<'a> = Vec<PthTensor<'a>>;

self_cell::self_cell!(
    /// A mapped `.pth` file with the tensors that borrow from it.
    struct Archive {
        owner: ParsedPth,
        #[covariant]
        dependent: PthTensors,
    }
);

/// One tensor's bytes, which keep their archive mapped.
struct Member {
    archive: Arc<Archive>,
    index: usize,
}

impl AsRef<[u8]> for Member {
    fn as_ref(&self) -> &[u8] {
        &self.archive.borrow_dependent()[self.index].data
    }
}
