//! An adapter, opened with the features that the shaders will use.

use std::collections::HashMap;
use std::fmt;
use std::pin::pin;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, Waker};

use skein_model::{Error, Result};
use wgpu::{DeviceType, ErrorFilter};

use crate::features::{Features, Path};
use crate::pace::Pace;
use crate::wgsl::Shader;

/// Engines share it, and with it every pipeline.
pub struct Gpu {
    pub(crate) adapter: wgpu::Adapter,
    pub(crate) device: wgpu::Device,
    pub(crate) queue: wgpu::Queue,
    pub(crate) features: Features,
    pub(crate) pace: Pace,
    pub(crate) pipelines: Mutex<HashMap<Shader, wgpu::ComputePipeline>>,
    /// Why the device can no longer be used.
    failure: Arc<OnceLock<String>>,
}

/// How much of an adapter to use.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Options {
    /// Accepts an adapter that computes on the CPU.
    pub allow_software: bool,
    /// Needs this path, and uses none that comes after it. Otherwise all that the adapter has is used.
    pub path: Option<Path>,
    /// Binds no more bytes than this, so that small models are split as large ones are.
    pub binding_limit: Option<usize>,
}

impl Gpu {
    /// `index` counts the adapters, with cards first and those that compute on the CPU last.
    pub fn open(index: usize, options: Options) -> Result<Self> {
        let mut adapters = adapters();
        match adapters.len() {
            0 => return Err(Error::Failed("WGPU finds no adapter with a Vulkan driver".into())),
            count if index >= count => {
                return Err(Error::Invalid(format!("there is no adapter {index}: WGPU has {count}, numbered from 0")));
            }
            _ => {}
        }
        let adapter = adapters.swap_remove(index);
        let name = adapter.get_info().name;
        let mut limits = adapter.limits();
        if options.path == Some(Path::Portable) {
            let wgpu::Limits { max_buffer_size, max_storage_buffer_binding_size, .. } = limits;
            limits = limits.or_worse_values_from(&wgpu::Limits::defaults());
            limits = wgpu::Limits { max_buffer_size, max_storage_buffer_binding_size, ..limits };
        }
        let features = Features::of(&adapter, &limits, options);
        if features.is_software && !options.allow_software {
            return Err(Error::Failed(format!("WGPU's adapter {name} is no GPU")));
        }
        if let Some(path) = options.path.filter(|&path| !features.paths().any(|usable| usable == path)) {
            return Err(Error::Failed(format!("{name} has no {path} that the shaders can use")));
        }

        let descriptor = wgpu::DeviceDescriptor {
            required_features: features.required(),
            required_limits: limits,
            // SAFETY: of these features, only cooperative matrices are asked for, which see only our own shaders.
            #[allow(unsafe_code)]
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        let (device, queue) = ready(adapter.request_device(&descriptor))
            .map_err(|error| Error::Failed(format!("WGPU cannot open {name}: {error}")))?;
        let failure = Arc::new(OnceLock::new());
        let (on_loss, on_error) = (failure.clone(), failure.clone());
        device.set_device_lost_callback(move |_, why| drop(on_loss.set(format!("the device was lost ({why})"))));
        device.on_uncaptured_error(Arc::new(move |error| drop(on_error.set(error.to_string()))));
        Ok(Self { adapter, device, queue, features, pace: Pace::default(), pipelines: Mutex::default(), failure })
    }

    /// How many adapters there are, with those that compute in software.
    pub fn count() -> usize {
        adapters().len()
    }

    /// Whether it has memory of its own.
    pub(crate) fn is_card(&self) -> bool {
        !matches!(self.adapter.get_info().device_type, DeviceType::Cpu | DeviceType::IntegratedGpu)
    }

    /// Turns what goes wrong on the device during `work` into its error, and leaves other engines unharmed.
    pub(crate) fn checked<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.check_alive()?;
        let filters = [ErrorFilter::OutOfMemory, ErrorFilter::Internal, ErrorFilter::Validation];
        let [memory, internal, validation] = filters.map(|filter| self.device.push_error_scope(filter));
        let result = work();
        // Running out of memory makes all that follows invalid, so it is the cause to name.
        match [validation, internal, memory].map(|scope| ready(scope.pop())) {
            [.., Some(_)] => Err(Error::Failed("the GPU ran out of memory; lower --memory or --slots".into())),
            [_, Some(error), _] | [Some(error), ..] => Err(Error::Failed(format!("WGPU failed: {error}"))),
            _ => result,
        }
    }

    /// Runs the callbacks of the work that has finished.
    pub(crate) fn poll(&self, how: wgpu::PollType) -> Result<()> {
        self.check_alive()?;
        self.device.poll(how).map_err(|error| Error::Failed(format!("WGPU failed: {error}")))?;
        self.check_alive()
    }

    fn check_alive(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |why| Err(Error::Failed(format!("WGPU failed: {why}"))))
    }

    /// Zeros that shaders may bind, and that may be copied to and from.
    pub(crate) fn storage(&self, label: &str, bytes: usize) -> wgpu::Buffer {
        use wgpu::BufferUsages as Usages;
        self.buffer(label, bytes, Usages::STORAGE | Usages::COPY_SRC | Usages::COPY_DST)
    }

    pub(crate) fn buffer(&self, label: &str, bytes: usize, usage: wgpu::BufferUsages) -> wgpu::Buffer {
        let (label, size) = (Some(label), bytes.max(1).next_multiple_of(16) as u64);
        self.device.create_buffer(&wgpu::BufferDescriptor { label, size, usage, mapped_at_creation: false })
    }

    /// Fails unless one binding can hold that many bytes.
    pub(crate) fn check_binding(&self, what: &str, bytes: usize) -> Result<()> {
        let limit = self.features.binding_limit;
        if bytes <= limit {
            return Ok(());
        }
        Err(Error::Invalid(format!("{what} would take {bytes} bytes, but this WGPU adapter binds at most {limit}")))
    }
}

/// The adapter's name, its interface, and the paths in use.
impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let wgpu::AdapterInfo { name, backend, .. } = self.adapter.get_info();
        let paths: Vec<_> = self.features.paths().skip(1).map(|path| path.to_string()).collect();
        let paths = if paths.is_empty() { Path::Portable.to_string() } else { paths.join(", ") };
        let place = if self.features.is_software { ", on the CPU" } else { "" };
        write!(f, "{name} through {backend:?}{place} ({paths})")
    }
}

fn adapters() -> Vec<wgpu::Adapter> {
    // WGPU's own variables still apply, such as WGPU_VALIDATION=1 for the Vulkan validation layers.
    let flags = wgpu::InstanceFlags::empty();
    let descriptor = wgpu::InstanceDescriptor { flags, ..wgpu::InstanceDescriptor::new_without_display_handle() };
    let mut adapters = ready(wgpu::Instance::new(descriptor.with_env()).enumerate_adapters(wgpu::Backends::all()));
    adapters.sort_by_key(|adapter| {
        let kind = adapter.get_info().device_type;
        (kind == DeviceType::Cpu, kind != DeviceType::DiscreteGpu)
    });
    adapters
}

/// Outside a browser, WGPU's futures are finished when they are made.
pub(crate) fn ready<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return output;
        }
    }
}
