//! The `skein` binary: the only place that joins coordinator and worker.

mod args;
mod batch;
mod bench;
mod commands;
mod conversation;
mod help;
mod hub;
mod json;
mod keys;
mod local;
mod models;
mod output;
mod settings;
mod signals;
mod telemetry;
mod text_file;

use anyhow::Result;
use clap::{Parser, Subcommand};

use commands::{
    chat, completions, doctor, drain, embed, generate, inspect, model, plan, score, serve, state, status, tokenize,
    worker,
};

/// What Linux and macOS give the main thread. Windows gives it 1 MiB.
const MAIN_STACK_BYTES: usize = 8 << 20;

/// A distributed inference server for RWKV language models.
///
/// Every option is also a key in the file of --config, and a variable such as SKEIN_MAX_TOKENS. An option beats a
/// variable, and a variable beats the file.
#[derive(Parser)]
#[command(name = "skein", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// A TOML file of settings
    #[arg(long, global = true, value_name = "FILE", help_heading = "General")]
    config: Option<String>,

    #[command(flatten)]
    log: telemetry::LogArgs,
}

#[derive(Subcommand)]
enum Command {
    /// Continue a prompt
    Generate(generate::Args),
    /// Answer a message, or hold a conversation
    Chat(chat::Args),
    /// Give the log-probability of each token of a text
    Score(score::Args),
    /// Give a hidden vector for a text
    Embed(embed::Args),
    /// Run the requests of a JSON Lines file
    Batch(batch::Args),
    /// Create, list, delete, export and import states
    State(state::Args),
    /// Load, unload, list or download models
    Model(model::Args),
    /// Show the token ids of a text
    Tokenize(tokenize::Args),
    /// Run a coordinator
    Serve(serve::Args),
    /// Run a worker
    Worker(worker::Args),
    /// Show a coordinator's workers and load
    Status(status::Args),
    /// Move a worker's streams elsewhere, and let it exit
    Drain(drain::Args),
    /// Show a placement without running it
    Plan(plan::Args),
    /// Describe a checkpoint
    Inspect(inspect::Args),
    /// Measure speed, and check the paths that were timed
    Bench(bench::Args),
    /// Check this machine's devices
    Doctor(doctor::Args),
    /// Print a shell's completion script
    Completions(completions::Args),
}

fn main() {
    if cfg!(target_os = "linux") {
        quiet_mesa();
    }
    if cfg!(windows)
        && let Ok(thread) = std::thread::Builder::new().stack_size(MAIN_STACK_BYTES).spawn(|| run_and_exit())
    {
        // The thread ends the process itself, unless it panics.
        let _ = thread.join();
        exit(101)
    }
    run_and_exit()
}

fn run_and_exit() -> ! {
    exit(match settings::parse().and_then(run) {
        Ok(()) => 0,
        // Whoever read the output has had enough, as `head` does.
        Err(error) if error.is::<output::Closed>() => 0,
        Err(error) => {
            output::failure(&error);
            1
        }
    })
}

/// Without a desktop, Mesa's Vulkan layer for choosing a display's GPU prints lines that begin with "error:".
#[allow(unsafe_code)]
fn quiet_mesa() {
    if std::env::var_os("XDG_RUNTIME_DIR").is_none() {
        // SAFETY: there is no other thread yet.
        unsafe { std::env::set_var("NODEVICE_SELECT", "1") }
    }
}

/// Ends the process without running exit handlers. CUDA's would crash under a device thread that is still at work.
#[allow(unsafe_code)]
fn exit(code: i32) -> ! {
    // SAFETY: this only ends the process, and all output has been flushed as it was written.
    unsafe { libc::_exit(code) }
}

fn run(Cli { command, log, .. }: Cli) -> Result<()> {
    log.start(matches!(command, Command::Serve(_) | Command::Worker(_)));

    #[allow(deprecated, reason = "the other provider needs a C toolchain and minutes to build")]
    let _ = rustls::crypto::ring::default_provider().install_default();

    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Generate(args) => generate::run(args).await,
            Command::Chat(args) => chat::run(args).await,
            Command::Score(args) => score::run(args).await,
            Command::Embed(args) => embed::run(args).await,
            Command::Batch(args) => batch::run(args).await,
            Command::State(args) => state::run(args).await,
            Command::Model(args) => model::run(args).await,
            Command::Tokenize(args) => tokenize::run(args).await,
            Command::Serve(args) => serve::run(args).await,
            Command::Worker(args) => worker::run(args).await,
            Command::Status(args) => status::run(args).await,
            Command::Drain(args) => drain::run(args).await,
            Command::Plan(args) => plan::run(args).await,
            Command::Inspect(args) => inspect::run(args),
            Command::Bench(args) => bench::run(args).await,
            Command::Doctor(args) => doctor::run(args),
            Command::Completions(args) => completions::run(args),
        }
    });
    runtime.shutdown_background();
    outcome
}
