//! Chooses a DeltaNet's kernels and their sizes.

use antiphon_graph::{
    Delta, StateId,
    plan::{VectorId, View},
};

use super::{Lowering, Model, Resource, Temporary, scratch, strided, vector};
use crate::{
    device::Binding,
    kernels::{
        Hardware, Kernel, Real,
        cube::UNITS,
        delta::{Layer, Sizes, Teams},
        delta_prompt::Scan,
        delta_step::Step,
    },
    table::Section,
};

/// Units that share a column. More would spend longer on shuffles than they save.
const LANES: usize = 8;

/// The most units in a cube of a step, and the most rows that a scan stages.
const STEP_UNITS: usize = 512;
const SCAN_ROWS: usize = 16;

impl Lowering<'_> {
    pub(super) fn delta(&mut self, delta: &Delta<View, VectorId>, state: StateId, out: View) {
        let sizes = Sizes(delta.spec);
        let [mixed, gate, decay, strength] = [delta.mixed, delta.gate, delta.decay, delta.strength].map(strided);
        let layer = Layer { sizes, mixed, gate, decay, strength, epsilon: Real::new(delta.epsilon) };
        let [matrices, history] = Model::delta_states(state).map(Resource::State).map(Binding::Buffer);
        let segments = [self.spans(out), self.records(Section::Slots, 1)];
        let weights = [delta.convolution, delta.rate, delta.decay_bias].map(Some).map(vector);
        let inputs = [&segments[..], &[delta.mixed, delta.decay, delta.strength].map(scratch), &weights].concat();
        let gating = [history.clone(), scratch(delta.gate), vector(Some(delta.norm))];
        let (rows, heads) = (self.shape.rows(out.space), delta.spec.value_heads);
        if self.shape.has_one_row_each(out.space) {
            let spec = Step { layer, teams: step_teams(sizes, self.hardware) };
            return self.launch(
                Kernel::DeltaStep(spec),
                rows * heads,
                [&inputs[..], &gating, &[matrices, scratch(out)]].concat(),
            );
        }

        let records = self.temporary(Temporary::First, rows * heads * sizes.record());
        let (cubes, spec) = ((rows * heads * self.hardware.plane).div_ceil(UNITS), scan(sizes, self.hardware));
        self.launch(Kernel::Convolve(layer), cubes, [&inputs[..], &[history, records.clone()]].concat());
        let arguments = [&segments[..], &[records, matrices, scratch(out)]].concat();
        self.launch(Kernel::Scan(spec), self.shape.segments * heads * spec.teams.cubes_per_head(), arguments);
        self.start_late();
        self.launch(
            Kernel::Finish(layer),
            cubes,
            [&segments[..], &[scratch(delta.mixed)], &gating, &[scratch(out)]].concat(),
        );
    }
}

/// One cube has the whole head, for the sake of its norm.
fn step_teams(sizes: Sizes, hardware: Hardware) -> Teams {
    let (lanes, columns) = (hardware.plane.min(sizes.keys() / 4).min(LANES), sizes.0.value_dim);
    let units = (lanes * columns.next_power_of_two()).clamp(UNITS, hardware.units.min(STEP_UNITS));
    Teams { sizes, units, lanes, columns: columns.div_ceil(units / lanes) }
}

/// Rows depend on each other, so the columns are spread thinly: one to a team.
fn scan(sizes: Sizes, hardware: Hardware) -> Scan {
    let lanes = hardware.plane.min(sizes.keys() / 4).min(LANES);
    let rows = 1 << (hardware.shared_bytes / (4 * sizes.record())).clamp(1, SCAN_ROWS).ilog2();
    let teams = Teams { sizes, units: UNITS, lanes, columns: 1 };
    Scan { teams, rows, unrolled: rows.div_ceil(2) }
}
