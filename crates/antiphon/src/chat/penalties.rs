//! The presence, frequency and repetition penalties of one reply, as changes to logits.

use std::collections::{BTreeSet, HashSet};

use antiphon_graph::Adjustment;

use super::SamplingOptions;

pub(super) struct Penalties {
    presence: f32,
    frequency: f32,
    repetition: f32,
    written: HashSet<u32>,
    /// In order of token.
    adjustments: Vec<Adjustment>,
}

impl Penalties {
    pub fn new(options: &SamplingOptions, prompt: &[u32]) -> Self {
        let repetition = options.repetition_penalty.unwrap_or(1.0);
        let repeated: BTreeSet<_> = if repetition == 1.0 { BTreeSet::new() } else { prompt.iter().collect() };
        Self {
            presence: options.presence_penalty.unwrap_or(0.0),
            frequency: options.frequency_penalty.unwrap_or(0.0),
            repetition,
            written: HashSet::new(),
            adjustments: repeated
                .into_iter()
                .map(|&token| Adjustment { token, divisor: repetition, term: 0.0 })
                .collect(),
        }
    }

    /// Counts a token of the reply.
    pub fn add(&mut self, token: u32) {
        if (self.presence, self.frequency, self.repetition) == (0.0, 0.0, 1.0) {
            return;
        }
        let index = self.adjustments.binary_search_by_key(&token, |known| known.token).unwrap_or_else(|index| {
            self.adjustments.insert(index, Adjustment { token, divisor: self.repetition, term: 0.0 });
            index
        });
        self.adjustments[index].term -= self.frequency + if self.written.insert(token) { self.presence } else { 0.0 };
    }

    pub fn adjustments(&self) -> &[Adjustment] {
        &self.adjustments
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repetition_counts_the_prompt_and_the_others_only_the_reply() {
        let adjustments = |options: SamplingOptions| {
            let mut penalties = Penalties::new(&options, &[9, 3, 9]);
            [5, 3, 5].into_iter().for_each(|token| penalties.add(token));
            penalties.adjustments().iter().map(|change| (change.token, change.divisor, change.term)).collect::<Vec<_>>()
        };
        let additive =
            SamplingOptions { presence_penalty: Some(1.0), frequency_penalty: Some(0.25), ..Default::default() };
        assert_eq!(adjustments(SamplingOptions::default()), []);
        assert_eq!(adjustments(additive), [(3, 1.0, -1.25), (5, 1.0, -1.5)]);
        let all = SamplingOptions { repetition_penalty: Some(2.0), ..additive };
        assert_eq!(adjustments(all), [(3, 2.0, -1.25), (5, 2.0, -1.5), (9, 2.0, 0.0)]);
    }
}
