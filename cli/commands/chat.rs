use std::io::{self, IsTerminal};

use anyhow::{Context, Result, bail, ensure};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use skein_sdk::v1::generate_request::Prompt;
use skein_sdk::v1::{Chat, CreateStateRequest, GenerateRequest, Role, SaveOptions, create_state_request};
use skein_sdk::{Client, Code};

use super::generate::{answer, print_reply};
use crate::args::{RequestArgs, SaveArgs, StateArgs, TargetArgs, read_stdin, text_or_file};
use crate::json::{self, message};
use crate::output;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The message. Without it, a terminal gets a conversation, and other input is read as one message
    message: Option<String>,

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
    let tools = args.tools.as_deref().map_or(Ok("[]".into()), |tools| text_or_file(tools, "--tools"))?;
    let opening = Chat {
        messages: args.system.iter().map(|text| message(Role::System, text)).collect(),
        think: args.think,
        think_budget: args.think_budget,
        tools: json::tools(serde_json::from_str(&tools).context("--tools is not a JSON list")?)?,
        ..Chat::default()
    };
    let (mut request, save) = (args.request.request()?, args.save.options());
    args.target.check_store(save.is_some())?;
    let is_conversation = args.message.is_none() && io::stdin().is_terminal();
    let is_plain = !args.json && !args.show_prompt && request.n.unwrap_or(1) == 1;
    ensure!(is_plain || !is_conversation, "--json, --show-prompt and -n are for one reply, so they need a message");
    let text = if is_conversation { None } else { Some(read_stdin(args.message)?) };
    let (client, _cluster) = args.target.connect(request.n.unwrap_or(1) as usize).await?;
    request.state = args.state.id(&client).await?;

    let Some(text) = text else {
        if let Some(SaveOptions { name, .. }) = &save {
            // What would keep the conversation from being saved must show before it begins.
            client.render_prompt(GenerateRequest { save: save.clone(), ..ask(&request, &opening, "Hello") }).await?;
            match client.state(name).await {
                Err(error) if error.code() == Code::NotFound => {}
                found => bail!("a state is named {:?} already, and states never change", found?.id),
            }
        }
        let chat = converse(&client, &request, opening).await?;
        if save.is_some() {
            let prompt = Some(create_state_request::Prompt::Chat(chat));
            client.create_state(CreateStateRequest { prompt, state: request.state, save }).await?;
        }
        return Ok(());
    };
    let request = GenerateRequest { save, ..ask(&request, &opening, &text) };
    if !args.show_prompt {
        return answer(&client, request, args.json).await;
    }
    let prompt = client.render_prompt(request).await?;
    if args.json {
        output::line(serde_json::json!({ "text": prompt.text, "tokens": prompt.tokens }))
    } else {
        output::write(prompt.text)
    }
}

/// Gives the conversation when the user leaves it.
async fn converse(client: &Client, request: &GenerateRequest, opening: Chat) -> Result<Chat> {
    output::note("Ctrl-C stops a reply, /reset starts over, and Ctrl-D or /exit leaves.");
    let mut editor = DefaultEditor::new()?;
    let mut history = opening.clone();
    loop {
        let line = match editor.readline("> ") {
            Err(ReadlineError::Eof | ReadlineError::Interrupted) => return Ok(history),
            Err(ReadlineError::Io(error)) if error.kind() == io::ErrorKind::InvalidData => {
                output::note("That line was not UTF-8.");
                continue;
            }
            line => line?,
        };
        editor.add_history_entry(&line)?;
        match line.trim() {
            "" => {}
            "/exit" => return Ok(history),
            "/reset" => history.clone_from(&opening),
            // A turn that is stopped or fails is left out, and the conversation goes on.
            text => tokio::select! {
                _ = tokio::signal::ctrl_c() => output::line("")?,
                reply = print_reply(client, ask(request, &history, text)) => match reply {
                    Ok(reply) => history.messages.extend([message(Role::User, text), message(Role::Assistant, &reply)]),
                    Err(error) => output::note(format_args!("error: {:#}", error.downcast::<skein_sdk::Error>()?)),
                },
            },
        }
    }
}

fn ask(request: &GenerateRequest, history: &Chat, text: &str) -> GenerateRequest {
    let mut chat = history.clone();
    chat.messages.push(message(Role::User, text));
    GenerateRequest { prompt: Some(Prompt::Chat(chat)), ..request.clone() }
}
