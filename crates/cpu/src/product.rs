//! The product step: gather, normalise and quantise a few rows, multiply, and finish them while they are in cache.

use antiphon_graph::plan::Product;

use crate::{
    backend::{Context, Scratch},
    math::{activate, pairwise},
    multiply::ROW_GROUP,
    panels::Panels,
    simd::Simd,
    team::{Grid, Team},
};

/// The most rows in a task: enough to hide the reading of the weights, few enough to stay in cache.
const TASK_ROWS: usize = 4 * ROW_GROUP;
/// Tasks per thread that let a fast thread make up for a slow one.
const TASKS_PER_THREAD: usize = 4;
/// Multiplications below which a task costs more to hand over than to do.
const TASK_WORK: usize = 32 << 10;
/// Sums that are multiplied before they are finished. A multiple of every panel width.
const STRIP_SUMS: usize = 4096;

fn grid(rows: usize, width: usize, depth: usize, panel: usize, threads: usize) -> Grid {
    let bands = rows.div_ceil(TASK_ROWS);
    let bands = if bands < threads { bands } else { bands.next_multiple_of(threads) };
    let band_rows = rows.div_ceil(bands).next_multiple_of(if bands > 1 { 4 } else { 1 });
    let wanted = (rows * width * depth / TASK_WORK).clamp(1, threads * TASKS_PER_THREAD);
    let wanted = if wanted > threads { wanted / threads * threads } else { wanted };
    Grid {
        width,
        rows: band_rows,
        columns: width.div_ceil(wanted.div_ceil(bands)).next_multiple_of(panel),
        downwards: false,
    }
}

pub fn product<S: Simd>(cx: &Context<S>, step: &Product, team: &mut Team<Scratch>, out: &mut [f32]) {
    let (simd, weight, packed) = (cx.simd, &cx.plan.weights[step.weight.0], cx.weights.get(step.weight));
    let (width, depth, panel) = (step.out.width, weight.matrix.depth(), Panels::<S>::WIDTH);
    let bias = step.bias.map(|id| &cx.plan.vectors[id.0][..]);
    let grid = grid(out.len() / width, width, depth, panel, team.threads());
    team.tiles(out, grid, |mut tile, scratch| {
        let (rows, columns) = (tile.rows(), tile.columns());
        // Each thread prepares the rows for itself, which is quicker than waiting for another to share them.
        if scratch.prepared.replace((cx.serial, rows.start)) != Some((cx.serial, rows.start)) {
            simd.enter(
                #[inline(always)]
                || {
                    scratch.left.set(
                        simd,
                        packed.0.format,
                        rows.len(),
                        depth,
                        #[inline(always)]
                        |row, values| {
                            cx.read_source(&step.source, step.out.space, rows.start + row, values);
                        },
                    );
                },
            );
        }
        let strip = (STRIP_SUMS / rows.len()).next_multiple_of(panel);
        for start in columns.clone().step_by(strip) {
            let end = columns.end.min(start + strip);
            let panels = Panels::<S>::covering(start..end);
            let stride = panels.len() * panel;
            let (sums, gated) = scratch.sums.take(2 * rows.len() * stride).split_at_mut(rows.len() * stride);
            scratch.left.multiply(simd, packed, panels.clone(), 0, sums);
            if weight.gated {
                let half = width.div_ceil(panel);
                scratch.left.multiply(simd, packed, half + panels.start..half + panels.end, 0, gated);
            }
            simd.enter(
                #[inline(always)]
                || {
                    for ((row, sums), gated) in
                        rows.clone().zip(sums.chunks_exact_mut(stride)).zip(gated.chunks_exact_mut(stride))
                    {
                        if let Some(bias) = bias {
                            pairwise(sums, &bias[start..end], |sum, bias| sum + bias);
                        }
                        if let Some(activation) = step.activation {
                            activate(simd, sums, activation);
                        }
                        if weight.gated {
                            if let Some(bias) = bias {
                                pairwise(gated, &bias[width + start..width + end], |sum, bias| sum + bias);
                            }
                            pairwise(sums, gated, |gate, value| gate * value);
                        }
                        if let Some(residual) = &step.residual {
                            pairwise(sums, &cx.row(residual, row)[start..end], |sum, residual| sum + residual);
                        }
                        tile.row(row)[start - columns.start..end - columns.start].copy_from_slice(&sums[..end - start]);
                    }
                },
            );
        }
    });
}
