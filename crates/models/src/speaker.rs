//! Qwen3-TTS's speaker encoder, which sums up a voice in one vector: ECAPA-TDNN without batch norm.

use std::path::Path;

use antiphon_audio::SpeakerMel;
use antiphon_graph::{Activation, Builder, Graph, Matrix, Module, ProgramId, Value, Window};
use antiphon_weights::{Checkpoint, Tensor, read_json};
use serde::Deserialize;

use crate::{
    CONFIG_FILE, Error,
    config::{Count, Size, unsupported},
};

const LEAST_VARIANCE: f32 = 1e-12;
const POINT: Window = Window::new(1, 1);

type Width = Size<{ 1 << 14 }>;

#[derive(Deserialize)]
struct ModelConfig {
    speaker_encoder_config: Config,
}

/// Each list has an item for the first layer, for each block, and for the layer that joins the blocks' results.
#[derive(Deserialize)]
#[serde(default)]
struct Config {
    enc_dim: Width,
    enc_channels: Vec<Width>,
    enc_kernel_sizes: Vec<Size<31>>,
    enc_dilations: Vec<Size<32>>,
    enc_attention_channels: Width,
    enc_res2net_scale: Count,
    enc_se_channels: Width,
    mel_dim: usize,
    sample_rate: u32,
}

/// The releases give only `enc_dim` and `sample_rate`.
impl Default for Config {
    fn default() -> Self {
        Self {
            enc_dim: Size(1024),
            enc_channels: [512, 512, 512, 512, 1536].map(Size).into(),
            enc_kernel_sizes: [5, 3, 3, 3, 1].map(Size).into(),
            enc_dilations: [1, 2, 3, 4, 1].map(Size).into(),
            enc_attention_channels: Size(128),
            enc_res2net_scale: Size(8),
            enc_se_channels: Size(128),
            mel_dim: SpeakerMel::BINS,
            sample_rate: SpeakerMel::RATE,
        }
    }
}

impl Config {
    fn windows(&self) -> Vec<Window> {
        let pairs = self.enc_kernel_sizes.iter().zip(&self.enc_dilations);
        pairs.map(|(taps, dilation)| Window { dilation: dilation.0, ..Window::new(taps.0, 1) }).collect()
    }

    fn is_supported(&self) -> bool {
        let (layers, channels) = (self.enc_channels.len(), &self.enc_channels);
        (3..=16).contains(&layers)
            && [self.enc_kernel_sizes.len(), self.enc_dilations.len()] == [layers; 2]
            && self.enc_kernel_sizes.iter().all(|taps| taps.0 % 2 == 1)
            && channels[..layers - 1].iter().all(|width| width.0 == channels[0].0)
            && channels[0].0.is_multiple_of(self.enc_res2net_scale.0)
            && (self.mel_dim, self.sample_rate) == (SpeakerMel::BINS, SpeakerMel::RATE)
    }

    /// Res2Net between two pointwise layers, and then squeeze and excitation.
    fn block<'b>(&self, module: &Module<'b>, x: Value<'b>, window: Window) -> Value<'b> {
        let (width, chunk_width) = (x.width(), x.width() / self.enc_res2net_scale.0);
        let inner = time_delay(&module.at("tdnn1"), &[x], width, POINT);
        let chunk = |index| inner.channels(index * chunk_width..(index + 1) * chunk_width);
        let mut chunks = vec![chunk(0)];
        for index in 1..self.enc_res2net_scale.0 {
            let input = if index == 1 { chunk(index) } else { chunk(index) + chunks[index - 1] };
            chunks.push(time_delay(&module.at("res2net_block.blocks").at(index - 1), &[input], chunk_width, window));
        }
        let inner = time_delay(&module.at("tdnn2"), &chunks, width, POINT);
        let mean = inner.pool(None, LEAST_VARIANCE).halves().0;
        let squeezed = convolve(&module.at("se_block.conv1"), &[mean], self.enc_se_channels.0, POINT);
        let gate = convolve(&module.at("se_block.conv2"), &[squeezed.activate(Activation::Relu)], width, POINT);
        x + inner * gate.activate(Activation::Sigmoid).broadcast(inner)
    }

    fn embed<'b>(&self, module: &Module<'b>, features: Value<'b>) -> Value<'b> {
        let (windows, last) = (self.windows(), self.enc_channels.len() - 1);
        let mut results = vec![time_delay(&module.at("blocks.0"), &[features], self.enc_channels[0].0, windows[0])];
        for index in 1..last {
            results.push(self.block(&module.at("blocks").at(index), results[index - 1], windows[index]));
        }
        let x = time_delay(&module.at("mfa"), &results[1..], self.enc_channels[last].0, windows[last]);

        let context = [x, x.pool(None, LEAST_VARIANCE).broadcast(x)];
        let hidden = time_delay(&module.at("asp.tdnn"), &context, self.enc_attention_channels.0, POINT);
        let scores = convolve(&module.at("asp.conv"), &[hidden.activate(Activation::Tanh)], x.width(), POINT);
        convolve(&module.at("fc"), &[x.pool(Some(scores), LEAST_VARIANCE)], self.enc_dim.0, POINT)
    }
}

/// `nn.Conv1d` over `parts` side by side, mirrored at both ends so that it keeps their length.
fn convolve<'b>(module: &Module<'b>, parts: &[Value<'b>], width: usize, window: Window) -> Value<'b> {
    let (inputs, taps) = (parts.iter().map(|part| part.width()).sum(), window.taps);
    let weight = module.tensor("weight", &[width, inputs, taps]);
    let (mut bias, mut first) = (Some(module.tensor("bias", &[width])), 0);
    let products = parts.iter().map(|&part| {
        let (weight, name) = (weight.clone(), format!("{} from channel {first}", weight.name()));
        let columns = Tensor::from_rows(&name, &[width, part.width(), taps], move |row, out| {
            weight.read((row * inputs + first) * taps, out);
        });
        first += part.width();
        let rows = if taps == 1 { part } else { part.mirror(window.span() / 2).window(window) };
        module.product(rows, Matrix::new(columns), bias.take())
    });
    products.reduce(|sum, product| sum + product).expect("there is a part")
}

fn time_delay<'b>(module: &Module<'b>, parts: &[Value<'b>], width: usize, window: Window) -> Value<'b> {
    convolve(&module.at("conv"), parts, width, window).activate(Activation::Relu)
}

/// A model that turns a recording into a vector for its voice.
pub struct SpeakerEncoder {
    /// Its ops and weights.
    pub graph: Graph,
    /// From the [features](Self::features) of a whole recording to one row.
    pub program: ProgramId,
    /// The channels of that row.
    pub width: usize,
    /// The channels of each row of features.
    pub bins: usize,
    /// Samples per second.
    pub rate: u32,
    /// The shortest recording that it takes.
    pub least_samples: usize,
}

impl SpeakerEncoder {
    /// Describes the speaker encoder of the Qwen3-TTS Base model in `folder`, over the weights of `checkpoint`.
    pub fn describe(folder: &Path, checkpoint: &Checkpoint) -> Result<Self, Error> {
        let config = read_json::<ModelConfig>(&folder.join(CONFIG_FILE))?.speaker_encoder_config;
        if !config.is_supported() {
            return Err(unsupported(folder, "the sizes in speaker_encoder_config do not fit together".into()));
        }
        let builder = Builder::new(checkpoint);
        let vector = config.embed(&builder.root().at("speaker_encoder"), builder.input(config.mel_dim));
        let program = builder.program("speaker", &[vector]);
        let mirrored = config.windows().iter().map(|window| window.span() / 2).fold(1, usize::max);
        Ok(Self {
            graph: builder.finish()?,
            program,
            width: config.enc_dim.0,
            bins: config.mel_dim,
            rate: config.sample_rate,
            least_samples: (mirrored + 1) * SpeakerMel::HOP,
        })
    }

    /// The input rows for a recording.
    pub fn features(&self, samples: &[f32]) -> Vec<f32> {
        SpeakerMel::default().compute(samples)
    }
}
