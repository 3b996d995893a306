//! Logits have the same bits on every instruction set, and however the work is divided.

mod models;

use std::path::Path;

use rushlight_kernels::{Cpu, Isa, Pool};
use rushlight_plan::{BatchLimits, Executor, Segment};

/// Past a span of attention.
const TOKENS: usize = 260;

fn last_logits(path: &Path, isa: Isa, threads: usize, chunk: usize, mmap: bool) -> Vec<f32> {
    let (cpu, limits) =
        (Cpu { isa, pool: Pool::new(threads).unwrap() }, BatchLimits { tokens: chunk, outputs: 1 });
    let (mut executor, mut pool) = models::executor(path, cpu, limits, mmap);
    let mut pages = models::pages(&mut pool, 9);
    let all: Vec<_> = (0..TOKENS).map(|index| (index * 7 % models::WIDTH) as u32).collect();
    let mut logits = Vec::new();
    for (position, tokens) in (0..).step_by(chunk).zip(all.chunks(chunk)) {
        logits = executor
            .forward(&mut [Segment::new(tokens, position, &mut pages, 1)])
            .unwrap()
            .to_vec();
    }
    logits
}

#[test]
fn kernels_threads_and_chunks_change_no_bit() {
    for file in models::files() {
        let expected = last_logits(file.path(), Isa::named("scalar").unwrap(), 1, TOKENS, false);
        assert!(expected.iter().all(|logit| logit.is_normal()));
        for isa in Isa::available().filter(|isa| isa.name() != "scalar") {
            for (threads, chunk, mmap) in [(1, TOKENS, false), (3, 37, true), (2, 1, false)] {
                assert!(
                    last_logits(file.path(), isa, threads, chunk, mmap) == expected,
                    "{isa:?}, chunks of {chunk}"
                );
            }
        }
    }
}
