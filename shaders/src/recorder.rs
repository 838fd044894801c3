//! Collects a step's commands, for as few submissions as their work allows. Every shader has the same five bindings,
//! and all that differs between steps is in the tables. So a dispatch's bind group is made once, and found again by
//! what it holds.

use std::collections::HashMap;
use std::mem;
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use bytemuck::Pod;
use skein_model::Result;
use wgpu::{BindGroup, Buffer, BufferBindingType, CommandEncoder, ComputePipeline};

use crate::Gpu;
use crate::gpu::ready;
use crate::wgsl::Shader;

/// The longest wait for the device. A step is never waited for, but polled.
const PATIENCE: Duration = Duration::from_secs(600);
const MAX_WAITING: usize = 256;

pub(crate) struct Recorder {
    gpu: Arc<Gpu>,
    layout: wgpu::BindGroupLayout,
    tables: Buffer,
    scratch: Buffer,
    /// For a dispatch that has no weights, and for one that has no state.
    unused: [Buffer; 2],
    /// Those of the device's that this engine has used. Finding one here takes no lock.
    pipelines: HashMap<Shader, ComputePipeline>,
    bind_groups: HashMap<(Vec<u8>, Buffer, Buffer), BindGroup>,
    dispatches: Vec<Dispatch>,
    /// The most work of one submission, as `pace.rs` counts it.
    work_limit: usize,
    /// The work that was recorded since the step began, and since the last submission or cut.
    step_work: usize,
    uncut_work: usize,
    encoder: Option<CommandEncoder>,
    /// The calls of `record` since the last submission.
    waiting: usize,
}

struct Dispatch {
    pipeline: ComputePipeline,
    bind_group: BindGroup,
    grid: [u32; 3],
    /// Whether what came before is to be submitted first.
    follows_cut: bool,
}

/// What a dispatch binds beside its parameters, the tables and the scratch buffers.
#[derive(Clone, Copy, Default)]
pub(crate) struct Bound<'a> {
    pub(crate) weights: Option<&'a Buffer>,
    pub(crate) states: Option<&'a Buffer>,
}

impl Recorder {
    pub(crate) fn new(gpu: Arc<Gpu>, tables: Buffer, scratch: Buffer) -> Self {
        let [read, write] = [true, false].map(|read_only| BufferBindingType::Storage { read_only });
        let entry = |(ty, binding)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
            count: None,
        };
        let types = [read, read, write, read, write];
        let entries: Vec<_> = types.into_iter().zip(0..).map(entry).collect();
        Self {
            layout: gpu
                .device
                .create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries }),
            tables,
            scratch,
            unused: [(); 2].map(|()| gpu.storage("unused", 0)),
            pipelines: HashMap::new(),
            bind_groups: HashMap::new(),
            dispatches: Vec::new(),
            work_limit: usize::MAX,
            step_work: 0,
            uncut_work: 0,
            encoder: None,
            waiting: 0,
            gpu,
        }
    }

    /// Takes up the adapter's present limit. Before the first step there is none.
    pub(crate) fn begin_step(&mut self) {
        self.work_limit = self.gpu.pace.limit();
        self.step_work = 0;
    }

    pub(crate) fn work_limit(&self) -> usize {
        self.work_limit
    }

    pub(crate) fn step_work(&self) -> usize {
        self.step_work
    }

    /// Counts the work of the dispatch that was recorded last. If that passes the limit, it begins a new submission.
    pub(crate) fn count_work(&mut self, work: usize) {
        self.step_work += work;
        self.uncut_work += work;
        if self.uncut_work > self.work_limit
            && let Some(last) = self.dispatches.last_mut()
        {
            last.follows_cut = true;
            self.uncut_work = work;
        }
        #[cfg(test)]
        if self.work_limit < usize::MAX {
            self.gpu.pace.largest.fetch_max(self.uncut_work, std::sync::atomic::Ordering::Relaxed);
        }
    }

    pub(crate) fn dispatch(
        &mut self,
        shader: &Shader,
        parameters: &impl Pod,
        bound: Bound<'_>,
        grid: [usize; 3],
    ) -> Result<()> {
        let pipeline = match self.pipelines.get(shader) {
            Some(pipeline) => pipeline.clone(),
            None => self.compile(shader)?,
        };
        let (weights, states) = (bound.weights.unwrap_or(&self.unused[0]), bound.states.unwrap_or(&self.unused[1]));
        let key = (bytemuck::bytes_of(parameters).to_vec(), weights.clone(), states.clone());
        let bind_group = self.bind_groups.entry(key).or_insert_with_key(|(bytes, weights, states)| {
            let parameters = self.gpu.storage("parameters", bytes.len());
            self.gpu.queue.write_buffer(&parameters, 0, bytes);
            let buffers = [&parameters, &self.tables, &self.scratch, weights, states].into_iter().zip(0..);
            let entry =
                |(buffer, binding)| wgpu::BindGroupEntry { binding, resource: Buffer::as_entire_binding(buffer) };
            let entries: Vec<_> = buffers.map(entry).collect();
            let descriptor = wgpu::BindGroupDescriptor { label: None, layout: &self.layout, entries: &entries };
            self.gpu.device.create_bind_group(&descriptor)
        });
        let grid = grid.map(|groups| groups as u32);
        self.dispatches.push(Dispatch { pipeline, bind_group: bind_group.clone(), grid, follows_cut: false });
        Ok(())
    }

    /// Drops the bind groups of weights that have gone, since they would keep that memory.
    pub(crate) fn forget(&mut self, gone: &[Buffer]) {
        self.bind_groups.retain(|(_, weights, _), _| !gone.contains(weights));
    }

    /// Drops the dispatches that are not yet encoded. Their pipelines and bind groups stay.
    pub(crate) fn discard(&mut self) {
        self.dispatches.clear();
        self.uncut_work = 0;
    }

    /// Records commands that may have to wait long for a step to take them along. Many are submitted by themselves.
    pub(crate) fn record(&mut self, commands: impl FnOnce(&mut CommandEncoder)) -> Result<()> {
        commands(self.encoder());
        self.waiting += 1;
        if self.waiting < MAX_WAITING { Ok(()) } else { self.gpu.clone().checked(|| self.finish()) }
    }

    /// For commands that follow all that has been recorded.
    pub(crate) fn encoder(&mut self) -> &mut CommandEncoder {
        let new_encoder = || self.gpu.device.create_command_encoder(&Default::default());
        let encoder = self.encoder.get_or_insert_with(new_encoder);
        for run in self.dispatches.chunk_by(|_, next| !next.follows_cut) {
            if run[0].follows_cut {
                self.gpu.queue.submit([mem::replace(encoder, new_encoder()).finish()]);
            }
            let mut pass = encoder.begin_compute_pass(&Default::default());
            for Dispatch { pipeline, bind_group, grid: [x, y, z], .. } in run {
                pass.set_pipeline(pipeline);
                pass.set_bind_group(0, bind_group, &[]);
                pass.dispatch_workgroups(*x, *y, *z);
            }
        }
        self.dispatches.clear();
        encoder
    }

    /// The queue's own writes come before the commands of the submission that follows them.
    pub(crate) fn submit(&mut self) -> Option<wgpu::SubmissionIndex> {
        self.encoder();
        self.waiting = 0;
        self.uncut_work = 0;
        self.gpu.queue.submit(self.encoder.take().map(CommandEncoder::finish))
    }

    /// Submits, and waits for the device.
    pub(crate) fn finish(&mut self) -> Result<()> {
        let submission_index = self.submit();
        self.gpu.poll(wgpu::PollType::Wait { submission_index, timeout: Some(PATIENCE) })
    }

    fn compile(&mut self, shader: &Shader) -> Result<ComputePipeline> {
        let mut shared = self.gpu.pipelines.lock().unwrap_or_else(PoisonError::into_inner);
        if !shared.contains_key(shader) {
            shared.insert(shader.clone(), self.gpu.checked(|| Ok(self.create_pipeline(shader)))?);
        }
        self.pipelines.insert(shader.clone(), shared[shader].clone());
        Ok(shared[shader].clone())
    }

    fn create_pipeline(&self, shader: &Shader) -> ComputePipeline {
        tracing::debug!("compiling {shader:?}");
        let (device, label) = (&self.gpu.device, Some(shader.name));
        let source = wgpu::ShaderSource::Wgsl(shader.clone().with(self.gpu.features.constants()).source().into());
        // SAFETY: every loop ends, no divisor is zero, and the indices follow from a step that has been validated.
        #[allow(unsafe_code)]
        let module = unsafe {
            let checks = wgpu::ShaderRuntimeChecks::unchecked();
            device.create_shader_module_trusted(wgpu::ShaderModuleDescriptor { label, source }, checks)
        };
        for message in ready(module.get_compilation_info()).messages {
            tracing::error!("{shader:?}: {}", message.message);
        }
        let layout =
            wgpu::PipelineLayoutDescriptor { label, bind_group_layouts: &[Some(&self.layout)], immediate_size: 0 };
        device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&device.create_pipeline_layout(&layout)),
            module: &module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: false,
            },
            cache: None,
        })
    }
}

/// A buffer is freed only once the device is seen to be done with it, and the next engine may need the room.
impl Drop for Recorder {
    fn drop(&mut self) {
        self.discard();
        if !std::thread::panicking() {
            let _ = self.finish();
        }
    }
}
