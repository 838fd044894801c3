//! Tensors as chunked messages.

use skein_model::{Recycler, Tensor, TensorDesc};
use tonic::{Status, Streaming};

use super::{DType, TensorChunk, TensorHeader, status_of};

/// A chunk is copied several times on each side of a link, so it should stay in a core's cache.
const CHUNK_BYTES: usize = 128 << 10;
const MAX_AXES: usize = 4;
const MAX_NAME_BYTES: usize = 256;

/// Cuts a tensor into messages, which share its bytes.
pub fn chunks(tensor: &Tensor) -> impl Iterator<Item = TensorChunk> + use<> {
    let mut header = Some(TensorHeader::from(tensor.desc()));
    let bytes = tensor.bytes().clone();
    (0..bytes.len()).step_by(CHUNK_BYTES).map(move |start| TensorChunk {
        header: header.take(),
        data: bytes.slice(start..bytes.len().min(start + CHUNK_BYTES)),
    })
}

impl From<&TensorDesc> for TensorHeader {
    fn from(TensorDesc { name, dtype, shape }: &TensorDesc) -> Self {
        let shape = shape.iter().map(|&axis| axis as u64).collect();
        Self { name: name.clone(), dtype: DType::from(Some(*dtype)).into(), shape }
    }
}

/// Reads a stream of whole tensors, of at most `budget` bytes in all.
pub async fn receive(mut chunks: Streaming<TensorChunk>, budget: usize) -> Result<Vec<Tensor>, Status> {
    let (mut assembler, mut tensors) = (Assembler::new(budget), Vec::new());
    while let Some(chunk) = chunks.message().await? {
        tensors.extend(assembler.push(chunk)?);
    }
    assembler.finish().map(|()| tensors)
}

/// Puts tensors together from their chunks, checking each chunk as it arrives.
pub struct Assembler {
    /// How many more bytes the sender may announce.
    budget: usize,
    open: Option<(TensorDesc, Vec<u8>)>,
    buffers: Recycler<Vec<u8>>,
}

impl Assembler {
    /// An assembler for tensors of at most `budget` bytes in all.
    pub fn new(budget: usize) -> Self {
        Self::with_buffers(budget, Recycler::default())
    }

    /// One of many in a row, which use the same memory again.
    pub fn with_buffers(budget: usize, buffers: Recycler<Vec<u8>>) -> Self {
        Self { budget, open: None, buffers }
    }

    /// Takes the next chunk, and gives the tensor that it completes.
    pub fn push(&mut self, chunk: TensorChunk) -> Result<Option<Tensor>, Status> {
        let (desc, mut bytes) = match chunk.header {
            Some(header) => {
                self.finish()?;
                (self.admit(header)?, Vec::new())
            }
            None => self.open.take().ok_or_else(|| Status::invalid_argument("a tensor's first chunk has no header"))?,
        };
        let missing = desc.byte_len().map_err(status_of)? - bytes.len();
        if !(1..=missing).contains(&chunk.data.len()) {
            let message = format!("tensor {desc} needs {missing} more bytes, but its chunk has {}", chunk.data.len());
            return Err(Status::invalid_argument(message));
        }
        if bytes.is_empty() && chunk.data.len() == missing {
            return Tensor::new(desc, chunk.data).map(Some).map_err(status_of);
        }
        if bytes.is_empty() {
            bytes = self.buffers.take().unwrap_or_default();
            bytes.clear();
            bytes.reserve_exact(missing);
        }
        bytes.extend_from_slice(&chunk.data);
        if chunk.data.len() == missing {
            return Tensor::new(desc, self.buffers.lend(bytes)).map(Some).map_err(status_of);
        }
        self.open = Some((desc, bytes));
        Ok(None)
    }

    /// Fails if a tensor is unfinished.
    pub fn finish(&self) -> Result<(), Status> {
        match &self.open {
            Some((desc, bytes)) => {
                Err(Status::invalid_argument(format!("tensor {desc} ends after {} bytes", bytes.len())))
            }
            None => Ok(()),
        }
    }

    fn admit(&mut self, header: TensorHeader) -> Result<TensorDesc, Status> {
        if header.name.len() > MAX_NAME_BYTES || header.shape.len() > MAX_AXES {
            let message = format!("a tensor has at most {MAX_AXES} axes, and a name of at most {MAX_NAME_BYTES} bytes");
            return Err(Status::invalid_argument(message));
        }
        let unknown = || Status::invalid_argument(format!("tensor {:?} has no known type", header.name));
        let dtype = header.dtype().known().ok_or_else(unknown)?;
        let shape = header.shape.iter().map(|&axis| usize::try_from(axis).unwrap_or(usize::MAX)).collect();
        let desc = TensorDesc { name: header.name, dtype, shape };
        let too_large =
            || Status::invalid_argument(format!("tensor {desc} is larger than the {} bytes expected", self.budget));
        self.budget = self.budget.checked_sub(desc.byte_len().map_err(status_of)?).ok_or_else(too_large)?;
        Ok(desc)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tensor(values: usize) -> Tensor {
        Tensor::from_f32("x", &[values], (0..values).map(|value| value as f32).collect()).unwrap()
    }

    fn assemble(chunks: Vec<TensorChunk>) -> Result<Vec<Tensor>, Status> {
        let mut assembler = Assembler::new(3 << 20);
        let tensors =
            chunks.into_iter().filter_map(|chunk| assembler.push(chunk).transpose()).collect::<Result<_, _>>()?;
        assembler.finish().map(|()| tensors)
    }

    #[test]
    fn large_and_small_tensors_arrive_whole() {
        let tensors = [tensor(75_000), tensor(3)];
        let sent: Vec<_> = tensors.iter().flat_map(chunks).collect();
        assert_eq!(sent.len(), 4);
        assert_eq!(assemble(sent).unwrap(), tensors);
    }

    #[test]
    fn malformed_messages_are_named() {
        let refused = |change: fn(&mut Vec<TensorChunk>), cause: &str| {
            let mut sent = chunks(&tensor(75_000)).collect();
            change(&mut sent);
            let error = assemble(sent).unwrap_err();
            assert!(error.message().contains(cause), "{error}");
        };
        refused(|sent| sent[0].header = None, "no header");
        refused(|sent| sent.truncate(2), "ends after 262144 bytes");
        refused(|sent| sent[1] = sent[0].clone(), "ends after 131072 bytes");
        refused(|sent| sent[2] = sent[1].clone(), "needs 37856 more bytes");
        refused(|sent| sent[1].data.clear(), "its chunk has 0");
        refused(|sent| sent[0].header.as_mut().unwrap().dtype = 99, "no known type");
        refused(|sent| sent[0].header.as_mut().unwrap().shape = vec![1 << 30], "larger than");
        refused(|sent| sent[0].header.as_mut().unwrap().shape = vec![u64::MAX, 9], "too large to exist");
    }
}
