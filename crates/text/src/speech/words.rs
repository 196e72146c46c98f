//! Characters to words and the ends of lines.

use std::{collections::VecDeque, mem::take};

use super::markdown::Markdown;

/// In characters: longer than most URLs. A wide character is a syllable, and counts as several.
const LONGEST_WORD: usize = 120;
const WIDE_LENGTH: usize = 4;
pub(super) const OPENING_MARKS: [char; 7] = ['“', '‘', '「', '『', '（', '《', '【'];

pub(super) enum Token {
    Word {
        text: String,
        /// Whether a space came before it.
        is_spaced: bool,
    },
    /// It may be only where the text was wrapped.
    LineEnd,
    /// The end of a paragraph, a heading, an item or a row.
    BlockEnd,
}

/// Chinese, Japanese and Korean, with their punctuation.
pub(super) fn is_wide(character: char) -> bool {
    matches!(u32::from(character), 0x2e80..=0xd7af | 0xf900..=0xfaff | 0xff00..=0xffef | 0x20000..=0x3ffff)
}

#[derive(Default)]
pub(super) struct Words {
    word: String,
    length: usize,
    is_spaced: bool,
    is_after_return: bool,
    markdown: Markdown,
    tokens: VecDeque<Token>,
}

impl Words {
    pub fn push(&mut self, character: char) {
        let was_return = std::mem::replace(&mut self.is_after_return, character == '\r');
        if character == '\u{feff}' || character == '\n' && was_return {
            return;
        }
        if character.is_whitespace() || character.is_control() {
            self.end_word();
            self.is_spaced = true;
            if matches!(character, '\n' | '\r' | '\u{2028}' | '\u{2029}') {
                self.markdown.end_line(&mut self.tokens);
            }
            return;
        }
        if self.starts_word(character) {
            self.end_word();
        }
        self.word.push(character);
        self.length += if is_wide(character) { WIDE_LENGTH } else { 1 };
    }

    pub fn pop(&mut self) -> Option<Token> {
        self.tokens.pop_front()
    }

    /// With no space to go by, a word starts after a script's punctuation, or where the last has grown too long.
    fn starts_word(&self, character: char) -> bool {
        let mut marks = self.word.chars().rev().take_while(|mark| !mark.is_alphanumeric());
        let is_pause = |mark: char| {
            is_wide(mark) && !OPENING_MARKS.contains(&mark) || is_wide(character) && ",.;:!?…—".contains(mark)
        };
        let can_start = character.is_alphanumeric() || OPENING_MARKS.contains(&character);
        can_start && (marks.any(is_pause) || self.length >= LONGEST_WORD) || self.length >= 2 * LONGEST_WORD
    }

    fn end_word(&mut self) {
        if take(&mut self.length) > 0 {
            self.markdown.word(&take(&mut self.word), take(&mut self.is_spaced), &mut self.tokens);
        }
    }
}
