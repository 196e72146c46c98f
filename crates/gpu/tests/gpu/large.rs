//! Cases for what only large shapes reach: the larger tiles, products deeper than a unit's registers, grids of
//! several rows, long caches, late positions and a real vocabulary.

use antiphon_graph::{
    Activation, Adapter, Affine, AttentionSpec, Bias, Builder, CacheKind, Delta, DeltaSpec, Heads, Keys, Matrix,
    NormKind, Pairing, ProgramId, Reach, Rope, Segment, Sharing,
    conformance::{Case, Turn},
};
use antiphon_weights::{Checkpoint, Coding, Tensor};

/// A call of `(position, len)` segments, with random rows of `width`.
pub fn turn(program: ProgramId, width: usize, segments: &[(usize, usize)]) -> Turn {
    let segments: Vec<_> =
        segments.iter().enumerate().map(|(slot, &(position, len))| Segment { slot, position, len }).collect();
    let mut rng = fastrand::Rng::with_seed(7);
    let values = (0..segments.iter().map(|segment| segment.len * width).sum()).map(|_| rng.f32() * 4.0 - 1.5).collect();
    Turn { values, ..Turn::new(program, segments) }
}

fn case(name: &str, describe: impl FnOnce(&Builder) -> Vec<Turn>) -> Case {
    let checkpoint = Checkpoint::random(7);
    let builder = Builder::new(&checkpoint);
    let turns = describe(&builder);
    Case { name: name.into(), graph: builder.finish().unwrap(), turns, adapter: Adapter::default(), expert_slots: None }
}

pub fn cases() -> Vec<Case> {
    vec![case("many rows", many_rows), case("deep and wide", deep_and_wide), case("long caches", long_caches)]
}

pub fn language_cases() -> Vec<Case> {
    vec![
        case("long history", long_history),
        case("wide delta net", wide_delta_net),
        case("large codes", large_codes),
        case("crowded experts", crowded_experts),
    ]
}

fn many_rows(builder: &Builder) -> Vec<Turn> {
    let at = |name| builder.root().at(name);
    let x = at("in").linear(builder.input(8), 72, Bias::Yes);
    let (value, gate) = at("up").linear(at("ln").norm(x, NormKind::Layer, Bias::Yes, 1e-5), 512, Bias::Yes).halves();
    let y = at("down").linear(gate.activate(Activation::Silu) * value, 284, Bias::No);
    let program = builder.program("rows", &[y, y.activate(Activation::Tanh)]);
    vec![turn(program, 8, &[(0, 5000), (0, 901)]), turn(program, 8, &[(0, 1999)])]
}

fn deep_and_wide(builder: &Builder) -> Vec<Turn> {
    let at = |name| builder.root().at(name);
    let x = at("in").linear(builder.input(8), 2900, Bias::Yes);
    let x = at("deep").linear(at("ln").norm(x, NormKind::Layer, Bias::Yes, 1e-5), 136, Bias::Yes);
    let program = builder.program("head", &[x, at("head").linear(x.last(), 51865, Bias::No)]);
    vec![turn(program, 8, &[(0, 1)]), turn(program, 8, &[(0, 30), (0, 1), (0, 9)])]
}

fn long_caches(builder: &Builder) -> Vec<Turn> {
    let (root, heads) = (builder.root(), Heads { query: 2, key_value: 2, dim: 36 });
    let project = |name, x| root.at(name).linear(x, 72, Bias::Yes);
    let (x, memory) = (builder.input(8), builder.cache(CacheKind::Fixed, heads));
    let (q, k, v) = (project("q", x), project("k", x), project("v", x));
    let rotated = AttentionSpec { rope: Some(Rope::new(Pairing::Adjacent, 32, 10_000.0)), ..AttentionSpec::new(heads) };
    let encode = builder.program("encode", &[root.attend(q, Keys::Own(k, v), &rotated), root.store(k, v, memory)]);
    let decode = builder.program("decode", &[root.attend(q, Keys::Stored(memory), &AttentionSpec::new(heads))]);
    vec![
        turn(encode, 8, &[(0, 1100), (100_000, 64), (0, 3)]),
        turn(decode, 8, &[(0, 1)]),
        turn(decode, 8, &[(0, 1), (0, 1), (0, 1)]),
        turn(decode, 8, &[(0, 40), (0, 3)]),
    ]
}

/// Heads of 256, whose keys are cut into parts for steps, for a few rows and for a prompt's last chunk.
fn long_history(builder: &Builder) -> Vec<Turn> {
    let (root, heads) = (builder.root(), Heads { query: 2, key_value: 1, dim: 256 });
    let x = builder.input(8);
    let [q, gate, k, v] = [("q", 512), ("gate", 512), ("k", 256), ("v", 256)]
        .map(|(name, width)| root.at(name).linear(x, width, Bias::No));
    let norms = ["q_norm", "k_norm"].map(|name| Affine {
        weight: root.at(name).tensor("weight", &[256]),
        bias: None,
        epsilon: 1e-6,
    });
    let rope = Some(Rope::new(Pairing::Halves, 64, 1e7));
    let spec = AttentionSpec { rope, reach: Reach::CAUSAL, ..AttentionSpec::new(heads) };
    let keys = Keys::Appended(k, v, builder.cache(CacheKind::Growing, heads));
    let program = builder.program("attend", &[root.attend_with(q, keys, &spec, Some(norms), Some(gate))]);
    let calls: [&[_]; 7] = [
        &[(0, 300)],
        &[(300, 1)],
        &[(301, 740)],
        &[(1041, 1)],
        &[(1042, 3)],
        &[(1045, 70), (0, 9)],
        &[(1115, 1), (9, 1)],
    ];
    calls.map(|segments| turn(program, 8, segments)).into()
}

/// Qwen3.5's heads.
fn wide_delta_net(builder: &Builder) -> Vec<Turn> {
    let spec =
        DeltaSpec { key_heads: 1, value_heads: 2, key_dim: 128, value_dim: 128, taps: 4, sharing: Sharing::Grouped };
    let (root, x) = (builder.root(), builder.input(8));
    let project = |name, width| root.at(name).linear(x, width, Bias::No);
    let mixed = root.delta(Delta {
        spec,
        mixed: project("qkv", spec.channels()),
        gate: project("z", 256),
        decay: project("a", 2),
        strength: project("b", 2),
        convolution: root.tensor("conv", &[spec.channels(), 1, 4]),
        rate: Tensor::from_rows("rate", &[2], |_, out| out.copy_from_slice(&[-0.002, -0.5])),
        decay_bias: root.tensor("dt_bias", &[2]),
        norm: root.tensor("norm", &[128]),
        epsilon: 1e-6,
    });
    let program = builder.program("delta", &[mixed]);
    let calls: [&[_]; 4] = [&[(0, 301), (0, 2)], &[(301, 1)], &[(302, 1), (2, 1)], &[(303, 1), (3, 18)]];
    calls.map(|segments| turn(program, 8, segments)).into()
}

/// Enough columns for the widest teams and tiles, and a depth of several rounds. One coding has each kind of side.
fn large_codes(builder: &Builder) -> Vec<Turn> {
    let at = |name| builder.root().at(name);
    let coded = |name, x, shape: [usize; 2], coding| {
        at(name).product(x, Matrix::new(Tensor::seeded_blocks(7, name, &shape, coding)), None)
    };
    let x = at("ln").norm(at("in").linear(builder.input(8), 256, Bias::No), NormKind::Rms, Bias::No, 1e-6);
    let hidden = coded("gate", x, [4160, 256], Coding::Int4Offset).activate(Activation::Silu)
        * coded("up", x, [4160, 256], Coding::Int4Offset);
    let y = coded("down", hidden, [96, 4160], Coding::Int6);
    let program = builder.program("codes", &[y, coded("head", y, [9001, 96], Coding::Table4)]);
    [1, 7, 130].map(|len| turn(program, 8, &[(0, len)])).into()
}

/// Each expert has several tiles of rows.
fn crowded_experts(builder: &Builder) -> Vec<Turn> {
    let (at, x) = (|name| builder.root().at(name), builder.input(64));
    let routes = at("router").linear(x, 5, Bias::No).route(2);
    let normed = at("ln").norm(x, NormKind::Rms, Bias::No, 1e-6);
    let experts = (0..5).map(|seed| Matrix::new(Tensor::seeded_blocks(seed, "expert", &[150, 64], Coding::Int5Offset)));
    let routed = at("experts").routed(routes.spread(normed), routes, experts.collect());
    let mixed = routes.mix(routed, at("shared").linear(normed, 150, Bias::No), at("share").linear(x, 1, Bias::No));
    vec![turn(builder.program("experts", &[mixed]), 64, &[(0, 400), (0, 33)])]
}
