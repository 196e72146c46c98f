//! Split residual vector quantisation. Semantic and acoustic codebooks both start from the same latent, and within
//! each group a codebook describes what those before it left over.

use std::{ops::Range, sync::Arc};

use antiphon_graph::{Matrix, Module, Value};
use antiphon_weights::Tensor;

pub const SEMANTIC: &str = "semantic_residual_vector_quantizer";
pub const ACOUSTIC: &str = "acoustic_residual_vector_quantizer";
const LEAST_USAGE: f32 = 1e-5;

#[derive(Clone, Copy)]
pub struct Quantiser {
    pub codebooks: usize,
    /// How many of the codebooks are semantic. They come first.
    pub semantic: usize,
    /// The vectors in each codebook.
    pub entries: usize,
    /// Their channels.
    pub dim: usize,
    /// The latent's channels.
    pub width: usize,
}

impl Quantiser {
    /// The first `codebooks` codes for each row of `latent`.
    pub fn encode<'b>(self, module: &Module<'b>, latent: Value<'b>, codebooks: usize) -> Vec<Value<'b>> {
        let mut codes = Vec::new();
        for (group, own) in self.groups(module, codebooks) {
            let mut rest = project(&group.at("input_proj"), latent, self.dim);
            let (table, negated) = (self.table(&group, own.len(), 1.0), self.table(&group, own.len(), -1.0));
            for index in 0..own.len() {
                // The nearest vector c has the largest rest . c - |c|² / 2.
                let rows = index * self.entries..(index + 1) * self.entries;
                let (vectors, bias) = (Matrix::new(table.clone()).slice(rows.clone()), half_squares(&table, &rows));
                let code = group.at("layers").at(index).product(rest, vectors, Some(bias)).pick();
                rest = rest + code.embed(negated.clone(), rows.start, self.entries);
                codes.push(code);
            }
        }
        codes
    }

    /// The latent for each row of `codes`.
    pub fn decode<'b>(self, module: &Module<'b>, codes: Value<'b>) -> Value<'b> {
        let latents = self.groups(module, self.codebooks).map(|(group, own)| {
            let table = self.table(&group, own.len(), 1.0);
            project(&group.at("output_proj"), codes.channels(own).embed(table, 0, self.entries), self.width)
        });
        latents.reduce(|sum, latent| sum + latent).expect("there is a codebook")
    }

    /// Each group that has any of the first `codebooks`, and which those are.
    fn groups<'b>(self, module: &Module<'b>, codebooks: usize) -> impl Iterator<Item = (Module<'b>, Range<usize>)> {
        [(module.at(SEMANTIC), 0..self.semantic.min(codebooks)), (module.at(ACOUSTIC), self.semantic..codebooks)]
            .into_iter()
            .filter(|(_, own)| !own.is_empty())
    }

    /// The vectors of a group's first `count` codebooks, times `sign`. Each is stored as a sum and a count.
    fn table(self, group: &Module, count: usize, sign: f32) -> Tensor {
        let Self { entries, dim, .. } = self;
        let codebook = |index| {
            let module = group.at("layers").at(index).at("codebook");
            (module.tensor("embed_sum", &[entries, dim]), module.tensor("cluster_usage", &[entries]))
        };
        let codebooks: Arc<[_]> = (0..count).map(codebook).collect();
        let name = format!("{} and the next {}, times {sign}", codebooks[0].0.name(), count - 1);
        Tensor::from_rows(&name, &[count * entries, dim], move |row, out| {
            let ((sums, usages), entry, mut usage) = (&codebooks[row / entries], row % entries, [0.0]);
            sums.read(entry * dim, out);
            usages.read(entry, &mut usage);
            let divisor = sign * usage[0].max(LEAST_USAGE);
            out.iter_mut().for_each(|value| *value /= divisor);
        })
    }
}

/// A convolution of one tap, which is absent if it would not change the width.
fn project<'b>(module: &Module<'b>, x: Value<'b>, width: usize) -> Value<'b> {
    if x.width() == width {
        return x;
    }
    module.product(x, Matrix::new(module.tensor("weight", &[width, x.width(), 1])), None)
}

/// Minus half the squared length of each of `rows`.
fn half_squares(table: &Tensor, rows: &Range<usize>) -> Tensor {
    let (name, table, first) = (format!("squares of {rows:?} of {}", table.name()), table.clone(), rows.start);
    Tensor::from_rows(&name, &[rows.len()], move |_, out| {
        let mut vector = vec![0.0; table.row_len()];
        for (row, value) in (first..).zip(out) {
            table.read(row * vector.len(), &mut vector);
            *value = (vector.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>() / -2.0) as f32;
        }
    })
}
