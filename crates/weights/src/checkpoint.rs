//! A model's tensors by name, from one file or several.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Component, Path, PathBuf},
    sync::{Arc, Mutex},
};

use safetensors::SafeTensors;

use crate::{
    Error, Metadata,
    encoding::Encoding,
    gguf,
    mapped::MappedFile,
    read_json,
    seeded::Seeded,
    tensor::{Storage, Tensor},
};

/// The weights file of an unsharded checkpoint.
pub const SINGLE_FILE: &str = "model.safetensors";
/// The file that lists the shards of a sharded checkpoint.
pub const INDEX_FILE: &str = "model.safetensors.index.json";

/// The files that may hold or list the weights in `folder`, in order of preference. A config can name its own, as
/// CSM's does, whose `model.safetensors` is in another layout.
pub fn weight_files(folder: &Path) -> Result<Vec<String>, Error> {
    #[derive(serde::Deserialize)]
    struct Config {
        transformers_weights: Option<String>,
    }
    let path = folder.join("config.json");
    let named = if path.exists() { read_json::<Config>(&path)?.transformers_weights } else { None };
    if let Some(name) = named.as_ref().filter(|name| !is_inside(name)) {
        return Err(Error::Damaged { path, cause: format!("the file {name:?} is outside its folder") });
    }
    // A model that is saved again may keep the key, but its weights take the usual names.
    Ok(named.into_iter().chain([SINGLE_FILE, INDEX_FILE].map(String::from)).collect())
}

/// Whether `path` is a list of shards.
pub fn is_index(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "json")
}

fn is_inside(name: &str) -> bool {
    Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

/// The shards that the index at `path` names. Each lies inside the index's own folder.
pub fn shard_names(path: &Path) -> Result<BTreeSet<String>, Error> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let names: BTreeSet<String> = read_json::<Index>(path)?.weight_map.into_values().collect();
    match names.iter().find(|name| !is_inside(name)) {
        Some(name) => Err(Error::Damaged { path: path.into(), cause: format!("shard {name:?} is outside its folder") }),
        None => Ok(names),
    }
}

/// What a file's header says of one tensor.
pub struct Entry {
    /// Its dimensions, outermost first.
    pub shape: Vec<usize>,
    /// Its stored type, such as `BF16` or `Q4_K`.
    pub dtype: String,
    pub(crate) file: Arc<MappedFile>,
    pub(crate) offset: usize,
}

type Rename = dyn Fn(&str) -> String + Send + Sync;

/// The source of a model's weights. It remembers what was asked for, so a loader can be checked against a file.
#[derive(Default)]
pub struct Checkpoint {
    source: Arc<Source>,
    rename: Option<Box<Rename>>,
}

#[derive(Default)]
struct Source {
    entries: BTreeMap<String, Entry>,
    metadata: Option<Metadata>,
    seed: Option<u64>,
    requested: Mutex<BTreeMap<String, Vec<usize>>>,
}

impl Checkpoint {
    /// Maps a GGUF file, or the safetensors checkpoint in a folder.
    pub fn open(path: &Path) -> Result<Self, Error> {
        if path.is_file() {
            let (metadata, entries) = gguf::open(path)?;
            return Ok(Self::new(Source { entries, metadata: Some(metadata), ..Source::default() }));
        }
        match weight_files(path)?.iter().map(|name| path.join(name)).find(|file| file.exists()) {
            Some(index) if is_index(&index) => {
                Self::safetensors(shard_names(&index)?.iter().map(|shard| path.join(shard)))
            }
            Some(file) => Self::safetensors([file]),
            None => Err(Error::NoWeights(path.into())),
        }
    }

    /// Maps the safetensors files at `paths`.
    pub fn safetensors(paths: impl IntoIterator<Item = PathBuf>) -> Result<Self, Error> {
        let mut entries = BTreeMap::new();
        for path in paths {
            let file = MappedFile::open(&path)?;
            // This checks that the tensors' sizes match their shapes and exactly fill the file.
            let (header_len, header) = SafeTensors::read_metadata(&file).map_err(|cause| file.damaged(cause))?;
            for (name, info) in header.tensors() {
                let offset = size_of::<u64>() + header_len + info.data_offsets.0;
                let (shape, dtype) = (info.shape.clone(), info.dtype.to_string());
                entries.insert(name, Entry { shape, dtype, file: file.clone(), offset });
            }
        }
        Ok(Self::new(Source { entries, ..Source::default() }))
    }

    /// A checkpoint that answers every request with values derived from `seed` and the name.
    pub fn random(seed: u64) -> Self {
        Self::new(Source { seed: Some(seed), ..Source::default() })
    }

    fn new(source: Source) -> Self {
        Self { source: Arc::new(source), rename: None }
    }

    /// The same checkpoint for a model that knows its tensors by other names: `rename` gives the stored name for each.
    /// Tensors carry the model's names, while errors and [`requested`](Self::requested) give the stored ones.
    pub fn renamed(&self, rename: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
        Self { source: self.source.clone(), rename: Some(Box::new(rename)) }
    }

    fn stored_name(&self, name: &str) -> String {
        self.rename.as_ref().map_or_else(|| name.into(), |rename| rename(name))
    }

    /// Whether its files hold a tensor called `name`. A random checkpoint has no files.
    pub fn stores(&self, name: &str) -> bool {
        self.source.entries.contains_key(&self.stored_name(name))
    }

    /// The tensor called `name`, which must have `shape`.
    pub fn get(&self, name: &str, shape: &[usize]) -> Result<Tensor, Error> {
        let stored = self.stored_name(name);
        self.source.requested.lock().expect("no holder panics").insert(stored.clone(), shape.into());
        if let Some(seed) = self.source.seed {
            return Ok(Tensor::new(name, shape, Storage::Seeded(Seeded::new(seed, &stored, shape))));
        }
        let Some(entry) = self.source.entries.get(&stored) else { return Err(Error::Missing(stored)) };
        // GGUF leaves out dimensions of one.
        let matters = |len: &&usize| **len != 1 || self.source.metadata.is_none();
        if entry.shape.iter().filter(matters).ne(shape.iter().filter(matters)) {
            return Err(Error::Shape { name: stored, found: entry.shape.clone(), expected: shape.into() });
        }
        let encoding =
            Encoding::named(&entry.dtype).ok_or(Error::Dtype { name: stored, dtype: entry.dtype.clone() })?;
        Ok(Tensor::new(name, shape, Storage::Mapped { file: entry.file.clone(), offset: entry.offset, encoding }))
    }

    /// Every stored tensor, by name.
    pub fn entries(&self) -> &BTreeMap<String, Entry> {
        &self.source.entries
    }

    /// The keys and values of a GGUF file.
    pub fn metadata(&self) -> Option<&Metadata> {
        self.source.metadata.as_ref()
    }

    /// The shape that [`get`](Self::get) has been asked for under `name`.
    pub fn requested_shape(&self, name: &str) -> Option<Vec<usize>> {
        self.source.requested.lock().expect("no holder panics").get(&self.stored_name(name)).cloned()
    }

    /// The names and shapes that [`get`](Self::get) has been asked for.
    pub fn requested(&self) -> BTreeMap<String, Vec<usize>> {
        self.source.requested.lock().expect("no holder panics").clone()
    }
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};
    use safetensors::{Dtype, tensor::TensorView};

    use super::*;

    const VALUES: [f32; 6] = [1.0, -2.0, 0.5, 3.0, 0.0, -0.25];

    fn save(path: &Path, name: &str, dtype: Dtype) {
        let encode = |value: &f32| match dtype {
            Dtype::F16 => f16::from_f32(*value).to_le_bytes().to_vec(),
            Dtype::BF16 => bf16::from_f32(*value).to_le_bytes().to_vec(),
            _ => value.to_le_bytes().to_vec(),
        };
        let bytes: Vec<u8> = VALUES.iter().flat_map(encode).collect();
        let view = TensorView::new(dtype, vec![2, 3], &bytes).unwrap();
        std::fs::write(path, safetensors::serialize([(name, view)], None).unwrap()).unwrap();
    }

    fn failure<T>(result: Result<T, Error>) -> String {
        result.err().expect("an error").to_string()
    }

    #[test]
    fn shards_of_each_float_type_read_back_even_after_release() {
        let folder = tempfile::tempdir().unwrap();
        for (name, dtype) in [("a", Dtype::F32), ("b", Dtype::F16), ("c", Dtype::BF16)] {
            save(&folder.path().join(name), name, dtype);
        }
        std::fs::write(folder.path().join(INDEX_FILE), r#"{"weight_map": {"a": "a", "b": "b", "c": "c"}}"#).unwrap();
        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        for name in ["a", "b", "c"] {
            let tensor = checkpoint.get(name, &[2, 3]).unwrap();
            assert_eq!(tensor.to_vec(), VALUES);
            tensor.release(0..2);
            let mut row = [0.0; 3];
            tensor.read(3, &mut row);
            assert_eq!(row, VALUES[3..]);
        }
    }

    #[test]
    fn a_stack_of_each_float_type_reads_back_transposed() {
        let folder = tempfile::tempdir().unwrap();
        for dtype in [Dtype::F32, Dtype::F16, Dtype::BF16] {
            save(&folder.path().join(SINGLE_FILE), "a", dtype);
            let stored = Checkpoint::open(folder.path()).unwrap().get("a", &[2, 3]).unwrap();
            assert_eq!(stored.reshaped(&[1, 2, 3]).transposed(0).to_vec(), [0, 3, 1, 4, 2, 5].map(|at| VALUES[at]));
            assert_eq!(stored.reshaped(&[2, 1, 3]).transposed(1).to_vec(), VALUES[3..]);
        }
    }

    #[test]
    fn a_config_can_name_the_weights_inside_its_folder() {
        let folder = tempfile::tempdir().unwrap();
        let open = |file: &str| {
            std::fs::write(folder.path().join("config.json"), format!(r#"{{"transformers_weights": "{file}"}}"#))
                .unwrap();
            Checkpoint::open(folder.path())
        };
        save(&folder.path().join(SINGLE_FILE), "usual", Dtype::F32);
        save(&folder.path().join("shard"), "named", Dtype::F32);
        std::fs::write(folder.path().join("own.json"), r#"{"weight_map": {"named": "shard"}}"#).unwrap();
        assert!(open("own.json").unwrap().stores("named") && open("absent.json").unwrap().stores("usual"));
        assert!(failure(open("../own.json")).contains("outside its folder"));
    }

    #[test]
    fn errors_name_the_tensor() {
        let folder = tempfile::tempdir().unwrap();
        save(&folder.path().join(SINGLE_FILE), "fc.weight", Dtype::I32);
        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        assert!(failure(checkpoint.get("fc.bias", &[2])).contains("no tensor fc.bias"));
        assert!(failure(checkpoint.get("fc.weight", &[3, 2])).contains("fc.weight has shape [2, 3]"));
        assert!(failure(checkpoint.get("fc.weight", &[2, 3])).contains("fc.weight is stored as I32"));
    }

    #[test]
    fn every_truncation_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(SINGLE_FILE);
        save(&path, "a", Dtype::F32);
        let whole = std::fs::read(&path).unwrap();
        for len in 0..whole.len() {
            std::fs::write(&path, &whole[..len]).unwrap();
            assert!(failure(Checkpoint::open(folder.path())).contains("is damaged"), "{len} bytes");
        }
    }

    #[test]
    fn an_index_cannot_name_a_file_outside_its_folder() {
        let folder = tempfile::tempdir().unwrap();
        for shard in ["../a", "/a", "b/../../a"] {
            std::fs::write(folder.path().join(INDEX_FILE), format!(r#"{{"weight_map": {{"a": "{shard}"}}}}"#)).unwrap();
            assert!(failure(Checkpoint::open(folder.path())).contains("outside its folder"));
        }
    }
}
