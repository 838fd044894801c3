//! `skein batch`: a request on each line in, and a result on each line out, in the same order.

mod lines;
mod results;
mod row;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::pin::pin;

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use prost::Message;
use serde_json::json;
use skein_sdk::v1::generate_request::Prompt;
use skein_sdk::v1::{GenerateRequest, TokenIds};
use skein_sdk::{Client, Code};
use tokio::sync::{Semaphore, mpsc};

use crate::args::{RequestArgs, StateArgs, TargetArgs, count};
use crate::output;
use lines::{Line, Lines};
use results::Results;

/// How many times more rows may wait behind a slow one than run at once.
const LOOKAHEAD: usize = 16;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// JSON Lines, or `-` for standard input. The sampling options here are each row's defaults
    file: String,

    /// The file for the results. If it has some already, the run goes on after them [default: standard output]
    #[arg(long, short, value_name = "FILE")]
    output: Option<String>,

    /// How many rows run at once
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = count)]
    concurrency: usize,

    #[command(flatten)]
    request: RequestArgs,

    #[command(flatten)]
    state: StateArgs,

    #[command(flatten)]
    target: TargetArgs,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let unreadable = || format!("cannot read {:?}", args.file);
    let open = || -> io::Result<Lines> {
        Lines::new(if args.file == "-" {
            Box::new(io::stdin()) as Box<dyn Read + Send>
        } else {
            Box::new(File::open(&args.file)?)
        })
    };
    let (defaults, mut lines) = (args.request.request()?, open().with_context(unreadable)?);
    let mut results = Results::open(args.output.as_deref())?;
    let (client, _cluster) = args.target.connect(args.concurrency).await?;
    let defaults = GenerateRequest { state: args.state.id(&client).await?, ..defaults };
    // A wrong option is no fault of the rows.
    let prompt = Some(Prompt::Tokens(TokenIds { ids: vec![0] }));
    client.render_prompt(GenerateRequest { prompt, ..defaults.clone() }).await?;
    let setup = setup(&client.model().await?.name, defaults.clone());
    results.resume(&mut lines, &setup)?;

    // A pipe can be read only once, so its length is unknown.
    let total = std::path::Path::new(&args.file)
        .is_file()
        .then(|| open().map(|lines| lines.map_while(Result::ok).count() as u64));
    let bar = progress(total.transpose().with_context(unreadable)?, results.rows)?;
    let (sender, mut receiver) = mpsc::channel(1);
    std::thread::spawn(move || lines.try_for_each(|line| sender.blocking_send(line)).is_ok());
    let running = Semaphore::new(args.concurrency);
    let answer = async |line: io::Result<Line>| {
        let _turn = running.acquire().await?;
        answer(&client, &defaults, &setup, line.with_context(unreadable)?).await
    };
    let mut answers =
        pin!(stream::poll_fn(|context| receiver.poll_recv(context)).map(answer).buffered(args.concurrency * LOOKAHEAD));
    while let Some(result) = answers.next().await {
        let hint = if args.output.is_some() { "; the same command goes on from there" } else { "" };
        results.push(&result.with_context(|| format!("stopped after {} rows{hint}", results.rows))?)?;
        bar.set_position(results.rows);
    }
    drop(bar);
    output::note(format_args!("{} rows, of which {} failed", results.rows, results.failed));
    ensure!(results.rows > 0, "{:?} has no rows", args.file);
    Ok(())
}

/// What results depend on besides their rows. Files of results hold this, so it must stay the same in later releases.
fn setup(model: &str, mut defaults: GenerateRequest) -> blake3::Hash {
    // A map is encoded in any order.
    let biases: BTreeMap<_, _> = defaults.sampling.get_or_insert_default().logit_bias.drain().collect();
    blake3::hash(json!([model, biases, defaults.encode_to_vec()]).to_string().as_bytes())
}

/// A fault of the row's own goes into its result. Any other stops the run, so that no row is lost to an outage.
async fn answer(
    client: &Client,
    defaults: &GenerateRequest,
    setup: &blake3::Hash,
    line: Line,
) -> Result<serde_json::Value> {
    let mut result = json!({ "line": line.number });
    let outcome = async {
        let mut fields = line.fields()?;
        if let Some(id) = fields.remove("id") {
            result["id"] = id;
        }
        row::answer(client, defaults.clone(), fields).await
    };
    match outcome.await {
        Ok(fields) => fields.as_object().into_iter().flatten().for_each(|(name, value)| result[name] = value.clone()),
        Err(error) => match error.downcast_ref::<skein_sdk::Error>() {
            Some(call) if call.is_retryable() || call.code() == Code::Unauthenticated => return Err(error),
            _ => result["error"] = format!("{error:#}").into(),
        },
    }
    result["input_hash"] = line.hash(setup).into();
    Ok(result)
}

fn progress(total: Option<u64>, done: u64) -> Result<ProgressBar> {
    let template = if total.is_some() { "{bar:40} {pos}/{len} rows, {eta} left" } else { "{pos} rows" };
    let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new).with_position(done);
    Ok(bar.with_style(ProgressStyle::with_template(template)?).with_finish(ProgressFinish::AndClear))
}
