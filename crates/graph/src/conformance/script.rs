//! What the cases are written with.

use fastrand::Rng;

use super::Turn;
use crate::{Adapter, Heads, Pairing, ProgramId, Rope, Segment, Snapshot};

/// Rows in the token table of a case.
pub const VOCABULARY: usize = 1003;

/// The tokens that every choice in a case avoids.
pub fn suppressed() -> Vec<u32> {
    (0..VOCABULARY as u32).step_by(3).collect()
}

pub struct Script {
    pub rng: Rng,
    pub turns: Vec<Turn>,
    pub adapter: Adapter,
    pub expert_slots: Option<usize>,
}

impl Script {
    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.rng.usize(..options.len())]
    }

    pub fn heads(&mut self) -> Heads {
        let key_value = self.pick(&[1, 2, 3]);
        Heads { query: key_value * self.pick(&[1, 1, 2]), key_value, dim: self.pick(&[16, 36, 52, 64, 128]) }
    }

    pub fn rope(&mut self, heads: Heads) -> Rope {
        Rope::new(self.pick(&[Pairing::Adjacent, Pairing::Halves]), self.pick(&[8, heads.dim]), 10_000.0)
    }

    /// Adds a call of `(slot, position, len)` segments, with rows of `width` values, or tokens if that is zero.
    pub fn call(&mut self, program: ProgramId, width: usize, segments: &[(usize, usize, usize)]) {
        let segments: Vec<_> = segments.iter().map(|&(slot, position, len)| Segment { slot, position, len }).collect();
        let rows: usize = segments.iter().map(|segment| segment.len).sum();
        let values = (0..rows * width).map(|_| self.rng.f32() * 4.0 - 1.5).collect();
        let tokens = (0..rows).map(|_| self.rng.u32(..VOCABULARY as u32)).collect();
        self.turns.push(Turn { values, tokens, ..Turn::new(program, segments) });
    }

    /// Has the last call use the adapter.
    pub fn adapt(&mut self) {
        self.turns.last_mut().expect("a call").adapted = true;
    }

    /// Has the last call begin by copying the state of its first segment.
    pub fn after(&mut self, way: Snapshot) {
        self.turns.last_mut().expect("a call").snapshot = Some(way);
    }

    /// Adds stateless calls from one row to hundreds, where no segment is shorter than `least`.
    pub fn batches(&mut self, program: ProgramId, width: usize, least: usize) {
        for lens in [&[0][..], &[1, 0, 2], &[self.rng.usize(130..260), 5, self.rng.usize(20..70)], &[11]] {
            let segments: Vec<_> = lens.iter().enumerate().map(|(slot, len)| (slot, 0, least + len)).collect();
            self.call(program, width, &segments);
        }
    }
}
