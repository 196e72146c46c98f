//! Cases for the ops of language models.

use std::ops::Range;

use antiphon_weights::{Coding, Tensor};

use super::script::{Script, VOCABULARY, suppressed};
use crate::{
    Activation, Affine, AttentionSpec, Bias, Builder, CacheKind, Delta, DeltaSpec, Heads, Index, Keys, Matrix,
    NormKind, ProgramId, Reach, Sharing, Snapshot, Update,
};

fn update(script: &mut Script, target: &str, rows: Range<usize>, depth: usize) -> Update {
    let (seed, rank) = (script.rng.u64(..), script.pick(&[1, 4, 8, 19]));
    let (down, up) = (Tensor::seeded(seed, "down", &[rank, depth]), Tensor::seeded(seed, "up", &[rows.len(), rank]));
    Update { target: target.into(), rows, down, up }
}

/// Every coding as a table and in a product, and a gate and values that cannot be joined.
pub fn coded_weights(builder: &Builder, script: &mut Script) {
    let (width, outputs) = (script.pick(&[32, 96, 288]), script.pick(&[40, 64, 101]));
    let (root, tokens, seed) = (builder.root(), builder.tokens(), script.rng.u64(..));
    let coded =
        |name: &str, rows, coding| Tensor::seeded_blocks(seed, &format!("{name}.{coding:?}"), &[rows, width], coding);
    let mut results =
        Vec::from(Coding::ALL.map(|coding| tokens.lookup(&[(coded("embed", VOCABULARY, coding), Index::Token)])));
    let x = root.at("norm").norm(results[0], NormKind::Rms, Bias::No, 1e-6);
    let linear = |name, coding| root.at(name).product(x, Matrix::new(coded(name, outputs, coding)), None);
    results.extend(Coding::ALL.map(|coding| linear("plain", coding)));
    let (first, second) = (script.pick(&Coding::ALL), script.pick(&Coding::ALL));
    results.push(linear("gate", first).activate(Activation::Silu) * linear("up", second));
    // A head that is tied to its table.
    results.push(root.at("head").product(
        results[3].last(),
        Matrix::new(coded("embed", VOCABULARY, Coding::ALL[3])),
        None,
    ));
    let program = builder.program("coded", &results);
    script.batches(program, 0, 1);

    let targets = [format!("plain.{first:?}"), format!("gate.{first:?}")];
    script.adapter = targets.iter().map(|target| update(script, target, 0..outputs, width)).collect();
    script.call(program, 0, &[(0, 0, 3), (1, 0, 1)]);
    script.adapt();
}

/// A whole layer with norms on its heads, a gate among its queries, and an adapter on most of it.
pub fn gated_attention(builder: &Builder, script: &mut Script) {
    let (key_value, width, inner) = (script.pick(&[1, 2]), script.pick(&[48, 64]), 80);
    let heads = Heads { query: key_value * script.pick(&[1, 3, 4]), key_value, dim: script.pick(&[32, 64, 128, 256]) };
    let (at, x, wide) = (|name| builder.root().at(name), builder.input(width), heads.query * heads.dim);
    let normed = at("ln").norm(x, NormKind::Rms, Bias::No, 1e-6);
    let both = Matrix::new(at("q").tensor("weight", &[2 * wide, width]));
    let [query, gate] = [0, 1].map(|half| {
        let starts = (0..heads.query).map(|head| (2 * head + half) * heads.dim);
        at("q").product(normed, Matrix::join(starts.map(|start| both.slice(start..start + heads.dim))), None)
    });
    let [k, v] = ["k", "v"].map(|name| at(name).linear(normed, key_value * heads.dim, Bias::No));
    let norms = ["q_norm", "k_norm"].map(|name| Affine {
        weight: at(name).tensor("weight", &[heads.dim]),
        bias: None,
        epsilon: 1e-6,
    });
    let spec = AttentionSpec { rope: Some(script.rope(heads)), reach: Reach::CAUSAL, ..AttentionSpec::new(heads) };
    let keys = Keys::Appended(k, v, builder.cache(CacheKind::Growing, heads));
    let attended = at("attention").attend_with(query, keys, &spec, Some(norms), Some(gate));
    let x = x + at("o").linear(attended, width, Bias::No);
    let normed = at("ln2").norm(x, NormKind::Rms, Bias::No, 1e-6);
    let hidden = at("gate").linear(normed, inner, Bias::Yes).activate(Activation::Silu)
        * at("up").linear(normed, inner, Bias::No);
    let program = builder.program("layer", &[attended, x + at("down").linear(hidden, width, Bias::No)]);

    let shapes =
        [("q", 2 * wide, width), ("v", key_value * heads.dim, width), ("o", width, wide), ("up", inner, width)];
    script.adapter =
        shapes.iter().map(|&(name, rows, depth)| update(script, &format!("{name}.weight"), 0..rows, depth)).collect();
    let long = script.rng.usize(65..150);
    script.call(program, width, &[(1, 0, long), (0, 0, 1)]);
    script.call(program, width, &[(1, long, 1)]);
    script.call(program, width, &[(0, 1, 1), (1, long + 1, 1)]);
    for (position, len) in [(0, 40), (40, 1), (41, 3)] {
        script.call(program, width, &[(2, position, len)]);
        script.adapt();
    }
    script.call(program, width, &[(1, 30, 19), (0, 2, 2)]);
}

pub fn delta_net(builder: &Builder, script: &mut Script) {
    let (key_heads, width) = (script.pick(&[1, 2]), 40);
    let (key_dim, value_dim) = script.pick(&[(16, 24), (32, 16), (64, 64), (128, 128)]);
    let (at, mut x, mut results) = (|name: &str| builder.root().at(name), builder.input(width), Vec::new());
    // A first row's result takes the sign of q·k, which any rounding can flip. Products of the input have none.
    let input = x;
    for sharing in [Sharing::Grouped, Sharing::Tiled] {
        let (value_heads, taps) = (key_heads * script.pick(&[1, 2, 2]), script.pick(&[2, 4, 4]));
        let (spec, layer) =
            (DeltaSpec { key_heads, value_heads, key_dim, value_dim, taps, sharing }, at(&format!("{sharing:?}")));
        let project = |name, width| layer.at(name).linear(input, width, Bias::No);
        // From heads that remember for hundreds of rows to ones that forget at once.
        let rates: Vec<f32> = (0..value_heads).map(|_| script.pick(&[-0.01, -0.2, -1.0, -60.0])).collect();
        let mixed = layer.delta(Delta {
            spec,
            mixed: project("qkv", spec.channels()),
            gate: project("z", value_heads * value_dim),
            decay: project("a", value_heads),
            strength: project("b", value_heads),
            convolution: layer.tensor("conv", &[spec.channels(), 1, taps]),
            rate: Tensor::from_rows("rate", &[value_heads], move |_, out| out.copy_from_slice(&rates)),
            decay_bias: layer.tensor("dt_bias", &[value_heads]),
            norm: layer.tensor("norm", &[value_dim]),
            epsilon: 1e-6,
        });
        x = x + layer.at("out").linear(mixed, width, Bias::No);
        results.push(x);
    }
    let (program, long) = (builder.program("delta", &results), script.rng.usize(65..140));
    script.call(program, width, &[(1, 0, 1)]);
    script.call(program, width, &[(0, 0, long), (1, 1, 2)]);
    script.call(program, width, &[(0, long, 1)]);
    script.after(Snapshot::Save);
    // A new slot arrives while others are in use.
    script.call(program, width, &[(6, 0, 17), (0, long + 1, 5)]);
    for step in 0..3 {
        script.call(program, width, &[(1, 3 + step, 1), (6, 17 + step, 1), (0, long + 6 + step, 1)]);
    }
    for len in [2, 33] {
        script.call(program, width, &[(0, long, len)]);
        script.after(Snapshot::Restore);
    }
    script.call(program, width, &[(6, 0, 1), (1, 0, 2)]);
    script.call(program, width, &[(6, 1, 1), (1, 2, 1)]);
}

/// Two layers side by side, one of floats and one of a coding, with an adapter on some experts of each.
fn expert_layers(builder: &Builder, script: &mut Script, experts: usize, count: usize) -> (ProgramId, usize) {
    let (width, inner, seed) = (script.pick(&[32, 96]), script.pick(&[32, 64]), script.rng.u64(..));
    let (x, mut results, mut updates) = (builder.input(width), Vec::new(), Vec::new());
    for (name, coding) in [("floats", None), ("coded", Some(script.pick(&Coding::ALL)))] {
        let layer = builder.root().at(name);
        // Routers that read the input are exact at every precision, so both sides choose the same experts.
        let (logits, gate) =
            (layer.at("router").linear(x, experts, Bias::No), layer.at("share").linear(x, 1, Bias::No));
        let (routes, normed) = (logits.route(count), layer.at("ln").norm(x, NormKind::Rms, Bias::No, 1e-6));
        let shared = layer.at("shared").linear(normed, width, Bias::No);
        let mut stack = |part: &str, rows: usize, depth: usize| {
            let (name, shape) = (format!("{name}.{part}"), [experts * rows, depth]);
            let adapted = (0..experts).filter(|expert| expert % 3 != 1);
            updates.extend(adapted.map(|expert| update(script, &name, expert * rows..(expert + 1) * rows, depth)));
            Matrix::new(coding.map_or_else(
                || Tensor::seeded(seed, &name, &shape),
                |coding| Tensor::seeded_blocks(seed, &name, &shape, coding),
            ))
        };
        let (gate_up, down) = (stack("gate_up", 2 * inner, width), stack("down", width, inner));
        let routed = |x, stack: &Matrix, first: usize, rows: usize| {
            let starts = (0..experts).map(|expert| expert * stack.rows() / experts + first);
            layer.at("experts").routed(x, routes, starts.map(|start| stack.slice(start..start + rows)).collect())
        };
        let spread = routes.spread(normed);
        let hidden =
            routed(spread, &gate_up, 0, inner).activate(Activation::Silu) * routed(spread, &gate_up, inner, inner);
        let mixed = routes.mix(routed(hidden, &down, 0, width), shared, gate);
        results.extend([if coding.is_some() { x + mixed } else { mixed }, routes.value()]);
    }
    script.adapter = updates.into_iter().collect();
    (builder.program("experts", &results), width)
}

pub fn experts(builder: &Builder, script: &mut Script) {
    let (experts, count) = script.pick(&[(4, 1), (7, 3), (40, 8), (260, 2)]);
    let (program, width) = expert_layers(builder, script, experts, count);
    script.batches(program, width, 1);
    for len in [1, 21] {
        script.call(program, width, &[(0, 0, len)]);
        script.adapt();
    }
}

/// The slots hold less than one layer.
pub fn cached_experts(builder: &Builder, script: &mut Script) {
    let (program, width) = expert_layers(builder, script, 12, 2);
    script.expert_slots = Some(10);
    for (at, len) in [1, 1, 5, 1, 2, 1, 1, 4, 1, 1, 1, 1].into_iter().enumerate() {
        script.call(program, width, &[(0, 0, len)]);
        if at % 3 == 2 {
            script.adapt();
        }
    }
}

/// Many choices, since the checker draws new settings for each.
pub fn sampling(builder: &Builder, script: &mut Script) {
    let logits = builder.root().at("head").linear(builder.input(32).last(), VOCABULARY, Bias::No);
    let program = builder.program("sampling", &[logits, logits.choose(&suppressed())]);
    for count in [1, 1, 1, 1, 1, 1, 3, 90] {
        let segments: Vec<_> = (0..count).map(|slot| (slot, script.rng.usize(..5000), 1 + slot % 2)).collect();
        script.call(program, 32, &segments);
    }
}
