//! What a conversation is made of.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

/// Who wrote a message.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Role {
    /// Instructions for the whole conversation. Most models take them only as the first message.
    System,
    /// The person.
    User,
    /// The model.
    Assistant,
    /// The result of a [`ToolCall`].
    Tool,
}

/// One turn of a conversation. Its text stays text: nothing in it can become a control token.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Who wrote it.
    pub role: Role,
    /// What it says.
    pub text: String,
    /// What the model thought first. The model's template decides whether later turns see it.
    pub thinking: String,
    /// The tools that the model called.
    pub tool_calls: Vec<ToolCall>,
}

impl Message {
    fn new(role: Role, text: impl Into<String>) -> Self {
        Self { role, text: text.into(), thinking: String::new(), tool_calls: Vec::new() }
    }

    /// Instructions for the whole conversation.
    pub fn system(text: impl Into<String>) -> Self {
        Self::new(Role::System, text)
    }

    /// What the person says.
    pub fn user(text: impl Into<String>) -> Self {
        Self::new(Role::User, text)
    }

    /// What the model said.
    pub fn assistant(text: impl Into<String>) -> Self {
        Self::new(Role::Assistant, text)
    }

    /// What a tool returned. Results follow the model's message, in the order of its calls.
    pub fn tool(text: impl Into<String>) -> Self {
        Self::new(Role::Tool, text)
    }

    /// The form that chat templates read.
    pub(crate) fn for_template(&self) -> Value {
        let mut message = json!({"role": self.role, "content": self.text});
        if !self.thinking.is_empty() {
            message["reasoning_content"] = json!(self.thinking);
        }
        if !self.tool_calls.is_empty() {
            message["tool_calls"] =
                self.tool_calls.iter().map(|call| json!({"type": "function", "function": call})).collect();
        }
        message
    }
}

/// A model's request to run a [`Tool`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ToolCall {
    /// The name of one of the tools that it was given.
    pub name: String,
    /// The arguments as the model wrote them. They are not validated against the tool's schema.
    #[serde(default, alias = "parameters")]
    pub arguments: Map<String, Value>,
}

/// A function that a model may call.
///
/// It deserialises from `{"name", "description", "parameters"}`, alone or within OpenAI's
/// `{"type": "function", "function": ...}`.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Value")]
pub struct Tool(Value);

impl Tool {
    /// `parameters` is the JSON schema of an object that holds the arguments.
    pub fn new(name: &str, description: &str, parameters: Value) -> Self {
        Self(json!({"name": name, "description": description, "parameters": parameters}))
    }

    /// What the model calls it by.
    pub fn name(&self) -> &str {
        self.0["name"].as_str().unwrap_or_default()
    }

    /// The schema of one argument, or null.
    pub(crate) fn parameter(&self, name: &str) -> &Value {
        &self.0["parameters"]["properties"][name]
    }

    pub(crate) fn for_template(&self) -> Value {
        json!({"type": "function", "function": self.0})
    }
}

impl TryFrom<Value> for Tool {
    type Error = &'static str;

    fn try_from(mut value: Value) -> Result<Self, Self::Error> {
        let tool = Self(value.get_mut("function").map(Value::take).unwrap_or(value));
        match &tool.0["parameters"] {
            _ if tool.name().is_empty() => Err("a tool needs a \"name\""),
            Value::Null | Value::Object(_) => Ok(tool),
            _ => Err("a tool's \"parameters\" must be a JSON schema"),
        }
    }
}
