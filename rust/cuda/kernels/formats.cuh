// Unpacks the block formats, whose layouts rust/kernels/src/format describes.
//
// Weights lie in the CPU's panels: each word of a row is followed by the same word of the other 31
// rows. A thread takes four neighbouring rows, so that every load is 16 bytes and a warp's are
// consecutive. Of each half of a run of 32 weights it takes four, as a tensor-core fragment does.
//
// A format's weight is `scale * code + offset`. It says:
//
//   WEIGHTS, BYTES   the size of a block
//   SPLIT            whether the halves of a run have scales of their own
//   OFFSET           whether there are offsets
//   codes, scale and offset (block, run, half), where codes are signed bytes
#pragma once

#include "common.cuh"

#define FOR_EACH_ROW(Result, expression)                    \
    Result result;                                          \
    UNROLL for (int i = 0; i < 4; ++i) result.at[i] = expression; \
    return result

DEVICE Words operator|(Words a, Words b) { FOR_EACH_ROW(Words, a.at[i] | b.at[i]); }
DEVICE Words operator<<(Words a, u32 bits) { FOR_EACH_ROW(Words, a.at[i] << bits); }
DEVICE Words operator*(Words a, u32 factor) { FOR_EACH_ROW(Words, a.at[i] * factor); }
DEVICE Floats operator*(Floats a, Floats b) { FOR_EACH_ROW(Floats, a.at[i] * b.at[i]); }
DEVICE Floats operator*(Floats a, float factor) { FOR_EACH_ROW(Floats, a.at[i] * factor); }
DEVICE Words field(Words a, u32 shift, u32 mask) { FOR_EACH_ROW(Words, a.at[i] >> shift & mask); }
DEVICE Floats to_floats(Words a, int zero = 0) { FOR_EACH_ROW(Floats, float(int(a.at[i]) - zero)); }
DEVICE Floats signed_bytes(Words a, u32 index) { FOR_EACH_ROW(Floats, signed_byte(a.at[i], index)); }

constexpr u32 EACH_BYTE = 0x01010101;

// Subtracts `zero` from each byte, all of which are below 128 + zero.
DEVICE Words centered(Words a, u32 zero) {
    FOR_EACH_ROW(Words, (a.at[i] + (128 - zero) * EACH_BYTE) ^ 128 * EACH_BYTE);
}

// Replaces each byte, which is below 16, with that byte of a table.
DEVICE u32 look_up(u32 bytes, u64 first_eight, u64 last_eight) {
    const u32 nibbles = __byte_perm(bytes | bytes >> 4, 0, 0x4420);
    const u32 first = __byte_perm(u32(first_eight), u32(first_eight >> 32), nibbles & 0x7777);
    const u32 last = __byte_perm(u32(last_eight), u32(last_eight >> 32), nibbles & 0x7777);
    return __byte_perm(first, last, 0x3210 | (nibbles & 0x8888) >> 1);
}

DEVICE Words look_up(Words a, u64 first_eight, u64 last_eight) {
    FOR_EACH_ROW(Words, look_up(a.at[i], first_eight, last_eight));
}

// One block of four rows, addressed by the block's byte offsets in a file.
struct Block {
    const u8* interleaved;
    u32 first_row;
    // Which four of each 16 codes are this thread's.
    u32 quarter;

    DEVICE Words word(u32 offset) const { return load_words<4>(interleaved + offset * PANEL + 4 * first_row); }
    DEVICE Floats half(u32 offset) const { return load_halves(interleaved + offset * PANEL + 2 * first_row); }

    DEVICE Words byte(u32 offset) const {
        const u32 bytes = load_words<1>(interleaved + offset * PANEL + first_row).at[0];
        FOR_EACH_ROW(Words, bytes >> 8 * i & 255);
    }

    // A field of `bits` bits in each of this thread's four of the 16 bytes at `offset`.
    DEVICE Words own(u32 offset, u32 shift, u32 bits) const {
        return field(word(offset + 4 * quarter), shift, ((1 << bits) - 1) * EACH_BYTE);
    }

    // Codes in 16 bytes, whose low nibbles are the first half of a run.
    DEVICE Words nibbles(u32 offset, u32 half) const { return own(offset, 4 * half, 4); }

    // The same, after a word with each code's fifth bit.
    DEVICE Words five_bits(u32 offset, u32 half) const {
        const Words four_bits = field(word(offset), 16 * half + 4 * quarter, 15);
        // The multiplication moves bit i to bit 8i.
        return nibbles(offset + 4, half) | field(four_bits * 0x00204081, 0, EACH_BYTE) << 4;
    }

    // The 2-bit codes of Q2_K, which other K formats have too.
    DEVICE Words two_bits(u32 offset, u32 run, u32 half) const {
        return own(offset + run / 4 * 32 + 16 * half, run % 4 * 2, 2);
    }
};

template <u32 BLOCK_WEIGHTS, u32 BLOCK_BYTES, bool HAS_OFFSET = false, bool IS_SPLIT = false>
struct Layout {
    static constexpr u32 WEIGHTS = BLOCK_WEIGHTS, BYTES = BLOCK_BYTES;
    static constexpr bool OFFSET = HAS_OFFSET, SPLIT = IS_SPLIT;
    // The runs of a block that a matmul unrolls at a time, if not all.
    static constexpr u32 UNROLLED_RUNS = 0;
    static DEVICE Floats scale(Block b, u32, u32) { return b.half(0); }
    static DEVICE Floats offset(Block b, u32, u32) { return b.half(2); }
};

struct Q8_0 : Layout<32, 34> {
    static DEVICE Words codes(Block b, u32, u32 half) { return b.own(2 + 16 * half, 0, 8); }
};

struct Q4_0 : Layout<32, 18> {
    static DEVICE Words codes(Block b, u32, u32 half) { return centered(b.nibbles(2, half), 8); }
};

struct Q4_1 : Layout<32, 20, true> {
    static DEVICE Words codes(Block b, u32, u32 half) { return b.nibbles(4, half); }
};

struct Q5_0 : Layout<32, 22> {
    static DEVICE Words codes(Block b, u32, u32 half) { return centered(b.five_bits(2, half), 16); }
};

struct Q5_1 : Layout<32, 24, true> {
    static DEVICE Words codes(Block b, u32, u32 half) { return b.five_bits(4, half); }
};

struct MXFP4 : Layout<32, 17> {
    // Twice each E2M1 value.
    static DEVICE Words codes(Block b, u32, u32 half) {
        return look_up(b.nibbles(1, half), 0x0c08060403020100, 0xf4f8fafcfdfeff00);
    }
    static DEVICE Floats scale(Block b, u32, u32) { return as_floats(b.byte(0) << 23) * 0.5f; }
};

DEVICE Words iq4_levels(Words nibbles) { return look_up(nibbles, 0xf6eaddcfbfad9881, 0x7159453526190d01); }

struct IQ4_NL : Layout<32, 18> {
    static DEVICE Words codes(Block b, u32, u32 half) { return iq4_levels(b.nibbles(2, half)); }
};

struct IQ4_XS : Layout<256, 136> {
    static DEVICE Words codes(Block b, u32 run, u32 half) { return iq4_levels(b.nibbles(8 + 16 * run, half)); }
    static DEVICE Floats scale(Block b, u32 run, u32) {
        const Words high = field(b.byte(2 + run / 4), run % 4 * 2, 3);
        return b.half(0) * to_floats(field(b.word(4), 4 * run, 15) | high << 4, 32);
    }
};

struct Q2_K : Layout<256, 84, true, true> {
    static DEVICE Floats nibble(Block b, u32 run, u32 half, u32 which) {
        return to_floats(field(b.word(run / 2 * 4), run % 2 * 16 + 8 * half + 4 * which, 15));
    }
    static DEVICE Words codes(Block b, u32 run, u32 half) { return b.two_bits(16, run, half); }
    static DEVICE Floats scale(Block b, u32 run, u32 half) { return b.half(80) * nibble(b, run, half, 0); }
    static DEVICE Floats offset(Block b, u32 run, u32 half) { return b.half(82) * -1.0f * nibble(b, run, half, 1); }
};

struct Q3_K : Layout<256, 110, false, true> {
    static DEVICE Words codes(Block b, u32 run, u32 half) {
        return centered(b.two_bits(32, run, half) | b.own(16 * half, run, 1) << 2, 4);
    }
    static DEVICE Floats scale(Block b, u32 run, u32 half) {
        const u32 group = 2 * run + half, byte = group % 4 * 8;
        const Words low = field(b.word(96 + group % 8 / 4 * 4), byte + group / 8 * 4, 15);
        const Words high = field(b.word(104), byte + group / 4 * 2, 3);
        return b.half(108) * to_floats(low | high << 4, 32);
    }
};

// The scales and mins that Q4_K and Q5_K have in common.
template <u32 BYTES>
struct SixBitScales : Layout<256, BYTES, true> {
    // A run's sub-scale for a `which` of 0, and its sub-min for 1.
    static DEVICE Floats six_bits(Block b, u32 run, u32 which) {
        const u32 byte = run % 4 * 8;
        const Words word = b.word(4 + 4 * which);
        if (run < 4) return to_floats(field(word, byte, 63));
        return to_floats(field(word, byte + 2, 48) | field(b.word(12), byte + 4 * which, 15));
    }
    static DEVICE Words low_bits(Block b, u32 offset, u32 run, u32 half) {
        return b.own(offset + run / 2 * 32 + 16 * half, run % 2 * 4, 4);
    }
    static DEVICE Floats scale(Block b, u32 run, u32) { return b.half(0) * six_bits(b, run, 0); }
    static DEVICE Floats offset(Block b, u32 run, u32) { return b.half(2) * six_bits(b, run, 1) * -1.0f; }
};

struct Q4_K : SixBitScales<144> {
    static DEVICE Words codes(Block b, u32 run, u32 half) { return low_bits(b, 16, run, half); }
};

struct Q5_K : SixBitScales<176> {
    static DEVICE Words codes(Block b, u32 run, u32 half) {
        return low_bits(b, 48, run, half) | b.own(16 + 16 * half, run, 1) << 4;
    }
};

struct Q6_K : Layout<256, 210, false, true> {
    static DEVICE Words codes(Block b, u32 run, u32 half) {
        const Words low = b.own(run / 4 * 64 + run % 2 * 32 + 16 * half, run % 4 / 2 * 4, 4);
        return centered(low | b.two_bits(128, run, half) << 4, 32);
    }
    static DEVICE Floats scale(Block b, u32 run, u32 half) {
        const u32 group = 2 * run + half;
        return b.half(208) * signed_bytes(b.word(192 + group / 4 * 4), group % 4);
    }
};
