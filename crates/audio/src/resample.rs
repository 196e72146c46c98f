//! Streaming windowed-sinc resampling, applied by FFT.

use std::ops::RangeInclusive;

use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler as _, WindowFunction};

use crate::Error;

/// Accepted sample rates, in Hz. Rates with no common factor need a block of two seconds, so the top bounds memory.
pub(crate) const RATES: RangeInclusive<u32> = 2_000..=384_000;

/// The least length of the filter, in samples at the lower rate: flat to 95% of the Nyquist frequency.
const FILTER_LEN: usize = 512;

pub(crate) fn check_rate(rate: u32) -> Result<(), Error> {
    if RATES.contains(&rate) { Ok(()) } else { Err(Error::SampleRate(rate)) }
}

/// Output sample `n` lies at time `n / to`: the filter's delay is removed.
pub(crate) struct Resampler {
    from: u32,
    to: u32,
    /// `None` at equal rates.
    filter: Option<Fft<f32>>,
    /// Input that does not fill a block yet.
    pending: Vec<f32>,
    delay_left: usize,
    samples_in: u64,
    samples_out: u64,
}

impl Resampler {
    pub fn new(from: u32, to: u32) -> Result<Self, Error> {
        check_rate(from)?;
        check_rate(to)?;
        let filter = (from != to).then(|| {
            // The delay is half a block, so blocks of even length at both rates make it a whole number of samples.
            let common = greatest_common_divisor(from, to);
            let periods = FILTER_LEN.div_ceil((from.min(to) / common) as usize).next_power_of_two().max(2);
            let block = periods * (from / common) as usize;
            Fft::new_custom(from as usize, to as usize, block, 1, 1, WindowFunction::BlackmanHarris2, FixedSync::Both)
                .expect("the rates and the block are not zero")
        });
        let delay_left = filter.as_ref().map_or(0, Fft::output_delay);
        Ok(Self { from, to, filter, pending: Vec::new(), delay_left, samples_in: 0, samples_out: 0 })
    }

    pub fn input_rate(&self) -> u32 {
        self.from
    }

    /// Appends to `out` as much output as `samples` completes.
    pub fn push(&mut self, samples: &[f32], out: &mut Vec<f32>) {
        let Some(filter) = &mut self.filter else {
            return out.extend_from_slice(samples);
        };
        self.samples_in += samples.len() as u64;
        self.pending.extend_from_slice(samples);
        let (block_in, block_out) = (filter.input_frames_next(), filter.output_frames_next());
        for block in self.pending.chunks_exact(block_in) {
            let start = out.len();
            out.resize(start + block_out, 0.0);
            let input = InterleavedSlice::new(block, 1, block_in).expect("one block");
            let mut output = InterleavedSlice::new_mut(&mut out[start..], 1, block_out).expect("one block");
            filter.process_into_buffer(&input, &mut output, None).expect("the filter chose both sizes");
            let delay = std::mem::take(&mut self.delay_left);
            out.drain(start..start + delay);
            self.samples_out += (block_out - delay) as u64;
        }
        self.pending.drain(..self.pending.len() / block_in * block_in);
    }

    /// Appends the rest, so that the output lasts as long as the input.
    pub fn finish(mut self, out: &mut Vec<f32>) {
        let total = (self.samples_in * u64::from(self.to)).div_ceil(u64::from(self.from));
        let end = out.len() + (total - self.samples_out) as usize;
        while out.len() < end {
            self.push(&[0.0; FILTER_LEN], out);
        }
        out.truncate(end);
    }
}

fn greatest_common_divisor(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
