//! The weight of a product, as rows borrowed from checkpoint tensors.

use std::ops::Range;

use antiphon_weights::{Block, Coding, Error, Tensor};

/// One row per output channel. Fusion joins and reorders rows without copying any.
#[derive(Debug, Clone, PartialEq)]
pub struct Matrix {
    parts: Vec<(Tensor, Range<usize>)>,
}

impl Matrix {
    /// `tensor` is a linear's [out, in] or a convolution's [out, in, taps].
    pub fn new(tensor: Tensor) -> Self {
        let rows = 0..tensor.shape()[0];
        Self { parts: vec![(tensor, rows)] }
    }

    /// The rows of each of `matrices` in turn.
    pub fn join(matrices: impl IntoIterator<Item = Self>) -> Self {
        Self { parts: matrices.into_iter().flat_map(|matrix| matrix.parts).collect() }
    }

    /// Some of its rows.
    pub fn slice(&self, rows: Range<usize>) -> Self {
        Self { parts: self.pieces(rows).map(|(tensor, rows)| (tensor.clone(), rows)).collect() }
    }

    pub(crate) fn parts(&self) -> &[(Tensor, Range<usize>)] {
        &self.parts
    }

    /// The tensor that `row` comes from, and its row there.
    pub(crate) fn origin(&self, row: usize) -> (&Tensor, usize) {
        let (tensor, rows) = self.pieces(row..row + 1).next().expect("a row of the matrix");
        (tensor, rows.start)
    }

    fn pieces(&self, rows: Range<usize>) -> impl Iterator<Item = (&Tensor, Range<usize>)> {
        let mut next = 0;
        self.parts.iter().filter_map(move |(tensor, own)| {
            let first = next;
            next += own.len();
            let (start, end) = (rows.start.max(first), rows.end.min(next));
            (start < end).then(|| (tensor, own.start + start - first..own.start + end - first))
        })
    }

    /// Output channels.
    pub fn rows(&self) -> usize {
        self.parts.iter().map(|(_, rows)| rows.len()).sum()
    }

    /// Input channels, times taps for a convolution.
    pub fn depth(&self) -> usize {
        self.parts[0].0.row_len()
    }

    /// Fills `out`, which is [`depth`](Self::depth) long, with one row. A convolution's row is ordered like a
    /// gathered [`Window`](crate::Window): tap by tap, channels fastest.
    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        let (tensor, row) = self.origin(row);
        tensor.read(row * out.len(), out);
        if let [_, channels, taps] = *tensor.shape() {
            let stored = out.to_vec();
            for (at, &value) in stored.iter().enumerate() {
                out[at % taps * channels + at / taps] = value;
            }
        }
    }

    /// The coding of its blocks, if all its rows are stored in the same one.
    pub fn coding(&self) -> Option<Coding> {
        let mut codings = self.parts.iter().map(|(tensor, _)| tensor.coding().filter(|_| tensor.shape().len() == 2));
        codings.next().flatten().filter(|&first| codings.all(|coding| coding == Some(first)))
    }

    /// Fills `out` with all the blocks of one row of a [coded](Self::coding) matrix.
    pub fn read_blocks(&self, row: usize, out: &mut [Block]) {
        let (tensor, row) = self.origin(row);
        tensor.read_blocks(row * out.len(), out);
    }

    /// Has the system start reading the file pages behind `rows`, and returns at once.
    pub fn prefetch(&self, rows: Range<usize>) {
        self.pieces(rows).for_each(|(tensor, rows)| tensor.prefetch(rows));
    }

    /// Waits for the file pages behind `rows`, or says why they cannot be read.
    pub fn fetch(&self, rows: Range<usize>) -> Result<(), Error> {
        self.pieces(rows).try_for_each(|(tensor, rows)| tensor.fetch(rows))
    }

    /// Lets go of the file pages behind `rows`, once a backend has its own copy.
    pub fn release(&self, rows: Range<usize>) {
        self.pieces(rows).for_each(|(tensor, rows)| tensor.release(rows));
    }
}
