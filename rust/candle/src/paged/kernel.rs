//! The source, arguments and launch size of the Metal kernel. Nothing here needs Metal, so tests
//! run the same kernel on an emulator.

use rushlight_kernels::PAGE_TOKENS;

use super::operands::{MAX_VALUE_DIM, PagedAttention, ROW_WORDS};

/// The threads of a SIMD group on Apple's GPUs.
pub(super) const LANES: usize = 32;
/// A threadgroup has at most 1,024 threads.
const MAX_SIMD_GROUPS: usize = 1024 / LANES;
/// The `float4`s in which SIMD groups merge their results: half of a threadgroup's 32 KiB.
const MERGED_QUADS: usize = 1024;

const _: () = assert!(PAGE_TOKENS == LANES, "each lane scores one position of a page");

/// The kernel in the Metal Shading Language, with the constants that it shares with this crate.
pub(super) fn source() -> String {
    let constants = [
        ("LANES", LANES),
        ("PAGE_TOKENS", PAGE_TOKENS),
        ("ROW_WORDS", ROW_WORDS),
        ("LANE_QUADS", MAX_VALUE_DIM / 4 / LANES),
        ("MAX_SIMD_GROUPS", MAX_SIMD_GROUPS),
        ("MERGED_QUADS", MERGED_QUADS),
    ];
    let defines = constants.map(|(name, value)| format!("#define {name} {value}u\n"));
    defines.concat() + include_str!("kernel.metal")
}

/// The kernel's struct of this name. A quad is four values.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Arguments {
    pub heads: u32,
    /// The query heads that share a key.
    pub band: u32,
    pub key_quads: u32,
    pub value_quads: u32,
    /// The positions that a part of the cache has room for.
    pub places: u32,
    pub first_value_part: u32,
    /// Where the attention sinks start among the queries' values, or 0 if there are none.
    pub sinks: u32,
    pub scale: f32,
}

impl Arguments {
    pub fn new(op: PagedAttention, places: usize) -> Self {
        let PagedAttention { heads, scale, has_sinks, .. } = op;
        Self {
            heads: heads.queries as u32,
            band: (heads.queries / heads.kv) as u32,
            key_quads: (heads.dim / 4) as u32,
            value_quads: (heads.value_dim() / 4) as u32,
            places: places as u32,
            first_value_part: op.first_value_part() as u32,
            sinks: if has_sinks { op.queries_len() as u32 } else { 0 },
            scale,
        }
    }

    /// The size of a threadgroup: as many SIMD groups as can merge their results, within the
    /// pipeline's `limit` of threads.
    pub fn threads(self, limit: usize) -> usize {
        let merged = MERGED_QUADS / self.value_quads as usize;
        LANES * merged.min(MAX_SIMD_GROUPS).min(limit / LANES)
    }
}
