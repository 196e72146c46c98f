//! Finds the frames that stand out from the steady background.
//!
//! Speech leaves every frequency band quiet several times a second; noise, hum and tones never do. So a band's
//! background is the highest level that it stays above for a whole [`STEADY_BLOCKS`] around the frame. This looks
//! both ways, so a noise that starts or stops is background from its first moment to its last.

use std::array::from_fn;
use std::collections::VecDeque;

use super::tape::Tape;
use crate::mel::{Stft, periodic_hann};

/// Samples in a frame: 16 ms.
pub(super) const FRAME: usize = 256;
/// A frame's spectrum also takes in the frame before it.
const WINDOW: usize = 2 * FRAME;
/// The edges of the bands in bins of 31.25 Hz: from 125 Hz to 7 kHz, each wide enough to have a stable level.
const BAND_EDGES: [usize; BANDS + 1] = [4, 12, 20, 28, 38, 50, 64, 80, 100, 124, 152, 184, 224];
const BANDS: usize = 12;
/// Frames whose band powers are summed, to steady them.
const SMOOTHING: usize = 3;
/// Where the frame of the first verdict starts: it lies in the middle of the first `SMOOTHING` windows.
pub(super) const FIRST_FRAME: usize = SMOOTHING * FRAME / 2;
/// Frames that share a background: 128 ms.
const BLOCK_FRAMES: usize = 8;
/// Blocks for which a sound must last to be background: 1.5 s.
const STEADY_BLOCKS: usize = 12;
/// Blocks on each side in which a loud sound masks a faint one. Shorter than the segmenter's margin, so that a masked
/// word is kept all the same.
const MASKING_BLOCKS: usize = 6;
/// Breath and echo lie more than 35 dB under the voice near them.
const MASKING_RATIO: f32 = 3e-4;
/// The least background of a band, as a fraction of the loudest band's: a pure tone's leakage is not steady.
const LEAKAGE: f32 = 1e-4;
/// The least background of a bin: a little over the rounding noise of 16-bit audio.
const SILENCE: f32 = 8e-8;
/// Mean ratios of power to background. Since the background follows its dips, steady noise gives 1.6 on average, and
/// about 2.25 at its highest in ten minutes.
const FAINT_RATIO: f32 = 2.15;
const CLEAR_RATIO: f32 = 2.6;
/// Near a sound that is more than `LOUD_RATIO` times the background, both ratios rise with the fourth root of the
/// excess, by at most `MOST_CAUTION`. A restless room then does not fill the pauses of a clear voice.
const LOUD_RATIO: f32 = 16.0;
const MOST_CAUTION: f32 = 2.5;

type Bands = [f32; BANDS];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Activity {
    Background,
    /// Enough to carry on a burst, but noise also gets here by chance.
    Faint,
    Clear,
}

struct Block {
    frames: Vec<Bands>,
    least: Bands,
    /// The power of the loudest frame.
    peak: f32,
}

pub(super) struct ActivityDetector {
    stft: Stft,
    /// The first sample not yet measured.
    position: usize,
    recent: VecDeque<Bands>,
    /// Frames that do not fill a block yet.
    frames: Vec<Bands>,
    blocks: VecDeque<Block>,
    /// How many of `blocks` have been judged and remain only as context.
    judged: usize,
}

impl ActivityDetector {
    pub fn new() -> Self {
        let stft = Stft::new(periodic_hann(WINDOW));
        Self { stft, position: 0, recent: VecDeque::new(), frames: Vec::new(), blocks: VecDeque::new(), judged: 0 }
    }

    /// Appends the verdicts on the next frames, which lag `tape` by about 1.7 s until `is_end`.
    pub fn advance(&mut self, tape: &Tape, is_end: bool, verdicts: &mut Vec<Activity>) {
        while self.position + FRAME <= tape.end() {
            self.position += FRAME;
            if self.position >= WINDOW {
                self.measure(tape.get(self.position - WINDOW..self.position));
            }
            if self.frames.len() == BLOCK_FRAMES {
                self.close_block();
                if self.blocks.len() > self.judged + STEADY_BLOCKS {
                    self.judge_block(verdicts);
                }
            }
        }
        if is_end {
            if !self.frames.is_empty() {
                self.close_block();
            }
            while self.judged < self.blocks.len() {
                self.judge_block(verdicts);
            }
        }
    }

    fn measure(&mut self, window: &[f32]) {
        let power = self.stft.power(window);
        self.recent.push_back(from_fn(|band| power[BAND_EDGES[band]..BAND_EDGES[band + 1]].iter().sum()));
        if self.recent.len() == SMOOTHING {
            self.frames.push(from_fn(|band| self.recent.iter().map(|bands| bands[band]).sum()));
            self.recent.pop_front();
        }
    }

    fn close_block(&mut self) {
        let frames = std::mem::take(&mut self.frames);
        let least = frames.iter().copied().fold([f32::INFINITY; BANDS], lower);
        let peak = frames.iter().map(|bands| bands.iter().sum()).fold(0.0, f32::max);
        self.blocks.push_back(Block { frames, least, peak });
    }

    fn judge_block(&mut self, verdicts: &mut Vec<Activity>) {
        let index = self.judged;
        let background = self.background(index);
        let near = index.saturating_sub(MASKING_BLOCKS)..self.blocks.len().min(index + MASKING_BLOCKS + 1);
        let peak = self.blocks.range(near).map(|block| block.peak).fold(0.0, f32::max);
        let caution = (peak / background.iter().sum::<f32>() / LOUD_RATIO).powf(0.25).clamp(1.0, MOST_CAUTION);
        verdicts.extend(self.blocks[index].frames.iter().map(|bands| {
            let ratio = bands.iter().zip(background).map(|(power, floor)| power / floor).sum::<f32>() / BANDS as f32;
            match ratio / caution {
                _ if bands.iter().sum::<f32>() < peak * MASKING_RATIO => Activity::Background,
                CLEAR_RATIO.. => Activity::Clear,
                FAINT_RATIO.. => Activity::Faint,
                _ => Activity::Background,
            }
        }));
        if self.judged < STEADY_BLOCKS {
            self.judged += 1;
        } else {
            self.blocks.pop_front();
        }
    }

    /// Stretches that only touch the block count too, as a noise may start or stop inside it.
    fn background(&self, index: usize) -> Bands {
        let len = STEADY_BLOCKS.min(self.blocks.len());
        let firsts = index.saturating_sub(len)..=(index + 1).min(self.blocks.len() - len);
        let least_from =
            |first| self.blocks.range(first..first + len).map(|block| block.least).fold([f32::INFINITY; BANDS], lower);
        let steady = firsts.map(least_from).fold([0.0; BANDS], |a, b| from_fn(|band| f32::max(a[band], b[band])));
        let leakage = steady.into_iter().fold(0.0, f32::max) * LEAKAGE;
        from_fn(|band| steady[band].max(leakage).max(SILENCE * (BAND_EDGES[band + 1] - BAND_EDGES[band]) as f32))
    }
}

fn lower(a: Bands, b: Bands) -> Bands {
    from_fn(|band| a[band].min(b[band]))
}
