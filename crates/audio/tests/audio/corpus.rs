//! The segmenter on real recordings from LibriSpeech.

use antiphon_audio::{AudioReader, SPEECH_RATE};

use crate::signals::*;
use crate::support::*;

fn clips() -> Option<Vec<(String, Vec<f32>)>> {
    let Ok(entries) = std::fs::read_dir(repository().join("../shared/speech/librispeech")) else {
        eprintln!("skipped: ../shared/speech/librispeech is absent");
        return None;
    };
    let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "flac"));
    paths.sort();
    assert!(!paths.is_empty());
    let read = |path: &std::path::PathBuf| read_all(AudioReader::open(path, SPEECH_RATE)).unwrap().samples;
    Some(paths.iter().map(|path| (path.display().to_string(), read(path))).collect())
}

#[test]
fn every_clip_is_one_whole_piece_even_when_quiet_or_noisy() {
    let Some(clips) = clips() else { return };
    for (name, clip) in clips {
        let noisy = mixed(&clip, &noise(clip.len(), 0.0), 5.0);
        for (kind, audio) in [("quiet", as_16_bit(&scaled(&clip, 0.01))), ("noisy", noisy), ("clean", clip)] {
            let pieces = segment(&audio, settings(20.0, 10.0, false));
            assert!(pieces.len() == 1 && pieces[0].samples() == audio, "{name}, {kind}");
        }
    }
}

#[test]
fn clips_joined_end_to_end_are_cut_only_where_it_is_quiet() {
    let Some(clips) = clips() else { return };
    let audio: Vec<f32> = clips.iter().flat_map(|(_, clip)| scaled(clip, 0.05 / rms(clip))).collect();
    let audible = without_rumble(&audio);
    for settings in [settings(30.0, 30.0, true), settings(20.0, 10.0, false)] {
        let pieces = segment(&audio, settings);
        assert!(joined(&pieces) == audio);
        for piece in &pieces[1..] {
            // Either 20 dB under the speech, or down at the background of a noisy clip.
            let cut = (piece.file_time(0) * SECOND as f64) as usize;
            let background = audible[cut - SECOND..cut + SECOND].chunks(SECOND / 20).map(rms).fold(1.0, f32::min);
            let level = rms(&audible[cut - SECOND / 40..cut + SECOND / 40]);
            assert!(level < f32::max(0.005, 2.0 * background), "{level} over {background} at {} s", piece.file_time(0));
        }
    }
}
