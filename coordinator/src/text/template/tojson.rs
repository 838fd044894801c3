//! The `tojson` filter of `transformers`, which is Python's `json.dumps`. Jinja's own escapes HTML and has no spaces.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};

/// A template can make a value that holds itself.
const MAX_DEPTH: usize = 256;
const MAX_INDENT: usize = 64;
const BYTES_PER_FUEL: usize = 64;

struct Writer<'a, 'render, 'env> {
    state: &'a mut State<'render, 'env>,
    text: String,
    /// How much of the text has been paid for with fuel.
    paid: usize,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<usize>,
    item_separator: String,
    key_separator: String,
}

pub(super) fn tojson(state: &mut State, value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|indent| indent.min(MAX_INDENT));
    let (item_separator, key_separator) = match options.get::<Option<Value>>("separators")? {
        Some(pair) => {
            let separator = |index| pair.get_item_by_index(index).map(|text| text.as_str().unwrap_or_default().into());
            (separator(0)?, separator(1)?)
        }
        None if indent.is_some() => (",".into(), ": ".into()),
        None => (", ".into(), ": ".into()),
    };
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false);
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;

    let text = String::new();
    let mut writer = Writer { state, text, paid: 0, ensure_ascii, sort_keys, indent, item_separator, key_separator };
    writer.value(value, 0)?;
    Ok(writer.text)
}

impl Writer<'_, '_, '_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(Error::new(ErrorKind::InvalidOperation, "tojson was given a value that is nested too deeply"));
        }
        let due = (self.text.len() - self.paid) / BYTES_PER_FUEL;
        self.paid += due * BYTES_PER_FUEL;
        self.state.consume_fuel(1 + due as u64)?;

        match value.kind() {
            ValueKind::None => self.text += "null",
            ValueKind::Bool => self.text += if value.is_true() { "true" } else { "false" },
            ValueKind::Number if value.is_integer() => self.text += &value.to_string(),
            ValueKind::Number => self.text += &float(f64::try_from(value.clone())?),
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable => {
                self.items(['[', ']'], value.try_iter()?, depth, |writer, item| writer.value(&item, depth + 1))?;
            }
            ValueKind::Map => {
                let mut keys = Vec::from_iter(value.try_iter()?);
                if self.sort_keys {
                    keys.sort();
                }
                self.items(['{', '}'], keys.into_iter(), depth, |writer, key| {
                    writer.string(&key.to_string());
                    writer.text += &writer.key_separator;
                    writer.value(&value.get_item(&key)?, depth + 1)
                })?;
            }
            kind => return Err(Error::new(ErrorKind::InvalidOperation, format!("tojson cannot write {kind}"))),
        }
        Ok(())
    }

    fn items(
        &mut self,
        [opening, closing]: [char; 2],
        items: impl Iterator<Item = Value>,
        depth: usize,
        write: impl Fn(&mut Self, Value) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.text.push(opening);
        let mut is_empty = true;
        for item in items {
            if !is_empty {
                self.text += &self.item_separator;
            }
            is_empty = false;
            self.new_line(depth + 1);
            write(self, item)?;
        }
        if !is_empty {
            self.new_line(depth);
        }
        self.text.push(closing);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = self.indent {
            self.text.push('\n');
            self.text += &" ".repeat(indent * depth);
        }
    }

    fn string(&mut self, text: &str) {
        for letter in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && letter > '~' {
                for unit in letter.encode_utf16(&mut [0; 2]) {
                    self.text += &format!("\\u{unit:04x}");
                }
            } else {
                self.text.push(letter);
            }
        }
    }
}

/// Rust and Python turn to an exponent at the same sizes, but Python gives it a sign and two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}
