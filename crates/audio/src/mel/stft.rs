use std::f64::consts::TAU;
use std::sync::Arc;

use realfft::num_complex::Complex32;
use realfft::{RealFftPlanner, RealToComplex};

/// One step of a short-time Fourier transform. Front ends differ in how they pad and frame, so that is left to them.
pub(crate) struct Stft {
    window: Vec<f32>,
    fft: Arc<dyn RealToComplex<f32>>,
    windowed: Vec<f32>,
    spectrum: Vec<Complex32>,
    scratch: Vec<Complex32>,
    power: Vec<f32>,
}

impl Stft {
    /// The transform is as long as `window`; pad a shorter window with zeros.
    pub fn new(window: Vec<f32>) -> Self {
        let fft = RealFftPlanner::new().plan_fft_forward(window.len());
        let (windowed, spectrum, scratch) = (fft.make_input_vec(), fft.make_output_vec(), fft.make_scratch_vec());
        Self { window, power: vec![0.0; spectrum.len()], fft, windowed, spectrum, scratch }
    }

    /// The squared magnitudes, from 0 Hz to the Nyquist frequency, of a frame as long as the window.
    pub fn power(&mut self, frame: &[f32]) -> &[f32] {
        debug_assert_eq!(frame.len(), self.window.len());
        for ((windowed, sample), weight) in self.windowed.iter_mut().zip(frame).zip(&self.window) {
            *windowed = sample * weight;
        }
        self.fft
            .process_with_scratch(&mut self.windowed, &mut self.spectrum, &mut self.scratch)
            .expect("the plan made the buffers");
        self.power.iter_mut().zip(&self.spectrum).for_each(|(power, bin)| *power = bin.norm_sqr());
        &self.power
    }
}

pub(crate) fn periodic_hann(len: usize) -> Vec<f32> {
    (0..len).map(|n| (0.5 - 0.5 * (TAU * n as f64 / len as f64).cos()) as f32).collect()
}

/// The frame that starts `lead` before sample `at`, of `samples` zero-padded to `len` and then mirrored at both ends.
pub(crate) fn mirrored<const WINDOW: usize>(samples: &[f32], len: usize, at: usize, lead: usize) -> [f32; WINDOW] {
    let last = len - 1;
    std::array::from_fn(|offset| {
        let index = (at + offset).abs_diff(lead);
        samples.get(last.abs_diff(last.abs_diff(index))).copied().unwrap_or(0.0)
    })
}
