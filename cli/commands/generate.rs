use anyhow::Result;
use serde_json::{Value, json};
use skein_sdk::Client;
use skein_sdk::v1::generate_request::Prompt;
use skein_sdk::v1::{FinishReason, GenerateRequest, GenerateResponse};

use crate::args::{Input, InputArgs, RequestArgs, TargetArgs};
use crate::output;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    input: InputArgs,

    /// Print one JSON object: text, tokens and finish_reason
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    request: RequestArgs,

    #[command(flatten)]
    target: TargetArgs,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let request = args.request.request(match args.input.read()? {
        Input::Text(text) => Prompt::Text(text),
        Input::Tokens(tokens) => Prompt::Tokens(tokens),
    });
    let (client, _cluster) = args.target.connect().await?;
    if args.json {
        return output::line(to_json(&client.generate(request).await?));
    }
    print_reply(&client, request).await.map(drop)
}

pub(super) fn to_json(reply: &GenerateResponse) -> Value {
    let finish_reason = if reply.finish_reason() == FinishReason::Length { "length" } else { "stop" };
    json!({ "text": reply.text, "tokens": reply.tokens, "finish_reason": finish_reason })
}

/// Prints a reply as it comes, and returns its text. A thought goes to standard error. A model that has no tokenizer
/// prints ids.
pub(super) async fn print_reply(client: &Client, request: GenerateRequest) -> Result<String> {
    let has_text = !client.model().await?.tokenizer.is_empty();
    let mut stream = client.generate_stream(request).await?;
    let (mut text, mut in_thought, mut cut_short) = (String::new(), false, false);
    while let Some(piece) = stream.next().await? {
        cut_short = piece.finish_reason() == FinishReason::Length;
        output::aside(&piece.reasoning);
        in_thought |= !piece.reasoning.is_empty();
        if (!piece.text.is_empty() || piece.usage.is_some()) && std::mem::take(&mut in_thought) {
            output::aside("\n");
        }
        let shown = text.len();
        text += &piece.text;
        for id in piece.tokens.iter().filter(|_| !has_text) {
            text += &format!("{}{id}", if text.is_empty() { "" } else { "," });
        }
        output::write(&text[shown..])?;
    }
    output::line("")?;
    if cut_short {
        output::note("(The reply reached --max-tokens.)");
    }
    Ok(text)
}
