//! Owners of the driver's objects. They use the context that is bound to their thread, and only pinned memory leaves it.
//!
//! Device addresses are plain numbers here. Keeping them inside their allocations is the launchers' job.

use std::cell::Cell;
use std::ffi::c_void;
use std::{mem, ptr, slice};

use bytemuck::Pod;
use cudarc::driver::sys::{self, CUresult};
use skein_model::{Error, Result};

pub(super) type Address = u64;

/// Calls the driver, and names the call if it fails.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        // SAFETY: callers pass live handles, and host pointers that are valid for the call.
        let code = unsafe { cudarc::driver::sys::$function($($argument),*) };
        $crate::cuda::driver::check(code, stringify!($function))
    }};
}
pub(super) use call;

pub(super) fn check(code: CUresult, function: &str) -> Result<()> {
    match code {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::Failed(format!(
            "the GPU is out of memory ({function}); if others use it too, pass a lower --memory"
        ))),
        code => Err(Error::Failed(format!("{function} failed with {code:?}"))),
    }
}

/// Device memory.
pub(crate) struct Memory(Address);

impl Memory {
    pub(super) fn new(bytes: usize) -> Result<Self> {
        let mut address = 0;
        call!(cuMemAlloc_v2(&mut address, bytes.max(1))).map(|()| Self(address))
    }

    pub(super) fn address(&self) -> Address {
        self.0
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let _ = call!(cuMemFree_v2(self.0));
    }
}

/// Host memory that the device can reach, at the same address. Its owner must not touch it while the device may.
pub(super) struct Pinned {
    start: *mut c_void,
    len: usize,
}

impl Pinned {
    pub(super) fn new(len: usize) -> Result<Self> {
        let mut start = ptr::null_mut();
        call!(cuMemHostAlloc(&mut start, len.max(1), 0))?;
        // SAFETY: that many bytes were just allocated.
        unsafe { start.write_bytes(0, len) };
        Ok(Self { start, len })
    }

    pub(super) fn address(&self) -> Address {
        self.start as Address
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the allocation has `len` initialised bytes, and is borrowed through `self`.
        unsafe { slice::from_raw_parts_mut(self.start.cast(), self.len) }
    }
}

// SAFETY: it is ordinary memory of the process, with one owner.
unsafe impl Send for Pinned {}

impl AsRef<[u8]> for Pinned {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: as in `bytes`.
        unsafe { slice::from_raw_parts(self.start.cast(), self.len) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let _ = call!(cuMemFreeHost(self.start));
    }
}

#[derive(Clone, Copy)]
pub(super) struct Kernel(pub(super) sys::CUfunction);

/// The size of a launch.
pub(super) struct Grid {
    pub(super) blocks: [usize; 3],
    pub(super) threads: usize,
    pub(super) shared_bytes: usize,
    /// How many blocks along x run together, and can reach each other's shared memory. More than 1 needs clusters.
    pub(super) cluster: usize,
}

impl Grid {
    pub(super) fn new(blocks: usize, threads: usize) -> Self {
        Self { blocks: [blocks, 1, 1], threads, shared_bytes: 0, cluster: 1 }
    }
}

pub(super) struct Stream {
    handle: sys::CUstream,
    can_overlap: bool,
    /// Whether a kernel is the last thing in the stream. Only then may the next one start before that has finished.
    follows_kernel: Cell<bool>,
}

impl Stream {
    pub(super) fn new(can_overlap: bool) -> Result<Self> {
        let mut handle = ptr::null_mut();
        call!(cuStreamCreate(&mut handle, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
        Ok(Self { handle, can_overlap, follows_kernel: Cell::new(false) })
    }

    /// Launches a kernel whose one parameter has the layout of `P`.
    pub(super) fn launch<P>(&self, kernel: Kernel, grid: Grid, parameter: &P) -> Result<()> {
        use sys::CUlaunchAttributeID::*;
        let mut attributes = Vec::new();
        // SAFETY: an attribute is plain data, for which zeros are valid.
        let attribute = |id| sys::CUlaunchAttribute { id, ..unsafe { mem::zeroed() } };
        if self.follows_kernel.replace(true) && self.can_overlap {
            let overlap = attributes.push_mut(attribute(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION));
            overlap.value.programmaticStreamSerializationAllowed = 1;
        }
        if grid.cluster > 1 {
            let value = &mut attributes.push_mut(attribute(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)).value;
            (value.clusterDim.x, value.clusterDim.y, value.clusterDim.z) = (grid.cluster as u32, 1, 1);
        }
        let [x, y, z] = grid.blocks.map(|blocks| blocks as u32);
        let config = sys::CUlaunchConfig {
            gridDimX: x,
            gridDimY: y,
            gridDimZ: z,
            blockDimX: grid.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: grid.shared_bytes as u32,
            hStream: self.handle,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        let mut parameters = [ptr::from_ref(parameter).cast_mut().cast::<c_void>()];
        call!(cuLaunchKernelEx(&config, kernel.0, parameters.as_mut_ptr(), ptr::null_mut()))
    }

    /// Copies from ordinary memory, which the driver has read by the time that this returns.
    pub(super) fn upload<T: Pod>(&self, to: Address, values: &[T]) -> Result<()> {
        call!(cuMemcpyHtoDAsync_v2(to, values.as_ptr().cast(), size_of_val(values), self.fenced()))
    }

    /// Waits for all earlier work, and copies to ordinary memory.
    pub(super) fn download<T: Pod>(&self, from: Address, count: usize) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); count];
        call!(cuMemcpyDtoHAsync_v2(values.as_mut_ptr().cast(), from, count * size_of::<T>(), self.fenced()))?;
        self.drain().map(|()| values)
    }

    /// Copies between device and pinned memory, without waiting.
    pub(super) fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        call!(cuMemcpyAsync(to, from, bytes, self.fenced()))
    }

    /// `bytes` is a multiple of 4.
    pub(super) fn zero(&self, at: Address, bytes: usize) -> Result<()> {
        call!(cuMemsetD32Async(at, 0, bytes / 4, self.fenced()))
    }

    pub(super) fn mark(&self, event: &Event) -> Result<()> {
        call!(cuEventRecord(event.0, self.fenced()))
    }

    pub(super) fn drain(&self) -> Result<()> {
        call!(cuStreamSynchronize(self.fenced()))
    }

    /// Other workers' threads go on using the context meanwhile.
    pub(super) fn begin_recording(&self) -> Result<()> {
        call!(cuStreamBeginCapture_v2(self.fenced(), sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED))
    }

    pub(super) fn end_recording(&self) -> Result<Graph> {
        let (mut recording, mut graph) = (ptr::null_mut(), ptr::null_mut());
        call!(cuStreamEndCapture(self.fenced(), &mut recording))?;
        let built = call!(cuGraphInstantiateWithFlags(&mut graph, recording, 0)).map(|()| Graph(graph));
        call!(cuGraphDestroy(recording)).and(built)
    }

    pub(super) fn replay(&self, graph: &Graph) -> Result<()> {
        call!(cuGraphLaunch(graph.0, self.fenced()))
    }

    /// Makes the next kernel start only when all before it have finished.
    ///
    /// A multiprocessor divides its memory between shared memory and L1 only while it is idle. So a kernel that overlaps
    /// a large matmul has hardly any L1, where its loads would wait for their data, and cannot keep memory busy.
    pub(super) fn fence(&self) {
        self.follows_kernel.set(false);
    }

    /// The handle, for work that the next kernel must not overlap.
    pub(super) fn fenced(&self) -> sys::CUstream {
        self.fence();
        self.handle
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.drain();
        let _ = call!(cuStreamDestroy_v2(self.handle));
    }
}

pub(super) struct Event(sys::CUevent);

impl Event {
    pub(super) fn new() -> Result<Self> {
        let mut event = ptr::null_mut();
        call!(cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)).map(|()| Self(event))
    }

    pub(super) fn has_passed(&self) -> Result<bool> {
        // SAFETY: the event is live.
        match unsafe { sys::cuEventQuery(self.0) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            code => check(code, "a step on the GPU").map(|()| true),
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let _ = call!(cuEventDestroy_v2(self.0));
    }
}

pub(super) struct Graph(sys::CUgraphExec);

impl Drop for Graph {
    fn drop(&mut self) {
        let _ = call!(cuGraphExecDestroy(self.0));
    }
}
