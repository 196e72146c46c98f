//! Cuts text into the pieces that a voice says one at a time.
//!
//! `words` reads the characters and `markdown` takes the markup out. Both look a bounded distance ahead and never at
//! how the text arrived, so any chunking gives the same pieces, in linear time.

mod boundary;
mod markdown;
mod words;

use std::collections::VecDeque;

use words::{Token, Words};

/// Lengths are those of [`spoken_length`]. A shorter sentence waits for the next, since voices stumble on a word alone.
const SHORTEST: usize = 20;
/// A longer first sentence is cut at a clause, so that the sound starts early.
const LONGEST_FIRST: usize = 120;
/// A longer sentence is cut at a clause, or between words if it has none.
const LONGEST: usize = 300;

/// About how long `text` takes to say, in letters of English. Ordinary speech has 15 of them a second.
pub fn spoken_length(text: &str) -> usize {
    let length = |character: char| match character {
        _ if character.is_numeric() => 6,
        _ if words::is_wide(character) && character.is_alphabetic() => 4,
        _ if character.is_uppercase() || "$%&+/=@€£¥°".contains(character) => 2,
        _ => 1,
    };
    text.chars().map(length).sum()
}

/// Takes text as it arrives, and gives it back as sentences without Markdown's markup.
///
/// ```
/// let mut splitter = antiphon_text::Splitter::default();
/// splitter.push("Dr. Li paid **$1,234.50** for it. Was that ");
/// assert_eq!(splitter.pop().unwrap(), "Dr. Li paid $1,234.50 for it.");
/// splitter.push("wise?");
/// splitter.finish();
/// assert_eq!(splitter.pop().unwrap(), "Was that wise?");
/// ```
#[derive(Default)]
pub struct Splitter {
    words: Words,
    /// The piece so far.
    text: String,
    /// Where its last word starts.
    last_word: usize,
    /// The last place in it between clauses that would leave enough before it.
    clause: Option<usize>,
    has_begun: bool,
    pieces: VecDeque<String>,
}

impl Splitter {
    /// Adds text. It may end anywhere, even inside a word.
    pub fn push(&mut self, text: &str) {
        for character in text.chars() {
            self.words.push(character);
            while let Some(token) = self.words.pop() {
                self.accept(token);
            }
        }
    }

    /// Completes the text so far. More may follow, as a new paragraph.
    pub fn finish(&mut self) {
        self.push("\n\n");
    }

    /// The next complete piece. Each has a letter or a digit.
    pub fn pop(&mut self) -> Option<String> {
        self.pieces.pop_front()
    }

    fn accept(&mut self, token: Token) {
        let last = &self.text[self.last_word..];
        match token {
            Token::Word { text, is_spaced } => self.add(&text, if is_spaced { " " } else { "" }),
            // Whoever writes a line at a time should not have to start the next to hear this one.
            Token::LineEnd if boundary::ends_sentence(last, " ", "A") => self.cut(self.text.len()),
            Token::LineEnd => {}
            Token::BlockEnd => self.cut(self.text.len()),
        }
    }

    fn add(&mut self, word: &str, gap: &str) {
        let (last, length) = (&self.text[self.last_word..], spoken_length(&self.text));
        if length >= SHORTEST && boundary::ends_sentence(last, gap, word) {
            self.cut(self.text.len());
        } else if length >= SHORTEST && boundary::ends_clause(last) {
            self.clause = Some(self.text.len());
        }
        let total = |text: &str| spoken_length(text) + spoken_length(word);
        let longest = if self.has_begun { LONGEST } else { LONGEST_FIRST };
        if let Some(clause) = self.clause.filter(|_| total(&self.text) > longest) {
            self.cut(clause);
        }
        if total(&self.text) > LONGEST {
            self.cut(self.text.len());
        }
        self.text.push_str(gap);
        self.last_word = self.text.len();
        self.text.push_str(word);
    }

    fn cut(&mut self, at: usize) {
        let piece = self.text[..at].trim();
        if piece.contains(char::is_alphanumeric) {
            self.pieces.push_back(piece.into());
            self.has_begun = true;
        }
        self.text.drain(..at);
        (self.last_word, self.clause) = (self.last_word.saturating_sub(at), None);
    }
}
