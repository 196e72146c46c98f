//! The experts that are on the device, when not all of them may be.

use antiphon_graph::{Error, ExpertCounts, ExpertSlots, Plan};

use crate::{
    constants::Transfer,
    device::{Device, allocate_matrices, max_matrix_words},
    storage::Storage,
};

/// One buffer of equal slots, each of which can hold all the matrices of any one expert.
pub struct Pool<D: Device> {
    pub buffer: D::Buffer,
    slots: ExpertSlots,
    /// The last claim.
    group: usize,
    experts: Vec<usize>,
}

impl<D: Device> Pool<D> {
    /// It has fewer slots than `wanted` if no buffer can be that large, but enough for any call that those allow.
    pub fn new(device: &D, storage: &Storage, wanted: usize) -> Result<Self, Error> {
        let size = |weights: &Vec<(_, _)>| weights.first().map_or(0, |&(id, _)| storage.stack(id).experts);
        let sizes: Vec<_> = storage.pooled.iter().map(size).collect();
        let fitting = max_matrix_words(device) / storage.slot_words.max(1);
        let slots = wanted.min(sizes.iter().sum()).min(sizes.iter().copied().fold(fitting, usize::max));
        let buffer = allocate_matrices(device, slots * storage.slot_words)?;
        Ok(Self { buffer, slots: ExpertSlots::new(slots, sizes), group: 0, experts: Vec::new() })
    }

    /// Finds slots for the `experts` that some rows visit, and has the system start reading those that are missing.
    pub fn claim(&mut self, plan: &Plan, group: usize, experts: impl Iterator<Item = usize>) -> Result<(), Error> {
        self.group = group;
        self.experts.clear();
        self.experts.extend(experts);
        self.experts.sort_unstable();
        self.experts.dedup();
        self.slots.claim(group, self.experts.iter().copied())?;
        for weight in plan.expert_groups[group].iter().map(|id| &plan.weights[id.0]) {
            let rows = weight.outputs();
            self.slots
                .misses()
                .iter()
                .for_each(|miss| weight.matrix.prefetch(miss.expert * rows..(miss.expert + 1) * rows));
        }
        Ok(())
    }

    /// Uploads what the last claim is missing, and writes the slot of each of its experts into `homes`.
    pub fn load(&mut self, device: &D, plan: &Plan, storage: &Storage, homes: &mut [u32]) -> Result<(), Error> {
        let mut transfers = Vec::new();
        for (miss, &(id, start)) in
            self.slots.misses().iter().flat_map(|miss| storage.pooled[self.group].iter().map(move |part| (miss, part)))
        {
            let at = miss.slot * storage.slot_words + start;
            transfers.push(Transfer::expert(plan, storage, id, miss.expert, &self.buffer, at));
        }
        Transfer::run(device, &transfers)?;
        self.slots.loaded();
        for &expert in &self.experts {
            homes[expert] = self.slots.slot(self.group, expert).expect("it was claimed and loaded") as u32;
        }
        Ok(())
    }

    pub fn counts(&self) -> ExpertCounts {
        self.slots.counts()
    }
}
