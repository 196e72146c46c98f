//! The `antiphon` command. Results go to standard output; progress and errors go to standard error.

mod about;
mod args;
mod bench;
mod chat;
mod codec;
mod format;
mod inputs;
mod output;
mod progress;
mod sound;
mod speak;
mod terminal;
mod text;
mod transcribe;

use std::{fmt::Display, io, process::ExitCode};

use args::{Bench, Cli, Command};
use clap::Parser;

/// Arguments that parse, but cannot work together or with this model.
#[derive(Debug)]
struct Usage(String);

impl Display for Usage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

/// Writes a line to standard error. Unlike `eprintln!`, it carries on if that is closed.
fn log(line: impl Display) {
    let _ = terminal::write(io::stderr(), &format!("{line}\n"));
}

/// Mesa's device-selection layer looks for a display, and prints errors where there is no desktop session.
#[allow(unsafe_code)]
fn quieten_mesa() {
    if std::env::var_os("XDG_RUNTIME_DIR").is_none() {
        // SAFETY: `main` calls this before any other thread exists.
        unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
    }
}

fn main() -> ExitCode {
    quieten_mesa();
    let result = match Cli::parse().command {
        Command::Transcribe(args) => transcribe::run(args),
        Command::Chat(args) => chat::run(*args),
        Command::Codec(command) => codec::run(command),
        Command::Speak(args) => speak::run(*args),
        Command::Bench(Bench::Transcribe(args)) => bench::transcribe::run(args),
        Command::Bench(Bench::Chat(args)) => bench::chat::run(args),
        Command::Bench(Bench::Codec(args)) => bench::codec::run(args),
        Command::Bench(Bench::Speak(args)) => bench::speak::run(args),
        Command::Pull { model } => about::pull(&model),
        Command::Models => about::models(),
        Command::Devices => about::devices(),
        Command::Inspect { model, tensors } => about::inspect(&model, tensors),
    };
    result.unwrap_or_else(|error| {
        // Whoever was reading has seen enough.
        if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        log(format_args!("error: {error:#}"));
        let is_usage = error.is::<Usage>() || matches!(error.downcast_ref(), Some(antiphon::Error::Options(_)));
        ExitCode::from(if is_usage { 2 } else { 1 })
    })
}
