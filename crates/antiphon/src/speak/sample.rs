//! Readies a recording to be a voice's sample.
//!
//! A model goes on from where its sample stops. One that stops inside a word would have that word finished at the
//! start of the new speech, so every sample is made to end in silence, and if possible between words.

use std::ops::Range;

use crate::Error;

/// Loudness is measured in windows, and the lengths below count them.
const WINDOWS_PER_SECOND: usize = 50;
const SHORTEST: usize = WINDOWS_PER_SECOND / 4;
/// More makes every piece slower, and the voice no closer.
const LONGEST_CUT: usize = 15 * WINDOWS_PER_SECOND;
/// With a transcript, no words can be left out.
const LONGEST: usize = 30 * WINDOWS_PER_SECOND;
/// Kept on either side of the speech. Also the stretch whose loudness shows a pause.
const MARGIN: usize = 5;
/// How far back from a broken word to look for a pause.
const LAST_WORDS: usize = 2 * WINDOWS_PER_SECOND;
const ADDED_SILENCE: usize = 20;
/// Speech is within 35 dB of the loudest window.
const SPEECH_SHARE: f32 = 0.018;
const FAINTEST_SPEECH: f32 = 0.001;

/// No more of a recording is read.
pub(super) const MOST_SECONDS: usize = 120;

/// The root mean square.
pub(super) fn loudness(samples: &[f32]) -> f32 {
    (samples.iter().map(|sample| sample * sample).sum::<f32>() / samples.len() as f32).sqrt()
}

/// The part of a recording to use. `keeps_words` says that it has a transcript, which must stay true.
pub(super) fn trim(samples: &[f32], rate: u32, keeps_words: bool) -> Result<Vec<f32>, Error> {
    let window = (rate as usize).div_ceil(WINDOWS_PER_SECOND);
    let levels: Vec<_> = samples.chunks(window).map(loudness).collect();
    let threshold = (levels.iter().copied().fold(0.0, f32::max) * SPEECH_SHARE).max(FAINTEST_SPEECH);
    let is_speech = |level: &f32| *level > threshold;
    let speech = levels.iter().position(is_speech).zip(levels.iter().rposition(is_speech));
    let (first, last) = speech
        .filter(|(first, last)| last - first >= SHORTEST)
        .ok_or_else(|| Error::Audio("it is silent or too short; use 3 to 15 s of clear speech".into()))?;

    let (start, mut end) = (first.saturating_sub(MARGIN), levels.len().min(last + 1 + MARGIN));
    if keeps_words && (end - start > LONGEST || samples.len() >= MOST_SECONDS * rate as usize) {
        let seconds = LONGEST / WINDOWS_PER_SECOND;
        return Err(Error::Audio(format!("it is longer than {seconds} s; shorten it, or leave out its transcript")));
    } else if !keeps_words && end - start > LONGEST_CUT {
        end = quietest(&levels, start + LONGEST_CUT / 2..start + LONGEST_CUT);
    } else if !keeps_words && last + 1 == levels.len() {
        end = quietest(&levels, end.saturating_sub(LAST_WORDS).max(start.midpoint(end))..end);
    }

    let mut sample = samples[start * window..samples.len().min(end * window)].to_vec();
    sample.iter_mut().rev().take(window).enumerate().for_each(|(left, sample)| *sample *= left as f32 / window as f32);
    sample.resize(sample.len() + ADDED_SILENCE * window, 0.0);
    Ok(sample)
}

/// The middle of the quietest stretch, and of equals the last.
fn quietest(levels: &[f32], within: Range<usize>) -> usize {
    let stretches = levels[within.clone()].windows(MARGIN).map(loudness).enumerate().rev();
    stretches.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(within.end, |(at, _)| within.start + at + MARGIN / 2)
}

#[cfg(test)]
mod tests {
    use super::*;

    const RATE: u32 = 1000;

    /// Stretches of a level, each of so many milliseconds.
    fn recording(stretches: &[(f32, usize)]) -> Vec<f32> {
        stretches.iter().flat_map(|&(level, len)| vec![level; len]).collect()
    }

    #[test]
    fn a_broken_last_word_is_dropped_or_else_followed_by_silence() {
        let broken = recording(&[(0.0, 3000), (0.5, 3000), (0.0, 200), (0.25, 300)]);
        let count = |sample: &[f32], level: f32| sample.iter().filter(|&&sample| sample == level).count();
        let (cut, kept) = (trim(&broken, RATE, false).unwrap(), trim(&broken, RATE, true).unwrap());
        assert_eq!([count(&cut, 0.5), count(&cut, 0.25), count(&kept, 0.25)], [3000, 0, 280]);
        for sample in [cut, kept] {
            assert!(sample.ends_with(&[0.0; 400]) && sample[100] == 0.5);
        }
    }

    #[test]
    fn a_long_recording_is_cut_at_a_pause_unless_it_has_a_transcript() {
        let long = recording(&[(0.5, 11_000), (0.0, 200), (0.25, 40_000)]);
        let cut = trim(&long, RATE, false).unwrap();
        assert!(cut.len() > 11_000 && !cut.contains(&0.25));
        assert!(trim(&long, RATE, true).unwrap_err().to_string().contains("longer than 30 s"));
    }

    #[test]
    fn a_recording_without_speech_is_refused() {
        for stretches in [&[][..], &[(0.0001, 5000)], &[(0.0, 900), (0.5, 40), (0.0, 900)]] {
            assert!(trim(&recording(stretches), RATE, false).unwrap_err().to_string().contains("silent or too short"));
        }
    }
}
