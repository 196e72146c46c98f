//! What is written reads back with its length, its timing and its sound.

use std::{
    fs,
    io::{self, Read},
    path::Path,
    process::Command,
};

use antiphon_audio::{AudioFormat, AudioReader, AudioWriter};

use crate::support::{SECOND, hello, read_all, resample};

const RATE: u32 = 24_000;
/// Each format with a header, and the least signal-to-noise ratio in dB.
const FORMATS: [(AudioFormat, f64); 4] =
    [(AudioFormat::Wav, 70.0), (AudioFormat::Flac, 70.0), (AudioFormat::Mp3, 30.0), (AudioFormat::Opus, 15.0)];

/// The most samples that follow the sound when the length in the header is missing or ignored. Our reader ignores
/// MP3's, since such files are often joined end to end.
fn padding(format: AudioFormat) -> usize {
    if format == AudioFormat::Mp3 { 1152 } else { 0 }
}

fn speech(rate: u32) -> Vec<f32> {
    resample(&hello()[..2 * SECOND + 7], SECOND as u32, rate)
}

fn write(writer: io::Result<AudioWriter>, samples: &[f32], block: usize) {
    let mut writer = writer.unwrap();
    samples.chunks(block).for_each(|block| writer.write(block).unwrap());
    writer.finish().unwrap();
}

fn decibels(signal: &[f32], copy: &[f32]) -> f64 {
    let power = |(signal, noise): (f64, f64), (&a, &b): (&f32, &f32)| {
        (signal + f64::from(a).powi(2), noise + f64::from(a - b).powi(2))
    };
    let (signal, noise) = signal.iter().zip(copy).fold((0.0, 0.0), power);
    10.0 * (signal / noise).log10()
}

/// `None` if it is not installed.
fn ffmpeg(path: &Path, rate: u32) -> Option<Vec<f32>> {
    let arguments = ["-f", "f32le", "-ar", &rate.to_string(), "-"];
    let output = Command::new("ffmpeg").args(["-v", "error", "-i"]).arg(path).args(arguments).output();
    let output = output.inspect_err(|_| println!("skipped: ffmpeg is not installed")).ok()?;
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    Some(output.stdout.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect())
}

#[test]
fn files_keep_their_length_and_sound() {
    let folder = tempfile::tempdir().unwrap();
    for ((format, least), rate) in FORMATS.into_iter().flat_map(|format| [(format, RATE), (format, 44_100)]) {
        let (path, speech) = (folder.path().join(format!("a.{format}")), speech(rate));
        assert_eq!(AudioFormat::of_path(&path), Some(format));
        write(AudioWriter::create(&path, format, rate), &speech, 1920);
        let ours = read_all(AudioReader::open(&path, rate)).unwrap();
        assert_eq!(ours.warnings, [""; 0]);
        let theirs = ffmpeg(&path, rate).map(|copy| (copy, 0));
        for (copy, padding) in [(ours.samples, padding(format))].into_iter().chain(theirs) {
            println!("{format} at {rate}: {} of {}, {:.1} dB", copy.len(), speech.len(), decibels(&speech, &copy));
            // Each change of rate rounds the length up.
            let spare = if rate == RATE { padding } else { 2 * padding + 2 };
            assert!((speech.len()..=speech.len() + spare).contains(&copy.len()), "{format} at {rate}");
            assert!(decibels(&speech, &copy) > least, "{format} at {rate}");
        }
    }
}

#[test]
fn pipes_get_the_same_sound_with_no_length() {
    let (folder, speech) = (tempfile::tempdir().unwrap(), speech(RATE));
    for (format, least) in FORMATS {
        let path = folder.path().join(format.to_string());
        write(AudioWriter::pipe(fs::File::create(&path).unwrap(), format, RATE), &speech, 777);
        let ours = read_all(AudioReader::from_reader(fs::File::open(&path).unwrap(), RATE)).unwrap();
        for copy in [Some(ours.samples), ffmpeg(&path, RATE)].into_iter().flatten() {
            println!("{format}: {} of {}, {:.1} dB", copy.len(), speech.len(), decibels(&speech, &copy));
            assert!((speech.len()..=speech.len() + padding(format)).contains(&copy.len()), "{format}");
            assert!(decibels(&speech, &copy) > least, "{format}");
        }
    }
}

#[test]
fn a_pipe_gets_sound_from_the_first_frame() {
    let folder = tempfile::tempdir().unwrap();
    for (format, _) in FORMATS {
        let path = folder.path().join(format.to_string());
        let mut writer = AudioWriter::pipe(fs::File::create(&path).unwrap(), format, RATE).unwrap();
        writer.write(&speech(RATE)[12_000..][..1920]).unwrap();
        assert!(fs::metadata(path).unwrap().len() > 300, "{format}");
    }
}

#[test]
fn very_short_audio_keeps_its_length() {
    let (folder, speech) = (tempfile::tempdir().unwrap(), speech(RATE));
    for ((format, _), len) in FORMATS.into_iter().flat_map(|format| [1, 20, 480, 1153].map(|len| (format, len))) {
        let path = folder.path().join(format.to_string());
        write(AudioWriter::create(&path, format, RATE), &speech[12_000..][..len], 100);
        let ours = read_all(AudioReader::open(&path, RATE)).unwrap().samples.len();
        assert!((len..=len + padding(format)).contains(&ours), "{format}: {ours} of {len}");
    }
}

#[test]
fn raw_samples_are_rounded_and_clipped() {
    let (mut reader, pipe) = io::pipe().unwrap();
    write(AudioWriter::pipe(pipe, AudioFormat::Pcm, RATE), &[0.5, -1.0, 7.0, f32::NAN, 0.00002], 2);
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).unwrap();
    assert_eq!(bytes, [16_384, i16::MIN, i16::MAX, 0, 1].map(i16::to_le_bytes).concat());
}

#[test]
fn an_unfinished_file_leaves_the_old_one_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.wav");
    fs::write(&path, "old").unwrap();
    let mut writer = AudioWriter::create(&path, AudioFormat::Wav, RATE).unwrap();
    writer.write(&[0.1; 5000]).unwrap();
    drop(writer);
    assert_eq!((fs::read(&path).unwrap(), fs::read_dir(&folder).unwrap().count()), (b"old".into(), 1));
    assert!(AudioWriter::create(&folder.path().join("missing/a.wav"), AudioFormat::Wav, RATE).is_err());
    assert!(AudioWriter::create(&path, AudioFormat::Wav, 0).is_err());
}
