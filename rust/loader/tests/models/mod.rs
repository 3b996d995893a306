//! GGUF files of tiny models with random weights.

use std::path::Path;

use rushlight_cpu::{CpuExecutor, Residence};
use rushlight_kernels::{Cpu, Format};
use rushlight_models::Checkpoint;
use rushlight_plan::{BatchLimits, KvPool, PageList};

pub const WIDTH: usize = 256;

type Tensors = &'static [(&'static str, &'static [usize])];
const SQUARE: &[usize] = &[WIDTH, WIDTH];

const COMMON: Tensors = &[
    ("token_embd", SQUARE),
    ("output_norm", &[WIDTH]),
    ("blk.0.attn_norm", &[WIDTH]),
    ("blk.0.ffn_norm", &[WIDTH]),
    ("blk.0.attn_q", SQUARE),
    ("blk.0.attn_output", SQUARE),
];
const LLAMA: Tensors = &[
    ("blk.0.attn_k", SQUARE),
    ("blk.0.attn_v", SQUARE),
    ("blk.0.ffn_gate", SQUARE),
    ("blk.0.ffn_up", SQUARE),
    ("blk.0.ffn_down", SQUARE),
];
const DEEPSEEK: Tensors = &[
    ("blk.0.attn_kv_a_mqa", &[WIDTH + 32, WIDTH]),
    ("blk.0.attn_kv_a_norm", &[WIDTH]),
    ("blk.0.attn_kv_b", &[4 * 96, WIDTH]),
    ("blk.0.ffn_gate_inp", &[4, WIDTH]),
    ("blk.0.ffn_gate_exps", &[4, WIDTH, WIDTH]),
    ("blk.0.ffn_up_exps", &[4, WIDTH, WIDTH]),
    ("blk.0.ffn_down_exps", &[4, WIDTH, WIDTH]),
];

/// A model of one layer, with matrices in many formats.
fn model_file(architecture: &str, tensors: Tensors) -> Vec<u8> {
    let long = |n: usize| (n as u64).to_le_bytes().to_vec();
    let word = |n: u32| n.to_le_bytes().to_vec();
    let string = |text: &str| [long(text.len()), text.into()].concat();
    let mut settings = vec![
        ("block_count", 1),
        ("embedding_length", 256),
        ("feed_forward_length", 256),
        ("attention.head_count", 4),
        ("attention.key_length", 64),
        ("attention.value_length", 64),
    ];
    if architecture == "deepseek2" {
        settings.extend([("attention.kv_lora_rank", 256), ("rope.dimension_count", 32)]);
        settings.extend([("expert_count", 4), ("expert_used_count", 2)]);
        settings.extend([("expert_group_count", 2), ("expert_group_used_count", 1)]);
        settings.push(("expert_feed_forward_length", 256));
    }
    let formats = Format::ALL.iter().filter(|format| format.is_writable()).cycle();
    let tensors: Vec<_> = COMMON.iter().chain(tensors).zip(formats).collect();

    let mut header = vec![b"GGUF".to_vec(), word(3), long(tensors.len()), long(1 + settings.len())];
    header.extend([string("general.architecture"), word(8), string(architecture)]);
    for (key, value) in settings {
        header.extend([string(&format!("{architecture}.{key}")), word(4), word(value)]);
    }
    let (mut data, mut rng) = (Vec::new(), fastrand::Rng::with_seed(8));
    for (&(name, shape), &format) in tensors {
        header.extend([
            string(&format!("{name}.weight")),
            word(shape.len() as u32),
            shape.iter().rev().flat_map(|&size| long(size)).collect(),
            word(format as u32),
            long(data.len()),
        ]);
        let weights: Vec<_> = (0..shape.iter().product()).map(|_| rng.f32() - 0.5).collect();
        let mut bytes = vec![0; weights.len() / format.block_weights() * format.block_bytes()];
        format.quantize(&weights, &mut bytes);
        data.extend(bytes);
        data.resize(data.len().next_multiple_of(32), 0);
    }
    let mut file = header.concat();
    file.resize(file.len().next_multiple_of(32), 0);
    [file, data].concat()
}

/// A Llama and a DeepSeek.
pub fn files() -> [tempfile::NamedTempFile; 2] {
    [model_file("llama", LLAMA), model_file("deepseek2", DEEPSEEK)].map(|bytes| {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        file
    })
}

/// What runs one of those files, and a pool for its pages.
pub fn executor(path: &Path, cpu: Cpu, limits: BatchLimits, mmap: bool) -> (CpuExecutor, KvPool) {
    let plan = Checkpoint::open(path).unwrap().plan().unwrap().plan;
    let (pool, residence) =
        (KvPool::new(plan.cache.clone(), usize::MAX), &Residence { mmap, ..Residence::default() });
    (CpuExecutor::new(plan, cpu, limits, residence, &mut |_, _, _| Ok(())).unwrap(), pool)
}

/// The pages of one sequence: so many of each group, or a state.
pub fn pages(pool: &mut KvPool, count: usize) -> Vec<PageList> {
    let groups = pool.layout().groups.clone();
    let counts = groups.iter().map(|group| if group.is_recurrent() { 1 } else { count });
    let list = |(group, count)| (0..count).map(|_| pool.allocate(group).ok()).collect();
    counts.enumerate().map(list).collect()
}
