//! Choices, limits, and what the backend keeps between calls.

use antiphon_graph::{
    Activation, Adjustment, AttentionSpec, Backend, Bias, Builder, CacheKind, Call, Error, Heads, Index, Input,
    Interpreter, Keys, Plan, Precision, Sampling, Segment, Session, conformance::relative_error,
};
use antiphon_weights::Checkpoint;

use crate::{gpus, large};

fn single_rows(count: usize) -> Vec<Segment> {
    (0..count).map(|slot| Segment { slot, position: 0, len: 1 }).collect()
}

#[test]
fn choices_from_a_real_vocabulary_heed_ties_bans_and_suppression() {
    const VOCABULARY: usize = 51865;
    let checkpoint = Checkpoint::random(1);
    let builder = Builder::new(&checkpoint);
    let program = builder.program("choose", &[builder.input(VOCABULARY).last().choose(&[5, 40_000])]);
    let graph = builder.finish().unwrap();

    // Each row's equal favourites, its bans, and the token that must win.
    let rows: [(&[usize], _, _); 4] = [
        (&[VOCABULARY - 1], [None, None], VOCABULARY as u32 - 1),
        (&[50_000, 33_000, 1025, 1024], [None, None], 1024),
        (&[5, 40_000, 40_001], [Some(u32::MAX), None], 40_001),
        (&[0, 35_000, 45_000], [Some(35_000), Some(0)], 45_000),
    ];
    let mut rng = fastrand::Rng::with_seed(1);
    let mut logits: Vec<f32> = (0..rows.len() * VOCABULARY).map(|_| rng.f32() * 8.0 - 30.0).collect();
    for (logits, (favourites, ..)) in logits.chunks_mut(VOCABULARY).zip(rows) {
        favourites.iter().for_each(|&token| logits[token] = -15.0);
    }
    let (segments, sampling) =
        (single_rows(rows.len()), rows.map(|(_, banned, _)| Sampling { banned, ..Sampling::default() }));
    let call = Call { sampling: &sampling, ..Call::new(program, &segments, Input::Values(&logits)) };
    let expected = Session::new(&graph, Box::new(Interpreter::new(&graph))).run(&call).unwrap().choices.clone();
    for gpu in gpus() {
        let mut session = Session::new(&graph, gpu.load(&Plan::new(&graph), Precision::F32).unwrap());
        for ((found, expected), (.., token)) in session.run(&call).unwrap().choices.iter().zip(&expected).zip(rows) {
            assert_eq!(found.token, token, "{gpu:?}");
            assert!((found.log_probability - expected.log_probability).abs() < 1e-4, "{found:?}, not {expected:?}");
        }
    }
}

#[test]
fn draws_from_large_and_small_vocabularies_equal_the_interpreters() {
    for width in [248_320, 2051] {
        let checkpoint = Checkpoint::random(1);
        let builder = Builder::new(&checkpoint);
        let program = builder.program("choose", &[builder.input(width).last().choose(&[5])]);
        let graph = builder.finish().unwrap();

        let mut rng = fastrand::Rng::with_seed(2);
        let allowed: Vec<_> = (0..width.div_ceil(32)).map(|_| rng.u32(..)).collect();
        let adjust = |token| Adjustment { token, divisor: 1.3, term: (token % 5) as f32 - 2.0 };
        let adjustments: Vec<_> = (0..width as u32).step_by(width / 700).map(adjust).collect();
        let filters = [
            (0, 1.0, 0.0),
            (20, 0.95, 0.0),
            (50, 1.0, 0.1),
            (200, 0.5, 0.0),
            (1000, 1.0, 0.0),
            (0, 0.9, 0.0),
            (0, 0.6, 0.02),
        ];
        let settings = |(at, (top_k, top_p, min_p))| Sampling {
            allowed: (at % 3 == 1).then_some(&allowed),
            adjustments: if at % 2 == 0 { &adjustments } else { &[] },
            temperature: [1.0, 0.7, 2.5, 1e-20, 1e20][at % 5],
            top_k,
            top_p,
            min_p,
            seed: at as u64,
            ..Sampling::default()
        };
        let sampling: Vec<_> = filters.into_iter().cycle().take(21).enumerate().map(settings).collect();
        // Half of the rows are coarse enough to have ties at the edge of each filter.
        let mut logit = |at: usize| {
            let value = -rng.f32().max(1e-9).ln() * 1.2 - 6.0;
            if at / width % 4 < 2 { value } else { (value * 4.0).round() / 4.0 + 0.125 }
        };
        let (logits, segments) =
            (Vec::from_iter((0..sampling.len() * width).map(&mut logit)), single_rows(sampling.len()));
        let call = Call { sampling: &sampling, ..Call::new(program, &segments, Input::Values(&logits)) };
        let expected = Session::new(&graph, Box::new(Interpreter::new(&graph))).run(&call).unwrap().choices.clone();
        for gpu in gpus() {
            let mut session = Session::new(&graph, gpu.load(&Plan::new(&graph), Precision::F32).unwrap());
            for (at, (found, expected)) in session.run(&call).unwrap().choices.iter().zip(&expected).enumerate() {
                let agrees =
                    found.token == expected.token && (found.log_probability - expected.log_probability).abs() < 1e-4;
                assert!(agrees, "row {at} of width {width}: {found:?}, not {expected:?}, on {gpu:?}");
            }
        }
    }
}

#[test]
fn logits_that_are_not_numbers_still_give_a_token_and_routes() {
    let checkpoint = Checkpoint::random(1);
    let builder = Builder::new(&checkpoint);
    let logits = builder.input(300).last();
    let program = builder.program("choose", &[logits.route(3).value(), logits.choose(&[])]);
    let graph = builder.finish().unwrap();
    let logits: Vec<_> =
        [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 0.0].iter().flat_map(|&logit| [logit; 300]).collect();
    let drawn = Sampling { temperature: 1.0, top_k: 5, top_p: 0.5, ..Sampling::default() };
    let (segments, sampling) = (single_rows(4), [drawn, drawn, drawn, Sampling { allowed: Some(&[0; 10]), ..drawn }]);
    let call = Call { sampling: &sampling, ..Call::new(program, &segments, Input::Values(&logits)) };
    for gpu in gpus() {
        let mut session = Session::new(&graph, gpu.load(&Plan::new(&graph), Precision::F32).unwrap());
        let outputs = session.run(&call).unwrap();
        assert!(outputs.choices.iter().all(|choice| choice.token < 300), "{outputs:?} on {gpu:?}");
        assert!(outputs.values[0].chunks(6).all(|routes| routes[..3] == [0.0, 1.0, 2.0]), "{outputs:?} on {gpu:?}");
    }
}

#[test]
fn an_oversized_call_is_an_error_and_the_next_one_runs() {
    let checkpoint = Checkpoint::random(1);
    let builder = Builder::new(&checkpoint);
    let wide = builder.root().at("wide").linear(builder.input(1), 1 << 16, Bias::No);
    let program = builder.program("wide", &[wide.last()]);
    let graph = builder.finish().unwrap();
    let (huge, small) = (large::turn(program, 1, &[(0, 1 << 16)]), large::turn(program, 1, &[(0, 1)]));
    let expected = Session::new(&graph, Box::new(Interpreter::new(&graph))).run(&small.call()).unwrap().values.clone();
    for gpu in gpus() {
        let mut session = Session::new(&graph, gpu.load(&Plan::new(&graph), Precision::F32).unwrap());
        let error = session.run(&huge.call()).unwrap_err();
        assert!(matches!(&error, Error::Device(cause) if cause.contains("limit")), "{error}");
        assert_eq!(session.run(&small.call()).unwrap().values, expected);
    }
}

/// The long call passes lavapipe's limit of 128 MiB for a buffer, so there it runs in two parts.
#[test]
fn a_batch_that_is_too_large_for_one_buffer_equals_its_members() {
    const WIDTH: usize = 1 << 15;
    let checkpoint = Checkpoint::random(1);
    let builder = Builder::new(&checkpoint);
    let table = builder.root().tensor("table", &[8, WIDTH]);
    let last = builder.tokens().lookup(&[(table, Index::Token)]).last();
    let program = builder.program("last", &[last, last.choose(&[])]);
    let graph = builder.finish().unwrap();
    for gpu in gpus() {
        let mut session = Session::new(&graph, gpu.load(&Plan::new(&graph), Precision::F32).unwrap());
        let alone = session.run(&Call::new(program, &single_rows(3), Input::Tokens(&[5, 6, 7]))).unwrap().clone();
        let sampling = [
            Sampling::default(),
            Sampling::default(),
            Sampling { banned: [Some(alone.choices[2].token), None], ..Sampling::default() },
        ];

        let segments: Vec<_> = single_rows(3).into_iter().map(|segment| Segment { len: 350, ..segment }).collect();
        let tokens: Vec<_> = (5..8).flat_map(|last| [0; 349].into_iter().chain([last])).collect();
        let call = Call { sampling: &sampling, ..Call::new(program, &segments, Input::Tokens(&tokens)) };
        let together = session.run(&call).unwrap();
        assert!(together.values == alone.values, "{gpu:?}");
        assert_eq!(together.choices[..2], alone.choices[..2]);
        assert_ne!(together.choices[2].token, alone.choices[2].token);
    }
}

#[test]
fn more_shapes_than_are_kept_stay_right() {
    let checkpoint = Checkpoint::random(1);
    let builder = Builder::new(&checkpoint);
    let program = builder.program("tanh", &[builder.input(3).activate(Activation::Tanh)]);
    let graph = builder.finish().unwrap();
    let mut reference = Session::new(&graph, Box::new(Interpreter::new(&graph)));
    for gpu in gpus() {
        let mut session = Session::new(&graph, gpu.load(&Plan::new(&graph), Precision::F32).unwrap());
        let lens = (0..8).flat_map(|power| (4..8).map(move |len| len << power));
        let shapes = [4, 2, 1].into_iter().flat_map(|segments| lens.clone().map(move |len| vec![(0, len); segments]));
        for segments in shapes.clone().chain(shapes) {
            let turn = large::turn(program, 3, &segments);
            let (found, expected) = (session.run(&turn.call()).unwrap(), reference.run(&turn.call()).unwrap());
            assert!(relative_error(&found.values[0], &expected.values[0]) < 1e-5, "{segments:?} on {gpu:?}");
        }
    }
}

#[test]
fn calls_without_outputs_keep_their_own_inputs() {
    let checkpoint = Checkpoint::random(1);
    let builder = Builder::new(&checkpoint);
    let (heads, x) = (Heads { query: 4, key_value: 4, dim: 64 }, builder.input(256));
    let memory = builder.cache(CacheKind::Fixed, heads);
    let store = builder.program("store", &[builder.root().store(x, x, memory)]);
    let read = builder.program("read", &[builder.root().attend(x, Keys::Stored(memory), &AttentionSpec::new(heads))]);
    // Such calls may return early. These share a recording, and have inputs of megabytes.
    let mut turns: Vec<_> = (0..4).map(|_| large::turn(store, 256, &[(0, 4200)])).collect();
    for (turn, slot) in turns.iter_mut().zip([3, 0, 1, 2]) {
        turn.segments[0].slot = slot;
        turn.values.iter_mut().for_each(|value| *value = *value / 4.0 + slot as f32 / 8.0);
    }
    turns.push(large::turn(read, 256, &[(0, 1); 4]));
    let graph = builder.finish().unwrap();
    let last_output = |backend: Box<dyn Backend>| {
        let mut session = Session::new(&graph, backend);
        turns.iter().map(|turn| session.run(&turn.call()).unwrap().values.concat()).reduce(|_, last| last).unwrap()
    };
    let expected = last_output(Box::new(Interpreter::new(&graph)));
    for gpu in gpus() {
        let error = relative_error(&last_output(gpu.load(&Plan::new(&graph), Precision::F32).unwrap()), &expected);
        assert!(error < 1e-4, "off by {error:.1e} on {gpu:?}");
    }
}
