//! Channels to mono: their mean, with any channel that is wired backwards turned over so that it does not cancel.

/// Seconds over which a channel's correlation is measured.
const MEMORY_S: f32 = 1.0;
/// The correlation at which a channel changes polarity. Wide stereo and separate speakers stay well above it.
const OPPOSITE: f32 = -0.7;

#[derive(Default)]
pub(crate) struct Downmix {
    /// One for each channel after the first.
    polarities: Vec<Polarity>,
}

/// Decaying sums that compare a channel with the mix of those before it.
#[derive(Clone, Default)]
struct Polarity {
    inverted: bool,
    product: f32,
    channel_energy: f32,
    mix_energy: f32,
}

impl Downmix {
    /// Mixes `channels`, which are equally long and at least one, into the first.
    pub fn mix<'a>(&mut self, channels: &'a mut [Vec<f32>], rate: u32) -> &'a [f32] {
        let scale = 1.0 / channels.len() as f32;
        let (mix, others) = channels.split_first_mut().expect("at least one channel");
        let decay = (-(mix.len() as f32) / (rate as f32 * MEMORY_S)).exp();
        self.polarities.resize(others.len(), Polarity::default());
        for (channel, polarity) in others.iter().zip(&mut self.polarities) {
            let sign = polarity.update(channel, mix, decay);
            mix.iter_mut().zip(channel).for_each(|(sum, sample)| *sum += sign * sample);
        }
        mix.iter_mut().for_each(|sum| *sum *= scale);
        mix
    }
}

impl Polarity {
    /// The sign for this block, judged with the block included so that a first word is not lost.
    fn update(&mut self, channel: &[f32], mix: &[f32], decay: f32) -> f32 {
        self.product = self.product * decay + dot(channel, mix);
        self.channel_energy = self.channel_energy * decay + dot(channel, channel);
        self.mix_energy = self.mix_energy * decay + dot(mix, mix);
        let correlation = self.product / (self.channel_energy.sqrt() * self.mix_energy.sqrt() + 1e-12);
        self.inverted = correlation < if self.inverted { 0.0 } else { OPPOSITE };
        if self.inverted { -1.0 } else { 1.0 }
    }
}

/// Eight running sums, which the compiler may keep in vector registers; one sum it may not reorder.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let sums = a.iter().zip(b).fold([0.0; 8], |sums, (a, b)| std::array::from_fn(|i| sums[i] + a[i] * b[i]));
    sums.iter().sum::<f32>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}
