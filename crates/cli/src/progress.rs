//! Progress on standard error: a bar on a terminal, and otherwise a line now and then.

use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

use antiphon::Download;
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

use crate::log;

/// Quicker work shows nothing.
const QUIET_START: Duration = Duration::from_millis(500);
const LINE_INTERVAL: Duration = Duration::from_secs(10);
const STEPS: u64 = 10_000;

pub struct Progress {
    bar: ProgressBar,
    start: Instant,
    last_line: Instant,
}

impl Progress {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("{bar:24} {percent:>3}% {eta:>4} left  {wide_msg}");
        let bar =
            ProgressBar::new(STEPS).with_style(style.expect("a valid template")).with_finish(ProgressFinish::AndClear);
        Self { bar, start: Instant::now(), last_line: Instant::now() }
    }

    /// Shows that `fraction` of the work is done.
    pub fn set(&mut self, fraction: f64, message: impl FnOnce() -> String) {
        if !self.bar.is_hidden() && self.start.elapsed() > QUIET_START {
            self.bar.set_position((fraction * STEPS as f64) as u64);
            self.bar.set_message(message());
        } else if self.last_line.elapsed() > LINE_INTERVAL {
            self.last_line = Instant::now();
            log(format_args!("{:3.0}% {}", fraction * 100.0, message()));
        }
    }

    /// Keeps the bar out of the way of what `write` prints.
    pub fn suspend<R>(&self, write: impl FnOnce() -> R) -> R {
        if self.start.elapsed() > QUIET_START { self.bar.suspend(write) } else { write() }
    }
}

/// Shows each file's download in turn.
pub fn downloads() -> impl Fn(Download) + Send + Sync {
    let current = Mutex::new(None);
    move |Download { file, done, total, .. }| {
        let Ok(mut current) = current.lock() else { return };
        let message = || format!("downloading {file} ({})", HumanBytes(total));
        current.get_or_insert_with(Progress::new).set(done as f64 / total.max(1) as f64, message);
        if done >= total {
            *current = None;
        }
    }
}
