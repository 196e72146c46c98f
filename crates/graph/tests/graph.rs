//! The fusion pass and the session's checks.

use antiphon_graph::{
    Call, Input, Interpreter, Plan, ProgramId, Segment, Session,
    conformance::{Case, cases},
    plan::Step,
};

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
