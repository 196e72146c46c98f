//! Which calls can share their launches.

use antiphon_graph::{AdapterId, CacheId, CacheKind, Plan, ProgramId, SpaceId};

use crate::table::Batch;

/// Rounds up by at most a quarter, to one of a few sizes.
pub fn bucket(count: usize) -> usize {
    count.next_multiple_of(1 << count.max(4).ilog2().saturating_sub(2))
}

/// The least of `least` times a power of four that reaches `count`.
fn coarse_bucket(count: usize, least: usize) -> usize {
    least << count.div_ceil(least).next_power_of_two().ilog2().next_multiple_of(2)
}

/// More keys than one cube reads in a single round.
const LONG_CACHE: usize = 512;

/// The lengths of a growing cache that are worth telling apart.
const HISTORIES: (usize, usize) = (256, 16 << 10);

const LEAST_ADJUSTMENTS: usize = 64;

/// What a call needs besides its rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Needs {
    /// A slot has more than [`LONG_CACHE`] rows in some fixed cache.
    pub long: bool,
    /// Roughly the most rows that a slot has in a growing cache.
    pub history: usize,
    /// At most this many, in all segments.
    pub adjustments: usize,
    /// Some segment allows only certain tokens.
    pub masked: bool,
}

impl Needs {
    fn of(batch: &Batch, plan: &Plan) -> Self {
        let longest = |kind: CacheKind| {
            let ids = (0..plan.caches.len()).filter(|&id| plan.caches[id].kind == kind);
            ids.map(|id| batch.longest(CacheId(id))).max().unwrap_or(0)
        };
        let adjustments = batch.samplings().map(|sampling| sampling.adjustments.len()).sum();
        Self {
            long: longest(CacheKind::Fixed) > LONG_CACHE,
            history: coarse_bucket(longest(CacheKind::Growing), HISTORIES.0).min(HISTORIES.1),
            adjustments: coarse_bucket(adjustments, LEAST_ADJUSTMENTS),
            masked: batch.samplings().any(|sampling| sampling.allowed.is_some()),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Shape {
    pub program: ProgramId,
    pub adapter: Option<AdapterId>,
    /// At most this many.
    pub segments: usize,
    /// For each space, at most this many rows, or `None` if every segment has exactly one.
    rows: Vec<Option<usize>>,
    pub(super) needs: Needs,
}

impl Shape {
    pub fn of(batch: &Batch, plan: &Plan) -> Self {
        Self {
            program: batch.call.program,
            adapter: batch.call.adapter,
            segments: Self::segments_of(batch),
            rows: (0..plan.spaces).map(|space| Self::rows_of(batch, space)).collect(),
            needs: Needs::of(batch, plan),
        }
    }

    /// The same as comparing with [`of`](Self::of), without allocating.
    pub fn covers(&self, batch: &Batch, plan: &Plan) -> bool {
        (self.program, self.adapter, self.segments)
            == (batch.call.program, batch.call.adapter, Self::segments_of(batch))
            && self.rows.iter().enumerate().all(|(space, &rows)| rows == Self::rows_of(batch, space))
            && self.needs == Needs::of(batch, plan)
    }

    /// Coarse, so that a shrinking batch passes through few shapes.
    fn segments_of(batch: &Batch) -> usize {
        batch.segments.len().next_power_of_two()
    }

    fn rows_of(batch: &Batch, space: usize) -> Option<usize> {
        let rows = batch.rows(SpaceId(space)).len();
        (rows != batch.segments.len()).then(|| bucket(rows))
    }

    pub(super) fn rows(&self, space: SpaceId) -> usize {
        self.rows[space.0].unwrap_or(self.segments)
    }

    pub(super) fn has_one_row_each(&self, space: SpaceId) -> bool {
        self.rows[space.0].is_none()
    }
}
