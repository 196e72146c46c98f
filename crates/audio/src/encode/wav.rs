//! Plain 16-bit samples, with or without a WAV header.

use std::io;

use super::Encoder;

pub(super) struct Pcm;

impl Encoder for Pcm {
    fn push(&mut self, samples: &[i16], out: &mut Vec<u8>) -> io::Result<()> {
        out.extend(samples.iter().flat_map(|sample| sample.to_le_bytes()));
        Ok(())
    }

    fn finish(&mut self, _: &mut Vec<u8>) -> io::Result<Vec<u8>> {
        Ok(Vec::new())
    }
}

/// The size that readers take to mean "up to the end": that of a pipe, or of more than 4 GiB.
const UNKNOWN: u32 = u32::MAX;

pub(super) struct Wav {
    rate: u32,
    bytes: u64,
}

impl Wav {
    pub fn new(rate: u32, out: &mut Vec<u8>) -> Self {
        out.extend(header(rate, UNKNOWN));
        Self { rate, bytes: 0 }
    }
}

impl Encoder for Wav {
    fn push(&mut self, samples: &[i16], out: &mut Vec<u8>) -> io::Result<()> {
        self.bytes += size_of_val(samples) as u64;
        Pcm.push(samples, out)
    }

    fn finish(&mut self, _: &mut Vec<u8>) -> io::Result<Vec<u8>> {
        Ok(header(self.rate, self.bytes.try_into().unwrap_or(UNKNOWN)))
    }
}

fn header(rate: u32, data_bytes: u32) -> Vec<u8> {
    let (integers_in_one_channel, two_bytes_of_16_bits) = ([1, 0, 1, 0], [2, 0, 16, 0]);
    [
        *b"RIFF",
        data_bytes.saturating_add(36).to_le_bytes(),
        *b"WAVE",
        *b"fmt ",
        16_u32.to_le_bytes(),
        integers_in_one_channel,
        rate.to_le_bytes(),
        (2 * rate).to_le_bytes(),
        two_bytes_of_16_bits,
        *b"data",
        data_bytes.to_le_bytes(),
    ]
    .concat()
}
