//! The keys and values of a GGUF file. Values stay in the mapped file until they are asked for.

use std::{borrow::Cow, collections::BTreeMap, ops::Range, sync::Arc};

use serde_json::Value;

use super::cursor::{Cursor, Fault};
use crate::mapped::MappedFile;

/// The longest array that [`Metadata::section`] copies.
const MOST_COPIED: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Unsigned(usize),
    Signed(usize),
    Float(usize),
    Bool,
    String,
}

impl Kind {
    const ARRAY: u32 = 9;

    fn new(id: u32, key: &str) -> Result<Self, Fault> {
        Ok(match id {
            0 | 2 | 4 => Self::Unsigned(1 << (id / 2)),
            1 | 3 | 5 => Self::Signed(1 << (id / 2)),
            6 => Self::Float(4),
            7 => Self::Bool,
            8 => Self::String,
            Self::ARRAY => return Err(format!("{key} is an array of arrays").into()),
            10 => Self::Unsigned(8),
            11 => Self::Signed(8),
            12 => Self::Float(8),
            _ => return Err(format!("{key} has the unknown type {id}").into()),
        })
    }

    /// The bytes of the next value, without a string's length.
    fn next<'a>(self, cursor: &mut Cursor<'a>) -> Result<&'a [u8], Fault> {
        match self {
            Self::Unsigned(len) | Self::Signed(len) | Self::Float(len) => cursor.take(len),
            Self::Bool => cursor.take(1),
            Self::String => cursor.string(),
        }
    }

    fn json(self, bytes: &[u8]) -> Value {
        let bits = || bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
        match self {
            Self::Unsigned(_) => bits().into(),
            Self::Signed(len) => ((bits() << (64 - 8 * len)).cast_signed() >> (64 - 8 * len)).into(),
            Self::Float(4) => f32::from_bits(bits() as u32).into(),
            Self::Float(_) => f64::from_bits(bits()).into(),
            Self::Bool => (bits() != 0).into(),
            Self::String => String::from_utf8_lossy(bytes).into(),
        }
    }
}

struct Field {
    kind: Kind,
    /// `None` unless it is an array.
    len: Option<usize>,
    bytes: Range<usize>,
}

/// What a GGUF file says of its model and tokenizer. A getter gives `None` for a key that is absent or has another
/// type.
pub struct Metadata {
    file: Arc<MappedFile>,
    fields: BTreeMap<String, Field>,
}

impl Metadata {
    /// Reads `count` fields at `cursor`, which runs to the end of `file`.
    pub(super) fn parse(file: &Arc<MappedFile>, cursor: &mut Cursor, count: usize) -> Result<Self, Fault> {
        let mut fields = BTreeMap::new();
        for _ in 0..count {
            let key = cursor.name()?;
            let (kind, len) = match cursor.u32()? {
                Kind::ARRAY => (Kind::new(cursor.u32()?, key)?, Some(cursor.count("values in an array", 1 << 24)?)),
                id => (Kind::new(id, key)?, None),
            };
            let start = file.len() - cursor.0.len();
            (0..len.unwrap_or(1)).try_for_each(|_| kind.next(cursor).map(drop))?;
            if fields.insert(key.into(), Field { kind, len, bytes: start..file.len() - cursor.0.len() }).is_some() {
                return Err(format!("it has the key {key} twice").into());
            }
        }
        Ok(Self { file: file.clone(), fields })
    }

    /// Its keys, sorted.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.fields.keys().map(String::as_str)
    }

    /// A string that is valid UTF-8.
    pub fn string(&self, key: &str) -> Option<&str> {
        let field = self.fields.get(key).filter(|field| (field.kind, field.len) == (Kind::String, None))?;
        str::from_utf8(self.items(field).next()?).ok()
    }

    /// An integer of any width that fits `T`.
    pub fn integer<T: TryFrom<i64>>(&self, key: &str) -> Option<T> {
        self.scalar(key)?.as_i64()?.try_into().ok()
    }

    /// A number of any type.
    pub fn float(&self, key: &str) -> Option<f32> {
        self.scalar(key)?.as_f64().map(|value| value as f32)
    }

    /// A boolean.
    pub fn flag(&self, key: &str) -> Option<bool> {
        self.scalar(key)?.as_bool()
    }

    /// An array of strings. Bytes that are not UTF-8 become U+FFFD.
    pub fn strings<'a>(&'a self, key: &str) -> Option<impl ExactSizeIterator<Item = Cow<'a, str>> + use<'a>> {
        let field = self.fields.get(key).filter(|field| field.len.is_some() && field.kind == Kind::String)?;
        Some(self.items(field).map(String::from_utf8_lossy))
    }

    /// An array of integers. Those beyond `i64` saturate.
    pub fn integers<'a>(&'a self, key: &str) -> Option<impl ExactSizeIterator<Item = i64> + use<'a>> {
        let field = self.fields.get(key)?;
        let fits = field.len.is_some() && matches!(field.kind, Kind::Unsigned(_) | Kind::Signed(_));
        fits.then(|| self.items(field).map(|bytes| field.kind.json(bytes).as_i64().unwrap_or(i64::MAX)))
    }

    /// An array of floating-point numbers. Those that are not finite become negative infinity.
    pub fn floats<'a>(&'a self, key: &str) -> Option<impl ExactSizeIterator<Item = f32> + use<'a>> {
        let field = self.fields.get(key).filter(|field| field.len.is_some() && matches!(field.kind, Kind::Float(_)))?;
        Some(self.items(field).map(|bytes| field.kind.json(bytes).as_f64().unwrap_or(f64::NEG_INFINITY) as f32))
    }

    /// The fields whose keys start with `prefix`, under the rest of their keys. Arrays of thousands are null.
    pub fn section(&self, prefix: &str) -> serde_json::Map<String, Value> {
        let fields = self.fields.iter().filter_map(|(key, field)| Some((key.strip_prefix(prefix)?, field)));
        fields.map(|(key, field)| (key.into(), self.json(field))).collect()
    }

    /// Stops counting the file pages behind the values as this process's memory. They can still be read.
    pub fn release(&self) {
        self.file.release(0..self.fields.values().map(|field| field.bytes.end).max().unwrap_or(0));
    }

    fn scalar(&self, key: &str) -> Option<Value> {
        self.fields.get(key).filter(|field| field.len.is_none()).map(|field| self.json(field))
    }

    fn json(&self, field: &Field) -> Value {
        let mut values = self.items(field).map(|bytes| field.kind.json(bytes));
        match field.len {
            None => values.next().expect("one value"),
            Some(..=MOST_COPIED) => values.collect(),
            Some(_) => Value::Null,
        }
    }

    fn items<'a>(&'a self, field: &'a Field) -> impl ExactSizeIterator<Item = &'a [u8]> {
        let mut cursor = Cursor(&self.file[field.bytes.clone()]);
        (0..field.len.unwrap_or(1)).map(move |_| field.kind.next(&mut cursor).expect("checked by `parse`"))
    }
}
