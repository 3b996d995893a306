//! AVX-512: with VNNI, Intel since Cascade Lake and AMD since Zen 4; without it, Skylake. BF16 dot
//! products came with Cooper Lake and Zen 4.

use std::arch::asm;
use std::arch::x86_64::*;

use half::f16;

use super::ops::{FIRST_BYTES, Simd, intrinsics, unroll};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512<const VNNI: bool>(());

impl<const VNNI: bool> Avx512<VNNI> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && (!VNNI || is_x86_feature_detected!("avx512vnni"));
        present.then_some(Self(()))
    }

    intrinsics! {
        fn joined(low: &[u8], high: &[u8]) -> __m256i {
            _mm256_loadu2_m128i(high[..16].as_ptr().cast(), low[..16].as_ptr().cast())
        }
        fn doubled(low: __m256i, high: __m256i) -> __m512i { _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high) }
        fn zip_words(a: __m512i, b: __m512i) -> [__m512i; 2] { [_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b)] }
        fn add_quads(sum: __m512i, unsigned: __m512i, signed: __m512i) -> __m512i {
            { assert!(VNNI); _mm512_dpbusd_epi32(sum, unsigned, signed) }
        }
        fn has_bit(halves: __m512i, bit: usize) -> __mmask32 { _mm512_test_epi16_mask(halves, _mm512_set1_epi16(1 << bit)) }
        fn select(mask: __mmask32, unset: __m512i, set: __m512i) -> __m512i { _mm512_mask_blend_epi16(mask, unset, set) }
        // Replaces the 16-bit indexes in `mask` with their entries among the first 64 of `table`.
        fn permute_64(table: &[u16], indexes: __m512i, mask: __mmask32) -> __m512i {{
            let [low, high] = table[..64].as_ptr().cast::<[__m512i; 2]>().read_unaligned();
            _mm512_mask2_permutex2var_epi16(low, indexes, mask, high)
        }}
        // Sums of two neighbouring products, in 16 bits.
        fn add_pairs(sum: __m512i, unsigned: __m512i, signed: __m512i) -> __m512i {
            _mm512_add_epi16(sum, _mm512_maddubs_epi16(unsigned, signed))
        }
        fn widen_onto(sum: __m512i, pairs: __m512i, factor: i16) -> __m512i {
            _mm512_add_epi32(sum, _mm512_madd_epi16(pairs, _mm512_set1_epi16(factor)))
        }
    }

    /// [`Simd::dot`] without VNNI.
    #[inline(always)]
    fn dot_by_pairs(self, bits: usize, codes: &[__m512i], x: &[[i8; 4]], bias: __m512i) -> __m512i {
        // 16 bits hold 8 pair sums of 4-bit codes, 4 of 5-bit codes and 2 of 6-bit codes. They hold
        // none of 8-bit codes, which are therefore taken a nibble at a time.
        let max_pair_sums = if bits == 8 { 8 } else { 128 >> bits };
        let (mut sum, [mut low, mut high]) = (bias, [self.splat_int(0); 2]);
        for (i, (&word, &x)) in codes.iter().zip(x).enumerate() {
            let x = self.splat_int(bytemuck::cast(x));
            if bits == 8 {
                low = self.add_pairs(low, self.field(word, 0, 0x0f0f_0f0f), x);
                high = self.add_pairs(high, self.field(word, 4, 0x0f0f_0f0f), x);
            } else {
                low = self.add_pairs(low, word, x);
            }
            if (i + 1) % max_pair_sums == 0 || i + 1 == codes.len() {
                sum = self.widen_onto(sum, low, 1);
                low = self.splat_int(0);
            }
        }
        if bits == 8 { self.widen_onto(sum, high, 16) } else { sum }
    }
}

/// `vpdpwssd`. Given the intrinsic, LLVM splits it into two instructions, to shorten a latency that
/// the kernels hide anyway.
#[target_feature(enable = "avx512f,avx512vnni")]
#[inline]
fn add_word_pairs(mut sum: __m512i, a: __m512i, b: __m512i) -> __m512i {
    // SAFETY: the function's features have the instruction, which touches only these registers.
    unsafe {
        asm!(
            "vpdpwssd {sum}, {a}, {b}",
            sum = inout(zmm_reg) sum,
            a = in(zmm_reg) a,
            b = in(zmm_reg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

impl<const VNNI: bool> Simd for Avx512<VNNI> {
    const LANES: usize = 16;
    const HAS_32_REGISTERS: bool = true;
    const HAS_BYTE_DOT: bool = VNNI;
    const HAS_TABLE_PERMUTE: bool = true;
    type F = __m512;
    type I = __m512i;

    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn avx512<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn avx512bw<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` proves that these features were detected.
        unsafe { if VNNI { avx512(body) } else { avx512bw(body) } }
    }

    intrinsics! {
        fn splat(x: f32) -> __m512 { _mm512_set1_ps(x) }
        fn load(from: &[f32]) -> __m512 { _mm512_loadu_ps(from[..16].as_ptr()) }
        fn load_f16(from: &[u8]) -> __m512 { _mm512_cvtph_ps(_mm256_loadu_si256(from[..32].as_ptr().cast())) }
        fn store(x: __m512, to: &mut [f32]) { _mm512_storeu_ps(to[..16].as_mut_ptr(), x) }
        fn store_f16(x: __m512, to: &mut [f16]) {
            _mm256_storeu_si256(to[..16].as_mut_ptr().cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x))
        }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn zero_if_less(x: __m512, a: __m512, b: __m512) -> __m512 { _mm512_maskz_mov_ps(_mm512_cmp_ps_mask::<_CMP_NLT_UQ>(a, b), x) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }

        fn splat_int(x: i32) -> __m512i { _mm512_set1_epi32(x) }
        fn load_int(from: &[u8]) -> __m512i { _mm512_loadu_si512(from[..64].as_ptr().cast()) }
        fn load_u8(from: &[u8]) -> __m512i { _mm512_cvtepu8_epi32(_mm_loadu_si128(from[..16].as_ptr().cast())) }
        fn load_u16(from: &[u8]) -> __m512i { _mm512_cvtepu16_epi32(_mm256_loadu_si256(from[..32].as_ptr().cast())) }
        fn store_int(x: __m512i, to: &mut [u8]) { _mm512_storeu_si512(to[..64].as_mut_ptr().cast(), x) }
        fn store_u16(x: __m512i, to: &mut [u8]) {
            _mm256_storeu_si256(to[..32].as_mut_ptr().cast(), _mm512_cvtepi32_epi16(x))
        }
        fn lookup(table: &[u8; 16], bytes: __m512i) -> __m512i { _mm512_shuffle_epi8(bytemuck::cast([*table; 4]), bytes) }
        fn broadcast_byte(a: __m512i, byte: usize) -> __m512i {
            _mm512_shuffle_epi8(a, _mm512_add_epi8(bytemuck::cast([FIRST_BYTES; 4]), _mm512_set1_epi8(byte as i8)))
        }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn shl(a: __m512i, bits: usize) -> __m512i { _mm512_sllv_epi32(a, _mm512_set1_epi32(bits as i32)) }
        fn shr(a: __m512i, bits: usize) -> __m512i { _mm512_srlv_epi32(a, _mm512_set1_epi32(bits as i32)) }
        fn sar(a: __m512i, bits: usize) -> __m512i { _mm512_srav_epi32(a, _mm512_set1_epi32(bits as i32)) }
        fn store_u8(x: __m512i, to: &mut [u8]) { _mm_storeu_si128(to[..16].as_mut_ptr().cast(), _mm512_cvtepi32_epi8(x)) }
        fn unzip(a: __m512i, b: __m512i) -> [__m512i; 2] {{
            let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            let odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
            [_mm512_permutex2var_epi32(a, even, b), _mm512_permutex2var_epi32(a, odd, b)]
        }}
        fn pair(low: __m512i, high: __m512i) -> __m512i {{
            // One instruction: the upper two bytes of each lane come from the lower two of `high`.
            let lower_bytes = _mm512_add_epi8(bytemuck::cast([FIRST_BYTES; 4]), _mm512_set1_epi32(0x0100_0000));
            _mm512_mask_shuffle_epi8(low, 0xcccc_cccc_cccc_cccc, high, lower_bytes)
        }}
        fn add_int(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn max_int(a: __m512i, b: __m512i) -> __m512i { _mm512_max_epi32(a, b) }
        fn max_i16(a: __m512i, b: __m512i) -> __m512i { _mm512_max_epi16(a, b) }
        fn dot_i16(a: __m512i, b: __m512i, sum: __m512i) -> __m512i {
            if VNNI { add_word_pairs(sum, a, b) } else { _mm512_add_epi32(sum, _mm512_madd_epi16(a, b)) }
        }
        fn to_bits(a: __m512) -> __m512i { _mm512_castps_si512(a) }
        fn sub_int(a: __m512i, b: __m512i) -> __m512i { _mm512_sub_epi32(a, b) }
        fn to_float(a: __m512i) -> __m512 { _mm512_cvtepi32_ps(a) }
        fn float_from_bits(a: __m512i) -> __m512 { _mm512_castsi512_ps(a) }
    }

    /// Permutations search the whole table, and still take far less time than a load for each index.
    #[inline(always)]
    fn permute_table(self, table: &[u16], indexes: __m512i) -> __m512i {
        let (parts, is_upper) = (table.len() / 128, self.has_bit(indexes, 6));
        let mut found = [indexes; 8];
        unroll!(8, |part| if part < parts {
            let lower = self.permute_64(&table[128 * part..], indexes, !is_upper);
            found[part] = self.permute_64(&table[128 * part + 64..], lower, is_upper);
        });
        // Each further bit of the indexes chooses between neighbouring candidates.
        unroll!(3, |step| {
            let is_odd = self.has_bit(indexes, 7 + step);
            for i in 0..parts >> (step + 1) {
                found[i] = self.select(is_odd, found[2 * i], found[2 * i + 1]);
            }
        });
        found[0]
    }

    #[inline(always)]
    fn transpose_words<'a>(self, row: impl Fn(usize) -> &'a [u8]) -> [__m512i; 4] {
        let mut rows = [self.splat_int(0); 4];
        for (i, rows) in rows.iter_mut().enumerate() {
            *rows =
                self.doubled(self.joined(row(i), row(i + 4)), self.joined(row(i + 8), row(i + 12)));
        }
        let ([a, b], [c, d]) = (self.zip_words(rows[0], rows[2]), self.zip_words(rows[1], rows[3]));
        let ([first, second], [third, fourth]) = (self.zip_words(a, c), self.zip_words(b, d));
        [first, second, third, fourth]
    }

    #[inline(always)]
    fn dot(self, bits: usize, codes: &[__m512i], x: &[[i8; 4]], bias: __m512i) -> __m512i {
        if !VNNI {
            return self.dot_by_pairs(bits, codes, x, bias);
        }
        let mut sum = bias;
        for (&codes, &x) in codes.iter().zip(x) {
            sum = self.add_quads(sum, codes, self.splat_int(bytemuck::cast(x)));
        }
        sum
    }
}

/// AVX-512 with VNNI and BF16. Only the BF16 matmul is compiled for it, and all else for `vectors`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512Bf16 {
    pub vectors: Avx512<true>,
    proof: (),
}

impl Avx512Bf16 {
    pub fn detect() -> Option<Self> {
        let vectors = Avx512::detect()?;
        is_x86_feature_detected!("avx512bf16").then_some(Self { vectors, proof: () })
    }

    /// As [`Simd::enable`].
    #[inline(always)]
    pub fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16")]
        fn avx512bf16<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        let () = self.proof;
        // SAFETY: `self` proves that these features were detected.
        unsafe { avx512bf16(body) }
    }

    /// In each lane, two fused multiply-adds onto `sum`: of the high BF16 halves of `a` and `b`, and
    /// then of the low ones. Subnormal inputs and results count as zero.
    #[inline(always)]
    pub fn dot(self, a: __m512, b: __m512, sum: __m512) -> __m512 {
        use std::mem::transmute;
        // SAFETY: `self` proves that the instruction exists, and any bits are valid in both types.
        unsafe {
            _mm512_dpbf16_ps(
                sum,
                transmute::<__m512, __m512bh>(a),
                transmute::<__m512, __m512bh>(b),
            )
        }
    }
}
