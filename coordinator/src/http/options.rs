//! The fields that every route which generates takes: OpenAI's, Skein's own, and those of vLLM, llama.cpp and LM Studio.

use std::collections::HashMap;

use serde_json::value::RawValue;
use skein_proto::v1::generate_request::Constraint;
use skein_proto::v1::{Choices, GenerateRequest, Sampling, SaveOptions};

use super::{Fields, Result};
use crate::Limits;

const ANY_OBJECT: &str = r#"{"type":"object"}"#;
/// The bias that rules a token out.
const BANNED: f32 = -100.;

/// Fields that cannot change a reply.
const HARMLESS: &[&str] = &[
    // Accounting, caching and scheduling.
    "user",
    "store",
    "metadata",
    "client_metadata",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
    "prediction",
    "cache_control",
    "cache_prompt",
    "cache_salt",
    "id_slot",
    "slot_id",
    "n_keep",
    "keep_alive",
    "ttl",
    "priority",
    "request_id",
    "session_id",
    "usage",
    "timings_per_token",
    "return_progress",
    // No special token has any text, and none is put before a prompt.
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "add_special_tokens",
    // These tune samplers that must be off.
    "mirostat_tau",
    "mirostat_eta",
    "dynatemp_exponent",
    "xtc_threshold",
    "dry_base",
    "dry_allowed_length",
    "dry_penalty_last_n",
    "dry_sequence_breakers",
];

/// Samplers and outputs that Skein lacks, each with the value that turns it off.
const NEUTRAL: &[(&str, i32)] = &[
    ("typical_p", 1),
    ("typ_p", 1),
    ("tfs_z", 1),
    ("tfs", 1),
    ("length_penalty", 1),
    ("encoder_repetition_penalty", 1),
    ("guidance_scale", 1),
    ("rep_pen", 1),
    ("smoothing_factor", 0),
    ("top_a", 0),
    ("mirostat", 0),
    ("mirostat_mode", 0),
    ("dynatemp_range", 0),
    ("xtc_probability", 0),
    ("dry_multiplier", 0),
    ("min_keep", 0),
    ("n_probs", 0),
    ("no_repeat_ngram_size", 0),
];

/// The request has no prompt yet, and no state.
pub(super) fn request(fields: &mut Fields, limits: &Limits) -> Result<GenerateRequest> {
    let mut request = GenerateRequest {
        sampling: Some(sampling(fields)?),
        min_tokens: fields.limit("min_tokens", 0)?.unwrap_or(0),
        stop_token_ids: fields.take("stop_token_ids")?.unwrap_or_default(),
        ignore_end_of_text: fields.take("ignore_eos")?.unwrap_or(false),
        constraint: constraint(fields)?,
        ..GenerateRequest::default()
    };
    // Of several names for one thing, the later wins.
    let longest = u32::try_from(limits.max_output_tokens).unwrap_or(u32::MAX);
    for name in ["n_predict", "max_tokens", "max_completion_tokens", "max_output_tokens"] {
        request.max_tokens = fields.limit(name, longest)?.or(request.max_tokens);
    }
    for name in ["stop", "stop_sequences"] {
        match fields.text(name) {
            Some(stop) => request.stop.push(stop),
            None => request.stop.extend(fields.take::<Vec<String>>(name)?.unwrap_or_default()),
        }
    }
    request.stop.retain(|stop| !stop.is_empty());
    Ok(request)
}

/// Refuses what no part of the route has taken, unless it cannot change the reply.
pub(super) fn finish(mut fields: Fields, also_harmless: &[&str]) -> Result<()> {
    for &(name, off) in NEUTRAL {
        fields.only(name, off)?;
    }
    // Where this has not been taken, even `{}` asks for something.
    fields.refuse("save_state")?;
    if fields.take::<f32>("top_n_sigma")?.is_some_and(|sigmas| sigmas > 0.) {
        return Err(fields.error("top_n_sigma", "can only be 0 or less"));
    }
    fields.finish(&[HARMLESS, also_harmless].concat())
}

pub(super) fn save(fields: &mut Fields) -> Result<Option<SaveOptions>> {
    let Some(mut save) = fields.object("save_state")? else { return Ok(None) };
    let options = SaveOptions {
        name: save.take("name")?.unwrap_or_default(),
        ttl_seconds: save.take("ttl_seconds")?,
        replace: save.take("replace")?.unwrap_or(false),
        metadata: save.take("metadata")?.unwrap_or_default(),
        forget_tokens: save.take("forget_tokens")?.unwrap_or(false),
        publish: save.take("publish")?.unwrap_or(false),
    };
    save.finish(&[])?;
    Ok(Some(options))
}

/// Adds the constraint of an output format: `{"type": "json_schema", …}` and its like, in any dialect.
pub(super) fn add_format(request: &mut GenerateRequest, fields: &mut Fields, name: &str) -> Result<()> {
    let Some(mut format) = fields.object(name)? else { return Ok(()) };
    match format.take::<String>("type")?.as_deref() {
        None | Some("text") => return format.finish(&[]),
        Some("json_object" | "json_schema") => {}
        Some(_) => return Err(format.error("type", "must be text, json_object or json_schema")),
    }
    if let Some(inner) = format.object("json_schema")? {
        std::mem::replace(&mut format, inner).finish(&["strict"])?;
    }
    if request.constraint.is_some() {
        return Err(fields.error(name, "and another constraint rule each other out"));
    }
    request.constraint = Some(Constraint::JsonSchema(format.raw("schema").map_or(ANY_OBJECT, RawValue::get).into()));
    format.finish(&["name", "description", "strict"])
}

fn sampling(fields: &mut Fields) -> Result<Sampling> {
    Ok(Sampling {
        temperature: fields.take("temperature")?,
        top_p: fields.take("top_p")?,
        top_k: fields.limit("top_k", 0)?,
        min_p: fields.take("min_p")?,
        presence_penalty: fields.take("presence_penalty")?,
        frequency_penalty: fields.take("frequency_penalty")?,
        penalty_decay: fields.take("penalty_decay")?,
        repetition_penalty: repetition_penalty(fields)?,
        // -1 asks for a random seed.
        seed: fields.integer("seed")?.filter(|&seed| seed != -1).map(|seed| seed as u64),
        logit_bias: logit_bias(fields)?,
    })
}

/// llama.cpp also says how far back the penalty looks. Here that is all the way, which it spells -1.
fn repetition_penalty(fields: &mut Fields) -> Result<Option<f32>> {
    let penalty = fields.take("repetition_penalty")?.or(fields.take("repeat_penalty")?);
    match fields.integer("repeat_last_n")? {
        Some(0) => Ok(None),
        Some(1..) if penalty.is_some_and(|penalty| penalty != 1.) => {
            Err(fields.error("repeat_last_n", "can only be -1 for all tokens, or 0 for none"))
        }
        _ => Ok(penalty),
    }
}

/// OpenAI's map, or llama.cpp's list of pairs, in which `false` bans a token.
fn logit_bias(fields: &mut Fields) -> Result<HashMap<u32, f32>> {
    if !fields.begins_with("logit_bias", '[') {
        return Ok(fields.take("logit_bias")?.unwrap_or_default());
    }
    let pairs: Vec<(u32, &RawValue)> = fields.need("logit_bias")?;
    let bias = |(id, bias): (u32, &RawValue)| match bias.get() {
        "false" => Ok((id, BANNED)),
        number => number.parse().map(|bias| (id, bias)),
    };
    let biases: std::result::Result<_, _> = pairs.into_iter().map(bias).collect();
    biases.map_err(|_| fields.error("logit_bias", "must pair each token id with a number or with false"))
}

fn constraint(fields: &mut Fields) -> Result<Option<Constraint>> {
    let mut all = constraints(fields, ["json_schema", "regex", "choices"])?;
    all.extend(constraints(fields, ["guided_json", "guided_regex", "guided_choice"])?);
    if let Some(mut outputs) = fields.object("structured_outputs")? {
        all.extend(constraints(&mut outputs, ["json", "regex", "choice"])?);
        if outputs.take("json_object")? == Some(true) {
            all.push(("json_object", Constraint::JsonSchema(ANY_OBJECT.into())));
        }
        outputs.finish(&[])?;
    }
    if let [(first, _), (second, _), ..] = &all[..] {
        return Err(fields.error(first, format_args!("and `{second}` rule each other out")));
    }
    Ok(all.pop().map(|(_, constraint)| constraint))
}

/// Takes a schema, a regular expression and choices by these names.
fn constraints(fields: &mut Fields, names: [&'static str; 3]) -> Result<Vec<(&'static str, Constraint)>> {
    let [schema, regex, choices] = names;
    let mut all = Vec::new();
    fields.drop_if_empty(&[regex, choices]);
    if let Some(text) = fields.text(schema).or_else(|| Some(fields.raw(schema)?.get().to_owned())) {
        all.push((schema, Constraint::JsonSchema(text)));
    }
    if let Some(text) = fields.take(regex)? {
        all.push((regex, Constraint::Regex(text)));
    }
    if let Some(texts) = fields.take(choices)? {
        all.push((choices, Constraint::Choices(Choices { texts })));
    }
    Ok(all)
}
