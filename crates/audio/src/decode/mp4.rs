//! What symphonia does not do for MP4: read the edit list, which holds the encoder delay, and read a cut file.

use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;

use symphonia::core::io::MediaSource;

use crate::Error;

/// Bytes read from the start of a box: enough for the fields used here.
const HEAD_LEN: u64 = 64;

pub(super) struct TrackStart {
    pub track_id: u32,
    /// The time in the file, in seconds, of the track's first decoded sample. Encoder delay makes it negative.
    pub seconds: f64,
}

pub(super) fn matches(signature: &[u8]) -> bool {
    signature.get(4..8) == Some(b"ftyp")
}

/// The start of each track that has a readable edit list.
pub(super) fn track_starts(file: &mut (impl Read + Seek)) -> Result<Vec<TrackStart>, Error> {
    let whole = 0..file.seek(SeekFrom::End(0))?;
    let Some(movie) = find(file, whole, b"moov") else {
        return Err(Error::Damaged("the MP4 index is missing, as when a recording or a copy is cut short".into()));
    };
    let mut starts = Vec::new();
    let mut rest = movie.clone();
    let Some(movie_scale) = head(file, &movie, &[b"mvhd"]).and_then(field_after_dates) else { return Ok(starts) };
    while let Some(track) = find(file, rest.clone(), b"trak") {
        starts.extend(track_start(file, &track, movie_scale));
        rest.start = track.end;
    }
    Ok(starts)
}

/// A file that reports the length its boxes add up to. Symphonia drops a box that overruns the file, and with it all
/// the audio of a file that was cut short.
pub(super) struct StatedLength<R> {
    file: R,
    len: u64,
}

impl<R: Read + Seek> StatedLength<R> {
    pub fn new(mut file: R) -> io::Result<Self> {
        let mut rest = 0..file.seek(SeekFrom::End(0))?;
        while let Some((_, body)) = first_box(&mut file, &rest) {
            rest.start = body.end;
        }
        file.rewind()?;
        Ok(Self { file, len: rest.start.max(rest.end) })
    }
}

impl<R: Read> Read for StatedLength<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read(buffer)
    }
}

impl<R: Seek> Seek for StatedLength<R> {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        let position = match position {
            SeekFrom::End(offset) => SeekFrom::Start(self.len.saturating_add_signed(offset)),
            other => other,
        };
        // Only an offset from a damaged box is too large for the file system.
        self.file.seek(position).map_err(|_| io::ErrorKind::UnexpectedEof.into())
    }
}

impl<R: Read + Seek + Send + Sync> MediaSource for StatedLength<R> {
    fn is_seekable(&self) -> bool {
        true
    }

    /// Given a length, symphonia would look for tags at an end that may not exist.
    fn byte_len(&self) -> Option<u64> {
        None
    }
}

fn track_start(file: &mut (impl Read + Seek), track: &Range<u64>, movie_scale: u32) -> Option<TrackStart> {
    let track_id = field_after_dates(head(file, track, &[b"tkhd"])?)?;
    let media_scale = field_after_dates(head(file, track, &[b"mdia", b"mdhd"])?)?;
    let edits = head(file, track, &[b"edts", b"elst"])?;
    // An edit is a duration, a media time and a speed. A negative media time marks an empty edit: a wait.
    let width = if *edits.first()? == 1 { 8 } else { 4 };
    let mut wait = 0.0;
    for edit in edits.get(8..)?.chunks_exact(2 * width + 4) {
        let (duration, media_time) = (&edit[..width], &edit[width..2 * width]);
        if media_time[0] < 0x80 {
            let seconds = wait - big_endian(media_time) as f64 / f64::from(media_scale);
            return seconds.is_finite().then_some(TrackStart { track_id, seconds });
        }
        wait += big_endian(duration) as f64 / f64::from(movie_scale);
    }
    None
}

/// The time scale of `mvhd` and `mdhd`, or the track number of `tkhd`. Version 1 has wider dates.
fn field_after_dates(head: Vec<u8>) -> Option<u32> {
    let offset = if *head.first()? == 1 { 20 } else { 12 };
    Some(big_endian(head.get(offset..offset + 4)?) as u32)
}

/// The first bytes of the box at `path` under `parent`.
fn head(file: &mut (impl Read + Seek), parent: &Range<u64>, path: &[&[u8; 4]]) -> Option<Vec<u8>> {
    let body = path.iter().try_fold(parent.clone(), |parent, name| find(file, parent, name))?;
    read_at(file, body.start, HEAD_LEN.min(body.end - body.start)).ok()
}

/// The body of the first box called `name` among those that fill `within`.
fn find(file: &mut (impl Read + Seek), mut within: Range<u64>, name: &[u8; 4]) -> Option<Range<u64>> {
    loop {
        let (found, body) = first_box(file, &within)?;
        if found == *name {
            return Some(body.start.min(within.end)..body.end.min(within.end));
        }
        within.start = body.end;
    }
}

/// The name and the stated body of the box that starts `within`. The body may overrun it.
fn first_box(file: &mut (impl Read + Seek), within: &Range<u64>) -> Option<([u8; 4], Range<u64>)> {
    if within.is_empty() {
        return None;
    }
    let header = read_at(file, within.start, 16).ok()?;
    let (header_len, size) = match big_endian(header.get(..4)?) {
        0 => (8, within.end - within.start),
        1 => (16, big_endian(header.get(8..16)?)),
        size => (8, size),
    };
    let name = *header[4..].first_chunk()?;
    (size >= header_len).then(|| (name, within.start + header_len..within.start.saturating_add(size)))
}

fn read_at(file: &mut (impl Read + Seek), position: u64, most: u64) -> io::Result<Vec<u8>> {
    file.seek(SeekFrom::Start(position))?;
    let mut bytes = Vec::with_capacity(most as usize);
    file.take(most).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |value, &byte| value << 8 | u64::from(byte))
}
