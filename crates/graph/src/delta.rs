//! Gated DeltaNet: linear attention whose memory is one matrix for each head, however long the stream.

/// A recurrent state, of which every slot has its own copy and one snapshot.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct StateId(pub usize);

/// Which key head a value head reads, when there are fewer key heads.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Sharing {
    /// Neighbours share one: 0, 0, 1, 1.
    Grouped,
    /// The key heads repeat: 0, 1, 0, 1.
    Tiled,
}

/// The sizes of a DeltaNet layer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct DeltaSpec {
    /// Heads of queries and keys.
    pub key_heads: usize,
    /// Heads of values: a multiple of the key heads.
    pub value_heads: usize,
    /// Channels of a query or key head.
    pub key_dim: usize,
    /// Channels of a value head.
    pub value_dim: usize,
    /// Rows under the convolution.
    pub taps: usize,
    /// How value heads find their key heads.
    pub sharing: Sharing,
}

impl DeltaSpec {
    /// Added to the sum of squares of a query or key head.
    pub const LENGTH_EPSILON: f32 = 1e-6;

    /// The key head that value head `head` reads.
    pub fn shared(self, head: usize) -> usize {
        match self.sharing {
            Sharing::Grouped => head / (self.value_heads / self.key_heads),
            Sharing::Tiled => head % self.key_heads,
        }
    }

    /// The channels of all queries, keys and values.
    pub fn channels(self) -> usize {
        2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim
    }

    /// The first channel of the query, the key and the value of value head `head`.
    pub fn starts(self, head: usize) -> [usize; 3] {
        let (keys, query) = (self.key_heads * self.key_dim, self.shared(head) * self.key_dim);
        [query, keys + query, 2 * keys + head * self.value_dim]
    }

    /// The values of one slot's state: the matrices, and the rows that the convolution still needs.
    pub fn state_len(self) -> usize {
        self.value_heads * self.key_dim * self.value_dim + (self.taps - 1) * self.channels()
    }
}

/// Everything between the projections of a DeltaNet layer, over values `V` and weights `W`.
///
/// Each channel of `mixed` is convolved with its own past and passed through SiLU. Queries and keys are scaled to
/// length 1, and queries then by 1 / sqrt(`key_dim`). For each row and value head, with S its keys-by-values matrix:
///
/// ```text
/// S *= exp(rate * softplus(decay + decay_bias))
/// S += k (sigmoid(strength) (v - Sᵀk))ᵀ
/// result = rms_norm(Sᵀq) * norm * silu(gate)
/// ```
///
/// A segment at position 0 starts from zeros. Any other must start where its slot's last one ended.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Delta<V, W> {
    /// The sizes.
    pub spec: DeltaSpec,
    /// All queries, then all keys, then all values.
    pub mixed: V,
    /// As wide as the values.
    pub gate: V,
    /// One channel for each value head.
    pub decay: V,
    /// One channel for each value head.
    pub strength: V,
    /// The taps of each channel of `mixed` in turn, earliest first.
    pub convolution: W,
    /// One for each value head. Negative.
    pub rate: W,
    /// One for each value head.
    pub decay_bias: W,
    /// One for each channel of a value head.
    pub norm: W,
    /// Added to the mean square in that norm.
    pub epsilon: f32,
}

impl<V, W> Delta<V, W> {
    pub(crate) fn map<X, Y>(self, value: impl Fn(V) -> X, mut weight: impl FnMut(W) -> Y) -> Delta<X, Y> {
        Delta {
            spec: self.spec,
            mixed: value(self.mixed),
            gate: value(self.gate),
            decay: value(self.decay),
            strength: value(self.strength),
            convolution: weight(self.convolution),
            rate: weight(self.rate),
            decay_bias: weight(self.decay_bias),
            norm: weight(self.norm),
            epsilon: self.epsilon,
        }
    }
}
