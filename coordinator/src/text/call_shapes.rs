//! The shapes in which models write a tool call. The chat format asks for `{"name": …, "arguments": {…}}`, but models
//! have seen other formats too. A shape whose arguments are in doubt is no call, so a call never loses its arguments.

use serde_json::{Map, Value};

use super::Call;
use super::chat::Tool;

type Object = Map<String, Value>;

const NAME_KEYS: [&str; 4] = ["name", "tool_name", "tool", "function"];
const ARGUMENT_KEYS: [&str; 7] = ["arguments", "parameters", "args", "params", "input", "kwargs", "tool_input"];
/// A call, or a list of calls, may stand under one of these.
const WRAPPER_KEYS: [&str; 4] = ["function", "function_call", "tool_call", "tool_calls"];
/// These say what a call is, and are not among its arguments unless the tool has such a parameter.
const LABEL_KEYS: [&str; 2] = ["type", "id"];

/// The calls in a block of JSON, unless it holds anything else.
pub(super) fn parse(block: &str, tools: &[Tool]) -> Option<Vec<Call>> {
    let mut calls = Vec::new();
    for value in serde_json::Deserializer::from_str(block).into_iter::<Value>() {
        collect(value.ok()?, tools, &mut calls)?;
    }
    if calls.is_empty() { None } else { Some(calls) }
}

/// Arguments as an object, which may have been written as a string of JSON. Null and blank text stand for none.
pub(super) fn arguments(value: Value) -> Option<Object> {
    match value {
        Value::Object(object) => Some(object),
        Value::Null => Some(Object::new()),
        Value::String(text) if text.trim().is_empty() => Some(Object::new()),
        Value::String(text) => arguments(serde_json::from_str(&text).ok()?),
        _ => None,
    }
}

fn collect(value: Value, tools: &[Tool], calls: &mut Vec<Call>) -> Option<()> {
    let mut object = match value {
        Value::Array(values) => return values.into_iter().try_for_each(|value| collect(value, tools, calls)),
        Value::Object(object) => object,
        _ => return None,
    };
    if let Some(tool) = take_tool(&mut object, tools) {
        calls.push(Call { name: tool.name.clone(), arguments: arguments_beside_name(object, tool)?.into() });
        return Some(());
    }
    if let Some(mut inner) = WRAPPER_KEYS.iter().find_map(|key| object.shift_remove(*key)) {
        // The arguments may stand beside the wrapper.
        object.retain(|key, _| !LABEL_KEYS.contains(&key.as_str()));
        if let Value::Object(inner) = &mut inner {
            for (key, value) in object {
                let place = inner.entry(key).or_insert(Value::Null);
                if is_blank(place) {
                    *place = value;
                }
            }
        }
        return collect(inner, tools, calls);
    }
    // The name may have slipped in among the arguments.
    let mut inner = arguments(object.shift_remove("arguments")?)?;
    let tool = take_tool(&mut inner, tools).filter(|_| object.is_empty())?;
    calls.push(Call { name: tool.name.clone(), arguments: inner.into() });
    Some(())
}

/// Takes out the field that names one of the tools.
fn take_tool<'a>(object: &mut Object, tools: &'a [Tool]) -> Option<&'a Tool> {
    let find = |name: &str| tools.iter().find(|tool| tool.name == name);
    for key in NAME_KEYS {
        let Some(name) = object.get(key).and_then(Value::as_str) else { continue };
        if let Some(tool) = find(name).or_else(|| find(name.strip_prefix("functions.")?)) {
            object.shift_remove(key);
            return Some(tool);
        }
    }
    None
}

/// `rest` is a call without its name. Its arguments are in one of its fields, or else they are its fields.
fn arguments_beside_name(mut rest: Object, tool: &Tool) -> Option<Object> {
    let is_parameter = |key: &str| tool.parameters["properties"].get(key).is_some();
    rest.retain(|key, _| is_parameter(key) || !LABEL_KEYS.contains(&key.as_str()));

    let holds_arguments = |key: &&str| rest.contains_key(*key) && (*key == "arguments" || !is_parameter(key));
    let keys: Vec<_> = ARGUMENT_KEYS.into_iter().filter(holds_arguments).collect();
    let Some(&key) = keys.iter().find(|key| !is_blank(&rest[**key])).or(keys.first()) else { return Some(rest) };
    let mut arguments = arguments(rest.shift_remove(key)?)?;

    // A model that describes a tool repeats its schema.
    let is_schema = arguments.get("properties").is_some_and(Value::is_object) && !is_parameter("properties");
    if is_schema && arguments.get("type").is_some_and(|kind| kind == "object") {
        return None;
    }
    for (key, value) in rest {
        if is_parameter(&key) {
            arguments.entry(key).or_insert(value);
        }
    }
    Some(arguments)
}

fn is_blank(value: &Value) -> bool {
    arguments(value.clone()).is_some_and(|arguments| arguments.is_empty())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn calls(block: Value, parameters: &[&str]) -> Option<Vec<Value>> {
        let properties: Value = parameters.iter().map(|name| (*name, json!({}))).collect();
        let tool = Tool::named("f", json!({ "properties": properties }));
        let calls = parse(&block.to_string(), &[tool])?;
        assert!(calls.iter().all(|call| call.name == "f"));
        Some(calls.into_iter().map(|call| call.arguments).collect())
    }

    #[test]
    fn every_shape_keeps_its_arguments() {
        let oslo = json!({ "city": "Oslo" });
        let plain = json!({ "name": "f", "arguments": oslo });
        for block in [
            plain.clone(),
            json!({ "name": "f", "parameters": oslo }),
            json!({ "type": "tool_use", "id": "1", "name": "f", "input": oslo }),
            json!({ "tool": "f", "args": oslo }),
            json!({ "function": "f", "params": oslo }),
            json!({ "name": "functions.f", "arguments": oslo.to_string() }),
            json!({ "name": "f", "city": "Oslo" }),
            json!({ "name": "f", "arguments": {}, "city": "Oslo" }),
            json!({ "arguments": { "name": "f", "city": "Oslo" } }),
            json!({ "name": "f", "kwargs": oslo }),
            json!({ "name": "f", "arguments": {}, "parameters": oslo }),
            json!({ "name": "f", "arguments": null, "input": oslo }),
            json!({ "function": { "name": "f" }, "arguments": oslo }),
            json!({ "type": "function", "function": { "name": "f", "arguments": "" }, "parameters": oslo }),
            json!([plain]),
            json!({ "type": "function", "function": plain }),
            json!({ "tool_calls": [{ "id": "1", "function": plain }] }),
        ] {
            assert_eq!(calls(block.clone(), &["city"]), Some(vec![oslo.clone()]), "{block}");
        }
        assert_eq!(calls(json!([plain, { "name": "f" }]), &["city"]), Some(vec![oslo, json!({})]));
    }

    #[test]
    fn a_parameter_is_not_taken_for_a_wrapper_or_a_label() {
        let arguments = json!({ "input": { "a": 1 }, "type": "t" });
        let flat = json!({ "name": "f", "input": { "a": 1 }, "type": "t" });
        assert_eq!(calls(flat, &["input", "type"]), Some(vec![arguments]));
    }

    #[test]
    fn a_block_whose_meaning_is_in_doubt_is_no_call() {
        for block in [
            json!({ "name": "g", "arguments": {} }),
            json!({ "name": "f", "arguments": "{\"city\": \"Os" }),
            json!({ "name": "f", "arguments": ["Oslo"] }),
            json!({ "name": "f", "parameters": { "type": "object", "properties": { "city": {} } } }),
            json!([{ "name": "f" }, 1]),
            json!([]),
        ] {
            assert_eq!(calls(block.clone(), &["city"]), None, "{block}");
        }
    }
}
