//! A forward pass allocates nothing, on any thread. This is the only test in its binary, because
//! the counter is global.

mod models;

use std::alloc::System;
use std::path::Path;
use std::sync::Barrier;

use rushlight_kernels::{Cpu, Isa, Pool};
use rushlight_plan::{BatchLimits, Executor, Segment};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

#[test]
fn a_forward_pass_allocates_nothing() {
    for file in models::files() {
        [false, true].into_iter().for_each(|mmap| run(file.path(), mmap));
    }
}

fn run(path: &Path, mmap: bool) {
    let mut cpu = Cpu { isa: Isa::best(), pool: Pool::new(3).unwrap() };
    // A thread allocates as it starts, which on a busy machine may be late.
    let started = Barrier::new(3);
    cpu.pool.run(3, |_, _| _ = started.wait());
    let limits = BatchLimits { tokens: 301, outputs: 8 };
    let (mut executor, mut pool) = models::executor(path, cpu, limits, mmap);
    let [mut first, mut second] = [(); 2].map(|()| models::pages(&mut pool, 10));
    let tokens: Vec<_> = (0..300).map(|token| token % 256).collect();

    let region = Region::new(ALLOCATOR);
    // A prefill, then a deep decode beside another prefill.
    executor.forward(&mut [Segment::new(&tokens, 0, &mut first, 0)]).unwrap();
    let logits = executor
        .forward(&mut [
            Segment::new(&[7], 300, &mut first, 1),
            Segment::new(&tokens, 0, &mut second, 7),
        ])
        .unwrap();
    let change = region.change();
    assert_eq!((change.allocations, change.reallocations), (0, 0));
    assert!(logits.len() == 8 * models::WIDTH && logits.iter().all(|logit| logit.is_normal()));

    drop(std::hint::black_box(Box::new(0)));
    assert_eq!(region.change().allocations, 1, "the counter must be live");
}
