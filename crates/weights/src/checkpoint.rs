//! A model's tensors by name, from one safetensors file or several.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Component, Path},
    sync::{Arc, Mutex},
};

use safetensors::{Dtype, SafeTensors};

use crate::{
    Error,
    encoding::Encoding,
    mapped::MappedFile,
    read_json,
    tensor::{Storage, Tensor},
};

/// The weights file of an unsharded checkpoint.
pub const SINGLE_FILE: &str = "model.safetensors";
/// The file that lists the shards of a sharded checkpoint.
pub const INDEX_FILE: &str = "model.safetensors.index.json";

/// The shards that the index at `path` names. Each lies inside the index's own folder.
pub fn shard_names(path: &Path) -> Result<BTreeSet<String>, Error> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let names: BTreeSet<String> = read_json::<Index>(path)?.weight_map.into_values().collect();
    match names.iter().find(|name| !Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))) {
        Some(name) => Err(Error::Damaged { path: path.into(), cause: format!("shard {name:?} is outside its folder") }),
        None => Ok(names),
    }
}

/// What a file's header says of one tensor.
pub struct Entry {
    /// Its dimensions, outermost first.
    pub shape: Vec<usize>,
    dtype: Dtype,
    file: Arc<MappedFile>,
    offset: usize,
}

impl Entry {
    /// The stored type, as safetensors names it.
    pub fn dtype(&self) -> String {
        self.dtype.to_string()
    }
}

/// The source of a model's weights. It remembers what was asked for, so a loader can be checked against a file.
#[derive(Default)]
pub struct Checkpoint {
    entries: BTreeMap<String, Entry>,
    seed: Option<u64>,
    requested: Mutex<BTreeMap<String, Vec<usize>>>,
}

impl Checkpoint {
    /// Maps the checkpoint in `folder`.
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let mut checkpoint = Self::default();
        if folder.join(SINGLE_FILE).exists() {
            checkpoint.map(&folder.join(SINGLE_FILE))?;
        } else if folder.join(INDEX_FILE).exists() {
            for shard in shard_names(&folder.join(INDEX_FILE))? {
                checkpoint.map(&folder.join(shard))?;
            }
        } else {
            return Err(Error::NoWeights(folder.into()));
        }
        Ok(checkpoint)
    }

    /// A checkpoint that answers every request with values derived from `seed` and the name.
    pub fn random(seed: u64) -> Self {
        Self { seed: Some(seed), ..Self::default() }
    }

    fn map(&mut self, path: &Path) -> Result<(), Error> {
        let file = MappedFile::open(path)?;
        // This checks that the tensors' sizes match their shapes and exactly fill the file.
        let (header_len, header) = SafeTensors::read_metadata(&file).map_err(|cause| file.damaged(cause))?;
        for (name, info) in header.tensors() {
            let offset = size_of::<u64>() + header_len + info.data_offsets.0;
            self.entries
                .insert(name, Entry { shape: info.shape.clone(), dtype: info.dtype, file: file.clone(), offset });
        }
        Ok(())
    }

    /// The tensor called `name`, which must have `shape`.
    pub fn get(&self, name: &str, shape: &[usize]) -> Result<Tensor, Error> {
        self.requested.lock().expect("no holder panics").insert(name.into(), shape.into());
        if let Some(seed) = self.seed {
            return Ok(Tensor::seeded(seed, name, shape));
        }
        let entry = self.entries.get(name).ok_or_else(|| Error::Missing(name.into()))?;
        if entry.shape != shape {
            return Err(Error::Shape { name: name.into(), found: entry.shape.clone(), expected: shape.into() });
        }
        let encoding =
            Encoding::named(&entry.dtype()).ok_or_else(|| Error::Dtype { name: name.into(), dtype: entry.dtype() })?;
        Ok(Tensor::new(name, shape, Storage::Mapped { file: entry.file.clone(), offset: entry.offset, encoding }))
    }

    /// Every stored tensor, by name.
    pub fn entries(&self) -> &BTreeMap<String, Entry> {
        &self.entries
    }

    /// The names and shapes that [`get`](Self::get) has been asked for.
    pub fn requested(&self) -> BTreeMap<String, Vec<usize>> {
        self.requested.lock().expect("no holder panics").clone()
    }
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};
    use safetensors::tensor::TensorView;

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
