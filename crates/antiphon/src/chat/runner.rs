//! Drives replies through a session, and remembers what each slot's state holds so that later ones can go on from it.

use std::{mem::take, ops::ControlFlow};

use antiphon_graph::{AdapterId, Call, Input, Outputs, ProgramId, Segment, Session};
use antiphon_text::{Vocabulary, common_prefix};

use super::{
    ChatEvent, Reply,
    generation::{Generation, Order},
};
use crate::Error;

/// What a slot's state was computed from.
#[derive(Default)]
struct History {
    tokens: Vec<u32>,
    adapter: Option<AdapterId>,
}

pub(super) struct Runner {
    pub session: Session,
    /// The most rows in a call.
    rows: usize,
    /// By slot.
    histories: Vec<History>,
}

impl Runner {
    pub fn new(session: Session, rows: usize) -> Self {
        Self { session, rows, histories: Vec::new() }
    }

    pub fn forget(&mut self) {
        self.histories.clear();
    }

    /// Writes a reply to each order, in the slot of its index.
    pub fn generate(
        &mut self,
        program: ProgramId,
        orders: Vec<Order>,
        adapter: Option<AdapterId>,
        vocabulary: &Vocabulary,
        report: &mut dyn FnMut(usize, ChatEvent) -> ControlFlow<()>,
    ) -> Result<Vec<Reply>, Error> {
        // Until the end there are no histories, so a failure leaves nothing to be trusted wrongly.
        let (histories, mut generations) = (take(&mut self.histories), Vec::new());
        for (slot, order) in orders.into_iter().enumerate() {
            let history = histories.get(slot).filter(|history| history.adapter == adapter);
            // The last token is always run, for its logits.
            let shared =
                history.map_or(0, |history| common_prefix(&history.tokens, &order.prompt[..order.prompt.len() - 1]));
            generations.push(Generation::new(order, self.session.rewind(slot, shared)?));
        }
        while !generations.iter().all(Generation::is_finished) {
            let (mut segments, mut tokens, mut sampling) = (Vec::new(), Vec::new(), Vec::new());
            for (slot, generation) in generations.iter().enumerate() {
                if !generation.is_finished() && tokens.len() < self.rows {
                    if generation.is_at_snapshot() {
                        self.session.save(slot)?;
                    }
                    let (segment, input, choice) = generation.step(slot, self.rows - tokens.len());
                    segments.push(segment);
                    tokens.extend(input);
                    sampling.push(choice);
                }
            }
            let call = Call { sampling: &sampling, adapter, ..Call::new(program, &segments, Input::Tokens(&tokens)) };
            for (&Segment { slot, len, .. }, &choice) in segments.iter().zip(&self.session.run(&call)?.choices) {
                generations[slot].advance(len, choice, vocabulary, &mut |event| report(slot, event))?;
            }
        }
        self.histories = generations.iter().map(|done| History { tokens: done.processed().into(), adapter }).collect();
        Ok(generations.into_iter().map(Generation::into_reply).collect())
    }

    /// Runs `tokens` from an empty context, up to `most_rows` at a time, and gives `read` each segment's outputs.
    pub fn scan(
        &mut self,
        program: ProgramId,
        tokens: &[u32],
        adapter: Option<AdapterId>,
        most_rows: usize,
        mut read: impl FnMut(Segment, &Outputs),
    ) -> Result<(), Error> {
        self.forget();
        let rows = most_rows.clamp(1, self.rows);
        for (index, chunk) in tokens.chunks(rows).enumerate() {
            let segments = [Segment { slot: 0, position: index * rows, len: chunk.len() }];
            read(
                segments[0],
                self.session.run(&Call { adapter, ..Call::new(program, &segments, Input::Tokens(chunk)) })?,
            );
        }
        Ok(())
    }
}
