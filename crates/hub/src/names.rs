//! Checks on every name that becomes part of a path in the cache, whether a user or a server chose it.

use std::str::FromStr;

use crate::Error;

#[derive(Debug)]
pub struct RepoId {
    /// `owner/name`.
    pub repo: String,
    pub revision: String,
}

impl FromStr for RepoId {
    type Err = Error;

    fn from_str(id: &str) -> Result<RepoId, Error> {
        let (repo, revision) = id.split_once('@').unwrap_or((id, "main"));
        if !is_repo(repo) || !is_relative_path(revision) {
            return Err(Error::InvalidId(id.into()));
        }
        Ok(RepoId { repo: repo.into(), revision: revision.into() })
    }
}

fn is_repo(repo: &str) -> bool {
    // `--` stands for the slash in a folder's name, so it must not arise any other way.
    let is_part = |part: &str| {
        is_word(part, 96)
            && !part.contains("--")
            && !part.contains("..")
            && !part.starts_with('-')
            && !part.ends_with('-')
    };
    repo.split_once('/').is_some_and(|(owner, name)| is_part(owner) && is_part(name))
}

/// Whether the path stays below the folder it is joined to, on any system.
pub fn is_relative_path(path: &str) -> bool {
    // Windows drops trailing dots and spaces. Refusing them also rules out `.` and `..`.
    !path.contains(|c: char| c.is_control() || c == '\\' || c == ':')
        && path.split('/').all(|part| !part.is_empty() && !part.ends_with(['.', ' ']))
}

pub fn is_etag(etag: &str) -> bool {
    is_word(etag, 128)
}

pub fn is_commit(text: &str) -> bool {
    is_hex(text, 40)
}

pub fn is_sha256(text: &str) -> bool {
    is_hex(text, 64)
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|b| b.is_ascii_hexdigit())
}

fn is_word(text: &str, max_len: usize) -> bool {
    (1..=max_len).contains(&text.len())
        && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b))
        && !text.starts_with('.')
        && !text.ends_with('.')
}
