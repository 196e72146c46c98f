//! A mixture of experts: a router sends each row to a few gated MLPs, and all rows to a shared one.

use std::ops::Range;

use antiphon_graph::{Activation, Bias, Matrix, Module, Routes, Value};

use super::gated_mlp;

#[derive(Clone, Copy)]
pub struct Experts {
    pub count: usize,
    /// How many each row goes to.
    pub chosen: usize,
    pub inner: usize,
    pub shared_inner: usize,
    pub storage: ExpertStorage,
}

/// How a checkpoint divides the experts' matrices among tensors.
#[derive(Clone, Copy, PartialEq)]
pub enum ExpertStorage {
    /// A tensor for each matrix.
    Separate,
    /// A tensor for each [`Projection`].
    Stacked,
    /// Like `Stacked`, but with each expert's gate and up rows in one tensor.
    Fused,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Projection {
    Gate,
    Up,
    Down,
}

impl Projection {
    pub const ALL: [Self; 3] = [Self::Gate, Self::Up, Self::Down];

    pub fn name(self) -> &'static str {
        ["gate_proj", "up_proj", "down_proj"][self as usize]
    }
}

/// Where one expert's matrix is stored.
pub struct Place {
    /// Below the `experts` module.
    pub tensor: String,
    pub shape: Vec<usize>,
    /// Counted through all dimensions but the last.
    pub rows: Range<usize>,
}

impl Experts {
    /// The outputs and inputs of a projection in a model of `width` channels.
    pub fn shape(&self, projection: Projection, width: usize) -> [usize; 2] {
        if projection == Projection::Down { [width, self.inner] } else { [self.inner, width] }
    }

    pub fn place(&self, projection: Projection, expert: usize, width: usize) -> Place {
        let (name, [outputs, inputs]) = (projection.name(), self.shape(projection, width));
        let (tensor, shape, index) = match self.storage {
            ExpertStorage::Separate => (format!("{expert}.{name}.weight"), vec![outputs, inputs], 0),
            ExpertStorage::Fused if projection != Projection::Down => {
                ("gate_up_proj".into(), vec![self.count, 2 * outputs, inputs], 2 * expert + projection as usize)
            }
            ExpertStorage::Stacked | ExpertStorage::Fused => (name.into(), vec![self.count, outputs, inputs], expert),
        };
        Place { tensor, shape, rows: index * outputs..(index + 1) * outputs }
    }

    fn matrices(&self, experts: &Module, projection: Projection, width: usize) -> Vec<Matrix> {
        let inputs = self.shape(projection, width)[1];
        let load = |Place { tensor, shape, .. }: &Place| {
            Matrix::new(experts.tensor(tensor, shape).reshaped(&[shape.iter().product::<usize>() / inputs, inputs]))
        };
        let stack = (self.storage != ExpertStorage::Separate).then(|| load(&self.place(projection, 0, width)));
        let places = (0..self.count).map(|expert| self.place(projection, expert, width));
        places.map(|place| stack.as_ref().map_or_else(|| load(&place), |all| all.slice(place.rows.clone()))).collect()
    }

    pub fn apply<'b>(&self, module: &Module<'b>, x: Value<'b>) -> (Value<'b>, Routes<'b>) {
        // Rounding the router would send rows to other experts altogether.
        let exactly = |name, width| module.at(name).sensitive(true).linear(x, width, Bias::No);
        let (scores, shared_gate) = (exactly("gate", self.count), exactly("shared_expert_gate", 1));
        let routes = scores.route(self.chosen);
        // It comes between routing and the routed products, so that missing experts load while it computes.
        let shared = gated_mlp(&module.at("shared_expert"), x, self.shared_inner, Bias::No);

        let (experts, spread) = (module.at("experts"), routes.spread(x));
        let project = |projection: Projection, rows| {
            experts.at(projection.name()).routed(rows, routes, self.matrices(&experts, projection, x.width()))
        };
        let hidden = project(Projection::Gate, spread).activate(Activation::Silu) * project(Projection::Up, spread);
        (routes.mix(project(Projection::Down, hidden), shared, shared_gate), routes)
    }
}
