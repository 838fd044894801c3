//! What a template does, learnt by rendering a few chats with it: how turns end, and what it knows of tools and thoughts.

use serde_json::{Value, json};

use super::marks::{PLACEHOLDER, is_mark};
use super::{Ending, Renderer, common_prefix, has_open_thought, placeholder};
use crate::text::CallFormat;

pub(super) struct Layout {
    /// What follows the text of a user's message, and of an answer, when the chat ends there.
    pub(super) after_user: String,
    pub(super) after_answer: String,
    /// What comes between `after_answer` and the text of a user's message.
    pub(super) before_user: String,
    /// The special token with which the model ends its turn.
    pub(super) end_token: Option<u32>,
    /// The ordinary text with which it starts the user's, if that takes no special token.
    pub(super) end_text: Option<String>,
    /// The ordinary texts that start a turn, such as `User:`. A template whose turns need special tokens has none.
    labels: Vec<String>,
    labels_begin_lines: bool,
    /// Without one, the template has no place for tools.
    pub(super) calls: Option<CallFormat>,
    pub(super) thoughts: Thoughts,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Thoughts {
    /// The template does not know them.
    Never,
    OnRequest,
    /// It opens one even when it is told not to.
    Always,
}

impl Layout {
    pub(super) fn probe(renderer: &Renderer, source: &str) -> Result<Self, String> {
        let around = |roles: &[&str]| around_messages(renderer, roles);
        let borders = around(&["user", "assistant", "user"])?;
        let (to_answer, to_user) = (&borders[1], &borders[2]);
        let after_user = common_prefix(to_answer, &around(&["user"])?[1]).to_owned();
        let after_answer = common_prefix(to_user, &around(&["user", "assistant"])?[2]).to_owned();

        let mut labels = Vec::new();
        let mut end_text = None;
        if is_ordinary(to_answer) || is_ordinary(to_user) {
            let to_system = around(&["system", "user"]).map(|mut borders| borders.swap_remove(0)).unwrap_or_default();
            labels = [to_answer, to_user, &to_system].map(|border| header(border).trim().to_owned()).into();
            labels.retain(|label| !label.is_empty());
            end_text = Some(header(to_user).trim_end().to_owned()).filter(|text| !text.is_empty());
        }

        let question = renderer.render(&[placeholder("user")], Value::Null, Ending::Question { thinks: false })?;
        let thoughts = if has_open_thought(&question) {
            Thoughts::Always
        } else if source.contains("<think") {
            Thoughts::OnRequest
        } else {
            Thoughts::Never
        };
        Ok(Self {
            before_user: to_user[after_answer.len()..].to_owned(),
            after_user,
            after_answer,
            end_token: to_user.chars().find_map(|letter| renderer.marks.id(letter)),
            labels_begin_lines: end_text.as_ref().is_some_and(|text| text.starts_with('\n')),
            end_text,
            labels,
            calls: call_format(renderer),
            thoughts,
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
                match part.strip_suffix(label).filter(|before| before.ends_with('\n')) {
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
}

/// What the template writes before, between and after the texts of messages with these roles.
fn around_messages(renderer: &Renderer, roles: &[&str]) -> Result<Vec<String>, String> {
    let messages = Vec::from_iter(roles.iter().map(|role| placeholder(role)));
    let text = renderer.render(&messages, Value::Null, Ending::Turn)?;
    let borders = Vec::from_iter(text.split(PLACEHOLDER).map(str::to_owned));
    if borders.len() != roles.len() + 1 {
        return Err("it does not write each message once".into());
    }
    Ok(borders)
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

fn call_format(renderer: &Renderer) -> Option<CallFormat> {
    let parameters = json!({ "type": "object", "properties": {} });
    let tools = json!([
        { "type": "function", "function": { "name": "listed_tool", "description": "d", "parameters": parameters } }
    ]);
    let call = json!({ "type": "function", "function": { "name": "called_tool", "arguments": {} } });
    let messages =
        [placeholder("user"), json!({ "role": "assistant", "content": "", "tool_calls": [call] }), placeholder("tool")];
    let text = renderer.render(&messages, tools, Ending::Turn).ok()?;
    let (before_call, _) = text.split_once("called_tool")?;
    let (_, answer) = before_call.rsplit_once(PLACEHOLDER)?;
    if !text.contains("listed_tool") {
        return None;
    }
    let is_tagged = answer.contains(CallFormat::Tags.opening());
    Some(if is_tagged { CallFormat::Tags } else { CallFormat::Fence })
}
