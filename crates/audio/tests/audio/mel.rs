use antiphon_audio::LogMel;

use crate::support::*;

/// The cases of `data/make_mel.py`: one padded to 30 s, and one cut to a second so that both ends are mirrored.
#[test]
fn the_spectrogram_is_that_of_transformers() {
    let padded: Vec<usize> = (0..560).step_by(20).chain([558, 559, 560, 561, 2999]).collect();
    let cut: Vec<usize> = (0..3).chain((10..100).step_by(10)).chain([98, 99]).collect();
    let mut actual = Vec::new();
    for (bins, first, frames, kept) in [(80, 0, 3000, padded), (128, 8000, 100, cut)] {
        let mut out = Vec::new();
        LogMel::whisper(bins).compute(&hello()[first..], frames, &mut out);
        assert_eq!(out.len(), frames * bins);
        actual.extend(kept.iter().flat_map(|frame| &out[frame * bins..][..bins]));
    }
    let expected: Vec<f32> = fixture("mel.f32").as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect();
    let difference = largest_difference(&actual, &expected);
    assert!(difference < 1e-4, "off by {difference}");
}

#[test]
fn skipped_padding_equals_real_zeros_and_calls_do_not_affect_each_other() {
    let (speech, mut mel) = (hello(), LogMel::whisper(80));
    for (len, frames) in [(0, 0), (0, 50), (1, 1), (1, 50), (121, 50), (4000, 50), (7900, 50)] {
        let short = &speech[SECOND..][..len];
        let mut padded = short.to_vec();
        padded.resize(frames * 160, 0.0);
        let (mut expected, mut appended) = (Vec::new(), vec![1e9]);
        LogMel::whisper(80).compute(&padded, frames, &mut expected);
        mel.compute(short, frames, &mut appended);
        assert!(appended[0] == 1e9 && appended[1..] == expected, "{len} samples");
    }
}
