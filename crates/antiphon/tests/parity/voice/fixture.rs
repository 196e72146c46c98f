//! Random speech models, what their references say with them, and the forms that they take on disk.

use std::{collections::BTreeMap, fs, path::Path};

use antiphon_models::{CODEC_FOLDER, CONFIG_FILE, CodecModel, Coder, Family, SpeakerEncoder, VoiceModel};
use antiphon_text::Tokenizer;
use antiphon_weights::{Checkpoint, SINGLE_FILE};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::fixture::{Edit, Tensors, Thinned, Written, parse_all, parse_named, seeded_values, write_tensors};

const TINY: [(&str, &str); 6] = [
    ("csm", include_str!("../data/voice/csm.json")),
    ("csm-untied", include_str!("../data/voice/csm-untied.json")),
    ("qwen3-tts-custom", include_str!("../data/voice/qwen3-tts-custom.json")),
    ("qwen3-tts-design", include_str!("../data/voice/qwen3-tts-design.json")),
    ("qwen3-tts-base", include_str!("../data/voice/qwen3-tts-base.json")),
    ("qwen3-tts-outliers", include_str!("../data/voice/qwen3-tts-outliers.json")),
];

#[derive(Deserialize)]
pub struct Fixture {
    pub name: String,
    pub seed: u64,
    edits: Vec<Edit>,
    /// The most frames in a case.
    pub frames: usize,
    /// Everything but the weights.
    pub files: BTreeMap<String, Value>,
    /// CSM's config as transformers 5 saves it.
    pub saved_config: Option<Value>,
    pub cases: Vec<Case>,
    /// What the reference's own logits lose in the first case when its linear layers round in each of several ways.
    #[serde(default)]
    pub rounding_errors: BTreeMap<String, f64>,
}

#[derive(Deserialize)]
pub struct Case {
    pub text: String,
    pub speaker: Option<String>,
    pub language: Option<String>,
    pub instruction: Option<String>,
    pub layout: Option<String>,
    #[serde(default)]
    pub turns: Vec<Recording>,
    /// Whether the turn gives only a speaker's vector.
    #[serde(default)]
    pub vector_only: bool,
    /// With the likeliest code taken at each step.
    pub codes: Vec<u32>,
    /// After bans and penalties.
    pub first_log_probabilities: Vec<f32>,
    pub logits: Thinned,
    pub samples: Thinned,
}

/// Its sound is noise, seeded by its text.
#[derive(Deserialize)]
pub struct Recording {
    #[serde(default)]
    pub speaker: u32,
    pub text: String,
    pub frames: usize,
}

/// Every part of a speech model.
pub struct Model {
    pub voice: VoiceModel,
    pub encoder: Coder,
    pub decoder: Coder,
    pub speaker: Option<SpeakerEncoder>,
    pub tokenizer: Tokenizer,
    pub checkpoint: Checkpoint,
    pub files: Written,
}

impl Model {
    /// `open` gives the checkpoint of a folder. Also returns that of the codec, if it has its own.
    fn describe(files: Written, open: impl Fn(&Path) -> Checkpoint) -> (Self, Option<Checkpoint>) {
        let (folder, checkpoint) = (&files.path, open(&files.path));
        let voice = VoiceModel::describe(folder, &checkpoint).unwrap();
        let codec_folder = (voice.family == Family::Qwen3Tts).then(|| folder.join(CODEC_FOLDER));
        let (codec, own) =
            (CodecModel::read(codec_folder.as_ref().unwrap_or(folder)).unwrap(), codec_folder.as_deref().map(open));
        let model = Self {
            encoder: codec.encoder(own.as_ref().unwrap_or(&checkpoint), voice.codebooks).unwrap(),
            decoder: codec.decoder(own.as_ref().unwrap_or(&checkpoint)).unwrap(),
            speaker: voice.abilities.speaker_vector.map(|_| SpeakerEncoder::describe(folder, &checkpoint).unwrap()),
            tokenizer: Tokenizer::from_folder(folder).unwrap(),
            voice,
            checkpoint,
            files,
        };
        (model, own)
    }
}

impl Fixture {
    pub fn named(name: &str) -> Self {
        parse_named(&TINY, name)
    }

    pub fn all() -> Vec<Self> {
        parse_all(&TINY, "ANTIPHON_PARITY_VOICE")
    }

    pub fn write_configs(&self) -> Written {
        Written::new("", |folder| {
            fs::create_dir(folder.join(CODEC_FOLDER)).unwrap();
            for (name, content) in &self.files {
                fs::write(folder.join(name), content.as_str().map_or_else(|| content.to_string(), String::from))
                    .unwrap();
            }
        })
    }

    fn weights(&self, checkpoint: &Checkpoint) -> Tensors {
        let values =
            |(name, shape): (String, Vec<usize>)| (name.clone(), seeded_values(self.seed, &name, &shape, &self.edits));
        checkpoint.requested().into_iter().map(values).collect()
    }

    /// The model from files laid out like the release's. One without edits needs no weights on disk.
    pub fn released(&self) -> Model {
        let (model, codec) = Model::describe(self.write_configs(), |_| Checkpoint::random(self.seed));
        if self.edits.is_empty() {
            return model;
        }
        let (folder, weights) = (&model.files.path, self.weights(&model.checkpoint));
        match codec {
            Some(codec) => {
                write_tensors(&folder.join(SINGLE_FILE), &weights);
                write_tensors(&folder.join(CODEC_FOLDER).join(SINGLE_FILE), &self.weights(&codec));
            }
            None => self.write_csm_release(folder, weights),
        }
        Model::describe(model.files, |folder| Checkpoint::open(folder).unwrap()).0
    }

    /// Shards under names of their own, with the audio table twice, beside a file in Sesame's layout.
    fn write_csm_release(&self, folder: &Path, mut weights: Tensors) {
        let table = weights["depth_decoder.model.embed_tokens.weight"].clone();
        weights.entry("backbone_model.embed_tokens.embed_audio_tokens.weight".into()).or_insert(table);
        let (later, mut map) = (weights.split_off("codec_model"), BTreeMap::new());
        for (file, shard) in [("transformers-1.safetensors", weights), ("transformers-2.safetensors", later)] {
            write_tensors(&folder.join(file), &shard);
            map.extend(shard.into_keys().map(|name| (name, file)));
        }
        let (mut config, index) = (self.files[CONFIG_FILE].clone(), "transformers.safetensors.index.json");
        config["transformers_weights"] = index.into();
        fs::write(folder.join(CONFIG_FILE), config.to_string()).unwrap();
        fs::write(folder.join(index), json!({"weight_map": map}).to_string()).unwrap();
        write_tensors(&folder.join(SINGLE_FILE), &[("audio_head".into(), (vec![1], vec![0.0]))].into());
    }

    /// A tiny CSM as transformers 5 saves it.
    pub fn saved(&self) -> Option<Model> {
        let config = self.saved_config.as_ref().filter(|_| !self.edits.is_empty())?;
        let files = self.write_configs();
        fs::write(files.path.join(CONFIG_FILE), config.to_string()).unwrap();
        let model = Model::describe(files, |_| Checkpoint::random(self.seed)).0;
        write_tensors(&model.files.path.join(SINGLE_FILE), &self.weights(&model.checkpoint));
        Some(Model::describe(model.files, |folder| Checkpoint::open(folder).unwrap()).0)
    }
}
