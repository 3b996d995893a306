//! NEON with dot products: Apple's chips, Graviton 2 and later, and most Arm cores since 2018.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::ops::{FIRST_BYTES, Simd, intrinsics};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }

    intrinsics! {
        fn zip_words(a: int32x4_t, b: int32x4_t) -> [int32x4_t; 2] { [vzip1q_s32(a, b), vzip2q_s32(a, b)] }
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

impl Simd for Neon {
    const LANES: usize = 4;
    const HAS_32_REGISTERS: bool = true;
    type F = float32x4_t;
    type I = int32x4_t;

    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        fn neon<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` proves that the feature was detected.
        unsafe { neon(body) }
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
}
