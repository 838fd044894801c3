//! Rewrites a JSON schema in the keywords that llguidance knows. Pydantic, Zod and MCP servers write others, most of
//! which forbid nothing or can be said in another way. A keyword that is left is refused by the compiler, by name.

use regex_syntax::ast::ErrorKind;
use serde_json::{Map, Value, json};

use super::cost;

type Schema = Map<String, Value>;

/// The formats that are enforced. Any other is only a note, as the specification has it.
const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
const ANNOTATIONS: [&str; 4] = ["deprecated", "contentSchema", "$vocabulary", "$dynamicAnchor"];
/// These forbid nothing when they are `true` or `{}`.
const HARMLESS_IF_EMPTY: [&str; 5] =
    ["propertyNames", "unevaluatedProperties", "unevaluatedItems", "dependencies", "dependentSchemas"];

/// The keywords that hold a schema or a list of them, and those that hold schemas by name.
const SUBSCHEMAS: [&str; 7] =
    ["items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"];
const NAMED_SUBSCHEMAS: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];

const UUID: &str = "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$";

pub(super) fn simplify(value: &mut Value) -> Result<(), String> {
    let root = value.clone();
    simplify_within(value, &root)
}

fn simplify_within(value: &mut Value, root: &Value) -> Result<(), String> {
    let simplify = |inner: &mut Value| simplify_within(inner, root);
    let schema = match value {
        Value::Array(schemas) => return schemas.iter_mut().try_for_each(simplify),
        Value::Object(schema) => schema,
        _ => return Ok(()),
    };
    if schema.get("not").is_some_and(allows_all) {
        *value = false.into();
        return Ok(());
    }
    drop_harmless_keywords(schema);
    check_pattern(schema)?;
    spell_out_property_names(schema, root);

    // The options of a tagged union rule each other out, which the compiler cannot see through a `$ref`.
    if schema.contains_key("discriminator")
        && !schema.contains_key("anyOf")
        && let Some(options) = schema.shift_remove("oneOf")
    {
        schema.insert("anyOf".into(), options);
    }

    for (keyword, inner) in schema {
        match inner {
            Value::Object(named) if NAMED_SUBSCHEMAS.contains(&keyword.as_str()) => {
                named.values_mut().try_for_each(simplify)?;
            }
            inner if SUBSCHEMAS.contains(&keyword.as_str()) => simplify(inner)?,
            _ => {}
        }
    }
    Ok(())
}

fn drop_harmless_keywords(schema: &mut Schema) {
    let has_contains = schema.contains_key("contains");
    let needs_no_match =
        schema.get("minContains").is_some_and(|count| count == 0) && !schema.contains_key("maxContains");
    let is_no_array = schema.get("type").and_then(Value::as_str).is_some_and(|kind| kind != "array");
    let has_no_unevaluated = schema.contains_key("additionalProperties");
    let has_condition = schema.contains_key("if") && (schema.contains_key("then") || schema.contains_key("else"));
    let has_one_item = schema.get("maxItems").and_then(Value::as_u64).is_some_and(|count| count <= 1);
    schema.retain(|keyword, value| {
        let is_harmless = match keyword.as_str() {
            "format" => value.as_str().is_some_and(|format| !FORMATS.contains(&format)),
            "uniqueItems" => value == false || has_one_item || is_no_array,
            "not" => value == false,
            "contains" => needs_no_match,
            "minContains" | "maxContains" => !has_contains || needs_no_match,
            "unevaluatedProperties" if has_no_unevaluated => true,
            "dependentRequired" => value.as_object().is_some_and(|lists| lists.values().all(|list| *list == json!([]))),
            "if" | "then" | "else" => !has_condition,
            keyword if HARMLESS_IF_EMPTY.contains(&keyword) => allows_all(value),
            keyword => ANNOTATIONS.contains(&keyword),
        };
        !is_harmless
    });
}

/// Zod spells some formats out as a pattern too, with look-around that no lexer can follow. The format stands for it.
fn check_pattern(schema: &mut Schema) -> Result<(), String> {
    let Some(Value::String(pattern)) = schema.get("pattern") else { return Ok(()) };
    match cost::parse(pattern) {
        Ok(_) => Ok(()),
        Err(ErrorKind::UnsupportedLookAround) if schema.contains_key("format") => {
            schema.shift_remove("pattern");
            Ok(())
        }
        Err(cause) => Err(format!("`pattern`: {cause}")),
    }
}

/// A map whose keys are any strings, are listed, match a pattern, are UUIDs, or have bounded lengths.
fn spell_out_property_names(schema: &mut Schema, root: &Value) {
    let Some(Value::Object(names)) = schema.get("propertyNames") else { return };
    let reference = names.get("$ref").and_then(Value::as_str).filter(|_| names.len() == 1);
    let names = reference.and_then(|path| root.pointer(path.strip_prefix('#')?)?.as_object()).unwrap_or(names);
    let length = |keyword: &str| names.get(keyword).and_then(Value::as_u64).map(|count| count.to_string());
    let is_rule = |(keyword, value): &(&String, &Value)| match keyword.as_str() {
        "type" => *value != "string",
        keyword => !["title", "description"].contains(&keyword),
    };
    let rules: Vec<_> = names.iter().filter(is_rule).map(|(keyword, value)| (keyword.as_str(), value)).collect();
    let values = schema.get("additionalProperties").cloned().unwrap_or(true.into());
    let is_plain_map = !schema.contains_key("properties") && !schema.contains_key("patternProperties");

    let (keyword, properties) = match rules[..] {
        [] => {
            schema.shift_remove("propertyNames");
            return;
        }
        // Each name gets a copy of the values' schema, so their product is bounded.
        [("enum", Value::Array(keys))] if is_plain_map && keys.len() * values.to_string().len() <= 1 << 16 => {
            ("properties", keys.iter().filter_map(Value::as_str).map(|key| (key, values.clone())).collect())
        }
        [("pattern", Value::String(pattern))] if is_plain_map => ("patternProperties", json!({ pattern: values })),
        [("format", format)] if is_plain_map && format == "uuid" => ("patternProperties", json!({ UUID: values })),
        _ if is_plain_map
            && rules.iter().all(|(keyword, _)| keyword.ends_with("Length") && length(keyword).is_some()) =>
        {
            let (least, most) = (length("minLength").unwrap_or("0".into()), length("maxLength").unwrap_or_default());
            ("patternProperties", json!({ format!("^.{{{least},{most}}}$"): values }))
        }
        _ => return,
    };
    schema.shift_remove("propertyNames");
    schema.insert(keyword.into(), properties);
    schema.insert("additionalProperties".into(), false.into());
}

fn allows_all(schema: &Value) -> bool {
    schema == true || schema.as_object().is_some_and(Map::is_empty)
}
