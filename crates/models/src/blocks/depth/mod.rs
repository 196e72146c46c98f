//! The residual depth decoder: a small transformer that runs once for each codebook of a frame of audio, from the
//! backbone's state and the codes chosen so far. What differs between families is data:
//!
//! | | [`Entry`] | Layers | Norm of each [`Head`] |
//! |---|---|---|---|
//! | CSM | Sequence, projected | shared; scaled RoPE | one for all |
//! | Qwen3-TTS | Sequence, projected with a bias if the widths differ | shared; RoPE, QK norm | one for all |
//! | LFM2-Audio | Sum, with biases | shared; adjacent RoPE, QK norm | its own |
//! | Moshi | Sum, led by a text token | each position's own; no RoPE | none |

#[cfg(test)]
mod tests;

use antiphon_graph::{Affine, Builder, CacheId, CacheKind, Matrix, Module, NormKind, ProgramId, Value};
use antiphon_weights::Tensor;

use super::{Decoder, FramePlace};

/// A depth decoder with its weights. Only those of its layers are found by name.
pub struct Depth {
    /// The module that holds `layers`.
    pub path: &'static str,
    pub layers: Decoder,
    /// Whether each position has attention and feed-forward weights of its own.
    pub own_weights: bool,
    pub entry: Entry,
    /// One for each codebook.
    pub heads: Vec<Head>,
    /// Embeds a code for the next position. The last codebook needs none.
    pub tables: Tables,
    /// Embeds a whole frame for the backbone.
    pub feedback: Tables,
}

/// What the positions hold. Codebook k is always chosen at position k.
pub enum Entry {
    /// Position 0 holds the backbone's state, and position k code k - 1, each through the same projection if there is
    /// one. The first head reads the backbone's state itself.
    Sequence(Option<Linear>),
    /// Position k holds its own projection of the backbone's state, plus code k - 1.
    #[cfg_attr(not(test), expect(dead_code, reason = "LFM2-Audio and Moshi are not here yet"))]
    Sum {
        projections: Vec<Linear>,
        /// Embeds a token that stands before the first code.
        lead: Option<Tensor>,
    },
}

#[derive(Clone)]
pub struct Linear {
    pub matrix: Matrix,
    pub bias: Option<Tensor>,
}

pub struct Head {
    /// An RMS norm.
    pub norm: Option<Affine>,
    pub matrix: Matrix,
    /// Logits that are never drawn.
    pub suppressed: Vec<u32>,
}

/// Embedding tables in the order of the codebooks, each with how many it holds, in equal shares of its rows.
#[derive(Clone)]
pub struct Tables(pub Vec<(Tensor, usize)>);

/// The programs that run a depth decoder one codebook at a time.
#[derive(Debug, Clone)]
pub struct DepthPrograms {
    /// Program k gives the logits of codebook k, after those before it have run in the same slot. It takes one row:
    /// the backbone's state after its final norm, and then code k - 1.
    pub steps: Vec<ProgramId>,
    /// Takes rows of a code for each codebook, and gives their embeddings for the backbone.
    pub compose: ProgramId,
}

impl Linear {
    fn apply<'b>(&self, module: &Module<'b>, x: Value<'b>) -> Value<'b> {
        module.product(x, self.matrix.clone(), self.bias.clone())
    }
}

impl Tables {
    /// The embedding of one `code` of `codebook`.
    fn one<'b>(&self, mut codebook: usize, code: Value<'b>) -> Value<'b> {
        for (table, count) in &self.0 {
            if codebook < *count {
                let rows = table.shape()[0] / count;
                return code.embed(table.clone(), codebook * rows, rows);
            }
            codebook -= count;
        }
        unreachable!("every codebook has a table")
    }

    /// The sum of the embeddings of `codes`, which has a channel for each codebook, added to `start`.
    pub fn sum<'b>(&self, codes: Value<'b>, start: Option<Value<'b>>) -> Value<'b> {
        let (mut sum, mut first) = (start, 0);
        for (table, count) in &self.0 {
            let term = codes.channels(first..first + count).embed(table.clone(), 0, table.shape()[0] / count);
            (sum, first) = (Some(sum.map_or(term, |sum| sum + term)), first + count);
        }
        sum.expect("there is a table")
    }
}

impl Depth {
    /// Draws a whole frame from `state`, one row for each segment. The first code follows settings 0, and the others
    /// settings 1. `lead` is the token that an [`Entry::Sum`] may begin with.
    pub fn frame<'b>(&self, builder: &'b Builder, state: Value<'b>, lead: Option<Value<'b>>) -> Vec<Value<'b>> {
        let (caches, mut codes) = (self.caches(builder), Vec::new());
        for (position, head) in self.heads.iter().enumerate() {
            let (_, logits) = self.step(builder, &caches, position, state, codes.last().copied().or(lead));
            codes.push(logits.draw(&head.suppressed, position.min(1)));
        }
        codes
    }

    /// The same steps as programs of their own, for a backbone of `width` channels. At step 0, the code in the row is
    /// the lead token, if there is one.
    pub fn programs(&self, builder: &Builder, width: usize) -> DepthPrograms {
        let caches = self.caches(builder);
        let steps = (0..self.heads.len()).map(|position| {
            let row = builder.input(width + 1).last();
            let (state, code) = (row.channels(0..width), row.channels(width..width + 1));
            let (hidden, logits) = self.step(builder, &caches, position, state, Some(code));
            // A head that reads the backbone's state would not by itself make the layers fill their caches.
            let results = [logits, hidden];
            builder.program("depth step", &results[..1 + usize::from(self.reads_state(position))])
        });
        DepthPrograms {
            steps: steps.collect(),
            compose: builder.program("compose", &[self.feedback.sum(builder.input(self.heads.len()), None)]),
        }
    }

    fn caches(&self, builder: &Builder) -> Vec<CacheId> {
        let (kind, heads) = (CacheKind::Frame(self.heads.len()), self.layers.attention.spec.heads);
        self.layers.mixers.iter().map(|_| builder.cache(kind, heads)).collect()
    }

    fn reads_state(&self, position: usize) -> bool {
        position == 0 && matches!(self.entry, Entry::Sequence(_))
    }

    /// The layers' output at `position`, and the logits of that codebook.
    fn step<'b>(
        &self,
        builder: &'b Builder,
        caches: &[CacheId],
        position: usize,
        state: Value<'b>,
        before: Option<Value<'b>>,
    ) -> (Value<'b>, Value<'b>) {
        let module = builder.root().at(self.path);
        let code = position.checked_sub(1).zip(before).map(|(codebook, code)| self.tables.one(codebook, code));
        let input = match &self.entry {
            Entry::Sequence(None) => code.unwrap_or(state),
            Entry::Sequence(Some(projection)) => projection.apply(&module.at("input"), code.unwrap_or(state)),
            Entry::Sum { projections, lead } => {
                let embed_lead =
                    || lead.as_ref().zip(before).map(|(lead, id)| id.embed(lead.clone(), 0, lead.shape()[0]));
                let token = code.or_else(embed_lead);
                let projected = projections[position].apply(&module.at("input"), state);
                token.map_or(projected, |token| token + projected)
            }
        };
        let hidden = self.layers.step(&module, input, caches, FramePlace { position, own_weights: self.own_weights });

        let (Head { norm, matrix, .. }, module) = (&self.heads[position], module.at("head"));
        let source = if self.reads_state(position) { state } else { hidden };
        let normed = norm.clone().map_or(source, |norm| module.norm_with(source, NormKind::Rms, norm));
        (hidden, module.product(normed, matrix.clone(), None))
    }
}
