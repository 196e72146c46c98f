//! Synthetic sounds at 16 kHz.

use std::f64::consts::TAU;

use crate::support::{SECOND, rms};

pub fn silence(seconds: usize) -> Vec<f32> {
    vec![0.0; seconds * SECOND]
}

pub fn scaled(samples: &[f32], gain: f32) -> Vec<f32> {
    samples.iter().map(|sample| sample * gain).collect()
}

pub fn as_16_bit(samples: &[f32]) -> Vec<f32> {
    samples.iter().map(|sample| (sample * 32_768.0).round() / 32_768.0).collect()
}

/// `speech` plus `background`, which is `snr_db` quieter.
pub fn mixed(speech: &[f32], background: &[f32], snr_db: f32) -> Vec<f32> {
    let gain = rms(speech) / rms(background) * 10f32.powf(-snr_db / 20.0);
    speech.iter().zip(background).map(|(speech, background)| speech + gain * background).collect()
}

/// Noise of unit RMS through a one-pole low-pass filter: white at a `pole` of 0, a rumble near 1.
pub fn noise(len: usize, pole: f32) -> Vec<f32> {
    let (mut rng, mut state) = (fastrand::Rng::with_seed(1), 0.0);
    let next = |_| {
        state = pole * state + rng.f32() - 0.5;
        state
    };
    let samples: Vec<f32> = (0..len).map(next).collect();
    scaled(&samples, 1.0 / rms(&samples))
}

/// A tone whose harmonic `k` has amplitude `1 / k`.
pub fn tone(len: usize, hz: f64, harmonics: u32) -> Vec<f32> {
    let sample = |n: usize| {
        let phase = TAU * hz * n as f64 / SECOND as f64;
        (1..=harmonics).map(f64::from).map(|k| (phase * k).sin() / k).sum::<f64>() as f32
    };
    (0..len).map(sample).collect()
}

/// Plucked notes, four a second.
pub fn music(len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(2);
    let notes = std::iter::repeat_with(|| tone(SECOND / 4, 110.0 * 2f64.powf(f64::from(rng.u8(..24)) / 12.0), 6));
    let decay = |(n, sample): (usize, f32)| sample * (-8.0 * n as f32 / SECOND as f32).exp();
    notes.flat_map(|note| note.into_iter().enumerate().map(decay)).take(len).collect()
}

/// A one-pole high-pass filter at about 130 Hz, which takes out the thumps of breath on a microphone.
pub fn without_rumble(samples: &[f32]) -> Vec<f32> {
    let mut low = 0.0;
    let next = |sample: &f32| {
        low += 0.05 * (sample - low);
        sample - low
    };
    samples.iter().map(next).collect()
}
