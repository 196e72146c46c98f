//! Which experts a bounded cache holds. Backends own the memory; this decides what goes where.

use crate::Error;

/// How often a routed expert was found in the cache. Each counts once for a layer of a call.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ExpertCounts {
    /// It was there.
    pub hits: u64,
    /// It had to be loaded.
    pub misses: u64,
}

/// An expert to load.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Miss {
    /// Its number in its group.
    pub expert: usize,
    /// Where it goes.
    pub slot: usize,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    /// The group and number of the expert that it holds whole.
    holds: Option<(usize, usize)>,
    /// The last claim that used it.
    used: u64,
}

/// The slots that all of a model's [groups](crate::Plan::expert_groups) share. The least recently used goes first.
pub struct ExpertSlots {
    slots: Vec<Slot>,
    /// By group and expert.
    places: Vec<Vec<Option<usize>>>,
    claims: u64,
    group: usize,
    misses: Vec<Miss>,
    counts: ExpertCounts,
}

impl ExpertSlots {
    /// `slots` empty slots, for groups of these sizes.
    pub fn new(slots: usize, groups: impl IntoIterator<Item = usize>) -> Self {
        Self {
            slots: vec![Slot::default(); slots],
            places: groups.into_iter().map(|experts| vec![None; experts]).collect(),
            claims: 0,
            group: 0,
            misses: Vec::new(),
            counts: ExpertCounts::default(),
        }
    }

    /// Finds a slot for each of `experts`, which are distinct, without evicting any of them. Those of earlier claims
    /// must no longer be in use. The [`misses`](Self::misses) stay empty until they are [`loaded`](Self::loaded),
    /// so a load that fails needs no undoing.
    pub fn claim(&mut self, group: usize, experts: impl Iterator<Item = usize> + Clone) -> Result<(), Error> {
        (self.claims, self.group) = (self.claims + 1, group);
        self.misses.clear();
        let (wanted, room) = (experts.clone().count(), self.slots.len());
        if wanted > room {
            return Err(Error::Call(format!("a layer needs {wanted} experts at once, and the cache holds {room}")));
        }
        for slot in experts.clone().filter_map(|expert| self.places[group][expert]) {
            self.slots[slot].used = self.claims;
        }
        for expert in experts {
            if self.places[group][expert].is_none() {
                let slot = (0..room).min_by_key(|&slot| self.slots[slot].used).expect("there is room for all");
                let evicted = std::mem::replace(&mut self.slots[slot], Slot { holds: None, used: self.claims });
                if let Some((group, expert)) = evicted.holds {
                    self.places[group][expert] = None;
                }
                self.misses.push(Miss { expert, slot });
            }
        }
        self.counts.misses += self.misses.len() as u64;
        self.counts.hits += (wanted - self.misses.len()) as u64;
        Ok(())
    }

    /// What the last claim still has to load.
    pub fn misses(&self) -> &[Miss] {
        &self.misses
    }

    /// Records that every miss of the last claim is now in its slot.
    pub fn loaded(&mut self) {
        for Miss { expert, slot } in self.misses.drain(..) {
            self.slots[slot].holds = Some((self.group, expert));
            self.places[self.group][expert] = Some(slot);
        }
    }

    /// The slot that holds an expert.
    pub fn slot(&self, group: usize, expert: usize) -> Option<usize> {
        self.places[group][expert]
    }

    /// The hits and misses so far.
    pub fn counts(&self) -> ExpertCounts {
        self.counts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn claimed_experts_are_in_their_slots_even_after_failed_loads() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut cache, mut memory, mut asked) = (ExpertSlots::new(5, [8; 3]), [None; 5], 0);
        for _ in 0..5000 {
            let (group, count) = (rng.usize(..3), rng.usize(1..=5));
            let experts = rng.choose_multiple(0..8, count);
            cache.claim(group, experts.iter().copied()).unwrap();
            asked += count as u64;
            let fails = rng.u8(..5) == 0;
            cache.misses().iter().for_each(|miss| memory[miss.slot] = (!fails).then_some((group, miss.expert)));
            if !fails {
                cache.loaded();
                assert!(
                    experts.iter().all(|&expert| memory[cache.slot(group, expert).unwrap()] == Some((group, expert)))
                );
            }
        }
        let ExpertCounts { hits, misses } = cache.counts();
        assert!(hits > 0 && hits + misses == asked);
        assert!(cache.claim(0, 0..6).unwrap_err().to_string().contains("needs 6 experts"));
    }

    #[test]
    fn the_least_recently_used_expert_goes_first() {
        let mut cache = ExpertSlots::new(2, [3]);
        for expert in [0, 1, 0, 2] {
            cache.claim(0, expert..expert + 1).unwrap();
            cache.loaded();
        }
        assert_eq!([0, 1, 2].map(|expert| cache.slot(0, expert).is_some()), [true, false, true]);
    }
}
