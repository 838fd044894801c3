//! Finds the fixtures, and writes files that they do not cover.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use skein_model::{DType, Tensor, read_tensors};
use tempfile::TempDir;

use crate::support::external;

pub(super) fn kept(name: &str) -> String {
    format!("tests/fixtures/{name}")
}

/// A file of this repository, or else of the conformance data.
pub(super) fn fixture(name: &str) -> Option<String> {
    Some(kept(name)).filter(|path| Path::new(path).exists()).or_else(|| Some(external(name)?.to_str()?.into()))
}

pub(super) fn tensors_of(name: &str) -> BTreeMap<String, Tensor> {
    read_tensors(fs::read(kept(name)).unwrap().into()).unwrap()
}

pub(super) struct Folder(TempDir);

impl Folder {
    pub(super) fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub(super) fn with(name: &str, bytes: impl AsRef<[u8]>) -> Self {
        let folder = Self::new();
        folder.write(name, bytes);
        folder
    }

    /// A copy of a fixture: a folder's files, or a single one.
    pub(super) fn of(fixture: &str) -> Self {
        let folder = Self::new();
        let Ok(entries) = fs::read_dir(kept(fixture)) else {
            folder.copy(fixture, fixture.rsplit('/').next().unwrap());
            return folder;
        };
        for name in entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()) {
            folder.copy(&format!("{fixture}/{name}"), &name);
        }
        folder
    }

    pub(super) fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().into()
    }

    pub(super) fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> String {
        let path = self.path(name);
        fs::create_dir_all(Path::new(&path).parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }

    pub(super) fn copy(&self, fixture: &str, name: &str) -> String {
        self.write(name, fs::read(kept(fixture)).unwrap())
    }
}

pub(super) fn safetensors(tensors: &BTreeMap<String, Tensor>) -> Vec<u8> {
    let views = tensors.iter().map(|(name, tensor)| {
        let dtype = match tensor.desc().dtype {
            DType::F32 => Dtype::F32,
            DType::F16 => Dtype::F16,
            DType::Bf16 => Dtype::BF16,
        };
        (name, TensorView::new(dtype, tensor.desc().shape.clone(), tensor.bytes()).unwrap())
    });
    safetensors::serialize(views, None).unwrap()
}

/// A tensor of a `.pth`. Its offset and strides count values.
pub(super) struct View {
    name: String,
    offset: usize,
    pub(super) shape: Vec<usize>,
    pub(super) strides: Vec<usize>,
}

impl View {
    pub(super) fn plain(name: &str, shape: &[usize], offset: usize) -> Self {
        let strides = (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect();
        Self { name: name.into(), offset, shape: shape.into(), strides }
    }
}

/// What `torch.save` makes of a state dict whose tensors share one bf16 storage on a GPU.
pub(super) fn pth(views: &[View], storage: &[u8]) -> Vec<u8> {
    archive(&pickled_dict(views, storage), storage)
}

pub(super) fn pickled_dict(views: &[View], storage: &[u8]) -> Vec<u8> {
    const EMPTY_DICT: &[u8] = b"ccollections\nOrderedDict\n)R";
    let number = |number: usize| [&b"\x8a\x08"[..], &number.to_le_bytes()].concat();
    let tuple = |items: &[Vec<u8>]| [b"(", &items.concat()[..], b"t"].concat();
    let numbers = |numbers: &[usize]| tuple(&numbers.iter().copied().map(number).collect::<Vec<_>>());

    let class = b"ctorch\nBFloat16Storage\n".to_vec();
    let id = tuple(&[pickled("storage"), class, pickled("0"), pickled("cuda:0"), number(storage.len() / 2)]);
    let mut pickle = [EMPTY_DICT, b"("].concat();
    for View { name, offset, shape, strides } in views {
        let layout = [number(*offset), numbers(shape), numbers(strides)].concat();
        let arguments = tuple(&[id.clone(), b"Q".into(), layout, b"\x89".into(), EMPTY_DICT.into()]);
        pickle.extend([&pickled(name)[..], b"ctorch._utils\n_rebuild_tensor_v2\n", &arguments, b"R"].concat());
    }
    pickle.extend([b"u}", &pickled("_metadata")[..], EMPTY_DICT, b"sb"].concat());
    pickle
}

pub(super) fn pickled(text: &str) -> Vec<u8> {
    [&b"X"[..], &(text.len() as u32).to_le_bytes(), text.as_bytes()].concat()
}

/// A zip archive in PyTorch's arrangement, without checksums.
pub(super) fn archive(pickle: &[u8], storage: &[u8]) -> Vec<u8> {
    archive_in_order(pickle, storage, "little")
}

/// `order` is the byte order of the machine that wrote the storage.
pub(super) fn archive_in_order(pickle: &[u8], storage: &[u8], order: &str) -> Vec<u8> {
    let pickle = [b"\x80\x02", pickle, b"."].concat();
    let word = |number: usize| (number as u32).to_le_bytes();
    let (mut file, mut directory) = (Vec::new(), Vec::new());
    for (name, data) in
        [("model/data.pkl", &pickle[..]), ("model/byteorder", order.as_bytes()), ("model/data/0", storage)]
    {
        let header = [&[0; 14][..], &word(data.len()), &word(data.len()), &word(name.len())].concat();
        directory.extend([&b"PK\x01\x02\0\0"[..], &header, &[0; 10], &word(file.len()), name.as_bytes()].concat());
        file.extend([&b"PK\x03\x04"[..], &header, name.as_bytes(), data].concat());
    }
    let end = [&b"PK\x05\x06\0\0\0\0\x03\0\x03\0"[..], &word(directory.len()), &word(file.len()), &[0; 2]].concat();
    [file, directory, end].concat()
}
