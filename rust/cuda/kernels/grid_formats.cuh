// Unpacks the vector-quantized formats, whose layouts rust/kernels/src/format/grid describes.
//
// The host defines `GRID_WORDS` from the CPU's grid of the program's format. A word has the
// magnitudes of four weights, so an entry is one word in IQ3 and two in IQ2.
#pragma once

#include "formats.cuh"

TABLE u32 GRID[] = {GRID_WORDS};

// Negates the bytes of `magnitudes` whose bits are set in `signs`. None is zero, so none carries.
DEVICE u32 with_signs(u32 magnitudes, u32 signs) {
    // The multiplication moves bit i to bit 8i.
    const u32 ones = signs * 0x00204081 & EACH_BYTE;
    return (magnitudes ^ ones * 255) + ones;
}

// Adds to 7 signs an eighth, which makes an even number of them negative.
DEVICE Words with_parity(Words signs) { FOR_EACH_ROW(Words, signs.at[i] | (__popc(signs.at[i]) & 1) << 7); }

// The `index`th of the fields of `bits` bits, a power of two, that start at `offset`.
DEVICE Words packed(Block b, u32 offset, u32 index, u32 bits) {
    return field(b.word(offset + index * bits / 32 * 4), index * bits % 32, (1 << bits) - 1);
}

// What all of these formats share. `Fields` says:
//
//   indexes (block, run, vector)   the index of a run's `vector`th 8 (IQ2) or 4 (IQ3) weights
//   signs (block, run, octet)      the signs of its `octet`th 8 weights
//   sub_scales (block, run, half)
//
// A magnitude of 1 is worth `(2 * sub_scale + 1) / DIVISOR` of the block's scale.
template <class Fields, u32 BYTES, u32 VECTOR, u32 DIVISOR, bool SPLIT = false>
struct GridLayout : Layout<256, BYTES, false, SPLIT> {
    // The compiler starts the lookups of all unrolled runs early, and those of eight would spill registers.
    static constexpr u32 UNROLLED_RUNS = 2;

    static DEVICE Words codes(Block b, u32 run, u32 half) {
        constexpr u32 ENTRY_WORDS = VECTOR / 4;
        // Which four of the run's weights are this thread's.
        const u32 own = 4 * half + b.quarter;
        const Words indexes = Fields::indexes(b, run, own / ENTRY_WORDS);
        const Words signs = field(Fields::signs(b, run, own / 2), own % 2 * 4, 15);
        FOR_EACH_ROW(Words, with_signs(__ldg(&GRID[indexes.at[i] * ENTRY_WORDS + own % ENTRY_WORDS]), signs.at[i]));
    }
    static DEVICE Floats scale(Block b, u32 run, u32 half) {
        return b.half(0) * (1.0f / DIVISOR) * to_floats(Fields::sub_scales(b, run, half) << 1, -1);
    }
};

struct IQ2_XXS : GridLayout<IQ2_XXS, 66, 8, 8> {
    static DEVICE Words indexes(Block b, u32 run, u32 vector) { return field(b.word(2 + 8 * run), 8 * vector, 255); }
    static DEVICE Words signs(Block b, u32 run, u32 octet) {
        return with_parity(field(b.word(6 + 8 * run), 7 * octet, 127));
    }
    static DEVICE Words sub_scales(Block b, u32 run, u32) { return field(b.word(6 + 8 * run), 28, 15); }
};

struct IQ2_XS : GridLayout<IQ2_XS, 74, 8, 8, true> {
    static DEVICE Words indexes(Block b, u32 run, u32 vector) { return field(packed(b, 2 + 8 * run, vector, 16), 0, 511); }
    static DEVICE Words signs(Block b, u32 run, u32 octet) {
        return with_parity(field(packed(b, 2 + 8 * run, octet, 16), 9, 127));
    }
    static DEVICE Words sub_scales(Block b, u32 run, u32 half) { return packed(b, 66, 2 * run + half, 4); }
};

struct IQ2_S : GridLayout<IQ2_S, 82, 8, 8, true> {
    static DEVICE Words indexes(Block b, u32 run, u32 vector) {
        return field(b.word(2 + 4 * run), 8 * vector, 255) | field(packed(b, 66, run, 8), 2 * vector, 3) << 8;
    }
    static DEVICE Words signs(Block b, u32 run, u32 octet) { return field(b.word(34 + 4 * run), 8 * octet, 255); }
    static DEVICE Words sub_scales(Block b, u32 run, u32 half) { return packed(b, 74, 2 * run + half, 4); }
};

struct IQ3_XXS : GridLayout<IQ3_XXS, 98, 4, 4> {
    static DEVICE Words indexes(Block b, u32 run, u32 vector) { return packed(b, 2 + 8 * run, vector, 8); }
    static DEVICE Words signs(Block b, u32 run, u32 octet) {
        return with_parity(field(b.word(66 + 4 * run), 7 * octet, 127));
    }
    static DEVICE Words sub_scales(Block b, u32 run, u32) { return field(b.word(66 + 4 * run), 28, 15); }
};

struct IQ3_S : GridLayout<IQ3_S, 110, 4, 1> {
    static DEVICE Words indexes(Block b, u32 run, u32 vector) {
        return packed(b, 2 + 8 * run, vector, 8) | field(packed(b, 66, run, 8), vector, 1) << 8;
    }
    static DEVICE Words signs(Block b, u32 run, u32 octet) { return field(b.word(74 + 4 * run), 8 * octet, 255); }
    static DEVICE Words sub_scales(Block b, u32 run, u32) { return packed(b, 106, run, 4); }
};
