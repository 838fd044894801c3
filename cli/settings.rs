//! Gives every option three sources: its flag, its `SKEIN_*` variable, and its key in the file of `--config`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use clap::builder::BoolishValueParser;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command, CommandFactory, FromArgMatches};
use config::{Config, FileFormat, Value, ValueKind};

use crate::Cli;

const MAX_FILE_BYTES: u64 = 1 << 20;

/// A file's values, by option name.
type Defaults = BTreeMap<String, Vec<String>>;

pub(crate) fn parse() -> Result<Cli> {
    let command = for_each_option(Cli::command(), &with_variable);
    let early = command.clone().ignore_errors(true).try_get_matches().ok();
    let defaults = match early.as_ref().and_then(|matches| matches.get_one::<String>("config")) {
        Some(path) => read_file(path, &command).with_context(|| format!("cannot use the settings in {path:?}"))?,
        None => Defaults::new(),
    };
    let with_default = |option: Arg| match option.get_long().and_then(|name| defaults.get(name)) {
        Some(values) => option.default_values(values).required(false),
        None => option,
    };
    let matches = for_each_option(command, &with_default).get_matches();
    matches.subcommand().map_or(Ok(()), |(_, matches)| check_server_is_alone(matches))?;
    Ok(Cli::from_arg_matches(&matches)?)
}

fn for_each_option(command: Command, change: &impl Fn(Arg) -> Arg) -> Command {
    command.mut_args(change).mut_subcommands(|subcommand| subcommand.mut_args(change))
}

fn with_variable(option: Arg) -> Arg {
    let Some(name) = option.get_long() else { return option };
    let variable = format!("SKEIN_{}", name.to_uppercase().replace('-', "_"));
    let is_switch = matches!(option.get_action(), ArgAction::SetTrue);
    let option = option.env(variable).hide_env(true);
    if is_switch { option.value_parser(BoolishValueParser::new()) } else { option }
}

fn read_file(path: &str, command: &Command) -> Result<Defaults> {
    let mut text = String::new();
    File::open(path)?.take(MAX_FILE_BYTES).read_to_string(&mut text)?;
    ensure!((text.len() as u64) < MAX_FILE_BYTES, "the file is larger than {MAX_FILE_BYTES} bytes");
    let source = config::File::from_str(text.trim_start_matches('\u{feff}'), FileFormat::Toml);
    let table: BTreeMap<String, Value> = Config::builder().add_source(source).build()?.try_deserialize()?;

    let mut defaults = Defaults::new();
    for (key, value) in table {
        let name = key.replace('_', "-");
        let mut options = command.get_subcommands().flat_map(Command::get_arguments).chain(command.get_arguments());
        let Some(option) = options.find(|option| option.get_long() == Some(&name)) else {
            bail!("{key:?} is not a setting; `skein COMMAND --help` lists them");
        };
        let values = if let ValueKind::Array(values) = value.kind { values } else { vec![value] };
        let takes_list = matches!(option.get_action(), ArgAction::Append);
        ensure!(takes_list || values.len() == 1, "{key:?} takes one value");
        let values: Vec<String> = (values.into_iter().map(Value::into_string).collect::<Result<_, _>>())
            .with_context(|| format!("{key:?} takes text or a number"))?;
        for value in &values {
            let parser = Arg::new(name.clone()).long(name.clone()).value_parser(option.get_value_parser().clone());
            let probe = Command::new("skein").arg(parser.value_delimiter(option.get_value_delimiter()));
            let is_valid = probe.try_get_matches_from(["skein".to_owned(), format!("--{name}={value}")]).is_ok();
            ensure!(is_valid, "{value:?} is not a valid value for {key:?}");
        }
        defaults.insert(name, values);
    }
    Ok(defaults)
}

/// A file or the environment may hold both a server and a model, for different commands. A command line may not.
fn check_server_is_alone(matches: &ArgMatches) -> Result<()> {
    let is_typed =
        |id: &str| matches.try_contains_id(id).is_ok() && matches.value_source(id) == Some(ValueSource::CommandLine);
    let has_server = matches.try_contains_id("server").unwrap_or(false);
    match ["model", "tokenizer", "backend", "state_dtype", "workers", "stages"].into_iter().find(|id| is_typed(id)) {
        Some(id) if has_server => {
            bail!("--{} has no effect with --server: pass it to `skein serve`", id.replace('_', "-"))
        }
        _ => Ok(()),
    }
}
