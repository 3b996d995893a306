//! The trait that every weight format implements, whether quantized or not.

/// A format's block: a fixed number of weights in a fixed number of bytes.
pub(crate) trait Block {
    const WEIGHTS: usize;
    const BYTES: usize;
    /// The offset and size of each field of 1 or 2 bytes, such as an F16 scale, in order. The rest
    /// of the block is interleaved and loaded in 4-byte words.
    const NARROW_FIELDS: &[(usize, usize)];
    /// The quantizer. Only the formats that Rushlight writes have one.
    const ENCODE: Option<Encode> = None;
    /// Lists the grid of a vector-quantized format.
    const GRID: Option<fn() -> Vec<u8>> = None;

    fn decode(block: &[u8], weights: &mut [f32]);
}

/// Fills a block, which starts out zeroed, from its weights.
pub(crate) type Encode = fn(&[f32], &mut [u8]);
