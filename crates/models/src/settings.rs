//! Named settings from JSON or GGUF, with errors that name the file and the key.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
};

use antiphon_weights::{Metadata, read_json};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use crate::{Error, config::Size};

/// A number above zero.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "f32")]
struct Positive(f32);

impl TryFrom<f32> for Positive {
    type Error = String;

    fn try_from(value: f32) -> Result<Self, String> {
        if value > 0.0 && value.is_finite() { Ok(Self(value)) } else { Err(format!("{value} is not above zero")) }
    }
}

/// A null counts as absent.
pub(crate) struct Settings {
    path: PathBuf,
    /// What the file has before each key.
    prefix: String,
    values: Map<String, Value>,
}

impl Settings {
    pub fn read(path: PathBuf) -> Result<Self, Error> {
        Ok(Self { values: read_json(&path)?, prefix: String::new(), path })
    }

    /// The settings of a file that need not exist.
    pub fn read_or_empty(path: PathBuf) -> Result<Self, Error> {
        if path.exists() { Self::read(path) } else { Ok(Self { values: Map::new(), prefix: String::new(), path }) }
    }

    pub fn from_gguf(path: &Path, metadata: &Metadata, prefix: String) -> Self {
        Self { path: path.into(), values: metadata.section(&prefix), prefix }
    }

    /// The object under `key`.
    pub fn section(&self, key: &str) -> Result<Option<Self>, Error> {
        Ok(self.get(key)?.map(|values| Self {
            path: self.path.clone(),
            prefix: format!("{}{key}.", self.prefix),
            values,
        }))
    }

    pub fn need_section(&self, key: &str) -> Result<Self, Error> {
        self.section(key)?.ok_or_else(|| self.error(format!("it has no {}{key}", self.prefix)))
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, Error> {
        let value = self.values.get(key).unwrap_or(&Value::Null);
        Option::deserialize(value).map_err(|cause| self.error(format!("{}{key}: {cause}", self.prefix)))
    }

    pub fn need<T: DeserializeOwned>(&self, key: &str) -> Result<T, Error> {
        self.get(key)?.ok_or_else(|| self.error(format!("it has no {}{key}", self.prefix)))
    }

    /// A size from 1 to `MOST`, which is required unless there is a `default`.
    pub fn size<const MOST: usize>(&self, key: &str, default: Option<usize>) -> Result<usize, Error> {
        let size: Option<Size<MOST>> = if default.is_some() { self.get(key)? } else { self.need(key)? };
        Ok(size.map(|size| size.0).or(default).expect("`need` gives a value"))
    }

    /// A number above zero, which is required unless there is a `default`.
    pub fn positive(&self, key: &str, default: Option<f32>) -> Result<f32, Error> {
        let number: Option<Positive> = if default.is_some() { self.get(key)? } else { self.need(key)? };
        Ok(number.map(|number| number.0).or(default).expect("`need` gives a value"))
    }

    pub fn flag(&self, key: &str) -> Result<bool, Error> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    /// Refuses the first setting that is not null and that `is_supported` rejects.
    pub fn check(&self, is_supported: impl Fn(&str, &Value) -> bool) -> Result<(), Error> {
        let refused = self.values.iter().find(|(key, value)| !value.is_null() && !is_supported(key, value));
        refused.map_or(Ok(()), |(key, _)| Err(self.unsupported(key)))
    }

    /// The error for a setting that asks for something that is not implemented.
    pub fn unsupported(&self, key: &str) -> Error {
        let value = self.values.get(key).unwrap_or(&Value::Null).to_string();
        let shown = if value.len() <= 60 { format!(" = {value}") } else { String::new() };
        self.error(format!("the setting {}{}{shown} is not supported", self.prefix, key.escape_debug()))
    }

    pub fn error(&self, cause: impl Display) -> Error {
        Error::Unsupported { path: self.path.clone(), cause: cause.to_string() }
    }
}

/// Whether `value` turns its setting off: false, zero, "none" or empty.
pub(crate) fn is_off(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(on) => !on,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => text == "none",
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
    }
}
