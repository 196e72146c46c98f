use std::f64::consts::TAU;

use antiphon_audio::{AudioReader, Error};

use crate::support::*;

/// One second of a tone that fades in and out, since a sudden start would hold every frequency.
fn sine(hz: f64, rate: u32) -> Vec<f32> {
    let times = (0..rate).map(|n| f64::from(n) / f64::from(rate));
    times.map(|time| ((TAU * hz * time).sin() * (1.0 - (TAU * time).cos()) / 2.0) as f32).collect()
}

#[test]
fn a_tone_keeps_its_level_and_its_phase() {
    let to_speech = [8_000, 11_025, 15_999, 22_050, 44_100, 44_101, 48_000, 96_000, 384_000].map(|from| (from, 16_000));
    for (from, to) in to_speech.into_iter().chain([(16_000, 24_000), (16_000, 44_100)]) {
        for hz in [300.0, 0.95 * f64::from(from.min(to)) / 2.0] {
            let difference = largest_difference(&resample(&sine(hz, from), from, to), &sine(hz, to));
            assert!(difference < 1e-3, "{hz} Hz from {from} to {to}: off by {difference}");
        }
    }
}

#[test]
fn tones_above_the_new_nyquist_frequency_vanish() {
    for from in [22_050, 44_100, 44_101, 48_000] {
        for hz in [8_100.0, 10_000.0] {
            assert!(rms(&resample(&sine(hz, from), from, 16_000)) < 1e-4, "{hz} Hz from {from}");
        }
    }
}

#[test]
fn the_output_lasts_as_long_as_the_input() {
    for from in [8_000, 44_100, 48_000] {
        for len in [0, 1, 2, 511, 1536, 1764, 40_000] {
            assert_eq!(resample(&vec![0.5; len], from, 16_000).len(), (len * 16_000).div_ceil(from as usize));
        }
    }
}

#[test]
fn equal_rates_change_nothing() {
    assert!(resample(&hello(), 16_000, 16_000) == hello());
}

#[test]
fn absurd_rates_are_refused() {
    for (from, to) in [(0, 16_000), (16_000, 0), (7, 16_000), (u32::MAX, 16_000), (16_000, u32::MAX)] {
        assert!(matches!(AudioReader::from_samples(vec![0.0], from, to), Err(Error::SampleRate(_))));
    }
}
