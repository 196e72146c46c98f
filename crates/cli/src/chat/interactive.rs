//! A conversation on a terminal.

use std::{
    io,
    sync::atomic::{AtomicBool, Ordering},
};

use antiphon::{Finish, Message};
use anyhow::Result;
use rustyline::{Behavior, Config, DefaultEditor, error::ReadlineError};

use super::Chat;
use crate::log;

const CLEAR: &str = "/clear";
static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// `messages` are those that every conversation starts with.
pub fn run(chat: &mut Chat, mut messages: Vec<Message>) -> Result<()> {
    ctrlc::set_handler(|| INTERRUPTED.store(true, Ordering::Relaxed))?;
    // Editing goes to the terminal even when the answers go to a file.
    let mut editor =
        DefaultEditor::with_config(Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true).build())?;
    log(format_args!("Ctrl-C stops a reply, Ctrl-D leaves, and {CLEAR} starts a new conversation."));
    let opening = messages.len();
    // The tools whose results the model awaits, and where the exchange with those calls began.
    let (mut awaited, mut exchange) = (Vec::<String>::new(), opening);
    loop {
        let prompt = awaited.first().map_or("> ".into(), |name| format!("{} returns> ", name.escape_debug()));
        match editor.readline(&prompt) {
            Err(ReadlineError::Eof) => return Ok(()),
            Err(ReadlineError::Interrupted) if awaited.is_empty() => continue,
            Err(ReadlineError::Interrupted) => {
                awaited.clear();
                messages.truncate(exchange);
                continue;
            }
            Err(ReadlineError::Io(error)) if error.kind() == io::ErrorKind::InvalidData => {
                log("error: the terminal sent something other than UTF-8");
                continue;
            }
            Err(error) => return Err(error.into()),
            Ok(line) if !awaited.is_empty() => {
                awaited.remove(0);
                messages.push(Message::tool(line));
            }
            Ok(line) if line.trim().is_empty() => continue,
            Ok(line) if line.trim() == CLEAR => {
                messages.truncate(opening);
                continue;
            }
            Ok(line) => {
                exchange = messages.len();
                messages.push(Message::user(line));
            }
        }
        if awaited.is_empty() {
            match answer(chat, &messages)? {
                Some(message) => {
                    awaited = message.tool_calls.iter().map(|call| call.name.clone()).collect();
                    messages.push(message);
                }
                None => messages.truncate(exchange),
            }
        }
    }
}

/// The model's turn, unless it failed or was stopped before it had said anything.
fn answer(chat: &mut Chat, messages: &[Message]) -> Result<Option<Message>> {
    INTERRUPTED.store(false, Ordering::Relaxed);
    match chat.reply(messages, || INTERRUPTED.load(Ordering::Relaxed)) {
        Ok(mut reply) if reply.finish == Finish::Cancelled => {
            reply.message.tool_calls.clear();
            Ok(Some(reply.message).filter(|message| !message.text.is_empty()))
        }
        Ok(reply) => Ok(Some(reply.message)),
        Err(error) => {
            // Any other error is in writing the answer, which another turn would not mend.
            let error: antiphon::Error = error.downcast()?;
            let advice =
                if matches!(error, antiphon::Error::Context(_)) { format!(", or type {CLEAR}") } else { String::new() };
            log(format_args!("error: {error}{advice}"));
            Ok(None)
        }
    }
}
