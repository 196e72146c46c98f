//! The steps that turn tokens and codes into rows, and rows into them.

use antiphon_graph::{
    Index,
    plan::{TableId, View},
};

use super::{Argument, Lowering, Resource, Temporary, optional, scratch, strided, words};
use crate::{
    device::Binding,
    kernels::{
        Kernel,
        choose::{Choose, SETTING_RECORDS},
        entries::{Embed, Lookup, Pick, cubes_per_row},
        packed::Packing,
        table::RECORD_WORDS,
    },
    table::Section,
};

impl Lowering<'_> {
    fn entries(&self, table: TableId) -> (Packing, Argument) {
        let entries = self.model.storage.tables[table.0];
        (entries.packing, Binding::Buffer(entries.tied.map_or(Resource::Entries(table), Resource::Weights)))
    }

    pub(super) fn lookup(&mut self, tables: &[(TableId, Index)], out: View) {
        let rows = self.shape.rows(out.space);
        for (at, &(table, index)) in tables.iter().enumerate() {
            let (table, entries) = self.entries(table);
            let tokens = match index {
                Index::Token => self.section(Section::Tokens(out.space), rows),
                Index::Position => Binding::Unused,
            };
            let arguments = vec![self.spans(out), tokens, entries.clone(), entries, scratch(out)];
            self.launch(Kernel::Lookup(Lookup { table, index, adds: at > 0 }), rows * cubes_per_row(table), arguments);
        }
    }

    pub(super) fn embed(
        &mut self,
        indices: View,
        table: TableId,
        first: usize,
        rows: usize,
        residual: Option<View>,
        out: View,
    ) {
        let (table, entries) = self.entries(table);
        let spec =
            Embed { table, indices: strided(indices), count: indices.width, rows, residual: residual.map(strided) };
        let arguments = vec![
            self.spans(out),
            words(vec![first as u32]),
            scratch(indices),
            entries.clone(),
            entries,
            optional(residual),
            scratch(out),
        ];
        self.launch(Kernel::Embed(spec), self.shape.rows(out.space) * cubes_per_row(table), arguments);
    }

    pub(super) fn pick(&mut self, input: View, out: View) {
        let (spec, arguments) =
            (Pick { input: strided(input), width: input.width }, vec![self.spans(out), scratch(input), scratch(out)]);
        self.launch(Kernel::Pick(spec), self.shape.rows(out.space), arguments);
    }

    pub(super) fn choose(&mut self, logits: View, suppressed: &[u32], setting: usize, draw: usize, out: Option<View>) {
        let spec = Choose { logits: strided(logits), width: logits.width, passes_on: out.is_some() };
        let (segments, needs, len) = (self.shape.segments, self.shape.needs, logits.width.div_ceil(32));
        let draws = self.model.plan.programs[self.shape.program.0].draws;
        let settings = self.records(Section::Settings { space: logits.space, setting }, SETTING_RECORDS);
        let both = [settings, words(vec![draw as u32, draws as u32])];
        let adjustments = self.section(Section::Adjustments, needs.adjustments * RECORD_WORDS);
        let masks =
            if needs.masked { self.section(Section::Masks { setting, len }, segments * len) } else { Binding::Unused };
        let surveyed = [
            self.temporary(Temporary::First, segments * spec.padded()),
            self.temporary(Temporary::Second, segments * 3 * spec.groups()),
        ];
        let results = [self.temporary(Temporary::Third, segments * 2 * spec.padded()), Binding::Choices, optional(out)];
        let inputs = [adjustments, masks, words(spec.allowed(suppressed)), scratch(logits)];
        let cubes = segments * spec.surveys_per_segment(self.hardware);
        self.launch(Kernel::Survey(spec), cubes, [&both[..], &inputs, &surveyed].concat());
        self.launch(Kernel::Choose(spec), segments, [&both[..], &surveyed, &results].concat());
        self.phase().draws.push(draw);
    }
}
