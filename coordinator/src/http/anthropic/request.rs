//! A request for a message, as a request of `skein.v1`.

use skein_proto::v1::{Chat, GenerateRequest, Role, Tool, ToolCall};

use crate::http::conversation::{self, Message, TOOL_MODES};
use crate::http::models::AskedModel;
use crate::http::{Call, Fields, Result, options};

const HARMLESS: &[&str] = &["inference_geo", "speed", "diagnostics", "user_profile_id", "workspace_id"];

pub(super) struct Asked {
    pub(super) model: AskedModel,
    pub(super) request: GenerateRequest,
    pub(super) is_stream: bool,
}

impl Asked {
    pub(super) fn take(call: &Call, mut fields: Fields) -> Result<Self> {
        let mut request = options::request(&mut fields, &call.api.config.limits)?;
        let mut chat = Chat { tools: fields.each("tools", tool)?, ..Chat::default() };
        if let Some(choice) = fields.object("tool_choice")? {
            take_tool_choice(&mut chat, choice)?;
        }
        conversation::take_thinking(&mut chat, &mut fields)?;
        options::add_format(&mut request, &mut fields, "output_format")?;
        if let Some(mut output) = fields.object("output_config")? {
            options::add_format(&mut request, &mut output, "format")?;
            // Here an effort does not turn thinking on.
            if chat.think {
                conversation::take_effort(&mut chat, &mut output, "effort")?;
            }
            output.finish(&["effort"])?;
        }
        if let Some(mut management) = fields.object("context_management")? {
            management.each("edits", check_edit)?;
        }

        let mut messages = vec![Message::new(Role::System, conversation::content(&mut fields, "system")?)];
        messages.extend(fields.each("messages", message)?.into_iter().flatten());
        conversation::set_prompt(&mut request, chat, messages);

        let model = AskedModel::take(&mut fields)?;
        let is_stream = fields.take("stream")?.unwrap_or(false);
        options::finish(fields, HARMLESS)?;
        Ok(Self { model, request, is_stream })
    }
}

/// Each block becomes a message. Those of one speaker are joined again when the chat is rendered.
fn message(mut fields: Fields) -> Result<Vec<Message>> {
    let role = conversation::role(&mut fields)?;
    if let Some(text) = fields.text("content") {
        return Ok(vec![Message::new(role, text)]);
    }
    let blocks = fields.each("content", |mut block| match &*block.need::<String>("type")? {
        "tool_use" => {
            let id = block.text("id").unwrap_or_default();
            let name = block.need_text("name")?;
            Ok(Some(Message::call(ToolCall { id, name, arguments: conversation::text_or_json(&mut block, "input") })))
        }
        "tool_result" => {
            let content = conversation::content(&mut block, "content")?;
            Ok(Some(Message::result(block.text("tool_use_id"), content)))
        }
        kind => Ok(conversation::text_of_part(kind, &mut block)?.map(|text| Message::new(role, text))),
    })?;
    Ok(blocks.into_iter().flatten().collect())
}

fn tool(mut fields: Fields) -> Result<Tool> {
    if let Some(kind) = fields.take::<String>("type")?.filter(|kind| kind != "custom") {
        return Err(fields.error("type", conversation::only_functions(&kind)));
    }
    let examples = fields.raw("input_examples");
    let mut tool = conversation::tool(fields, "input_schema")?;
    if let Some(examples) = examples {
        tool.description += &format!("\nExamples of its arguments: {examples}");
    }
    Ok(tool)
}

fn take_tool_choice(chat: &mut Chat, mut choice: Fields) -> Result<()> {
    match &*choice.need::<String>("type")? {
        "tool" => chat.tool_name = conversation::tool_name(&mut choice)?,
        mode => conversation::set_tool_mode(chat, mode).ok_or_else(|| choice.error("type", TOOL_MODES))?,
    }
    chat.single_call = choice.take("disable_parallel_tool_use")?.unwrap_or(false);
    choice.finish(&[])
}

/// Earlier thoughts are always left out, so an edit that clears them changes nothing.
fn check_edit(mut edit: Fields) -> Result<()> {
    let kind: String = edit.need("type")?;
    if kind.starts_with("clear_thinking") {
        return Ok(());
    }
    Err(edit.error("type", format_args!("is {kind:?}, which is not supported")))
}
