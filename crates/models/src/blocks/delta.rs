//! Qwen3.5's gated DeltaNet, with its projections.

use antiphon_graph::{Bias, Delta, DeltaSpec, Module, Value};

use super::norm::converted;

#[derive(Clone, Copy)]
pub struct DeltaNet {
    pub spec: DeltaSpec,
    pub epsilon: f32,
    /// Whether `A_log` holds the rate of decay itself, and not the logarithm of its magnitude.
    pub stores_rate: bool,
}

impl DeltaNet {
    pub fn apply<'b>(&self, module: &Module<'b>, x: Value<'b>) -> Value<'b> {
        let (spec, heads) = (self.spec, self.spec.value_heads);
        let project = |name, width| module.at(name).linear(x, width, Bias::No);
        let rate = module.tensor("A_log", &[heads]);
        let mixed = module.delta(Delta {
            spec,
            mixed: project("in_proj_qkv", spec.channels()),
            gate: project("in_proj_z", heads * spec.value_dim),
            decay: project("in_proj_a", heads),
            strength: project("in_proj_b", heads),
            convolution: module.tensor("conv1d.weight", &[spec.channels(), 1, spec.taps]),
            rate: if self.stores_rate { rate } else { converted(rate, |log| -log.exp()) },
            decay_bias: module.tensor("dt_bias", &[heads]),
            norm: module.tensor("norm.weight", &[spec.value_dim]),
            epsilon: self.epsilon,
        });
        module.at("out_proj").linear(mixed, x.width(), Bias::No)
    }
}
