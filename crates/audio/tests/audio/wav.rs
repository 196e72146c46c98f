//! Odd WAV files, written here.

use crate::signals::{scaled, silence};
use crate::support::*;

const INTEGER: u16 = 1;
const FLOAT: u16 = 3;
const MU_LAW: u16 = 7;

#[derive(Clone)]
pub struct Wav {
    pub tag: u16,
    pub bits: u16,
    pub rate: u32,
    pub channels: Vec<Vec<f32>>,
    pub extensible: bool,
    /// Replaces the true sizes of the file and of its samples.
    pub stated_size: Option<u32>,
    pub before: Vec<u8>,
    pub after: Vec<u8>,
}

impl Wav {
    /// Mono floats at 16 kHz.
    pub fn of(samples: &[f32]) -> Self {
        let (channels, before, after) = (vec![samples.to_vec()], Vec::new(), Vec::new());
        Self { tag: FLOAT, bits: 32, rate: 16_000, channels, extensible: false, stated_size: None, before, after }
    }

    pub fn bytes(&self) -> Vec<u8> {
        let count = self.channels.len() as u16;
        let frame_len = count * self.bits / 8;
        let mut format = [if self.extensible { 0xfffe } else { self.tag }, count].map(u16::to_le_bytes).concat();
        format.extend([self.rate, self.rate.wrapping_mul(frame_len.into())].map(u32::to_le_bytes).concat());
        format.extend([frame_len, self.bits].map(u16::to_le_bytes).concat());
        if self.extensible {
            format.extend([22, self.bits, (1 << count) - 1, 0, self.tag].map(u16::to_le_bytes).concat());
            format.extend(b"\0\0\0\0\x10\0\x80\0\0\xaa\0\x38\x9b\x71");
        }
        let frames = (0..self.channels[0].len()).flat_map(|n| self.channels.iter().map(move |channel| channel[n]));
        let data: Vec<u8> = frames.flat_map(|sample| self.encode(sample)).collect();
        let sized = |mut chunk: Vec<u8>| {
            if let Some(size) = self.stated_size {
                chunk[4..8].copy_from_slice(&size.to_le_bytes());
            }
            chunk
        };
        let data = sized(chunk(b"data", &data));
        sized(chunk(
            b"RIFF",
            &[b"WAVE".as_slice(), &self.before, &chunk(b"fmt ", &format), &data, &self.after].concat(),
        ))
    }

    fn encode(&self, sample: f32) -> Vec<u8> {
        let integer = (f64::from(sample) * 2f64.powi(i32::from(self.bits) - 1)).round() as i64;
        match (self.tag, self.bits) {
            (FLOAT, 32) => sample.to_le_bytes().to_vec(),
            (FLOAT, _) => f64::from(sample).to_le_bytes().to_vec(),
            (MU_LAW, _) => {
                let biased = (sample.abs() * 32_768.0) as u32 + 132;
                let exponent = biased.ilog2() - 7;
                vec![!(u32::from(sample < 0.0) << 7 | exponent << 4 | (biased >> (exponent + 3)) & 15) as u8]
            }
            (_, 8) => vec![(integer + 128) as u8],
            (_, bits) => integer.to_le_bytes()[..usize::from(bits / 8)].to_vec(),
        }
    }
}

fn chunk(name: &[u8; 4], body: &[u8]) -> Vec<u8> {
    [name.as_slice(), &(body.len() as u32).to_le_bytes(), body, &vec![0; body.len() % 2]].concat()
}

#[track_caller]
fn assert_reads_as(bytes: &[u8], expected: &[f32], tolerance: f32) {
    for decoded in [decode(bytes).unwrap(), decode_piped(bytes).unwrap()] {
        assert!(decoded.warnings.is_empty(), "{:?}", decoded.warnings);
        let difference = largest_difference(&decoded.samples, expected);
        assert!(difference <= tolerance, "off by {difference}");
    }
}

#[test]
fn every_sample_type_is_read() {
    let speech = excerpt();
    let exact = [(INTEGER, 16), (INTEGER, 24), (INTEGER, 32), (FLOAT, 32), (FLOAT, 64)].map(|kind| (kind, 0.0));
    // Half of the largest step.
    let coarse = [((INTEGER, 8), 1.0 / 256.0), ((MU_LAW, 8), 1.0 / 64.0)];
    for ((tag, bits), tolerance) in exact.into_iter().chain(coarse) {
        for extensible in [false, true] {
            assert_reads_as(&Wav { tag, bits, extensible, ..Wav::of(&speech) }.bytes(), &speech, tolerance);
        }
    }
}

#[test]
fn the_sizes_that_writers_to_a_pipe_state_are_ignored() {
    let speech = excerpt();
    for size in [0, u32::MAX, 0x7fff_f000, 0x7fff_ffff, 0x8000_0000] {
        assert_reads_as(&Wav { stated_size: Some(size), ..Wav::of(&speech) }.bytes(), &speech, 0.0);
    }
}

#[test]
fn extra_chunks_are_not_audio() {
    let speech = excerpt();
    let extra = [chunk(b"JUNK", &[7; 5001]), chunk(b"LIST", b"INFOnonsense")].concat();
    assert_reads_as(&Wav { before: extra.clone(), after: extra, ..Wav::of(&speech) }.bytes(), &speech, 0.0);
}

/// An RF64 file of `samples` whose header states `data_size` bytes of them.
pub fn rf64(samples: &[f32], data_size: u64, after: Vec<u8>) -> Vec<u8> {
    let before = chunk(b"ds64", &[0, data_size, 0].map(u64::to_le_bytes).concat());
    let mut bytes = Wav { before, after, stated_size: Some(u32::MAX), ..Wav::of(samples) }.bytes();
    bytes[..4].copy_from_slice(b"RF64");
    bytes
}

#[test]
fn rf64_states_its_size_elsewhere() {
    let speech = excerpt();
    assert_reads_as(&rf64(&speech, 4 * speech.len() as u64, chunk(b"JUNK", &[7; 100])), &speech, 0.0);
}

#[test]
fn any_rate_is_read() {
    for rate in [8_000, 11_025, 44_100, 96_000] {
        let speech = resample(&excerpt(), 16_000, rate);
        assert_reads_as(&Wav { rate, ..Wav::of(&speech) }.bytes(), &resample(&speech, rate, 16_000), 0.0);
    }
}

#[test]
fn channels_are_averaged_and_never_cancel() {
    let (speech, other, quiet) = (excerpt(), hello()[3 * SECOND..5 * SECOND].to_vec(), silence(2));
    let inverted = scaled(&speech, -1.0);
    let mean = speech.iter().zip(&other).map(|(a, b)| (a + b) / 2.0).collect();
    let cases = [
        (vec![&speech, &speech], speech.clone()),
        (vec![&speech, &inverted], speech.clone()),
        (vec![&speech, &other], mean),
        (vec![&quiet, &speech, &inverted, &quiet], scaled(&speech, 0.5)),
        (vec![&quiet, &quiet, &quiet, &quiet, &speech, &quiet], scaled(&speech, 1.0 / 6.0)),
    ];
    for (channels, expected) in cases {
        for extensible in [false, true] {
            let channels = channels.iter().map(|channel| channel.to_vec()).collect();
            assert_reads_as(&Wav { channels, extensible, ..Wav::of(&[]) }.bytes(), &expected, 1e-7);
        }
    }
}

#[test]
fn a_file_of_no_samples_is_not_an_error() {
    let decoded = decode(&Wav::of(&[]).bytes()).unwrap();
    assert!(decoded.samples.is_empty() && decoded.warnings.is_empty());
}
