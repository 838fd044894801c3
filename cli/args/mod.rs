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
use skein_coordinator::Config;
use skein_model::{Checkpoint, DType, Quant, Weights};
use skein_monitor::Monitor;
use skein_proto::transport::Link;
use skein_sdk::Client;
use skein_worker::{BackendChoice, CudaKernels, Device, Simulation};

use crate::local::{Cluster, Workers};
use crate::output;
pub(crate) use access::{AccessArgs, random_key};
pub(crate) use limits::LimitArgs;
pub(crate) use model::ModelArgs;
pub(crate) use request::{Input, InputArgs, RequestArgs, constraint, read_stdin, text_or_file};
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

    /// Quantise the large matrices as they load, to about a half or a quarter of their f16 size [default: int8 for a
    /// quantised GGUF, otherwise none]
    #[arg(long, value_enum, help_heading = "Model")]
    quant: Option<QuantFormat>,

    /// How WKV state is stored [default: f16 on a GPU, f32 on the CPU]
    #[arg(long, value_enum, help_heading = "Model")]
    state_dtype: Option<StateDtype>,

    #[command(flatten)]
    device: DeviceArgs,

    /// How many workers share the model's layers [default: --workers, or else the fewest that can hold it]
    #[arg(long, value_name = "N", value_parser = count, help_heading = "Pipeline")]
    stages: Option<usize>,

    /// The most prompt tokens in a step that other streams wait for
    #[arg(long, value_name = "TOKENS", default_value_t = 1024, value_parser = count, help_heading = "Pipeline")]
    prefill_chunk: usize,

    /// How many more slots each pipeline keeps for the prefix cache. 0 turns it off [default: a quarter more, and 4 at least]
    #[arg(long, value_name = "N", help_heading = "Pipeline")]
    cache_slots: Option<u16>,

    /// Where states are kept: a folder, or s3://BUCKET/PREFIX [default: in memory, until the process ends]
    #[arg(long, value_name = "PATH_OR_URL", help_heading = "State")]
    state_store: Option<String>,

    #[command(flatten)]
    limits: LimitArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum QuantFormat {
    None,
    Int8,
    Nf4,
    Fp8,
}

#[derive(Clone, Copy, ValueEnum)]
enum StateDtype {
    F32,
    F16,
}

impl PipelineArgs {
    pub(crate) fn open(&self, workers: usize, slots: usize) -> Result<(Config, Option<Workers>)> {
        let (model, tokenizer) = self.model.open()?;
        let stages = self.stages.or((workers > 0).then_some(workers));
        let config = Config {
            model_source: self.model.model.clone(),
            cors_origins: Vec::new(),
            tokenizer,
            stages,
            slots,
            cache_slots: self.cache_slots.map_or((slots / 4).max(4), usize::from),
            state_store: self.state_store.clone(),
            is_private: false,
            monitor: Monitor::coordinator(),
            prefill_chunk: self.prefill_chunk,
            state_dtype: self.state_dtype.map(|dtype| match dtype {
                StateDtype::F16 => DType::F16,
                StateDtype::F32 => DType::F32,
            }),
            quant: self.quant(&model),
            fixed_pool: (workers > 0 && stages.is_none_or(|stages| stages <= workers)).then_some(workers),
            fingerprint: None,
            limits: self.limits.limits(),
            link: Link::default(),
            api_keys: Vec::new(),
            admin_key: None,
            model,
        };
        config.validate()?;
        let device = (workers > 0).then(|| self.device.open(workers, Some(&config.model))).transpose()?;
        let weights = Arc::new(config.model.clone());
        Ok((config, device.map(|(device, memory)| Workers { count: workers, device, memory, weights })))
    }

    fn quant(&self, model: &Checkpoint) -> Option<Quant> {
        match self.quant {
            Some(QuantFormat::None) => None,
            Some(QuantFormat::Int8) => Some(Quant::Int8),
            Some(QuantFormat::Nf4) => Some(Quant::Nf4),
            Some(QuantFormat::Fp8) => Some(Quant::Fp8),
            // Its blocks are read as f32, which a CPU would keep, at several times the file's size.
            None if model.is_quantised() => {
                output::note("The GGUF is quantised, so it is held in int8. --quant none keeps its exact values.");
                Some(Quant::Int8)
            }
            None => None,
        }
    }

    pub(crate) fn device_flags(&self, device: &Device) -> Vec<String> {
        self.device.flags(device)
    }

    /// Opens a pool for this process alone. Random keys keep the machine's other users out of it.
    pub(crate) fn open_local(&self, workers: Option<usize>, slots: usize) -> Result<(Config, Workers)> {
        let workers = workers.or(self.stages).unwrap_or(1);
        match self.open(workers, slots)? {
            (config @ Config { fixed_pool: Some(_), .. }, Some(workers)) => {
                let link = Link { tls: None, key: Some(random_key()?) };
                let (api_keys, admin_key) = (vec![random_key()?], Some(random_key()?));
                Ok((Config { link, api_keys, admin_key, is_private: true, ..config }, workers))
            }
            _ => anyhow::bail!("--stages is more than the {workers} of --workers"),
        }
    }
}

/// Where a client command sends its requests.
#[derive(Args)]
pub(crate) struct TargetArgs {
    /// A running coordinator, as HOST:PORT or https://HOST. Without it, one is started inside this process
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
            Some(address) => (self.access.client(address).await?, None),
            None => {
                let (config, workers) = self.pipeline.open_local(self.workers, slots.clamp(1, DEFAULT_SLOTS.into()))?;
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
