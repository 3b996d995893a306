//! AVX2 with FMA and F16C: Intel since Haswell, AMD since Zen. With AVX-VNNI: Intel since Alder
//! Lake, AMD since Zen 5.

use std::arch::asm;
use std::arch::x86_64::*;

use half::f16;

use super::ops::{FIRST_BYTES, Indexes, Simd, WordTable, intrinsics};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2<const VNNI: bool>(());

impl<const VNNI: bool> Avx2<VNNI> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && (!VNNI || is_x86_feature_detected!("avxvnni"));
        present.then_some(Self(()))
    }

    intrinsics! {
        fn joined(low: &[u8], high: &[u8]) -> __m256i {
            _mm256_loadu2_m128i(high[..16].as_ptr().cast(), low[..16].as_ptr().cast())
        }
        fn zip_words(a: __m256i, b: __m256i) -> [__m256i; 2] { [_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b)] }
        fn add_quads(sum: __m256i, unsigned: __m256i, signed: __m256i) -> __m256i {
            { assert!(VNNI); _mm256_dpbusd_avx_epi32(sum, unsigned, signed) }
        }
        // Sums of two neighbouring products, in 16 bits.
        fn pairs(unsigned: __m256i, signed: __m256i) -> __m256i { _mm256_maddubs_epi16(unsigned, signed) }
        fn add_pairs(a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi16(a, b) }
        fn widen_onto(sum: __m256i, pairs: __m256i) -> __m256i {
            _mm256_add_epi32(sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
        }
        fn signed_pairs(a: __m256i, b: __m256i) -> __m256i {
            _mm256_maddubs_epi16(_mm256_abs_epi8(a), _mm256_sign_epi8(b, a))
        }
    }
}

/// `vpdpwssd`, which LLVM would split into two instructions if it were given the intrinsic.
#[target_feature(enable = "avx2,avxvnni")]
#[inline]
fn add_word_pairs(mut sum: __m256i, a: __m256i, b: __m256i) -> __m256i {
    // SAFETY: the function's features have the instruction, which touches only these registers.
    unsafe {
        asm!(
            "{{vex}} vpdpwssd {sum}, {a}, {b}",
            sum = inout(ymm_reg) sum,
            a = in(ymm_reg) a,
            b = in(ymm_reg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

/// The table's entry at the first or second (`WHICH`) index of each lane.
///
/// A broadcast needs only a load port, and a blend runs on any vector port. From intrinsics, LLVM
/// would make extractions and insertions, which all wait for the shuffle port.
#[target_feature(enable = "avx2")]
#[inline]
fn load_entries<T: WordTable, const WHICH: usize>(indexes: &Indexes<T>) -> __m256i {
    const { assert!(WHICH < 2) };
    let entries;
    // SAFETY: the function's feature has the instructions. They read only the indexes and the
    // entries at those, which `Indexes` keeps within the table.
    unsafe {
        asm!(
            "movzx {index:e}, word ptr [{indexes} + 2 * {which}]",
            "vpbroadcastd {entries}, dword ptr [{table} + 4 * {index}]",
            ".irp lane, 1, 2, 3, 4, 5, 6, 7",
            r"movzx {index:e}, word ptr [{indexes} + 2 * {which} + 4 * \lane]",
            "vpbroadcastd {entry}, dword ptr [{table} + 4 * {index}]",
            r"vpblendd {entries}, {entries}, {entry}, 1 << \lane",
            ".endr",
            table = in(reg) T::WORDS.as_ptr(),
            indexes = in(reg) indexes.get(),
            which = const WHICH,
            index = out(reg) _,
            entry = out(ymm_reg) _,
            entries = out(ymm_reg) entries,
            options(pure, readonly, nostack, preserves_flags),
        );
    }
    entries
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    const LANES: usize = 8;
    const HAS_32_REGISTERS: bool = false;
    const HAS_BYTE_DOT: bool = VNNI;
    type F = __m256;
    type I = __m256i;

    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn avx2<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn avxvnni<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` proves that these features were detected.
        unsafe { if VNNI { avxvnni(body) } else { avx2(body) } }
    }

    intrinsics! {
        fn splat(x: f32) -> __m256 { _mm256_set1_ps(x) }
        fn load(from: &[f32]) -> __m256 { _mm256_loadu_ps(from[..8].as_ptr()) }
        fn load_f16(from: &[u8]) -> __m256 { _mm256_cvtph_ps(_mm_loadu_si128(from[..16].as_ptr().cast())) }
        fn store(x: __m256, to: &mut [f32]) { _mm256_storeu_ps(to[..8].as_mut_ptr(), x) }
        fn store_f16(x: __m256, to: &mut [f16]) {
            _mm_storeu_si128(to[..8].as_mut_ptr().cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x))
        }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn sub(a: __m256, b: __m256) -> __m256 { _mm256_sub_ps(a, b) }
        fn div(a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
        fn max(a: __m256, b: __m256) -> __m256 { _mm256_max_ps(a, b) }
        fn zero_if_less(x: __m256, a: __m256, b: __m256) -> __m256 { _mm256_andnot_ps(_mm256_cmp_ps::<_CMP_LT_OQ>(a, b), x) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }

        fn splat_int(x: i32) -> __m256i { _mm256_set1_epi32(x) }
        fn load_int(from: &[u8]) -> __m256i { _mm256_loadu_si256(from[..32].as_ptr().cast()) }
        fn load_u8(from: &[u8]) -> __m256i { _mm256_cvtepu8_epi32(_mm_loadl_epi64(from[..8].as_ptr().cast())) }
        fn load_u16(from: &[u8]) -> __m256i { _mm256_cvtepu16_epi32(_mm_loadu_si128(from[..16].as_ptr().cast())) }
        fn store_int(x: __m256i, to: &mut [u8]) { _mm256_storeu_si256(to[..32].as_mut_ptr().cast(), x) }
        fn store_u16(x: __m256i, to: &mut [u8]) {
            _mm_storeu_si128(to[..16].as_mut_ptr().cast(),
                _mm_packus_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256::<1>(x)))
        }
        fn lookup(table: &[u8; 16], bytes: __m256i) -> __m256i { _mm256_shuffle_epi8(bytemuck::cast([*table; 2]), bytes) }
        fn broadcast_byte(a: __m256i, byte: usize) -> __m256i {
            _mm256_shuffle_epi8(a, _mm256_add_epi8(bytemuck::cast([FIRST_BYTES; 2]), _mm256_set1_epi8(byte as i8)))
        }
        fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn xor(a: __m256i, b: __m256i) -> __m256i { _mm256_xor_si256(a, b) }
        fn shl(a: __m256i, bits: usize) -> __m256i { _mm256_sllv_epi32(a, _mm256_set1_epi32(bits as i32)) }
        fn shr(a: __m256i, bits: usize) -> __m256i { _mm256_srlv_epi32(a, _mm256_set1_epi32(bits as i32)) }
        fn sar(a: __m256i, bits: usize) -> __m256i { _mm256_srav_epi32(a, _mm256_set1_epi32(bits as i32)) }
        fn store_u8(x: __m256i, to: &mut [u8]) {{
            let firsts = _mm256_shuffle_epi8(x, _mm256_set1_epi32(0x0c08_0400));
            let joined = _mm_unpacklo_epi32(_mm256_castsi256_si128(firsts), _mm256_extracti128_si256::<1>(firsts));
            _mm_storel_epi64(to[..8].as_mut_ptr().cast(), joined)
        }}
        fn unzip(a: __m256i, b: __m256i) -> [__m256i; 2] {{
            // The shuffle works within halves, which the permutation then puts in order.
            let (a, b) = (_mm256_castsi256_ps(a), _mm256_castsi256_ps(b));
            [
                _mm256_permute4x64_epi64::<0xd8>(_mm256_castps_si256(_mm256_shuffle_ps::<0x88>(a, b))),
                _mm256_permute4x64_epi64::<0xd8>(_mm256_castps_si256(_mm256_shuffle_ps::<0xdd>(a, b))),
            ]
        }}
        fn pair(low: __m256i, high: __m256i) -> __m256i { _mm256_blend_epi16::<0xaa>(low, _mm256_slli_epi32::<16>(high)) }
        fn add_int(a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi32(a, b) }
        fn max_int(a: __m256i, b: __m256i) -> __m256i { _mm256_max_epi32(a, b) }
        fn max_i16(a: __m256i, b: __m256i) -> __m256i { _mm256_max_epi16(a, b) }
        fn dot_i16(a: __m256i, b: __m256i, sum: __m256i) -> __m256i {
            if VNNI { add_word_pairs(sum, a, b) } else { _mm256_add_epi32(sum, _mm256_madd_epi16(a, b)) }
        }
        fn to_bits(a: __m256) -> __m256i { _mm256_castps_si256(a) }
        fn sub_int(a: __m256i, b: __m256i) -> __m256i { _mm256_sub_epi32(a, b) }
        fn to_float(a: __m256i) -> __m256 { _mm256_cvtepi32_ps(a) }
        fn float_from_bits(a: __m256i) -> __m256 { _mm256_castsi256_ps(a) }
    }

    /// The gather instruction is slow on AMD's cores, on Intel's efficiency cores, and on those
    /// that mitigate Downfall, so this takes a load for each index.
    #[inline(always)]
    fn gather<T: WordTable>(self, indexes: &Indexes<T>) -> [__m256i; 2] {
        // SAFETY: `self` proves that the instructions exist.
        unsafe { [load_entries::<T, 0>(indexes), load_entries::<T, 1>(indexes)] }
    }

    #[inline(always)]
    fn transpose_words<'a>(self, row: impl Fn(usize) -> &'a [u8]) -> [__m256i; 4] {
        let mut rows = [self.splat_int(0); 4];
        for (i, rows) in rows.iter_mut().enumerate() {
            *rows = self.joined(row(i), row(i + 4));
        }
        let ([a, b], [c, d]) = (self.zip_words(rows[0], rows[2]), self.zip_words(rows[1], rows[3]));
        let ([first, second], [third, fourth]) = (self.zip_words(a, c), self.zip_words(b, d));
        [first, second, third, fourth]
    }

    #[inline(always)]
    fn dot(self, bits: usize, codes: &[__m256i], x: &[[i8; 4]], bias: __m256i) -> __m256i {
        let x: &[[i8; 4]] = &x[..codes.len()];
        if VNNI {
            let mut sum = bias;
            for (&codes, &x) in codes.iter().zip(x) {
                sum = self.add_quads(sum, codes, self.splat_int(bytemuck::cast(x)));
            }
            return sum;
        } else if bits == 8 {
            // 2 * 255 * 127 would saturate 16 bits, but 2 * 128 * 127 doesn't: centre the codes,
            // which stands in for the bias, and move their signs onto `x`.
            let mut sum = self.splat_int(0);
            for (&codes, &x) in codes.iter().zip(x) {
                let centred = self.xor(codes, self.splat_int(0x8080_8080_u32 as i32));
                let pairs = self.signed_pairs(centred, self.splat_int(bytemuck::cast(x)));
                sum = self.widen_onto(sum, pairs);
            }
            return sum;
        }
        // 16 bits hold 8 pair sums of 4-bit codes, 4 of 5-bit codes and 2 of 6-bit codes.
        let max_pair_sums = 128 >> bits;
        let (mut sum, mut pairs) = (bias, self.splat_int(0));
        for i in 0..codes.len() {
            pairs =
                self.add_pairs(pairs, self.pairs(codes[i], self.splat_int(bytemuck::cast(x[i]))));
            if (i + 1) % max_pair_sums == 0 || i + 1 == codes.len() {
                sum = self.widen_onto(sum, pairs);
                pairs = self.splat_int(0);
            }
        }
        sum
    }
}
