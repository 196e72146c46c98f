//! The fusion pass and the session's checks.

use antiphon_graph::{
    Adapter, Builder, Call, Input, Interpreter, Plan, ProgramId, Sampling, Segment, Session, Update,
    conformance::{Case, cases},
    plan::Step,
};
use antiphon_weights::{Checkpoint, Tensor};

fn case(name: &str) -> Case {
    cases(1).into_iter().find(|case| case.name.starts_with(name)).unwrap()
}

fn paths(plan: &Plan, program: usize) -> Vec<&str> {
    plan.programs[program].steps.iter().map(|(path, _)| path.as_str()).collect()
}

#[test]
fn norms_activations_gates_and_residuals_fuse_into_products() {
    let plan = Plan::new(&case("products").graph);
    assert_eq!(paths(&plan, 0), ["in", "fc1", "fc2", "fused", "down1", "gate", "left", "output", "output"]);
    assert!(plan.programs[0].steps[..7].iter().all(|(_, step)| matches!(step, Step::Product(_))));
    let gated: Vec<_> = plan.weights.iter().map(|weight| weight.gated).collect();
    assert_eq!(gated, [false, false, false, true, false, true, false]);
}

#[test]
fn programs_keep_only_what_they_need_and_share_weights() {
    let plan = Plan::new(&case("decoder").graph);
    assert_eq!(paths(&plan, 0), ["ck", "cross"]);
    assert_eq!(paths(&plan, 1), ["embed.weight", "q", "self", "o", "cq", "cross", "co", "embed", "embed"]);
    assert_eq!(paths(&plan, 2), ["embed.weight", "q", "self", "o", "cq", "cq"]);
    assert_eq!(plan.weights.len(), 6);
}

#[test]
fn bad_calls_are_refused_with_their_cause() {
    let case = case("decoder");
    let mut session = Session::new(&case.graph, Box::new(Interpreter::new(&case.graph)));
    session.run(&case.turns[0].call()).unwrap();
    let mut decode = |segments: &[(usize, usize, usize)], tokens: &[u32]| {
        let segments: Vec<_> = segments.iter().map(|&(slot, position, len)| Segment { slot, position, len }).collect();
        session.run(&Call::new(ProgramId(1), &segments, Input::Tokens(tokens))).map(drop).map_err(|e| e.to_string())
    };
    for (segments, tokens, cause) in [
        (&[(2, 0, 1), (2, 0, 1)][..], &[1, 1][..], "used twice"),
        (&[(2, 0, 2)], &[1], "not the 2 rows"),
        (&[], &[], "not the 0 rows"),
        (&[(2, 0, 0), (0, 0, 1)], &[1], "too short"),
        (&[(2, 0, 1)], &[5000], "outside the vocabulary"),
        (&[(2, 1, 1)], &[1], "beyond the end of its cache"),
        (&[(2, 0, 161)], &[1; 161], "last position"),
        (&[(1, 0, 1)], &[1], "empty or too long"),
        (&[(2, usize::MAX, 1)], &[1], "beyond 32 bits"),
    ] {
        let error = decode(segments, tokens).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
    decode(&[(2, 0, 1)], &[1]).unwrap();
    session.reset(2);
    assert!(session.run(&case.turns[1].call()).is_err(), "a reset slot has no audio to attend to");
}

#[test]
fn an_expert_layer_keeps_no_norm_or_sum_of_its_own() {
    let plan = case("experts").plan();
    let layer = ["router", "shared", "experts", "experts", "experts"];
    let expected = ["floats", "coded"].map(|name| layer.map(|part| format!("{name}.{part}"))).concat();
    // Both routers read the input, so one product serves them.
    assert_eq!(paths(&plan, 0)[1..], expected);
    assert!(matches!(plan.programs[0].steps[10].1, Step::Mix { residual: Some(_), .. }));
    assert_eq!(plan.expert_groups.iter().map(Vec::len).collect::<Vec<_>>(), [2, 2]);
    assert_eq!((plan.most_rows(), case("cached experts").plan().most_rows()), (usize::MAX, 5));
}

#[test]
fn recurrent_state_goes_on_from_its_end_its_snapshot_or_nothing() {
    let case = case("delta net");
    let mut session = Session::new(&case.graph, Box::new(Interpreter::new(&case.graph)));
    let run = |session: &mut Session, position, len| {
        let values = vec![0.5; len * 40];
        session.run(&Call::new(ProgramId(0), &[Segment { slot: 0, position, len }], Input::Values(&values))).map(drop)
    };
    run(&mut session, 0, 3).unwrap();
    session.save(0).unwrap();
    run(&mut session, 3, 4).unwrap();
    assert!(run(&mut session, 5, 1).unwrap_err().to_string().contains("recurrent state"));
    assert_eq!([9, 7, 2, 6].map(|position| session.rewind(0, position).unwrap()), [7, 7, 0, 3]);
    // A new stream makes the snapshot stale.
    run(&mut session, 0, 5).unwrap();
    assert_eq!(session.rewind(0, 4).unwrap(), 0);
}

#[test]
fn an_adapter_that_does_not_fit_is_refused_and_a_dropped_one_cannot_be_used() {
    let case = case("products");
    let mut session = Session::new(&case.graph, Box::new(Interpreter::new(&case.graph)));
    for target in ["left.weight", "nowhere.weight"] {
        let (down, up) = (Tensor::seeded(0, "down", &[2, 5]), Tensor::seeded(0, "up", &[7, 2]));
        let adapter = Adapter::from_iter([Update { target: target.into(), rows: 0..7, down, up }]);
        assert!(session.attach(&adapter).unwrap_err().to_string().contains(target));
    }
    let adapter = session.attach(&Adapter::default()).unwrap();
    session.detach(adapter);
    let error = session.run(&Call { adapter: Some(adapter), ..case.turns[0].call() }).unwrap_err();
    assert!(error.to_string().contains("not attached"));
}

#[test]
fn draws_follow_the_probabilities_across_seeds_and_across_positions() {
    let checkpoint = Checkpoint::random(0);
    let builder = Builder::new(&checkpoint);
    let program = builder.program("choose", &[builder.input(5).last().choose(&[])]);
    let graph = builder.finish().unwrap();
    let mut session = Session::new(&graph, Box::new(Interpreter::new(&graph)));
    let logits = [0.1f32, 0.4, 0.05, 0.3, 0.15].map(f32::ln);
    let plain = Sampling { temperature: 1.0, ..Sampling::default() };
    for (settings, weights) in [
        (plain, [0.1, 0.4, 0.05, 0.3, 0.15]),
        (Sampling { temperature: 0.5, ..plain }, [0.01, 0.16, 0.0025, 0.09, 0.0225]),
        (Sampling { top_k: 3, ..plain }, [0.0, 0.4, 0.0, 0.3, 0.15]),
        (Sampling { top_k: 3, top_p: 0.8, ..plain }, [0.0, 0.4, 0.0, 0.3, 0.0]),
        (Sampling { min_p: 0.2, ..plain }, [0.1, 0.4, 0.0, 0.3, 0.15]),
    ] {
        for (seeds, positions) in [(1, 0), (0, 1)] {
            let mut counts = [0.0f64; 5];
            for draw in 0..20_000 {
                let segments = [Segment { slot: 0, position: draw * positions, len: 1 }];
                let sampling = &[Sampling { seed: draw as u64 * seeds, ..settings }];
                let call = Call { sampling, ..Call::new(program, &segments, Input::Values(&logits)) };
                counts[session.run(&call).unwrap().choices[0].token as usize] += 1.0;
            }
            for (count, weight) in counts.iter().zip(weights) {
                let expected = 20_000.0 * weight / weights.iter().sum::<f64>();
                assert!((count - expected).abs() <= 4.0 * expected.sqrt(), "{counts:?} with {settings:?}");
            }
        }
    }
}
