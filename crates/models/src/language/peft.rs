//! The files of a LoRA adapter as PEFT saves them, apart from any model.

use std::{
    collections::BTreeMap,
    fmt::Display,
    path::{Path, PathBuf},
};

use antiphon_weights::{Checkpoint, Tensor};
use regex_lite::Regex;
use serde_json::{Map, Value};

use super::MOST_CHANNELS;
use crate::{
    Error,
    settings::{Settings, is_off},
};

/// An adapter's settings and its weights.
pub const ADAPTER_FILES: [&str; 2] = ["adapter_config.json", "adapter_model.safetensors"];

const KEY_PREFIX: &str = "base_model.model.";
/// PEFT saves a copy of the head's own weight with an adapter that changes the head.
const HEAD_COPY: &str = "lm_head.base_layer.weight";
/// Parts of a checkpoint that have no effect on text.
const UNUSED_PARTS: [&str; 3] = ["model.visual.", "visual.", "mtp."];

pub(super) struct Lora {
    /// By the path of the module that they adapt.
    pub factors: BTreeMap<String, Factors>,
    pub head_copy: Option<Tensor>,
    folder: PathBuf,
    rank: PerModule,
    alpha: PerModule,
    is_rank_stabilised: bool,
    /// The ends of the paths of adapted tensors whose modules are not linear layers.
    parameters: Vec<String>,
}

pub(super) struct Factors {
    pub down: Tensor,
    pub up: Tensor,
}

/// A number that the first pattern to match a module's path overrides.
struct PerModule {
    usual: f64,
    patterns: Vec<(Regex, f64)>,
}

impl PerModule {
    fn read(settings: &Settings, usual: f64, key: &str) -> Result<Self, Error> {
        let compile = |(pattern, value): (String, Value)| {
            let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$")).map_err(|cause| cause.to_string());
            let entry = regex.and_then(|regex| Ok((regex, value.as_f64().ok_or("its value is not a number")?)));
            entry.map_err(|cause| settings.error(format!("{pattern:?} in {key} is not supported: {cause}")))
        };
        let patterns: Map<_, _> = settings.get(key)?.unwrap_or_default();
        Ok(Self { usual, patterns: patterns.into_iter().map(compile).collect::<Result<_, _>>()? })
    }

    fn of(&self, path: &str) -> f64 {
        self.patterns.iter().find(|(regex, _)| regex.is_match(path)).map_or(self.usual, |&(_, value)| value)
    }
}

/// A setting that this does not know could change the result, so it has to be off.
fn is_supported(key: &str, value: &Value) -> bool {
    match key {
        "peft_type" => value == "LORA",
        "task_type" => value == "CAUSAL_LM",
        // The others change the base model's weights, or how the factors are applied.
        "init_lora_weights" => value.is_boolean() || ["gaussian", "eva", "orthogonal"].iter().any(|name| value == name),
        "r" | "lora_alpha" | "rank_pattern" | "alpha_pattern" | "use_rslora" | "target_parameters" => true,
        // The tensors' names say what is adapted.
        "target_modules" | "exclude_modules" | "layers_to_transform" | "layers_pattern" => true,
        // These matter only in training, or only with a setting that is refused.
        "lora_dropout" | "eva_config" | "inference_mode" | "runtime_config" | "megatron_core" | "qalora_group_size" => {
            true
        }
        "base_model_name_or_path" | "revision" | "auto_mapping" | "peft_version" => true,
        _ => is_off(value),
    }
}

impl Lora {
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let settings = Settings::read(folder.join(ADAPTER_FILES[0]))?;
        if settings.need::<String>("peft_type")? != "LORA" {
            return Err(settings.unsupported("peft_type"));
        }
        settings.check(is_supported)?;
        let mut lora = Self {
            factors: BTreeMap::new(),
            head_copy: None,
            folder: folder.into(),
            rank: PerModule::read(&settings, settings.size::<MOST_CHANNELS>("r", None)? as f64, "rank_pattern")?,
            alpha: PerModule::read(&settings, settings.need("lora_alpha")?, "alpha_pattern")?,
            is_rank_stabilised: settings.flag("use_rslora")?,
            parameters: settings.get("target_parameters")?.unwrap_or_default(),
        };
        lora.read_tensors()?;
        Ok(lora)
    }

    fn read_tensors(&mut self) -> Result<(), Error> {
        let file = Checkpoint::safetensors([self.folder.join(ADAPTER_FILES[1])])?;
        let matrix = |key: &str| match file.entries().get(key) {
            Some(entry) if entry.shape.len() == 2 => Ok(file.get(key, &entry.shape)?),
            Some(_) => Err(self.error(format!("{key:?} is not a matrix; only linear layers can be adapted"))),
            None => Err(self.error(format!("it lacks the tensor {key:?}"))),
        };
        let (mut factors, mut head_copy) = (BTreeMap::new(), None);
        for key in file.entries().keys() {
            let name = key.strip_prefix(KEY_PREFIX).unwrap_or(key);
            if UNUSED_PARTS.iter().any(|part| name.starts_with(part)) {
                continue;
            } else if name == HEAD_COPY {
                head_copy = Some(matrix(key)?);
            } else if let Some(stem) = key.strip_suffix(".lora_A.weight").or(key.strip_suffix(".lora_B.weight")) {
                let (down, up) = (matrix(&format!("{stem}.lora_A.weight"))?, matrix(&format!("{stem}.lora_B.weight"))?);
                factors.insert(stem.strip_prefix(KEY_PREFIX).unwrap_or(stem).into(), Factors { down, up });
            } else {
                return Err(self.error(format!("the tensor {key:?} is not supported, only lora_A and lora_B weights")));
            }
        }
        if factors.is_empty() {
            return Err(self.error("it adapts no part of the language model"));
        }
        (self.factors, self.head_copy) = (factors, head_copy);
        Ok(())
    }

    /// The rank of the module or tensor at `path`, and the factor on its change.
    pub fn rank_and_scale(&self, path: &str) -> (usize, f32) {
        let weight = format!("{path}.weight");
        let path = if self.parameters.iter().any(|end| weight.ends_with(end)) { &weight } else { path };
        let rank = self.rank.of(path);
        (rank as usize, (self.alpha.of(path) / if self.is_rank_stabilised { rank.sqrt() } else { rank }) as f32)
    }

    pub fn error(&self, cause: impl Display) -> Error {
        Error::Unsupported { path: self.folder.clone(), cause: cause.to_string() }
    }
}
