//! Keeps the batch full from the feed, and puts each recording's pieces back together.

use std::{collections::VecDeque, ops::ControlFlow, time::Duration};

use antiphon_graph::CacheKind;

use super::{
    Event, MAX_BATCH, TranscribeOptions, Transcriber, Transcript,
    batch::{Batch, Job},
    feed::{Ending, Feed, Message},
    language::{self, Detector, language_codes},
    outcome::{Outcome, Part},
};
use crate::{Audio, Error, Precision};

/// How long to wait for a piece that would fill the batch, while others could be decoded.
const PATIENCE: Duration = Duration::from_millis(20);

/// How much work suits a device.
struct Appetite {
    slots: usize,
    /// Input values in one call of the encoder, which always takes at least one piece.
    encoder_values: usize,
    readers: usize,
}

impl Appetite {
    fn of(transcriber: &Transcriber) -> Self {
        let model = &transcriber.model;
        let fixed = model.graph.caches().iter().filter(|cache| cache.kind == CacheKind::Fixed);
        let values: usize = fixed.map(|cache| 2 * cache.heads.key_value * cache.heads.dim * model.alignment.span).sum();
        if transcriber.on_cpu() {
            // One piece already gives the encoder enough rows, and more would only leave the cache.
            let bytes = values * if matches!(transcriber.precision, Precision::Int8 | Precision::Int4) { 1 } else { 4 };
            Self {
                slots: ((256 << 20) / bytes).clamp(4, 8),
                encoder_values: 0,
                readers: transcriber.threads.div_ceil(4),
            }
        } else {
            let budget = transcriber.device.memory_bytes.map_or(1 << 30, |bytes| bytes as usize / 4);
            Self { slots: (budget / (4 * values)).clamp(1, 64), encoder_values: 3 << 20, readers: transcriber.threads }
        }
    }
}

/// A recording that has not been reported yet.
#[derive(Default)]
struct Recording {
    parts: Vec<Part>,
    /// Pieces that are waiting or in a slot.
    open: usize,
    ending: Option<Result<Ending, Error>>,
    detector: Detector,
    done: f64,
    total: Option<f64>,
}

pub struct Scheduler<'a> {
    transcriber: &'a mut Transcriber,
    options: &'a TranscribeOptions,
    language: Option<usize>,
    feed: Feed,
    encoder_values: usize,
    /// Inputs in all, those read to their end, and those reported.
    inputs: usize,
    read: usize,
    reported: usize,
    /// From input `reported` on.
    recordings: VecDeque<Recording>,
    waiting: VecDeque<Job>,
    batch: Batch,
    /// Whether the last wait for the feed was in vain, as it is for a live pipe.
    starved: bool,
}

impl<'a> Scheduler<'a> {
    pub fn new(
        transcriber: &'a mut Transcriber,
        inputs: Vec<Audio>,
        options: &'a TranscribeOptions,
    ) -> Result<Self, Error> {
        let (language, appetite) = (language::requested(&transcriber.model, options)?, Appetite::of(transcriber));
        let slots = options.batch.unwrap_or(appetite.slots);
        if !(1..=MAX_BATCH).contains(&slots) {
            return Err(Error::Options(format!("the batch must be from 1 to {MAX_BATCH}, not {slots}")));
        }
        Ok(Self {
            inputs: inputs.len(),
            feed: Feed::start(inputs, &transcriber.model, options.whole, appetite.readers)?,
            transcriber,
            options,
            language,
            encoder_values: appetite.encoder_values,
            read: 0,
            reported: 0,
            recordings: VecDeque::new(),
            waiting: VecDeque::new(),
            batch: Batch::new(slots),
            starved: false,
        })
    }

    pub fn run(mut self, report: &mut dyn FnMut(Event) -> ControlFlow<()>) -> Result<(), Error> {
        while self.reported < self.inputs {
            let jobs = self.gather();
            if !jobs.is_empty() {
                let (recordings, first) = (&mut self.recordings, self.reported);
                self.batch.admit(self.transcriber, self.options, jobs, |input, prompts, logits, seconds| {
                    recordings[input - first].detector.hear(prompts, logits, seconds)
                })?;
                continue;
            }
            for (input, outcome) in self.batch.step(self.transcriber, self.options)? {
                if report(self.settle(input, outcome)).is_break() {
                    return Ok(());
                }
            }
            while let Some(finished) = self.next_finished() {
                if report(finished).is_break() {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Files a piece's text or queues its replacements, and returns the progress.
    fn settle(&mut self, input: usize, outcome: Outcome) -> Event {
        let recording = &mut self.recordings[input - self.reported];
        recording.open -= 1;
        match outcome {
            Outcome::Heard(part) => {
                recording.done = recording.done.max(part.end);
                recording.parts.push(part);
            }
            Outcome::Again(jobs) => {
                recording.open += jobs.len();
                jobs.into_iter().rev().for_each(|job| self.waiting.push_front(job));
            }
        }
        Event::Progress { input, done: recording.done, total: recording.total }
    }

    fn next_finished(&mut self) -> Option<Event> {
        if !self.has_finished() {
            return None;
        }
        let Recording { mut parts, ending, .. } = self.recordings.pop_front()?;
        let result = ending?.map(|Ending { seconds, warnings }| {
            let codes = language_codes(&self.transcriber.model);
            let (mut transcript, mut spoken) = (Transcript::new(seconds, warnings), vec![0.0; codes.len()]);
            parts.sort_by(|a, b| a.start.total_cmp(&b.start));
            for part in parts {
                transcript.push(&part.words, self.options.timestamps);
                transcript.tokens += part.tokens;
                spoken[part.language] += part.tokens as f32;
            }
            transcript.language =
                language::likeliest(&spoken).filter(|_| !transcript.text.is_empty()).map(|at| codes[at].into());
            transcript
        });
        self.reported += 1;
        Some(Event::Finished { input: self.reported - 1, result })
    }

    fn recording(&mut self, input: usize) -> &mut Recording {
        if self.recordings.len() <= input - self.reported {
            self.recordings.push_back(Recording::default());
        }
        &mut self.recordings[input - self.reported]
    }

    fn has_finished(&self) -> bool {
        self.recordings.front().is_some_and(|recording| recording.open == 0 && recording.ending.is_some())
    }

    /// Pieces for one call of the encoder.
    fn gather(&mut self) -> Vec<Job> {
        let (mut jobs, mut values) = (Vec::<Job>::new(), 0);
        while jobs.len() < self.batch.free() && values <= self.encoder_values {
            if let Some(job) = self.waiting.pop_front() {
                values += job.work.features().len();
                jobs.push(job);
            } else if !self.receive(jobs.is_empty() && self.batch.is_empty()) {
                break;
            }
        }
        jobs
    }

    /// Takes one message from the feed, if one comes soon enough.
    fn receive(&mut self, idle: bool) -> bool {
        if self.read == self.inputs || self.has_finished() {
            return false;
        }
        let patience = match (idle, self.starved) {
            (true, _) => Duration::MAX,
            (false, true) => Duration::ZERO,
            (false, false) => PATIENCE,
        };
        let (input, message) = (self.read, self.feed.next(patience));
        self.starved = message.is_none();
        match message {
            Some(Message::Piece(work, total)) => {
                self.recording(input).total = total;
                self.recording(input).open += 1;
                self.waiting.push_back(Job { input, work, language: self.language, doubted: false });
            }
            Some(Message::End(ending)) => {
                self.recording(input).ending = Some(ending);
                self.read += 1;
            }
            None => {}
        }
        !self.starved
    }
}
