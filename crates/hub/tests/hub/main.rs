//! The public API against a server on loopback.

mod cache;
mod faults;
mod refusals;
mod server;

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use antiphon_hub::{Error, Hub, Repo, Settings};
use server::Server;

const OLD: &str = "1111111111111111111111111111111111111111";
const NEW: &str = "2222222222222222222222222222222222222222";
const CONFIG: &[u8] = b"{\"layers\": 2}";

/// A server whose `main` is at [`OLD`], with `config.json` and `model.bin`, and an empty cache.
struct Fixture {
    server: Server,
    settings: Settings,
    weights: Vec<u8>,
    dir: tempfile::TempDir,
}

impl Fixture {
    fn new() -> Fixture {
        let (server, dir) = (Server::start(), tempfile::tempdir().unwrap());
        let weights: Vec<u8> = (0..100_000u32).flat_map(u32::to_le_bytes).collect();
        server.push(OLD, &[("config.json", CONFIG), ("model.bin", &weights)]);
        let settings =
            Settings { endpoint: server.url.clone(), retry_delay: Duration::ZERO, ..Settings::new(dir.path()) };
        Fixture { server, settings, weights, dir }
    }

    fn hub(&self) -> Hub {
        Hub::new(self.settings.clone())
    }

    /// Shares only the disk with earlier calls, as a new process would.
    fn repo(&self) -> Repo {
        self.hub().repo("o/m").unwrap()
    }

    fn path(&self, in_repo_folder: &str) -> PathBuf {
        self.dir.path().join("models--o--m").join(in_repo_folder)
    }

    fn weights_blob(&self) -> PathBuf {
        self.path("blobs").join(server::etag("model.bin", &self.weights))
    }

    fn assert_gets_weights(&self) {
        assert!(read(&self.repo(), "model.bin").unwrap().unwrap() == self.weights);
    }
}

fn read(repo: &Repo, file: &str) -> Result<Option<Vec<u8>>, Error> {
    Ok(repo.get(file, &mut |_| {})?.map(|path| fs::read(path).unwrap()))
}

fn write(path: PathBuf, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}
