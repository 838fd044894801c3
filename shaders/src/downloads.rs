//! What comes back from the device. Each step in flight has a buffer of its own, so the host never waits to submit.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use skein_model::engine::{Batch, Buffer, Finished, Sampled};
use skein_model::{Error, Result};
use wgpu::{BufferUsages, CommandEncoder};

use crate::Gpu;
use crate::scratch::{Scratch, offset};

#[derive(Default)]
pub(crate) struct Downloads {
    /// Each grows to the largest download that it has served.
    idle: Vec<wgpu::Buffer>,
    batches: VecDeque<Awaited>,
}

struct Awaited {
    download: Download,
    logit_rows: usize,
    outputs: Vec<(Buffer, Range<usize>)>,
}

pub(crate) struct Download {
    buffer: wgpu::Buffer,
    bytes: usize,
    arrived: Arc<OnceLock<Result<(), wgpu::BufferAsyncError>>>,
}

impl Downloads {
    /// Records the copy of a batch's results.
    pub(crate) fn push_batch(&mut self, gpu: &Gpu, encoder: &mut CommandEncoder, scratch: &Scratch, batch: &Batch<'_>) {
        let mut sources = Vec::new();
        for (buffer, rows) in batch.outputs {
            let place = scratch.rows(*buffer);
            sources.push((&scratch.memory, place.row_offset(rows.start), rows.len() * place.row_bytes()));
        }
        // A download is never empty, since its arrival tells that the batch has finished.
        sources.push((&scratch.memory, offset(scratch.results), size_of::<Sampled>() * batch.logit_rows.len().max(1)));
        let download = self.start(gpu, encoder, &sources);
        self.batches.push_back(Awaited {
            download,
            logit_rows: batch.logit_rows.len(),
            outputs: batch.outputs.to_vec(),
        });
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.batches.front().is_some_and(|batch| batch.download.arrived.get().is_none())
    }

    /// The oldest batch's results, if they have arrived.
    pub(crate) fn pop_batch(&mut self, scratch: &Scratch) -> Result<Option<Finished>> {
        let arrived = self.batches.pop_front_if(|batch| batch.download.arrived.get().is_some());
        let Some(Awaited { download, logit_rows, outputs }) = arrived else { return Ok(None) };
        self.take(download, |mut bytes| {
            let mut output = |(buffer, rows): (Buffer, Range<usize>)| {
                let place = scratch.rows(buffer);
                let own = bytes.split_off(..rows.len() * place.row_bytes()).unwrap_or_default();
                buffer.tensor(place.dtype(), place.row_bytes() / place.dtype().size(), own.to_vec().into())
            };
            let outputs = outputs.into_iter().map(&mut output).collect::<Result<_>>()?;
            let sampled = bytemuck::pod_collect_to_vec(&bytes[..size_of::<Sampled>() * logit_rows]);
            Ok(Some(Finished { sampled, outputs }))
        })?
    }

    /// Records copies of some bytes of some buffers, end to end.
    pub(crate) fn start(
        &mut self,
        gpu: &Gpu,
        encoder: &mut CommandEncoder,
        sources: &[(&wgpu::Buffer, u64, usize)],
    ) -> Download {
        let bytes: usize = sources.iter().map(|(.., bytes)| bytes).sum();
        let buffer = self.idle.pop().filter(|buffer| buffer.size() >= bytes as u64).unwrap_or_else(|| {
            gpu.buffer("download", bytes.next_multiple_of(1 << 20), BufferUsages::MAP_READ | BufferUsages::COPY_DST)
        });
        let mut end = 0;
        for &(source, at, bytes) in sources {
            encoder.copy_buffer_to_buffer(source, at, &buffer, end, bytes as u64);
            end += bytes as u64;
        }
        let arrived = Arc::new(OnceLock::new());
        let signal = arrived.clone();
        encoder.map_buffer_on_submit(&buffer, wgpu::MapMode::Read, ..end, move |result| drop(signal.set(result)));
        Download { buffer, bytes, arrived }
    }

    /// Reads a download whose commands have finished.
    pub(crate) fn take<T>(&mut self, download: Download, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
        let failed = |error: &dyn std::error::Error| Error::Failed(format!("WGPU cannot read the device: {error}"));
        // Another engine's thread may be about to run the callback.
        download.arrived.wait().as_ref().map_err(|error| failed(error))?;
        let value = read(&download.buffer.get_mapped_range(..download.bytes as u64).map_err(|error| failed(&error))?);
        download.buffer.unmap();
        self.idle.push(download.buffer);
        Ok(value)
    }
}
