//! Files from browsers, phones and encoders.

use std::io::Read;

use antiphon_audio::{AudioReader, SPEECH_RATE};

use crate::support::*;

/// Each fixture, and the sample at which its speech starts. Some formats cannot state their encoder's delay.
pub const FIXTURES: [(&str, usize); 20] = [
    ("silk.opus", 0),
    ("hybrid.opus", 0),
    ("celt-stereo.opus", 0),
    ("surround.opus", 0),
    ("vorbis.ogg", 0),
    ("piped.flac", 0),
    ("tagged.mp3", 0),
    ("index-last.m4a", 0),
    ("index-first.m4a", 0),
    ("surround.m4a", 0),
    ("opus.mp4", 0),
    ("video.mp4", 0),
    ("video.webm", 0),
    ("live.webm", 0),
    ("late-sound.mp4", SECOND),
    // ffprobe puts its first packet at 0.992 s, and 6.5 ms of that packet are the encoder's delay.
    ("late-sound.webm", 15_976),
    ("piped.mp3", 802),
    ("adts.aac", 1024),
    ("surround.aac", 1024),
    ("fragmented.mp4", 1024),
];

#[test]
fn every_format_gives_the_speech_on_time_from_a_file_and_a_pipe() {
    let excerpt = excerpt();
    for (name, start) in FIXTURES {
        let Decoded { samples, warnings } = decode(&fixture(name)).unwrap();
        assert!(warnings.is_empty(), "{name}: {warnings:?}");
        let speech = &samples[start..];
        // An encoder may pad the end by up to one packet.
        assert!((excerpt.len()..excerpt.len() + 1024).contains(&speech.len()), "{name}: {} samples", speech.len());
        assert!(likeness(speech, &excerpt) > 0.85, "{name}: {}", likeness(speech, &excerpt));
        let channels = if name.starts_with("surround") { 6.0 } else { 1.0 };
        let gain = channels * rms(speech) / rms(&excerpt);
        assert!((0.65..1.1).contains(&gain), "{name}: gain {gain}");

        let piped = decode_piped(&fixture(name)).unwrap();
        assert!(piped.samples == samples && piped.warnings.is_empty(), "{name}: {:?}", piped.warnings);
    }
    assert!(likeness(&excerpt[2..], &excerpt) < 0.85, "the measure must notice a shift");
}

#[test]
fn the_bundled_samples_agree() {
    let reader = AudioReader::open(&repository().join("samples/hello.m4a"), SPEECH_RATE).unwrap();
    assert!((reader.duration_hint().unwrap() - 5.6).abs() < 0.1);
    let samples = std::thread::spawn(|| read_all(Ok(reader))).join().unwrap().unwrap().samples;
    assert!(likeness(&samples, &hello()) > 0.98);
}

#[test]
fn the_name_of_a_file_is_ignored() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("recording.wav");
    std::fs::write(&path, fixture("live.webm")).unwrap();
    assert!(likeness(&read_all(AudioReader::open(&path, SPEECH_RATE)).unwrap().samples, &excerpt()) > 0.85);
}

/// A browser streams its recording, so it marks the size of each cluster as unknown.
#[test]
fn webm_clusters_may_have_unknown_size() {
    const CLUSTER: [u8; 4] = [0x1f, 0x43, 0xb6, 0x75];
    let mut bytes = fixture("live.webm");
    let starts: Vec<usize> = (0..bytes.len()).filter(|&at| bytes[at..].starts_with(&CLUSTER)).collect();
    assert!(starts.len() > 2);
    for size_at in starts.into_iter().rev().map(|start| start + CLUSTER.len()) {
        let size_len = bytes[size_at].leading_zeros() as usize + 1;
        bytes.splice(size_at..size_at + size_len, [0x01, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff]);
    }
    assert_eq!(AudioReader::from_bytes(bytes.clone(), SPEECH_RATE).unwrap().duration_hint(), None);
    let decoded = decode(&bytes).unwrap();
    assert!(decoded.warnings.is_empty(), "{:?}", decoded.warnings);
    assert!(decoded.samples == decode(&fixture("live.webm")).unwrap().samples);
}

/// ffmpeg cannot encode HE-AAC, so a plain stream is marked as one.
#[test]
fn aac_may_be_marked_as_high_efficiency() {
    const NO_SBR: [u8; 5] = [0x14, 0x08, 0x56, 0xe5, 0x00];
    let mut bytes = fixture("index-first.m4a");
    let config = bytes.windows(NO_SBR.len()).position(|window| window == NO_SBR).unwrap();
    // Spectral band replication is present, with frequency index 5: 32 kHz.
    bytes[config + 4] = 0x80 | 5 << 3;
    let Decoded { samples, warnings } = decode(&bytes).unwrap();
    assert!(warnings.is_empty(), "{warnings:?}");
    assert!(likeness(&samples, &excerpt()) > 0.85);
}

#[test]
fn chained_ogg_streams_play_in_turn() {
    let parts = [fixture("vorbis.ogg"), fixture("hybrid.opus")];
    let apart: Vec<f32> = parts.iter().flat_map(|part| decode(part).unwrap().samples).collect();
    for decoded in [decode(&parts.concat()).unwrap(), decode_piped(&parts.concat()).unwrap()] {
        assert!(decoded.samples == apart, "{} samples, not {}", decoded.samples.len(), apart.len());
        assert!(decoded.warnings.is_empty(), "{:?}", decoded.warnings);
    }
}

#[test]
fn joined_mp3_files_play_in_turn() {
    let second = decode(&fixture("piped.mp3")).unwrap().samples;
    let both = decode(&[fixture("tagged.mp3"), fixture("piped.mp3")].concat()).unwrap().samples;
    assert!(likeness(&both, &excerpt()) > 0.85);
    assert!(likeness(&both[both.len() - second.len()..], &second) > 0.99);
}

#[test]
fn a_pipe_may_deliver_one_byte_at_a_time() {
    struct Trickle(std::io::Cursor<Vec<u8>>);
    impl Read for Trickle {
        fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
            self.0.by_ref().take(1).read(buffer)
        }
    }
    for bytes in FIXTURES.map(|(name, _)| fixture(name)).into_iter().chain([crate::wav::Wav::of(&excerpt()).bytes()]) {
        let reader = AudioReader::from_reader(Trickle(std::io::Cursor::new(bytes.clone())), SPEECH_RATE);
        assert!(read_all(reader).unwrap().samples == decode(&bytes).unwrap().samples);
    }
}

#[cfg(unix)]
#[test]
fn a_path_may_name_a_pipe() {
    use std::io::Write;
    use std::os::fd::AsRawFd;

    let (pipe, mut writer) = std::io::pipe().unwrap();
    let writing = std::thread::spawn(move || writer.write_all(&fixture("index-last.m4a")));
    let path = format!("/dev/fd/{}", pipe.as_raw_fd());
    assert!(likeness(&read_all(AudioReader::open(path.as_ref(), SPEECH_RATE)).unwrap().samples, &excerpt()) > 0.85);
    writing.join().unwrap().unwrap();
}
