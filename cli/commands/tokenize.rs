use anyhow::{Context, Result};
use serde_json::json;

use crate::args::{AccessArgs, ModelArgs, read_stdin};
use crate::output;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The text. Without it, or with `-`, standard input is read
    text: Option<String>,

    /// Print one JSON object: tokens
    #[arg(long)]
    json: bool,

    /// Use the tokenizer of a running coordinator
    #[arg(long, value_name = "HOST:PORT")]
    server: Option<String>,

    #[command(flatten)]
    model: ModelArgs,

    #[command(flatten)]
    access: AccessArgs,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let text = read_stdin(args.text)?;
    let tokens = match &args.server {
        Some(address) => {
            args.access.client(address).await?.with_model(args.model.name_on_server()?).tokenize(&text).await?
        }
        None => {
            let tokenizer = args.model.open_tokenizer()?;
            tokenizer
                .context("no tokenizer is known for this model; name one with --tokenizer")?
                .encode(text.as_bytes())?
        }
    };
    if args.json {
        return output::line(json!({ "tokens": tokens }));
    }
    output::line(tokens.iter().map(u32::to_string).collect::<Vec<_>>().join(","))
}
