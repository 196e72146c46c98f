//! What can go wrong, each as one line with the cause and the remedy.

use std::io;
use std::path::{Path, PathBuf};

/// A failure to fetch a file. It never holds the token or a signed URL.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the message documents each variant")]
pub enum Error {
    #[error("{0:?} is not a model id: write owner/name or owner/name@revision")]
    InvalidId(String),
    #[error("{0:?} is not a file name inside a repository: use a relative path with / between folders")]
    InvalidFile(String),
    #[error("HF_ENDPOINT is not a URL: set it to something like https://huggingface.co, or unset it")]
    InvalidEndpoint,
    #[error("{repo} was not found: check the spelling, or set HF_TOKEN if it is private")]
    UnknownRepo { repo: String },
    #[error("{repo} has no revision {revision}: check the name, or pull the model again if its history was rewritten")]
    UnknownRevision { repo: String, revision: String },
    #[error(
        "{repo} is gated: ask for access at https://huggingface.co/{repo}, then set HF_TOKEN to a token from \
         https://huggingface.co/settings/tokens"
    )]
    Gated { repo: String },
    #[error("the access token was refused: set HF_TOKEN to a valid one from https://huggingface.co/settings/tokens")]
    BadToken,
    #[error("{host} refuses access to {repo}: check the id, and that HF_TOKEN and any proxy or mirror allow it")]
    Forbidden { host: String, repo: String },
    #[error("{what} is not in the cache and offline mode is on: unset HF_HUB_OFFLINE to download it")]
    Offline { what: String },
    #[error("cannot reach {host} ({cause}): check the network, HTTPS_PROXY and HF_ENDPOINT")]
    Unreachable { host: String, cause: String },
    #[error("no secure connection to {host} ({cause}): if a proxy inspects traffic, name its root in SSL_CERT_FILE")]
    Tls { host: String, cause: String },
    #[error("the transfer from {host} broke off ({cause}): run again to resume")]
    Interrupted { host: String, cause: String },
    #[error("{host} answered with HTTP status {status}: try again later")]
    Status { host: String, status: u16 },
    #[error("{host} sent {what}: check HF_ENDPOINT and any proxy")]
    Protocol { host: String, what: &'static str },
    #[error("{file} arrived damaged (wrong size or SHA-256) and was discarded: try again, and check any proxy")]
    Corrupt { file: String },
    #[error("the disk is full at {}: free some space or move the cache with HF_HOME, then run again", path.display())]
    DiskFull { path: PathBuf },
    #[error("cannot write {} ({cause}): fix its permissions or move the cache with HF_HOME", path.display())]
    Io { path: PathBuf, cause: io::Error },
}

impl Error {
    /// Names the path of a failed file operation, for `map_err`.
    pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> Error {
        move |cause| match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Error::DiskFull { path: path.into() },
            _ => Error::Io { path: path.into(), cause },
        }
    }

    /// Whether a server that was reached may do better in a moment.
    pub(crate) fn is_transient(&self) -> bool {
        matches!(self, Error::Interrupted { .. } | Error::Status { status: 408 | 429 | 500.., .. })
    }

    /// Whether the Hub gave no answer at all, as opposed to a refusal.
    pub(crate) fn is_unanswered(&self) -> bool {
        self.is_transient() || matches!(self, Error::Offline { .. } | Error::Unreachable { .. } | Error::Tls { .. })
    }
}
