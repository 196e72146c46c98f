//! Keeps decoded samples in step with the file's own clock.

use super::Block;
use crate::warnings::{Damage, Warnings};

/// Seconds by which a packet may be late before the gap is filled. Recorders stamp packets with a jittery wall clock.
const JITTER_S: f64 = 0.2;
/// A longer jump, in seconds, is taken for a damaged or restarted clock rather than for missing audio.
const LONGEST_GAP_S: f64 = 120.0;
/// Frames of silence handed out at a time.
const SILENCE_BLOCK: usize = 4096;

pub(super) struct Timeline {
    /// The timestamp, in seconds, that the next packet should carry. `None` accepts any.
    expected: Option<f64>,
    /// Seconds still to drop from the start.
    skip: f64,
    /// Seconds of silence to hand out before the next block.
    silence: f64,
    /// Seconds decoded or filled in, the skipped ones included.
    elapsed: f64,
}

impl Timeline {
    /// `start` is the time in the file of the first decoded sample. `origin` is the timestamp that the first packet
    /// has unless it is late, where the container fixes one.
    pub fn new(start: f64, origin: Option<f64>) -> Self {
        Self { expected: origin, skip: (-start).max(0.0), silence: start.clamp(0.0, LONGEST_GAP_S), elapsed: 0.0 }
    }

    pub fn elapsed(&self) -> f64 {
        self.elapsed
    }

    /// Accounts for a block whose packet is stamped `timestamp` seconds, and trims what lies before the start.
    pub fn place(&mut self, timestamp: f64, block: &mut Block, warnings: &mut Warnings) {
        let mut start = self.expected.unwrap_or(timestamp);
        let gap = timestamp - start;
        if gap > JITTER_S {
            let (at, filled) = (self.elapsed, gap <= LONGEST_GAP_S);
            // Sound that starts after the picture is not damage.
            if at > 0.0 || !filled {
                let outcome = if filled { "the gap was filled with silence" } else { "later times leave the gap out" };
                warnings.note(Damage::Gap, || format!("{gap:.1} s of audio are missing at {at:.1} s; {outcome}"));
            }
            if filled {
                self.silence += gap;
                self.elapsed += gap;
            }
            start = timestamp;
        }
        self.expected = Some(start + block.seconds());
        self.elapsed += block.seconds();

        let rate = f64::from(block.rate);
        let skipped = ((self.skip * rate).round() as usize).min(block.frames());
        self.skip -= skipped as f64 / rate;
        for channel in &mut block.channels {
            channel.drain(..skipped);
        }
    }

    /// Takes some of the silence that is due before the block last placed, as a number of frames at `rate`.
    pub fn take_silence(&mut self, rate: u32) -> usize {
        let frames = ((self.silence * f64::from(rate)).round() as usize).min(SILENCE_BLOCK);
        self.silence -= frames as f64 / f64::from(rate);
        frames
    }
}
