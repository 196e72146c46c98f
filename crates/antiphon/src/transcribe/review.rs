//! Whether to trust what the model made of a piece.
//!
//! These models fail in two ways: they repeat themselves, and they skip speech. Both go away on shorter audio, so a
//! doubtful piece is cut in two at a pause and each half is heard again.

/// A stretch of tokens said twice in a row is doubtful from this length.
const DOUBTFUL_TOKENS: usize = 3;
/// So is any shorter stretch that goes on repeating for this many tokens.
const DOUBTFUL_RUN: usize = 3;
/// Slow speech has about ten letters a second, and a script of syllables takes three bytes for each.
const LEAST_BYTES_PER_SECOND: f32 = 7.0;

/// The length of the stretch that the end of `tokens` repeats, and how many tokens repeat it.
pub fn repetition(tokens: &[u32]) -> Option<(usize, usize)> {
    (1..=tokens.len() / 2).find_map(|period| {
        let run = tokens.iter().rev().zip(tokens.iter().rev().skip(period)).take_while(|(a, b)| a == b).count();
        (run >= period && run >= if period < DOUBTFUL_TOKENS { DOUBTFUL_RUN.max(2 * period) } else { period })
            .then_some((period, run))
    })
}

/// Whether `bytes` of text are too few for this much speech.
pub fn is_sparse(bytes: usize, speech_seconds: f32) -> bool {
    (bytes as f32) < LEAST_BYTES_PER_SECOND * speech_seconds
}

/// The most tokens that anybody can say in `seconds`. Scripts that are spelled byte by byte need the most.
pub fn most_tokens(seconds: f32) -> usize {
    8 + (seconds * 20.0) as usize
}
