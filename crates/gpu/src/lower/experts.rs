//! Routing, mixing, and finding the matrices of a routed product.

use antiphon_graph::plan::{self, View};

use super::{Argument, Lowering, Pause, Resource, Temporary, optional, scratch, strided};
use crate::{
    device::Binding,
    kernels::{
        Kernel, Strided,
        experts::{Mix, Route, Routes},
        product::Routed,
        table::RECORD_WORDS,
    },
    table::Section,
};

/// What has been done with the routes of the last router.
#[derive(Default)]
pub(super) struct Routing {
    group: usize,
    /// Its experts are in the pool.
    loaded: bool,
    /// Its visits are sorted by expert.
    grouped: bool,
}

impl Lowering<'_> {
    pub(super) fn route(&mut self, logits: View, group: usize, out: View) {
        let spec = Route { logits: strided(logits), experts: logits.width, count: out.width / 2 };
        let arguments = vec![self.spans(out), scratch(logits), scratch(out)];
        self.launch(Kernel::Route(spec), self.shape.rows(out.space), arguments);
        self.routing = Routing { group, ..Routing::default() };
        if !self.pooled().is_empty() {
            self.pause(Pause::Claim { routes: out, group });
        }
    }

    fn pooled(&self) -> &[(plan::WeightId, usize)] {
        self.model.storage.pooled.get(self.routing.group).map_or(&[], Vec::as_slice)
    }

    /// Where the matrices of a product are, with the kernel's `homes` and `weights`.
    pub(super) fn matrices(&mut self, step: &plan::Product) -> (Option<Routed>, [Argument; 2]) {
        let (storage, own) = (&self.model.storage, [Binding::Unused, Binding::Buffer(Resource::Weights(step.weight))]);
        let (Some(view), stack) = (step.routes, storage.stack(step.weight)) else { return (None, own) };
        let routes = Routes { rows: strided(view), count: view.width / 2, experts: stack.experts };
        let Some(&(_, offset)) = self.pooled().iter().find(|(id, _)| *id == step.weight) else {
            let matrices = Strided { stride: stack.packing.words(), offset: 0 };
            return (Some(Routed { routes, pooled: false, matrices }), own);
        };
        if !std::mem::replace(&mut self.routing.loaded, true) {
            self.pause(Pause::Load);
        }
        let most = storage.pooled.iter().flatten().map(|&(id, _)| storage.stack(id).experts).fold(0, usize::max);
        let routed = Routed { routes, pooled: true, matrices: Strided { stride: storage.slot_words, offset } };
        (Some(routed), [self.section(Section::Homes, most), Binding::Buffer(Resource::Pool)])
    }

    /// The kernel's `groups` and `order`.
    pub(super) fn grouped(&mut self, step: &plan::Product, routed: Option<Routed>) -> [Argument; 2] {
        let Some((view, Routed { routes, .. })) = step.routes.zip(routed) else {
            return [Binding::Unused, Binding::Unused];
        };
        let groups = self.temporary(Temporary::Groups, (1 + routes.experts) * RECORD_WORDS);
        let order = self.temporary(Temporary::Order, self.shape.rows(step.out.space));
        if !std::mem::replace(&mut self.routing.grouped, true) {
            let arguments = vec![self.spans(step.out), scratch(view), groups.clone(), order.clone()];
            self.launch(Kernel::Group(routes), routes.experts, arguments);
        }
        [groups, order]
    }

    /// `views` are the routed results, the routes, the shared result and its gate.
    pub(super) fn mix(&mut self, views: [View; 4], residual: Option<View>, out: View) {
        let (count, [routed, routes, shared, gate]) = (views[1].width / 2, views.map(strided));
        let spec = Mix { width: out.width, count, routed, routes, shared, gate, residual: residual.map(strided) };
        let ends = [optional(residual), scratch(out)];
        let arguments = [&[self.spans(out)][..], &views.map(scratch), &ends].concat();
        self.launch(Kernel::Mix(spec), self.cubes_for_values(out), arguments);
    }
}
