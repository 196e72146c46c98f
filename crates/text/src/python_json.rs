//! JSON as Python's `json.dumps` writes it, which is what models saw in training.

use serde_json::{Number, Value};

use crate::tokenizer::BREAK;

/// The arguments of `json.dumps`.
pub(crate) struct Style {
    pub indent: Option<usize>,
    pub item_separator: String,
    pub key_separator: String,
    pub ensure_ascii: bool,
}

impl Style {
    pub fn write(&self, value: &Value, depth: usize, out: &mut String) {
        match value {
            Value::String(text) => self.write_string(text, out),
            Value::Number(number) => out.push_str(&spell_number(number)),
            Value::Array(items) => self.write_items(['[', ']'], items.iter().map(|item| (None, item)), depth, out),
            Value::Object(fields) => {
                self.write_items(['{', '}'], fields.iter().map(|(key, item)| (Some(key), item)), depth, out);
            }
            _ => out.push_str(&value.to_string()),
        }
    }

    fn write_items<'a>(
        &self,
        [open, close]: [char; 2],
        items: impl ExactSizeIterator<Item = (Option<&'a String>, &'a Value)>,
        depth: usize,
        out: &mut String,
    ) {
        let indent = self.indent.filter(|_| items.len() > 0);
        let new_line =
            |depth: usize| indent.map(|width| format!("\n{}", " ".repeat(width * depth))).unwrap_or_default();
        out.push(open);
        for (index, (key, item)) in items.enumerate() {
            out.push_str(if index > 0 { &self.item_separator } else { "" });
            out.push_str(&new_line(depth + 1));
            if let Some(key) = key {
                self.write_string(key, out);
                out.push_str(&self.key_separator);
            }
            self.write(item, depth + 1, out);
        }
        out.push_str(&new_line(depth));
        out.push(close);
    }

    fn write_string(&self, text: &str, out: &mut String) {
        for character in Value::from(text).to_string().chars() {
            // A break is no part of the text, and has to reach the tokenizer as it is.
            if self.ensure_ascii && character > '~' && !BREAK.contains(character) {
                out.extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            } else {
                out.push(character);
            }
        }
    }
}

/// Rust's `Debug` turns to exponents where Python does, but Python gives them a sign and two digits.
fn spell_number(number: &Number) -> String {
    let Some(float) = number.as_f64().filter(|_| number.is_f64()) else { return number.to_string() };
    let text = format!("{float:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
