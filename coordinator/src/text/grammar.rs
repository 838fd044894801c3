//! Constrained output: what an answer may be, as a grammar for llguidance.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::earley::SlicedBiasComputer;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory, regex_to_lark};
use serde_json::{Value, json};
use skein_model::Tokenizer;

use super::calls::{CLOSING_FENCE, OPENING_FENCE};
use super::chat::Tool;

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

/// Compiles grammars for one vocabulary.
pub(crate) struct Compiler(ParserFactory);

impl Compiler {
    pub(crate) fn new(tokenizer: &Tokenizer, vocab: usize) -> Result<Self, String> {
        // A leading 0xFF, which no UTF-8 has, marks a special token. The end of text is one more id, which the model
        // lacks: the guide decides which real tokens may end a reply.
        let word =
            |id| Some(tokenizer.piece(id)).filter(|piece| !piece.starts_with(&[0xff])).unwrap_or_default().to_vec();
        let words: Vec<_> = (0..vocab as u32).map(word).chain([b"\xff<end>".into()]).collect();
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, vocab as u32), &words);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut slices = SlicedBiasComputer::json_slices();
        slices.extend(STRING_ENDS.map(|length| format!(r#"[^"\\\x00-\x1F\x7F]{{1,{length}}}"#)));
        let mut factory =
            ParserFactory::new(&tokens, Default::default(), &slices).map_err(|error| error.to_string())?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }

    /// The reply is the answer, or else calls of the tools. Without an answer, it is one call.
    pub(crate) fn compile(&self, answer: Option<Answer>, tools: &[Tool]) -> Result<Matcher, String> {
        let compile = || {
            let parser = self.0.create_parser(TopLevelGrammar::from_lark(lark(answer, tools)));
            let mut matcher = Matcher::new(Ok(parser.map_err(|error| cause(&error.to_string()))?));
            matcher.compute_mask().map_err(|error| cause(&error.to_string()))?;
            Ok(matcher)
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, compile);
            thread.map_err(|error| error.to_string())?.join().unwrap_or_else(|_| Err("its compiler failed".into()))
        })
    }
}

fn lark(answer: Option<Answer>, tools: &[Tool]) -> String {
    let mut rules = vec![
        match (&answer, tools) {
            (None, _) => "start: call",
            (Some(_), []) => "start: answer",
            // The last line break may be the start of the user's turn.
            (Some(_), _) => r#"start: answer | call ("\n" call)* "\n"?"#,
        }
        .to_owned(),
    ];
    rules.extend(answer.map(|answer| match answer {
        Answer::Text => format!("answer: TEXT\nTEXT: /(?s:.+)/ & ~/(?s:.*){OPENING_FENCE}(?s:.*)/"),
        Answer::Json(schema) => format!("answer: {}", json_rule(schema)),
        Answer::Regex(regex) => format!("answer: /{}/", regex_to_lark(&regex, "")),
        Answer::Choice(texts) => format!("answer: CHOICE\nCHOICE: {}", either(texts.iter().map(|text| quoted(text)))),
    }));
    if !tools.is_empty() {
        let call = |(index, tool): (usize, &Tool)| {
            let opening = format!("{OPENING_FENCE}\n{{\"name\":{},\"arguments\":", quoted(&tool.name));
            format!("{} arguments{index} {}", quoted(&opening), quoted(&format!("}}{CLOSING_FENCE}")))
        };
        rules.push(format!("call: {}", either(tools.iter().enumerate().map(call))));
    }
    for (index, tool) in tools.iter().enumerate() {
        let mut schema = tool.parameters.clone();
        schema["type"] = "object".into();
        rules.push(format!("arguments{index}: {}", json_rule(schema)));
    }
    rules.join("\n") + "\n"
}

/// With free white space, a model can fill its whole budget with line breaks.
fn json_rule(mut schema: Value) -> String {
    schema["x-guidance"] = json!({ "whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?" });
    format!("%json {schema}")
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
