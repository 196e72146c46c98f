//! The kernel cache: one file for each kernel, named by a hash of all that decides its code.
//!
//! It is only an accelerator. An entry that is missing, damaged or unwritable costs a compilation and nothing else.

use std::{
    env,
    fmt::Debug,
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use antiphon_graph::Error;
use etcetera::BaseStrategy;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use crate::translate::Code;

/// The code that `key` describes, from the cache or else from `make`.
pub fn cached(key: impl Debug, make: impl FnOnce() -> Result<Code, Error>) -> Result<Code, Error> {
    let Some(folder) = folder() else { return make() };
    let name = xxh3_128(format!("{} {key:?}", env!("KERNELS_FINGERPRINT")).as_bytes());
    cached_at(&folder.join(format!("{name:032x}")), make)
}

fn folder() -> Option<PathBuf> {
    let chosen = env::var_os("ANTIPHON_KERNEL_CACHE").filter(|path| !path.is_empty()).map(PathBuf::from);
    chosen.or_else(|| Some(etcetera::choose_base_strategy().ok()?.cache_dir().join("antiphon").join("kernels")))
}

fn cached_at(path: &Path, make: impl FnOnce() -> Result<Code, Error>) -> Result<Code, Error> {
    if let Some(code) = fs::read(path).ok().and_then(|entry| decode(&entry)) {
        return Ok(code);
    }
    let code = make()?;
    let _ = replace(path, &encode(&code));
    Ok(code)
}

/// Other processes see the whole file or none of it.
fn replace(path: &Path, entry: &[u8]) -> io::Result<()> {
    let folder = path.parent().expect("an entry is in a folder");
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(entry)?;
    file.persist(path)?;
    Ok(())
}

fn encode(code: &Code) -> Vec<u8> {
    let mut entry = code.shared_bytes.to_le_bytes().to_vec();
    entry.push(code.writes.len() as u8);
    entry.extend(code.writes.iter().map(|&writes| u8::from(writes)));
    entry.extend(&code.bytes);
    entry.extend(xxh3_64(&entry).to_le_bytes());
    entry
}

fn decode(entry: &[u8]) -> Option<Code> {
    let (entry, _) = entry.split_last_chunk().filter(|(entry, sum)| xxh3_64(entry).to_le_bytes() == **sum)?;
    let (shared_bytes, rest) = entry.split_first_chunk()?;
    let (&buffers, rest) = rest.split_first()?;
    let (writes, bytes) = rest.split_at_checked(buffers.into())?;
    let writes = writes.iter().map(|&writes| writes != 0).collect();
    Some(Code { bytes: bytes.to_vec(), shared_bytes: u32::from_le_bytes(*shared_bytes), writes })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_is_reused_until_it_is_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("kernels").join("entry");
        let get = |path: &Path, fresh: &str| {
            let make = || Ok(Code { bytes: fresh.into(), shared_bytes: 70_000, writes: vec![false, true] });
            let code = cached_at(path, make).unwrap();
            assert_eq!((code.shared_bytes, code.writes), (70_000, vec![false, true]));
            String::from_utf8(code.bytes).unwrap()
        };
        assert_eq!(get(&path, "first"), "first");
        assert_eq!(get(&path, "second"), "first");
        let entry = fs::read(&path).unwrap();
        fs::write(&path, &entry[..entry.len() - 1]).unwrap();
        assert_eq!(get(&path, "third"), "third");
        assert_eq!(get(&path, "fourth"), "third");
        assert_eq!(get(&path.join("under a file"), "fifth"), "fifth");
    }
}
