//! Checkpoints that tests make for themselves.

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use skein_model::{Checkpoint, TensorDesc, Weights};
use tempfile::NamedTempFile;

pub(crate) fn tiny() -> Checkpoint {
    Checkpoint::open("tiny").unwrap()
}

/// The built-in model's id for a byte.
pub(crate) fn ids(text: &str) -> Vec<u32> {
    text.bytes().map(|byte| u32::from(byte) + 1).collect()
}

/// The built-in model as an f32 file, after `change` has seen each tensor.
pub(crate) fn changed_tiny(change: impl Fn(&str, &mut [f32])) -> NamedTempFile {
    changed(&tiny(), |desc, values| change(&desc.name, values))
}

/// A model of the built-in one's shape, whose every layer differs from it and from those of other numbers.
pub(crate) fn fine_tune(number: u8) -> NamedTempFile {
    changed_tiny(|name, values| {
        if name.ends_with("att.output.weight") {
            values.iter_mut().for_each(|value| *value *= 1. + f32::from(number) / 8.);
        }
    })
}

pub(crate) fn changed(model: &Checkpoint, change: impl Fn(&mut TensorDesc, &mut Vec<f32>)) -> NamedTempFile {
    let mut tensors = Vec::new();
    for mut desc in model.describe() {
        let mut values = model.read(&desc.name, 0..desc.shape[0]).unwrap().to_f32();
        if desc.name.ends_with("r_k") || desc.name.ends_with("time_faaaa") {
            desc.shape = vec![model.shape().heads(), model.shape().head_size];
        }
        change(&mut desc, &mut values);
        tensors.push((desc, values));
    }
    let views = tensors.iter().map(|(desc, values)| {
        (&desc.name, TensorView::new(Dtype::F32, desc.shape.clone(), bytemuck::cast_slice(values)).unwrap())
    });
    file_with(&safetensors::serialize(views, None).unwrap())
}

pub(crate) fn file_with(bytes: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    file
}

pub(crate) fn path(file: &NamedTempFile) -> &str {
    file.path().to_str().unwrap()
}
