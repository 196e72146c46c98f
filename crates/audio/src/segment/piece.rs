use std::ops::Range;

use super::voice::PAUSE;
use super::{SECOND, cut, energy};

/// Samples from the first speech to the last, under which a piece is not split.
const SHORTEST_TO_SPLIT: usize = SECOND * 3 / 2;
/// Samples that a split keeps between the cut and the first or last speech.
const SHORTEST_HALF: usize = SECOND * 2 / 5;
/// Speech has less than `HUSH` of its mean energy in more than `HUSHED_SHARE` of frames this many samples long.
const SYLLABLE_FRAME: usize = SECOND / 50;
const HUSH: f32 = 0.1;
const HUSHED_SHARE: f32 = 0.15;

/// Audio at 16 kHz for one run of a model, which knows where in the file it came from.
#[derive(Clone, Debug, PartialEq)]
pub struct Piece {
    samples: Vec<f32>,
    speech: Vec<Range<usize>>,
    /// The unbroken stretches of the file that `samples` joins, in order. The first starts at sample 0.
    stretches: Vec<Stretch>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Stretch {
    in_piece: usize,
    in_file: usize,
}

impl Piece {
    /// A piece made without detection: all of `samples` counts as speech, and it starts at time 0.
    pub fn whole(samples: Vec<f32>) -> Piece {
        let speech = Some(0..samples.len()).into_iter().filter(|all| !all.is_empty()).collect();
        Self { samples, speech, ..Self::starting_at(0) }
    }

    /// The audio, with its margins and short pauses.
    pub fn samples(&self) -> &[f32] {
        &self.samples
    }

    /// The ranges of [`samples`](Self::samples) that hold speech, in order. Pauses from about 0.15 s separate them.
    pub fn speech(&self) -> &[Range<usize>] {
        &self.speech
    }

    /// The time in the file, in seconds, of a sample of this piece. It keeps rising past the last sample.
    pub fn file_time(&self, sample: usize) -> f64 {
        self.file_position(sample) as f64 / SECOND as f64
    }

    /// Two halves that both hold speech, cut at a long pause near the middle or else at the quietest point.
    /// `None` if the speech spans less than 1.5 s.
    pub fn split(&self) -> Option<(Piece, Piece)> {
        let spoken = self.speech.first()?.start..self.speech.last()?.end;
        if spoken.len() < SHORTEST_TO_SPLIT {
            return None;
        }
        let balance = |at: usize| 2.0 * usize::min(at - spoken.start, spoken.end - at) as f64 / spoken.len() as f64;
        let inset = |by: usize| spoken.start + by..spoken.end - by;
        let at = cut::at_best_pause(self, inset(SHORTEST_HALF.max(spoken.len() / 10)), balance)
            .unwrap_or_else(|| cut::at_quietest(self, inset(spoken.len() / 4)));
        let mut first = self.clone();
        let second = first.split_off(at);
        Some((first, second))
    }

    /// A place to cut in the best pause that reaches into `within`, if any does.
    pub fn pause_in(&self, within: Range<usize>) -> Option<usize> {
        cut::at_best_pause(self, within, |_| 1.0)
    }

    /// The quietest point of `within`, which must hold some of the samples.
    pub fn quietest_in(&self, within: Range<usize>) -> usize {
        cut::at_quietest(self, within.start..within.end.min(self.samples.len()))
    }

    /// The piece made of `range` of these samples.
    pub fn excerpt(&self, range: Range<usize>) -> Piece {
        let mut head = self.clone();
        head.split_off(range.end);
        head.split_off(range.start)
    }

    /// Whether the sound in `range` keeps falling nearly silent, as a voice alone does between syllables and as
    /// most music does not.
    pub fn has_syllables(&self, range: Range<usize>) -> bool {
        let energies: Vec<f32> = self.samples[range].chunks_exact(SYLLABLE_FRAME).map(energy).collect();
        let hush = HUSH * energies.iter().sum::<f32>() / energies.len() as f32;
        energies.iter().filter(|&&energy| energy < hush).count() as f32 > HUSHED_SHARE * energies.len() as f32
    }

    /// How many of the samples in `range` hold speech.
    pub fn speech_in(&self, range: Range<usize>) -> usize {
        self.speech.iter().map(|speech| (speech.start.max(range.start)..speech.end.min(range.end)).len()).sum()
    }

    pub(super) fn starting_at(in_file: usize) -> Self {
        Self { samples: Vec::new(), speech: Vec::new(), stretches: vec![Stretch { in_piece: 0, in_file }] }
    }

    /// Appends the samples that start at sample `in_file` of the file.
    pub(super) fn append(&mut self, in_file: usize, samples: &[f32], is_speech: bool) {
        let added = self.samples.len()..self.samples.len() + samples.len();
        if self.file_position(added.start) != in_file {
            self.stretches.push(Stretch { in_piece: added.start, in_file });
        }
        self.samples.extend_from_slice(samples);
        match self.speech.last_mut() {
            Some(last) if is_speech && added.start - last.end < PAUSE => last.end = added.end,
            _ if is_speech => self.speech.push(added),
            _ => {}
        }
    }

    /// Keeps the samples before `at` and returns the rest.
    pub(super) fn split_off(&mut self, at: usize) -> Piece {
        let mut rest = Self::starting_at(self.file_position(at));
        rest.samples = self.samples.split_off(at);
        let later_speech = self.speech.iter().filter(|range| range.end > at);
        rest.speech.extend(later_speech.map(|range| range.start.saturating_sub(at)..range.end - at));
        let later_stretches = self.stretches.iter().filter(|stretch| stretch.in_piece > at);
        rest.stretches.extend(later_stretches.map(|&stretch| Stretch { in_piece: stretch.in_piece - at, ..stretch }));

        self.speech.retain(|range| range.start < at);
        self.speech.iter_mut().for_each(|range| range.end = range.end.min(at));
        self.stretches.retain(|stretch| stretch.in_piece < at.max(1));
        rest
    }

    fn file_position(&self, sample: usize) -> usize {
        let stretch = self.stretches[self.stretches.partition_point(|stretch| stretch.in_piece <= sample) - 1];
        stretch.in_file.saturating_add(sample - stretch.in_piece)
    }
}
