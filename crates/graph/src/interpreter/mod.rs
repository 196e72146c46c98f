//! The definition of each op: one at a time, on f32 values with sums in f64, in code too plain to be wrong.

mod choice;
mod delta;

use std::collections::HashMap;

use antiphon_weights::Tensor;

pub(crate) use self::choice::choose;
use self::delta::Recurrence;
use crate::{
    Activation, Adapter, AdapterId, Affine, AttentionSpec, Backend, CacheId, Call, Combine, Error, Gather, Graph,
    Heads, History, HistoryId, Index, Input, Keys, Layout, NormKind, Outputs, Past, Pointwise, Rope, Snapshot, Span,
    StateId,
    graph::{Linear, Node, Op},
};

type Row = Vec<f32>;

/// Runs a graph unfused and unpacked. Every other backend is tested against it.
pub struct Interpreter {
    graph: Graph,
    /// Keys and values by cache and slot.
    caches: HashMap<(CacheId, usize), (Vec<Row>, Vec<Row>)>,
    /// By slot.
    states: HashMap<usize, State>,
    snapshots: HashMap<usize, State>,
    adapters: HashMap<AdapterId, Adapter>,
}

/// All that is recurrent in one slot.
#[derive(Clone, Default)]
struct State {
    deltas: HashMap<StateId, Recurrence>,
    histories: HashMap<HistoryId, Vec<Row>>,
}

impl Interpreter {
    /// An interpreter with empty state.
    pub fn new(graph: &Graph) -> Self {
        Self {
            graph: graph.clone(),
            caches: HashMap::new(),
            states: HashMap::new(),
            snapshots: HashMap::new(),
            adapters: HashMap::new(),
        }
    }

    /// The rows of `node` for one segment, given those of earlier nodes.
    fn evaluate(&mut self, node: &Node, values: &[Vec<Row>], call: &Call, span: Span) -> Vec<Row> {
        let each_row = |x: usize, f: &dyn Fn(&[f32]) -> Row| values[x].iter().map(|row| f(row)).collect();
        match &node.op {
            Op::Input | Op::Tokens => match call.input {
                Input::Values(input) => span.rows().map(|row| input[row * node.width..][..node.width].into()).collect(),
                Input::Tokens(_) => vec![Row::new(); span.len],
            },
            Op::Lookup(_, tables) => (0..span.len)
                .map(|row| {
                    let entry = |by: &Index| match (by, call.input) {
                        (Index::Token, Input::Tokens(tokens)) => tokens[span.start + row] as usize,
                        _ => span.position + row,
                    };
                    sum_rows(node.width, tables.iter().map(|(table, by)| (table, entry(by))))
                })
                .collect(),
            Op::Gather(x, Gather::Last) => values[*x].last().cloned().into_iter().collect(),
            Op::Gather(x, Gather::Repeat(times)) => {
                values[*x].iter().flat_map(|row| vec![row.clone(); *times]).collect()
            }
            Op::Gather(x, Gather::Window(window)) => {
                let padding = vec![vec![0.0; node.width / window.taps]; window.padding];
                [&padding[..], &values[*x], &padding]
                    .concat()
                    .windows(window.span())
                    .step_by(window.stride)
                    .map(|rows| rows.iter().step_by(window.dilation).flatten().copied().collect())
                    .collect()
            }
            Op::Gather(x, Gather::Mirror(count)) => {
                let rows = &values[*x];
                rows[1..=*count]
                    .iter()
                    .rev()
                    .chain(rows)
                    .chain(rows.iter().rev().skip(1).take(*count))
                    .cloned()
                    .collect()
            }
            Op::Gather(x, Gather::Unfold(_)) => values[*x].concat().chunks(node.width).map(Row::from).collect(),
            Op::Gather(x, Gather::Broadcast) => vec![values[*x][0].clone(); span.len],
            Op::Gather(_, Gather::Prefix(_)) => unreachable!("only a history makes such rows"),
            Op::History(x, id, _) => {
                let History { rows, width, past } = self.graph.histories[id.0];
                let kept = self.states.entry(span.slot).or_default().histories.entry(*id).or_default();
                if span.position == 0 {
                    *kept = vec![if past == Past::Held { values[*x][0].clone() } else { vec![0.0; width] }; rows];
                }
                let all = [&kept[..], &values[*x]].concat();
                *kept = all[all.len() - rows..].into();
                all
            }
            Op::Depthwise(x, weight, bias) => {
                let (weights, bias) = (weight.to_vec(), bias.as_ref().map_or(vec![0.0; node.width], Tensor::to_vec));
                each_row(*x, &|row| {
                    let taps = || row.chunks(row.len() / weight.shape()[0]).zip(weights.chunks(node.width));
                    (0..node.width)
                        .map(|at| {
                            bias[at] + taps().map(|(tap, weights)| tap[at % tap.len()] * weights[at]).sum::<f32>()
                        })
                        .collect()
                })
            }
            Op::Embed { indices, table, first, rows } => each_row(*indices, &|indices| {
                let inside = indices.iter().enumerate().filter(|(_, index)| (0.0..*rows as f32).contains(index));
                sum_rows(node.width, inside.map(|(channel, &index)| (table, first + channel * rows + index as usize)))
            }),
            Op::Pool(x, scores, least) => {
                let column =
                    |id: usize, at: usize| -> Vec<f64> { values[id].iter().map(|row| row[at].into()).collect() };
                let moments = (0..node.width / 2).map(|at| {
                    let weights = softmax(scores.map_or(vec![0.0; values[*x].len()], |scores| column(scores, at)));
                    let average = |f: &dyn Fn(f64) -> f64| {
                        column(*x, at).iter().zip(&weights).map(|(&v, w)| f(v) * w).sum::<f64>()
                    };
                    let mean = average(&|v| v);
                    (mean as f32, (average(&|v| (v - mean).powi(2)) as f32).max(*least).sqrt())
                });
                vec![<[Row; 2]>::from(moments.unzip()).concat()]
            }
            Op::Pick(x) => each_row(*x, &|row| {
                vec![(0..row.len()).fold(0, |best, at| if row[at] > row[best] { at } else { best }) as f32]
            }),
            Op::Slice(x, start) => each_row(*x, &|row| row[*start..start + node.width].into()),
            Op::Norm(x, kind, affine) => each_row(*x, &|row| normalise(row, *kind, affine)),
            Op::GroupNorm(x, affine) => {
                normalise(&values[*x].concat(), NormKind::Layer, affine).chunks(node.width).map(Row::from).collect()
            }
            Op::Linear(x, Linear { matrices, bias, routes }) => {
                let experts: Vec<f32> = match routes {
                    Some(routes) => values[*routes].iter().flat_map(|row| &row[..row.len() / 2]).copied().collect(),
                    None => vec![0.0; span.len],
                };
                let mut out = vec![bias.as_ref().map_or(vec![0.0; node.width], Tensor::to_vec); span.len];
                for (expert, matrix) in matrices.iter().enumerate() {
                    let rows = Vec::from_iter((0..span.len).filter(|&row| experts[row] == expert as f32));
                    let mut weights = vec![0.0; matrix.depth()];
                    for channel in (0..node.width).filter(|_| !rows.is_empty()) {
                        matrix.read_row(channel, &mut weights);
                        call.adapter.iter().for_each(|id| self.adapters[id].merge(matrix, channel, &mut weights));
                        rows.iter().for_each(|&row| out[row][channel] += dot(&values[*x][row], &weights) as f32);
                    }
                }
                out
            }
            Op::Activate(x, Pointwise::Snake { frequency, gain }) => {
                let (frequency, gain) = (frequency.to_vec(), gain.to_vec());
                each_row(*x, &|row| {
                    (0..row.len()).map(|at| row[at] + gain[at] * (frequency[at] * row[at]).sin().powi(2)).collect()
                })
            }
            Op::Activate(x, Pointwise::Plain(activation)) => {
                each_row(*x, &|row| row.iter().map(|&v| activation.apply(v)).collect())
            }
            Op::Combine(a, b, how) => values[*a].iter().zip(&values[*b]).map(|(a, b)| combine(a, b, *how)).collect(),
            Op::Attention { query, keys, spec, norms, gate, .. } => {
                let span = Span { position: spec.position.unwrap_or(span.position), ..span };
                let mut rows = self.attend(&values[*query], keys.map(|x| &values[x][..]), spec, norms.as_ref(), span);
                let gates = gate.iter().flat_map(|&gate| &values[gate]).flatten();
                rows.iter_mut().flatten().zip(gates).for_each(|(value, &gate)| *value *= sigmoid(gate) as f32);
                rows
            }
            Op::Delta(delta, state) => {
                let state = self.states.entry(span.slot).or_default().deltas.entry(*state).or_default();
                if span.position == 0 {
                    *state = Recurrence::new(delta.spec);
                }
                (0..span.len).map(|row| state.step(delta.clone().map(|x| &values[x][row][..], |w| w))).collect()
            }
            Op::Route(x) => each_row(*x, &|logits| {
                let mut experts = Vec::from_iter(0..logits.len());
                experts.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
                experts.truncate(node.width / 2);
                let weights = softmax(experts.iter().map(|&expert| logits[expert].into()).collect());
                experts.iter().map(|&expert| expert as f32).chain(weights.iter().map(|&w| w as f32)).collect()
            }),
            Op::Mix { routed, routes, shared, gate } => (0..span.len)
                .map(|row| {
                    let count = values[*routes][row].len() / 2;
                    let mut weights = values[*routes][row][count..].to_vec();
                    weights.push(sigmoid(values[*gate][row][0]) as f32);
                    let terms = || values[*routed][row * count..][..count].iter().chain([&values[*shared][row]]);
                    (0..node.width)
                        .map(|at| dot(&weights, &terms().map(|term| term[at]).collect::<Row>()) as f32)
                        .collect()
                })
                .collect(),
            Op::Store(keys, rows, cache) => {
                self.caches.insert((*cache, span.slot), (values[*keys].clone(), values[*rows].clone()));
                Vec::new()
            }
            Op::Weights { query, cache, head, scale } => each_row(*query, &|row| {
                let keys = &self.caches[&(*cache, span.slot)].0;
                let weights = probabilities(row, keys, self.graph.caches[cache.0].heads, *head, *scale);
                (0..node.width).map(|key| weights.get(key).map_or(0.0, |&weight| weight as f32)).collect()
            }),
            Op::Choose(..) => unreachable!("a choice is made for the call"),
        }
    }

    fn attend(
        &mut self,
        queries: &[Row],
        source: Keys<&[Row]>,
        spec: &AttentionSpec,
        norms: Option<&[Affine; 2]>,
        span: Span,
    ) -> Vec<Row> {
        let Heads { query: heads, dim, .. } = spec.heads;
        let prepared = |rows: &[Row], norm: usize| -> Vec<Row> {
            let normed = |row: &Row| match norms {
                Some(norms) => row.chunks(dim).flat_map(|head| normalise(head, NormKind::Rms, &norms[norm])).collect(),
                None => row.clone(),
            };
            rows.iter().zip(span.position..).map(|(row, at)| rotate(normed(row), spec.rope.as_ref(), dim, at)).collect()
        };
        // `first` is the key that is level with the first query.
        let ((keys, values), first) = match source {
            Keys::Own(keys, values) => (&(prepared(keys, 1), values.to_vec()), 0),
            Keys::Appended(keys, values, cache) => {
                let cache = self.caches.entry((cache, span.slot)).or_default();
                cache.0.splice(span.position.., prepared(keys, 1));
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
        prepared(queries, 0).iter().zip(first..).map(attend_row).collect()
    }
}

impl Backend for Interpreter {
    fn run(&mut self, call: &Call, layout: &Layout, outputs: &mut Outputs) -> Result<(), Error> {
        let program = self.graph.programs[call.program.0].clone();
        outputs.values.iter_mut().for_each(Vec::clear);
        for index in 0..call.segments.len() {
            let mut values = vec![Vec::<Row>::new(); self.graph.nodes.len()];
            for &id in &program.nodes {
                let node = self.graph.nodes[id].clone();
                let span = layout.spans(node.space)[index];
                values[id] = if let Op::Choose(logits, suppressed, setting) = &node.op {
                    let (sampling, draw) = (
                        call.sampling(index * program.settings + setting),
                        program.draws.partition_point(|&earlier| earlier < id),
                    );
                    let choice = choose(&values[*logits][0], suppressed, &sampling, span.position, draw);
                    outputs.choices[index * program.draws.len() + draw] = choice;
                    vec![vec![choice.token as f32]]
                } else {
                    self.evaluate(&node, &values, call, span)
                };
            }
            outputs.values.iter_mut().zip(&program.outputs).for_each(|(out, &id)| out.extend(values[id].concat()));
        }
        Ok(())
    }

    fn snapshot(&mut self, slot: usize, way: Snapshot) -> Result<(), Error> {
        let (from, to) = match way {
            Snapshot::Save => (&self.states, &mut self.snapshots),
            Snapshot::Restore => (&self.snapshots, &mut self.states),
        };
        to.insert(slot, from[&slot].clone());
        Ok(())
    }

    fn attach(&mut self, id: AdapterId, adapter: &Adapter) -> Result<(), Error> {
        self.adapters.insert(id, adapter.clone());
        Ok(())
    }

    fn detach(&mut self, id: AdapterId) {
        self.adapters.remove(&id);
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
            Self::Elu => {
                if x > 0.0 {
                    x
                } else {
                    x.exp_m1()
                }
            }
            Self::Relu => x.max(0.0),
            Self::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        }) as f32
    }
}

fn sum_rows<'t>(width: usize, rows: impl Iterator<Item = (&'t Tensor, usize)>) -> Row {
    rows.fold(vec![0.0; width], |sum, (table, row)| {
        let mut term = vec![0.0; width];
        table.read(row * width, &mut term);
        combine(&sum, &term, Combine::Add)
    })
}

fn sigmoid(x: f32) -> f64 {
    1.0 / (1.0 + f64::from(-x).exp())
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

fn rotate(mut row: Row, rope: Option<&Rope>, dim: usize, position: usize) -> Row {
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
