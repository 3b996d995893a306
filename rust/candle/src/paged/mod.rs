//! Paged attention: a custom operation that reads the KV cache in place, through a page table.
//!
//! candle's own operations can't do this. Its matmul and `sdpa` want all operands in one type, so
//! F16 pages would mean F16 queries and results, and a matmul's scores would lose precision or
//! overflow. They also want positions evenly spaced in memory, which a sequence's frames aren't.
//! This operation computes in F32, and is one launch for any number of sequences and frames.

mod cpu;
#[cfg(all(test, target_os = "linux"))]
mod emulator;
#[cfg(any(target_os = "macos", all(test, target_os = "linux")))]
mod kernel;
#[cfg(target_os = "macos")]
mod metal;
mod operands;
#[cfg(test)]
mod tests;

use candle_core::{CpuStorage, CustomOp3, Layout, Shape, Tensor};

pub(crate) use self::operands::{PageTable, PagedAttention};
use crate::error::Result;

pub(crate) fn attend(op: PagedAttention, [queries, cells, table]: [&Tensor; 3]) -> Result<Tensor> {
    Ok(queries.apply_op3_no_bwd(cells, table, &op)?)
}

impl CustomOp3 for PagedAttention {
    fn name(&self) -> &'static str {
        "paged-attention"
    }

    fn cpu_fwd(
        &self,
        queries: &CpuStorage,
        _: &Layout,
        cells: &CpuStorage,
        _: &Layout,
        table: &CpuStorage,
        _: &Layout,
    ) -> candle_core::Result<(CpuStorage, Shape)> {
        let shape = self.result_shape();
        let mut result = vec![0.0; shape.elem_count()];
        cpu::attend(*self, queries.as_slice()?, cells.as_slice()?, table.as_slice()?, &mut result);
        Ok((CpuStorage::F32(result), shape))
    }

    #[cfg(target_os = "macos")]
    fn metal_fwd(
        &self,
        queries: &candle_core::MetalStorage,
        _: &Layout,
        cells: &candle_core::MetalStorage,
        cells_layout: &Layout,
        table: &candle_core::MetalStorage,
        _: &Layout,
    ) -> candle_core::Result<(candle_core::MetalStorage, Shape)> {
        let shape = self.result_shape();
        let arguments = kernel::Arguments::new(*self, cells_layout.dims()[1]);
        Ok((metal::launch(arguments, [queries, cells, table], &shape)?, shape))
    }
}
