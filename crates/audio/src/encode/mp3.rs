//! MP3 at a constant rate. Its first frame is a tag that lets players remove the delay and the padding.

use std::{io, iter};

use rusty_mp3::{Mp3Encoder, Mp3EncoderConfig};

use super::{Encoder, fault};

const KILOBITS: u32 = 96;

pub(super) struct Mp3 {
    encoder: Mp3Encoder,
    rate: u32,
}

impl Mp3 {
    pub fn new(rate: u32) -> io::Result<Self> {
        let mut encoder = Mp3Encoder::new(Mp3EncoderConfig { bitrate_kbps: KILOBITS, vbr_quality: None });
        // The first push fixes the header, which a stream of no samples needs too.
        encoder.push_pcm_s16(&[], 1, rate).map_err(fault)?;
        Ok(Self { encoder, rate })
    }

    fn drain(&mut self, out: &mut Vec<u8>) {
        out.extend(iter::from_fn(|| self.encoder.next_packet().ok()).flatten());
    }
}

impl Encoder for Mp3 {
    fn push(&mut self, samples: &[i16], out: &mut Vec<u8>) -> io::Result<()> {
        self.encoder.push_pcm_s16(samples, 1, self.rate).map_err(fault)?;
        self.drain(out);
        Ok(())
    }

    fn finish(&mut self, out: &mut Vec<u8>) -> io::Result<Vec<u8>> {
        self.encoder.finish();
        self.drain(out);
        Ok(self.encoder.lame_tag_frame().unwrap_or_default().into())
    }
}
