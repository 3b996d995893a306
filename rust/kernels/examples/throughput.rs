//! Prints the bare speed of the matrix and attention kernels, for work on them.
//!
//! `cargo run --release --example throughput [THREADS]`

use std::hint::black_box;
use std::ops::Range;
use std::time::Instant;

use rushlight_kernels::{
    Attention, Buffer, Cpu, Format, Heads, History, Isa, Linear, Matrix, PAGE_TOKENS, Packer, Pool,
    Shape, Write, f16,
};

const SIDE: usize = 2048;
/// Enough memory to leave every cache.
const COLD_BYTES: usize = 400 << 20;

fn main() -> std::io::Result<()> {
    let threads = std::env::args().nth(1).map_or(2, |arg| arg.parse().expect("a thread count"));
    for isa in Isa::available().filter(|isa| isa.name() != "scalar") {
        let mut cpu = Cpu { isa, pool: Pool::new(threads)? };
        for &format in Format::ALL {
            products(&mut cpu, format)?;
        }
        attention(&mut cpu)?;
    }
    Ok(())
}

/// The shortest of a few runs, in nanoseconds.
fn time(mut work: impl FnMut()) -> f64 {
    let run = |_| {
        let start = Instant::now();
        work();
        start.elapsed()
    };
    (0..5).map(run).min().expect("five runs").as_nanos() as f64
}

fn noise(len: usize) -> Vec<f32> {
    (0..len).map(|_| fastrand::f32() - 0.5).collect()
}

fn products(cpu: &mut Cpu, format: Format) -> std::io::Result<()> {
    let shape = Shape { format, rows: SIDE, columns: SIDE };
    let mut row = vec![0; shape.row_bytes()];
    format.quantize(&noise(SIDE), &mut row);
    let bytes = row.repeat(SIDE);
    let count = COLD_BYTES / bytes.len();
    let mut packer = Packer::new(vec![shape; count])?;
    (0..count).for_each(|matrix| packer.write(&mut cpu.pool, matrix, 0, &bytes));
    let matrices = packer.finish();

    let mut linear = Linear::new(256, SIDE)?;
    let (x, mut out) = (noise(256 * SIDE), Buffer::zeroed(256 * SIDE)?);
    let mut run = |tokens: usize, matrices: &[Matrix]| {
        let (x, out) = (&x[..tokens * SIDE], &mut out[..tokens * SIDE]);
        let all =
            || matrices.chunks(1).for_each(|one| linear.apply(cpu, x, one, out, Write::Replace));
        time(all) / matrices.len() as f64
    };
    let [one, eight, many] = [run(1, &matrices), run(8, &matrices), run(256, &matrices[..8])];
    println!(
        "{:7}{:5} 1 token {:5.1} GB/s   8 tokens {:5.1} GB/s   256 tokens {:4.0} G multiply-adds/s",
        cpu.isa.name(),
        format.name(),
        bytes.len() as f64 / one,
        bytes.len() as f64 / eight,
        (256 * SIDE * SIDE) as f64 / many,
    );
    Ok(())
}

struct Cache<'a>(Range<usize>, &'a [Buffer<f16>]);

impl History for Cache<'_> {
    fn positions(&self) -> Range<usize> {
        self.0.clone()
    }

    fn page(&self, index: usize) -> &[u8] {
        bytemuck::cast_slice(&self.1[index])
    }
}

fn attention(cpu: &mut Cpu) -> std::io::Result<()> {
    let (heads, depth, layers) = (Heads { queries: 15, kv: 5, dim: 64 }, 4096, 32);
    let values: Vec<_> = noise(layers * heads.layer_len()).into_iter().map(f16::from_f32).collect();
    let page =
        |_| Buffer::huge(values.len()).map(|mut page| (page.copy_from_slice(&values), page).1);
    let pages = (0..depth / PAGE_TOKENS).map(page).collect::<Result<Vec<_>, _>>()?;
    let mut attention = Attention::new(heads, 256, cpu.pool.threads())?;
    let (qkv, mut out) =
        (noise(256 * heads.qkv_width()), vec![0.0; 256 * heads.queries * heads.dim]);
    let mut run = |tokens: usize, layers: usize| {
        let cache = [Cache(depth - tokens..depth, &pages)];
        let all = || {
            (0..layers).for_each(|layer| {
                attention.apply(cpu, &qkv, &cache, layer, 0.125, black_box(&mut out))
            })
        };
        time(all) / layers as f64
    };
    let (one, many) = (run(1, layers), run(256, 4));
    println!(
        "{:7}attention, {depth} deep: 1 token {:5.1} GB/s   256 tokens {:4.0} G multiply-adds/s",
        cpu.isa.name(),
        (pages.len() * heads.layer_len() * 2) as f64 / one,
        (256 * (depth - 128) * heads.queries * heads.dim * 2) as f64 / many,
    );
    Ok(())
}
