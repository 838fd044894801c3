use std::io::{self, IsTerminal};

use anyhow::{Context, Result, bail, ensure};
use skein_sdk::v1::{GenerateRequest, SaveOptions};
use skein_sdk::{Client, Code};

use super::generate::answer;
use crate::args::{RequestArgs, SaveArgs, StateArgs, TargetArgs, read_stdin, text_or_file};
use crate::conversation::{self, Conversation, Opening, Settings};
use crate::{json, output};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The message. A last argument `-` adds standard input to it. Without a message, a terminal gets a conversation,
    /// and other input is read as one message
    message: Vec<String>,

    /// Instructions that come before the conversation
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,

    /// Let the model think first. The thought goes to standard error
    #[arg(long)]
    think: bool,

    /// Think, and close the thought after this many tokens
    #[arg(long, value_name = "TOKENS")]
    think_budget: Option<u32>,

    /// Functions that the model may call: a JSON list of name, description and parameters, which may be @FILE
    #[arg(long, value_name = "JSON")]
    tools: Option<String>,

    /// Print the prompt that the model would read, and no reply
    #[arg(long)]
    show_prompt: bool,

    /// Show each reply's tokens a second, on standard error
    #[arg(long)]
    verbose: bool,

    /// Neither read nor keep the history of lines that were typed into conversations
    #[arg(long)]
    no_history: bool,

    /// Print one JSON object: text, reasoning, tokens, finish_reason and usage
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
    let tools = match &args.tools {
        Some(tools) => serde_json::from_str(&text_or_file(tools, "--tools")?).context("--tools is not a JSON list")?,
        None => Vec::new(),
    };
    let tools = json::tools(tools)?;
    let replies = args.request.request()?.n.unwrap_or(1) as usize;
    let save = args.save.options();

    let mut target = args.target;
    let mut history_file = None;
    let message = if args.message.is_empty() && io::stdin().is_terminal() {
        let is_plain = !args.json && !args.show_prompt && replies == 1;
        ensure!(is_plain, "--json, --show-prompt and -n are for one reply, so they need a message");
        match conversation::own_folder() {
            Ok(folder) => {
                target = target.or_store_in(&folder.join("states"));
                history_file = (!args.no_history).then(|| folder.join("history"));
            }
            Err(error) => output::note(format_args!("Nothing will be kept on this machine: {error:#}")),
        }
        None
    } else {
        Some(read_message(&args.message)?)
    };
    target.check_store(save.is_some())?;

    let (client, _cluster) = target.connect(replies).await?;
    let settings =
        Settings { request: args.request, think: args.think, think_budget: args.think_budget, verbose: args.verbose };
    let opening = Opening { system: args.system, tools, state: args.state.id(&client).await?, settings };
    let mut conversation = Conversation::new(client.clone(), opening);
    let Some(message) = message else {
        if let Some(save) = &save {
            check_save(&client, &conversation, save).await?;
        }
        conversation.hold(history_file).await?;
        if let Some(save) = save {
            conversation.save(save).await?;
        }
        return Ok(());
    };

    let request = GenerateRequest { save, ..conversation.request(&message)? };
    if !args.show_prompt {
        return answer(&client, request, args.json, args.verbose).await;
    }
    let prompt = client.render_prompt(request).await?;
    if args.json {
        output::line(serde_json::json!({ "text": prompt.text, "tokens": prompt.tokens }))
    } else {
        output::write(prompt.text)
    }
}

fn read_message(words: &[String]) -> Result<String> {
    match words {
        [] => read_stdin(None),
        [only] => read_stdin(Some(only.clone())),
        [words @ .., last] if last == "-" => Ok(format!("{}\n\n{}", words.join(" "), read_stdin(Some("-".into()))?)),
        words => Ok(words.join(" ")),
    }
}

/// What would keep a conversation from being saved at its end must show before it begins.
async fn check_save(client: &Client, conversation: &Conversation, save: &SaveOptions) -> Result<()> {
    client.render_prompt(GenerateRequest { save: Some(save.clone()), ..conversation.request("Hello")? }).await?;
    match client.state(&save.name).await {
        Ok(state) => bail!("a state is named {:?} already, and states never change", state.id),
        Err(error) if error.code() == Code::NotFound => Ok(()),
        Err(error) => Err(error.into()),
    }
}
