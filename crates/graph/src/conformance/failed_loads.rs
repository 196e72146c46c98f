//! An expert cache whose file is cut short and put back.

use std::{fs, path::Path};

use antiphon_weights::{Checkpoint, SINGLE_FILE, Tensor};

use crate::{Backend, Bias, Builder, Call, Error, Input, Matrix, Plan, Segment, Session};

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

/// Panics unless loads from a damaged file in `folder` are errors, after which cached experts equal resident ones.
pub fn check_failed_loads(folder: &Path, load: impl Fn(&Plan) -> Box<dyn Backend>) {
    let (path, bytes) = (folder.join(SINGLE_FILE), file());
    fs::write(&path, &bytes).unwrap();
    let checkpoint = Checkpoint::open(folder).unwrap();
    let builder = Builder::new(&checkpoint);
    let (at, x) = (|name| builder.root().at(name), builder.input(WIDTH));
    let routes = at("router").linear(x, EXPERTS, Bias::No).route(2);
    let stack = Matrix::new(at("experts").tensor("weight", &[EXPERTS * WIDTH, WIDTH]));
    let experts = (0..EXPERTS).map(|expert| stack.slice(expert * WIDTH..(expert + 1) * WIDTH)).collect();
    let routed = at("experts").routed(routes.spread(x), routes, experts);
    let program = builder.program("experts", &[routes.mix(routed, x, at("share").linear(x, 1, Bias::No))]);
    let graph = builder.finish().unwrap();

    let [mut resident, mut cached] =
        [None, Some(4)].map(|expert_slots| Session::new(&graph, load(&Plan { expert_slots, ..Plan::new(&graph) })));
    let mut failures = 0;
    for (seed, len) in (0..).zip([1, 2, 1, 2, 2, 1]) {
        let (segments, values) =
            ([Segment { slot: 0, position: 0, len }], Tensor::seeded(seed, "input", &[len, WIDTH]).to_vec());
        let call = Call::new(program, &segments, Input::Values(&values));
        fs::write(&path, &bytes[..bytes.len() - 4 * EXPERTS * WIDTH * WIDTH]).unwrap();
        failures += usize::from(matches!(cached.run(&call), Err(Error::Weights(_))));
        fs::write(&path, &bytes).unwrap();
        assert_eq!(cached.run(&call).unwrap().values, resident.run(&call).unwrap().values);
    }
    assert!(failures >= 3, "only {failures} calls needed the file");
    assert_eq!(resident.expert_counts(), None);
}
