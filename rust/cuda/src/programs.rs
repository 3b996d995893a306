//! The kernels' source, and the programs that are compiled from it.

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::fmt;

use rushlight_kernels::{Format, Heads, KvType};
use rushlight_plan::{Op, Plan, Recurrence};

use crate::weights::is_on_device;

macro_rules! files {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("../kernels/", $name)))),*] };
}

/// Each file's name and text. `params.cuh` is generated.
pub(crate) const FILES: &[(&str, &str)] = files![
    "attention.cu",
    "attention_page.cuh",
    "common.cuh",
    "convolution.cu",
    "delta.cu",
    "experts.cu",
    "formats.cuh",
    "grid_formats.cuh",
    "kv_cells.cuh",
    "math.cuh",
    "matmul.cuh",
    "matmul_dense.cu",
    "matmul_quantized.cu",
    "mma.cuh",
    "primitives.cuh",
    "rows.cu",
    "shift.cu",
    "top_logits.cu",
];

/// A translation unit. It has compiled in those sizes that decide which registers a kernel needs.
/// All others are arguments, so that models share most programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Program {
    /// The kernels that every plan has.
    Common,
    Matmul(Format),
    Attention {
        dim: usize,
        latent: Option<usize>,
        is_quantized: bool,
    },
    DeltaRule {
        key_dim: usize,
    },
    Convolution,
}

/// The most queries in a block of attention, which shared memory and registers bound.
pub(crate) fn tile_queries(head_dim: usize) -> usize {
    if head_dim <= 128 { 32 } else { 16 }
}

/// The bytes as a list of little-endian 32-bit literals.
fn words(bytes: &[u8]) -> String {
    let words = bytes.as_chunks().0.iter().map(|&word| format!("{:#x}", u32::from_le_bytes(word)));
    words.collect::<Vec<_>>().join(",")
}

impl Program {
    pub fn attention(Heads { dim, latent, storage, .. }: Heads) -> Self {
        Self::Attention { dim, latent, is_quantized: storage == KvType::Q8_0 }
    }

    /// Those that a plan runs.
    pub fn of_plan(plan: &Plan) -> BTreeSet<Self> {
        let weights = plan.weights.iter().filter(|weight| is_on_device(weight));
        let matmuls = weights.map(|weight| Self::Matmul(weight.shape_as_run().format));
        let attention =
            plan.cache.groups.iter().filter_map(|group| group.heads().map(Self::attention));
        let recurrent = plan.ops.iter().filter_map(|op| match op {
            Op::Recurrent { recurrence, .. } => Some(match recurrence {
                Recurrence::DeltaRule(shape, _) => Self::DeltaRule { key_dim: shape.key_dim },
                Recurrence::Convolution(_) => Self::Convolution,
            }),
            _ => None,
        });
        matmuls.chain(attention).chain(recurrent).chain([Self::Common]).collect()
    }

    pub fn source(self) -> String {
        let (definitions, files): (_, &[_]) = match self {
            Self::Common => (vec![], &["rows.cu", "experts.cu", "shift.cu", "top_logits.cu"]),
            Self::Matmul(format) if format.is_quantized() => {
                let mut definitions = vec![format!("FORMAT {format}")];
                definitions
                    .extend(format.grid().map(|grid| format!("GRID_WORDS {}", words(&grid))));
                (definitions, &["matmul_quantized.cu"])
            }
            Self::Matmul(format) => (vec![format!("FORMAT {format}")], &["matmul_dense.cu"]),
            Self::Attention { dim, latent, is_quantized } => {
                let definitions = vec![
                    format!("HEAD_DIM {dim}u"),
                    format!("VALUE_DIM {}u", latent.unwrap_or(dim)),
                    format!("IS_LATENT {}", latent.is_some()),
                    format!("IS_QUANTIZED {is_quantized}"),
                    format!("TILE_QUERIES {}u", tile_queries(dim)),
                ];
                (definitions, &["attention.cu"])
            }
            Self::DeltaRule { key_dim } => (vec![format!("KEY_DIM {key_dim}u")], &["delta.cu"]),
            Self::Convolution => (vec![], &["convolution.cu"]),
        };
        let definitions = definitions.iter().map(|definition| format!("#define {definition}\n"));
        definitions.chain(files.iter().map(|file| format!("#include \"{file}\"\n"))).collect()
    }

    pub fn kernels(self) -> &'static [&'static CStr] {
        match self {
            Self::Common => &[
                c"row_steps",
                c"keep_rows",
                c"route",
                c"sort_choices",
                c"shift",
                c"class_maxima",
                c"top_candidates",
            ],
            Self::Matmul(format) if format.is_quantized() => {
                &[c"embed", c"matmul_few", c"matmul_several", c"matmul_tiled"]
            }
            Self::Matmul(_) => &[c"embed", c"matmul_few", c"matmul_tiled"],
            Self::Attention { .. } => &[c"attention"],
            Self::DeltaRule { .. } => &[c"delta_prepare", c"delta_recurrence", c"delta_remember"],
            Self::Convolution => &[c"convolve", c"convolution_remember"],
        }
    }
}

impl fmt::Display for Program {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Common => write!(formatter, "small operations"),
            Self::Matmul(format) => write!(formatter, "matmul of {format}"),
            Self::Attention { dim, latent, is_quantized } => {
                let kind = latent.map_or(String::new(), |latent| format!(", latent {latent}"));
                write!(
                    formatter,
                    "attention of {dim}{kind}{}",
                    if is_quantized { ", q8_0" } else { "" }
                )
            }
            Self::DeltaRule { key_dim } => write!(formatter, "delta rule of {key_dim}"),
            Self::Convolution => write!(formatter, "short convolution"),
        }
    }
}
