//! How a text is cut, what shares its batch and what its slot held before make no difference. DeltaNet's forms for
//! one token and for many add in different orders, so results are equal only to rounding.

use antiphon_graph::{Precision, conformance::relative_error};

use crate::{
    backends::{Backend, all_logits, run},
    fixture::{Fixture, Form},
};

const STREAMS: usize = 3;

fn random_text(rng: &mut fastrand::Rng, vocabulary: usize) -> Vec<u32> {
    (0..rng.usize(2..150)).map(|_| rng.u32(..vocabulary as u32)).collect()
}

#[test]
fn chunks_batches_and_reused_slots_change_nothing() {
    let (backends, _turn) = Backend::all();
    for fixture in ["qwen3.5", "qwen3.5-moe", "llama3", "qwen3"].map(Fixture::named) {
        let (files, adapter_files) =
            (fixture.write(Form::Saved), fixture.write_adapter(&fixture.adapters[0], Form::Saved));
        let model = files.describe().unwrap();
        let (adapter, width) = (model.adapter(&adapter_files.path).unwrap(), model.vocabulary);
        for backend in &backends {
            let (mut session, mut slots) = (backend.load(&model, Precision::F32), [0, 1, 2, 5]);
            let attached = session.attach(&adapter).unwrap();
            for seed in 0..3 {
                let (rng, id) = (&mut fastrand::Rng::with_seed(seed), (seed == 1).then_some(attached));
                let texts: [_; STREAMS] = std::array::from_fn(|_| random_text(rng, width));
                let whole = texts.each_ref().map(|text| {
                    let mut fresh = Backend::Interpreter.load(&model, Precision::F32);
                    let id = id.map(|_| fresh.attach(&adapter).unwrap());
                    all_logits(&mut fresh, &model, id, text)
                });
                rng.shuffle(&mut slots);
                let mut positions = [0; STREAMS];
                while (0..STREAMS).any(|stream| positions[stream] < texts[stream].len()) {
                    let (longest, mut batch, mut expected) = ([1, 8, 100][rng.usize(..3)], Vec::new(), Vec::new());
                    for (stream, position) in positions.iter_mut().enumerate() {
                        let end = texts[stream].len().min(*position + rng.usize(1..=longest));
                        if end > *position {
                            batch.push((slots[stream], *position, &texts[stream][*position..end]));
                            expected.extend(&whole[stream][(end - 1) * width..][..width]);
                            *position = end;
                        }
                    }
                    let error =
                        relative_error(&run(&mut session, model.programs.logits, id, &batch).values[0], &expected);
                    assert!(error < 1e-4, "{} on {}, seed {seed}: {error:.1e}", fixture.name, backend.name());
                }
            }
        }
    }
}

#[test]
fn a_rewound_slot_goes_on_as_if_nothing_had_followed() {
    let (backends, _turn) = Backend::all();
    for fixture in ["qwen3.5", "llama3"].map(Fixture::named) {
        let files = fixture.write(Form::Saved);
        let model = files.describe().unwrap();
        for backend in &backends {
            let session = &mut backend.load(&model, Precision::F32);
            for seed in 0..3 {
                let rng = &mut fastrand::Rng::with_seed(seed);
                let (cut, detour) = (rng.usize(1..fixture.tokens.len()), random_text(rng, model.vocabulary));
                let (before, after) = fixture.tokens.split_at(cut);
                let mut logits = all_logits(session, &model, None, before);
                session.save(0).unwrap();
                run(session, model.programs.generate, None, &[(0, cut, &detour)]);
                assert_eq!(session.rewind(0, cut).unwrap(), cut);
                logits.extend(&run(session, model.programs.all_logits, None, &[(0, cut, after)]).values[0]);
                let error = fixture.logits.error(&logits);
                assert!(error < 1e-4, "{} on {}, seed {seed}: {error:.1e}", fixture.name, backend.name());
            }
        }
    }
}
