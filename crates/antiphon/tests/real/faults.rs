//! What users of other engines keep reporting, with default settings.

use std::f32::consts::TAU;

use antiphon::Timestamps;

use super::*;

fn silence(seconds: f64) -> Vec<f32> {
    vec![0.0; (seconds * SECOND as f64) as usize]
}

/// A clip without the quiet at its ends.
fn trimmed(samples: &[f32]) -> &[f32] {
    let loud = samples.iter().fold(0.0, |peak, sample| sample.abs().max(peak)) * 0.05;
    let is_loud = |sample: &f32| sample.abs() > loud;
    &samples[samples.iter().position(is_loud).unwrap()..samples.iter().rposition(is_loud).unwrap()]
}

#[test]
fn nothing_said_gives_no_text() {
    let (_turn, mut rng) = (turn(), fastrand::Rng::with_seed(1));
    let mut noise = |level: f32| (0..10 * SECOND).map(|_| (rng.f32() - 0.5) * level).collect::<Vec<_>>();
    let tone = (0..10 * SECOND).map(|at| 0.3 * (TAU * 440.0 * at as f32 / SECOND as f32).sin()).collect();
    let inputs =
        [silence(10.0), noise(0.002), noise(0.2), tone, Vec::new(), silence(0.02), sample()[SECOND..][..320].to_vec()];
    for model in models() {
        for (at, transcript) in
            transcribe_all(&mut model.load(Precision::Auto), inputs.clone(), &TranscribeOptions::default())
                .iter()
                .enumerate()
        {
            assert_eq!((transcript.text.as_str(), transcript.segments.len()), ("", 0), "{}, input {at}", model.name);
        }
    }
}

#[test]
fn a_repeated_phrase_is_written_as_often_as_it_is_said() {
    let (_turn, sample) = (turn(), sample());
    let cases = [(2, 0.5), (3, 0.2), (5, 0.3), (12, 0.1)];
    for model in models() {
        let inputs = cases.map(|(times, pause)| [trimmed(&sample), &silence(pause)].concat().repeat(times));
        for (transcript, (times, _)) in
            transcribe_all(&mut model.load(Precision::Auto), inputs, &TranscribeOptions::default()).iter().zip(cases)
        {
            let count = |word: &str| words(&transcript.text).iter().filter(|found| *found == word).count();
            assert_eq!(["jumps", "garden"].map(count), [times; 2], "{}: {}", model.name, transcript.text);
        }
    }
}

#[test]
fn unbroken_speech_neither_loops_nor_loses_words() {
    let (_turn, Some(speech)) = (turn(), Speech::find()) else { return };
    let clips = &speech.clips[..16];
    let samples: Vec<f32> = clips.iter().flat_map(|clip| trimmed(&clip.samples)).copied().collect();
    let said: usize = clips.iter().map(|clip| words(&clip.text).len()).sum();
    assert!(samples.len() > 60 * SECOND);
    for model in models() {
        let text = transcribe_all(&mut model.load(Precision::Auto), [samples.clone()], &TranscribeOptions::default())
            .remove(0)
            .text;
        assert!(words(&text).len().abs_diff(said) * 30 <= said, "{}, for {said} words: {text}", model.name);
    }
}

#[test]
fn slow_speech_gains_no_words() {
    let (_turn, Some(speech)) = (turn(), Speech::find()) else { return };
    for model in models() {
        let mut transcriber = model.load(Precision::Auto);
        for clip in speech.clips.iter().skip(9).step_by(20) {
            // Played at two thirds of its speed.
            let mut count = |whole| {
                let mut options = TranscribeOptions::default();
                options.whole = whole;
                words(
                    &transcriber
                        .transcribe(Audio::samples(clip.samples.clone(), SPEECH_RATE * 2 / 3), &options)
                        .unwrap()
                        .text,
                )
                .len()
            };
            let (guarded, plain) = (count(false), count(true));
            assert!(
                guarded <= plain.max(words(&clip.text).len()) + 1,
                "{} on {}: {guarded} words, not {plain}",
                model.name,
                clip.id
            );
        }
    }
}

#[test]
fn times_are_those_of_the_file() {
    let (_turn, sample) = (turn(), sample());
    // "garden", and then the whole sentence.
    let sentence = trimmed(&sample);
    let word = &sentence[sentence.len() - SECOND / 2..];
    let mut options = TranscribeOptions::default();
    options.timestamps = Timestamps::Words;
    for model in models() {
        let mut transcriber = model.load(Precision::Auto);
        for (spoken, lead, pause) in [(word, 3.0, 40.0), (sentence, 7.0, 100.0), (sentence, 0.0, 1.5)] {
            let samples = [&silence(lead), spoken, &silence(pause), spoken, &silence(2.0)].concat();
            let segments = transcribe_all(&mut transcriber, [samples], &options).remove(0).segments;
            let (len, timed) =
                (spoken.len() as f64 / SECOND as f64, segments.iter().flat_map(|segment| &segment.words));
            let (first, second): (Vec<_>, Vec<_>) =
                timed.clone().partition(|word| word.start < lead + len + pause / 2.0);
            for (words, start) in [(first, lead), (second, lead + len + pause)] {
                let found = words.first().zip(words.last()).map(|(first, last)| (first.start, last.end));
                let is_close = |(from, to): (f64, f64)| (from - start).abs() <= 0.3 && (to - start - len).abs() <= 0.3;
                assert!(found.is_some_and(is_close), "{}, at {start}: {segments:?}", model.name);
            }
            assert!(timed.is_sorted_by(|a, b| a.start <= a.end && a.end <= b.start));
        }
    }
}

#[test]
fn every_container_gives_the_text_of_the_clean_file() {
    let _turn = turn();
    let files = "adts.aac celt-stereo.opus fragmented.mp4 hybrid.opus index-last.m4a live.webm opus.mp4 piped.flac piped.mp3 \
        silk.opus surround.m4a tagged.mp3 video.mp4 video.webm vorbis.ogg";
    for model in models() {
        let mut transcriber = model.load(Precision::Auto);
        for file in files.split(' ') {
            let bytes = fs::read(root().join("crates/audio/tests/data").join(file)).unwrap();
            let text = transcriber
                .transcribe(Audio::reader(std::io::Cursor::new(bytes)), &TranscribeOptions::default())
                .unwrap()
                .text;
            // They hold the sample's first two seconds, which end inside a word.
            assert!(text.to_lowercase().contains("quick brown fox jump"), "{}, {file}: {text}", model.name);
        }
    }
}
