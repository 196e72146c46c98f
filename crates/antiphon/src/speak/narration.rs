//! The state of one text as it is spoken. It says what to run next and takes the results, and never touches the model
//! or the codec, so any number of them can share a call.

use std::{
    mem::replace,
    ops::ControlFlow,
    time::{Duration, Instant},
};

use antiphon_graph::{Sampling, Segment};
use antiphon_models::Utterance;
use antiphon_text::Splitter;

use super::{
    Cut, SpeakEvent, SpeakOptions, SpeechReport,
    guard::Guard,
    prompt::{Models, Prompter},
};
use crate::Error;

/// The codec gets a piece's first frame alone, and then twice as many each time, up to this.
const LARGEST_CHUNK: usize = 8;
/// A piece that ends before its first frame is drawn again, with another seed.
const TRIES: usize = 3;
/// Stands in for every code of the frame that would end a benchmark's piece.
const FILLER: u32 = 1;

pub(super) type Text<'a> = Box<dyn Iterator<Item = String> + 'a>;
pub(super) type Listener<'a> = &'a mut dyn FnMut(SpeakEvent) -> ControlFlow<()>;

pub(super) struct Narration<'a> {
    models: &'a Models,
    exact_frames: Option<usize>,
    prompter: Prompter<'a>,
    /// `None` after its end.
    text: Option<Text<'a>>,
    splitter: Splitter,
    seeds: fastrand::Rng,
    piece: Option<Piece>,
    /// The rows of the last prompt, with which the model's state begins.
    last_prompt: Vec<f32>,
    /// When the first piece was whole.
    start: Option<Instant>,
    pub report: SpeechReport,
}

struct Piece {
    text: String,
    tries: usize,
    utterance: Utterance,
    /// The rows that the model's state has taken in.
    position: usize,
    guard: Guard,
    /// Frame by frame.
    codes: Vec<u32>,
    /// How many of them the codec has had.
    decoded: usize,
    /// The frames that it gets next.
    chunk: usize,
    /// Set when the model has no more to add.
    end: Option<Result<(), Cut>>,
}

impl<'a> Narration<'a> {
    pub fn new(models: &'a Models, options: &'a SpeakOptions, text: Text<'a>) -> Result<Self, Error> {
        // Short enough to copy, and for any reader of JSON to keep exactly.
        let seed = options.seed.unwrap_or_else(|| fastrand::u32(..).into());
        Ok(Self {
            models,
            exact_frames: options.exact_frames,
            prompter: Prompter::new(models, options)?,
            text: Some(text),
            splitter: Splitter::default(),
            seeds: fastrand::Rng::with_seed(seed),
            piece: None,
            last_prompt: Vec::new(),
            start: None,
            report: SpeechReport { seed, ..SpeechReport::default() },
        })
    }

    /// Frames that the codec should decode, unheard, before the first.
    pub fn primer(&self) -> &'a [u32] {
        self.prompter.primer()
    }

    /// Begins the next piece if the last is over, waiting for its text if need be. False when all has been said.
    pub fn prepare(&mut self, tell: Listener) -> Result<bool, Error> {
        if let Some(Piece { text, tries, codes, end, .. }) = self.piece.take_if(|piece| piece.is_over()) {
            match end {
                Some(Err(Cut::Empty)) if tries < TRIES => self.begin(text, tries + 1)?,
                Some(Err(cut)) => {
                    self.report.cuts += 1;
                    self.tell(SpeakEvent::Cut(&text, cut), tell);
                }
                _ => self.prompter.remember(text, codes),
            }
        }
        if self.piece.is_none()
            && !self.report.is_cancelled
            && let Some(text) = self.next_text()
        {
            self.start.get_or_insert_with(Instant::now);
            self.report.pieces += 1;
            self.begin(text.clone(), 1)?;
            self.tell(SpeakEvent::Text(&text), tell);
        }
        Ok(self.piece.is_some())
    }

    fn next_text(&mut self) -> Option<String> {
        loop {
            if let Some(piece) = self.splitter.pop() {
                return Some(piece);
            }
            match self.text.as_mut()?.next() {
                Some(part) => self.splitter.push(&part),
                None => {
                    self.text = None;
                    self.splitter.finish();
                }
            }
        }
    }

    fn begin(&mut self, text: String, tries: usize) -> Result<(), Error> {
        let guard = Guard::new(&text, self.models.frames_per_second());
        let frames = self.exact_frames.unwrap_or(guard.most_frames);
        let utterance = self.prompter.utterance(&text, frames, self.seeds.u64(..))?;
        let (width, before) = (self.models.voice.row_width, replace(&mut self.last_prompt, utterance.rows().into()));
        let shared = before.chunks(width).zip(utterance.rows().chunks(width)).take_while(|(a, b)| a == b).count();
        // The last row is always run, for the frame that follows it.
        let position = shared.min(utterance.end() - 1);
        self.report.longest_prompt = self.report.longest_prompt.max(utterance.end());
        self.piece =
            Some(Piece { text, tries, utterance, position, guard, codes: Vec::new(), decoded: 0, chunk: 1, end: None });
        Ok(())
    }

    /// The rows that the model must read before the next frame, and how to draw that frame.
    pub fn step(&self, slot: usize) -> Option<(Segment, &[f32], [Sampling<'_>; 2])> {
        let Piece { utterance, position, .. } = self.piece.as_ref().filter(|piece| piece.end.is_none())?;
        let rows = &utterance.rows()[(position - utterance.position()) * self.models.voice.row_width..];
        Some((Segment { slot, position: *position, len: utterance.end() - position }, rows, utterance.sampling()))
    }

    /// Notes that the model read the first `rows` of a [`step`](Self::step), in `time`.
    pub fn read(&mut self, rows: usize, time: Duration) {
        let Some(piece) = &mut self.piece else { return };
        piece.position += rows;
        *(if piece.codes.is_empty() { &mut self.report.prompt_time } else { &mut self.report.frame_time }) += time;
    }

    /// Takes the frame that followed all the rows of a step.
    pub fn advance(&mut self, mut codes: Vec<u32>) {
        let Some(piece) = &mut self.piece else { return };
        let mut is_sound = piece.utterance.advance(&codes);
        if !is_sound && self.exact_frames.is_some() {
            codes.fill(FILLER);
            is_sound = piece.utterance.advance(&codes);
        }
        if !is_sound {
            piece.end = Some(if piece.codes.is_empty() { Err(Cut::Empty) } else { Ok(()) });
            return;
        }
        piece.codes.extend(codes);
        let (frames, is_full) = (piece.utterance.frames(), piece.utterance.end() > self.models.voice.context);
        let end = match self.exact_frames {
            Some(exact) => (frames == exact).then_some(Ok(())),
            None => piece.guard.verdict(frames).map(Err),
        };
        piece.end = end.or(is_full.then_some(Err(Cut::Context)));
    }

    /// The frames that are due at the codec.
    pub fn chunk(&self) -> Option<&[u32]> {
        let piece = self.piece.as_ref()?;
        let waiting = &piece.codes[piece.decoded..];
        let fewest = if piece.end.is_some() { 1 } else { piece.chunk };
        (waiting.len() >= fewest * self.models.voice.codebooks).then_some(waiting)
    }

    /// Takes the samples of a [`chunk`](Self::chunk).
    pub fn hear(&mut self, samples: &[f32], tell: Listener) {
        let Some(piece) = &mut self.piece else { return };
        (piece.decoded, piece.chunk) = (piece.codes.len(), LARGEST_CHUNK.min(2 * piece.chunk));
        for frame in samples.chunks(self.models.codec.frame_samples) {
            piece.guard.hear(frame);
            self.report.frames += 1;
        }
        self.report.samples += samples.len();
        self.report.first_audio = self.report.first_audio.or(self.start.map(|start| start.elapsed()));
        self.tell(SpeakEvent::Audio(samples), tell);
    }

    fn tell(&mut self, event: SpeakEvent, tell: Listener) {
        if tell(event).is_break() {
            (self.piece, self.report.is_cancelled) = (None, true);
        }
    }
}

impl Piece {
    fn is_over(&self) -> bool {
        self.end.is_some() && self.decoded == self.codes.len()
    }
}
