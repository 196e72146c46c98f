//! The table of a call: everything that varies between calls that share a recording. It is uploaded in one piece,
//! and [`crate::kernels::table`] reads it.

use std::ops::Range;

use antiphon_graph::{CacheId, Call, Input, Layout, Sampling, SpaceId, Span};

use crate::kernels::{choose::SETTING_RECORDS, table::RECORD_WORDS};

/// Keeps a difference of logits times the inverse of a temperature within the range of normal floats.
const TEMPERATURES: (f32, f32) = (1e-10, 1e30);

/// Some consecutive segments of a call, which run together.
#[derive(Clone)]
pub struct Batch<'a> {
    pub call: &'a Call<'a>,
    pub layout: &'a Layout,
    pub segments: Range<usize>,
    /// The settings that the program takes for each segment.
    pub settings: usize,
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

    /// Segment by segment.
    pub fn samplings(&self) -> impl Iterator<Item = Sampling<'_>> {
        (self.segments.start * self.settings..self.segments.end * self.settings).map(|index| self.call.sampling(index))
    }

    /// Each segment's settings number `setting`, and where its adjustments end among all those of the batch.
    fn setting(&self, setting: usize) -> impl Iterator<Item = (Sampling<'_>, usize)> {
        let with_ends = self.samplings().scan(0, |end, sampling| {
            *end += sampling.adjustments.len();
            Some((sampling, *end))
        });
        with_ends.skip(setting).step_by(self.settings)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Section {
    /// Each segment's rows in a space.
    Spans(SpaceId),
    /// The same, as if every segment were at this position.
    Placed(SpaceId, usize),
    /// Each segment's rows in a cache that the rows of a space use.
    Places(CacheId, SpaceId),
    /// Each segment's slot, as the start of a span.
    Slots,
    /// Each segment's [settings](crate::kernels::choose::SETTING_RECORDS) for choosing from the rows of a space.
    Settings { space: SpaceId, setting: usize },
    /// The adjustments of all segments, with no header.
    Adjustments,
    /// `len` words for each segment that say which tokens it allows, with no header.
    Masks { setting: usize, len: usize },
    /// The slot of each expert that the next routed products use, with no header. The pool fills it in.
    Homes,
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

    pub fn find(&self, section: Section) -> Option<usize> {
        self.sections.iter().find(|(known, _)| *known == section).map(|&(_, offset)| offset)
    }

    /// The offset of `section`, which gets room for `words` if it is new.
    pub fn offset(&mut self, section: Section, words: usize) -> usize {
        if let Some(offset) = self.find(section) {
            return offset;
        }
        let offset = self.words;
        self.sections.push((section, offset));
        self.words += words.next_multiple_of(self.alignment);
        offset
    }

    /// The caches that the kernels use.
    pub fn caches(&self) -> impl Iterator<Item = (CacheId, SpaceId)> {
        self.sections
            .iter()
            .filter_map(|(section, _)| if let Section::Places(id, space) = *section { Some((id, space)) } else { None })
    }

    /// Writes the table of `batch`. `first_row` says where a slot's rows start in a cache, modulo 2^32.
    pub fn fill(&self, batch: &Batch, first_row: impl Fn(CacheId, usize) -> usize, words: &mut Vec<u32>) {
        words.resize(self.words, 0);
        let segments = batch.segments.len();
        for &(section, offset) in &self.sections {
            let words = &mut words[offset..];
            match section {
                Section::Spans(space) | Section::Placed(space, _) => {
                    let fixed = if let Section::Placed(_, position) = section { Some(position) } else { None };
                    let (rows, spans) = (batch.rows(space), batch.spans(space).iter());
                    let records = spans.map(|span| [span.start - rows.start, span.len, fixed.unwrap_or(span.position)]);
                    write(words, [segments, rows.len(), 0], records);
                }
                Section::Places(cache, _) => {
                    let records =
                        batch.slots().map(|slot| [first_row(cache, slot), batch.layout.cached(cache, slot), 0]);
                    write(words, [segments, 0, 0], records);
                }
                Section::Slots => write(words, [segments, 0, 0], batch.slots().map(|slot| [slot, 0, 0])),
                Section::Settings { space, setting } => {
                    let each = batch.setting(setting).zip(batch.spans(space));
                    let records = each.flat_map(|((sampling, end), span)| settings(&sampling, span.position, end));
                    write_records(words, [[segments as u32, 0, 0, 0]].into_iter().chain(records));
                }
                Section::Adjustments => {
                    let all = batch.samplings().flat_map(|sampling| sampling.adjustments);
                    write_records(words, all.map(|one| [one.token, one.divisor.to_bits(), one.term.to_bits(), 0]));
                }
                Section::Masks { setting, len } => {
                    for ((sampling, _), words) in batch.setting(setting).zip(words.chunks_mut(len)) {
                        sampling.allowed.into_iter().for_each(|allowed| words.copy_from_slice(&allowed[..len]));
                    }
                }
                Section::Homes => {}
                Section::Tokens(space) => {
                    let Input::Tokens(tokens) = batch.call.input else { unreachable!("the session checks the input") };
                    let tokens = &tokens[batch.rows(space)];
                    words[..tokens.len()].copy_from_slice(tokens);
                }
            }
        }
    }
}

/// The records of a segment whose adjustments end at `end`.
fn settings(sampling: &Sampling, position: usize, end: usize) -> [[u32; RECORD_WORDS]; SETTING_RECORDS] {
    let ([first, second], [low, high]) = (sampling.banned.map(|ban| ban.unwrap_or(u32::MAX)), sampling.key(position));
    let temperature = sampling.temperature;
    let coldness = if temperature > 0.0 { temperature.clamp(TEMPERATURES.0, TEMPERATURES.1).recip() } else { 0.0 };
    [
        [first, second, low, high],
        [coldness, sampling.top_k as f32, sampling.top_p, sampling.min_p].map(f32::to_bits),
        [(end - sampling.adjustments.len()) as u32, end as u32, sampling.allowed.is_some().into(), 0],
    ]
}

fn write(words: &mut [u32], header: [usize; 3], records: impl Iterator<Item = [usize; 3]>) {
    let all = [header].into_iter().chain(records);
    write_records(words, all.map(|[first, second, third]| [first as u32, second as u32, third as u32, 0]));
}

fn write_records(words: &mut [u32], records: impl Iterator<Item = [u32; RECORD_WORDS]>) {
    words.as_chunks_mut().0.iter_mut().zip(records).for_each(|(place, record)| *place = record);
}
