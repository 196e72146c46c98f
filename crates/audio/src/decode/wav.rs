//! Replaces a WAV file's header with a plain one.
//!
//! Symphonia believes every size and parses every tag, but a program that writes to a pipe cannot know the sizes,
//! and one that crashes never fills them in. It is given only the format and the samples.

use std::io::{self, Cursor, Read};

use crate::Error;

/// The size that means "until the stream ends" to symphonia, and "see the `ds64` chunk" in RF64.
const UNKNOWN: [u8; 4] = [0xff; 4];
/// Bytes kept of a chunk before the samples; the longest format description is far shorter.
const LONGEST_CHUNK: u64 = 1024;
/// The length of `WAVEFORMATEX`, which old writers cut to 16 bytes.
const FORMAT_LEN: usize = 18;
/// The format tag of `WAVEFORMATEXTENSIBLE`, and where it keeps the real tag: at the start of a GUID.
const EXTENSIBLE: [u8; 2] = [0xfe, 0xff];
const SUBFORMAT_AT: usize = 24;

pub(super) fn matches(signature: &[u8]) -> bool {
    matches!(signature.split_at_checked(4), Some((b"RIFF" | b"RF64" | b"BW64", rest)) if rest.ends_with(b"WAVE"))
}

/// The rewritten stream, and its length in seconds if the header states one.
pub(super) fn with_plain_header(mut reader: impl Read) -> Result<(impl Read, Option<f64>), Error> {
    reader.read_exact(&mut [0; 12])?;
    let (mut format, mut long_size) = (Vec::new(), None);
    let size = loop {
        let (mut name, mut size) = ([0; 4], [0; 4]);
        reader.read_exact(&mut name)?;
        reader.read_exact(&mut size)?;
        let size = u32::from_le_bytes(size);
        if &name == b"data" {
            break if is_placeholder(size) { long_size.filter(|&size| size > 0) } else { Some(size.into()) };
        }
        let mut chunk = reader.by_ref().take(u64::from(size).next_multiple_of(2));
        let mut body = Vec::new();
        chunk.by_ref().take(LONGEST_CHUNK).read_to_end(&mut body)?;
        io::copy(&mut chunk, &mut io::sink())?;
        match &name {
            b"fmt " => format = body,
            b"ds64" => long_size = body.get(8..).and_then(<[u8]>::first_chunk).map(|size| u64::from_le_bytes(*size)),
            _ => {}
        }
    };
    let Some(&[_, _, _, _, _, _, _, _, a, b, c, d]) = format.first_chunk() else {
        return Err(Error::Damaged("the WAV header does not describe its samples".into()));
    };
    let bytes_per_second = u32::from_le_bytes([a, b, c, d]);
    let duration = size.filter(|_| bytes_per_second > 0).map(|size| size as f64 / f64::from(bytes_per_second));

    // Symphonia refuses some subformats and speaker masks, and the mask means nothing to a mono mix.
    if format.starts_with(&EXTENSIBLE)
        && let Some(&[low, high, ..]) = format.get(SUBFORMAT_AT..)
    {
        format.truncate(FORMAT_LEN - 2);
        format[..2].copy_from_slice(&[low, high]);
    }
    format.resize(format.len().max(FORMAT_LEN), 0);
    let format_len = (format.len() as u32).to_le_bytes();
    let header = [b"RIFF".as_slice(), &UNKNOWN, b"WAVEfmt ", &format_len, &format, b"data", &UNKNOWN].concat();
    Ok((Cursor::new(header).chain(reader.take(size.unwrap_or(u64::MAX))), duration))
}

/// Writers to a pipe put zero, or a number at or just under the largest signed or unsigned one.
fn is_placeholder(size: u32) -> bool {
    matches!(size, 0 | 0x7fff_0000..=0x8000_0000 | 0xffff_0000..)
}
