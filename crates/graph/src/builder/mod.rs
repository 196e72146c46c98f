//! The interface that models are written against.

mod module;
mod value;

use std::cell::RefCell;

use antiphon_weights::Checkpoint;
pub use module::{Bias, Module};
pub use value::{Routes, Value};

use crate::{
    CacheId, CacheKind, CacheSpec, Error, Gather, Graph, Heads, ProgramId, SpaceId, Window,
    graph::{Node, NodeId, Op, Program},
};

/// Records a model's ops. The first missing or misshapen weight is reported by [`finish`](Self::finish), so model
/// code needs no error handling. Ops whose shapes disagree are a bug in the model, and panic.
pub struct Builder<'c> {
    checkpoint: &'c Checkpoint,
    graph: RefCell<Graph>,
    error: RefCell<Option<antiphon_weights::Error>>,
}

impl<'c> Builder<'c> {
    /// An empty graph over the weights of `checkpoint`.
    pub fn new(checkpoint: &'c Checkpoint) -> Self {
        Self { checkpoint, graph: RefCell::default(), error: RefCell::default() }
    }

    /// The module with the empty path.
    pub fn root(&self) -> Module<'_> {
        Module { builder: self, path: String::new(), sensitive: false }
    }

    /// Rows of `width` channels that each call supplies.
    pub fn input(&self, width: usize) -> Value<'_> {
        self.push(Op::Input, self.space(None), width, "input")
    }

    /// Token ids that each call supplies, for [`Value::lookup`].
    pub fn tokens(&self) -> Value<'_> {
        self.push(Op::Tokens, self.space(None), 0, "tokens")
    }

    /// Declares a key/value cache.
    pub fn cache(&self, kind: CacheKind, heads: Heads) -> CacheId {
        let caches = &mut self.graph.borrow_mut().caches;
        caches.push(CacheSpec { kind, heads });
        CacheId(caches.len() - 1)
    }

    /// Names the ops that `results` depend on, which must have one input. Programs may share ops.
    pub fn program(&self, name: &str, results: &[Value<'_>]) -> ProgramId {
        let graph = &mut *self.graph.borrow_mut();
        let mut live = vec![false; graph.nodes.len()];
        results.iter().for_each(|result| live[result.id] = true);
        for id in (0..live.len()).rev() {
            if live[id] {
                graph.nodes[id].op.operands().into_iter().for_each(|operand| live[operand] = true);
            }
        }
        let nodes: Vec<NodeId> = (0..live.len()).filter(|&id| live[id]).collect();
        let count = |test: fn(&Op) -> bool| nodes.iter().filter(|&&id| test(&graph.nodes[id].op)).count();
        assert_eq!(count(|op| matches!(op, Op::Input | Op::Tokens)), 1, "{name} needs exactly one input");
        let setting = |id: NodeId| if let Op::Choose(.., setting) = graph.nodes[id].op { Some(setting) } else { None };
        let draws: Vec<NodeId> = nodes.iter().copied().filter(|&id| setting(id).is_some()).collect();
        let settings = draws.iter().filter_map(|&id| setting(id)).max().map_or(0, |last| last + 1);
        // A backend may keep the visits to experts in any order.
        let is_spread = |result: &Value| matches!(graph.spaces[result.space.0], Some((_, Gather::Repeat(_))));
        assert!(!results.iter().any(is_spread), "{name} returns rows that are not mixed yet");
        let outputs = results
            .iter()
            .map(|result| result.id)
            .filter(|id| graph.nodes[*id].width > 0 && !draws.contains(id))
            .collect();
        graph.programs.push(Program { name: name.into(), nodes, outputs, draws, settings });
        ProgramId(graph.programs.len() - 1)
    }

    /// The graph, or the first weight that could not be had.
    pub fn finish(self) -> Result<Graph, Error> {
        self.error.into_inner().map_or(Ok(self.graph.into_inner()), |error| Err(error.into()))
    }

    fn space(&self, rule: Option<(SpaceId, Gather)>) -> SpaceId {
        let spaces = &mut self.graph.borrow_mut().spaces;
        spaces.push(rule);
        SpaceId(spaces.len() - 1)
    }

    /// The space that `gather` makes of `parent`. Values of equal length share one, so that they can be added.
    fn derive(&self, parent: SpaceId, gather: Gather) -> SpaceId {
        let known = {
            let spaces = &self.graph.borrow().spaces;
            let lost =
                |window: Window| (window.stride == 1).then(|| (window.span() - 1).checked_sub(2 * window.padding))?;
            match (spaces[parent.0], gather) {
                (Some((outer, Gather::Prefix(rows))), Gather::Window(window)) if lost(window) == Some(rows) => {
                    Some(outer)
                }
                (Some((outer, Gather::Mirror(rows))), Gather::Window(window)) if lost(window) == Some(2 * rows) => {
                    Some(outer)
                }
                _ => spaces.iter().position(|&rule| rule == Some((parent, gather))).map(SpaceId),
            }
        };
        known.unwrap_or_else(|| self.space(Some((parent, gather))))
    }

    fn is_one_row(&self, space: SpaceId) -> bool {
        matches!(self.graph.borrow().spaces[space.0], Some((_, Gather::Last)))
    }

    fn push(&self, op: Op, space: SpaceId, width: usize, path: &str) -> Value<'_> {
        let nodes = &mut self.graph.borrow_mut().nodes;
        nodes.push(Node { op, space, width, path: path.into(), sensitive: false });
        Value { builder: self, id: nodes.len() - 1, space, width }
    }

    fn heads(&self, cache: CacheId, kind: CacheKind) -> Heads {
        let spec = self.graph.borrow().caches[cache.0];
        assert_eq!(spec.kind, kind);
        spec.heads
    }
}
