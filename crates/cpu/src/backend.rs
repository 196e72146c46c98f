//! Runs a plan's steps in order, each spread over the team.

use std::collections::HashMap;

use antiphon_graph::{
    Adapter, AdapterId, AttentionSpec, Backend, CacheId, CacheKind, CacheSpec, Call, Combine, Error, ExpertCounts,
    Format, Input, Keys, Layout, Outputs, Plan, Precision, Snapshot, Span,
    plan::{Affine, Product, Step, View, WeightId},
};

use crate::{
    attention::{Angles, Attention, Place},
    cache::Cache,
    convolution::Tails,
    delta::Recurrence,
    experts::Routing,
    math::pairwise,
    multiply::Activations,
    panels::{Aligned, Panels, is_integer},
    product::product,
    rows::fill_rows,
    simd::Simd,
    team::Team,
    weights::{ExpertCache, Weights},
};

/// One thread's working memory. Like every buffer here it only grows, so a warm step allocates nothing.
#[derive(Default)]
pub struct Scratch {
    pub left: Activations,
    /// The step and first row that `left` was last prepared for by a product.
    pub prepared: Option<(u64, usize)>,
    pub sums: Aligned,
    pub row: Aligned,
    /// A row of a quantised tensor, on its way into panels.
    pub codes: Vec<antiphon_weights::Block>,
}

/// What the tasks of one step read.
pub struct Context<'a, S> {
    pub simd: S,
    pub plan: &'a Plan,
    weights: &'a Weights<S>,
    adapter: Option<&'a Weights<S>>,
    experts: Option<&'a ExpertCache<S>>,
    /// That of the latest router.
    pub routing: &'a Routing,
    pub call: &'a Call<'a>,
    pub layout: &'a Layout,
    /// All but the one that the step writes.
    pub buffers: &'a [Aligned],
    /// Different for every step of every call.
    pub serial: u64,
}

impl<'a, S: Simd> Context<'a, S> {
    /// The packed matrix of one expert of a weight, wherever it is held.
    pub fn panels(&self, id: WeightId, expert: usize) -> (Panels<S>, &'a [i32]) {
        let held = self.weights.get(id, expert).or_else(|| self.adapter?.get(id, expert));
        held.or_else(|| self.experts?.get(id, expert)).expect("a weight is packed before its product runs")
    }

    #[inline(always)]
    pub fn row(&self, view: &View, row: usize) -> &'a [f32] {
        &self.buffers[view.buffer].get()[row * view.stride + view.offset..][..view.width]
    }
}

/// What steps change, besides their output.
struct State<S> {
    team: Team<Scratch>,
    /// By [`CacheId`], with a stream per slot.
    caches: Vec<Cache<S>>,
    /// For attention without a cache, ordinary and sensitive, with a stream per segment.
    own_keys: [Cache<S>; 2],
    /// By [`antiphon_graph::StateId`].
    recurrences: Vec<Recurrence>,
    /// By [`antiphon_graph::HistoryId`].
    tails: Vec<Tails>,
    angles: Vec<Angles>,
    moments: Aligned,
}

pub struct Cpu<S> {
    simd: S,
    plan: Plan,
    precision: Precision,
    weights: Weights<S>,
    /// The plan of each adapter, and the weights that it adds.
    adapters: HashMap<AdapterId, (Plan, Weights<S>)>,
    experts: Option<ExpertCache<S>>,
    routing: Routing,
    buffers: Vec<Aligned>,
    state: State<S>,
    serial: u64,
}

impl<S: Simd> Cpu<S> {
    pub fn new(simd: S, plan: &Plan, precision: Precision, threads: usize) -> Result<Self, Error> {
        let mut team =
            Team::new(threads).map_err(|cause| Error::Device(format!("cannot start {threads} threads: {cause}")))?;
        let experts = plan.expert_slots.map(|slots| ExpertCache::new(plan, precision, slots)).transpose()?;
        let is_resident = |id| experts.as_ref().is_none_or(|cache| !cache.serves(id));
        let weights = Weights::pack(simd, plan, is_resident, precision, &mut team)?;
        // Four bits are too few for keys and values.
        let written_once = Format::of(None, if precision == Precision::Int4 { Precision::Int8 } else { precision });
        let steps = || plan.programs.iter().flat_map(|program| &program.steps);
        let is_sensitive = |id| {
            steps().any(|(_, step)| matches!(step, Step::Attention { keys: Keys::Stored(cache), spec, .. } if *cache == id && spec.sensitive))
        };
        let format = |(id, cache): (usize, &CacheSpec)| match cache.kind {
            CacheKind::Fixed if is_integer(written_once) && is_sensitive(CacheId(id)) => Format::Bf16,
            CacheKind::Fixed => written_once,
            _ => Format::F32,
        };
        let caches = plan.caches.iter().enumerate().map(format).map(Cache::new).collect();
        let state = State {
            team,
            caches,
            own_keys: [written_once, Format::F32].map(Cache::new),
            recurrences: plan.states.iter().map(|_| Recurrence::default()).collect(),
            tails: plan.histories.iter().map(|_| Tails::default()).collect(),
            angles: Vec::new(),
            moments: Aligned::default(),
        };
        let (adapters, routing, buffers) = Default::default();
        Ok(Self { simd, plan: plan.clone(), precision, weights, adapters, experts, routing, buffers, state, serial: 0 })
    }
}

impl<S: Simd> Backend for Cpu<S> {
    fn run(&mut self, call: &Call, layout: &Layout, outputs: &mut Outputs) -> Result<(), Error> {
        let adapted = call.adapter.map(|id| &self.adapters[&id]);
        let (plan, adapter) = (adapted.map_or(&self.plan, |(plan, _)| plan), adapted.map(|(_, weights)| weights));
        let program = &plan.programs[call.program.0];
        self.buffers.resize_with(self.buffers.len().max(program.buffer_count()), Aligned::default);
        if let (Some(view), Input::Values(values)) = (program.input, call.input) {
            self.buffers[view.buffer].take(values.len()).copy_from_slice(values);
        }
        for (at, (_, step)) in program.steps.iter().enumerate() {
            self.serial += 1;
            if let (Step::Product(Product { routes: Some(_), .. }), Some(cache)) = (step, &mut self.experts) {
                cache.load(self.simd, plan, &mut self.state.team)?;
            }
            let mut written = step.output().map(|view| (view, std::mem::take(&mut self.buffers[view.buffer])));
            let out = written
                .as_mut()
                .map_or(&mut [][..], |(view, buffer)| buffer.take(layout.rows(view.space) * view.width));
            let Self { simd, ref weights, ref routing, ref buffers, serial, .. } = *self;
            let experts = self.experts.as_ref();
            let cx = Context { simd, plan, weights, adapter, experts, routing, call, layout, buffers, serial };
            self.state.step(&cx, step, &program.steps[..at], out, outputs);
            if let Some((view, buffer)) = written {
                self.buffers[view.buffer] = buffer;
            }
            if let Step::Route { logits, group, out } = step {
                let routes = &self.buffers[out.buffer].get()[..layout.rows(out.space) * out.width];
                self.routing.sort(routes, out.width / 2, logits.width);
                self.experts.iter_mut().try_for_each(|cache| cache.claim(plan, *group, self.routing.experts()))?;
            }
        }
        for (values, view) in outputs.values.iter_mut().zip(&program.outputs) {
            let len = values.len();
            values.copy_from_slice(&self.buffers[view.buffer].get()[..len]);
        }
        Ok(())
    }

    fn snapshot(&mut self, slot: usize, way: Snapshot) -> Result<(), Error> {
        self.state.recurrences.iter_mut().for_each(|recurrence| recurrence.snapshot(slot, way));
        self.state.tails.iter_mut().for_each(|tails| tails.snapshot(slot, way));
        Ok(())
    }

    fn attach(&mut self, id: AdapterId, adapter: &Adapter) -> Result<(), Error> {
        let (plan, known) = (self.plan.adapted(adapter), self.plan.weights.len());
        let weights = Weights::pack(self.simd, &plan, |id| id.0 >= known, self.precision, &mut self.state.team)?;
        self.adapters.insert(id, (plan, weights));
        Ok(())
    }

    fn detach(&mut self, id: AdapterId) {
        self.adapters.remove(&id);
    }

    fn expert_counts(&self) -> Option<ExpertCounts> {
        self.experts.as_ref().map(ExpertCache::counts)
    }

    fn poison(&mut self) -> Result<(), Error> {
        self.buffers.iter_mut().for_each(Aligned::poison);
        Ok(())
    }
}

impl<S: Simd> State<S> {
    fn step(
        &mut self,
        cx: &Context<S>,
        step: &Step,
        earlier: &[(String, Step)],
        out: &mut [f32],
        outputs: &mut Outputs,
    ) {
        let (simd, team) = (cx.simd, &mut self.team);
        match step {
            Step::Product(step) => product(cx, step, team, out),
            Step::Lookup { tables, out: view } => cx.lookup(tables, view, team, out),
            Step::Prepare { source, out: view } => {
                fill_rows(
                    simd,
                    team,
                    out,
                    view.width,
                    #[inline(always)]
                    |row, values, _| cx.read_source(source, view.space, row, values),
                );
            }
            Step::GroupNorm { input, affine, .. } => {
                cx.group_norm(input, affine, team, self.moments.take(2 * cx.layout.rows(input.space)), out);
            }
            Step::Activate { input, activation, .. } => fill_rows(
                simd,
                team,
                out,
                input.width,
                #[inline(always)]
                |row, values, _| cx.apply(Some(*activation), cx.row(input, row), values),
            ),
            Step::History { input, activation, history, out: view } => {
                self.tails[history.0].extend(cx, cx.plan.histories[history.0], [input, view], *activation, team, out)
            }
            Step::Depthwise { source, weight, bias, out: view } => {
                cx.depthwise(source, (*weight, *bias), view, team, out)
            }
            Step::Embed { indices, table, first, rows, residual, .. } => {
                cx.embed(indices, (*table, *first, *rows), residual.as_ref(), team, out)
            }
            Step::Pool { input, scores, least_variance, .. } => {
                cx.pool(input, scores.as_ref(), *least_variance, team, out)
            }
            Step::Pick { input, .. } => cx.pick(input, team, out),
            Step::Combine { inputs: [a, b], how, .. } => fill_rows(
                simd,
                team,
                out,
                a.width,
                #[inline(always)]
                |row, values, _| {
                    values.copy_from_slice(cx.row(a, row));
                    pairwise(values, cx.row(b, row), |a, b| if *how == Combine::Add { a + b } else { a * b });
                },
            ),
            Step::Attention { query, keys, spec, norms, gate, .. } => {
                let cache = match *keys {
                    Keys::Own(..) => None,
                    Keys::Appended(_, _, cache) | Keys::Stored(cache) => Some(cache),
                };
                self.with_cache(cx, cache, spec, *norms, query, |attention, team| {
                    attention.attend(query, keys.fresh(), *gate, team, out)
                });
            }
            Step::Delta { delta, state, .. } => self.recurrences[state.0].advance(cx, delta, team, out),
            Step::Route { logits, out: view, .. } => cx.route(logits, view.width / 2, team, out),
            Step::Mix { routed, routes, shared, gate, residual, .. } => {
                cx.mix([routed, routes, shared, gate], residual.as_ref(), team, out)
            }
            Step::Store { keys, values, cache } => {
                let spec = AttentionSpec::new(cx.plan.caches[cache.0].heads);
                self.with_cache(cx, Some(*cache), &spec, None, keys, |attention, team| {
                    attention.write((*keys, *values), team)
                });
            }
            Step::Weights { query, cache, head, scale, out: view } => {
                let spec = AttentionSpec { scale: *scale, ..AttentionSpec::new(cx.plan.caches[cache.0].heads) };
                self.with_cache(cx, Some(*cache), &spec, None, query, |attention, team| {
                    attention.weights(query, *head, view.width, team, out)
                });
            }
            Step::Choose { logits, suppressed, setting, draw, .. } => {
                let (head, choices) = (cx.rounded_head(earlier, logits), &mut outputs.choices);
                cx.choose(logits, head, (suppressed, *setting, *draw), team, choices);
                let chosen = choices.chunks_exact(cx.plan.programs[cx.call.program.0].draws);
                out.iter_mut().zip(chosen).for_each(|(token, choices)| *token = choices[*draw].token as f32);
            }
        }
    }

    /// Readies a cache, or the segments' own keys, and the angles for the positions of `rows`.
    fn with_cache(
        &mut self,
        cx: &Context<S>,
        id: Option<CacheId>,
        spec: &AttentionSpec,
        norms: Option<[Affine; 2]>,
        rows: &View,
        work: impl FnOnce(&Attention<S>, &mut Team<Scratch>),
    ) {
        let place = |segment, span: Span| match id.map(|id| (id, cx.plan.caches[id.0].kind)) {
            None => Place { stream: segment, dropped: 0, first: 0, len: span.len },
            Some((id, CacheKind::Fixed)) => {
                Place { stream: span.slot, dropped: 0, first: 0, len: cx.layout.cached(id, span.slot) }
            }
            Some((_, kind)) => {
                let position = spec.position.unwrap_or(span.position);
                let dropped = kind.first_kept(position);
                Place { stream: span.slot, dropped, first: position - dropped, len: position - dropped + span.len }
            }
        };
        let (spans, cache) = (
            cx.layout.spans(rows.space),
            id.map_or(&mut self.own_keys[usize::from(spec.sensitive)], |id| &mut self.caches[id.0]),
        );
        for (segment, &span) in spans.iter().enumerate() {
            cache.admit(place(segment, span).stream, spec.heads.key_value);
        }
        let angles = spec.rope.as_ref().map(|rope| {
            let known = self.angles.iter().position(|angles| angles.rope == *rope).unwrap_or_else(|| {
                self.angles.push(Angles::new(rope));
                self.angles.len() - 1
            });
            self.angles[known]
                .reach(spans.iter().map(|span| spec.position.unwrap_or(span.position) + span.len).max().unwrap_or(0));
            &self.angles[known]
        });
        let norms = norms.map_or([None; 2], |norms| norms.map(Some));
        work(&Attention { cx, cache, spec, angles, norms, place: &place }, &mut self.team);
    }
}
