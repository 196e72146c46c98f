//! The table of a call: everything that varies between calls that share a recording. It is uploaded in one piece,
//! and [`crate::kernels::table`] reads it.

use std::ops::Range;

use antiphon_graph::{CacheId, Call, Input, Layout, SpaceId, Span};

use crate::kernels::table::RECORD_WORDS;

/// Some consecutive segments of a call, which run together.
#[derive(Clone)]
pub struct Batch<'a> {
    pub call: &'a Call<'a>,
    pub layout: &'a Layout,
    pub segments: Range<usize>,
}

impl Batch<'_> {
    /// Empty for a space that the program does not reach.
    pub fn spans(&self, space: SpaceId) -> &[Span] {
        self.layout.spans(space).get(self.segments.clone()).unwrap_or_default()
    }

    /// Its rows among those of the whole call.
    pub fn rows(&self, space: SpaceId) -> Range<usize> {
        let spans = self.spans(space);
        spans.first().zip(spans.last()).map_or(0..0, |(first, last)| first.start..last.rows().end)
    }

    /// The most rows that one of its slots holds in `cache`, after the call.
    pub fn longest(&self, cache: CacheId) -> usize {
        self.slots().map(|slot| self.layout.cached(cache, slot)).max().unwrap_or(0)
    }

    pub fn slots(&self) -> impl Iterator<Item = usize> {
        self.call.segments[self.segments.clone()].iter().map(|segment| segment.slot)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Section {
    /// Each segment's rows in a space.
    Spans(SpaceId),
    /// Each segment's rows in a cache.
    Places(CacheId),
    /// Each segment's banned tokens.
    Bans,
    /// The token of each row of a space, with no header.
    Tokens(SpaceId),
}

/// Where the sections are.
pub struct Table {
    alignment: usize,
    sections: Vec<(Section, usize)>,
    pub words: usize,
}

impl Table {
    pub fn new(alignment: usize) -> Self {
        Self { alignment, sections: Vec::new(), words: 0 }
    }

    /// The offset of `section`, which gets room for `words` if it is new.
    pub fn offset(&mut self, section: Section, words: usize) -> usize {
        if let Some(&(_, offset)) = self.sections.iter().find(|(known, _)| *known == section) {
            return offset;
        }
        let offset = self.words;
        self.sections.push((section, offset));
        self.words += words.next_multiple_of(self.alignment);
        offset
    }

    /// The caches that the kernels use.
    pub fn caches(&self) -> impl Iterator<Item = CacheId> {
        self.sections.iter().filter_map(|(section, _)| if let Section::Places(id) = section { Some(*id) } else { None })
    }

    /// Writes the table of `batch`. `first_row` says where a slot's rows start in a cache.
    pub fn fill(&self, batch: &Batch, first_row: impl Fn(CacheId, usize) -> usize, words: &mut Vec<u32>) {
        words.resize(self.words, 0);
        let segments = batch.segments.len();
        for &(section, offset) in &self.sections {
            let words = &mut words[offset..];
            match section {
                Section::Spans(space) => {
                    let (rows, spans) = (batch.rows(space), batch.spans(space).iter());
                    let records = spans.map(|span| [span.start - rows.start, span.len, span.position]);
                    write(words, [segments, rows.len(), 0], records);
                }
                Section::Places(cache) => {
                    let records =
                        batch.slots().map(|slot| [first_row(cache, slot), batch.layout.cached(cache, slot), 0]);
                    write(words, [segments, 0, 0], records);
                }
                Section::Bans => {
                    let bans = batch.segments.clone().map(|segment| batch.call.sampling(segment).banned);
                    let token = |ban: Option<u32>| ban.unwrap_or(u32::MAX) as usize;
                    write(words, [segments, 0, 0], bans.map(|[first, second]| [token(first), token(second), 0]));
                }
                Section::Tokens(space) => {
                    let Input::Tokens(tokens) = batch.call.input else { unreachable!("the session checks the input") };
                    let tokens = &tokens[batch.rows(space)];
                    words[..tokens.len()].copy_from_slice(tokens);
                }
            }
        }
    }
}

fn write(words: &mut [u32], header: [usize; 3], records: impl Iterator<Item = [usize; 3]>) {
    let mut at = 0;
    for [first, second, third] in [header].into_iter().chain(records) {
        words[at..at + RECORD_WORDS].copy_from_slice(&[first as u32, second as u32, third as u32, 0]);
        at += RECORD_WORDS;
    }
}
