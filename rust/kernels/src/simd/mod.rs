//! The few vector operations that the kernels are written in, and the choice among them.
//!
//! An instruction set is a zero-sized value that only detection can make, so holding one proves
//! that its operations are safe to call. All of them give the same bits in each lane.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod scalar;

/// Operations on `LANES` 32-bit lanes. Loads and stores panic on a slice that is too short.
///
/// Code generic over this trait must be `#[inline(always)]` all the way up to [`Simd::enable`],
/// closures included, or it is compiled without the instruction set and runs many times slower.
pub(crate) trait Simd: Copy {
    /// A divisor of 16.
    const LANES: usize;
    /// Whether there are registers for two vectors of rows at once.
    const ROOMY: bool;
    type F: Copy;
    type I: Copy;

    /// Runs `body` in a function compiled for this instruction set.
    fn enable<R>(self, body: impl FnOnce() -> R) -> R;

    fn splat(self, x: f32) -> Self::F;
    fn load(self, from: &[f32]) -> Self::F;
    fn load_f16(self, from: &[u8]) -> Self::F;
    fn store(self, x: Self::F, to: &mut [f32]);
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    /// `a * b + c`, rounded once.
    fn mul_add(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;

    fn splat_int(self, x: i32) -> Self::I;
    fn load_int(self, from: &[u8]) -> Self::I;
    /// A lane from each byte, and from each two bytes.
    fn load_u8(self, from: &[u8]) -> Self::I;
    fn load_u16(self, from: &[u8]) -> Self::I;
    fn store_int(self, x: Self::I, to: &mut [u8]);
    /// Every lane must be below 2^16.
    fn store_u16(self, x: Self::I, to: &mut [u8]);
    /// Transposes the four words that `row(lane)` has for each lane.
    fn quads<'a>(self, row: impl Fn(usize) -> &'a [u8]) -> [Self::I; 4];
    /// Replaces each byte, which must be below 16, with its entry in `table`.
    fn lookup(self, table: &[u8; 16], bytes: Self::I) -> Self::I;
    /// Fills each lane with its `byte`th byte.
    fn spread(self, a: Self::I, byte: usize) -> Self::I;
    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn xor(self, a: Self::I, b: Self::I) -> Self::I;
    fn shl(self, a: Self::I, bits: usize) -> Self::I;
    fn shr(self, a: Self::I, bits: usize) -> Self::I;
    /// Shifts right, keeping the sign.
    fn sar(self, a: Self::I, bits: usize) -> Self::I;
    fn sub_int(self, a: Self::I, b: Self::I) -> Self::I;
    fn to_float(self, a: Self::I) -> Self::F;
    fn float_from_bits(self, a: Self::I) -> Self::F;

    /// In each lane, the exact `bias + sum(code * x)` over the four bytes of each of `codes`.
    ///
    /// Codes are unsigned and below `1 << bits`; `x` holds no -128. With 8 bits, `bias` must be
    /// `-128 * sum(x)`, which lets an instruction set multiply signed bytes instead.
    fn dot(self, bits: usize, codes: &[Self::I], x: &[[i8; 4]], bias: Self::I) -> Self::I;

    /// `(a >> shift) & mask`
    #[inline(always)]
    fn field(self, a: Self::I, shift: usize, mask: i32) -> Self::I {
        self.and(self.shr(a, shift), self.splat_int(mask))
    }
}

/// The shuffle of 16 bytes that fills each word with its first byte.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
const FIRST_BYTES: [u8; 16] = [0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12];

/// Asks for the cache line at `address`, which need not exist.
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

/// An instruction set that this machine has.
#[derive(Clone, Copy, Debug)]
pub struct Isa(pub(crate) Detected);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Detected {
    Scalar(scalar::Scalar),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512Bw(avx512::Avx512<false>),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
}

impl Isa {
    /// Everything this machine can run, fastest first. The last is always `"scalar"`.
    pub fn available() -> impl Iterator<Item = Self> {
        [
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Detected::Avx512),
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Detected::Avx512Bw),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Detected::Avx2),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Detected::Neon),
            Some(Detected::Scalar(scalar::Scalar)),
        ]
        .into_iter()
        .flatten()
        .map(Self)
    }

    /// Those of this machine's features that any of the kernels use.
    pub fn features() -> Vec<&'static str> {
        #[allow(unused_macros)]
        macro_rules! detect {
            ($is:ident: $($name:tt)*) => { [$(($name, std::arch::$is!($name))),*] };
        }
        #[cfg(target_arch = "x86_64")]
        let all = detect!(is_x86_feature_detected:
            "avx2" "fma" "f16c" "avx512f" "avx512bw" "avx512dq" "avx512vl" "avx512vnni");
        #[cfg(target_arch = "aarch64")]
        let all = detect!(is_aarch64_feature_detected: "neon" "dotprod");
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let all: [(_, bool); 0] = [];
        all.into_iter().filter_map(|(name, present)| present.then_some(name)).collect()
    }

    /// The fastest that this machine can run.
    pub fn best() -> Self {
        Self::available().next().expect("the scalar kernels run anywhere")
    }

    /// The one with this name, if this machine can run it.
    pub fn named(name: &str) -> Option<Self> {
        Self::available().find(|isa| isa.name() == name)
    }

    /// The name that users see and choose by.
    pub fn name(self) -> &'static str {
        match self.0 {
            Detected::Scalar(_) => "scalar",
            #[cfg(target_arch = "x86_64")]
            Detected::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Detected::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Detected::Avx512Bw(_) => "avx512bw",
            #[cfg(target_arch = "aarch64")]
            Detected::Neon(_) => "neon",
        }
    }
}

/// Compiles an expression once per instruction set, and runs the copy for `isa`.
macro_rules! dispatch {
    ($isa:expr, |$simd:pat_param| $body:expr) => {
        match $isa.0 {
            $crate::simd::Detected::Scalar(simd) => dispatch!(@with simd, $simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Detected::Avx2(simd) => dispatch!(@with simd, $simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Detected::Avx512(simd) => dispatch!(@with simd, $simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Detected::Avx512Bw(simd) => dispatch!(@with simd, $simd, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Detected::Neon(simd) => dispatch!(@with simd, $simd, $body),
        }
    };
    (@with $proof:ident, $simd:pat_param, $body:expr) => {
        $crate::simd::Simd::enable($proof, #[inline(always)] || {
            let $simd = $proof;
            $body
        })
    };
}
pub(crate) use dispatch;

/// Writes an expression out for each number below 8, so that all that follows from it is constant.
macro_rules! unroll {
    (|$index:ident| $body:expr) => { unroll!(@for $index, $body, 0 1 2 3 4 5 6 7) };
    (@for $index:ident, $body:expr, $($number:literal)*) => { $({ let $index: usize = $number; $body })* };
}
pub(crate) use unroll;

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
use intrinsics;
