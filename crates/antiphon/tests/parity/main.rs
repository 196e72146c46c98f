//! Language models against transformers and peft, and against themselves, on every backend that this machine has.
//!
//! The expectations come from `tools/language_expectations.py`. They are compiled in, so the binary runs anywhere.
//!
//! - `ANTIPHON_PARITY_BACKEND`: only the backends whose names contain this, such as `cuda` or `interpreter`.
//! - `ANTIPHON_PARITY_FIXTURE`: a fixture for `values::` to check instead of the tiny ones.
//! - `ANTIPHON_TEST_CHAT`: SmolLM2-135M-Instruct, by alias, Hub id or folder. Without it `real::` skips.

mod backends;
mod codec;
mod fixture;
mod gguf;
mod invariants;
mod real;
mod refusals;
mod values;
mod voice;
