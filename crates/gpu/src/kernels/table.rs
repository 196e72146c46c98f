//! Reads the sections of a call's table. A section is a header of (segments, rows) and then one record for each
//! segment, four words each.

use cubecl::prelude::*;

use super::Words;

/// Words in a header or a record.
pub const RECORD_WORDS: usize = 4;

/// A segment's rows: among the packed rows of a space, or in a cache, where it has no position.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Span {
    pub start: usize,
    pub len: usize,
    pub position: usize,
}

#[cube]
pub fn segment_count(section: &[Words]) -> usize {
    section[0].extract(0usize) as usize
}

#[cube]
pub fn row_count(section: &[Words]) -> usize {
    section[0].extract(1usize) as usize
}

#[cube]
pub fn span_of(section: &[Words], segment: usize) -> Span {
    let record = section[segment + 1];
    Span {
        start: record.extract(0usize) as usize,
        len: record.extract(1usize) as usize,
        position: record.extract(2usize) as usize,
    }
}

/// How many numbers the tiles of [`first_tile`] can take.
pub fn tile_count(rows: usize, segments: usize, tile_rows: usize) -> usize {
    if tile_rows == 1 { rows } else { rows / tile_rows + segments }
}

/// Each segment is cut into its own tiles of `tile_rows`. Numbering them from here leaves at most one number unused
/// after a segment, and needs no list of tiles.
#[cube]
pub fn first_tile(spans: &[Words], segment: usize, #[comptime] tile_rows: usize) -> usize {
    let start = span_of(spans, segment).start;
    if comptime![tile_rows == 1] { start } else { start / tile_rows + segment }
}

/// The last segment whose tiles start at or before `tile`. With tiles of one row, the segment of a row.
#[cube]
pub fn segment_of(spans: &[Words], tile: usize, #[comptime] tile_rows: usize) -> usize {
    let segments = segment_count(spans);
    let mut low = 0usize;
    let mut high = segments;
    if comptime![tile_rows == 1] {
        if row_count(spans) == segments {
            low = min(tile, segments - 1);
            high = low;
        }
    }
    while low + 1 < high {
        let middle = (low + high) / 2;
        let reached = first_tile(spans, middle, tile_rows) <= tile;
        low = select(reached, middle, low);
        high = select(reached, high, middle);
    }
    low
}

/// Up to a fixed number of one segment's rows.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Tile {
    pub segment: usize,
    pub span: Span,
    /// Its first row within the segment.
    pub first: usize,
    /// Zero if its number is unused.
    pub len: usize,
}

#[cube]
pub fn tile_at(spans: &[Words], tile: usize, #[comptime] tile_rows: usize) -> Tile {
    let segment = segment_of(spans, tile, tile_rows);
    let span = span_of(spans, segment);
    let first = (tile - first_tile(spans, segment, tile_rows)) * tile_rows;
    Tile { segment, span, first, len: min(max(span.len, first) - first, tile_rows) }
}
