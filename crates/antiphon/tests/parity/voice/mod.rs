//! CSM and Qwen3-TTS against transformers and `qwen-tts`, and against themselves.
//!
//! The expectations come from `tools/csm_expectations.py` and `tools/qwen3_tts_expectations.py`.
//! `ANTIPHON_PARITY_VOICE` names a fixture for `voice::values::` to check instead of the tiny ones.

mod fixture;
mod invariants;
mod refusals;
mod values;

use antiphon_graph::{Call, Choice, Input, Outputs, ProgramId, Sampling, Segment, Session};
use antiphon_models::{Utterance, VoiceModel, VoiceRequest, VoiceSampling};

use self::fixture::Model;

/// Runs `program` on `(slot, position, rows)` triples, with scratch memory poisoned.
fn run(
    session: &mut Session,
    program: ProgramId,
    width: usize,
    streams: &[(usize, usize, &[f32])],
    sampling: &[Sampling],
) -> Outputs {
    let segments: Vec<_> =
        streams.iter().map(|&(slot, position, rows)| Segment { slot, position, len: rows.len() / width }).collect();
    let rows: Vec<f32> = streams.iter().flat_map(|(_, _, rows)| *rows).copied().collect();
    session.poison().unwrap();
    session.run(&Call { sampling, ..Call::new(program, &segments, Input::Values(&rows)) }).unwrap().clone()
}

/// Runs a program that has no use for positions or settings.
fn run_once(session: &mut Session, program: ProgramId, width: usize, rows: &[f32]) -> Vec<Vec<f32>> {
    run(session, program, width, &[(0, 0, rows)], &[]).values
}

/// The draws of the next frame of an utterance.
fn frame(session: &mut Session, model: &VoiceModel, slot: usize, utterance: &Utterance) -> Vec<Choice> {
    let streams = [(slot, utterance.position(), utterance.rows())];
    run(session, model.programs.frame, model.row_width, &streams, &utterance.sampling()).choices
}

/// The backbone's state before the next frame of an utterance.
fn state(session: &mut Session, model: &VoiceModel, utterance: &Utterance) -> Vec<f32> {
    run(session, model.programs.read, model.row_width, &[(0, utterance.position(), utterance.rows())], &[])
        .values
        .remove(0)
}

fn codes(choices: &[Choice]) -> Vec<u32> {
    choices.iter().map(|choice| choice.token).collect()
}

impl Model {
    fn utterance(&self, request: &VoiceRequest, settings: VoiceSampling, seed: u64) -> Result<Utterance, String> {
        let tokenize = |text: &str| self.tokenizer.encode(text).map_err(|error| error.to_string());
        self.voice.utterance(request, &tokenize, settings, seed).map_err(|error| error.to_string())
    }

    /// Takes the likeliest code that the bans and penalties leave.
    fn greedy(&self, request: &VoiceRequest) -> Utterance {
        let mut settings = self.voice.sampling;
        (settings.first.temperature, settings.rest.temperature) = (0.0, 0.0);
        self.utterance(request, settings, 0).unwrap()
    }
}
