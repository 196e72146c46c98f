//! One named array, readable as f32 whatever its storage.

use std::{fmt, ops::Range, sync::Arc};

use half::{bf16, f16};
use memmap2::Mmap;

use crate::seeded::Seeded;

#[derive(Clone, Copy)]
pub(crate) enum Float {
    F32,
    F16,
    Bf16,
}

impl Float {
    fn bytes(self) -> usize {
        if matches!(self, Self::F32) { 4 } else { 2 }
    }
}

#[derive(Clone)]
pub(crate) enum Storage {
    Mapped { file: Arc<Mmap>, offset: usize, float: Float },
    Seeded(Seeded),
}

/// A handle on a row-major array. Clones share the data, and tensors are equal when their names are.
#[derive(Clone)]
pub struct Tensor {
    name: Arc<str>,
    shape: Arc<[usize]>,
    storage: Storage,
}

impl Tensor {
    pub(crate) fn new(name: &str, shape: &[usize], storage: Storage) -> Self {
        Self { name: name.into(), shape: shape.into(), storage }
    }

    /// A tensor of pseudo-random values that occupies no memory.
    pub fn seeded(seed: u64, name: &str, shape: &[usize]) -> Self {
        Self::new(name, shape, Storage::Seeded(Seeded::new(seed, name, shape)))
    }

    /// Its name in the checkpoint.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its dimensions, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of values under one index of the first dimension.
    pub fn row_len(&self) -> usize {
        self.shape.iter().skip(1).product()
    }

    /// Fills `out` with the values from flat index `start` on.
    pub fn read(&self, start: usize, out: &mut [f32]) {
        fn convert<const N: usize>(bytes: &[u8], out: &mut [f32], widen: impl Fn([u8; N]) -> f32) {
            for (value, bytes) in out.iter_mut().zip(bytes.as_chunks().0) {
                *value = widen(*bytes);
            }
        }
        match &self.storage {
            Storage::Mapped { file, offset, float } => {
                let bytes = &file[offset + start * float.bytes()..][..out.len() * float.bytes()];
                match float {
                    Float::F32 => convert(bytes, out, f32::from_le_bytes),
                    Float::F16 => convert(bytes, out, |b| f16::from_le_bytes(b).to_f32_const()),
                    Float::Bf16 => convert(bytes, out, |b| bf16::from_le_bytes(b).to_f32()),
                }
            }
            Storage::Seeded(seeded) => out.iter_mut().zip(start..).for_each(|(value, at)| *value = seeded.value(at)),
        }
    }

    /// All its values.
    pub fn to_vec(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.shape.iter().product()];
        self.read(0, &mut values);
        values
    }

    /// Stops counting the file pages behind `rows` as this process's memory. They can still be read.
    #[allow(unsafe_code)]
    #[cfg_attr(not(unix), allow(unused_variables))]
    pub fn release(&self, rows: Range<usize>) {
        #[cfg(unix)]
        if let Storage::Mapped { file, offset, float } = &self.storage {
            let row_bytes = self.row_len() * float.bytes();
            let (start, len) = (offset + rows.start * row_bytes, rows.len() * row_bytes);
            assert!(start + len <= file.len());
            // SAFETY: the range lies in a read-only map of a file, so dropped pages come back with the same bytes.
            // A refusal only leaves them resident.
            let _ = unsafe { file.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, len) };
        }
    }
}

impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.name, self.shape)
    }
}
