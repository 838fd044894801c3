use anyhow::Result;
use serde_json::json;
use skein_sdk::v1::{EmbedInput, EmbedRequest};

use crate::args::{InputArgs, StateArgs, TargetArgs};
use crate::output;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    input: InputArgs,

    /// The layer whose output is taken, from 0, or back from -1 [default: the last]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    layer: Option<i32>,

    /// Scale the vector to length 1
    #[arg(long)]
    normalize: bool,

    /// Print one JSON object: embedding
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    state: StateArgs,

    #[command(flatten)]
    target: TargetArgs,
}

pub(crate) async fn run(Args { input, layer, normalize, json, state, target }: Args) -> Result<()> {
    let inputs = vec![EmbedInput { input: Some(input.read()?.into()) }];
    let (client, _cluster) = target.connect(1).await?;
    let request = EmbedRequest { inputs, layer, normalize, state: state.id(&client).await?, ..Default::default() };
    let values = client.embed(request).await?.embeddings.pop().unwrap_or_default().values;
    if json {
        return output::line(json!({ "embedding": values }));
    }
    output::line(values.iter().map(f32::to_string).collect::<Vec<_>>().join(","))
}
