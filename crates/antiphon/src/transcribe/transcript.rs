//! A transcript, and how timed words become its segments.

use serde::Serialize;

use super::{Timestamps, words::is_unspaced};

/// What two lines of a subtitle hold, in characters.
const SEGMENT_CHARACTERS: usize = 84;
/// A pause that always ends a segment, in seconds.
const SEGMENT_PAUSE: f64 = 1.0;

/// What was said in a recording. Times are seconds from its start.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Transcript {
    /// All of it, on one line. It is empty if nobody spoke.
    pub text: String,
    /// The code of the language that most of it was spoken in, if anybody spoke.
    pub language: Option<String>,
    /// The recording's length.
    pub duration: f64,
    /// The text in order, in stretches that do not overlap.
    pub segments: Vec<Segment>,
    /// What was wrong with a recording that could still be read.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// The tokens that the model produced for the text.
    #[serde(skip)]
    pub tokens: usize,
}

/// A stretch of a transcript.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Segment {
    /// When its speech starts.
    pub start: f64,
    /// When its speech ends.
    pub end: f64,
    /// Its text.
    pub text: String,
    /// Its words, with [`Timestamps::Words`].
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub words: Vec<Word>,
}

/// A word with its punctuation. In scripts without spaces, it is one token's characters.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Word {
    /// When it starts.
    pub start: f64,
    /// When it ends.
    pub end: f64,
    /// Its text.
    pub text: String,
}

fn milliseconds(seconds: f64) -> f64 {
    (seconds * 1000.0).round() / 1000.0
}

fn ends_sentence(word: &Word) -> bool {
    let text = word.text.trim().trim_end_matches(['"', '\'', '”', '’', '»', ')', '」']);
    let is_title = ["Mr.", "Mrs.", "Ms.", "Dr.", "St.", "Prof."].contains(&text);
    text.ends_with(['.', '?', '!', '。', '？', '！', '؟', '।']) && !is_title
}

impl Transcript {
    pub(super) fn new(duration: f64, warnings: Vec<String>) -> Self {
        Self { duration: milliseconds(duration), warnings, ..Self::default() }
    }

    /// Appends the words of the next piece. Each has a leading space if one came before it.
    pub(super) fn push(&mut self, words: &[Word], timestamps: Timestamps) {
        let Some(first) = words.first() else { return };
        let runs_on = self.text.ends_with(is_unspaced) && first.text.trim_start().starts_with(is_unspaced);
        if !self.text.is_empty() && !runs_on {
            self.text.push(' ');
        }
        self.text.push_str(&join(words));
        if timestamps == Timestamps::Pieces {
            return self.push_segment(words, timestamps);
        }
        for sentence in words.chunk_by(|a, b| !ends_sentence(a) && b.start - a.end < SEGMENT_PAUSE) {
            self.push_sentence(sentence, timestamps);
        }
    }

    /// Halves a long sentence until it fits, preferring commas and pauses near the middle.
    fn push_sentence(&mut self, words: &[Word], timestamps: Timestamps) {
        if words.len() == 1 || join(words).chars().count() <= SEGMENT_CHARACTERS {
            return self.push_segment(words, timestamps);
        }
        let merit = |at: usize| {
            let comma = if words[at - 1].text.ends_with([',', ';', ':', '，', '、']) { 0.3 } else { 0.0 };
            comma + (words[at].start - words[at - 1].end).min(0.3) - (at as f64 / words.len() as f64 - 0.5).abs()
        };
        let (first, second) =
            words.split_at((1..words.len()).max_by(|&a, &b| merit(a).total_cmp(&merit(b))).unwrap_or(1));
        self.push_sentence(first, timestamps);
        self.push_sentence(second, timestamps);
    }

    fn push_segment(&mut self, words: &[Word], timestamps: Timestamps) {
        let mut now = self.segments.last().map_or(0.0, |segment| segment.end);
        let mut advance = |time: f64| {
            now = milliseconds(time).min(self.duration).max(now);
            now
        };
        let tidy = |word: &Word| Word {
            start: advance(word.start),
            end: advance(word.end),
            text: word.text.trim_start().into(),
        };
        let timed: Vec<Word> = words.iter().map(tidy).collect();
        let (start, end) = (timed[0].start, timed[timed.len() - 1].end);
        let kept = if timestamps == Timestamps::Words { timed } else { Vec::new() };
        self.segments.push(Segment { start, end, text: join(words), words: kept });
    }
}

fn join(words: &[Word]) -> String {
    words.iter().map(|word| word.text.as_str()).collect::<String>().trim_start().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Half a second a word; `_` is two seconds of silence.
    fn segments(text: &str) -> Vec<String> {
        let (mut now, mut words) = (0.0, Vec::new());
        for word in text.split(' ') {
            now += if word == "_" { 2.0 } else { 0.5 };
            words.extend((word != "_").then(|| Word { start: now - 0.5, end: now, text: format!(" {word}") }));
        }
        let mut transcript = Transcript::new(now, Vec::new());
        transcript.push(&words, Timestamps::Segments);
        assert_eq!(transcript.text, text.replace("_ ", ""));
        transcript.segments.into_iter().map(|segment| segment.text).collect()
    }

    #[test]
    fn segments_end_at_sentences_pauses_and_the_length_of_a_subtitle() {
        assert_eq!(segments("Ask Dr. Li. \"Why?\" Well _ because."), ["Ask Dr. Li.", "\"Why?\"", "Well", "because."]);
        let (first, second) =
            ("When the rain had stopped at last,", "we walked down to the harbour and watched the boats come in.");
        assert_eq!(segments(&format!("{first} {second}")), [first, second]);
    }
}
