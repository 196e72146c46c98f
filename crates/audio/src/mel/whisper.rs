use std::f32::consts::LOG10_E;

use super::filterbank::Filterbank;
use super::stft::{Stft, mirrored, periodic_hann};
use crate::SPEECH_RATE;

const WINDOW: usize = 400;
const HOP: usize = 160;
const LEAST_POWER: f32 = 1e-10;
/// Power is raised to at least this fraction of the spectrogram's peak: 80 dB below it.
const DYNAMIC_RANGE: f32 = 1e-8;

/// Whisper's log-mel spectrogram of 16 kHz audio, as transformers' `WhisperFeatureExtractor` computes it.
pub struct LogMel {
    stft: Stft,
    filterbank: Filterbank,
}

impl LogMel {
    /// The front end with `bins` mel bins: 80, or 128 from large-v3 on.
    pub fn whisper(bins: usize) -> Self {
        Self { stft: Stft::new(periodic_hann(WINDOW)), filterbank: Filterbank::slaney(bins, WINDOW, SPEECH_RATE) }
    }

    /// Appends `frames` rows of bins to `out`, for `samples` zero-padded or cut to `frames * 160`.
    pub fn compute(&mut self, samples: &[f32], frames: usize, out: &mut Vec<f32>) {
        let padded_len = frames * HOP;
        let samples = &samples[..samples.len().min(padded_len)];
        let (start, len) = (out.len(), frames * self.filterbank.count());
        out.reserve(len);

        // Frame `n` is centred on sample `n * HOP`; later frames than these see only padding.
        let sounding_frames = frames.min((samples.len() + WINDOW / 2).div_ceil(HOP));
        for centre in (0..sounding_frames).map(|frame| frame * HOP) {
            let inside = centre.checked_sub(WINDOW / 2).and_then(|first| samples.get(first..first + WINDOW));
            let power = match inside {
                Some(frame) => self.stft.power(frame),
                None => self.stft.power(&mirrored::<WINDOW>(samples, padded_len, centre, WINDOW / 2)),
            };
            out.extend(self.filterbank.apply(power));
        }

        let sounding = &mut out[start..];
        let peak = sounding.iter().copied().fold(0.0, f32::max);
        let floor = f32::max(peak * DYNAMIC_RANGE, LEAST_POWER);
        let scale = |power: f32| (power.max(floor).ln() * LOG10_E + 4.0) / 4.0;
        sounding.iter_mut().for_each(|value| *value = scale(*value));
        out.resize(start + len, scale(0.0));
    }
}
