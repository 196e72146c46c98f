//! The fusion pass. Linears that read one value join into one product, which then absorbs the gather and norm
//! before it and the activation, gate and residual after it, wherever nothing else needs the values in between.

use std::{collections::HashMap, ops::Range};

use antiphon_weights::Tensor;

use crate::{
    Activation, Combine, Gather, Graph, Matrix, Pointwise,
    graph::{self, Linear, NodeId, Op},
    plan::{Affine, Plan, Product, Program, Source, Step, TableId, VectorId, View, Weight, WeightId},
};

/// The nodes that make up one product.
struct Cluster {
    linears: Vec<NodeId>,
    /// The gather and norm before them, in order.
    before: Vec<NodeId>,
    /// The joined channels that are gates, and those that they multiply.
    gate: Option<[Range<usize>; 2]>,
    activation: Option<Activation>,
    residual: Option<NodeId>,
    /// The last node absorbed after the linears.
    result: Option<NodeId>,
}

struct Fuser<'a> {
    graph: &'a Graph,
    plan: &'a mut Plan,
    /// Who reads each node. `None` is the caller.
    readers: Vec<Vec<Option<NodeId>>>,
    absorbed: Vec<bool>,
    /// Until buffers are assigned, a view's buffer is the node that wrote it.
    views: HashMap<NodeId, View>,
    /// The activations that a history absorbed.
    shaping: Vec<NodeId>,
    /// The values whose readers absorb the gather and norm that make them.
    taken_inputs: Vec<NodeId>,
    /// The weights of the products that each router routes.
    routed: HashMap<NodeId, Vec<WeightId>>,
    /// The sums that a mix or an embedding absorbed, each with that node and the residual.
    sums: HashMap<NodeId, (NodeId, NodeId)>,
}

pub(crate) fn fuse(graph: &Graph, program: &graph::Program, plan: &mut Plan) -> Program {
    let mut readers = vec![Vec::new(); graph.nodes.len()];
    for &id in &program.nodes {
        graph.nodes[id].op.operands().into_iter().for_each(|operand| readers[operand].push(Some(id)));
    }
    program.outputs.iter().for_each(|&id| readers[id].push(None));
    let (absorbed, views, routed, sums) =
        (vec![false; graph.nodes.len()], HashMap::new(), HashMap::new(), HashMap::new());
    let mut fuser =
        Fuser { graph, plan, readers, absorbed, views, shaping: Vec::new(), taken_inputs: Vec::new(), routed, sums };

    // A product runs where its last node stood, by when its residual exists.
    let mut clusters = HashMap::new();
    for (at, &id) in program.nodes.iter().enumerate() {
        match (&graph.nodes[id].op, fuser.absorbed[id]) {
            (Op::Linear(input, _), false) => {
                let cluster = fuser.cluster(*input, &program.nodes[at..]);
                clusters.insert(cluster.result.unwrap_or(id), cluster);
            }
            (Op::Mix { .. } | Op::Embed { .. }, _) => {
                if let Some((sum, residual)) = fuser.residual(id) {
                    fuser.absorbed[id] = true;
                    fuser.sums.insert(sum, (id, residual));
                    // No product may claim the same sum.
                    fuser.absorbed[sum] = true;
                }
            }
            (&Op::Depthwise(x, ..), _) => fuser.absorbed[x] |= fuser.readers[x].len() == 1,
            (&Op::History(x, ..), _)
                if matches!(fuser.op(x), Op::Activate(..)) && fuser.sole_reader(x).is_some() && !fuser.absorbed[x] =>
            {
                fuser.absorbed[x] = true;
                fuser.shaping.push(x);
            }
            _ => {}
        }
    }
    let mut steps = Vec::new();
    for &id in &program.nodes {
        if let Some(cluster) = clusters.get(&id) {
            steps.push((graph.nodes[cluster.linears[0]].path.clone(), fuser.product(cluster)));
        } else if !fuser.absorbed[id] || fuser.sums.contains_key(&id) {
            steps.extend(fuser.step(id, program).map(|step| (graph.nodes[id].path.clone(), step)));
        }
    }
    for (_, step) in &mut steps {
        if let Step::Route { group, out, .. } = step {
            *group = intern(&mut fuser.plan.expert_groups, fuser.routed.remove(&out.buffer).unwrap_or_default());
        }
    }
    let mut outputs: Vec<View> = program.outputs.iter().map(|id| fuser.views[id]).collect();
    for (output, buffer) in outputs.iter_mut().zip(graph.nodes.len()..).filter(|(view, _)| view.width != view.stride) {
        let source = Source { view: *output, gather: None, norm: None };
        *output = View { buffer, stride: output.width, offset: 0, ..*output };
        steps.push(("output".into(), Step::Prepare { source, out: *output }));
    }
    let input = fuser.views.get(&program.nodes[0]).copied();
    assign_buffers(Program {
        name: program.name.clone(),
        input,
        steps,
        outputs,
        draws: program.draws.len(),
        settings: program.settings,
        buffers: Vec::new(),
    })
}

impl<'a> Fuser<'a> {
    fn op(&self, id: NodeId) -> &'a Op {
        &self.graph.nodes[id].op
    }

    /// The one node that reads `id`, if it is still free to be absorbed.
    fn sole_reader(&self, id: NodeId) -> Option<(NodeId, &'a Op)> {
        match self.readers[id][..] {
            [Some(reader)] if !self.absorbed[reader] => Some((reader, self.op(reader))),
            _ => None,
        }
    }

    fn linear(&self, id: NodeId) -> &'a Linear {
        let Op::Linear(_, linear) = self.op(id) else { unreachable!("a cluster joins linears") };
        linear
    }

    /// The sum that alone reads `id`, and its other operand.
    fn residual(&self, id: NodeId) -> Option<(NodeId, NodeId)> {
        let (sum, Op::Combine(a, b, Combine::Add)) = self.sole_reader(id)? else { return None };
        Some((sum, if *a == id { *b } else { *a }))
    }

    /// Claims the first of `nodes`, a linear of `input`, with the others that can join it and their neighbours.
    fn cluster(&mut self, input: NodeId, nodes: &[NodeId]) -> Cluster {
        // Stopping at a store keeps every layer's cross-attention keys from being live at once.
        let nearby =
            nodes.iter().copied().take_while(|&id| !matches!(self.op(id), Op::Store(..) | Op::Attention { .. }));
        let mut linears: Vec<_> =
            nearby.filter(|&id| matches!(self.op(id), Op::Linear(x, _) if *x == input) && !self.absorbed[id]).collect();
        // Linears of different formats make several products, which each redo the norm rather than wait for it.
        let takes_input = self.readers[input].len() == linears.len() || self.taken_inputs.contains(&input);
        let kind = |id: NodeId| {
            let Linear { matrices, routes, .. } = self.linear(id);
            (matrices[0].coding(), *routes, self.graph.nodes[id].sensitive)
        };
        linears.retain(|&id| kind(id) == kind(nodes[0]));

        let (mut before, mut top) = (Vec::new(), input);
        if takes_input {
            self.taken_inputs.push(input);
            if let Op::Norm(x, ..) = self.op(top) {
                before.push(std::mem::replace(&mut top, *x));
            }
            if matches!(self.op(top), Op::Gather(_, gather) if !matches!(gather, Gather::Unfold(_)))
                && (top == input || self.readers[top].len() == 1)
            {
                before.insert(0, top);
            }
        }

        let mut cluster = Cluster { linears, before, gate: None, activation: None, residual: None, result: None };
        let mut after = Vec::new();
        if let Some((nodes, gate, activation)) = self.gate(&cluster.linears) {
            (after, cluster.gate, cluster.activation) = (nodes, Some(gate), Some(activation));
        } else if let [linear] = cluster.linears[..] {
            after.push(linear);
            if let Some((id, Op::Activate(_, Pointwise::Plain(activation)))) = self.sole_reader(linear) {
                after.push(id);
                cluster.activation = Some(*activation);
            }
        }
        if let Some((sum, residual)) = after.last().and_then(|&last| self.residual(last)) {
            after.push(sum);
            cluster.residual = Some(residual);
        }
        cluster.result = after.last().copied();
        cluster.linears.iter().chain(&cluster.before).chain(&after).for_each(|&id| self.absorbed[id] = true);
        cluster
    }

    /// Matches activation(a) * b, where a and b are two linears or two slices of one. Returns the nodes after the
    /// linears, ending with the multiplication, and the channels of a and b.
    fn gate(&self, linears: &[NodeId]) -> Option<(Vec<NodeId>, [Range<usize>; 2], Activation)> {
        let width = |id: NodeId| self.graph.nodes[id].width;
        let slice = |id: NodeId| match self.op(id) {
            Op::Slice(_, start) => Some((id, *start)),
            _ => None,
        };
        let [first, second] = match (linears, &self.readers[linears[0]][..]) {
            (&[a, b], _) => [(a, 0), (b, width(a))],
            (&[_], &[a, b]) => [slice(a?)?, slice(b?)?],
            _ => return None,
        };
        [(first, second), (second, first)].into_iter().find_map(|((gate, gate_start), (value, value_start))| {
            let (activated, Op::Activate(_, Pointwise::Plain(activation))) = self.sole_reader(gate)? else {
                return None;
            };
            let (product, Op::Combine(.., Combine::Mul)) = self.sole_reader(activated)? else { return None };
            let channels = [gate_start, value_start].map(|start| start..start + width(gate));
            (self.sole_reader(value)?.0 == product)
                .then(|| (vec![gate, value, activated, product], channels, *activation))
        })
    }

    fn product(&mut self, cluster: &Cluster) -> Step {
        let first = cluster.linears[0];
        let linears = || cluster.linears.iter().map(|&id| self.linear(id));
        let (experts, routes) = (self.linear(first).matrices.len(), self.linear(first).routes);
        let own_bias =
            |linear: &Linear| linear.bias.as_ref().map_or(vec![0.0; linear.matrices[0].rows()], Tensor::to_vec);
        let (joined_bias, has_bias) =
            (linears().flat_map(own_bias).collect::<Vec<_>>(), linears().any(|linear| linear.bias.is_some()));
        let width = joined_bias.len();
        let order = cluster.gate.clone().map_or_else(|| Vec::from_iter(std::iter::once(0..width)), Vec::from);
        let bias = order.iter().flat_map(|rows| &joined_bias[rows.clone()]).copied().collect();
        let matrix = Matrix::join((0..experts).flat_map(|expert| {
            let joined = Matrix::join(linears().map(|linear| linear.matrices[expert].clone()));
            order.iter().map(move |rows| joined.slice(rows.clone()))
        }));
        let source = self.source(self.op(*cluster.before.first().unwrap_or(&first)).operands()[0], &cluster.before);
        let out = if let Some(result) = cluster.result {
            self.define(result)
        } else {
            let joined = View { stride: width, width, ..self.define(first) };
            let mut offset = 0;
            for &id in &cluster.linears {
                let width = self.graph.nodes[id].width;
                self.views.insert(id, View { offset, width, ..joined });
                offset += width;
            }
            joined
        };
        let sensitive = self.graph.nodes[first].sensitive;
        let stored = if let Op::History(x, ..) = self.op(source.view.buffer) { *x } else { source.view.buffer };
        let reads_input = matches!(self.op(stored), Op::Input) && source.norm.is_none();
        let weight = Weight { matrix, experts, gated: cluster.gate.is_some(), reads_input, sensitive };
        let weight = WeightId(intern(&mut self.plan.weights, weight));
        routes.into_iter().for_each(|routes| self.routed.entry(routes).or_default().push(weight));
        Step::Product(Product {
            source,
            weight,
            routes: routes.map(|id| self.views[&id]),
            bias: has_bias.then(|| self.vector(bias)),
            addend: None,
            activation: cluster.activation,
            residual: cluster.residual.map(|id| self.views[&id]),
            out,
        })
    }

    /// The step for a node outside every product. Inputs and slices need none.
    fn step(&mut self, id: NodeId, program: &graph::Program) -> Option<Step> {
        if let Op::Tokens = self.op(id) {
            return None;
        }
        let out = self.define(id);
        let view = |id: &NodeId| self.views[id];
        let sum = self.sums.get(&id).copied();
        let residual = sum.map(|(_, residual)| view(&residual));
        Some(match self.op(sum.map_or(id, |(term, _)| term)) {
            Op::Input | Op::Tokens | Op::Linear(..) => return None,
            Op::Slice(x, start) => {
                self.views.insert(id, View { offset: view(x).offset + start, width: out.width, ..view(x) });
                return None;
            }
            Op::Lookup(_, tables) => {
                let intern = |(table, by): &(Tensor, _)| (TableId(intern(&mut self.plan.tables, table.clone())), *by);
                Step::Lookup { tables: tables.iter().map(intern).collect(), out }
            }
            Op::Gather(x, Gather::Unfold(_)) => {
                let stored = view(x);
                let is_dense = stored.stride == stored.width;
                self.views.insert(id, View { buffer: if is_dense { stored.buffer } else { id }, ..out });
                let out = View { buffer: id, stride: stored.width, offset: 0, ..stored };
                return (!is_dense)
                    .then_some(Step::Prepare { source: Source { view: stored, gather: None, norm: None }, out });
            }
            Op::Gather(x, _) | Op::Norm(x, ..) => Step::Prepare { source: self.source(*x, &[id]), out },
            Op::GroupNorm(x, affine) => Step::GroupNorm { input: view(x), affine: self.affine(affine), out },
            Op::Activate(x, activation) => {
                Step::Activate { input: view(x), activation: self.pointwise(activation), out }
            }
            &Op::History(x, history, _) => match self.op(x) {
                Op::Activate(input, activation) if self.shaping.contains(&x) => {
                    Step::History { input: view(input), activation: Some(self.pointwise(activation)), history, out }
                }
                _ => Step::History { input: view(&x), activation: None, history, out },
            },
            Op::Depthwise(x, weight, bias) => Step::Depthwise {
                source: self.source(self.op(*x).operands()[0], &[*x]),
                weight: self.vector(weight.to_vec()),
                bias: bias.as_ref().map(|bias| self.vector(bias.to_vec())),
                out,
            },
            &Op::Embed { indices, ref table, first, rows } => Step::Embed {
                indices: view(&indices),
                table: TableId(intern(&mut self.plan.tables, table.clone())),
                first,
                rows,
                residual,
                out,
            },
            Op::Pool(x, scores, least) => {
                Step::Pool { input: view(x), scores: scores.as_ref().map(view), least_variance: *least, out }
            }
            Op::Pick(x) => Step::Pick { input: view(x), out },
            Op::Combine(a, b, how) => Step::Combine { inputs: [view(a), view(b)], how: *how, out },
            Op::Attention { query, keys, spec, norms, gate, .. } => Step::Attention {
                query: view(query),
                keys: keys.map(|x| view(&x)),
                spec: spec.clone(),
                gate: gate.as_ref().map(view),
                norms: norms.as_ref().map(|norms| norms.each_ref().map(|norm| self.affine(norm))),
                out,
            },
            Op::Delta(delta, state) => {
                let delta = delta.clone().map(|x| view(&x), |tensor| tensor.to_vec());
                Step::Delta { delta: delta.map(|view| view, |values| self.vector(values)), state: *state, out }
            }
            // Its group is known once its products are.
            Op::Route(logits) => Step::Route { logits: view(logits), group: 0, out },
            Op::Mix { routed, routes, shared, gate } => {
                let [routed, routes, shared, gate] = [routed, routes, shared, gate].map(view);
                Step::Mix { routed, routes, shared, gate, residual, out }
            }
            Op::Store(keys, values, cache) => Step::Store { keys: view(keys), values: view(values), cache: *cache },
            &Op::Weights { query, cache, head, scale } => {
                Step::Weights { query: view(&query), cache, head, scale, out }
            }
            Op::Choose(x, suppressed, setting) => Step::Choose {
                logits: view(x),
                suppressed: suppressed.clone(),
                setting: *setting,
                draw: program.draws.partition_point(|&earlier| earlier < id),
                out: (!self.readers[id].is_empty()).then_some(out),
            },
        })
    }

    /// The rows of `stored` as seen through `nodes`: a gather, a norm, both or neither.
    fn source(&mut self, stored: NodeId, nodes: &[NodeId]) -> Source {
        let mut source = Source { view: self.views[&stored], gather: None, norm: None };
        for &id in nodes {
            match self.op(id) {
                Op::Gather(_, gather) => source.gather = Some(*gather),
                Op::Norm(_, kind, affine) => source.norm = Some((*kind, self.affine(affine))),
                _ => unreachable!("only gathers and norms precede a product"),
            }
        }
        source
    }

    fn define(&mut self, id: NodeId) -> View {
        let node = &self.graph.nodes[id];
        let view = View { buffer: id, space: node.space, stride: node.width, offset: 0, width: node.width };
        self.views.insert(id, view);
        view
    }

    fn vector(&mut self, values: Vec<f32>) -> VectorId {
        VectorId(intern(&mut self.plan.vectors, values))
    }

    fn pointwise(&mut self, function: &Pointwise<Tensor>) -> Pointwise<VectorId> {
        match function {
            Pointwise::Plain(activation) => Pointwise::Plain(*activation),
            Pointwise::Snake { frequency, gain } => {
                Pointwise::Snake { frequency: self.vector(frequency.to_vec()), gain: self.vector(gain.to_vec()) }
            }
        }
    }

    fn affine(&mut self, affine: &graph::Affine) -> Affine {
        let bias = affine.bias.as_ref().map(|bias| self.vector(bias.to_vec()));
        Affine { weight: self.vector(affine.weight.to_vec()), bias, epsilon: affine.epsilon }
    }
}

fn intern<T: PartialEq>(items: &mut Vec<T>, item: T) -> usize {
    items.iter().position(|known| *known == item).unwrap_or_else(|| {
        items.push(item);
        items.len() - 1
    })
}

/// Renumbers buffers from one per value to as few as are live at once.
fn assign_buffers(mut program: Program) -> Program {
    let mut last_read = HashMap::new();
    for (at, (_, step)) in program.steps.iter_mut().enumerate() {
        last_read.extend(step.views_mut().0.iter().map(|view| (view.buffer, at)));
    }
    last_read.extend(program.outputs.iter().map(|view| (view.buffer, usize::MAX)));

    let (mut assigned, mut busy_until) = (HashMap::new(), Vec::new());
    let mut place = |view: &mut View, at: usize| {
        view.buffer = *assigned.entry(view.buffer).or_insert_with(|| {
            let buffer = busy_until.iter().position(|&until| until < at).unwrap_or_else(|| {
                busy_until.push(0);
                program.buffers.push(Vec::new());
                busy_until.len() - 1
            });
            busy_until[buffer] = last_read.get(&view.buffer).copied().unwrap_or(at);
            buffer
        });
        intern(&mut program.buffers[view.buffer], (view.space, view.stride));
    };
    program.input.iter_mut().for_each(|view| place(view, 0));
    for (at, (_, step)) in program.steps.iter_mut().enumerate() {
        let (reads, write) = step.views_mut();
        reads.into_iter().chain(write).for_each(|view| place(view, at));
    }
    program.outputs.iter_mut().for_each(|view| place(view, usize::MAX));
    program
}
