//! What goes to the device before a pass and comes back after it, through pinned memory, so that the host never waits.
//! Each step in flight has a lane of its own.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use skein_model::engine::{Batch, Buffer, Finished, Input, Layout, Sampled};
use skein_model::{Error, Recycler, Result};

use super::Gpu;
use super::driver::{Event, Pinned, Stream};
use super::scratch::{Scratch, dtype, row_bytes, stride};
use super::tables::Tables;

pub(super) struct Transfers {
    idle: Vec<Lane>,
    busy: VecDeque<Lane>,
    /// A batch's outputs stay where the device wrote them, until the last message that holds them has been sent.
    downloads: Recycler<Download>,
    gpu: Arc<Gpu>,
}

struct Lane {
    tables: Pinned,
    /// The sampler writes here directly.
    results: Pinned,
    logit_rows: usize,
    /// It grows to the largest batch so far.
    inputs: Pinned,
    outputs: Vec<(Buffer, Range<usize>)>,
    /// Present while a batch with outputs is in flight.
    download: Option<Download>,
    done: Event,
}

/// Pinned memory that any thread may free.
struct Download {
    memory: Pinned,
    gpu: Arc<Gpu>,
}

impl Transfers {
    pub(super) fn new(gpu: Arc<Gpu>, depth: usize, layout: &Layout) -> Result<Self> {
        let lane = |_| {
            Ok(Lane {
                tables: Pinned::new(Tables::bytes(layout))?,
                results: Pinned::new(size_of::<Sampled>() * layout.capacity.logit_rows)?,
                logit_rows: 0,
                inputs: Pinned::new(0)?,
                outputs: Vec::new(),
                download: None,
                done: Event::new()?,
            })
        };
        let idle = (0..depth).map(lane).collect::<Result<_>>()?;
        Ok(Self { idle, busy: VecDeque::new(), downloads: Recycler::default(), gpu })
    }

    pub(super) fn begin(
        &mut self,
        batch: &Batch<'_>,
        stream: &Stream,
        tables: &mut Tables,
        scratch: &Scratch,
        logged: &[u8],
    ) -> Result<()> {
        let lane = self.idle.last_mut().ok_or_else(no_lane)?;
        let packed = tables.pack(batch, lane.results.address(), logged);
        let packed: &[u8] = bytemuck::cast_slice(&packed);
        lane.tables.bytes()[..packed.len()].copy_from_slice(packed);
        stream.copy(tables.address(), lane.tables.address(), packed.len())?;
        lane.logit_rows = batch.logit_rows.len();
        lane.outputs = batch.outputs.to_vec();

        let inputs: Vec<_> = batch.inputs.iter().map(|input| input.rows.bytes_as(dtype(input.buffer))).collect();
        let needed: usize = inputs.iter().map(|bytes| bytes.len()).sum();
        if lane.inputs.len() < needed {
            lane.inputs = Pinned::new(needed.next_power_of_two())?;
        }
        let mut offset = 0;
        for (&Input { buffer, first_row, .. }, bytes) in batch.inputs.iter().zip(inputs) {
            lane.inputs.bytes()[offset..][..bytes.len()].copy_from_slice(&bytes);
            stream.copy(scratch.row_address(buffer, first_row), lane.inputs.address() + offset as u64, bytes.len())?;
            offset += bytes.len();
        }
        Ok(())
    }

    pub(super) fn end(&mut self, stream: &Stream, scratch: &Scratch) -> Result<()> {
        let lane = self.busy.push_back_mut(self.idle.pop().ok_or_else(no_lane)?);
        let needed: usize = lane.outputs.iter().map(|(buffer, rows)| rows.len() * row_bytes(*buffer)).sum();
        if needed > 0 {
            let download = match self.downloads.take() {
                Some(download) if download.memory.len() >= needed => download,
                _ => Download { memory: Pinned::new(needed.next_power_of_two())?, gpu: self.gpu.clone() },
            };
            let mut to = lane.download.insert(download).memory.address();
            for (buffer, rows) in &lane.outputs {
                let bytes = rows.len() * row_bytes(*buffer);
                stream.copy(to, scratch.row_address(*buffer, rows.start), bytes)?;
                to += bytes as u64;
            }
        }
        stream.mark(&lane.done)
    }

    pub(super) fn poll(&mut self) -> Result<Option<Finished>> {
        let is_done = self.busy.front().map_or(Ok(false), |lane| lane.done.has_passed())?;
        let Some(lane) = self.busy.pop_front_if(|_| is_done) else { return Ok(None) };
        let lane = self.idle.push_mut(lane);
        let sampled = bytemuck::cast_slice(lane.results.bytes())[..lane.logit_rows].to_vec();
        let mut bytes = lane.download.take().map(|download| self.downloads.lend(download)).unwrap_or_default();
        let mut outputs = Vec::new();
        for &(buffer, ref rows) in &lane.outputs {
            let own = bytes.split_to(rows.len() * row_bytes(buffer));
            outputs.push(buffer.tensor(dtype(buffer), stride(buffer), own)?);
        }
        Ok(Some(Finished { sampled, outputs }))
    }
}

impl AsRef<[u8]> for Download {
    fn as_ref(&self) -> &[u8] {
        self.memory.as_ref()
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        // The memory is freed after this, which takes the card's context.
        let _ = self.gpu.bind();
    }
}

fn no_lane() -> Error {
    Error::Failed("too many steps are in flight on the GPU".into())
}
