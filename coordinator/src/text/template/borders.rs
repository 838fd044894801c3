//! What a template writes between messages, learnt by rendering a few chats with it.

use serde_json::Value;

use super::marks::{PLACEHOLDER, is_mark};
use super::{Ending, Renderer, common_prefix, placeholder};

#[derive(Clone)]
pub(super) struct Borders {
    /// What follows the text of a user's message, and of an answer, when the chat ends there.
    pub(super) after_user: String,
    pub(super) after_answer: String,
    /// What comes between `after_answer` and the text of a user's message.
    pub(super) before_user: String,
    /// The special token with which the model ends its turn.
    pub(super) end_token: Option<u32>,
    /// The ordinary text with which it ends its turn or starts the user's, if that takes no special token.
    pub(super) end_text: Option<String>,
    /// The ordinary texts that start a turn, such as `User:`. A template whose turns need special tokens has none.
    labels: Vec<String>,
    labels_begin_lines: bool,
}

impl Borders {
    /// `tools` is null for a chat without any.
    pub(super) fn probe(renderer: &Renderer, tools: &Value) -> Result<Self, String> {
        let around = |roles: &[&str]| around_messages(renderer, roles, tools);
        let borders = around(&["user", "assistant", "user"])?;
        let (to_answer, to_user) = (&borders[1], &borders[2]);
        let after_user = common_prefix(to_answer, &around(&["user"])?[1]).to_owned();
        let after_answer = common_prefix(to_user, &around(&["user", "assistant"])?[2]).to_owned();

        let mut labels = Vec::new();
        let mut end_text = None;
        if is_ordinary(to_answer) || is_ordinary(to_user) {
            labels.extend(label(to_answer, &after_user));
            labels.extend(label(to_user, &after_answer));
            // A template may refuse either of these roles.
            if let Ok(borders) = around(&["system", "user"]) {
                // A preamble, such as the list of tools, may stand before the system's own label.
                labels.extend(label(&borders[0], ""));
                labels.extend(lines(&borders[0]).next_back().map(str::to_owned));
            }
            if let Ok(borders) = around(&["user", "assistant", "tool"]) {
                labels.extend(label(&borders[2], &after_answer));
            }
            let closes_with_text = !after_answer.trim().is_empty() && !after_answer.contains(is_mark);
            let end = if closes_with_text { &after_answer } else { header(to_user) };
            end_text = Some(end.trim_end().to_owned()).filter(|text| !text.is_empty());
        }
        labels.dedup();
        let follows_a_line_break = |label: String| header(to_user).contains(&format!("\n{label}"));
        Ok(Self {
            before_user: to_user[after_answer.len()..].to_owned(),
            end_token: to_user.chars().find_map(|letter| renderer.marks.id(letter)),
            labels_begin_lines: label(to_user, &after_answer).is_some_and(follows_a_line_break),
            after_user,
            after_answer,
            end_text,
            labels,
        })
    }

    /// Changes a text just enough that it starts no turn.
    pub(super) fn within_one_turn(&self, mut text: String) -> String {
        for label in &self.labels {
            let first = label.ceil_char_boundary(1);
            let broken = format!("{} {}", &label[..first], &label[first..]);
            if !self.labels_begin_lines {
                text = text.replace(label, &broken);
                continue;
            }
            // The template may put a message at the start of a line.
            if self.before_user.ends_with('\n') && text.trim_start().starts_with(label) {
                text = text.replacen(label, &broken, 1);
            }
            let mut joined = String::new();
            for part in text.split_inclusive(label) {
                // Some templates turn a carriage return into a line feed.
                match part.strip_suffix(label).filter(|before| before.ends_with(['\n', '\r'])) {
                    Some(before) => joined += &format!("{} {label}", before.trim_end()),
                    None => joined += part,
                }
            }
            text = joined;
        }
        text
    }

    /// Whether a turn ends with these last few tokens.
    pub(super) fn ends_turn(&self, last: &str) -> bool {
        let fits = |closing: &String| !closing.is_empty() && (last.ends_with(closing) || closing.ends_with(last));
        self.after_answer.is_empty() || fits(&self.after_answer) || fits(&self.after_user)
    }

    /// The white space with which the template joins a turn to the one before.
    pub(super) fn between_turns(&self) -> &str {
        &self.before_user[..self.before_user.len() - self.before_user.trim_start().len()]
    }
}

/// What the template writes before, between and after the texts of messages with these roles.
fn around_messages(renderer: &Renderer, roles: &[&str], tools: &Value) -> Result<Vec<String>, String> {
    let messages = Vec::from_iter(roles.iter().map(|role| placeholder(role)));
    let text = renderer.render(&messages, tools.clone(), Ending::Turn)?;
    let borders = Vec::from_iter(text.split(PLACEHOLDER).map(str::to_owned));
    if borders.len() != roles.len() + 1 {
        return Err("it does not write each message once".into());
    }
    Ok(borders)
}

/// The line of a border that starts the next turn. That is the first after the `closing` of the turn before, unless the
/// template always writes the two together.
fn label(border: &str, closing: &str) -> Option<String> {
    let first_line = |text| lines(text).next();
    border.strip_prefix(closing).and_then(first_line).or(first_line(border)).map(str::to_owned)
}

/// The lines of a border's header that are not blank.
fn lines(border: &str) -> impl DoubleEndedIterator<Item = &str> {
    header(border).lines().map(str::trim).filter(|line| !line.is_empty())
}

/// The part of a border after its last special token.
fn header(border: &str) -> &str {
    border.rsplit(is_mark).next().unwrap_or(border)
}

/// Whether a turn starts there with ordinary text. In `<|im_start|>user`, it starts with the token.
fn is_ordinary(border: &str) -> bool {
    let header = header(border);
    !header.trim().is_empty() && (header == border || header.starts_with(char::is_whitespace))
}
