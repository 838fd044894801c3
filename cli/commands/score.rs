use anyhow::Result;
use serde_json::json;
use skein_sdk::v1::{ScoreRequest, ScoreResponse, score_request};

use crate::args::{Input, InputArgs, TargetArgs};
use crate::output;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    input: InputArgs,

    /// Print one JSON object: tokens, and the logprobs of each after the first
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    target: TargetArgs,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let input = match args.input.read()? {
        Input::Text(text) => score_request::Input::Text(text),
        Input::Tokens(tokens) => score_request::Input::Tokens(tokens),
    };
    let (client, _cluster) = args.target.connect().await?;
    let ScoreResponse { tokens, logprobs } = client.score(ScoreRequest { input: Some(input) }).await?;
    if args.json {
        return output::line(json!({ "tokens": tokens, "logprobs": logprobs }));
    }
    for (token, logprob) in tokens.iter().skip(1).zip(&logprobs) {
        output::line(format_args!("{token:>6} {logprob:>9.4}"))?;
    }
    let loss = -logprobs.iter().copied().map(f64::from).sum::<f64>() / logprobs.len() as f64;
    output::line(format_args!("{} tokens, mean loss {loss:.4} nats, perplexity {:.3}", logprobs.len(), loss.exp()))
}
