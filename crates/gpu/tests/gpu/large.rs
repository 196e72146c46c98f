//! Cases for what only large shapes reach: the larger tiles, products deeper than a unit's registers, grids of
//! several rows, long caches, late positions and a real vocabulary.

use antiphon_graph::{
    Activation, AttentionSpec, Bias, Builder, CacheKind, Heads, Keys, NormKind, Pairing, ProgramId, Rope, Segment,
    conformance::{Case, Turn},
};
use antiphon_weights::Checkpoint;

/// A call of `(position, len)` segments, with random rows of `width`.
pub fn turn(program: ProgramId, width: usize, segments: &[(usize, usize)]) -> Turn {
    let segments: Vec<_> =
        segments.iter().enumerate().map(|(slot, &(position, len))| Segment { slot, position, len }).collect();
    let mut rng = fastrand::Rng::with_seed(7);
    let values = (0..segments.iter().map(|segment| segment.len * width).sum()).map(|_| rng.f32() * 4.0 - 1.5).collect();
    Turn { program, segments, values, tokens: Vec::new() }
}

fn case(name: &str, describe: impl FnOnce(&Builder) -> Vec<Turn>) -> Case {
    let checkpoint = Checkpoint::random(7);
    let builder = Builder::new(&checkpoint);
    let turns = describe(&builder);
    Case { name: name.into(), graph: builder.finish().unwrap(), turns }
}

pub fn cases() -> Vec<Case> {
    vec![case("many rows", many_rows), case("deep and wide", deep_and_wide), case("long caches", long_caches)]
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
