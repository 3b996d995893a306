//! NEON with dot products: Apple's chips, Graviton 2 and later, and most Arm cores since 2018. With
//! i8mm: Apple's M2, Graviton 3 and later.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::ops::{FIRST_BYTES, Simd, dot_each, intrinsics};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Neon<const I8MM: bool>(());

impl<const I8MM: bool> Neon<I8MM> {
    pub fn detect() -> Option<Self> {
        let present = is_aarch64_feature_detected!("dotprod")
            && (!I8MM || is_aarch64_feature_detected!("i8mm"));
        present.then_some(Self(()))
    }

    /// [`Simd::dot`] for two tokens at once, by the instruction that multiplies 2 by 8 by 2 bytes.
    #[inline(always)]
    fn dot_two_tokens(
        self,
        bits: usize,
        codes: &[int32x4_t],
        x: [&[[i8; 4]]; 2],
        biases: [int32x4_t; 2],
    ) -> [int32x4_t; 2] {
        // As in `dot`, centring 8-bit codes stands in for the bias.
        let (biases, centre) =
            if bits == 8 { ([self.splat_int(0); 2], 0x8080_8080_u32) } else { (biases, 0) };
        let centre = self.splat_int(centre as i32);
        // Each sum has two rows of the first token, and the same two of the second.
        let mut sums = self.zip_halves(biases[0], biases[1]);
        for (quad, codes) in codes.as_chunks::<4>().0.iter().enumerate() {
            let [first, second] = [&x[0][4 * quad..], &x[1][4 * quad..]];
            let tokens = self.zip_halves(
                self.load_int(bytemuck::cast_slice(first)),
                self.load_int(bytemuck::cast_slice(second)),
            );
            for half in 0..2 {
                let rows = self.zip_words(
                    self.xor(codes[2 * half], centre),
                    self.xor(codes[2 * half + 1], centre),
                );
                sums[0] = self.add_matrix_product(sums[0], tokens[half], rows[0]);
                sums[1] = self.add_matrix_product(sums[1], tokens[half], rows[1]);
            }
        }
        self.zip_halves(sums[0], sums[1])
    }

    intrinsics! {
        fn zip_words(a: int32x4_t, b: int32x4_t) -> [int32x4_t; 2] { [vzip1q_s32(a, b), vzip2q_s32(a, b)] }
        fn zip_halves(a: int32x4_t, b: int32x4_t) -> [int32x4_t; 2] {
            [vcombine_s32(vget_low_s32(a), vget_low_s32(b)), vcombine_s32(vget_high_s32(a), vget_high_s32(b))]
        }
        fn add_matrix_product(sum: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
            { assert!(I8MM); add_matrix_product(sum, a, b) }
        }
        fn add_products(sum: int32x4_t, codes: [int32x4_t; 4], x: int32x4_t) -> int32x4_t { add_products(sum, codes, x) }
    }
}

/// Adds to each lane the products of its signed bytes in `codes[i]` with those of word `i` of `x`.
/// The intrinsic for this isn't stable.
#[target_feature(enable = "dotprod")]
#[inline]
fn add_products(mut sum: int32x4_t, codes: [int32x4_t; 4], x: int32x4_t) -> int32x4_t {
    // SAFETY: the function's feature has the instruction, which touches only these registers.
    unsafe {
        asm!(
            "sdot {sum:v}.4s, {a:v}.16b, {x:v}.4b[0]",
            "sdot {sum:v}.4s, {b:v}.16b, {x:v}.4b[1]",
            "sdot {sum:v}.4s, {c:v}.16b, {x:v}.4b[2]",
            "sdot {sum:v}.4s, {d:v}.16b, {x:v}.4b[3]",
            sum = inout(vreg) sum,
            a = in(vreg) codes[0],
            b = in(vreg) codes[1],
            c = in(vreg) codes[2],
            d = in(vreg) codes[3],
            x = in(vreg) x,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

/// Adds to lane `2 * i + j` the products of the signed bytes in half `i` of `a` and in half `j` of
/// `b`. The intrinsic for this isn't stable either.
#[target_feature(enable = "i8mm")]
#[inline]
fn add_matrix_product(mut sum: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the function's feature has the instruction, which touches only these registers.
    unsafe {
        asm!(
            "smmla {sum:v}.4s, {a:v}.16b, {b:v}.16b",
            sum = inout(vreg) sum,
            a = in(vreg) a,
            b = in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

impl<const I8MM: bool> Simd for Neon<I8MM> {
    const LANES: usize = 4;
    const HAS_32_REGISTERS: bool = true;
    const HAS_BYTE_DOT: bool = true;
    type F = float32x4_t;
    type I = int32x4_t;

    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        fn neon<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "dotprod,i8mm")]
        fn i8mm<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` proves that these features were detected.
        unsafe { if I8MM { i8mm(body) } else { neon(body) } }
    }

    intrinsics! {
        fn splat(x: f32) -> float32x4_t { vdupq_n_f32(x) }
        fn load(from: &[f32]) -> float32x4_t { vld1q_f32(from[..4].as_ptr()) }
        fn load_f16(from: &[u8]) -> float32x4_t {{
            let halves = vld1_u8(from[..8].as_ptr());
            let floats: float32x4_t;
            asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack));
            floats
        }}
        fn store(x: float32x4_t, to: &mut [f32]) { vst1q_f32(to[..4].as_mut_ptr(), x) }
        fn add(a: float32x4_t, b: float32x4_t) -> float32x4_t { vaddq_f32(a, b) }
        fn sub(a: float32x4_t, b: float32x4_t) -> float32x4_t { vsubq_f32(a, b) }
        fn div(a: float32x4_t, b: float32x4_t) -> float32x4_t { vdivq_f32(a, b) }
        fn max(a: float32x4_t, b: float32x4_t) -> float32x4_t { vmaxq_f32(a, b) }
        fn zero_if_less(x: float32x4_t, a: float32x4_t, b: float32x4_t) -> float32x4_t {
            vreinterpretq_f32_u32(vbicq_u32(vreinterpretq_u32_f32(x), vcltq_f32(a, b)))
        }
        fn mul(a: float32x4_t, b: float32x4_t) -> float32x4_t { vmulq_f32(a, b) }
        fn mul_add(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t { vfmaq_f32(c, a, b) }

        fn splat_int(x: i32) -> int32x4_t { vdupq_n_s32(x) }
        fn load_int(from: &[u8]) -> int32x4_t { vreinterpretq_s32_u8(vld1q_u8(from[..16].as_ptr())) }
        fn load_u8(from: &[u8]) -> int32x4_t {
            vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(
                u32::from_le_bytes(from.as_chunks().0[0]).into(),
            )))))
        }
        fn load_u16(from: &[u8]) -> int32x4_t {
            vreinterpretq_s32_u32(vmovl_u16(vreinterpret_u16_u8(vld1_u8(from[..8].as_ptr()))))
        }
        fn store_int(x: int32x4_t, to: &mut [u8]) { vst1q_u8(to[..16].as_mut_ptr(), vreinterpretq_u8_s32(x)) }
        fn store_u16(x: int32x4_t, to: &mut [u8]) { vst1_u8(to[..8].as_mut_ptr(), vreinterpret_u8_s16(vmovn_s32(x))) }
        fn lookup(table: &[u8; 16], bytes: int32x4_t) -> int32x4_t {
            vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_s32(bytes)))
        }
        fn broadcast_byte(a: int32x4_t, byte: usize) -> int32x4_t {
            vreinterpretq_s32_u8(vqtbl1q_u8(
                vreinterpretq_u8_s32(a),
                vaddq_u8(vld1q_u8(FIRST_BYTES.as_ptr()), vdupq_n_u8(byte as u8)),
            ))
        }
        fn and(a: int32x4_t, b: int32x4_t) -> int32x4_t { vandq_s32(a, b) }
        fn xor(a: int32x4_t, b: int32x4_t) -> int32x4_t { veorq_s32(a, b) }
        fn shl(a: int32x4_t, bits: usize) -> int32x4_t { vshlq_s32(a, vdupq_n_s32(bits as i32)) }
        fn shr(a: int32x4_t, bits: usize) -> int32x4_t {
            vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(a), vdupq_n_s32(-(bits as i32))))
        }
        fn sar(a: int32x4_t, bits: usize) -> int32x4_t { vshlq_s32(a, vdupq_n_s32(-(bits as i32))) }
        fn store_u8(x: int32x4_t, to: &mut [u8]) {{
            let bytes = vmovn_s16(vcombine_s16(vmovn_s32(x), vmovn_s32(x)));
            to[..4].copy_from_slice(&vget_lane_u32::<0>(vreinterpret_u32_s8(bytes)).to_le_bytes())
        }}
        fn unzip(a: int32x4_t, b: int32x4_t) -> [int32x4_t; 2] { [vuzp1q_s32(a, b), vuzp2q_s32(a, b)] }
        fn pair(low: int32x4_t, high: int32x4_t) -> int32x4_t { vsliq_n_s32::<16>(low, high) }
        fn add_int(a: int32x4_t, b: int32x4_t) -> int32x4_t { vaddq_s32(a, b) }
        fn max_int(a: int32x4_t, b: int32x4_t) -> int32x4_t { vmaxq_s32(a, b) }
        fn max_i16(a: int32x4_t, b: int32x4_t) -> int32x4_t {
            vreinterpretq_s32_s16(vmaxq_s16(vreinterpretq_s16_s32(a), vreinterpretq_s16_s32(b)))
        }
        fn dot_i16(a: int32x4_t, b: int32x4_t, sum: int32x4_t) -> int32x4_t {
            vmlal_s16(vmlal_s16(sum, vmovn_s32(a), vmovn_s32(b)), vshrn_n_s32::<16>(a), vshrn_n_s32::<16>(b))
        }
        fn to_bits(a: float32x4_t) -> int32x4_t { vreinterpretq_s32_f32(a) }
        fn sub_int(a: int32x4_t, b: int32x4_t) -> int32x4_t { vsubq_s32(a, b) }
        fn to_float(a: int32x4_t) -> float32x4_t { vcvtq_f32_s32(a) }
        fn float_from_bits(a: int32x4_t) -> float32x4_t { vreinterpretq_f32_s32(a) }
    }

    #[inline(always)]
    fn transpose_words<'a>(self, row: impl Fn(usize) -> &'a [u8]) -> [int32x4_t; 4] {
        let [a, b] = self.zip_words(self.load_int(row(0)), self.load_int(row(2)));
        let [c, d] = self.zip_words(self.load_int(row(1)), self.load_int(row(3)));
        let ([first, second], [third, fourth]) = (self.zip_words(a, c), self.zip_words(b, d));
        [first, second, third, fourth]
    }

    #[inline(always)]
    fn dot(self, bits: usize, codes: &[int32x4_t], x: &[[i8; 4]], bias: int32x4_t) -> int32x4_t {
        // The instruction takes signed bytes. Centring 8-bit codes stands in for the bias.
        let (mut sum, centre) =
            if bits == 8 { (self.splat_int(0), 0x8080_8080_u32) } else { (bias, 0) };
        for (&(mut codes), x) in codes.as_chunks::<4>().0.iter().zip(x.as_chunks::<4>().0) {
            for code in &mut codes {
                *code = self.xor(*code, self.splat_int(centre as i32));
            }
            sum = self.add_products(sum, codes, self.load_int(bytemuck::cast_slice(x)));
        }
        sum
    }

    #[inline(always)]
    fn dot_tile<const TOKENS: usize, const VECTORS: usize>(
        self,
        bits: usize,
        codes: [&[int32x4_t]; VECTORS],
        x: [&[[i8; 4]]; TOKENS],
        mut sums: [[int32x4_t; VECTORS]; TOKENS],
    ) -> [[int32x4_t; VECTORS]; TOKENS] {
        if !I8MM || !TOKENS.is_multiple_of(2) {
            return dot_each(self, bits, codes, x, sums);
        }
        for t in (0..TOKENS / 2).map(|pair| 2 * pair) {
            for v in 0..VECTORS {
                let biases = [sums[t][v], sums[t + 1][v]];
                [sums[t][v], sums[t + 1][v]] =
                    self.dot_two_tokens(bits, codes[v], [x[t], x[t + 1]], biases);
            }
        }
        sums
    }
}
