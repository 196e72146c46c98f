//! From arguments to the recordings that they name.

use std::path::{Path, PathBuf};

use antiphon::Audio;
use anyhow::{Result, bail};
use walkdir::WalkDir;

use crate::Usage;

/// What counts as a recording inside a folder. A file that is named outright may be called anything.
const EXTENSIONS: &str = "aac aif aiff caf flac m4a m4b m4v mka mkv mov mp3 mp4 mpga oga ogg opus wav wave weba webm";

pub struct Input {
    /// As the user would write it.
    pub path: PathBuf,
    /// Its place under the folder that was named, or else its file name.
    pub relative: PathBuf,
}

impl Input {
    pub fn is_stdin(&self) -> bool {
        self.path == Path::new("-")
    }

    pub fn audio(&self) -> Audio {
        if self.is_stdin() { Audio::reader(std::io::stdin()) } else { Audio::file(&self.path) }
    }
}

pub fn is_recording(path: &Path) -> bool {
    path.extension().is_some_and(|found| EXTENSIONS.split(' ').any(|known| found.eq_ignore_ascii_case(known)))
}

/// Replaces each folder by the recordings under it, in order of name, leaving out hidden ones.
pub fn expand(arguments: &[PathBuf]) -> Result<Vec<Input>> {
    let mut inputs = Vec::new();
    for argument in arguments {
        if !argument.is_dir() {
            let name = argument.file_name().filter(|name| *name != "-").unwrap_or("stdin".as_ref());
            inputs.push(Input { path: argument.clone(), relative: name.into() });
            continue;
        }
        let before = inputs.len();
        let walk = WalkDir::new(argument).sort_by_file_name().into_iter();
        for entry in
            walk.filter_entry(|entry| entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b"."))
        {
            let path = match entry {
                Ok(entry) if entry.path().is_dir() || !is_recording(entry.path()) => continue,
                Ok(entry) => entry.into_path(),
                // It fails again, alone, when it is opened.
                Err(error) => error.path().unwrap_or(argument).into(),
            };
            inputs.push(Input { relative: path.strip_prefix(argument)?.into(), path });
        }
        if inputs.len() == before {
            bail!("{} holds no recordings (files ending in {EXTENSIONS})", argument.display());
        }
    }
    if inputs.iter().filter(|input| input.is_stdin()).count() > 1 {
        bail!(Usage("standard input (-) can be named only once".into()));
    }
    Ok(inputs)
}
