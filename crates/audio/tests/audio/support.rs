//! Fixtures, and ways to read and compare audio.

use std::path::{Path, PathBuf};

use antiphon_audio::{AudioReader, Error, Piece, SPEECH_RATE, Segmenter, SegmenterSettings};

pub const SECOND: usize = SPEECH_RATE as usize;

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

pub fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(repository().join("crates/audio/tests/data").join(name)).unwrap()
}

/// The bundled sample. Its speech runs from 0.2 to 3.05 s and from 3.35 to 5.3 s.
pub fn hello() -> Vec<f32> {
    read_all(AudioReader::open(&repository().join("samples/hello.flac"), SPEECH_RATE)).unwrap().samples
}

/// What the encoded fixtures were made from.
pub fn excerpt() -> Vec<f32> {
    hello()[..2 * SECOND].to_vec()
}

#[derive(Debug)]
pub struct Decoded {
    pub samples: Vec<f32>,
    pub warnings: Vec<String>,
}

impl Decoded {
    #[track_caller]
    pub fn assert_warns(&self, words: &str) {
        assert!(self.warnings.iter().any(|warning| warning.contains(words)), "no {words:?} in {:?}", self.warnings);
    }
}

pub fn read_all(reader: Result<AudioReader, Error>) -> Result<Decoded, Error> {
    let (mut reader, mut samples) = (reader?, Vec::new());
    while let Some(block) = reader.read()? {
        assert!(!block.is_empty());
        samples.extend_from_slice(block);
    }
    assert!(reader.read()?.is_none());
    Ok(Decoded { samples, warnings: reader.warnings().to_vec() })
}

pub fn decode(bytes: &[u8]) -> Result<Decoded, Error> {
    read_all(AudioReader::from_bytes(bytes.to_vec(), SPEECH_RATE))
}

pub fn decode_piped(bytes: &[u8]) -> Result<Decoded, Error> {
    read_all(AudioReader::from_reader(std::io::Cursor::new(bytes.to_vec()), SPEECH_RATE))
}

pub fn resample(samples: &[f32], from: u32, to: u32) -> Vec<f32> {
    read_all(AudioReader::from_samples(samples.to_vec(), from, to)).unwrap().samples
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

pub fn rms(samples: &[f32]) -> f32 {
    (dot(samples, samples) / samples.len() as f64).sqrt() as f32
}

/// The correlation over the length that both have. A shift of two samples takes speech well under 0.85.
pub fn likeness(a: &[f32], b: &[f32]) -> f64 {
    let len = a.len().min(b.len());
    dot(a, b) / (dot(&a[..len], a) * dot(&b[..len], b)).sqrt()
}

pub fn largest_difference(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap()
}

pub fn settings(max_piece_s: f64, target_piece_s: f64, join_across_silence: bool) -> SegmenterSettings {
    SegmenterSettings { max_piece_s, target_piece_s, join_across_silence }
}

pub fn segment(samples: &[f32], settings: SegmenterSettings) -> Vec<Piece> {
    let mut segmenter = Segmenter::new(settings);
    segmenter.push(samples);
    segmenter.finish();
    std::iter::from_fn(|| segmenter.pop()).collect()
}

pub fn joined(pieces: &[Piece]) -> Vec<f32> {
    pieces.iter().flat_map(Piece::samples).copied().collect()
}
