//! Runs the source of the Metal kernel as C++, so that its logic is tested without a Mac. This
//! doesn't show that Apple's compiler accepts it.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use candle_core::{DType, Tensor};

use super::kernel::{self, Arguments};
use super::operands::PagedAttention;
use crate::error::Result;
use crate::rows::download;

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let program = std::env::current_exe().unwrap().with_extension("emulator");
    let kernel = kernel::source().replace("#include <metal_stdlib>", "");
    let source = include_str!("emulator.cpp").replace("// THE KERNEL", &kernel);
    let flags = ["-std=c++17", "-O1", "-Wno-attributes", "-x", "c++", "-", "-o"];
    pipe(Command::new("c++").args(flags).arg(&program), source.as_bytes());
    program
});

fn pipe(command: &mut Command, input: &[u8]) -> Vec<u8> {
    let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let mut child = child.unwrap_or_else(|error| panic!("can't start {command:?}: {error}"));
    child.stdin.take().unwrap().write_all(input).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{command:?} ended with {}", output.status);
    output.stdout
}

/// Paged attention on a GPU that allows the kernel `THREADS` threads in a threadgroup.
pub(super) fn attend<const THREADS: usize>(
    op: PagedAttention,
    [queries, cells, table]: [&Tensor; 3],
) -> Result<Tensor> {
    let arguments = Arguments::new(op, cells.dim(1)?);
    let Arguments { heads, band, key_quads, value_quads, places, first_value_part, sinks, scale } =
        arguments;
    let [query_quads, cell_quads] = [queries, cells].map(|it| it.elem_count() / 4);
    let launch = [op.rows, arguments.threads(THREADS), query_quads, cell_quads, table.elem_count()];

    let mut words = launch.map(|count| count as u32).to_vec();
    words.extend([
        heads,
        band,
        key_quads,
        value_quads,
        places,
        first_value_part,
        sinks,
        scale.to_bits(),
    ]);
    for floats in [queries, cells] {
        words.extend(download(&floats.to_dtype(DType::F32)?)?.into_iter().map(f32::to_bits));
    }
    words.extend(download::<u32>(table)?);
    let input: Vec<_> = words.into_iter().flat_map(u32::to_ne_bytes).collect();

    let output = pipe(&mut Command::new(&*PROGRAM), &input);
    let result = output.as_chunks().0.iter().map(|&bytes| f32::from_ne_bytes(bytes)).collect();
    Ok(Tensor::from_vec(result, op.result_shape(), queries.device())?)
}
