use std::collections::VecDeque;
use std::ops::Range;

use super::tape::Tape;
use super::voice::{VoiceDetector, WARM_UP};
use super::{Piece, SECOND, cut};

/// Samples kept on each side of speech, so a pause of up to twice this is untouched.
const MARGIN: usize = SECOND;
/// The least value of either length setting, in samples: the margin and some speech must fit.
const SHORTEST_LIMIT: usize = 2 * MARGIN;

/// How a [`Segmenter`] sizes its pieces. The default suits Whisper.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SegmenterSettings {
    /// No piece is longer than this many seconds. Values under 2 count as 2.
    pub max_piece_s: f64,
    /// Audio that does not fit in `max_piece_s` is cut at a good pause near this many seconds.
    pub target_piece_s: f64,
    /// Whether a long silence is shortened to 2 s inside a piece, rather than ending it. This saves runs of a model
    /// that pays for a whole window however short the piece is.
    pub join_across_silence: bool,
}

impl Default for SegmenterSettings {
    fn default() -> Self {
        Self { max_piece_s: 30.0, target_piece_s: 30.0, join_across_silence: true }
    }
}

/// Turns a 16 kHz stream into pieces of speech. Any chunking of the input gives the same pieces.
///
/// Silence, steady noise, hum and tones give no piece. Music usually counts as speech, since a voice may be under it.
pub struct Segmenter {
    max_len: usize,
    target_len: usize,
    join_across_silence: bool,
    tape: Tape,
    voice: VoiceDetector,
    /// The piece being gathered.
    open: Option<Piece>,
    /// Where in the file the last speech ended, until the silence after it proves long.
    speech_end: Option<usize>,
    ready: VecDeque<Piece>,
    is_finished: bool,
}

impl Segmenter {
    /// A segmenter at the start of a stream.
    pub fn new(settings: SegmenterSettings) -> Self {
        let samples = |seconds: f64| ((seconds * SECOND as f64) as usize).max(SHORTEST_LIMIT);
        let max_len = samples(settings.max_piece_s);
        Self {
            max_len,
            target_len: samples(settings.target_piece_s).min(max_len),
            join_across_silence: settings.join_across_silence,
            tape: Tape::default(),
            voice: VoiceDetector::new(),
            open: None,
            speech_end: None,
            ready: VecDeque::new(),
            is_finished: false,
        }
    }

    /// Takes the next samples. NaN and infinite ones count as zero.
    ///
    /// # Panics
    /// After [`finish`](Self::finish).
    pub fn push(&mut self, samples: &[f32]) {
        assert!(!self.is_finished, "samples were pushed after the end of the stream");
        for chunk in samples.chunks(SECOND) {
            self.tape.push(chunk);
            self.advance();
        }
    }

    /// Ends the stream, which makes the remaining pieces ready.
    pub fn finish(&mut self) {
        self.is_finished = true;
        self.advance();
        self.end_speech();
        self.close_piece();
    }

    /// The next piece that is ready. Call this between pushes to keep memory flat.
    pub fn pop(&mut self) -> Option<Piece> {
        self.ready.pop_front()
    }

    fn advance(&mut self) {
        for speech in self.voice.advance(&self.tape, self.is_finished) {
            self.note_silence_until(speech.start);
            let from = self.speech_end.unwrap_or(speech.start.saturating_sub(MARGIN));
            self.speech_end = Some(speech.end);
            self.copy(from..speech.start, false);
            self.copy(speech, true);
            self.cut_to_length();
        }
        let settled = self.voice.settled();
        self.note_silence_until(settled);
        let needed = self.speech_end.unwrap_or(settled);
        self.tape.release(needed.saturating_sub(MARGIN.max(WARM_UP)));
    }

    fn note_silence_until(&mut self, position: usize) {
        if self.speech_end.is_some_and(|end| position > end + 2 * MARGIN) {
            self.end_speech();
            if !self.join_across_silence {
                self.close_piece();
            }
        }
    }

    fn end_speech(&mut self) {
        if let Some(end) = self.speech_end.take() {
            self.copy(end..end + MARGIN, false);
        }
    }

    fn copy(&mut self, range: Range<usize>, is_speech: bool) {
        let piece = self.open.get_or_insert_with(|| Piece::starting_at(range.start));
        piece.append(range.start, self.tape.get(range), is_speech);
    }

    /// Cuts pieces off the front of the open one until its speech fits.
    fn cut_to_length(&mut self) {
        while let Some(piece) = &mut self.open
            && piece.samples().len() > self.max_len
        {
            let target = self.target_len;
            let nearness = |at: usize| (at.min(target) as f64 / at.max(target) as f64).powi(2);
            let at = cut::at_best_pause(piece, 1..self.max_len, nearness)
                .unwrap_or_else(|| cut::at_quietest(piece, target * 2 / 3..self.max_len));
            let rest = piece.split_off(at);
            self.close_piece();
            self.open = Some(rest);
        }
    }

    fn close_piece(&mut self) {
        if let Some(mut piece) = self.open.take().filter(|piece| !piece.speech().is_empty()) {
            // Only the margin after the last speech can be over the limit, and that is not worth a cut.
            piece.split_off(piece.samples().len().min(self.max_len));
            self.ready.push_back(piece);
        }
    }
}
