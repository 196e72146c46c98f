//! Calls on token ids, for benchmarks, perplexity and studies of routing. Only `tokenize` needs a tokenizer.

use std::ops::ControlFlow;

use antiphon_graph::MAX_SLOTS;
use antiphon_text::{CallStyle, ReplyParser, Thinking};

use super::{Adapter, ChatEvent, ChatModel, ChatOptions, Reply};
use crate::Error;

/// The most prompts that can be completed at once.
pub const MAX_PROMPTS: usize = MAX_SLOTS;
/// The most logits to bring back from one call: 64 MB of them.
const MOST_LOGITS: usize = 1 << 24;

impl ChatModel {
    /// The ids of plain text. No control token is matched in it or added to it.
    pub fn tokenize(&self, text: &str) -> Result<Vec<u32>, Error> {
        Ok(self.format()?.tokenizer().encode(text)?)
    }

    /// Goes on from `prompt`, without the chat template. Thinking and tools belong to that, and are errors here.
    pub fn complete(
        &mut self,
        prompt: &[u32],
        options: &ChatOptions,
        mut report: impl FnMut(ChatEvent) -> ControlFlow<()>,
    ) -> Result<Reply, Error> {
        Ok(self.complete_all(&[prompt], options, |_, event| report(event))?.remove(0))
    }

    /// Does so for up to [`MAX_PROMPTS`] at once, reading each weight once for all of them. `report` also gets the
    /// prompt's index, and a break stops only that reply. A memory budget provides for the context of one.
    pub fn complete_all(
        &mut self,
        prompts: &[impl AsRef<[u32]>],
        options: &ChatOptions,
        mut report: impl FnMut(usize, ChatEvent) -> ControlFlow<()>,
    ) -> Result<Vec<Reply>, Error> {
        options.check()?;
        if options.thinking.is_some() || !options.tools.is_empty() {
            return Err(Error::Options("thinking and tools need messages, not tokens".into()));
        } else if prompts.len() > MAX_PROMPTS {
            return Err(Error::Options(format!("there can be {MAX_PROMPTS} prompts at once, not {}", prompts.len())));
        }
        let parser = || ReplyParser::new(Thinking::Off, CallStyle::Tagged, &[], &options.stop);
        let orders = prompts.iter().map(|prompt| self.order(prompt.as_ref().into(), Thinking::Off, parser(), options));
        let orders = orders.collect::<Result<_, _>>()?;
        self.generate(orders, options.adapter, &mut report)
    }

    /// The natural log of the probability of each token but the first, given those before it.
    pub fn log_probabilities(&mut self, tokens: &[u32], adapter: Option<Adapter>) -> Result<Vec<f32>, Error> {
        self.check_tokens(tokens, self.context)?;
        let (adapter, size, mut results) = (self.adapter_id(adapter)?, self.model.vocabulary, Vec::new());
        let inputs = &tokens[..tokens.len() - 1];
        self.runner.scan(self.model.programs.all_logits, inputs, adapter, MOST_LOGITS / size, |segment, outputs| {
            for (logits, &next) in outputs.values[0].chunks(size).zip(&tokens[segment.position + 1..]) {
                let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
                let total: f64 = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum();
                results.push(logits[next as usize] - largest - total.ln() as f32);
            }
        })?;
        Ok(results)
    }

    /// The experts that each token is sent to, as `[layer][token]`. A dense model has no such layers. To trace a
    /// reply, give its prompt and then its tokens.
    pub fn routes(&mut self, tokens: &[u32], adapter: Option<Adapter>) -> Result<Vec<Vec<Vec<Route>>>, Error> {
        self.check_tokens(tokens, self.context)?;
        let (adapter, mut layers) = (self.adapter_id(adapter)?, Vec::new());
        self.runner.scan(self.model.programs.trace, tokens, adapter, usize::MAX, |segment, outputs| {
            layers.resize(outputs.values.len(), Vec::new());
            for (layer, values) in layers.iter_mut().zip(&outputs.values) {
                layer.extend(values.chunks(values.len() / segment.len).map(|row| {
                    let (experts, weights) = row.split_at(row.len() / 2);
                    experts
                        .iter()
                        .zip(weights)
                        .map(|(&expert, &weight)| Route { expert: expert as usize, weight })
                        .collect()
                }));
            }
        })?;
        Ok(layers)
    }

    /// There must be from 1 to `most`, all of them in the vocabulary.
    pub(super) fn check_tokens(&self, tokens: &[u32], most: usize) -> Result<(), Error> {
        let size = self.model.vocabulary;
        match tokens.iter().find(|&&token| token as usize >= size) {
            _ if tokens.is_empty() => Err(Error::Options("there are no tokens to go on from".into())),
            _ if tokens.len() > most => {
                Err(antiphon_text::Error::TooLong { tokens: tokens.len(), exact: true, context: self.context }.into())
            }
            Some(token) => Err(Error::Options(format!("token {token} is not among the model's {size}"))),
            None => Ok(()),
        }
    }
}

/// One of the experts that a token was sent to.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Route {
    /// Its number within its layer.
    pub expert: usize,
    /// Its share of the result.
    pub weight: f32,
}
