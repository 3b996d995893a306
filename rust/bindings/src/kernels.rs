//! The bare kernels, for tests against other implementations and for benchmarks.

use std::io;
use std::sync::Arc;

use numpy::{IntoPyArray, PyArray1, PyArrayMethods, PyReadonlyArray1};
use pyo3::prelude::*;
use rushlight_kernels::{
    Arithmetic, Cpu, Format, Isa, Linear, Matrix, Packer, Pool, ScratchSize, Shape, Write,
};
use rushlight_plan::Error;

use crate::error::detached;

fn format_named(name: &str) -> Result<Format, Error> {
    let found = Format::ALL.iter().copied().find(|format| format.name() == name);
    found.ok_or_else(|| Error::Invalid(format!("no format is named {name}")))
}

fn isa_named(name: &str) -> Result<Isa, Error> {
    Isa::named(name).ok_or_else(|| Error::Invalid(format!("this CPU lacks {name}")))
}

fn failed(error: io::Error) -> Error {
    Error::Failed(error.to_string())
}

/// The names of the kernels that this CPU can run, fastest first.
#[pyfunction]
pub fn available_kernels() -> Vec<&'static str> {
    Isa::available().map(Isa::name).collect()
}

/// Those of this CPU's features that any of the kernels use.
#[pyfunction]
pub fn cpu_features() -> Vec<&'static str> {
    Isa::features()
}

#[pyfunction]
pub fn quantize(format: &str, weights: PyReadonlyArray1<'_, f32>) -> PyResult<Vec<u8>> {
    let (py, weights) = (weights.py(), weights.to_vec()?);
    detached(py, || {
        let format = format_named(format)?;
        let mut bytes = vec![0; weights.len() / format.block_weights() * format.block_bytes()];
        format.quantize(&weights, &mut bytes);
        Ok(bytes)
    })
}

/// Reads every row of a matrix the way that an embedding is read.
#[pyfunction]
pub fn dequantize<'py>(
    py: Python<'py>,
    format: &str,
    bytes: &[u8],
    rows: usize,
    columns: usize,
) -> PyResult<Bound<'py, PyArray1<f32>>> {
    let weights = detached(py, || {
        let shape = Shape { format: format_named(format)?, rows, columns };
        let matrices = load(shape, bytes, false, &mut cpu(Isa::best())?)?;
        let mut weights = vec![0.0; rows * columns];
        weights
            .chunks_mut(columns)
            .enumerate()
            .for_each(|(row, out)| matrices[0].read_row(row, out));
        Ok(weights)
    })?;
    Ok(weights.into_pyarray(py))
}

/// The product of a matrix with each row of `x`.
#[pyfunction]
pub fn multiply<'py>(
    format: &str,
    bytes: &[u8],
    rows: usize,
    columns: usize,
    x: PyReadonlyArray1<'py, f32>,
    kernels: &str,
    mmap: bool,
) -> PyResult<Bound<'py, PyArray1<f32>>> {
    let (py, x) = (x.py(), x.to_vec()?);
    let products = detached(py, || {
        let mut cpu = cpu(isa_named(kernels)?)?;
        let matrices =
            load(Shape { format: format_named(format)?, rows, columns }, bytes, mmap, &mut cpu)?;
        let tokens = x.len() / columns;
        let mut out = vec![0.0; tokens * rows];
        Linear::new(ScratchSize::default().and(tokens, &matrices), cpu.pool.threads())
            .map_err(failed)?
            .apply(&mut cpu, &x, &matrices, &mut out, Write::Replace);
        Ok(out)
    })?;
    Ok(products.into_pyarray(py))
}

fn cpu(isa: Isa) -> Result<Cpu, Error> {
    Ok(Cpu { isa, pool: Pool::new(2).map_err(failed)? })
}

fn load(shape: Shape, bytes: &[u8], mmap: bool, cpu: &mut Cpu) -> Result<Vec<Matrix>, Error> {
    if mmap {
        return Ok(vec![Matrix::borrowed(shape, Arc::new(bytes.to_vec()))]);
    }
    let mut packer = Packer::new([shape]).map_err(failed)?;
    packer.write(cpu, 0, 0, bytes);
    Ok(packer.finish())
}

/// Bytes per second that `threads` threads can read from memory, in the best of some `passes`.
#[pyfunction]
#[pyo3(signature = (threads, passes = 40))]
pub fn read_bandwidth(py: Python<'_>, threads: usize, passes: usize) -> PyResult<f64> {
    detached(py, || {
        Pool::new(threads)
            .and_then(|pool| Cpu { isa: Isa::best(), pool }.read_bandwidth(passes))
            .map_err(failed)
    })
}

/// Multiply-adds per second that `threads` threads reach with nothing but the instructions for
/// `work`: a format of weights, or `"attention"`.
#[pyfunction]
pub fn peak_rate(py: Python<'_>, work: &str, kernels: &str, threads: usize) -> PyResult<f64> {
    detached(py, || {
        let mut cpu = Cpu { isa: isa_named(kernels)?, pool: Pool::new(threads).map_err(failed)? };
        Ok(cpu.peak_rate(match work {
            "attention" => Arithmetic::Int16,
            format => Arithmetic::of(format_named(format)?),
        }))
    })
}

/// The machine's physical cores.
#[pyfunction]
pub fn physical_cores() -> usize {
    num_cpus::get_physical()
}
