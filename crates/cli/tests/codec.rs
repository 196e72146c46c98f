//! `antiphon codec` as users run it, on a tiny Mimi with random weights. No test reaches the network.

use std::{
    fs,
    process::{Command, Output},
};

use antiphon::Audio;
use antiphon_models::CodecModel;
use antiphon_weights::{Checkpoint, Tensor};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::{Value, json};
use tempfile::TempDir;

const FRAME: usize = 1920;
/// In the sample, at 24 kHz, counting a partial last one.
const FRAMES: usize = 70;

/// A working folder that is also the model, with the sample as `a.flac`.
struct Home(TempDir);

impl Home {
    fn new() -> Self {
        let home = Self(TempDir::new().unwrap());
        let config = json!({
            "model_type": "mimi", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1,
            "num_attention_heads": 1, "num_filters": 2, "num_quantizers": 8, "codebook_size": 64,
            "vector_quantization_hidden_dimension": 16,
        });
        home.write("config.json", config.to_string());
        home.write("a.flac", include_bytes!("../../../samples/hello.flac"));
        let (model, checkpoint) = (CodecModel::read(home.0.path()).unwrap(), Checkpoint::random(1));
        model.encoder(&checkpoint, 8).and(model.decoder(&checkpoint)).unwrap();
        let seeded = |(name, shape): (String, Vec<usize>)| (Tensor::seeded(1, &name, &shape).to_vec(), name, shape);
        let tensors: Vec<_> = checkpoint.requested().into_iter().map(seeded).collect();
        let views = tensors.iter().map(|(values, name, shape)| {
            (name, TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap())
        });
        home.write("model.safetensors", safetensors::serialize(views, None).unwrap());
        home
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), contents).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    /// With the file `stdin` on standard input.
    fn run(&self, line: &str, stdin: &str) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_antiphon"));
        command.args(line.split(' ')).args(["-m", ".", "--device", "cpu", "--threads", "1"]).current_dir(&self.0);
        command.stdin(fs::File::open(self.0.path().join(stdin)).unwrap()).output().unwrap()
    }

    fn ok(&self, line: &str, stdin: &str) -> Output {
        let output = self.run(line, stdin);
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        output
    }

    /// The command must fail with one line that holds `cause`, and change no file.
    fn fails(&self, line: &str, status: i32, cause: &str) {
        let files = || {
            let paths = fs::read_dir(&self.0).unwrap().map(|entry| entry.unwrap().path());
            paths.map(|path| (fs::read(&path).unwrap(), path)).collect::<std::collections::BTreeSet<_>>()
        };
        let (before, output) = (files(), self.run(line, "a.flac"));
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(message.contains(cause) && message.lines().count() == 1, "{line}: {message}");
        assert!(output.status.code() == Some(status) && files() == before, "{line}: {}", output.status);
    }
}

fn codes_file(name: &str, dtype: Dtype, shape: &[usize], data: &[u8]) -> Vec<u8> {
    safetensors::serialize([(name, TensorView::new(dtype, shape.into(), data).unwrap())], None).unwrap()
}

#[test]
fn audio_goes_to_codes_and_back_through_files_and_pipes() {
    let home = Home::new();
    let timings = home.ok("codec encode a.flac -o all --timings", "a.flac").stderr;
    assert_eq!(serde_json::from_slice::<Value>(&timings).unwrap()["frames"], FRAMES);
    home.write("few", home.ok("codec encode - -o - --codebooks 3", "a.flac").stdout);
    let files = ["all", "few"].map(|name| home.read(name));
    let [all, few] = files.each_ref().map(|file| SafeTensors::deserialize(file).unwrap().tensor("codes").unwrap());
    assert_eq!((all.shape(), few.shape(), few.dtype()), (&[8, FRAMES][..], &[3, FRAMES][..], Dtype::I64));
    assert!(all.data().starts_with(few.data()));

    home.ok("codec decode few -o b.wav", "a.flac");
    assert_eq!(Audio::bytes(home.read("b.wav")).into_samples_at(24_000).unwrap().len(), FRAMES * FRAME);
    let narrow: Vec<u8> = few.data().iter().step_by(8).copied().collect();
    home.write("batch", codes_file("codes", Dtype::U8, &[1, 3, FRAMES], &narrow));
    assert!(home.read("b.wav").ends_with(&home.ok("codec decode - -o - --format pcm", "batch").stdout));

    home.write("empty", codes_file("codes", Dtype::I32, &[8, 0], &[]));
    assert!(home.ok("codec decode empty -o - --format pcm", "a.flac").stdout.is_empty());
}

#[test]
fn damaged_codes_are_refused_and_leave_the_output_alone() {
    let home = Home::new();
    home.write("out.wav", "kept");
    let good = codes_file("codes", Dtype::U8, &[2, 2], &[1, 2, 3, 4]);
    let cases = [
        (Vec::new(), "not a safetensors file"),
        (good[..good.len() - 1].into(), "damaged"),
        (home.read("a.flac"), "not a safetensors file"),
        (home.read("model.safetensors"), "no tensor called codes"),
        (codes_file("codes", Dtype::F32, &[1, 1], &[0; 4]), "stored as F32"),
        (codes_file("codes", Dtype::U8, &[4], &[0; 4]), "shape [4]"),
        (codes_file("codes", Dtype::U8, &[0, 4], &[]), "0 codebooks"),
        (codes_file("codes", Dtype::U8, &[9, 1], &[0; 9]), "9 codebooks, but this codec has 8"),
        (codes_file("codes", Dtype::U8, &[2, 2], &[0, 0, 64, 0]), "frame 0 has the code 64 in codebook 1"),
        (codes_file("codes", Dtype::I16, &[1, 2], &[0, 0, 255, 255]), "frame 1 has the code -1"),
        (codes_file("codes", Dtype::I64, &[1, 1], &(1u64 << 32).to_le_bytes()), "the code 4294967296"),
    ];
    for (contents, cause) in cases {
        home.write("codes", contents);
        home.fails("codec decode codes -o out.wav", 1, cause);
    }
    home.write("codes", good);
    home.fails("codec decode codes -o codes", 2, "is the input");
    home.fails("codec decode absent -o out.wav", 1, "absent");
}

#[test]
fn encoding_refuses_bad_arguments_and_writes_nothing() {
    let home = Home::new();
    home.fails("codec encode a.flac -o codes --codebooks 9", 2, "1 to 8 codebooks");
    home.fails("codec encode a.flac -o a.flac", 2, "is the input");
    home.fails("codec encode a.flac -o b.wav", 2, "names a recording");
    home.fails("codec encode a.flac -o absent/codes", 1, "cannot write absent/codes");
    home.fails("codec encode absent.wav -o codes", 1, "absent.wav");
    home.fails("codec encode config.json -o codes", 1, "config.json");
}

#[test]
fn bench_times_all_four_directions() {
    let home = Home::new();
    fs::remove_file(home.0.path().join("model.safetensors")).unwrap();
    let output = home.ok("bench codec a.flac --random-weights --runs 1 --batch 2", "a.flac");
    let line: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((&line["frames"], &line["ms_per_frame"]), (&json!(FRAMES), &line["decode_stream"]["ms_per_frame"]));
    for direction in ["encode", "encode_stream", "decode", "decode_stream"] {
        assert!(line[direction]["runs"] == 1 && line[direction]["ms_per_frame"].is_f64(), "{line}");
    }
}
