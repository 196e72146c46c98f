//! Errors, the token, and names that would lead out of the cache.

use crate::*;

const TOKEN: &str = "hf_secret";

#[test]
fn each_refusal_says_what_to_do() {
    for (status, headers, advice) in [
        (401, "x-error-code: GatedRepo\r\n", "access at https://huggingface.co/o/m, then set HF_TOKEN"),
        (403, "x-error-code: GatedRepo\r\n", "o/m is gated"),
        (401, "x-error-message: Invalid credentials in Authorization header\r\n", "token was refused"),
        (401, "", "o/m was not found"),
        (404, "x-error-code: RepoNotFound\r\n", "o/m was not found"),
        (404, "", "o/m was not found"),
        (404, "x-error-code: RevisionNotFound\r\n", "no revision main"),
        (403, "", "refuses access"),
        (500, "", "status 500"),
        (200, "", "no valid commit hash"),
        (302, "location: /again\r\n", "too many redirects"),
    ] {
        let mut f = Fixture::new();
        f.settings.token = Some(TOKEN.into());
        f.server.state().canned = Some((status, headers.into()));
        let repo = f.repo();
        let error = read(&repo, "config.json").unwrap_err();
        assert!(error.to_string().contains(advice), "{status} {headers}: {error}");
        assert!(!format!("{error} {error:?} {repo:?}").contains(TOKEN));
        assert_eq!(fs::read_dir(f.dir.path()).unwrap().count(), 0);
    }
}

#[test]
fn a_closed_port_is_unreachable() {
    let mut f = Fixture::new();
    // The client's end of a connection keeps its port from other tests, and does not listen on it.
    let connection = std::net::TcpStream::connect(f.server.url.trim_start_matches("http://")).unwrap();
    f.settings.endpoint = format!("http://{}", connection.local_addr().unwrap());
    assert!(matches!(read(&f.repo(), "config.json"), Err(Error::Unreachable { .. })));
}

#[test]
fn a_mirror_that_lacks_the_commit_does_not_make_files_absent() {
    let f = Fixture::new();
    read(&f.repo(), "config.json").unwrap();
    f.server.state().commits.clear();
    f.server.state().bare_404 = true;
    assert!(matches!(read(&f.repo(), "model.bin"), Err(Error::UnknownRevision { .. })));
    assert!(!f.path(".no_exist").exists());
}

#[test]
fn the_token_goes_only_to_the_endpoint() {
    let mut f = Fixture::new();
    f.settings.token = Some(TOKEN.into());
    f.assert_gets_weights();
    read(&f.repo(), "config.json").unwrap();
    let log = &f.server.state().log;
    assert!(log.iter().any(|request| request.to_storage));
    for request in log {
        assert_eq!(request.authorization, (!request.to_storage).then(|| format!("Bearer {TOKEN}")), "{request:?}");
    }
}

#[test]
fn bad_names_are_refused_before_any_request() {
    let f = Fixture::new();
    for id in ["", "m", "o/", "o/m/x", "../m", "o/..", "o/a--b", "o-/m", "o/m?", "o/m@", "o/m@../x", "o/m@/x"] {
        assert!(matches!(f.hub().repo(id), Err(Error::InvalidId(_))), "{id}");
    }
    write(f.path("refs/main"), OLD);
    write(f.path("snapshots").join(OLD).join("x"), "");
    for file in ["", "/x", "../../refs/main", "a/../x", "./x", "a//x", "a\\x", "C:x", ".. /x", "a\0"] {
        assert!(matches!(read(&f.repo(), file), Err(Error::InvalidFile(_))), "{file}");
        assert_eq!(f.repo().cached(file), None);
    }
    assert!(f.server.state().log.is_empty());
}

#[test]
fn bad_names_from_the_server_are_refused() {
    for (commit, etag) in [("../../x", "abc"), (OLD, "../../x"), (OLD, ".."), (OLD, "")] {
        let f = Fixture::new();
        f.server.state().canned = Some((200, format!("x-repo-commit: {commit}\r\netag: \"{etag}\"\r\n")));
        assert!(matches!(read(&f.repo(), "config.json"), Err(Error::Protocol { .. })), "{commit} {etag}");
        assert!(!f.dir.path().join("x").exists());
    }
}

#[test]
fn a_file_from_another_commit_is_refused() {
    let f = Fixture::new();
    write(f.path("refs/main"), OLD);
    f.server.state().canned = Some((200, format!("x-repo-commit: {NEW}\r\netag: \"abc\"\r\n")));
    assert!(matches!(read(&f.repo(), "config.json"), Err(Error::Protocol { .. })));
}
