//! The decoder of Qwen3-TTS's 12 Hz codec: a transformer over frames, ConvNeXt blocks, and then transposed
//! convolutions with Snake activations up to the sample rate. Its encoder is Mimi's.

use antiphon_graph::{Activation, Bias, Module, NormKind, Value, Window};
use serde::Deserialize;

use super::{
    layers::{convolution, depthwise, scaled_linear, transposed},
    mimi, product,
    quantiser::Quantiser,
    transformer::{self, Style},
};
use crate::{
    blocks::converted,
    config::{Count, Size},
};

const TAPS: usize = 7;
const DILATIONS: [usize; 3] = [1, 3, 9];

type Width = Size<{ 1 << 14 }>;

#[derive(Clone, Deserialize)]
pub struct Config {
    num_quantizers: Count,
    codebook_size: Size<{ 1 << 16 }>,
    /// The width of the quantiser's result. Its vectors are half as wide.
    codebook_dim: Width,
    latent_dim: Width,
    decoder_dim: Width,
    /// The strides before each ConvNeXt block.
    upsampling_ratios: Vec<Count>,
    /// The strides of the blocks after those.
    upsample_rates: Vec<Count>,
    #[serde(flatten)]
    transformer: transformer::Config,
}

impl Config {
    pub fn quantiser(&self) -> Quantiser {
        let (codebooks, width) = (self.num_quantizers.0, self.codebook_dim.0);
        Quantiser { codebooks, semantic: 1, entries: self.codebook_size.0, dim: width / 2, width }
    }

    /// Why it cannot be built, or cannot decode what `encoder` writes, if it cannot.
    pub fn fault(&self, encoder: &mimi::Config) -> Option<String> {
        let (own, written) = (self.quantiser(), encoder.quantiser());
        let frame_samples = product(self.upsampling_ratios.iter().chain(&self.upsample_rates).map(|stride| stride.0));
        if frame_samples != encoder.frame_samples()
            || own.codebooks > written.codebooks
            || written.entries > own.entries
        {
            Some("its encoder and decoder differ in their frames or codebooks".into())
        } else if own.dim == 0 || self.decoder_dim.0 < product(self.upsample_rates.iter().map(|_| 2)) {
            Some("codebook_dim or decoder_dim is too small".into())
        } else if self.upsampling_ratios.len() > 16 {
            Some("it has more than 16 upsampling_ratios".into())
        } else {
            self.transformer.fault("silu")
        }
    }

    /// The samples, before they are clamped.
    pub fn decode<'b>(&self, decoder: &Module<'b>, codes: Value<'b>) -> Value<'b> {
        // As in Mimi, rounding errors in the convolutions reach the samples almost undamped.
        let (width, module) = (self.latent_dim.0, decoder.at("pre_transformer"));
        let decoder = decoder.clone().sensitive(true);
        let latent = self.quantiser().decode(&decoder.at("quantizer"), codes);
        let x = convolution(&decoder.at("pre_conv"), latent, width, Window::new(3, 1));

        let x = module.at("input_proj").linear(x, self.transformer.hidden_size.0, Bias::Yes);
        let x = self.transformer.apply(&module, Style::Qwen3Tts, x);
        let x = self.transformer.norm(&module.at("norm"), Style::Qwen3Tts, x);
        let mut x = module.at("output_proj").linear(x, width, Bias::Yes);

        for (index, &Size(stride)) in self.upsampling_ratios.iter().enumerate() {
            let stage = decoder.at("upsample").at(index);
            x = conv_next(&stage.at(1), transposed(&stage.at(0), x, width, 1, stride));
        }

        let (layers, stages) = (decoder.at("decoder"), self.upsample_rates.len());
        x = convolution(&layers.at(0), x, self.decoder_dim.0, Window::new(TAPS, 1));
        for (index, &Size(stride)) in self.upsample_rates.iter().enumerate() {
            let block = layers.at(index + 1).at("block");
            x = transposed(&block.at(1), snake(&block.at(0), x), x.width() / 2, 2, stride);
            x = (2..).zip(DILATIONS).fold(x, |x, (unit, dilation)| residual_unit(&block.at(unit), x, dilation));
        }
        convolution(&layers.at(stages + 2), snake(&layers.at(stages + 1), x), 1, Window::new(TAPS, 1))
    }
}

fn conv_next<'b>(module: &Module<'b>, x: Value<'b>) -> Value<'b> {
    let normed = module.at("norm").norm(depthwise(&module.at("dwconv"), x, TAPS), NormKind::Layer, Bias::Yes, 1e-6);
    let inner = module.at("pwconv1").linear(normed, 4 * x.width(), Bias::Yes).activate(Activation::Gelu);
    x + scaled_linear(&module.at("pwconv2"), inner, &module.tensor("gamma", &[x.width()]), Bias::Yes)
}

fn residual_unit<'b>(module: &Module<'b>, x: Value<'b>, dilation: usize) -> Value<'b> {
    let window = Window { dilation, ..Window::new(TAPS, 1) };
    let inner = convolution(&module.at("conv1"), snake(&module.at("act1"), x), x.width(), window);
    x + convolution(&module.at("conv2"), snake(&module.at("act2"), inner), x.width(), Window::new(1, 1))
}

/// Both of its weights are stored as logarithms.
fn snake<'b>(module: &Module<'b>, x: Value<'b>) -> Value<'b> {
    let [alpha, beta] = ["alpha", "beta"].map(|name| module.tensor(name, &[x.width()]));
    x.snake(converted(alpha, f32::exp), converted(beta, |beta| 1.0 / (beta.exp() + 1e-9)))
}
