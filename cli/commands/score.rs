use anyhow::Result;
use skein_sdk::Client;
use skein_sdk::v1::{RankRequest, ScoreRequest};

use crate::args::{InputArgs, StateArgs, TargetArgs};
use crate::{json, output};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    input: InputArgs,

    /// Print one JSON object: tokens, and the logprobs of each after the first
    #[arg(long)]
    json: bool,

    /// Rank what may follow the text, which is read once. Given once for each
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    continuation: Vec<String>,

    #[command(flatten)]
    state: StateArgs,

    #[command(flatten)]
    target: TargetArgs,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let input = args.input.read()?;
    let (client, _cluster) = args.target.connect(args.continuation.len()).await?;
    let state = args.state.id(&client).await?;
    if !args.continuation.is_empty() {
        return rank(
            &client,
            RankRequest { context: Some(input.into()), continuations: args.continuation, state, ..Default::default() },
            args.json,
        )
        .await;
    }
    let scores = client
        .score(ScoreRequest { input: Some(input.into()), state, top_logprobs: None, ..Default::default() })
        .await?;
    if args.json {
        return output::line(json::scores(&scores));
    }
    let (tokens, logprobs) = (scores.tokens, scores.logprobs);
    for (token, logprob) in tokens.iter().skip(1).zip(&logprobs) {
        output::line(format_args!("{token:>6} {logprob:>9.4}"))?;
    }
    let loss = -logprobs.iter().copied().map(f64::from).sum::<f64>() / logprobs.len() as f64;
    output::line(format_args!("{} tokens, mean loss {loss:.4} nats, perplexity {:.3}", logprobs.len(), loss.exp()))
}

async fn rank(client: &Client, request: RankRequest, as_json: bool) -> Result<()> {
    let (texts, ranking) = (request.continuations.clone(), client.rank(request).await?);
    if as_json {
        return output::line(json::ranking(&ranking, &texts));
    }
    let mut rows: Vec<_> = ranking.continuations.iter().map(|ending| ending.logprob).zip(texts).collect();
    rows.sort_by(|a, b| b.0.total_cmp(&a.0));
    rows.iter().try_for_each(|(logprob, text)| output::line(format_args!("{logprob:>10.4} {text:?}")))
}
