//! A repository held at one commit.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use crate::cache::Cache;
use crate::download::Download;
use crate::http::Client;
use crate::names::{self, RepoId};
use crate::remote::Remote;
use crate::{Error, Progress};

/// A model repository. All its files come from one commit: the one the cache has for its revision, or else the newest
/// at the first request.
#[derive(Debug)]
pub struct Repo {
    client: Arc<Client>,
    id: RepoId,
    cache: Cache,
    commit: OnceLock<String>,
    /// Set once an optional file got no answer, so that a dead network is waited for once, not once per file.
    unanswered: AtomicBool,
}

impl Repo {
    pub(crate) fn open(client: Arc<Client>, id: RepoId) -> Repo {
        let cache = Cache::new(&client.settings, &id.repo);
        Repo { client, id, cache, commit: OnceLock::new(), unanswered: AtomicBool::new(false) }
    }

    /// The file's path if the cache holds it. Never touches the network.
    pub fn cached(&self, file: &str) -> Option<PathBuf> {
        let commit = self.known_commit().filter(|_| names::is_relative_path(file))?;
        Some(self.cache.file(commit, file)).filter(|path| path.is_file())
    }

    /// The sorted names of the files that the cache holds. Never touches the network.
    pub fn cached_files(&self) -> Vec<String> {
        self.known_commit().map(|commit| self.cache.files(commit)).unwrap_or_default()
    }

    /// The sorted names of all its files. Always asks the server.
    pub fn list(&self) -> Result<Vec<String>, Error> {
        let remote = self.remote("the list of files")?;
        remote.files(self.known_commit().map_or_else(|| self.pin_newest("README.md"), Ok)?)
    }

    /// The file's path, after downloading it if need be. `None` means that the repository has no such file.
    pub fn get(&self, file: &str, progress: &mut dyn FnMut(Progress)) -> Result<Option<PathBuf>, Error> {
        if !names::is_relative_path(file) {
            return Err(Error::InvalidFile(file.into()));
        }
        let commit = match self.known_commit() {
            Some(commit) => commit,
            None => self.pin_newest(file)?,
        };
        self.get_at(commit, file, progress)
    }

    /// Like [`get`](Repo::get), for a file that a model can do without: also `None` when the Hub cannot be asked and
    /// the cache holds other files of the commit. Python records only the absence of files that it looked for, so a
    /// cache that it filled needs this to work without a network.
    pub fn get_optional(&self, file: &str, progress: &mut dyn FnMut(Progress)) -> Result<Option<PathBuf>, Error> {
        if self.unanswered.load(Ordering::Relaxed) {
            return Ok(self.cached(file));
        }
        let mut download_began = false;
        let result = self.get(file, &mut |update| {
            download_began = true;
            progress(update);
        });
        let has_files = || self.commit.get().is_some_and(|commit| !self.cache.files(commit).is_empty());
        match result {
            Err(error) if error.is_unanswered() && !download_began && has_files() => {
                self.unanswered.store(true, Ordering::Relaxed);
                Ok(None)
            }
            result => result,
        }
    }

    /// Moves to the revision's newest commit. Every file cached for the old commit is brought up to date first, so an
    /// interruption leaves the old one in use. Unchanged files are not downloaded again.
    pub fn refresh(&mut self, progress: &mut dyn FnMut(Progress)) -> Result<(), Error> {
        if names::is_commit(&self.id.revision) {
            return Ok(());
        }
        let files = self.cached_files();
        let newest = self.remote("the newest commit")?.commit(&self.id.revision, files.first().map(String::as_str))?;
        for file in &files {
            self.get_at(&newest, file, progress)?;
        }
        if self.cache.read_ref(&self.id.revision).as_ref() != Some(&newest) {
            self.cache.write_ref(&self.id.revision, &newest)?;
        }
        self.commit = newest.into();
        self.unanswered = false.into();
        Ok(())
    }

    fn known_commit(&self) -> Option<&str> {
        if let Some(commit) = self.commit.get() {
            return Some(commit);
        }
        let commit = self.cache.read_ref(&self.id.revision)?;
        Some(self.commit.get_or_init(|| commit))
    }

    fn pin_newest(&self, file: &str) -> Result<&str, Error> {
        let newest = self.remote(file)?.commit(&self.id.revision, Some(file))?;
        // Another thread or process may have chosen a commit during the request.
        if let Some(commit) = self.known_commit() {
            return Ok(commit);
        }
        self.cache.write_ref(&self.id.revision, &newest)?;
        Ok(self.commit.get_or_init(|| newest))
    }

    fn get_at(&self, commit: &str, file: &str, progress: &mut dyn FnMut(Progress)) -> Result<Option<PathBuf>, Error> {
        let path = self.cache.file(commit, file);
        if path.is_file() {
            return Ok(Some(path));
        }
        if self.cache.is_absent(commit, file) {
            return Ok(None);
        }
        let remote = self.remote(file)?;
        let Some(blob) = remote.blob(commit, file, self.cache.files(commit).first().map(String::as_str))? else {
            // The record only saves a request, and the cache may be read-only.
            let _ = self.cache.mark_absent(commit, file);
            return Ok(None);
        };
        Download { remote, cache: &self.cache, commit, file, blob, progress }.run().map(Some)
    }

    /// The only way to the network. `wanted` is what the error names in offline mode.
    fn remote(&self, wanted: &str) -> Result<Remote<'_>, Error> {
        if self.client.settings.offline {
            return Err(Error::Offline { what: format!("{wanted} of {}", self.id.repo) });
        }
        Ok(Remote { client: &self.client, repo: &self.id.repo })
    }
}
