//! Reads a conversation's lines from the terminal, with editing, and with a history that outlives the process.

use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::Result;
use rustyline::completion::Completer;
use rustyline::error::ReadlineError;
use rustyline::highlight::Highlighter;
use rustyline::hint::Hinter;
use rustyline::history::FileHistory;
use rustyline::validate::{ValidationContext, ValidationResult, Validator};
use rustyline::{
    Cmd, ConditionalEventHandler, Config, Event, EventContext, EventHandler, Helper, KeyCode, KeyEvent, Modifiers,
    Movement, RepeatCount,
};

use super::command;
use crate::output;

const HISTORY_ENTRIES: usize = 1000;

pub(super) struct Editor {
    editor: rustyline::Editor<Lines, FileHistory>,
    history_file: Option<PathBuf>,
}

impl Editor {
    pub(super) fn new(history_file: Option<PathBuf>) -> Result<Self> {
        let config = Config::builder().max_history_size(HISTORY_ENTRIES)?.history_ignore_space(true).build();
        let mut editor = rustyline::Editor::with_config(config)?;
        editor.set_helper(Some(Lines));
        editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
        editor.bind_sequence(KeyEvent::ctrl('C'), EventHandler::Conditional(Box::new(ClearOrInterrupt)));
        if let Some(file) = &history_file {
            // There is none before the first conversation, and any other fault shows when it is written.
            let _ = editor.load_history(file);
        }
        Ok(Self { editor, history_file })
    }

    /// The next line, or `None` when the user leaves.
    pub(super) fn read(&mut self) -> Result<Option<String>> {
        let mut was_interrupted = false;
        loop {
            match self.editor.readline("> ") {
                Ok(line) => {
                    self.remember(&line)?;
                    return Ok(Some(line));
                }
                Err(ReadlineError::Eof) => return Ok(None),
                Err(ReadlineError::Interrupted) if was_interrupted => return Ok(None),
                // One Ctrl-C too many after a reply must not end the conversation.
                Err(ReadlineError::Interrupted) => {
                    output::note("To leave, press Ctrl-C again, or Ctrl-D, or type /bye.");
                    was_interrupted = true;
                }
                Err(ReadlineError::Io(error)) if error.kind() == ErrorKind::InvalidData => {
                    output::note("That line was not UTF-8.");
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    fn remember(&mut self, line: &str) -> Result<()> {
        self.editor.add_history_entry(line)?;
        if let Some(file) = &self.history_file
            && let Err(error) = self.editor.append_history(file)
        {
            output::note(format_args!("The history is not kept, since {file:?} cannot be written: {error}"));
            self.history_file = None;
        }
        Ok(())
    }
}

struct ClearOrInterrupt;

impl ConditionalEventHandler for ClearOrInterrupt {
    fn handle(&self, _: &Event, _: RepeatCount, _: bool, context: &EventContext<'_>) -> Option<Cmd> {
        Some(if context.line().is_empty() { Cmd::Interrupt } else { Cmd::Kill(Movement::WholeBuffer) })
    }
}

/// Lets Enter begin a new line inside quotes.
struct Lines;

impl Validator for Lines {
    fn validate(&self, context: &mut ValidationContext<'_>) -> rustyline::Result<ValidationResult> {
        let is_unfinished = command::is_unfinished(context.input());
        Ok(if is_unfinished { ValidationResult::Incomplete } else { ValidationResult::Valid(None) })
    }
}

impl Completer for Lines {
    type Candidate = String;
}

impl Hinter for Lines {
    type Hint = String;
}

impl Highlighter for Lines {}

impl Helper for Lines {}
