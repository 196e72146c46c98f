//! From a model's alias, Hub id or path to the folder or GGUF file that holds it.

mod known;
mod quantisation;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use antiphon_hub::{Hub, Progress, Repo};
use antiphon_models::{ADAPTER_FILES, CODEC_FOLDER, CONFIG_FILE, Family, GENERATION_FILE};
use antiphon_text::VOCABULARY_FILES;
use antiphon_weights::{SINGLE_FILE, is_index, shard_names, weight_files};
pub use known::{
    DEFAULT_CHAT_MODEL, DEFAULT_CODEC_MODEL, DEFAULT_SPEECH_MODEL, DEFAULT_TRANSCRIPTION_MODEL, Job, KNOWN_MODELS,
    KnownModel,
};

use crate::Error;

/// What a tokenizer and a chat template use if they are there.
const TOKENIZER_CONFIG_FILE: &str = "tokenizer_config.json";
const TEMPLATE_FILE: &str = "chat_template.jinja";
/// What a tokenizer needs beside a vocabulary that is not a whole tokenizer.
const MERGES_FILE: &str = "merges.txt";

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

enum Source<'a> {
    Local,
    Folder(Repo),
    /// A repository of GGUF files, and the quantisation to take from it.
    Gguf(Repo, &'a str),
}

fn is_hub_id(name: &str) -> bool {
    name.contains('/') && !name.starts_with(['/', '.', '~'])
}

fn source<'a>(hub: &Hub, model: &'a str) -> Result<Source<'a>, Error> {
    let (path, known) = (Path::new(model), KNOWN_MODELS.iter().find(|known| known.alias == model));
    let cause = match (known, model.split_once(':')) {
        _ if path.join(CONFIG_FILE).exists() => return Ok(Source::Local),
        (Some(known), _) => return Ok(Source::Folder(hub.repo(known.hub_id)?)),
        _ if path.is_file() => return Ok(Source::Local),
        _ if path.is_dir() => format!("the folder {model} has no {CONFIG_FILE}; for GGUF, name the file itself"),
        (_, Some((id, quantisation))) if is_hub_id(id) => return Ok(Source::Gguf(hub.repo(id)?, quantisation)),
        _ if model.ends_with(".gguf") => format!("there is no file {model}"),
        (_, None) if is_hub_id(model) => return Ok(Source::Folder(hub.repo(model)?)),
        _ => {
            let aliases: Vec<_> = KNOWN_MODELS.iter().map(|known| known.alias).collect();
            format!("{model} is not a folder, a GGUF file, a Hub id (owner/name) or one of {}", aliases.join(", "))
        }
    };
    Err(Error::Model(cause))
}

/// Refuses the model at `path` if it does not do `job`, and names those that do.
pub(crate) fn check_job(path: &Path, job: Job) -> Result<(), Error> {
    let family = Family::of(path)?;
    if Job::of(family) == job {
        return Ok(());
    }
    let able: Vec<_> = KNOWN_MODELS.iter().filter(|known| known.job == job).map(|known| known.alias).collect();
    let cannot = if job == Job::Codec { "serve as a codec".into() } else { job.to_string() };
    Err(Error::Model(format!("{} (use {})", family.wrong_job(path, &cannot), able.join(", "))))
}

/// Whether the weights of `model` are on this machine.
pub(crate) fn is_downloaded(hub: &Hub, model: &str) -> bool {
    let has_all = |repo: &Repo, names: Vec<String>| names.iter().all(|name| repo.cached(name).is_some());
    match source(hub, model) {
        Ok(Source::Local) => true,
        Ok(Source::Folder(repo)) => {
            let Some(folder) = repo.cached(CONFIG_FILE).map(|config| config.with_file_name("")) else { return false };
            let weights = weight_files(&folder).unwrap_or_default().iter().find_map(|name| repo.cached(name));
            let has_shards = |index| shard_names(index).is_ok_and(|names| has_all(&repo, Vec::from_iter(names)));
            let lacks_codec = Family::of(&folder).is_ok_and(|family| family == Family::Qwen3Tts)
                && repo.cached(&in_codec_folder(SINGLE_FILE)).is_none();
            weights.as_deref().is_some_and(|weights| !is_index(weights) || has_shards(weights)) && !lacks_codec
        }
        Ok(Source::Gguf(repo, wanted)) => {
            quantisation::parts(&repo.cached_files(), wanted).is_some_and(|names| has_all(&repo, names))
        }
        Err(_) => false,
    }
}

/// The folder or GGUF file of `model`, after downloading whatever it lacks.
pub(crate) fn locate(hub: &Hub, model: &str, need: Need, report: &dyn Fn(Download)) -> Result<PathBuf, Error> {
    let (mut repo, quantisation) = match source(hub, model)? {
        Source::Local => return Ok(model.into()),
        Source::Folder(repo) => (repo, None),
        Source::Gguf(repo, quantisation) => (repo, Some(quantisation)),
    };
    if need == Need::Newest {
        repo.refresh(&mut forward(report))?;
    }
    let fetcher = Fetcher { repo, name: model, report };
    quantisation.map_or_else(|| fetcher.folder(need), |wanted| fetcher.gguf(wanted))
}

/// The folder of the adapter that a path or Hub id names, after downloading whatever it lacks.
pub(crate) fn locate_adapter(hub: &Hub, name: &str, report: &dyn Fn(Download)) -> Result<PathBuf, Error> {
    let (path, [config, weights]) = (Path::new(name), ADAPTER_FILES);
    if path.join(config).exists() {
        return Ok(path.into());
    } else if path.exists() || !is_hub_id(name) {
        return Err(Error::Model(format!("the adapter {name} is neither a folder with {config} nor a Hub id")));
    }
    let fetcher = Fetcher { repo: hub.repo(name)?, name, report };
    let folder = fetcher.first_of(&[config])?.with_file_name("");
    fetcher.first_of(&[weights]).map(|_| folder)
}

fn in_codec_folder(file: &str) -> String {
    format!("{CODEC_FOLDER}/{file}")
}

fn forward(report: &dyn Fn(Download)) -> impl FnMut(Progress) {
    move |Progress { file, done, total }| report(Download { file, done, total })
}

struct Fetcher<'a> {
    repo: Repo,
    /// What the user called it.
    name: &'a str,
    report: &'a dyn Fn(Download),
}

impl Fetcher<'_> {
    /// The first of `files` that the repository has. One already here wins, so a warm cache needs no network.
    fn first_of(&self, files: &[&str]) -> Result<PathBuf, Error> {
        let mut found = files.iter().find_map(|file| self.repo.cached(file));
        for file in files {
            if found.is_none() {
                found = self.repo.get(file, &mut forward(self.report))?;
            }
        }
        found.ok_or_else(|| {
            let advice = self.repo.list().ok().and_then(|listed| quantisation::advice(&listed)).unwrap_or_default();
            Error::Model(format!("{} has no {}{advice}", self.name, files.join(" or ")))
        })
    }

    fn optional(&self, file: &str) -> Result<(), Error> {
        self.repo.get_optional(file, &mut forward(self.report))?;
        Ok(())
    }

    fn folder(&self, need: Need) -> Result<PathBuf, Error> {
        let mut folder = self.first_of(&[CONFIG_FILE])?;
        folder.pop();
        // The family is checked before any large download.
        let family = Family::of(&folder)?;
        if family.reads_generation_file() {
            self.first_of(&[GENERATION_FILE])?;
        } else if family.is_language_model() || family.is_voice() {
            self.optional(GENERATION_FILE)?;
        }
        if family == Family::Qwen3Tts {
            self.first_of(&[&in_codec_folder(CONFIG_FILE)])?;
        }
        if need == Need::Configs {
            return Ok(folder);
        }
        match Job::of(family) {
            Job::Transcribe => self.first_of(&VOCABULARY_FILES).map(drop)?,
            Job::Chat => self.tokenizer().and_then(|()| self.optional(TEMPLATE_FILE))?,
            Job::Speak => self.tokenizer()?,
            Job::Codec => {}
        }
        self.weights(&weight_files(&folder)?)?;
        if family == Family::Qwen3Tts {
            self.first_of(&[&in_codec_folder(SINGLE_FILE)])?;
        }
        Ok(folder)
    }

    fn tokenizer(&self) -> Result<(), Error> {
        if !self.first_of(&VOCABULARY_FILES)?.ends_with(VOCABULARY_FILES[0]) {
            self.first_of(&[MERGES_FILE])?;
        }
        self.optional(TOKENIZER_CONFIG_FILE)
    }

    /// The first of `files` that the repository has, and its shards if it lists any.
    fn weights(&self, files: &[String]) -> Result<(), Error> {
        // What a config names wins even over a file that is already here, which may be in another layout.
        if files[0] != SINGLE_FILE {
            self.optional(&files[0])?;
        }
        let weights = self.first_of(&Vec::from_iter(files.iter().map(String::as_str)))?;
        if is_index(&weights) {
            shard_names(&weights)?.iter().try_for_each(|shard| self.first_of(&[shard]).map(drop))?;
        }
        Ok(())
    }

    /// The first part of the GGUF file in the `wanted` quantisation.
    fn gguf(&self, wanted: &str) -> Result<PathBuf, Error> {
        let parts = match quantisation::parts(&self.repo.cached_files(), wanted) {
            Some(parts) => parts,
            None => {
                let listed = self.repo.list()?;
                quantisation::parts(&listed, wanted).ok_or_else(|| {
                    let advice = quantisation::advice(&listed).unwrap_or("; the repository has no GGUF files".into());
                    Error::Model(format!("there is no {}{advice}", self.name))
                })?
            }
        };
        let mut paths = parts.iter().map(|part| self.first_of(&[part])).collect::<Result<Vec<_>, _>>()?;
        Ok(paths.swap_remove(0))
    }
}
