//! Experts in a bounded pool that is fed from a file.

use std::fs;

use antiphon_graph::{Bias, Builder, Error, Matrix, Plan, Precision, Session};
use antiphon_weights::{Checkpoint, SINGLE_FILE, Tensor};

use crate::{gpus, large};

const EXPERTS: usize = 16;
const WIDTH: usize = 64;

/// A safetensors file, with the experts last.
fn file() -> Vec<u8> {
    let (mut entries, mut data) = (Vec::new(), Vec::new());
    for (name, rows) in [("router", EXPERTS), ("share", 1), ("experts", EXPERTS * WIDTH)] {
        let start = data.len();
        data.extend(Tensor::seeded(1, name, &[rows, WIDTH]).to_vec().into_iter().flat_map(f32::to_le_bytes));
        let end = data.len();
        entries.push(format!(
            r#""{name}.weight":{{"dtype":"F32","shape":[{rows},{WIDTH}],"data_offsets":[{start},{end}]}}"#
        ));
    }
    let header = format!("{{{}}}", entries.join(","));
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}

#[test]
#[cfg_attr(windows, ignore = "a mapped file cannot be cut short")]
fn pooled_experts_equal_resident_ones_even_after_a_failed_load() {
    let (folder, bytes) = (tempfile::tempdir().unwrap(), file());
    let path = folder.path().join(SINGLE_FILE);
    fs::write(&path, &bytes).unwrap();
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let builder = Builder::new(&checkpoint);
    let (at, x) = (|name| builder.root().at(name), builder.input(WIDTH));
    let routes = at("router").linear(x, EXPERTS, Bias::No).route(2);
    let stack = Matrix::new(at("experts").tensor("weight", &[EXPERTS * WIDTH, WIDTH]));
    let experts = (0..EXPERTS).map(|expert| stack.slice(expert * WIDTH..(expert + 1) * WIDTH)).collect();
    let routed = at("experts").routed(routes.spread(x), routes, experts);
    let program = builder.program("experts", &[routes.mix(routed, x, at("share").linear(x, 1, Bias::No))]);
    let graph = builder.finish().unwrap();

    let mut turns = [1, 2, 1, 2, 2, 1].map(|len| large::turn(program, WIDTH, &[(0, len)]));
    turns.iter_mut().zip(0..).for_each(|(turn, shift)| turn.values.rotate_left(7 * shift));
    for gpu in gpus() {
        let load = |slots| {
            let mut plan = Plan::new(&graph);
            plan.expert_slots = slots;
            gpu.load(&plan, Precision::Bf16).unwrap()
        };
        let [mut resident, mut pooled] = [None, Some(4)].map(|slots| Session::new(&graph, load(slots)));
        let mut failures = 0;
        for turn in &turns {
            fs::write(&path, &bytes[..bytes.len() - 4 * EXPERTS * WIDTH * WIDTH]).unwrap();
            failures += usize::from(matches!(pooled.run(&turn.call()), Err(Error::Weights(_))));
            fs::write(&path, &bytes).unwrap();
            assert_eq!(pooled.run(&turn.call()).unwrap().values, resident.run(&turn.call()).unwrap().values, "{gpu:?}");
        }
        assert!(failures >= 3, "only {failures} calls needed the file on {gpu:?}");
        assert_eq!(resident.expert_counts(), None);
    }
}
