//! PyTorch's zip archives: a pickle that describes the tensors, and an entry for each storage that holds their values.

use std::collections::{BTreeMap, HashSet, VecDeque};

use zip::result::ZipResult;
use zip::{CompressionMethod, ZipArchive};

use super::file::{cut_off, memory_budget, not_float};
use super::pickle::{Id, Object, Pickle};
use super::{Lazy, Span, Stored, listing};
use crate::error::{ensure, invalid};
use crate::{DType, Error, Result, Tensor, TensorDesc};

const MAX_PICKLE_BYTES: usize = 16 << 20;
const MAX_NAME_BYTES: usize = 512;
const MAX_AXES: usize = 8;
const MAX_NESTING: usize = 3;
/// Where Lightning, DeepSpeed and the usual training loops keep the weights, beside the optimiser and the settings.
const WEIGHT_KEYS: [&str; 5] = ["state_dict", "model_state_dict", "model", "module", "weights"];

/// Reads the archive's index, and of the values only those of tensors that are strided views.
pub(super) fn parse(file: &Span) -> Result<Stored> {
    // A zip archive ends with a 22-byte record, and a comment of less than 64 KiB.
    let tail = file.read_part(file.len().saturating_sub(22 + 0xffff)..file.len())?;
    if !tail.windows(22).any(|record| record.starts_with(b"PK\x05\x06")) {
        return Err(cut_off(file, None));
    }
    let archive =
        Archive::open(file).map_err(|error| invalid!("the .pth archive is damaged: {:?}", error.to_string()))?;
    let is_big_endian = match archive.entry("byteorder") {
        Ok(order) => order.read_part(0..3)? == "big",
        Err(_) => false,
    };
    let pickle = archive.entry("data.pkl")?;
    ensure!(pickle.len() <= MAX_PICKLE_BYTES, "its pickle is larger than {MAX_PICKLE_BYTES} bytes");
    let pickle = Pickle::parse(&pickle.read()?)?;

    let mut tensors = Stored::new();
    let mut budget = memory_budget(file);
    for (name, value) in pickle.entries(find_weights(&pickle)?) {
        let Some(arguments) = tensor_arguments(&pickle, value) else {
            refuse_call(&pickle, value)?;
            continue;
        };
        ensure!(name.len() <= MAX_NAME_BYTES, "a tensor's name is longer than {MAX_NAME_BYTES} bytes");
        let view = View::new(&pickle, name, arguments)?;
        let tensor = view.tensor(&archive, &mut budget)?;
        tensors.insert(name.to_owned(), if is_big_endian { tensor.byte_swapped() } else { tensor });
    }
    Ok(tensors)
}

/// The entries by their names inside the archive's one folder. A compressed one is `None`.
struct Archive(BTreeMap<String, Option<Span>>);

impl Archive {
    fn open(file: &Span) -> ZipResult<Self> {
        let mut zip = ZipArchive::new(file.reader())?;
        let mut entries = BTreeMap::new();
        for index in 0..zip.len() {
            let entry = zip.by_index_raw(index)?;
            let full_name = String::from_utf8_lossy(entry.name_raw());
            let name = full_name.split_once('/').map_or(&*full_name, |(_, name)| name);
            if entry.compression() != CompressionMethod::Stored {
                entries.insert(name.to_owned(), None);
            } else if let Some(data) = entry.data_start().and_then(|at| file.slice(at as usize, entry.size() as usize))
            {
                entries.insert(name.to_owned(), Some(data));
            }
        }
        Ok(Self(entries))
    }

    fn entry(&self, name: &str) -> Result<&Span> {
        match self.0.get(name) {
            Some(Some(data)) => Ok(data),
            Some(None) => Err(invalid!("the zip archive is compressed, which torch.save never does; unpack it")),
            None => Err(invalid!("the .pth archive is damaged: it has no whole entry {name:?}")),
        }
    }
}

/// The dict that holds the weights: one under a usual key, or else the top one, or else the only one with tensors.
fn find_weights(pickle: &Pickle) -> Result<Id> {
    let mut with_tensors = Vec::new();
    let mut pending = VecDeque::from([("", pickle.root, 0)]);
    let mut seen = HashSet::from([pickle.root]);
    while let Some((key, dict, depth)) = pending.pop_front() {
        if pickle.entries(dict).any(|(_, value)| tensor_arguments(pickle, value).is_some()) {
            with_tensors.push((key, dict));
        }
        for (key, value) in pickle.entries(dict) {
            if depth < MAX_NESTING && matches!(pickle[value], Object::Dict(_)) && seen.insert(value) {
                pending.push_back((key, value, depth + 1));
            }
        }
    }

    if let Some(&(_, dict)) = with_tensors.iter().find(|(key, _)| WEIGHT_KEYS.contains(key)) {
        return Ok(dict);
    }
    match with_tensors[..] {
        [] => {
            refuse_call(pickle, pickle.root)?;
            pickle.entries(pickle.root).try_for_each(|(_, value)| refuse_call(pickle, value))?;
            Err(invalid!("the .pth archive has no dict of tensors; save the model's state_dict"))
        }
        [(_, dict)] => Ok(dict),
        [(_, dict), ..] if dict == pickle.root => Ok(dict),
        _ => {
            let keys: Vec<_> = with_tensors.iter().map(|(key, _)| key).collect();
            Err(invalid!("it holds tensors under {}; save the model's state_dict alone", listing::few(&keys)))
        }
    }
}

/// Where weights are expected, an object that only code could build may be weights of a kind that would be missed.
fn refuse_call(pickle: &Pickle, value: Id) -> Result<()> {
    match pickle.call(value) {
        Some((function, _)) => {
            Err(invalid!("its pickle asks for {function:?}; Skein reads only tensors, and runs no code"))
        }
        None => Ok(()),
    }
}

/// The storage, offset, shape and strides of a tensor or a `Parameter`.
fn tensor_arguments(pickle: &Pickle, value: Id) -> Option<&[Id]> {
    let (function, arguments) = match pickle.call(value)? {
        ("torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state", [tensor, ..]) => {
            pickle.call(*tensor)?
        }
        ("torch._tensor._rebuild_from_type_v2", [function, _class, arguments, ..]) => {
            (pickle.global(*function)?, pickle.items(*arguments))
        }
        call => call,
    };
    function.starts_with("torch._utils._rebuild_tensor").then_some(arguments)
}

/// Where a tensor's values lie in a storage. The offset and the strides count values.
struct View<'a> {
    desc: TensorDesc,
    storage: &'a str,
    offset: usize,
    strides: Vec<usize>,
}

impl<'a> View<'a> {
    fn new(pickle: &'a Pickle, name: &str, arguments: &[Id]) -> Result<Self> {
        let damaged = || invalid!("the .pth archive is damaged: it does not describe tensor {name:?}");
        let sizes = |list: Id| {
            let items = Some(pickle.items(list)).filter(|items| items.len() <= MAX_AXES)?;
            items.iter().map(|&item| pickle.size(item)).collect::<Option<Vec<_>>>()
        };
        let &[storage, offset, shape, strides, ..] = arguments else { return Err(damaged()) };
        let Object::Persistent(storage) = pickle[storage] else { return Err(damaged()) };
        let &[_, class, key, ..] = pickle.items(storage) else { return Err(damaged()) };
        let dtype = match pickle.global(class).ok_or_else(damaged)? {
            "torch.FloatStorage" => DType::F32,
            "torch.HalfStorage" => DType::F16,
            "torch.BFloat16Storage" => DType::Bf16,
            other => return Err(not_float(name, other)),
        };
        let shape = sizes(shape).ok_or_else(damaged)?;
        Ok(Self {
            storage: pickle.text(key).ok_or_else(damaged)?,
            offset: pickle.size(offset).ok_or_else(damaged)?,
            strides: sizes(strides).filter(|strides| strides.len() == shape.len()).ok_or_else(damaged)?,
            desc: TensorDesc::new(name, dtype, &shape),
        })
    }

    /// A tensor that must be copied takes its bytes out of `budget`.
    fn tensor(self, archive: &Archive, budget: &mut usize) -> Result<Lazy> {
        let length = self.desc.byte_len()?;
        let storage = archive.entry(&format!("data/{}", self.storage))?;
        let size = self.desc.dtype.size();
        let data =
            self.extent().and_then(|values| storage.slice(self.offset.checked_mul(size)?, values.checked_mul(size)?));
        let data = data.ok_or_else(|| self.too_large(length))?;
        if length == 0 || self.is_contiguous() {
            return Lazy::stored(self.desc, data);
        }
        // A few views may read one storage, as the slices of a fused matrix do. Thousands would take hours.
        let cost = length.max(data.len() / 8);
        *budget = budget.checked_sub(cost).ok_or_else(|| self.too_large(length))?;
        let gathered = self.gather(&data.read()?, length);
        Ok(Tensor::new(self.desc, gathered.into())?.into())
    }

    /// How many values of the storage lie between the tensor's first and its last, with both.
    fn extent(&self) -> Option<usize> {
        if self.desc.shape.contains(&0) {
            return Some(0);
        }
        self.axes().try_fold(1usize, |extent, (length, stride)| extent.checked_add((length - 1).checked_mul(stride)?))
    }

    fn is_contiguous(&self) -> bool {
        let mut expected = 1;
        for (length, stride) in self.axes().rev() {
            if length > 1 && stride != expected {
                return false;
            }
            expected *= length;
        }
        true
    }

    fn gather(&self, data: &[u8], length: usize) -> Vec<u8> {
        let size = self.desc.dtype.size();
        let mut gathered = Vec::with_capacity(length);
        for index in 0..length / size {
            let mut rest = index;
            let mut place = 0;
            for (length, stride) in self.axes().rev() {
                place += rest % length * stride;
                rest /= length;
            }
            gathered.extend_from_slice(&data[place * size..][..size]);
        }
        gathered
    }

    /// Each axis's length and stride.
    fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> {
        self.desc.shape.iter().copied().zip(self.strides.iter().copied())
    }

    fn too_large(&self, length: usize) -> Error {
        invalid!("the .pth archive is damaged: tensor {} needs {length} bytes, which its storage lacks", self.desc)
    }
}
