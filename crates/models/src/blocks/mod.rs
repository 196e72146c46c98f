//! Pieces that several families share.

mod attention;
mod decoder;
mod delta;
mod depth;
mod experts;
mod norm;

use antiphon_graph::{Activation, Bias, Module, Value};
pub use attention::{Attention, Cross};
pub use decoder::{Decoder, FeedForward, FramePlace, Hidden, Mixer};
pub use delta::DeltaNet;
pub use depth::{Depth, DepthPrograms, Entry, Head, Linear, Tables};
pub use experts::{ExpertStorage, Experts, Projection};
pub use norm::{RmsNorm, converted};

pub fn bias_if(present: bool) -> Bias {
    if present { Bias::Yes } else { Bias::No }
}

/// `fc2(activation(fc1(x)))`.
pub fn mlp<'b>(module: &Module<'b>, x: Value<'b>, inner: usize, activation: Activation) -> Value<'b> {
    let hidden = module.at("fc1").linear(x, inner, Bias::Yes).activate(activation);
    module.at("fc2").linear(hidden, x.width(), Bias::Yes)
}

/// `down_proj(silu(gate_proj(x)) * up_proj(x))`.
pub fn gated_mlp<'b>(module: &Module<'b>, x: Value<'b>, inner: usize, bias: Bias) -> Value<'b> {
    let gate = module.at("gate_proj").linear(x, inner, bias).activate(Activation::Silu);
    module.at("down_proj").linear(gate * module.at("up_proj").linear(x, inner, bias), x.width(), bias)
}
