use antiphon_audio::{Piece, Segmenter, SegmenterSettings};

use crate::signals::*;
use crate::support::*;

fn with_defaults(samples: &[f32]) -> Vec<Piece> {
    segment(samples, SegmenterSettings::default())
}

fn at(seconds: f64) -> usize {
    (seconds * SECOND as f64).round() as usize
}

/// 0.3 s of one word.
fn word() -> Vec<f32> {
    hello()[at(4.7)..at(5.0)].to_vec()
}

/// Speech with no pause.
fn unbroken(seconds: usize) -> Vec<f32> {
    hello()[at(0.75)..at(2.9)].iter().copied().cycle().take(seconds * SECOND).collect()
}

#[track_caller]
fn assert_speech_times(pieces: &[Piece], expected: &[f64]) {
    let edges = |piece: &Piece| -> Vec<f64> {
        piece.speech().iter().flat_map(|range| [range.start, range.end]).map(|edge| piece.file_time(edge)).collect()
    };
    let times: Vec<f64> = pieces.iter().flat_map(edges).collect();
    let are_close = times.iter().zip(expected).all(|(time, expected)| (time - expected).abs() < 0.1);
    assert!(times.len() == expected.len() && are_close, "speech at {times:?}, not {expected:?}");
}

#[test]
fn no_speech_gives_no_piece() {
    let len = 10 * SECOND;
    let between_silences = |sound: Vec<f32>| [silence(2), sound, silence(2)].concat();
    let sounds = [
        ("nothing", Vec::new()),
        ("20 ms", word()[..320].to_vec()),
        ("zeros", silence(10)),
        ("an offset", vec![1.0; len]),
        ("hiss", noise(len, 0.0)),
        ("a second of hiss", noise(SECOND, 0.0)),
        ("a fan", noise(len, 0.9)),
        ("a fan that starts and stops", between_silences(noise(3 * SECOND, 0.9))),
        ("rumble", noise(len, 0.995)),
        ("a tone", tone(len, 440.0, 1)),
        ("a beep", between_silences(tone(SECOND / 2, 440.0, 1))),
        ("50 Hz hum", tone(len, 50.0, 20)),
        ("60 Hz hum", tone(len, 60.0, 20)),
    ];
    for (name, sound) in sounds {
        for level in [1e-4, 1e-2, 0.25] {
            assert!(with_defaults(&as_16_bit(&scaled(&sound, level))).is_empty(), "{name} at {level}");
        }
    }
}

#[test]
fn a_short_clip_comes_out_whole_however_it_sounds() {
    let speech = hello();
    let len = speech.len();
    let clips = [
        ("clean", speech.clone()),
        ("quiet", as_16_bit(&scaled(&speech, 0.01))),
        ("clipped", speech.iter().map(|sample| (sample * 50.0).clamp(-1.0, 1.0)).collect()),
        ("on the 16-bit scale", scaled(&speech, 32_768.0)),
        ("with an offset", speech.iter().map(|sample| sample * 0.01 + 0.3).collect()),
        ("in hiss", mixed(&speech, &noise(len, 0.0), 0.0)),
        ("by a fan", mixed(&speech, &noise(len, 0.9), 0.0)),
        ("under hum", mixed(&speech, &tone(len, 50.0, 20), -10.0)),
        ("under a tone", mixed(&speech, &tone(len, 440.0, 1), -10.0)),
        ("over music", mixed(&speech, &music(len), 0.0)),
        ("with a long pause", [&speech[..], &vec![0.0; at(1.3)], &speech].concat()),
        ("one word", word()),
    ];
    for (name, clip) in clips {
        let pieces = segment(&clip, settings(20.0, 5.0, false));
        assert!(pieces.len() == 1 && pieces[0].samples() == clip && pieces[0].file_time(0) == 0.0, "{name}");
    }
}

#[test]
fn speech_ranges_follow_the_words() {
    assert_speech_times(&with_defaults(&hello()), &[0.2, 3.05, 3.35, 5.3]);
    for (pause, expected) in [(0.08, vec![1.0, 1.68]), (0.17, vec![1.0, 1.3, 1.47, 1.77])] {
        let words = [silence(1), word(), vec![0.0; at(pause)], word(), silence(1)].concat();
        assert_speech_times(&with_defaults(&words), &expected);
    }
}

#[test]
fn long_silence_is_dropped_and_times_stay_the_files_own() {
    let clean = [silence(5), word(), silence(40), scaled(&word(), 0.01), silence(5)].concat();
    let noisy = mixed(&clean, &noise(clean.len(), 0.5), 40.0);
    for audio in [clean, noisy] {
        for (join, count) in [(true, 1), (false, 2)] {
            let pieces = segment(&audio, settings(30.0, 30.0, join));
            assert_eq!(pieces.len(), count);
            assert_speech_times(&pieces, &[5.0, 5.3, 45.3, 45.6]);
            assert!(joined(&pieces).len() < 5 * SECOND);
            for piece in &pieces {
                assert!(piece.samples().iter().enumerate().all(|(n, &sample)| audio[at(piece.file_time(n))] == sample));
                assert!((0..piece.samples().len()).all(|n| piece.file_time(n) < piece.file_time(n + 1)));
            }
        }
    }
}

#[test]
fn long_speech_is_cut_in_pauses_near_the_target() {
    let audio = hello().repeat(20);
    for (max, target) in [(30.0, 30.0), (30.0, 10.0)] {
        let pieces = segment(&audio, settings(max, target, true));
        assert!(joined(&pieces) == audio);
        assert!(pieces.iter().all(|piece| piece.samples().len() <= at(max)));
        for piece in &pieces[..pieces.len() - 1] {
            let samples = piece.samples();
            assert!(samples.len().abs_diff(at(target)) < 4 * SECOND, "{} samples", samples.len());
            assert!(rms(&samples[samples.len() - at(0.05)..]) < rms(&audio) / 100.0);
        }
    }
}

#[test]
fn unbroken_speech_is_cut_where_it_is_quietest() {
    let mut audio = unbroken(50);
    audio[at(25.0)..at(25.11)].fill(0.0);
    let pieces = with_defaults(&audio);
    assert!(pieces.len() == 2 && joined(&pieces) == audio);
    assert!(pieces[0].speech().len() == 1 && (25.0..25.11).contains(&pieces[1].file_time(0)));
}

#[test]
fn any_chunking_gives_the_same_pieces_and_no_word_is_lost() {
    for seed in 0..12 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut audio, mut spoken) = (Vec::new(), Vec::new());
        for _ in 0..8 {
            audio.extend(vec![0.0; rng.usize(..5 * SECOND)]);
            let speech = if rng.bool() { word() } else { unbroken(rng.usize(1..9)) };
            spoken.push(audio.len()..audio.len() + speech.len());
            audio.extend(speech);
        }
        let max = 2.0 + 10.0 * rng.f64();
        let settings = settings(max, 12.0 * rng.f64(), rng.bool());

        let (mut segmenter, mut pieces, mut rest) = (Segmenter::new(settings), Vec::new(), audio.as_slice());
        while !rest.is_empty() {
            let most = rest.len().min(1 << rng.usize(..17));
            segmenter.push(rest.split_off(..rng.usize(..=most)).unwrap());
            pieces.extend(segmenter.pop());
        }
        segmenter.finish();
        pieces.extend(std::iter::from_fn(|| segmenter.pop()));
        assert!(pieces == segment(&audio, settings), "seed {seed}");

        assert!(pieces.iter().all(|piece| piece.samples().len() <= at(max) && !piece.speech().is_empty()));
        let kept: Vec<usize> =
            pieces.iter().flat_map(|piece| (0..piece.samples().len()).map(|n| at(piece.file_time(n)))).collect();
        assert!(kept.is_sorted_by(|a, b| a < b), "seed {seed}");
        assert!(spoken.into_iter().flatten().all(|n| kept.binary_search(&n).is_ok()), "seed {seed}");
    }
}

#[test]
fn pieces_are_ready_before_the_stream_ends() {
    let mut segmenter = Segmenter::new(settings(30.0, 30.0, false));
    segmenter.push(&[hello(), silence(5)].concat());
    assert!(segmenter.pop().is_some());
    segmenter.push(&unbroken(35));
    assert!(segmenter.pop().is_some());
}

#[test]
fn a_piece_splits_at_its_pause() {
    let piece = with_defaults(&[silence(10), hello(), silence(10), hello()].concat()).remove(0);
    let (first, second) = piece.split().unwrap();
    let (a, b) = second.split().unwrap();
    assert!(joined(&[first.clone(), a.clone(), b.clone()]) == piece.samples());
    assert_speech_times(&[first], &[10.2, 13.05, 13.35, 15.3]);
    assert_speech_times(&[a], &[25.8, 28.65]);
    assert_speech_times(&[b], &[28.95, 30.9]);
}

#[test]
fn a_whole_piece_splits_where_it_is_quietest_until_it_is_short() {
    let (first, second) = Piece::whole(hello()).split().unwrap();
    assert!((3.05..3.35).contains(&second.file_time(0)));
    assert!(joined(&[first, second]) == hello());
    assert!(Piece::whole(unbroken(1)).split().is_none());
    assert!(Piece::whole(Vec::new()).split().is_none());
}
