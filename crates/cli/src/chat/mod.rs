//! `antiphon chat`.

pub mod args;
mod input;
mod interactive;
mod printer;

use std::{
    io::{self, IsTerminal},
    ops::ControlFlow,
    process::ExitCode,
    time::{Duration, Instant},
};

use antiphon::{ChatModel, ChatOptions, Finish, Message, Reply};
use anyhow::{Context, Result, bail};
use args::ChatArgs;
use printer::Printer;
use serde_json::{Value, json};

use crate::{
    Usage,
    args::{rate, seconds},
    log,
};

const CANNOT_WRITE: &str = "cannot write to standard output";

struct Chat {
    args: ChatArgs,
    model: ChatModel,
    options: ChatOptions,
    load: Duration,
}

pub fn run(args: ChatArgs) -> Result<ExitCode> {
    let mut options = args.options()?;
    let mut messages = Vec::from_iter(args.system.as_deref().map(Message::system));
    let piped = (!io::stdin().is_terminal()).then(input::piped).transpose()?;
    let is_interactive = piped.is_none() && args.prompt.is_none();
    if !is_interactive {
        let parts: Vec<_> =
            piped.into_iter().chain(args.prompt.clone()).filter(|part| !part.trim().is_empty()).collect();
        if parts.is_empty() {
            bail!(Usage("there is nothing to reply to: give a PROMPT, or pipe text in".into()));
        }
        messages.push(Message::user(parts.join("\n\n")));
    }

    let (model, adapter, load) = args.model.load(false)?;
    options.adapter = adapter;
    let mut chat = Chat { args, model, options, load };
    if is_interactive {
        // Options that this model cannot honour would fail every turn.
        chat.model.check(&[&messages[..], &[Message::user("Hello")]].concat(), &chat.options)?;
        interactive::run(&mut chat, messages)?;
    } else if chat.reply(&messages, || false)?.finish != Finish::End && chat.options.json_schema.is_some() {
        return Ok(ExitCode::FAILURE);
    }
    Ok(ExitCode::SUCCESS)
}

impl Chat {
    /// Writes and shows the model's turn.
    fn reply(&mut self, messages: &[Message], is_cancelled: impl Fn() -> bool) -> Result<Reply> {
        let (start, mut printer, mut written) = (Instant::now(), Printer::new(self.args.format), Ok(()));
        let reply = self.model.stream(messages, &self.options, |event| {
            written = printer.show(event);
            if written.is_err() || is_cancelled() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        written.context(CANNOT_WRITE)?;
        let reply = reply?;
        printer.finish(&reply).context(CANNOT_WRITE)?;

        let cause = match reply.finish {
            Finish::Length if Some(reply.tokens.len()) == self.args.max_tokens => "--max-tokens".into(),
            Finish::Length => format!("the end of the context, {} tokens", self.model.context()),
            _ => "a stop string".into(),
        };
        if self.options.json_schema.is_some() && matches!(reply.finish, Finish::Length | Finish::Stop) {
            log(format_args!("error: the JSON is incomplete, because the reply reached {cause}"));
        } else if reply.finish == Finish::Length {
            log(format_args!("warning: the reply was cut off at {cause}"));
        }
        let fields = json!({
            "stages": {"prompt_s": seconds(reply.prompt_time), "reply_s": seconds(reply.reply_time)},
            "prompt_tokens": reply.prompt_tokens,
            "reused_tokens": reply.reused_tokens,
            "reply_tokens": reply.tokens.len(),
            "prompt_tokens_per_s": rate(reply.prompt_tokens - reply.reused_tokens, reply.prompt_time),
            "reply_tokens_per_s": rate(reply.tokens.len().saturating_sub(1), reply.reply_time),
        });
        self.args.model.job.report_timings(self.load, start.elapsed(), [fields, describe(&self.model)]);
        Ok(reply)
    }
}

/// Where a model runs, and what it has taken so far.
pub fn describe(model: &ChatModel) -> Value {
    json!({
        "device": model.device().device.to_string(),
        "device_name": model.device().name,
        "precision": model.precision().to_string(),
        "threads": model.threads(),
        "context": model.context(),
        "expert_hits": model.expert_counts().map(|counts| counts.hits),
        "expert_misses": model.expert_counts().map(|counts| counts.misses),
        "peak_rss_mb": peak_mebibytes(),
    })
}

/// Linux only. `getrusage` would count the process that started this one too.
pub fn peak_mebibytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes: u64 = status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes.div_ceil(1024))
}
