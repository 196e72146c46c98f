//! What each slot keeps between calls, in buffers that grow with use.

use std::ops::Range;

use antiphon_graph::Error;

use crate::{
    device::{Device, allocate},
    lower::bucket,
};

/// One buffer in which every slot has room for the same number of rows. A recurrent state is one row.
pub struct Cache<D: Device> {
    row_words: usize,
    /// Rows for each slot at first.
    least_rows: usize,
    slots: usize,
    /// Rows for each slot.
    capacity: usize,
    /// By slot, the rows of its stream that have slid out before its first.
    dropped: Vec<usize>,
    buffer: Option<D::Buffer>,
}

impl<D: Device> Cache<D> {
    pub fn new(row_words: usize, least_rows: usize) -> Self {
        Self { row_words, least_rows, slots: 0, capacity: 0, dropped: Vec::new(), buffer: None }
    }

    pub fn buffer(&self) -> &D::Buffer {
        self.buffer.as_ref().expect("a call makes room in its caches first")
    }

    /// Where the first row of the slot's stream is, or would be. It wraps around if that precedes the buffer.
    pub fn first_row(&self, slot: usize) -> usize {
        (slot * self.capacity).wrapping_sub(self.dropped[slot])
    }

    /// Makes `first` the first row that `slot` has room for, and keeps its rows `needed`.
    pub fn slide(&mut self, device: &D, slot: usize, first: usize, needed: Range<usize>) -> Result<(), Error> {
        self.dropped.resize(self.dropped.len().max(slot + 1), 0);
        if first != self.dropped[slot] && !needed.is_empty() {
            let [from, to] =
                [self.dropped[slot], first].map(|first| (slot * self.capacity + needed.start - first) * self.row_words);
            // wgpu cannot copy within a buffer.
            let (words, spare) = (needed.len() * self.row_words, allocate(device, needed.len() * self.row_words)?);
            device.copy(self.buffer(), &spare, &[[from, 0]], words)?;
            device.copy(&spare, self.buffer(), &[[0, to]], words)?;
        }
        self.dropped[slot] = first;
        Ok(())
    }

    pub fn holds(&self, slots: usize, rows: usize) -> bool {
        slots <= self.slots && rows <= self.capacity
    }

    /// Moves to a buffer that [`holds`](Self::holds) more. If that fails, nothing has changed.
    pub fn grow(&mut self, device: &D, slots: usize, rows: usize) -> Result<(), Error> {
        let slots = bucket(slots).max(self.slots);
        let roomier = bucket(rows.max(self.capacity * 3 / 2).max(self.least_rows));
        let capacity = if rows > self.capacity { roomier } else { self.capacity };
        let buffer = allocate(device, slots * capacity * self.row_words)?;
        if let Some(old) = &self.buffer {
            let run = |slot| [self.capacity, capacity].map(|rows| slot * rows * self.row_words);
            device.copy(old, &buffer, &(0..self.slots).map(run).collect::<Vec<_>>(), self.capacity * self.row_words)?;
        }
        (self.slots, self.capacity, self.buffer) = (slots, capacity, Some(buffer));
        Ok(())
    }

    /// Replaces the first row of `slot` with the one in `other`. Both hold it.
    pub fn copy_row(&self, device: &D, other: &Self, slot: usize) -> Result<(), Error> {
        let run = [other, self].map(|cache| slot * cache.capacity * self.row_words);
        device.copy(other.buffer(), self.buffer(), &[run], self.row_words)
    }
}
