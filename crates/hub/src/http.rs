//! Requests: TLS, proxies, timeouts, redirects, and who may see the token.

use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{io, thread};

use ureq::http::{Method, Request, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Proxy};

use crate::{Error, Settings};

pub type Response = ureq::http::Response<ureq::Body>;

const MAX_REDIRECTS: usize = 10;
const MAX_RETRIES: u32 = 4;
/// Short even when the stall timeout is long, so that a missing network is noticed soon.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct Client {
    pub settings: Settings,
    agent: OnceLock<Agent>,
}

impl Client {
    pub fn new(settings: Settings) -> Client {
        Client { settings, agent: OnceLock::new() }
    }

    /// The endpoint's host, for messages.
    pub fn host(&self) -> String {
        self.url("/").as_ref().map(host).unwrap_or_default()
    }

    /// Requests `path` below the endpoint, from byte `offset` on. Each redirect is shown to `follow`, and is itself
    /// the answer if that returns false.
    pub fn request(
        &self,
        method: Method,
        path: &str,
        offset: u64,
        mut follow: impl FnMut(&Response) -> bool,
    ) -> Result<Response, Error> {
        let origin = self.url(path)?;
        let mut url = origin.clone();
        for _ in 0..=MAX_REDIRECTS {
            // Sizes and ranges must count the file's own bytes, not compressed ones.
            let mut request = Request::builder().method(&method).uri(&url).header("accept-encoding", "identity");
            if offset > 0 {
                request = request.header("range", format!("bytes={offset}-"));
            }
            if let Some(token) = &self.settings.token
                && (url.scheme(), url.authority()) == (origin.scheme(), origin.authority())
            {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            // The token is the only part that has not been validated.
            let request = request.body(()).map_err(|_| Error::BadToken)?;
            let response = self.agent().run(request).map_err(|error| transport_error(host(&url), error))?;
            if !response.status().is_redirection() || !follow(&response) {
                return Ok(response);
            }
            url = header(&response, "location")
                .and_then(|location| redirect_target(&url, location))
                .ok_or_else(|| Error::Protocol { host: host(&url), what: "an invalid or insecure redirect" })?;
        }
        Err(Error::Protocol { host: host(&url), what: "too many redirects" })
    }

    /// Waits before a retry, or gives the error back once too many attempts in a row have failed.
    pub fn back_off(&self, failures: &mut u32, error: Error) -> Result<(), Error> {
        if *failures == MAX_RETRIES {
            return Err(error);
        }
        thread::sleep(self.settings.retry_delay.saturating_mul(1 << *failures));
        *failures += 1;
        Ok(())
    }

    fn url(&self, path: &str) -> Result<Uri, Error> {
        web_url(&format!("{}{path}", self.settings.endpoint.trim_end_matches('/'))).ok_or(Error::InvalidEndpoint)
    }

    fn agent(&self) -> &Agent {
        self.agent.get_or_init(|| {
            #[allow(
                deprecated,
                reason = "ring lacks post-quantum key exchange, but is a far shorter build than aws-lc"
            )]
            let provider = rustls::crypto::ring::default_provider();
            let tls =
                TlsConfig::builder().unversioned_rustls_crypto_provider(Arc::new(provider)).root_certs(root_certs());
            Agent::config_builder()
                .tls_config(tls.build())
                .proxy(self.settings.proxy_from_env.then(Proxy::try_from_env).flatten())
                .user_agent(concat!("antiphon/", env!("CARGO_PKG_VERSION")))
                .http_status_as_error(false)
                .max_redirects(0)
                .timeout_resolve(Some(CONNECT_TIMEOUT))
                .timeout_connect(Some(CONNECT_TIMEOUT))
                .timeout_per_read(Some(self.settings.stall_timeout))
                .timeout_per_write(Some(self.settings.stall_timeout))
                .build()
                .new_agent()
        })
    }
}

pub fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// `SSL_CERT_FILE` and `SSL_CERT_DIR`, else the system's store, else (in a bare container) Mozilla's list.
fn root_certs() -> RootCerts {
    let certs = rustls_native_certs::load_native_certs().certs;
    if certs.is_empty() {
        return RootCerts::WebPki;
    }
    RootCerts::Specific(Arc::new(certs.iter().map(|der| Certificate::from_der(der).to_owned()).collect()))
}

fn host(url: &Uri) -> String {
    url.host().unwrap_or_default().into()
}

fn web_url(text: &str) -> Option<Uri> {
    text.parse().ok().filter(|url: &Uri| matches!(url.scheme_str(), Some("http" | "https")))
}

/// Where a `Location` header leads, unless that is from HTTPS to plain HTTP.
fn redirect_target(from: &Uri, location: &str) -> Option<Uri> {
    let (scheme, authority) = (from.scheme_str()?, from.authority()?);
    let target = if location.starts_with("//") {
        web_url(&format!("{scheme}:{location}"))
    } else if location.starts_with('/') {
        web_url(&format!("{scheme}://{authority}{location}"))
    } else {
        let folder = from.path().rsplit_once('/')?.0;
        web_url(location).or_else(|| web_url(&format!("{scheme}://{authority}{folder}/{location}")))
    };
    target.filter(|target| scheme == "http" || target.scheme_str() == Some("https"))
}

fn transport_error(host: String, error: ureq::Error) -> Error {
    use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    use ureq::Error::{Io, Protocol, Rustls, Timeout};
    use ureq::Timeout::{PerRead, PerWrite};

    let cause = if let Io(cause) = &error { cause.to_string() } else { error.to_string() };
    match error {
        Rustls(_) => Error::Tls { host, cause },
        Io(e) if e.get_ref().is_some_and(|inner| inner.is::<rustls::Error>()) => Error::Tls { host, cause },
        Io(e) if matches!(e.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof) => {
            Error::Interrupted { host, cause }
        }
        Timeout(PerRead | PerWrite) | Protocol(_) => Error::Interrupted { host, cause },
        _ => Error::Unreachable { host, cause },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redirects_resolve_and_never_drop_tls() {
        let from = Uri::from_static("https://hub.test/a/b?x=1");
        for (location, expected) in [
            ("https://cdn.test/c?sig=2", Some("https://cdn.test/c?sig=2")),
            ("//cdn.test/c", Some("https://cdn.test/c")),
            ("/c?y=2", Some("https://hub.test/c?y=2")),
            ("c", Some("https://hub.test/a/c")),
            ("http://hub.test/c", None),
        ] {
            assert_eq!(redirect_target(&from, location).map(|url| url.to_string()).as_deref(), expected);
        }
    }
}
