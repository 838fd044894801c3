//! A JSON object whose fields are taken out one by one. Whatever is left over is refused, so none is ever ignored.
//! A value stays as its text until it is taken, so a large body never becomes a tree.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use serde::Deserialize;
use serde::de::{self, Deserializer as _};
use serde_json::value::RawValue;
use serde_json::{Number, Value};

use super::{Error, Result};
use crate::api::Input;

pub(super) struct Fields<'a> {
    /// Such as `messages[2]`.
    path: String,
    fields: BTreeMap<String, &'a RawValue>,
}

impl<'a> Fields<'a> {
    /// A field that is null counts as absent.
    pub(super) fn new(path: String, value: &'a RawValue) -> Result<Self> {
        let Ok(mut fields) = serde_json::from_str::<BTreeMap<String, &RawValue>>(value.get()) else {
            return Err(Error::field(if path.is_empty() { "body".into() } else { path }, "must be an object"));
        };
        fields.retain(|_, value| value.get() != "null");
        Ok(Self { path, fields })
    }

    pub(super) fn take<T: Deserialize<'a>>(&mut self, name: &str) -> Result<Option<T>> {
        let Some(value) = self.raw(name) else { return Ok(None) };
        serde_json::from_str(value.get()).map(Some).map_err(|error| {
            // The place that the error gives would count from the start of the value.
            let error = error.to_string();
            self.error(name, format_args!("is wrong: {}", error.rsplit_once(" at line ").map_or(&*error, |cut| cut.0)))
        })
    }

    pub(super) fn need<T: Deserialize<'a>>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.ok_or_else(|| self.error(name, "is missing"))
    }

    pub(super) fn raw(&mut self, name: &str) -> Option<&'a RawValue> {
        self.fields.remove(name)
    }

    /// Leaves the field to be taken.
    pub(super) fn peek(&self, name: &str) -> Option<&'a RawValue> {
        self.fields.get(name).copied()
    }

    /// Whether the field is there, and its JSON begins with this character.
    pub(super) fn begins_with(&self, name: &str, first: char) -> bool {
        self.fields.get(name).is_some_and(|value| value.get().starts_with(first))
    }

    /// Takes the field only if it is text. Half of a surrogate pair, which JavaScript leaves when it cuts a string,
    /// is replaced.
    pub(super) fn text(&mut self, name: &str) -> Option<String> {
        if !self.begins_with(name, '"') {
            return None;
        }
        serde_json::Deserializer::from_str(self.raw(name)?.get()).deserialize_bytes(LossyText).ok()
    }

    pub(super) fn need_text(&mut self, name: &str) -> Result<String> {
        match self.text(name) {
            Some(text) => Ok(text),
            None => self.need(name),
        }
    }

    /// Takes 5.0 for 5, as clients send it whose language has one type of number.
    pub(super) fn integer(&mut self, name: &str) -> Result<Option<i128>> {
        let Some(number) = self.take::<Number>(name)? else { return Ok(None) };
        let whole = number.as_f64().filter(|number| number.fract() == 0.).map(|number| number as i128);
        number.as_i128().or(whole).map(Some).ok_or_else(|| self.error(name, "must be a whole number"))
    }

    pub(super) fn count(&mut self, name: &str) -> Result<Option<u32>> {
        let count = self.integer(name)?.map(u32::try_from).transpose();
        count.map_err(|_| self.error(name, format_args!("must be from 0 to {}", u32::MAX)))
    }

    /// A count for which a negative number stands for "no limit", which is given as `unlimited`.
    pub(super) fn limit(&mut self, name: &str, unlimited: u32) -> Result<Option<u32>> {
        match self.integer(name)? {
            Some(..0) => Ok(Some(unlimited)),
            count => Ok(count.map(|count| u32::try_from(count).unwrap_or(u32::MAX))),
        }
    }

    /// Texts to continue or to embed: text, token ids, or a list of either.
    pub(super) fn inputs(&mut self, name: &str) -> Result<Vec<Input>> {
        if let Some(text) = self.text(name) {
            return Ok(vec![Input::Text(text)]);
        }
        let values: Vec<&RawValue> = self.need(name)?;
        let input = |value: &&RawValue| match value.get() {
            text if text.starts_with('"') => serde_json::from_str(text).map(Input::Text),
            ids => serde_json::from_str(ids).map(Input::Tokens),
        };
        let inputs = if values.first().is_some_and(|first| first.get().starts_with(['"', '['])) {
            values.iter().map(input).collect()
        } else {
            let ids: serde_json::Result<_> = values.iter().map(|id| serde_json::from_str::<u32>(id.get())).collect();
            ids.map(|ids| vec![Input::Tokens(ids)])
        };
        inputs.map_err(|_| self.error(name, "must be text, token ids, or a list of either"))
    }

    pub(super) fn object(&mut self, name: &str) -> Result<Option<Self>> {
        self.raw(name).map(|value| Self::new(self.path_of(name), value)).transpose()
    }

    /// Translates each object of a list. A list that is absent or `{}` is empty, and a null in one is passed over.
    pub(super) fn each<T>(&mut self, name: &str, mut translate: impl FnMut(Self) -> Result<T>) -> Result<Vec<T>> {
        self.drop_if_empty(&[name]);
        let values: Vec<&RawValue> = self.take(name)?.unwrap_or_default();
        let path = self.path_of(name);
        let values = values.into_iter().enumerate().filter(|(_, value)| value.get() != "null");
        values.map(|(index, value)| translate(Self::new(format!("{path}[{index}]"), value)?)).collect()
    }

    /// For fields that clients send empty when they mean to leave them out.
    pub(super) fn drop_if_empty(&mut self, names: &[&str]) {
        for name in names {
            if self.peek(name).is_some_and(|value| ["\"\"", "[]", "{}"].contains(&value.get())) {
                self.raw(name);
            }
        }
    }

    /// For a field of which only one value is supported.
    pub(super) fn only(&mut self, name: &str, supported: impl Into<Value>) -> Result<()> {
        let Some(value) = self.raw(name) else { return Ok(()) };
        let supported = supported.into();
        // A long value is none of those that are supported, and is not worth a tree.
        let value = Some(value.get()).filter(|json| json.len() < 256).and_then(|json| json.parse::<Value>().ok());
        let is_same_number = |value: &Value| value.is_number() && value.as_f64() == supported.as_f64();
        if value.is_some_and(|value| value == supported || is_same_number(&value)) {
            return Ok(());
        }
        Err(self.error(name, format_args!("can only be {supported}")))
    }

    /// For a field that asks for something even when it is empty.
    pub(super) fn refuse(&mut self, name: &str) -> Result<()> {
        if self.fields.contains_key(name) { Err(self.error(name, "is not supported")) } else { Ok(()) }
    }

    /// Fails if a field is left that could change the result. One that is off or empty cannot.
    pub(super) fn finish(self, harmless: &[&str]) -> Result<()> {
        for (name, value) in &self.fields {
            if !harmless.contains(&name.as_str()) && !matches!(value.get(), "false" | "\"\"" | "[]" | "{}") {
                return Err(self.error(name, "is not supported"));
            }
        }
        Ok(())
    }

    pub(super) fn error(&self, name: &str, fault: impl Display) -> Error {
        Error::field(self.path_of(name), fault)
    }

    pub(super) fn path_of(&self, name: &str) -> String {
        if self.path.is_empty() { name.into() } else { format!("{}.{name}", self.path) }
    }
}

struct LossyText;

impl de::Visitor<'_> for LossyText {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("text")
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> std::result::Result<String, E> {
        Ok(String::from_utf8_lossy(bytes).into())
    }
}
