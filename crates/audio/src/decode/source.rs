//! Makes files and pipes into byte streams that the demuxers accept.

use std::io::{self, Cursor, Read, Seek};
use std::sync::{Mutex, PoisonError};

use symphonia::core::io::{MediaSource, ReadOnlySource};

use super::{mp4, wav};
use crate::Error;

/// Bytes that tell apart the containers handled here.
const SIGNATURE_LEN: u64 = 12;
const MATROSKA: &[u8] = &[0x1a, 0x45, 0xdf, 0xa3];
const CAF: &[u8] = b"caff";

pub(crate) struct Source {
    pub(super) bytes: Box<dyn MediaSource>,
    /// The length of a WAV file in seconds, as its header stated before it was replaced.
    pub(super) wav_duration: Option<f64>,
    pub(super) mp4_starts: Vec<mp4::TrackStart>,
}

impl Source {
    pub fn seekable(mut bytes: impl MediaSource + 'static) -> Result<Self, Error> {
        let signature = read_signature(&mut bytes)?;
        bytes.rewind()?;
        if wav::matches(&signature) {
            Self::wav(bytes)
        } else if mp4::matches(&signature) {
            let mp4_starts = mp4::track_starts(&mut bytes)?;
            Ok(Self { mp4_starts, ..Self::new(mp4::StatedLength::new(bytes)?) })
        } else if signature.starts_with(MATROSKA) {
            // If it can seek, symphonia checks the file's length and refuses a file that was cut short.
            Ok(Self::stream(bytes))
        } else {
            Ok(Self::new(bytes))
        }
    }

    pub fn piped(mut reader: impl Read + Send + 'static) -> Result<Self, Error> {
        let signature = read_signature(&mut reader)?;
        let mut whole = Cursor::new(signature.clone()).chain(reader);
        if wav::matches(&signature) {
            Self::wav(whole)
        } else if mp4::matches(&signature) || signature.starts_with(CAF) {
            let mut file = tempfile::tempfile().map_err(Error::Spool)?;
            io::copy(&mut whole, &mut file).map_err(Error::Spool)?;
            file.rewind()?;
            Self::seekable(file)
        } else {
            Ok(Self::stream(whole))
        }
    }

    fn wav(reader: impl Read + Send + 'static) -> Result<Self, Error> {
        let (stream, wav_duration) = wav::with_plain_header(reader)?;
        Ok(Self { wav_duration, ..Self::stream(stream) })
    }

    fn stream(reader: impl Read + Send + 'static) -> Self {
        Self::new(ReadOnlySource::new(SyncReader(Mutex::new(reader))))
    }

    fn new(bytes: impl MediaSource + 'static) -> Self {
        Self { bytes: Box::new(bytes), wav_duration: None, mp4_starts: Vec::new() }
    }
}

fn read_signature(reader: &mut impl Read) -> Result<Vec<u8>, Error> {
    let mut signature = Vec::new();
    reader.take(SIGNATURE_LEN).read_to_end(&mut signature)?;
    if signature.is_empty() { Err(Error::Empty) } else { Ok(signature) }
}

/// Symphonia wants its source to be `Sync`. The mutex provides that and is never locked.
struct SyncReader<R>(Mutex<R>);

impl<R: Read> Read for SyncReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let reader = self.0.get_mut().unwrap_or_else(PoisonError::into_inner);
        loop {
            match reader.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result,
            }
        }
    }
}
