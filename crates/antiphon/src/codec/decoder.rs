//! From codes to samples.

use std::{iter::repeat_n, time::Duration};

use antiphon_graph::MAX_SLOTS;
use antiphon_models::CodecModel;
use antiphon_weights::Checkpoint;

use super::{Codes, codes::count_frames, runner::Runner};
use crate::{DeviceInfo, Engine, Error, Precision};

/// What the model takes for the code of a codebook that is left out.
const ABSENT: f32 = -1.0;

/// Turns streams of codes into samples. Each frame gives its samples at once, and they are the same however the
/// stream is cut up.
pub struct Decoder {
    runner: Runner,
    codebooks: usize,
    entries: usize,
    frame_samples: usize,
    peak: f32,
    samples: Vec<f32>,
}

impl Decoder {
    pub(crate) fn load(
        engine: &Engine,
        device: &DeviceInfo,
        model: &CodecModel,
        checkpoint: &Checkpoint,
    ) -> Result<Self, Error> {
        // Mimi's samples are about 48 dB from exact in bf16, and as little as 30 dB with just its transformer in int8.
        let precision = match engine.precision {
            Precision::Auto => Precision::Bf16,
            Precision::Int4 => Precision::Int8,
            precision => precision,
        };
        let coder = model.decoder(checkpoint)?;
        Ok(Self {
            runner: Runner::load(engine, device, (&coder.graph, coder.program), precision)?,
            codebooks: coder.codebooks,
            entries: coder.entries,
            frame_samples: coder.frame_samples,
            peak: coder.peak,
            samples: Vec::new(),
        })
    }

    /// Takes whole frames of `codebooks` codes each, and appends their samples. This is stream 0.
    pub fn push(&mut self, codes: &[u32], codebooks: usize, samples: &mut Vec<f32>) -> Result<(), Error> {
        self.push_streams(&[(0, codes)], codebooks, |_, decoded| samples.extend_from_slice(decoded))
    }

    /// Takes the next frames of several numbered streams together, which is faster than one after another, and gives
    /// `receive` each stream's samples in order. If any code is out of range, no stream moves.
    pub fn push_streams(
        &mut self,
        streams: &[(usize, &[u32])],
        codebooks: usize,
        mut receive: impl FnMut(usize, &[f32]),
    ) -> Result<(), Error> {
        self.run(streams, codebooks, |stream, samples| {
            receive(stream, samples);
            Ok(())
        })
    }

    /// Decodes all of `codes` as a new stream 0, and gives `receive` the samples a second or so at a time.
    pub fn decode<E: From<Error>>(
        &mut self,
        codes: &Codes,
        mut receive: impl FnMut(&[f32]) -> Result<(), E>,
    ) -> Result<(), E> {
        self.reset();
        let result = self.run(&[(0, codes.values())], codes.codebooks(), |_, samples| receive(samples));
        self.reset();
        result
    }

    /// Gives the error that [`decode`](Self::decode) would for `codes`, before any work is done.
    pub fn check(&self, codes: &Codes) -> Result<(), Error> {
        self.check_streams(&[(0, codes.values())], codes.codebooks())
    }

    /// Ends stream 0, so that its next frame starts a new one.
    pub fn reset(&mut self) {
        self.reset_stream(0);
    }

    /// Ends one of several streams.
    pub fn reset_stream(&mut self, stream: usize) {
        self.runner.reset(stream);
    }

    /// The format of its weights. [`Precision::Auto`] means bf16 here, and int4 means int8. Only its transformer
    /// is ever quantised.
    pub fn precision(&self) -> Precision {
        self.runner.precision
    }

    /// The time that its model has run for.
    pub fn elapsed(&self) -> Duration {
        self.runner.elapsed()
    }

    fn check_streams(&self, streams: &[(usize, &[u32])], codebooks: usize) -> Result<(), Error> {
        if codebooks > self.codebooks {
            return Err(Error::Codes(format!(
                "there are {codebooks} codebooks, but this codec has {}",
                self.codebooks
            )));
        }
        for (index, &(stream, codes)) in streams.iter().enumerate() {
            if stream >= MAX_SLOTS || streams[..index].iter().any(|earlier| earlier.0 == stream) {
                return Err(Error::Options(format!("stream {stream} is named twice, or is not below {MAX_SLOTS}")));
            }
            count_frames(codes, codebooks)?;
            if let Some(at) = codes.iter().position(|&code| code as usize >= self.entries) {
                let (code, frame, codebook, last) = (codes[at], at / codebooks, at % codebooks, self.entries - 1);
                return Err(Error::Codes(format!(
                    "frame {frame} has the code {code} in codebook {codebook}, but this codec's go from 0 to {last}"
                )));
            }
        }
        Ok(())
    }

    fn run<E: From<Error>>(
        &mut self,
        streams: &[(usize, &[u32])],
        codebooks: usize,
        mut receive: impl FnMut(usize, &[f32]) -> Result<(), E>,
    ) -> Result<(), E> {
        self.check_streams(streams, codebooks)?;
        let mut rest = streams.to_vec();
        loop {
            rest.retain(|(_, codes)| !codes.is_empty());
            if rest.is_empty() {
                return Ok(());
            }
            let most = self.runner.most_frames.div_ceil(rest.len()) * codebooks;
            let (mut segments, mut rows) = (Vec::new(), Vec::new());
            for (stream, codes) in &mut rest {
                let (now, later) = codes.split_at(most.min(codes.len()));
                for frame in now.chunks(codebooks) {
                    rows.extend(
                        frame.iter().map(|&code| code as f32).chain(repeat_n(ABSENT, self.codebooks - codebooks)),
                    );
                }
                segments.push((*stream, now.len() / codebooks));
                *codes = later;
            }
            let mut decoded = self.runner.run(segments.iter().copied(), &rows)?.values[0].iter();
            for (stream, frames) in segments {
                let own = decoded.by_ref().take(frames * self.frame_samples);
                self.samples.clear();
                self.samples.extend(own.map(|sample| sample.clamp(-self.peak, self.peak)));
                receive(stream, &self.samples)?;
            }
        }
    }
}
