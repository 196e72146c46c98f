//! A model's matrices, packed into one block of memory.

use antiphon_graph::{
    Error, Plan, Precision,
    plan::{Weight, WeightId},
};
use memmap2::MmapMut;

use crate::{
    backend::Scratch,
    panels::Panels,
    simd::Simd,
    team::{Grid, Team},
};

/// Values that one packing task converts before it lets go of their file pages.
const TASK_VALUES: usize = 1 << 18;

pub struct Weights<S> {
    memory: MmapMut,
    /// Each matrix's shape and first word.
    matrices: Vec<(Panels<S>, usize)>,
}

/// The columns that a matrix takes. The halves of a gated one each start a panel, gates first.
fn columns<S: Simd>(weight: &Weight) -> usize {
    let halves = if weight.gated { 2 } else { 1 };
    halves * (weight.matrix.rows() / halves).next_multiple_of(Panels::<S>::WIDTH)
}

impl<S: Simd> Weights<S> {
    pub fn pack(simd: S, plan: &Plan, precision: Precision, team: &mut Team<Scratch>) -> Result<Self, Error> {
        let (mut matrices, mut len) = (Vec::new(), 0);
        for weight in &plan.weights {
            let shape = Panels::<S>::new(weight.precision(precision), weight.matrix.depth());
            matrices.push((shape, len));
            len += shape.len(columns::<S>(weight));
        }
        let bytes = len * size_of::<i32>();
        let mut memory = MmapMut::map_anon(bytes)
            .map_err(|cause| Error::Device(format!("cannot allocate {} MB for the weights: {cause}", bytes >> 20)))?;
        // Decoding streams all of this for every token, and huge pages spare it most address translation. A system
        // that declines is only slower.
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);

        let words: &mut [i32] = bytemuck::cast_slice_mut(&mut memory);
        for (weight, &(shape, start)) in plan.weights.iter().zip(&matrices) {
            let (matrix, width, halves) = (&weight.matrix, Panels::<S>::WIDTH, if weight.gated { 2 } else { 1 });
            let (half_rows, half_words) = (matrix.rows() / halves, shape.len(columns::<S>(weight) / halves));
            let grid = Grid::rows(
                shape.stride,
                (TASK_VALUES / (width * matrix.depth())).clamp(1, half_rows.div_ceil(width * team.threads())),
            );
            for half in 0..halves {
                team.tiles(&mut words[start + half * half_words..][..half_words], grid, |mut tile, scratch| {
                    let (values, first) = (scratch.row.take(matrix.depth()), half * half_rows);
                    let rows = tile.rows().start * width..half_rows.min(tile.rows().end * width);
                    for row in rows.clone() {
                        matrix.read_row(first + row, values);
                        simd.enter(
                            #[inline(always)]
                            || shape.write(simd, tile.row(row / width), row % width, 0, values),
                        );
                    }
                    matrix.release(first + rows.start..first + rows.end);
                });
            }
        }
        Ok(Self { memory, matrices })
    }

    pub fn get(&self, id: WeightId) -> (Panels<S>, &[i32]) {
        let (shape, start) = self.matrices[id.0];
        (shape, &bytemuck::cast_slice(&self.memory)[start..])
    }
}
