use std::ops::Range;

use super::voice::PAUSE;
use super::{SECOND, cut};

/// Samples from the first speech to the last, under which a piece is not split.
const SHORTEST_TO_SPLIT: usize = SECOND * 3 / 2;
/// Samples that a split keeps between the cut and the first or last speech.
const SHORTEST_HALF: usize = SECOND * 2 / 5;
/// Samples from any point of a word within which its edge is sought.
const LONGEST_WORD: usize = SECOND * 7 / 10;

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

    /// The samples between two spoken ones, less the words that those belong to: each end moves inwards to a pause,
    /// or to the quietest point nearby. An end of the piece stays where it is.
    pub fn between_words(&self, spoken: Range<usize>) -> Range<usize> {
        let (start, end) = (spoken.start, spoken.end.min(self.samples.len()));
        let reach = LONGEST_WORD.min(end.saturating_sub(start) / 2);
        let cut = |stays: Option<usize>, within: Range<usize>| {
            stays
                .or_else(|| cut::at_best_pause(self, within.clone(), |_| 1.0))
                .unwrap_or_else(|| cut::at_quietest(self, within))
        };
        if reach == 0 {
            return end..end;
        }
        cut((start == 0).then_some(0), start + reach / 4..start + reach)
            ..cut((end == self.samples.len()).then_some(end), end - reach..end)
    }

    /// The piece made of `range` of these samples.
    pub fn excerpt(&self, range: Range<usize>) -> Piece {
        let mut head = self.clone();
        head.split_off(range.end);
        head.split_off(range.start)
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
