//! Seeded checks that a backend equals the interpreter, shared by the tests of every backend.
//!
//! Each [`Case`] is a small graph with random, awkward sizes and a script of calls: uneven batches, state carried
//! between calls, rewinds and reused slots. Scratch memory is poisoned before every call.

use antiphon_weights::Checkpoint;
use fastrand::Rng;

use crate::{
    Activation, AttentionSpec, Backend, Bias, Builder, CacheKind, Call, Error, Graph, Heads, Index, Input, Interpreter,
    Keys, NormKind, Outputs, Pairing, Plan, Precision, ProgramId, Reach, Rope, Sampling, Segment, Session, Window,
};

/// Rows in the token table of a case.
const VOCABULARY: usize = 1003;

/// ‖found − expected‖ / ‖expected‖, or infinity if that is not a number.
pub fn relative_error(found: &[f32], expected: &[f32]) -> f64 {
    let difference: f64 = found.iter().zip(expected).map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2)).sum();
    let error = (difference / expected.iter().map(|&b| f64::from(b).powi(2)).sum::<f64>()).sqrt();
    if error.is_nan() || found.len() != expected.len() { f64::INFINITY } else { error }
}

/// The relative error that rounding to `precision` can explain in a case.
pub fn tolerance(precision: Precision) -> f64 {
    match precision {
        Precision::F32 => 1e-4,
        Precision::Bf16 => 0.02,
        Precision::Int8 => 0.05,
        Precision::Int4 => 0.4,
    }
}

/// One call of a case, with its input.
pub struct Turn {
    /// What to run.
    pub program: ProgramId,
    /// The streams.
    pub segments: Vec<Segment>,
    /// Their rows, if the program takes values.
    pub values: Vec<f32>,
    /// Their rows, if it takes tokens.
    pub tokens: Vec<u32>,
}

impl Turn {
    /// The call itself.
    pub fn call(&self) -> Call<'_> {
        let input = if self.values.is_empty() { Input::Tokens(&self.tokens) } else { Input::Values(&self.values) };
        Call::new(self.program, &self.segments, input)
    }
}

/// A graph and the calls to make of it.
pub struct Case {
    /// What it exercises, and its seed.
    pub name: String,
    /// The model.
    pub graph: Graph,
    /// The calls, in order.
    pub turns: Vec<Turn>,
}

/// One case of each kind, with sizes drawn from `seed`.
pub fn cases(seed: u64) -> Vec<Case> {
    type Kind = (&'static str, fn(&Builder, &mut Script));
    let kinds: [Kind; 5] = [
        ("products", products),
        ("convolutions", convolutions),
        ("unfused ops", unfused),
        ("encoder attention", encoder_attention),
        ("decoder", decoder),
    ];
    let build = |(name, describe): Kind| {
        let checkpoint = Checkpoint::random(seed);
        let (builder, mut script) =
            (Builder::new(&checkpoint), Script { rng: Rng::with_seed(seed), turns: Vec::new() });
        describe(&builder, &mut script);
        let graph = builder.finish().expect("a random checkpoint has every tensor");
        Case { name: format!("{name}, seed {seed}"), graph, turns: script.turns }
    };
    kinds.into_iter().map(build).collect()
}

impl Case {
    /// Runs the case on the backend that `load` makes, and describes the first departure from the interpreter.
    pub fn check(
        &self,
        precision: Precision,
        load: impl FnOnce(&Plan) -> Result<Box<dyn Backend>, Error>,
    ) -> Result<(), String> {
        let describe = |error: Error| format!("{}: {error}", self.name);
        let mut reference = Session::new(&self.graph, Box::new(Interpreter::new(&self.graph)));
        let mut session = Session::new(&self.graph, load(&Plan::new(&self.graph)).map_err(describe)?);
        for (number, turn) in self.turns.iter().enumerate() {
            // Banning every other segment's favourite makes the ban matter.
            let favourites = &reference.run(&turn.call()).map_err(describe)?.choices;
            let ban = |at: usize| Sampling { banned: [None, at.is_multiple_of(2).then_some(favourites[at].token)] };
            let sampling: Vec<_> = (0..favourites.len()).map(ban).collect();
            let call = Call { sampling: &sampling, ..turn.call() };
            session.poison().map_err(describe)?;
            let (found, expected) = (session.run(&call).map_err(describe)?, reference.run(&call).map_err(describe)?);
            compare(found, expected, &sampling, precision).map_err(|fault| {
                format!("{} in {precision:?}, call {number} {:?}: {fault}", self.name, turn.segments)
            })?;
        }
        Ok(())
    }
}

fn compare(found: &Outputs, expected: &Outputs, sampling: &[Sampling], precision: Precision) -> Result<(), String> {
    for (at, (found, expected)) in found.values.iter().zip(&expected.values).enumerate() {
        let error = relative_error(found, expected);
        if error > tolerance(precision) {
            return Err(format!("output {at} is off by {error:.1e}"));
        }
    }
    for (at, (choice, wanted)) in found.choices.iter().zip(&expected.choices).enumerate() {
        // Rounding may pick another token, so the choice is judged on the backend's own logits, its first output.
        let logits = &found.values[0][at * VOCABULARY..][..VOCABULARY];
        let allowed = || (0..VOCABULARY).filter(|&t| !is_suppressed(t) && sampling[at].banned[1] != Some(t as u32));
        let best = allowed().reduce(|best, t| if logits[t] > logits[best] { t } else { best }).expect("tokens remain");
        let log_probability = -allowed().map(|t| f64::from(logits[t] - logits[best]).exp()).sum::<f64>().ln();
        let agrees =
            choice.token as usize == best && (f64::from(choice.log_probability) - log_probability).abs() < 1e-3;
        if !agrees || (precision == Precision::F32 && choice.token != wanted.token) {
            return Err(format!("segment {at} chose {choice:?}, not token {best} at {log_probability}"));
        }
    }
    Ok(())
}

fn is_suppressed(token: usize) -> bool {
    token.is_multiple_of(3)
}

struct Script {
    rng: Rng,
    turns: Vec<Turn>,
}

impl Script {
    fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.rng.usize(..options.len())]
    }

    fn heads(&mut self) -> Heads {
        let key_value = self.pick(&[1, 2, 3]);
        Heads { query: key_value * self.pick(&[1, 1, 2]), key_value, dim: self.pick(&[16, 36, 52, 64, 128]) }
    }

    fn rope(&mut self, heads: Heads) -> Rope {
        Rope::new(self.pick(&[Pairing::Adjacent, Pairing::Halves]), self.pick(&[8, heads.dim]), 10_000.0)
    }

    /// Adds a call of `(slot, position, len)` segments, with rows of `width` values, or tokens if that is zero.
    fn call(&mut self, program: ProgramId, width: usize, segments: &[(usize, usize, usize)]) {
        let segments: Vec<_> = segments.iter().map(|&(slot, position, len)| Segment { slot, position, len }).collect();
        let rows: usize = segments.iter().map(|segment| segment.len).sum();
        let values = (0..rows * width).map(|_| self.rng.f32() * 4.0 - 1.5).collect();
        let tokens = (0..rows).map(|_| self.rng.u32(..VOCABULARY as u32)).collect();
        self.turns.push(Turn { program, segments, values, tokens });
    }

    /// Adds stateless calls from one row to hundreds, where no segment is shorter than `least`.
    fn batches(&mut self, program: ProgramId, width: usize, least: usize) {
        for lens in [&[0][..], &[1, 0, 2], &[self.rng.usize(130..260), 5, self.rng.usize(20..70)], &[11]] {
            let segments: Vec<_> = lens.iter().enumerate().map(|(slot, len)| (slot, 0, least + len)).collect();
            self.call(program, width, &segments);
        }
    }
}

fn products(builder: &Builder, script: &mut Script) {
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

fn convolutions(builder: &Builder, script: &mut Script) {
    let (channels, width) = (script.pick(&[1, 10]), script.pick(&[24, 40, 64]));
    let at = |name| builder.root().at(name);
    let first = Window { taps: script.pick(&[3, 31]), stride: script.pick(&[1, 2]), padding: script.pick(&[0, 1]) };
    let x = at("conv1").conv1d(builder.input(channels), width, first, Bias::No).activate(Activation::Tanh);
    let x = at("group").group_norm(x, 1e-5);
    let x = at("conv2").conv1d(x, 2 * width, Window { taps: 3, stride: 2, padding: 1 }, Bias::Yes);
    let x =
        x.activate(Activation::Gelu) + x.lookup(&[(at("places").tensor("weight", &[200, 2 * width]), Index::Position)]);
    let y = at("conv3").conv1d(x.halves().1, 20, Window { taps: 3, stride: 1, padding: 1 }, Bias::Yes);
    script.batches(builder.program("convolutions", &[x, y]), channels, first.taps);
}

fn unfused(builder: &Builder, script: &mut Script) {
    let width = script.pick(&[10, 72, 200]);
    let x = builder.root().at("norm").norm(builder.input(width), NormKind::Layer, Bias::Yes, 1e-5);
    let (a, b) = x.halves();
    let y = a.activate(Activation::Gelu) * b.activate(Activation::Tanh) + a.activate(Activation::Silu);
    script.batches(builder.program("unfused", &[x, b, y, y.last()]), width, 1);
}

fn encoder_attention(builder: &Builder, script: &mut Script) {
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

fn decoder(builder: &Builder, script: &mut Script) {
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
    let suppressed: Vec<u32> =
        (0..VOCABULARY).filter(|&token| is_suppressed(token)).map(|token| token as u32).collect();
    let decode = builder.program("decode", &[logits, x, logits.choose(&suppressed)]);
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
