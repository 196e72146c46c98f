//! One named array, readable as f32 whatever its storage.

use std::{
    fmt,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use crate::{BLOCK, Block, Coding, Error, encoding::Encoding, mapped::MappedFile, seeded::Seeded};

type FillRow = dyn Fn(usize, &mut [f32]) + Send + Sync;

#[derive(Clone)]
pub(crate) enum Storage {
    Mapped { file: Arc<MappedFile>, offset: usize, encoding: Encoding },
    Seeded(Seeded),
    SeededBlocks(Seeded, Coding),
    Computed { row_len: usize, row: Arc<FillRow>, source: Option<Arc<Spread>> },
}

/// The matrix of a stack that a computed tensor comes from, when each of its rows touches every page of that.
pub(crate) struct Spread {
    stack: Tensor,
    index: usize,
    /// How many of the computed rows have been released.
    released: AtomicUsize,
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

    /// Like [`seeded`](Self::seeded), but quantised. Its scales and offsets are exact in f16.
    pub fn seeded_blocks(seed: u64, name: &str, shape: &[usize], coding: Coding) -> Self {
        Self::new(name, shape, Storage::SeededBlocks(Seeded::new(seed, name, shape), coding))
    }

    /// A tensor whose rows `row` computes when they are read. A tensor of one dimension is a single row.
    pub fn from_rows(name: &str, shape: &[usize], row: impl Fn(usize, &mut [f32]) + Send + Sync + 'static) -> Self {
        let row_len = shape.iter().skip(usize::from(shape.len() > 1)).product();
        Self::new(name, shape, Storage::Computed { row_len, row: Arc::new(row), source: None })
    }

    /// Matrix `index` of a stack of them, transposed. Neighbouring rows share cache lines, so read them in order.
    pub fn transposed(&self, index: usize) -> Self {
        let &[_, rows, columns] = self.shape() else { panic!("{self:?} is not a stack of matrices") };
        let (stack, first) = (self.clone(), index * rows * columns);
        let row = Arc::new(move |column: usize, out: &mut [f32]| match &stack.storage {
            Storage::Mapped { file, offset, encoding } if encoding.coding().is_none() => {
                encoding.read_column(&file[*offset..], first + column, columns, out);
            }
            _ => out.chunks_mut(1).enumerate().for_each(|(row, out)| stack.read(first + row * columns + column, out)),
        });
        let source = Spread { stack: self.clone(), index, released: AtomicUsize::new(0) };
        let storage = Storage::Computed { row_len: rows, row, source: Some(Arc::new(source)) };
        Self::new(&format!("{}.{index}", self.name), &[columns, rows], storage)
    }

    /// The same values under another `shape`.
    pub fn reshaped(&self, shape: &[usize]) -> Self {
        assert_eq!(shape.iter().product::<usize>(), self.shape.iter().product::<usize>(), "{self:?} as {shape:?}");
        Self { shape: shape.into(), ..self.clone() }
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

    /// How its blocks are coded, if it is quantised.
    pub fn coding(&self) -> Option<Coding> {
        match &self.storage {
            Storage::Mapped { encoding, .. } => encoding.coding(),
            Storage::SeededBlocks(_, coding) => Some(*coding),
            Storage::Seeded(_) | Storage::Computed { .. } => None,
        }
    }

    /// Fills `out` with the blocks of a quantised tensor, from the one that holds flat index `first_block * BLOCK`.
    pub fn read_blocks(&self, first_block: usize, out: &mut [Block]) {
        match &self.storage {
            Storage::Mapped { file, offset, encoding } => encoding.read_blocks(&file[*offset..], first_block, out),
            Storage::SeededBlocks(seeded, coding) => {
                out.iter_mut().zip(first_block..).for_each(|(block, at)| *block = seeded.block(at, *coding));
            }
            Storage::Seeded(_) | Storage::Computed { .. } => unreachable!("{self:?} is not quantised"),
        }
    }

    /// Fills `out` with the values from flat index `start` on.
    pub fn read(&self, start: usize, out: &mut [f32]) {
        if let Some(coding) = self.coding() {
            return read_in_pieces(start, out, &mut [0.0; 8 * BLOCK], |piece, values| {
                let mut blocks = [Block::default(); 8];
                let count = (self.shape.iter().product::<usize>() / BLOCK - 8 * piece).min(8);
                self.read_blocks(8 * piece, &mut blocks[..count]);
                values.as_chunks_mut().0.iter_mut().zip(&blocks).for_each(|(out, block)| *out = block.values(coding));
            });
        }
        match &self.storage {
            Storage::Mapped { file, offset, encoding } => encoding.read_floats(&file[*offset..], start, out),
            Storage::Seeded(seeded) | Storage::SeededBlocks(seeded, _) => {
                out.iter_mut().zip(start..).for_each(|(value, at)| *value = seeded.value(at));
            }
            Storage::Computed { row_len, row, .. } => {
                let whole_rows = start.is_multiple_of(*row_len) && out.len().is_multiple_of(*row_len);
                if whole_rows {
                    out.chunks_mut(*row_len).zip(start / row_len..).for_each(|(out, index)| row(index, out));
                } else {
                    read_in_pieces(start, out, &mut vec![0.0; *row_len], &**row);
                }
            }
        }
    }

    /// All its values.
    pub fn to_vec(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.shape.iter().product()];
        self.read(0, &mut values);
        values
    }

    /// Asks the system to start reading `rows` from the disk, and returns at once.
    pub fn prefetch(&self, rows: Range<usize>) {
        if let Some((file, bytes)) = self.stored(rows) {
            file.prefetch(bytes);
        }
    }

    /// Brings `rows` into memory. Where reading them would kill the process, as after the file has been cut short,
    /// this gives an error.
    pub fn fetch(&self, rows: Range<usize>) -> Result<(), Error> {
        self.stored(rows).map_or(Ok(()), |(file, bytes)| file.fetch(bytes))
    }

    /// Stops counting the file pages behind `rows` as this process's memory. They can still be read.
    pub fn release(&self, rows: Range<usize>) {
        if let Storage::Computed { source: Some(source), .. } = &self.storage {
            if source.released.fetch_add(rows.len(), Ordering::Relaxed) + rows.len() >= self.shape[0] {
                source.stack.release(source.index..source.index + 1);
            }
        } else if let Some((file, bytes)) = self.stored(rows) {
            file.release(bytes);
        }
    }

    fn stored(&self, rows: Range<usize>) -> Option<(&MappedFile, Range<usize>)> {
        let Storage::Mapped { file, offset, encoding } = &self.storage else { return None };
        let position = |row| offset + encoding.bytes(row * self.row_len());
        Some((file, position(rows.start)..position(rows.end)))
    }
}

/// Fills `out` from flat index `start` of values that `fill` can only give in numbered pieces as long as `piece`.
fn read_in_pieces(mut start: usize, mut out: &mut [f32], piece: &mut [f32], fill: impl Fn(usize, &mut [f32])) {
    while !out.is_empty() {
        fill(start / piece.len(), piece);
        let available = &piece[start % piece.len()..];
        let (now, later) = out.split_at_mut(available.len().min(out.len()));
        now.copy_from_slice(&available[..now.len()]);
        (start, out) = (start + now.len(), later);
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
