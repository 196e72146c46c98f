//! Shows one reply: the answer on standard output, and thinking and progress on standard error.

use std::io;

use antiphon::{ChatEvent, Reply};
use serde_json::json;

use super::args::Format;
use crate::{progress::Progress, terminal};

pub struct Printer {
    format: Format,
    progress: Option<Progress>,
    has_thought: bool,
    has_answered: bool,
    line_is_open: bool,
}

impl Printer {
    pub fn new(format: Format) -> Self {
        Self { format, progress: Some(Progress::new()), has_thought: false, has_answered: false, line_is_open: false }
    }

    pub fn show(&mut self, event: ChatEvent) -> io::Result<()> {
        match event {
            ChatEvent::Prompt { done, total } => match &mut self.progress {
                Some(bar) if done < total => bar.set(done as f64 / total as f64, || format!("reading {total} tokens")),
                _ => self.progress = None,
            },
            _ if self.format == Format::Json => {}
            ChatEvent::Thinking(text) => {
                self.has_thought = true;
                let _ = terminal::write(io::stderr(), text);
            }
            ChatEvent::Text(text) => self.answer(text)?,
            ChatEvent::ToolCall(call) => {
                self.answer(&format!("{}{}\n", if self.line_is_open { "\n" } else { "" }, json!(call)))?
            }
            _ => {}
        }
        Ok(())
    }

    pub fn finish(mut self, reply: &Reply) -> io::Result<()> {
        self.progress = None;
        if self.format == Format::Json {
            let record = json!({
                "text": reply.message.text,
                "thinking": reply.message.thinking,
                "tool_calls": reply.message.tool_calls,
                "finish": reply.finish.to_string(),
                "prompt_tokens": reply.prompt_tokens,
                "reused_tokens": reply.reused_tokens,
                "reply_tokens": reply.tokens.len(),
                "seed": reply.seed,
            });
            self.answer(&record.to_string())?;
        }
        if self.line_is_open || !self.has_answered { self.answer("\n") } else { Ok(()) }
    }

    fn answer(&mut self, text: &str) -> io::Result<()> {
        if self.has_thought && !self.has_answered {
            let _ = terminal::write(io::stderr(), "\n\n");
        }
        (self.has_answered, self.line_is_open) = (true, !text.ends_with('\n'));
        terminal::write(io::stdout(), text)
    }
}
