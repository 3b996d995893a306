//! Plain Rust: the definition of every operation, and the kernels of machines without a better set.

use std::array::from_fn;

use half::f16;

use super::ops::Simd;

const LANES: usize = 4;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Scalar;

macro_rules! lanewise {
    ($(fn $name:ident($($arg:ident: $type:ty),*) -> $out:ty { |$lane:pat_param| $body:expr })*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $type),*) -> $out {
            from_fn(|$lane| $body)
        }
    )*};
}

/// The signed low half of a lane.
#[inline(always)]
fn low(lane: i32) -> i32 {
    (lane as i16).into()
}

impl Simd for Scalar {
    const LANES: usize = LANES;
    const HAS_32_REGISTERS: bool = false;
    const HAS_BYTE_DOT: bool = false;
    type F = [f32; LANES];
    type I = [i32; LANES];

    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    lanewise! {
        fn splat(x: f32) -> Self::F { |_| x }
        fn load(from: &[f32]) -> Self::F { |i| from[i] }
        fn load_f16(from: &[u8]) -> Self::F { |i| f16::from_le_bytes(from.as_chunks().0[i]).to_f32() }
        fn add(a: Self::F, b: Self::F) -> Self::F { |i| a[i] + b[i] }
        fn sub(a: Self::F, b: Self::F) -> Self::F { |i| a[i] - b[i] }
        fn div(a: Self::F, b: Self::F) -> Self::F { |i| a[i] / b[i] }
        fn max(a: Self::F, b: Self::F) -> Self::F { |i| if a[i] > b[i] { a[i] } else { b[i] } }
        fn zero_if_less(x: Self::F, a: Self::F, b: Self::F) -> Self::F { |i| if a[i] < b[i] { 0.0 } else { x[i] } }
        fn mul(a: Self::F, b: Self::F) -> Self::F { |i| a[i] * b[i] }
        fn mul_add(a: Self::F, b: Self::F, c: Self::F) -> Self::F { |i| a[i].mul_add(b[i], c[i]) }

        fn splat_int(x: i32) -> Self::I { |_| x }
        fn load_int(from: &[u8]) -> Self::I { |i| i32::from_le_bytes(from.as_chunks().0[i]) }
        fn load_u8(from: &[u8]) -> Self::I { |i| from[i].into() }
        fn load_u16(from: &[u8]) -> Self::I { |i| u16::from_le_bytes(from.as_chunks().0[i]).into() }
        fn lookup(table: &[u8; 16], bytes: Self::I) -> Self::I {
            |i| i32::from_le_bytes(bytes[i].to_le_bytes().map(|byte| table[usize::from(byte)]))
        }
        fn broadcast_byte(a: Self::I, byte: usize) -> Self::I { |i| i32::from_le_bytes([a[i].to_le_bytes()[byte]; 4]) }
        fn and(a: Self::I, b: Self::I) -> Self::I { |i| a[i] & b[i] }
        fn xor(a: Self::I, b: Self::I) -> Self::I { |i| a[i] ^ b[i] }
        fn shl(a: Self::I, bits: usize) -> Self::I { |i| a[i] << bits }
        fn shr(a: Self::I, bits: usize) -> Self::I { |i| (a[i] as u32 >> bits) as i32 }
        fn sar(a: Self::I, bits: usize) -> Self::I { |i| a[i] >> bits }
        fn pair(low: Self::I, high: Self::I) -> Self::I { |i| low[i] & 0xffff | high[i] << 16 }
        fn add_int(a: Self::I, b: Self::I) -> Self::I { |i| a[i].wrapping_add(b[i]) }
        fn sub_int(a: Self::I, b: Self::I) -> Self::I { |i| a[i].wrapping_sub(b[i]) }
        fn max_int(a: Self::I, b: Self::I) -> Self::I { |i| a[i].max(b[i]) }
        fn max_i16(a: Self::I, b: Self::I) -> Self::I {
            |i| low(a[i]).max(low(b[i])) & 0xffff | (a[i] >> 16).max(b[i] >> 16) << 16
        }
        fn dot_i16(a: Self::I, b: Self::I, sum: Self::I) -> Self::I {
            |i| sum[i].wrapping_add(low(a[i]) * low(b[i])).wrapping_add((a[i] >> 16) * (b[i] >> 16))
        }
        fn to_bits(a: Self::F) -> Self::I { |i| a[i].to_bits() as i32 }
        fn to_float(a: Self::I) -> Self::F { |i| a[i] as f32 }
        fn float_from_bits(a: Self::I) -> Self::F { |i| f32::from_bits(a[i] as u32) }
    }

    #[inline(always)]
    fn store(self, x: Self::F, to: &mut [f32]) {
        to[..LANES].copy_from_slice(&x);
    }

    #[inline(always)]
    fn store_int(self, x: Self::I, to: &mut [u8]) {
        to[..4 * LANES].copy_from_slice(x.map(i32::to_le_bytes).as_flattened());
    }

    #[inline(always)]
    fn store_u16(self, x: Self::I, to: &mut [u8]) {
        to[..2 * LANES].copy_from_slice(x.map(|x| (x as u16).to_le_bytes()).as_flattened());
    }

    #[inline(always)]
    fn store_u8(self, x: Self::I, to: &mut [u8]) {
        to[..LANES].copy_from_slice(&x.map(|x| x as u8));
    }

    #[inline(always)]
    fn unzip(self, a: Self::I, b: Self::I) -> [Self::I; 2] {
        [[a[0], a[2], b[0], b[2]], [a[1], a[3], b[1], b[3]]]
    }

    #[inline(always)]
    fn transpose_words<'a>(self, row: impl Fn(usize) -> &'a [u8]) -> [Self::I; 4] {
        from_fn(|word| from_fn(|lane| i32::from_le_bytes(row(lane).as_chunks().0[word])))
    }

    #[inline(always)]
    fn dot(self, _bits: usize, codes: &[Self::I], x: &[[i8; 4]], bias: Self::I) -> Self::I {
        let mut sums = bias;
        for (codes, x) in codes.iter().zip(x) {
            for (byte, &x) in x.iter().enumerate() {
                for (sum, word) in sums.iter_mut().zip(codes) {
                    *sum += (word >> (8 * byte) & 0xff) * i32::from(x);
                }
            }
        }
        sums
    }
}
