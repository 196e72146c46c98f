//! Grouping tokens into words.

use std::ops::Range;

/// A word and the punctuation that clings to it.
#[derive(Debug, PartialEq)]
pub struct Spelled {
    /// With one leading space, if a space came before it.
    pub text: String,
    /// The tokens that were spoken: not those of trailing punctuation, which take up the following pause.
    pub tokens: Range<usize>,
}

/// Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han put no spaces between words.
pub fn is_unspaced(character: char) -> bool {
    matches!(character, '\u{e00}'..='\u{109f}' | '\u{1780}'..='\u{17ff}' | '\u{3000}'..='\u{30ff}' | '\u{3400}'..='\u{9fff}' | '\u{ff00}'..='\u{ff9f}')
}

/// Splits at spaces, and between the tokens of unspaced scripts. No character is split, and control characters
/// and runs of white space become one space.
pub fn spell<'a>(tokens: impl Iterator<Item = &'a [u8]>) -> Vec<Spelled> {
    let (mut words, mut pending, mut first, mut space) = (Vec::<Spelled>::new(), Vec::new(), 0, false);
    for (at, bytes) in tokens.enumerate() {
        if pending.is_empty() {
            first = at;
        }
        pending.extend_from_slice(bytes);
        if std::str::from_utf8(&pending).is_err_and(|error| error.error_len().is_none()) {
            continue;
        }
        for (offset, character) in String::from_utf8_lossy(&pending).char_indices() {
            if character.is_whitespace() || character.is_control() {
                space = true;
                continue;
            }
            let spoken = character.is_alphanumeric();
            if space || words.is_empty() || (offset == 0 && spoken && is_unspaced(character)) {
                words.push(Spelled { text: if space { " " } else { "" }.into(), tokens: first..at + 1 });
            }
            let word = words.last_mut().expect("one was just added");
            word.text.push(character);
            if spoken {
                word.tokens.end = at + 1;
            }
            space = false;
        }
        pending.clear();
    }
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(tokens: &[&[u8]]) -> Vec<(String, Range<usize>)> {
        spell(tokens.iter().copied()).into_iter().map(|word| (word.text, word.tokens)).collect()
    }

    #[test]
    fn words_keep_their_punctuation_and_whole_characters() {
        let found = words(&[b" He", b"llo", b",", b"", b"\n\n", b" caf", b"\xc3", b"\xa9", b".", b" \xe4\xb8"]);
        assert_eq!(found, [(" Hello,".into(), 0..2), (" café.".into(), 5..8)]);
        let found = words(&["你好".as_bytes(), b"\xe4\xb8", b"\x96", "。".as_bytes()]);
        assert_eq!(found, [("你好".into(), 0..1), ("世。".into(), 1..3)]);
    }
}
