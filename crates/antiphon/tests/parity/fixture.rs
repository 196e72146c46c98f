//! Random models and adapters, written to disk in each of the forms that people have them in.

use std::{
    collections::BTreeMap,
    env, fs,
    path::{Path, PathBuf},
};

use antiphon_graph::conformance::relative_error;
use antiphon_models::{ADAPTER_FILES, CONFIG_FILE, LanguageModel};
use antiphon_weights::{Checkpoint, SINGLE_FILE, Tensor};
use safetensors::{Dtype, tensor::TensorView};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::gguf::{self, Types};

const TINY: [(&str, &str); 7] = [
    ("qwen3.5", include_str!("data/qwen3.5.json")),
    ("qwen3.5-moe", include_str!("data/qwen3.5-moe.json")),
    ("qwen3.5-odd", include_str!("data/qwen3.5-odd.json")),
    ("llama3", include_str!("data/llama3.json")),
    ("llama-linear", include_str!("data/llama-linear.json")),
    ("qwen3", include_str!("data/qwen3.json")),
    ("outliers", include_str!("data/outliers.json")),
];

pub type Shapes = BTreeMap<String, Vec<usize>>;
/// Shapes and values by name.
pub type Tensors = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

#[derive(Deserialize)]
pub struct Fixture {
    pub name: String,
    seed: u64,
    pub config: Value,
    edits: Vec<Edit>,
    pub tensors: Shapes,
    pub tokens: Vec<u32>,
    /// After each token, as are the choices and the last layer's experts.
    pub logits: Thinned,
    pub choices: Vec<u32>,
    pub last_routes: Vec<f32>,
    pub adapters: Vec<AdapterFixture>,
    /// What transformers' own logits lose when its linear layers round in each of several ways.
    #[serde(default)]
    pub rounding_errors: BTreeMap<String, f64>,
}

#[derive(Deserialize, Clone)]
pub struct AdapterFixture {
    pub config: Value,
    pub tensors: Shapes,
    pub logits: Thinned,
}

#[derive(Deserialize)]
pub struct Edit {
    suffix: String,
    gain: f32,
    shift: f32,
    row: Option<usize>,
    column: Option<usize>,
}

#[derive(Deserialize, Clone)]
pub struct Thinned {
    step: usize,
    values: Vec<f32>,
}

impl Thinned {
    pub fn error(&self, found: &[f32]) -> f64 {
        relative_error(&found.iter().copied().step_by(self.step).collect::<Vec<_>>(), &self.values)
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Form {
    /// As Qwen3.5 is released: beside a vision tower, with its experts stacked.
    Released,
    /// As `save_pretrained` writes a text model: with a tensor for each expert.
    Saved,
    Gguf(Types),
    /// With a block for drafting tokens, and each expert's gate and up rows together.
    NewerGguf,
}

/// Files that last as long as this does.
pub struct Written {
    pub path: PathBuf,
    _folder: TempDir,
}

impl Written {
    pub fn new(file: &str, write: impl FnOnce(&Path)) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(file);
        write(&path);
        Self { path, _folder: folder }
    }

    fn folder([config_file, weights_file]: [&str; 2], config: &Value, tensors: &Tensors) -> Self {
        Self::new("", |folder| {
            fs::write(folder.join(config_file), config.to_string()).unwrap();
            write_tensors(&folder.join(weights_file), tensors);
        })
    }

    pub fn describe(&self) -> Result<LanguageModel, antiphon_models::Error> {
        LanguageModel::describe(&self.path, &Checkpoint::open(&self.path)?)
    }
}

/// A fixture, with `name` as one more of its fields.
fn parse<T: DeserializeOwned>(name: &str, text: &str) -> T {
    let mut fields: Value = serde_json::from_str(text).unwrap();
    fields["name"] = name.into();
    serde_json::from_value(fields).unwrap()
}

pub fn parse_named<T: DeserializeOwned>(tiny: &[(&str, &str)], name: &str) -> T {
    parse(name, tiny.iter().find(|fixture| fixture.0 == name).unwrap().1)
}

/// The file that `variable` names, or else all the `tiny` fixtures.
pub fn parse_all<T: DeserializeOwned>(tiny: &[(&str, &str)], variable: &str) -> Vec<T> {
    match env::var(variable) {
        Ok(path) => vec![parse(&path, &fs::read_to_string(&path).unwrap())],
        Err(_) => tiny.iter().map(|(name, text)| parse(name, text)).collect(),
    }
}

impl Fixture {
    pub fn named(name: &str) -> Self {
        parse_named(&TINY, name)
    }

    pub fn all() -> Vec<Self> {
        parse_all(&TINY, "ANTIPHON_PARITY_FIXTURE")
    }

    pub fn family(&self) -> &str {
        self.config["model_type"].as_str().unwrap().trim_end_matches("_text")
    }

    pub fn is_qwen35(&self) -> bool {
        self.family().starts_with("qwen3_5")
    }

    pub fn size(&self, key: &str) -> usize {
        self.config[key].as_u64().unwrap_or_else(|| panic!("no {key}")) as usize
    }

    /// The forms that hold its weights exactly.
    pub fn forms(&self) -> Vec<Form> {
        let usual = [Form::Saved, Form::Gguf(Types::F32)];
        usual.into_iter().chain([Form::Released, Form::NewerGguf].into_iter().filter(|_| self.is_qwen35())).collect()
    }

    pub fn weights(&self) -> Tensors {
        self.tensors
            .iter()
            .map(|(name, shape)| (name.clone(), seeded_values(self.seed, name, shape, &self.edits)))
            .collect()
    }

    pub fn write(&self, form: Form) -> Written {
        let (files, weights) = ([CONFIG_FILE, SINGLE_FILE], self.weights());
        match form {
            Form::Saved => Written::folder(files, &self.config, &weights.into_iter().flat_map(unstacked).collect()),
            Form::Released => {
                let mut text = self.config.clone();
                let tied = text.as_object_mut().unwrap().remove("tie_word_embeddings").unwrap_or(false.into());
                let config = json!({"model_type": self.family(), "text_config": text, "tie_word_embeddings": tied});
                let mut weights: Tensors = weights.into_iter().map(|(name, tensor)| (nested(&name), tensor)).collect();
                weights.insert("model.visual.pos_embed.weight".into(), (vec![1], vec![0.0]));
                Written::folder(files, &config, &weights)
            }
            Form::Gguf(types) => gguf::convert(self, weights, false).write(types),
            Form::NewerGguf => gguf::convert(self, weights, true).write(Types::F32),
        }
    }

    /// An adapter for a model that was loaded from `form`.
    pub fn write_adapter(&self, adapter: &AdapterFixture, form: Form) -> Written {
        let head =
            ["lm_head.weight", "model.embed_tokens.weight"].into_iter().find(|name| self.tensors.contains_key(*name));
        let tensors = adapter.tensors.iter().map(|(name, shape)| {
            let source = if name.ends_with("lm_head.base_layer.weight") { head.unwrap() } else { name };
            let path = name.strip_prefix("base_model.model.").unwrap();
            let path = if form == Form::Released { nested(path) } else { path.into() };
            (format!("base_model.model.{path}"), seeded_values(self.seed, source, shape, &[]))
        });
        Written::folder(ADAPTER_FILES, &adapter.config, &tensors.collect())
    }
}

pub fn seeded_values(seed: u64, name: &str, shape: &[usize], edits: &[Edit]) -> (Vec<usize>, Vec<f32>) {
    let (mut values, width) = (Tensor::seeded(seed, name, shape).to_vec(), shape[shape.len() - 1]);
    for edit in edits.iter().filter(|edit| name.ends_with(&edit.suffix)) {
        for (at, value) in values.iter_mut().enumerate() {
            if edit.row.is_none_or(|row| row == at / width) && edit.column.is_none_or(|column| column == at % width) {
                *value = *value * edit.gain + edit.shift;
            }
        }
    }
    (shape.into(), values)
}

pub fn write_tensors(path: &Path, tensors: &Tensors) {
    let views = tensors.iter().map(|(name, (shape, values))| {
        (name, TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap())
    });
    safetensors::serialize_to_file(views, None, path).unwrap();
}

fn nested(name: &str) -> String {
    name.strip_prefix("model.").map_or(name.into(), |rest| format!("model.language_model.{rest}"))
}

/// A stack of experts as a tensor for each matrix, and any other tensor as it is.
fn unstacked((name, (shape, values)): (String, (Vec<usize>, Vec<f32>))) -> Tensors {
    let Some((mlp, stack)) = name.split_once(".experts.") else { return [(name, (shape, values))].into() };
    let parts = if stack == "down_proj" { &["down_proj"][..] } else { &["gate_proj", "up_proj"] };
    let shape = [shape[1] / parts.len(), shape[2]];
    let matrices = values.chunks(shape[0] * shape[1]).enumerate().map(|(at, matrix)| {
        (
            format!("{mlp}.experts.{}.{}.weight", at / parts.len(), parts[at % parts.len()]),
            (shape.into(), matrix.into()),
        )
    });
    matrices.collect()
}
