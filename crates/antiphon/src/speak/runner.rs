//! Drives narrations through the model and its codec, each in the slot of its index.

use std::{collections::BTreeMap, ops::ControlFlow, time::Instant};

use antiphon_graph::{Call, Input, Segment, Session};
use antiphon_models::VoiceModel;

use super::{SpeakEvent, SpeechReport, narration::Narration};
use crate::{Error, codec::Decoder};

pub(super) struct Runner {
    session: Session,
    decoder: Decoder,
    /// The most rows in a call.
    rows: usize,
}

impl Runner {
    pub fn new(session: Session, decoder: Decoder, rows: usize) -> Self {
        Self { session, decoder, rows }
    }

    pub fn narrate(
        &mut self,
        model: &VoiceModel,
        mut narrations: Vec<Narration>,
        report: &mut dyn FnMut(usize, SpeakEvent) -> ControlFlow<()>,
    ) -> Result<Vec<SpeechReport>, Error> {
        (0..narrations.len()).for_each(|slot| self.decoder.reset_stream(slot));
        loop {
            let mut is_speaking = false;
            for (slot, narration) in narrations.iter_mut().enumerate() {
                is_speaking |= narration.prepare(&mut |event| report(slot, event))?;
            }
            if !is_speaking {
                return Ok(narrations.into_iter().map(|narration| narration.report).collect());
            }
            self.read_long_prompts(model, &mut narrations)?;
            self.draw_frames(model, &mut narrations)?;
            self.decode(model.codebooks, &mut narrations, report)?;
        }
    }

    /// Leaves no narration with more rows to read than a call takes.
    fn read_long_prompts(&mut self, model: &VoiceModel, narrations: &mut [Narration]) -> Result<(), Error> {
        for (slot, narration) in narrations.iter_mut().enumerate() {
            while let Some((segment, rows, _)) = narration.step(slot).filter(|(segment, ..)| segment.len > self.rows) {
                let (start, segments) = (Instant::now(), [Segment { len: self.rows, ..segment }]);
                let input = Input::Values(&rows[..self.rows * model.row_width]);
                self.session.run(&Call::new(model.programs.read, &segments, input))?;
                narration.read(self.rows, start.elapsed());
            }
        }
        Ok(())
    }

    fn draw_frames(&mut self, model: &VoiceModel, narrations: &mut [Narration]) -> Result<(), Error> {
        let (start, mut segments, mut input, mut sampling) = (Instant::now(), Vec::new(), Vec::new(), Vec::new());
        for (segment, rows, settings) in narrations.iter().enumerate().filter_map(|(slot, next)| next.step(slot)) {
            if input.len() + rows.len() <= self.rows * model.row_width {
                segments.push(segment);
                input.extend(rows);
                sampling.extend(settings);
            }
        }
        let call = Call { sampling: &sampling, ..Call::new(model.programs.frame, &segments, Input::Values(&input)) };
        let (frames, time) = (self.session.run(&call)?.choices.chunks(model.codebooks), start.elapsed());
        for (segment, frame) in segments.iter().zip(frames) {
            narrations[segment.slot].read(segment.len, time);
            narrations[segment.slot].advance(frame.iter().map(|choice| choice.token).collect());
        }
        Ok(())
    }

    fn decode(
        &mut self,
        codebooks: usize,
        narrations: &mut [Narration],
        report: &mut dyn FnMut(usize, SpeakEvent) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let start = Instant::now();
        let chunks: Vec<_> =
            narrations.iter().enumerate().filter_map(|(slot, next)| Some((slot, next.chunk()?))).collect();
        let first = chunks.iter().filter(|(slot, _)| narrations[*slot].report.frames == 0);
        let primers = first.map(|&(slot, _)| (slot, narrations[slot].primer()));
        self.decoder.push_streams(&Vec::from_iter(primers), codebooks, |_, _| {})?;
        let mut sounds = BTreeMap::<_, Vec<f32>>::new();
        self.decoder
            .push_streams(&chunks, codebooks, |slot, samples| sounds.entry(slot).or_default().extend(samples))?;
        let time = start.elapsed();
        for (slot, samples) in sounds {
            narrations[slot].report.codec_time += time;
            narrations[slot].hear(&samples, &mut |event| report(slot, event));
        }
        Ok(())
    }
}
