use super::filterbank::Filterbank;
use super::stft::{Stft, mirrored, periodic_hann};

const WINDOW: usize = 1024;
/// Added to the power before its square root is taken.
const POWER_OFFSET: f32 = 1e-9;
const LEAST_MAGNITUDE: f32 = 1e-5;

/// The log-mel spectrogram of magnitudes that Qwen3-TTS's speaker encoder takes.
pub struct SpeakerMel {
    stft: Stft,
    filterbank: Filterbank,
}

impl Default for SpeakerMel {
    fn default() -> Self {
        Self { stft: Stft::new(periodic_hann(WINDOW)), filterbank: Filterbank::slaney(Self::BINS, WINDOW, Self::RATE) }
    }
}

impl SpeakerMel {
    /// The sample rate that it works at, in Hz.
    pub const RATE: u32 = 24_000;
    /// The values in a row.
    pub const BINS: usize = 128;
    /// The samples for each row.
    pub const HOP: usize = 256;

    /// A row for each whole hop of `samples`, centred on that hop.
    pub fn compute(&mut self, samples: &[f32]) -> Vec<f32> {
        let (mut rows, mut magnitudes) = (Vec::new(), Vec::new());
        for start in (0..samples.len() / Self::HOP).map(|row| row * Self::HOP) {
            let frame: [f32; WINDOW] = mirrored(samples, samples.len(), start, (WINDOW - Self::HOP) / 2);
            magnitudes.clear();
            magnitudes.extend(self.stft.power(&frame).iter().map(|power| (power + POWER_OFFSET).sqrt()));
            rows.extend(self.filterbank.apply(&magnitudes).map(|bin| bin.max(LEAST_MAGNITUDE).ln()));
        }
        rows
    }
}
