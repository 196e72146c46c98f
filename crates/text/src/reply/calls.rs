//! The body of a tool call, as JSON or in Qwen3.5's form:
//!
//! ```text
//! <function=weather>
//! <parameter=city>
//! Oslo
//! </parameter>
//! </function>
//! ```

use serde_json::{Map, Value};

use crate::{Tool, ToolCall};

const PARAMETER_START: &str = "<parameter=";
const PARAMETER_END: &str = "</parameter>";

/// `None` unless all of `body` is one call to one of `tools`.
pub(super) fn parse(body: &str, tools: &[Tool]) -> Option<ToolCall> {
    let find = |name: &str| tools.iter().find(|tool| tool.name() == name);
    let Some(function) = body.trim().strip_prefix("<function=") else {
        return parse_json(body).filter(|call| find(&call.name).is_some());
    };
    let (name, rest) = function.strip_suffix("</function>")?.split_once('>')?;
    let (tool, mut rest, mut arguments) = (find(name.trim())?, rest.trim(), Map::new());
    while !rest.is_empty() {
        let (key, tail) = rest.strip_prefix(PARAMETER_START)?.split_once('>')?;
        // Nothing in a value is escaped, so its end is the first closing tag that another parameter could follow.
        let after = |end: usize| tail[end + PARAMETER_END.len()..].trim_start();
        let mut ends = tail.match_indices(PARAMETER_END).map(|(end, _)| end);
        let end = ends.find(|&end| after(end).is_empty() || after(end).starts_with(PARAMETER_START))?;
        let text = tail[..end].strip_prefix('\n').unwrap_or(&tail[..end]);
        let value = typed(text.strip_suffix('\n').unwrap_or(text), tool.parameter(key.trim()));
        if arguments.insert(key.trim().into(), value).is_some() {
            return None;
        }
        rest = after(end);
    }
    Some(ToolCall { name: tool.name().into(), arguments })
}

fn parse_json(body: &str) -> Option<ToolCall> {
    let mut call: Map<String, Value> = serde_json::from_str(body).ok()?;
    call.remove("type");
    // Some models write the arguments as OpenAI's API does: as a string that holds JSON.
    if let Some(arguments) = call.get_mut("arguments")
        && let Some(text) = arguments.as_str()
    {
        *arguments = serde_json::from_str(text).ok()?;
    }
    // Any other field would be lost.
    let is_known = |key: &String| ["name", "arguments", "parameters"].contains(&key.as_str());
    call.keys().all(is_known).then(|| serde_json::from_value(call.into()).ok())?
}

/// Strings are written bare, so only the schema can tell `"42"` from `42`.
fn typed(text: &str, schema: &Value) -> Value {
    let json = match text.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        json => json,
    };
    match serde_json::from_str::<Value>(json) {
        Ok(value) if !value.is_string() && (admits(schema, &value) || !admits(schema, &text.into())) => value,
        _ => text.into(),
    }
}

/// Whether `schema` allows values of the type of `value`.
fn admits(schema: &Value, value: &Value) -> bool {
    let names: &[&str] = match value {
        Value::Null => &["null"],
        Value::Bool(_) => &["boolean"],
        Value::Number(_) => &["number", "integer"],
        Value::String(_) => &["string"],
        Value::Array(_) => &["array"],
        Value::Object(_) => &["object"],
    };
    let is_named = |name: &Value| names.iter().any(|known| name == known);
    let alternatives = schema["anyOf"].as_array().or(schema["oneOf"].as_array());
    match (&schema["type"], alternatives, schema["enum"].as_array()) {
        (Value::Array(types), ..) => types.iter().any(is_named),
        (name @ Value::String(_), ..) => is_named(name),
        (_, Some(schemas), _) => schemas.iter().any(|schema| admits(schema, value)),
        (_, _, Some(values)) => values.contains(value),
        _ => true,
    }
}
