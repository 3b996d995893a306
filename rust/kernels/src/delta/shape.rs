//! The sizes and weights of a delta-rule layer, and the layout of its state.
//!
//! A state is the matrices, `[value head][tile][key][TILE_COLUMNS]`, and then the convolution's
//! last inputs, `[taps - 1][channel]` with the oldest first. It is the same on every machine.

/// The value columns in a tile of a state: two AVX-512 vectors. With 128 keys a tile is 16 KiB,
/// half of the smallest L1 cache. Snapshots store states in this layout, so it can't change.
pub(super) const TILE_COLUMNS: usize = 32;

/// The sizes of a delta-rule layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaShape {
    /// Heads of queries and keys.
    pub key_heads: usize,
    /// A multiple of `key_heads`.
    pub value_heads: usize,
    /// Values in a query or a key.
    pub key_dim: usize,
    /// Values in a value.
    pub value_dim: usize,
    /// The length of the convolution.
    pub taps: usize,
    /// Whether value heads take the key heads in turn, as in GGUF. In transformers, the value heads
    /// of one key head are neighbours.
    pub alternating: bool,
}

/// The parameters of one delta-rule layer, besides its matrices.
#[derive(Clone, Debug)]
pub struct DeltaWeights {
    /// `[tap][channel]`, with the oldest input's tap first.
    pub convolution: Vec<f32>,
    /// A value head's decay is `exp(decay_rate * softplus(alpha + decay_bias))`. Rates are negative.
    pub decay_rate: Vec<f32>,
    /// See `decay_rate`.
    pub decay_bias: Vec<f32>,
}

impl DeltaShape {
    /// The columns of a state's tiles.
    pub const TILE_COLUMNS: usize = TILE_COLUMNS;
    /// Added to a query's or key's sum of squares before it is normalized.
    pub const EPSILON: f32 = 1e-6;

    /// The channels of the convolution: the queries, the keys and the values.
    pub fn channels(self) -> usize {
        2 * self.key_heads * self.key_dim + self.output_width()
    }

    /// A token's projections: the channels, then each value head's beta, and then its alpha.
    pub fn input_width(self) -> usize {
        self.channels() + 2 * self.value_heads
    }

    /// A token's outputs.
    pub fn output_width(self) -> usize {
        self.value_heads * self.value_dim
    }

    /// The head whose queries and keys a value head uses.
    pub fn key_head(self, value_head: usize) -> usize {
        match self.alternating {
            true => value_head % self.key_heads,
            false => value_head / (self.value_heads / self.key_heads),
        }
    }

    /// The tiles of one head's matrix. The last is padded with zeroes.
    pub fn tiles_per_head(self) -> usize {
        self.value_dim.div_ceil(TILE_COLUMNS)
    }

    pub(super) fn tile_len(self) -> usize {
        self.key_dim * TILE_COLUMNS
    }

    /// The values in the matrices of a state.
    pub fn matrices_len(self) -> usize {
        self.value_heads * self.tiles_per_head() * self.tile_len()
    }

    /// The values in a state.
    pub fn state_len(self) -> usize {
        self.matrices_len() + (self.taps - 1) * self.channels()
    }
}
