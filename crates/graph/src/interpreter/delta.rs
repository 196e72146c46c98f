//! Gated DeltaNet, one row at a time.

use antiphon_weights::Tensor;

use super::{Row, dot, normalise, sigmoid};
use crate::{Activation, Affine, Delta, DeltaSpec, NormKind};

#[derive(Clone, Default)]
pub struct Recurrence {
    /// The rows under the convolution.
    window: Vec<Row>,
    /// By value head, value channel and key channel.
    matrices: Vec<Vec<Vec<f64>>>,
}

impl Recurrence {
    pub fn new(spec: DeltaSpec) -> Self {
        let matrices = vec![vec![vec![0.0; spec.key_dim]; spec.value_dim]; spec.value_heads];
        Self { window: vec![vec![0.0; spec.channels()]; spec.taps], matrices }
    }

    pub fn step(&mut self, row: Delta<&[f32], Tensor>) -> Row {
        let spec @ DeltaSpec { key_dim, value_dim, .. } = row.spec;
        self.window.remove(0);
        self.window.push(row.mixed.into());
        let convolve = |(channel, taps): (usize, &[f32])| {
            Activation::Silu.apply(dot(taps, &self.window.iter().map(|row| row[channel]).collect::<Row>()) as f32)
        };
        let mixed: Row = row.convolution.to_vec().chunks(spec.taps).enumerate().map(convolve).collect();
        let unit = |start: usize| -> Vec<f64> {
            let head = &mixed[start..][..key_dim];
            let length = (dot(head, head) + f64::from(DeltaSpec::LENGTH_EPSILON)).sqrt();
            head.iter().map(|&value| f64::from(value) / length).collect()
        };
        let along = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let (rates, biases) = (row.rate.to_vec(), row.decay_bias.to_vec());
        let norm = Affine { weight: row.norm, bias: None, epsilon: row.epsilon };
        let mut out = Row::new();
        for (head, matrix) in self.matrices.iter_mut().enumerate() {
            let [query, key, value] = spec.starts(head);
            let (query, key) = (unit(query), unit(key));
            let softplus = f64::from(row.decay[head] + biases[head]).exp().ln_1p();
            let kept = (f64::from(rates[head]) * softplus).exp();
            let mut read = Row::new();
            for (column, &value) in matrix.iter_mut().zip(&mixed[value..]) {
                column.iter_mut().for_each(|cell| *cell *= kept);
                let change = sigmoid(row.strength[head]) * (f64::from(value) - along(column, &key));
                column.iter_mut().zip(&key).for_each(|(cell, key)| *cell += key * change);
                read.push((along(column, &query) / (key_dim as f64).sqrt()) as f32);
            }
            let gates = row.gate[head * value_dim..].iter().map(|&gate| Activation::Silu.apply(gate));
            out.extend(normalise(&read, NormKind::Rms, &norm).iter().zip(gates).map(|(value, gate)| value * gate));
        }
        out
    }
}
