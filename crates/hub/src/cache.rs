//! The layout on disk, shared with `huggingface_hub`:
//!
//! ```text
//! models--owner--name/blobs/ETAG               a file's contents
//!                     snapshots/COMMIT/FILE    a link to its blob
//!                     .no_exist/COMMIT/FILE    empty: the commit has no such file
//!                     refs/REVISION            a commit hash, with no newline
//! .locks/models--owner--name/ETAG.lock
//! ```

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fs, io, process};

#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_file as symlink;

use crate::{Error, Settings, names};

/// One repository's part of the cache. Every name passed in has been checked by [`names`].
#[derive(Debug)]
pub struct Cache {
    root: PathBuf,
    locks: PathBuf,
    symlinks: bool,
}

impl Cache {
    pub fn new(settings: &Settings, repo: &str) -> Cache {
        let folder = format!("models--{}", repo.replace('/', "--"));
        let dir = &settings.cache_dir;
        Cache { root: dir.join(&folder), locks: dir.join(".locks").join(folder), symlinks: settings.symlinks }
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.root.join("blobs").join(etag)
    }

    pub fn lock_file(&self, etag: &str) -> PathBuf {
        self.locks.join(format!("{etag}.lock"))
    }

    pub fn file(&self, commit: &str, file: &str) -> PathBuf {
        join(self.snapshot(commit), file)
    }

    /// The names of the whole files held for a commit.
    pub fn files(&self, commit: &str) -> Vec<String> {
        files_below(&self.snapshot(commit))
    }

    pub fn is_absent(&self, commit: &str, file: &str) -> bool {
        self.absence_marker(commit, file).is_file()
    }

    pub fn mark_absent(&self, commit: &str, file: &str) -> Result<(), Error> {
        let marker = self.absence_marker(commit, file);
        create_parent(&marker)?;
        fs::write(&marker, "").map_err(Error::at(&marker))
    }

    pub fn read_ref(&self, revision: &str) -> Option<String> {
        if names::is_commit(revision) {
            return Some(revision.to_ascii_lowercase());
        }
        let text = fs::read_to_string(self.ref_file(revision)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| names::is_commit(commit))
    }

    pub fn write_ref(&self, revision: &str, commit: &str) -> Result<(), Error> {
        // Python reports a ref without a snapshot folder as a corrupt cache.
        let snapshot = self.snapshot(commit);
        fs::create_dir_all(&snapshot).map_err(Error::at(&snapshot))?;
        self.write_atomically(&self.ref_file(revision), |temporary| fs::write(temporary, commit))
    }

    /// Makes a blob appear in a snapshot. The caller holds the blob's lock.
    /// A blob that `is_new` has no links to it yet, so it may be moved.
    pub fn link(&self, etag: &str, commit: &str, file: &str, is_new: bool) -> Result<(), Error> {
        let (blob, path) = (self.blob(etag), self.file(commit, file));
        create_parent(&path)?;
        // Deleting a blob leaves its links dangling and in the way.
        if path.is_symlink() {
            fs::remove_file(&path).map_err(Error::at(&path))?;
        }
        let up_to_root: PathBuf = file.split('/').map(|_| "..").chain([".."]).collect();
        if self.symlinks && symlink(up_to_root.join("blobs").join(etag), &path).is_ok() {
            return Ok(());
        }
        // Python may have made the blob itself a relative link, into a store that repositories share.
        if fs::canonicalize(&blob).and_then(|blob| fs::hard_link(blob, &path)).is_ok() {
            return Ok(());
        }
        if is_new {
            return fs::rename(&blob, &path).map_err(Error::at(&path));
        }
        self.write_atomically(&path, |temporary| fs::copy(&blob, temporary).map(drop))
    }

    /// A name for an unfinished file that no other thread or process uses.
    pub fn temporary(&self) -> PathBuf {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        // Containers that share a cache can have equal process ids.
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        self.blob(&format!("{}-{now}-{}.incomplete", process::id(), COUNT.fetch_add(1, Ordering::Relaxed)))
    }

    fn write_atomically(&self, path: &Path, write: impl FnOnce(&Path) -> io::Result<()>) -> Result<(), Error> {
        let temporary = self.temporary();
        create_parent(&temporary)?;
        create_parent(path)?;
        write(&temporary).and_then(|()| fs::rename(&temporary, path)).map_err(|cause| {
            let _ = fs::remove_file(&temporary);
            Error::at(path)(cause)
        })
    }

    fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    fn absence_marker(&self, commit: &str, file: &str) -> PathBuf {
        join(self.root.join(".no_exist").join(commit), file)
    }

    fn ref_file(&self, revision: &str) -> PathBuf {
        join(self.root.join("refs"), revision)
    }
}

pub fn create_parent(path: &Path) -> Result<(), Error> {
    path.parent().map_or(Ok(()), |parent| fs::create_dir_all(parent).map_err(Error::at(parent)))
}

/// Joins with the system's own separator.
fn join(mut dir: PathBuf, relative: &str) -> PathBuf {
    dir.extend(relative.split('/'));
    dir
}

fn entries(dir: &Path) -> impl Iterator<Item = (String, PathBuf)> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path())))
}

fn files_below(dir: &Path) -> Vec<String> {
    let mut files = Vec::new();
    for (name, path) in entries(dir) {
        if path.is_file() {
            files.push(name);
        } else if !path.is_symlink() {
            files.extend(files_below(&path).iter().map(|file| format!("{name}/{file}")));
        }
    }
    files.sort();
    files
}
