//! Attention as two products: queries by keys, and their softmax by values.

use std::ops::Range;

use antiphon_graph::{
    AttentionSpec, Heads, NormKind, Pairing, Rope, Span,
    plan::{Affine, View},
};

use crate::{
    backend::{Context, Scratch},
    block::BLOCK,
    cache::{Cache, Head},
    math::{self, exponentiate, largest},
    multiply::ROW_GROUP,
    panels::Panels,
    simd::Simd,
    team::{Grid, Team},
};

/// Query rows in a task, when segments are long.
const TASK_ROWS: usize = 4 * ROW_GROUP;

/// Positions whose angles are kept. Later ones are worked out when needed, so an endless stream takes no memory.
const KEPT_POSITIONS: usize = 1 << 14;

/// A rope's sines and cosines for the positions reached so far.
pub struct Angles {
    pub rope: Rope,
    table: Vec<(f32, f32)>,
}

impl Angles {
    pub fn new(rope: &Rope) -> Self {
        Self { rope: rope.clone(), table: Vec::new() }
    }

    /// Extends the table towards `positions`.
    pub fn reach(&mut self, positions: usize) {
        let frequencies = &self.rope.frequencies;
        for position in self.table.len() / frequencies.len().max(1)..positions.min(KEPT_POSITIONS) {
            self.table.extend(frequencies.iter().map(|frequency| (position as f32 * frequency).sin_cos()));
        }
    }

    #[inline(always)]
    fn rotate(&self, head: &mut [f32], position: usize) {
        let pairs = self.rope.frequencies.len();
        match self.table.get(position * pairs..(position + 1) * pairs) {
            Some(angles) => self.turn(head, angles.iter().copied()),
            None => {
                self.turn(head, self.rope.frequencies.iter().map(|frequency| (position as f32 * frequency).sin_cos()))
            }
        }
    }

    #[inline(always)]
    fn turn(&self, head: &mut [f32], angles: impl Iterator<Item = (f32, f32)>) {
        let turn =
            |a: &mut f32, b: &mut f32, (sin, cos): (f32, f32)| (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
        match self.rope.pairing {
            Pairing::Adjacent => {
                head.as_chunks_mut().0.iter_mut().zip(angles).for_each(|([a, b], angle)| turn(a, b, angle))
            }
            Pairing::Halves => {
                let (first, second) = head.split_at_mut(self.rope.frequencies.len());
                first.iter_mut().zip(second).zip(angles).for_each(|((a, b), angle)| turn(a, b, angle));
            }
        }
    }
}

/// Which of a cache's streams a segment uses, and how.
#[derive(Clone, Copy)]
pub struct Place {
    pub stream: usize,
    /// Positions that a sliding cache no longer holds. The two below do not count them.
    pub dropped: usize,
    /// The key that is level with the segment's first row.
    pub first: usize,
    /// Keys, once the segment's own are written.
    pub len: usize,
}

/// One use of a cache by all the segments of a call.
pub struct Attention<'a, S: Simd> {
    pub cx: &'a Context<'a, S>,
    pub cache: &'a Cache<S>,
    pub spec: &'a AttentionSpec,
    pub angles: Option<&'a Angles>,
    /// Of queries, and of keys.
    pub norms: [Option<Affine>; 2],
    /// Given a segment's number and span.
    pub place: &'a (dyn Fn(usize, Span) -> Place + Sync),
}

impl<S: Simd> Attention<'_, S> {
    /// Copies one head of a row into `out`, normed, and rotated to its position.
    #[inline(always)]
    fn read_head(&self, view: &View, norm: Option<&Affine>, span: Span, row: usize, head: usize, out: &mut [f32]) {
        out.copy_from_slice(&self.cx.row(view, row)[head * out.len()..][..out.len()]);
        if let Some(affine) = norm {
            self.cx.norm(out, NormKind::Rms, affine);
        }
        if let Some(angles) = self.angles {
            angles.rotate(out, self.spec.position.unwrap_or(span.position + row - span.start));
        }
    }

    fn write_head(&self, (keys, values): (View, View), segment: usize, head: usize, scratch: &mut Scratch) {
        let (simd, dim, span) = (self.cx.simd, self.spec.heads.dim, self.cx.layout.spans(keys.space)[segment]);
        let place = (self.place)(segment, span);
        let mut stored = self.cache.write(place.stream, head);
        stored.slide(place.dropped, place.first);
        stored.reserve(self.cache.format, dim, place.first, place.len);
        simd.enter(
            #[inline(always)]
            || {
                let key = scratch.row.take(dim);
                for at in 0..span.len {
                    self.read_head(&keys, self.norms[1].as_ref(), span, span.start + at, head, key);
                    stored.write_key(simd, place.first + at, key);
                }
                let row = |at| &self.cx.row(&values, span.start + at)[head * dim..][..dim];
                stored.write_values(simd, place.first, span.len, row, &mut scratch.row);
            },
        );
    }

    /// Writes each segment's keys and values to the cache.
    pub fn write(&self, fresh: (View, View), team: &mut Team<Scratch>) {
        let heads = self.spec.heads.key_value;
        team.run(self.cx.call.segments.len() * heads, |task, scratch| {
            self.write_head(fresh, task / heads, task % heads, scratch)
        });
    }

    /// Calls `each` with every segment that has some of `rows`, and a few of its rows at a time.
    fn groups(&self, query: &View, rows: Range<usize>, mut each: impl FnMut(usize, Span, Range<usize>)) {
        let mut row = rows.start;
        while row < rows.end {
            let segment = self.cx.layout.segment_of(query.space, row);
            let span = self.cx.layout.spans(query.space)[segment];
            let end = rows.end.min(span.rows().end).min(row + ROW_GROUP);
            each(segment, span, row..end);
            row = end;
        }
    }

    /// Leaves the scores of some `heads` of `rows` against the panels that cover `keys` in `scratch.sums`, head by
    /// head, and returns their stride.
    fn score(
        &self,
        query: &View,
        (span, rows): (Span, Range<usize>),
        (heads, stored): (Range<usize>, &Head<S>),
        keys: Range<usize>,
        scratch: &mut Scratch,
    ) -> usize {
        let (simd, panels) = (self.cx.simd, Panels::<S>::covering(keys));
        simd.enter(
            #[inline(always)]
            || {
                scratch.left.set(
                    simd,
                    self.cache.format,
                    heads.len() * rows.len(),
                    self.spec.heads.dim,
                    #[inline(always)]
                    |at, values| {
                        let (row, head) = (rows.start + at % rows.len(), heads.start + at / rows.len());
                        self.read_head(query, self.norms[0].as_ref(), span, row, head, values);
                        values.iter_mut().for_each(|value| *value *= self.spec.scale);
                    },
                );
            },
        );
        let stride = panels.len() * Panels::<S>::WIDTH;
        scratch.left.multiply(simd, stored.keys(), panels, 0, scratch.sums.take(heads.len() * rows.len() * stride));
        stride
    }

    /// Writes `fresh` keys and values if there are any, attends, and applies the gate.
    pub fn attend(
        &self,
        query: &View,
        mut fresh: Option<(View, View)>,
        gate: Option<View>,
        team: &mut Team<Scratch>,
        out: &mut [f32],
    ) {
        let (simd, Heads { query: heads, key_value, dim }) = (self.cx.simd, self.spec.heads);
        // With one row a segment, a single task reads each cached head, so it can write it too.
        let stepping = out.len() == self.cx.call.segments.len() * query.width;
        if let Some(fresh) = fresh.take_if(|_| !stepping) {
            self.write(fresh, team);
        }
        let group = heads / key_value;
        let grid = Grid {
            width: query.width,
            rows: if stepping { 1 } else { TASK_ROWS },
            columns: group * dim,
            downwards: !stepping,
        };
        team.tiles(out, grid, |mut tile, scratch| {
            let shared = tile.columns().start / (group * dim);
            self.groups(query, tile.rows(), |segment, span, rows| {
                if let Some(fresh) = fresh {
                    self.write_head(fresh, segment, shared, scratch);
                }
                let place = (self.place)(segment, span);
                let stored = self.cache.read(place.stream, shared);
                let seen = |row: usize| self.spec.reach.keys(place.first + row - span.start, place.len);
                // A block is also a whole number of panels.
                let keys = seen(rows.start).start / BLOCK * BLOCK..seen(rows.end - 1).end;
                // With few rows, the heads of a group take one pass over their keys together.
                let together = ROW_GROUP / rows.len();
                for first in (0..group).step_by(together) {
                    let heads = shared * group + first..shared * group + group.min(first + together);
                    let count = heads.len() * rows.len();
                    let stride = self.score(query, (span, rows.clone()), (heads, &stored), keys.clone(), scratch);
                    let (scores, mut totals) = (scratch.sums.get::<f32>(), [0.0; ROW_GROUP]);
                    simd.enter(
                        #[inline(always)]
                        || {
                            scratch.left.set(
                                simd,
                                self.cache.format,
                                count,
                                keys.len(),
                                #[inline(always)]
                                |at, weights| {
                                    let seen = seen(rows.start + at % rows.len());
                                    let (start, end) = (seen.start - keys.start, seen.end - keys.start);
                                    let scores = &scores[at * stride..][start..end];
                                    weights[..start].fill(0.0);
                                    weights[end..].fill(0.0);
                                    totals[at] =
                                        exponentiate(simd, scores, largest(simd, scores), &mut weights[start..end]);
                                },
                            );
                        },
                    );
                    let panels = Panels::<S>::covering(0..dim);
                    let stride = panels.len() * Panels::<S>::WIDTH;
                    let mixed = scratch.sums.take(count * stride);
                    scratch.left.multiply(simd, stored.values(), panels, keys.start, mixed);
                    for (at, (mixed, total)) in mixed.chunks_exact(stride).zip(totals).enumerate() {
                        let (row, member, factor) =
                            (rows.start + at % rows.len(), first + at / rows.len(), total.recip());
                        tile.row(row)[member * dim..][..dim]
                            .iter_mut()
                            .zip(mixed)
                            .for_each(|(out, mixed)| *out = mixed * factor);
                    }
                }
            });
            let Some(gate) = gate else { return };
            simd.enter(
                #[inline(always)]
                || {
                    for row in tile.rows() {
                        let gates = scratch.row.take(group * dim);
                        gates.copy_from_slice(&self.cx.row(&gate, row)[tile.columns()]);
                        math::gate(simd, tile.row(row), gates);
                    }
                },
            );
        });
    }

    /// Writes one head's probabilities, in rows of `width`.
    pub fn weights(&self, query: &View, head: usize, width: usize, team: &mut Team<Scratch>, out: &mut [f32]) {
        let simd = self.cx.simd;
        team.tiles(out, Grid::rows(width, ROW_GROUP), |mut tile, scratch| {
            self.groups(query, tile.rows(), |segment, span, rows| {
                let place = (self.place)(segment, span);
                let stored = self.cache.read(place.stream, self.spec.heads.shared(head));
                let stride = self.score(query, (span, rows.clone()), (head..head + 1, &stored), 0..place.len, scratch);
                simd.enter(
                    #[inline(always)]
                    || {
                        for (row, scores) in rows.zip(scratch.sums.get::<f32>().chunks_exact(stride)) {
                            let (weights, beyond) = tile.row(row).split_at_mut(place.len);
                            let scores = &scores[..place.len];
                            let factor = exponentiate(simd, scores, largest(simd, scores), weights).recip();
                            weights.iter_mut().for_each(|weight| *weight *= factor);
                            beyond.fill(0.0);
                        }
                    },
                );
            });
        });
    }
}
