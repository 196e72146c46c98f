//! What each slot keeps between calls, in buffers that grow with use.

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
    buffer: Option<D::Buffer>,
}

impl<D: Device> Cache<D> {
    pub fn new(row_words: usize, least_rows: usize) -> Self {
        Self { row_words, least_rows, slots: 0, capacity: 0, buffer: None }
    }

    pub fn buffer(&self) -> &D::Buffer {
        self.buffer.as_ref().expect("a call makes room in its caches first")
    }

    pub fn first_row(&self, slot: usize) -> usize {
        slot * self.capacity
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
        let run = [other, self].map(|cache| cache.first_row(slot) * self.row_words);
        device.copy(other.buffer(), self.buffer(), &[run], self.row_words)
    }
}
