//! The commands that fetch and describe: `pull`, `models`, `devices` and `inspect`.

use std::{
    collections::BTreeSet,
    io::{self, Write},
    process::ExitCode,
};

use antiphon::{
    DEFAULT_CHAT_MODEL, DEFAULT_CODEC_MODEL, DEFAULT_SPEECH_MODEL, DEFAULT_TRANSCRIPTION_MODEL, Device, KNOWN_MODELS,
};
use anyhow::Result;
use indicatif::{HumanBytes, HumanCount};

use crate::args::engine;

/// Prints rows with their columns aligned.
fn table<const N: usize>(rows: &[[String; N]]) -> Result<ExitCode> {
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    for row in rows {
        let line: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        writeln!(io::stdout(), "{}", line.trim_end())?;
    }
    Ok(ExitCode::SUCCESS)
}

pub fn pull(model: &str) -> Result<ExitCode> {
    table(&[[engine().pull(model)?.display().to_string()]])
}

pub fn models() -> Result<ExitCode> {
    let (engine, mut rows) =
        (engine(), vec![["MODEL", "JOB", "HUB ID", "LANGUAGES", "SIZE", "LICENCE", "ON DISK"].map(String::from)]);
    for model in KNOWN_MODELS {
        let is_default = [DEFAULT_TRANSCRIPTION_MODEL, DEFAULT_CHAT_MODEL, DEFAULT_SPEECH_MODEL, DEFAULT_CODEC_MODEL]
            .contains(&model.alias);
        rows.push([
            format!("{}{}", model.alias, if is_default { " (default)" } else { "" }),
            model.job.to_string(),
            model.hub_id.into(),
            model.languages.into(),
            format!("{} MB", model.megabytes),
            model.licence.into(),
            if engine.is_downloaded(model.alias) { "yes" } else { "no" }.into(),
        ]);
    }
    table(&rows)
}

pub fn devices() -> Result<ExitCode> {
    let describe = |device: Device| match device.find() {
        Ok(found) if device == Device::Auto => found.device.to_string(),
        Ok(found) => {
            let memory = found.memory_bytes.map(|bytes| format!(", {}", HumanBytes(bytes))).unwrap_or_default();
            format!("{}{memory}{}", found.name, if found.software { " (software: used only when named)" } else { "" })
        }
        Err(error) => error.to_string(),
    };
    let rows: Vec<_> =
        [Device::Auto].into_iter().chain(Device::ALL).map(|device| [device.to_string(), describe(device)]).collect();
    table(&rows)
}

pub fn inspect(model: &str, list_tensors: bool) -> Result<ExitCode> {
    let info = engine().inspect(model)?;
    let used = || info.tensors.iter().filter(|tensor| tensor.used);
    let types: BTreeSet<_> = used().map(|tensor| tensor.dtype.as_str()).collect();
    let rows = [
        (if info.path.is_dir() { "folder" } else { "file" }, info.path.display().to_string()),
        ("family", info.family.into()),
        ("jobs", format!("{}{}", info.job, if info.translates { ", translate" } else { "" })),
        ("context", info.context.map(|tokens| format!("{} tokens", HumanCount(tokens as u64))).unwrap_or_default()),
        ("languages", info.languages.join(" ")),
        ("voices", info.voices.join(" ")),
        (
            "parameters",
            HumanCount(used().map(|tensor| tensor.shape.iter().product::<usize>() as u64).sum()).to_string(),
        ),
        ("stored as", Vec::from_iter(types).join(", ")),
        ("tensors", format!("{} used, {} unused", used().count(), info.tensors.len() - used().count())),
    ];
    let known = rows.into_iter().filter(|(_, value)| !value.is_empty());
    table(&Vec::from_iter(known.map(|(key, value)| [key.into(), value])))?;
    let tensors = info.tensors.iter().filter(|_| list_tensors).map(|tensor| {
        let note = if tensor.used { "" } else { "unused" };
        [tensor.name.escape_debug().to_string(), format!("{:?}", tensor.shape), tensor.dtype.clone(), note.into()]
    });
    table(&tensors.collect::<Vec<_>>())
}
