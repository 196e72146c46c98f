//! Mimi: strided convolutions (SEANet) to 25 Hz, a transformer, a last halving of the rate and a quantiser, and the
//! same in reverse.

use antiphon_graph::{Activation::Elu, Bias, Module, Past, Value, Window};
use serde::Deserialize;

use super::{
    MAX_FRAME_SAMPLES,
    layers::{convolution, depthwise_transposed, transposed},
    moshi::Layout,
    product,
    quantiser::Quantiser,
    transformer::{self, Style},
};
use crate::config::{Count, Size};

/// The transformer's rows in a frame.
const FRAME_ROWS: usize = 2;
/// The most channels that a convolution may have.
const MAX_CHANNELS: usize = 1 << 14;

/// The defaults are those of the release.
#[derive(Clone, Deserialize)]
#[serde(default)]
pub struct Config {
    sampling_rate: Size<384_000>,
    num_filters: Size,
    /// In the decoder's order.
    upsampling_ratios: Vec<Count>,
    kernel_size: Count,
    last_kernel_size: Count,
    residual_kernel_size: Count,
    num_residual_layers: Size<4>,
    dilation_growth_rate: Size<4>,
    compress: Count,
    num_quantizers: Count,
    num_semantic_quantizers: Count,
    codebook_size: Size<{ 1 << 16 }>,
    vector_quantization_hidden_dimension: Size<MAX_CHANNELS>,
    audio_channels: usize,
    use_causal_conv: bool,
    use_conv_shortcut: bool,
    pad_mode: String,
    trim_right_ratio: f32,
    #[serde(flatten)]
    transformer: transformer::Config,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            sampling_rate: Size(24_000),
            num_filters: Size(64),
            upsampling_ratios: [8, 6, 5, 4].map(Size).into(),
            kernel_size: Size(7),
            last_kernel_size: Size(3),
            residual_kernel_size: Size(3),
            num_residual_layers: Size(1),
            dilation_growth_rate: Size(2),
            compress: Size(2),
            num_quantizers: Size(32),
            num_semantic_quantizers: Size(1),
            codebook_size: Size(2048),
            vector_quantization_hidden_dimension: Size(256),
            audio_channels: 1,
            use_causal_conv: true,
            use_conv_shortcut: false,
            pad_mode: "constant".into(),
            trim_right_ratio: 1.0,
            transformer: transformer::Config::default(),
        }
    }
}

impl Config {
    pub fn rate(&self) -> u32 {
        self.sampling_rate.0 as u32
    }

    pub fn frame_samples(&self) -> usize {
        product(self.upsampling_ratios.iter().map(|ratio| ratio.0).chain([FRAME_ROWS]))
    }

    pub fn quantiser(&self) -> Quantiser {
        Quantiser {
            codebooks: self.num_quantizers.0,
            semantic: self.num_semantic_quantizers.0,
            entries: self.codebook_size.0,
            dim: self.vector_quantization_hidden_dimension.0,
            width: self.transformer.hidden_size.0,
        }
    }

    /// The channels of the convolutions next to the transformer. They double with each change of rate.
    fn widest(&self) -> usize {
        product(self.upsampling_ratios.iter().map(|_| 2).chain([self.num_filters.0]))
    }

    /// Why it cannot be built, if it cannot.
    pub fn fault(&self) -> Option<String> {
        let is_causal = self.use_causal_conv && self.pad_mode == "constant" && self.trim_right_ratio == 1.0;
        if !is_causal || self.audio_channels != 1 || self.use_conv_shortcut {
            Some("only a mono Mimi with causal, zero-padded convolutions and identity skips is supported".into())
        } else if self.frame_samples() > MAX_FRAME_SAMPLES || self.widest() > MAX_CHANNELS {
            Some(format!("a frame may have {MAX_FRAME_SAMPLES} samples, and a convolution {MAX_CHANNELS} channels"))
        } else if self.compress.0 > self.num_filters.0 {
            Some("compress is above num_filters".into())
        } else {
            self.transformer.fault("gelu")
        }
    }

    /// The residual blocks at one rate, which are the layers from `first` on.
    fn residuals<'b>(&self, layers: &Module<'b>, first: usize, x: Value<'b>) -> Value<'b> {
        (0..self.num_residual_layers.0).fold(x, |x, index| {
            let (block, dilation) =
                (layers.at(first + index).at("block"), self.dilation_growth_rate.0.pow(index as u32));
            let window = Window { dilation, ..Window::new(self.residual_kernel_size.0, 1) };
            let inner = convolution(&block.at(1), x.activate(Elu), x.width() / self.compress.0, window);
            x + convolution(&block.at(3), inner.activate(Elu), x.width(), Window::new(1, 1))
        })
    }

    /// The layers at one rate: its residual blocks, an activation and the convolution that changes the rate.
    fn stage_len(&self) -> usize {
        self.num_residual_layers.0 + 2
    }

    fn last_convolution<'b>(&self, layers: &Module<'b>, x: Value<'b>, width: usize) -> Value<'b> {
        let layer = layers.at(self.upsampling_ratios.len() * self.stage_len() + 2);
        convolution(&layer, x.activate(Elu), width, Window::new(self.last_kernel_size.0, 1))
    }

    pub fn encode<'b>(
        &self,
        mimi: &Module<'b>,
        layout: Layout,
        samples: Value<'b>,
        codebooks: usize,
    ) -> Vec<Value<'b>> {
        let (layers, width) = (mimi.at("encoder.layers"), self.transformer.hidden_size.0);
        let mut x = convolution(&layers.at(0), samples, self.num_filters.0, Window::new(self.kernel_size.0, 1));
        for (stage, &Size(stride)) in self.upsampling_ratios.iter().rev().enumerate() {
            x = self.residuals(&layers, stage * self.stage_len() + 1, x);
            let layer = layers.at((stage + 1) * self.stage_len());
            x = convolution(&layer, x.activate(Elu), 2 * x.width(), Window::new(2 * stride, stride));
        }
        let x = self.last_convolution(&layers, x, width);
        let x = self.transformer.apply(&mimi.at("encoder_transformer"), Style::Mimi(layout), x);
        let window = Window::new(2 * FRAME_ROWS, FRAME_ROWS);
        let latent = mimi.at("downsample.conv").conv1d(x.history(window, Past::Held), width, window, Bias::No);
        self.quantiser().encode(&mimi.at("quantizer"), latent, codebooks)
    }

    pub fn decode<'b>(&self, mimi: &Module<'b>, layout: Layout, codes: Value<'b>) -> Value<'b> {
        let latent = self.quantiser().decode(&mimi.at("quantizer").sensitive(true), codes);
        let x = depthwise_transposed(&mimi.at("upsample"), latent, 2, FRAME_ROWS);
        let x = self.transformer.apply(&mimi.at("decoder_transformer"), Style::Mimi(layout), x);
        // In int8 these would cost 10 dB more than the transformer does.
        let layers = mimi.at("decoder.layers").sensitive(true);
        let mut x = convolution(&layers.at(0), x, self.widest(), Window::new(self.kernel_size.0, 1));
        for (stage, &Size(stride)) in self.upsampling_ratios.iter().enumerate() {
            let layer = stage * self.stage_len() + 2;
            x = transposed(&layers.at(layer), x.activate(Elu), x.width() / 2, 2, stride);
            x = self.residuals(&layers, layer + 1, x);
        }
        self.last_convolution(&layers, x, 1)
    }
}
