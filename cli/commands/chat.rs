use std::io::{self, IsTerminal};

use anyhow::{Result, ensure};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use skein_sdk::Client;
use skein_sdk::v1::generate_request::Prompt;
use skein_sdk::v1::{Chat, ChatMessage, GenerateRequest, Role};

use super::generate::{print_reply, to_json};
use crate::args::{RequestArgs, TargetArgs, read_stdin};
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

    /// Print one JSON object: text, reasoning, tokens and finish_reason
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    request: RequestArgs,

    #[command(flatten)]
    target: TargetArgs,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let opening: Vec<_> = args.system.iter().map(|text| message(Role::System, text)).collect();
    if args.message.is_none() && io::stdin().is_terminal() {
        ensure!(!args.json, "--json prints one reply, so it needs a message");
        let (client, _cluster) = args.target.connect().await?;
        return converse(&client, &args, opening).await;
    }

    let request = args.ask(&opening, &read_stdin(args.message.clone())?);
    let (client, _cluster) = args.target.connect().await?;
    if args.json {
        let reply = client.generate(request).await?;
        let mut object = to_json(&reply);
        object["reasoning"] = reply.reasoning.into();
        return output::line(object);
    }
    print_reply(&client, request).await.map(drop)
}

async fn converse(client: &Client, args: &Args, opening: Vec<ChatMessage>) -> Result<()> {
    output::note("Ctrl-C stops a reply, /reset starts over, and Ctrl-D or /exit leaves.");
    let mut editor = DefaultEditor::new()?;
    let mut history = opening.clone();
    loop {
        let line = match editor.readline("> ") {
            Err(ReadlineError::Eof | ReadlineError::Interrupted) => return Ok(()),
            Err(ReadlineError::Io(error)) if error.kind() == io::ErrorKind::InvalidData => {
                output::note("That line was not UTF-8.");
                continue;
            }
            line => line?,
        };
        editor.add_history_entry(&line)?;
        match line.trim() {
            "" => {}
            "/exit" => return Ok(()),
            "/reset" => history.clone_from(&opening),
            // A turn that is stopped or fails is left out, and the conversation goes on.
            text => tokio::select! {
                _ = tokio::signal::ctrl_c() => output::line("")?,
                reply = print_reply(client, args.ask(&history, text)) => match reply {
                    Ok(reply) => history.extend([message(Role::User, text), message(Role::Assistant, &reply)]),
                    Err(error) => output::note(format_args!("error: {:#}", error.downcast::<skein_sdk::Error>()?)),
                },
            },
        }
    }
}

impl Args {
    fn ask(&self, history: &[ChatMessage], text: &str) -> GenerateRequest {
        let messages = [history, &[message(Role::User, text)]].concat();
        self.request.request(Prompt::Chat(Chat { messages, think: self.think }))
    }
}

fn message(role: Role, content: &str) -> ChatMessage {
    ChatMessage { role: role.into(), content: content.to_owned() }
}
