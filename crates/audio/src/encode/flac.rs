//! FLAC, a frame at a time.

use std::io;

use flacenc::{
    bitsink::ByteSink,
    component::{BitRepr, Stream, StreamInfo},
    config,
    error::{Verified, Verify},
    source::{Context, Fill, FrameBuf},
};

use super::{Encoder, fault};

/// Samples in a frame. At 24 kHz, less than a codec's frame, so a pipe gets sound from the first.
const BLOCK: usize = 1152;
const BITS: usize = 16;

pub(super) struct Flac {
    config: Verified<config::Encoder>,
    info: StreamInfo,
    /// A frame's samples, and the count and checksum of all so far.
    frame: (FrameBuf, Context),
    pending: Vec<i32>,
}

impl Flac {
    pub fn new(rate: u32, out: &mut Vec<u8>) -> io::Result<Self> {
        let mut info = StreamInfo::new(rate as usize, 1, BITS).map_err(fault)?;
        info.set_block_sizes(BLOCK, BLOCK).map_err(fault)?;
        // Zero means unknown.
        info.set_frame_sizes(0, 0).map_err(fault)?;
        append(&Stream::with_stream_info(info.clone()), out)?;
        Ok(Self {
            config: config::Encoder::default().into_verified().map_err(|(_, cause)| fault(cause))?,
            info,
            frame: (FrameBuf::with_size(1, BLOCK).map_err(fault)?, Context::new(BITS, 1)),
            pending: Vec::new(),
        })
    }

    fn encode_pending(&mut self, out: &mut Vec<u8>) -> io::Result<()> {
        let number = self.frame.1.total_samples() / BLOCK;
        self.frame.fill_interleaved(&self.pending).map_err(fault)?;
        self.pending.clear();
        append(&flacenc::encode_fixed_size_frame(&self.config, &self.frame.0, number, &self.info).map_err(fault)?, out)
    }
}

impl Encoder for Flac {
    fn push(&mut self, samples: &[i16], out: &mut Vec<u8>) -> io::Result<()> {
        for &sample in samples {
            self.pending.push(sample.into());
            if self.pending.len() == BLOCK {
                self.encode_pending(out)?;
            }
        }
        Ok(())
    }

    fn finish(&mut self, out: &mut Vec<u8>) -> io::Result<Vec<u8>> {
        if !self.pending.is_empty() {
            self.encode_pending(out)?;
        }
        self.info.set_total_samples(self.frame.1.total_samples());
        self.info.set_md5_digest(&self.frame.1.md5_digest());
        let mut header = Vec::new();
        append(&Stream::with_stream_info(self.info.clone()), &mut header)?;
        Ok(header)
    }
}

fn append(component: &impl BitRepr, out: &mut Vec<u8>) -> io::Result<()> {
    let mut sink = ByteSink::new();
    component.write(&mut sink).map_err(fault)?;
    out.extend(sink.as_slice());
    Ok(())
}
