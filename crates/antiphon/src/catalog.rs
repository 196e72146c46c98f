//! From a model's alias, Hub id or folder to a folder that holds its files.

use std::path::{Path, PathBuf};

use antiphon_hub::{Hub, Progress, Repo};
use antiphon_models::{CONFIG_FILE, Family, GENERATION_FILE, VOCABULARY_FILES};
use antiphon_weights::{INDEX_FILE, SINGLE_FILE, shard_names};

use crate::Error;

/// The model that transcribes files unless another is named: the smallest that does well in many languages.
pub const DEFAULT_TRANSCRIPTION_MODEL: &str = "whisper-base";

/// A model with a short name.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct KnownModel {
    /// The short name.
    pub alias: &'static str,
    /// Its repository on the Hugging Face Hub.
    pub hub_id: &'static str,
    /// The languages that it hears.
    pub languages: &'static str,
    /// The size of its download, in megabytes.
    pub megabytes: u32,
    /// Its licence.
    pub licence: &'static str,
}

const fn known(
    alias: &'static str,
    hub_id: &'static str,
    languages: &'static str,
    megabytes: u32,
    licence: &'static str,
) -> KnownModel {
    KnownModel { alias, hub_id, languages, megabytes, licence }
}

/// The models that have aliases. Others of the same families load by Hub id or folder.
pub const KNOWN_MODELS: &[KnownModel] = &[
    known("moonshine-tiny", "moonshine-ai/moonshine-tiny", "English", 110, "MIT"),
    known("moonshine-base", "moonshine-ai/moonshine-base", "English", 248, "MIT"),
    known("whisper-tiny", "openai/whisper-tiny", "99", 154, "Apache-2.0"),
    known("whisper-base", "openai/whisper-base", "99", 293, "Apache-2.0"),
    known("whisper-small", "openai/whisper-small", "99", 970, "Apache-2.0"),
    known("whisper-medium", "openai/whisper-medium", "99", 3060, "Apache-2.0"),
    known("whisper-large-v3", "openai/whisper-large-v3", "100", 3090, "Apache-2.0"),
    known("whisper-large-v3-turbo", "openai/whisper-large-v3-turbo", "100", 1620, "MIT"),
];

/// How far the download of one file has come.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Download<'a> {
    /// Its name in the repository.
    pub file: &'a str,
    /// Bytes on disk.
    pub done: u64,
    /// Bytes in all.
    pub total: u64,
}

/// Which of a model's files are needed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    Configs,
    Everything,
    /// Everything, at the newest revision.
    Newest,
}

/// The repository that `model` names, unless it is a folder.
fn repo(hub: &Hub, model: &str) -> Result<Option<Repo>, Error> {
    let (path, known) = (Path::new(model), KNOWN_MODELS.iter().find(|known| known.alias == model));
    let is_model_folder = path.join(CONFIG_FILE).exists();
    let cause = match known {
        _ if is_model_folder => return Ok(None),
        Some(known) => return Ok(Some(hub.repo(known.hub_id)?)),
        None if path.is_dir() => format!("the folder {model} has no {CONFIG_FILE}"),
        None if path.exists() => format!("{model} is a file; name the folder with {CONFIG_FILE} and the weights"),
        None if model.contains('/') && !model.starts_with(['/', '.', '~']) => return Ok(Some(hub.repo(model)?)),
        None => {
            let aliases: Vec<_> = KNOWN_MODELS.iter().map(|known| known.alias).collect();
            format!("{model} is not a folder, a Hub id (owner/name) or one of {}", aliases.join(", "))
        }
    };
    Err(Error::Model(cause))
}

/// Whether the weights of `model` are on this machine.
pub(crate) fn is_downloaded(hub: &Hub, model: &str) -> bool {
    let has_shards = |repo: &Repo, index: PathBuf| {
        shard_names(&index).is_ok_and(|names| names.iter().all(|name| repo.cached(name).is_some()))
    };
    repo(hub, model).is_ok_and(|repo| {
        repo.is_none_or(|repo| {
            repo.cached(SINGLE_FILE).is_some() || repo.cached(INDEX_FILE).is_some_and(|index| has_shards(&repo, index))
        })
    })
}

/// The folder of `model`, after downloading whatever it lacks.
pub(crate) fn locate(hub: &Hub, model: &str, need: Need, report: &dyn Fn(Download)) -> Result<PathBuf, Error> {
    let Some(mut repo) = repo(hub, model)? else { return Ok(model.into()) };
    let mut progress = |Progress { file, done, total }: Progress| report(Download { file, done, total });
    if need == Need::Newest {
        repo.refresh(&mut progress)?;
    }
    // The first of `files` that the repository has. One already here wins, so a warm cache needs no network.
    let mut fetch = |files: &[&str]| -> Result<PathBuf, Error> {
        let mut found = files.iter().find_map(|file| repo.cached(file));
        for file in files {
            if found.is_none() {
                found = repo.get(file, &mut progress)?;
            }
        }
        found.ok_or_else(|| Error::Model(format!("{model} has no {}", files.join(" or "))))
    };
    let mut folder = fetch(&[CONFIG_FILE])?;
    folder.pop();
    // The family is checked before any large download.
    if Family::of(&folder)?.reads_generation_file() {
        fetch(&[GENERATION_FILE])?;
    }
    if need != Need::Configs {
        fetch(&VOCABULARY_FILES)?;
        let weights = fetch(&[SINGLE_FILE, INDEX_FILE])?;
        if weights.ends_with(INDEX_FILE) {
            shard_names(&weights)?.iter().try_for_each(|shard| fetch(&[shard]).map(drop))?;
        }
    }
    Ok(folder)
}
