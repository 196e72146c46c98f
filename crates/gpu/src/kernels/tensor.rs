//! NVIDIA's matrix instructions, for compute capability 8.0 and up. A whole plane of 32 lanes calls each together.
//!
//! In the 16 x 8 sums of [`multiply`], lane l holds columns `l % 4 * 2` and the next, of rows `l / 4` and `l / 4 + 8`.

use cubecl::prelude::*;

use super::{Quad, Words, ptx::read};

/// Four 8 x 8 blocks of bf16 from shared memory. Lane l names the octet that is row `l % 8` of block `l / 8`.
#[cube]
fn load_blocks(tile: &[Words], index: usize, #[comptime] modifier: &str) -> Words {
    let blocks: Words;
    gpu_asm!(
        "{{ .reg .u64 address; cvta.to.shared.u64 address, {row};",
        "ldmatrix.sync.aligned.m8n8.x4{modifier}.shared.b16 {d}, [address]; }}",
        d = out(_) blocks, row = in(_) &tile[index],
    );
    blocks
}

/// The left operand of [`multiply`]: 16 rows, `pitch` octets apart, of the two octets from `corner`.
#[cube]
pub fn load_left(tile: &[Words], corner: usize, lane: usize, #[comptime] pitch: usize) -> Words {
    load_blocks(tile, corner + lane % 16 * pitch + lane / 16, "")
}

/// Two right operands, from a tile with a row for each of their 16 columns.
#[cube]
pub fn load_right(tile: &[Words], corner: usize, lane: usize, #[comptime] pitch: usize) -> Words {
    load_blocks(tile, corner + (lane / 16 * 8 + lane % 8) * pitch + lane / 8 % 2, "")
}

/// Two right operands, from a tile with an octet for each one's 8 columns.
#[cube]
pub fn load_right_transposed(tile: &[Words], corner: usize, lane: usize, #[comptime] pitch: usize) -> Words {
    load_blocks(tile, corner + lane % 16 * pitch + lane / 16, ".trans")
}

/// `sums` plus the product of a 16 x 16 `left` and the first or second 16 x 8 operand in `right`.
#[cube]
pub fn multiply(left: Words, right: Words, #[comptime] which: usize, sums: Quad) -> Quad {
    let result: Quad;
    gpu_asm!(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {d}, {a}, {{{b0}, {b1}}}, {c};",
        d = out(_) result, a = in(_) read::<Words>(left), b0 = in(_) right.extract(2 * which), b1 = in(_) right.extract(2 * which + 1),
        c = in(_) read::<Quad>(sums), options(nomem),
    );
    result
}
