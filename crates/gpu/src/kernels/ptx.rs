//! NVIDIA instructions that its compiler does not find in portable code.

use cubecl::prelude::*;

/// `gpu_asm!` would take the address of a value that is held in a mutable variable.
#[cube]
#[allow(unused_variables, reason = "only its expansion uses it")]
pub fn read<T: CubePrimitive>(value: T) -> T {
    intrinsic!(|scope| value.read_value(scope).into())
}

/// From compute capability 8.0.
#[cube]
pub fn bf16_pair(low: f32, high: f32) -> u32 {
    let pair: u32;
    gpu_asm!("cvt.rn.bf16x2.f32 {d}, {a}, {b};", d = out(_) pair, a = in(_) read::<f32>(high), b = in(_) read::<f32>(low), options(pure, nomem));
    pair
}

/// The first or second `half` of a word.
#[cube]
pub fn widen_f16(word: u32, #[comptime] half: usize) -> f32 {
    let value: f32;
    gpu_asm!(
        "{{ .reg .f16 h0, h1; mov.b32 {{h0, h1}}, {w}; cvt.f32.f16 {d}, h{half}; }}",
        d = out(_) value, w = in(_) read::<u32>(word), options(pure, nomem),
    );
    value
}

/// `word & mask | bits`.
#[cube]
pub fn mask_and_set(word: u32, #[comptime] mask: u32, #[comptime] bits: u32) -> u32 {
    let result: u32;
    gpu_asm!("lop3.b32 {d}, {w}, {mask}, {bits}, 0xea;", d = out(_) result, w = in(_) read::<u32>(word), options(pure, nomem));
    result
}

/// Byte i is the one of the eight in `low` and `high` that nibble i of `places` names.
#[cube]
pub fn pick_bytes(low: u32, high: u32, places: u32) -> u32 {
    let picked: u32;
    gpu_asm!(
        "prmt.b32 {d}, {a}, {b}, {c};",
        d = out(_) picked, a = in(_) read::<u32>(low), b = in(_) read::<u32>(high), c = in(_) read::<u32>(places),
        options(pure, nomem),
    );
    picked
}
