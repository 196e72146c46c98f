//! Choosing among the GGUF files of a repository, whose names end in their quantisation by convention.

use antiphon_weights::{gguf_parts, split_gguf_name};

/// The GGUF files that may hold a language model, as opposed to its vision tower or calibration data.
fn models(files: &[String]) -> impl Iterator<Item = &String> {
    let is_model = |name: &str| !name.contains("mmproj") && !name.starts_with("imatrix");
    files.iter().filter(move |file| file.ends_with(".gguf") && is_model(&file.to_lowercase()))
}

/// The parts of the model among `files` whose name has `wanted` as a whole word, in any case. Of several, the one
/// with the shortest name is the plain one.
pub(super) fn parts(files: &[String], wanted: &str) -> Option<Vec<String>> {
    let wanted = wanted.to_lowercase();
    let matches = |file: &&String| {
        let file = file.to_lowercase();
        // An underscore may come before a quantisation, but after one it begins a variant: Q4_K is not Q4_K_M.
        file.match_indices(&wanted).any(|(at, _)| {
            file[..at].chars().next_back().is_none_or(|before| "-._/".contains(before))
                && file[at + wanted.len()..].chars().next().is_none_or(|after| "-./".contains(after))
        })
    };
    models(files).filter(matches).min_by_key(|file| stem(file).len()).map(|file| gguf_parts(file))
}

fn stem(file: &str) -> &str {
    split_gguf_name(file).map_or(file.trim_end_matches(".gguf"), |(stem, _)| stem)
}

/// The end of an error message, which names the quantisations among `files`, if there are any.
pub(super) fn advice(files: &[String]) -> Option<String> {
    let label = |file| {
        let is_quantisation = |word: &&str| {
            let letters = word.split(|c: char| c.is_ascii_digit()).next().unwrap_or_default();
            letters != *word && ["Q", "IQ", "TQ", "F", "BF", "FP", "MXFP"].contains(&letters.to_uppercase().as_str())
        };
        stem(file).rsplit(['-', '.', '/']).find(is_quantisation).unwrap_or(stem(file))
    };
    let mut labels: Vec<_> = models(files).map(|file| label(file)).collect();
    labels.sort_unstable();
    labels.dedup();
    (!labels.is_empty()).then(|| format!("; after the Hub id and a colon, name one of {}", labels.join(", ")))
}
