//! What goes to the device before a pass and comes back after it, through pinned memory, so that the host never waits.
//! Each step in flight has a lane of its own.

use std::collections::VecDeque;
use std::ops::Range;

use skein_model::engine::{Batch, Buffer, Finished, Layout, Sampled};
use skein_model::{Error, Result};

use super::driver::{Event, Pinned, Stream};
use super::scratch::{Scratch, stride};
use super::tables::Tables;

pub(super) struct Transfers {
    idle: Vec<Lane>,
    busy: VecDeque<Lane>,
}

struct Lane {
    tables: Pinned,
    /// The sampler writes here directly.
    results: Pinned,
    logit_rows: usize,
    /// The batch's inputs, and later its outputs. It grows to the largest batch so far.
    rows: Pinned,
    outputs: Vec<(Buffer, Range<usize>)>,
    done: Event,
}

impl Transfers {
    pub(super) fn new(depth: usize, layout: &Layout) -> Result<Self> {
        let lane = |_| {
            Ok(Lane {
                tables: Pinned::new(Tables::bytes(layout))?,
                results: Pinned::new(size_of::<Sampled>() * layout.capacity.logit_rows)?,
                logit_rows: 0,
                rows: Pinned::new(0)?,
                outputs: Vec::new(),
                done: Event::new()?,
            })
        };
        Ok(Self { idle: (0..depth).map(lane).collect::<Result<_>>()?, busy: VecDeque::new() })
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
        let input_bytes: usize = batch.inputs.iter().map(|(_, tensor)| tensor.bytes().len()).sum();
        let output_bytes = batch.outputs.iter().map(|(buffer, rows)| rows.len() * row_bytes(*buffer)).sum();
        let needed = input_bytes.max(output_bytes);
        if lane.rows.len() < needed {
            lane.rows = Pinned::new(needed.next_power_of_two())?;
        }
        let mut offset = 0;
        for (buffer, tensor) in batch.inputs {
            let bytes = tensor.bytes();
            lane.rows.bytes()[offset..][..bytes.len()].copy_from_slice(bytes);
            stream.copy(scratch.address(*buffer), lane.rows.address() + offset as u64, bytes.len())?;
            offset += bytes.len();
        }
        Ok(())
    }

    pub(super) fn end(&mut self, stream: &Stream, scratch: &Scratch) -> Result<()> {
        let lane = self.busy.push_back_mut(self.idle.pop().ok_or_else(no_lane)?);
        let mut to = lane.rows.address();
        for (buffer, rows) in &lane.outputs {
            let from = scratch.address(*buffer) + (rows.start * row_bytes(*buffer)) as u64;
            let bytes = rows.len() * row_bytes(*buffer);
            stream.copy(to, from, bytes)?;
            to += bytes as u64;
        }
        stream.mark(&lane.done)
    }

    pub(super) fn poll(&mut self) -> Result<Option<Finished>> {
        let is_done = self.busy.front().map_or(Ok(false), |lane| lane.done.has_passed())?;
        let Some(mut lane) = self.busy.pop_front_if(|_| is_done) else { return Ok(None) };
        let sampled = bytemuck::cast_slice(lane.results.bytes())[..lane.logit_rows].to_vec();
        let mut values: &[f32] = bytemuck::cast_slice(lane.rows.bytes());
        let mut outputs = Vec::new();
        for (buffer, rows) in &lane.outputs {
            let padded = values.split_off(..rows.len() * stride(*buffer)).unwrap_or_default();
            let rows: Vec<_> = padded.chunks(stride(*buffer)).map(|row| &row[..buffer.width]).collect();
            outputs.push(rows.concat());
        }
        self.idle.push(lane);
        Ok(Some(Finished { sampled, outputs }))
    }
}

/// Of an f32 buffer.
fn row_bytes(buffer: Buffer) -> usize {
    4 * stride(buffer)
}

fn no_lane() -> Error {
    Error::Failed("too many steps are in flight on the GPU".into())
}
