//! `antiphon bench`: each job on the path that users run, warm.

pub mod chat;
pub mod codec;
pub mod speak;
pub mod transcribe;

use std::time::{Duration, Instant};

use anyhow::Result;

const MEASURING_TIME: Duration = Duration::from_secs(3);

/// How long each run of some work took, from the fastest.
struct Times(Vec<Duration>);

impl Times {
    /// Repeats `pass` for `runs` times, or else for as many as start within a few seconds.
    fn measure(runs: Option<usize>, mut pass: impl FnMut() -> Result<Duration>) -> Result<Self> {
        let (start, mut times) = (Instant::now(), vec![pass()?]);
        while runs.map_or(start.elapsed() < MEASURING_TIME, |runs| times.len() < runs) {
            times.push(pass()?);
        }
        times.sort();
        Ok(Self(times))
    }

    fn median(&self) -> Duration {
        (self.0[(self.runs() - 1) / 2] + self.0[self.runs() / 2]) / 2
    }

    fn min(&self) -> Duration {
        self.0[0]
    }

    fn runs(&self) -> usize {
        self.0.len()
    }
}
