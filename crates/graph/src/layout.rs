//! Where each segment of a call lies in each row space.

use std::ops::Range;

use crate::{CacheId, Gather, SpaceId};

/// One stream's share of a call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Segment {
    /// Whose state it reads and writes.
    pub slot: usize,
    /// The position of its first row in the stream.
    pub position: usize,
    /// Its rows of input.
    pub len: usize,
}

/// A segment as one row space sees it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Span {
    /// Whose state it reads and writes.
    pub slot: usize,
    /// The position of its first row in the stream.
    pub position: usize,
    /// Its first row among the packed rows.
    pub start: usize,
    /// Its rows: at least one.
    pub len: usize,
}

impl Span {
    /// Its packed rows.
    pub fn rows(self) -> Range<usize> {
        self.start..self.start + self.len
    }
}

/// The bookkeeping of one checked call. Spaces that the program does not reach have no spans.
#[derive(Debug, Default)]
pub struct Layout {
    spans: Vec<Vec<Span>>,
    /// Rows held, by slot and then by cache.
    pub(crate) cached: Vec<Vec<usize>>,
}

impl Layout {
    /// One span per segment, in the call's order.
    pub fn spans(&self, space: SpaceId) -> &[Span] {
        &self.spans[space.0]
    }

    /// The packed rows of all segments.
    pub fn rows(&self, space: SpaceId) -> usize {
        self.spans(space).last().map_or(0, |span| span.start + span.len)
    }

    /// The index of the segment that packed row `row` belongs to.
    pub fn segment_of(&self, space: SpaceId, row: usize) -> usize {
        self.spans(space).partition_point(|span| span.start + span.len <= row)
    }

    /// The rows that `slot` holds in `cache`, counting those that this call writes.
    pub fn cached(&self, cache: CacheId, slot: usize) -> usize {
        self.cached.get(slot).map_or(0, |lengths| lengths[cache.0])
    }

    pub(crate) fn arrange(&mut self, spaces: &[Option<(SpaceId, Gather)>], root: SpaceId, segments: &[Segment]) {
        self.spans.resize_with(spaces.len(), Vec::new);
        for (space, rule) in spaces.iter().enumerate() {
            let (earlier, spans) = self.spans.split_at_mut(space);
            let spans = &mut spans[0];
            spans.clear();
            let mut push = |slot, position, len| {
                let start = spans.last().map_or(0, |span: &Span| span.start + span.len);
                spans.push(Span { slot, position, start, len });
            };
            if space == root.0 {
                segments.iter().for_each(|segment| push(segment.slot, segment.position, segment.len));
            } else if let Some((parent, gather)) = rule {
                for &Span { slot, position, len, .. } in &earlier[parent.0] {
                    match gather {
                        Gather::Window(window) => push(slot, position / window.stride, window.rows(len)),
                        Gather::Last => push(slot, position + len.saturating_sub(1), 1),
                        Gather::Repeat(times) => push(slot, position, len * times),
                        Gather::Mirror(rows) => push(slot, position, len + 2 * rows),
                        Gather::Prefix(rows) => push(slot, position, rows + len),
                        Gather::Unfold(times) => push(slot, position * times, len * times),
                        Gather::Broadcast => unreachable!("a broadcast joins a space that exists"),
                    }
                }
            }
        }
    }
}
