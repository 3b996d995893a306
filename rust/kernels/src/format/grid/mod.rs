//! The vector-quantized formats: IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS and IQ3_S.
//!
//! Every 8 weights (IQ2) or 4 weights (IQ3) have an index into the format's grid, which gives their
//! magnitudes. Each weight also has a sign bit. A block of 256 starts with an F16 scale, and a run
//! or half a run has a 4-bit sub-scale `s`, which multiplies it by `2 * s + 1`. The formats differ
//! only in their grids and in where these fields lie, so one function unpacks them all.

// Indexed loops over constant sizes unroll into registers.
#![allow(clippy::needless_range_loop)]

mod grids;
mod layouts;
mod table;

use self::layouts::{Fields, Layout};
pub(crate) use self::layouts::{Iq2S, Iq2Xs, Iq2Xxs, Iq3S, Iq3Xxs};
use super::bytes::read_half;
use crate::activations::RUN;
use crate::block::Block;
use crate::quantized::{Lanes, Quantized, Run};
use crate::simd::{Indexes, Isa, Scalar, Simd, dispatch};

/// The runs in a block.
const RUNS: usize = 8;

impl<L: Layout> Block for L {
    const WEIGHTS: usize = RUNS * RUN;
    const BYTES: usize = L::BLOCK_BYTES;
    const NARROW_FIELDS: &[(usize, usize)] = &[(0, 2)];
    const GRID: Option<fn() -> Vec<u8>> = Some(magnitudes::<L>);

    fn decode(block: &[u8], weights: &mut [f32]) {
        let word = |at: usize| Scalar.splat_int(i32::from_le_bytes(block[at..].as_chunks().0[0]));
        for (run, weights) in weights.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
            let Run { codes, scales, .. } = unpack::<_, L>(
                Scalar,
                Scalar.splat(read_half(block)),
                L::fields(Scalar, word, run),
            );
            for (i, weight) in weights.iter_mut().enumerate() {
                let code = codes[i / 4][0].to_le_bytes()[i % 4];
                *weight = scales[i / 16][0] * (f32::from(code) - L::ZERO as f32);
            }
        }
    }
}

impl<L: Layout> Quantized for L {
    const BITS: usize = L::ZERO.ilog2() as usize + 1;
    const ZERO: u32 = (L::LEVELS[L::LEVELS.len() - 1] as u32).next_power_of_two();
    const SPLIT: bool = L::HAS_TWO_SUB_SCALES;
    const UNROLLED: bool = false;

    #[inline(always)]
    fn unpack<S: Simd>(block: Lanes<'_, S>, run: usize) -> Run<S> {
        unpack::<S, L>(block.simd, block.half(0), fields::<S, L>(block, run))
    }

    #[inline(always)]
    fn unpack_block<S: Simd>(block: Lanes<'_, S>, mut visit: impl FnMut(usize, Run<S>)) {
        let simd = block.simd;
        // Indexes and signs end long chains of dependent instructions. With those of the whole
        // block made first, the chains overlap, and no run has to wait for its own.
        let mut indexes = [const { [Indexes::ZERO; 4] }; RUNS];
        let mut signs = [simd.splat_int(0); RUNS];
        for run in 0..RUNS {
            let fields = fields::<S, L>(block, run);
            store_indexes::<S, L>(simd, &fields, &mut indexes[run]);
            signs[run] = fields.signs;
        }
        for run in 0..RUNS {
            let fields = Fields { signs: signs[run], ..fields::<S, L>(block, run) };
            let levels = gather_levels(simd, &indexes[run]);
            visit(run, sign_and_scale::<S, L>(simd, block.half(0), &fields, levels));
        }
    }
}

/// Interleaves rows of any of these formats. They share one copy, as five would take longer to
/// compile than all of their matmuls.
#[inline(never)]
pub(super) fn interleave(
    isa: Isa,
    block_bytes: usize,
    rows: &[u8],
    row_bytes: usize,
    panel: &mut [u8],
) {
    use crate::interleave::interleave;
    dispatch!(isa, |simd| interleave::<_, Iq3S>(simd, block_bytes, rows, row_bytes, panel));
}

/// The grid's vectors one after another, with a byte for each weight.
fn magnitudes<L: Layout>() -> Vec<u8> {
    let magnitude = |entry: u32, weight| L::LEVELS[entry as usize >> table::position(weight) & 15];
    L::GRID_WORDS
        .iter()
        .flat_map(|&entry| (0..L::VECTOR).map(move |i| magnitude(entry, i)))
        .collect()
}

/// The code for each nibble that has a level in its low 3 bits, and a sign above them.
const fn codes_of_nibbles(levels: &[u8], zero: u8) -> [u8; 16] {
    let (mut codes, mut level) = ([zero; 16], 0);
    while level < levels.len() {
        (codes[level], codes[level + 8]) = (zero + levels[level], zero - levels[level]);
        level += 1;
    }
    codes
}

#[inline(always)]
fn fields<S: Simd, L: Layout>(block: Lanes<'_, S>, run: usize) -> Fields<S> {
    L::fields(
        block.simd,
        #[inline(always)]
        |at| block.word(at),
        run,
    )
}

/// Unpacks a run of the blocks that have this `scale`.
#[inline(always)]
fn unpack<S: Simd, L: Layout>(simd: S, scale: S::F, fields: Fields<S>) -> Run<S> {
    let levels = if const { S::HAS_TABLE_PERMUTE } {
        permute_levels::<S, L>(simd, fields.indexes)
    } else {
        let mut indexes = [Indexes::ZERO; 4];
        store_indexes::<S, L>(simd, &fields, &mut indexes);
        gather_levels(simd, &indexes)
    };
    sign_and_scale::<S, L>(simd, scale, &fields, levels)
}

/// Makes a run from its weights' `levels`, as [`gather_levels`] gives them.
#[inline(always)]
fn sign_and_scale<S: Simd, L: Layout>(
    simd: S,
    scale: S::F,
    fields: &Fields<S>,
    levels: [S::I; 4],
) -> Run<S> {
    let table = const { &codes_of_nibbles(L::LEVELS, L::ZERO as u8) };
    let mut codes = [simd.splat_int(0); RUN / 4];
    for i in 0..4 {
        // Each nibble keeps its own weight's sign bit, which the addition carries to the top.
        let bits = simd.broadcast_byte(fields.signs, i);
        let bits = simd.and(bits, simd.splat_int(0x8844_2211_u32 as i32));
        let carried = simd.add_int(bits, simd.splat_int(0x0044_6677));
        let nibbles = simd.xor(levels[i], simd.field(carried, 0, 0x8888_8888_u32 as i32));
        codes[2 * i] = simd.lookup(table, simd.field(nibbles, 0, 0x0f0f_0f0f));
        codes[2 * i + 1] = simd.lookup(table, simd.field(nibbles, 4, 0x0f0f_0f0f));
    }

    // No product here is rounded, so its order doesn't matter to other executors.
    let (unit, mut scales) = (simd.mul(scale, simd.splat(L::UNIT)), [scale; 2]);
    for half in 0..2 {
        let shift = if L::HAS_TWO_SUB_SCALES { 4 * half } else { 0 };
        let sub_scale = simd.to_float(simd.field(fields.sub_scales, shift, 15));
        scales[half] = simd.mul(unit, simd.mul_add(sub_scale, simd.splat(2.0), simd.splat(1.0)));
    }
    Run { codes, scales, offsets: [simd.splat(0.0); 2] }
}

#[inline(always)]
fn store_indexes<S: Simd, L: Layout>(simd: S, fields: &Fields<S>, to: &mut [Indexes<L>; 4]) {
    for i in 0..RUN / L::VECTOR / 2 {
        to[i].set(simd, fields.indexes[i]);
    }
}

/// The levels of a run's weights. For each 8 weights, byte `j` has the level of weight `j`, and
/// above it that of `j + 4`.
#[inline(always)]
fn gather_levels<S: Simd, L: Layout>(simd: S, indexes: &[Indexes<L>; 4]) -> [S::I; 4] {
    let (first, second) = (simd.gather(&indexes[0]), simd.gather(&indexes[1]));
    if const { L::VECTOR == 8 } {
        return [first[0], second[0], first[1], second[1]];
    }
    let (third, fourth) = (simd.gather(&indexes[2]), simd.gather(&indexes[3]));
    let (pairs, mut levels) = ([first, second, third, fourth], [simd.splat_int(0); 4]);
    for i in 0..4 {
        levels[i] = simd.xor(pairs[i][0], simd.shl(pairs[i][1], 4));
    }
    levels
}

/// As [`gather_levels`], by permutations.
#[inline(always)]
fn permute_levels<S: Simd, L: Layout>(simd: S, indexes: [S::I; 4]) -> [S::I; 4] {
    // The compiler would leave a loop over the lookups rolled, and their results in memory.
    let [first, second, third, fourth] = indexes;
    let (first, second) = (look_up::<S, L>(simd, first), look_up::<S, L>(simd, second));
    if const { L::VECTOR == 4 } {
        return [first, second, look_up::<S, L>(simd, third), look_up::<S, L>(simd, fourth)];
    }
    [
        simd.field(first, 0, 0x3333_3333),
        simd.field(second, 0, 0x3333_3333),
        simd.field(first, 2, 0x3333_3333),
        simd.field(second, 2, 0x3333_3333),
    ]
}

/// Looks up the two indexes in each lane, and interleaves their entries' levels. Byte `j` of the
/// result has, from its lowest bit, weight `j` of the first vector and of the second, and if they
/// have 8 weights, then weight `j + 4` of each.
#[inline(always)]
fn look_up<S: Simd, L: Layout>(simd: S, indexes: S::I) -> S::I {
    let entries = simd.permute_table(L::GRID_PACKED, indexes);
    // The odd fields of the first entry change places with the even fields of the second.
    let (distance, odd_fields) = if L::VECTOR == 4 { (12, 0xf0f0) } else { (14, 0xcccc) };
    let changes = simd.field(simd.xor(entries, simd.shr(entries, distance)), 0, odd_fields);
    simd.xor(simd.xor(entries, changes), simd.shl(changes, distance))
}
