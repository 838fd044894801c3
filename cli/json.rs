//! The JSON that `--json` and `skein batch` print, and that `--tools` and `skein batch` read.

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::{Value, json};
use skein_sdk::v1::{
    ChatMessage, FinishReason, GenerateResponse, RankResponse, RankedToken, Role, Sample, ScoreResponse, TokenLogprob,
    Tool, ToolCall, Usage,
};

/// A chat's reply always has `reasoning`. The fields that were not asked for are left out.
pub(crate) fn reply(whole: &GenerateResponse, is_chat: bool) -> Value {
    let finish_reason = match whole.finish_reason() {
        FinishReason::Length => "length",
        FinishReason::ToolCalls => "tool_calls",
        _ => "stop",
    };
    let mut object = json!({ "text": whole.text, "tokens": whole.tokens, "finish_reason": finish_reason, "usage": usage(whole.usage) });
    if is_chat {
        object["reasoning"] = whole.reasoning.clone().into();
    }
    if let Some(state) = &whole.state {
        object["state"] = state.id.clone().into();
    }
    if !whole.fingerprint.is_empty() {
        object["fingerprint"] = whole.fingerprint.clone().into();
    }
    let sample = |Sample { id, logprob, forced }: &Sample| json!({ "id": id, "logprob": logprob, "forced": forced });
    let lists: [(_, Vec<_>); 5] = [
        ("prompt_token_ids", whole.prompt_token_ids.iter().map(|&id| id.into()).collect()),
        ("samples", whole.samples.iter().map(sample).collect()),
        ("tool_calls", whole.tool_calls.iter().map(call).collect()),
        ("logprobs", whole.logprobs.iter().map(ranked).collect()),
        ("others", whole.others.iter().map(|other| reply(other, is_chat)).collect()),
    ];
    lists.into_iter().filter(|(_, list)| !list.is_empty()).for_each(|(name, list)| object[name] = list.into());
    object
}

pub(crate) fn call(ToolCall { id, name, arguments }: &ToolCall) -> Value {
    json!({ "id": id, "name": name, "arguments": serde_json::from_str::<Value>(arguments).unwrap_or_default() })
}

pub(crate) fn scores(ScoreResponse { tokens, logprobs, .. }: &ScoreResponse) -> Value {
    json!({ "tokens": tokens, "logprobs": logprobs, "logprob": logprobs.iter().copied().map(f64::from).sum::<f64>() })
}

pub(crate) fn ranking(ranking: &RankResponse, texts: &[String]) -> Value {
    let continuations = texts.iter().zip(&ranking.continuations);
    let continuations =
        continuations.map(|(text, ending)| json!({ "text": text, "tokens": ending.tokens, "logprob": ending.logprob }));
    json!({ "best": texts.get(ranking.best as usize), "continuations": continuations.collect::<Value>() })
}

fn usage(usage: Option<Usage>) -> Value {
    let Usage { prompt_tokens, completion_tokens, cached_tokens, .. } = usage.unwrap_or_default();
    json!({ "prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "cached_tokens": cached_tokens })
}

fn ranked(RankedToken { token, top }: &RankedToken) -> Value {
    let entry = |TokenLogprob { id, piece, logprob }: &TokenLogprob| json!({ "id": id, "text": String::from_utf8_lossy(piece), "logprob": logprob });
    let mut own = entry(&token.clone().unwrap_or_default());
    own["top"] = top.iter().map(entry).collect();
    own
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Message {
    role: String,
    content: String,
}

impl Message {
    pub(crate) fn parse(self) -> Result<ChatMessage> {
        let role = match &*self.role {
            "system" => Role::System,
            "user" => Role::User,
            "assistant" => Role::Assistant,
            "tool" => Role::Tool,
            other => bail!("the role {other:?} is not system, user, assistant or tool"),
        };
        Ok(message(role, &self.content))
    }
}

pub(crate) fn message(role: Role, content: &str) -> ChatMessage {
    ChatMessage { role: role.into(), content: content.to_owned(), ..ChatMessage::default() }
}

/// Each is `{name, description, parameters}`, or that inside OpenAI's `{"function": …}`.
pub(crate) fn tools(list: Vec<Value>) -> Result<Vec<Tool>> {
    let tool = |entry: Value| {
        let function = entry.get("function").unwrap_or(&entry);
        Ok(Tool {
            name: function["name"].as_str().context("a tool has no name")?.into(),
            description: function["description"].as_str().unwrap_or_default().into(),
            parameters: function.get("parameters").map(Value::to_string).unwrap_or_default(),
            strict: function["strict"] == true,
        })
    };
    list.into_iter().map(tool).collect()
}
