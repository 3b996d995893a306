//! Weights whose scales lie apart from them: FP8 in blocks of rows and columns, as DeepSeek and Qwen
//! publish it, and llama2.c's bytes in groups.

use std::ops::Range;
use std::sync::Arc;

use rushlight_files::Extent;
use rushlight_plan::{Context, Result, Source, refuse, try_zeros};

use crate::Tensor;
use crate::config::{Config, Key};

/// The size of a block, if the checkpoint has FP8 weights.
pub(super) fn fp8_block(config: &Config) -> Result<Option<[usize; 2]>> {
    if config.get(Key("", "quantization_config")).is_none() {
        return Ok(None);
    }
    let method = config.text(Key("", "quantization_config.quant_method"))?.unwrap_or("unnamed");
    let size = config.list(Key("", "quantization_config.weight_block_size"), |size| {
        size.as_u64().filter(|&size| size > 0).map(|size| size as usize)
    })?;
    match (method, size.as_deref()) {
        ("fp8", Some(&[rows, columns])) => Ok(Some([rows, columns])),
        // Mistral's files say so of one scale for a whole matrix.
        ("fp8", None) if is_null(config, "weight_block_size") => Ok(Some([usize::MAX; 2])),
        ("mxfp4", _) if config.architecture == "gpt_oss" => Ok(None),
        _ => refuse!(
            "the quantization_config of method {method:?} is not supported; only \"fp8\" with a \
             weight_block_size is, so load the original with quantize=, or a GGUF file"
        ),
    }
}

fn is_null(config: &Config, field: &str) -> bool {
    config.values["quantization_config"].get(field).is_some_and(|value| value.is_null())
}

pub(super) fn is_fp8(tensor: &Tensor) -> bool {
    tensor.format.as_ref().is_err_and(|name| name == "F8_E4M3")
}

pub(super) fn fp8_scales_shape(shape: &[usize], block: [usize; 2]) -> Vec<usize> {
    let (stack, matrix) = shape.split_at(shape.len() - 2);
    [stack, &[0, 1].map(|axis| matrix[axis].div_ceil(block[axis]))].concat()
}

pub(super) fn fp8(
    tensor: &Tensor,
    shape: &[usize],
    block: [usize; 2],
    scales: &Tensor,
) -> Result<Source> {
    let format = scales.known_format()?;
    let (codes, scales) = (tensor.data.clone(), scales.data.clone());
    let (rows, columns) = (shape[shape.len() - 2], shape[shape.len() - 1]);
    let (inputs, levels) =
        (vec![codes.clone(), scales.clone()], std::array::from_fn::<_, 256, _>(level));
    let derive = move |first: usize, out: &mut [f32]| {
        let mut row_scales = try_zeros(columns.div_ceil(block[1]))?;
        let (size, mut current_band) = (row_scales.len() * format.block_bytes(), None);
        let codes = read(&codes, first * columns..first * columns + out.len())?;
        let both = out.chunks_exact_mut(columns).zip(codes.chunks_exact(columns));
        for (row, (out, codes)) in (first..).zip(both) {
            let band = row / rows * rows.div_ceil(block[0]) + row % rows / block[0];
            if current_band.replace(band) != Some(band) {
                format.dequantize(&read(&scales, band * size..(band + 1) * size)?, &mut row_scales);
            }
            let blocks = out.chunks_mut(block[1]).zip(codes.chunks(block[1]));
            for ((out, codes), scale) in blocks.zip(&row_scales) {
                out.iter_mut()
                    .zip(codes)
                    .for_each(|(out, &code)| *out = levels[usize::from(code)] * scale);
            }
        }
        Ok(())
    };
    Ok(Source::Derived(inputs, Arc::new(derive)))
}

/// A group may run on from one row into the next.
pub(super) fn int8(tensor: &Tensor) -> Option<Source> {
    let (codes, scales, columns) = (tensor.data.clone(), tensor.scales.clone()?, tensor.shape[1]);
    let inputs = vec![codes.clone(), scales.clone()];
    let derive = move |first: usize, out: &mut [f32]| {
        const SCALE_BYTES: usize = size_of::<f32>();
        let group = codes.len() / (scales.len() / SCALE_BYTES);
        let (start, end) = (first * columns, first * columns + out.len());
        let codes = read(&codes, start..end)?;
        let scales = read(&scales, start / group * SCALE_BYTES..end.div_ceil(group) * SCALE_BYTES)?;
        let scales = scales.as_chunks().0;
        for (at, (out, code)) in (start % group..).zip(out.iter_mut().zip(codes)) {
            *out = f32::from(code.cast_signed()) * f32::from_le_bytes(scales[at / group]);
        }
        Ok(())
    };
    Some(Source::Derived(inputs, Arc::new(derive)))
}

fn read(extent: &Extent, range: Range<usize>) -> Result<Vec<u8>> {
    extent.read_range(range).context(extent.path().display())
}

/// A sign, four bits of exponent and three of fraction. There is no infinity.
fn level(code: usize) -> f32 {
    let magnitude = match (code >> 3 & 15, code & 7) {
        (15, 7) => f32::NAN,
        (0, fraction) => fraction as f32 / 512.0,
        (exponent, fraction) => ((8 + fraction) << exponent) as f32 / 1024.0,
    };
    if code < 128 { magnitude } else { -magnitude }
}
