//! Prints the bare speed of the matrix and attention kernels, for work on them.
//!
//! `cargo run --release --example throughput [THREADS [NAME...]]`, where a name is an instruction
//! set, a format or `attention`

use std::hint::black_box;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use rushlight_kernels::{
    Arithmetic, Attention, Buffer, Cpu, Format, Heads, History, Isa, Layer, Linear, Matrix,
    PAGE_TOKENS, Packer, Pool, ScratchSize, Shape, Write, f16,
};

const SIDE: usize = 2048;
/// Enough memory to leave every cache.
const COLD_BYTES: usize = 400 << 20;

fn main() -> std::io::Result<()> {
    let threads = std::env::args().nth(1).map_or(2, |arg| arg.parse().expect("a thread count"));
    let wanted: Vec<_> = std::env::args().skip(2).collect();
    let (sets, wanted): (Vec<_>, Vec<_>) = wanted.iter().partition(|it| Isa::named(it).is_some());
    let is_wanted = |name: &str| wanted.is_empty() || wanted.iter().any(|wanted| *wanted == name);
    let is_chosen = |isa: &Isa| sets.is_empty() || sets.iter().any(|name| *name == isa.name());
    for isa in Isa::available().filter(|isa| isa.name() != "scalar").filter(is_chosen) {
        let mut cpu = Cpu { isa, pool: Pool::new(threads)? };
        let kinds = [Arithmetic::Int8, Arithmetic::Int16, Arithmetic::Bf16, Arithmetic::F32];
        let peaks = kinds.map(|kind| (kind, (cpu.peak_rate(kind) / 1e9).round()));
        let bandwidth = cpu.read_bandwidth(40)? / 1e9;
        println!("{}: {bandwidth:.1} GB/s, G multiply-adds/s {peaks:?}", isa.name());
        for &format in Format::ALL.iter().filter(|format| is_wanted(format.name())) {
            matmuls(&mut cpu, format)?;
        }
        if !is_wanted("attention") {
            continue;
        }
        attention(&mut cpu, Heads { queries: 15, kv: 5, dim: 64, ..Heads::default() })?;
        attention(&mut cpu, Heads { queries: 8, kv: 2, dim: 256, ..Heads::default() })?;
        attention(
            &mut cpu,
            Heads { queries: 16, kv: 1, dim: 576, latent: Some(512), ..Heads::default() },
        )?;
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

fn matmuls(cpu: &mut Cpu, format: Format) -> std::io::Result<()> {
    let shape = Shape { format, rows: SIDE, columns: SIDE };
    // In every format, such bytes make scales that are neither huge nor subnormal.
    let bytes: Vec<_> = (0..shape.bytes()).map(|_| fastrand::u8(0x28..0x3c)).collect();
    let count = COLD_BYTES / bytes.len();
    let mut packer = Packer::new(vec![shape; count])?;
    (0..count).for_each(|matrix| packer.write(cpu, matrix, 0, &bytes));
    let matrices = packer.finish();

    let mapped: Vec<_> =
        (0..count).map(|_| Matrix::borrowed(shape, Arc::new(bytes.clone()))).collect();
    let mut linear = Linear::new(ScratchSize::default().and(256, &mapped), cpu.pool.threads())?;
    let (x, mut out) = (noise(256 * SIDE), Buffer::zeroed(256 * SIDE)?);
    let mut run = |tokens: usize, matrices: &[Matrix]| {
        let (x, out) = (&x[..tokens * SIDE], &mut out[..tokens * SIDE]);
        let all =
            || matrices.chunks(1).for_each(|one| linear.apply(cpu, x, one, out, Write::Replace));
        time(all) / matrices.len() as f64
    };
    let [one, two, eight, many] =
        [run(1, &matrices), run(2, &matrices), run(8, &matrices), run(256, &matrices[..8])];
    let unpacked = run(1, &mapped);
    println!(
        "{:11}{:7} 1 token {:5.1} GB/s, mapped {:5.1}   2 tokens {:5.1}   8 tokens {:5.1} GB/s   256 tokens {:4.0} G multiply-adds/s",
        cpu.isa.name(),
        format.name(),
        bytes.len() as f64 / one,
        bytes.len() as f64 / unpacked,
        bytes.len() as f64 / two,
        bytes.len() as f64 / eight,
        (256 * SIDE * SIDE) as f64 / many,
    );
    Ok(())
}

/// The positions that attend, the pages, and the cells of one layer in a page.
struct Cache<'a>(Range<usize>, &'a [Buffer<f16>], Range<usize>);

impl History for Cache<'_> {
    fn positions(&self) -> Range<usize> {
        self.0.clone()
    }

    fn page(&self, index: usize) -> &[u8] {
        bytemuck::cast_slice(&self.1[index][self.2.clone()])
    }
}

fn attention(cpu: &mut Cpu, heads: Heads) -> std::io::Result<()> {
    let (depth, layers) = (4096, 32);
    let values: Vec<_> = noise(layers * heads.layer_len()).into_iter().map(f16::from_f32).collect();
    let page =
        |_| Buffer::huge(values.len()).map(|mut page| (page.copy_from_slice(&values), page).1);
    let pages = (0..depth / PAGE_TOKENS).map(page).collect::<Result<Vec<_>, _>>()?;
    let mut attention = Attention::new(heads, 256, cpu.pool.threads())?;
    let (qkv, mut out) =
        (noise(256 * heads.qkv_width()), vec![0.0; 256 * heads.queries * heads.dim]);
    let mut run = |tokens: usize, layers: usize| {
        let all = || {
            (0..layers).for_each(|index| {
                let cells = index * heads.layer_len()..(index + 1) * heads.layer_len();
                let cache = |_| Cache(depth - tokens..depth, &pages, cells.clone());
                let layer = Layer { scale: 0.125, window: None };
                attention.apply(
                    cpu,
                    &qkv[..tokens * heads.qkv_width()],
                    &cache,
                    1,
                    (layer, &[]),
                    black_box(&mut out[..tokens * heads.queries * heads.value_dim()]),
                )
            })
        };
        time(all) / layers as f64
    };
    let (one, many) = (run(1, layers), run(256, 4));
    println!(
        "{:11}attention, {depth} deep: 1 token {:5.1} GB/s   256 tokens {:4.0} G multiply-adds/s",
        cpu.isa.name(),
        (pages.len() * heads.layer_len() * 2) as f64 / one,
        (256 * (depth - 128) * heads.queries * (heads.dim + heads.value_dim())) as f64 / many,
    );
    Ok(())
}
