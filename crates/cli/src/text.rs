//! Text from files and pipes: UTF-8, or whatever a byte order mark says.

use std::{io::BufRead, iter};

use anyhow::{Result, bail};

/// The text of `source`, a part at a time as it arrives. An error is the last.
pub fn parts(mut source: impl BufRead) -> impl Iterator<Item = Result<String>> {
    let mut decoder = Some(encoding_rs::UTF_8.new_decoder());
    iter::from_fn(move || {
        let mut open = decoder.take()?;
        let read = || {
            let bytes = source.fill_buf()?;
            let mut text = String::with_capacity(open.max_utf8_buffer_length(bytes.len()).unwrap_or_default());
            let (_, taken, is_malformed) = open.decode_to_string(bytes, &mut text, bytes.is_empty());
            if is_malformed || text.contains('\0') {
                bail!("it is not text in UTF-8; convert it first");
            }
            decoder = (!bytes.is_empty()).then_some(open);
            source.consume(taken);
            Ok(text)
        };
        Some(read())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn characters_may_be_split_between_reads() {
        let read = |bytes: &[u8]| parts(std::io::BufReader::with_capacity(1, bytes)).collect::<Result<String>>().ok();
        let utf16: Vec<_> = "\u{feff}é🙂".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [&utf16, "\u{feff}é🙂".as_bytes(), "é🙂".as_bytes()] {
            assert_eq!(read(bytes).unwrap(), "é🙂");
        }
        assert_eq!([read(b"caf\xc3"), read(b"a\0")], [None, None]);
    }
}
