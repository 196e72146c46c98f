/// Decoded samples: one equally long vector for each channel.
#[derive(Default)]
pub(crate) struct Block {
    /// In Hz.
    pub rate: u32,
    pub channels: Vec<Vec<f32>>,
}

impl Block {
    /// Samples in each channel.
    pub fn frames(&self) -> usize {
        self.channels.first().map_or(0, Vec::len)
    }

    pub(super) fn seconds(&self) -> f64 {
        self.frames() as f64 / f64::from(self.rate)
    }

    pub(super) fn deinterleave<T: Copy>(
        &mut self,
        samples: &[T],
        channels: usize,
        rate: u32,
        to_f32: impl Fn(T) -> f32,
    ) {
        self.rate = rate;
        self.channels.resize_with(channels, Vec::new);
        for (index, channel) in self.channels.iter_mut().enumerate() {
            channel.clear();
            channel.extend(samples.chunks_exact(channels).map(|frame| to_f32(frame[index])));
        }
    }

    /// Replaces the samples with `frames` of silence in every channel.
    pub(super) fn silence(&mut self, frames: usize) {
        for channel in &mut self.channels {
            channel.clear();
            channel.resize(frames, 0.0);
        }
    }
}
