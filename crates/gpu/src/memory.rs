//! Every buffer of a model on a device.

use std::collections::HashMap;

use antiphon_graph::{AdapterId, CacheId, Error, Snapshot};

use crate::{
    caches::Cache,
    constants::Constants,
    device::{Binding, Device},
    lower::{Model, Resource},
    pool::Pool,
};

/// Rows for each slot in a new key/value cache.
const LEAST_KEYS: usize = 64;

pub struct Memory<D: Device> {
    constants: Constants<D>,
    /// The weights that follow the model's own in each adapter's plan.
    pub adapters: HashMap<AdapterId, Vec<Option<D::Buffer>>>,
    pub pool: Option<Pool<D>>,
    pub caches: Vec<Cache<D>>,
    /// See [`Model::states`].
    pub states: Vec<Cache<D>>,
    snapshots: Vec<Cache<D>>,
    /// Shared by all programs, each with its words.
    pub scratch: Vec<Option<(D::Buffer, usize)>>,
    /// The constants that lowering made, by their contents.
    pub derived: HashMap<Vec<u32>, D::Buffer>,
}

impl<D: Device> Memory<D> {
    pub fn new(device: &D, model: &Model) -> Result<Self, Error> {
        let (plan, storage) = (&model.plan, &model.storage);
        let states = || model.states().map(|words| Cache::new(words, 1));
        let slots = plan.expert_slots.filter(|_| !storage.pooled.is_empty());
        Ok(Self {
            pool: slots.map(|slots| Pool::new(device, storage, slots)).transpose()?,
            constants: Constants::upload(device, plan, storage)?,
            adapters: HashMap::new(),
            caches: (0..plan.caches.len())
                .map(|id| Cache::new(model.cache(CacheId(id)).row_words(), LEAST_KEYS))
                .collect(),
            states: states().collect(),
            snapshots: states().collect(),
            scratch: Vec::new(),
            derived: HashMap::new(),
        })
    }

    pub fn scratch(&self, index: usize) -> &D::Buffer {
        &self.scratch[index].as_ref().expect("a call makes room in its scratch first").0
    }

    /// The buffer that an argument names in a call with `adapter`.
    pub fn binding(&self, argument: &Binding<Resource>, adapter: Option<AdapterId>) -> Binding<&D::Buffer> {
        let resource = match argument {
            Binding::Buffer(resource) => resource,
            Binding::Table(offset) => return Binding::Table(*offset),
            Binding::Choices => return Binding::Choices,
            Binding::Unused => return Binding::Unused,
        };
        let own = &self.constants.weights;
        let buffer = match resource {
            Resource::Scratch(index) => Some(self.scratch(*index)),
            Resource::Cache(id) => Some(self.caches[id.0].buffer()),
            Resource::State(index) => Some(self.states[*index].buffer()),
            Resource::Weights(id) if id.0 < own.len() => own[id.0].as_ref(),
            Resource::Weights(id) => adapter.and_then(|adapter| self.adapters[&adapter][id.0 - own.len()].as_ref()),
            Resource::Pool => self.pool.as_ref().map(|pool| &pool.buffer),
            Resource::Entries(id) => self.constants.tables[id.0].as_ref(),
            Resource::Vector(id) => Some(&self.constants.vectors[id.0]),
            Resource::Words(words) => self.derived.get(words),
        };
        Binding::Buffer(buffer.expect("lowering names only buffers that exist"))
    }

    pub fn snapshot(&mut self, device: &D, slot: usize, way: Snapshot) -> Result<(), Error> {
        self.states.iter().zip(&mut self.snapshots).try_for_each(|(state, snapshot)| {
            if !snapshot.holds(slot + 1, 1) {
                snapshot.grow(device, slot + 1, 1)?;
            }
            match way {
                Snapshot::Save => snapshot.copy_row(device, state, slot),
                Snapshot::Restore => state.copy_row(device, snapshot, slot),
            }
        })
    }
}
