//! Whether a sentence or a clause ends between two words.

use unicode_segmentation::UnicodeSegmentation;

use super::words::OPENING_MARKS;

/// Short forms that a capital usually follows. Unicode's rules already keep a sentence whole before a small letter.
const ABBREVIATIONS: &[&str] = &[
    "Capt", "Col", "Dr", "Dra", "Fr", "Gen", "Gov", "Hon", "Hr", "Lt", "Mlle", "Mme", "Mr", "Mrs", "Ms", "Mt", "Prof",
    "Rep", "Rev", "Sen", "Sgt", "Sig", "Sr", "Sra", "St", "bzw", "ca", "cf", "vs",
];
/// Before a number, a word of up to this many letters and a point is taken for a short form, as in `Fig. 3`.
const LONGEST_BEFORE_NUMBER: usize = 4;

pub(super) fn ends_sentence(word: &str, gap: &str, next: &str) -> bool {
    let joined = [word, gap, next].concat();
    // With no space before it, Unicode's rules take an opening quote for a closing one.
    let between = word.len()..=joined.len() - next.trim_start_matches(OPENING_MARKS).len();
    let is_boundary = joined.split_sentence_bound_indices().any(|(at, _)| between.contains(&at));
    is_boundary && !word.is_empty() && !is_short_form(word, next)
}

fn is_short_form(word: &str, next: &str) -> bool {
    let Some(stem) = word.trim_start_matches(|character: char| !character.is_alphanumeric()).strip_suffix('.') else {
        return false;
    };
    let is_letter = |part: &str| part.parse().is_ok_and(|letter: char| letter.is_lowercase() || letter.is_uppercase());
    let is_initials = stem.split('.').all(is_letter) && stem != "I";
    let is_label = stem.len() <= LONGEST_BEFORE_NUMBER && stem.chars().all(char::is_alphabetic);
    is_initials || ABBREVIATIONS.contains(&stem) || is_label && next.starts_with(char::is_numeric)
}

pub(super) fn ends_clause(word: &str) -> bool {
    let mut marks = word.chars().rev().take_while(|character| !character.is_alphanumeric());
    marks.any(|mark| ",;:!?)–—…，、；：）،؛".contains(mark))
}
