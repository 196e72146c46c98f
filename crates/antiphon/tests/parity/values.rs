//! Logits, choices and routes against those of transformers and peft.

use antiphon_graph::{Precision, conformance::relative_error};

use crate::{
    backends::{Backend, all_logits, run},
    fixture::{Fixture, Form},
    gguf::Types,
};

/// The tokens at the end of a text that are fed one at a time.
const STEPS: usize = 5;

pub fn check(what: &str, error: f64, most: f64) {
    println!("{what}: {error:.1e}");
    assert!(error < most, "{what} is off by {error:.1e}");
}

#[test]
fn every_form_gives_the_logits_of_transformers_and_peft() {
    let (backends, _turn) = Backend::all();
    for fixture in Fixture::all() {
        for form in fixture.forms() {
            let files = fixture.write(form);
            let (model, tokens) = (files.describe().unwrap(), &fixture.tokens);
            for backend in &backends {
                let what = format!("{} as {form:?} on {}", fixture.name, backend.name());
                let session = &mut backend.load(&model, Precision::F32);
                // All are attached at once, and none may affect a call that does not name it.
                let adapter_files: Vec<_> =
                    fixture.adapters.iter().map(|adapter| fixture.write_adapter(adapter, form)).collect();
                let attach = |path| session.attach(&model.adapter(path).unwrap()).unwrap();
                let ids: Vec<_> = adapter_files.iter().map(|files| &*files.path).map(attach).collect();
                check(&what, fixture.logits.error(&all_logits(session, &model, None, tokens)), 1e-4);
                for (adapter, id) in fixture.adapters.iter().zip(ids) {
                    let logits = all_logits(session, &model, Some(id), tokens);
                    check(&format!("{what} with {id:?}"), adapter.logits.error(&logits), 1e-4);
                    assert!(fixture.logits.error(&logits) > 0.05, "{what}: {id:?} does too little to be a test");
                    session.detach(id);
                }
            }
        }
    }
}

#[test]
fn steps_choose_the_tokens_and_experts_that_transformers_does() {
    let (backends, _turn) = Backend::all();
    for fixture in Fixture::all() {
        let files = fixture.write(Form::Saved);
        let (model, tokens) = (files.describe().unwrap(), &fixture.tokens);
        for backend in &backends {
            let (session, what) =
                (&mut backend.load(&model, Precision::F32), format!("{} on {}", fixture.name, backend.name()));
            let mut position = 0;
            for end in tokens.len() - STEPS..=tokens.len() {
                let outputs = run(session, model.programs.generate, None, &[(0, position, &tokens[position..end])]);
                assert_eq!(outputs.choices[0].token, fixture.choices[end - 1], "{what}, after {end} tokens");
                position = end;
            }
            let mut traced = run(session, model.programs.trace, None, &[(0, 0, tokens)]);
            assert_eq!(Some(&traced.choices[0].token), fixture.choices.last(), "{what}");
            let routes = traced.values.pop().map_or(Vec::new(), |routes| {
                let chosen = fixture.size("num_experts_per_tok");
                routes.chunks(chosen).step_by(2).flatten().copied().collect()
            });
            assert_eq!(routes, fixture.last_routes, "{what}");
        }
    }
}

/// The middle one of the rows' errors. Rounding can tip a router, which changes a few rows entirely.
fn median_error(found: &[f32], expected: &[f32], width: usize) -> f64 {
    let mut errors: Vec<_> =
        found.chunks(width).zip(expected.chunks(width)).map(|(a, b)| relative_error(a, b)).collect();
    errors.sort_by(f64::total_cmp);
    if errors.iter().all(|error| error.is_finite()) { errors[errors.len() / 2] } else { f64::INFINITY }
}

#[test]
fn quantised_files_run_as_the_interpreter_reads_them_with_adapters_too() {
    let (backends, _turn) = Backend::all();
    for fixture in ["qwen3.5", "qwen3.5-moe", "llama3"].map(Fixture::named) {
        let form = Form::Gguf(Types::Mixed);
        let (files, adapter_files) = (fixture.write(form), fixture.write_adapter(&fixture.adapters[0], form));
        let model = files.describe().unwrap();
        let adapter = model.adapter(&adapter_files.path).unwrap();
        let logits = |backend: &Backend, precision| {
            let session = &mut backend.load(&model, precision);
            [None, Some(session.attach(&adapter).unwrap())].map(|id| all_logits(session, &model, id, &fixture.tokens))
        };
        let exact = logits(&Backend::Interpreter, Precision::F32);
        for backend in backends.iter().filter(|backend| !matches!(backend, Backend::Interpreter)) {
            for (precision, most) in [(Precision::F32, 1e-4), (Precision::Int8, 0.1)] {
                for (found, expected) in logits(backend, precision).iter().zip(&exact) {
                    let what = format!("{} in {precision:?} on {}", fixture.name, backend.name());
                    check(&what, median_error(found, expected, model.vocabulary), most);
                }
            }
        }
    }
}

/// Scaling activations by the row, or holding them in f16, would lose a whole MLP of this fixture. A backend may
/// lose half as much again as the same rounding does in transformers, since AVX2 gives up a third of a bit.
#[test]
fn outlier_channels_survive_rounding() {
    let (backends, _turn) = Backend::all();
    let fixture = Fixture::named("outliers");
    let files = fixture.write(Form::Saved);
    let model = files.describe().unwrap();
    for backend in &backends {
        for (precision, rounding) in [(Precision::Bf16, "bf16"), (Precision::Int8, "int8")] {
            let most = 1.5 * fixture.rounding_errors[rounding];
            assert!(most < fixture.rounding_errors["int8 by row"] / 2.0, "the fixture cannot tell rows from blocks");
            let logits = all_logits(&mut backend.load(&model, precision), &model, None, &fixture.tokens);
            check(&format!("{precision:?} on {}", backend.name()), fixture.logits.error(&logits), most);
        }
    }
}
