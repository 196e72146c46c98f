//! Cases for the ops of speech recognisers.

use super::script::{Script, VOCABULARY, suppressed};
use crate::{Activation, AttentionSpec, Bias, Builder, CacheKind, Index, Keys, NormKind, Reach, Window};

pub fn products(builder: &Builder, script: &mut Script) {
    let (width, inner) = (script.pick(&[20, 64, 100, 288]), script.pick(&[36, 96, 250]));
    let (at, input) = (|name| builder.root().at(name), builder.input(width));
    let x = at("in").linear(input, width, Bias::No).activate(Activation::Tanh);
    // Seven values are too few to average out the rounding of a long chain, so these read an early one.
    let early = x;
    let hidden = at("fc1").linear(at("ln1").norm(x, NormKind::Layer, Bias::Yes, 1e-5), inner, Bias::Yes);
    let x = x + at("fc2").linear(hidden.activate(Activation::Gelu), width, Bias::Yes);
    let (value, gate) =
        at("fused").linear(at("ln2").norm(x, NormKind::Layer, Bias::No, 1e-5), 2 * inner, Bias::Yes).halves();
    let x = x + at("down1").linear(gate.activate(Activation::Silu) * value, width, Bias::No);
    let normed = at("rms").norm(x, NormKind::Rms, Bias::No, 1e-6);
    let gate = at("gate").linear(normed, width, Bias::No).activate(Activation::Silu);
    let x = gate * at("up").linear(normed, width, Bias::Yes) + x;
    let (left, right) = (at("left").linear(early, 7, Bias::Yes), at("right").linear(early, 33, Bias::No));
    script.batches(builder.program("products", &[x, left, right]), width, 1);
}

pub fn convolutions(builder: &Builder, script: &mut Script) {
    let (channels, width) = (script.pick(&[1, 10]), script.pick(&[24, 40, 64]));
    let at = |name| builder.root().at(name);
    let first = Window {
        taps: script.pick(&[3, 31]),
        stride: script.pick(&[1, 2]),
        padding: script.pick(&[0, 1]),
        dilation: 1,
    };
    let x = at("conv1").conv1d(builder.input(channels), width, first, Bias::No).activate(Activation::Tanh);
    let x = at("group").group_norm(x, 1e-5);
    let x = at("conv2").conv1d(x, 2 * width, Window { padding: 1, ..Window::new(3, 2) }, Bias::Yes);
    let x =
        x.activate(Activation::Gelu) + x.lookup(&[(at("places").tensor("weight", &[200, 2 * width]), Index::Position)]);
    let y = at("conv3").conv1d(x.halves().1, 20, Window { padding: 1, ..Window::new(3, 1) }, Bias::Yes);
    script.batches(builder.program("convolutions", &[x, y]), channels, first.taps);
}

pub fn unfused(builder: &Builder, script: &mut Script) {
    let width = script.pick(&[10, 72, 200]);
    let x = builder.root().at("norm").norm(builder.input(width), NormKind::Layer, Bias::Yes, 1e-5);
    let (a, b) = x.halves();
    let y = a.activate(Activation::Gelu) * b.activate(Activation::Tanh) + a.activate(Activation::Silu);
    script.batches(builder.program("unfused", &[x, b, y, y.last()]), width, 1);
}

pub fn encoder_attention(builder: &Builder, script: &mut Script) {
    let heads = script.heads();
    let (root, x) = (builder.root(), builder.input(48));
    let project = |name, count| root.at(name).linear(x, count * heads.dim, Bias::Yes);
    let (q, k, v) = (project("q", heads.query), project("k", heads.key_value), project("v", heads.key_value));
    let plain = AttentionSpec::new(heads);
    let rotated = AttentionSpec { rope: Some(script.rope(heads)), ..plain.clone() };
    let windowed = AttentionSpec { reach: Reach { back: Some(15), ahead: Some(3) }, ..rotated.clone() };
    let results = [(plain.clone(), true), (plain, false), (rotated, false), (windowed, false)]
        .map(|(spec, sensitive)| root.clone().sensitive(sensitive).attend(q, Keys::Own(k, v), &spec));
    script.batches(builder.program("attention", &results), 48, 1);
}

pub fn decoder(builder: &Builder, script: &mut Script) {
    let (heads, width) = (script.heads(), script.pick(&[40, 96]));
    let at = |name| builder.root().at(name);
    let project = |name, x, count| at(name).linear(x, count * heads.dim, Bias::Yes);
    let (memory, own) = (builder.cache(CacheKind::Fixed, heads), builder.cache(CacheKind::Growing, heads));

    let audio = builder.input(24);
    let stored =
        at("cross").store(project("ck", audio, heads.key_value), project("cv", audio, heads.key_value), memory);
    let encode = builder.program("encode", &[stored]);

    let table = |name, rows| at(name).tensor("weight", &[rows, width]);
    let x =
        builder.tokens().lookup(&[(table("embed", VOCABULARY), Index::Token), (table("places", 160), Index::Position)]);
    let normed = at("ln").norm(x, NormKind::Layer, Bias::Yes, 1e-5);
    let q = project("q", normed, heads.query);
    let keys = Keys::Appended(project("k", normed, heads.key_value), project("v", normed, heads.key_value), own);
    let (plain, back) = (AttentionSpec::new(heads), script.pick(&[None, None, Some(20)]));
    let causal =
        AttentionSpec { rope: Some(script.rope(heads)), reach: Reach { back, ..Reach::CAUSAL }, ..plain.clone() };
    let x = x + at("o").linear(at("self").attend(q, keys, &causal), width, Bias::No);
    let q = project("cq", x, heads.query);
    let x = x + at("co").linear(at("cross").attend(q, Keys::Stored(memory), &plain), width, Bias::No);
    let logits = at("embed").linear(at("final").norm(x.last(), NormKind::Layer, Bias::No, 1e-5), VOCABULARY, Bias::No);
    let decode = builder.program("decode", &[logits, x, logits.choose(&suppressed())]);
    let align = builder.program("align", &[q.attention_weights(memory, heads.query - 1, plain.scale, 600)]);

    let long = script.rng.usize(300..600);
    script.call(encode, 24, &[(2, 0, 45), (0, 0, 1)]);
    script.call(decode, 0, &[(2, 0, 1)]);
    script.call(decode, 0, &[(0, 0, 62), (2, 1, 3)]);
    // New and longer caches arrive while others are in use.
    script.call(encode, 24, &[(5, 0, long)]);
    for step in 0..4 {
        script.call(decode, 0, &[(2, 4 + step, 1), (5, step, 1), (0, 62 + step, 1)]);
    }
    script.call(decode, 0, &[(5, 2, 140), (0, 30, 1)]);
    script.call(align, 0, &[(5, 0, 9), (2, 8, 2)]);
    // A reused slot, with less in it than before.
    script.call(encode, 24, &[(5, 0, 33)]);
    script.call(decode, 0, &[(5, 0, 2)]);
    script.call(decode, 0, &[(5, 2, 1)]);
    let crowd: Vec<_> = (0..19).map(|slot| (slot, 0, 3 + slot)).collect();
    script.call(encode, 24, &crowd);
    script.call(decode, 0, &crowd.iter().map(|&(slot, ..)| (slot, 0, 1)).collect::<Vec<_>>());
}
