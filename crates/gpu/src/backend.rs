//! A model on a device: its memory, and a recording for each recent shape of call.

use std::collections::{HashMap, HashSet};

use antiphon_graph::{Backend, CacheId, Call, Choice, Error, Input, Layout, Outputs, Plan, Precision, plan::View};

use crate::{
    caches::Cache,
    constants::Constants,
    device::{Binding, Device, Dispatch, allocate, upload},
    kernels::Kernel,
    lower::{Launch, Lowered, Model, Resource, Shape},
    parallel,
    table::Batch,
};

/// How many shapes keep their launches and recording.
const KEPT_SHAPES: usize = 64;

/// A call that needs a larger scratch buffer than this, 1 GiB, runs in parts.
const SCRATCH_WORDS: usize = 1 << 28;

pub fn load<D: Device>(device: D, plan: &Plan, precision: Precision) -> Result<Box<dyn Backend>, Error> {
    let model = Model::new(plan, precision);
    let memory = Memory {
        constants: Constants::upload(&device, plan, precision)?,
        caches: (0..plan.caches.len()).map(|id| Cache::new(model.cache(CacheId(id)).row_words())).collect(),
        scratch: Vec::new(),
        derived: HashMap::new(),
    };
    let (shapes, kernels) = (Vec::new(), HashMap::new());
    Ok(Box::new(Loaded { shapes, kernels, memory, model, table: Vec::new(), choices: Vec::new(), device }))
}

struct Memory<D: Device> {
    constants: Constants<D>,
    caches: Vec<Cache<D>>,
    /// Shared by all programs, each with its words.
    scratch: Vec<Option<(D::Buffer, usize)>>,
    /// The constants that lowering made, by their contents.
    derived: HashMap<Vec<u32>, D::Buffer>,
}

impl<D: Device> Memory<D> {
    fn scratch(&self, index: usize) -> &D::Buffer {
        &self.scratch[index].as_ref().expect("a call makes room in its scratch first").0
    }

    fn binding(&self, argument: &Binding<Resource>) -> Binding<&D::Buffer> {
        Binding::Buffer(match argument {
            Binding::Buffer(Resource::Scratch(index)) => self.scratch(*index),
            Binding::Buffer(Resource::Cache(id)) => self.caches[id.0].buffer(),
            Binding::Buffer(Resource::Weights(id)) => &self.constants.weights[id.0].values,
            Binding::Buffer(Resource::Scales(id)) => &self.constants.weights[id.0].scales,
            Binding::Buffer(Resource::Entries(id)) => &self.constants.tables[id.0].values,
            Binding::Buffer(Resource::Vector(id)) => &self.constants.vectors[id.0],
            Binding::Buffer(Resource::Words(words)) => &self.derived[words],
            Binding::Table(offset) => return Binding::Table(*offset),
            Binding::Choices => return Binding::Choices,
            Binding::Unused => return Binding::Unused,
        })
    }
}

struct Prepared<D: Device> {
    shape: Shape,
    lowered: Lowered,
    /// Dropped whenever a buffer that it uses moves.
    recording: Option<D::Recording>,
}

/// Fields drop in order, so recordings go before what they use.
struct Loaded<D: Device> {
    /// The most recently used is last.
    shapes: Vec<Prepared<D>>,
    kernels: HashMap<Kernel, D::Compiled>,
    memory: Memory<D>,
    model: Model,
    table: Vec<u32>,
    choices: Vec<u32>,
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
        if self.shapes[current].recording.is_none() {
            self.grow_scratch(current)?;
            self.shapes[current].recording = Some(self.record(current)?);
        }

        let Self { device, memory, table, choices, .. } = self;
        let (program, prepared) = (&self.model.programs[batch.call.program.0], &mut self.shapes[current]);
        let share = |view: &View| {
            let rows = batch.rows(view.space);
            rows.start * view.width..rows.end * view.width
        };
        if let (Some(view), Input::Values(values)) = (&program.input, batch.call.input) {
            device.write(memory.scratch(view.buffer), 0, bytemuck::cast_slice(&values[share(view)]))?;
        }
        prepared.lowered.table.fill(batch, |cache, slot| memory.caches[cache.0].first_row(slot), table);
        let chosen = outputs.choices.get_mut(batch.segments.clone()).unwrap_or_default();
        choices.resize(2 * chosen.len(), 0);
        device.replay(prepared.recording.as_mut().expect("recorded above"), table, choices)?;
        for (choice, &[token, log_probability]) in chosen.iter_mut().zip(choices.as_chunks().0) {
            *choice = Choice { token, log_probability: f32::from_bits(log_probability) };
        }
        program.outputs.iter().zip(&mut outputs.values).try_for_each(|(view, values)| {
            device.read(memory.scratch(view.buffer), bytemuck::cast_slice_mut(&mut values[share(view)]))
        })
    }

    /// The index of the launches for `batch`.
    fn prepare(&mut self, batch: &Batch) -> usize {
        if let Some(at) = self.shapes.iter().rposition(|prepared| prepared.shape.covers(batch, &self.model)) {
            self.shapes[at..].rotate_left(1);
        } else {
            if self.shapes.len() == KEPT_SHAPES {
                self.shapes.remove(0);
            }
            let shape = Shape::of(batch, &self.model);
            let lowered = self.model.lower(&shape, self.device.hardware(), D::TABLE_ALIGNMENT);
            self.shapes.push(Prepared { shape, lowered, recording: None });
        }
        self.shapes.len() - 1
    }

    fn forget_recordings_of(&mut self, resource: &Resource) {
        let names = |argument: &Binding<Resource>| matches!(argument, Binding::Buffer(named) if named == resource);
        for prepared in self.shapes.iter_mut().filter(|prepared| prepared.recording.is_some()) {
            if prepared.lowered.launches.iter().flat_map(|launch| &launch.arguments).any(names) {
                prepared.recording = None;
            }
        }
    }

    fn grow_caches(&mut self, current: usize, batch: &Batch) -> Result<(), Error> {
        let slots = batch.slots().max().map_or(0, |slot| slot + 1);
        let caches = self.shapes[current].lowered.table.caches();
        let too_small: Vec<_> =
            caches.filter(|&id| !self.memory.caches[id.0].holds(slots, batch.longest(id))).collect();
        too_small.into_iter().try_for_each(|id| {
            self.forget_recordings_of(&Resource::Cache(id));
            self.memory.caches[id.0].grow(&self.device, slots, batch.longest(id))
        })
    }

    fn grow_scratch(&mut self, current: usize) -> Result<(), Error> {
        for (index, words) in self.shapes[current].lowered.scratch.clone().into_iter().enumerate() {
            if index == self.memory.scratch.len() {
                self.memory.scratch.push(None);
            }
            if self.memory.scratch[index].as_ref().is_none_or(|&(_, held)| held < words) {
                // All of them: a program may use a buffer for its input or output alone.
                self.shapes.iter_mut().for_each(|prepared| prepared.recording = None);
                self.memory.scratch[index] = None;
                self.memory.scratch[index] = Some((allocate(&self.device, words)?, words));
            }
        }
        Ok(())
    }

    fn record(&mut self, current: usize) -> Result<D::Recording, Error> {
        let (Prepared { shape, lowered, .. }, device) = (&self.shapes[current], &self.device);
        let wanted: HashSet<_> = lowered.launches.iter().map(|launch| launch.kernel).collect();
        let missing: Vec<_> = wanted.into_iter().filter(|kernel| !self.kernels.contains_key(kernel)).collect();
        self.kernels.extend(parallel::map(&missing, |&kernel| Ok((kernel, device.compile(kernel)?)))?);
        for argument in lowered.launches.iter().flat_map(|launch| &launch.arguments) {
            if let Binding::Buffer(Resource::Words(words)) = argument
                && !self.memory.derived.contains_key(words)
            {
                self.memory.derived.insert(words.clone(), upload(device, words)?);
            }
        }
        let dispatch = |launch: &Launch| Dispatch {
            kernel: &self.kernels[&launch.kernel],
            cubes: launch.cubes,
            bindings: launch.arguments.iter().map(|argument| self.memory.binding(argument)).collect(),
        };
        let dispatches: Vec<_> = lowered.launches.iter().map(dispatch).collect();
        device.record(&dispatches, lowered.table.words, 2 * shape.segments)
    }
}

impl<D: Device> Backend for Loaded<D> {
    fn run(&mut self, call: &Call, layout: &Layout, outputs: &mut Outputs) -> Result<(), Error> {
        self.run_batch(&Batch { call, layout, segments: 0..call.segments.len() }, outputs)
    }

    fn poison(&mut self) -> Result<(), Error> {
        // All ones is NaN in f32, and in both halves as bf16.
        let mut buffers = self.memory.scratch.iter().flatten();
        buffers.try_for_each(|(buffer, words)| self.device.write(buffer, 0, &vec![u32::MAX; *words]))
    }
}
