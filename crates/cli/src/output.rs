//! Where results go. A file is replaced whole or not at all, and never if it is a recording.

use std::{
    collections::{HashMap, HashSet},
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use antiphon::{Transcript, check_writable, replace_file};
use anyhow::{Context, Result, bail};

use crate::{
    Usage,
    format::Format,
    inputs::{Input, is_recording},
};

enum Target {
    Stdout,
    /// One file for everything, and what will go in it.
    File(PathBuf, String),
    /// A file for each input.
    Files(Vec<PathBuf>),
}

pub struct Output {
    target: Target,
    format: Format,
    /// Whether JSON results are the elements of one array.
    array: bool,
    written: usize,
}

impl Output {
    /// Checks all that it can before the work starts. `many` says that several recordings may have been meant.
    pub fn new(path: Option<&Path>, format: Format, inputs: &[Input], many: bool) -> Result<Self> {
        let target = match path {
            Some(path) if path.is_dir() || path.to_string_lossy().ends_with(std::path::is_separator) => {
                Target::Files(names_in(path, format, inputs)?)
            }
            _ if inputs.len() > 1 && matches!(format, Format::Srt | Format::Vtt) => {
                bail!(Usage("subtitles for several recordings need a folder: add -o FOLDER/".into()))
            }
            Some(path) if path != Path::new("-") => Target::File(path.into(), String::new()),
            _ => Target::Stdout,
        };
        match &target {
            Target::Stdout => {}
            Target::File(path, _) => check(path, inputs)?,
            Target::Files(paths) => {
                for (path, input) in paths.iter().zip(inputs) {
                    path.parent().map_or(Ok(()), fs::create_dir_all).with_context(|| cannot_write(path))?;
                    check(path, std::slice::from_ref(input))?;
                }
            }
        }
        let array = many && format == Format::Json && !matches!(target, Target::Files(_));
        Ok(Self { target, format, array, written: 0 })
    }

    /// Adds the result of the input at `index`.
    pub fn write(&mut self, index: usize, input: &Input, transcript: &Transcript) -> Result<()> {
        let mut text = self.format.render(&input.path, transcript)?;
        if self.array {
            text = format!("{}\n{}", if self.written == 0 { '[' } else { ',' }, text.trim_end());
        }
        self.written += 1;
        match &self.target {
            Target::Files(paths) => replace(&paths[index], &text),
            _ => self.append(&text),
        }
    }

    fn append(&mut self, text: &str) -> Result<()> {
        match &mut self.target {
            Target::File(_, contents) => contents.push_str(text),
            _ => io::stdout().write_all(text.as_bytes()).context("cannot write to standard output")?,
        }
        Ok(())
    }

    /// An existing file is left alone if there was no result at all.
    pub fn finish(mut self) -> Result<()> {
        if self.array {
            self.append(if self.written == 0 { "[]\n" } else { "\n]\n" })?;
        }
        match &self.target {
            Target::File(path, contents) if self.written > 0 => replace(path, contents),
            _ => Ok(()),
        }
    }
}

/// Each input's name with the format's extension in place of its own, or after it where two would be the same.
fn names_in(folder: &Path, format: Format, inputs: &[Input]) -> Result<Vec<PathBuf>> {
    // Folded, since many file systems ignore case.
    let key = |path: &Path| path.to_string_lossy().to_lowercase();
    let (mut stems, mut taken) = (HashMap::<_, usize>::new(), HashSet::new());
    inputs.iter().for_each(|input| *stems.entry(key(&input.relative.with_extension(""))).or_default() += 1);
    let name = |input: &Input| {
        let stem = input.relative.with_extension("");
        let path = folder
            .join(if stems[&key(&stem)] == 1 { &stem } else { &input.relative })
            .with_added_extension(format.extension());
        if !taken.insert(key(&path)) {
            bail!(Usage(format!(
                "two recordings would both be written to {}; name a folder that holds both",
                path.display()
            )));
        }
        Ok(path)
    };
    inputs.iter().map(name).collect()
}

pub fn refuse_overwriting(input: &Path, output: &Path) -> Result<()> {
    if input.is_file() && output.is_file() && same_file::is_same_file(input, output).unwrap_or(false) {
        bail!(Usage(format!("{} is the input; choose another --output", output.display())));
    }
    Ok(())
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

fn check(path: &Path, inputs: &[Input]) -> Result<()> {
    // `-o *.wav` is an easy slip, and makes the first recording the output.
    let is_input = |input: &Input| input.path.is_file() && same_file::is_same_file(&input.path, path).unwrap_or(false);
    if path.is_file() && (is_recording(path) || inputs.iter().any(is_input)) {
        bail!(Usage(format!("{} is a recording; choose another --output", path.display())));
    }
    check_writable(path).with_context(|| cannot_write(path))
}

fn replace(path: &Path, contents: &str) -> Result<()> {
    replace_file(path, contents.as_bytes()).with_context(|| cannot_write(path))
}
