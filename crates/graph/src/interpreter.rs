//! The definition of each op: one at a time, on f32 values with sums in f64, in code too plain to be wrong.

use std::collections::HashMap;

use crate::{
    Activation, AttentionSpec, Backend, CacheId, Call, Choice, Combine, Error, Gather, Graph, Heads, Index, Input,
    Keys, Layout, NormKind, Outputs, Rope, Span,
    graph::{Affine, Node, Op},
};

type Row = Vec<f32>;

/// Runs a graph unfused and unpacked. Every other backend is tested against it.
pub struct Interpreter {
    graph: Graph,
    /// Keys and values by cache and slot.
    caches: HashMap<(CacheId, usize), (Vec<Row>, Vec<Row>)>,
}

impl Interpreter {
    /// An interpreter with empty state.
    pub fn new(graph: &Graph) -> Self {
        Self { graph: graph.clone(), caches: HashMap::new() }
    }

    /// The rows of `node` for one segment, given those of earlier nodes. A choice is one row: token, log probability.
    fn evaluate(&mut self, node: &Node, values: &[Vec<Row>], call: &Call, index: usize, span: Span) -> Vec<Row> {
        let each_row = |x: usize, f: &dyn Fn(&[f32]) -> Row| values[x].iter().map(|row| f(row)).collect();
        match &node.op {
            Op::Input | Op::Tokens => match call.input {
                Input::Values(input) => span.rows().map(|row| input[row * node.width..][..node.width].into()).collect(),
                Input::Tokens(_) => vec![Row::new(); span.len],
            },
            Op::Lookup(_, tables) => (0..span.len)
                .map(|row| {
                    tables.iter().fold(vec![0.0; node.width], |sum, (table, by)| {
                        let entry = match (by, call.input) {
                            (Index::Token, Input::Tokens(tokens)) => tokens[span.start + row] as usize,
                            _ => span.position + row,
                        };
                        let mut term = vec![0.0; node.width];
                        table.read(entry * node.width, &mut term);
                        combine(&sum, &term, Combine::Add)
                    })
                })
                .collect(),
            Op::Gather(x, Gather::Last) => values[*x].last().cloned().into_iter().collect(),
            Op::Gather(x, Gather::Window(window)) => {
                let padding = vec![vec![0.0; node.width / window.taps]; window.padding];
                [&padding[..], &values[*x], &padding]
                    .concat()
                    .windows(window.taps)
                    .step_by(window.stride)
                    .map(<[_]>::concat)
                    .collect()
            }
            Op::Slice(x, start) => each_row(*x, &|row| row[*start..start + node.width].into()),
            Op::Norm(x, kind, affine) => each_row(*x, &|row| normalise(row, *kind, affine)),
            Op::GroupNorm(x, affine) => {
                normalise(&values[*x].concat(), NormKind::Layer, affine).chunks(node.width).map(Row::from).collect()
            }
            Op::Linear(x, matrix, bias) => {
                let bias = bias.as_ref().map_or(vec![0.0; node.width], |bias| bias.to_vec());
                let (mut weights, mut out) = (vec![0.0; matrix.depth()], vec![bias; span.len]);
                for channel in 0..node.width {
                    matrix.read_row(channel, &mut weights);
                    out.iter_mut().zip(&values[*x]).for_each(|(out, row)| out[channel] += dot(row, &weights) as f32);
                }
                out
            }
            Op::Activate(x, activation) => each_row(*x, &|row| row.iter().map(|&v| activation.apply(v)).collect()),
            Op::Combine(a, b, how) => values[*a].iter().zip(&values[*b]).map(|(a, b)| combine(a, b, *how)).collect(),
            Op::Attention(query, keys, spec) => self.attend(&values[*query], keys.map(|x| &values[x][..]), spec, span),
            Op::Store(keys, rows, cache) => {
                self.caches.insert((*cache, span.slot), (values[*keys].clone(), values[*rows].clone()));
                Vec::new()
            }
            Op::Weights { query, cache, head, scale } => each_row(*query, &|row| {
                let keys = &self.caches[&(*cache, span.slot)].0;
                let weights = probabilities(row, keys, self.graph.caches[cache.0].heads, *head, *scale);
                (0..node.width).map(|key| weights.get(key).map_or(0.0, |&weight| weight as f32)).collect()
            }),
            Op::Choose(x, suppressed) => each_row(*x, &|logits| {
                let mut logits: Vec<f64> = logits.iter().map(|&logit| logit.into()).collect();
                for &token in suppressed.iter().chain(call.sampling(index).banned.iter().flatten()) {
                    logits.get_mut(token as usize).into_iter().for_each(|logit| *logit = f64::NEG_INFINITY);
                }
                let best = (0..logits.len()).fold(0, |best, at| if logits[at] > logits[best] { at } else { best });
                vec![best as f32, softmax(logits)[best].ln() as f32]
            }),
        }
    }

    fn attend(&mut self, queries: &[Row], source: Keys<&[Row]>, spec: &AttentionSpec, span: Span) -> Vec<Row> {
        let Heads { query: heads, dim, .. } = spec.heads;
        let rotated = |rows: &[Row]| -> Vec<Row> {
            rows.iter().zip(span.position..).map(|(row, at)| rotate(row, spec.rope.as_ref(), dim, at)).collect()
        };
        // `first` is the key that is level with the first query.
        let ((keys, values), first) = match source {
            Keys::Own(keys, values) => (&(rotated(keys), values.to_vec()), 0),
            Keys::Appended(keys, values, cache) => {
                let cache = self.caches.entry((cache, span.slot)).or_default();
                cache.0.splice(span.position.., rotated(keys));
                cache.1.splice(span.position.., values.iter().cloned());
                (&*cache, span.position)
            }
            Keys::Stored(cache) => (&self.caches[&(cache, span.slot)], 0),
        };
        let attend_row = |(query, at): (&Row, usize)| {
            let seen = spec.reach.keys(at, keys.len());
            let mut out = Row::new();
            for head in 0..heads {
                let weights = probabilities(query, &keys[seen.clone()], spec.heads, head, spec.scale);
                for channel in (0..dim).map(|channel| spec.heads.shared(head) * dim + channel) {
                    let terms = weights.iter().zip(&values[seen.clone()]).map(|(w, row)| w * f64::from(row[channel]));
                    out.push(terms.sum::<f64>() as f32);
                }
            }
            out
        };
        rotated(queries).iter().zip(first..).map(attend_row).collect()
    }
}

impl Backend for Interpreter {
    fn run(&mut self, call: &Call, layout: &Layout, outputs: &mut Outputs) -> Result<(), Error> {
        let program = self.graph.programs[call.program.0].clone();
        outputs.values.iter_mut().for_each(Vec::clear);
        for index in 0..call.segments.len() {
            let mut values = vec![Vec::new(); self.graph.nodes.len()];
            for &id in &program.nodes {
                let node = self.graph.nodes[id].clone();
                values[id] = self.evaluate(&node, &values, call, index, layout.spans(node.space)[index]);
                if let Op::Choose(..) = node.op {
                    outputs.choices[index] =
                        Choice { token: values[id][0][0] as u32, log_probability: values[id][0][1] };
                }
            }
            outputs.values.iter_mut().zip(&program.outputs).for_each(|(out, &id)| out.extend(values[id].concat()));
        }
        Ok(())
    }

    fn poison(&mut self) -> Result<(), Error> {
        // It keeps no scratch memory between calls.
        Ok(())
    }
}

impl Activation {
    /// The function itself, as the interpreter computes it.
    pub fn apply(self, x: f32) -> f32 {
        let x = f64::from(x);
        (match self {
            Self::Gelu => 0.5 * x * (1.0 + libm::erf(x / std::f64::consts::SQRT_2)),
            Self::Silu => x / (1.0 + (-x).exp()),
            Self::Tanh => x.tanh(),
        }) as f32
    }
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

fn combine(a: &[f32], b: &[f32], how: Combine) -> Row {
    a.iter().zip(b).map(|(a, b)| if how == Combine::Add { a + b } else { a * b }).collect()
}

/// Normalises `values` as one population; the affine part repeats along it.
fn normalise(values: &[f32], kind: NormKind, affine: &Affine) -> Row {
    let average = |f: &dyn Fn(f64) -> f64| values.iter().map(|&v| f(v.into())).sum::<f64>() / values.len() as f64;
    let mean = if kind == NormKind::Layer { average(&|v| v) } else { 0.0 };
    let deviation = (average(&|v| (v - mean).powi(2)) + f64::from(affine.epsilon)).sqrt();
    let (weight, bias) = (affine.weight.to_vec(), affine.bias.as_ref().map_or(vec![0.0], |bias| bias.to_vec()));
    let scaled = values.iter().map(|&v| ((f64::from(v) - mean) / deviation) as f32);
    scaled.enumerate().map(|(at, v)| v * weight[at % weight.len()] + bias[at % bias.len()]).collect()
}

fn rotate(row: &[f32], rope: Option<&Rope>, dim: usize, position: usize) -> Row {
    let mut row = row.to_vec();
    let Some(rope) = rope else { return row };
    for head in row.chunks_mut(dim) {
        for (i, frequency) in rope.frequencies.iter().enumerate() {
            let ((a, b), (sin, cos)) = (rope.pair(i), (position as f32 * frequency).sin_cos());
            (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[b] * cos + head[a] * sin);
        }
    }
    row
}

fn probabilities(query: &[f32], keys: &[Row], heads: Heads, head: usize, scale: f32) -> Vec<f64> {
    let query = &query[head * heads.dim..][..heads.dim];
    softmax(keys.iter().map(|key| dot(query, &key[heads.shared(head) * heads.dim..]) * f64::from(scale)).collect())
}

fn softmax(scores: Vec<f64>) -> Vec<f64> {
    let top = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = scores.iter().map(|score| (score - top).exp()).sum();
    scores.iter().map(|score| (score - top).exp() / total).collect()
}
