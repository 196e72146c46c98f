//! Key/value caches that grow with use.

use antiphon_graph::Error;

use crate::{
    device::{Device, allocate},
    lower::bucket,
};

/// Rows for each slot in a new cache.
const LEAST_ROWS: usize = 64;

/// One buffer in which every slot has room for the same number of rows.
pub struct Cache<D: Device> {
    row_words: usize,
    slots: usize,
    /// Rows for each slot.
    capacity: usize,
    buffer: Option<D::Buffer>,
}

impl<D: Device> Cache<D> {
    pub fn new(row_words: usize) -> Self {
        Self { row_words, slots: 0, capacity: 0, buffer: None }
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
        let roomier = bucket(rows.max(self.capacity * 3 / 2).max(LEAST_ROWS));
        let capacity = if rows > self.capacity { roomier } else { self.capacity };
        let buffer = allocate(device, slots * capacity * self.row_words)?;
        if let Some(old) = &self.buffer {
            let run = |slot| [self.capacity, capacity].map(|rows| slot * rows * self.row_words);
            device.copy(old, &buffer, &(0..self.slots).map(run).collect::<Vec<_>>(), self.capacity * self.row_words)?;
        }
        *self = Self { row_words: self.row_words, slots, capacity, buffer: Some(buffer) };
        Ok(())
    }
}
