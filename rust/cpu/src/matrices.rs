//! Makes a plan's weights ready for the kernels.

use std::ops::Range;
use std::sync::Arc;

use rushlight_files::{Bytes, Extent};
use rushlight_kernels::{Cpu, Matrix, Packer, Shape};
use rushlight_plan::{
    Context, Encoder, Op, Plan, Progress, Result, RowReader, Source, StripReader, Weight, WeightId,
};

use crate::PackedCache;
use crate::packed_cache::Failure;

/// Where the CPU executor keeps its weights.
#[derive(Clone, Debug, Default)]
pub struct Residence {
    /// In mapped files, which processes share.
    pub mmap: bool,
    /// With `mmap`, where packed copies of the model's files are kept. Without one, each panel is
    /// transposed whenever it is used.
    pub packed_cache: Option<PackedCache>,
    /// Locked in memory, so that they are never paged out.
    pub mlock: bool,
}

/// A matrix for each weight of a plan.
pub(crate) struct Matrices {
    pub all: Vec<Matrix>,
    /// What the user should know about the load.
    pub warnings: Vec<String>,
}

/// A reader for a weight, if that is a lookup table whose rows are read from its file as needed.
pub(crate) fn row_reader(weight: &Weight, residence: &Residence) -> Option<RowReader> {
    RowReader::new(weight).filter(|_| !residence.mmap && !residence.mlock)
}

/// Copies the weights into the kernels' layout, after which their files aren't needed. With `mmap`
/// it maps them instead, but for the few that no file has as they are needed. A weight that has a
/// [`row_reader`] gets a matrix that is never touched.
pub(crate) fn load(
    plan: &Plan,
    residence: &Residence,
    cpu: &mut Cpu,
    progress: &mut Progress<'_>,
) -> Result<Matrices> {
    let (weights, mut warnings) = (&plan.weights, Vec::new());
    let mut matrices: Vec<Option<Matrix>> = vec![None; weights.len()];
    let (mut packed_file, mut mappings) = (None, Mappings::default());
    if let Some(cache) = residence.packed_cache.as_ref().filter(|_| residence.mmap) {
        // A table that is only looked up in is read faster as rows.
        let mut ids: Vec<_> = all_matmuls(plan).flatten().collect();
        ids.retain(|&id| as_stored(&weights[id]).is_some() || is_repacked(&weights[id]));
        ids.sort_unstable();
        ids.dedup();
        let stored: Vec<_> = ids.iter().map(|&id| &weights[id]).collect();
        match cache.open(&stored, cpu, &mut warnings, progress) {
            Ok(packed) => {
                ids.iter().zip(packed.matrices).for_each(|(&id, it)| matrices[id] = Some(it));
                packed_file = Some(packed.file);
            }
            Err(Failure::Fatal(error)) => return Err(error),
            Err(Failure::Unavailable(cause)) => warnings.push(format!(
                "can't keep the packed weights in {} ({cause}), so decoding will be slower",
                cache.folder.display()
            )),
        }
    }
    // A file is locked whole, so beside a packed file the few other tables are better copied.
    let maps_the_rest = residence.mmap && (packed_file.is_none() || !residence.mlock);
    for (weight, matrix) in weights.iter().zip(&mut matrices).filter(|(_, it)| it.is_none()) {
        let stays = maps_the_rest || row_reader(weight, residence).is_some();
        if let Some(extent) = as_stored(weight).filter(|_| stays) {
            *matrix = Some(Matrix::borrowed(weight.shape, Arc::new(mappings.map(extent)?)));
        }
    }

    let copied: Vec<_> = (0..weights.len()).filter(|&id| matrices[id].is_none()).collect();
    let repacked = copied.iter().map(|&id| &weights[id]).filter(|it| is_repacked(it));
    let unshared: usize = repacked.map(|weight| weight.shape.bytes()).sum();
    if residence.mmap && unshared > 0 {
        warnings.push(format!(
            "{unshared} bytes of weights can't run from this model's own files, so they are copied \
             into memory despite mmap; convert the model to GGUF"
        ));
    }
    let mut packer = packer(plan, &copied, cpu)?;
    if residence.mlock {
        let mut mapped_files = packed_file.iter().chain(mappings.0.iter().map(|(_, file)| file));
        let bytes: usize = weights.iter().map(|weight| weight.shape.bytes()).sum();
        packer.lock().and_then(|()| mapped_files.try_for_each(Bytes::lock)).context(
            format_args!(
                "can't lock {bytes} bytes of weights in memory; raise the limit on locked memory \
             (ulimit -l, or memlock for a container), or leave out mlock"
            ),
        )?;
    }
    let (mut done, total) = (0, copied.iter().map(|&id| weights[id].shape_as_run().bytes()).sum());
    let mut reader = StripReader::default();
    for (index, weight) in copied.iter().map(|&id| &weights[id]).enumerate() {
        let format = weight.shape_as_run().format;
        for strip in weight.strips(Packer::ROWS, format, &cpu.pool) {
            let first = strip.start;
            let bytes = reader.read(weight, strip, format, &mut cpu.pool)?;
            packer.write(cpu, index, first, bytes);
            done += bytes.len();
            progress("loading", done, total)?;
        }
    }
    for (&id, matrix) in copied.iter().zip(packer.finish()) {
        // The adapters of several projections together make one block-diagonal matrix.
        let is_adapter = matches!(weights[id].source, Source::Memory(_));
        matrices[id] = Some(if is_adapter { matrix.skipping_zeros() } else { matrix });
    }

    let finish = |(weight, matrix): (&Weight, Option<Matrix>)| {
        let matrix = matrix.expect("what isn't mapped is copied");
        weight.bias.iter().fold(matrix, |matrix, bias| matrix.with_bias(bias))
    };
    Ok(Matrices { all: weights.iter().zip(matrices).map(finish).collect(), warnings })
}

/// The model's files that have been mapped, each once.
#[derive(Default)]
struct Mappings(Vec<(Extent, Bytes)>);

impl Mappings {
    fn map(&mut self, extent: &Extent) -> Result<Bytes> {
        let known = self.0.iter().position(|(other, _)| other.is_of_the_same_file(extent));
        let index = known.unwrap_or(self.0.len());
        if known.is_none() {
            self.0.push((extent.clone(), extent.map_file().context(extent.path().display())?));
        }
        Ok(self.0[index].1.part(extent.range.start, extent.len()).expect("it is within the file"))
    }
}

/// A weight's rows in its file, if it can run from those.
fn as_stored(weight: &Weight) -> Option<&Extent> {
    match &weight.source {
        Source::Stored(extent) if weight.shape_as_run() == weight.shape => Some(extent),
        _ => None,
    }
}

fn is_repacked(weight: &Weight) -> bool {
    matches!(weight.source, Source::Repacked(..))
}

fn all_matmuls(plan: &Plan) -> impl Iterator<Item = Range<WeightId>> {
    plan.ops.iter().flat_map(matmuls).chain(plan.encoder.iter().flat_map(Encoder::matmuls))
}

/// The weights that an operation multiplies by, in runs whose panels the threads divide in order.
fn matmuls(op: &Op) -> Vec<Range<WeightId>> {
    let each = |ids: Range<WeightId>| ids.map(|id| id..id + 1).collect();
    match op {
        Op::Linear { parts, .. } | Op::PerHead { heads: parts, .. } => vec![parts.clone()],
        Op::Gated { gate, .. } => each(*gate..gate + 2),
        Op::Experts { weights, .. } => each(weights.clone()),
        _ => Vec::new(),
    }
}

/// Memory for the weights that are `copied`, on the NUMA nodes of their threads if the pool has any.
fn packer(plan: &Plan, copied: &[WeightId], cpu: &Cpu) -> Result<Packer> {
    let shapes = copied.iter().map(|&id| plan.weights[id].shape_as_run());
    let total: usize = shapes.clone().map(Shape::bytes).sum();
    let packer = match cpu.pool.nodes() {
        None => Packer::new(shapes),
        Some(nodes) => {
            let mut first_of_run: Vec<_> = (0..plan.weights.len()).collect();
            for run in all_matmuls(plan) {
                first_of_run[run.clone()].fill(run.start);
            }
            let runs = copied.chunk_by(|&a, &b| first_of_run[a] == first_of_run[b]);
            let ranges = runs.scan(0, |end, run| {
                *end += run.len();
                Some(*end - run.len()..*end)
            });
            Packer::on_nodes(shapes, ranges, nodes)
        }
    };
    packer
        .context(format_args!("no memory for {total} bytes of weights; try quantize= or mmap=True"))
}
