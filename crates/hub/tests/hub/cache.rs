//! The layout, warm starts, and staying on one commit.

use crate::server::{Fault, etag};
use crate::*;

#[test]
fn writes_the_standard_layout() {
    let f = Fixture::new();
    let name = "sub dir/ä #1?.txt";
    f.server.push(OLD, &[(name, CONFIG), ("empty", b"")]);
    let path = f.repo().get(name, &mut |_| {}).unwrap().unwrap();
    assert_eq!(path, f.path("snapshots").join(OLD).join(name));
    assert_eq!(fs::read(&path).unwrap(), CONFIG);
    #[cfg(unix)]
    assert_eq!(fs::read_link(&path).unwrap(), PathBuf::from("../../../blobs").join(etag(name, CONFIG)));
    assert!(f.path("blobs").join(etag(name, CONFIG)).is_file());
    assert_eq!(fs::read_to_string(f.path("refs/main")).unwrap(), OLD);
    assert_eq!(read(&f.repo(), "empty").unwrap().unwrap(), b"");
    assert_eq!(read(&f.repo(), "absent.json").unwrap(), None);
    assert!(f.path(".no_exist").join(OLD).join("absent.json").is_file());
    assert_eq!(f.repo().cached_files(), ["empty", name]);
}

#[test]
fn a_warm_cache_makes_no_request() {
    for bare_404 in [false, true] {
        let f = Fixture::new();
        f.server.state().bare_404 = bare_404;
        let load = || {
            assert_eq!(read(&f.repo(), "absent.json").unwrap(), None);
            f.assert_gets_weights();
            f.server.state().log.drain(..).count()
        };
        assert!(load() > 0);
        assert_eq!(load(), 0);
    }
}

#[test]
fn a_cache_without_absence_records_works_without_the_hub() {
    for offline in [true, false] {
        let mut f = Fixture::new();
        f.settings.offline = offline;
        f.server.state().canned = Some((503, String::new()));
        assert!(f.repo().get_optional("extra.json", &mut |_| {}).is_err(), "nothing is cached yet");

        write(f.path("refs/main"), OLD);
        write(f.path("snapshots").join(OLD).join("config.json"), CONFIG);
        let repo = f.repo();
        assert_eq!(repo.get_optional("extra.json", &mut |_| {}).unwrap(), None);
        assert!(repo.get_optional("config.json", &mut |_| {}).unwrap().is_some());
        assert_eq!(read(&repo, "config.json").unwrap().unwrap(), CONFIG);
        assert_eq!(matches!(read(&repo, "model.bin").unwrap_err(), Error::Offline { .. }), offline);
        assert_eq!(f.server.state().log.is_empty(), offline);
        assert!(!f.path(".no_exist").exists());
    }
}

#[test]
fn revisions_and_renamed_repositories_resolve() {
    let f = Fixture::new();
    f.server.push(NEW, &[("config.json", b"new")]);
    let config = |id: &str| read(&f.hub().repo(id).unwrap(), "config.json").unwrap().unwrap();
    assert_eq!(config(&format!("o/m@{OLD}")), CONFIG);
    assert_eq!(config("o/m@refs/pr/1"), b"new");
    assert_eq!(fs::read_to_string(f.path("refs/refs/pr/1")).unwrap(), NEW);
    assert_eq!(config("o/old-name"), b"new");
}

#[test]
fn files_stay_on_one_commit_until_a_refresh() {
    let f = Fixture::new();
    let bystander = f.repo();
    read(&bystander, "config.json").unwrap();
    f.server.push(NEW, &[("config.json", b"new"), ("model.bin", b"new weights")]);
    f.assert_gets_weights();

    let mut repo = f.repo();
    repo.refresh(&mut |_| {}).unwrap();
    assert_eq!(read(&repo, "config.json").unwrap().unwrap(), b"new");
    assert_eq!(fs::read(f.repo().cached("model.bin").unwrap()).unwrap(), b"new weights");
    assert!(read(&bystander, "model.bin").unwrap().unwrap() == f.weights);
}

#[test]
fn an_interrupted_refresh_leaves_the_old_model() {
    let mut f = Fixture::new();
    f.assert_gets_weights();
    read(&f.repo(), "config.json").unwrap();
    f.server.push(NEW, &[("config.json", CONFIG), ("model.bin", b"new weights")]);
    f.server.state().faults.extend([Fault::CutAfter(0); 20]);
    assert!(matches!(f.repo().refresh(&mut |_| {}), Err(Error::Interrupted { .. })));

    f.settings.offline = true;
    f.assert_gets_weights();
    assert_eq!(f.repo().cached("config.json"), Some(f.path("snapshots").join(OLD).join("config.json")));
}

#[test]
fn a_refresh_reuses_unchanged_files_with_or_without_symlinks() {
    for symlinks in [true, false] {
        let mut f = Fixture::new();
        f.settings.symlinks = symlinks;
        f.assert_gets_weights();
        f.server.push(NEW, &[("model.bin", &f.weights)]);
        f.repo().refresh(&mut |_| {}).unwrap();
        f.assert_gets_weights();
        assert_eq!(f.server.take_downloads(), [0]);
        let path = f.repo().cached("model.bin").unwrap();
        assert!(path.starts_with(f.path("snapshots").join(NEW)));
        assert!(symlinks || !path.is_symlink());
    }
}

#[cfg(unix)]
#[test]
fn a_deleted_blob_is_fetched_again() {
    let f = Fixture::new();
    f.assert_gets_weights();
    fs::remove_file(f.weights_blob()).unwrap();
    assert_eq!(f.repo().cached("model.bin"), None);
    assert!(f.repo().cached_files().is_empty());
    f.assert_gets_weights();
}

#[test]
fn a_listing_is_of_the_pinned_commit_and_survives_a_cut() {
    let f = Fixture::new();
    f.server.push(OLD, &[("config.json", CONFIG), ("a/b.gguf", b""), ("../outside", b"")]);
    f.server.state().faults.push_back(crate::server::Fault::CutAfter(5));
    assert_eq!(f.repo().list().unwrap(), ["a/b.gguf", "config.json"]);
    f.server.push(NEW, &[("config.json", CONFIG)]);
    assert_eq!(f.repo().list().unwrap().len(), 2);
    f.server.state().canned = Some((200, String::new()));
    assert!(f.repo().list().unwrap_err().to_string().contains("no valid list of files"));
}
