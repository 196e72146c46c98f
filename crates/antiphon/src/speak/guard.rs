//! Ends speech that the model does not.
//!
//! A model that misses its end goes silent or babbles. Silence is caught soon, by the sound itself. That lets the
//! limit on length, which is all that catches babble, lie beyond the slowest real speech.

use antiphon_text::spoken_length;

use super::{Cut, sample::loudness};

/// In letters a second: about 45 words a minute, where ordinary speech has 160.
const SLOWEST_PACE: f64 = 4.0;
/// Allowed beyond that pace, for a breath, a laugh or a drawn-out word.
const SPARE_SECONDS: f64 = 5.0;
/// No pause inside a sentence is as long.
const SILENT_SECONDS: f64 = 3.0;
/// 54 dB below full scale. Whispering is 15 dB above it.
const SILENCE: f32 = 0.002;

/// Watches one piece.
pub(super) struct Guard {
    pub most_frames: usize,
    most_silent_frames: usize,
    silent_frames: usize,
}

impl Guard {
    pub fn new(text: &str, frames_per_second: f64) -> Self {
        let frames = |seconds: f64| (seconds * frames_per_second).ceil() as usize;
        Self {
            most_frames: frames(SPARE_SECONDS + spoken_length(text) as f64 / SLOWEST_PACE),
            most_silent_frames: frames(SILENT_SECONDS),
            silent_frames: 0,
        }
    }

    pub fn hear(&mut self, frame: &[f32]) {
        self.silent_frames = if loudness(frame) < SILENCE { self.silent_frames + 1 } else { 0 };
    }

    /// Why a piece that has this many frames should have no more.
    pub fn verdict(&self, frames: usize) -> Option<Cut> {
        let silent = (self.silent_frames >= self.most_silent_frames).then_some(Cut::Silent);
        silent.or((frames >= self.most_frames).then_some(Cut::TooLong))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The frame at which speech of `text` is cut, if its frames have these levels in turn, for ever.
    fn cut(text: &str, levels: &[f32]) -> (usize, Cut) {
        let mut guard = Guard::new(text, 12.5);
        let hear = |(frames, &level)| {
            guard.hear(&[level; 8]);
            Some((frames, guard.verdict(frames)?))
        };
        (1..).zip(levels.iter().cycle()).find_map(hear).unwrap()
    }

    #[test]
    fn slow_quiet_speech_with_long_pauses_has_time_to_finish() {
        let whisper_and_pause = [[0.005; 5].as_slice(), &[0.0; 30]].concat();
        // Each with the seconds that it takes at a third of the usual pace.
        for (text, seconds) in
            [("Breathe in, and slowly let it go.", 8), ("$1,234.50", 12), ("今天天气很好，我们去公园。", 9)]
        {
            let (frames, reason) = cut(text, &whisper_and_pause);
            assert!(frames * 2 > seconds * 25 && reason == Cut::TooLong, "{text}: {frames}");
        }
    }

    #[test]
    fn silence_ends_sooner_than_babble() {
        assert_eq!(cut("x", &[0.1]), (66, Cut::TooLong));
        assert_eq!(
            cut("A sentence of the usual length.", &[[0.1; 20].as_slice(), &[0.0005; 500]].concat()),
            (58, Cut::Silent)
        );
    }
}
