//! What surrounds the products of a mixture of experts. A *visit* is one row's passage through one of its experts.

use cubecl::prelude::*;

use super::{
    Hardware, Strided, Words,
    cube::{Fold, UNITS, await_inputs, cube_fold, cube_index, unit_index},
    math::{four, sigmoid},
    table::row_count,
};

/// Units in a cube of [`route`].
pub const ROUTE_UNITS: usize = 256;

/// Each row has the numbers of `count` experts, and then their weights.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Routes {
    pub rows: Strided,
    pub count: usize,
    pub experts: usize,
}

#[cube]
pub fn expert_of(routes: &[f32], visit: usize, #[comptime] spec: Routes) -> usize {
    routes[visit / spec.count * spec.rows.stride + spec.rows.offset + visit % spec.count] as usize
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Route {
    pub logits: Strided,
    pub experts: usize,
    pub count: usize,
}

/// An integer that orders floats totally, so that even NaN leaves every expert with a rank of its own.
#[cube]
fn order_key(value: f32) -> u32 {
    let bits = u32::reinterpret(value);
    max(select(bits >> 31 == 0, bits | 0x8000_0000u32, !bits), 1u32)
}

/// One cube for each row. Each expert counts those that come before it.
#[cube]
pub fn route(
    spans: &[Words],
    logits: &[f32],
    out: &mut [f32],
    #[comptime] spec: Route,
    #[comptime] hardware: Hardware,
) {
    let row = cube_index();
    let unit = unit_index();
    if row >= row_count(spans) {
        terminate!();
    }
    let quads = comptime![spec.experts.div_ceil(4)];
    let base = row * spec.logits.stride + spec.logits.offset;
    let mut keys = Shared::<[Words]>::new_slice(quads);
    let mut chosen = Shared::<[f32]>::new_slice(spec.count);
    await_inputs(hardware);
    for quad in range_stepped(unit, quads, ROUTE_UNITS) {
        let mut own = Words::new(0u32);
        #[unroll]
        for within in 0..4usize {
            let key = order_key(logits[base + min(quad * 4 + within, spec.experts - 1)]);
            own.insert(within, select(quad * 4 + within < spec.experts, key, 0u32));
        }
        keys[quad] = own;
    }
    sync_cube();
    for expert in range_stepped(unit, spec.experts, ROUTE_UNITS) {
        let logit = logits[base + expert];
        let key = order_key(logit);
        let mut rank = 0u32;
        for quad in 0..quads {
            // The lower of equals comes first. Those within this expert's own quad are counted below.
            let bar = select(quad < expert / 4, key - 1, key);
            let others = keys[quad];
            #[unroll]
            for within in 0..4usize {
                rank += u32::cast_from(others.extract(within) > bar);
            }
        }
        #[unroll]
        for within in 0..3usize {
            rank += u32::cast_from(within < expert % 4 && keys[expert / 4].extract(within) == key);
        }
        if (rank as usize) < spec.count {
            chosen[rank as usize] = logit;
            out[row * (2 * spec.count) + rank as usize] = expert as f32;
        }
    }
    sync_cube();
    for rank in range_stepped(unit, spec.count, ROUTE_UNITS) {
        let mut whole = 0.0f32;
        for other in 0..spec.count {
            whole += (chosen[other] - chosen[0]).exp();
        }
        out[row * (2 * spec.count) + spec.count + rank] = (chosen[rank] - chosen[0]).exp() / whole;
    }
}

/// Sorts the visits by expert into `order`, with one cube for each expert. `groups` is laid out like a section of
/// the table, with a span of that order for each expert.
#[cube]
pub fn group(
    visits: &[Words],
    routes: &[f32],
    groups: &mut [Words],
    order: &mut [u32],
    #[comptime] spec: Routes,
    #[comptime] hardware: Hardware,
) {
    let expert = cube_index();
    let unit = unit_index();
    let count = row_count(visits);
    if expert >= spec.experts {
        terminate!();
    }
    await_inputs(hardware);
    let mut earlier = 0u32;
    let mut own = 0u32;
    for visit in range_stepped(unit, count, UNITS) {
        let visited = expert_of(routes, visit, spec);
        earlier += u32::cast_from(visited < expert);
        own += u32::cast_from(visited == expert);
    }
    let mut counts = Shared::<[u32]>::new_slice(UNITS);
    counts[unit] = own;
    let start = cube_fold(earlier as f32, 1usize, UNITS, Fold::Sum, hardware) as u32;
    let mut place = start;
    for other in 0..UNITS {
        place += select(other < unit, counts[other], 0u32);
    }
    if unit == UNITS - 1 {
        groups[expert + 1] = four::<u32>(start, place + own - start, 0u32, 0u32);
        if expert == 0 {
            groups[0] = four::<u32>(spec.experts as u32, count as u32, 0u32, 0u32);
        }
    }
    for visit in range_stepped(unit, count, UNITS) {
        if expert_of(routes, visit, spec) == expert {
            order[place as usize] = visit as u32;
            place += 1;
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Mix {
    pub width: usize,
    /// Visits of each row.
    pub count: usize,
    pub routed: Strided,
    pub routes: Strided,
    pub shared: Strided,
    pub gate: Strided,
    pub residual: Option<Strided>,
}

/// One unit for each value.
#[cube]
pub fn mix(
    spans: &[Words],
    routed: &[f32],
    routes: &[f32],
    common: &[f32],
    gate: &[f32],
    residual: &[f32],
    out: &mut [f32],
    #[comptime] spec: Mix,
    #[comptime] hardware: Hardware,
) {
    let index = cube_index() * UNITS + unit_index();
    let row = index / spec.width;
    let channel = index % spec.width;
    if row >= row_count(spans) {
        terminate!();
    }
    await_inputs(hardware);
    let share = sigmoid(gate[row * spec.gate.stride + spec.gate.offset]);
    let mut sum = common[row * spec.shared.stride + spec.shared.offset + channel] * share;
    #[unroll]
    for visit in 0..spec.count {
        let weight = routes[row * spec.routes.stride + (spec.routes.offset + spec.count + visit)];
        sum += weight * routed[(row * spec.count + visit) * spec.routed.stride + spec.routed.offset + channel];
    }
    if spec.residual.is_some() {
        let rows = comptime![spec.residual.expect("checked above")];
        sum += residual[row * rows.stride + rows.offset + channel];
    }
    out[index] = sum;
}
