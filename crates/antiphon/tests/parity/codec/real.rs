//! Trained Mimi against transformers, on more than the 10 s that its attention reaches.

use std::path::{Path, PathBuf};

use antiphon::{Audio, Engine};
use antiphon_graph::Precision;
use antiphon_models::{CodecModel, Coder};
use antiphon_weights::Checkpoint;
use serde::Deserialize;

use super::{coders, decode, encode};
use crate::{
    backends::Backend,
    fixture::{Tensors, Thinned, Written, write_tensors},
};

const WINDOW_FRAMES: usize = 125;

#[derive(Deserialize)]
struct Expected {
    codes: Vec<Vec<u32>>,
    decoded: Vec<Decoded>,
}

/// Samples within the first window, and after it.
#[derive(Deserialize)]
struct Decoded {
    codebooks: usize,
    early: Thinned,
    late: Thinned,
}

fn folder() -> Option<PathBuf> {
    let name = std::env::var("ANTIPHON_TEST_MIMI").inspect_err(|_| println!("skipped: ANTIPHON_TEST_MIMI is not set"));
    Some(Engine::default().inspect(&name.ok()?).unwrap().path)
}

/// The sample over and over, at 24 kHz by linear interpolation.
fn recording(samples: usize) -> Vec<f32> {
    let stored = Audio::bytes(include_bytes!("../../../../../samples/hello.flac").into()).into_samples().unwrap();
    let sample = |at: usize| {
        let ([before, after], thirds) = ([0, 1].map(|step| stored[(2 * at / 3 + step) % stored.len()]), 2 * at % 3);
        ((f64::from(before) * (3 - thirds) as f64 + f64::from(after) * thirds as f64) / 3.0) as f32
    };
    (0..samples).map(sample).collect()
}

fn check_mimi(layout: &str, [encoder, decoder]: &[Coder; 2]) {
    let Expected { codes, decoded } = serde_json::from_str(include_str!("../data/codec/real.json")).unwrap();
    let (backends, _turn) = Backend::all();
    for backend in backends.iter().filter(|backend| backend.is_fast()) {
        let (case, samples) =
            (format!("{layout} on {}", backend.name()), recording(codes.len() * encoder.frame_samples));
        let found = encode(&mut backend.load_graph(&encoder.graph, Precision::F32), encoder, &samples);
        for frames in [0..WINDOW_FRAMES, WINDOW_FRAMES..codes.len()] {
            let [found, codes] = [&found, &codes].map(|codes| codes[frames.clone()].concat());
            let equal = found.iter().zip(&codes).filter(|(found, code)| found == code).count();
            println!("{case}: {equal} of {} codes in frames {frames:?}", codes.len());
            assert!(100 * equal >= 99 * codes.len());
        }
        // The library's default is bf16.
        for (precision, least) in [(Precision::F32, 60.0), (Precision::Bf16, 35.0), (Precision::Int8, 25.0)] {
            let session = &mut backend.load_graph(&decoder.graph, precision);
            for Decoded { codebooks, early, late } in &decoded {
                let samples = decode(session, decoder, &codes, *codebooks);
                let (before, after) = samples.split_at(WINDOW_FRAMES * decoder.frame_samples);
                let decibels = [early.error(before), late.error(after)].map(|error| -20.0 * error.log10());
                println!("{case}: {decibels:.1?} dB in {precision:?} from {codebooks} codebooks");
                assert!(decibels.iter().all(|&decibels| decibels >= least));
            }
        }
    }
}

#[test]
fn mimi_gives_the_codes_and_samples_of_transformers() {
    folder().inspect(|folder| check_mimi("transformers' layout", &coders(folder)));
}

/// The file that Moshi ships, made from the weights in `folder`.
fn write_moshi_layout(folder: &Path, path: &Path) {
    const RENAMES: [(&str, &str); 17] = [
        ("convtr", "conv"),
        (".conv.conv.conv.", ".conv."),
        (".conv.conv.", ".conv."),
        (".model.", ".layers."),
        (".transformer.", "."),
        ("norm1", "input_layernorm"),
        ("norm2", "post_attention_layernorm"),
        ("linear", "mlp.fc"),
        ("layer_scale_1", "self_attn_layer_scale"),
        ("layer_scale_2", "mlp_layer_scale"),
        ("out_proj", "o_proj"),
        ("rvq_first", "semantic_residual_vector_quantizer"),
        ("rvq_rest", "acoustic_residual_vector_quantizer"),
        (".vq.", "."),
        ("._codebook", ".codebook"),
        ("embedding_sum", "embed_sum"),
        ("in_proj_weight", "q_proj.weight"),
    ];
    let (stored, wanted, model) = (Checkpoint::open(folder).unwrap(), Checkpoint::random(0), CodecModel::moshi());
    drop((model.encoder(&wanted, model.codebooks).unwrap(), model.decoder(&wanted).unwrap()));
    let read = |name: &str| stored.get(name, &stored.entries()[name].shape).unwrap().to_vec();
    // Rows i and 32 + i of a head become rows 2i and 2i + 1.
    let paired = |matrix: Vec<f32>| -> Vec<f32> {
        let rows = (0..512).map(|row| row / 64 * 64 + row % 2 * 32 + row % 64 / 2);
        rows.flat_map(|row| &matrix[row * 512..][..512]).copied().collect()
    };
    let convert = |(name, shape): (String, Vec<usize>)| {
        let source = RENAMES.iter().fold(name.clone(), |name, (from, to)| name.replace(from, to));
        let values = if source.contains("q_proj") {
            let [query, key, value] = ["q_proj", "k_proj", "v_proj"].map(|part| read(&source.replace("q_proj", part)));
            [paired(query), paired(key), value].concat()
        } else {
            read(&source)
        };
        (name, (shape, values))
    };
    write_tensors(path, &wanted.requested().into_iter().map(convert).collect::<Tensors>());
}

#[test]
fn moshis_file_gives_the_same() {
    let Some(folder) = folder() else { return };
    let file = Written::new("tokenizer.safetensors", |path| write_moshi_layout(&folder, path));
    let (model, checkpoint) = (CodecModel::read(&file.path).unwrap(), Checkpoint::safetensors([file.path.clone()]));
    let checkpoint = checkpoint.unwrap();
    check_mimi("moshi's layout", &[model.encoder(&checkpoint, 32).unwrap(), model.decoder(&checkpoint).unwrap()]);
}
