//! Takes Markdown's markup out, a word at a time. A parser would need each paragraph whole before giving any of it.

use std::{collections::VecDeque, mem::take};

use super::words::{Token, is_wide};

/// The HTML that is common in Markdown. Anything else in angle brackets is text.
const TAGS: &[&str] = &["b", "br", "code", "em", "i", "kbd", "p", "strong", "sub", "sup", "u"];
/// In words.
const LONGEST_TITLE: usize = 16;

#[derive(Default)]
pub(super) struct Markdown {
    line: Line,
    is_in_code: bool,
    /// A space came before markup that has been left out.
    owes_space: bool,
}

#[derive(Default)]
struct Line {
    has_text: bool,
    /// It is a heading, a row or code, which the next line never continues.
    is_whole: bool,
    is_row: bool,
    is_fence: bool,
    /// In a row, a bar has come since the last word.
    is_new_cell: bool,
    ends_in_mark: bool,
    /// Brackets that are open in a link's address.
    address_depth: usize,
    /// Words of the title that follows that address.
    title_words: usize,
}

impl Markdown {
    pub fn word(&mut self, word: &str, is_spaced: bool, tokens: &mut VecDeque<Token>) {
        self.owes_space |= is_spaced;
        if self.line.is_fence || !self.line.has_text && self.opens_line(word, tokens) {
            return;
        }
        if self.is_in_code {
            self.say(word.into(), tokens);
        } else if self.line.is_row {
            for (index, cell) in word.split('|').enumerate() {
                self.line.is_new_cell |= index > 0;
                if !cell.chars().all(|character| ":-".contains(character)) {
                    let text = self.strip(cell, is_spaced);
                    self.say(text, tokens);
                }
            }
        } else {
            let text = self.strip(word, is_spaced);
            self.say(text, tokens);
        }
    }

    pub fn end_line(&mut self, tokens: &mut VecDeque<Token>) {
        let line = take(&mut self.line);
        let may_go_on = line.has_text && !line.is_whole && !self.is_in_code;
        tokens.push_back(if may_go_on { Token::LineEnd } else { Token::BlockEnd });
    }

    /// Reads a word that comes before any text in its line. True if it is only markup.
    fn opens_line(&mut self, word: &str, tokens: &mut VecDeque<Token>) -> bool {
        let is_all = |marks: &str| word.chars().all(|character| marks.contains(character));
        let is_fence =
            |mark: char| word.starts_with(&mark.to_string().repeat(3)) && !word.trim_start_matches(mark).contains(mark);
        if is_fence('`') || is_fence('~') {
            (self.is_in_code, self.line.is_fence) = (!self.is_in_code, true);
            return true;
        }
        let is_marker = is_all("#") || is_all("-*+•_=");
        let is_number =
            word.strip_suffix(['.', ')']).is_some_and(|digits| digits.len() < 3 && digits.parse::<u8>().is_ok());
        self.line.is_row |= word.starts_with('|');
        self.line.is_whole |= is_all("#") || self.line.is_row;
        if is_marker || is_number || self.line.is_row {
            tokens.push_back(Token::BlockEnd);
        }
        is_marker || is_all(">") || ["[x]", "[X]"].contains(&word)
    }

    fn say(&mut self, text: String, tokens: &mut VecDeque<Token>) {
        if text.is_empty() {
            return;
        }
        if take(&mut self.line.is_new_cell) && self.line.has_text {
            self.owes_space = true;
            tokens.extend((!self.line.ends_in_mark).then(|| Token::Word { text: ",".into(), is_spaced: false }));
        }
        (self.line.has_text, self.line.ends_in_mark) = (true, text.ends_with([',', '.', ';', ':', '!', '?']));
        tokens.push_back(Token::Word { text, is_spaced: take(&mut self.owes_space) });
    }

    /// `word` without emphasis, code marks, tags, and the brackets and addresses of links.
    fn strip(&mut self, word: &str, is_spaced: bool) -> String {
        if word == "*" && is_spaced && self.line.has_text {
            return word.into();
        }
        if is_spaced && self.line.address_depth > 0 {
            // An address that is never closed must not swallow the text after it.
            self.line.title_words += 1;
            if self.line.title_words == 1 && !word.starts_with(['"', '\'']) || self.line.title_words > LONGEST_TITLE {
                self.line.address_depth = 0;
            }
        }
        let (mut text, mut rest) = (String::new(), word);
        while let Some(first) = rest.chars().next() {
            let mut after = &rest[first.len_utf8()..];
            match first {
                '(' if self.line.address_depth > 0 => self.line.address_depth += 1,
                ')' if self.line.address_depth > 0 => self.line.address_depth -= 1,
                _ if self.line.address_depth > 0 => {}
                ']' if after.starts_with('(') => {
                    (self.line.address_depth, self.line.title_words, after) = (1, 0, &after[1..]);
                }
                '!' if after.starts_with('[') && text.is_empty() => {}
                '[' if text.ends_with(is_narrow_letter) => text.push(' '),
                '[' | ']' | '`' => {}
                '\\' if after.starts_with(|next: char| next.is_ascii_punctuation()) => {
                    text.push_str(&after[..1]);
                    after = &after[1..];
                }
                '*' | '_' | '~' => {
                    after = after.trim_start_matches(first);
                    let run = &rest[..rest.len() - after.len()];
                    // As in `2*3`, `snake_case` and `~5`.
                    let is_inside = text.ends_with(is_narrow_letter) && after.starts_with(is_narrow_letter);
                    if is_inside && run != "**" || run == "~" {
                        text.push_str(run);
                    }
                }
                '<' => match after.split_once('>') {
                    Some((address, tail)) if address.contains("://") => {
                        text.push_str(address);
                        after = tail;
                    }
                    Some((tag, tail)) if TAGS.contains(&tag.trim_matches('/')) => {
                        text.extend((tag.starts_with("br") && !text.is_empty() && !tail.is_empty()).then_some(' '));
                        after = tail;
                    }
                    _ => text.push(first),
                },
                _ => text.push(first),
            }
            rest = after;
        }
        text
    }
}

fn is_narrow_letter(character: char) -> bool {
    character.is_alphanumeric() && !is_wide(character)
}
