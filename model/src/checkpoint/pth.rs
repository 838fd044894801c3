//! PyTorch's zip archives. The pickle inside is only read: one that names anything but tensors is refused.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anamnesis::{AnamnesisError, ParsedPth, PthDtype, PthTensor};
use bytes::Bytes;

use super::file::{cut_off, limits, not_float};
use crate::error::{ensure, invalid};
use crate::{DType, Result, Tensor, TensorDesc};

/// Given the path that `bytes` are mapped from, this copies only the tensors that are strided views.
pub(super) fn parse(bytes: Bytes, path: Option<&Path>) -> Result<BTreeMap<String, Tensor>> {
    // A zip archive ends with a 22-byte record, and a comment of less than 64 KiB.
    let tail = &bytes[bytes.len().saturating_sub(22 + 0xffff)..];
    if !tail.windows(22).any(|record| record.starts_with(b"PK\x05\x06")) {
        return Err(cut_off(&bytes, None));
    }
    let limits = limits(&bytes);
    let parsed = match path {
        Some(path) => anamnesis::parse_pth_with_limits(path, &limits),
        None => anamnesis::parse_pth_bytes_with_limits(bytes.into(), &limits),
    };
    let archive =
        parsed.and_then(|parsed| Archive::try_new(parsed, ParsedPth::tensors)).map_err(|error| match error {
            AnamnesisError::DisallowedGlobal { module, name } => {
                invalid!(
                    "its pickle asks for {:?}; Skein reads only tensors, and runs no code",
                    format!("{module}.{name}")
                )
            }
            error => invalid!("the .pth archive is damaged or holds more than tensors: {:?}", error.to_string()),
        })?;

    let archive = Arc::new(archive);
    let mut tensors = BTreeMap::new();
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
    ensure!(!tensors.is_empty(), "the .pth archive has no tensors at its top level; save the model's state_dict alone");
    Ok(tensors)
}

type PthTensors<'a> = Vec<PthTensor<'a>>;

self_cell::self_cell!(
    /// A `.pth` file with the tensors that borrow from it.
    struct Archive {
        owner: ParsedPth,
        #[covariant]
        dependent: PthTensors,
    }
);

/// One tensor's bytes, which keep their archive alive.
struct Member {
    archive: Arc<Archive>,
    index: usize,
}

impl AsRef<[u8]> for Member {
    fn as_ref(&self) -> &[u8] {
        &self.archive.borrow_dependent()[self.index].data
    }
}
