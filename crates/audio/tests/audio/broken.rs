//! Damaged input gives what is readable with a warning, or an error that names the cause.

use std::io::{self, Cursor, Read};

use antiphon_audio::{AudioReader, Error, SPEECH_RATE};

use crate::formats::FIXTURES;
use crate::support::*;
use crate::wav::{Wav, rf64};

#[test]
fn errors_name_the_cause() {
    let mut rng = fastrand::Rng::with_seed(0);
    let m4a = fixture("index-last.m4a");
    let cases = [
        (Vec::new(), "empty"),
        (b"Dear reader, this is not audio.".to_vec(), "not audio"),
        (vec![0; 100_000], "not audio"),
        (std::iter::repeat_with(|| rng.u8(..)).take(100_000).collect(), "not audio"),
        (fixture("no-sound.mp4"), "no audio track"),
        (fixture("ac3.mkv"), "no decoder for its codec"),
        (m4a[..m4a.len() / 2].to_vec(), "index is missing"),
        (Wav::of(&[0.0]).bytes()[..30].to_vec(), "ends before its audio"),
        (Wav { rate: 1, ..Wav::of(&[0.0]) }.bytes(), "1 Hz"),
        (Wav { rate: 4_000_000_000, ..Wav::of(&[0.0]) }.bytes(), "4000000000 Hz"),
    ];
    for (bytes, cause) in cases {
        for result in [decode(&bytes), decode_piped(&bytes)] {
            let message = result.map(|decoded| decoded.warnings).expect_err(cause).to_string();
            assert!(message.contains(cause) && !message.contains('\n'), "expected {cause:?} in {message:?}");
        }
    }
    for path in [repository().join("missing.wav"), repository()] {
        assert!(matches!(AudioReader::open(&path, SPEECH_RATE), Err(Error::Io(_))));
    }
}

#[test]
fn a_file_cut_short_gives_its_start_and_a_warning() {
    let names = ["celt-stereo.opus", "tagged.mp3", "index-first.m4a", "fragmented.mp4", "video.webm"];
    let flac = std::fs::read(repository().join("samples/hello.flac")).unwrap();
    for bytes in names.map(fixture).into_iter().chain([flac, Wav::of(&excerpt()).bytes()]) {
        let whole = decode(&bytes).unwrap().samples;
        let start = &bytes[..bytes.len() * 7 / 10];
        for cut in [decode(start).unwrap(), decode_piped(start).unwrap()] {
            cut.assert_warns("cut short");
            assert!((whole.len() / 2..whole.len()).contains(&cut.samples.len()));
            assert!(likeness(&cut.samples, &whole) > 0.999);
        }
    }
}

#[test]
fn a_header_may_claim_terabytes() {
    let decoded = decode(&rf64(&excerpt(), 1 << 44, Vec::new())).unwrap();
    decoded.assert_warns("cut short");
    assert!(decoded.samples == excerpt());
}

#[test]
fn samples_that_are_not_numbers_become_silence() {
    let (mut damaged, mut expected) = (excerpt(), excerpt());
    for (n, bad) in (0..damaged.len()).step_by(100).zip([f32::NAN, f32::INFINITY, -1e30].into_iter().cycle()) {
        (damaged[n], expected[n]) = (bad, 0.0);
    }
    let file = decode(&Wav::of(&damaged).bytes());
    for decoded in [file, read_all(AudioReader::from_samples(damaged, SPEECH_RATE, SPEECH_RATE))].map(Result::unwrap) {
        decoded.assert_warns("NaN");
        assert!(decoded.warnings.len() == 1 && decoded.samples == expected);
    }
}

#[test]
fn damage_in_the_middle_does_not_shift_what_follows() {
    for (name, warning) in [("celt-stereo.opus", "missing"), ("piped.flac", "missing"), ("index-first.m4a", "damaged")]
    {
        let mut bytes = fixture(name);
        let whole = decode(&bytes).unwrap().samples;
        let len = bytes.len();
        bytes[len / 2..len * 13 / 20].fill(0xaa);
        let decoded = decode(&bytes).unwrap();
        decoded.assert_warns(warning);
        assert_eq!(decoded.samples.len(), whole.len(), "{name}");
        let end = whole.len() * 4 / 5;
        assert!(likeness(&decoded.samples[end..], &whole[end..]) > 0.9, "{name}");
    }
}

#[test]
fn a_failing_pipe_is_an_error_and_not_the_end() {
    struct Failing;
    impl Read for Failing {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::ErrorKind::ConnectionReset.into())
        }
    }
    let start = Cursor::new(Wav::of(&excerpt()).bytes()).take(100_000);
    assert!(matches!(read_all(AudioReader::from_reader(start.chain(Failing), SPEECH_RATE)), Err(Error::Io(_))));
}

/// Set `MUTATIONS` to try more than 40 of each file.
#[test]
fn mutated_files_never_panic() {
    let mutations = std::env::var("MUTATIONS").map_or(40, |count| count.parse().unwrap());
    let wav = Wav { extensible: true, ..Wav::of(&excerpt()[..2000]) }.bytes();
    for original in FIXTURES.map(|(name, _)| fixture(name)).into_iter().chain([wav]) {
        for seed in 0..mutations {
            let bytes = mutated(original.clone(), &mut fastrand::Rng::with_seed(seed));
            match if seed % 4 == 0 { decode_piped(&bytes) } else { decode(&bytes) } {
                Ok(decoded) => assert!(decoded.samples.iter().all(|x| x.is_finite()) && decoded.warnings.len() <= 4),
                Err(error) => assert!(!matches!(error, Error::Io(_)), "seed {seed}: {error}"),
            }
        }
    }
}

fn mutated(mut bytes: Vec<u8>, rng: &mut fastrand::Rng) -> Vec<u8> {
    for _ in 0..rng.usize(1..6) {
        // Headers and indexes are at the ends.
        let len = bytes.len();
        let at = [rng.usize(..100), rng.usize(..1000), len - rng.usize(1..1000), rng.usize(..len)][rng.usize(..4)];
        let span = at..len.min(at + rng.usize(1..9));
        match rng.u8(..5) {
            0 => bytes[at] ^= 1 << rng.u8(..8),
            1 => bytes[span].fill(0),
            2 => bytes[span].fill(0xff),
            3 => bytes[span].fill_with(|| rng.u8(..)),
            _ => drop(bytes.drain(span)),
        }
    }
    if rng.u8(..5) == 0 {
        bytes.truncate(rng.usize(..bytes.len()));
    }
    bytes
}
