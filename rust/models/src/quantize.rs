//! Chooses a format for each weight, and keeps a plan's quantized weights in a cache folder.

use std::path::Path;
use std::str::FromStr;
use std::time::UNIX_EPOCH;
use std::{fs, io};

use rushlight_files::{ChecksummedFile, Extent, Found};
use rushlight_kernels::{Format, Pool, Shape};
use rushlight_plan::{Context, Error, Progress, Result, Role, Source, Weight, refuse};
use xxhash_rust::xxh3::Xxh3;

use crate::ModelPlan;
use crate::file::gguf::{self, DEFAULT_ALIGNMENT, Entry, Gguf, Metadata};

/// Part of every cache key. Raise it when a quantizer's output changes.
const QUANTIZER_VERSION: u8 = 1;
const CANNOT_WRITE: &str =
    "can't write the quantized weights; set RUSHLIGHT_CACHE to a folder with room";

/// The choice of a format for each matrix. Recipes follow llama.cpp's of the same names.
#[derive(Clone, Copy, Debug)]
pub struct Recipe {
    name: &'static str,
    /// GGUF's number for it.
    pub(crate) file_type: usize,
    ordinary: Format,
    /// For the value and down projections of about half of the layers.
    sensitive: Format,
    classifier: Format,
}

/// What a recipe's result is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Use {
    File,
    /// Stored snapshots depend on these weights, so their formats can never change.
    Cache,
}

const RECIPES: &[Recipe] = {
    use Format::{F16, F32, Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0};
    &[
        Recipe { name: "f16", file_type: 1, ordinary: F16, sensitive: F16, classifier: F16 },
        Recipe { name: "q8_0", file_type: 7, ordinary: Q8_0, sensitive: Q8_0, classifier: Q8_0 },
        Recipe { name: "q6_k", file_type: 18, ordinary: Q6_K, sensitive: Q6_K, classifier: Q6_K },
        Recipe { name: "q5_k_m", file_type: 17, ordinary: Q5_K, sensitive: Q6_K, classifier: Q6_K },
        Recipe { name: "q5_0", file_type: 8, ordinary: Q5_0, sensitive: Q5_0, classifier: Q6_K },
        Recipe { name: "q4_k_m", file_type: 15, ordinary: Q4_K, sensitive: Q6_K, classifier: Q6_K },
        Recipe { name: "q4_0", file_type: 2, ordinary: Q4_0, sensitive: Q4_0, classifier: Q6_K },
        Recipe { name: "f32", file_type: 0, ordinary: F32, sensitive: F32, classifier: F32 },
    ]
};

impl FromStr for Recipe {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        RECIPES.iter().copied().find(|recipe| recipe.name.eq_ignore_ascii_case(name)).ok_or_else(
            || {
                let names: Vec<_> = RECIPES.iter().map(|recipe| recipe.name).collect();
                Error::Invalid(format!(
                    "quantize is {name:?}, but must be one of: {}",
                    names.join(", ")
                ))
            },
        )
    }
}

impl Recipe {
    /// For weights that have to be converted though nobody asked: it loses next to nothing.
    pub const F16: Self = RECIPES[0];

    pub(crate) fn shape(self, weight: &Weight, layers: usize, purpose: Use) -> Shape {
        let eighth = layers / 8;
        let favoured =
            |layer| layer < eighth || layer >= 7 * layers / 8 || (layer - eighth) % 3 == 2;
        let wanted = match weight.role {
            Role::Router | Role::Positions | Role::TrainedQuantized => return weight.shape,
            Role::Classifier | Role::Lookup => self.classifier,
            Role::HighPrecision if self.ordinary.is_quantized() => Format::Q8_0,
            Role::Sensitive { layer } if favoured(layer) => self.sensitive,
            _ => self.ordinary,
        };
        // Rows that a block doesn't divide get a finer format with a smaller block.
        let finer = match wanted {
            Format::Q4_K => Format::Q5_0,
            Format::Q5_K if purpose == Use::File => Format::Q5_1,
            _ => Format::Q8_0,
        };
        let fits = |format: &Format| weight.shape.columns.is_multiple_of(format.block_weights());
        Shape {
            format: [wanted, finer].into_iter().find(fits).unwrap_or(Format::F16),
            ..weight.shape
        }
    }

    /// Replaces the plan's weights, which come from `sources`, with quantized ones in `cache`.
    /// Returns a warning for the log if a file that was there couldn't be trusted.
    pub fn apply(
        self,
        ModelPlan { plan, needs_converting, .. }: &mut ModelPlan,
        sources: &[Extent],
        cache: &Path,
        pool: &mut Pool,
        progress: &mut Progress<'_>,
    ) -> Result<Option<String>> {
        let shapes: Vec<_> = plan
            .weights
            .iter()
            .map(|weight| self.shape(weight, plan.sizes.layers, Use::Cache))
            .collect();
        if !*needs_converting && plan.weights.iter().map(|weight| &weight.shape).eq(&shapes) {
            return Ok(None);
        }
        let key = identity(sources).context("can't identify the model's files")?;
        let path = cache.join(format!("{key:032x}-{}.gguf", self.name));
        let (file, weights) = (ChecksummedFile::new(&path, cache), &mut plan.weights);
        let (fault, unchecked) = match file.open(&mut *progress)? {
            Found::Missing => (None, None),
            Found::Intact(content) => match adopt(content, weights, &shapes) {
                Ok(()) => return Ok(None),
                Err(cause) => (Some(format!("are damaged ({cause})")), None),
            },
            // With a checksum, even a damaged one, a file's size is no multiple of the alignment.
            Found::WithoutChecksum(old) if old.len().is_multiple_of(DEFAULT_ALIGNMENT) => {
                (Some("have no checksum".into()), Some(old))
            }
            Found::WithoutChecksum(_) => {
                (Some("are damaged (the file's end is missing or wrong)".into()), None)
            }
            Found::Damaged(cause) => (Some(format!("are damaged ({cause})")), None),
        };
        let fault =
            fault.map(|fault| format!("the quantized weights in {} {fault}", path.display()));

        let failure = &format!("{}: {CANNOT_WRITE}", path.display());
        match (quantize_into((&file, failure), weights, &shapes, pool, progress), fault) {
            (Ok(()), fault) => Ok(fault.map(|fault| format!("{fault}, so they are made again"))),
            (Err(Error::Load(cause)), Some(fault)) => {
                // Release 0.1.0's file still serves where the cache is read-only or full.
                let failure = format!("{fault}, and can't be made again ({cause})");
                match unchecked.map(|old| adopt(old, weights, &shapes)) {
                    Some(Ok(())) => Ok(Some(format!("{failure}, so they are used unchecked"))),
                    _ => Err(Error::Load(failure)),
                }
            }
            (Err(error), _) => Err(error),
        }
    }
}

/// Writes `weights` to a file of the cache in these `shapes`, and points them at it. `failure`
/// begins the message of an error in writing.
fn quantize_into(
    (file, failure): (&ChecksummedFile, &str),
    weights: &mut [Weight],
    shapes: &[Shape],
    pool: &mut Pool,
    progress: &mut Progress<'_>,
) -> Result<()> {
    // Workers that start together take turns, and all but the first find the file made.
    let mut new = file.replace(&mut *progress)?.context(failure)?;
    if let Found::Intact(content) = file.open(&mut *progress)?
        && adopt(content, weights, shapes).is_ok()
    {
        return Ok(());
    }
    let entry = |(weight, shape): (&Weight, &Shape)| Entry {
        name: weight.name.clone(),
        shape: vec![shape.rows, shape.columns],
        format: shape.format,
        parts: vec![weight.clone()],
    };
    let entries: Vec<_> = weights.iter().zip(shapes).map(entry).collect();
    let (out, progress) = ((&mut new, failure), (progress, "quantizing"));
    gguf::write(out, &Metadata::default(), &entries, pool, progress)?;
    adopt(new.finish().context(failure)?, weights, shapes)
}

/// A hash of where the files are, and of their sizes and times of change when they were opened. A
/// path may name a newer file by now, whose key must not get these weights.
fn identity(files: &[Extent]) -> io::Result<u128> {
    let mut hash = Xxh3::new();
    hash.update(&[QUANTIZER_VERSION]);
    for file in files {
        let metadata = file.metadata();
        let changed = metadata.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default();
        hash.update(fs::canonicalize(file.path())?.as_os_str().as_encoded_bytes());
        hash.update(&metadata.len().to_le_bytes());
        hash.update(&changed.as_nanos().to_le_bytes());
    }
    Ok(hash.digest128())
}

/// Points `weights` at a cached file, or changes nothing if that is not as expected.
fn adopt(file: Extent, weights: &mut [Weight], shapes: &[Shape]) -> Result<()> {
    let tensors = Gguf::read(file.clone())?.tensors;
    let found =
        tensors.iter().map(|tensor| (&tensor.name, tensor.format.clone(), tensor.shape.clone()));
    let wanted = weights
        .iter()
        .zip(shapes)
        .map(|(w, shape)| (&w.name, Ok(shape.format), vec![shape.rows, shape.columns]));
    if !found.eq(wanted) {
        refuse!("{} doesn't hold this model's tensors", file.path().display());
    }
    for ((weight, &shape), tensor) in weights.iter_mut().zip(shapes).zip(tensors) {
        (weight.shape, weight.source) = (shape, Source::Stored(tensor.data));
    }
    Ok(())
}
