//! Causal convolutions, which carry the rows that they need from one call to the next, and scaled linear layers.
//!
//! Each convolution takes the module that holds its `conv`.

use antiphon_graph::{Bias, Matrix, Module, Past, Value, Window};
use antiphon_weights::Tensor;

/// `nn.Conv1d` with a bias, padded with zeros on the left.
pub fn convolution<'b>(module: &Module<'b>, x: Value<'b>, width: usize, window: Window) -> Value<'b> {
    let module = module.at("conv");
    let weight = Matrix::new(module.tensor("weight", &[width, x.width(), window.taps]));
    module.product(recent(x, window), weight, Some(module.tensor("bias", &[width])))
}

/// The rows under a causal `window`, side by side.
fn recent(x: Value<'_>, window: Window) -> Value<'_> {
    if window.taps == 1 { x } else { x.history(window, Past::Silent).window(window) }
}

/// `nn.ConvTranspose1d` with a bias and a kernel of `taps * stride`, trimmed on the right. The `stride` rows that
/// follow from an input row depend only on it and the `taps - 1` before it, so they are one row of a product.
pub fn transposed<'b>(module: &Module<'b>, x: Value<'b>, width: usize, taps: usize, stride: usize) -> Value<'b> {
    let (module, inputs, kernel) = (module.at("conv"), x.width(), taps * stride);
    let (weight, bias) = (module.tensor("weight", &[inputs, width, kernel]), module.tensor("bias", &[width]));
    let matrix = Tensor::from_rows(&derived(&weight), &[stride * width, taps * inputs], move |row, out| {
        let (phase, output, mut stored) = (row / width, row % width, vec![0.0; kernel - row / width]);
        for input in 0..inputs {
            weight.read((input * width + output) * kernel + phase, &mut stored);
            for (tap, &value) in stored.iter().step_by(stride).rev().enumerate() {
                out[tap * inputs + input] = value;
            }
        }
    });
    let bias = Tensor::from_rows(&derived(&bias), &[stride * width], move |_, out| {
        out.chunks_mut(width).for_each(|out| bias.read(0, out));
    });
    module.product(recent(x, Window::new(taps, 1)), Matrix::new(matrix), Some(bias)).unfold(stride)
}

/// The [channels, 1, kernel] weight of `module` as [taps, phases * channels], given the place in the kernel of each
/// tap and phase.
fn by_tap(module: &Module, channels: usize, taps: usize, phases: usize, place: fn([usize; 4]) -> usize) -> Tensor {
    let (weight, kernel) = (module.tensor("weight", &[channels, 1, taps * phases]), taps * phases);
    Tensor::from_rows(&derived(&weight), &[taps, phases * channels], move |tap, out| {
        let stored = weight.to_vec();
        for (at, value) in out.iter_mut().enumerate() {
            *value = stored[at % channels * kernel + place([tap, taps, at / channels, phases])];
        }
    })
}

/// A [`convolution`] of each channel alone.
pub fn depthwise<'b>(module: &Module<'b>, x: Value<'b>, taps: usize) -> Value<'b> {
    let module = module.at("conv");
    let weight = by_tap(&module, x.width(), taps, 1, |[tap, ..]| tap);
    module.depthwise(recent(x, Window::new(taps, 1)), weight, Some(module.tensor("bias", &[x.width()])))
}

/// A [`transposed`] convolution of each channel alone, without a bias.
pub fn depthwise_transposed<'b>(module: &Module<'b>, x: Value<'b>, taps: usize, stride: usize) -> Value<'b> {
    let module = module.at("conv");
    let weight =
        by_tap(&module, x.width(), taps, stride, |[tap, taps, phase, stride]| (taps - 1 - tap) * stride + phase);
    module.depthwise(recent(x, Window::new(taps, 1)), weight, None).unfold(stride)
}

/// `scale * linear(x)`, with a factor for each output, as one product.
pub fn scaled_linear<'b>(module: &Module<'b>, x: Value<'b>, scale: &Tensor, bias: Bias) -> Value<'b> {
    let (factors, width) = (scale.to_vec(), scale.shape()[0]);
    let bias = (bias == Bias::Yes).then(|| {
        let (bias, factors) = (module.tensor("bias", &[width]), factors.clone());
        Tensor::from_rows(&derived(&bias), &[width], move |_, out| {
            bias.read(0, out);
            out.iter_mut().zip(&factors).for_each(|(value, factor)| *value *= factor);
        })
    });
    let weight = module.tensor("weight", &[width, x.width()]);
    let matrix = Tensor::from_rows(&derived(&weight), &[width, x.width()], move |row, out| {
        weight.read(row * out.len(), out);
        out.iter_mut().for_each(|value| *value *= factors[row]);
    });
    module.product(x, Matrix::new(matrix), bias)
}

/// A name for the one tensor that is computed from `source`.
fn derived(source: &Tensor) -> String {
    format!("{} (derived)", source.name())
}
