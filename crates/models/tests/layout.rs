//! The tensors that language models ask for, against those that are released.

use std::{collections::BTreeMap, fs, path::Path};

use antiphon_models::LanguageModel;
use antiphon_weights::Checkpoint;

/// The vision tower, and the layer that drafts tokens.
const UNREAD: [&str; 2] = ["model.visual.", "mtp."];

#[test]
fn qwen35_asks_for_exactly_the_released_text_tensors() {
    let shared = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/models/qwen3.5");
    if !shared.exists() {
        return println!("skipped: the released configs are not in ../shared");
    }
    for size in ["0.8B", "2B", "4B", "9B", "35B-A3B"] {
        let checkpoint = Checkpoint::random(0);
        let model = LanguageModel::describe(&shared.join(size), &checkpoint).unwrap();
        assert!(model.end_tokens.contains(&248_044) && model.context == 262_144, "{size}");
        let listing = fs::read_to_string(shared.join(size).join("tensors.tsv")).unwrap();
        let rows = listing.lines().skip(1).filter(|line| !UNREAD.iter().any(|part| line.starts_with(part)));
        let released: BTreeMap<_, Vec<usize>> = rows
            .map(|line| line.split('\t').collect::<Vec<_>>())
            .map(|row| (row[0].to_string(), serde_json::from_str(row[1]).unwrap()))
            .collect();
        assert_eq!(checkpoint.requested(), released, "{size}");
    }
}
