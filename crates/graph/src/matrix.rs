//! The weight of a product, as rows borrowed from checkpoint tensors.

use std::ops::Range;

use antiphon_weights::Tensor;

/// One row per output channel. Fusion joins and reorders rows without copying any.
#[derive(Debug, Clone, PartialEq)]
pub struct Matrix {
    parts: Vec<(Tensor, Range<usize>)>,
}

impl Matrix {
    /// `tensor` is a linear's [out, in] or a convolution's [out, in, taps].
    pub(crate) fn new(tensor: Tensor) -> Self {
        let rows = 0..tensor.shape()[0];
        Self { parts: vec![(tensor, rows)] }
    }

    pub(crate) fn join(matrices: impl IntoIterator<Item = Self>) -> Self {
        Self { parts: matrices.into_iter().flat_map(|matrix| matrix.parts).collect() }
    }

    pub(crate) fn slice(&self, rows: Range<usize>) -> Self {
        Self { parts: self.pieces(rows).map(|(tensor, rows)| (tensor.clone(), rows)).collect() }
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
        let (tensor, rows) = self.pieces(row..row + 1).next().expect("a row of the matrix");
        tensor.read(rows.start * out.len(), out);
        if let [_, channels, taps] = *tensor.shape() {
            let stored = out.to_vec();
            for (at, &value) in stored.iter().enumerate() {
                out[at % taps * channels + at / taps] = value;
            }
        }
    }

    /// Lets go of the file pages behind `rows`, once a backend has its own copy.
    pub fn release(&self, rows: Range<usize>) {
        self.pieces(rows).for_each(|(tensor, rows)| tensor.release(rows));
    }
}
