//! A forward pass allocates nothing, on any thread. This is the only test in its binary, because
//! the counter is global.

use std::alloc::System;

use rushlight_engine::{BatchLimits, Checkpoint, CpuExecutor, Executor, KvPool, Segment};
use rushlight_kernels::{Cpu, Format, Isa, Pool};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const WIDTH: usize = 256;

/// A one-layer Llama with a matrix in every format.
fn model_file() -> Vec<u8> {
    let long = |n: usize| (n as u64).to_le_bytes().to_vec();
    let word = |n: u32| n.to_le_bytes().to_vec();
    let string = |text: &str| [long(text.len()), text.into()].concat();
    let settings = [
        ("block_count", 1),
        ("embedding_length", 256),
        ("feed_forward_length", 256),
        ("attention.head_count", 4),
    ];
    let norms = ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"]
        .map(|name| (name.to_owned(), 1, Format::F32));
    let matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
        .map(|name| format!("blk.0.{name}"));
    let matrices =
        matrices.into_iter().chain(["token_embd".into()]).zip(Format::ALL.iter().cycle());
    let tensors: Vec<_> = matrices.map(|(name, &format)| (name, 2, format)).chain(norms).collect();

    let mut header = vec![b"GGUF".to_vec(), word(3), long(tensors.len()), long(1 + settings.len())];
    header.extend([string("general.architecture"), word(8), string("llama")]);
    for (key, value) in settings {
        header.extend([string(&format!("llama.{key}")), word(4), word(value)]);
    }
    let (mut data, mut rng) = (Vec::new(), fastrand::Rng::with_seed(8));
    for (name, rank, format) in tensors {
        let shape = long(WIDTH).repeat(rank as usize);
        header.extend([
            string(&format!("{name}.weight")),
            word(rank),
            shape,
            word(format as u32),
            long(data.len()),
        ]);
        let weights: Vec<_> = (0..WIDTH.pow(rank)).map(|_| rng.f32() - 0.5).collect();
        let mut bytes = vec![0; weights.len() / format.block_weights() * format.block_bytes()];
        format.quantize(&weights, &mut bytes);
        data.extend(bytes);
    }
    let mut file = header.concat();
    file.resize(file.len().next_multiple_of(32), 0);
    [file, data].concat()
}

#[test]
fn a_forward_pass_allocates_nothing() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, model_file()).unwrap();
    let plan = Checkpoint::open(file.path()).unwrap().plan().unwrap();
    let mut pool = KvPool::new(plan.layout(), 20);
    let [mut first, mut second] =
        [(); 2].map(|()| (0..10).map(|_| pool.allocate().unwrap()).collect::<Vec<_>>());
    let cpu = Cpu { isa: Isa::best(), pool: Pool::new(3).unwrap() };
    let limits = BatchLimits { tokens: 301, outputs: 8 };
    let mut executor = CpuExecutor::new(plan, cpu, limits, &mut |_, _, _| Ok(())).unwrap();
    let tokens: Vec<_> = (0..300).map(|token| token % 256).collect();

    let region = Region::new(ALLOCATOR);
    // A prefill, then a deep decode beside another prefill.
    executor.forward(&mut [Segment {
        tokens: &tokens,
        position: 0,
        pages: &mut first,
        outputs: 0,
    }]);
    let logits = executor.forward(&mut [
        Segment { tokens: &[7], position: 300, pages: &mut first, outputs: 1 },
        Segment { tokens: &tokens, position: 0, pages: &mut second, outputs: 7 },
    ]);
    let change = region.change();
    assert_eq!((change.allocations, change.reallocations), (0, 0));
    assert!(logits.len() == 8 * WIDTH && logits.iter().all(|logit| logit.is_normal()));

    drop(std::hint::black_box(Box::new(0)));
    assert_eq!(region.change().allocations, 1, "the counter must be live");
}
