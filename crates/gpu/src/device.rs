//! What a launcher provides.

use antiphon_graph::Error;

use crate::kernels::{Hardware, Kernel};

pub const OUT_OF_MEMORY: &str = "the GPU is out of memory: use a lower precision, a smaller batch or a smaller model";

/// One buffer of a kernel.
#[derive(Debug, Clone, Copy)]
pub enum Binding<B> {
    Buffer(B),
    /// The recording's table, from this word on.
    Table(usize),
    /// The recording's choices.
    Choices,
    /// The kernel's specification never touches it.
    Unused,
}

/// One launch of a compiled kernel.
pub struct Dispatch<'a, D: Device> {
    pub kernel: &'a D::Compiled,
    pub cubes: usize,
    /// It may start before the previous one ends, where the hardware can.
    pub early: bool,
    pub bindings: Vec<Binding<&'a D::Buffer>>,
}

/// An open GPU. Sizes and offsets count 32-bit words, and operations take effect in the order of the calls.
pub trait Device: Sized + Send + Sync + 'static {
    type Buffer: Send + Sync;
    type Compiled: Send + Sync;
    /// Dispatches that can be replayed, with a table that goes in and choices that come out.
    type Recording: Send;

    /// A bound part of the table starts at a multiple of this.
    const TABLE_ALIGNMENT: usize;

    fn hardware(&self) -> Hardware;

    /// The largest buffer that a kernel can be given.
    fn max_words(&self) -> usize;

    /// A buffer with any contents. Use [`allocate`].
    fn buffer(&self, words: usize) -> Result<Self::Buffer, Error>;

    fn write(&self, buffer: &Self::Buffer, at: usize, words: &[u32]) -> Result<(), Error>;

    /// Reads from the start of `buffer`.
    fn read(&self, buffer: &Self::Buffer, words: &mut [u32]) -> Result<(), Error>;

    /// Copies runs of `words`, each given by its offsets in the two buffers.
    fn copy(&self, from: &Self::Buffer, to: &Self::Buffer, runs: &[[usize; 2]], words: usize) -> Result<(), Error>;

    fn compile(&self, kernel: Kernel) -> Result<Self::Compiled, Error>;

    /// The caller drops a recording before any buffer or kernel that it uses.
    fn record(&self, dispatches: &[Dispatch<Self>], table: usize, choices: usize) -> Result<Self::Recording, Error>;

    /// Runs a recording, and waits for it unless `choices` is empty. `table` and `choices` are at most as long as
    /// it was recorded for.
    fn replay(&self, recording: &mut Self::Recording, table: &[u32], choices: &mut [u32]) -> Result<(), Error>;
}

/// Kernels index with 32 bits, and may overshoot a little.
const INDEXED_WORDS: usize = 1 << 31;

/// The largest buffer of packed matrices, whose indices count at least two words.
pub fn max_matrix_words<D: Device>(device: &D) -> usize {
    device.max_words().min(INDEXED_WORDS.saturating_mul(4) - 4)
}

/// A buffer of at least `words`, and of whole sixteen-byte vectors.
pub fn allocate<D: Device>(device: &D, words: usize) -> Result<D::Buffer, Error> {
    allocate_within(device, words, device.max_words().min(INDEXED_WORDS))
}

/// Like [`allocate`], for packed matrices.
pub fn allocate_matrices<D: Device>(device: &D, words: usize) -> Result<D::Buffer, Error> {
    allocate_within(device, words, max_matrix_words(device))
}

fn allocate_within<D: Device>(device: &D, words: usize, most: usize) -> Result<D::Buffer, Error> {
    let words = words.max(1).next_multiple_of(4);
    if words > most {
        let [wanted, most] = [words, most].map(|words| words.div_ceil(1 << 18));
        return Err(Error::Device(format!(
            "a buffer of {wanted} MiB is over this GPU's limit of {most} MiB: use a lower precision, a smaller batch \
             or another device"
        )));
    }
    device.buffer(words)
}

/// A buffer that holds `words`.
pub fn upload<D: Device>(device: &D, words: &[u32]) -> Result<D::Buffer, Error> {
    let buffer = allocate(device, words.len())?;
    device.write(&buffer, 0, words)?;
    Ok(buffer)
}
