//! A request for a response, but for its input.

use serde_json::value::RawValue;
use skein_model::sampling::Sampling;
use skein_proto::v1::{Chat, GenerateRequest, Tool, ToolChoice};

use super::input::Input;
use super::output::Form;
use crate::http::json::{List, Object, Verbatim, typed};
use crate::http::models::AskedModel;
use crate::http::{Call, Fields, Result, conversation, options};

/// A prompt that is too long is refused whatever `truncation` says, and `max_tool_calls` counts only hosted tools.
const HARMLESS: &[&str] = &["truncation", "max_tool_calls", "stream_options"];

pub(super) struct Asked {
    pub(super) model: AskedModel,
    /// It has no prompt yet, and the chat has no messages.
    pub(super) request: GenerateRequest,
    pub(super) chat: Chat,
    pub(super) instructions: String,
    pub(super) input: Input,
    pub(super) form: Form,
}

impl Asked {
    pub(super) fn take(call: &Call, mut fields: Fields) -> Result<Self> {
        let mut settings = Object::new();
        for name in ["instructions", "previous_response_id", "metadata", "reasoning"] {
            settings.set(name, Verbatim(fields.peek(name).map(RawValue::get)));
        }
        match fields.peek("text") {
            Some(text) => settings.set("text", Verbatim(Some(text.get()))),
            None => settings.set("text", Object::new().with("format", typed("text"))),
        }

        let mut request = options::request(&mut fields, &call.api.config.limits)?;
        if let Some(mut text) = fields.object("text")? {
            options::add_format(&mut request, &mut text, "format")?;
            text.only("verbosity", "medium")?;
            text.finish(&[])?;
        }
        let mut chat = Chat::default();
        conversation::take_openai_tools(&mut chat, &mut fields)?;
        conversation::take_thinking(&mut chat, &mut fields)?;
        let mut wants_summary = false;
        if let Some(mut reasoning) = fields.object("reasoning")? {
            conversation::take_effort(&mut chat, &mut reasoning, "effort")?;
            wants_summary = reasoning.raw("summary").or(reasoning.raw("generate_summary")).is_some();
            reasoning.only("mode", "standard")?;
            reasoning.finish(&["context"])?;
        }
        refuse_logprobs(&mut fields)?;
        echo(&mut settings, &request, &chat);

        let form = Form {
            settings,
            is_stream: fields.take("stream")?.unwrap_or(false),
            is_stored: fields.take("store")?.unwrap_or(true),
            wants_summary,
        };
        let asked = Self {
            model: AskedModel::take(&mut fields)?,
            instructions: conversation::content(&mut fields, "instructions")?,
            input: Input::take(&mut fields, &call.api.config.limits)?,
            request,
            chat,
            form,
        };
        options::finish(fields, HARMLESS)?;
        Ok(asked)
    }
}

/// All else that `include` can name belongs to hosted tools, or to thoughts that are sent back, which are never read.
fn refuse_logprobs(fields: &mut Fields) -> Result<()> {
    let included: Vec<String> = fields.take("include")?.unwrap_or_default();
    if included.iter().any(|part| part == "message.output_text.logprobs") {
        return Err(fields.error("include", "cannot have logprobs; /v1/chat/completions gives them"));
    }
    fields.only("top_logprobs", 0)
}

/// A response repeats the settings that it was made with.
pub(super) fn echo_sampling(settings: &mut Object, request: &GenerateRequest, default: &Sampling) {
    let sampling = request.sampling.as_ref();
    settings.set("temperature", sampling.and_then(|asked| asked.temperature).unwrap_or(default.temperature));
    settings.set("top_p", sampling.and_then(|asked| asked.top_p).unwrap_or(default.top_p));
}

fn echo(settings: &mut Object, request: &GenerateRequest, chat: &Chat) {
    settings.set("max_output_tokens", request.max_tokens);
    settings.set("parallel_tool_calls", !chat.single_call);
    settings.set("tools", chat.tools.iter().map(echo_tool).collect::<List>());
    match chat.tool_choice() {
        _ if !chat.tool_name.is_empty() => settings.set("tool_choice", typed("function").with("name", &chat.tool_name)),
        ToolChoice::Unspecified => settings.set("tool_choice", "auto"),
        ToolChoice::None => settings.set("tool_choice", "none"),
        ToolChoice::Required => settings.set("tool_choice", "required"),
    }
}

fn echo_tool(tool: &Tool) -> Object {
    typed("function")
        .with("name", &tool.name)
        .with("description", &tool.description)
        .with("parameters", Verbatim(Some(&*tool.parameters).filter(|schema| !schema.is_empty())))
        .with("strict", tool.strict)
}
