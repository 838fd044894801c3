use std::io::Write;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use indicatif::{HumanBytes, HumanDuration};
use serde_json::{Value, json};
use skein_sdk::v1::{CreateStateRequest, SaveOptions, State, TokenIds};

use crate::args::{Input, StateArgs, TargetArgs, import, read_state, read_stdin, seconds, whole_seconds};
use crate::{json, output};

#[derive(clap::Args)]
pub(crate) struct Args {
    action: Action,

    /// What the action names
    #[arg(value_name = "ARGUMENTS")]
    arguments: Vec<String>,

    /// The name of a new state [default: a random one]
    #[arg(long)]
    name: Option<String>,

    /// Delete the state after this long [default: never]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    ttl: Option<Duration>,

    /// Token ids to create a state from, instead of text
    #[arg(long, value_name = "IDS", value_delimiter = ',')]
    tokens: Vec<u32>,

    /// Print one JSON object: the state, or `states`
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    state: StateArgs,

    #[command(flatten)]
    target: TargetArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum Action {
    /// `create [TEXT]` reads the text, or standard input, and prints the new state's id
    Create,
    /// `list` shows this key's states
    List,
    /// `show ID` shows one
    Show,
    /// `delete ID…` deletes some
    Delete,
    /// `expire ID` sets a state's --ttl, or takes it away
    Expire,
    /// `export ID FILE` writes a state's file
    Export,
    /// `import FILE` takes such a file, or a tuned state, and prints the new state's id
    Import,
}

impl Args {
    /// Variables and files serve all actions, so only what was typed is a mistake.
    pub(crate) fn refuse_idle_options(&self, is_typed: impl Fn(&'static str) -> bool) -> Result<()> {
        let idle: &[_] = match self.action {
            Action::Create => &[],
            Action::Import => &["tokens", "state"],
            Action::Expire => &["tokens", "state", "name"],
            Action::List | Action::Show | Action::Delete | Action::Export => &["tokens", "state", "name", "ttl"],
        };
        let Some(option) = idle.iter().find(|option| is_typed(option)) else { return Ok(()) };
        bail!("--{option} has no effect here: {}", self.action.usage())
    }
}

impl Action {
    fn usage(self) -> String {
        self.to_possible_value().and_then(|value| value.get_help().map(ToString::to_string)).unwrap_or_default()
    }
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let Args { action, arguments, name, ttl, tokens, json: as_json, state: parent, target } = args;
    let (target, save) =
        (target.or_default_server(), SaveOptions { name: name.unwrap_or_default(), ttl_seconds: whole_seconds(ttl) });
    let connect = async || target.connect(1).await;
    let print = |state: State, text: fn(&State) -> String| {
        output::line(if as_json { json::state(&state).to_string() } else { text(&state) })
    };
    match (action, &arguments[..]) {
        (Action::Create, text @ ([] | [_])) if text.is_empty() || tokens.is_empty() => {
            let input = if tokens.is_empty() {
                Input::Text(read_stdin(text.first().cloned())?)
            } else {
                Input::Tokens(TokenIds { ids: tokens })
            };
            let (client, _cluster) = connect().await?;
            let request =
                CreateStateRequest { prompt: Some(input.into()), state: parent.id(&client).await?, save: Some(save) };
            print(client.create_state(request).await?.state.unwrap_or_default(), |state| state.id.clone())
        }
        (Action::Import, [path]) => {
            let (file, (client, _cluster)) = (read_state(path)?, connect().await?);
            print(import(&client, path, file, save).await?, |state| state.id.clone())
        }
        (Action::List, []) => match connect().await?.0.states().await? {
            states if as_json => output::line(json!({ "states": states.iter().map(json::state).collect::<Value>() })),
            states => states.into_iter().try_for_each(|state| print(state, describe)),
        },
        (Action::Show, [id]) => print(connect().await?.0.state(id).await?, describe),
        (Action::Expire, [id]) => print(connect().await?.0.expire_state(id, save.ttl_seconds).await?, describe),
        (Action::Delete, ids @ [_, ..]) => {
            let (client, _cluster) = connect().await?;
            let mut outcome = Ok(());
            for id in ids {
                outcome = outcome.and(client.delete_state(id).await);
            }
            outcome?;
            if as_json { output::line(json!({ "deleted": ids })) } else { Ok(()) }
        }
        (Action::Export, [id, path]) => {
            let file = connect().await?.0.export_state(id).await?;
            write_whole(Path::new(path), &file).with_context(|| format!("cannot write {path:?}"))?;
            if as_json { output::line(json!({ "file": path, "bytes": file.len() })) } else { Ok(()) }
        }
        _ => bail!("wrong arguments: {}", action.usage()),
    }
}

pub(crate) fn describe(State { id, tokens, bytes, expires, model, .. }: &State) -> String {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let left = expires.map(|time| {
        format!(", expires in {}", HumanDuration(Duration::from_secs(time.min(1 << 40)).saturating_sub(now)))
    });
    format!("{id:<27}  {tokens} tokens, {}, for {model:?}{}", HumanBytes(*bytes), left.unwrap_or_default())
}

/// A file that was there stays until the new one is whole.
fn write_whole(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    if path.exists() && !path.is_file() {
        return std::fs::write(path, bytes);
    }
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(bytes).and_then(|()| file.as_file().sync_all())?;
    Ok(file.persist(path).map(drop)?)
}
