//! Gated DeltaNet, a chunk of rows at a time. A decoding step is a chunk of one, which is the plain recurrence.
//!
//! Within a chunk the state S stays as it was at the start. With g(s, t) the decay between rows s and t, and g(t)
//! that since the start, row t writes u(t) under its key and reads o(t):
//!
//! ```text
//! u(t) = strength(t) (v(t) - g(t) Sᵀk(t) - sum over s < t of g(s, t) k(s)·k(t) u(s))
//! o(t) = g(t) Sᵀq(t) + sum over s <= t of g(s, t) k(s)·q(t) u(s)
//! ```
//!
//! So S is read once for the whole chunk, by the ordinary product, and rewritten once.

use std::{
    ops::Range,
    sync::{Mutex, PoisonError},
};

use antiphon_graph::{
    Activation, DeltaSpec, Format, NormKind, Snapshot,
    plan::{Affine, VectorId, View},
};

use crate::{
    backend::{Context, Scratch},
    math::{activate, dot, pairwise, sigmoid},
    panels::{Aligned, Panels},
    simd::{Floats, Simd},
    team::{Team, Tile},
};

type Delta = antiphon_graph::Delta<View, VectorId>;

/// Rows in a chunk. The sums within one grow with its square. A prompt that is cut at multiples of this is rounded
/// exactly as it would be whole.
const CHUNK: usize = 8;
/// A decay below this is taken as zero, which keeps slow subnormal numbers out of the state.
const FORGOTTEN: f32 = 1e-12;

/// The state of one value head: its matrix as f32 panels, and then the last rows of its query, key and value.
type Head = Mutex<Aligned>;

/// The state of one layer.
#[derive(Default)]
pub struct Recurrence {
    /// By slot: its heads, and their snapshots.
    slots: Vec<[Vec<Head>; 2]>,
    /// The convolution by tap and channel.
    taps: Vec<f32>,
    /// Where each segment of the call starts, and where the last ends.
    edges: Vec<usize>,
}

impl Recurrence {
    pub fn snapshot(&mut self, slot: usize, way: Snapshot) {
        let [live, saved] = &mut self.slots[slot];
        let (from, to) = if way == Snapshot::Save { (live, saved) } else { (saved, live) };
        for heads in from.iter_mut().zip(to) {
            let [from, to] = <[_; 2]>::from(heads).map(|head| head.get_mut().unwrap_or_else(PoisonError::into_inner));
            to.take::<f32>(from.get::<f32>().len()).copy_from_slice(from.get());
        }
    }

    pub fn advance<S: Simd>(&mut self, cx: &Context<S>, delta: &Delta, team: &mut Team<Scratch>, out: &mut [f32]) {
        let (spec, space) = (delta.spec, delta.mixed.space);
        let spans = cx.layout.spans(space);
        if self.taps.is_empty() {
            let stored = &cx.plan.vectors[delta.convolution.0];
            self.taps.extend((0..spec.taps).flat_map(|tap| stored[tap..].iter().step_by(spec.taps)));
        }
        self.edges.clear();
        self.edges.extend(spans.iter().map(|span| span.start).chain([cx.layout.rows(space)]));
        let slots = spans.iter().fold(self.slots.len(), |slots, span| slots.max(span.slot + 1));
        self.slots.resize_with(slots, || [(); 2].map(|()| (0..spec.value_heads).map(|_| Head::default()).collect()));

        team.bands(out, spec.value_heads * spec.value_dim, &self.edges, spec.value_dim, |mut tile, scratch| {
            let span = spans[cx.layout.segment_of(space, tile.rows().start)];
            let task = Task { cx, delta, taps: &self.taps, head: tile.columns().start / spec.value_dim };
            let mut state = self.slots[span.slot][0][task.head].lock().unwrap_or_else(PoisonError::into_inner);
            let matrix_len = task.shape().len(spec.value_dim);
            let state = state.take::<f32>(matrix_len + (spec.taps - 1) * task.width());
            if span.position == 0 {
                state.fill(0.0);
            }
            let (matrix, history) = state.split_at_mut(matrix_len);
            cx.simd.enter(
                #[inline(always)]
                || {
                    for first in span.rows().step_by(CHUNK) {
                        task.chunk(first..span.rows().end.min(first + CHUNK), matrix, history, &mut tile, scratch);
                    }
                },
            );
        });
    }
}

/// One value head of one segment.
struct Task<'a, S> {
    cx: &'a Context<'a, S>,
    delta: &'a Delta,
    taps: &'a [f32],
    head: usize,
}

/// The scalars of a chunk, by row t and then by row s up to it.
#[derive(Default)]
struct Factors {
    strengths: [f32; CHUNK],
    /// g(t).
    since_start: [f32; CHUNK],
    /// g(s, last row).
    until_end: [f32; CHUNK],
    /// g(s, t) k(s)·k(t).
    keys: [[f32; CHUNK]; CHUNK],
    /// g(s, t) k(s)·q(t).
    queries: [[f32; CHUNK]; CHUNK],
}

impl<S: Simd> Task<'_, S> {
    #[inline(always)]
    fn shape(&self) -> Panels<S> {
        Panels::new(Format::F32, self.delta.spec.key_dim)
    }

    /// The channels of its query, key and value, with the last filled up to whole panels.
    #[inline(always)]
    fn width(&self) -> usize {
        2 * self.delta.spec.key_dim + self.delta.spec.value_dim.next_multiple_of(Panels::<S>::WIDTH)
    }

    #[inline(always)]
    fn chunk(
        &self,
        rows: Range<usize>,
        matrix: &mut [f32],
        history: &mut [f32],
        tile: &mut Tile<f32>,
        scratch: &mut Scratch,
    ) {
        let (simd, DeltaSpec { key_dim, value_dim, .. }, width) = (self.cx.simd, self.delta.spec, self.width());
        let (count, panel) = (rows.len(), Panels::<S>::WIDTH);
        let (mixed, window) = scratch.row.take(2 * count * width + history.len()).split_at_mut(count * width);
        self.convolve(rows.clone(), history, window, mixed);
        let factors = self.factors(rows.clone(), mixed);
        scratch.left.set(
            simd,
            Format::F32,
            2 * count,
            key_dim,
            #[inline(always)]
            |at, values| values.copy_from_slice(&mixed[at / 2 * width + at % 2 * key_dim..][..key_dim]),
        );
        let (panels, columns) = (Panels::<S>::covering(0..value_dim), width - 2 * key_dim);
        let recalled = scratch.sums.take::<f32>(2 * count * columns);
        scratch.left.multiply(simd, (self.shape(), bytemuck::cast_slice(matrix)), panels, 0, recalled);
        for (at, start) in (2 * key_dim..width).step_by(panel).enumerate() {
            let mut written = [[Floats::splat(simd, 0.0); 2]; CHUNK];
            for (t, recalled) in recalled.chunks_exact(2 * columns).enumerate() {
                for side in 0..2 {
                    // What the row reads takes the place of its value.
                    let (value, recalled) =
                        (&mut mixed[t * width + start + side * S::LANES..], &recalled[at * panel + side * S::LANES..]);
                    let mut read = Floats::load(simd, recalled) * factors.since_start[t];
                    let mut known = Floats::load(simd, &recalled[columns..]) * factors.since_start[t];
                    for (s, written) in written[..t].iter().enumerate() {
                        known = written[side].mul_add(factors.keys[t][s], known);
                        read = written[side].mul_add(factors.queries[t][s], read);
                    }
                    written[t][side] = (Floats::load(simd, value) - known) * factors.strengths[t];
                    written[t][side].mul_add(factors.queries[t][t], read).store(value);
                }
            }
            for (written, &kept) in written[..count].iter_mut().zip(&factors.until_end) {
                *written = [written[0] * kept, written[1] * kept];
            }
            let columns = &mut matrix[at * key_dim * panel..][..key_dim * panel];
            let (keys, kept) = (&mixed[key_dim..], factors.since_start[count - 1]);
            // Fixed counts unroll.
            match count {
                1 => rewrite(simd, columns, kept, &written[..1], keys, width),
                CHUNK => rewrite(simd, columns, kept, &written, keys, width),
                _ => rewrite(simd, columns, kept, &written[..count], keys, width),
            }
        }
        let affine = Affine { weight: self.delta.norm, bias: None, epsilon: self.delta.epsilon };
        for (row, mixed) in rows.zip(mixed.chunks_exact_mut(width)) {
            let (read, gates) =
                (&mut mixed[2 * key_dim..][..value_dim], &self.cx.row(&self.delta.gate, row)[tile.columns()]);
            self.cx.norm(read, NormKind::Rms, &affine);
            let out = tile.row(row);
            out.copy_from_slice(gates);
            activate(simd, out, Activation::Silu);
            pairwise(out, read, |gate, read| gate * read);
        }
    }

    /// Fills `mixed` with the query, key and value of each of `rows`, and moves `history` on. `window` is scratch.
    #[inline(always)]
    fn convolve(&self, rows: Range<usize>, history: &mut [f32], window: &mut [f32], mixed: &mut [f32]) {
        let (simd, spec, width) = (self.cx.simd, self.delta.spec, self.width());
        let [query, key, value] = spec.starts(self.head);
        let parts =
            [(0, query, spec.key_dim), (spec.key_dim, key, spec.key_dim), (2 * spec.key_dim, value, spec.value_dim)];
        window[..history.len()].copy_from_slice(history);
        for (row, own) in rows.zip(window[history.len()..].chunks_exact_mut(width)) {
            for (to, from, len) in parts {
                own[to..][..len].copy_from_slice(&self.cx.row(&self.delta.mixed, row)[from..][..len]);
            }
        }
        history.copy_from_slice(&window[mixed.len()..]);
        for (t, mixed) in mixed.chunks_exact_mut(width).enumerate() {
            mixed.fill(0.0);
            for (taps, inputs) in self.taps.chunks_exact(spec.channels()).zip(window[t * width..].chunks_exact(width)) {
                for (to, from, len) in parts {
                    for ((sum, tap), input) in mixed[to..][..len].iter_mut().zip(&taps[from..]).zip(&inputs[to..]) {
                        *sum += tap * input;
                    }
                }
            }
            activate(simd, mixed, Activation::Silu);
            for (head, divisor) in mixed.chunks_exact_mut(spec.key_dim).zip([spec.key_dim as f32, 1.0]) {
                let factor = ((dot(simd, head, head) + DeltaSpec::LENGTH_EPSILON) * divisor).sqrt().recip();
                head.iter_mut().for_each(|value| *value *= factor);
            }
        }
    }

    #[inline(always)]
    fn factors(&self, rows: Range<usize>, mixed: &[f32]) -> Factors {
        let (&Self { cx, delta, head, .. }, dim, width) = (self, self.delta.spec.key_dim, self.width());
        let (rate, bias) = (cx.plan.vectors[delta.rate.0][head], cx.plan.vectors[delta.decay_bias.0][head]);
        let (mut factors, mut since_start) = (Factors::default(), 1.0);
        for (t, row) in rows.enumerate() {
            let x = cx.row(&delta.decay, row)[head] + bias;
            let decay = (rate * (x.max(0.0) + (-x.abs()).exp().ln_1p())).exp();
            for kept in factors.until_end[..t].iter_mut().chain([&mut since_start]) {
                *kept = if *kept * decay < FORGOTTEN { 0.0 } else { *kept * decay };
            }
            (factors.until_end[t], factors.since_start[t]) = (1.0, since_start);
            factors.strengths[t] = sigmoid(cx.row(&delta.strength, row)[head]);
            let (query, key) = mixed[t * width..][..2 * dim].split_at(dim);
            for s in 0..=t {
                let earlier = &mixed[s * width + dim..][..dim];
                factors.keys[t][s] = factors.until_end[s] * dot(cx.simd, earlier, key);
                factors.queries[t][s] = factors.until_end[s] * dot(cx.simd, earlier, query);
            }
        }
        factors
    }
}

/// Decays one panel of a matrix, and adds what each row has `written` under its key. `keys` are `stride` apart.
#[inline(always)]
fn rewrite<S: Simd>(simd: S, columns: &mut [f32], kept: f32, written: &[[Floats<S>; 2]], keys: &[f32], stride: usize) {
    let depth = columns.len() / Panels::<S>::WIDTH;
    let mut rows = [&keys[..depth]; CHUNK];
    for (s, row) in rows[..written.len()].iter_mut().enumerate() {
        *row = &keys[s * stride..][..depth];
    }
    for (channel, cells) in (0..depth).zip(columns.chunks_exact_mut(Panels::<S>::WIDTH)) {
        let mut sums = [Floats::load(simd, cells) * kept, Floats::load(simd, &cells[S::LANES..]) * kept];
        for (written, key) in written.iter().zip(&rows) {
            sums = [written[0].mul_add(key[channel], sums[0]), written[1].mul_add(key[channel], sums[1])];
        }
        sums[0].store(cells);
        sums[1].store(&mut cells[S::LANES..]);
    }
}
