//! The variants that no family here uses yet, against plain arithmetic that recomputes every position at each step.

use antiphon_cpu::InstructionSet;
use antiphon_graph::{
    AttentionSpec, Backend, Bias, Call, Heads, Input, Interpreter, Pairing, Plan, Precision, Rope, Segment, Session,
    conformance::relative_error,
};
use antiphon_weights::Checkpoint;

use super::*;
use crate::blocks::{Attention, FeedForward, Mixer, RmsNorm};

const SEED: u64 = 3;
const STATE: usize = 48;
const WIDTH: usize = 32;
const INNER: usize = 40;
const LAYERS: usize = 2;
const CODEBOOKS: usize = 5;
const CODES: usize = 21;
const LEAD: usize = 7;
const HEADS: Heads = Heads { query: 4, key_value: 2, dim: 8 };
const NORM: RmsNorm = RmsNorm { epsilon: 1e-5, adds_one: false };
const THETA: f32 = 100.0;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Variant {
    Lfm2Audio,
    Moshi,
}

fn tensor(name: &str, shape: &[usize]) -> Tensor {
    Tensor::seeded(SEED, name, shape)
}

fn describe(variant: Variant) -> Depth {
    let is_moshi = variant == Variant::Moshi;
    let rope = (!is_moshi).then(|| Rope::new(Pairing::Adjacent, HEADS.dim, THETA));
    let attention = Attention::new(AttentionSpec { rope, ..AttentionSpec::new(HEADS) }, [Bias::No; 4], "o_proj");
    let projection = |k| Linear {
        matrix: Matrix::new(tensor(&format!("in.{k}.weight"), &[WIDTH, STATE])),
        bias: (!is_moshi).then(|| tensor(&format!("in.{k}.bias"), &[WIDTH])),
    };
    let own_norm =
        |k| Affine { weight: tensor(&format!("norm.{k}.weight"), &[WIDTH]), bias: None, epsilon: NORM.epsilon };
    let head = |k| Head {
        norm: (!is_moshi).then(|| own_norm(k)),
        matrix: Matrix::new(tensor(&format!("head.{k}.weight"), &[CODES, WIDTH])),
        suppressed: Vec::new(),
    };
    Depth {
        path: "depth",
        layers: Decoder {
            norm: NORM,
            mixers: vec![Mixer::Attention; LAYERS],
            attention: Attention { head_norm: (!is_moshi).then_some(NORM), ..attention },
            feed_forward: FeedForward::Dense { inner: INNER, bias: Bias::No },
        },
        own_weights: is_moshi,
        entry: Entry::Sum {
            projections: (0..CODEBOOKS).map(projection).collect(),
            lead: is_moshi.then(|| tensor("lead", &[LEAD + 2, WIDTH])),
        },
        heads: (0..CODEBOOKS).map(head).collect(),
        tables: Tables((0..CODEBOOKS - 1).map(|k| (tensor(&format!("table.{k}"), &[CODES, WIDTH]), 1)).collect()),
        feedback: Tables(vec![(tensor("feedback", &[CODEBOOKS * CODES, STATE]), CODEBOOKS)]),
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add(a: &[f32], b: &[f32]) -> Vec<f32> {
    a.iter().zip(b).map(|(a, b)| a + b).collect()
}

fn row(name: &str, shape: [usize; 2], index: usize) -> Vec<f32> {
    tensor(name, &shape).to_vec()[index * shape[1]..][..shape[1]].into()
}

fn linear(module: &str, x: &[f32], width: usize) -> Vec<f32> {
    tensor(&format!("{module}.weight"), &[width, x.len()]).to_vec().chunks(x.len()).map(|row| dot(row, x)).collect()
}

fn norm(module: &str, x: &[f32]) -> Vec<f32> {
    let root = (dot(x, x) / x.len() as f32 + NORM.epsilon).sqrt();
    tensor(&format!("{module}.weight"), &[x.len()]).to_vec().iter().zip(x).map(|(gain, x)| gain * x / root).collect()
}

fn layer(variant: Variant, index: usize, rows: &[Vec<f32>]) -> Vec<Vec<f32>> {
    let (mut keys, mut values, mut results) = (Vec::new(), Vec::new(), Vec::new());
    for (position, x) in rows.iter().enumerate() {
        let own = if variant == Variant::Moshi { format!(".{position}") } else { String::new() };
        let at = |name: &str| format!("depth.layers.{index}.{}", name.replace('*', &own));
        let normed = norm(&at("input_layernorm"), x);
        let heads = |part: &str, count: usize| -> Vec<Vec<f32>> {
            let shape = |head: &[f32]| {
                if variant == Variant::Moshi || part == "v" {
                    return head.to_vec();
                }
                let head = norm(&at(&format!("self_attn.{part}_norm")), head);
                let turn = |(pair, x): (usize, &[f32])| {
                    let (sin, cos) = (position as f32 / THETA.powf(2.0 * pair as f32 / HEADS.dim as f32)).sin_cos();
                    [x[0] * cos - x[1] * sin, x[0] * sin + x[1] * cos]
                };
                head.chunks(2).enumerate().flat_map(turn).collect()
            };
            let all = linear(&at(&format!("self_attn*.{part}_proj")), &normed, count * HEADS.dim);
            all.chunks(HEADS.dim).map(shape).collect()
        };
        keys.push(heads("k", HEADS.key_value));
        values.push(heads("v", HEADS.key_value));
        let mut attended = Vec::new();
        for (head, query) in heads("q", HEADS.query).iter().enumerate() {
            let score = |key: &Vec<Vec<f32>>| (dot(query, &key[head / 2]) / (HEADS.dim as f32).sqrt()).exp();
            let weights: Vec<_> = keys.iter().map(score).collect();
            let channel = |at: usize| Vec::from_iter(values.iter().map(|value| value[head / 2][at]));
            attended.extend((0..HEADS.dim).map(|at| dot(&weights, &channel(at)) / weights.iter().sum::<f32>()));
        }
        let x = add(x, &linear(&at("self_attn*.o_proj"), &attended, WIDTH));
        let normed = norm(&at("post_attention_layernorm"), &x);
        let [gate, up] = ["mlp*.gate_proj", "mlp*.up_proj"].map(|name| linear(&at(name), &normed, INNER));
        let inner: Vec<_> = gate.iter().zip(up).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect();
        results.push(add(&x, &linear(&at("mlp*.down_proj"), &inner, WIDTH)));
    }
    results
}

/// The logits that follow `codes`.
fn plain_logits(variant: Variant, state: &[f32], codes: &[u32]) -> Vec<f32> {
    let input = |k: usize| {
        let mut x = linear(&format!("in.{k}"), state, WIDTH);
        if variant == Variant::Lfm2Audio {
            x = add(&x, &tensor(&format!("in.{k}.bias"), &[WIDTH]).to_vec());
        }
        match (k, variant) {
            (0, Variant::Lfm2Audio) => x,
            (0, Variant::Moshi) => add(&x, &row("lead", [LEAD + 2, WIDTH], LEAD)),
            _ => add(&x, &row(&format!("table.{}", k - 1), [CODES, WIDTH], codes[k - 1] as usize)),
        }
    };
    let k = codes.len();
    let last =
        (0..LAYERS).fold(Vec::from_iter((0..=k).map(input)), |rows, index| layer(variant, index, &rows)).remove(k);
    let last = if variant == Variant::Moshi { last } else { norm(&format!("norm.{k}"), &last) };
    linear(&format!("head.{k}"), &last, CODES)
}

#[test]
fn summed_inputs_own_weights_and_own_norms_match_plain_arithmetic() {
    for variant in [Variant::Lfm2Audio, Variant::Moshi] {
        let (checkpoint, depth) = (Checkpoint::random(SEED), describe(variant));
        let builder = Builder::new(&checkpoint);
        let input = builder.input(STATE + 1).last();
        let draws = depth.frame(&builder, input.channels(0..STATE), Some(input.channels(STATE..STATE + 1)));
        let (frame, programs) = (builder.program("frame", &draws), depth.programs(&builder, STATE));
        let graph = builder.finish().unwrap();

        let cpu = InstructionSet::best().load(&Plan::new(&graph), Precision::F32, 1).unwrap();
        for backend in [Box::new(Interpreter::new(&graph)) as Box<dyn Backend>, cpu] {
            let mut session = Session::new(&graph, backend);
            let mut run = |program, row: &[f32]| {
                let segments = [Segment { slot: 0, position: 0, len: 1 }];
                session.run(&Call::new(program, &segments, Input::Values(row))).unwrap().clone()
            };
            // The second frame finds the first in the caches.
            for state in ["first.bias", "second.bias"].map(|name| tensor(name, &[STATE]).to_vec()) {
                let with = |token: u32| [&state[..], &[token as f32]].concat();
                let codes: Vec<_> = run(frame, &with(LEAD as u32)).choices.iter().map(|choice| choice.token).collect();
                let mut embedding = vec![0.0; STATE];
                for (k, &code) in codes.iter().enumerate() {
                    let expected = plain_logits(variant, &state, &codes[..k]);
                    assert!(expected.iter().all(|&logit| logit <= expected[code as usize]), "{variant:?}, code {k}");
                    let found = run(programs.steps[k], &with(*codes[..k].last().unwrap_or(&(LEAD as u32))));
                    assert!(relative_error(&found.values[0], &expected) < 1e-5, "{variant:?}, step {k}");
                    embedding =
                        add(&embedding, &row("feedback", [CODEBOOKS * CODES, STATE], k * CODES + code as usize));
                }
                let composed = run(programs.compose, &Vec::from_iter(codes.iter().map(|&code| code as f32)));
                assert!(codes.len() == CODEBOOKS && relative_error(&composed.values[0], &embedding) < 1e-6);
            }
        }
    }
}
