//! Runs Jinja as `transformers` sets it up, within bounds.

use std::fmt::Write;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, Value};
use serde_json::Value as Json;

use super::runner::Runner;
use super::tojson::tojson;

const NAME: &str = "chat";

/// A unit pays for one instruction, or for about 64 bytes that are made or read.
const FUEL: u64 = 2_000_000;
/// Using up the fuel takes far less, even on a busy machine.
const PATIENCE: Duration = Duration::from_secs(30);
/// The output may be this many times as long as the variables are in JSON, and then [`OWN_BYTES`] more.
const GROWTH: usize = 4;
const OWN_BYTES: usize = 1 << 20;
const MAX_ERROR_LETTERS: usize = 400;

pub(super) struct Jinja {
    environment: Arc<Environment<'static>>,
    runner: Runner,
}

impl Jinja {
    pub(super) fn compile(source: &str) -> Result<Self, String> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.map_err(cause)?);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson);
        environment.add_test("iterable", is_iterable);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);

        let source = without_generation_tags(source);
        let runner = Runner::new(PATIENCE);
        let environment = runner.run(move || {
            environment.add_template_owned(NAME, source).map_err(cause)?;
            Ok(Arc::new(environment))
        })?;
        Ok(Self { environment, runner })
    }

    pub(super) fn render(&self, variables: Json) -> Result<String, String> {
        let environment = self.environment.clone();
        self.runner.run(move || {
            let limit = GROWTH * variables.to_string().len() + OWN_BYTES;
            let mut output = Output { bytes: Vec::new(), limit };
            let template = environment.get_template(NAME).map_err(cause)?;
            match template.render_captured_to(from_json(&variables), &mut output) {
                Ok(_) => String::from_utf8(output.bytes).map_err(|error| error.to_string()),
                Err(error) if error.kind() == ErrorKind::WriteFailure => {
                    Err(format!("it may write only {limit} bytes for this chat"))
                }
                Err(error) => Err(cause(error)),
            }
        })
    }
}

struct Output {
    bytes: Vec<u8>,
    limit: usize,
}

impl io::Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.bytes.len() + bytes.len() > self.limit {
            return Err(io::ErrorKind::StorageFull.into());
        }
        self.bytes.extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// These tags show a trainer which tokens are the assistant's, and write nothing.
fn without_generation_tags(source: &str) -> String {
    let mut source = source.to_owned();
    for opening in ["{%", "{%-"] {
        source = source.replace(&format!("{opening} generation "), &format!("{opening} if true "));
        source = source.replace(&format!("{opening} endgeneration "), &format!("{opening} endif "));
    }
    source
}

fn from_json(json: &Json) -> Value {
    match json {
        Json::Null => Value::from(()),
        Json::Bool(truth) => Value::from(*truth),
        Json::Number(number) => match number.as_i128() {
            Some(whole) => Value::from(whole),
            None => Value::from(number.as_f64()),
        },
        Json::String(text) => Value::from(text),
        Json::Array(items) => items.iter().map(from_json).collect(),
        Json::Object(fields) => Value::from_pairs(fields.iter().map(|(key, value)| (key, from_json(value)))),
    }
}

/// The library's own test also holds for `none`, unlike Python's.
fn is_iterable(value: &Value) -> bool {
    value.kind() != ValueKind::None && value.try_iter().is_ok()
}

fn raise_exception(message: &str) -> Result<Value, Error> {
    Err(Error::new(ErrorKind::InvalidOperation, message.to_owned()))
}

/// It is in UTC, so that all coordinators of a pool write the same prompt.
fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    match write!(text, "{}", chrono::Utc::now().format(format)) {
        Ok(()) => Ok(text),
        Err(_) => Err(Error::new(ErrorKind::InvalidOperation, "strftime_now has an unknown format")),
    }
}

fn cause(error: Error) -> String {
    if error.kind() == ErrorKind::OutOfFuel {
        return "it takes more steps or memory than a template may".into();
    }
    let detail = error.detail().map_or_else(|| error.kind().to_string(), str::to_owned);
    let detail: String = detail.replace('\n', " ").chars().take(MAX_ERROR_LETTERS).collect();
    match error.line() {
        Some(line) => format!("{detail} (line {line})"),
        None => detail,
    }
}
