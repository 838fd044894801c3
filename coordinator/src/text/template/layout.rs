//! What a template does, learnt by rendering a few chats with it: how turns end, and what it knows of tools and thoughts.

use serde_json::{Value, json};

use super::borders::Borders;
use super::marks::PLACEHOLDER;
use super::{Ending, Renderer, has_open_thought, placeholder};
use crate::text::CallFormat;

pub(super) struct Layout {
    pub(super) plain: Borders,
    /// Some templates write a chat that has tools in a wholly different way.
    pub(super) with_tools: Borders,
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
        let plain = Borders::probe(renderer, &Value::Null)?;
        let with_tools = Borders::probe(renderer, &sample_tools()).unwrap_or_else(|_| plain.clone());
        let question = renderer.render(&[placeholder("user")], Value::Null, Ending::Question { thinks: false })?;
        let thoughts = if has_open_thought(&question) {
            Thoughts::Always
        } else if source.contains("<think") {
            Thoughts::OnRequest
        } else {
            Thoughts::Never
        };
        Ok(Self { plain, with_tools, calls: call_format(renderer), thoughts })
    }
}

fn sample_tools() -> Value {
    let parameters = json!({ "type": "object", "properties": {} });
    json!([{ "type": "function", "function": { "name": "listed_tool", "description": "d", "parameters": parameters } }])
}

fn call_format(renderer: &Renderer) -> Option<CallFormat> {
    let call = json!({ "type": "function", "function": { "name": "called_tool", "arguments": {} } });
    let messages =
        [placeholder("user"), json!({ "role": "assistant", "content": "", "tool_calls": [call] }), placeholder("tool")];
    let text = renderer.render(&messages, sample_tools(), Ending::Turn).ok()?;
    let (before_call, _) = text.split_once("called_tool")?;
    let (_, answer) = before_call.rsplit_once(PLACEHOLDER)?;
    if !text.contains("listed_tool") {
        return None;
    }
    let is_tagged = answer.contains(CallFormat::Tags.opening());
    Some(if is_tagged { CallFormat::Tags } else { CallFormat::Fence })
}
