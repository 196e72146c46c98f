//! The steps that work row by row.

use antiphon_graph::{
    Gather, Index, Input, NormKind, SpaceId,
    plan::{Affine, Source, TableId, View},
};

use crate::{
    backend::{Context, Scratch},
    math::{pairwise, spread, sum},
    simd::Simd,
    team::{Grid, Team},
};

/// Values in one task.
const TASK_VALUES: usize = 16 << 10;

/// Whether the row at `position` should let go of the pages of a table that it read. Each read maps its neighbours
/// too, so without this the whole table would soon count as memory in use.
pub fn releases(position: usize) -> bool {
    position % 32 == 31
}

/// Has `fill` write each row of `out`, given its number.
pub fn fill_rows<S: Simd>(
    simd: S,
    team: &mut Team<Scratch>,
    out: &mut [f32],
    width: usize,
    fill: impl Fn(usize, &mut [f32], &mut Scratch) + Sync,
) {
    team.tiles(out, Grid::rows(width, TASK_VALUES.div_ceil(width)), |mut tile, scratch| {
        simd.enter(
            #[inline(always)]
            || {
                for row in tile.rows() {
                    fill(row, tile.row(row), scratch);
                }
            },
        );
    });
}

impl<S: Simd> Context<'_, S> {
    /// Fills `values` with row `row` of `source`, as seen from `space`.
    #[inline(always)]
    pub fn read_source(&self, source: &Source, space: SpaceId, row: usize, values: &mut [f32]) {
        let view = &source.view;
        match source.gather {
            None => values.copy_from_slice(self.row(view, row)),
            Some(Gather::Last) => {
                values.copy_from_slice(self.row(view, self.layout.spans(view.space)[row].rows().end - 1))
            }
            Some(Gather::Repeat(times)) => values.copy_from_slice(self.row(view, self.routing.visit(row) / times)),
            Some(Gather::Window(window)) => {
                let segment = self.layout.segment_of(space, row);
                let span = self.layout.spans(view.space)[segment];
                let first =
                    ((row - self.layout.spans(space)[segment].start) * window.stride).wrapping_sub(window.padding);
                if view.stride == view.width && first < span.len && first + window.taps <= span.len {
                    values.copy_from_slice(
                        &self.buffers[view.buffer].get()[(span.start + first) * view.width..][..values.len()],
                    );
                } else {
                    for (tap, values) in values.chunks_exact_mut(view.width).enumerate() {
                        match first.wrapping_add(tap) {
                            at if at < span.len => values.copy_from_slice(self.row(view, span.start + at)),
                            _ => values.fill(0.0),
                        }
                    }
                }
            }
        }
        if let Some((kind, affine)) = &source.norm {
            self.norm(values, *kind, affine);
        }
    }

    #[inline(always)]
    pub fn norm(&self, values: &mut [f32], kind: NormKind, affine: &Affine) {
        let count = values.len() as f32;
        let mean = if kind == NormKind::Layer { sum(self.simd, values) / count } else { 0.0 };
        self.normalise(values, mean, spread(self.simd, values, mean) / count, affine);
    }

    #[inline(always)]
    fn normalise(&self, values: &mut [f32], mean: f32, variance: f32, affine: &Affine) {
        let factor = (variance + affine.epsilon).sqrt().recip();
        pairwise(values, &self.plan.vectors[affine.weight.0], |value, weight| (value - mean) * factor * weight);
        if let Some(bias) = affine.bias {
            pairwise(values, &self.plan.vectors[bias.0], |value, bias| value + bias);
        }
    }

    /// Tables stay in the checkpoint's file, since a call reads only a few of their rows.
    pub fn lookup(&self, tables: &[(TableId, Index)], view: &View, team: &mut Team<Scratch>, out: &mut [f32]) {
        fill_rows(
            self.simd,
            team,
            out,
            view.width,
            #[inline(always)]
            |row, values, scratch| {
                let span = self.layout.spans(view.space)[self.layout.segment_of(view.space, row)];
                let position = span.position + row - span.start;
                values.fill(0.0);
                for (table, by) in tables {
                    let entry = match (by, self.call.input) {
                        (Index::Token, Input::Tokens(tokens)) => tokens[row] as usize,
                        _ => position,
                    };
                    let (table, term) = (&self.plan.tables[table.0], scratch.row.take(view.width));
                    table.read(entry * view.width, term);
                    pairwise(values, term, |sum, term| sum + term);
                    if releases(position) {
                        table.release(0..table.shape()[0]);
                    }
                }
            },
        );
    }

    /// `moments` is scratch for each row's mean and spread.
    pub fn group_norm(
        &self,
        input: &View,
        affine: &Affine,
        team: &mut Team<Scratch>,
        moments: &mut [f32],
        out: &mut [f32],
    ) {
        let (simd, width, spans) = (self.simd, input.width, self.layout.spans(input.space));
        team.tiles(moments, Grid::rows(2, TASK_VALUES.div_ceil(width)), |mut tile, _| {
            simd.enter(
                #[inline(always)]
                || {
                    for row in tile.rows() {
                        let mean = sum(simd, self.row(input, row)) / width as f32;
                        tile.row(row).copy_from_slice(&[mean, spread(simd, self.row(input, row), mean)]);
                    }
                },
            );
        });
        // A segment's mean and variance replace those of its first row.
        let moments = moments.as_chunks_mut::<2>().0;
        for span in spans {
            let rows = || moments[span.rows()].iter().map(|moments| moments.map(f64::from));
            let mean = rows().map(|[mean, _]| mean).sum::<f64>() / span.len as f64;
            let spread: f64 = rows().map(|[own, spread]| spread / width as f64 + (own - mean).powi(2)).sum();
            moments[span.start] = [mean as f32, (spread / span.len as f64) as f32];
        }
        fill_rows(
            simd,
            team,
            out,
            width,
            #[inline(always)]
            |row, values, _| {
                let [mean, variance] = moments[spans[self.layout.segment_of(input.space, row)].start];
                values.copy_from_slice(self.row(input, row));
                self.normalise(values, mean, variance, affine);
            },
        );
    }
}
