//! The parameters of attention and of its caches.

use std::ops::Range;

/// A key/value cache, of which every slot has its own copy.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct CacheId(pub usize);

/// The head layout of an attention. Query head h reads key/value head `h / (query / key_value)`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Heads {
    /// Query heads.
    pub query: usize,
    /// Key/value heads.
    pub key_value: usize,
    /// Channels per head.
    pub dim: usize,
}

impl Heads {
    /// The key/value head that query head `head` reads.
    pub fn shared(self, head: usize) -> usize {
        head / (self.query / self.key_value)
    }
}

/// Which two channels of a head rotate together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Pairing {
    /// 2i and 2i + 1.
    Adjacent,
    /// i and i + the number of frequencies.
    Halves,
}

/// Rotary position embedding: pair i turns by `position * frequencies[i]`, multiplied in f32. Channels beyond the
/// pairs stay as they are.
#[derive(Debug, Clone, PartialEq)]
pub struct Rope {
    /// Which channels form pair i.
    pub pairing: Pairing,
    /// Radians per position.
    pub frequencies: Vec<f32>,
}

impl Rope {
    /// The usual geometric series from 1 towards 1 / `theta`, over the first `dims` channels.
    pub fn new(pairing: Pairing, dims: usize, theta: f32) -> Self {
        Self { pairing, frequencies: (0..dims).step_by(2).map(|i| 1.0 / theta.powf(i as f32 / dims as f32)).collect() }
    }

    /// The two channels of pair `i`.
    pub fn pair(&self, i: usize) -> (usize, usize) {
        match self.pairing {
            Pairing::Adjacent => (2 * i, 2 * i + 1),
            Pairing::Halves => (i, i + self.frequencies.len()),
        }
    }
}

/// How many positions before and after its own a query sees. `None` is no limit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Reach {
    /// Earlier positions.
    pub back: Option<usize>,
    /// Later positions.
    pub ahead: Option<usize>,
}

impl Reach {
    /// Every key.
    pub const ALL: Self = Self { back: None, ahead: None };
    /// No later key.
    pub const CAUSAL: Self = Self { back: None, ahead: Some(0) };

    /// The keys, out of `count`, that a query level with key `at` sees.
    pub fn keys(self, at: usize, count: usize) -> Range<usize> {
        self.back.map_or(0, |back| at.saturating_sub(back))..self.ahead.map_or(count, |ahead| count.min(at + ahead + 1))
    }
}

/// The settings of an attention.
#[derive(Debug, Clone, PartialEq)]
pub struct AttentionSpec {
    /// The head layout.
    pub heads: Heads,
    /// The factor on each score.
    pub scale: f32,
    /// Applied to queries and new keys.
    pub rope: Option<Rope>,
    /// The mask.
    pub reach: Reach,
    /// Keeps its keys, values and probabilities out of integer formats.
    pub sensitive: bool,
    /// With a [frame](CacheKind::Frame) cache, the position of each segment's one row, whatever its stream's is.
    pub position: Option<usize>,
}

impl AttentionSpec {
    /// Unmasked attention without positions, scaled by 1 / sqrt(dim).
    pub fn new(heads: Heads) -> Self {
        Self {
            heads,
            scale: (heads.dim as f32).sqrt().recip(),
            rope: None,
            reach: Reach::ALL,
            sensitive: false,
            position: None,
        }
    }
}

/// Where an attention finds its keys and values.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Keys<V> {
    /// The segment's own rows: keys, then values.
    Own(V, V),
    /// A cache of any kind but fixed, after the segment's keys (rotated) and values are written to it at
    /// the segment's position.
    Appended(V, V, CacheId),
    /// All of a [fixed](CacheKind::Fixed) cache that an earlier call stored. No rotation or mask applies.
    Stored(CacheId),
}

impl<V> Keys<V> {
    /// The same source, with its keys and values converted.
    pub fn map<W>(self, mut convert: impl FnMut(V) -> W) -> Keys<W> {
        match self {
            Self::Own(k, v) => Keys::Own(convert(k), convert(v)),
            Self::Appended(k, v, cache) => Keys::Appended(convert(k), convert(v), cache),
            Self::Stored(cache) => Keys::Stored(cache),
        }
    }

    /// The keys and values that this call supplies.
    pub fn fresh(self) -> Option<(V, V)> {
        match self {
            Self::Own(k, v) | Self::Appended(k, v, _) => Some((k, v)),
            Self::Stored(_) => None,
        }
    }
}

/// How a cache is written.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum CacheKind {
    /// Row by row, by its attention. Writing at an earlier position discards what followed.
    Growing,
    /// All at once, replacing what was there, as for cross-attention.
    Fixed,
    /// Like a growing one, for an attention that [reaches](Reach::back) this many rows back. It cannot be rewound,
    /// and holds only the rows from [`first_kept`](Self::first_kept).
    Sliding(usize),
    /// Up to this many rows, written one at a time at [fixed positions](AttentionSpec::position), and often
    /// several times in one program: the steps of a depth decoder within a frame of audio.
    Frame(usize),
}

impl CacheKind {
    /// The first row that a segment at `position` needs kept. It moves seldom, by a multiple of 32 rows, and
    /// by at least as many as then have to be moved.
    pub fn first_kept(self, position: usize) -> usize {
        let Self::Sliding(back) = self else { return 0 };
        let step = (2 * back + 1).next_multiple_of(32);
        position.saturating_sub(back) / step * step
    }
}

/// A declared key/value cache.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct CacheSpec {
    /// How it is written.
    pub kind: CacheKind,
    /// The layout of the attention that reads it.
    pub heads: Heads,
}
