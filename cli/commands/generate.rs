use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use skein_sdk::Client;
use skein_sdk::v1::generate_request::Prompt;
use skein_sdk::v1::{FinishReason, GenerateRequest, GenerateStreamResponse, Usage};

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
    answer(&client, GenerateRequest { state: args.state.id(&client).await?, ..request }, args.json, false).await
}

/// One reply is printed as it comes. Several come one after the other.
pub(super) async fn answer(client: &Client, request: GenerateRequest, as_json: bool, is_verbose: bool) -> Result<()> {
    if !as_json && request.n.unwrap_or(1) == 1 {
        return print_reply(client, request, is_verbose).await.map(drop);
    }
    let is_chat = matches!(request.prompt, Some(Prompt::Chat(_)));
    let started = Instant::now();
    let reply = client.generate(request).await?;
    if as_json {
        output::line(json::reply(&reply, is_chat))?;
    } else {
        for (reply, number) in [&reply].into_iter().chain(&reply.others).zip(1..) {
            output::note(format_args!("Reply {number}:"));
            output::line(&reply.text)?;
        }
    }
    if is_verbose {
        let tokens = reply.usage.unwrap_or_default().completion_tokens;
        output::note(format_args!("({tokens} tokens in {:.2} s.)", started.elapsed().as_secs_f64()));
    }
    check_saved(&reply.save_error)
}

/// Prints a reply as it comes, and returns its text. A thought goes to standard error, and each call gets a line of
/// JSON. A model that has no tokenizer prints ids.
pub(crate) async fn print_reply(client: &Client, request: GenerateRequest, is_verbose: bool) -> Result<String> {
    let has_text = !client.model().await?.tokenizer.is_empty();
    let mut timing = Timing { started: Instant::now(), first_piece: None, last_piece: Duration::ZERO };
    let mut stream = client.generate_stream(request).await?;
    let mut text = String::new();
    let mut in_thought = false;
    let mut last = GenerateStreamResponse::default();
    loop {
        let piece = match stream.next().await {
            Ok(Some(piece)) => piece,
            Ok(None) => break,
            Err(error) => {
                // The error gets a line of its own.
                output::aside(if in_thought || !text.is_empty() { "\n" } else { "" });
                return Err(error.into());
            }
        };
        timing.record(&piece);
        output::aside(&piece.reasoning);
        in_thought |= !piece.reasoning.is_empty();
        if in_thought && (!piece.text.is_empty() || !piece.tool_calls.is_empty() || piece.usage.is_some()) {
            output::aside("\n");
            in_thought = false;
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
    if is_verbose {
        output::note(timing.summary(last.usage.unwrap_or_default()));
    }
    check_saved(&last.save_error)?;
    Ok(text)
}

/// When a reply's tokens came, counted from the request.
struct Timing {
    started: Instant,
    /// With the number of tokens in it.
    first_piece: Option<(Duration, u32)>,
    last_piece: Duration,
}

impl Timing {
    fn record(&mut self, piece: &GenerateStreamResponse) {
        if !piece.tokens.is_empty() {
            self.last_piece = self.started.elapsed();
            self.first_piece.get_or_insert((self.last_piece, piece.tokens.len() as u32));
        }
    }

    fn summary(&self, Usage { prompt_tokens, completion_tokens, cached_tokens, .. }: Usage) -> String {
        let (wait, first_tokens) = self.first_piece.unwrap_or((self.started.elapsed(), 0));
        let prompt = format!("{prompt_tokens} prompt tokens, {cached_tokens} cached, in {:.2} s", wait.as_secs_f64());
        if self.last_piece <= wait {
            return format!("({prompt}; {completion_tokens} generated.)");
        }
        let rate = f64::from(completion_tokens.saturating_sub(first_tokens)) / (self.last_piece - wait).as_secs_f64();
        format!("({prompt}; {completion_tokens} generated, at {rate:.1} tokens a second.)")
    }
}

fn check_saved(error: &str) -> Result<()> {
    ensure!(error.is_empty(), "the state was not saved: {error}");
    Ok(())
}
