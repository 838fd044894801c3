//! A JSON object whose fields are taken out one by one. Whatever is left over is refused, so none is ever ignored.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{Error, Result};

pub(super) struct Fields {
    /// Such as `messages[2]`.
    path: String,
    fields: Map<String, Value>,
}

impl Fields {
    /// A field that is null counts as absent.
    pub(super) fn new(path: &str, value: Value) -> Result<Self> {
        let Value::Object(mut fields) = value else {
            return Err(Error::field(if path.is_empty() { "body" } else { path }.into(), "must be an object"));
        };
        fields.retain(|_, value| !value.is_null());
        Ok(Self { path: path.into(), fields })
    }

    pub(super) fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.fields.shift_remove(name).map(serde_json::from_value).transpose();
        value.map_err(|error| self.error(name, format_args!("is wrong: {error}")))
    }

    pub(super) fn need<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.ok_or_else(|| self.error(name, "is missing"))
    }

    /// Takes the field only if it is text.
    pub(super) fn text(&mut self, name: &str) -> Option<String> {
        self.fields.get(name).filter(|value| value.is_string())?;
        self.take(name).ok()?
    }

    pub(super) fn object(&mut self, name: &str) -> Result<Option<Self>> {
        self.take(name)?.map(|value| Self::new(&self.path_of(name), value)).transpose()
    }

    pub(super) fn need_object(&mut self, name: &str) -> Result<Self> {
        self.object(name)?.ok_or_else(|| self.error(name, "is missing"))
    }

    pub(super) fn objects(&mut self, name: &str) -> Result<Vec<Self>> {
        let values: Vec<Value> = self.take(name)?.unwrap_or_default();
        let path = self.path_of(name);
        values.into_iter().enumerate().map(|(index, value)| Self::new(&format!("{path}[{index}]"), value)).collect()
    }

    /// For a field of which only one value is supported.
    pub(super) fn only(&mut self, name: &str, supported: impl Into<Value>) -> Result<()> {
        let supported = supported.into();
        match self.fields.shift_remove(name) {
            Some(value) if value != supported => Err(self.error(name, format_args!("can only be {supported}"))),
            _ => Ok(()),
        }
    }

    /// Fails if any field is left but those that cannot change the result.
    pub(super) fn finish(self, harmless: &[&str]) -> Result<()> {
        let left = self.fields.keys().find(|name| !harmless.contains(&name.as_str()));
        left.map_or(Ok(()), |name| Err(self.error(name, "is not supported")))
    }

    pub(super) fn error(&self, name: &str, fault: impl std::fmt::Display) -> Error {
        Error::field(self.path_of(name), fault)
    }

    fn path_of(&self, name: &str) -> String {
        if self.path.is_empty() { name.into() } else { format!("{}.{name}", self.path) }
    }
}

/// Texts to continue or to embed, in any of the four forms that OpenAI takes.
#[derive(serde::Deserialize)]
#[serde(untagged, expecting = "expected text, token ids, or a list of either")]
pub(super) enum Inputs {
    One(Input),
    Many(Vec<Input>),
}

#[derive(serde::Deserialize)]
#[serde(untagged)]
pub(super) enum Input {
    Text(String),
    Tokens(Vec<u32>),
}

impl Inputs {
    pub(super) fn list(self) -> Vec<Input> {
        match self {
            Self::One(input) => vec![input],
            Self::Many(inputs) => inputs,
        }
    }
}
