//! What streaming convolutions need besides the product: their history, and those of single channels.

use antiphon_graph::{
    Gather, History, Past, Pointwise, Snapshot,
    plan::{Source, VectorId, View},
};

use crate::{
    backend::{Context, Scratch},
    rows::fill_rows,
    simd::Simd,
    team::Team,
};

/// The last rows of one convolution's input. By slot: the rows, and their snapshot.
#[derive(Default)]
pub struct Tails(Vec<[Vec<f32>; 2]>);

impl Tails {
    pub fn snapshot(&mut self, slot: usize, way: Snapshot) {
        let [live, saved] = &mut self.0[slot];
        if way == Snapshot::Save { saved.clone_from(live) } else { live.clone_from(saved) }
    }

    pub fn extend<S: Simd>(
        &mut self,
        cx: &Context<S>,
        history: History,
        [input, view]: [&View; 2],
        activation: Option<Pointwise<VectorId>>,
        team: &mut Team<Scratch>,
        out: &mut [f32],
    ) {
        let History { rows, width, past } = history;
        fill_rows(
            cx.simd,
            team,
            out,
            width,
            #[inline(always)]
            |row, values, _| match cx.within(input, view.space, row) {
                (span, at) if at < rows && span.position > 0 => {
                    values.copy_from_slice(&self.0[span.slot][0][at * width..][..width])
                }
                (_, at) if at < rows && past == Past::Silent => values.fill(0.0),
                (span, at) => cx.apply(activation, cx.row(input, span.start + at.saturating_sub(rows)), values),
            },
        );
        for span in cx.layout.spans(view.space) {
            self.0.resize_with(self.0.len().max(span.slot + 1), Default::default);
            let (tail, end) = (&mut self.0[span.slot][0], span.rows().end);
            tail.clear();
            tail.extend_from_slice(&out[(end - rows) * width..end * width]);
        }
    }
}

impl<S: Simd> Context<'_, S> {
    pub fn depthwise(
        &self,
        source: &Source,
        (weight, bias): (VectorId, Option<VectorId>),
        view: &View,
        team: &mut Team<Scratch>,
        out: &mut [f32],
    ) {
        let (Some(Gather::Window(window)), channels) = (source.gather, source.view.width) else {
            unreachable!("the builder asks for a window")
        };
        fill_rows(
            self.simd,
            team,
            out,
            view.width,
            #[inline(always)]
            |row, values, scratch| {
                let taps = scratch.row.take(window.taps * channels);
                self.read_source(source, view.space, row, taps);
                match bias {
                    Some(bias) => values.copy_from_slice(&self.plan.vectors[bias.0]),
                    None => values.fill(0.0),
                }
                for (tap, weights) in
                    taps.chunks_exact(channels).zip(self.plan.vectors[weight.0].chunks_exact(view.width))
                {
                    for (values, weights) in values.chunks_exact_mut(channels).zip(weights.chunks_exact(channels)) {
                        for ((value, weight), input) in values.iter_mut().zip(weights).zip(tap) {
                            *value += weight * input;
                        }
                    }
                }
            },
        );
    }
}
