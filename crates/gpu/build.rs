//! Fingerprints everything that decides a kernel's code, so that the disk cache never serves a stale one.

use std::{
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    io,
    path::PathBuf,
};

fn main() -> io::Result<()> {
    let mut files = fs::read_dir("src/kernels")?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    files.sort();
    // The manifest pins CubeCL's version.
    files.extend(["src/translate.rs", "src/cuda/nvrtc.rs", "Cargo.toml"].map(PathBuf::from));
    let mut hasher = DefaultHasher::new();
    for file in files {
        println!("cargo::rerun-if-changed={}", file.display());
        fs::read(file)?.hash(&mut hasher);
    }
    println!("cargo::rustc-env=KERNELS_FINGERPRINT={:016x}", hasher.finish());
    Ok(())
}
