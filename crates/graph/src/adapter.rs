//! Low-rank adapters. They need no kernels: an adapted product is two small products, and the original with their
//! result as its addend. The base weights are neither changed nor copied.

use std::{collections::HashMap, ops::Range};

use antiphon_weights::Tensor;

use crate::{
    Error, Graph, Matrix, Plan,
    graph::Op,
    plan::{Product, Source, Step, View, Weight, WeightId},
};

/// An adapter that a [`Session`](crate::Session) holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct AdapterId(pub usize);

/// Some rows of a weight act as if `up` times `down` were added to them. Lookups in that tensor do not.
#[derive(Debug, Clone)]
pub struct Update {
    /// The name of the weight's tensor.
    pub target: String,
    /// Which of its rows: all of them, or one expert's in a stack.
    pub rows: Range<usize>,
    /// [rank, inputs].
    pub down: Tensor,
    /// [rows, rank], with the adapter's scale in it.
    pub up: Tensor,
}

impl Update {
    fn rank(&self) -> usize {
        self.down.shape()[0]
    }
}

/// Changes to a model's products.
#[derive(Debug, Clone, Default)]
pub struct Adapter {
    updates: HashMap<String, Vec<Update>>,
}

impl FromIterator<Update> for Adapter {
    fn from_iter<I: IntoIterator<Item = Update>>(updates: I) -> Self {
        let mut adapter = Self::default();
        updates.into_iter().for_each(|update| adapter.updates.entry(update.target.clone()).or_default().push(update));
        adapter
    }
}

impl Adapter {
    /// Refuses an update that would not be applied whole.
    pub(crate) fn check(&self, graph: &Graph) -> Result<(), Error> {
        let matrices = graph.nodes.iter().flat_map(|node| match &node.op {
            Op::Linear(_, linear) => &linear.matrices[..],
            _ => &[],
        });
        let shapes: HashMap<_, _> =
            matrices.flat_map(Matrix::parts).map(|(tensor, _)| (tensor.name(), tensor.shape())).collect();
        for update @ Update { target, rows, down, up } in self.updates.values().flatten() {
            let fits = matches!(shapes.get(target.as_str()), Some(&&[height, depth])
                if rows.end <= height && matches!(*down.shape(), [rank, inputs] if rank > 0 && inputs == depth))
                && up.shape() == [rows.len(), update.rank()];
            if !fits {
                return Err(Error::Call(format!("{up:?} times {down:?} does not fit a linear layer {target}")));
            }
        }
        Ok(())
    }

    /// What an adapter means: adds its change to `weights`, which are row `row` of `matrix`.
    pub(crate) fn merge(&self, matrix: &Matrix, row: usize, weights: &mut [f32]) {
        let (tensor, row) = matrix.origin(row);
        for update in self.updates.get(tensor.name()).into_iter().flatten().filter(|update| update.rows.contains(&row))
        {
            let mut up = vec![0.0; update.rank()];
            update.up.read((row - update.rows.start) * up.len(), &mut up);
            for (up, down) in up.iter().zip(update.down.to_vec().chunks(weights.len())) {
                weights.iter_mut().zip(down).for_each(|(weight, down)| *weight += up * down);
            }
        }
    }

    /// The change to `matrix`, of rank zero if there is none.
    fn factors(&self, matrix: Matrix) -> Factors {
        let mut updates: Vec<&Update> = Vec::new();
        for (tensor, rows) in matrix.parts() {
            for update in self.updates.get(tensor.name()).into_iter().flatten() {
                let overlaps = update.rows.start < rows.end && rows.start < update.rows.end;
                if overlaps && !updates.iter().any(|&known| std::ptr::eq(known, update)) {
                    updates.push(update);
                }
            }
        }
        Factors { updates: updates.into_iter().cloned().collect(), matrix }
    }
}

/// The updates of one matrix, side by side as one pair of factors.
#[derive(Clone)]
struct Factors {
    matrix: Matrix,
    updates: Vec<Update>,
}

impl Factors {
    fn rank(&self) -> usize {
        self.updates.iter().map(Update::rank).sum()
    }

    /// A row of the first factor. Those beyond the rank are zero.
    fn read_down(&self, mut row: usize, out: &mut [f32]) {
        for update in &self.updates {
            if row < update.rank() {
                return update.down.read(row * out.len(), out);
            }
            row -= update.rank();
        }
        out.fill(0.0);
    }

    /// A row of the second factor, filled up with zeros.
    fn read_up(&self, row: usize, mut out: &mut [f32]) {
        let (tensor, row) = self.matrix.origin(row);
        out.fill(0.0);
        for update in &self.updates {
            let own = out.split_off_mut(..update.rank()).expect("room for every rank");
            if update.target == tensor.name() && update.rows.contains(&row) {
                update.up.read((row - update.rows.start) * own.len(), own);
            }
        }
    }
}

impl Plan {
    /// This plan with `adapter` applied. Its weights are this plan's, followed by the adapter's own; its programs
    /// have more steps and two more buffers; and the rest is the same.
    pub fn adapted(&self, adapter: &Adapter) -> Self {
        let mut plan = self.clone();
        let mut add = |weight: Weight| {
            plan.weights.push(weight);
            WeightId(plan.weights.len() - 1)
        };
        let pairs: Vec<_> = self.weights.iter().map(|weight| Some(low_rank(weight, adapter)?.map(&mut add))).collect();
        for program in &mut plan.programs {
            let first = program.buffers.len();
            program.buffers.resize(first + 2, Vec::new());
            for (path, mut step) in std::mem::take(&mut program.steps) {
                if let Step::Product(product) = &mut step
                    && let Some(pair) = pairs[product.weight.0]
                {
                    let mut source = product.source;
                    for (weight, buffer) in pair.into_iter().zip(first..) {
                        let (space, width) = (product.out.space, plan.weights[weight.0].outputs());
                        let out = View { buffer, space, stride: width, offset: 0, width };
                        program.buffers[buffer].push((space, width));
                        let factor =
                            Product { source, weight, bias: None, activation: None, residual: None, out, ..*product };
                        program.steps.push((format!("{path}.adapter"), Step::Product(factor)));
                        source = Source { view: out, gather: None, norm: None };
                    }
                    product.addend = Some(source.view);
                }
                program.steps.push((path, step));
            }
        }
        plan
    }
}

/// The two factors of the change to `weight`. Every expert takes the largest rank that any has.
fn low_rank(weight: &Weight, adapter: &Adapter) -> Option<[Weight; 2]> {
    let factors: Vec<_> = (0..weight.experts).map(|expert| adapter.factors(weight.expert(expert))).collect();
    let rank = factors.iter().map(Factors::rank).max().filter(|&rank| rank > 0)?;
    let factor = |rows: usize, depth: usize, read: fn(&Factors, usize, &mut [f32])| {
        let factors = factors.clone();
        let tensor = Tensor::from_rows("adapter", &[weight.experts * rows, depth], move |row, out| {
            read(&factors[row / rows], row % rows, out)
        });
        Weight {
            matrix: Matrix::new(tensor),
            experts: weight.experts,
            gated: false,
            reads_input: false,
            sensitive: true,
        }
    };
    Some([factor(rank, weight.matrix.depth(), Factors::read_down), factor(weight.outputs(), rank, Factors::read_up)])
}
