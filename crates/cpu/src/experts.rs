//! Routing rows to experts, and mixing what they return.
//!
//! A *visit* is one row's call on one of its k experts, numbered `row * k + choice`. Between a router and its mix,
//! buffers hold the visits sorted by expert, so each expert's rows are one band of a product.

use antiphon_graph::plan::View;

use crate::{
    backend::{Context, Scratch},
    math::{pairwise, sigmoid},
    product::TASK_ROWS,
    rows::fill_rows,
    simd::Simd,
    team::Team,
};

/// The visits of one router, sorted by expert.
#[derive(Default)]
pub struct Routing {
    /// The expert and visit of each sorted row.
    rows: Vec<(u32, u32)>,
    /// The sorted row of each visit.
    places: Vec<u32>,
    /// Where each expert's rows end.
    ends: Vec<usize>,
    edges: Vec<usize>,
}

impl Routing {
    /// Takes on the `routes` that a router of `experts` wrote, `count` to a row.
    pub fn sort(&mut self, routes: &[f32], count: usize, experts: usize) {
        let visits = || routes.chunks_exact(2 * count).flat_map(|row| &row[..count]).map(|&expert| expert as usize);
        self.ends.clear();
        self.ends.resize(experts, 0);
        visits().for_each(|expert| self.ends[expert] += 1);
        self.edges.clear();
        let mut start = 0;
        for end in &mut self.ends {
            let rows = std::mem::replace(end, start);
            self.edges.extend((start..start + rows).step_by(TASK_ROWS));
            start += rows;
        }
        self.edges.push(start);
        self.rows.resize(start, (0, 0));
        self.places.clear();
        for (visit, expert) in (0..).zip(visits()) {
            self.rows[self.ends[expert]] = (expert as u32, visit);
            self.places.push(self.ends[expert] as u32);
            self.ends[expert] += 1;
        }
    }

    /// The edges of bands that each belong to one expert.
    pub fn edges(&self) -> &[usize] {
        &self.edges
    }

    /// The experts that have any visits.
    pub fn experts(&self) -> impl Iterator<Item = usize> + Clone {
        self.rows.chunk_by(|a, b| a.0 == b.0).map(|rows| rows[0].0 as usize)
    }

    pub fn expert(&self, row: usize) -> usize {
        self.rows[row].0 as usize
    }

    #[inline(always)]
    pub fn visit(&self, row: usize) -> usize {
        self.rows[row].1 as usize
    }
}

impl<S: Simd> Context<'_, S> {
    pub fn route(&self, logits: &View, count: usize, team: &mut Team<Scratch>, out: &mut [f32]) {
        fill_rows(self.simd, team, out, 2 * count, |row, values, _| {
            let (experts, weights) = values.split_at_mut(count);
            // An insertion sort, which names distinct experts even if the logits are not numbers.
            for (expert, &logit) in self.row(logits, row).iter().enumerate() {
                if expert < count || logit > weights[count - 1] {
                    let mut place = expert.min(count - 1);
                    while place > 0 && logit > weights[place - 1] {
                        (experts[place], weights[place]) = (experts[place - 1], weights[place - 1]);
                        place -= 1;
                    }
                    (experts[place], weights[place]) = (expert as f32, logit);
                }
            }
            let top = weights[0];
            weights.iter_mut().for_each(|weight| *weight = (*weight - top).exp());
            let total: f32 = weights.iter().sum();
            weights.iter_mut().for_each(|weight| *weight /= total);
        });
    }

    pub fn mix(
        &self,
        [routed, routes, shared, gate]: [&View; 4],
        residual: Option<&View>,
        team: &mut Team<Scratch>,
        out: &mut [f32],
    ) {
        let count = routes.width / 2;
        fill_rows(
            self.simd,
            team,
            out,
            shared.width,
            #[inline(always)]
            |row, values, _| {
                let share = sigmoid(self.row(gate, row)[0]);
                pairwise(values, self.row(shared, row), |_, shared| shared * share);
                for (weight, &place) in self.row(routes, row)[count..].iter().zip(&self.routing.places[row * count..]) {
                    pairwise(values, self.row(routed, place as usize), |sum, term| sum + weight * term);
                }
                if let Some(residual) = residual {
                    pairwise(values, self.row(residual, row), |sum, term| sum + term);
                }
            },
        );
    }
}
