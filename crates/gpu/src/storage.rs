//! The form that each of a model's matrices takes on a device, and the buffer that it is in.

use antiphon_graph::{
    Format, Index, Matrix, Plan, Precision,
    plan::{Step, TableId, Weight, WeightId},
};

use crate::kernels::packed::Packing;

/// The format of caches, and of tables of floats.
pub fn float_format(model: Precision) -> Format {
    if model == Precision::F32 { Format::F32 } else { Format::Bf16 }
}

/// A weight. Its experts follow each other in its own buffer, unless they are in the pool.
#[derive(Clone, Copy)]
pub struct Stack {
    /// Of one expert.
    pub packing: Packing,
    pub experts: usize,
    pub gated: bool,
}

#[derive(Clone, Copy)]
pub struct Entries {
    pub packing: Packing,
    /// The head whose buffer it shares.
    pub tied: Option<WeightId>,
}

pub struct Storage {
    weights: Vec<Stack>,
    pub tables: Vec<Entries>,
    /// For each group of experts, its weights and the word of a slot at which each starts. Empty without a pool.
    pub pooled: Vec<Vec<(WeightId, usize)>>,
    /// The size of a slot of the pool.
    pub slot_words: usize,
}

impl Storage {
    pub fn new(plan: &Plan, precision: Precision) -> Self {
        let stack = |weight: &Weight| Stack {
            packing: Packing { rows: weight.outputs(), depth: weight.matrix.depth(), format: weight.format(precision) },
            experts: weight.experts,
            gated: weight.gated,
        };
        let weights: Vec<_> = plan.weights.iter().map(stack).collect();
        let tables = (0..plan.tables.len()).map(|id| entries(plan, TableId(id), precision)).collect();
        let (mut pooled, mut slot_words) = (Vec::new(), 0);
        for group in plan.expert_groups.iter().filter(|_| plan.expert_slots.is_some()) {
            let mut end = 0;
            let mut place = |id: WeightId| {
                let start = end;
                end += weights[id.0].packing.words();
                (id, start)
            };
            pooled.push(group.iter().map(|&id| place(id)).collect());
            slot_words = slot_words.max(end);
        }
        Self { weights, tables, pooled, slot_words }
    }

    pub fn stack(&self, weight: WeightId) -> Stack {
        self.weights[weight.0]
    }

    pub fn is_pooled(&self, weight: WeightId) -> bool {
        self.pooled.iter().flatten().any(|&(id, _)| id == weight)
    }
}

/// Tables of positions stay exact. They are small, and Whisper adds one to a much fainter signal, which rounding
/// the table would bury.
fn entries(plan: &Plan, id: TableId, precision: Precision) -> Entries {
    let mut steps = plan.programs.iter().flat_map(|program| &program.steps);
    let by_position =
        steps.any(|(_, step)| matches!(step, Step::Lookup { tables, .. } if tables.contains(&(id, Index::Position))));
    let matrix = Matrix::new(plan.tables[id.0].clone());
    let is_head = |weight: &Weight| weight.experts == 1 && !weight.gated && weight.matrix == matrix;
    let tied = plan.weights.iter().position(is_head).filter(|_| !by_position).map(WeightId);
    let format = match (tied, matrix.coding()) {
        _ if by_position => Format::F32,
        (Some(head), _) => plan.weights[head.0].format(precision),
        (None, None) => float_format(precision),
        (None, coding) => Format::of(coding, precision),
    };
    Entries { packing: Packing { rows: matrix.rows(), depth: matrix.depth(), format }, tied }
}
