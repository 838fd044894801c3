//! What `/set` changes. Its names and values are those of the command's options, and the same parser reads them.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, bail};
use clap::{Args, FromArgMatches};
use skein_sdk::v1::GenerateRequest;

use crate::args::RequestArgs;

/// A conversation shows one reply, as text.
const FOR_ONE_MESSAGE: [&str; 2] = ["n", "top-logprobs"];
const OWN_NAMES: [&str; 3] = ["think", "think-budget", "verbose"];

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) request: RequestArgs,
    pub(crate) think: bool,
    pub(crate) think_budget: Option<u32>,
    pub(crate) verbose: bool,
}

/// Values by the names of their options.
pub(super) type Changes = BTreeMap<String, String>;

impl Settings {
    pub(super) fn with(&self, changes: &Changes) -> Result<Self> {
        let mut settings = self.clone();
        for (name, value) in changes {
            settings.set(name, value)?;
        }
        Ok(settings)
    }

    /// A request that has no prompt yet.
    pub(super) fn request(&self) -> Result<GenerateRequest> {
        self.request.request()
    }

    fn set(&mut self, name: &str, value: &str) -> Result<()> {
        check_name(name)?;
        let invalid = |why: &dyn std::fmt::Display| anyhow!("{value:?} is not a value for {name}: {why}");
        match name {
            "verbose" => self.verbose = switch(name, value)?,
            "think" => {
                self.think = switch(name, value)?;
                self.think_budget = self.think_budget.filter(|_| self.think);
            }
            "think-budget" => self.think_budget = Some(value.parse().map_err(|error| invalid(&error))?),
            _ => match options().try_get_matches_from(["/set".into(), format!("--{name}={value}")]) {
                Ok(matches) => self.request.update_from_arg_matches(&matches)?,
                Err(error) => match std::error::Error::source(&error) {
                    Some(cause) => return Err(invalid(cause)),
                    None => return Err(invalid(&error.kind())),
                },
            },
        }
        Ok(())
    }
}

pub(super) fn check_name(name: &str) -> Result<()> {
    let options = options();
    let options = options.get_arguments().filter_map(|option| option.get_long());
    let names: Vec<_> = options.filter(|name| !FOR_ONE_MESSAGE.contains(name)).chain(OWN_NAMES).collect();
    if !names.contains(&name) {
        bail!("there is no setting {name:?}; there are {}", names.join(", "));
    }
    Ok(())
}

fn options() -> clap::Command {
    RequestArgs::augment_args_for_update(clap::Command::new("/set"))
}

fn switch(name: &str, value: &str) -> Result<bool> {
    match value {
        "on" | "true" => Ok(true),
        "off" | "false" => Ok(false),
        _ => bail!("{name} is either on or off"),
    }
}
