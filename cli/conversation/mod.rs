//! `skein chat` on a terminal: a conversation, with commands that begin with a slash.

mod command;
mod editor;
mod settings;

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use skein_sdk::v1::generate_request::Prompt;
use skein_sdk::v1::{
    Chat, ChatMessage, CreateStateRequest, GenerateRequest, Role, SaveOptions, Tool, create_state_request,
};
use skein_sdk::{Client, Code};

use crate::commands::generate::print_reply;
use crate::json::message;
use crate::output;
use command::Command;
use editor::Editor;
use settings::Changes;
pub(crate) use settings::Settings;

/// What the command's options say of a chat.
pub(crate) struct Opening {
    pub(crate) system: Option<String>,
    pub(crate) tools: Vec<Tool>,
    /// The id of the state to start from, or nothing.
    pub(crate) state: String,
    pub(crate) settings: Settings,
}

pub(crate) struct Conversation {
    client: Client,
    opening: Opening,
    changes: Changes,
    system: Option<String>,
    base: Base,
    /// The turns since `base`.
    turns: Vec<ChatMessage>,
    /// The last message, if it was stopped or failed.
    unanswered: Option<String>,
    /// The name that was last saved or loaded, which `/save` may replace.
    own_name: Option<String>,
}

/// The state that the turns follow.
struct Base {
    id: String,
    /// A saved conversation has its instructions in it, so they are not sent again.
    has_instructions: bool,
}

impl Conversation {
    pub(crate) fn new(client: Client, opening: Opening) -> Self {
        Self {
            client,
            changes: Changes::new(),
            system: opening.system.clone(),
            base: Base { id: opening.state.clone(), has_instructions: false },
            turns: Vec::new(),
            unanswered: None,
            own_name: None,
            opening,
        }
    }

    /// The request that would send this message now.
    pub(crate) fn request(&self, text: &str) -> Result<GenerateRequest> {
        self.request_with(&self.changes, text)
    }

    /// Returns when the user leaves. A command or a message that fails does not end the conversation.
    pub(crate) async fn hold(&mut self, history_file: Option<PathBuf>) -> Result<()> {
        output::note("Type a message, or /help. Ctrl-D leaves.");
        let mut editor = Editor::new(history_file)?;
        while let Some(line) = editor.read()? {
            let outcome = match command::parse(&line) {
                Ok(Command::Bye) => break,
                // A save that replaces a state must not be left half done.
                Ok(command @ Command::Save(_)) => self.obey(command).await,
                Ok(command) => tokio::select! {
                    outcome = self.obey(command) => outcome,
                    _ = tokio::signal::ctrl_c() => self.note_stop(),
                },
                Err(error) => Err(error),
            };
            match outcome {
                Err(error) if error.is::<output::Closed>() => return Err(error),
                Err(error) => output::failure(&error),
                Ok(()) => {}
            }
        }
        Ok(())
    }

    /// Saves the turns so far as a new state, and gives its id.
    pub(crate) async fn save(&self, options: SaveOptions) -> Result<String, skein_sdk::Error> {
        let chat = Chat { messages: self.messages(), tools: self.opening.tools.clone(), ..Chat::default() };
        let is_empty = chat.messages.is_empty() && chat.tools.is_empty();
        let prompt = (!is_empty).then_some(create_state_request::Prompt::Chat(chat));
        let request =
            CreateStateRequest { prompt, state: self.base.id.clone(), save: Some(options), ..Default::default() };
        Ok(self.client.create_state(request).await?.state.unwrap_or_default().id)
    }

    async fn obey(&mut self, command: Command<'_>) -> Result<()> {
        match command {
            Command::Nothing | Command::Bye => {}
            Command::Say(text) => self.say(text).await?,
            Command::Help => output::note(command::HELP),
            Command::ShowSettings => self.show_settings(),
            Command::Set { name, value } => self.set(name, value).await?,
            Command::ShowSystem => output::note(self.system.as_deref().unwrap_or("There are no instructions.")),
            Command::SetSystem(text) => {
                self.system = Some(text.to_owned()).filter(|text| !text.is_empty());
                self.base.has_instructions = false;
                output::note(if text.is_empty() { "Removed the instructions." } else { "Set the instructions." });
            }
            Command::Retry => self.retry().await?,
            Command::Save(name) => self.save_as(name).await?,
            Command::ListStates => self.list_states().await?,
            Command::Load(name) => self.load(name).await?,
            Command::Clear => {
                self.start_from(Base { id: self.opening.state.clone(), has_instructions: false });
                self.own_name = None;
                output::note("Cleared the conversation.");
            }
        }
        Ok(())
    }

    async fn say(&mut self, text: &str) -> Result<()> {
        self.unanswered = Some(text.to_owned());
        let is_verbose = self.opening.settings.with(&self.changes)?.verbose;
        let reply = print_reply(&self.client, self.request(text)?, is_verbose).await?;
        self.turns.extend([message(Role::User, text), message(Role::Assistant, &reply)]);
        self.unanswered = None;
        Ok(())
    }

    fn note_stop(&self) -> Result<()> {
        output::line("")?;
        if self.unanswered.is_some() {
            output::note("(Stopped. That message is not part of the conversation; /retry sends it again.)");
        }
        Ok(())
    }

    async fn retry(&mut self) -> Result<()> {
        if let Some(text) = self.unanswered.clone() {
            return self.say(&text).await;
        }
        self.turns.pop();
        let question = self.turns.pop().context("there is no message to send again")?;
        self.say(&question.content).await
    }

    async fn set(&mut self, name: String, value: &str) -> Result<()> {
        settings::check_name(&name)?;
        ensure!(!value.is_empty(), "/set {name} needs a value, or `default`");
        let mut changes = self.changes.clone();
        if name == "think" {
            // A budget turns thinking on.
            changes.remove("think-budget");
        }
        match value {
            "default" => changes.remove(&name),
            value => changes.insert(name.clone(), value.to_owned()),
        };
        // The server judges the value now, so that no later message fails by it.
        self.client.render_prompt(self.request_with(&changes, "Hello")?).await?;
        self.changes = changes;
        output::note(format_args!("Set {name} to {value}."));
        Ok(())
    }

    fn show_settings(&self) {
        if self.changes.is_empty() {
            output::note("Nothing has been changed. /help shows how.");
        }
        for (name, value) in &self.changes {
            output::note(format_args!("{name} {value}"));
        }
    }

    async fn save_as(&mut self, name: &str) -> Result<()> {
        ensure!(!self.messages().is_empty() || !self.base.id.is_empty(), "there is nothing to save yet");
        let replace = self.own_name.as_deref() == Some(name) && self.opening.state != name;
        match self.save(SaveOptions { name: name.to_owned(), replace, ..Default::default() }).await {
            Err(error) if error.code() == Code::AlreadyExists => {
                bail!("another state is named {name:?}; choose a new name")
            }
            saved => saved?,
        };
        // The turns followed the state that has just been replaced, and are now in the new one.
        if replace && self.base.id == name {
            self.start_from(Base { id: name.to_owned(), has_instructions: true });
        }
        self.own_name = Some(name.to_owned());
        output::note(format_args!("Saved. /load {name} goes on from here."));
        Ok(())
    }

    async fn list_states(&self) -> Result<()> {
        let states = self.client.states().await?;
        if states.is_empty() {
            output::note("There are no states yet. /save NAME makes one.");
        }
        for state in &states {
            output::note(crate::commands::state::describe(state));
        }
        Ok(())
    }

    async fn load(&mut self, name: &str) -> Result<()> {
        // This fails for a state that is damaged or belongs to another model, while the conversation is still there.
        let chat = Chat { messages: vec![message(Role::User, "Hello")], ..Chat::default() };
        let trial = GenerateRequest { prompt: Some(Prompt::Chat(chat)), state: name.to_owned(), ..Default::default() };
        self.client.render_prompt(trial).await?;
        self.start_from(Base { id: name.to_owned(), has_instructions: true });
        self.own_name = Some(name.to_owned());
        output::note(format_args!("Loaded {name}."));
        Ok(())
    }

    fn start_from(&mut self, base: Base) {
        self.base = base;
        self.turns.clear();
        self.unanswered = None;
    }

    fn messages(&self) -> Vec<ChatMessage> {
        let system = self.system.iter().filter(|_| !self.base.has_instructions);
        system.map(|text| message(Role::System, text)).chain(self.turns.iter().cloned()).collect()
    }

    fn request_with(&self, changes: &Changes, text: &str) -> Result<GenerateRequest> {
        let settings = self.opening.settings.with(changes)?;
        let mut messages = self.messages();
        messages.push(message(Role::User, text));
        let chat = Chat {
            messages,
            think: settings.think,
            think_budget: settings.think_budget,
            tools: self.opening.tools.clone(),
            ..Chat::default()
        };
        Ok(GenerateRequest { prompt: Some(Prompt::Chat(chat)), state: self.base.id.clone(), ..settings.request()? })
    }
}

/// Where conversations keep their history and their states. It is made if it is missing, for this user alone.
pub(crate) fn own_folder() -> Result<PathBuf> {
    let given = std::env::var_os("XDG_STATE_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let usual = if cfg!(windows) {
        std::env::var_os("LOCALAPPDATA").map(PathBuf::from)
    } else {
        std::env::home_dir().map(|home| home.join(".local/state"))
    };
    let parent = given.or(usual);
    let folder = parent.context("there is no home folder; set XDG_STATE_HOME")?.join("skein");
    let mut builder = std::fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(&folder).with_context(|| format!("cannot make {folder:?}"))?;
    Ok(folder)
}
