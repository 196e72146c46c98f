//! Opus in Ogg, as RFC 7845 lays it out.

use std::io;

use ogg::{PacketWriteEndInfo as End, PacketWriter};
use ropus::{Application, Bitrate, Channels};

use super::{Encoder, fault};

/// The rate in which Ogg counts an Opus stream's samples, whatever the encoder's.
pub(super) const CLOCK: u32 = 48_000;
const BITS_PER_SECOND: u32 = 48_000;
const PACKETS_PER_SECOND: u32 = 50;
const LARGEST_PACKET: usize = 1276;
/// Fixed, so that the same samples give the same file.
const SERIAL: u32 = u32::from_le_bytes(*b"anti");

pub(super) struct Opus {
    encoder: ropus::Encoder,
    pages: PacketWriter<'static, Vec<u8>>,
    /// Ticks of [`CLOCK`] in a sample.
    ticks: u64,
    packet_samples: usize,
    pending: Vec<i16>,
    encoded: u64,
}

impl Opus {
    pub fn new(rate: u32, out: &mut Vec<u8>) -> io::Result<Self> {
        let builder = ropus::Encoder::builder(rate, Channels::Mono, Application::Audio);
        let encoder = builder.bitrate(Bitrate::Bits(BITS_PER_SECOND)).build().map_err(fault)?;
        // The lookahead is counted at the encoder's rate, though its documentation says 48 kHz.
        let pre_skip = (encoder.lookahead() * (CLOCK / rate)) as u16;
        let (version_and_channels, no_gain_or_mapping, no_comments) = ([1, 1], [0; 3], [0; 4]);
        let head = [
            &b"OpusHead"[..],
            &version_and_channels,
            &pre_skip.to_le_bytes(),
            &rate.to_le_bytes(),
            &no_gain_or_mapping,
        ];
        let tags = [&b"OpusTags"[..], &8_u32.to_le_bytes(), b"antiphon", &no_comments];
        let mut pages = PacketWriter::new(Vec::new());
        pages.write_packet(head.concat(), SERIAL, End::EndPage, 0)?;
        pages.write_packet(tags.concat(), SERIAL, End::EndPage, 0)?;
        out.append(pages.inner_mut());
        let (ticks, packet_samples) = ((CLOCK / rate).into(), (rate / PACKETS_PER_SECOND) as usize);
        Ok(Self { encoder, pages, ticks, packet_samples, pending: Vec::new(), encoded: 0 })
    }

    /// Encodes every whole packet, and closes the page with `last`. No position is given as later than `end`.
    fn encode_pending(&mut self, last: End, end: u64, out: &mut Vec<u8>) -> io::Result<()> {
        let (count, mut packet) = (self.pending.len() / self.packet_samples, [0; LARGEST_PACKET]);
        for (number, samples) in (1..).zip(self.pending.chunks_exact(self.packet_samples)) {
            let len = self.encoder.encode(samples, &mut packet).map_err(fault)?;
            self.encoded += samples.len() as u64;
            let mark = if number == count { last } else { End::NormalPacket };
            self.pages.write_packet(packet[..len].to_vec(), SERIAL, mark, self.encoded.min(end) * self.ticks)?;
        }
        self.pending.drain(..count * self.packet_samples);
        out.append(self.pages.inner_mut());
        Ok(())
    }
}

impl Encoder for Opus {
    fn push(&mut self, samples: &[i16], out: &mut Vec<u8>) -> io::Result<()> {
        // Players seek by pages, so none is longer than a second.
        samples.chunks(self.packet_samples * PACKETS_PER_SECOND as usize).try_for_each(|second| {
            self.pending.extend(second);
            self.encode_pending(End::EndPage, u64::MAX, out)
        })
    }

    fn finish(&mut self, out: &mut Vec<u8>) -> io::Result<Vec<u8>> {
        let rest = self.pending.len() + self.encoder.lookahead() as usize;
        self.pending.resize(rest.next_multiple_of(self.packet_samples), 0);
        self.encode_pending(End::EndStream, self.encoded + rest as u64, out)?;
        Ok(Vec::new())
    }
}
