//! The steps that look along a stream.

use antiphon_graph::{
    HistoryId, Pointwise,
    plan::{self, VectorId, View},
};

use super::{Lowering, Resource, optional, scratch, shaping, source, strided, vector};
use crate::{
    device::Binding,
    kernels::{
        Kernel, Real,
        cube::UNITS,
        stream::{Depthwise, Pool, Prefix},
    },
    table::Section,
};

impl Lowering<'_> {
    pub(super) fn history(&mut self, input: View, function: Option<Pointwise<VectorId>>, id: HistoryId, out: View) {
        let (shaping, [frequency, gain]) = shaping(function);
        let spec = Prefix { history: self.model.plan.histories[id.0], input: strided(input), shaping };
        let (slots, kept) = (self.records(Section::Slots, 1), Binding::Buffer(Resource::State(self.model.history(id))));
        let arguments =
            vec![self.spans(out), self.spans(input), slots, scratch(input), frequency, gain, kept, scratch(out)];
        self.launch(Kernel::Prefix(spec), self.cubes_for_values(out), arguments);
    }

    pub(super) fn depthwise(&mut self, from: &plan::Source, weight: VectorId, bias: Option<VectorId>, out: View) {
        let spec = Depthwise { source: source(from), outputs: out.width, biased: bias.is_some() };
        let spans = [self.spans(out), self.spans(from.view)];
        let buffers = [scratch(from.view), vector(Some(weight)), vector(bias), scratch(out)];
        self.launch(Kernel::Depthwise(spec), self.cubes_for_values(out), [&spans[..], &buffers].concat());
    }

    pub(super) fn pool(&mut self, input: View, scores: Option<View>, least_variance: f32, out: View) {
        let least_variance = Real::new(least_variance);
        let spec = Pool { width: input.width, input: strided(input), scores: scores.map(strided), least_variance };
        let arguments = vec![self.spans(input), scratch(input), optional(scores), scratch(out)];
        self.launch(Kernel::Pool(spec), (self.shape.segments * input.width).div_ceil(UNITS), arguments);
    }
}
