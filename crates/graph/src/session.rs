//! The one door to every backend: it checks a call, lays it out and tracks each slot's state.

use std::time::{Duration, Instant};

use crate::{
    Adapter, AdapterId, CacheId, CacheKind, Choice, Error, ExpertCounts, Graph, Index, Keys, Layout, ProgramId,
    Sampling, Segment, SpaceId, graph::Op,
};

/// Slots are numbered from zero up to, not including, this.
pub const MAX_SLOTS: usize = 1024;

/// The number format of a backend's weights.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Precision {
    /// The exact path, for parity with references.
    F32,
    /// bfloat16.
    Bf16,
    /// 8 bits, scaled in blocks of 32.
    Int8,
    /// 4 bits, scaled in blocks of 32.
    Int4,
}

/// The packed rows that a call supplies.
#[derive(Debug, Clone, Copy)]
pub enum Input<'a> {
    /// Rows of channels.
    Values(&'a [f32]),
    /// One token per row.
    Tokens(&'a [u32]),
}

/// One run of a program.
#[derive(Debug, Clone, Copy)]
pub struct Call<'a> {
    /// What to run.
    pub program: ProgramId,
    /// The streams, each in a different slot.
    pub segments: &'a [Segment],
    /// Their rows, end to end.
    pub input: Input<'a>,
    /// Settings by segment. Segments beyond its end get the default.
    pub sampling: &'a [Sampling<'a>],
    /// Applies to every segment. State that was written with one adapter is of no use with another.
    pub adapter: Option<AdapterId>,
}

impl<'a> Call<'a> {
    /// A call with default sampling and no adapter.
    pub fn new(program: ProgramId, segments: &'a [Segment], input: Input<'a>) -> Self {
        Self { program, segments, input, sampling: &[], adapter: None }
    }

    /// The settings of the segment at `index`.
    pub fn sampling(&self, index: usize) -> Sampling<'a> {
        self.sampling.get(index).copied().unwrap_or_default()
    }
}

/// What a call brings back to the host.
#[derive(Debug, Clone, Default)]
pub struct Outputs {
    /// The program's results that have channels, in order, each as packed rows.
    pub values: Vec<Vec<f32>>,
    /// One per segment, if the program chooses.
    pub choices: Vec<Choice>,
}

/// Which way a slot's recurrent state is copied.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Snapshot {
    /// To its snapshot.
    Save,
    /// From its snapshot.
    Restore,
}

/// A device with one model's weights and state on it.
pub trait Backend: Send {
    /// Runs a call that [`Session`] has checked, and overwrites `outputs`, which already has the right sizes.
    /// A call without outputs may return before the device has finished it.
    fn run(&mut self, call: &Call, layout: &Layout, outputs: &mut Outputs) -> Result<(), Error>;

    /// Copies every recurrent state of a slot. What is copied has been written before.
    fn snapshot(&mut self, slot: usize, way: Snapshot) -> Result<(), Error>;

    /// Readies an adapter that fits the model, under a number that is not in use.
    fn attach(&mut self, id: AdapterId, adapter: &Adapter) -> Result<(), Error>;

    /// Frees an attached adapter.
    fn detach(&mut self, id: AdapterId);

    /// The record of its expert cache, if it has one.
    fn expert_counts(&self) -> Option<ExpertCounts> {
        None
    }

    /// Fills scratch memory with NaN, so that a test sees any value that a later call reads without writing.
    fn poison(&mut self) -> Result<(), Error>;
}

/// Something that an op needs of each segment.
#[derive(Clone, Copy)]
enum Rule {
    HasRows,
    TokensBelow(usize),
    PositionsBelow(usize),
    Appends(CacheId),
    /// It starts its stream, or goes on from the slot's recurrent state.
    Recurs,
    Stores(CacheId),
    /// The cache holds between one and this many rows.
    Reads(CacheId, usize),
}

/// The positions that a slot's recurrent states have reached.
#[derive(Clone, Copy, Default)]
struct Reached {
    live: usize,
    /// Zero if there is no snapshot, or the stream has since been rewritten before it.
    saved: usize,
}

struct Entry {
    rules: Vec<(SpaceId, Rule)>,
    /// The logits that it chooses from.
    chooses: Option<usize>,
    outputs: Outputs,
    elapsed: Duration,
}

/// A model on a backend. Backends index memory by what this has checked.
pub struct Session {
    graph: Graph,
    backend: Box<dyn Backend>,
    programs: Vec<Entry>,
    layout: Layout,
    /// By slot.
    reached: Vec<Reached>,
    adapters: Vec<AdapterId>,
    /// Numbers are never used twice, so a stale one cannot name another adapter.
    next_adapter: usize,
}

impl Session {
    /// `backend` must have been made from `graph`.
    pub fn new(graph: &Graph, backend: Box<dyn Backend>) -> Self {
        let programs = graph.programs.iter().map(|program| {
            let nodes = || program.nodes.iter().map(|&id| &graph.nodes[id]);
            let recurring = nodes().filter(|node| matches!(node.op, Op::Delta(..))).count();
            assert!(
                [0, graph.states.len()].contains(&recurring),
                "{} leaves some recurrent state behind",
                program.name
            );
            Entry {
                rules: nodes()
                    .flat_map(|node| rules(&node.op, node.width).into_iter().map(|rule| (node.space, rule)))
                    .collect(),
                chooses: nodes().find_map(|node| match node.op {
                    Op::Choose(logits, _) => Some(graph.nodes[logits].width),
                    _ => None,
                }),
                outputs: Outputs { values: vec![Vec::new(); program.outputs.len()], choices: Vec::new() },
                elapsed: Duration::ZERO,
            }
        });
        Self {
            graph: graph.clone(),
            backend,
            programs: programs.collect(),
            layout: Layout::default(),
            reached: vec![Reached::default(); MAX_SLOTS],
            adapters: Vec::new(),
            next_adapter: 0,
        }
    }

    /// Runs one call. If the device fails, the call's slots are [`reset`](Self::reset).
    pub fn run(&mut self, call: &Call) -> Result<&Outputs, Error> {
        let start = Instant::now();
        self.check(call).map_err(Error::Call)?;
        let (entry, layout) = (&mut self.programs[call.program.0], &mut self.layout);
        for (index, segment) in call.segments.iter().enumerate() {
            if layout.cached.len() <= segment.slot {
                layout.cached.resize(segment.slot + 1, vec![0; self.graph.caches.len()]);
            }
            for &(space, rule) in &entry.rules {
                let span = layout.spans(space)[index];
                match rule {
                    Rule::Appends(cache) => layout.cached[span.slot][cache.0] = span.position + span.len,
                    Rule::Stores(cache) => layout.cached[span.slot][cache.0] = span.len,
                    Rule::Recurs => {
                        let saved = if span.position == 0 { 0 } else { self.reached[span.slot].saved };
                        self.reached[span.slot] = Reached { live: span.position + span.len, saved };
                    }
                    _ => {}
                }
            }
        }
        for (values, &id) in entry.outputs.values.iter_mut().zip(&self.graph.programs[call.program.0].outputs) {
            let node = &self.graph.nodes[id];
            values.resize(layout.rows(node.space) * node.width, f32::NAN);
        }
        entry.outputs.choices.resize(if entry.chooses.is_some() { call.segments.len() } else { 0 }, Choice::default());
        let result = self.backend.run(call, layout, &mut entry.outputs);
        entry.elapsed += start.elapsed();
        if result.is_err() {
            call.segments.iter().for_each(|segment| self.reset(segment.slot));
        }
        result.map(|()| &self.programs[call.program.0].outputs)
    }

    /// Empties all the state of `slot`. Its memory is kept for the next stream.
    pub fn reset(&mut self, slot: usize) {
        if let Some(lengths) = self.layout.cached.get_mut(slot) {
            lengths.fill(0);
            self.reached[slot] = Reached::default();
        }
    }

    /// Keeps the recurrent state of `slot` as it is now, in place of any earlier snapshot. Unlike a cache, such
    /// state cannot be cut back, so this is the only earlier position that [`rewind`](Self::rewind) can return to.
    pub fn save(&mut self, slot: usize) -> Result<(), Error> {
        if let Some(reached) = self.reached.get_mut(slot).filter(|reached| reached.live > reached.saved) {
            reached.saved = 0;
            self.backend.snapshot(slot, Snapshot::Save)?;
            reached.saved = reached.live;
        }
        Ok(())
    }

    /// Readies `slot` to go on from `position`, or from the nearest earlier one that it can, and returns that.
    pub fn rewind(&mut self, slot: usize, position: usize) -> Result<usize, Error> {
        let Some(lengths) = self.layout.cached.get(slot) else { return Ok(0) };
        let growing = lengths.iter().zip(&self.graph.caches).filter(|(_, cache)| cache.kind == CacheKind::Growing);
        let position = growing.fold(position, |position, (&length, _)| position.min(length));
        match self.reached[slot] {
            _ if self.graph.states.is_empty() => Ok(position),
            Reached { live, .. } if live <= position => Ok(live),
            Reached { saved, .. } if (1..=position).contains(&saved) => {
                self.backend.snapshot(slot, Snapshot::Restore).inspect_err(|_| self.reset(slot))?;
                self.reached[slot].live = saved;
                Ok(saved)
            }
            _ => Ok(0),
        }
    }

    /// Loads an adapter beside the model's weights, for calls to name. It is applied whole or refused.
    pub fn attach(&mut self, adapter: &Adapter) -> Result<AdapterId, Error> {
        adapter.check(&self.graph)?;
        let id = AdapterId(self.next_adapter);
        self.next_adapter += 1;
        self.backend.attach(id, adapter)?;
        self.adapters.push(id);
        Ok(id)
    }

    /// Frees an adapter, if it is attached.
    pub fn detach(&mut self, id: AdapterId) {
        self.adapters.extract_if(.., |known| *known == id).for_each(|id| self.backend.detach(id));
    }

    /// The hits and misses so far, if routed experts are in a bounded cache.
    pub fn expert_counts(&self) -> Option<ExpertCounts> {
        self.backend.expert_counts()
    }

    /// See [`Backend::poison`].
    pub fn poison(&mut self) -> Result<(), Error> {
        self.programs.iter_mut().flat_map(|entry| &mut entry.outputs.values).for_each(|values| values.fill(f32::NAN));
        self.backend.poison()
    }

    /// The time spent so far in each program, by name.
    pub fn timings(&self) -> impl Iterator<Item = (&str, Duration)> {
        self.graph.programs.iter().zip(&self.programs).map(|(program, entry)| (program.name.as_str(), entry.elapsed))
    }

    fn check(&mut self, call: &Call) -> Result<(), String> {
        let program = self.graph.programs.get(call.program.0).ok_or("no such program")?;
        if call.adapter.is_some_and(|id| !self.adapters.contains(&id)) {
            return Err("the adapter is not attached".into());
        }
        if let Some(width) = self.programs[call.program.0].chooses
            && !call.sampling.iter().all(|sampling| sampling.is_valid(width))
        {
            return Err("a sampling setting is out of range".into());
        }
        let mut taken = [false; MAX_SLOTS];
        for &Segment { slot, position, len } in call.segments {
            if taken.get_mut(slot).is_none_or(|taken| std::mem::replace(taken, true)) {
                return Err(format!("slot {slot} is used twice, or is not below {MAX_SLOTS}"));
            }
            if position.saturating_add(len) > u32::MAX as usize {
                return Err(format!("{len} rows at position {position} go beyond 32 bits"));
            }
        }
        let input = &self.graph.nodes[program.nodes[0]];
        self.layout.arrange(&self.graph.spaces, input.space, call.segments);
        let rows = self.layout.rows(input.space);
        let tokens = match (call.input, &input.op) {
            (Input::Values(values), Op::Input) if rows > 0 && values.len() == rows * input.width => &[],
            (Input::Tokens(tokens), Op::Tokens) if rows > 0 && tokens.len() == rows => tokens,
            _ => return Err(format!("the input is not the {rows} rows that {} expects", program.name)),
        };
        for &(space, rule) in &self.programs[call.program.0].rules {
            for span in self.layout.spans(space) {
                let cached = |cache| self.layout.cached(cache, span.slot);
                let fault = match rule {
                    Rule::HasRows if span.len == 0 => "is too short",
                    Rule::TokensBelow(limit) if tokens[span.rows()].iter().any(|&token| token as usize >= limit) => {
                        "has a token outside the vocabulary"
                    }
                    Rule::PositionsBelow(limit) if span.position + span.len > limit => "passes the last position",
                    Rule::Appends(cache) if span.position > cached(cache) => "starts beyond the end of its cache",
                    Rule::Recurs if ![0, self.reached[span.slot].live].contains(&span.position) => {
                        "does not start where its recurrent state ended"
                    }
                    Rule::Reads(cache, most) if !(1..=most).contains(&cached(cache)) => {
                        "reads a cache that is empty or too long"
                    }
                    _ => continue,
                };
                return Err(format!("in {}, the segment of slot {} {fault}", program.name, span.slot));
            }
        }
        Ok(())
    }
}

fn rules(op: &Op, width: usize) -> Vec<Rule> {
    match *op {
        Op::Input | Op::Tokens | Op::Gather(..) => vec![Rule::HasRows],
        Op::Lookup(_, ref tables) => tables
            .iter()
            .map(|(table, index)| match index {
                Index::Token => Rule::TokensBelow(table.shape()[0]),
                Index::Position => Rule::PositionsBelow(table.shape()[0]),
            })
            .collect(),
        Op::Attention { keys: Keys::Appended(_, _, cache), .. } => vec![Rule::Appends(cache)],
        Op::Attention { keys: Keys::Stored(cache), .. } => vec![Rule::Reads(cache, usize::MAX)],
        Op::Delta(..) => vec![Rule::Recurs],
        Op::Weights { cache, .. } => vec![Rule::Reads(cache, width)],
        Op::Store(_, _, cache) => vec![Rule::Stores(cache)],
        _ => vec![],
    }
}
