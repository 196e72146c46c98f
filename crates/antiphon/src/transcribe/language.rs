//! Choosing the language and the rest of the prompt.

use antiphon_models::{Prompts, Recognizer};

use crate::{Error, TranscribeOptions};

/// A piece overrules the rest of its recording only with this much speech, in seconds, and this much certainty.
const SWITCH_SECONDS: f32 = 3.0;
const SWITCH_PROBABILITY: f32 = 0.8;

fn languages(model: &Recognizer) -> &[(String, u32)] {
    model.prompts.as_ref().map_or(&[], |prompts| &prompts.languages)
}

/// The languages that a model hears.
pub fn language_codes(model: &Recognizer) -> Vec<&str> {
    match languages(model) {
        [] => vec!["en"],
        languages => languages.iter().map(|(code, _)| code.as_str()).collect(),
    }
}

/// The index in [`language_codes`] that `options` fixes, if any, after checking that the model can do as they ask.
pub fn requested(model: &Recognizer, options: &TranscribeOptions) -> Result<Option<usize>, Error> {
    const ADVICE: &str = "use a multilingual model such as whisper-base";
    if options.translate && model.prompts.as_ref().is_none_or(|prompts| prompts.translate.is_none()) {
        return Err(Error::Options(format!("this model cannot translate; {ADVICE}")));
    }
    let codes = language_codes(model);
    let Some(asked) = options.language.as_deref().map(str::trim).filter(|asked| !asked.eq_ignore_ascii_case("auto"))
    else {
        return Ok((codes.len() == 1).then_some(0));
    };
    // A locale such as pt-BR or en_US.UTF-8 stands for its language.
    let code = asked.split(['-', '_']).next().unwrap_or(asked);
    match (codes.iter().position(|known| known.eq_ignore_ascii_case(code)), codes.len()) {
        (Some(index), _) => Ok(Some(index)),
        (None, 1) => {
            Err(Error::Options(format!("this model takes only the language {}, not {asked:?}; {ADVICE}", codes[0])))
        }
        (None, _) => Err(Error::Options(format!("unknown language {asked:?}; use one of {}", codes.join(" ")))),
    }
}

/// The tokens that follow the start token.
pub fn prompt(prompts: &Prompts, language: usize, translate: bool) -> impl Iterator<Item = u32> {
    let task = if translate { prompts.translate } else { prompts.transcribe };
    prompts.languages.get(language).map(|&(_, token)| token).into_iter().chain(task).chain([prompts.no_timestamps])
}

/// Turns logits into probabilities.
pub fn softmax(logits: impl Iterator<Item = f32> + Clone) -> Vec<f32> {
    let top = logits.clone().fold(f32::NEG_INFINITY, f32::max);
    let mut weights: Vec<f32> = logits.map(|logit| (logit - top).exp()).collect();
    let total: f32 = weights.iter().sum();
    weights.iter_mut().for_each(|weight| *weight /= total);
    weights
}

/// The index of the largest value.
pub fn likeliest(values: &[f32]) -> Option<usize> {
    (0..values.len()).rev().max_by(|&a, &b| values[a].total_cmp(&values[b]))
}

/// What a recording has sounded like so far. A short or unclear piece takes the recording's language, and a clear
/// one its own, so a recording may change language.
#[derive(Default)]
pub struct Detector {
    /// By language: seconds of speech times probability.
    evidence: Vec<f32>,
}

impl Detector {
    /// The language of a piece, from the logits after its start token.
    pub fn hear(&mut self, prompts: &Prompts, logits: &[f32], speech_seconds: f32) -> usize {
        let logit = |&(_, token): &(String, u32)| logits.get(token as usize).copied().unwrap_or(f32::NEG_INFINITY);
        let probabilities = softmax(prompts.languages.iter().map(logit));
        self.evidence.resize(probabilities.len(), 0.0);
        self.evidence.iter_mut().zip(&probabilities).for_each(|(evidence, p)| *evidence += p * speech_seconds);
        let own = likeliest(&probabilities)
            .filter(|&own| speech_seconds >= SWITCH_SECONDS && probabilities[own] >= SWITCH_PROBABILITY);
        own.or(likeliest(&self.evidence)).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_long_clear_piece_changes_the_language() {
        let languages = vec![("de".into(), 0), ("en".into(), 1)];
        let prompts = Prompts { languages, transcribe: None, translate: None, no_timestamps: 3, no_speech: 2 };
        let mut detector = Detector::default();
        let pieces = [([0.0, 5.0], 20.0), ([5.0, 0.0], 1.0), ([0.5, 0.0], 10.0), ([5.0, 0.0], 5.0), ([0.0, 0.0], 1.0)];
        assert_eq!(pieces.map(|(logits, seconds)| detector.hear(&prompts, &logits, seconds)), [1, 1, 1, 0, 1]);
    }
}
