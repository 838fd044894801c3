use anyhow::{Result, ensure};
use skein_sdk::Client;
use skein_sdk::v1::generate_request::Prompt;
use skein_sdk::v1::{FinishReason, GenerateRequest, GenerateStreamResponse};

use crate::args::{InputArgs, RequestArgs, SaveArgs, StateArgs, TargetArgs};
use crate::{json, output};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    input: InputArgs,

    /// Print one JSON object: text, tokens, finish_reason and usage
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    request: RequestArgs,

    #[command(flatten)]
    state: StateArgs,

    #[command(flatten)]
    save: SaveArgs,

    #[command(flatten)]
    target: TargetArgs,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let prompt = Some(args.input.read()?.into());
    let request = GenerateRequest { prompt, save: args.save.options(), ..args.request.request()? };
    args.target.check_store(request.save.is_some())?;
    let (client, _cluster) = args.target.connect(request.n.unwrap_or(1) as usize).await?;
    answer(&client, GenerateRequest { state: args.state.id(&client).await?, ..request }, args.json).await
}

/// One reply is printed as it comes. Several come one after the other.
pub(super) async fn answer(client: &Client, request: GenerateRequest, as_json: bool) -> Result<()> {
    if !as_json && request.n.unwrap_or(1) == 1 {
        return print_reply(client, request).await.map(drop);
    }
    let is_chat = matches!(request.prompt, Some(Prompt::Chat(_)));
    let reply = client.generate(request).await?;
    if as_json {
        output::line(json::reply(&reply, is_chat))?;
    } else {
        for (reply, number) in [&reply].into_iter().chain(&reply.others).zip(1..) {
            output::note(format_args!("Reply {number}:"));
            output::line(&reply.text)?;
        }
    }
    check_saved(&reply.save_error)
}

/// Prints a reply as it comes, and returns its text. A thought goes to standard error, and each call gets a line of
/// JSON. A model that has no tokenizer prints ids.
pub(super) async fn print_reply(client: &Client, request: GenerateRequest) -> Result<String> {
    let has_text = !client.model().await?.tokenizer.is_empty();
    let mut stream = client.generate_stream(request).await?;
    let (mut text, mut in_thought, mut last) = (String::new(), false, GenerateStreamResponse::default());
    while let Some(piece) = stream.next().await? {
        output::aside(&piece.reasoning);
        in_thought |= !piece.reasoning.is_empty();
        let says_something = !piece.text.is_empty() || !piece.tool_calls.is_empty() || piece.usage.is_some();
        if says_something && std::mem::take(&mut in_thought) {
            output::aside("\n");
        }
        let shown = text.len();
        text += &piece.text;
        for id in piece.tokens.iter().filter(|_| !has_text) {
            text += &format!("{}{id}", if text.is_empty() { "" } else { "," });
        }
        for call in &piece.tool_calls {
            text += &format!("{}{}", if text.is_empty() { "" } else { "\n" }, json::call(call));
        }
        output::write(&text[shown..])?;
        last = piece;
    }
    output::line("")?;
    if last.finish_reason() == FinishReason::Length {
        output::note("(The reply reached --max-tokens.)");
    }
    check_saved(&last.save_error).map(|()| text)
}

fn check_saved(error: &str) -> Result<()> {
    ensure!(error.is_empty(), "the state was not saved: {error}");
    Ok(())
}
