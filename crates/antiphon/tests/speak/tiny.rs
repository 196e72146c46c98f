//! Tiny speech models in folders, from the configs and tokenizers of the parity tests. The command's tests share them.

use std::{fs, path::Path};

use antiphon_models::{CODEC_FOLDER, CodecModel, SpeakerEncoder, VoiceModel};
use antiphon_weights::{Checkpoint, Tensor, read_json};
use safetensors::{Dtype, tensor::TensorView};
use serde_json::Value;

pub const FRAME: usize = 1920;

/// How a model behaves.
#[derive(Clone, Copy, PartialEq)]
pub enum Habit {
    /// It ends a piece by chance, after some tens of frames.
    Ends,
    /// As CSM, it never draws its end.
    Babbles,
    /// The same, and its codec gives only zeros.
    Silent,
    /// Its logits are all equal, so at temperature 0 every code is 0, whatever the prompt. That is CSM's end.
    Flat,
}

/// `family` is `csm`, or `qwen3-tts-` and then `base`, `custom` or `design`.
pub fn write(folder: &Path, family: &str, habit: Habit) {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../antiphon/tests/parity/data/voice");
    let mut fixture: Value = read_json(&fixtures.join(format!("{family}.json"))).unwrap();
    let (config, is_csm) = (&mut fixture["files"]["config.json"], family == "csm");
    if is_csm && habit == Habit::Ends {
        config["codec_config"]["codebook_size"] = 2.into();
    }
    (if is_csm { config } else { &mut config["talker_config"] })["max_position_embeddings"] = 2048.into();
    let codec_folder = if is_csm { folder.into() } else { folder.join(CODEC_FOLDER) };
    fs::create_dir_all(&codec_folder).unwrap();
    for (name, content) in fixture["files"].as_object().unwrap() {
        fs::write(folder.join(name), content.as_str().map_or_else(|| content.to_string(), String::from)).unwrap();
    }

    let (main, separate) = (Checkpoint::random(1), Checkpoint::random(1));
    let (model, codec) = (VoiceModel::describe(folder, &main).unwrap(), CodecModel::read(&codec_folder).unwrap());
    let of_codec = if is_csm { &main } else { &separate };
    codec.decoder(of_codec).and(codec.encoder(of_codec, model.codebooks)).unwrap();
    if model.abilities.speaker_vector.is_some() {
        SpeakerEncoder::describe(folder, &main).unwrap();
    }
    save(&codec_folder, of_codec, habit);
    save(folder, &main, habit);
}

fn save(folder: &Path, checkpoint: &Checkpoint, habit: Habit) {
    let tensors = checkpoint.requested().into_iter().map(|(name, shape)| {
        let gain = match habit {
            Habit::Silent if name.starts_with("codec_model.decoder.") => 0.0,
            Habit::Flat if name.contains("head") => 0.0,
            Habit::Ends if name.contains("head") => 0.3,
            _ => 1.0,
        };
        let values = Vec::from_iter(Tensor::seeded(1, &name, &shape).to_vec().into_iter().map(|value| value * gain));
        (name, shape, values)
    });
    let tensors: Vec<_> = tensors.collect();
    let views = tensors.iter().map(|(name, shape, values)| {
        (name, TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap())
    });
    fs::write(folder.join("model.safetensors"), safetensors::serialize(views, None).unwrap()).unwrap();
}
