//! Constrained output: what an answer may be, as a grammar for llguidance.

use std::sync::Arc;

pub(crate) use llguidance::CancellationHandle as Cancellation;
use llguidance::api::TopLevelGrammar;
use llguidance::earley::SlicedBiasComputer;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory, regex_to_lark};
use serde_json::{Value, json};
use skein_model::Tokenizer;

use super::CallFormat;
use super::chat::{Enforcement, Tool};
use super::cost::Budget;
use super::schema::simplify;

/// The library follows references and properties by recursion. Only the part of this that it touches takes memory.
const STACK_BYTES: usize = 512 << 20;

/// The library allows all tokens of up to 10 or 30 characters at once, if a string has that much room left, and tries
/// the others one by one. These lengths do the same nearer to a string's limit.
const STRING_ENDS: [usize; 6] = [2, 4, 6, 8, 14, 20];

pub(crate) enum Answer {
    /// Any text in which no call could hide.
    Text,
    /// A JSON schema, as an object.
    Json(Value),
    Regex(String),
    Choice(Vec<String>),
}

/// Compiles grammars for one vocabulary and chat format.
pub(crate) struct Compiler {
    factory: ParserFactory,
    calls: CallFormat,
}

impl Compiler {
    pub(crate) fn new(tokenizer: &Tokenizer, vocab: usize, calls: CallFormat) -> Result<Self, String> {
        // A leading 0xFF, which no UTF-8 has, marks a special token. The end of text is one more id, which the model
        // lacks: the guide decides which real tokens may end a reply.
        let word = |id| match tokenizer.piece(id) {
            [0xff, ..] => Vec::new(),
            piece => piece.to_vec(),
        };
        let words: Vec<_> = (0..vocab as u32).map(word).chain([b"\xff<end>".into()]).collect();
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, vocab as u32), &words);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut slices = SlicedBiasComputer::json_slices();
        slices.extend(STRING_ENDS.map(|length| format!(r#"[^"\\\x00-\x1F\x7F]{{1,{length}}}"#)));
        let mut factory =
            ParserFactory::new(&tokens, Default::default(), &slices).map_err(|error| error.to_string())?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { factory, calls })
    }

    /// The reply is the answer, or else calls of the tools. Without an answer, it is one call.
    ///
    /// A cancellation is noticed between two runs of the library, each of which the limits on a request keep short.
    pub(crate) fn compile(
        &self,
        answer: Option<Answer>,
        tools: &[Tool],
        cancellation: &Cancellation,
    ) -> Result<Matcher, String> {
        let compile = || Compilation { factory: &self.factory, calls: self.calls, cancellation }.reply(answer, tools);
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, compile);
            thread.map_err(|error| error.to_string())?.join().unwrap_or_else(|_| Err("its compiler failed".into()))
        })
    }
}

struct Compilation<'a> {
    factory: &'a ParserFactory,
    calls: CallFormat,
    cancellation: &'a Cancellation,
}

impl Compilation<'_> {
    fn reply(&self, answer: Option<Answer>, tools: &[Tool]) -> Result<Matcher, String> {
        let mut budget = Budget::new();
        let answer = answer.map(|answer| answer_rule(answer, self.calls, &mut budget)).transpose()?;
        let any_object = json_rule(json!({ "type": "object" }), Enforcement::Strict, &mut budget)?;
        let mut arguments = vec![any_object.clone(); tools.len()];

        // Strict tools have the first claim on the budget.
        for enforcement in [Enforcement::Strict, Enforcement::BestEffort] {
            for (tool, rule) in tools.iter().zip(&mut arguments).filter(|(tool, _)| tool.enforcement == enforcement) {
                let mut schema = tool.parameters.clone();
                schema["type"] = "object".into();
                match json_rule(schema, enforcement, &mut budget) {
                    Ok(own) => *rule = own,
                    Err(cause) => refuse_if_strict(tool, cause)?,
                }
            }
        }
        let whole = |arguments: &[String]| self.run(lark(answer.as_deref(), self.calls, tools, arguments));
        match whole(&arguments) {
            Err(_) if !tools.is_empty() => {}
            outcome => return outcome,
        }

        // The library does not say which schema it failed on, so each is tried alone.
        for (tool, rule) in tools.iter().zip(&mut arguments).filter(|(_, rule)| **rule != any_object) {
            if let Err(cause) = self.run(format!("start: {rule}\n")) {
                refuse_if_strict(tool, cause)?;
                rule.clone_from(&any_object);
            }
        }
        if let Ok(matcher) = whole(&arguments) {
            return Ok(matcher);
        }

        // They may be too large together.
        for (tool, rule) in tools.iter().zip(&mut arguments) {
            if tool.enforcement != Enforcement::Strict {
                rule.clone_from(&any_object);
            }
        }
        whole(&arguments)
    }

    fn run(&self, lark: String) -> Result<Matcher, String> {
        self.check_cancellation()?;
        let parser = self.factory.create_parser(TopLevelGrammar::from_lark(lark));
        let mut matcher = Matcher::new(Ok(parser.map_err(|error| cause(&error.to_string()))?));
        self.check_cancellation()?;
        matcher.compute_mask().map_err(|error| cause(&error.to_string()))?;
        Ok(matcher)
    }

    fn check_cancellation(&self) -> Result<(), String> {
        if self.cancellation.is_cancelled() { Err("its client has left".into()) } else { Ok(()) }
    }
}

fn refuse_if_strict(tool: &Tool, cause: String) -> Result<(), String> {
    if tool.enforcement == Enforcement::Strict { Err(format!("tool {:?}: {cause}", tool.name)) } else { Ok(()) }
}

/// `arguments` has a rule for each tool.
fn lark(answer: Option<&str>, calls: CallFormat, tools: &[Tool], arguments: &[String]) -> String {
    let start = match (answer, tools) {
        (None, _) => "start: call",
        (Some(_), []) => "start: answer",
        // The last line break may be the start of the user's turn.
        (Some(_), _) => r#"start: answer | call ("\n" call)* "\n"?"#,
    };
    let mut rules = vec![start.to_owned()];
    rules.extend(answer.map(|rule| format!("answer: {rule}")));
    if !tools.is_empty() {
        let call = |(index, tool): (usize, &Tool)| {
            let (before, after) = calls.around_arguments(&tool.name);
            format!("{} arguments{index} {}", quoted(&before), quoted(after))
        };
        rules.push(format!("call: {}", either(tools.iter().enumerate().map(call))));
    }
    for (index, rule) in arguments.iter().enumerate() {
        rules.push(format!("arguments{index}: {rule}"));
    }
    rules.join("\n") + "\n"
}

fn answer_rule(answer: Answer, calls: CallFormat, budget: &mut Budget) -> Result<String, String> {
    match answer {
        Answer::Text => Ok(format!("TEXT\nTEXT: /(?s:.+)/ & ~/(?s:.*){}(?s:.*)/", calls.opening())),
        Answer::Json(schema) => json_rule(schema, Enforcement::Strict, budget),
        Answer::Regex(regex) => {
            budget.spend(&regex)?;
            Ok(format!("/{}/", regex_to_lark(&regex, "")))
        }
        Answer::Choice(texts) => Ok(format!("CHOICE\nCHOICE: {}", either(texts.iter().map(|text| quoted(text))))),
    }
}

fn json_rule(mut schema: Value, enforcement: Enforcement, budget: &mut Budget) -> Result<String, String> {
    simplify(&mut schema)?;
    budget.spend_on_schema(&schema)?;
    let Value::Object(fields) = &mut schema else { return Err("`not` rules out every value".into()) };
    // With free white space, a model can fill its whole budget with line breaks.
    let options = json!({
        "whitespace_flexible": false,
        "item_separator": ", ?",
        "key_separator": ": ?",
        "lenient": enforcement != Enforcement::Strict,
    });
    fields.insert("x-guidance".into(), options);
    Ok(format!("%json {schema}"))
}

fn either(options: impl Iterator<Item = String>) -> String {
    options.collect::<Vec<_>>().join(" | ")
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

/// The library goes on to quote the grammar, which the client never wrote.
pub(super) fn cause(error: &str) -> String {
    let is_quote = |line: &&str| {
        line.split_once(" | ").is_some_and(|(number, _)| number.trim().chars().all(|digit| digit.is_ascii_digit()))
    };
    let lines = error.lines().take_while(|line| !is_quote(line) && !line.contains("backtrace")).map(str::trim);
    let text = lines.collect::<Vec<_>>().join(" ");
    let text = text.strip_prefix("at ").and_then(|rest| rest.split_once("): ")).map_or(&*text, |(_, cause)| cause);
    text.chars().take(400).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use super::*;

    /// Each byte is a token.
    static COMPILER: LazyLock<Compiler> =
        LazyLock::new(|| Compiler::new(&Tokenizer::open("bytes").unwrap(), 256, CallFormat::Fence).unwrap());

    fn compile(answer: Option<Answer>, tools: &[Tool]) -> Result<Matcher, String> {
        COMPILER.compile(answer, tools, &Cancellation::default())
    }

    fn accepts(grammar: &Matcher, text: &str) -> bool {
        let mut grammar = grammar.deep_clone();
        let tokens: Vec<_> = text.bytes().map(u32::from).collect();
        grammar.consume_tokens(&tokens).is_ok() && grammar.is_accepting().unwrap()
    }

    fn call(name: &str, arguments: Value) -> String {
        format!("```json\n{}\n```", json!({ "name": name, "arguments": arguments }))
    }

    #[test]
    fn schemas_as_pydantic_and_zod_write_them_allow_what_they_should() {
        let integers = json!({ "type": "integer" });
        let map = |names| json!({ "type": "object", "propertyNames": names, "additionalProperties": integers });
        let tagged = |tag| json!({ "type": "object", "properties": { "k": { "const": tag } }, "required": ["k"] });
        let union = json!({
            "$defs": { "A": tagged("a"), "B": tagged("b") },
            "discriminator": { "propertyName": "k" },
            "oneOf": [{ "$ref": "#/$defs/A" }, { "$ref": "#/$defs/B" }],
        });
        let tuple = json!({
            "$schema": "http://json-schema.org/draft-07/schema#",
            "type": "array", "items": [{ "type": "string" }, integers], "additionalItems": false, "minItems": 2,
        });
        for (schema, good, bad) in [
            (map(json!({ "type": "string" })), r#"{"x":1}"#, r#"{"x":"y"}"#),
            (map(json!({ "type": "string", "enum": ["a", "b"] })), r#"{"b":1}"#, r#"{"c":1}"#),
            (map(json!({ "pattern": "^x-" })), r#"{"x-a":1}"#, r#"{"a":1}"#),
            (union, r#"{"k":"b"}"#, r#"{"k":"c"}"#),
            (tuple, r#"["a",1]"#, r#"["a",1,2]"#),
            (json!({ "anyOf": [{ "not": {} }, integers] }), "1", "null"),
            (json!({ "type": "array", "uniqueItems": false, "deprecated": true, "then": false }), "[1,1]", "1"),
            (json!({ "type": "string", "format": "starts_with", "pattern": "^a-.*" }), r#""a-b""#, r#""b""#),
            (json!({ "type": "string", "format": "duration", "pattern": "^P(?!.*W)" }), r#""P1D""#, r#""P""#),
            (
                json!({ "properties": { "format": { "const": { "format": "x" } } } }),
                r#"{"format":{"format":"x"}}"#,
                r#"{"format":{}}"#,
            ),
        ] {
            let grammar = compile(Some(Answer::Json(schema.clone())), &[]).unwrap();
            assert!(accepts(&grammar, good) && !accepts(&grammar, bad), "{schema}");
        }
    }

    #[test]
    fn only_a_strict_tool_fails_and_it_is_named_with_the_keyword() {
        let plain = Tool::named("plain", json!({ "properties": { "x": { "type": "integer" } } }));
        for (property, keyword) in [
            (json!({ "type": "array", "uniqueItems": true }), "uniqueItems"),
            (json!({ "type": "string", "pattern": "(?=a)" }), "`pattern`"),
            (json!({ "type": "string", "pattern": "a?".repeat(600) }), "`pattern`"),
            (json!({ "$ref": "#/nowhere" }), "nowhere"),
        ] {
            let mut tools = [plain.clone(), Tool::named("odd", json!({ "properties": { "x": property } }))];
            let refusal = compile(None, &tools).err().unwrap();
            assert!(refusal.starts_with("tool \"odd\"") && refusal.contains(keyword), "{refusal}");

            tools[1].enforcement = Enforcement::BestEffort;
            let grammar = compile(None, &tools).unwrap();
            assert!(accepts(&grammar, &call("odd", json!({ "x": [] }))));
            assert!(!accepts(&grammar, &call("plain", json!({ "x": [] }))));
        }
    }

    #[test]
    fn a_costly_expression_is_refused_before_it_is_compiled() {
        let hidden = json!({ "$ref": "#/default", "default": { "type": "string", "pattern": "a?".repeat(32_000) } });
        let many: Vec<_> = (0..9).map(|n| json!({ "pattern": format!("{n}{}", "a?".repeat(400)) })).collect();
        for answer in [Answer::Regex("a?".repeat(32_000)), Answer::Json(hidden), Answer::Json(json!({ "anyOf": many }))]
        {
            assert!(compile(Some(answer), &[]).err().unwrap().contains("too complex"));
        }
        let long = Answer::Json(json!({ "enum": Vec::from_iter(0..20_000) }));
        assert!(compile(Some(long), &[]).err().unwrap().contains("`enum`"));
        let words: Vec<_> = (0..5000).map(|number| format!("w{number}")).collect();
        assert!(accepts(&compile(Some(Answer::Regex(words.join("|"))), &[]).unwrap(), "w4999"));
    }

    #[test]
    fn nothing_is_compiled_for_a_client_that_has_left() {
        let cancellation = Cancellation::default();
        cancellation.cancel();
        let outcome = COMPILER.compile(None, &[Tool::named("f", json!({}))], &cancellation);
        assert!(outcome.err().unwrap().contains("has left"));
    }
}
