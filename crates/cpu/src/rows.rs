//! The steps that work row by row.

use antiphon_graph::{
    Gather, Index, Input, NormKind, Pointwise, SpaceId, Span,
    plan::{Affine, Source, TableId, VectorId, View},
};

use crate::{
    backend::{Context, Scratch},
    math::{activate, largest, pairwise, snake, spread, sum},
    sample::at_least,
    simd::Simd,
    team::{Grid, Team},
};

/// Values in one task.
const TASK_VALUES: usize = 16 << 10;

/// Whether the row at `position` should let go of the pages of a table that it read. Each read maps up to 2 MB
/// around it, so without this the whole table would soon count as memory in use.
pub fn releases(position: usize) -> bool {
    position % 4 == 3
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
            Some(Gather::Broadcast) => values.copy_from_slice(self.row(view, self.layout.segment_of(space, row))),
            Some(Gather::Mirror(rows)) => {
                let (span, at) = self.within(view, space, row);
                let at = at.abs_diff(rows);
                values.copy_from_slice(self.row(view, span.start + at.min((2 * (span.len - 1)).abs_diff(at))));
            }
            Some(Gather::Prefix(_) | Gather::Unfold(_)) => unreachable!("no source gathers this way"),
            Some(Gather::Window(window)) => {
                let (span, at) = self.within(view, space, row);
                let first = (at * window.stride).wrapping_sub(window.padding);
                if view.stride == view.width
                    && window.dilation == 1
                    && first < span.len
                    && first + window.taps <= span.len
                {
                    values.copy_from_slice(
                        &self.buffers[view.buffer].get()[(span.start + first) * view.width..][..values.len()],
                    );
                } else {
                    for (tap, values) in values.chunks_exact_mut(view.width).enumerate() {
                        match first.wrapping_add(tap * window.dilation) {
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

    /// The span that `view` has of the segment that row `row` of `space` belongs to, and which of its rows that is.
    #[inline(always)]
    pub fn within(&self, view: &View, space: SpaceId, row: usize) -> (Span, usize) {
        let segment = self.layout.segment_of(space, row);
        (self.layout.spans(view.space)[segment], row - self.layout.spans(space)[segment].start)
    }

    /// Writes `input` to `out`, through `function` if there is one.
    #[inline(always)]
    pub fn apply(&self, function: Option<Pointwise<VectorId>>, input: &[f32], out: &mut [f32]) {
        match function {
            Some(Pointwise::Snake { frequency, gain }) => {
                snake(self.simd, input, &self.plan.vectors[frequency.0], &self.plan.vectors[gain.0], out)
            }
            Some(Pointwise::Plain(activation)) => {
                out.copy_from_slice(input);
                activate(self.simd, out, activation);
            }
            None => out.copy_from_slice(input),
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
                    self.add_entry(*table, entry, values, scratch);
                    self.tidy(*table, position);
                }
            },
        );
    }

    /// Sums the entries that each row of `indices` names among `rows` from `first`, for each of its channels in turn.
    pub fn embed(
        &self,
        indices: &View,
        (table, first, rows): (TableId, usize, usize),
        residual: Option<&View>,
        team: &mut Team<Scratch>,
        out: &mut [f32],
    ) {
        fill_rows(
            self.simd,
            team,
            out,
            self.plan.tables[table.0].row_len(),
            #[inline(always)]
            |row, values, scratch| {
                let (span, at) = self.within(indices, indices.space, row);
                values.fill(0.0);
                for (channel, &index) in self.row(indices, row).iter().enumerate() {
                    if (0.0..rows as f32).contains(&index) {
                        self.add_entry(table, first + channel * rows + index as usize, values, scratch);
                    }
                }
                self.tidy(table, span.position + at);
                if let Some(residual) = residual {
                    pairwise(values, self.row(residual, row), |sum, term| sum + term);
                }
            },
        );
    }

    #[inline(always)]
    fn add_entry(&self, table: TableId, entry: usize, values: &mut [f32], scratch: &mut Scratch) {
        let term = scratch.row.take(values.len());
        self.plan.tables[table.0].read(entry * values.len(), term);
        pairwise(values, term, |sum, term| sum + term);
    }

    fn tidy(&self, table: TableId, position: usize) {
        if releases(position) {
            let table = &self.plan.tables[table.0];
            table.release(0..table.shape()[0]);
        }
    }

    pub fn pick(&self, input: &View, team: &mut Team<Scratch>, out: &mut [f32]) {
        team.tiles(out, Grid::rows(1, TASK_VALUES.div_ceil(input.width)), |mut tile, _| {
            self.simd.enter(
                #[inline(always)]
                || {
                    for row in tile.rows() {
                        let (values, mut found) = (self.row(input, row), [0]);
                        at_least(self.simd, values, largest(self.simd, values), &mut found);
                        tile.row(row)[0] = found[0] as f32;
                    }
                },
            );
        });
    }

    pub fn pool(
        &self,
        input: &View,
        scores: Option<&View>,
        least_variance: f32,
        team: &mut Team<Scratch>,
        out: &mut [f32],
    ) {
        team.tiles(out, Grid::rows(2 * input.width, 1), |mut tile, scratch| {
            let (segment, width) = (tile.rows().start, input.width);
            let (rows, (means, variances)) =
                (self.layout.spans(input.space)[segment].rows(), tile.row(segment).split_at_mut(width));
            let (tops, totals) = scratch.row.take::<f32>(2 * width).split_at_mut(width);
            tops.fill(f32::NEG_INFINITY);
            if let Some(scores) = scores {
                rows.clone().for_each(|row| pairwise(tops, self.row(scores, row), f32::max));
            }
            [&mut *means, variances, totals].into_iter().for_each(|sums| sums.fill(0.0));
            // West's running update, which does not cancel as a sum of squares would.
            for row in rows {
                for (at, value) in self.row(input, row).iter().enumerate() {
                    let weight = scores.map_or(1.0, |scores| (self.row(scores, row)[at] - tops[at]).exp().max(1e-30));
                    let before = value - means[at];
                    totals[at] += weight;
                    means[at] += before * weight / totals[at];
                    variances[at] += weight * before * (value - means[at]);
                }
            }
            pairwise(variances, totals, |spread, total| (spread / total).max(least_variance).sqrt());
        });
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
