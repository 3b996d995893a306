//! The vector operations that the kernels are written in, and macros for writing them.

use std::marker::PhantomData;

use half::f16;
use half::slice::HalfFloatSliceExt;

/// Repeats an expression for each index below a constant `count` of at most 8, so that what depends
/// on the index is constant too. A block has at most 8 runs.
macro_rules! unroll {
    ($count:expr, |$index:ident| $body:expr) => { unroll!(@for $count, $index, $body, 0 1 2 3 4 5 6 7) };
    (@for $count:expr, $index:ident, $body:expr, $($number:literal)*) => {
        // `const` keeps the copies that never run from being compiled.
        $(if const { $number < $count } { let $index: usize = $number; $body })*
    };
}
pub(crate) use unroll;

/// Operations on `LANES` 32-bit lanes. Loads and stores panic on a slice that is too short.
///
/// Code generic over this trait must be `#[inline(always)]` all the way up to [`Simd::enable`],
/// closures included, or it is compiled without the instruction set and runs many times slower.
pub(crate) trait Simd: Copy {
    /// Lanes in a vector: a divisor of 16.
    const LANES: usize;
    /// Whether there are 32 vector registers, enough for the matmuls' larger register tiles.
    const HAS_32_REGISTERS: bool;
    /// Whether one instruction adds four products of bytes to each lane. Such an instruction has a
    /// long latency, so a matmul has to keep the sums of several tokens going.
    const HAS_BYTE_DOT: bool;
    /// Whether it has [`Simd::permute_table`], which is faster than [`Simd::gather`].
    const HAS_TABLE_PERMUTE: bool = false;
    type F: Copy;
    type I: Copy;

    /// Runs `body` in a function compiled for this instruction set.
    fn enable<R>(self, body: impl FnOnce() -> R) -> R;

    fn splat(self, x: f32) -> Self::F;
    fn load(self, from: &[f32]) -> Self::F;
    fn load_f16(self, from: &[u8]) -> Self::F;
    fn store(self, x: Self::F, to: &mut [f32]);
    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn sub(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    fn div(self, a: Self::F, b: Self::F) -> Self::F;
    /// The greater of the two. If one is NaN, it may be either.
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    /// `x`, but zero in the lanes where `a < b`.
    fn zero_if_less(self, x: Self::F, a: Self::F, b: Self::F) -> Self::F;
    /// `a * b + c`, rounded once.
    fn mul_add(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;

    fn splat_int(self, x: i32) -> Self::I;
    fn load_int(self, from: &[u8]) -> Self::I;
    /// Zero-extends a byte into each lane.
    fn load_u8(self, from: &[u8]) -> Self::I;
    /// Zero-extends two bytes into each lane.
    fn load_u16(self, from: &[u8]) -> Self::I;
    fn store_int(self, x: Self::I, to: &mut [u8]);
    /// Stores two bytes from each lane, which must be below 2^16.
    fn store_u16(self, x: Self::I, to: &mut [u8]);
    /// Stores the low byte of each lane.
    fn store_u8(self, x: Self::I, to: &mut [u8]);
    /// The even lanes of `a` followed by those of `b`, and the same for the odd lanes.
    fn unzip(self, a: Self::I, b: Self::I) -> [Self::I; 2];
    /// Joins the low 16 bits of each lane of `low` and of `high` into one lane.
    fn pair(self, low: Self::I, high: Self::I) -> Self::I;
    /// Loads four words from `row(lane)` for each lane. Vector `i` of the result has every word
    /// `i`.
    fn transpose_words<'a>(self, row: impl Fn(usize) -> &'a [u8]) -> [Self::I; 4];
    /// Replaces each byte, which must be below 16, with its entry in `table`.
    fn lookup(self, table: &[u8; 16], bytes: Self::I) -> Self::I;
    /// Fills each lane with its `byte`th byte.
    fn broadcast_byte(self, a: Self::I, byte: usize) -> Self::I;
    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn xor(self, a: Self::I, b: Self::I) -> Self::I;
    fn shl(self, a: Self::I, bits: usize) -> Self::I;
    fn shr(self, a: Self::I, bits: usize) -> Self::I;
    /// Shifts right, keeping the sign.
    fn sar(self, a: Self::I, bits: usize) -> Self::I;
    fn add_int(self, a: Self::I, b: Self::I) -> Self::I;
    /// The greater of each two signed 16-bit halves.
    fn max_i16(self, a: Self::I, b: Self::I) -> Self::I;
    fn max_int(self, a: Self::I, b: Self::I) -> Self::I;
    fn sub_int(self, a: Self::I, b: Self::I) -> Self::I;
    fn to_float(self, a: Self::I) -> Self::F;
    fn float_from_bits(self, a: Self::I) -> Self::F;
    fn to_bits(self, a: Self::F) -> Self::I;

    /// In each lane, `sum` plus the two products of the signed 16-bit halves of `a` and `b`.
    fn dot_i16(self, a: Self::I, b: Self::I, sum: Self::I) -> Self::I;

    /// In each lane, the exact `bias + sum(code * x)` over the four bytes of each of `codes`.
    ///
    /// Codes are unsigned and below `1 << bits`; `x` holds no -128. With 8 bits, `bias` must be
    /// `-128 * sum(x)`, which lets an instruction set multiply signed bytes instead.
    fn dot(self, bits: usize, codes: &[Self::I], x: &[[i8; 4]], bias: Self::I) -> Self::I;

    /// [`Simd::dot`] of each vector of rows with each token, onto `biases[token][vector]`.
    #[inline(always)]
    fn dot_tile<const TOKENS: usize, const VECTORS: usize>(
        self,
        bits: usize,
        codes: [&[Self::I]; VECTORS],
        x: [&[[i8; 4]]; TOKENS],
        biases: [[Self::I; VECTORS]; TOKENS],
    ) -> [[Self::I; VECTORS]; TOKENS] {
        if Self::HAS_BYTE_DOT {
            dot_interleaved(self, bits, codes, x, biases)
        } else {
            dot_each(self, bits, codes, x, biases)
        }
    }

    /// The table's entries at the first index of each lane, and those at the second.
    #[inline(always)]
    fn gather<T: WordTable>(self, indexes: &Indexes<T>) -> [Self::I; 2] {
        let mut entries = [[0; 16]; 2];
        for i in 0..2 * Self::LANES {
            // The mask changes no index, and spares the bounds check.
            entries[i % 2][i / 2] = T::WORDS[usize::from(indexes.get()[i]) & (T::WORDS.len() - 1)];
        }
        let [first, second] = &entries;
        [self.load_int(bytemuck::cast_slice(first)), self.load_int(bytemuck::cast_slice(second))]
    }

    /// Replaces each 16-bit half of a lane with its entry in a table of 256, 512 or 1,024 entries,
    /// without a load for each. The bits above an index are ignored.
    fn permute_table(self, _table: &[u16], _indexes: Self::I) -> Self::I {
        unreachable!("the caller checks HAS_TABLE_PERMUTE")
    }

    /// Stores each lane, rounded to the nearest F16.
    #[inline(always)]
    fn store_f16(self, x: Self::F, to: &mut [f16]) {
        let mut lanes = [0.0; 16];
        self.store(x, &mut lanes);
        to[..Self::LANES].convert_from_f32_slice(&lanes[..Self::LANES]);
    }

    /// `(a >> shift) & mask`
    #[inline(always)]
    fn field(self, a: Self::I, shift: usize, mask: i32) -> Self::I {
        self.and(self.shr(a, shift), self.splat_int(mask))
    }

    /// Joins neighbouring lanes: those of `a` give the first half of the result, and those of `b`
    /// the second.
    #[inline(always)]
    fn join_neighbours(
        self,
        a: Self::I,
        b: Self::I,
        join: impl Fn(Self::I, Self::I) -> Self::I,
    ) -> Self::I {
        let [even, odd] = self.unzip(a, b);
        join(even, odd)
    }

    /// Reduces `LANES` vectors at once: lane `i` of the result joins all lanes of `vector(i)`.
    /// Neighbours are joined first, and then neighbouring results.
    #[inline(always)]
    fn reduce_each(
        self,
        mut vector: impl FnMut(usize) -> Self::I,
        join: impl Fn(Self::I, Self::I) -> Self::I + Copy,
    ) -> Self::I {
        let mut level = [self.splat_int(0); 8];
        unroll!(Self::LANES / 2, |i| {
            level[i] = self.join_neighbours(vector(2 * i), vector(2 * i + 1), join);
        });
        for count in [4, 2, 1] {
            for i in 0..if count < Self::LANES / 2 { count } else { 0 } {
                level[i] = self.join_neighbours(level[2 * i], level[2 * i + 1], join);
            }
        }
        level[0]
    }
}

/// A table for [`Simd::gather`]. Its length is a power of two.
pub(crate) trait WordTable {
    const WORDS: &[u32];
}

/// Two indexes for each of up to 8 lanes, all within the table `T`.
///
/// They are in memory, because scalar loads fetch them faster than extractions from a register. A
/// load that closely follows the vector's store has to wait for it, so make them well ahead.
#[repr(align(32))]
pub(crate) struct Indexes<T>([u16; 16], PhantomData<T>);

impl<T: WordTable> Indexes<T> {
    pub const ZERO: Self = Self([0; 16], PhantomData);

    /// Takes an index from each 16-bit half of a lane, and ignores the bits above it.
    #[inline(always)]
    pub fn set<S: Simd>(&mut self, simd: S, indexes: S::I) {
        const { assert!(T::WORDS.len().is_power_of_two() && T::WORDS.len() < 1 << 15) };
        let mask = (T::WORDS.len() as i32 - 1) * 0x0001_0001;
        simd.store_int(simd.field(indexes, 0, mask), bytemuck::cast_slice_mut(&mut self.0));
    }

    /// Lane `i` has those at `2 * i` and `2 * i + 1`.
    #[inline(always)]
    pub(super) fn get(&self) -> &[u16; 16] {
        &self.0
    }
}

/// [`Simd::dot_tile`], one dot product after the other.
#[inline(always)]
pub(super) fn dot_each<S: Simd, const TOKENS: usize, const VECTORS: usize>(
    simd: S,
    bits: usize,
    codes: [&[S::I]; VECTORS],
    x: [&[[i8; 4]]; TOKENS],
    mut sums: [[S::I; VECTORS]; TOKENS],
) -> [[S::I; VECTORS]; TOKENS] {
    for t in 0..TOKENS {
        for v in 0..VECTORS {
            sums[t][v] = simd.dot(bits, codes[v], x[t], sums[t][v]);
        }
    }
    sums
}

/// [`Simd::dot_tile`] by an instruction that adds four products of bytes to a sum. It takes a word
/// of all dot products at a time, so that no instruction waits for the one before it.
#[inline(always)]
fn dot_interleaved<S: Simd, const TOKENS: usize, const VECTORS: usize>(
    simd: S,
    bits: usize,
    codes: [&[S::I]; VECTORS],
    x: [&[[i8; 4]]; TOKENS],
    mut sums: [[S::I; VECTORS]; TOKENS],
) -> [[S::I; VECTORS]; TOKENS] {
    for word in 0..codes[0].len() {
        for t in 0..TOKENS {
            let x = &[x[t][word]];
            for v in 0..VECTORS {
                sums[t][v] = simd.dot(bits, &[codes[v][word]], x, sums[t][v]);
            }
        }
    }
    sums
}

/// The shuffle of 16 bytes that fills each word with its first byte.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) const FIRST_BYTES: [u8; 16] = [0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12];

/// Whether streaming gains from prefetching into the L1 cache. It does on AMD's cores, which alone
/// have SSE4a. On Intel's, each such prefetch would hold one of a few fill buffers until it is done.
#[inline(always)]
pub(crate) fn prefers_l1_prefetch() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("sse4a");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// As [`prefetch`], but into the L1 cache.
#[inline(always)]
pub(crate) fn prefetch_to_l1(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    prefetch(address);
}

/// Asks for the cache line at `address`, which need not exist, in the L2 cache.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch changes nothing, and never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Defines methods that are each one expression of intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($arg:ident: $type:ty),*) $(-> $out:ty)? { $body:expr })*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $type),*) $(-> $out)? {
            // SAFETY: `self` proves that the instructions exist, and every pointer comes from a
            // slice just cut to the length of the access.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use intrinsics;
