//! How the rows of one space are made from those of another.

/// A row space: values in the same space have the same rows for each segment.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct SpaceId(pub usize);

/// The rows under a convolution: output row r covers input rows from `r * stride - padding`, and rows outside the
/// segment are zero.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Window {
    /// Input rows per output row.
    pub taps: usize,
    /// Input rows between the starts of two output rows.
    pub stride: usize,
    /// Rows of zeros at each end.
    pub padding: usize,
    /// Input rows from one tap to the next.
    pub dilation: usize,
}

impl Window {
    /// Neighbouring rows, without padding.
    pub const fn new(taps: usize, stride: usize) -> Self {
        Self { taps, stride, padding: 0, dilation: 1 }
    }

    /// Input rows from the first tap to the last.
    pub const fn span(self) -> usize {
        (self.taps - 1) * self.dilation + 1
    }

    /// The output rows for `len` input rows.
    pub fn rows(self, len: usize) -> usize {
        (len + 2 * self.padding).checked_sub(self.span()).map_or(0, |room| room / self.stride + 1)
    }
}

/// How the rows of a derived space are made from those of its parent, within each segment.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Gather {
    /// Neighbouring rows side by side, earliest first.
    Window(Window),
    /// Only the last row.
    Last,
    /// Each row this many times over, once for each expert that it is routed to.
    Repeat(usize),
    /// The segment between mirror images of this many of its rows, each leaving out the row at the edge.
    Mirror(usize),
    /// The segment after this many rows of [`History`]. No [source](crate::plan::Source) gathers this way.
    Prefix(usize),
    /// Each row cut into this many rows. That moves no value, so no source gathers this way either.
    Unfold(usize),
    /// The segment's only row, for each row that it has in another space. No space is made this way.
    Broadcast,
}

/// A convolution's memory of earlier rows, of which every slot has its own copy and one snapshot.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct HistoryId(pub usize);

/// The rows that a stream is taken to have had before its first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Past {
    /// Zeros.
    Silent,
    /// Copies of its first row.
    Held,
}

/// A declared history. Like all recurrent state, it starts afresh at position 0 and otherwise goes on from its end.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct History {
    /// How many rows it keeps.
    pub rows: usize,
    /// Their channels.
    pub width: usize,
    /// What it holds at first.
    pub past: Past,
}
