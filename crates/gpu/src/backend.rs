//! A model on a device, with a recording for each recent shape of call.

use std::collections::{HashMap, HashSet};

use antiphon_graph::{
    Adapter, AdapterId, Backend, CacheKind, Call, Choice, Error, ExpertCounts, Input, Layout, Outputs, Plan, Precision,
    Snapshot, plan::View,
};

use crate::{
    constants::upload_weights,
    device::{Binding, Device, Dispatch, allocate, upload},
    kernels::Kernel,
    lower::{Launch, Lowered, Model, Pause, Phase, Resource, Shape},
    memory::Memory,
    parallel,
    pool::Pool,
    table::{Batch, Section},
};

/// How many shapes keep their launches and recordings.
const KEPT_SHAPES: usize = 64;

/// A call that needs a larger scratch buffer than this, 1 GiB, runs in parts.
const SCRATCH_WORDS: usize = 1 << 28;

pub fn load<D: Device>(device: D, plan: &Plan, precision: Precision) -> Result<Box<dyn Backend>, Error> {
    let model = Model::new(plan.clone(), precision);
    Ok(Box::new(Loaded {
        shapes: Vec::new(),
        kernels: HashMap::new(),
        memory: Memory::new(&device, &model)?,
        models: HashMap::from([(None, model)]),
        table: Vec::new(),
        received: Vec::new(),
        device,
    }))
}

struct Prepared<D: Device> {
    shape: Shape,
    lowered: Lowered,
    /// One for each phase. Dropped whenever a buffer that they use moves.
    recordings: Option<Vec<D::Recording>>,
}

/// Fields drop in order, so recordings go before what they use.
struct Loaded<D: Device> {
    /// The most recently used is last.
    shapes: Vec<Prepared<D>>,
    kernels: HashMap<Kernel, D::Compiled>,
    memory: Memory<D>,
    /// Alone, and with each adapter.
    models: HashMap<Option<AdapterId>, Model>,
    table: Vec<u32>,
    /// Choices or routes.
    received: Vec<u32>,
    device: D,
}

impl<D: Device> Loaded<D> {
    fn run_batch(&mut self, batch: &Batch, outputs: &mut Outputs) -> Result<(), Error> {
        let current = self.prepare(batch);
        let largest = self.shapes[current].lowered.scratch.iter().copied().max().unwrap_or(0);
        if largest > SCRATCH_WORDS.min(self.device.max_words()) && batch.segments.len() > 1 {
            let (start, end) = (batch.segments.start, batch.segments.end);
            let halves = [start..start.midpoint(end), start.midpoint(end)..end];
            return halves.into_iter().try_for_each(|segments| self.run_batch(&Batch { segments, ..*batch }, outputs));
        }
        self.grow_caches(current, batch)?;
        if self.shapes[current].recordings.is_none() {
            self.grow_scratch(current)?;
            self.shapes[current].recordings = Some(self.record(current)?);
        }

        let Self { device, memory, table, received, .. } = self;
        let (model, Prepared { lowered, recordings, .. }) =
            (&self.models[&batch.call.adapter], &mut self.shapes[current]);
        let program = &model.plan.programs[batch.call.program.0];
        let share = |view: &View| {
            let rows = batch.rows(view.space);
            rows.start * view.width..rows.end * view.width
        };
        if let (Some(view), Input::Values(values)) = (&program.input, batch.call.input) {
            device.write(memory.scratch(view.buffer), 0, bytemuck::cast_slice(&values[share(view)]))?;
        }
        lowered.table.fill(batch, |cache, slot| memory.caches[cache.0].first_row(slot), table);
        for (phase, recording) in lowered.phases.iter().zip(recordings.iter_mut().flatten()) {
            for pause in &phase.pauses {
                match *pause {
                    Pause::Claim { routes, group } => {
                        received.resize(share(&routes).len(), 0);
                        device.read(memory.scratch(routes.buffer), received)?;
                        let numbers = received.chunks(routes.width).flat_map(|row| &row[..routes.width / 2]);
                        let pool = memory.pool.as_mut().expect("only a model with a pool pauses");
                        pool.claim(&model.plan, group, numbers.map(|&bits| f32::from_bits(bits) as usize))?;
                    }
                    Pause::Load => {
                        let homes = &mut table[lowered.table.find(Section::Homes).expect("a pooled product follows")..];
                        let pool = memory.pool.as_mut().expect("only a model with a pool pauses");
                        pool.load(device, &model.plan, &model.storage, homes)?;
                    }
                }
            }
            let chosen = &mut outputs.choices[batch.segments.start * program.draws..batch.segments.end * program.draws];
            received.resize(if phase.draws.is_empty() { 0 } else { 2 * chosen.len() }, 0);
            device.replay(recording, table, received)?;
            for at in phase.draws.iter().flat_map(|&draw| (draw..received.len() / 2).step_by(program.draws)) {
                chosen[at] = Choice { token: received[2 * at], log_probability: f32::from_bits(received[2 * at + 1]) };
            }
        }
        program.outputs.iter().zip(&mut outputs.values).try_for_each(|(view, values)| {
            device.read(memory.scratch(view.buffer), bytemuck::cast_slice_mut(&mut values[share(view)]))
        })
    }

    /// The index of the launches for `batch`.
    fn prepare(&mut self, batch: &Batch) -> usize {
        let model = &self.models[&batch.call.adapter];
        if let Some(at) = self.shapes.iter().rposition(|prepared| prepared.shape.covers(batch, &model.plan)) {
            self.shapes[at..].rotate_left(1);
        } else {
            if self.shapes.len() == KEPT_SHAPES {
                self.shapes.remove(0);
            }
            let shape = Shape::of(batch, &model.plan);
            let lowered = model.lower(&shape, self.device.hardware(), D::TABLE_ALIGNMENT);
            self.shapes.push(Prepared { shape, lowered, recordings: None });
        }
        self.shapes.len() - 1
    }

    fn forget_recordings_of(&mut self, is_moving: impl Fn(&Resource) -> bool) {
        for prepared in self.shapes.iter_mut().filter(|prepared| prepared.recordings.is_some()) {
            if prepared.lowered.resources().any(&is_moving) {
                prepared.recordings = None;
            }
        }
    }

    fn grow_caches(&mut self, current: usize, batch: &Batch) -> Result<(), Error> {
        let (slots, table) = (batch.slots().max().map_or(0, |slot| slot + 1), &self.shapes[current].lowered.table);
        let mut too_small = Vec::new();
        for (id, space) in table.caches() {
            let (kind, cache) = (self.models[&None].plan.caches[id.0].kind, &mut self.memory.caches[id.0]);
            let mut rows = if let CacheKind::Frame(rows) = kind { rows } else { 0 };
            for span in batch.spans(space) {
                let (first, back) =
                    (kind.first_kept(span.position), if let CacheKind::Sliding(back) = kind { back } else { 0 });
                cache.slide(&self.device, span.slot, first, span.position.saturating_sub(back)..span.position)?;
                rows = rows.max(batch.layout.cached(id, span.slot) - first);
            }
            too_small.extend((!cache.holds(slots, rows)).then_some((id, rows)));
        }
        if table.find(Section::Slots).is_some() && !self.memory.states.iter().all(|state| state.holds(slots, 1)) {
            self.forget_recordings_of(|resource| matches!(resource, Resource::State(_)));
            self.memory.states.iter_mut().try_for_each(|state| state.grow(&self.device, slots, 1))?;
        }
        too_small.into_iter().try_for_each(|(id, rows)| {
            self.forget_recordings_of(|resource| *resource == Resource::Cache(id));
            self.memory.caches[id.0].grow(&self.device, slots, rows)
        })
    }

    fn grow_scratch(&mut self, current: usize) -> Result<(), Error> {
        for (index, words) in self.shapes[current].lowered.scratch.clone().into_iter().enumerate() {
            if index == self.memory.scratch.len() {
                self.memory.scratch.push(None);
            }
            if self.memory.scratch[index].as_ref().is_none_or(|&(_, held)| held < words) {
                // All of them: a program may use a buffer for its input or output alone.
                self.shapes.iter_mut().for_each(|prepared| prepared.recordings = None);
                self.memory.scratch[index] = None;
                self.memory.scratch[index] = Some((allocate(&self.device, words)?, words));
            }
        }
        Ok(())
    }

    fn record(&mut self, current: usize) -> Result<Vec<D::Recording>, Error> {
        let (Prepared { shape, lowered, .. }, device) = (&self.shapes[current], &self.device);
        let wanted: HashSet<_> = lowered.launches().map(|launch| launch.kernel).collect();
        let missing: Vec<_> = wanted.into_iter().filter(|kernel| !self.kernels.contains_key(kernel)).collect();
        self.kernels.extend(parallel::map(&missing, |&kernel| Ok((kernel, device.compile(kernel)?)))?);
        for resource in lowered.resources() {
            if let Resource::Words(words) = resource
                && !self.memory.derived.contains_key(words)
            {
                self.memory.derived.insert(words.clone(), upload(device, words)?);
            }
        }
        let bind = |argument: &Binding<Resource>| self.memory.binding(argument, shape.adapter);
        let dispatch = |launch: &Launch| Dispatch {
            kernel: &self.kernels[&launch.kernel],
            cubes: launch.cubes,
            early: launch.early,
            bindings: launch.arguments.iter().map(bind).collect(),
        };
        let draws = self.models[&None].plan.programs[shape.program.0].draws.max(1);
        let record = |phase: &Phase| {
            let dispatches: Vec<_> = phase.launches.iter().map(dispatch).collect();
            device.record(&dispatches, lowered.table.words, 2 * shape.segments * draws)
        };
        lowered.phases.iter().map(record).collect()
    }
}

impl<D: Device> Backend for Loaded<D> {
    fn run(&mut self, call: &Call, layout: &Layout, outputs: &mut Outputs) -> Result<(), Error> {
        let settings = self.models[&None].plan.programs[call.program.0].settings;
        self.run_batch(&Batch { call, layout, segments: 0..call.segments.len(), settings }, outputs)
    }

    fn snapshot(&mut self, slot: usize, way: Snapshot) -> Result<(), Error> {
        self.memory.snapshot(&self.device, slot, way)
    }

    fn attach(&mut self, id: AdapterId, adapter: &Adapter) -> Result<(), Error> {
        let base = &self.models[&None];
        let model = Model::new(base.plan.adapted(adapter), base.precision);
        let weights = upload_weights(&self.device, &model.plan, &model.storage, base.plan.weights.len())?;
        self.memory.adapters.insert(id, weights);
        self.models.insert(Some(id), model);
        Ok(())
    }

    fn detach(&mut self, id: AdapterId) {
        self.shapes.retain(|prepared| prepared.shape.adapter != Some(id));
        self.models.remove(&Some(id));
        self.memory.adapters.remove(&id);
    }

    fn expert_counts(&self) -> Option<ExpertCounts> {
        self.memory.pool.as_ref().map(Pool::counts)
    }

    fn poison(&mut self) -> Result<(), Error> {
        // All ones is NaN in f32, and in both halves as bf16.
        let mut buffers = self.memory.scratch.iter().flatten();
        buffers.try_for_each(|(buffer, words)| self.device.write(buffer, 0, &vec![u32::MAX; *words]))
    }
}
