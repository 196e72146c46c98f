//! Picks each segment's token, in two kernels.
//!
//! [`survey`] spreads the vocabulary over many cubes. It adjusts and masks the logits, and sums up each *group* of
//! neighbouring tokens. [`choose`] has one cube for each segment. From the groups' maxima it finds a floor that no
//! winner is below, and opens only the groups that reach it. Each unit keeps its own list of those candidates. Every
//! filter is then a higher floor, found by bisection, so nothing is sorted. A draw with no filter needs no floor: the
//! survey makes it within each group, and only the best group is opened.

use antiphon_graph::Sampling;
use cubecl::prelude::*;

use super::{
    Hardware, Quad, Strided, Words,
    cube::{Fold, UNITS, await_inputs, cube_index, team_fold, unit_index},
    math::{LOWEST, MASKED, four, ln_1p},
    table::segment_count,
};

/// Units in a cube of [`choose`].
pub const CHOOSE_UNITS: usize = 256;

/// The records of a segment in the table's settings:
///
/// 1. Two banned tokens, and the key of the draw.
/// 2. The inverse of the temperature or zero for greed, top-k, top-p and min-p.
/// 3. The start and end of its adjustments, and whether it has a mask.
pub const SETTING_RECORDS: usize = 3;

/// No draw makes up for a logit that is this many temperatures below the best.
const HOPELESS: f32 = 26.0;

/// Adjusted logits stay within this of zero, and so above the masked ones.
const LARGEST: f32 = 1e28;

/// A logit and its token.
type Candidate = Vector<f32, Const<2>>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Choose {
    pub logits: Strided,
    pub width: usize,
    /// Later steps read the token.
    pub passes_on: bool,
}

impl Choose {
    /// Tokens in a group: so many that a unit has a bit for each of its groups, and so few that every unit has one.
    fn group(self) -> usize {
        let share = self.width.div_ceil(CHOOSE_UNITS).next_power_of_two();
        share.clamp(4, 32).max(share / 32)
    }

    /// Groups of each unit of [`choose`].
    fn own_groups(self) -> usize {
        self.width.div_ceil(self.group() * CHOOSE_UNITS)
    }

    pub fn groups(self) -> usize {
        self.own_groups() * CHOOSE_UNITS
    }

    /// Tokens in all groups.
    pub fn padded(self) -> usize {
        self.groups() * self.group()
    }

    /// Units of [`survey`] that share a group.
    fn lanes(self, hardware: Hardware) -> usize {
        (self.group() / 4).min(hardware.plane)
    }

    pub fn surveys_per_segment(self, hardware: Hardware) -> usize {
        self.groups() * self.lanes(hardware) / UNITS
    }

    /// The kernel's `allowed`: a bit for each token that the model may ever choose.
    pub fn allowed(self, suppressed: &[u32]) -> Vec<u32> {
        let mut words = vec![0; self.padded() / 32];
        (0..self.width).for_each(|token| words[token / 32] |= 1 << (token % 32));
        suppressed.iter().for_each(|&token| words[token as usize / 32] &= !(1 << (token % 32)));
        words
    }
}

#[cube]
fn setting(settings: &[Words], segment: usize, #[comptime] record: usize) -> Words {
    settings[segment * SETTING_RECORDS + (record + 1)]
}

/// The weight of a logit, where the best has one.
#[cube]
fn weight(logit: f32, top: f32, coldness: f32) -> f32 {
    select(logit > LOWEST, (max(logit - top, -LARGEST) * coldness).exp(), 0.0f32)
}

/// Whether the second record of some settings has a temperature and no filter.
#[cube]
fn is_free(filters: Quad) -> bool {
    let is_cut =
        filters.extract(1usize) > 0.0f32 || filters.extract(2usize) < 1.0f32 || filters.extract(3usize) > 0.0f32;
    filters.extract(0usize) > 0.0f32 && !is_cut
}

/// Writes the adjusted logits, and for each segment three runs of `summaries`: each group's maximum, and its weight
/// relative to that without the temperature and with it, or for a free draw its best score in place of the last. An
/// adjustment is a record of token, divisor and term.
#[cube]
pub fn survey(
    settings: &[Words],
    turn: &[u32],
    adjustments: &[Words],
    masks: &[u32],
    allowed: &[u32],
    logits: &[f32],
    adjusted: &mut [Quad],
    summaries: &mut [f32],
    #[comptime] spec: Choose,
    #[comptime] hardware: Hardware,
) {
    let lanes = spec.lanes(hardware);
    let own = comptime![spec.group() / lanes];
    let segment = cube_index() / spec.surveys_per_segment(hardware);
    let index = cube_index() % spec.surveys_per_segment(hardware) * UNITS + unit_index();
    if segment >= segment_count(settings) {
        terminate!();
    }
    let bans = setting(settings, segment, 0usize);
    let filters = Quad::reinterpret(setting(settings, segment, 1usize));
    let coldness = filters.extract(0usize);
    let lists = setting(settings, segment, 2usize);
    let first = index * own;
    let shift = turn[0] * comptime![Sampling::DRAW_STRIDE];
    let end = lists.extract(1usize) as usize;
    let mut next = lists.extract(0usize) as usize;
    let mut high = end;
    while next < high {
        let middle = (next + high) / 2;
        let before = (adjustments[middle].extract(0usize) as usize) < first;
        next = select(before, middle + 1, next);
        high = select(before, high, middle);
    }
    let mut is_open = Array::<bool>::new(own);
    let mut divisors = Array::<f32>::new(own);
    let mut terms = Array::<f32>::new(own);
    #[unroll]
    for at in 0..own {
        let token = (first + at) as u32;
        let mut bits = allowed[(first + at) / 32];
        if lists.extract(2usize) != 0 {
            let words = comptime![spec.width.div_ceil(32)];
            bits &= masks[segment * words + min((first + at) / 32, words - 1)];
        }
        is_open[at] = (bits >> (token % 32)) & 1 != 0 && token != bans.extract(0usize) && token != bans.extract(1usize);
        divisors[at] = 1.0f32;
        terms[at] = 0.0f32;
        if next < end {
            let adjustment = adjustments[next];
            if adjustment.extract(0usize) == token {
                divisors[at] = f32::reinterpret(adjustment.extract(1usize));
                terms[at] = f32::reinterpret(adjustment.extract(2usize));
                next += 1;
            }
        }
    }
    await_inputs(hardware);

    let mut values = Array::<f32>::new(own);
    let mut top = MASKED.runtime();
    #[unroll]
    for at in 0..own {
        let logit = logits[segment * spec.logits.stride + spec.logits.offset + min(first + at, spec.width - 1)];
        let scaled = select(logit > 0.0f32 && divisors[at] != 1.0f32, logit / divisors[at], logit * divisors[at]);
        values[at] = select(is_open[at], min(max(scaled + terms[at], -LARGEST), LARGEST), MASKED);
        top = max(top, values[at]);
    }
    #[unroll]
    for quad in 0..own / 4 {
        adjusted[(segment * spec.padded() + first) / 4 + quad] =
            four::<f32>(values[quad * 4], values[quad * 4 + 1], values[quad * 4 + 2], values[quad * 4 + 3]);
    }
    let top = team_fold(top, 1usize, lanes, Fold::Max);
    let mut plain = 0.0f32;
    let mut tempered = 0.0f32;
    #[unroll]
    for at in 0..own {
        plain += weight(values[at], top, 1.0f32);
        tempered += weight(values[at], top, coldness);
    }
    let plain = team_fold(plain, 1usize, lanes, Fold::Sum);
    let mut third = team_fold(tempered, 1usize, lanes, Fold::Sum);
    if is_free(filters) {
        let mut best = MASKED.runtime();
        #[unroll]
        for at in 0..own {
            best = max(best, score(values[at], (first + at) as u32 + shift, top, coldness, bans));
        }
        third = team_fold(best, 1usize, lanes, Fold::Max);
    }
    if index % lanes == 0 {
        let at = segment * (3 * spec.groups()) + index / lanes;
        summaries[at] = top;
        summaries[at + spec.groups()] = plain;
        summaries[at + 2 * spec.groups()] = third;
    }
}

/// The sum of `sum` and the maxima of the others, over the cube. Unlike `cube_fold`, it may be called in a loop.
#[cube]
fn pool(partial: &mut [Quad], sum: f32, first: f32, second: f32, #[comptime] hardware: Hardware) -> Quad {
    let lanes = hardware.plane;
    let own = four::<f32>(
        team_fold(sum, 1usize, lanes, Fold::Sum),
        team_fold(first, 1usize, lanes, Fold::Max),
        team_fold(second, 1usize, lanes, Fold::Max),
        0.0f32,
    );
    sync_cube();
    if unit_index() % lanes == 0 {
        partial[unit_index() / lanes] = own;
    }
    sync_cube();
    let mut pooled = partial[0];
    for plane in 1..CHOOSE_UNITS / lanes {
        let sum = pooled.extract(0usize) + partial[plane].extract(0usize);
        pooled = max(pooled, partial[plane]);
        pooled.insert(0usize, sum);
    }
    pooled
}

/// A unit's candidates: `len` of them, a cube's width apart.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct List {
    start: usize,
    len: usize,
    /// The best logit of all lists.
    top: f32,
}

/// The weight of the cube's candidates from `pivot` up, minus the least of those, and the greatest of the others
/// or else `floor`. With no coldness the weight is a count.
#[cube]
fn split(
    partial: &mut [Quad],
    candidates: &[Candidate],
    list: List,
    floor: f32,
    pivot: f32,
    coldness: f32,
    #[comptime] hardware: Hardware,
) -> Quad {
    let mut sum = 0.0f32;
    let mut above = list.top;
    let mut below = floor;
    for at in 0..list.len {
        let logit = candidates[list.start + at * CHOOSE_UNITS].extract(0usize);
        sum += select(logit >= pivot, weight(logit, list.top, coldness), 0.0f32);
        above = select(logit >= pivot, min(above, logit), above);
        below = select(logit >= pivot, below, max(below, logit));
    }
    pool(partial, sum, -above, below, hardware)
}

/// The highest floor that leaves candidates of the `wanted` weight, or else `floor` itself.
#[cube]
fn raise(
    partial: &mut [Quad],
    candidates: &[Candidate],
    list: List,
    floor: f32,
    wanted: f32,
    coldness: f32,
    #[comptime] hardware: Hardware,
) -> f32 {
    let mut low = floor;
    let mut high = list.top;
    // Each round moves a bound past the pivot and on to a candidate, so it ends.
    while low < high {
        let middle = (low + high) * 0.5f32;
        let pivot = select(middle > low, min(middle, high), high);
        let found = split(partial, candidates, list, low, pivot, coldness, hardware);
        let above = -found.extract(1usize);
        low = select(found.extract(0usize) >= wanted, above, low);
        high = select(
            found.extract(0usize) > wanted,
            high,
            select(found.extract(0usize) == wanted, above, found.extract(2usize)),
        );
    }
    low
}

/// The finaliser of MurmurHash3.
#[cube]
fn scramble(bits: u32) -> u32 {
    let bits = (bits ^ (bits >> 16)) * 0x85eb_ca6bu32;
    let bits = (bits ^ (bits >> 13)) * 0xc2b2_ae35u32;
    bits ^ (bits >> 16)
}

/// The logarithm of a token's weight over its [wait](antiphon_graph::Sampling::wait), under the key in `record`. With
/// no coldness it is zero.
#[cube]
fn score(logit: f32, token: u32, top: f32, coldness: f32, record: Words) -> f32 {
    let bits = scramble(scramble(token ^ record.extract(2usize)) + record.extract(3usize));
    let wait = -ln_1p((f32::cast_from(min(bits, 0xffff_ff00u32)) + 0.5f32) * comptime![-(2f32.powi(-32))]);
    let noise = select(coldness > 0.0f32, wait.ln(), 0.0f32);
    select(logit > LOWEST, max(logit - top, -LARGEST) * coldness - noise, MASKED)
}

/// A choice is a token and its log probability. `turn` holds the number of this draw and how many the program makes,
/// so that one kernel serves every codebook.
#[cube]
pub fn choose(
    settings: &[Words],
    turn: &[u32],
    adjusted: &[Quad],
    summaries: &[f32],
    candidates: &mut [Candidate],
    choices: &mut [u32],
    out: &mut [f32],
    #[comptime] spec: Choose,
    #[comptime] hardware: Hardware,
) {
    let segment = cube_index();
    let unit = unit_index();
    if segment >= segment_count(settings) {
        terminate!();
    }
    let draw = setting(settings, segment, 0usize);
    let filters = Quad::reinterpret(setting(settings, segment, 1usize));
    let coldness = filters.extract(0usize);
    let top_k = filters.extract(1usize);
    let top_p = filters.extract(2usize);
    let min_p = filters.extract(3usize);
    let shift = turn[0] * comptime![Sampling::DRAW_STRIDE];
    let choice = segment * turn[1] as usize + turn[0] as usize;
    let summary = segment * (3 * spec.groups()) + unit;
    let start = segment * spec.padded() + unit;
    let mut partial = Shared::<[Quad]>::new_slice(CHOOSE_UNITS / hardware.plane);
    await_inputs(hardware);

    let mut maxima = Array::<f32>::new(spec.own_groups());
    let mut weights = Array::<f32>::new(spec.own_groups());
    let mut own_top = MASKED.runtime();
    #[unroll]
    for own in 0..spec.own_groups() {
        maxima[own] = summaries[summary + own * CHOOSE_UNITS];
        weights[own] = summaries[summary + (own * CHOOSE_UNITS + spec.groups())];
        own_top = max(own_top, maxima[own]);
    }
    let top = max(pool(&mut partial, 0.0f32, own_top, 0.0f32, hardware).extract(1usize), -LARGEST);
    let mut own_weight = 0.0f32;
    #[unroll]
    for own in 0..spec.own_groups() {
        own_weight += weights[own] * weight(maxima[own], top, 1.0f32);
    }

    let mut floor = top;
    let mut likely = top;
    let mut whole = 0.0f32;
    if coldness > 0.0f32 {
        floor = max(top - HOPELESS / coldness, -LARGEST);
        likely = select(min_p > 0.0f32, top + min(max(min_p, 1e-30f32).ln(), 0.0f32) / coldness, floor);
        if top_k > 0.0f32 {
            // The k best of some logits are no better than the k best of all.
            let mut len = 1usize;
            candidates[start] = Candidate::new(own_top);
            if top_k > comptime![(CHOOSE_UNITS / 2) as f32] {
                len = spec.own_groups().runtime();
                for own in 0..spec.own_groups() {
                    candidates[start + own * CHOOSE_UNITS] = Candidate::new(summaries[summary + own * CHOOSE_UNITS]);
                }
            }
            floor = raise(&mut partial, &*candidates, List { start, len, top }, floor, top_k, 0.0f32, hardware);
        } else {
            floor = max(floor, likely);
            if top_p < 1.0f32 {
                let mut sum = 0.0f32;
                #[unroll]
                for own in 0..spec.own_groups() {
                    sum += summaries[summary + (own * CHOOSE_UNITS + 2 * spec.groups())]
                        * weight(maxima[own], top, coldness);
                }
                whole = pool(&mut partial, sum, 0.0f32, 0.0f32, hardware).extract(0usize);
                // All the tokens below this weigh less together than top-p leaves out.
                let slight = (1.0f32 - top_p) * whole * comptime![0.5 / spec.width as f32];
                floor = max(floor, top + slight.ln() / coldness);
            }
        }
    }

    let mut open = 0u32;
    #[unroll]
    for own in 0..spec.own_groups() {
        open |= select(maxima[own] >= floor, comptime![1u32 << own], 0u32);
    }
    if is_free(filters) {
        let mut best = MASKED.runtime();
        #[unroll]
        for own in 0..spec.own_groups() {
            let within = summaries[summary + (own * CHOOSE_UNITS + 2 * spec.groups())];
            let score = within + max(maxima[own] - top, -LARGEST) * coldness;
            open = select(score > best, comptime![1u32 << own], open);
            best = max(best, score);
        }
        open = select(best == pool(&mut partial, 0.0f32, best, 0.0f32, hardware).extract(1usize), open, 0u32);
    }
    let mut len = 0usize;
    while open != 0 {
        let first = (open.trailing_zeros() as usize * CHOOSE_UNITS + unit) * spec.group();
        open &= open - 1;
        let mut quads = Array::<Quad>::new(spec.group() / 4);
        #[unroll]
        for quad in 0..spec.group() / 4 {
            quads[quad] = adjusted[(segment * spec.padded() + first) / 4 + quad];
        }
        #[unroll]
        for at in 0..spec.group() {
            let mut candidate = Candidate::new(quads[at / 4].extract(at % 4));
            candidate.insert(1usize, (first + at) as f32);
            if candidate.extract(0usize) >= floor {
                candidates[start + len * CHOOSE_UNITS] = candidate;
                len += 1;
            }
        }
    }
    let list = List { start, len, top };
    if coldness > 0.0f32 {
        if top_k > 0.0f32 {
            floor = raise(&mut partial, &*candidates, list, floor, top_k, 0.0f32, hardware);
        }
        if top_p < 1.0f32 {
            if top_k > 0.0f32 {
                whole = split(&mut partial, &*candidates, list, floor, floor, coldness, hardware).extract(0usize);
            }
            floor = raise(&mut partial, &*candidates, list, floor, top_p * whole, coldness, hardware);
        }
        floor = max(floor, likely);
    }

    // An f32 holds any token below 2^24 exactly. A unit's tokens rise, so it keeps the lowest of equals.
    let mut best = Candidate::new(0.0f32);
    let mut best_score = MASKED.runtime();
    for at in 0..len {
        let candidate = candidates[start + at * CHOOSE_UNITS];
        let score = score(candidate.extract(0usize), candidate.extract(1usize) as u32 + shift, top, coldness, draw);
        if candidate.extract(0usize) >= floor && score > best_score {
            best = candidate;
            best_score = score;
        }
    }
    let pooled = pool(&mut partial, own_weight, best_score, 0.0f32, hardware);
    let own_token = select(best_score == pooled.extract(1usize), best.extract(1usize), spec.width as f32);
    let token = -pool(&mut partial, 0.0f32, -own_token, 0.0f32, hardware).extract(1usize);
    if own_token == token && (best_score > MASKED || unit == 0) {
        if spec.passes_on {
            out[segment] = token;
        }
        choices[choice * 2] = token as u32;
        choices[choice * 2 + 1] = u32::reinterpret(best.extract(0usize) - top - pooled.extract(0usize).ln());
    }
}
