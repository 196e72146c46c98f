//! A read-only file in memory, and control over which of its pages are resident.

use std::{
    fs::File,
    ops::{Deref, Range},
    path::{Path, PathBuf},
    sync::Arc,
};

use memmap2::Mmap;

use crate::Error;

pub(crate) struct MappedFile {
    path: PathBuf,
    file: File,
    map: Mmap,
}

impl MappedFile {
    #[allow(unsafe_code)]
    pub(crate) fn open(path: &Path) -> Result<Arc<Self>, Error> {
        let io = |cause| Error::Io { path: path.into(), cause };
        let file = File::open(path).map_err(io)?;
        // SAFETY: the map is only read. As in every engine that maps weights, the file must not be rewritten in
        // place meanwhile; the Hub cache only ever renames finished files into position.
        let map = unsafe { Mmap::map(&file) }.map_err(io)?;
        Ok(Arc::new(Self { path: path.into(), file, map }))
    }

    pub(crate) fn damaged(&self, cause: impl ToString) -> Error {
        Error::Damaged { path: self.path.clone(), cause: cause.to_string() }
    }

    /// Starts reading `bytes` from the disk. A refusal only means that they are read when first used.
    #[cfg_attr(not(unix), allow(unused_variables))]
    pub(crate) fn prefetch(&self, bytes: Range<usize>) {
        #[cfg(unix)]
        let _ = self.map.advise_range(memmap2::Advice::WillNeed, bytes.start, self[bytes].len());
    }

    /// Makes `bytes` resident, reporting the faults that touching them would turn into a signal.
    pub(crate) fn fetch(&self, bytes: Range<usize>) -> Result<(), Error> {
        let io = |cause| Error::Io { path: self.path.clone(), cause };
        if self.file.metadata().map_err(io)?.len() < bytes.end as u64 {
            return Err(self.damaged("it was cut short while in use"));
        }
        #[cfg(target_os = "linux")]
        match self.map.advise_range(memmap2::Advice::PopulateRead, bytes.start, self[bytes].len()) {
            // Kernels before 5.14 do not know this advice.
            Err(cause) if cause.kind() != std::io::ErrorKind::InvalidInput => return Err(io(cause)),
            _ => {}
        }
        Ok(())
    }

    /// Stops counting the pages behind `bytes` as this process's memory, and those that reading them mapped too.
    #[allow(unsafe_code)]
    #[cfg_attr(not(unix), allow(unused_variables))]
    pub(crate) fn release(&self, bytes: Range<usize>) {
        #[cfg(unix)]
        {
            // The system may map a whole huge page for one read.
            const AROUND: usize = 2 << 20;
            let start = bytes.start / AROUND * AROUND;
            let len = self[start..bytes.end.next_multiple_of(AROUND).min(self.len())].len();
            // SAFETY: the range lies in a read-only map of a file, so dropped pages come back with the same bytes.
            // A refusal only leaves them resident.
            let _ = unsafe { self.map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, len) };
        }
    }
}

impl Deref for MappedFile {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map
    }
}
