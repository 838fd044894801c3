//! Checks what a request's reply must be, and compiles that into a grammar.

use std::sync::Arc;
use std::time::Duration;

use llguidance::Matcher;
use serde_json::Value;
use skein_model::Weights;
use skein_proto::v1::generate_request::{Constraint, Prompt};
use skein_proto::v1::{Choices, GenerateRequest, ToolChoice};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::Status;

use super::chat::Chat;
use super::prompt::tokenizer;
use super::{half_the_cores, require, within};
use crate::Limits;
use crate::models::ServedModel;
use crate::text::{Answer, Cancellation, Compiler};

pub(super) struct Grammars {
    /// Hard grammars must leave cores for other work, and yet a few of them must not keep all others waiting.
    turns: Arc<Semaphore>,
}

impl Grammars {
    pub(super) fn new() -> Self {
        Self { turns: Arc::new(Semaphore::new(half_the_cores().max(4))) }
    }

    /// Waits for a turn to compile, if the request needs one.
    pub(super) async fn turn(
        &self,
        request: &GenerateRequest,
        patience: Duration,
    ) -> Result<Option<OwnedSemaphorePermit>, Status> {
        let constrains_calls = match &request.prompt {
            Some(Prompt::Chat(chat)) => must_call(chat) || chat.tools.iter().any(|tool| tool.strict),
            _ => false,
        };
        if request.constraint.is_none() && !constrains_calls {
            return Ok(None);
        }
        match tokio::time::timeout(patience, self.turns.clone().acquire_owned()).await {
            Ok(Ok(turn)) => Ok(Some(turn)),
            _ => Err(Status::resource_exhausted("too many constraints are being compiled; try again later")),
        }
    }
}

/// Gives no grammar if the reply may be anything.
pub(super) fn compile(
    model: &ServedModel,
    constraint: Option<Constraint>,
    chat: Option<&Chat>,
    cancellation: &Cancellation,
) -> Result<Option<Matcher>, Status> {
    let must_call = chat.is_some_and(|chat| chat.must_call);
    let answer = match constraint {
        Some(constraint) => {
            require(!must_call, "a required call and a constraint rule each other out")?;
            Some(answer(&model.limits, constraint)?)
        }
        None if must_call => None,
        None if chat.is_some_and(Chat::has_strict_tool) => Some(Answer::Text),
        None => return Ok(None),
    };
    let tokenizer = tokenizer(model)?;
    let vocab = model.checkpoint.shape().vocab;
    let compiler = model.compiler.get_or_init(|| Compiler::new(tokenizer, vocab, model.call_format()));
    let compiler = compiler.as_ref().map_err(|cause| unusable(cause.clone()))?;
    let tools = chat.map_or(&[][..], |chat| &chat.tools);
    compiler.compile(answer, tools, cancellation).map(Some).map_err(unusable)
}

pub(super) fn must_call(chat: &skein_proto::v1::Chat) -> bool {
    chat.tool_choice() == ToolChoice::Required || !chat.tool_name.is_empty()
}

pub(super) fn unusable(cause: String) -> Status {
    Status::invalid_argument(format!("the constraint cannot be used: {cause}"))
}

fn answer(limits: &Limits, constraint: Constraint) -> Result<Answer, Status> {
    let fits = |bytes| within("the constraint's size in bytes is", bytes, limits.max_schema_bytes, "max-schema-bytes");
    match constraint {
        Constraint::JsonSchema(text) => {
            fits(text.len())?;
            let schema = parse_schema(&text)?;
            check_schema(limits, &schema)?;
            Ok(Answer::Json(schema))
        }
        Constraint::Regex(regex) => {
            require(!regex.is_empty(), "the regular expression is empty")?;
            fits(regex.len())?;
            Ok(Answer::Regex(regex))
        }
        Constraint::Choices(Choices { texts }) => {
            let is_sound = !texts.is_empty() && texts.iter().all(|text| !text.is_empty());
            require(is_sound, "there must be choices, and none may be empty")?;
            fits(texts.iter().map(String::len).sum())?;
            Ok(Answer::Choice(texts))
        }
    }
}

pub(super) fn parse_schema(text: &str) -> Result<Value, Status> {
    match serde_json::from_str(text) {
        Ok(fields) => Ok(Value::Object(fields)),
        Err(error) => Err(Status::invalid_argument(format!("the schema is not a JSON object: {error}"))),
    }
}

/// Whether the schema is small enough to be compiled.
pub(super) fn check_schema(limits: &Limits, schema: &Value) -> Result<(), Status> {
    within("the number of the schema's parts is", parts(schema), limits.max_schema_parts, "max-schema-parts")?;
    within("the schema's depth is", depth(schema), limits.max_schema_depth, "max-schema-depth")
}

/// The number of values that could be schemas.
fn parts(value: &Value) -> usize {
    match value {
        Value::Object(fields) => 1 + fields.values().map(parts).sum::<usize>(),
        Value::Array(items) => items.iter().map(parts).sum(),
        Value::Bool(_) => 1,
        _ => 0,
    }
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}
