//! Detects the machine's instruction sets, and dispatches a kernel to the chosen one.

#[cfg(target_arch = "aarch64")]
use super::neon;
use super::ops::Simd;
use super::scalar;
#[cfg(target_arch = "x86_64")]
use super::{avx2, avx512};

/// An instruction set that this machine has.
#[derive(Clone, Copy, Debug)]
pub struct Isa(pub(crate) Detected);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Detected {
    Scalar(scalar::Scalar),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2<false>),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(avx2::Avx2<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16(avx512::Avx512Bf16),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512Bw(avx512::Avx512<false>),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon<false>),
    #[cfg(target_arch = "aarch64")]
    I8mm(neon::Neon<true>),
}

impl Isa {
    /// Every instruction set that this machine can run, fastest first. The last is `"scalar"`.
    pub fn available() -> impl Iterator<Item = Self> {
        [
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512Bf16::detect().map(Detected::Avx512Bf16),
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Detected::Avx512),
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Detected::Avx512Bw),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Detected::AvxVnni),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Detected::Avx2),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Detected::I8mm),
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
            "avx2" "fma" "f16c" "avxvnni" "avx512f" "avx512bw" "avx512dq" "avx512vl" "avx512vnni"
            "avx512bf16");
        #[cfg(target_arch = "aarch64")]
        let all = detect!(is_aarch64_feature_detected: "neon" "dotprod" "i8mm");
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let all: [(_, bool); 0] = [];
        all.into_iter().filter_map(|(name, present)| present.then_some(name)).collect()
    }

    /// The fastest instruction set that this machine can run.
    pub fn best() -> Self {
        Self::available().next().expect("the scalar kernels run anywhere")
    }

    /// The instruction set with this name, if this machine can run it.
    pub fn named(name: &str) -> Option<Self> {
        Self::available().find(|isa| isa.name() == name)
    }

    /// Whether one instruction multiplies and adds bytes, which makes more tokens in a step cheap.
    pub fn has_byte_dot(self) -> bool {
        fn of<S: Simd>(_: S) -> bool {
            S::HAS_BYTE_DOT
        }
        dispatch!(self, |simd| of(simd))
    }

    /// The name that users see and choose by.
    pub fn name(self) -> &'static str {
        match self.0 {
            Detected::Scalar(_) => "scalar",
            #[cfg(target_arch = "x86_64")]
            Detected::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Detected::AvxVnni(_) => "avxvnni",
            #[cfg(target_arch = "x86_64")]
            Detected::Avx512Bf16(_) => "avx512bf16",
            #[cfg(target_arch = "x86_64")]
            Detected::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Detected::Avx512Bw(_) => "avx512bw",
            #[cfg(target_arch = "aarch64")]
            Detected::Neon(_) => "neon",
            #[cfg(target_arch = "aarch64")]
            Detected::I8mm(_) => "i8mm",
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
            $crate::simd::Detected::AvxVnni(simd) => dispatch!(@with simd, $simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Detected::Avx512(simd)
            | $crate::simd::Detected::Avx512Bf16($crate::simd::Avx512Bf16 { vectors: simd, .. }) => dispatch!(@with simd, $simd, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Detected::Avx512Bw(simd) => dispatch!(@with simd, $simd, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Detected::Neon(simd) => dispatch!(@with simd, $simd, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Detected::I8mm(simd) => dispatch!(@with simd, $simd, $body),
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
