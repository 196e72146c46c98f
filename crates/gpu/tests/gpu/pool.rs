//! Experts in a bounded pool that is fed from a file.

use antiphon_graph::{Precision, conformance::check_failed_loads};

use crate::gpus;

#[test]
#[cfg_attr(windows, ignore = "a mapped file cannot be cut short")]
fn pooled_experts_equal_resident_ones_even_after_a_failed_load() {
    let folder = tempfile::tempdir().unwrap();
    for gpu in gpus() {
        check_failed_loads(folder.path(), |plan| gpu.load(plan, Precision::Bf16).unwrap());
    }
}
