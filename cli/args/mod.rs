//! Options that several commands share.

mod access;
mod limits;
mod model;
mod request;
mod state;
mod units;

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use clap::{Args, ValueEnum};
use skein_coordinator::{Catalog, ClientKey, Config, Keys, ModelSpec};
use skein_model::{Checkpoint, Weights};
use skein_monitor::Monitor;
use skein_proto::transport::Link;
use skein_sdk::Client;
use skein_worker::{BackendChoice, CudaKernels, Device, Simulation};
use tokio::sync::watch;

use crate::local::{Cluster, Workers};
use crate::{models, output};
pub(crate) use access::{AccessArgs, random_key};
pub(crate) use limits::LimitArgs;
pub(crate) use model::{HoldingArgs, ModelArgs, PartArgs, listed};
pub(crate) use request::{Input, InputArgs, RequestArgs, SamplingArgs, constraint, read_stdin, text_or_file};
pub(crate) use state::{SaveArgs, StateArgs, import, read_state, whole_seconds};
pub(crate) use units::{count, seconds, size};

pub(crate) const DEFAULT_ADDRESS: &str = "127.0.0.1:7450";
pub(crate) const DEFAULT_SLOTS: u16 = 256;

const DEMO_NOTE: &str = "This is the built-in demonstration model. It can count (\"Count to 30.\"), add, repeat words, \
    remember your name and tell a story.\nFor a real one, pass --model 1.5b, which downloads 3 GB, or a file or folder.";

#[derive(Args)]
#[command(next_help_heading = "Device")]
pub(crate) struct DeviceArgs {
    /// What to compute on. `auto` takes CUDA, or else says why it takes a GPU through WGPU, or else the CPU
    #[arg(long, value_enum, default_value_t = Backend::Auto)]
    backend: Backend,

    /// Keep CUDA to the instructions and shared memory of a class of card: A100 (sm80) or RTX 50 (sm120)
    #[arg(long, value_enum, value_name = "CLASS", default_value_t = KernelClass::Auto, hide_short_help = true)]
    cuda_kernels: KernelClass,

    /// The index of the GPU
    #[arg(long, value_name = "N", default_value_t = 0)]
    device: usize,

    /// The memory that a worker may fill, such as 20GiB [default: what is free, shared among this process's workers]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory: Option<usize>,

    /// Compute nothing, for testing all else: a list of layer=SECONDS, load=SECONDS, fail=ID and hang=ID
    #[arg(long, value_name = "TIMES", hide_short_help = true)]
    simulate: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Backend {
    Auto,
    Cuda,
    Wgpu,
    Cpu,
}

#[derive(Clone, Copy, ValueEnum)]
enum KernelClass {
    Auto,
    Sm80,
    Sm120,
}

impl DeviceArgs {
    /// Opens the device, and says how many bytes each of that many workers gets. A lone worker knows no model yet.
    pub(crate) fn open(&self, workers: usize, model: Option<&Checkpoint>) -> Result<(Device, u64)> {
        let kernels = self.cuda_kernels();
        let choice = match self.backend {
            Backend::Auto if kernels == CudaKernels::Auto => BackendChoice::Auto,
            // Whoever names a class of CUDA kernels does not mean another back end.
            Backend::Auto | Backend::Cuda => BackendChoice::Cuda(kernels),
            Backend::Wgpu => BackendChoice::WGPU,
            Backend::Cpu => BackendChoice::Cpu,
        };
        let device = match &self.simulate {
            Some(times) => {
                Device::simulated(times.parse::<Simulation>().map_err(|why| anyhow::anyhow!("--simulate: {why}"))?)
            }
            None => Device::open(choice, self.device)?,
        };
        let device = model.map(|model| device.for_model(model.shape())).unwrap_or(device);
        let memory = match self.memory {
            Some(bytes) => bytes as u64,
            None => device.free_memory()? / workers as u64,
        };
        Ok((device, memory))
    }

    /// The flags by which another process opens the same device.
    fn flags(&self, device: &Device) -> Vec<String> {
        match &self.simulate {
            Some(times) => vec![format!("--simulate={times}")],
            None => vec![
                format!("--backend={}", device.backend()),
                format!("--device={}", self.device),
                format!("--cuda-kernels={}", self.cuda_kernels()),
            ],
        }
    }

    fn cuda_kernels(&self) -> CudaKernels {
        match self.cuda_kernels {
            KernelClass::Auto => CudaKernels::Auto,
            KernelClass::Sm80 => CudaKernels::Sm80,
            KernelClass::Sm120 => CudaKernels::Sm120,
        }
    }
}

/// What a coordinator, and the workers in its process, are made from.
#[derive(Args)]
pub(crate) struct PipelineArgs {
    #[command(flatten)]
    model: ModelArgs,

    #[command(flatten)]
    holding: HoldingArgs,

    #[command(flatten)]
    device: DeviceArgs,

    /// The most prompt tokens in a step that other streams wait for
    #[arg(long, value_name = "TOKENS", default_value_t = 1024, value_parser = count, help_heading = "Pipeline")]
    prefill_chunk: usize,

    /// Where states are kept: a folder, or s3://BUCKET/PREFIX [default: in memory, until the process ends]
    #[arg(long, value_name = "PATH_OR_URL", help_heading = "State")]
    state_store: Option<String>,

    /// Store no state's tokens. The store then does not hold the text, and states end with their model's weights
    #[arg(long, help_heading = "State")]
    forget_tokens: bool,

    #[command(flatten)]
    limits: LimitArgs,
}

impl PipelineArgs {
    pub(crate) fn open(&self, workers: u16, slots: u16) -> Result<(Config, Option<Workers>)> {
        let mut defaults = ModelSpec { slots: Some(slots), ..self.holding.spec() };
        defaults.stages = defaults.stages.or((workers > 0).then_some(workers));
        let workers = usize::from(workers);
        let models = self.model.open_all(&defaults)?;
        let adapters = self.model.open_adapters(&models)?;
        let device = (workers > 0).then(|| self.device.open(workers, Some(&models[0].checkpoint))).transpose()?;
        let are_enough = workers > 0 && models.iter().all(|model| model.stages.is_none_or(|stages| stages <= workers));
        let config = Config {
            models,
            adapters,
            adapter_opener: |spec, shape| models::open_adapter(spec, shape).map_err(|error| format!("{error:#}")),
            opener: Arc::new(move |spec| models::open(spec, &defaults).map_err(|error| format!("{error:#}"))),
            catalog: Catalog::default(),
            pool: None,
            state_store: self.state_store.clone(),
            keeps_tokens: !self.forget_tokens,
            prefill_chunk: self.prefill_chunk,
            fixed_pool: are_enough.then_some(workers),
            limits: self.limits.limits(),
            link: Link::default(),
            keys: watch::channel(Keys::default()).1,
            is_private: false,
            cors_origins: Vec::new(),
            monitor: Monitor::coordinator(),
        };
        Ok((config, device.map(|(device, memory)| Workers { count: workers, device, memory })))
    }

    pub(crate) fn name_on_server(&self) -> Result<&str> {
        self.model.name_on_server()
    }

    pub(crate) fn has_store(&self) -> bool {
        self.state_store.is_some()
    }

    pub(crate) fn device_flags(&self, device: &Device) -> Vec<String> {
        self.device.flags(device)
    }

    /// Opens a pool for this process alone. Random keys keep the machine's other users out of it.
    pub(crate) fn open_local(&self, workers: Option<usize>, slots: u16) -> Result<(Config, Workers)> {
        self.model.check_one()?;
        let workers = workers.or(self.holding.stages).unwrap_or(1);
        match self.open(workers.try_into().unwrap_or(u16::MAX), slots)? {
            (config @ Config { fixed_pool: Some(_), .. }, Some(workers)) => {
                let link = Link { tls: None, key: Some(random_key()?) };
                let keys = Keys {
                    clients: vec![ClientKey { secret: random_key()?, owner: None }],
                    admin: Some(random_key()?),
                };
                Ok((Config { link, keys: watch::channel(keys).1, is_private: true, ..config }, workers))
            }
            _ => anyhow::bail!("--stages is more than the {workers} of --workers"),
        }
    }
}

/// Where a client command sends its requests.
#[derive(Args)]
pub(crate) struct TargetArgs {
    /// A running coordinator, as HOST:PORT or https://HOST, or several of one pool with commas between them. Without it, one is started inside this process
    #[arg(long, value_name = "HOST:PORT", help_heading = "Pipeline")]
    server: Option<String>,

    /// How many workers to start inside this process [default: 1]
    #[arg(long, value_name = "N", value_parser = count, help_heading = "Pipeline")]
    workers: Option<usize>,

    #[command(flatten)]
    pipeline: PipelineArgs,

    #[command(flatten)]
    access: AccessArgs,
}

impl TargetArgs {
    /// Makes a command that is useless without a persistent store call the usual address, unless it was given one.
    pub(crate) fn or_default_server(mut self) -> Self {
        self.server = self.server.or_else(|| self.pipeline.state_store.is_none().then(|| DEFAULT_ADDRESS.into()));
        self
    }

    /// Gives a coordinator inside this process a store, if it was given none.
    pub(crate) fn or_store_in(mut self, folder: &Path) -> Self {
        if self.server.is_none() && self.pipeline.state_store.is_none() {
            self.pipeline.state_store = folder.to_str().map(str::to_owned);
        }
        self
    }

    /// Fails if a saved state would end with this process.
    pub(crate) fn check_store(&self, is_saving: bool) -> Result<()> {
        let lasts = self.server.is_some() || self.pipeline.state_store.is_some();
        anyhow::ensure!(
            lasts || !is_saving,
            "a saved state would end with this process; pass --state-store or --server"
        );
        Ok(())
    }

    /// A client, and the cluster behind it if this process has to keep one, which runs that many sequences at once.
    pub(crate) async fn connect(&self, slots: usize) -> Result<(Client, Option<Cluster>)> {
        let (client, cluster) = match &self.server {
            Some(address) => (self.access.client(address).await?.with_model(self.pipeline.name_on_server()?), None),
            None => {
                let (config, workers) =
                    self.pipeline.open_local(self.workers, slots.clamp(1, DEFAULT_SLOTS.into()) as u16)?;
                let cluster = Cluster::start(config, workers).await?;
                (cluster.client().await?, Some(cluster))
            }
        };
        if client.model().await?.built_in {
            note_demo();
        }
        if let Ok(status) = client.status().await
            && !status.ready
        {
            output::note(format_args!("The server is not ready yet: {}", status.detail));
        }
        Ok((client, cluster))
    }
}

pub(crate) fn note_demo() {
    output::note(DEMO_NOTE);
}
