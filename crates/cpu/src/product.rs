//! The product step: gather, normalise and quantise a few rows, multiply, and finish them while they are in cache.

use antiphon_graph::plan::Product;

use crate::{
    backend::{Context, Scratch},
    math::{activate, pairwise},
    multiply::{ROW_GROUP, STREAMED_ROWS},
    panels::Panels,
    simd::Simd,
    team::{Grid, Team, Tile},
};

/// The most rows in a task: enough to hide the reading of the weights, few enough to stay in cache.
pub const TASK_ROWS: usize = 4 * ROW_GROUP;
/// Tasks per thread that let a fast thread make up for a slow one.
const TASKS_PER_THREAD: usize = 4;
/// Multiplications below which a task costs more to hand over than to do.
const TASK_WORK: usize = 32 << 10;
/// Weights below which a thread's share of a product that is bound by memory stays in one piece: streams start slowly.
const STREAM_WORK: usize = 1 << 20;
/// Sums that are multiplied before they are finished. A multiple of every panel width.
const STRIP_SUMS: usize = 4096;

/// The columns in a task, when `rows` are cut into `bands`.
fn task_columns(rows: usize, bands: usize, width: usize, depth: usize, threads: usize) -> usize {
    let work = rows * width * depth;
    let shares = if rows <= STREAMED_ROWS {
        (work / STREAM_WORK).clamp(threads, threads * TASKS_PER_THREAD)
    } else {
        threads * TASKS_PER_THREAD
    };
    let wanted = (work / TASK_WORK).clamp(1, shares);
    let wanted = if wanted > threads { wanted / threads * threads } else { wanted };
    width.div_ceil(wanted.div_ceil(bands))
}

pub fn product<S: Simd>(cx: &Context<S>, step: &Product, team: &mut Team<Scratch>, out: &mut [f32]) {
    let (width, depth, threads) = (step.out.width, cx.plan.weights[step.weight.0].matrix.depth(), team.threads());
    let rows = out.len() / width;
    let columns = |bands| task_columns(rows, bands, width, depth, threads).next_multiple_of(Panels::<S>::WIDTH);
    if step.routes.is_some() {
        let edges = cx.routing.edges();
        team.bands(out, width, edges, columns(edges.len() - 1), |tile, scratch| {
            multiply_tile(cx, step, cx.routing.expert(tile.rows().start), tile, scratch)
        });
    } else {
        let bands = rows.div_ceil(TASK_ROWS);
        let bands = if bands < threads { bands } else { bands.next_multiple_of(threads) };
        let rows = rows.div_ceil(bands).next_multiple_of(if bands > 1 { 4 } else { 1 });
        let grid = Grid { width, rows, columns: columns(bands), downwards: false };
        team.tiles(out, grid, |tile, scratch| multiply_tile(cx, step, 0, tile, scratch));
    }
}

fn multiply_tile<S: Simd>(cx: &Context<S>, step: &Product, expert: usize, mut tile: Tile<f32>, scratch: &mut Scratch) {
    let (simd, weight, packed) = (cx.simd, &cx.plan.weights[step.weight.0], cx.panels(step.weight, expert));
    let (width, depth, panel) = (step.out.width, weight.matrix.depth(), Panels::<S>::WIDTH);
    let bias = step.bias.map(|id| &cx.plan.vectors[id.0][..]);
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
                    for terms in [bias, step.addend.map(|addend| cx.row(&addend, row))].into_iter().flatten() {
                        pairwise(sums, &terms[start..end], |sum, term| sum + term);
                        if weight.gated {
                            pairwise(gated, &terms[width + start..width + end], |sum, term| sum + term);
                        }
                    }
                    if let Some(activation) = step.activation {
                        activate(simd, sums, activation);
                    }
                    if weight.gated {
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
}
