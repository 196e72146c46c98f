//! Tests of the public API. They need nothing but this repository; those in `corpus` also use `../shared`.

mod broken;
mod corpus;
mod formats;
mod mel;
mod resampling;
mod segmenter;
mod signals;
mod support;
mod wav;
mod writing;
