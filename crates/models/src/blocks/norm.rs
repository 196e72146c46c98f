//! RMS norms, and weights that are stored in another form than the one that is used.

use antiphon_graph::{Affine, Module, NormKind, Value};
use antiphon_weights::Tensor;

#[derive(Clone, Copy)]
pub struct RmsNorm {
    pub epsilon: f32,
    /// Whether it scales by one more than its weight.
    pub adds_one: bool,
}

impl RmsNorm {
    pub fn affine(self, module: &Module, width: usize) -> Affine {
        let stored = module.tensor("weight", &[width]);
        let weight = if self.adds_one { converted(stored, |weight| 1.0 + weight) } else { stored };
        Affine { weight, bias: None, epsilon: self.epsilon }
    }

    pub fn apply<'b>(self, module: &Module<'b>, x: Value<'b>) -> Value<'b> {
        module.norm_with(x, NormKind::Rms, self.affine(module, x.width()))
    }
}

/// `vector` with `convert` applied to each value.
pub fn converted(vector: Tensor, convert: fn(f32) -> f32) -> Tensor {
    let stored = vector.clone();
    Tensor::from_rows(vector.name(), vector.shape(), move |_, out| {
        stored.read(0, out);
        out.iter_mut().for_each(|value| *value = convert(*value));
    })
}
