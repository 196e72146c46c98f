//! The Hub's protocol. Everything but a list of files comes from `/owner/name/resolve/REVISION/FILE`, since every
//! mirror serves that.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::http::Method;

use crate::http::{Client, Response, header};
use crate::{Error, names};

const ESCAPED_IN_REVISION: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const ESCAPED_IN_FILE: &AsciiSet = &ESCAPED_IN_REVISION.remove(b'/');

/// Nearly every model has one of these.
const COMMON_FILES: [&str; 3] = ["config.json", ".gitattributes", "README.md"];

/// A repository on the server.
#[derive(Clone, Copy)]
pub struct Remote<'a> {
    pub client: &'a Client,
    pub repo: &'a str,
}

/// What identifies a file's contents.
pub struct Blob {
    /// For a large file, its SHA-256.
    pub etag: String,
    pub size: u64,
}

/// The answer to a HEAD request, gathered along its redirects. The first hop to state a value wins: the Hub knows
/// the file's hash, whereas the storage it redirects to has ETags of its own.
#[derive(Default)]
struct Head {
    /// A 404, which from a mirror may also mean that the repository or the revision is missing.
    not_found: bool,
    commit: Option<String>,
    etag: Option<String>,
    size: Option<u64>,
}

impl Head {
    fn absorb(&mut self, response: &Response) {
        // The plain headers of a redirect describe the redirect's own body.
        let own = |name| header(response, name).filter(|_| response.status().is_success());
        let etag = header(response, "x-linked-etag").or(own("etag"));
        let size = header(response, "x-linked-size").or(own("content-length"));
        self.commit = self.commit.take().or(header(response, "x-repo-commit").map(str::to_owned));
        self.etag = self.etag.take().or(etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"').to_owned()));
        self.size = self.size.or(size.and_then(|size| size.parse().ok()));
    }
}

impl Remote<'_> {
    /// The commit that a revision names. Any file's headers tell; `likely_file` is tried first.
    pub fn commit(self, revision: &str, likely_file: Option<&str>) -> Result<String, Error> {
        let others = COMMON_FILES.into_iter().filter(|&file| Some(file) != likely_file);
        for file in likely_file.into_iter().chain(others) {
            let head = self.head(revision, file)?;
            match head.commit {
                Some(commit) if names::is_commit(&commit) => return Ok(commit),
                None if head.not_found => {}
                _ => return Err(self.protocol_error("no valid commit hash")),
            }
        }
        Err(if revision == "main" {
            Error::UnknownRepo { repo: self.repo.into() }
        } else {
            Error::UnknownRevision { repo: self.repo.into(), revision: revision.into() }
        })
    }

    /// A file's blob, or `None` if the commit certainly has no such file. `known_file` is one that it does have.
    pub fn blob(self, commit: &str, file: &str, known_file: Option<&str>) -> Result<Option<Blob>, Error> {
        let head = self.head(commit, file)?;
        if head.commit.as_ref().is_some_and(|answered| answered != commit) {
            return Err(self.protocol_error("a file from another commit than the one asked for"));
        }
        if head.not_found {
            // Absence is cached for good, so a bare 404 counts only from a server that has the commit.
            if head.commit.is_none() {
                self.commit(commit, known_file)?;
            }
            return Ok(None);
        }
        let etag = head.etag.filter(|etag| names::is_etag(etag)).ok_or_else(|| self.protocol_error("no valid ETag"))?;
        let size = head.size.ok_or_else(|| self.protocol_error("no file size"))?;
        Ok(Some(Blob { etag, size }))
    }

    /// Asks for a file's bytes from `offset` on. It starts at the endpoint each time, because signed URLs expire.
    pub fn get(self, commit: &str, file: &str, offset: u64) -> Result<Response, Error> {
        let response = self.client.request(Method::GET, &self.path(commit, file), offset, |_| true)?;
        match response.status().as_u16() {
            200 | 206 | 416 => Ok(response),
            _ => Err(self.refusal(commit, &response)),
        }
    }

    /// The sorted names of a commit's files, less any that could not be stored safely.
    pub fn files(self, commit: &str) -> Result<Vec<String>, Error> {
        #[derive(Deserialize)]
        struct Model {
            siblings: Vec<File>,
        }
        #[derive(Deserialize)]
        struct File {
            rfilename: String,
        }
        let body = self.with_retries(|| {
            let path = format!("/api/models/{}/revision/{commit}", self.repo);
            let mut response = self.client.request(Method::GET, &path, 0, |_| true)?;
            if !response.status().is_success() {
                return Err(self.refusal(commit, &response));
            }
            // ureq stops reading at 10 MB.
            let interrupted =
                |cause: ureq::Error| Error::Interrupted { host: self.client.host(), cause: cause.to_string() };
            response.body_mut().read_to_vec().map_err(interrupted)
        })?;
        let model: Model = serde_json::from_slice(&body).map_err(|_| self.protocol_error("no valid list of files"))?;
        let mut files: Vec<_> = model.siblings.into_iter().map(|file| file.rfilename).collect();
        files.retain(|file| names::is_relative_path(file));
        files.sort();
        Ok(files)
    }

    fn head(self, revision: &str, file: &str) -> Result<Head, Error> {
        self.with_retries(|| self.head_once(revision, file))
    }

    /// A server that cannot be reached at all is not retried, so that working without a network stays quick.
    fn with_retries<T>(self, attempt: impl Fn() -> Result<T, Error>) -> Result<T, Error> {
        let mut failures = 0;
        loop {
            match attempt() {
                Err(error) if error.is_transient() => self.client.back_off(&mut failures, error)?,
                result => return result,
            }
        }
    }

    fn head_once(self, revision: &str, file: &str) -> Result<Head, Error> {
        let mut head = Head::default();
        let response = self.client.request(Method::HEAD, &self.path(revision, file), 0, |redirect| {
            head.absorb(redirect);
            head.etag.is_none() || head.size.is_none()
        })?;
        match (response.status().as_u16(), header(&response, "x-error-code")) {
            (200..400, _) => {}
            // With an ETag the Hub has the file, and it is the storage that failed.
            (404, None | Some("EntryNotFound")) if head.etag.is_none() => head.not_found = true,
            _ => return Err(self.refusal(revision, &response)),
        }
        head.absorb(&response);
        Ok(head)
    }

    fn path(self, revision: &str, file: &str) -> String {
        let revision = utf8_percent_encode(revision, ESCAPED_IN_REVISION);
        format!("/{}/resolve/{revision}/{}", self.repo, utf8_percent_encode(file, ESCAPED_IN_FILE))
    }

    fn refusal(self, revision: &str, response: &Response) -> Error {
        let (host, repo) = (self.client.host(), self.repo.to_owned());
        let bad_token = header(response, "x-error-message").is_some_and(|text| text.starts_with("Invalid credentials"));
        match (response.status().as_u16(), header(response, "x-error-code")) {
            (_, Some("GatedRepo")) => Error::Gated { repo },
            (_, Some("RevisionNotFound")) => Error::UnknownRevision { repo, revision: revision.into() },
            (401, _) if bad_token => Error::BadToken,
            // The Hub does not tell a stranger whether a repository is private or missing.
            (401, _) | (_, Some("RepoNotFound")) => Error::UnknownRepo { repo },
            (403, _) => Error::Forbidden { host, repo },
            (status, _) => Error::Status { host, status },
        }
    }

    fn protocol_error(self, what: &'static str) -> Error {
        Error::Protocol { host: self.client.host(), what }
    }
}
