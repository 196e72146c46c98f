//! Codes, logits and samples against those of the references.

use antiphon_graph::{Precision, Session, conformance::relative_error};
use antiphon_models::{DepthModel, Family, TextLayout, Turn, Utterance, VoiceRequest};
use antiphon_weights::Tensor;

use super::{
    codes,
    fixture::{Case, Fixture, Model},
    frame, run_once, state,
};
use crate::{backends::Backend, values::check};

fn floats(codes: &[u32]) -> Vec<f32> {
    codes.iter().map(|&code| code as f32).collect()
}

/// Each case's prompt, and the codes that the codec must decode before its speech.
fn prompts(fixture: &Fixture, model: &Model, backend: &Backend) -> Vec<(Utterance, Vec<u32>)> {
    let encoder = &mut backend.load_graph(&model.encoder.graph, Precision::F32);
    let prompt = |case: &Case| {
        let (mut heard, mut vector) = (Vec::new(), None);
        for turn in &case.turns {
            let shape = [turn.frames * model.encoder.frame_samples];
            let samples = Tensor::seeded(fixture.seed, &format!("{}.bias", turn.text), &shape).to_vec();
            let codebooks = run_once(encoder, model.encoder.program, 1, &samples);
            let frames = (0..turn.frames).flat_map(|at| codebooks.iter().map(move |codes| codes[at] as u32));
            heard.push(Vec::from_iter(frames));
            vector = model.speaker.as_ref().map(|speaker| {
                let session = &mut backend.load_graph(&speaker.graph, Precision::F32);
                run_once(session, speaker.program, speaker.bins, &speaker.features(&samples)).remove(0)
            });
        }
        heard.retain(|_| !case.vector_only);
        let turns =
            case.turns.iter().zip(&heard).map(|(turn, codes)| Turn { speaker: turn.speaker, text: &turn.text, codes });
        let request = VoiceRequest {
            text: &case.text,
            speaker: case.speaker.as_deref(),
            language: case.language.as_deref(),
            instruction: case.instruction.as_deref(),
            speaker_vector: vector.as_deref(),
            turns: &Vec::from_iter(turns),
            layout: case
                .layout
                .as_ref()
                .map(|name| if name == "whole" { TextLayout::Whole } else { TextLayout::Streamed }),
        };
        (model.greedy(&request), if model.voice.family == Family::Csm { Vec::new() } else { heard.concat() })
    };
    fixture.cases.iter().map(prompt).collect()
}

/// The logits of every step, with the case's own codes taken.
fn logits(
    sessions: &mut [Session; 2],
    model: &Model,
    depth: &DepthModel,
    mut utterance: Utterance,
    case: &Case,
) -> Vec<f32> {
    let mut logits = Vec::new();
    for frame in case.codes.chunks(model.voice.codebooks) {
        let state = state(&mut sessions[0], &model.voice, &utterance);
        for (&step, before) in depth.programs.steps.iter().zip([-1.0].into_iter().chain(floats(frame))) {
            logits.append(&mut run_once(&mut sessions[1], step, depth.width + 1, &[&state[..], &[before]].concat())[0]);
        }
        assert!(utterance.advance(frame));
    }
    logits
}

#[test]
fn text_becomes_the_codes_logits_and_samples_of_the_references() {
    let (backends, _turn) = Backend::all();
    for fixture in Fixture::all() {
        for (form, model) in
            ["released", "saved"].into_iter().zip([Some(fixture.released()), fixture.saved()].into_iter().flatten())
        {
            let (voice, depth) = (&model.voice, DepthModel::describe(&model.files.path, &model.checkpoint).unwrap());
            for backend in &backends {
                let prompts = prompts(&fixture, &model, backend);
                let mut sessions = [&voice.graph, &depth.graph].map(|graph| backend.load_graph(graph, Precision::F32));
                let decoder = &mut backend.load_graph(&model.decoder.graph, Precision::F32);
                for (index, (case, (prompt, unheard))) in fixture.cases.iter().zip(prompts).enumerate() {
                    let what = format!("{} as {form}, case {index}, on {}", fixture.name, backend.name());
                    let (mut utterance, mut spoken, mut chances) = (prompt.clone(), Vec::new(), Vec::new());
                    while utterance.frames() < fixture.frames {
                        let choices = frame(&mut sessions[0], voice, 0, &utterance);
                        if !utterance.advance(&codes(&choices)) {
                            break;
                        }
                        spoken.extend(codes(&choices));
                        chances.push(choices[0].log_probability);
                    }
                    assert_eq!(spoken, case.codes, "{what}");
                    check(&format!("{what}: chances"), relative_error(&chances, &case.first_log_probabilities), 1e-4);
                    let logits = logits(&mut sessions, &model, &depth, prompt, case);
                    check(&format!("{what}: logits"), case.logits.error(&logits), 1e-4);

                    let all = floats(&[&unheard[..], &spoken].concat());
                    let samples = run_once(decoder, model.decoder.program, voice.codebooks, &all).remove(0);
                    let (start, peak) =
                        (unheard.len() / voice.codebooks * model.decoder.frame_samples, model.decoder.peak);
                    let samples: Vec<_> = samples[start..].iter().map(|sample| sample.clamp(-peak, peak)).collect();
                    check(&format!("{what}: samples"), case.samples.error(&samples), 1e-4);
                }
            }
        }
    }
}

/// The bounds are those of [`crate::values`]' test of the same name.
#[test]
fn outlier_channels_survive_rounding() {
    let (backends, _turn) = Backend::all();
    let fixture = Fixture::named("qwen3-tts-outliers");
    let (model, case) = (fixture.released(), &fixture.cases[0]);
    let depth = DepthModel::describe(&model.files.path, &model.checkpoint).unwrap();
    for backend in &backends {
        let prompt = prompts(&fixture, &model, backend).remove(0).0;
        for (precision, rounding) in [(Precision::Bf16, "bf16"), (Precision::Int8, "int8")] {
            let most = 1.5 * fixture.rounding_errors[rounding];
            assert!(most < fixture.rounding_errors["int8 by row"] / 2.0, "the fixture cannot tell rows from blocks");
            let mut sessions = [&model.voice.graph, &depth.graph].map(|graph| backend.load_graph(graph, precision));
            let logits = logits(&mut sessions, &model, &depth, prompt.clone(), case);
            check(&format!("{precision:?} on {}", backend.name()), case.logits.error(&logits), most);
        }
    }
}
