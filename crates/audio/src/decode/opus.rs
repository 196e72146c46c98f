//! Opus packets, set up from the identification header of RFC 7845, section 5.1.

use ropus::OpusMSDecoder;

use super::Block;
use crate::Error;

const RATE: u32 = 48_000;
/// A packet lasts at most 120 ms.
const LONGEST_PACKET: usize = 5760;

pub(super) struct Opus {
    decoder: OpusMSDecoder,
    channels: usize,
    pre_skip: u16,
    interleaved: Vec<i16>,
}

impl Opus {
    pub fn new(header: &[u8]) -> Result<Self, Error> {
        let damaged = || Error::Damaged("the Opus header is invalid".into());
        let (fixed, table) = header.split_first_chunk::<19>().ok_or_else(damaged)?;
        // Only MP4 uses version 0, and it stores the same fields big-endian.
        let number = if fixed[8] == 0 { u16::from_be_bytes } else { u16::from_le_bytes };
        let (channels, family) = (fixed[9], fixed[18]);
        let (streams, coupled, mapping) = match (family, table) {
            (0, _) => (1, u8::from(channels == 2), [0, 1].as_slice()),
            (_, [streams, coupled, mapping @ ..]) => (*streams, *coupled, mapping),
            _ => return Err(damaged()),
        };
        let mapping = mapping.get(..channels.into()).ok_or_else(damaged)?;
        let mut decoder = OpusMSDecoder::new(RATE as i32, channels.into(), streams.into(), coupled.into(), mapping)
            .map_err(|_| damaged())?;
        decoder.set_gain(number([fixed[16], fixed[17]]).cast_signed().into());
        // Intensity stereo may invert a band in one channel, which would cancel in the downmix (RFC 8251, section 10).
        decoder.set_phase_inversion_disabled(1);
        let channels = usize::from(channels);
        let pre_skip = number([fixed[10], fixed[11]]);
        Ok(Self { decoder, channels, pre_skip, interleaved: vec![0; LONGEST_PACKET * channels] })
    }

    /// Seconds of output that come before the recording starts.
    pub fn delay(&self) -> f64 {
        f64::from(self.pre_skip) / f64::from(RATE)
    }

    pub fn decode(&mut self, packet: &[u8], block: &mut Block) -> Result<(), Error> {
        let invalid = || Error::Damaged("an Opus packet is invalid".into());
        let len = i32::try_from(packet.len()).ok().filter(|&len| len > 0).ok_or_else(invalid)?;
        let frames = self.decoder.decode(Some(packet), len, &mut self.interleaved, LONGEST_PACKET as i32, false);
        let samples = &self.interleaved[..frames.map_err(|_| invalid())? as usize * self.channels];
        block.deinterleave(samples, self.channels, RATE, |sample| f32::from(sample) / 32_768.0);
        Ok(())
    }
}
