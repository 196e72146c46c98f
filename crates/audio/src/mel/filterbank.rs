/// Slaney's scale is linear up to this frequency, in Hz, and logarithmic above it.
const KNEE_HZ: f64 = 1000.0;
const KNEE_MEL: f64 = 15.0;
/// Above the knee, 27 mels multiply the frequency by 6.4.
const MELS_PER_STEP: f64 = 27.0;
const STEP: f64 = 6.4;

/// Triangular filters over a spectrum, each stored without its zeros.
pub(crate) struct Filterbank {
    filters: Vec<Filter>,
}

struct Filter {
    first_bin: usize,
    weights: Vec<f32>,
}

impl Filterbank {
    /// Filters of unit area, evenly spaced on Slaney's mel scale from 0 Hz to the Nyquist frequency.
    pub fn slaney(count: usize, fft_len: usize, rate: u32) -> Self {
        let rate = f64::from(rate);
        let corner = |index: usize| to_hz(to_mel(rate / 2.0) * index as f64 / (count + 1) as f64);
        let filter = |index: usize| {
            let (low, peak, high) = (corner(index), corner(index + 1), corner(index + 2));
            let weight = |bin: usize| {
                let hz = bin as f64 * rate / fft_len as f64;
                (f64::min((hz - low) / (peak - low), (high - hz) / (high - peak)) * 2.0 / (high - low)) as f32
            };
            let first_bin = (0..=fft_len / 2).find(|&bin| weight(bin) > 0.0).unwrap_or(0);
            let weights = (first_bin..=fft_len / 2).map(weight).take_while(|&weight| weight > 0.0).collect();
            Filter { first_bin, weights }
        };
        Self { filters: (0..count).map(filter).collect() }
    }

    pub fn count(&self) -> usize {
        self.filters.len()
    }

    /// The output of each filter in turn.
    pub fn apply(&self, spectrum: &[f32]) -> impl Iterator<Item = f32> {
        self.filters.iter().map(|filter| {
            filter.weights.iter().zip(&spectrum[filter.first_bin..]).map(|(weight, bin)| weight * bin).sum()
        })
    }
}

fn to_mel(hz: f64) -> f64 {
    if hz < KNEE_HZ { hz * KNEE_MEL / KNEE_HZ } else { KNEE_MEL + MELS_PER_STEP * (hz / KNEE_HZ).log(STEP) }
}

fn to_hz(mel: f64) -> f64 {
    if mel < KNEE_MEL { mel * KNEE_HZ / KNEE_MEL } else { KNEE_HZ * STEP.powf((mel - KNEE_MEL) / MELS_PER_STEP) }
}
