//! The command as users run it, on a tiny Whisper with random weights. No test reaches the network.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use antiphon_models::Family;
use antiphon_weights::{Checkpoint, Tensor};
use safetensors::{Dtype, tensor::TensorView};
use serde_json::{Value, json};
use tempfile::TempDir;

const COMMIT: &str = "0123456789012345678901234567890123456789";

/// A working folder with `a.wav` and `b.wav`, and a Hub cache that holds `whisper-base` in two shards.
struct Home(TempDir);

struct Run {
    status: i32,
    out: String,
    err: String,
}

/// A third of a second of noise.
fn wav(seed: u64) -> Vec<u8> {
    let (mut rng, len) = (fastrand::Rng::with_seed(seed), 10_000u32);
    let format = [16, 0x0001_0001, 16_000, 32_000, 0x0010_0002u32].map(u32::to_le_bytes);
    let header =
        [b"RIFF", &(len + 36).to_le_bytes()[..], b"WAVEfmt ", format.as_flattened(), b"data", &len.to_le_bytes()];
    header.concat().into_iter().chain((0..len).map(|_| rng.u8(..))).collect()
}

impl Home {
    fn new() -> Self {
        let home = Self(TempDir::new().unwrap());
        let model = home.model();
        home.write("a.wav", wav(1));
        home.write("b.wav", wav(2));
        home.write("hf/hub/models--openai--whisper-base/refs/main", COMMIT);
        for file in ["config.json", "generation_config.json"] {
            home.write(
                model.join(file),
                fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("../models/tests/data/whisper").join(file))
                    .unwrap(),
            );
        }
        let pieces: serde_json::Map<_, _> = (0..90).map(|id| (format!("Ġ<w{id}>"), json!(id))).collect();
        home.write(model.join("vocab.json"), json!(pieces).to_string());

        let checkpoint = Checkpoint::random(1);
        Family::Whisper.recognizer(&model, &checkpoint).unwrap();
        let tensors: Vec<_> = checkpoint
            .requested()
            .into_iter()
            .map(|(name, shape)| (Tensor::seeded(1, &name, &shape).to_vec(), name, shape))
            .collect();
        let mut index = serde_json::Map::new();
        for (shard, tensors) in
            ["one.safetensors", "two.safetensors"].into_iter().zip(tensors.chunks(tensors.len().div_ceil(2)))
        {
            let views = tensors.iter().map(|(values, name, shape)| {
                (name, TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap())
            });
            home.write(model.join(shard), safetensors::serialize(views, None).unwrap());
            index.extend(tensors.iter().map(|(_, name, _)| (name.clone(), json!(shard))));
        }
        home.write(model.join("model.safetensors.index.json"), json!({"weight_map": index}).to_string());
        home
    }

    fn model(&self) -> PathBuf {
        self.0.path().join("hf/hub/models--openai--whisper-base/snapshots").join(COMMIT)
    }

    fn write(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.0.path().join(path)).unwrap()
    }

    /// With `a.wav` on standard input.
    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_antiphon"));
        command.args(line.split(' ')).current_dir(&self.0).stdin(fs::File::open(self.0.path().join("a.wav")).unwrap());
        command.env("HF_HUB_CACHE", self.0.path().join("hf/hub")).env("HF_HUB_OFFLINE", "1");
        command
    }

    fn run(&self, line: &str) -> Run {
        let output = self.command(line).output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Run { status: output.status.code().unwrap(), out, err }
    }

    fn ok(&self, line: &str) -> String {
        let run = self.run(line);
        assert_eq!(run.status, 0, "{line}: {}", run.err);
        run.out
    }

    fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.ok(line)).unwrap()
    }
}

#[test]
fn every_format_carries_the_same_text() {
    let home = Home::new();
    let text = home.ok("transcribe --whole a.wav");
    assert!(text.starts_with("<w") && text.lines().count() == 1, "{text}");
    assert_eq!(home.ok("transcribe --whole -"), text);

    let record = home.json("transcribe --whole a.wav --format json --word-timestamps");
    assert_eq!(
        (&record["file"], &record["text"], &record["duration"]),
        (&json!("a.wav"), &json!(text.trim()), &json!(0.313))
    );
    let words = record["segments"].as_array().unwrap().iter().flat_map(|segment| segment["words"].as_array().unwrap());
    assert!(words.map(|word| word["text"].as_str().unwrap()).eq(text.split_whitespace()));

    let lines: Vec<Value> = home
        .ok("transcribe --whole a.wav b.wav --format jsonl")
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert_eq!((&lines[0]["text"], &lines[1]["file"]), (&record["text"], &json!("b.wav")));
    assert_eq!(home.json("transcribe --whole a.wav b.wav --format json"), json!(lines));

    assert!(home.ok("transcribe --whole a.wav --format srt").starts_with("1\n00:00:00,000 --> 00:00:00,"));
    let vtt = home.ok("transcribe --whole a.wav --format vtt");
    assert!(vtt.starts_with("WEBVTT\n\n00:00:00.000 --> ") && vtt.contains("&lt;w") && !vtt.contains('<'), "{vtt}");
}

#[test]
fn a_broken_file_fails_alone() {
    let home = Home::new();
    home.write("notes.wav", "not audio at all");
    home.write("cut.wav", &wav(1)[..1000]);
    let run = home.run("transcribe --whole a.wav notes.wav missing.wav cut.wav b.wav --format json");
    let files: Vec<Value> = serde_json::from_str(&run.out).unwrap();
    assert!(files.iter().map(|file| &file["file"]).eq(["a.wav", "cut.wav", "b.wav"].iter()));
    let starts = ["error: notes.wav: not audio", "error: missing.wav: cannot read", "warning: cut.wav: "];
    assert!(
        run.err.lines().count() == 3 && run.err.lines().zip(starts).all(|(line, start)| line.starts_with(start)),
        "{}",
        run.err
    );
    assert_eq!(run.status, 1);
}

#[test]
fn a_folder_gives_a_file_for_each_recording() {
    let home = Home::new();
    for name in ["in/x.wav", "in/x.MP3", "in/deep/y.1.wav", "in/.hidden.wav", "in/readme.md"] {
        home.write(name, wav(1));
    }
    home.ok("transcribe --whole in --format srt -o out/");
    let expected = home.ok("transcribe --whole a.wav --format srt");
    assert_eq!(
        ["out/x.wav.srt", "out/x.MP3.srt", "out/deep/y.1.srt"].map(|name| home.read(name) == expected),
        [true; 3]
    );
    assert_eq!(fs::read_dir(home.0.path().join("out")).unwrap().count(), 3);
}

#[test]
fn output_never_replaces_a_recording_or_a_result_with_nothing() {
    let home = Home::new();
    home.ok("transcribe --whole a.wav -o a.vtt");
    let result = home.read("a.vtt");
    assert!(result.starts_with("WEBVTT"));
    home.write("empty.wav", "");
    assert_eq!(home.run("transcribe empty.wav -o a.vtt").status, 1);
    assert_eq!(home.read("a.vtt"), result);

    home.write("memo", wav(1));
    for (line, victim) in [("transcribe memo -o ./memo", "memo"), ("transcribe -o a.wav b.wav", "a.wav")] {
        assert_eq!(home.run(line).status, 2);
        assert_eq!(fs::read(home.0.path().join(victim)).unwrap(), wav(1));
    }
}

#[test]
fn failures_have_one_line_and_the_right_status() {
    let home = Home::new();
    let config = fs::read_to_string(home.model().join("config.json")).unwrap();
    for entry in fs::read_dir(home.model()).unwrap().map(Result::unwrap) {
        home.write(Path::new("wider").join(entry.file_name()), fs::read(entry.path()).unwrap());
    }
    home.write("wider/config.json", config.replace("\"encoder_ffn_dim\": 70", "\"encoder_ffn_dim\": 71"));
    home.write("long.wav", [&wav(1)[..40], &[0xff; 4], &[0; 64_000]].concat());
    for (line, status, cause) in [
        ("transcribe nothing.wav", 1, "nothing.wav"),
        ("transcribe a.wav -m wisper", 1, "one of moonshine-tiny"),
        ("transcribe a.wav -m whisper-small", 1, "HF_HUB_OFFLINE"),
        ("transcribe a.wav -m wider", 1, "model.encoder.layers.0.fc1.weight has shape [70, 48]"),
        ("transcribe a.wav -o no/such/folder.txt", 1, "cannot write"),
        ("transcribe hf", 1, "no recordings"),
        ("transcribe --whole long.wav", 1, "longer than"),
        (
            if cfg!(target_os = "macos") {
                "transcribe a.wav --device dx12"
            } else {
                "transcribe a.wav --device metal"
            },
            1,
            " device: ",
        ),
        ("transcribe a.wav --language klingon", 2, "one of de en"),
        ("transcribe a.wav b.wav --format srt", 2, "-o FOLDER/"),
        ("transcribe a.wav --word-timestamps", 2, "json"),
        ("transcribe - -", 2, "only once"),
    ] {
        let run = home.run(line);
        assert!(
            run.status == status && run.err.contains(cause) && run.err.lines().count() == 1,
            "{line}: {} {}",
            run.status,
            run.err
        );
    }
    assert_eq!(home.run("transcribe a.wav --threads 0").status, 2);
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let (home, (reader, writer)) = (Home::new(), std::io::pipe().unwrap());
    drop(reader);
    let output = home.command("transcribe --whole a.wav b.wav").stdout(writer).stderr(Stdio::piped()).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty());
}

#[test]
fn timings_and_benchmarks_are_json() {
    let home = Home::new();
    let run = home.run("transcribe --whole a.wav --timings --device cpu --language de-AT --translate");
    let timings: Value = serde_json::from_str(run.err.lines().last().unwrap()).unwrap();
    assert!(
        [&timings["load_s"], &timings["run_s"], &timings["stages"]["encode_s"]].iter().all(|seconds| seconds.is_f64())
    );
    assert_eq!(timings["precision"], "int8");

    home.write(
        "configs/config.json",
        fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("../models/tests/data/moonshine/config.json")).unwrap(),
    );
    let bench = home.json("bench transcribe -m configs --random-weights --batch 3 --tokens 5 --runs 2");
    assert_eq!([&bench["clips"], &bench["tokens"], &bench["runs"]], [3, 15, 2]);
    assert!(bench["median_s"].is_f64() && bench["audio_s"] == 30.0);
}

#[test]
fn models_devices_and_inspect_describe_this_machine() {
    let home = Home::new();
    let models = home.ok("models");
    let on_disk: Vec<_> = models.lines().filter(|line| line.ends_with("yes")).collect();
    assert!(matches!(on_disk[..], [line] if line.starts_with("whisper-base (default)")), "{models}");
    let devices = home.run("devices");
    assert!(
        devices.out.lines().any(|line| line.starts_with("cpu ")) && !devices.err.contains("XDG"),
        "{}",
        devices.err
    );
    let about = home.ok("inspect openai/whisper-base --tensors");
    assert!(
        ["de en", "transcribe, translate", " 0 unused", "[48, 80, 3]"].iter().all(|fact| about.contains(fact)),
        "{about}"
    );
}
