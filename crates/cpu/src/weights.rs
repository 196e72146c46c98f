//! A model's matrices, packed into one block of memory, or passing through the slots of an expert cache.

use std::sync::OnceLock;

use antiphon_graph::{
    Error, ExpertCounts, ExpertSlots, Miss, Plan, Precision,
    plan::{Weight, WeightId},
};
use memmap2::MmapMut;

use crate::{
    backend::Scratch,
    block::BLOCK,
    panels::Panels,
    simd::Simd,
    team::{Grid, Team},
};

/// Values that one packing task converts before it lets go of their file pages.
const TASK_VALUES: usize = 1 << 18;

/// Where the experts of one weight lie.
#[derive(Clone, Copy)]
struct Place<S> {
    shape: Panels<S>,
    /// The first word of the first.
    start: usize,
    /// The words of each. The halves of a gated one each start a panel, gates first.
    len: usize,
}

impl<S: Simd> Place<S> {
    /// Takes the words from `end`, with room for `copies`, and moves `end` past them.
    fn new(weight: &Weight, precision: Precision, copies: usize, end: &mut usize) -> Self {
        let (shape, halves) =
            (Panels::<S>::new(weight.format(precision), weight.matrix.depth()), 1 + usize::from(weight.gated));
        let len = halves * shape.len(weight.outputs() / halves);
        Self { shape, start: std::mem::replace(end, *end + copies * len), len }
    }

    /// Fills `words` with one expert of `weight`.
    fn pack(
        self,
        simd: S,
        weight: &Weight,
        expert: usize,
        words: &mut [i32],
        team: &mut Team<Scratch>,
    ) -> Result<(), Error> {
        let (shape, matrix, width) = (self.shape, weight.expert(expert), Panels::<S>::WIDTH);
        let (halves, depth, kept) =
            (1 + usize::from(weight.gated), matrix.depth(), matrix.coding().filter(|&stored| shape.keeps(stored)));
        let (half_rows, fault) = (matrix.rows() / halves, OnceLock::new());
        let panels = (TASK_VALUES / (width * depth)).clamp(1, half_rows.div_ceil(width * team.threads()));
        for (words, first) in words[..self.len].chunks_exact_mut(self.len / halves).zip([0, half_rows]) {
            team.tiles(words, Grid::rows(shape.stride, panels), |mut tile, scratch| {
                let rows = tile.rows().start * width..half_rows.min(tile.rows().end * width);
                if let Err(error) = matrix.fetch(first + rows.start..first + rows.end) {
                    return drop(fault.set(error));
                }
                let values = scratch.row.take(depth);
                scratch.codes.resize(depth / BLOCK, Default::default());
                simd.enter(
                    #[inline(always)]
                    || {
                        for row in rows.clone() {
                            if let Some(coding) = kept {
                                matrix.read_blocks(first + row, &mut scratch.codes);
                                shape.write_codes(tile.row(row / width), row % width, coding, &scratch.codes);
                            } else {
                                matrix.read_row(first + row, values);
                                shape.write(simd, tile.row(row / width), row % width, 0, values);
                            }
                        }
                    },
                );
                matrix.release(first + rows.start..first + rows.end);
            });
        }
        fault.into_inner().map_or(Ok(()), |error| Err(error.into()))
    }
}

fn allocate(words: usize) -> Result<MmapMut, Error> {
    let bytes = words * size_of::<i32>();
    let memory = MmapMut::map_anon(bytes)
        .map_err(|cause| Error::Device(format!("cannot allocate {} MB for the weights: {cause}", bytes >> 20)))?;
    // Decoding streams all of this for every token, and huge pages spare it most address translation. A system
    // that declines is only slower.
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    Ok(memory)
}

/// Weights that stay in memory.
pub struct Weights<S> {
    memory: MmapMut,
    /// By [`WeightId`].
    places: Vec<Option<Place<S>>>,
}

impl<S: Simd> Weights<S> {
    /// Packs the `wanted` weights of `plan`.
    pub fn pack(
        simd: S,
        plan: &Plan,
        wanted: impl Fn(WeightId) -> bool,
        precision: Precision,
        team: &mut Team<Scratch>,
    ) -> Result<Self, Error> {
        let mut len = 0;
        let place = |(id, weight): (usize, &Weight)| {
            wanted(WeightId(id)).then(|| Place::new(weight, precision, weight.experts, &mut len))
        };
        let places: Vec<_> = plan.weights.iter().enumerate().map(place).collect();
        let mut memory = allocate(len)?;
        let words: &mut [i32] = bytemuck::cast_slice_mut(&mut memory);
        for (weight, place) in plan.weights.iter().zip(&places).filter_map(|(weight, place)| Some((weight, (*place)?)))
        {
            (0..weight.experts).try_for_each(|expert| {
                place.pack(simd, weight, expert, &mut words[place.start + expert * place.len..], team)
            })?;
        }
        Ok(Self { memory, places })
    }

    pub fn get(&self, id: WeightId, expert: usize) -> Option<(Panels<S>, &[i32])> {
        let Place { shape, start, len } = (*self.places.get(id.0)?)?;
        Some((shape, &bytemuck::cast_slice(&self.memory)[start + expert * len..]))
    }
}

/// Routed experts in a bounded number of slots. A slot holds all the matrices of one expert.
pub struct ExpertCache<S> {
    memory: MmapMut,
    slot_words: usize,
    /// By [`WeightId`]: its group, and its place within a slot.
    places: Vec<Option<(usize, Place<S>)>>,
    slots: ExpertSlots,
    /// The group of the last claim.
    group: usize,
}

impl<S: Simd> ExpertCache<S> {
    pub fn new(plan: &Plan, precision: Precision, slots: usize) -> Result<Self, Error> {
        let (mut places, mut slot_words) = (vec![None; plan.weights.len()], 0);
        for (group, ids) in plan.expert_groups.iter().enumerate() {
            let mut len = 0;
            ids.iter()
                .for_each(|id| places[id.0] = Some((group, Place::new(&plan.weights[id.0], precision, 1, &mut len))));
            slot_words = slot_words.max(len);
        }
        let sizes = plan.expert_groups.iter().map(|ids| ids.first().map_or(0, |id| plan.weights[id.0].experts));
        Ok(Self {
            memory: allocate(slots * slot_words)?,
            slot_words,
            places,
            slots: ExpertSlots::new(slots, sizes),
            group: 0,
        })
    }

    pub fn serves(&self, id: WeightId) -> bool {
        self.places[id.0].is_some()
    }

    /// Reserves slots for `experts`, and has the system start reading all the missing ones while other steps run.
    pub fn claim(
        &mut self,
        plan: &Plan,
        group: usize,
        experts: impl Iterator<Item = usize> + Clone,
    ) -> Result<(), Error> {
        self.group = group;
        self.slots.claim(group, experts)?;
        for Miss { expert, .. } in self.slots.misses() {
            for weight in plan.expert_groups[group].iter().map(|id| &plan.weights[id.0]) {
                let rows = weight.outputs();
                weight.matrix.prefetch(expert * rows..(expert + 1) * rows);
            }
        }
        Ok(())
    }

    /// Packs whatever the last claim still lacks.
    pub fn load(&mut self, simd: S, plan: &Plan, team: &mut Team<Scratch>) -> Result<(), Error> {
        let words: &mut [i32] = bytemuck::cast_slice_mut(&mut self.memory);
        for &Miss { expert, slot } in self.slots.misses() {
            for id in &plan.expert_groups[self.group] {
                let (_, place) = self.places[id.0].expect("every weight of a group has a place");
                place.pack(
                    simd,
                    &plan.weights[id.0],
                    expert,
                    &mut words[slot * self.slot_words + place.start..],
                    team,
                )?;
            }
        }
        self.slots.loaded();
        Ok(())
    }

    pub fn get(&self, id: WeightId, expert: usize) -> Option<(Panels<S>, &[i32])> {
        let (group, place) = self.places[id.0]?;
        let start = self.slots.slot(group, expert)? * self.slot_words + place.start;
        Some((place.shape, &bytemuck::cast_slice(&self.memory)[start..]))
    }

    pub fn counts(&self) -> ExpertCounts {
        self.slots.counts()
    }
}
