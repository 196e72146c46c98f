//! The one door to every backend: it checks a call, lays it out and tracks each slot's state.

use std::time::{Duration, Instant};

use crate::{
    Adapter, AdapterId, CacheId, CacheKind, Choice, Error, ExpertCounts, Gather, Graph, Index, Keys, Layout, ProgramId,
    Sampling, Segment, SpaceId,
    graph::{Node, Op},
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
    /// Settings, segment by segment: for each as many as the program has. Those beyond its end are the default.
    pub sampling: &'a [Sampling<'a>],
    /// Applies to every segment. State that was written with one adapter is of no use with another.
    pub adapter: Option<AdapterId>,
}

impl<'a> Call<'a> {
    /// A call with default sampling and no adapter.
    pub fn new(program: ProgramId, segments: &'a [Segment], input: Input<'a>) -> Self {
        Self { program, segments, input, sampling: &[], adapter: None }
    }

    /// The settings at `index`.
    pub fn sampling(&self, index: usize) -> Sampling<'a> {
        self.sampling.get(index).copied().unwrap_or_default()
    }
}

/// What a call brings back to the host.
#[derive(Debug, Clone, Default)]
pub struct Outputs {
    /// The program's results that have channels, in order, each as packed rows.
    pub values: Vec<Vec<f32>>,
    /// Segment by segment: for each, the program's draws in order.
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
#[derive(Clone, Copy, PartialEq)]
enum Rule {
    TokensBelow(usize),
    PositionsBelow(usize),
    Appends(CacheId),
    /// It starts its stream, or goes on from the slot's recurrent state.
    Recurs,
    /// The cache holds exactly the rows before it.
    Slides(CacheId),
    /// It writes this position of a frame cache, whose earlier rows this call must find unless it wrote them too.
    Fills(CacheId, usize, bool),
    LongerThan(usize),
    MultipleOf(usize),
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
    /// For each of its settings, the fewest and the most logits that it chooses from.
    widths: Vec<[usize; 2]>,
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
            let recurring = nodes().filter(|node| matches!(node.op, Op::Delta(..) | Op::History(..))).count();
            let all = graph.states.len() + graph.histories.len();
            assert!([0, all].contains(&recurring), "{} leaves some recurrent state behind", program.name);
            let mut widths = vec![[usize::MAX, 0]; program.settings];
            let mut rules =
                Vec::from_iter((recurring > 0).then(|| (graph.nodes[program.nodes[0]].space, Rule::Recurs)));
            for node in nodes() {
                if let Op::Choose(logits, _, setting) = node.op {
                    let ([fewest, most], width) = (widths[setting], graph.nodes[logits].width);
                    widths[setting] = [fewest.min(width), most.max(width)];
                }
                for rule in rules_of(graph, node) {
                    if !rules.contains(&rule) {
                        rules.push(rule);
                    }
                }
            }
            Entry {
                rules,
                widths,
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
                    Rule::Fills(cache, position, _) => layout.cached[span.slot][cache.0] = position + 1,
                    Rule::Appends(cache) | Rule::Slides(cache) => {
                        layout.cached[span.slot][cache.0] = span.position + span.len
                    }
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
        entry
            .outputs
            .choices
            .resize(call.segments.len() * self.graph.programs[call.program.0].draws.len(), Choice::default());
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
        let recurs = !(self.graph.states.is_empty() && self.graph.histories.is_empty());
        match self.reached[slot] {
            Reached { live, .. } if recurs && live <= position => Ok(live),
            _ if self.graph.caches.iter().any(|cache| matches!(cache.kind, CacheKind::Sliding(_))) => Ok(0),
            _ if !recurs => Ok(position),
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
        let widths = self.programs[call.program.0].widths.iter().cycle();
        if !call.sampling.iter().zip(widths).all(|(sampling, &widths)| sampling.is_valid(widths)) {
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
                    Rule::TokensBelow(limit) if tokens[span.rows()].iter().any(|&token| token as usize >= limit) => {
                        "has a token outside the vocabulary"
                    }
                    Rule::PositionsBelow(limit) if span.position + span.len > limit => "passes the last position",
                    Rule::Appends(cache) if span.position > cached(cache) => "starts beyond the end of its cache",
                    Rule::Recurs if ![0, self.reached[span.slot].live].contains(&span.position) => {
                        "does not start where its recurrent state ended"
                    }
                    Rule::Slides(cache) if ![0, cached(cache)].contains(&span.position) => {
                        "does not start where its sliding cache ended"
                    }
                    Rule::Fills(cache, position, false) if position > cached(cache) => "skips a step of its frame",
                    Rule::LongerThan(rows) if span.len <= rows => "is too short",
                    Rule::MultipleOf(rows) if !span.len.is_multiple_of(rows) => "is not a whole number of strides",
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

/// What `node` needs of each segment, and the space in which to measure that.
fn rules_of(graph: &Graph, node: &Node) -> Vec<(SpaceId, Rule)> {
    let rule = match node.op {
        Op::Gather(x, Gather::Mirror(rows)) => return vec![(graph.nodes[x].space, Rule::LongerThan(rows))],
        Op::History(x, _, stride) => return vec![(graph.nodes[x].space, Rule::MultipleOf(stride))],
        Op::Lookup(_, ref tables) => {
            let bounds = tables.iter().map(|(table, index)| match index {
                Index::Token => Rule::TokensBelow(table.shape()[0]),
                Index::Position => Rule::PositionsBelow(table.shape()[0]),
            });
            return bounds.map(|rule| (node.space, rule)).collect();
        }
        Op::Input | Op::Tokens | Op::Gather(..) => Rule::LongerThan(0),
        Op::Attention { keys: Keys::Appended(_, _, cache), ref spec, after, .. } => {
            match (graph.caches[cache.0].kind, spec.position) {
                (_, Some(position)) => Rule::Fills(cache, position, after.is_some()),
                (CacheKind::Sliding(_), _) => Rule::Slides(cache),
                _ => Rule::Appends(cache),
            }
        }
        Op::Attention { keys: Keys::Stored(cache), .. } => Rule::Reads(cache, usize::MAX),
        Op::Weights { cache, .. } => Rule::Reads(cache, node.width),
        Op::Store(_, _, cache) => Rule::Stores(cache),
        _ => return Vec::new(),
    };
    vec![(node.space, rule)]
}
