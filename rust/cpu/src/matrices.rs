//! Makes a plan's weights ready for the kernels.

use std::sync::Arc;

use rushlight_files::Bytes;
use rushlight_kernels::{Cpu, Matrix, Packer};
use rushlight_plan::{Context, Progress, Result, RowReader, Source, Weight};

/// Where the CPU executor keeps its weights.
#[derive(Clone, Copy, Debug, Default)]
pub struct Residence {
    /// In their files, from which they are read at every use.
    pub mmap: bool,
    /// Locked in memory, so that they are never paged out.
    pub mlock: bool,
}

/// A reader for a weight, if that is a lookup table whose rows are read from its file as needed.
pub(crate) fn row_reader(weight: &Weight, residence: Residence) -> Option<RowReader> {
    RowReader::new(weight).filter(|_| !residence.mmap && !residence.mlock)
}

/// Copies the weights into the kernels' layout, after which their files aren't needed. With `mmap`
/// it leaves them in their files, but for the few that no file has as they are needed. A
/// weight that has a [`row_reader`] gets a matrix that is never touched.
pub(crate) fn load(
    weights: &[Weight],
    residence @ Residence { mmap, mlock }: Residence,
    cpu: &mut Cpu,
    progress: &mut Progress<'_>,
) -> Result<Vec<Matrix>> {
    let borrowed = |weight: &Weight| match &weight.source {
        Source::Stored(bytes) if mmap || row_reader(weight, residence).is_some() => {
            Some(Matrix::borrowed(weight.shape, Arc::new(bytes.clone())))
        }
        _ => None,
    };
    let matrices: Vec<_> = weights.iter().map(borrowed).collect();
    let copied = weights.iter().zip(&matrices).filter(|(_, matrix)| matrix.is_none());
    let copied: Vec<_> = copied.map(|(weight, _)| weight).collect();

    let (mut done, total) = (0, copied.iter().map(|weight| weight.shape.bytes()).sum());
    let mut packer = Packer::new(copied.iter().map(|weight| weight.shape)).context(
        format_args!("no memory for {total} bytes of weights; try quantize= or mmap=True"),
    )?;
    if mlock {
        let mut files: Vec<_> = weights.iter().filter(|_| mmap).flat_map(Weight::inputs).collect();
        files.dedup_by(|a, b| a.is_of_the_same_file(b));
        let bytes: usize = weights.iter().map(|weight| weight.shape.bytes()).sum();
        packer.lock().and_then(|()| files.into_iter().try_for_each(Bytes::lock)).context(
            format_args!(
                "can't lock {bytes} bytes of weights in memory; raise the limit on locked memory \
             (ulimit -l, or memlock for a container), or leave out mlock"
            ),
        )?;
    }
    for (index, weight) in copied.into_iter().enumerate() {
        weight.for_strips(Packer::ROWS, |strip| {
            let bytes = strip.encoded(weight.shape.format, &mut cpu.pool)?;
            packer.write(cpu, index, strip.rows.start, &bytes);
            done += bytes.len();
            progress("loading", done, total)
        })?;
    }

    let mut packed = packer.finish().into_iter();
    let finish = |(weight, matrix): (&Weight, Option<Matrix>)| {
        let matrix = matrix.or_else(|| packed.next()).expect("what isn't borrowed is packed");
        weight.bias.iter().fold(matrix, |matrix, bias| matrix.with_bias(bias))
    };
    Ok(weights.iter().zip(matrices).map(finish).collect())
}
