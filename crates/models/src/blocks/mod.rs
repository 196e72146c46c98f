//! Pieces that several families share.

mod attention;

use antiphon_graph::{Activation, Bias, Module, Value};
pub use attention::{Attention, Cross};

/// `fc2(activation(fc1(x)))`.
pub fn mlp<'b>(module: &Module<'b>, x: Value<'b>, inner: usize, activation: Activation) -> Value<'b> {
    let hidden = module.at("fc1").linear(x, inner, Bias::Yes).activate(activation);
    module.at("fc2").linear(hidden, x.width(), Bias::Yes)
}
