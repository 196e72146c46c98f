//! Keys and values, stored as the panels that attention multiplies by.

use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use antiphon_graph::Format;

use crate::{
    block::BLOCK,
    panels::{Aligned, Panels, is_integer},
    simd::Simd,
};

/// One key/value head of one stream. Keys have a column per position, and values a column per channel.
pub struct Head<S> {
    dim: usize,
    /// The positions before its first, which a sliding cache has let go of.
    dropped: usize,
    keys: (Panels<S>, Aligned),
    values: (Panels<S>, Aligned),
}

impl<S: Simd> Head<S> {
    pub fn keys(&self) -> (Panels<S>, &[i32]) {
        (self.keys.0, self.keys.1.get())
    }

    pub fn values(&self) -> (Panels<S>, &[i32]) {
        (self.values.0, self.values.1.get())
    }

    /// Lets go of the positions before `dropped`, a whole number of panels, keeping the `kept` after them.
    pub fn slide(&mut self, dropped: usize, kept: usize) {
        let moved = dropped.saturating_sub(std::mem::replace(&mut self.dropped, dropped));
        if moved > 0 {
            let (shape, width) = (self.keys.0, Panels::<S>::WIDTH);
            self.keys.1.all::<i32>().copy_within(shape.len(moved)..shape.len(moved + kept), 0);
            for panel in
                self.values.1.all::<i32>().chunks_exact_mut(self.values.0.stride).take(self.dim.div_ceil(width))
            {
                panel.copy_within(moved * width..(moved + kept) * width, 0);
            }
        }
    }

    /// Makes room for `len` positions of `dim` channels, keeping the first `kept`.
    pub fn reserve(&mut self, format: Format, dim: usize, kept: usize, len: usize) {
        assert!(kept == 0 || !is_integer(format), "a block of positions is quantised once, so it cannot grow");
        (self.dim, self.keys.0) = (dim, Panels::new(format, dim));
        self.keys.1.take::<i32>(self.keys.0.len(len));
        let (old, needed) = (self.values.0, Panels::<S>::new(format, len));
        if kept == 0 {
            self.values.0 = needed;
            self.values.1.take::<i32>(needed.len(dim));
        } else if needed.stride > old.stride {
            let roomy = Panels::<S>::new(format, len.next_power_of_two().max(BLOCK));
            let words = self.values.1.take::<i32>(roomy.len(dim));
            for panel in Panels::<S>::covering(0..dim).rev() {
                words.copy_within(panel * old.stride..(panel + 1) * old.stride, panel * roomy.stride);
            }
            self.values.0 = roomy;
        }
    }

    #[inline(always)]
    pub fn write_key(&mut self, simd: S, position: usize, key: &[f32]) {
        self.keys.0.write(simd, self.keys.1.all(), position, 0, key);
    }

    /// Writes `len` rows of values from position `start`. `columns` is scratch.
    #[inline(always)]
    pub fn write_values<'a>(
        &mut self,
        simd: S,
        start: usize,
        len: usize,
        row: impl Fn(usize) -> &'a [f32],
        columns: &mut Aligned,
    ) {
        let (shape, words, width) = (self.values.0, self.values.1.all::<i32>(), Panels::<S>::WIDTH);
        if shape.format == Format::F32 {
            for at in 0..len {
                for (panel, values) in row(at).chunks(width).enumerate() {
                    words[panel * shape.stride + (start + at) * width..][..values.len()]
                        .copy_from_slice(bytemuck::cast_slice(values));
                }
            }
            return;
        }
        let columns = columns.take::<f32>(self.dim * BLOCK).as_chunks_mut::<BLOCK>().0;
        for first in (0..len).step_by(BLOCK) {
            let count = BLOCK.min(len - first);
            for at in 0..count {
                columns.iter_mut().zip(row(first + at)).for_each(|(column, &value)| column[at] = value);
            }
            for (channel, column) in columns.iter().enumerate() {
                shape.write(simd, words, channel, start + first, &column[..count]);
            }
        }
    }
}

/// The heads of several streams. Tasks lock the head that they work on; no two write the same one.
pub struct Cache<S> {
    pub format: Format,
    streams: Vec<Vec<RwLock<Head<S>>>>,
}

impl<S: Simd> Cache<S> {
    pub fn new(format: Format) -> Self {
        Self { format, streams: Vec::new() }
    }

    /// Makes `stream` exist, with at least `heads` heads.
    pub fn admit(&mut self, stream: usize, heads: usize) {
        if self.streams.len() <= stream {
            self.streams.resize_with(stream + 1, Vec::new);
        }
        let empty = || (Panels::new(self.format, 0), Aligned::default());
        while self.streams[stream].len() < heads {
            self.streams[stream].push(RwLock::new(Head { dim: 0, dropped: 0, keys: empty(), values: empty() }));
        }
    }

    pub fn read(&self, stream: usize, head: usize) -> RwLockReadGuard<'_, Head<S>> {
        self.streams[stream][head].read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn write(&self, stream: usize, head: usize) -> RwLockWriteGuard<'_, Head<S>> {
        self.streams[stream][head].write().unwrap_or_else(PoisonError::into_inner)
    }
}
