//! Each family against transformers, against its released layout, and against itself in other batches and chunks.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use antiphon_cpu::InstructionSet;
use antiphon_graph::{
    Call, Input, Interpreter, Outputs, Plan, Precision, ProgramId, Segment, Session, conformance::relative_error,
};
use antiphon_models::{Family, Recognizer};
use antiphon_weights::{Checkpoint, Tensor, read_json};
use serde::Deserialize;

/// Written by `tools/expectations.py`.
#[derive(Deserialize)]
struct Expected {
    seed: u64,
    samples: usize,
    prompt_len: usize,
    tokens: Vec<u32>,
    choices: Vec<u32>,
    hidden: Thinned,
    logits: Thinned,
    last_head: Thinned,
}

#[derive(Deserialize)]
struct Thinned {
    step: usize,
    values: Vec<f32>,
}

impl Thinned {
    fn check(&self, found: &[f32], what: &str) {
        let error = relative_error(&found.iter().copied().step_by(self.step).collect::<Vec<_>>(), &self.values);
        println!("{what}: {error:.1e}");
        assert!(error < 1e-4, "{what} is off by {error:.1e}");
    }
}

fn data() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data")
}

fn folders(parent: &Path) -> Vec<PathBuf> {
    fs::read_dir(parent).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn describe(folder: &Path, checkpoint: &Checkpoint) -> Result<Recognizer, antiphon_models::Error> {
    Family::of(folder)?.recognizer(folder, checkpoint)
}

fn on_cpu(model: &Recognizer, precision: Precision, threads: usize) -> Session {
    Session::new(&model.graph, InstructionSet::best().load(&Plan::new(&model.graph), precision, threads).unwrap())
}

fn features(model: &Recognizer, seed: u64, samples: usize) -> Vec<f32> {
    model.front_end.extractor().rows(&Tensor::seeded(seed, "audio.bias", &[samples]).to_vec()).into()
}

/// Runs `program` on `(slot, features)` pairs.
fn hear(session: &mut Session, model: &Recognizer, program: ProgramId, clips: &[(usize, &[f32])]) -> Outputs {
    let segments: Vec<_> = clips
        .iter()
        .map(|&(slot, rows)| Segment { slot, position: 0, len: rows.len() / model.front_end.width() })
        .collect();
    let values: Vec<f32> = clips.iter().flat_map(|(_, rows)| *rows).copied().collect();
    session.run(&Call::new(program, &segments, Input::Values(&values))).unwrap().clone()
}

/// Runs `program` on `(slot, position, tokens)` triples.
fn read(session: &mut Session, program: ProgramId, texts: &[(usize, usize, &[u32])]) -> Outputs {
    let segments: Vec<_> =
        texts.iter().map(|&(slot, position, tokens)| Segment { slot, position, len: tokens.len() }).collect();
    let tokens: Vec<u32> = texts.iter().flat_map(|(_, _, tokens)| *tokens).copied().collect();
    session.run(&Call::new(program, &segments, Input::Tokens(&tokens))).unwrap().clone()
}

#[test]
fn values_equal_those_of_transformers() {
    let full_size = std::env::var_os("ANTIPHON_EXPECTATIONS").map(PathBuf::from);
    for folder in folders(full_size.as_ref().unwrap_or(&data())) {
        let expected: Expected = read_json(&folder.join("expected.json")).unwrap();
        let model = describe(&folder, &Checkpoint::random(expected.seed)).unwrap();
        let (programs, features) = (model.programs, features(&model, expected.seed, expected.samples));
        let mut sessions = vec![("CPU", on_cpu(&model, Precision::F32, 2))];
        sessions.extend(
            full_size
                .is_none()
                .then(|| ("interpreter", Session::new(&model.graph, Box::new(Interpreter::new(&model.graph))))),
        );
        for (backend, session) in &mut sessions {
            let name = |part| format!("{} on the {backend}: {part}", folder.file_name().unwrap().display());
            let hidden = hear(session, &model, programs.hidden, &[(0, &features)]).values.remove(0);
            expected.hidden.check(&hidden, &name("encoder"));

            hear(session, &model, programs.encode, &[(0, &features)]);
            let (mut logits, mut choices, mut position) = (Vec::new(), Vec::new(), 0);
            for end in expected.prompt_len..=expected.tokens.len() {
                let text = [(0, position, &expected.tokens[position..end])];
                logits.extend(&read(session, programs.logits, &text).values[0]);
                choices.push(read(session, programs.decode, &text).choices[0].token);
                position = end;
            }
            expected.logits.check(&logits, &name("logits"));
            assert_eq!(choices, expected.choices, "{}", name("choices"));

            // The released Whispers list other heads than the last.
            if full_size.is_none() {
                let weights = read(session, programs.align, &[(0, 0, &expected.tokens)]).values.pop().unwrap();
                let rows = weights
                    .chunks(model.alignment.span)
                    .flat_map(|row| row.iter().copied().filter(|&weight| weight > 0.0));
                expected.last_head.check(&rows.collect::<Vec<_>>(), &name("cross-attention"));
            }
        }
    }
}

#[test]
fn batches_chunks_threads_and_reused_slots_change_nothing() {
    for folder in folders(&data()) {
        for (precision, seed) in [Precision::F32, Precision::Int8]
            .into_iter()
            .flat_map(|precision| (0..5).map(move |seed| (precision, seed)))
        {
            let (model, mut rng) =
                (describe(&folder, &Checkpoint::random(seed)).unwrap(), fastrand::Rng::with_seed(seed));
            let clips: Vec<_> = (0..4).map(|clip| features(&model, clip, rng.usize(1..8000))).collect();
            let texts: Vec<Vec<u32>> = (0..4).map(|_| (0..rng.usize(2..20)).map(|_| rng.u32(..90)).collect()).collect();
            let alone = |(clip, text): (&Vec<f32>, &Vec<u32>)| {
                let mut fresh = on_cpu(&model, precision, 1);
                hear(&mut fresh, &model, model.programs.encode, &[(0, clip)]);
                read(&mut fresh, model.programs.logits, &[(0, 0, text)]).values.remove(0)
            };
            let expected: Vec<f32> = clips.iter().zip(&texts).flat_map(alone).collect();

            let (mut session, mut slots) = (on_cpu(&model, precision, 3), [0, 1, 2, 5]);
            for _ in 0..3 {
                rng.shuffle(&mut slots);
                let cuts: Vec<_> = texts.iter().map(|text| rng.usize(1..text.len())).collect();
                hear(&mut session, &model, model.programs.encode, &[0, 1, 2, 3].map(|at| (slots[at], &clips[at][..])));
                read(
                    &mut session,
                    model.programs.decode,
                    &[0, 1, 2, 3].map(|at| (slots[at], 0, &texts[at][..cuts[at]])),
                );
                let rest = [0, 1, 2, 3].map(|at| (slots[at], cuts[at], &texts[at][cuts[at]..]));
                assert!(
                    read(&mut session, model.programs.logits, &rest).values[0] == expected,
                    "{folder:?} {precision:?} {seed}"
                );
            }
        }
    }
}

#[test]
fn moonshine_asks_for_exactly_the_released_tensors() {
    let shared = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/models/moonshine");
    if !shared.exists() {
        return println!("skipped: the released configs are not in ../shared");
    }
    for size in ["tiny", "base"] {
        let checkpoint = Checkpoint::random(0);
        describe(&shared.join(size), &checkpoint).unwrap();
        let listing = fs::read_to_string(shared.join(size).join("tensors.tsv")).unwrap();
        let rows = listing.lines().skip(1).map(|line| line.split('\t').collect::<Vec<_>>());
        let released: BTreeMap<_, Vec<usize>> =
            rows.map(|row| (row[0].to_string(), serde_json::from_str(row[1]).unwrap())).collect();
        assert_eq!(checkpoint.requested(), released);
    }
}

#[test]
fn impossible_configs_are_refused_with_their_cause() {
    let (folder, config) =
        (tempfile::tempdir().unwrap(), fs::read_to_string(data().join("moonshine/config.json")).unwrap());
    for (from, to, cause) in [
        ("\"moonshine\"", "\"bert\"", "\"bert\" is not one of"),
        ("\"hidden_size\": 40", "\"hidden_size\": 0", "nonzero"),
        ("\"hidden_size\": 40", "\"hidden_size\": 41", "do not divide"),
        ("\"hidden_size\": 40,", "", "missing field `hidden_size`"),
        ("layers\": 2", "layers\": 4000000000", "above the limit"),
        ("0.62", "7.0", "rotary"),
        ("\"gelu\"", "\"mish\"", "mish"),
    ] {
        fs::write(folder.path().join("config.json"), config.replace(from, to)).unwrap();
        let error = describe(folder.path(), &Checkpoint::random(0)).err().expect(cause).to_string();
        assert!(error.contains(cause) && error.contains("config.json"), "{error}");
    }
}
