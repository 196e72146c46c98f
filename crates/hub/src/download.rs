//! Brings one file into the cache: lock, resume, verify, then publish by renaming.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use ring::digest;

use crate::cache::{Cache, create_parent};
use crate::http::{Response, header};
use crate::remote::{Blob, Remote};
use crate::{Error, Progress, names};

const BUFFER_BYTES: usize = 256 << 10;
const LOCK_POLL: Duration = Duration::from_millis(100);

pub struct Download<'a> {
    pub remote: Remote<'a>,
    pub cache: &'a Cache,
    pub commit: &'a str,
    pub file: &'a str,
    pub blob: Blob,
    pub progress: &'a mut dyn FnMut(Progress),
}

impl Download<'_> {
    /// Returns the file's path in the snapshot.
    pub fn run(mut self) -> Result<PathBuf, Error> {
        let path = self.cache.file(self.commit, self.file);
        let blob = self.cache.blob(&self.blob.etag);
        let resumable = blob.with_added_extension("incomplete");
        let lock = self.lock(&resumable)?;
        if path.is_file() {
            self.report(self.blob.size);
            return Ok(path);
        }

        let is_new = size(&blob) != Some(self.blob.size);
        if is_new {
            let partial = if lock.is_some() { resumable } else { self.cache.temporary() };
            self.fetch_verified(&partial)?;
            fs::rename(&partial, &blob).map_err(Error::at(&blob))?;
        }
        self.cache.link(&self.blob.etag, self.commit, self.file, is_new)?;
        Ok(path)
    }

    /// Waits for the blob's lock, reporting its holder's progress meanwhile. The system frees the lock of a process
    /// that dies. `None` on a file system without locks.
    fn lock(&mut self, partial: &Path) -> Result<Option<File>, Error> {
        let path = self.cache.lock_file(&self.blob.etag);
        loop {
            // Opened anew each time, since Python may delete the file as it unlocks.
            let file = open(&path)?;
            match file.try_lock() {
                Ok(()) => return Ok(Some(file)),
                Err(TryLockError::Error(_)) => return Ok(None),
                Err(TryLockError::WouldBlock) => self.report(size(partial).unwrap_or(0).min(self.blob.size)),
            }
            thread::sleep(LOCK_POLL);
        }
    }

    fn fetch_verified(&mut self, partial: &Path) -> Result<(), Error> {
        // The damage may lie in what an earlier process left, so one fresh start is worth trying.
        for _ in 0..2 {
            let mut file = open(partial)?;
            self.fetch(&mut file, partial)?;
            if self.is_intact(&mut file).map_err(Error::at(partial))? {
                // Otherwise a power cut could leave the final name on unwritten data.
                return file.sync_all().map_err(Error::at(partial));
            }
            drop(file);
            fs::remove_file(partial).map_err(Error::at(partial))?;
        }
        Err(Error::Corrupt { file: self.file.into() })
    }

    /// Extends the file to at least the blob's size. Only attempts that get no further than earlier ones use up retries.
    fn fetch(&mut self, file: &mut File, path: &Path) -> Result<(), Error> {
        let mut done = file.seek(io::SeekFrom::End(0)).map_err(Error::at(path))?;
        let (mut furthest, mut failures) = (done, 0);
        self.report(done.min(self.blob.size));
        while done < self.blob.size {
            match self.transfer(file, path, &mut done) {
                Err(error) if error.is_transient() || matches!(error, Error::Unreachable { .. }) => {
                    if done > furthest {
                        (furthest, failures) = (done, 0);
                    }
                    self.remote.client.back_off(&mut failures, error)?;
                }
                result => result?,
            }
        }
        Ok(())
    }

    /// One request. `done` is the file's length and position throughout.
    fn transfer(&mut self, file: &mut File, path: &Path, done: &mut u64) -> Result<(), Error> {
        let client = self.remote.client;
        let interrupted = |cause: &str| Error::Interrupted { host: client.host(), cause: cause.into() };

        let response = self.remote.get(self.commit, self.file, *done)?;
        let start = first_byte(&response);
        if *done > 0 && start != Some(*done) {
            file.set_len(0).and_then(|()| file.rewind()).map_err(Error::at(path))?;
            *done = 0;
        }
        if start != Some(*done) {
            return Err(interrupted("the server sent the wrong range"));
        }

        // One byte too many is enough to fail the size check; an endless body must not fill the disk.
        let mut body = response.into_body().into_reader().take((self.blob.size - *done).saturating_add(1));
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            let count = match body.read(&mut buffer) {
                Ok(0) | Err(_) if *done >= self.blob.size => return Ok(()),
                Ok(0) => return Err(interrupted("the data ended early")),
                Err(cause) => return Err(interrupted(&cause.to_string())),
                Ok(count) => count,
            };
            file.write_all(&buffer[..count]).map_err(Error::at(path))?;
            *done += count as u64;
            self.report(self.blob.size.min(*done));
        }
    }

    fn is_intact(&self, file: &mut File) -> io::Result<bool> {
        let Blob { etag, size } = &self.blob;
        Ok(file.metadata()?.len() == *size && (!names::is_sha256(etag) || sha256(file)?.eq_ignore_ascii_case(etag)))
    }

    fn report(&mut self, done: u64) {
        (self.progress)(Progress { file: self.file, done, total: self.blob.size });
    }
}

/// Where in the file a response's body starts. A server may ignore the range and send everything.
fn first_byte(response: &Response) -> Option<u64> {
    if response.status() == 200 {
        return Some(0);
    }
    header(response, "content-range")?.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok()
}

fn sha256(file: &mut File) -> io::Result<String> {
    file.rewind()?;
    let mut hash = digest::Context::new(&digest::SHA256);
    let mut buffer = vec![0; BUFFER_BYTES];
    while let count @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..count]);
    }
    Ok(hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}

fn open(path: &Path) -> Result<File, Error> {
    create_parent(path)?;
    File::options().read(true).write(true).create(true).truncate(false).open(path).map_err(Error::at(path))
}

fn size(path: &Path) -> Option<u64> {
    Some(fs::metadata(path).ok()?.len())
}
