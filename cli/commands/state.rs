use std::io::Write;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use indicatif::{HumanBytes, HumanDuration};
use serde_json::{Value, json};
use skein_coordinator::report;
use skein_sdk::v1::{CreateStateRequest, OwnerUsage, SaveOptions, State, TokenIds};

use crate::args::{Input, StateArgs, TargetArgs, import, read_state, read_stdin, seconds, whole_seconds};
use crate::output;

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

    /// If another state has that name, move the name to the new one, and delete the other
    #[arg(long)]
    replace: bool,

    /// Keep this with the new state. May be given several times
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    metadata: Vec<(String, String)>,

    /// Let every key use the new state. This takes the admin key
    #[arg(long)]
    publish: bool,

    /// Put the state's tokens, and so its text, into the exported file. Other weights can then import it
    #[arg(long)]
    with_tokens: bool,

    /// List, show or delete this owner's states. This takes the admin key
    #[arg(long, value_name = "NAME")]
    owner: Option<String>,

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
    /// `list [PREFIX]` shows the states that this key can use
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
    /// `owners` shows how much each owner has stored. It takes the admin key
    Owners,
}

impl Args {
    /// Variables and files serve all actions, so only what was typed is a mistake.
    pub(crate) fn refuse_idle_options(&self, is_typed: impl Fn(&'static str) -> bool) -> Result<()> {
        const SAVING: [&str; 4] = ["name", "replace", "metadata", "publish"];
        let used: &[_] = match self.action {
            Action::Create => &["ttl", "tokens", "state"],
            Action::Import | Action::Expire => &["ttl"],
            Action::Export => &["with_tokens"],
            Action::List | Action::Show | Action::Delete => &["owner"],
            Action::Owners => &[],
        };
        let saves = matches!(self.action, Action::Create | Action::Import);
        let options =
            ["tokens", "state", "ttl", "with_tokens", "owner"].into_iter().chain(SAVING.into_iter().filter(|_| !saves));
        let Some(option) = options.filter(|option| !used.contains(option)).find(|option| is_typed(option)) else {
            return Ok(());
        };
        let option = option.replace('_', "-");
        bail!("--{option} has no effect here: {}", self.action.usage())
    }
}

impl Action {
    fn usage(self) -> String {
        self.to_possible_value().and_then(|value| value.get_help().map(ToString::to_string)).unwrap_or_default()
    }
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let Args { action, arguments, tokens, json: as_json, state: parent, with_tokens, owner, .. } = args;
    let target = args.target.or_default_server();
    let save = SaveOptions {
        name: args.name.unwrap_or_default(),
        ttl_seconds: whole_seconds(args.ttl),
        replace: args.replace,
        metadata: args.metadata.into_iter().collect(),
        publish: args.publish,
        forget_tokens: false,
    };
    let connect = async || {
        let (client, cluster) = target.connect(1).await?;
        anyhow::Ok((client.with_owner(owner.as_deref().unwrap_or_default()), cluster))
    };
    let print = |state: State, text: fn(&State) -> String| {
        output::line(if as_json { report::state(&state).to_string() } else { text(&state) })
    };
    match (action, &arguments[..]) {
        (Action::Create, text @ ([] | [_])) if text.is_empty() || tokens.is_empty() => {
            let input = if tokens.is_empty() {
                Input::Text(read_stdin(text.first().cloned())?)
            } else {
                Input::Tokens(TokenIds { ids: tokens })
            };
            let (client, _cluster) = connect().await?;
            let request = CreateStateRequest {
                prompt: Some(input.into()),
                state: parent.id(&client).await?,
                save: Some(save),
                ..Default::default()
            };
            print(client.create_state(request).await?.state.unwrap_or_default(), |state| state.id.clone())
        }
        (Action::Import, [path]) => {
            let (file, (client, _cluster)) = (read_state(path)?, connect().await?);
            print(import(&client, path, file, save).await?, |state| state.id.clone())
        }
        (Action::List, prefix @ ([] | [_])) => match connect().await?.0.states_with_prefix(&prefix.concat()).await? {
            states if as_json => output::line(json!({ "states": states.iter().map(report::state).collect::<Value>() })),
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
            let (client, _cluster) = connect().await?;
            let file =
                if with_tokens { client.export_state_with_tokens(id).await? } else { client.export_state(id).await? };
            write_whole(Path::new(path), &file).with_context(|| format!("cannot write {path:?}"))?;
            if as_json { output::line(json!({ "file": path, "bytes": file.len() })) } else { Ok(()) }
        }
        (Action::Owners, []) => print_owners(&connect().await?.0.owners().await?, as_json),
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

fn print_owners(owners: &[OwnerUsage], as_json: bool) -> Result<()> {
    if as_json {
        let entry = |OwnerUsage { owner, states, bytes }: &OwnerUsage| json!({ "owner": owner, "states": states, "bytes": bytes });
        return output::line(json!({ "owners": owners.iter().map(entry).collect::<Value>() }));
    }
    for OwnerUsage { owner, states, bytes } in owners {
        output::line(format_args!("{owner:<32}  {states} states, {}", HumanBytes(*bytes)))?;
    }
    Ok(())
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("expected KEY=VALUE")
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
