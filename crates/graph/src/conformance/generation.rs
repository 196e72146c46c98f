//! Cases for the ops of codecs and speech generators.

use super::script::{Script, VOCABULARY, suppressed};
use crate::{
    Activation, Affine, AttentionSpec, Bias, Builder, CacheKind, Keys, Module, NormKind, Past, Reach, Value, Window,
};

fn causal<'b>(module: Module<'b>, x: Value<'b>, width: usize, window: Window, past: Past) -> Value<'b> {
    module.conv1d(x.history(window, past), width, window, Bias::Yes)
}

/// A stream that goes down in rate, through a sliding attention, and up again.
pub fn codec(builder: &Builder, script: &mut Script) {
    let (channels, width, stride) = (script.pick(&[1, 6]), script.pick(&[24, 64]), script.pick(&[2, 5]));
    let at = |name| builder.root().at(name);
    let snake = |name, x| Value::snake(x, at(name).tensor("alpha", &[width]), at(name).tensor("beta", &[width]));
    let x = causal(at("first"), builder.input(channels), width, Window::new(7, 1), Past::Silent);
    let dilated = Window { dilation: script.pick(&[1, 3, 9]), ..Window::new(3, 1) };
    let inner = causal(at("dilated"), snake("before", x), width, dilated, Past::Silent);
    let x = x + at("point").linear(snake("after", inner), width, Bias::Yes);
    let low = causal(at("down"), x.activate(Activation::Elu), width, Window::new(2 * stride, stride), Past::Held);

    let (heads, back) = (script.heads(), script.pick(&[5, 20, 71]));
    let project = |name, count| at(name).linear(low, count * heads.dim, Bias::No);
    let (query, cache) = (project("q", heads.query), builder.cache(CacheKind::Sliding(back), heads));
    let keys = Keys::Appended(project("k", heads.key_value), project("v", heads.key_value), cache);
    let spec = AttentionSpec {
        rope: Some(script.rope(heads)),
        reach: Reach { back: Some(back), ..Reach::CAUSAL },
        ..AttentionSpec::new(heads)
    };
    let attended = at("attention").attend(query, keys, &spec);

    let depthwise = |name, x, taps, times: usize, bias: bool| {
        let (window, outputs) = (Window::new(taps, 1), times * width);
        let weight = at(name).tensor("weight", &[taps, outputs]);
        at(name).depthwise(
            Value::history(x, window, Past::Silent).window(window),
            weight,
            bias.then(|| at(name).tensor("bias", &[outputs])),
        )
    };
    let doubled = depthwise("double", depthwise("smooth", low, 7, 1, true), 2, 2, false).unfold(2);
    let high =
        causal(at("up"), low.activate(Activation::Elu), stride * 10, Window::new(2, 1), Past::Silent).unfold(stride);
    let samples = causal(at("last"), high.activate(Activation::Elu), 3, Window::new(3, 1), Past::Silent);
    let program = builder.program("codec", &[x, attended, doubled, high, samples, low.halves().1.unfold(2)]);

    let mut positions = [0; 4];
    let calls: [&[(usize, usize)]; 9] = [
        &[(1, 4)],
        &[(0, 150), (1, 1)],
        &[(0, 100), (3, 9)],
        &[(1, 2), (3, 1), (0, 1)],
        &[(0, 1), (3, 40)],
        &[(3, 2), (0, 200)],
        &[(0, 2), (3, 1), (1, 1)],
        // Slot 0 starts again here.
        &[(0, 1), (3, 3)],
        &[(0, 7)],
    ];
    for (number, call) in calls.into_iter().enumerate() {
        positions[0] *= usize::from(number != 7);
        let segments: Vec<_> = call.iter().map(|&(slot, frames)| (slot, positions[slot], frames * stride)).collect();
        segments.iter().for_each(|&(slot, _, len)| positions[slot] += len);
        script.call(program, channels, &segments);
    }
}

/// Picks by products of the input, which are exact at every precision, and embeddings of picks and of given indices.
pub fn quantiser(builder: &Builder, script: &mut Script) {
    let (width, rows) = (script.pick(&[20, 256]), script.pick(&[7, 300, 2048]));
    let (at, input) = (|name| builder.root().at(name), builder.input(width));
    let table = at("table").tensor("weight", &[4 * rows, width]);
    let code = at("search").linear(input, rows, Bias::Yes).pick();
    let residual = input + code.embed(table.clone(), rows, rows);
    // The inputs lie from -1.5 to 2.5, so some are outside these two rows on either side.
    let summed = input.channels(3..14).embed(table, 1, 2);
    script.batches(builder.program("quantiser", &[residual, summed]), width, 1);
}

pub fn pooling(builder: &Builder, script: &mut Script) {
    let (width, dilation) = (script.pick(&[16, 72]), script.pick(&[1, 4]));
    let (at, input) = (|name| builder.root().at(name), builder.input(width));
    let window = Window { dilation, ..Window::new(3, 1) };
    let x = input + at("same").conv1d(input.mirror(dilation), width, window, Bias::Yes).activate(Activation::Relu);
    let plain = x.pool(None, 1e-12);
    let gate = at("excite").linear(plain.halves().0, width, Bias::Yes).activate(Activation::Sigmoid);
    let scores = at("score").linear(x * gate.broadcast(x), width, Bias::No) + plain.halves().1.broadcast(x);
    script.batches(builder.program("pooling", &[x, plain, x.pool(Some(scores), 0.3)]), width, dilation + 1);
}

/// A depth decoder: each draw is embedded for the next step, as one program and a step at a time.
pub fn frames(builder: &Builder, script: &mut Script) {
    let (heads, width, steps, normed) = (script.heads(), 64, script.pick(&[3, 9]), script.rng.bool());
    let (at, rope) = (|name| builder.root().at(name), script.rng.bool().then(|| script.rope(heads)));
    let cache = builder.cache(CacheKind::Frame(steps + 1), heads);
    let layer = |x, position| {
        let input = at("ln").norm(x, NormKind::Rms, Bias::No, 1e-6);
        let project = |name, count| at(name).linear(input, count * heads.dim, Bias::No);
        let query = project("q", heads.query);
        let keys = Keys::Appended(project("k", heads.key_value), project("v", heads.key_value), cache);
        let spec = AttentionSpec {
            rope: rope.clone(),
            reach: Reach::CAUSAL,
            position: Some(position),
            ..AttentionSpec::new(heads)
        };
        let norms = ["q_norm", "k_norm"].map(|name| Affine {
            weight: at(name).tensor("weight", &[heads.dim]),
            bias: None,
            epsilon: 1e-6,
        });
        let attended = at("attention").attend_with(query, keys, &spec, normed.then_some(norms), None);
        at("ln").norm(x + at("o").linear(attended, width, Bias::No), NormKind::Rms, Bias::No, 1e-6)
    };
    let (table, mut hidden) = (at("embed").tensor("weight", &[steps * VOCABULARY, width]), builder.input(width).last());
    // Nothing reads the first position's result, but its keys are needed.
    layer(hidden, 0);
    let (mut results, mut draws) = (Vec::new(), Vec::new());
    for step in 0..steps {
        results.push(at("heads").at(step).linear(hidden, VOCABULARY, Bias::No));
        draws.push(results[step].draw(&suppressed(), step.min(1)));
        hidden = layer(draws[step].embed(table.clone(), step * VOCABULARY, VOCABULARY), step + 1);
    }
    let frame = builder.program("frame", &[results, draws].concat());
    let stepwise = [0, 1, 2].map(|position| builder.program("step", &[layer(builder.input(width).last(), position)]));

    script.call(frame, width, &[(0, 0, 3)]);
    script.call(frame, width, &[(0, 3, 1)]);
    script.call(frame, width, &[(4, 70, 1), (0, 4, 1), (1, 0, 5)]);
    script.call(frame, width, &Vec::from_iter((0..11).map(|slot| (slot, slot, 1))));
    for program in stepwise {
        script.call(program, width, &[(12, 0, 1), (0, 0, 1)]);
    }
}
