//! The few vector operations that the kernels are written in, and the choice among them.
//!
//! An instruction set is a zero-sized value that only detection can make, so holding one proves
//! that its operations are safe to call. All of them give the same bits in each lane.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod isa;
#[cfg(target_arch = "aarch64")]
mod neon;
mod ops;
mod scalar;

#[cfg(target_arch = "x86_64")]
pub(crate) use self::avx512::{Avx512, Avx512Bf16};
pub use self::isa::Isa;
pub(crate) use self::isa::{Detected, dispatch};
pub(crate) use self::ops::{
    Indexes, Simd, WordTable, prefers_l1_prefetch, prefetch, prefetch_to_l1, unroll,
};
pub(crate) use self::scalar::Scalar;
