//! Where the cache is and how the server is reached.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fmt, fs};

/// Everything that configures a [`Hub`](crate::Hub).
#[derive(Clone)]
pub struct Settings {
    /// The folder that holds the `models--owner--name` folders.
    pub cache_dir: PathBuf,
    /// The server's base URL.
    pub endpoint: String,
    /// The access token, sent only to the endpoint's own scheme, host and port.
    pub token: Option<String>,
    /// Forbids every request.
    pub offline: bool,
    /// Whether snapshots may use symbolic links. They are avoided anyway where creating one fails.
    pub symlinks: bool,
    /// Whether `ALL_PROXY`, `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY` apply.
    pub proxy_from_env: bool,
    /// How long a connection may stay silent.
    pub stall_timeout: Duration,
    /// The pause before the first retry. It doubles with each further failure.
    pub retry_delay: Duration,
}

impl Settings {
    /// Anonymous, direct access to huggingface.co, cached in `cache_dir`.
    pub fn new(cache_dir: impl Into<PathBuf>) -> Settings {
        Settings {
            cache_dir: cache_dir.into(),
            endpoint: "https://huggingface.co".into(),
            token: None,
            offline: false,
            symlinks: true,
            proxy_from_env: false,
            stall_timeout: Duration::from_secs(15),
            retry_delay: Duration::from_millis(500),
        }
    }

    /// Reads the variables of `huggingface_hub`, with its order of precedence. An empty variable counts as unset.
    ///
    /// | Setting | Sources, strongest first |
    /// |---|---|
    /// | Home | `HF_HOME`, `$XDG_CACHE_HOME/huggingface`, `~/.cache/huggingface` |
    /// | Cache | `HF_HUB_CACHE`, `HUGGINGFACE_HUB_CACHE`, `hub` in the home |
    /// | Token | none if `HF_HUB_DISABLE_IMPLICIT_TOKEN`, `HF_TOKEN`, `HUGGING_FACE_HUB_TOKEN`, the token file |
    /// | Token file | `HF_TOKEN_PATH`, `token` in the home |
    /// | Offline | `HF_HUB_OFFLINE`, `TRANSFORMERS_OFFLINE` |
    /// | Others | `HF_ENDPOINT`, `HF_HUB_DISABLE_SYMLINKS`, `HF_HUB_DOWNLOAD_TIMEOUT` (seconds) |
    pub fn from_env() -> Settings {
        Settings::from_vars(env::home_dir().unwrap_or_default(), |name| env::var_os(name))
    }

    fn from_vars(user_home: PathBuf, lookup: impl Fn(&str) -> Option<OsString>) -> Settings {
        let var = |name: &str| lookup(name).filter(|value| !value.is_empty());
        let text = |name: &str| var(name)?.into_string().ok();
        let path = |name: &str| {
            var(name).map(|value| match value.to_str() {
                Some(value) => {
                    PathBuf::from(&*shellexpand::full_with_context_no_errors(value, || user_home.to_str(), text))
                }
                None => PathBuf::from(value),
            })
        };

        let home = path("HF_HOME")
            .unwrap_or_else(|| path("XDG_CACHE_HOME").unwrap_or_else(|| user_home.join(".cache")).join("huggingface"));
        let cache_dir = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
        let token_file = path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"));
        let token = (text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")).and_then(clean_token))
            .or_else(|| clean_token(fs::read_to_string(token_file).ok()?));
        let timeout = text("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|s| s.parse().ok()).filter(|&seconds| seconds > 0);

        let defaults = Settings::new(cache_dir.unwrap_or_else(|| home.join("hub")));
        Settings {
            endpoint: text("HF_ENDPOINT").unwrap_or(defaults.endpoint),
            token: token.filter(|_| !is_true(text("HF_HUB_DISABLE_IMPLICIT_TOKEN"))),
            offline: is_true(text("HF_HUB_OFFLINE").or_else(|| text("TRANSFORMERS_OFFLINE"))),
            symlinks: !is_true(text("HF_HUB_DISABLE_SYMLINKS")),
            proxy_from_env: true,
            stall_timeout: timeout.map_or(defaults.stall_timeout, Duration::from_secs),
            ..defaults
        }
    }
}

/// Leaves out the token, and the endpoint, which may hold a password.
impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Settings")
            .field("cache_dir", &self.cache_dir)
            .field("offline", &self.offline)
            .finish_non_exhaustive()
    }
}

fn is_true(value: Option<String>) -> bool {
    value.is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

fn clean_token(token: String) -> Option<String> {
    Some(token.trim().replace(['\r', '\n'], "")).filter(|token| !token.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(vars: &[(&str, &str)]) -> Settings {
        Settings::from_vars("/user".into(), |name| vars.iter().find(|var| var.0 == name).map(|var| var.1.into()))
    }

    #[test]
    fn the_strongest_variable_places_the_cache() {
        let cases: [(&[_], _); 7] = [
            (&[], "/user/.cache/huggingface/hub"),
            (&[("HF_HOME", "")], "/user/.cache/huggingface/hub"),
            (&[("XDG_CACHE_HOME", "/x")], "/x/huggingface/hub"),
            (&[("XDG_CACHE_HOME", "/x"), ("HF_HOME", "/h")], "/h/hub"),
            (&[("HF_HOME", "/h"), ("HUGGINGFACE_HUB_CACHE", "/old")], "/old"),
            (&[("HUGGINGFACE_HUB_CACHE", "/old"), ("HF_HUB_CACHE", "/new")], "/new"),
            (&[("HF_HOME", "~/${DISK}/$UNSET"), ("DISK", "big")], "/user/big/$UNSET/hub"),
        ];
        for (vars, expected) in cases {
            assert_eq!(read(vars).cache_dir, PathBuf::from(expected), "{vars:?}");
        }
    }

    #[test]
    fn the_token_variable_beats_the_token_file() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("token"), "from_file\r\n").unwrap();
        let token = |var| read(&[("HF_HOME", dir.path().to_str().unwrap()), var]).token;
        assert_eq!(token(("HF_TOKEN", " from_var\n")).unwrap(), "from_var");
        assert_eq!(token(("HF_TOKEN", " ")).unwrap(), "from_file");
        assert_eq!(token(("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")), None);
    }

    #[test]
    fn offline_takes_the_usual_spellings() {
        for (value, expected) in [("1", true), ("True", true), ("ON", true), ("0", false), ("", false)] {
            assert_eq!(read(&[("HF_HUB_OFFLINE", value)]).offline, expected, "{value}");
        }
    }
}
