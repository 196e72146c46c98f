//! The language that models are written in and that backends run.
//!
//! A model describes itself once to a [`Builder`], which yields a [`Graph`] of coarse ops with several programs
//! that share weights and state. The [`Interpreter`] defines what each op means. [`Plan::new`] fuses a graph into
//! the few kinds of [`plan::Step`] that a fast [`Backend`] implements, and a [`Session`] checks each [`Call`] and
//! hands it to either.
//!
//! A value is a matrix of rows by channels. The rows of all the [`Segment`]s in a call are packed end to end, so
//! one stream is a batch of one and uneven batches need no padding.
//!
//! ```
//! use antiphon_graph::{Activation, Bias, Builder, Call, Input, Interpreter, Segment, Session};
//! use antiphon_weights::Checkpoint;
//!
//! let checkpoint = Checkpoint::random(1);
//! let builder = Builder::new(&checkpoint);
//! let (mlp, x) = (builder.root().at("mlp"), builder.input(4));
//! let hidden = mlp.at("fc1").linear(x, 16, Bias::Yes).activate(Activation::Gelu);
//! let program = builder.program("mlp", &[x + mlp.at("fc2").linear(hidden, 4, Bias::No)]);
//! let graph = builder.finish()?;
//!
//! let mut session = Session::new(&graph, Box::new(Interpreter::new(&graph)));
//! let segments = [Segment { slot: 0, position: 0, len: 2 }];
//! let outputs = session.run(&Call::new(program, &segments, Input::Values(&[0.5; 8])))?;
//! assert_eq!(outputs.values[0].len(), 8);
//! # Ok::<(), antiphon_graph::Error>(())
//! ```

mod adapter;
mod attention;
mod builder;
pub mod conformance;
mod delta;
mod fuse;
mod graph;
mod interpreter;
mod layout;
mod matrix;
pub mod plan;
mod rows;
mod sampling;
mod session;
mod slots;

pub use adapter::{Adapter, AdapterId, Update};
pub use attention::{AttentionSpec, CacheId, CacheKind, CacheSpec, Heads, Keys, Pairing, Reach, Rope};
pub use builder::{Bias, Builder, Module, Routes, Value};
pub use delta::{Delta, DeltaSpec, Sharing, StateId};
pub use graph::{Activation, Affine, Combine, Graph, Index, NormKind, Pointwise, ProgramId};
pub use interpreter::Interpreter;
pub use layout::{Layout, Segment, Span};
pub use matrix::Matrix;
pub use plan::{Format, Plan};
pub use rows::{Gather, History, HistoryId, Past, SpaceId, Window};
pub use sampling::{Adjustment, Choice, Sampling};
pub use session::{Backend, Call, Input, MAX_SLOTS, Outputs, Precision, Session, Snapshot};
pub use slots::{ExpertCounts, ExpertSlots, Miss};

/// Why a graph could not be built or run.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A weight is missing or has the wrong shape.
    #[error(transparent)]
    Weights(#[from] antiphon_weights::Error),
    /// A call does not fit its program or the state of its slots. Nothing was changed.
    #[error("invalid call: {0}")]
    Call(String),
    /// The device is missing, out of memory or failed.
    #[error("{0}")]
    Device(String),
}
