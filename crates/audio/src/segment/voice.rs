//! Groups active frames into bursts and keeps those that are speech.

use std::ops::Range;

use earshot::Detector;

use super::activity::{Activity, ActivityDetector, FIRST_FRAME, FRAME};
use super::tape::Tape;
use super::{SECOND, energy};

/// Quiet samples that end a burst. Smoothing widens each burst, so this is a pause of about 0.15 s.
pub(super) const PAUSE: usize = 7 * FRAME;
/// A burst is judged once it is this long, so that unbroken speech does not pile up.
const LONGEST_BURST: usize = 2 * SECOND;
/// A burst that follows speech within this many samples is more of it, such as a final consonant.
const CONTINUATION: usize = SECOND * 3 / 10;
/// Clear frames that a burst needs to start speech: more than a chance peak of noise gives.
const CLEAR_FRAMES: usize = 3;
/// Samples before a burst that the network hears first.
pub(super) const WARM_UP: usize = 8 * FRAME;
/// The RMS level at which the network hears a burst's loudest frame.
const LISTENING_LEVEL: f32 = 0.1;
/// The network's score for a voice, and how many frames must reach it.
const VOICE_SCORE: f32 = 0.5;
const VOICE_FRAMES: usize = 3;
/// The fraction by which the energy of a beep's frames may differ.
const BEEP_RIPPLE: f32 = 0.08;
/// How many times the energy next to it a beep has.
const BEEP_RISE: f32 = 10.0;

pub(super) struct VoiceDetector {
    activity: ActivityDetector,
    network: Box<Detector>,
    verdicts: Vec<Activity>,
    /// The first sample of the next frame to be judged.
    position: usize,
    burst: Option<Burst>,
    speech_end: Option<usize>,
}

struct Burst {
    samples: Range<usize>,
    clear_frames: usize,
}

impl VoiceDetector {
    pub fn new() -> Self {
        Self {
            activity: ActivityDetector::new(),
            network: Detector::default_boxed(),
            verdicts: Vec::new(),
            position: FIRST_FRAME,
            burst: None,
            speech_end: None,
        }
    }

    /// The speech that the new part of `tape` settles, in order. Ranges less than [`PAUSE`] apart belong together.
    pub fn advance(&mut self, tape: &Tape, is_end: bool) -> Vec<Range<usize>> {
        let mut speech = Vec::new();
        let mut verdicts = std::mem::take(&mut self.verdicts);
        self.activity.advance(tape, is_end, &mut verdicts);
        for activity in verdicts.drain(..) {
            let frame = self.position..self.position + FRAME;
            self.position = frame.end;
            if activity != Activity::Background {
                let burst = self.burst.get_or_insert(Burst { samples: frame, clear_frames: 0 });
                burst.samples.end = self.position;
                burst.clear_frames += usize::from(activity == Activity::Clear);
            }
            let is_over =
                |Burst { samples, .. }: &Burst| self.position - samples.end >= PAUSE || samples.len() >= LONGEST_BURST;
            if self.burst.as_ref().is_some_and(is_over) {
                speech.extend(self.judge_burst(tape));
            }
        }
        self.verdicts = verdicts;
        if is_end {
            speech.extend(self.judge_burst(tape));
        }
        speech
    }

    /// All speech that starts before this sample has been reported.
    pub fn settled(&self) -> usize {
        self.burst.as_ref().map_or(self.position, |burst| burst.samples.start)
    }

    fn judge_burst(&mut self, tape: &Tape) -> Option<Range<usize>> {
        let Burst { samples, clear_frames } = self.burst.take()?;
        let is_speech = if self.speech_end.is_some_and(|end| samples.start - end < CONTINUATION) {
            clear_frames > 0
        } else {
            let heard = tape.get(samples.start.saturating_sub(WARM_UP)..samples.end + FRAME);
            clear_frames >= CLEAR_FRAMES && !is_beep(tape, &samples) && self.hears_voice(heard)
        };
        is_speech.then(|| {
            self.speech_end = Some(samples.end);
            samples
        })
    }

    fn hears_voice(&mut self, samples: &[f32]) -> bool {
        let (frames, _) = samples.as_chunks::<FRAME>();
        // Each frame is taken about its mean, so that a constant offset does not pass for loudness.
        let mean = |frame: &[f32]| frame.iter().sum::<f32>() / frame.len() as f32;
        let variance = |frame: &[f32; FRAME]| {
            let offset = mean(frame);
            mean(&frame.map(|sample| (sample - offset).powi(2)))
        };
        let gain = LISTENING_LEVEL / frames.iter().map(variance).fold(f32::MIN_POSITIVE, f32::max).sqrt();
        let offset = mean(samples);
        self.network.reset();
        let scores = frames
            .iter()
            .map(|frame| self.network.predict_i16(&frame.map(|sample| ((sample - offset) * gain * 32_768.0) as i16)));
        scores.filter(|&score| score >= VOICE_SCORE).nth(VOICE_FRAMES - 1).is_some()
    }
}

/// Whether a burst rises out of quiet and holds one level. The network takes a beep for a vowel.
fn is_beep(tape: &Tape, burst: &Range<usize>) -> bool {
    // Enough periods of a low tone for its energy to be steady.
    const STEP: usize = 2 * FRAME;
    let mut energies: Vec<f32> = tape.get(burst.clone()).chunks_exact(STEP).map(energy).collect();
    energies.sort_by(f32::total_cmp);
    let Some(&median) = energies.get(energies.len() / 2) else { return false };
    let level = energies.iter().filter(|&&energy| (energy - median).abs() < BEEP_RIPPLE * median).count();
    let surroundings = tape.get(burst.start.saturating_sub(STEP)..burst.end + STEP);
    let rises = surroundings.chunks_exact(STEP).any(|step| BEEP_RISE * energy(step) < median);
    rises && level >= 4 && 5 * level >= 3 * energies.len()
}
