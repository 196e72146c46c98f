//! `antiphon speak` as users run it, on tiny models. Sound goes only to devices that a test has defined.
//!
//! `ANTIPHON_TEST_CSM` names the folder that `tools/tiny_csm.py` makes. With it, and the default transcription model,
//! which may be downloaded, real words are spoken and read back. No other test reaches the network.

#[path = "../../antiphon/tests/speak/tiny.rs"]
#[allow(dead_code, reason = "the library's tests use the rest")]
mod tiny;

use std::{
    env, fs,
    io::{Read, Write},
    process::{Command, Output, Stdio},
};

use antiphon::Audio;
use serde_json::Value;
use tempfile::TempDir;
use tiny::{FRAME, Habit};

const TEXT: &str = "Here is a sentence, café.\nAnd here is another one.\n";

/// A working folder with the models `qwen` and `babbler`.
struct Home(TempDir);

impl Home {
    fn new() -> Self {
        let home = Self(TempDir::new().unwrap());
        tiny::write(&home.0.path().join("qwen"), "qwen3-tts-custom", Habit::Ends);
        tiny::write(&home.0.path().join("babbler"), "csm", Habit::Babbles);
        home.write("alsa.conf", "");
        home.write("hello.flac", include_bytes!("../../../samples/hello.flac"));
        home
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), contents).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    /// In `line`, `_` is a space within an argument.
    fn online(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_antiphon"));
        command.args(line.split(' ').map(|word| word.replace('_', " "))).args(["--device", "cpu", "--threads", "1"]);
        command.current_dir(&self.0).env("ALSA_CONFIG_PATH", self.0.path().join("alsa.conf"));
        command
    }

    fn command(&self, line: &str) -> Command {
        let mut command = self.online(line);
        command.env("HF_HUB_CACHE", self.0.path().join("hub")).env("HF_HUB_OFFLINE", "1");
        command
    }

    fn run(&self, line: &str, stdin: impl AsRef<[u8]>) -> Output {
        self.write("stdin", stdin);
        self.command(line).stdin(fs::File::open(self.0.path().join("stdin")).unwrap()).output().unwrap()
    }

    fn succeed(&self, line: &str, stdin: impl AsRef<[u8]>) -> (Vec<u8>, String) {
        succeeded(self.run(line, stdin))
    }
}

#[track_caller]
fn succeeded(output: Output) -> (Vec<u8>, String) {
    let err = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{err}");
    (output.stdout, err)
}

fn last_json(text: &str) -> Value {
    serde_json::from_str(text.lines().last().unwrap()).unwrap()
}

#[test]
fn every_source_of_text_gives_the_same_speech() {
    let (home, line) = (Home::new(), "speak -m qwen --seed 1 -o - -f pcm");
    let windows = format!("\u{feff}{}", TEXT.replace('\n', "\r\n"));
    home.write("utf16.txt", Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes)));
    let piped = home.succeed(line, TEXT).0;
    assert!(!piped.is_empty() && piped == home.succeed(line, windows).0);
    assert!(piped == home.succeed(&format!("{line} -i utf16.txt"), "").0);
    assert!(piped == home.succeed(&format!("{line} {}", TEXT.replace(' ', "_")), "").0);
}

#[test]
fn each_extension_gives_its_format_and_the_timings_its_length() {
    let home = Home::new();
    for (name, start) in [("a.wav", &b"RIFF"[..]), ("a.FLAC", b"fLaC"), ("a.mp3", b"\xff"), ("a.ogg", b"OggS")] {
        let timings = last_json(&home.succeed(&format!("speak Hello -m qwen --seed 1 --timings -o {name}"), "").1);
        assert!(home.read(name).starts_with(start));
        let seconds = Audio::bytes(home.read(name)).into_samples().unwrap().len() as f64 / 16_000.0;
        assert!((seconds - timings["audio_s"].as_f64().unwrap()).abs() < 0.05, "{name}");
        assert!(timings["load_s"].is_f64() && timings["run_s"].is_f64() && timings["first_audio_s"].is_f64());
    }
}

#[test]
fn a_cut_and_a_text_without_words_are_warnings() {
    let home = Home::new();
    assert!(home.succeed("speak x -m babbler -o a.wav", "").1.contains("warning: the speech of \"x\" was cut"));
    assert!(home.succeed("speak ... -m babbler -o a.wav", "").1.contains("no words"));
    assert_eq!(home.read("a.wav").len(), 44);
}

#[test]
fn a_pipe_is_spoken_while_it_is_open_and_a_closed_reader_ends_the_run() {
    let home = Home::new();
    let mut command = home.command("speak -m babbler -o - -f pcm");
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    stdin.write_all(b"Hello there.\n").unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0; 2 * FRAME]).unwrap();
    assert!(child.wait().unwrap().success());
}

#[test]
fn a_run_that_is_killed_leaves_the_old_file_and_no_other() {
    let home = Home::new();
    home.write("a.wav", "old");
    let files = || fs::read_dir(&home.0).unwrap().count();
    let (before, mut command) = (files(), home.command("speak -m babbler -o a.wav"));
    let mut child = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.as_mut().unwrap().write_all(b"Go.\n").unwrap();
    // The warning of the cut comes after the piece's audio.
    child.stderr.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    child.kill().and_then(|()| child.wait()).unwrap();
    assert_eq!((home.read("a.wav"), files()), (b"old".into(), before));
}

#[test]
#[cfg(target_os = "linux")]
fn the_speakers_get_the_samples_and_without_any_the_error_names_the_way_out() {
    let (home, line) = (Home::new(), "speak Hello -m qwen --seed 1");
    let output = home.run(line, "");
    let err = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(1) && err.contains("-o FILE") && err.lines().count() == 1, "{err}");
    if err.contains("not installed") {
        return println!("skipped: ALSA's library is not installed");
    }
    home.write("alsa.conf", "pcm.default { type file; file \"played\"; format raw; slave.pcm { type null } }");
    home.succeed(line, "");
    assert!(home.read("played") == home.succeed(&format!("{line} -o - -f pcm"), "").0);
}

#[test]
fn a_mistake_is_one_line_and_writes_nothing() {
    let home = Home::new();
    for (line, status, words) in [
        ("Hi -m qwen -o a.aiff", 2, "names no format"),
        ("Hi -m qwen -o missing/a.wav", 1, "cannot write missing/a.wav"),
        ("Hi -m missing -o new/", 1, "cannot write new/"),
        ("Hi -m qwen -o a.wav --voice nobody", 2, "no preset voice"),
        ("Hi -m qwen -o a.wav --voice missing.wav", 1, "cannot read missing.wav"),
        ("Hi -m qwen -o a.wav --voice hello.flac", 2, "cannot take a voice from a sample"),
        ("Hi -m qwen -o a.wav --top-p 2", 2, "top-p"),
        ("Hi -m babbler -o hello.flac --voice hello.flac", 2, "is the input"),
        ("Hi -m babbler -o a.wav --voice babbler/config.json", 1, "not audio"),
        ("Hi -m babbler -o a.wav --voice 1 --transcript Hi", 2, "goes with a recording"),
        ("Hi -m babbler -o a.wav --instruction Whisper", 2, "no instruction"),
        ("-m qwen -o a.wav -i hello.flac", 1, "hello.flac: it is not text"),
    ] {
        let output = home.run(&format!("speak {line}"), "");
        let err = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.code() == Some(status) && err.contains(words) && err.lines().count() == 1,
            "{line}: {err}"
        );
        assert!(!home.0.path().join("a.wav").exists());
    }
}

#[test]
fn the_list_has_the_names_that_voice_takes() {
    let home = Home::new();
    let names = String::from_utf8(home.succeed("speak -m qwen --list-voices", "").0).unwrap();
    assert!(names.lines().count() > 1);
    home.succeed(&format!("speak a -m qwen -o a.wav --voice {}", names.lines().last().unwrap()), "");
}

#[test]
fn bench_needs_only_the_configs() {
    let home = Home::new();
    for file in ["model.safetensors", "speech_tokenizer/model.safetensors", "vocab.json"] {
        fs::remove_file(home.0.path().join("qwen").join(file)).unwrap();
    }
    let out = home.succeed("bench speak -m qwen --random-weights --batch 2 --frames 20 --runs 1", "").0;
    let result: Value = serde_json::from_slice(&out).unwrap();
    assert_eq!((&result["frames"], &result["batch"]), (&20.into(), &2.into()));
    for key in ["ms_per_frame", "model_ms_per_frame", "codec_ms_per_frame", "first_audio_ms"] {
        assert!(result[key].is_f64(), "{key}");
    }
}

#[test]
fn a_model_that_knows_its_sentences_is_understood() {
    let Some(model) = env::var_os("ANTIPHON_TEST_CSM") else {
        return println!("skipped: ANTIPHON_TEST_CSM is not set");
    };
    let (home, model) = (Home::new(), std::path::absolute(model).unwrap());
    let [hello, everything, fox] = [
        "Hello, and welcome.",
        "Everything you hear is turned into text, right here on your own computer.",
        "The quick brown fox jumps over the lazy dog, and then it takes a nap in the garden.",
    ];
    // The transcriber hears "a quick" in the recording that the model learned from, too.
    let words = |text: &str| text.trim().to_lowercase().replace([',', '.', '!'], "").replace("a quick", "the quick");
    let all = format!("{hello} {everything}\n\n**{fox}**");
    for (text, file) in [(hello, "a.wav"), (everything, "a.mp3"), (fox, "a.opus"), (&all, "a.flac")] {
        let spoken = home.online(&format!("speak -o {file}")).arg("-m").arg(&model).arg(text).output().unwrap();
        assert_eq!(succeeded(spoken).1, "", "it must end by itself");
        let heard = succeeded(home.online(&format!("transcribe {file}")).output().unwrap()).0;
        assert_eq!(words(&String::from_utf8(heard).unwrap()), words(&text.replace("\n\n", " ").replace('*', "")));
    }

    // A sample with no transcript is transcribed, and is not heard again.
    succeeded(home.online("speak -o b.wav --voice a.wav").arg("-m").arg(&model).arg(fox).output().unwrap());
    let heard = succeeded(home.online("transcribe b.wav").output().unwrap()).0;
    assert_eq!(words(&String::from_utf8(heard).unwrap()), words(fox));
}
