//! Tile sizes for attention: how many positions, heads and tokens a task takes at a time.

use crate::Heads;

/// The length of a span: the positions that share one maximum in the online softmax. It is a whole
/// number of pages, and fixed, because it decides how sums are rounded.
pub(super) const SPAN: usize = 256;
/// The most queries (tokens times heads) in a tile. Their scores for a span take 24 KiB of the L1
/// cache, and 24 divides into the dense matmul's register tiles of 8 or of 6.
const QUERIES: usize = 24;
/// The most queries in a tile for a latent cache. Its pages are transposed for each tile, and a
/// larger tile spreads that cost.
const LATENT_QUERIES: usize = 48;

/// The query heads in a tile. They share a KV head, so this is the largest divisor of the GQA group
/// size that fits.
pub(super) fn heads_per_tile(heads: Heads) -> usize {
    let group = heads.queries / heads.kv;
    (1..=group.min(QUERIES)).rfind(|&count| group.is_multiple_of(count)).unwrap_or(1)
}

/// The most tokens in a tile.
pub(super) fn tokens_per_tile(heads: Heads) -> usize {
    (if heads.latent.is_some() { LATENT_QUERIES } else { QUERIES }) / heads_per_tile(heads)
}
