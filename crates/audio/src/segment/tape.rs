use std::ops::Range;

/// The recent part of a stream, addressed by sample numbers counted from its start.
#[derive(Default)]
pub(super) struct Tape {
    start: usize,
    samples: Vec<f32>,
}

impl Tape {
    /// The number of samples ever pushed.
    pub fn end(&self) -> usize {
        self.start + self.samples.len()
    }

    pub fn push(&mut self, samples: &[f32]) {
        self.samples.extend(samples.iter().map(|&sample| if sample.is_finite() { sample } else { 0.0 }));
    }

    /// The part of `range` that has been pushed. None of it may have been released.
    pub fn get(&self, range: Range<usize>) -> &[f32] {
        &self.samples[range.start.min(self.end()) - self.start..range.end.min(self.end()) - self.start]
    }

    /// Allows the samples before `position` to be dropped. That waits until they are half, so the cost is linear.
    pub fn release(&mut self, position: usize) {
        let unused = position.min(self.end()).saturating_sub(self.start);
        if unused > self.samples.len() / 2 {
            self.samples.drain(..unused);
            self.start += unused;
        }
    }
}
