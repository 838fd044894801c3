//! Gives every option three sources: its flag, its `SKEIN_*` variable, and its key in the file of `--config`. The last
//! two become the option's default, so that clap parses and documents all three alike.

use std::collections::BTreeMap;
use std::env;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::builder::BoolishValueParser;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, CommandFactory, FromArgMatches};
use config::{Config, ConfigError, FileFormat, Value, ValueKind};

use crate::args::{self, PipelineArgs};
use crate::commands::model::LoadArgs;
use crate::{Cli, help, text_file};

/// Values by option name.
type Settings = BTreeMap<String, Vec<String>>;

pub(crate) fn parse() -> Result<Cli> {
    let mut command = help::arrange(Cli::command());
    let Some((name, typed)) = command.clone().ignore_errors(true).get_matches().remove_subcommand() else {
        return Ok(Cli::from_arg_matches(&command.get_matches())?);
    };
    let file = match typed.get_one::<String>("config").cloned().or_else(|| variable("config").map(|(_, path)| path)) {
        Some(path) => read_file(&path, &command).with_context(|| format!("cannot use the settings in {path:?}"))?,
        None => Settings::new(),
    };

    let subcommand = command.find_subcommand(&name).into_iter().flat_map(Command::get_arguments);
    let mut defaults = Settings::new();
    for option in command.get_arguments().chain(subcommand).filter(|option| !is_typed(&typed, option)) {
        defaults.extend(setting(option, &file)?);
    }
    settle_models(&name, &typed, &mut defaults)?;

    let saves = name == "state" || is_typed(&typed, &Arg::new("save_state")) || defaults.contains_key("save-state");
    for option in ["ttl", "replace"] {
        ensure!(saves || !is_typed(&typed, &Arg::new(option)), "--{option} has no effect without --save-state");
    }

    // A client sends one key, and the one that is typed decides.
    if name != "serve" && is_typed(&typed, &Arg::new("admin_key")) {
        defaults.remove("api-key");
    }

    let with_default = |option: Arg| match option.get_long().and_then(|name| defaults.get(name)) {
        Some(values) => lenient(option).default_values(values),
        None => option,
    };
    command = command.mut_args(with_default).mut_subcommand(&name, |subcommand| subcommand.mut_args(with_default));
    let cli = Cli::from_arg_matches(&command.get_matches())?;
    if let crate::Command::State(args) = &cli.command {
        args.refuse_idle_options(|id| is_typed(&typed, &Arg::new(id)))?;
    }
    Ok(cli)
}

/// A file or the environment may hold a server and models, for different commands. What is typed decides.
fn settle_models(command: &str, typed: &ArgMatches, defaults: &mut Settings) -> Result<()> {
    if command == "model" {
        // The settings that are there for `serve` are not those of each model that is loaded.
        for option in LoadArgs::augment_args(Command::new("skein")).get_arguments() {
            defaults.remove(option.get_long().unwrap_or_default());
        }
        return Ok(());
    }
    let has_server = is_typed(typed, &Arg::new("server"));
    let chooses_a_model = has_server && command != "plan";
    if let Some(flag) = typed_server_side_flags(typed).into_iter().find(|flag| !(chooses_a_model && flag == "model")) {
        ensure!(!has_server, "--{flag} has no effect with --server: pass it to `skein serve`");
        defaults.remove("server");
    }
    if command != "plan" && (has_server || defaults.contains_key("server")) {
        defaults.remove("model");
    }
    if is_typed(typed, &Arg::new("model")) {
        defaults.remove("models");
    }
    if !matches!(command, "serve" | "plan") {
        defaults.remove("adapter");
        if let Some(models) = defaults.get_mut("models") {
            models.retain(|json| args::listed(json).is_ok_and(|spec| spec.base.is_none()));
        }
        if defaults.contains_key("model") {
            defaults.remove("models");
        }
        for option in ["model", "models"] {
            defaults.entry(option.into()).and_modify(|values| values.truncate(1));
        }
    }
    Ok(())
}

/// The option's name and values, if its variable or the file gives any.
fn setting(option: &Arg, file: &Settings) -> Result<Option<(String, Vec<String>)>> {
    let Some(name) = option.get_long() else { return Ok(None) };
    let in_file = || Some((format!("{name:?} in the settings file"), file.get(name)?.clone()));
    let Some((source, values)) = variable(name).map(|(source, value)| (source, vec![value])).or_else(in_file) else {
        return Ok(None);
    };
    ensure!(values.len() == 1 || matches!(option.get_action(), ArgAction::Append), "{source} takes one value");
    let parser = lenient(option.clone()).get_value_parser().clone();
    let probe = Arg::new("value").long("value").value_parser(parser).value_delimiter(option.get_value_delimiter());
    for value in &values {
        let parsed =
            Command::new("skein").arg(&probe).try_get_matches_from(["skein".into(), format!("--value={value}")]);
        ensure!(parsed.is_ok(), "{value:?} is not a valid value for {source}; see `--help` on --{name}");
    }
    Ok(Some((name.to_owned(), values)))
}

/// The option's variable and its value. One that is empty counts as unset.
fn variable(option: &str) -> Option<(String, String)> {
    let name = format!("SKEIN_{}", option.to_uppercase().replace('-', "_"));
    env::var(&name).ok().filter(|value| !value.is_empty()).map(|value| (name, value))
}

/// Lets a switch be set by `1`, `yes` or `on` too.
fn lenient(option: Arg) -> Arg {
    if matches!(option.get_action(), ArgAction::SetTrue) {
        option.value_parser(BoolishValueParser::new())
    } else {
        option
    }
}

fn is_typed(matches: &ArgMatches, option: &Arg) -> bool {
    let id = option.get_id();
    matches.ids().any(|known| known == id) && matches.value_source(id.as_str()) == Some(ValueSource::CommandLine)
}

fn typed_server_side_flags(matches: &ArgMatches) -> Vec<String> {
    let server_side = PipelineArgs::augment_args(Command::new("skein")).arg(Arg::new("workers").long("workers"));
    server_side
        .get_arguments()
        .filter(|option| is_typed(matches, option))
        .filter_map(Arg::get_long)
        .map(str::to_owned)
        .collect()
}

/// The parser goes on to quote the line, which may hold a key.
fn without_quote(error: ConfigError) -> anyhow::Error {
    anyhow!("{}", error.to_string().lines().next().unwrap_or_default())
}

fn read_file(path: &str, command: &Command) -> Result<Settings> {
    let source = config::File::from_str(&text_file::read(path)?, FileFormat::Toml);
    let table: BTreeMap<String, Value> =
        Config::builder().add_source(source).build().map_err(without_quote)?.try_deserialize()?;

    let mut settings = Settings::new();
    for (key, value) in table {
        let name = key.replace('_', "-");
        let mut options = command.get_subcommands().flat_map(Command::get_arguments).chain(command.get_arguments());
        if !options.any(|option| option.get_long() == Some(&name)) {
            bail!("{key:?} is not a setting; `skein COMMAND --help` lists them");
        }
        let values = if let ValueKind::Array(values) = value.kind { values } else { vec![value] };
        if name == "models" {
            settings.insert(name, values.into_iter().map(model_as_json).collect::<Result<_>>()?);
            continue;
        }
        let values = values.into_iter().map(Value::into_string).collect::<Result<_, _>>();
        settings.insert(name, values.with_context(|| format!("{key:?} takes text or a number"))?);
    }
    Ok(settings)
}

/// One table of `[[models]]`.
fn model_as_json(table: Value) -> Result<String> {
    let json = table.try_deserialize::<serde_json::Map<_, _>>().context("each of `models` is a table")?;
    let json = serde_json::Value::from(json).to_string();
    args::listed(&json).context("in [[models]]")?;
    Ok(json)
}
