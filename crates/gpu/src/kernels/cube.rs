//! How units, cubes and consecutive kernels work together.

use cubecl::prelude::*;

use super::Hardware;

/// Units in a cube, unless its kernel says otherwise.
pub const UNITS: usize = 128;

/// Cubes are numbered in one dimension, and laid out in rows of this many to stay within wgpu's 65,535.
const GRID_WIDTH: usize = 8192;

/// A grid of at least `cubes` cubes. Kernels ignore the cubes that they do not need.
pub fn grid(cubes: usize) -> [u32; 2] {
    [cubes.min(GRID_WIDTH) as u32, cubes.div_ceil(GRID_WIDTH) as u32]
}

#[cube]
pub fn cube_index() -> usize {
    CUBE_POS_Y as usize * GRID_WIDTH + CUBE_POS_X as usize
}

#[cube]
pub fn unit_index() -> usize {
    UNIT_POS_X as usize
}

/// Lets the next kernel start, up to its [`await_inputs`]. Only the first call has an effect.
#[cube]
pub fn admit_next(#[comptime] hardware: Hardware) {
    if hardware.overlap {
        gpu_asm!("griddepcontrol.launch_dependents;");
    }
}

/// Waits for the earlier kernels of the call. At least one cube of every launch must, or later ones would not.
///
/// Until then a kernel must write no buffer, and read only what no earlier kernel of the call writes. That is the
/// time to fetch weights, which takes them off the critical path of a decoding step.
#[cube]
pub fn await_inputs(#[comptime] hardware: Hardware) {
    if hardware.overlap {
        gpu_asm!("griddepcontrol.wait;");
    }
    admit_next(hardware);
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fold {
    Sum,
    Max,
}

#[cube]
fn fold(a: f32, b: f32, #[comptime] how: Fold) -> f32 {
    if comptime![how == Fold::Sum] { a + b } else { max(a, b) }
}

/// Folds `value` over the units that are a multiple of `stride` apart within a team of `lanes`. Both are powers of
/// two, and every unit gets its result.
#[cube]
pub fn team_fold(value: f32, #[comptime] stride: usize, #[comptime] lanes: usize, #[comptime] how: Fold) -> f32 {
    let mut folded = value;
    #[unroll]
    for step in 0..comptime![(lanes / stride).ilog2() as usize] {
        folded = fold(folded, plane_shuffle_xor(folded, comptime![(stride << step) as u32]), how);
    }
    folded
}

/// Like [`team_fold`], over a whole cube of `units`. It is a barrier, and must not be called in a loop.
#[cube]
pub fn cube_fold(
    value: f32,
    #[comptime] stride: usize,
    #[comptime] units: usize,
    #[comptime] how: Fold,
    #[comptime] hardware: Hardware,
) -> f32 {
    let lanes = comptime![hardware.plane.max(stride)];
    let teams = comptime![units / lanes];
    let readers = comptime![teams.min(lanes / stride)];
    let unit = unit_index();
    let mut partial = Shared::<[f32]>::new_slice(comptime![teams * stride]);
    let own = team_fold(value, stride, lanes, how);
    if unit % lanes < stride {
        partial[unit / lanes * stride + unit % stride] = own;
    }
    sync_cube();
    let first = unit % comptime![readers * stride];
    let mut folded = partial[first];
    for round in 1..comptime![teams / readers] {
        folded = fold(folded, partial[first + round * comptime![readers * stride]], how);
    }
    team_fold(folded, stride, comptime![readers * stride], how)
}

/// Sums each of `count` values over a team of `lanes`, with far fewer shuffles than folding each. Both are powers of
/// two. A unit is left with `count / lanes` of the sums, or one, at the start of `values`. Returns which is its first.
#[cube]
pub fn scattered_sums(values: &mut Array<f32>, #[comptime] count: usize, #[comptime] lanes: usize) -> usize {
    let halvings = comptime![count.min(lanes).ilog2() as usize];
    #[unroll]
    for step in 0..halvings {
        let half = comptime![count >> (step + 1)];
        let distance = comptime![lanes >> (step + 1)];
        let upper = unit_index() & distance != 0;
        #[unroll]
        for at in 0..half {
            let given = select(upper, values[at], values[at + half]);
            let kept = select(upper, values[at + half], values[at]);
            values[at] = kept + plane_shuffle_xor(given, comptime![distance as u32]);
        }
    }
    values[0] = team_fold(values[0], 1usize, comptime![lanes >> halvings], Fold::Sum);
    unit_index() % lanes / comptime![lanes >> halvings] * comptime![count >> halvings]
}
