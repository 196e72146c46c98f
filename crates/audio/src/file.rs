//! Replacing a file whole or not at all.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

/// A device or pipe, which must be written in place.
pub(crate) fn is_special(path: &Path) -> bool {
    path.exists() && !path.is_file()
}

/// The folder of the file that `path` leads to, and that file.
fn resolve(path: &Path) -> io::Result<(PathBuf, PathBuf)> {
    let place = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    Ok((place.parent().unwrap_or(&place).into(), place))
}

/// A file with no name, on the disk that `path` is on. It is gone when it is closed, however the process ends.
pub(crate) fn scratch_beside(path: &Path) -> io::Result<File> {
    tempfile::tempfile_in(resolve(path)?.0)
}

/// Puts `contents` at `path`, so that a reader finds the old file or all of the new. Links and permissions are kept.
pub fn replace_file(path: &Path, mut contents: impl Read) -> io::Result<()> {
    if is_special(path) {
        return io::copy(&mut contents, &mut File::create(path)?).map(drop);
    }
    let (folder, place) = resolve(path)?;
    // Opening it plainly gives the permissions of any new file, rather than those of a private one.
    let mut draft = tempfile::Builder::new().prefix(".antiphon-").make_in(folder, |name| File::create_new(name))?;
    if let Ok(old) = fs::metadata(&place) {
        draft.as_file().set_permissions(old.permissions())?;
    }
    io::copy(&mut contents, draft.as_file_mut())?;
    draft.as_file().sync_all()?;
    draft.persist(place).map(drop).map_err(io::Error::from)
}

/// Gives the error that [`replace_file`] would for a missing folder or one that is read-only, before any work is done.
pub fn check_writable(path: &Path) -> io::Result<()> {
    if path.is_dir() || path.to_string_lossy().ends_with(std::path::is_separator) {
        Err(io::ErrorKind::IsADirectory.into())
    } else if is_special(path) {
        Ok(())
    } else {
        scratch_beside(path).map(drop)
    }
}
