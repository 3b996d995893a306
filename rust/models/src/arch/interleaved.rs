//! Reads the experts of gpt-oss as transformers stores them. All of a layer's are in two stacks, of
//! which one has the rows of the gate and of the up projection in turn. A stack is either MXFP4,
//! with its codes and its scales in a tensor each, or floats with each matrix transposed.
//!
//! Only bits are moved, so nothing is rounded.

use std::sync::Arc;

use rushlight_files::Extent;
use rushlight_kernels::{Format, Shape};
use rushlight_plan::{Context, Result, Source, Weight, refuse, try_zeros};

use super::builder::Builder;
use super::names::Name;
use crate::Tensor;

/// The weights that share a scale in MXFP4.
const BLOCK: usize = 32;
const CODE_BYTES: usize = BLOCK / 2;

/// Takes the stack that transformers calls `name`, in which each of the `experts` has `WAYS`
/// matrices of `rows` by `columns` whose rows alternate.
pub(super) fn take<const WAYS: usize>(
    b: &mut Builder<'_>,
    (name, layer): (&str, usize),
    [experts, rows, columns]: [usize; 3],
) -> Result<Vec<[Weight; WAYS]>> {
    let [codes, scales, bias] = ["blocks", "scales", "bias"].map(|end| format!("{name}_{end}"));
    let [floats, codes, scales, bias] =
        [name, &codes, &scales, &bias].map(|name| Name::new("", name).at(layer));
    let parameters = (WAYS * experts * rows).saturating_mul(columns);
    let (tensor, scales) = if b.peek(codes).is_some() {
        if !columns.is_multiple_of(BLOCK) {
            refuse!("the experts are in MXFP4, but their {columns} columns don't fill its blocks");
        }
        let shape = [experts, WAYS * rows, columns / BLOCK, CODE_BYTES];
        let codes = bytes_only(b.take_raw(codes, &shape, parameters)?)?;
        (codes, Some(bytes_only(b.take_raw(scales, &shape[..3], 0)?)?))
    } else {
        (b.take_raw(floats, &[experts, columns, WAYS * rows], parameters)?, None)
    };
    let format = scales.map_or_else(|| tensor.known_format(), |_| Ok(Format::MXFP4))?;
    let biases = b.parameter(bias, &[experts, WAYS * rows])?;

    let matrix = |expert: usize, way: usize| {
        let share = |tensor: &Tensor| {
            let len = tensor.data.len() / experts;
            tensor.data.part(expert * len, len).expect("the tensor's shape has been checked")
        };
        let (shape, own) = (Shape { format, rows, columns }, Way { index: way, of: WAYS });
        let source = match scales {
            Some(scales) => mxfp4([share(tensor), share(scales)], shape, own),
            None if format == Format::F32 => transposed::<4>(share(tensor), shape, own),
            None => transposed::<2>(share(tensor), shape, own),
        };
        let name = format!("{}[{expert}, {way}::{WAYS}]", tensor.name);
        let mut weight = Weight::new(name, shape, source);
        let biases = &biases[expert * WAYS * rows..][..WAYS * rows];
        weight.bias = Some(biases[way..].iter().step_by(WAYS).copied().collect());
        weight
    };
    Ok((0..experts).map(|expert| std::array::from_fn(|way| matrix(expert, way))).collect())
}

/// Which of several matrices whose rows alternate.
#[derive(Clone, Copy)]
struct Way {
    index: usize,
    of: usize,
}

fn bytes_only(tensor: &Tensor) -> Result<&Tensor> {
    match tensor.format.as_ref().map_or_else(String::as_str, |format| format.name()) {
        "U8" => Ok(tensor),
        other => refuse!("tensor {} is stored as {other}, but MXFP4 needs U8", tensor.name),
    }
}

/// Joins codes and scales into GGUF's blocks. In those a byte has codes `i` and `i + 16`, and in
/// transformers' codes `2i` and `2i + 1`.
fn mxfp4([codes, scales]: [Extent; 2], shape: Shape, way: Way) -> Source {
    let (inputs, blocks) = (vec![codes.clone(), scales.clone()], shape.columns / BLOCK);
    let repack = move |first: usize, out: &mut [u8]| {
        let end = first + out.len() / shape.row_bytes();
        let read = |extent: &Extent, row_bytes: usize| {
            let range = first * way.of * row_bytes..end * way.of * row_bytes;
            extent.read_range(range).context(extent.path().display())
        };
        let (codes, scales) = (read(&codes, blocks * CODE_BYTES)?, read(&scales, blocks)?);
        let rows = codes.as_chunks::<CODE_BYTES>().0.chunks(blocks).zip(scales.chunks(blocks));
        let out = out.as_chunks_mut::<{ 1 + CODE_BYTES }>().0.chunks_mut(blocks);
        for (out, (codes, scales)) in out.zip(rows.skip(way.index).step_by(way.of)) {
            for ((out, codes), &scale) in out.iter_mut().zip(codes).zip(scales) {
                out[0] = scale;
                for i in 0..CODE_BYTES / 2 {
                    let (low, high) = (codes[i], codes[CODE_BYTES / 2 + i]);
                    out[1 + 2 * i] = low & 0x0f | high << 4;
                    out[2 + 2 * i] = low >> 4 | high & 0xf0;
                }
            }
        }
        Ok(())
    };
    Source::Repacked(inputs, Arc::new(repack))
}

/// The transpose of a matrix of floats, which has `shape`.
pub(super) fn transposed_whole(tensor: &Tensor, shape: Shape) -> Source {
    let read = if shape.format == Format::F32 { transposed::<4> } else { transposed::<2> };
    read(tensor.data.clone(), shape, Way { index: 0, of: 1 })
}

/// Makes rows of the columns of a matrix whose values have `SIZE` bytes.
fn transposed<const SIZE: usize>(stored: Extent, shape: Shape, way: Way) -> Source {
    /// The file's rows that are read together: 64 bytes or more of each row that is written.
    const TILE: usize = 32;
    let inputs = vec![stored.clone()];
    let repack = move |first: usize, out: &mut [u8]| {
        let out = out.as_chunks_mut::<SIZE>().0;
        let width = out.len() / shape.columns * way.of;
        let mut tile = try_zeros::<u8>(TILE * width * SIZE)?;
        for start in (0..shape.columns).step_by(TILE) {
            let columns = start..shape.columns.min(start + TILE);
            for (column, bytes) in columns.clone().zip(tile.chunks_exact_mut(width * SIZE)) {
                let at = (column * shape.rows + first) * way.of * SIZE;
                stored.read_at(at, bytes).context(stored.path().display())?;
            }
            for (row, out) in out.chunks_exact_mut(shape.columns).enumerate() {
                let values = tile.as_chunks::<SIZE>().0[row * way.of + way.index..].iter();
                let pairs = out[columns.clone()].iter_mut().zip(values.step_by(width));
                pairs.for_each(|(out, value)| *out = *value);
            }
        }
        Ok(())
    };
    Source::Repacked(inputs, Arc::new(repack))
}
