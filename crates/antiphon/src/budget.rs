//! Fitting a model into memory: how many experts stay loaded, and how long a context can be.

use std::ops::RangeInclusive;

use antiphon_graph::{
    Format, Gather, Matrix, Plan, Precision, SpaceId,
    plan::{Step, WeightId},
};
use antiphon_weights::Tensor;
use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, System};

use crate::{Device, DeviceInfo, Error};

const MEGABYTE: u64 = 1 << 20;
/// For threads, code that has not run yet, file pages on their way in, and the text of a conversation.
const SLACK: u64 = 32 * MEGABYTE;
/// A shorter context than this is of no use.
const LEAST_CONTEXT: u64 = 512;
/// Shorter chunks of a prompt than this would save little memory, and cost much time.
const LEAST_ROWS: usize = 32;
/// A model whose experts leave room for this many tokens is loaded whole, when no budget is given.
const USUAL_CONTEXT: u64 = 8192;

/// What a model takes, in bytes.
#[derive(Debug, Clone, Copy)]
struct Needs {
    /// Everything that is there whatever the experts and the context.
    fixed: u64,
    /// One slot of the expert cache.
    slot: u64,
    /// The routed experts of all layers.
    experts: u64,
    /// Those of one layer. With fewer slots, a prompt goes in small chunks that each load their experts anew.
    layer: u64,
    /// The fewest slots that can work.
    least_slots: u64,
    /// One token of context.
    token: u64,
}

impl Needs {
    fn of(plan: &Plan, on_cpu: bool, precision: Precision, rows: usize) -> Self {
        let bytes = |id: &WeightId| plan.weights[id.0].expert_bytes(precision);
        let is_routed = |id: &WeightId| plan.expert_groups.iter().any(|group| group.contains(id));
        let dense: usize = (0..plan.weights.len()).map(WeightId).filter(|id| !is_routed(id)).map(|id| bytes(&id)).sum();
        // A CPU reads tables from their file, and a GPU reads a tied one from the head.
        let is_tied = |table: &Tensor| plan.weights.iter().any(|weight| weight.matrix == Matrix::new(table.clone()));
        let tables = plan.tables.iter().filter(|table| !on_cpu && !is_tied(table)).map(|table| {
            let format =
                Format::of(table.coding(), if precision == Precision::F32 { precision } else { Precision::Bf16 });
            table.shape()[0] * table.row_len().div_ceil(32) * format.block_bytes()
        });
        // Each has its snapshot, and on a CPU some history that heads hold for themselves.
        let states: usize = plan.states.iter().map(|state| 9 * state.state_len()).sum();
        // Caches grow by doubling, and are in f32 at most.
        let token: usize = plan.caches.iter().map(|cache| 2 * 2 * 4 * cache.heads.key_value * cache.heads.dim).sum();
        let layers =
            || plan.expert_groups.iter().flat_map(|group| group.first()).map(|id| plan.weights[id.0].experts as u64);
        Self {
            fixed: (dense + tables.sum::<usize>() + states + 4 * scratch_values(plan, rows)) as u64 + SLACK,
            slot: plan.expert_groups.iter().map(|group| group.iter().map(bytes).sum::<usize>()).max().unwrap_or(0)
                as u64,
            experts: layers().sum(),
            layer: layers().max().unwrap_or(0),
            least_slots: plan.experts_per_row() as u64,
            token: token.max(1) as u64,
        }
    }

    fn total(self, slots: u64, context: u64) -> u64 {
        self.fixed + slots * self.slot + context * self.token
    }

    /// The slots, if fewer than all, and the part of `contexts` that fit in `room`; or the least room that would do.
    fn share(self, room: u64, contexts: &RangeInclusive<u64>) -> Result<(Option<u64>, u64), u64> {
        let (least_context, context) = (*contexts.start(), *contexts.end());
        let spare = room.checked_sub(self.total(self.least_slots, least_context));
        let spare = spare.ok_or(self.total(self.least_slots, least_context))?;
        // Experts make it fast, so they get a layer's worth and three quarters of the rest. The context gets what is left.
        let for_context = (spare.saturating_sub(self.layer.saturating_sub(self.least_slots) * self.slot) / 4)
            .min((context - least_context) * self.token);
        let slots = self.experts.min(self.least_slots + (spare - for_context) / self.slot.max(1));
        Ok(((slots < self.experts).then_some(slots), context.min((room - self.total(slots, 0)) / self.token)))
    }
}

/// The values in the buffers of the programs that choose tokens, for a call of `rows`.
fn scratch_values(plan: &Plan, rows: usize) -> usize {
    fn rows_of(plan: &Plan, space: SpaceId, rows: usize) -> usize {
        match plan.rule(space) {
            Some((_, Gather::Last)) => 1,
            Some((parent, Gather::Repeat(times))) => times * rows_of(plan, parent, rows),
            _ => rows,
        }
    }
    let choosing = plan
        .programs
        .iter()
        .filter(|program| program.steps.iter().any(|(_, step)| matches!(step, Step::Choose { .. })));
    choosing.map(|program| program.buffer_lens(|space| rows_of(plan, space, rows)).sum()).max().unwrap_or(0)
}

/// The memory that this process holds now.
fn in_use() -> u64 {
    let (Ok(mut system), Ok(own)) = (System::new(), sysinfo::get_current_pid()) else { return 0 };
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&[own]),
        false,
        ProcessRefreshKind::nothing().with_memory(),
    );
    system.process(own).map_or(0, sysinfo::Process::memory)
}

/// The memory that this process could still get, within its container's limit.
fn available() -> Option<u64> {
    let mut system = System::new().ok()?;
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let contained = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    Some(system.available_memory().min(contained)).filter(|&bytes| bytes > 0)
}

/// How a model fits.
pub(crate) struct Fit {
    /// The tokens of context.
    pub context: usize,
    /// The most rows in a call: a power of two, so that a CPU rounds a prompt as it would without a budget.
    pub rows: usize,
}

/// Bounds the expert cache of `plan` if it must, and finds how much of `context` fits: all, if it `is_required`. On a
/// CPU a `budget` is for the whole process, and on a GPU for the model's share of the device.
///
/// Without a budget, free memory is only an estimate, so a model is never refused for it.
pub(crate) fn fit(
    plan: &mut Plan,
    device: &DeviceInfo,
    precision: Precision,
    budget: Option<u64>,
    context: usize,
    is_required: bool,
) -> Result<Fit, Error> {
    let on_cpu = device.device == Device::Cpu;
    let (usual, wanted) = (Needs::of(plan, on_cpu, precision, device.most_rows()), context as u64);
    let taken = if on_cpu && budget.is_some() { in_use() } else { 0 };
    let shortage = || {
        let free = (usual.experts > 0).then(|| if on_cpu { available() } else { device.memory_bytes })??;
        Some(free / 10 * 9).filter(|&room| room < usual.total(usual.experts, wanted.min(USUAL_CONTEXT)))
    };
    let Some(room) = budget.map(|budget| budget.saturating_sub(taken)).or_else(shortage) else {
        return Ok(Fit { context, rows: device.most_rows() });
    };

    // Shorter chunks of a prompt keep its buffers to an eighth of the room, or less if they must.
    let mut rows = device.most_rows();
    let contexts = if is_required { wanted } else { wanted.min(LEAST_CONTEXT) }..=wanted;
    let fits = |rows| Needs::of(plan, on_cpu, precision, rows).share(room, &contexts).is_ok();
    while rows > LEAST_ROWS && (4 * scratch_values(plan, rows) as u64 > room / 8 || !fits(rows)) {
        rows /= 2;
    }
    let needs = Needs::of(plan, on_cpu, precision, rows);
    let (slots, context) = match (needs.share(room, &contexts), budget) {
        (Ok(shares), _) => shares,
        (Err(_), None) => (Some(needs.least_slots), wanted),
        (Err(least), Some(budget)) => {
            let (budget, least) = (budget / MEGABYTE, (least + taken).div_ceil(MEGABYTE));
            return Err(Error::Options(format!(
                "a memory budget of {budget} MiB is too small: this model needs at least {least} MiB"
            )));
        }
    };
    plan.expert_slots = slots.map(|slots| slots as usize);
    Ok(Fit { context: context as usize, rows: 1 << rows.min(plan.most_rows()).ilog2() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_fits_its_room_and_wastes_none() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let experts = rng.u64(..2) * rng.u64(8..300);
            let (slot, least_slots) = if experts == 0 { (0, 0) } else { (rng.u64(1..50_000), rng.u64(1..=8)) };
            let needs = Needs {
                fixed: rng.u64(..1 << 20),
                slot,
                experts,
                layer: experts / 4,
                least_slots,
                token: rng.u64(1..300),
            };
            let (room, wanted) = (rng.u64(..1 << 23), rng.u64(1..20_000));
            let contexts = rng.u64(1..=wanted)..=wanted;
            match needs.share(room, &contexts) {
                Ok((slots, context)) => {
                    let slots = slots.unwrap_or(experts);
                    assert!(needs.total(slots, context) <= room && slots >= least_slots, "{needs:?}");
                    assert!(contexts.contains(&context), "{needs:?}");
                    assert!(context == wanted || needs.total(slots, context + 1) > room, "{needs:?}");
                    assert!(slots == experts || needs.total(slots + 1, wanted) > room, "{needs:?}");
                }
                Err(least) => assert!(least > room && needs.share(least, &contexts).is_ok(), "{needs:?}"),
            }
        }
    }
}
