//! Ways of running a speech model that must all give the same frames.

use antiphon::{Device, Engine};
use antiphon_graph::{Choice, Precision, Session, conformance::relative_error};
use antiphon_models::{Turn, Utterance, VoiceRequest};

use super::{
    codes,
    fixture::{Fixture, Model},
    frame, run, state,
};
use crate::backends::Backend;

const FRAMES: usize = 4;

/// Prompts of different lengths and seeds, with the model's own sampling.
fn utterances(model: &Model) -> Vec<Utterance> {
    let mut rng = fastrand::Rng::with_seed(1);
    let utterance = |seed| {
        let text: String = (0..rng.usize(1..40)).map(|_| rng.alphabetic()).collect();
        let heard: Vec<_> = (0..rng.usize(0..6) * model.voice.codebooks).map(|_| rng.u32(..64)).collect();
        let vector = model.voice.abilities.speaker_vector.map(|width| Vec::from_iter((0..width).map(|_| rng.f32())));
        let turns = [Turn { speaker: 1, text: "Before.", codes: &heard }];
        let request =
            VoiceRequest { text: &text, turns: &turns, speaker_vector: vector.as_deref(), ..Default::default() };
        model.utterance(&request, model.voice.sampling, seed).unwrap()
    };
    (0..5).map(utterance).collect()
}

/// A frame that ends an utterance is drawn again and again, which does as well for a comparison.
fn speak(session: &mut Session, model: &Model, slot: usize, mut utterance: Utterance) -> Vec<Vec<Choice>> {
    let next = |_| {
        let choices = frame(session, &model.voice, slot, &utterance);
        utterance.advance(&codes(&choices));
        choices
    };
    (0..FRAMES).map(next).collect()
}

fn assert_same(found: &[Choice], expected: &[Choice], what: &str) {
    assert_eq!(codes(found), codes(expected), "{what}");
    let [found, expected] =
        [found, expected].map(|all| Vec::from_iter(all.iter().map(|choice| choice.log_probability)));
    assert!(relative_error(&found, &expected) < 1e-4, "{what}");
}

#[test]
fn chunks_batches_and_reused_slots_draw_what_the_interpreter_does_alone() {
    let (backends, _turn) = Backend::all();
    for name in ["csm", "qwen3-tts-custom", "qwen3-tts-base"] {
        let model = Fixture::named(name).released();
        let (voice, prompts) = (&model.voice, utterances(&model));
        let fresh = || Backend::Interpreter.load_graph(&voice.graph, Precision::F32);
        let alone: Vec<_> = prompts.iter().map(|prompt| speak(&mut fresh(), &model, 0, prompt.clone())).collect();
        for backend in &backends {
            let (session, what) =
                (&mut backend.load_graph(&voice.graph, Precision::F32), format!("{name} on {}", backend.name()));
            let mut rng = fastrand::Rng::with_seed(2);
            for (prompt, alone) in prompts.iter().zip(&alone) {
                assert_same(
                    &speak(session, &model, 2, prompt.clone()).concat(),
                    &alone.concat(),
                    &format!("{what}, reused"),
                );

                let (mut position, width) = (0, voice.row_width);
                while let Some(end) = Some(position + rng.usize(1..12)).filter(|&end| end < prompt.end()) {
                    run(
                        session,
                        voice.programs.read,
                        width,
                        &[(1, position, &prompt.rows()[position * width..end * width])],
                        &[],
                    );
                    position = end;
                }
                let rest = [(1, position, &prompt.rows()[position * width..])];
                let found = run(session, voice.programs.frame, width, &rest, &prompt.sampling());
                assert_same(&found.choices, &alone[0], &format!("{what}, in chunks"));
            }

            // Each stream joins a step after the one before, so prompts and frames share calls.
            let mut streams = prompts.clone();
            for step in 0..prompts.len() + FRAMES - 1 {
                let slots = (step + 1).saturating_sub(FRAMES)..prompts.len().min(step + 1);
                let rows: Vec<_> =
                    slots.clone().map(|slot| (slot, streams[slot].position(), streams[slot].rows())).collect();
                let sampling: Vec<_> = slots.clone().flat_map(|slot| streams[slot].sampling()).collect();
                let found = run(session, voice.programs.frame, voice.row_width, &rows, &sampling);
                for (slot, choices) in slots.zip(found.choices.chunks(voice.codebooks)) {
                    assert_same(choices, &alone[slot][step - slot], &format!("{what}, in a batch"));
                    streams[slot].advance(&codes(choices));
                }
            }
        }
    }
}

#[test]
fn the_library_steps_through_the_frame_that_one_run_draws() {
    let (_, _turn) = Backend::all();
    for name in ["csm", "csm-untied", "qwen3-tts-custom", "qwen3-tts-base"] {
        let model = Fixture::named(name).released();
        let engine = Engine::default().device(Device::Cpu).precision(antiphon::Precision::F32);
        let mut depth = engine.depth_decoder(model.files.path.to_str().unwrap()).unwrap();
        let (voice, session) = (&model.voice, &mut Backend::Interpreter.load_graph(&model.voice.graph, Precision::F32));
        let mut utterance = model.greedy(&VoiceRequest { text: "One at a time.", ..Default::default() });
        for _ in 0..FRAMES {
            // The defaults have no ban or penalty.
            let rows = [(0, utterance.position(), utterance.rows())];
            let expected = run(session, voice.programs.frame, voice.row_width, &rows, &[]).choices;
            depth.begin(&state(session, voice, &utterance)).unwrap();
            let mut found = Vec::new();
            for codebook in 0..depth.codebooks() {
                let mut logits = depth.logits().unwrap().to_vec();
                depth.suppressed(codebook).iter().for_each(|&code| logits[code as usize] = f32::NEG_INFINITY);
                let (token, top) = (0..).zip(logits.iter().copied()).max_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
                found.push(Choice {
                    token,
                    log_probability: -logits.iter().map(|logit| (logit - top).exp()).sum::<f32>().ln(),
                });
                depth.push(token).unwrap();
            }
            assert_same(&found, &expected, name);
            assert_eq!(depth.finish().unwrap(), codes(&expected));
            utterance.advance(&codes(&expected));
        }

        let tables = model.checkpoint.requested();
        let row = |table: &str, index: usize| {
            model.checkpoint.get(table, &tables[table]).unwrap().to_vec()[index * depth.width()..][..depth.width()]
                .to_vec()
        };
        let frame = [3, 0, 63, 17, 40];
        let embed = |(k, &code): (usize, &u32)| match k {
            _ if name.starts_with("csm") => {
                row("backbone_model.embed_tokens.embed_audio_tokens.weight", 67 * k + code as usize)
            }
            0 => row("talker.model.codec_embedding.weight", code as usize),
            _ => row(&format!("talker.code_predictor.model.codec_embedding.{}.weight", k - 1), code as usize),
        };
        let sum = frame.iter().enumerate().map(embed).reduce(|a, b| a.iter().zip(b).map(|(a, b)| a + b).collect());
        assert!(relative_error(&depth.compose(&frame).unwrap(), &sum.unwrap()) < 1e-6, "{name}");
    }
}

#[test]
fn csm_ends_only_on_a_frame_that_is_all_zeros() {
    let model = Fixture::named("csm").released();
    let mut utterance = model.greedy(&VoiceRequest { text: "Hello.", ..Default::default() });
    assert!(utterance.advance(&[0, 1, 1, 1, 1]) && utterance.advance(&[0, 0, 0, 0, 1]));
    assert!(!utterance.advance(&[0; 5]) && utterance.frames() == 2);
}
